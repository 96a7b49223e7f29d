-- Receipts, fences and recorded actions.

CREATE FUNCTION andon._fence_key(scope text) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN hashtextextended('andon fence ' || scope, 0) & 9223372036854775807;

-- Holds a permit's scopes until the transaction ends, and then checks the permit afresh. A stop
-- that this check misses committed after the locks were taken, so its observer finds them.
CREATE FUNCTION andon._fence(scopes text[], since bigint, expected uuid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF pg_is_in_recovery() THEN
        PERFORM andon._refuse('a fence cannot hold on a standby. Use a connection to the primary');
    ELSIF current_setting('transaction_isolation') NOT IN ('read committed', 'read uncommitted') THEN
        PERFORM andon._refuse('a fence cannot hold at ' || upper(current_setting('transaction_isolation'))
            || ', where it would read old stops. Use READ COMMITTED');
    -- SQL cannot ask whether it is in a transaction block. This knows only the simple protocol's.
    ELSIF statement_timestamp() = transaction_timestamp()
        AND current_query() ~* '^\s*select\s+(\*\s+from\s+)?andon\.fence\s*\([^;]*\)[\s;]*$' THEN
        PERFORM andon._refuse('a fence ends with its transaction, so it cannot hold in autocommit. BEGIN first');
    ELSIF since IS NULL THEN
        PERFORM andon._refuse('a fence needs the epoch that the work began at');
    ELSIF expected <> (SELECT installation FROM andon.head) THEN
        PERFORM andon._refuse('a fence holds only in the database that gave the permit, and this is another');
    END IF;
    scopes := ARRAY(SELECT andon._scope(scope) FROM unnest(scopes || 'all'::text) AS scope);
    PERFORM pg_advisory_xact_lock_shared(andon._fence_key(scope)) FROM unnest(scopes) AS scope;
    PERFORM andon._assert_permitted(scopes, since);
END $$;

-- The facts about one stop. What they prove is decided in receipt.py, by an observer with a clock.
CREATE FUNCTION andon.read_receipt(at_epoch bigint) RETURNS json LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    recorded andon.stops;
    entry andon.log;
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
        FROM (SELECT * FROM andon.outcomes WHERE stop = at_epoch) AS outcome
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
              AND (classid::bigint << 32 | objid::bigint) = andon._fence_key(recorded.scope));
    END IF;
    RETURN json_build_object(
        'epoch', at_epoch, 'id', recorded.id, 'scope', recorded.scope, 'who', entry.who,
        'reason', entry.reason, 'now', clock_timestamp(), 'recorded_at', entry.at,
        'sealed_at', recorded.sealed_at, 'presumed_at', recorded.presumed_at,
        'quiet_at', recorded.quiet_at, 'replicated_at', recorded.replicated_at,
        'lifted_at', (SELECT at FROM andon.log WHERE epoch = recorded.lifted),
        'known', recorded.known, 'executors', listed, 'fences', fences,
        'synchronous', current_setting('synchronous_standby_names') <> '',
        'unsettled', (SELECT to_json(_unsettled) FROM andon._unsettled WHERE recorded.sealed_at IS NULL));
END $$;
SELECT andon._expose('andon.read_receipt', 'worker operator viewer');

-- Whether any executor has yet to acknowledge a stop (2), or else to clear it (1). It proves
-- nothing: it only tells an observer, cheaply, when the facts are worth reading again.
CREATE FUNCTION andon.awaited(at_epoch bigint) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT to_json(coalesce(max(CASE WHEN acknowledged < at_epoch THEN 2 ELSE 1 END), 0))
            FROM andon.executors WHERE cleared < at_epoch AND expired_at IS NULL);
END $$;
SELECT andon._expose('andon.awaited', 'worker operator viewer');

