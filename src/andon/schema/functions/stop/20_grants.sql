-- Executors and their leased grants.

-- Changes with a restart, a failover, a restore or a copy, after which executors may hold grants that
-- this database has no row for. It outlasts the crash of one server process, which loses no renewal.
CREATE OR REPLACE FUNCTION andon._incarnation() RETURNS text LANGUAGE sql STABLE AS $$
    SELECT extract(epoch FROM pg_postmaster_start_time()) || ' ' || 'andon.head'::regclass::oid
        || ' ' || (SELECT oid FROM pg_database WHERE datname = current_database())
$$;

CREATE OR REPLACE FUNCTION andon._register(report jsonb) RETURNS andon.executors LANGUAGE plpgsql AS $$
DECLARE
    executor andon.executors := jsonb_populate_record(NULL::andon.executors, report -> 'identity');
    since bigint := (SELECT epoch FROM andon.head);
BEGIN
    IF NOT coalesce(executor.lease BETWEEN 0.1 AND 60, false) THEN
        PERFORM andon._refuse('a lease lasts at most 60 seconds');
    END IF;
    -- One that held grants before has lost its row, and owes a report on the stops of its lifetime.
    IF report ->> 'epoch' IS NOT NULL THEN
        since := least((report ->> 'epoch')::bigint, coalesce((
            SELECT max(epoch) FROM andon.log
            WHERE at < clock_timestamp() - make_interval(secs => (report ->> 'age')::float8)), 0));
    END IF;
    UPDATE andon.incarnation SET longest_lease = executor.lease WHERE longest_lease < executor.lease;
    INSERT INTO andon.executors (id, name, kind, host, pid, scopes, lease, schema_version, acknowledged, cleared)
    VALUES (executor.id, executor.name, executor.kind, executor.host, executor.pid, executor.scopes,
            executor.lease, executor.schema_version, since, since)
    RETURNING * INTO STRICT executor;
    RETURN executor;
END $$;

-- Stores an executor's outcome for each stop that it has not cleared, up to an epoch.
CREATE OR REPLACE FUNCTION andon._acknowledge(reporter andon.executors, up_to bigint, progress jsonb)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO andon.outcomes AS known
        (stop, executor, name, host, pid, acknowledged_at, stopped_at, work, bystanders)
    SELECT stops.epoch, reporter.id, reporter.name, reporter.host, reporter.pid, clock_timestamp(),
           CASE WHEN coalesce(stop_progress.work, '[]') = '[]' THEN clock_timestamp() END,
           coalesce(stop_progress.work, '[]'), coalesce(stop_progress.bystanders, '[]')
    FROM andon.stops
    LEFT JOIN jsonb_to_recordset(progress) AS stop_progress (epoch bigint, work jsonb, bystanders jsonb)
        USING (epoch)
    WHERE stops.epoch > reporter.cleared AND stops.epoch <= up_to
    ON CONFLICT (stop, executor) DO UPDATE SET
        acknowledged_at = coalesce(known.acknowledged_at, excluded.acknowledged_at),
        stopped_at = excluded.stopped_at, expired_at = NULL,
        work = excluded.work, bystanders = excluded.bystanders
    WHERE known.stopped_at IS NULL;
END $$;

-- Every executor runs this and `read_grant` each second, and planning would be most of it.
-- The tables are nearly empty when the plans are made, so these must be told to use the indexes.
CREATE OR REPLACE FUNCTION andon.record_renewal(report jsonb) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off AS $$
DECLARE
    executor andon.executors;
    heard bigint := report ->> 'epoch';
