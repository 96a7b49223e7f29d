-- Counting jobs, at a cost that does not grow with the queue.

-- The live jobs, in groups. A few are counted one by one. Of many, those at the front of each line
-- are, so that a short line shows beside a long one, and evenly spaced pages stand for the rest.
CREATE OR REPLACE FUNCTION andon._census() RETURNS SETOF andon._counted LANGUAGE plpgsql STABLE AS $$
DECLARE
    pages bigint := pg_relation_size('andon.jobs') / current_setting('block_size')::integer;
    -- Odd, so that it does not keep step with batches of a round size.
    stride bigint := pages / 240 | 1;
    oldest tid[] := ARRAY(SELECT ctid FROM andon.jobs ORDER BY id LIMIT CASE WHEN pages > 1100 THEN 2000 END);
    whole boolean := pages <= 1100 OR cardinality(oldest) < 2000;
    seen tid[] := oldest;
    queues text[];
    share integer;
BEGIN
    IF NOT whole THEN
        queues := ARRAY(SELECT andon._ready_queues());
        share := greatest(2000 / greatest(cardinality(queues), 1), 10);
        seen := seen || ARRAY(
            SELECT place FROM unnest(queues) AS name, LATERAL (
                SELECT array_agg(ctid) AS places, min(id) AS first FROM (
                    SELECT ctid, id FROM andon.jobs WHERE stage = 'ready' AND queue = name COLLATE "C"
                    ORDER BY -priority, id LIMIT share) AS front
            ) AS front,
            -- No index has the running jobs, but most were enqueued just before the next in line.
            unnest(places || ARRAY(SELECT ctid FROM andon.jobs WHERE id < first ORDER BY id DESC LIMIT share)) AS place
            UNION ALL
            SELECT job.ctid FROM unnest('{held,parked,running}'::andon.stage[]) AS its_stage,
                LATERAL (SELECT andon._lanes(its_stage) LIMIT 100) AS lanes (name), LATERAL (
                    SELECT ctid FROM andon.jobs WHERE stage = its_stage AND lane = name COLLATE "C"
                    ORDER BY -priority, id LIMIT 20) AS job
            UNION ALL
            (SELECT ctid FROM andon.jobs WHERE stage IN ('scheduled', 'waiting') ORDER BY run_at LIMIT 1000)
            UNION ALL
            (SELECT ctid FROM andon.jobs WHERE stage IN ('scheduled', 'waiting') ORDER BY run_at DESC LIMIT 1000));
    END IF;
    RETURN QUERY
    SELECT queue, task, scopes, CASE WHEN stage = 'parked' THEN lane END,
           coalesce(nullif(andon._state(stage, waiting_for), 'queued'),
                    CASE WHEN run_at > statement_timestamp() THEN 'scheduled' ELSE 'due' END),
           min(run_at), sum(weight)::bigint, whole
    FROM (
        SELECT queue, task, scopes, lane, stage, waiting_for, run_at, 1 AS weight FROM andon.jobs WHERE ctid = ANY (seen)
        UNION ALL
        SELECT queue, task, scopes, lane, stage, waiting_for, run_at, stride
        FROM generate_series(stride / 2, pages - 1, stride) AS page, LATERAL (
            SELECT ctid, * FROM andon.jobs
            WHERE ctid > ('(' || page || ',0)')::tid AND ctid < ('(' || page + 1 || ',0)')::tid OFFSET 0) AS sample
        WHERE NOT whole AND sample.ctid NOT IN (SELECT unnest(seen))
    ) AS counted GROUP BY 1, 2, 3, 4, 5;
END $$;
SELECT andon._pin_plans('andon._census()');

CREATE OR REPLACE FUNCTION andon.queue_status() RETURNS json LANGUAGE sql STABLE SET lock_timeout = '500ms' AS $$
    SELECT coalesce(json_agg(queue ORDER BY name), '[]') FROM (
        SELECT queue AS name,
               coalesce(sum(jobs) FILTER (WHERE state = 'due'), 0) AS due,
               coalesce(sum(jobs) FILTER (WHERE state = 'scheduled'), 0) AS scheduled,
               coalesce(sum(jobs) FILTER (WHERE state = 'running'), 0) AS running,
               coalesce(sum(jobs) FILTER (WHERE state = 'waiting'), 0) AS waiting,
               date_part('epoch', clock_timestamp() - min(since) FILTER (WHERE state = 'due')) AS oldest_due,
               bool_and(bool_and(exact)) OVER () AS exact
        FROM (
            SELECT queue, state, since, jobs, exact FROM andon._census()
            UNION ALL
            SELECT DISTINCT unnest(queues), NULL, NULL::timestamptz, 0, true FROM andon.workers
        ) AS counted GROUP BY queue
    ) AS queue
$$;
SELECT andon._expose('andon.queue_status()', 'worker operator viewer');

