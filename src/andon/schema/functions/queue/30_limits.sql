-- Limits on scopes, exact across the fleet.

-- Every claim holds this shared, and a change of limits holds it alone.
CREATE OR REPLACE FUNCTION andon._limits_lock() RETURNS bigint LANGUAGE sql IMMUTABLE RETURN 7020670233826915001;
-- Held by the one claim that may start limited jobs. Without it a count of the running jobs would
-- miss another worker's uncommitted claim.
CREATE OR REPLACE FUNCTION andon._admission_lock() RETURNS bigint LANGUAGE sql IMMUTABLE RETURN 7020670233826915002;

CREATE OR REPLACE FUNCTION andon._limit_name(given text) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    name text := andon._fold(given);
BEGIN
    IF name ~ '^[^:*]+:[*]$' THEN
        RETURN andon._scope(left(name, -1)) || '*';
    ELSIF right(name, 1) = '*' THEN
        PERFORM andon._refuse('the only wildcard is KIND:*, as in tenant:*');
    END IF;
    RETURN andon._scope(name);
END $$;

-- Replaces the limit on a scope. With neither a concurrency nor a rate, removes it.
CREATE OR REPLACE FUNCTION andon.set_limit(
    scope text, concurrency integer DEFAULT NULL, rate integer DEFAULT NULL, per interval DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    before andon.limits;
    prefix text;
BEGIN
    scope := andon._limit_name(scope);
    prefix := CASE WHEN right(scope, 1) = '*' THEN left(scope, -1) END;
    IF concurrency NOT BETWEEN 0 AND 1000000000 OR rate NOT BETWEEN 1 AND 999999999
        OR per = '0' OR NOT andon._is_duration(per) OR (rate IS NULL) <> (per IS NULL) THEN
        PERFORM andon._refuse('a concurrency is 0 or more; a rate is 1 or more, per a length of time. '
            || 'Each is at most a billion, and the time at most 1,000 years');
    ELSIF current_setting('transaction_isolation') <> 'read committed' THEN
        PERFORM andon._refuse('a limit can be set only at READ COMMITTED, which sees the running jobs');
    END IF;
    PERFORM set_config('idle_in_transaction_session_timeout', '1s', true);
    PERFORM FROM andon.settings FOR UPDATE;
    DELETE FROM andon.limits WHERE limits.scope = scope RETURNING * INTO before;
    INSERT INTO andon.limits SELECT scope, concurrency, rate, per WHERE concurrency IS NOT NULL OR rate IS NOT NULL;
    IF NOT andon._counts_jobs(scope) THEN
        PERFORM andon._review_waits_under(scope);
        RETURN;
    END IF;
    -- A change of numbers alone moves no job.
    IF NOT FOUND OR before.scope IS NULL OR (before.concurrency = 1) IS DISTINCT FROM (concurrency = 1) THEN
        UPDATE andon.settings SET limits_version = limits_version + 1,
            limited = EXISTS (SELECT FROM andon.limits WHERE andon._counts_jobs(limits.scope)),
            broadly_limited = EXISTS (SELECT FROM andon.limits WHERE limits.scope ~ '^(all$|queue:|task:)')
        WHERE one;
        PERFORM andon._place(ARRAY(
            SELECT id FROM andon.jobs
            WHERE stage IN ('ready', 'held') AND andon._falls_under(queue, task, scopes, scope, prefix)
            FOR UPDATE SKIP LOCKED));
    END IF;
    -- Last, as it holds up every claim: jobs that are already running count too.
    PERFORM pg_advisory_xact_lock(andon._limits_lock());
    IF before.scope IS NULL THEN
        UPDATE andon.jobs SET lane = scope
        WHERE stage = 'running' AND lane IS NULL AND andon._falls_under(queue, task, scopes, scope, prefix);
    END IF;
END $$;
SELECT andon._expose('andon.set_limit(text, integer, integer, interval)', 'operator');

CREATE OR REPLACE FUNCTION andon._falls_under(queue text, task text, scopes text[], scope text, prefix text)
RETURNS boolean LANGUAGE sql STABLE
RETURN CASE
    WHEN scope IN ('all', 'queue:*', 'task:*', 'queue:' || queue) OR scope = ANY (scopes) THEN true
    WHEN prefix IS NOT NULL THEN strpos(E'\n' || array_to_string(scopes, E'\n'), E'\n' || prefix) > 0
    WHEN scope LIKE 'task:%' THEN scope = 'task:' || andon._fold(task)
    ELSE false END;

CREATE OR REPLACE PROCEDURE andon.change_limit(scope text, concurrency integer, rate integer, per double precision)
LANGUAGE plpgsql AS $$
BEGIN
    CALL andon.read_committed();
    PERFORM andon.set_limit(scope, concurrency, rate, pg_catalog.make_interval(secs => per));
END $$;
SELECT andon._expose('andon.change_limit(text, integer, integer, double precision)', 'operator');

CREATE OR REPLACE FUNCTION andon.read_limits() RETURNS json LANGUAGE sql STABLE AS $$
    SELECT coalesce(json_agg(rule ORDER BY scope), '[]')
    FROM (
        SELECT scope, concurrency, rate, extract(epoch FROM per)::float8 AS per,
               CASE WHEN andon._counts_jobs(scope) THEN 'jobs' ELSE 'calls' END AS counts
        FROM andon.limits) AS rule
$$;
SELECT andon._expose('andon.read_limits()', 'operator viewer');

-- For each scope of the limited jobs that are running, how many carry it. Only with `broad` does that include
-- all, queue: and task:.
CREATE OR REPLACE FUNCTION andon._running_by_scope(broad boolean DEFAULT true) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(jsonb_object_agg(scope, jobs), '{}') FROM (
            SELECT scope, count(*) AS jobs FROM (
                SELECT unnest(CASE WHEN broad THEN ARRAY(SELECT DISTINCT unnest(andon._carried(queue, task, scopes))) ELSE scopes END)
                FROM andon.jobs WHERE stage = 'running' AND lane IS NOT NULL
            ) AS carried (scope) GROUP BY scope
        ) AS counted);
