-- Ending attempts. Every change is conditional on the attempt and its executor, so a zombie
-- overwrites nothing.

-- False if this worker has had the job, and its release of the task lacks one of the job's arguments.
CREATE OR REPLACE FUNCTION andon._fits(unfit_for uuid[], holder uuid) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN unfit_for IS NULL OR holder <> ALL (unfit_for);

-- Makes waiting jobs due. A running one is marked, in case it is just about to wait.
CREATE OR REPLACE FUNCTION andon._wake(ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    roused bigint[];
BEGIN
    WITH changed AS (
        UPDATE andon.jobs
        SET woken = true, run_at = CASE WHEN stage = 'waiting' THEN clock_timestamp() ELSE run_at END
        WHERE id = ANY (ids)
        RETURNING id, stage
    )
    SELECT array_agg(id) INTO roused FROM changed WHERE stage = 'waiting';
    PERFORM andon._place(roused);
END $$;

-- Moves jobs to history. An array that is NULL, or short, means done, with nothing to say.
CREATE OR REPLACE FUNCTION andon._archive(
    holder uuid, ids bigint[], attempts integer[], results text[],
    endings andon.ending[] DEFAULT NULL, errors text[] DEFAULT NULL, stops bigint[] DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    children bigint[];
    cancelled_ids bigint[];
BEGIN
    -- One pass over the primary key finds the rows, and a binary search finds each one's place in the arrays.
    -- A join would start the index scan anew for each job.
    WITH report AS (
        SELECT array_agg(id) AS sorted_ids, array_agg(place) AS places
        FROM (SELECT place, ids[place] AS id FROM (SELECT generate_subscripts(ids, 1)) AS each (place)
              ORDER BY id, attempts[place]) AS sorted
    ), ended AS (
        DELETE FROM andon.jobs
        WHERE id = ANY (ids) AND executor IS NOT DISTINCT FROM holder
          AND attempt = attempts[(SELECT places FROM report)[width_bucket(id, (SELECT sorted_ids FROM report))]]
        RETURNING id, enqueued_at, started_at, priority, attempt, failures, cancelled,
            (SELECT places FROM report)[width_bucket(id, (SELECT sorted_ids FROM report))] AS place,
            queue, task, arguments, scopes, parent, unique_key, trace, timeout
    ), kept AS (
        INSERT INTO andon.history (id, enqueued_at, started_at, priority, attempt, failures, queue, task,
            arguments, scopes, parent, unique_key, trace, timeout, finished_at, state, result, error, stop)
        SELECT id, enqueued_at, started_at, priority, attempt, failures, queue, task,
            arguments, scopes, parent, unique_key, trace, timeout, moment,
            CASE WHEN cancelled THEN 'cancelled' ELSE coalesce(endings[place], 'done') END,
            CASE WHEN NOT cancelled THEN results[place] END, errors[place], stops[place]
        FROM ended
        -- A job with a unique key may have been found by one that is not its parent.
        RETURNING id, parent IS NOT NULL OR unique_key IS NOT NULL AS is_child, state
    )
    SELECT array_agg(id) FILTER (WHERE is_child), array_agg(id) FILTER (WHERE state = 'cancelled')
    INTO children, cancelled_ids FROM kept WHERE is_child OR state = 'cancelled';
    -- A job that was cancelled while it ran may have enqueued more since.
    IF cancelled_ids IS NOT NULL AND holder IS NOT NULL THEN
        PERFORM andon._cancel(cancelled_ids);
    END IF;
    IF children IS NOT NULL THEN
        PERFORM andon._wake_parents(children);
    END IF;
END $$;

-- Undoes the claims of locked jobs, attempt and all. An attempt's number is what tells a zombie, so this is only
-- for jobs whose code cannot have begun, and only on a report that cannot undo their next claim too.
CREATE OR REPLACE FUNCTION andon._unclaim(holder uuid, ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF (SELECT jobs_budgeted FROM andon.settings) THEN
        PERFORM andon._refund_starts(ids, (SELECT scopes FROM andon.workers WHERE executor = holder));
    END IF;
    UPDATE andon.jobs SET stage = 'scheduled', lane = NULL, executor = NULL, attempt = attempt - 1,
        run_at = least(run_at, clock_timestamp()), started_at = CASE WHEN attempt > 1 THEN started_at END
    WHERE id = ANY (ids);
END $$;

-- The serial of the last job that this worker gave back before this report. NULL if it gives none back.
-- A report that was sent twice may arrive after the job has been claimed again, under the same attempt.
CREATE OR REPLACE FUNCTION andon._last_given_back(holder uuid, reported andon._outcome[]) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    latest bigint := (SELECT max(serial) FROM unnest(reported));
    before bigint;
BEGIN
    IF latest IS NOT NULL THEN
        INSERT INTO andon.given_back AS known VALUES (holder, 0)
        ON CONFLICT (executor) DO UPDATE SET serial = known.serial RETURNING serial INTO before;
        UPDATE andon.given_back SET serial = latest WHERE executor = holder AND serial < latest;
    END IF;
    RETURN before;
END $$;

-- Whether a job's current attempt has stored anything. A worker gives back each job that it does not know of,
-- and that includes one that it ran, if a failover has lost the end.
CREATE OR REPLACE FUNCTION andon._has_stored(job_id bigint, its_attempt integer, started_at timestamptz) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM andon.steps WHERE job = job_id AND at >= started_at)
        OR EXISTS (SELECT FROM andon.enqueues WHERE job = job_id AND attempt = its_attempt)
        OR EXISTS (SELECT FROM andon.events WHERE job = job_id AND attempt = its_attempt);
END $$;

CREATE OR REPLACE FUNCTION andon._settle(holder uuid, reported andon._outcome[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    last_given_back bigint := andon._last_given_back(holder, reported);
    outcomes andon._outcome[];
    kinds text[];
    ids bigint[];
    queues text[];
BEGIN
    WITH locked AS (
        SELECT report.id, report.attempt,
            CASE WHEN jobs.cancelled THEN 'cancelled'
                 WHEN report.kind = 'waiting' AND jobs.woken THEN 'released'
                 WHEN report.kind = 'not_begun' AND andon._has_stored(jobs.id, jobs.attempt, jobs.started_at) THEN 'released'
                 WHEN report.kind = 'stopped' AND EXISTS (SELECT FROM andon.requeues WHERE stop = report.stop)
                     THEN 'released'
                 ELSE report.kind END AS kind,
            report.error, report.traceback, report.delay, report.stop, report.scope, report.waiting_for, report.until
        FROM unnest(reported) AS report JOIN andon.jobs ON andon._is(jobs.id, report.id)
        WHERE jobs.attempt = report.attempt AND jobs.executor = holder AND (report.serial > last_given_back) IS NOT FALSE
        FOR UPDATE OF jobs
    ), noted AS (
        INSERT INTO andon.errors (job, attempt, executor, error, traceback)
        SELECT id, attempt, (SELECT name FROM andon.executors WHERE id = holder), error, traceback
        FROM locked WHERE error IS NOT NULL AND kind <> 'unfit'
        ON CONFLICT DO NOTHING
    )
    SELECT array_agg(ROW(id, attempt, kind, error, NULL, delay, stop, scope, waiting_for, until, NULL)::andon._outcome),
           array_agg(kind)
    INTO outcomes, kinds FROM locked;

    WITH changed AS (
        UPDATE andon.jobs SET
            -- A retry under no limit needs no placing, which would write its row once more.
            stage = CASE WHEN kind = 'turned_away' THEN 'parked' WHEN kind <> 'retry' OR lane IS NOT NULL THEN 'waiting'
                         WHEN delay > 0 THEN 'scheduled' ELSE 'ready' END::andon.stage,
            lane = CASE WHEN kind IN ('turned_away', 'waiting') THEN outcome.scope END,
            run_at = CASE kind WHEN 'retry' THEN moment + make_interval(secs => delay)
                               WHEN 'waiting' THEN coalesce(until, 'infinity') ELSE least(run_at, moment) END,
            failures = failures + (kind = 'retry')::integer,
            -- A suspect that gets as far as a wait is cleared.
            crashes = CASE kind WHEN 'crashed' THEN least(crashes + 1, 1000) WHEN 'waiting' THEN 0 ELSE crashes END,
            waiting_for = outcome.waiting_for,
            expires_at = NULL,
            executor = NULL
        FROM unnest(outcomes) AS outcome
        WHERE andon._is(jobs.id, outcome.id) AND kind IN ('retry', 'released', 'crashed', 'waiting', 'turned_away')
        RETURNING jobs.id, queue, stage, kind
    )
    SELECT array_agg(id) FILTER (WHERE stage = 'waiting' AND kind <> 'waiting'),
           array_agg(DISTINCT queue) FILTER (WHERE stage IN ('scheduled', 'ready'))
    INTO ids, queues FROM changed;
    PERFORM andon._place(ids), ARRAY(SELECT andon._notify_workers(unnest(queues)));

    IF kinds && '{failed, stopped, cancelled}' THEN
        UPDATE andon.jobs SET failures = failures + 1
        WHERE id = ANY (ARRAY(SELECT id FROM unnest(outcomes) WHERE kind = 'failed'));
        PERFORM andon._archive(holder, array_agg(id), array_agg(attempt), NULL,
            array_agg(kind::andon.ending), array_agg(error), array_agg(stop))
        FROM unnest(outcomes) WHERE kind IN ('failed', 'stopped', 'cancelled');
    END IF;

    IF kinds && '{unfit, not_begun}' THEN
        UPDATE andon.jobs SET unfit_for = unfit_for || holder, why_unfit = outcome.error
        FROM unnest(outcomes) AS outcome WHERE andon._is(jobs.id, outcome.id) AND kind = 'unfit';
        ids := ARRAY(SELECT id FROM unnest(outcomes) WHERE kind IN ('unfit', 'not_begun'));
        PERFORM andon._unclaim(holder, ids);
        PERFORM andon._place(ids);
    END IF;
END $$;
SELECT andon._pin_plans('andon._settle(uuid, andon._outcome[])');

-- Takes back the jobs of a worker that is gone. `silent` is the serial that the caller saw stand
-- still, or NULL for a worker that is no longer an executor at all.
CREATE OR REPLACE FUNCTION andon.rescue(dead uuid, silent bigint) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    worker andon.workers;
    outcomes andon._outcome[];
BEGIN
    PERFORM set_config('lock_timeout', '1s', true);
    PERFORM pg_advisory_xact_lock(uuid_hash_extended(dead, 0));
    -- With its row locked, a renewal is either seen here or finds the jobs gone.
    IF silent IS DISTINCT FROM (SELECT serial FROM andon.executors WHERE id = dead FOR UPDATE) THEN
        RETURN 0;
    END IF;
    DELETE FROM andon.workers WHERE executor = dead RETURNING * INTO worker;
    IF NOT FOUND THEN
        RETURN 0;
    END IF;
    UPDATE andon.executors SET abandoned_queues = worker.queues WHERE id = dead;
    SELECT array_agg(ROW(
        id, attempt,
        CASE WHEN stop.epoch IS NOT NULL THEN 'stopped'
             WHEN failures < (worker.tasks -> task ->> 'retries')::integer THEN 'retry' ELSE 'failed' END,
        CASE WHEN stop.epoch IS NULL THEN 'its worker was lost'
             ELSE '"' || stop.scope || '" was stopped at epoch ' || stop.epoch END,
        NULL, 0, stop.epoch, NULL, NULL, NULL, NULL)::andon._outcome)
    INTO outcomes
    FROM andon.jobs LEFT JOIN LATERAL (
        SELECT stops.epoch, scope FROM andon.stops
        WHERE stops.epoch > jobs.epoch AND scope = ANY (
            andon._carried(queue, task, scopes) || worker.scopes
            || ARRAY(SELECT jsonb_array_elements_text(worker.tasks -> task -> 'scopes')))
        ORDER BY stops.epoch LIMIT 1
    ) AS stop ON true
    WHERE executor = dead;
    PERFORM andon._settle(dead, outcomes);
    INSERT INTO andon.lost_failures SELECT id FROM unnest(outcomes) WHERE kind = 'failed' ON CONFLICT DO NOTHING;
    RETURN coalesce(cardinality(outcomes), 0);
END $$;
SELECT andon._expose('andon.rescue(uuid, bigint)', 'worker');

CREATE OR REPLACE PROCEDURE andon.rescue_jobs(dead uuid, silent bigint, INOUT rescued integer DEFAULT NULL)
LANGUAGE plpgsql AS $$
BEGIN
    CALL andon.read_committed();
    rescued := andon.rescue(dead, silent);
END $$;
SELECT andon._expose('andon.rescue_jobs(uuid, bigint, integer)', 'worker');
