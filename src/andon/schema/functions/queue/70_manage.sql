-- Looking at jobs and queues, and changing them by hand.

CREATE OR REPLACE FUNCTION andon._state(stage andon.stage, waiting_for text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE WHEN stage = 'running' THEN 'running' WHEN stage = 'waiting' OR waiting_for IS NOT NULL THEN 'waiting'
            ELSE 'queued' END;

-- A stored result may be followed by a tab and a copy that names its Python types.
CREATE OR REPLACE FUNCTION andon._json_form(result text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN split_part(result, E'\t', 1);

-- Live and ended jobs, in the states that users know.
SELECT andon._define_view('andon._all_jobs', $$
    SELECT id, task, queue, priority, attempt, failures, coalesce(scopes, '{}') AS scopes, parent, unique_key,
           andon._state(stage, waiting_for) AS state,
           enqueued_at, nullif(run_at, 'infinity') AS run_at, started_at, NULL::timestamptz AS finished_at,
           waiting_for, cancelled AS cancelling, NULL::bigint AS stop, NULL AS error,
           andon._arguments(id, arguments) AS arguments, NULL AS result
    FROM andon.jobs
    UNION ALL
    SELECT id, task, queue, priority, attempt, failures, coalesce(scopes, '{}'), parent, unique_key, state::text,
           enqueued_at, NULL, started_at, finished_at, NULL, false, stop, error, andon._arguments(id, arguments),
           andon._json_form(result)
    FROM andon.history
$$);

CREATE OR REPLACE FUNCTION andon.read_job(job_id bigint) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    found_job json;
BEGIN
    SELECT to_json(job) INTO found_job FROM (
        SELECT *,
            (SELECT value FROM andon.progress WHERE job = job_id) AS progress,
            ARRAY(SELECT json_build_object('attempt', attempt, 'at', at, 'executor', executor, 'error', error,
                                           'traceback', traceback)
                  FROM andon.errors WHERE job = job_id ORDER BY attempt) AS errors,
            ARRAY(SELECT json_build_object('name', name, 'at', at, 'finished', result IS NOT NULL,
                                           'kind', kind, 'skipped', skipped)
                  FROM andon.steps WHERE job = job_id ORDER BY position) AS steps,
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
SELECT andon._expose('andon.read_job(bigint)', 'everyone', pin_plans => true);

-- How a job ended, with its result as it is stored. All are NULL while it has not.
CREATE OR REPLACE FUNCTION andon.read_ending(job_id bigint, OUT state text, OUT result text, OUT error text)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT andon._is_live(job_id) THEN
        SELECT ended.state, ended.result, ended.error INTO state, result, error FROM andon.history AS ended WHERE id = job_id;
        IF NOT FOUND THEN
            PERFORM andon.read_job(job_id);  -- It says that there is no such job.
        END IF;
    END IF;
END $$;
SELECT andon._expose('andon.read_ending(bigint)', 'everyone', pin_plans => true);

-- The same for other languages.
CREATE OR REPLACE FUNCTION andon.read_result(job_id bigint) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT json_build_object('state', state, 'result', andon._json_form(result), 'error', error)
            FROM andon.read_ending(job_id) WHERE state IS NOT NULL);
END $$;
SELECT andon._expose('andon.read_result(bigint)', 'everyone', pin_plans => true);

-- Runs failed, stopped or cancelled jobs again, with fresh retries and their steps kept, and makes
-- scheduled ones due now. Returns the ids that changed; one whose unique key is taken does not.
CREATE OR REPLACE FUNCTION andon.retry(VARIADIC ids bigint[]) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    hurried bigint[];
    revived bigint[];
    queues text[];
    -- With no stop or limit anywhere, every job is ready, and need not be written twice.
    plain boolean := (SELECT stops_in_force = 0 AND NOT limited FROM andon.head, andon.settings);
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
                                arguments, scopes, started_at, parent, unique_key, trace, timeout)
        SELECT id, enqueued_at, moment, CASE WHEN plain THEN 'ready' ELSE 'scheduled' END::andon.stage,
               priority, attempt, -1, queue, task, arguments, scopes, started_at, parent, unique_key, trace, timeout
        FROM ended ON CONFLICT DO NOTHING RETURNING id, queue
    )
    SELECT array_agg(id), array_agg(DISTINCT queue) INTO revived, queues FROM added;
    DELETE FROM andon.history WHERE id = ANY (revived);
    DELETE FROM andon.lost_failures WHERE job = ANY (revived);
    PERFORM andon._prepare_retry(revived);
    PERFORM andon._place(hurried || CASE WHEN NOT plain THEN revived END);
    PERFORM andon._notify_workers(queue) FROM unnest(queues) AS queue;
    RETURN coalesce(hurried || revived, '{}');
END $$;
SELECT andon._expose('andon.retry(bigint[])', 'operator', pin_plans => true);

-- Runs the jobs that a stop interrupted again. Returns their ids.
CREATE OR REPLACE FUNCTION andon.requeue_stopped(at_epoch bigint) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    epochs bigint[] := andon._with_parts(at_epoch);
BEGIN
    -- No worker is then halfway through reporting such a job.
    PERFORM set_config('idle_in_transaction_session_timeout', '1s', true);
    PERFORM pg_advisory_xact_lock(andon._limits_lock());
    INSERT INTO andon.requeues SELECT epoch FROM andon.stops WHERE epoch = ANY (epochs) ON CONFLICT DO NOTHING;
    RETURN andon.retry(VARIADIC ARRAY(SELECT id FROM andon.history WHERE state = 'stopped' AND stop = ANY (epochs)));
END $$;
SELECT andon._expose('andon.requeue_stopped(bigint)', 'operator');

-- In one commit, or a parent could go on in between and take its stopped children for ended. The resume
-- comes last, as its lock holds up every stop.
CREATE OR REPLACE PROCEDURE andon.resume_and_requeue(
    scope text, at_epoch bigint, reason text, who text, INOUT ids bigint[] DEFAULT NULL
) LANGUAGE plpgsql AS $$
BEGIN
    CALL andon.read_committed();
    ids := andon.requeue_stopped(at_epoch);
    PERFORM andon.resume(scope, at_epoch, reason, who);
END $$;
SELECT andon._expose('andon.resume_and_requeue(text, bigint, text, text, bigint[])', 'operator');
