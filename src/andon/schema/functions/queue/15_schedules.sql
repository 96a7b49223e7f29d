-- Schedules. Workers read the cron expressions; the database has the clock, and lets each tick happen once.

-- Makes or replaces a schedule. `given.next_at` is its first tick after `given.tick`.
CREATE OR REPLACE FUNCTION andon._save_schedule(given andon.schedules) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    given.next_at := CASE WHEN given.tick <= moment THEN given.next_at ELSE moment END;
    given.tick := moment;
    INSERT INTO andon.schedules AS old SELECT (given).*
    ON CONFLICT (name, in_code) DO UPDATE SET
        cron = given.cron, timezone = given.timezone, queue = given.queue, priority = given.priority,
        scopes = given.scopes, arguments = given.arguments, timeout = given.timeout, expires = given.expires,
        declared_by = given.declared_by,
        -- Ticks must not share a job that is no longer what they would enqueue, and may never start.
        last_job = CASE WHEN (old.queue, old.scopes, old.arguments) = (given.queue, given.scopes COLLATE "C", given.arguments)
                        THEN old.last_job END,
        -- A tick that is owed stays owed, as the new expression may only be another spelling of the old.
        tick = CASE WHEN old.next_at <= moment THEN old.tick ELSE moment END,
        next_at = least(old.next_at, given.next_at)
    WHERE old.task = given.task;
    IF NOT FOUND THEN
        PERFORM andon._refuse('schedule "' || given.name || '" belongs to task "'
            || (SELECT task FROM andon.schedules WHERE name = given.name AND NOT in_code)
            || '". Give this one another name, or unschedule that one first');
    END IF;
END $$;

