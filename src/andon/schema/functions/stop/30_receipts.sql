-- Receipts.

-- What is known of each executor for a stop. `epochs` has those of its parts too, whose work counts as its own.
CREATE OR REPLACE FUNCTION andon._outcomes_of(at_epoch bigint, epochs bigint[]) RETURNS SETOF andon.outcomes
LANGUAGE sql STABLE AS $$
    SELECT * FROM andon.outcomes WHERE stop = at_epoch AND cardinality(epochs) = 1
    UNION ALL
    SELECT at_epoch, executor, min(name), min(host), min(pid), max(acknowledged_at) FILTER (WHERE stop = at_epoch),
           CASE WHEN count(stopped_at) = cardinality(epochs) THEN max(stopped_at) END, max(expired_at),
           jsonb_path_query_array(jsonb_agg(work), '$[*][*]'), jsonb_path_query_array(jsonb_agg(bystanders), '$[*][*]')
    FROM andon.outcomes WHERE stop = ANY (epochs) AND cardinality(epochs) > 1
    GROUP BY executor HAVING max(stop) = at_epoch
$$;

-- The facts about one stop. What they prove is decided in receipt.py, by an observer with a clock.
CREATE OR REPLACE FUNCTION andon.read_receipt(at_epoch bigint) RETURNS json LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    recorded andon.stops;
    entry andon.log;
    epochs bigint[] := andon._with_parts(at_epoch);
    listed json;
    fences integer[] := '{}';
BEGIN
    SELECT * INTO recorded FROM andon.stops WHERE epoch = at_epoch;
    IF NOT FOUND THEN
        PERFORM andon._missing('there is no stop at epoch ' || at_epoch || '. `andon log` lists them');
    END IF;
    SELECT * INTO STRICT entry FROM andon.log WHERE epoch = at_epoch;
    SELECT coalesce(json_agg(fact), '[]') INTO listed FROM (
        SELECT coalesce(outcome.executor, executor.id) AS id,
               coalesce(outcome.name, executor.name) AS name,
               coalesce(outcome.host, executor.host) AS host, coalesce(outcome.pid, executor.pid) AS pid,
               outcome.acknowledged_at, outcome.stopped_at, outcome.expired_at,
               coalesce(outcome.work, '[]') AS work, coalesce(outcome.bystanders, '[]') AS bystanders,
               coalesce(executor.serial, 0)::text AS serial, coalesce(executor.lease, 60) AS lease,
               executor.expired_at IS NOT NULL AS lapsed,
               outcome.executor IS NULL AND executor.renewed_at < entry.at - interval '5 minutes' AS long_gone
        FROM andon._outcomes_of(at_epoch, epochs) AS outcome
        FULL JOIN (SELECT * FROM andon.executors WHERE cleared < at_epoch) AS executor
            ON executor.id = outcome.executor
        WHERE outcome.executor IS NOT NULL OR recorded.sealed_at IS NULL
    ) AS fact;
    IF recorded.quiet_at IS NULL AND recorded.presumed_at IS NULL AND recorded.lifted IS NULL THEN
        -- A prepared transaction has no pid.
        fences := ARRAY(
            SELECT coalesce(pid, 0) FROM pg_locks
            WHERE locktype = 'advisory' AND objsubid = 1
              AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
              AND (classid::bigint << 32 | objid::bigint) = ANY (ARRAY(
                  SELECT andon._fence_key(scope) FROM andon.stops WHERE epoch = ANY (epochs))));
    END IF;
    RETURN json_build_object(
        'epoch', at_epoch, 'id', recorded.id, 'scope', recorded.scope, 'who', entry.who,
        'reason', entry.reason, 'now', clock_timestamp(), 'recorded_at', entry.at,
        'sealed_at', recorded.sealed_at, 'presumed_at', recorded.presumed_at,
        'quiet_at', recorded.quiet_at, 'replicated_at', recorded.replicated_at,
        'lifted_at', (SELECT at FROM andon.log WHERE epoch = recorded.lifted),
        'known', recorded.known IS TRUE OR andon._is_reported(recorded.scope),
        'executors', listed, 'fences', fences,
        'synchronous', current_setting('synchronous_standby_names') <> '', 'incarnation', andon._incarnation(),
        'unsettled', (SELECT to_json(_unsettled) FROM andon._unsettled WHERE recorded.sealed_at IS NULL));