END $$;

-- How many more jobs may start under a limit now. If its rate is used up, when that will change.
CREATE OR REPLACE FUNCTION andon._room(carried text, rule andon.limits, running jsonb, OUT room integer, OUT opens timestamptz)
LANGUAGE plpgsql AS $$
DECLARE
    earliest andon.starts;
    since timestamptz := clock_timestamp() - rule.per;
    left_over integer := rule.rate;
BEGIN
    IF rule.rate IS NOT NULL THEN
        SELECT * INTO earliest FROM andon.starts WHERE scope = carried COLLATE "C" AND at > since
        ORDER BY at, total LIMIT 1;
        IF FOUND THEN
            SELECT rule.rate - (total - earliest.total + earliest.count) INTO left_over
            FROM andon.starts WHERE scope = carried COLLATE "C" ORDER BY at DESC, total DESC LIMIT 1;
        END IF;
        opens := coalesce(earliest.at, clock_timestamp()) + rule.per;
    END IF;
    room := least(rule.concurrency - coalesce((running ->> carried)::integer, 0), left_over);
END $$;

CREATE OR REPLACE FUNCTION andon._record_starts(claimed tid[], moment timestamptz) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO andon.starts (scope, at, total, count)
    SELECT carried, greatest(moment, latest.at), coalesce(latest.total, 0) + jobs, jobs
    FROM (
        SELECT carried, sum(jobs) AS jobs FROM (
            SELECT andon._carried(queue, task, scopes) AS scopes, count(lane) AS jobs FROM andon.jobs
            WHERE ctid = ANY (claimed) GROUP BY queue, task, jobs.scopes HAVING count(lane) > 0
        ) AS shapes, LATERAL (SELECT DISTINCT unnest(scopes)) AS each (carried), andon._limit_on(carried) AS rule
        WHERE rule.rate IS NOT NULL GROUP BY carried
    ) AS counted LEFT JOIN LATERAL (
        SELECT at, total FROM andon.starts WHERE scope = carried COLLATE "C" ORDER BY at DESC, total DESC LIMIT 1
    ) AS latest ON true;
