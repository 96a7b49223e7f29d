-- Work that any worker does for all. Each call does a small batch, and can be repeated or raced.

-- The distinct lanes of one stage, by skipping through the index.
CREATE OR REPLACE FUNCTION andon._lanes(of_stage andon.stage) RETURNS SETOF text LANGUAGE sql STABLE AS $$
    WITH RECURSIVE found (lane) AS (
        SELECT '' COLLATE "C"
        UNION ALL
        SELECT (SELECT lane FROM andon.jobs WHERE stage = of_stage AND lane > found.lane ORDER BY stage, lane LIMIT 1)
        FROM found WHERE lane IS NOT NULL
    )
    SELECT lane FROM found WHERE lane > ''
$$;

CREATE OR REPLACE FUNCTION andon._ready_queues() RETURNS SETOF text LANGUAGE sql STABLE AS $$
    WITH RECURSIVE found (queue) AS (
        SELECT '' COLLATE "C"
        UNION ALL
        SELECT (SELECT queue FROM andon.jobs WHERE stage = 'ready' AND queue > found.queue ORDER BY queue LIMIT 1)
        FROM found WHERE queue IS NOT NULL
    )
    SELECT queue FROM found WHERE queue > ''
$$;

-- Spares each claim from reading all the stops in force. A stop does not do this itself, as it would then
-- take longer the more there are. A claim uses the cache only if it is of the latest log entry.
CREATE OR REPLACE FUNCTION andon._cache_stops(rules andon._rules) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- At most once a second, however fast the stops come.
    IF NOT EXISTS (
        SELECT FROM andon.stop_cache
        WHERE head = rules.head OR built_at BETWEEN clock_timestamp() - interval '1 second' AND clock_timestamp()
    ) AND pg_try_advisory_xact_lock(hashtextextended('andon stop cache', 0)) THEN
        INSERT INTO andon.stop_cache VALUES (true, rules.head, clock_timestamp(), rules.stops)
        ON CONFLICT (one) DO UPDATE SET head = excluded.head, built_at = excluded.built_at, scopes = excluded.scopes;
    END IF;
END $$;

-- Ends one batch of the jobs that did not start in time. No claim takes them meanwhile. Returns how many.
CREATE OR REPLACE FUNCTION andon._expire(moment timestamptz, batch integer) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    ids bigint[] := ARRAY(
        SELECT id FROM andon.jobs WHERE expires_at <= moment AND stage::text <> 'running'
        ORDER BY expires_at LIMIT batch FOR UPDATE SKIP LOCKED);
BEGIN
    IF ids <> '{}' THEN
        PERFORM andon._archive(NULL, array_agg(id), array_agg(attempt), NULL,
            array_agg('cancelled'::andon.ending), array_agg('it expired before it could start'::text))
        FROM andon.jobs WHERE id = ANY (ids);
    END IF;
    RETURN cardinality(ids);
END $$;

-- Moves jobs whose time has come, whose stop was lifted, or that are in the claim's way.
-- Returns how many moved.
CREATE OR REPLACE FUNCTION andon.sweep(queues text[]) RETURNS integer LANGUAGE plpgsql
SET lock_timeout = '500ms' AS $$
DECLARE
    batch constant integer := 2000;
    moment timestamptz := clock_timestamp();
    rules andon._rules;
    ids bigint[];
    name text COLLATE "C";
    expired integer;
BEGIN
    PERFORM set_config('synchronous_commit', 'off', true);
    expired := andon._expire(moment, batch);
    PERFORM andon._place(andon._apply_templates());
    SELECT * INTO STRICT rules FROM andon._rules;
    rules.stops := rules.stops || '{}';
    PERFORM andon._cache_stops(rules);
    -- A waiting job has a lane if one of its branches came to a stopped scope. The resume makes it due.
    UPDATE andon.jobs SET run_at = moment WHERE id = ANY (ARRAY(
        SELECT job.id FROM andon._lanes('waiting') AS scope, LATERAL (
            SELECT id FROM andon.jobs WHERE stage = 'waiting' AND lane = scope COLLATE "C"
            ORDER BY -priority, id LIMIT batch FOR UPDATE SKIP LOCKED) AS job
        WHERE NOT rules.stops ? scope LIMIT batch));
    ids := ARRAY(
        SELECT id FROM andon.jobs WHERE stage IN ('scheduled', 'waiting') AND run_at <= moment
        ORDER BY run_at LIMIT batch FOR UPDATE SKIP LOCKED);
    ids := ids || ARRAY(
        SELECT job.id FROM andon._lanes('parked') AS scope, LATERAL (
            SELECT id FROM andon.jobs WHERE stage = 'parked' AND lane = scope COLLATE "C"
            ORDER BY -priority, id LIMIT batch FOR UPDATE SKIP LOCKED) AS job
        WHERE NOT rules.stops ? scope LIMIT batch);
    IF rules.limits_version IS NULL THEN
        ids := ids || ARRAY(
            SELECT id FROM andon.jobs WHERE stage = 'held' AND lane IS NOT NULL LIMIT batch FOR UPDATE SKIP LOCKED);
    END IF;
    IF rules.stops <> '{}' OR rules.limits_version IS NOT NULL THEN
        FOREACH name IN ARRAY queues LOOP
            EXIT WHEN cardinality(ids) >= 2 * batch;
            -- The claim passes hindered jobs by, so they gather at the front.
            IF andon._hindered(name, rules, 20) <> '{}' THEN
                ids := ids || ARRAY(
                    -- As text, or the planner may read all of jobs_ready to find these ids.
                    SELECT id FROM andon.jobs WHERE id = ANY (andon._hindered(name, rules, batch)) AND stage::text = 'ready'
                    FOR UPDATE SKIP LOCKED);
            END IF;
        END LOOP;
    END IF;
    PERFORM andon._place(ids);
    RETURN cardinality(ids) + expired;
