-- Putting jobs in, and deciding where each one waits.

-- Equality, for joining on a job's id. With a plain `=` the planner may read the whole primary key
-- instead of looking each id up, as it does when ANALYZE has found the queue all but empty.
CREATE OR REPLACE FUNCTION andon._is(id bigint, wanted bigint) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN id = ANY (ARRAY[wanted]);

-- A function, so that no caller's plan can make a join of it.
CREATE OR REPLACE FUNCTION andon._is_live(job_id bigint) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM andon.jobs WHERE id = job_id);
END $$;

CREATE OR REPLACE FUNCTION andon._carried(queue text, task text, scopes text[]) RETURNS text[]
LANGUAGE sql IMMUTABLE
RETURN ARRAY['all', 'queue:' || queue, 'task:' || andon._fold(task)] || scopes;

-- Limits on model: and tool: scopes count calls instead.
CREATE OR REPLACE FUNCTION andon._counts_jobs(scope text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN NOT starts_with(scope, 'model:') AND NOT starts_with(scope, 'tool:');

-- The limit on the jobs of one scope. Its own takes the place of its kind's.
CREATE OR REPLACE FUNCTION andon._limit_on(carried text) RETURNS SETOF andon.limits LANGUAGE sql STABLE AS $$
    SELECT * FROM andon.limits WHERE scope = carried COLLATE "C" AND andon._counts_jobs(carried)
    UNION ALL
    SELECT * FROM andon.limits WHERE scope = substring(carried FOR strpos(carried, ':')) || '*' COLLATE "C"
        AND andon._counts_jobs(carried)
    LIMIT 1
$$;

-- The limited scope that a job lines up under: one that keeps order, else the narrowest.
CREATE OR REPLACE FUNCTION andon._lane(queue text, task text, scopes text[], OUT lane text, OUT ordered boolean)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT carried, rule.concurrency = 1 INTO lane, ordered
    FROM unnest(andon._carried(queue, task, scopes)) AS carried, andon._limit_on(carried) AS rule
    ORDER BY rule.concurrency IS DISTINCT FROM 1, rule.scope = carried, rule.concurrency, carried
    LIMIT 1;
END $$;

-- Where a due job waits. It only saves the claim work: the claim decides for itself what may run.
CREATE OR REPLACE FUNCTION andon._placement(
    queue text, task text, scopes text[],
    OUT stage andon.stage, OUT lane text, OUT ordered boolean, OUT limits_version integer
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    any_stops boolean;
    any_limits boolean;
    scope text;
BEGIN
    SELECT head.stops_in_force > 0, settings.limited, settings.limits_version
    INTO STRICT any_stops, any_limits, limits_version FROM andon.head, andon.settings;
    IF any_limits THEN
        SELECT * INTO lane, ordered FROM andon._lane(queue, task, scopes);
    END IF;
    stage := CASE WHEN lane IS NULL THEN 'ready' ELSE 'held' END;
    ordered := coalesce(ordered, false);
    -- A claim skips a stopped queue whole, so those jobs are not in its way.
    IF any_stops AND NOT ordered THEN
        FOREACH scope IN ARRAY scopes || ('task:' || andon._fold(task)) LOOP
            IF andon._any_stopped(ARRAY[scope]) THEN
                stage := 'parked';
                lane := scope;
                EXIT;
            END IF;
        END LOOP;
    END IF;
END $$;

-- NOTIFY holds a lock of the whole cluster through its commit, so producers that all sent one
-- would commit one at a time. Of those that begin together only one does; a woken worker looks again.
CREATE OR REPLACE FUNCTION andon._notify_workers(queue text) RETURNS boolean LANGUAGE sql
RETURN pg_try_advisory_xact_lock(
        1634624512 + (hashtext(queue) & 255), (date_part('epoch', now()) * 100)::bigint::bit(31)::integer)
    AND pg_notify('andon_jobs', queue) IS NULL;

-- Moves jobs that are not running, and that the caller has locked, to where they now belong.
CREATE OR REPLACE FUNCTION andon._place(ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    IF coalesce(cardinality(ids), 0) = 0 THEN
        RETURN;
    END IF;
    WITH shapes AS MATERIALIZED (
        SELECT queue, task, scopes, array_agg(id) AS members FROM andon.jobs WHERE id = ANY (ids)
        GROUP BY queue, task, scopes
    ), placed AS MATERIALIZED (
        SELECT unnest(members) AS id, placement.*
        FROM shapes, andon._placement(queue, task, scopes) AS placement, andon._notify_workers(queue)
    )
    UPDATE andon.jobs SET
        -- Where order is kept, a job that is waiting to retry keeps its place at the front.
        (stage, lane) = (
            SELECT CASE WHEN later THEN 'scheduled' ELSE placed.stage END, CASE WHEN NOT later THEN placed.lane END
            FROM (SELECT run_at > moment AND NOT (placed.ordered AND failures > 0)) AS wait (later)),
        limits_version = placed.limits_version,
        waiting_for = NULL
    FROM placed WHERE andon._is(jobs.id, placed.id);
END $$;
SELECT andon._pin_plans('andon._place(bigint[])');

-- With longer arguments a job's row would reach the size at which PostgreSQL compresses it.
CREATE OR REPLACE FUNCTION andon._fits_in_row(line text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN octet_length(line) <= 1500;

-- Stores large arguments, and returns what stands for them in their job's row.
CREATE OR REPLACE FUNCTION andon._set_apart(job_id bigint, line text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO andon.payloads VALUES (job_id, line) RETURNING job INTO STRICT job_id;
    RETURN '';
END $$;

-- Takes checked input: one JSON object a line, and folded names. Returns the ids, in order.
-- If the jobs' scopes differ, `job_scopes` has a line for each job, with tabs between its scopes.
CREATE OR REPLACE FUNCTION andon.enqueue_lines(
    task text, lines text, queue text, scopes text[] DEFAULT NULL, priority integer DEFAULT 0,
    delay double precision DEFAULT NULL, run_at timestamptz DEFAULT NULL, unique_key text DEFAULT NULL,
    parent bigint DEFAULT NULL, trace text DEFAULT NULL, timeout double precision DEFAULT NULL,
    expires_in double precision DEFAULT NULL, expires_at timestamptz DEFAULT NULL, job_scopes text DEFAULT NULL
) RETURNS text LANGUAGE plpgsql
-- A custom plan would copy `lines` several times, and with less memory a batch would go through a file.
SET plan_cache_mode = force_generic_plan SET work_mem = '64MB' AS $$
#variable_conflict use_column
DECLARE
    moment timestamptz := clock_timestamp();
    due timestamptz;
    placement record;
    ids text;
    notified boolean;
BEGIN
    scopes := nullif(scopes, '{}');
    due := coalesce(run_at, moment + make_interval(secs => delay), moment);
    expires_at := coalesce(expires_at, moment + make_interval(secs => expires_in));
    IF expires_at <= due AND due > moment THEN
        PERFORM andon._refuse('the job would expire before it is due: expires counts from the enqueue');
    END IF;
    placement := andon._placement(queue, task, scopes);
    IF due > moment THEN
        placement.stage := 'scheduled';
        placement.lane := NULL;
    END IF;
    IF job_scopes IS NOT NULL AND unique_key IS NULL THEN
        WITH added AS (
            INSERT INTO andon.jobs (id, enqueued_at, run_at, stage, lane, limits_version, priority, queue, task,
                                    arguments, scopes, parent, trace, timeout, expires_at)
            SELECT id, moment, due, CASE WHEN due > moment THEN 'scheduled' ELSE own.stage END,
                   CASE WHEN due <= moment THEN own.lane END, own.limits_version, priority, queue, task,
                   CASE WHEN andon._fits_in_row(line) THEN line ELSE andon._set_apart(id, line) END, own_scopes, parent,
                   trace, timeout, expires_at
            FROM (SELECT nextval('andon.jobs_id_seq') AS id, line, nullif(string_to_array(names, E'\t'), '{}') AS own_scopes
                  FROM (SELECT string_to_table(lines COLLATE "C", E'\n'), string_to_table(job_scopes COLLATE "C", E'\n'))
                      AS given (line, names)) AS numbered,
                andon._placement(queue, task, own_scopes) AS own
            RETURNING id
        )
        SELECT string_agg(id::text, ',') INTO ids FROM added;
    ELSIF unique_key IS NULL AND strpos(lines COLLATE "C", E'\n') > 0 THEN
        WITH added AS (
            INSERT INTO andon.jobs (id, enqueued_at, run_at, stage, lane, limits_version, priority, queue, task,
                                    arguments, scopes, parent, trace, timeout, expires_at)
            SELECT id, moment, due, placement.stage, placement.lane, placement.limits_version, priority, queue, task,
                   CASE WHEN andon._fits_in_row(line) THEN line ELSE andon._set_apart(id, line) END, scopes, parent, trace,
                   timeout, expires_at
            FROM (SELECT nextval('andon.jobs_id_seq') AS id, line
                  FROM (SELECT string_to_table(lines COLLATE "C", E'\n')) AS given (line)) AS numbered
            RETURNING id
        )
        SELECT string_agg(id::text, ',') INTO ids FROM added;
    ELSE
        -- One job. Another that holds its key may finish between the two statements, hence the loop.
        FOR try IN 1..100 LOOP
            INSERT INTO andon.jobs (enqueued_at, run_at, stage, lane, limits_version, priority, queue, task,
                                    arguments, scopes, parent, trace, unique_key, timeout, expires_at)
            SELECT moment, due, placement.stage, placement.lane, placement.limits_version, priority, queue, task,
                   CASE WHEN andon._fits_in_row(lines) THEN lines ELSE '' END, scopes, parent, trace, unique_key,
                   timeout, expires_at
            ON CONFLICT (task, unique_key) WHERE unique_key IS NOT NULL DO NOTHING
            RETURNING id INTO ids;
            IF FOUND AND NOT andon._fits_in_row(lines) THEN
                lines := andon._set_apart(ids::bigint, lines);
            END IF;
            EXIT WHEN FOUND;
            SELECT id INTO ids FROM andon.jobs
            WHERE task = enqueue_lines.task COLLATE "C" AND unique_key = enqueue_lines.unique_key COLLATE "C";
            EXIT WHEN FOUND;
        END LOOP;
    END IF;
    IF ids IS NULL THEN
        RAISE EXCEPTION 'the job was not stored: a trigger or rule on andon.jobs discards it';
    END IF;
    notified := andon._notify_workers(queue);
    RETURN ids;
END $$;
SELECT andon._expose(
    'andon.enqueue_lines(text, text, text, text[], integer, double precision, timestamptz, text, bigint, text, '
        || 'double precision, double precision, timestamptz, text)',
    'producer worker operator');

-- The same for jobs that are due now. Each transaction sets up every expression that it reaches, so the usual
-- enqueue has one statement to itself: one small job, with no stop or limit anywhere.
CREATE OR REPLACE FUNCTION andon.enqueue_now(
    task text, lines text, queue text, scopes text[], priority integer, parent bigint DEFAULT NULL,
    trace text DEFAULT NULL, OUT ids text
) LANGUAGE plpgsql AS $$
#variable_conflict use_column
DECLARE
    moment timestamptz := clock_timestamp();
    notified boolean;
BEGIN
    IF andon._fits_in_row(lines) AND strpos(lines COLLATE "C", E'\n') = 0 THEN
        INSERT INTO andon.jobs (enqueued_at, run_at, stage, limits_version, priority, queue, task,
                                arguments, scopes, parent, trace)
        SELECT moment, moment, 'ready', -1, priority, queue, task, lines, nullif(scopes, '{}'), parent, trace
        FROM andon.head WHERE stops_in_force = 0 AND NOT (SELECT limited FROM andon.settings)
        RETURNING id::text, andon._notify_workers(queue) INTO ids, notified;
    END IF;
    IF ids IS NULL THEN
        ids := andon.enqueue_lines(task, lines, queue, scopes, priority, parent => parent, trace => trace);
    END IF;
END $$;
SELECT andon._expose('andon.enqueue_now(text, text, text, text[], integer, bigint, text)', 'producer worker operator');

-- Several callers' enqueues, in one commit. Each item lists the first seven arguments of `enqueue_lines` and
-- the trace, and its reply is what that returns. Items with the same options are stored as one.
CREATE OR REPLACE FUNCTION andon.enqueue_together(items jsonb) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        WITH given AS MATERIALIZED (
            SELECT place, item - 1 AS options, item ->> 1 AS lines,
                   cardinality(string_to_array((item ->> 1) COLLATE "C", E'\n')) AS jobs
            FROM jsonb_array_elements(items) WITH ORDINALITY AS listed (item, place)
        ), stored AS MATERIALIZED (
            SELECT array_agg(place ORDER BY place) AS places, array_agg(jobs ORDER BY place) AS counts,
                   string_to_array(andon.enqueue_lines(
                       options ->> 0, string_agg(lines, E'\n' ORDER BY place), options ->> 1,
                       ARRAY(SELECT jsonb_array_elements_text(nullif(options -> 2, 'null'))), (options ->> 3)::integer,
                       (options ->> 4)::float8, (options ->> 5)::timestamptz, trace => options ->> 6
                   ), ',') AS ids
            FROM given GROUP BY options
        )
        SELECT json_agg(array_to_string(ids[through - jobs + 1:through], ',') ORDER BY place)
        FROM stored, LATERAL (
            SELECT place, jobs, sum(jobs) OVER (ORDER BY place) AS through FROM unnest(places, counts) AS own (place, jobs)
        ) AS caller);
END $$;
SELECT andon._expose('andon.enqueue_together(jsonb)', 'producer worker operator');