END $$;

-- Whether a job is one that this worker can run at all.
CREATE OR REPLACE FUNCTION andon._serves(holder uuid, queues text[], tasks text[], queue text, task text, unfit_for uuid[])
RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN queue = ANY (queues) AND task = ANY (tasks) AND andon._fits(unfit_for, holder);

-- Moves jobs that cannot start out of a lane, until `room` others are at its front. Those that the limit on
-- `full_scope` holds back line up under that one.
CREATE OR REPLACE FUNCTION andon._clear_lane(
    name text, room integer, full_scope text, holder uuid, queues text[], tasks text[], stops jsonb, OUT moved boolean
) LANGUAGE plpgsql AS $$
DECLARE
    job record;
    misplaced bigint[] := '{}';
    blocked bigint[] := '{}';
    locked bigint[];
BEGIN
    -- A `room` of NULL means that the lane's limit is gone.
    FOR job IN
        SELECT id, room IS NULL OR run_at > clock_timestamp() OR stops ?| scopes AS is_misplaced,
               andon._falls_under(queue, task, scopes, full_scope, NULL) AS is_blocked
        FROM andon.jobs
        WHERE stage = 'held' AND lane = name COLLATE "C" AND andon._unexpired(expires_at)
          AND (room IS NULL OR andon._serves(holder, queues, tasks, queue, task, unfit_for))
        ORDER BY -priority, id LIMIT 500
    LOOP
        IF job.is_misplaced THEN
            misplaced := misplaced || job.id;
        ELSIF job.is_blocked THEN
            blocked := blocked || job.id;
        ELSE
            room := room - 1;
            EXIT WHEN room = 0;
        END IF;
    END LOOP;
    locked := ARRAY(
        SELECT id FROM andon.jobs WHERE id = ANY (blocked || misplaced) AND stage::text = 'held' FOR UPDATE SKIP LOCKED);
    moved := locked <> '{}';
    IF moved THEN
        UPDATE andon.jobs SET lane = full_scope WHERE id = ANY (ARRAY(SELECT unnest(blocked) INTERSECT SELECT unnest(locked)));
        PERFORM andon._place(ARRAY(SELECT unnest(misplaced) INTERSECT SELECT unnest(locked)));
    END IF;
END $$;

-- Picks held jobs that may start. Lanes take turns: each call goes on from `place`, the last lane
-- visited, which is '' at the end of a round. So a long lane costs what a short one does.
-- `more` says that another call at once may find more.
CREATE OR REPLACE FUNCTION andon._admit(
    holder uuid, queues text[], tasks text[], stops jsonb, broad boolean, want integer, INOUT place text,
    OUT ids bigint[], OUT opens timestamptz, OUT contended boolean, OUT more boolean
) LANGUAGE plpgsql AS $$
DECLARE
    running jsonb;
    -- For each lane after `start`, as many of its first jobs as its own limit has room for, or else a row with no job.
    fronts CURSOR (start text) FOR
        WITH RECURSIVE lanes (name, visit) AS (
            SELECT start COLLATE "C", 0
            UNION ALL
            SELECT (SELECT lane FROM andon.jobs WHERE stage = 'held' AND lane > name ORDER BY stage, lane LIMIT 1), visit + 1
            FROM lanes WHERE name IS NOT NULL AND visit <= greatest(200, want)
        )
        SELECT name AS lane, ordered, (space).*, job.*
        FROM lanes LEFT JOIN LATERAL (
            SELECT coalesce(concurrency = 1, false) AS ordered, andon._room(name, rule::andon.limits, running) AS space
            FROM andon._limit_on(name) AS rule OFFSET 0
        ) AS own ON true LEFT JOIN LATERAL (
            SELECT id, run_at,
                   coalesce(stops ?| scopes, false) OR NOT andon._serves(holder, queues, tasks, queue, task, unfit_for) AS barred,
                   array_remove(CASE WHEN broad THEN andon._carried(queue, task, scopes) ELSE coalesce(scopes, '{}') END, name)
                       AS other_scopes
            FROM andon.jobs
            WHERE stage = 'held' AND lane = name AND NOT stops ? name AND andon._unexpired(expires_at)
              AND (ordered OR andon._serves(holder, queues, tasks, queue, task, unfit_for))
            ORDER BY -priority, id LIMIT least(greatest((space).room, 0), want)
        ) AS job ON true
        WHERE visit > 0;
    -- The lane of each job in `ids`.
    their_lanes text[] := '{}';
    -- The room left under the limits that jobs have come under besides their lane's, and how many those are.
    rooms jsonb := '{}';
    other_limits integer := 0;
    -- The other scopes of the last job. The next is likely to share them.
    known text[] := '{}';
    space record;
    full_scope text;
    other text;
    cleared text[];