END $$;
SELECT andon._expose('andon.sweep(text[])', 'worker', pin_plans => true);

CREATE OR REPLACE FUNCTION andon._hindered(name text, rules andon._rules, among integer) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT id FROM (
            SELECT id, queue, task, scopes, limits_version FROM andon.jobs
            WHERE stage = 'ready' AND queue = name COLLATE "C" ORDER BY -priority, id LIMIT among) AS front
        WHERE rules.stops ? ('task:' || andon._fold(task))
           OR NOT andon._unhindered(queue, task, scopes, limits_version, rules.stops, rules.limits_version, rules.broad));
END $$;

-- Hands one worker some of the jobs of its tasks that failed with a lost worker, for its app's on_failure hooks.
CREATE OR REPLACE FUNCTION andon._take_lost_failures(holder uuid) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    failures json;
BEGIN
    WITH taken AS MATERIALIZED (
        SELECT job, task, attempt, error FROM andon.lost_failures, LATERAL (
            SELECT task, attempt, error FROM andon.history WHERE id = job AND state::text = 'failed' OFFSET 0) AS ended
        WHERE (SELECT tasks FROM andon.workers WHERE executor = holder) ? task
        LIMIT 200 FOR UPDATE OF lost_failures SKIP LOCKED
    ), gone AS (
        DELETE FROM andon.lost_failures WHERE job = ANY (ARRAY(SELECT job FROM taken))
    )
    SELECT json_agg(json_build_array(task, json_build_object('id', job, 'attempt', attempt, 'kind', 'failed', 'error', error)))
    INTO failures FROM taken;
    RETURN coalesce(failures, '[]');
END $$;

-- Adds a worker's counts of ended attempts. Returns its jobs that were cancelled, the workers that left
-- jobs behind and are no longer executors, and the failures that it is to tell its app of.
CREATE OR REPLACE FUNCTION andon.check_in(holder uuid, counts jsonb) RETURNS json LANGUAGE plpgsql
SET lock_timeout = '500ms' AS $$
BEGIN
    PERFORM set_config('synchronous_commit', 'off', true);
    INSERT INTO andon.throughput AS sums
    SELECT date_bin('10 seconds', clock_timestamp(), 'epoch'), key, (value -> 0)::bigint, (value -> 1)::bigint
    FROM jsonb_each(counts) ORDER BY key
    ON CONFLICT (at, queue) DO UPDATE SET done = sums.done + excluded.done, failed = sums.failed + excluded.failed;
    PERFORM andon._succeed(holder);
    RETURN json_build_object(
        'incarnation', andon._incarnation(),
        'cancelled', ARRAY(SELECT json_build_array(id, attempt) FROM andon.jobs WHERE cancelled AND executor = holder),
        'failures', andon._take_lost_failures(holder),
        'gone', ARRAY(
            SELECT executor FROM andon.workers WHERE NOT EXISTS (SELECT FROM andon.executors WHERE id = executor)));
END $$;
SELECT andon._expose('andon.check_in(uuid, jsonb)', 'worker', pin_plans => true);

-- The queues and tasks of due jobs that no live worker takes. Such jobs gather at the front.
CREATE OR REPLACE FUNCTION andon.unserved() RETURNS json LANGUAGE plpgsql STABLE
SET lock_timeout = '500ms' AS $$
BEGIN
    RETURN (
        WITH live AS MATERIALIZED (
            SELECT executor, queues, tasks FROM andon.workers JOIN andon.executors ON id = executor
            WHERE NOT andon._is_silent(executors)
        ), front AS (
            SELECT job.* FROM andon._ready_queues() AS name, LATERAL (
                SELECT queue, task, scopes, unfit_for, why_unfit FROM andon.jobs
                WHERE stage = 'ready' AND queue = name COLLATE "C"
                ORDER BY -priority, id LIMIT 100) AS job
            UNION ALL
            SELECT job.* FROM (SELECT andon._lanes('held') LIMIT 200) AS lanes (name), LATERAL (
                SELECT queue, task, scopes, unfit_for, why_unfit FROM andon.jobs
                WHERE stage = 'held' AND lane = name COLLATE "C"
                ORDER BY -priority, id LIMIT 5) AS job
        )
        SELECT coalesce(json_agg(pair), '[]') FROM (
            SELECT queue, task, max(why_unfit) AS unfit
            FROM (SELECT DISTINCT * FROM front) AS shapes
            WHERE NOT EXISTS (SELECT FROM live WHERE queue = ANY (queues) AND tasks ? task AND andon._fits(unfit_for, executor))
              AND NOT andon._any_stopped(andon._carried(queue, task, scopes))
            GROUP BY queue, task
        ) AS pair);
END $$;
SELECT andon._expose('andon.unserved()', 'worker operator viewer', pin_plans => true);
