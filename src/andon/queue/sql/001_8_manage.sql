-- Looking at jobs and queues, and changing them by hand.

-- Live and ended jobs, in the states that users know.
CREATE VIEW andon._all_jobs AS
SELECT id, task, queue, priority, attempt, failures, coalesce(scopes, '{}') AS scopes, parent, unique_key,
       CASE WHEN stage = 'running' THEN 'running' WHEN stage = 'waiting' OR waiting_for IS NOT NULL THEN 'waiting'
            ELSE 'queued' END AS state,
       enqueued_at, nullif(run_at, 'infinity') AS run_at, started_at, NULL::timestamptz AS finished_at,
       waiting_for, cancelled AS cancelling, NULL::bigint AS stop, NULL AS error, arguments, NULL AS result
FROM andon.jobs
UNION ALL
SELECT id, task, queue, priority, attempt, failures, coalesce(scopes, '{}'), parent, unique_key, state::text,
       enqueued_at, NULL, started_at, finished_at, NULL, false, stop, error, arguments, result
FROM andon.history;

CREATE FUNCTION andon.read_job(job_id bigint) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    found_job json;
BEGIN
    SELECT to_json(job) INTO found_job FROM (
        SELECT *,
            (SELECT value FROM andon.progress WHERE job = job_id) AS progress,
            ARRAY(SELECT json_build_object('attempt', attempt, 'at', at, 'executor', executor, 'error', error,
                                           'traceback', traceback)
                  FROM andon.errors WHERE job = job_id ORDER BY attempt) AS errors,
            ARRAY(SELECT json_build_object('name', name, 'at', at, 'finished', result IS NOT NULL)
                  FROM andon.steps WHERE job = job_id ORDER BY at) AS steps,
            ARRAY(SELECT andon._approval(approvals) FROM andon.approvals WHERE job = job_id ORDER BY asked_at)
                AS approvals
        FROM andon._all_jobs WHERE id = job_id
    ) AS job;
    IF NOT FOUND THEN
        PERFORM andon._missing('there is no job ' || job_id
            || '. Its transaction may not have committed, or its history may have expired');
    END IF;
    RETURN found_job;
END $$;
SELECT andon._expose('andon.read_job', 'everyone');

-- How a job ended, or NULL while it has not.
CREATE FUNCTION andon.read_result(job_id bigint) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF EXISTS (SELECT FROM andon.jobs WHERE id = job_id) THEN
        RETURN NULL;
    END IF;
    RETURN coalesce(
        (SELECT json_build_object('state', state, 'result', result, 'error', error) FROM andon.history WHERE id = job_id),
        andon.read_job(job_id));
END $$;
SELECT andon._expose('andon.read_result', 'everyone');

-- Cancels jobs and their descendants. Returns the ids that it reached.
CREATE FUNCTION andon.cancel(VARIADIC ids bigint[]) RETURNS bigint[] LANGUAGE sql AS $$ SELECT andon._cancel(ids) $$;
SELECT andon._expose('andon.cancel', 'producer worker operator'), andon._pin_plans('andon.cancel');

-- Runs failed, stopped or cancelled jobs again, with fresh retries and their steps kept, and makes
-- scheduled ones due now. Returns the ids that changed; one whose unique key is taken does not.
CREATE FUNCTION andon.retry(VARIADIC ids bigint[]) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    hurried bigint[];
    revived bigint[];
BEGIN
    WITH changed AS (
        UPDATE andon.jobs SET run_at = moment
        WHERE id = ANY (ids) AND stage IN ('scheduled', 'held') AND run_at > moment RETURNING id
    )
    SELECT array_agg(id) INTO hurried FROM changed;
    WITH ended AS (
        SELECT * FROM andon.history WHERE id = ANY (ids) AND state <> 'done' ORDER BY id FOR UPDATE
    ), added AS (
        INSERT INTO andon.jobs (id, enqueued_at, run_at, stage, priority, attempt, limits_version, queue, task,
                                arguments, scopes, started_at, parent, unique_key, trace)
        SELECT id, enqueued_at, moment, 'scheduled', priority, attempt, -1, queue, task,
               arguments, scopes, started_at, parent, unique_key, trace
        FROM ended ON CONFLICT DO NOTHING RETURNING id
    )
    SELECT array_agg(id) INTO revived FROM added;
    DELETE FROM andon.history WHERE id = ANY (revived);
    PERFORM andon._place(hurried || revived);
    RETURN coalesce(hurried || revived, '{}');
END $$;
SELECT andon._expose('andon.retry', 'operator'), andon._pin_plans('andon.retry');