-- The live jobs that carry a scope.
CREATE OR REPLACE FUNCTION andon.backlog(of_scope text) RETURNS json
LANGUAGE plpgsql STABLE SET lock_timeout = '500ms' SET plan_cache_mode = force_custom_plan AS $$
BEGIN
    of_scope := andon._scope(of_scope);
    RETURN (
        SELECT json_build_object(
            'running', coalesce(sum(jobs) FILTER (WHERE carries AND state = 'running'), 0),
            'queued', coalesce(sum(jobs) FILTER (WHERE carries AND state <> 'running'), 0),
            'exact', coalesce(bool_and(exact), true))
        FROM andon._census(),
            LATERAL (SELECT lane = of_scope OR andon._falls_under(queue, task, scopes, of_scope, NULL)) AS its (carries));
END $$;
SELECT andon._expose('andon.backlog(text)', 'worker operator viewer');

-- Whether any executor, reported guard, live job or recent job carries a scope.
CREATE OR REPLACE FUNCTION andon.knows_scope(of_scope text) RETURNS boolean
LANGUAGE plpgsql STABLE SET lock_timeout = '500ms' SET plan_cache_mode = force_custom_plan AS $$
BEGIN
    -- Apart, as even planning the rest fails while the jobs are locked or hidden.
    IF EXISTS (SELECT FROM andon.seen_scopes WHERE scope = of_scope COLLATE "C")
        OR EXISTS (SELECT FROM andon.dropped_scopes WHERE scope = of_scope COLLATE "C")
        OR EXISTS (SELECT FROM andon.executors WHERE of_scope = ANY (scopes || 'all'::text)) THEN
        RETURN true;
    END IF;
    RETURN EXISTS (SELECT FROM andon.jobs WHERE andon._falls_under(queue, task, scopes, of_scope, NULL))
        OR EXISTS (
            SELECT FROM (SELECT queue, task, scopes FROM andon.history ORDER BY id DESC LIMIT 10000) AS recent
            WHERE andon._falls_under(queue, task, scopes, of_scope, NULL))
        OR EXISTS (
            SELECT FROM andon.history WHERE state = 'stopped' AND andon._falls_under(queue, task, scopes, of_scope, NULL));
END $$;
SELECT andon._expose('andon.knows_scope(text)', 'worker operator viewer');

-- What can be stopped. With many jobs, their counts are estimates and a rare scope may be missing.
CREATE OR REPLACE FUNCTION andon.list_scopes() RETURNS json LANGUAGE sql STABLE SET lock_timeout = '500ms' AS $$
    SELECT coalesce(json_agg(listed ORDER BY scope), '[]') FROM (
        SELECT scope, sum(executors) AS executors, sum(jobs) AS jobs, max(seen_at) AS seen_at,
               andon._any_stopped(ARRAY[scope]) AS stopped, bool_and(bool_and(exact)) OVER () AS exact
        FROM (
            SELECT scope, 0 AS executors, 0 AS jobs, seen_at, true AS exact FROM andon.seen_scopes
            UNION ALL
            SELECT scope, 1, 0, renewed_at, true
            FROM andon.executors, LATERAL (SELECT DISTINCT unnest(scopes || 'all'::text)) AS each (scope)
            WHERE expired_at IS NULL
            UNION ALL
            SELECT scope, 0, jobs, statement_timestamp(), exact
            FROM andon._census(), LATERAL (SELECT DISTINCT unnest(andon._carried(queue, task, scopes))) AS each (scope)
        ) AS carried GROUP BY scope
    ) AS listed
$$;
SELECT andon._expose('andon.list_scopes()', 'worker operator viewer');

-- Ended attempts in each queue, in spans of `step` seconds. Span 0 is the present one, 1 the one before.
CREATE OR REPLACE FUNCTION andon.read_throughput(step integer, spans integer) RETURNS json
LANGUAGE sql STABLE SET lock_timeout = '500ms' AS $$
    SELECT coalesce(json_agg(span), '[]') FROM (
        SELECT queue, (floor(date_part('epoch', now()) / step) - floor(date_part('epoch', at) / step))::integer AS ago,
               sum(done) AS done, sum(failed) AS failed
        FROM andon.throughput WHERE at > now() - make_interval(secs => step * spans) GROUP BY 1, 2
    ) AS span WHERE ago BETWEEN 0 AND spans - 1
$$;
SELECT andon._expose('andon.read_throughput(integer, integer)', 'operator viewer');

CREATE OR REPLACE FUNCTION andon.count_approvals(most integer)
RETURNS bigint LANGUAGE sql STABLE SET lock_timeout = '500ms' AS $$
    SELECT count(*) FROM (
        SELECT FROM andon.approvals
        WHERE approved IS NULL AND expires_at > clock_timestamp() AND (andon._is_live(job) OR andon._is_request(job, digest))
        LIMIT most) AS pending
$$;
SELECT andon._expose('andon.count_approvals(integer)', 'operator viewer', pin_plans => true);