END $$;
SELECT andon._expose('andon.read_receipt(bigint)', 'worker operator viewer');

-- The facts about the stops in force that are not known to be quiet. Of many, it takes those with work left first.
CREATE OR REPLACE FUNCTION andon.open_receipts(most integer) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT coalesce(json_agg(andon.read_receipt(epoch) ORDER BY epoch), '[]') FROM (
        SELECT epoch FROM andon.stops WHERE lifted IS NULL AND quiet_at IS NULL
        ORDER BY epoch IN (SELECT stop FROM andon.outcomes
                           WHERE stopped_at IS NULL AND expired_at IS NULL
                             AND stop > (SELECT min(cleared) FROM andon.executors WHERE expired_at IS NULL)) DESC,
                 presumed_at IS NULL DESC, sealed_at IS NULL, epoch DESC
        LIMIT most) AS unfinished
$$;
SELECT andon._expose('andon.open_receipts(integer)', 'worker operator viewer');

-- Whether any executor has yet to acknowledge a stop (2), or else to clear it (1). It proves
-- nothing: it only tells an observer, cheaply, when the facts are worth reading again.
CREATE OR REPLACE FUNCTION andon.awaited(at_epoch bigint) RETURNS json LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    IF EXISTS (
        SELECT FROM andon.executors WHERE cleared < at_epoch AND expired_at IS NULL
        AND id NOT IN (SELECT executor FROM andon.outcomes WHERE stop = at_epoch)
    ) THEN
        RETURN '2';
    END IF;
    RETURN to_json((EXISTS (
        SELECT FROM andon.outcomes WHERE stop = at_epoch AND stopped_at IS NULL AND expired_at IS NULL))::integer);
END $$;
SELECT andon._expose('andon.awaited(bigint)', 'worker operator viewer');

-- Stores what an observer has established. After a restore an epoch may be another stop's, and an id
-- may be that of the same stop recorded again, so it takes both.
CREATE OR REPLACE FUNCTION andon.note_receipt(at_epoch bigint, stop_id uuid, stages jsonb, expired uuid[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM andon._commit_locally();
    UPDATE andon.stops SET
        sealed_at = coalesce(sealed_at, (stages ->> 'sealed_at')::timestamptz),
        presumed_at = coalesce(presumed_at, (stages ->> 'presumed_at')::timestamptz),
        quiet_at = coalesce(quiet_at, (stages ->> 'quiet_at')::timestamptz),
        replicated_at = coalesce(replicated_at, CASE WHEN stages ? 'replicated' THEN clock_timestamp() END),
        known = CASE WHEN known OR andon._is_reported(scope) THEN true ELSE coalesce((stages -> 'known')::boolean, known) END
    WHERE epoch = at_epoch AND id = stop_id;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    INSERT INTO andon.outcomes (stop, executor, name, host, pid, expired_at)
    SELECT at_epoch, id, name, host, pid, clock_timestamp() FROM andon.executors
    WHERE id = ANY (expired)
    ON CONFLICT DO NOTHING;
END $$;
SELECT andon._expose('andon.note_receipt(bigint, uuid, jsonb, uuid[])', 'worker operator');

-- A real write whose commit waits for the synchronous standbys, and so for every commit before it.
CREATE OR REPLACE FUNCTION andon.echo() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    written uuid;
BEGIN
    PERFORM set_config('synchronous_commit', 'on', true), set_config('client_min_messages', 'warning', true);
    INSERT INTO andon.echoes DEFAULT VALUES RETURNING id INTO STRICT written;
    DELETE FROM andon.echoes WHERE id = written;
END $$;
SELECT andon._expose('andon.echo()', 'worker operator');