CREATE OR REPLACE FUNCTION andon.save_schedule(fields text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM andon._save_schedule(jsonb_populate_record(NULL::andon.schedules, fields::jsonb || '{"in_code": false}'));
END $$;
SELECT andon._expose('andon.save_schedule(text)', 'producer worker operator', pin_plans => true);

-- When an executor started, or NULL if it is gone or cut off.
CREATE OR REPLACE FUNCTION andon._live_since(executor uuid) RETURNS timestamptz LANGUAGE sql STABLE AS $$
    SELECT started_at FROM andon.executors WHERE id = executor AND NOT andon._is_silent(executors)
$$;

-- A task has one schedule in code. While two releases run, it is that of the worker that started last.
CREATE OR REPLACE FUNCTION andon.declare_schedule(holder uuid, fields jsonb) RETURNS void LANGUAGE plpgsql
SET lock_timeout = '500ms' AS $$
BEGIN
    IF NOT EXISTS (
        SELECT FROM andon.schedules
        WHERE name = fields ->> 'name' COLLATE "C" AND in_code
          AND andon._live_since(declared_by) >= coalesce(andon._live_since(holder), 'infinity')
    ) THEN
        PERFORM andon._save_schedule(jsonb_populate_record(
            NULL::andon.schedules, fields || jsonb_build_object('in_code', true, 'declared_by', holder)));
    END IF;
END $$;
SELECT andon._expose('andon.declare_schedule(uuid, jsonb)', 'worker', pin_plans => true);

-- Returns whether there was one.
CREATE OR REPLACE FUNCTION andon.remove_schedule(its_name text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM andon.schedules WHERE name = its_name COLLATE "C" AND NOT in_code;
    IF NOT FOUND THEN
        IF EXISTS (SELECT FROM andon.schedules WHERE name = its_name COLLATE "C" AND andon._live_since(declared_by) IS NOT NULL) THEN
            PERFORM andon._refuse('schedule "' || its_name || '" is in the code of a running worker. '
                || 'Take cron= off that task, or stop "task:' || andon._fold(its_name) || '"');
        END IF;
        DELETE FROM andon.schedules WHERE name = its_name COLLATE "C";
    END IF;
    RETURN FOUND;
END $$;
SELECT andon._expose('andon.remove_schedule(text)', 'producer worker operator', pin_plans => true);

-- The schedules that a worker should look at now. One in code counts only for workers whose task has a cron.
CREATE OR REPLACE FUNCTION andon.due_schedules(with_cron text[], most integer) RETURNS json LANGUAGE plpgsql STABLE
SET lock_timeout = '500ms' AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    RETURN json_build_object('now', moment,
        'due', ARRAY(
            SELECT to_json(due) FROM (
                SELECT name, in_code, cron, timezone, tick FROM andon.schedules
                WHERE next_at <= moment AND (NOT in_code OR name = ANY (with_cron)) ORDER BY next_at LIMIT most) AS due),
        'due_in', (
            SELECT date_part('epoch', next_at - moment) FROM andon.schedules WHERE next_at > moment ORDER BY next_at LIMIT 1));
END $$;
SELECT andon._expose('andon.due_schedules(text[], integer)', 'worker', pin_plans => true);

-- Whether a job has never started, and cannot now: it is stopped, paused or waiting for a budget, or has no
-- worker that would take it.
CREATE OR REPLACE FUNCTION andon._cannot_start(job_id bigint) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
DECLARE
    job record;
BEGIN
    SELECT queue, task, stage, unfit_for, andon._carried(queue, task, scopes) AS carried INTO job FROM andon.jobs
    WHERE id = job_id AND attempt = 0;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    RETURN job.stage = 'waiting' OR andon._any_stopped(job.carried)
        OR EXISTS (SELECT FROM unnest(job.carried) AS carried, andon._limit_on(carried) WHERE concurrency = 0)
        OR NOT EXISTS (
            SELECT FROM andon.workers
            WHERE job.queue = ANY (queues) AND tasks ? job.task AND andon._live_since(executor) IS NOT NULL
              AND NOT andon._any_stopped(scopes) AND andon._fits(job.unfit_for, executor));
END $$;

-- Enqueues for each tick that is `due`, unless another worker has. Returns the schedules that it moved on.
CREATE OR REPLACE FUNCTION andon.fire_schedules(ticks jsonb) RETURNS json LANGUAGE plpgsql
SET lock_timeout = '500ms' AS $$
DECLARE
    seen record;
    schedule andon.schedules;
    fired json[] := '{}';
BEGIN
    FOR seen IN
        SELECT * FROM jsonb_to_recordset(ticks) AS each (
            name text, in_code boolean, cron text, timezone text, tick timestamptz, due timestamptz, next_at timestamptz)
    LOOP
        SELECT * INTO schedule FROM andon.schedules WHERE name = seen.name COLLATE "C" AND in_code = seen.in_code
        FOR UPDATE SKIP LOCKED;
        CONTINUE WHEN (schedule.tick, schedule.cron, schedule.timezone) IS DISTINCT FROM (seen.tick, seen.cron, seen.timezone);
        -- Ticks share a job that cannot start, or they would all run at once when it can.
        IF seen.due IS NOT NULL AND NOT andon._cannot_start(schedule.last_job) THEN
            schedule.last_job := andon.enqueue_lines(
                schedule.task, schedule.arguments, schedule.queue,
                andon._with_scopes(schedule.scopes, (SELECT scopes FROM andon.tasks WHERE name = schedule.task)),
                schedule.priority, run_at => seen.due, timeout => schedule.timeout, expires_in => schedule.expires);
        END IF;
        UPDATE andon.schedules SET tick = coalesce(seen.due, tick), next_at = seen.next_at, last_job = schedule.last_job
        WHERE name = schedule.name AND in_code = schedule.in_code;
        IF FOUND THEN
            fired := fired || to_json(seen);
        END IF;
    END LOOP;
    RETURN to_json(fired);
END $$;
SELECT andon._expose('andon.fire_schedules(jsonb)', 'worker', pin_plans => true);

CREATE OR REPLACE FUNCTION andon.read_schedules(of_task text, of_scope text, after text, after_in_code boolean, most integer)
RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_agg(schedule), '[]') FROM (
            SELECT name, task, cron, timezone, queue, scopes, arguments, in_code, last_job,
                   CASE WHEN NOT in_code OR andon._live_since(declared_by) IS NOT NULL THEN tick END AS next_at
            FROM andon.schedules
            WHERE (name, in_code) > (after COLLATE "C", after_in_code)
              AND (of_task IS NULL OR andon._fold(task) = andon._fold(of_task))
              AND (of_scope IS NULL OR andon._falls_under(queue, task, scopes, of_scope, NULL))
            ORDER BY name, in_code LIMIT most
        ) AS schedule);
END $$;
SELECT andon._expose('andon.read_schedules(text, text, text, boolean, integer)', 'everyone', pin_plans => true);
