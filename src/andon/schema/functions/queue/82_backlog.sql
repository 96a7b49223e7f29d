-- What one stop holds back, and what would still be held without it.

-- The queues and tasks that workers take, each with the scopes that its worker adds to a job's own.
CREATE OR REPLACE FUNCTION andon._takers() RETURNS TABLE (queue text, task text, scopes text[]) LANGUAGE sql STABLE AS $$
    SELECT queue, task.key, worker.scopes || ARRAY(SELECT jsonb_array_elements_text(task.value -> 'scopes'))
    FROM (SELECT DISTINCT queues, tasks, workers.scopes FROM andon.workers JOIN andon.executors ON id = executor
          WHERE NOT andon._is_silent(executors)) AS worker,
        unnest(queues) AS queue, jsonb_each(tasks) AS task
$$;

-- The queues and tasks that a scope reaches through the workers, as a zone's does. Each pair is two lines.
CREATE OR REPLACE FUNCTION andon._taken_under(scope text) RETURNS text[] LANGUAGE sql STABLE AS $$
    SELECT ARRAY(SELECT DISTINCT queue || E'\n' || task FROM andon._takers() WHERE scope = ANY (scopes))
$$;

-- Whether a stop of this scope holds a live job back. `taken` is from `_taken_under`.
CREATE OR REPLACE FUNCTION andon._holds(scope text, taken text[], queue text, task text, scopes text[], lane text)
RETURNS boolean LANGUAGE sql STABLE
RETURN lane = scope OR andon._falls_under(queue, task, scopes, scope, NULL) OR queue || E'\n' || task = ANY (taken);

CREATE OR REPLACE FUNCTION andon._other_stops(scopes text[], than bigint) RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT epoch FROM andon.stops WHERE scope = ANY (scopes COLLATE "C") AND lifted IS NULL AND epoch <> than);
END $$;
SELECT andon._pin_plans('andon._other_stops(text[], bigint)');

CREATE OR REPLACE FUNCTION andon.stop_backlog(at_epoch bigint) RETURNS json
LANGUAGE plpgsql STABLE SET lock_timeout = '500ms' SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    stopped text := (SELECT scope FROM andon.stops WHERE epoch = at_epoch);
    taken text[] := andon._taken_under(stopped);
    alone boolean := NOT EXISTS (SELECT FROM andon.stops WHERE lifted IS NULL AND epoch <> at_epoch);
BEGIN
    RETURN (
        WITH counted AS MATERIALIZED (
            SELECT * FROM andon._census()
        ), own AS (
            -- A job that a guard turned away waits for nothing but the stop.
            SELECT queue, task, scopes || lane AS scopes, CASE WHEN lane IS NULL THEN state ELSE 'due' END AS state, jobs
            FROM counted WHERE state <> 'running' AND andon._holds(stopped, taken, queue, task, scopes, lane)
            UNION ALL
            SELECT queue, task, scopes, 'interrupted', count(*) FROM andon.history
            WHERE state = 'stopped' AND stop = at_epoch GROUP BY queue, task, scopes
        ), no_taker AS MATERIALIZED (
            -- Every worker that takes these is under another stop.
            SELECT queue COLLATE "C", task COLLATE "C", array_agg(DISTINCT stops[1]) AS stops
            FROM andon._takers(), andon._other_stops(scopes, at_epoch) AS stops WHERE NOT alone
            GROUP BY 1, 2 HAVING bool_and(stops <> '{}')
        ), judged AS MATERIALIZED (
            SELECT state, jobs, CASE WHEN alone THEN '{}'
                ELSE andon._other_stops(andon._carried(queue, task, scopes), at_epoch) || no_taker.stops END AS holders
            FROM own LEFT JOIN no_taker USING (queue, task)
        )
        SELECT json_strip_nulls(json_build_object(
            'due', sum(jobs) FILTER (WHERE state = 'due' AND holders = '{}'),
            'later', sum(jobs) FILTER (WHERE state IN ('scheduled', 'waiting') AND holders = '{}'),
            'held', sum(jobs) FILTER (WHERE state <> 'interrupted' AND holders <> '{}'),
            'interrupted', sum(jobs) FILTER (WHERE state = 'interrupted'),
            'holders', ARRAY(SELECT DISTINCT unnest(holders) FROM judged),
            'exact', (SELECT bool_and(exact) FROM counted)))
        FROM judged);
END $$;
SELECT andon._expose('andon.stop_backlog(bigint)', 'operator viewer');