-- Runs the jobs that a lifted stop interrupted again. Returns their ids.
CREATE FUNCTION andon.requeue_stopped(at_epoch bigint) RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM andon.stops WHERE epoch = at_epoch AND lifted IS NOT NULL) THEN
        PERFORM andon._missing('there is no lifted stop at epoch ' || at_epoch);
    END IF;
    -- No worker is then halfway through reporting such a job.
    PERFORM set_config('idle_in_transaction_session_timeout', '1s', true);
    PERFORM pg_advisory_xact_lock(andon._limits_lock());
    INSERT INTO andon.requeues VALUES (at_epoch) ON CONFLICT DO NOTHING;
    RETURN andon.retry(VARIADIC ARRAY(SELECT id FROM andon.history WHERE state = 'stopped' AND stop = at_epoch));
END $$;
SELECT andon._expose('andon.requeue_stopped', 'operator');

-- The live jobs that carry a scope, and those that its stops interrupted.
CREATE FUNCTION andon.backlog(of_scope text) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    of_scope := andon._scope(of_scope);
    RETURN (
        SELECT json_build_object(
            'running', count(*) FILTER (WHERE stage = 'running'), 'queued', count(*) FILTER (WHERE stage <> 'running'),
            'stopped', (SELECT count(*) FROM andon.history JOIN andon.stops ON stop = epoch
                        WHERE state = 'stopped' AND scope = of_scope AND lifted IS NULL))
        FROM andon.jobs WHERE lane = of_scope OR andon._falls_under(queue, task, scopes, of_scope, NULL));
END $$;
SELECT andon._expose('andon.backlog', 'worker operator viewer');

-- Whether any executor, reported guard, live job or recent job carries a scope.
CREATE FUNCTION andon.knows_scope(of_scope text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM andon.seen_scopes WHERE scope = of_scope COLLATE "C")
        OR EXISTS (SELECT FROM andon.executors WHERE of_scope = ANY (scopes || 'all'::text))
        OR EXISTS (SELECT FROM andon.jobs WHERE andon._falls_under(queue, task, scopes, of_scope, NULL))
        OR EXISTS (
            SELECT FROM (SELECT queue, task, scopes FROM andon.history ORDER BY id DESC LIMIT 10000) AS recent
            WHERE andon._falls_under(queue, task, scopes, of_scope, NULL))
        OR EXISTS (
            SELECT FROM andon.history WHERE state = 'stopped' AND andon._falls_under(queue, task, scopes, of_scope, NULL));
END $$;
SELECT andon._expose('andon.knows_scope', 'worker operator viewer');

-- What can be stopped. Jobs are counted among the oldest and the newest 10,000 live ones.
CREATE FUNCTION andon.list_scopes() RETURNS json LANGUAGE sql STABLE AS $$
    SELECT coalesce(json_agg(listed ORDER BY scope), '[]') FROM (
        SELECT scope, sum(executors) AS executors, sum(jobs) AS jobs, max(seen_at) AS seen_at,
               EXISTS (SELECT FROM andon.stops WHERE stops.scope = carried.scope AND lifted IS NULL) AS stopped
        FROM (
            SELECT scope, 0 AS executors, 0 AS jobs, seen_at FROM andon.seen_scopes
            UNION ALL
            SELECT unnest(scopes || 'all'::text), 1, 0, renewed_at FROM andon.executors WHERE expired_at IS NULL
            UNION ALL
            SELECT unnest(andon._carried(queue, task, scopes)), 0, count(*), max(enqueued_at) FROM (
                (SELECT id, queue, task, scopes, enqueued_at FROM andon.jobs ORDER BY id LIMIT 10000)
                UNION
                (SELECT id, queue, task, scopes, enqueued_at FROM andon.jobs ORDER BY id DESC LIMIT 10000)
            ) AS sample GROUP BY queue, task, scopes
        ) AS carried GROUP BY scope
    ) AS listed
$$;
SELECT andon._expose('andon.list_scopes', 'worker operator viewer');

CREATE FUNCTION andon.queue_status() RETURNS json LANGUAGE sql STABLE AS $$
    SELECT coalesce(json_agg(queue ORDER BY name), '[]') FROM (
        SELECT queue AS name,
               coalesce(sum(jobs) FILTER (WHERE stage IN ('ready', 'held', 'parked')), 0) AS due,
               coalesce(sum(jobs) FILTER (WHERE stage = 'scheduled'), 0) AS scheduled,
               coalesce(sum(jobs) FILTER (WHERE stage = 'running'), 0) AS running,
               coalesce(sum(jobs) FILTER (WHERE stage = 'waiting'), 0) AS waiting,
               date_part('epoch', now() - min(since) FILTER (WHERE stage IN ('ready', 'held', 'parked'))) AS oldest_due
        FROM (
            SELECT queue, stage, count(*) AS jobs, min(run_at) AS since FROM andon.jobs GROUP BY queue, stage
            UNION ALL
            SELECT DISTINCT unnest(queues), 'running'::andon.stage, 0, NULL::timestamptz FROM andon.workers
        ) AS counted GROUP BY queue
    ) AS queue
$$;
SELECT andon._expose('andon.queue_status', 'worker operator viewer');