BEGIN
    -- It was cut off or paused while the schema was upgraded.
    IF coalesce((report -> 'identity' ->> 'schema_version')::integer, 1) < {oldest_client} THEN
        PERFORM andon._refuse('this executor is too old for version {version} of schema andon. Upgrade Andon here');
    END IF;
    PERFORM andon._commit_locally();
    -- Raises if these are hidden. Then no stop could be made, so there must be no grant either.
    PERFORM FROM andon.stops, andon.log, andon.outcomes, andon.incarnation WHERE false;
    SELECT * INTO executor FROM andon.executors
    WHERE id = (report -> 'identity' ->> 'id')::uuid FOR UPDATE;
    IF NOT FOUND THEN
        executor := andon._register(report);
    ELSIF executor.serial >= (report ->> 'serial')::bigint THEN
        RAISE EXCEPTION 'this renewal was overtaken by a later one';
    END IF;
    -- An epoch from a history that this database has lost acknowledges nothing here.
    IF heard > executor.cleared AND andon._in_log(heard, (report ->> 'head')::uuid) THEN
        PERFORM andon._acknowledge(executor, heard, report -> 'progress');
        executor.acknowledged := greatest(executor.acknowledged, heard);
        IF report -> 'progress' = '[]' THEN
            executor.cleared := heard;
        ELSE
            SELECT greatest(executor.cleared, least(heard, min(epoch) - 1)) INTO executor.cleared
            FROM jsonb_to_recordset(report -> 'progress') AS stop_progress (epoch bigint, work jsonb)
            WHERE work <> '[]';
        END IF;
    END IF;
    UPDATE andon.executors SET
        serial = (report ->> 'serial')::bigint, renewed_at = clock_timestamp(), expired_at = NULL,
        dismissed = false, abandoned_queues = NULL,
        acknowledged = executor.acknowledged, cleared = executor.cleared,
        state = report ->> 'state', cause = report ->> 'cause', fix = report ->> 'fix',
        running = (report ->> 'running')::integer
    WHERE id = executor.id
    RETURNING serial INTO STRICT executor.serial;
END $$;
SELECT andon._expose('andon.record_renewal(jsonb)', 'worker');

-- An executor enforces the stop that is this log entry, and has no work left for it. Most executors
-- answer a stop so, all at once, and leave the rest to their next renewal. False if nothing was stored.
--
-- It does not wait for the disk. The observer's own commit makes durable all that its receipt rests on,
-- and if a crash comes first, that renewal says the same again.
CREATE OR REPLACE FUNCTION andon.report_stopped(reporter uuid, at_epoch bigint, entry uuid) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    -- As an assignment, this is not run as a query.
    setting text := set_config('synchronous_commit', 'off', true);
    moment timestamptz := clock_timestamp();
BEGIN
    INSERT INTO andon.outcomes (stop, executor, name, host, pid, acknowledged_at, stopped_at)
    SELECT at_epoch, id, name, host, pid, moment, moment FROM andon.executors
    WHERE id = reporter AND entry = (SELECT id FROM andon.log WHERE epoch = at_epoch)
    ON CONFLICT DO NOTHING;
    RETURN FOUND;
END $$;
SELECT andon._expose('andon.report_stopped(uuid, bigint, uuid)', 'worker');

-- The whole state, in one snapshot: the stops in force, and all made since the executor's epoch.
-- `stops` is null if that is still the latest. `diverged` means that the log lacks it.
CREATE OR REPLACE FUNCTION andon.read_grant(executor uuid, heard bigint, entry uuid) RETURNS json
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    latest record;
    since bigint := heard;
    diverged boolean := false;
    listed json;
BEGIN
    SELECT installation, epoch, id INTO STRICT latest FROM andon.head;
    IF latest.id IS DISTINCT FROM entry THEN
        IF heard IS NULL OR NOT andon._in_log(heard, entry) THEN
            since := (SELECT acknowledged FROM andon.executors WHERE id = executor);
            diverged := since IS NULL
                OR heard IS NOT NULL AND NOT EXISTS (SELECT FROM andon.log WHERE continues = entry);
        END IF;
        SELECT coalesce(json_agg(stop), '[]') INTO listed FROM (
            SELECT epoch, id, scope, false AS lifted FROM andon.stops WHERE lifted IS NULL
            UNION ALL
            SELECT epoch, id, scope, true FROM andon.stops WHERE epoch > since AND lifted IS NOT NULL
        ) AS stop;
    END IF;
    RETURN json_build_object('installation', latest.installation, 'epoch', latest.epoch,
        'head', latest.id, 'stops', listed, 'diverged', diverged);
END $$;
SELECT andon._expose('andon.read_grant(uuid, bigint, uuid)', 'worker');

-- The write commits before the stops are read. A stop commits before its observer reads the
-- executors. So a renewal that races a stop either sees it, or is seen by its receipt.
CREATE OR REPLACE PROCEDURE andon.renew(report jsonb, INOUT reply json DEFAULT NULL) LANGUAGE plpgsql AS $$
BEGIN
    CALL andon.read_committed();
    PERFORM andon.record_renewal(report);
    COMMIT;
    reply := andon.read_grant(
        (report -> 'identity' ->> 'id')::uuid, (report ->> 'epoch')::bigint, (report ->> 'head')::uuid);