BEGIN
    ids := '{}';
    contended := false;
    more := false;
    IF NOT EXISTS (SELECT FROM andon.jobs WHERE stage = 'held' AND lane > place COLLATE "C") THEN
        place := '';
        RETURN;
    ELSIF NOT pg_try_advisory_xact_lock(andon._admission_lock()) THEN
        contended := true;
        RETURN;
    END IF;
    running := andon._running_by_scope(broad);
    FOR job IN fronts(place) LOOP
        IF job.lane IS NULL THEN
            place := '';
            EXIT;
        END IF;
        -- Each change of `rooms` copies it, so a claim that meets many limits leaves the rest to the next.
        IF cardinality(ids) >= want OR other_limits >= 200 THEN
            more := more OR other_limits >= 200;
            EXIT WHEN job.lane <> place;
            CONTINUE;
        END IF;
        place := job.lane;
        opens := least(opens, job.opens);
        CONTINUE WHEN job.id IS NULL AND (job.room IS NOT NULL OR stops ? place);
        full_scope := NULL;
        IF NOT job.barred AND job.run_at <= clock_timestamp() THEN
            CONTINUE WHEN (rooms ->> place)::integer <= 0;
            FOREACH other IN ARRAY job.other_scopes LOOP
                IF other <> ALL (known) AND NOT rooms ? other THEN
                    SELECT its.* INTO space FROM andon._limit_on(other) AS rule, andon._room(other, rule, running) AS its;
                    IF FOUND THEN
                        opens := least(opens, space.opens);
                        rooms := rooms || jsonb_build_object(other, space.room - cardinality(array_positions(their_lanes, other)));
                        other_limits := other_limits + 1;
                    END IF;
                END IF;
                full_scope := coalesce(full_scope, CASE WHEN (rooms ->> other)::integer <= 0 THEN other END);
            END LOOP;
            known := job.other_scopes;
            IF full_scope IS NULL THEN
                ids := ids || job.id;
                their_lanes := their_lanes || place;
                IF rooms <> '{}' THEN
                    FOREACH other IN ARRAY job.other_scopes || place LOOP
                        CONTINUE WHEN NOT rooms ? other;
                        rooms := rooms || jsonb_build_object(other, (rooms ->> other)::integer - 1);
                    END LOOP;
                END IF;
                CONTINUE;
            END IF;
        END IF;
        IF job.ordered THEN
            opens := least(opens, CASE WHEN job.run_at > clock_timestamp() THEN job.run_at END);
        ELSIF cleared IS DISTINCT FROM ARRAY[place, full_scope] THEN
            cleared := ARRAY[place, full_scope];
            more := andon._clear_lane(place, job.room, full_scope, holder, queues, tasks, stops) OR more;
        END IF;
    END LOOP;
END $$;