-- Stores what an observer has established. After a restore an epoch may be another stop's, and an id
-- may be that of the same stop recorded again, so it takes both.
CREATE FUNCTION andon.note_receipt(at_epoch bigint, stop_id uuid, stages jsonb, expired uuid[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM andon._commit_locally();
    UPDATE andon.stops SET
        sealed_at = coalesce(sealed_at, (stages ->> 'sealed_at')::timestamptz),
        presumed_at = coalesce(presumed_at, (stages ->> 'presumed_at')::timestamptz),
        quiet_at = coalesce(quiet_at, (stages ->> 'quiet_at')::timestamptz),
        replicated_at = coalesce(replicated_at, CASE WHEN stages ? 'replicated' THEN clock_timestamp() END),
        known = known OR stages ? 'known'
    WHERE epoch = at_epoch AND id = stop_id;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    INSERT INTO andon.outcomes (stop, executor, name, host, pid, expired_at)
    SELECT at_epoch, id, name, host, pid, clock_timestamp() FROM andon.executors
    WHERE id = ANY (expired)
    ON CONFLICT DO NOTHING;
END $$;
SELECT andon._expose('andon.note_receipt', 'worker operator');

-- A real write whose commit waits for the synchronous standbys, and so for every commit before it.
CREATE TABLE andon.echoes (at timestamptz);
CREATE FUNCTION andon.echo() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    place tid;
BEGIN
    PERFORM set_config('synchronous_commit', 'on', true), set_config('client_min_messages', 'warning', true);
    INSERT INTO andon.echoes VALUES (clock_timestamp()) RETURNING ctid INTO STRICT place;
    DELETE FROM andon.echoes WHERE ctid = place;
END $$;
SELECT andon._expose('andon.echo', 'worker operator');

CREATE TABLE andon.actions (
    id uuid PRIMARY KEY,
    name text NOT NULL,
    ref text,
    scopes text[] NOT NULL,
    executor text NOT NULL,
    job bigint,
    started_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    ended_at timestamptz,
    outcome text NOT NULL DEFAULT 'unknown' CHECK (outcome IN ('unknown', 'finished', 'failed', 'interrupted'))
);
CREATE INDEX actions_by_start ON andon.actions (started_at);

CREATE FUNCTION andon.begin_action(
    id uuid, name text, ref text, scopes text[], since bigint, executor text, job bigint
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM andon._commit_locally(), andon._assert_permitted(scopes, since);
    INSERT INTO andon.actions (id, name, ref, scopes, executor, job)
    VALUES (id, left(name, 256), left(ref, 10000), scopes, executor, job)
    ON CONFLICT ON CONSTRAINT actions_pkey DO NOTHING;
END $$;
SELECT andon._expose('andon.begin_action', 'worker');

CREATE FUNCTION andon.end_action(action uuid, ending text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM andon._commit_locally();
    UPDATE andon.actions SET outcome = ending, ended_at = clock_timestamp()
    WHERE id = action AND outcome = 'unknown';
END $$;
SELECT andon._expose('andon.end_action', 'worker');

-- The actions with a stop's scope that were under way within `margin` of it, or never ended.
-- Past 1,000, those that had not ended by the stop come first, then the latest.
CREATE FUNCTION andon.actions_around(at_epoch bigint, margin interval DEFAULT '1 minute')
RETURNS json LANGUAGE sql STABLE AS $$
    SELECT coalesce(json_agg(action ORDER BY started_at), '[]') FROM (
        SELECT name, ref, executor, job, started_at, ended_at, outcome
        FROM andon.stops JOIN andon.log USING (epoch), andon.actions
        WHERE epoch = at_epoch AND stops.scope = ANY (actions.scopes)
          AND started_at BETWEEN log.at - interval '1 day'
              AND least(log.at + margin, (SELECT at FROM andon.log WHERE epoch = stops.lifted))
          AND (ended_at IS NULL OR ended_at > log.at - margin)
        ORDER BY ended_at DESC NULLS FIRST LIMIT 1000
    ) AS action
$$;
SELECT andon._expose('andon.actions_around', 'worker operator viewer');