END $$;
SELECT andon._expose('andon.renew(jsonb, json)', 'worker');

-- An executor has closed its gate for good, and all of its work is gone.
CREATE OR REPLACE FUNCTION andon.sign_off(executor uuid, progress jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    leaver andon.executors;
BEGIN
    PERFORM andon._commit_locally();
    DELETE FROM andon.executors WHERE id = executor RETURNING * INTO leaver;
    IF FOUND THEN
        PERFORM andon._acknowledge(leaver, (SELECT epoch FROM andon.head), progress);
    END IF;
END $$;
SELECT andon._expose('andon.sign_off(uuid, jsonb)', 'worker');

-- An executor has died, and a process that outlived it has seen all of its work end. It owes no stop
-- a report any more, but stays listed as dead, as somebody should know.
CREATE OR REPLACE FUNCTION andon.note_death(executor uuid) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    dead andon.executors;
    every_epoch constant bigint := 9223372036854775807;
BEGIN
    PERFORM andon._commit_locally();
    SELECT * INTO dead FROM andon.executors WHERE id = executor FOR UPDATE;
    IF FOUND THEN
        PERFORM andon._acknowledge(dead, every_epoch, '[]');
        UPDATE andon.executors SET died = true, cleared = every_epoch WHERE id = executor;
    END IF;
END $$;
SELECT andon._expose('andon.note_death(uuid)', 'worker');

CREATE OR REPLACE FUNCTION andon._is_silent(executor andon.executors) RETURNS boolean LANGUAGE sql AS $$
    SELECT executor.died OR executor.expired_at IS NOT NULL
        OR executor.renewed_at < clock_timestamp() - make_interval(secs => executor.lease)
$$;

-- Takes the silent executors with this name or id off the status, until they renew. Receipts take no
-- notice: nobody's word proves that their work has ended.
CREATE OR REPLACE FUNCTION andon.dismiss(named text) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    changed integer;
BEGIN
    -- A wait for a standby would keep the rows locked, and observers write to them.
    PERFORM andon._commit_locally();
    UPDATE andon.executors SET dismissed = true WHERE named IN (name, id::text) AND andon._is_silent(executors);
    GET DIAGNOSTICS changed = ROW_COUNT;
    IF changed > 0 THEN
        RETURN changed;
    ELSIF EXISTS (SELECT FROM andon.executors WHERE named IN (name, id::text)) THEN
        PERFORM andon._refuse('that executor is renewing its grant, so it cannot be dismissed');
    END IF;
    PERFORM andon._missing('no executor is named "' || named || '". `andon status` lists them');
END $$;
SELECT andon._expose('andon.dismiss(text)', 'operator');

CREATE OR REPLACE FUNCTION andon.note_scopes(scopes text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('synchronous_commit', 'off', true);
    INSERT INTO andon.seen_scopes AS seen (scope) SELECT DISTINCT unnest(scopes) ORDER BY 1
    ON CONFLICT (scope) DO UPDATE SET seen_at = excluded.seen_at
    WHERE seen.seen_at < excluded.seen_at - interval '1 minute';
END $$;
SELECT andon._expose('andon.note_scopes(text[])', 'worker');

-- Whether an executor has said that it carries a scope. `knows_scope` also asks the jobs.
CREATE OR REPLACE FUNCTION andon._is_reported(of_scope text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM andon.seen_scopes WHERE scope = of_scope COLLATE "C");
END $$;

-- The incarnation, as a lease to be waited out like any other. No row once that has been done.
SELECT andon._define_view('andon._unsettled', $$
    SELECT 'database' AS id, andon._incarnation() AS serial, longest_lease AS lease
    FROM andon.incarnation WHERE settled <> andon._incarnation()
$$);

-- The leases that seem to have stopped being renewed. The wall clock only picks what to watch.
CREATE OR REPLACE FUNCTION andon.silent_leases() RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    RETURN (SELECT coalesce(json_agg(silent), '[]') FROM (
        SELECT id::text, serial::text, lease, expired_at IS NOT NULL AS expired,
               renewed_at < moment - interval '5 minutes' AS long_gone
        FROM andon.executors
        WHERE renewed_at NOT BETWEEN (SELECT moment - interval '1.5 s') AND (SELECT moment + interval '1.5 s')
        UNION ALL
        SELECT *, false, false FROM andon._unsettled
    ) AS silent);
END $$;
SELECT andon._expose('andon.silent_leases()', 'worker operator');

-- An observer has watched these serials stand still for a whole lease.
CREATE OR REPLACE FUNCTION andon.mark_expired(leases jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    silent record;
BEGIN
    PERFORM andon._commit_locally();
    FOR silent IN SELECT * FROM jsonb_to_recordset(leases) AS lease (id text, serial text) ORDER BY id LOOP
        IF silent.id = 'database' THEN
            UPDATE andon.incarnation
            SET settled = silent.serial, longest_lease = greatest(5, (SELECT max(lease) FROM andon.executors))
            WHERE silent.serial = andon._incarnation();
        ELSE
            UPDATE andon.executors SET expired_at = clock_timestamp()
            WHERE id = silent.id::uuid AND serial = silent.serial::bigint AND expired_at IS NULL;
        END IF;
    END LOOP;
END $$;
SELECT andon._expose('andon.mark_expired(jsonb)', 'worker operator');

-- Forgets executors that vanished over 5 minutes ago, and whatever else has outlived its use.
-- The receipts that listed them keep doing so.
CREATE OR REPLACE FUNCTION andon.tidy() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    cutoff timestamptz := clock_timestamp() - (SELECT retention FROM andon.settings);
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtextextended('andon tidy', 0)) THEN
        RETURN;
    END IF;
    PERFORM andon._commit_locally();
    WITH gone AS (
        DELETE FROM andon.executors
        WHERE expired_at IS NOT NULL AND renewed_at < clock_timestamp() - interval '5 minutes'
        RETURNING *
    )
    INSERT INTO andon.outcomes AS known (stop, executor, name, host, pid, expired_at)
    SELECT log.epoch, gone.id, gone.name, gone.host, gone.pid, greatest(gone.expired_at, log.at)
    FROM gone JOIN andon.log ON log.epoch > gone.cleared
    WHERE log.kind = 'stop' AND log.at < gone.renewed_at + interval '5 minutes'
    ON CONFLICT (stop, executor) DO UPDATE SET expired_at = excluded.expired_at
    WHERE known.stopped_at IS NULL AND known.expired_at IS NULL;
    DELETE FROM andon.given_back WHERE executor NOT IN (SELECT id FROM andon.executors);
    DELETE FROM andon.seen_scopes WHERE scope = ANY (ARRAY(
        SELECT scope FROM andon.seen_scopes WHERE seen_at < least(cutoff, now() - interval '1 day') LIMIT 5000));
    PERFORM andon._tidy_calls(cutoff);
END $$;
SELECT andon._expose('andon.tidy()', 'worker');

-- The epoch, the stops in force and the executors.
CREATE OR REPLACE FUNCTION andon.stop_status() RETURNS json LANGUAGE sql STABLE AS $$
    SELECT json_build_object(
        'epoch', (SELECT epoch FROM andon.head),
        'stops', (
            SELECT coalesce(json_agg(stop ORDER BY epoch), '[]') FROM (
                SELECT epoch, stops.scope, who, reason, at,
                       known IS NOT FALSE OR sealed_at IS NULL OR andon._is_reported(stops.scope) AS known,
                       CASE WHEN quiet_at IS NOT NULL THEN 'quiet' WHEN presumed_at IS NOT NULL THEN 'presumed'
                            WHEN sealed_at IS NOT NULL THEN 'sealed' ELSE 'recorded' END AS state
                FROM andon.stops JOIN andon.log USING (epoch) WHERE lifted IS NULL
            ) AS stop),
        'executors', (
            SELECT coalesce(json_agg(executor ORDER BY name, started_at), '[]') FROM (
                SELECT id, name, kind, host, pid, scopes, lease, started_at, renewed_at, running,
                       acknowledged AS epoch, silent, died,
                       CASE WHEN silent THEN 'cut_off' ELSE state END AS state,
                       CASE WHEN died THEN 'its process has died, and all of its work has ended'
                            WHEN silent THEN 'it has not renewed its grant for '
                            || floor(extract(epoch FROM clock_timestamp() - renewed_at)) || ' s' ELSE cause END AS cause,
                       CASE WHEN silent THEN '' ELSE fix END AS fix
                FROM andon.executors, andon._is_silent(executors) AS silent
                WHERE renewed_at > clock_timestamp() - interval '5 minutes' AND NOT dismissed
            ) AS executor))
$$;
SELECT andon._expose('andon.stop_status()', 'worker operator viewer');
