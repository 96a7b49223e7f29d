-- Handing out jobs, and the canary that shows that a claim would get one.

-- Whether the stops and limits leave a ready job alone.
CREATE OR REPLACE FUNCTION andon._unhindered(
    queue text, task text, scopes text[], placed_under integer, stops jsonb, limits_version integer, broad boolean
) RETURNS boolean LANGUAGE sql STABLE
RETURN (scopes IS NULL OR NOT stops ?| scopes)
    AND (limits_version IS NULL OR placed_under = limits_version OR scopes IS NULL AND NOT broad
         OR (andon._lane(queue, task, scopes)).lane IS NULL);

-- The scopes under a stop, as the keys of an object.
CREATE OR REPLACE FUNCTION andon._stopped_scopes() RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT coalesce(jsonb_object_agg(scope, true), '{}') FROM andon.stops WHERE lifted IS NULL);
END $$;

CREATE OR REPLACE FUNCTION andon._cached_stops(at_head uuid) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT scopes FROM andon.stop_cache WHERE head = at_head), andon._stopped_scopes());
END $$;

-- The stops in force, and the version of the limits if there are any.
SELECT andon._define_view('andon._rules', $$
    SELECT head.id AS head, head.epoch,
           CASE WHEN head.stops_in_force = 0 THEN '{}' ELSE andon._cached_stops(head.id) END AS stops,
           CASE WHEN settings.limited THEN settings.limits_version END AS limits_version, settings.broadly_limited AS broad,
           settings.jobs_budgeted
    FROM andon.head, andon.settings
$$);

CREATE OR REPLACE FUNCTION andon._unstopped(kind text, names text[], stops jsonb) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY(SELECT name FROM unnest(names) AS name WHERE NOT stops ? (kind || andon._fold(name)));
END $$;

CREATE OR REPLACE FUNCTION andon._payload_bytes(job_id bigint) RETURNS integer LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT octet_length(arguments) FROM andon.payloads WHERE job = job_id);
END $$;

-- What a job counts toward the limit on the size of one claim.
CREATE OR REPLACE FUNCTION andon._weight(job_id bigint, in_row text) RETURNS integer LANGUAGE sql STABLE
RETURN CASE WHEN in_row = '' THEN andon._payload_bytes(job_id) ELSE 0 END;

CREATE OR REPLACE FUNCTION andon._unexpired(expires_at timestamptz) RETURNS boolean LANGUAGE sql
RETURN expires_at IS NULL OR expires_at > clock_timestamp();

-- Locks up to `want` ready jobs, from the queues in the order given. `bounded` says whether `room` has the task of any.
--
-- `resume_at` maps a queue to the rank and id at which the last claim ended. Starting there skips
-- the dead index entries that pile up between vacuums; higher priorities are still looked at first.
CREATE OR REPLACE FUNCTION andon._pick(
    holder uuid, queues text[], tasks text[], resume_at jsonb, stops jsonb, version integer, broad boolean, want integer,
    room jsonb, OUT places tid[], OUT size bigint, OUT bounded boolean
) LANGUAGE plpgsql AS $$
BEGIN
    SELECT array_agg(ctid), sum(bytes), bool_or(room ? task) INTO places, size, bounded FROM (
        SELECT job.*
        FROM unnest(queues) AS name,
            LATERAL (SELECT (resume_at -> name -> 0)::integer, (resume_at -> name -> 1)::bigint) AS mark (rank, id),
            LATERAL (VALUES (-2147483648, 0, coalesce(mark.rank - 1, 2147483647)), (mark.rank, mark.id, 2147483647))
                AS span (first_rank, first_id, last_rank),
            LATERAL (
                SELECT ctid, task, andon._weight(id, arguments) AS bytes FROM andon.jobs
                WHERE stage = 'ready' AND queue = name COLLATE "C"
                  AND (-priority, id) >= (span.first_rank, span.first_id) AND -priority <= span.last_rank
                  AND task = ANY (tasks) AND andon._fits(unfit_for, holder)
                  AND andon._unhindered(queue, task, scopes, limits_version, stops, version, broad)
                  AND andon._unexpired(expires_at)
                ORDER BY -priority, id LIMIT want FOR UPDATE SKIP LOCKED
            ) AS job
        LIMIT want
    ) AS picked;
END $$;

-- Starts locked jobs. Those that are alike share a group, and their arguments follow, one a line.
CREATE OR REPLACE FUNCTION andon._start(
    holder uuid, at_epoch bigint, moment timestamptz, places tid[], OUT groups json, OUT lines text
) LANGUAGE plpgsql AS $$
BEGIN
    WITH claimed AS (
        UPDATE andon.jobs SET stage = 'running', attempt = attempt + 1, executor = holder, epoch = at_epoch,
            started_at = moment, woken = false, waiting_for = NULL
        WHERE ctid = ANY (places)
        RETURNING id, task, queue, scopes, attempt, failures, priority, lane IS NOT NULL AS limited, trace, arguments,
            arguments = '' AS large, timeout, crashes
    ), grouped AS (
        SELECT json_build_array(task, queue, scopes, attempt, failures, priority, limited, large, trace,
                                array_agg(id), '', timeout, crashes) AS head,
               string_agg(arguments, E'\n') AS body
        FROM claimed GROUP BY task, queue, scopes, attempt, failures, priority, limited, large, trace, timeout, crashes
    )
    SELECT json_agg(head), string_agg(body, E'\n') INTO groups, lines FROM grouped;
END $$;

-- Leaves out the picked jobs that no ready runner can take, and counts them by kind of runner.
-- `room` maps a task to its kind, and to how many jobs that kind can take.
CREATE OR REPLACE FUNCTION andon._fit(INOUT places tid[], room jsonb, OUT left_out json) LANGUAGE plpgsql AS $$
DECLARE
    surplus tid[];
BEGIN
    WITH beyond AS (
        SELECT * FROM (
            SELECT ctid, room -> task ->> 0 AS kind, (room -> task ->> 1)::integer AS most,
                   row_number() OVER (PARTITION BY room -> task ->> 0 ORDER BY -priority, id) AS place
            FROM andon.jobs WHERE ctid = ANY (places) AND room ? task
        ) AS ranked WHERE place > most
    )
    SELECT ARRAY(SELECT ctid FROM beyond), json_object_agg(kind, jobs) INTO surplus, left_out
    FROM (SELECT kind, count(*) AS jobs FROM beyond GROUP BY kind) AS counted;
    IF left_out IS NOT NULL THEN
        places := nullif(ARRAY(SELECT unnest(places) EXCEPT ALL SELECT unnest(surplus)), '{}');
    END IF;
END $$;

-- Ends some attempts and begins others, in one transaction.
CREATE OR REPLACE FUNCTION andon.finish_and_claim(
    holder uuid, done bigint[], attempts integer[], results text, outcomes jsonb,
    want integer, heard uuid, queues text[], tasks text[], resume_at jsonb, place text, room jsonb DEFAULT NULL,
    OUT summary json, OUT lines text
) LANGUAGE plpgsql SET lock_timeout = '1500ms' AS $$
DECLARE
    rules andon._rules;
    own_scopes text[];
    picked record;
    admitted record;
    started record;
    locked tid[];
    left_out json;
    within_budget tid[];
    moment timestamptz;
    opens timestamptz;
    contended boolean := false;
    more boolean := false;
BEGIN
    -- A claim that a crash could undo would start a job twice.
    -- The second lock is against a rescue, which must see every job that this worker will ever hold.
    PERFORM andon._commit_durably(),
        pg_advisory_xact_lock_shared(andon._limits_lock()), pg_advisory_xact_lock_shared(uuid_hash_extended(holder, 0));
    IF done IS NOT NULL THEN
        PERFORM andon._archive(holder, done, attempts, string_to_array(results COLLATE "C", E'\n', ''));
    END IF;
    IF outcomes IS NOT NULL THEN
        PERFORM andon._settle(holder, ARRAY(SELECT jsonb_populate_recordset(NULL::andon._outcome, outcomes)));
    END IF;
    IF want = 0 THEN
        summary := '{}';
        RETURN;
    END IF;

    SELECT scopes INTO own_scopes FROM andon.workers WHERE executor = holder;
    IF NOT FOUND THEN
        summary := '{"unregistered": true}';
        RETURN;
    END IF;
    SELECT * INTO STRICT rules FROM andon._rules;
    -- A job begins at the very epoch that its worker's gate is at.
    IF rules.head <> heard THEN
        summary := '{"behind": true}';
        RETURN;
    END IF;
    IF rules.stops <> '{}' THEN
        rules.stops := rules.stops || '{}';  -- Unpacks it once, rather than for each job.
        IF rules.stops ?| (own_scopes || 'all'::text) THEN
            summary := '{}';
            RETURN;
        END IF;
        queues := andon._unstopped('queue:', queues, rules.stops);
        tasks := andon._unstopped('task:', tasks, rules.stops);
    END IF;

    picked := andon._pick(holder, queues, tasks, resume_at, rules.stops, rules.limits_version, rules.broad, want, room);
    IF rules.limits_version IS NOT NULL THEN
        admitted := andon._admit(holder, queues, tasks, rules.stops, rules.broad, want, place);
        place := admitted.place;
        opens := admitted.opens;
        more := admitted.more;
        contended := admitted.contended;
        IF admitted.ids <> '{}' THEN
            SELECT array_agg(ctid), coalesce(picked.size, 0) + sum(bytes), picked.bounded OR bool_or(room ? task)
            INTO locked, picked.size, picked.bounded FROM (
                SELECT ctid, task, andon._weight(id, arguments) AS bytes FROM andon.jobs
                WHERE id = ANY (admitted.ids) AND stage = 'held' FOR UPDATE SKIP LOCKED) AS held;
            contended := locked IS NULL;
            picked.places := picked.places || locked;
        END IF;
    ELSE
        place := '';
    END IF;
    IF cardinality(picked.places) > want OR picked.size > 4 * 1024 * 1024 THEN
        more := true;
        picked.places := ARRAY(
            SELECT ctid FROM (
                SELECT ctid, sum(andon._weight(id, arguments)) OVER earlier AS before
                FROM andon.jobs WHERE ctid = ANY (picked.places)
                WINDOW earlier AS (ORDER BY -priority, id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
            ) AS ranked WHERE coalesce(before, 0) < 4 * 1024 * 1024 LIMIT want);
    END IF;
    IF picked.bounded THEN
        SELECT fitting.places, fitting.left_out INTO picked.places, left_out FROM andon._fit(picked.places, room) AS fitting;
    END IF;
    -- One time for all, so that the windows of rates and budgets count from the very start that their jobs show.
    moment := clock_timestamp();
    IF rules.jobs_budgeted AND picked.places IS NOT NULL THEN
        within_budget := andon._charge_starts(picked.places, own_scopes, moment);
        more := more OR within_budget IS DISTINCT FROM picked.places;
        picked.places := within_budget;
    END IF;
    -- Any rate limit that was met has said when it opens.
    IF locked IS NOT NULL AND opens IS NOT NULL THEN
        PERFORM andon._record_starts(picked.places, moment);
    END IF;
    IF coalesce(cardinality(picked.places), 0) < want THEN
        opens := least(opens, (
            SELECT run_at FROM andon.jobs WHERE stage IN ('scheduled', 'waiting') AND run_at < 'infinity'
            ORDER BY run_at LIMIT 1));
    END IF;
    IF picked.places IS NULL THEN
        SELECT NULL::json AS groups INTO started;
    ELSE
        started := andon._start(holder, rules.epoch, moment, picked.places);
        lines := started.lines;
    END IF;
    summary := json_build_object('groups', started.groups, 'place', place, 'more', more, 'contended', contended,
        'left_out', left_out, 'due_in', date_part('epoch', opens - clock_timestamp()));
END $$;
SELECT andon._expose(
    'andon.finish_and_claim(uuid, bigint[], integer[], text, jsonb, integer, uuid, text[], text[], jsonb, text, jsonb)',
    'worker', pin_plans => true);

-- It commits before it answers, so a worker that freezes with a long reply unread holds no lock.
CREATE OR REPLACE PROCEDURE andon.exchange(
    holder uuid, done bigint[], attempts integer[], results text, outcomes jsonb,
    want integer, heard uuid, queues text[], tasks text[], resume_at jsonb, place text, room jsonb DEFAULT NULL,
    INOUT summary json DEFAULT NULL, INOUT lines text DEFAULT NULL
) LANGUAGE plpgsql AS $$
DECLARE
    reply record;
BEGIN
    -- Tested here too, as even a CALL that does nothing costs a small claim several per cent.
    IF pg_catalog.current_setting('transaction_isolation') <> 'read committed' THEN
        CALL andon.read_committed();
    END IF;
    reply := andon.finish_and_claim(
        holder, done, attempts, results, outcomes, want, heard, queues, tasks, resume_at, place, room);
    summary := reply.summary;
    lines := reply.lines;
    IF pg_catalog.octet_length(lines) > 4096 OR pg_catalog.octet_length(summary::text) > 2048 THEN
        COMMIT;
    END IF;
END $$;
SELECT andon._expose(
    'andon.exchange(uuid, bigint[], integer[], text, jsonb, integer, uuid, text[], text[], jsonb, text, jsonb, json, text)',
    'worker');

-- Large arguments are read after the claim, whose every step would copy them.
CREATE OR REPLACE FUNCTION andon.read_payloads(ids bigint[]) RETURNS SETOF andon.payloads LANGUAGE sql STABLE
SET lock_timeout = '1500ms' SET work_mem = '16MB' AS $$
    SELECT * FROM andon.payloads WHERE job = ANY (ids)
$$;
SELECT andon._expose('andon.read_payloads(bigint[])', 'worker', pin_plans => true);

-- Sends a canary through the claim's own path and into history, and then undoes it all.
-- Returns NULL if it got through, else the stage at which it vanished.
CREATE OR REPLACE FUNCTION andon.canary(holder uuid) RETURNS text LANGUAGE plpgsql
SET lock_timeout = '500ms' AS $$
DECLARE
    canary bigint := -pg_backend_pid();
    stage text := 'enqueue';
BEGIN
    PERFORM set_config('synchronous_commit', 'off', true);
    BEGIN
        INSERT INTO andon.jobs (id, enqueued_at, run_at, stage, priority, limits_version, queue, task, arguments)
        VALUES (canary, now(), now(), 'ready', 0, 0, '', '', '{}');
        IF FOUND THEN
            stage := 'claim';
            PERFORM andon._start(holder, 0, now(), (andon._pick(holder, '{""}', '{""}', jsonb_build_object('', ARRAY[0, canary]),
                '{}', NULL, false, 1, NULL)).places);
            IF EXISTS (SELECT FROM andon.jobs WHERE id = canary AND jobs.stage = 'running' AND attempt = 1) THEN
                stage := 'completion';
                PERFORM andon._archive(holder, ARRAY[canary], '{1}', NULL);
                IF EXISTS (SELECT FROM andon.history WHERE id = canary)
                    AND NOT EXISTS (SELECT FROM andon.jobs WHERE id = canary) THEN
                    stage := NULL;
                END IF;
            END IF;
        END IF;
        RAISE SQLSTATE 'AN000';
    EXCEPTION WHEN SQLSTATE 'AN000' THEN
        RETURN stage;
    END;
END $$;
SELECT andon._expose('andon.canary(uuid)', 'worker', pin_plans => true);

-- The triggers and rules on the claim's tables, none of which are Andon's, and how to turn them off.
CREATE OR REPLACE FUNCTION andon.foreign_triggers() RETURNS TABLE (name text, fix text) LANGUAGE sql STABLE AS $$
    SELECT kind || ' "' || name || '" on ' || relation::regclass,
           'ALTER TABLE ' || relation::regclass || ' DISABLE ' || upper(kind) || ' ' || quote_ident(name) || ';'
    FROM (
        SELECT 'trigger', tgname::text, tgrelid FROM pg_trigger WHERE NOT tgisinternal AND tgenabled <> 'D'
        UNION ALL
        SELECT 'rule', rulename::text, ev_class FROM pg_rewrite WHERE ev_enabled <> 'D'
    ) AS found (kind, name, relation)
    WHERE relation IN ('andon.jobs'::regclass, 'andon.history'::regclass)
$$;
SELECT andon._expose('andon.foreign_triggers()', 'worker');

CREATE OR REPLACE FUNCTION andon.register_worker(holder uuid, queues text[], tasks jsonb, scopes text[], concurrency integer)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    changed record;
BEGIN
    PERFORM set_config('lock_timeout', '1s', true);
    INSERT INTO andon.workers VALUES (holder, queues, tasks, scopes, concurrency) ON CONFLICT DO NOTHING;
    FOR changed IN
        INSERT INTO andon.tasks AS known (name, queue, scopes, parameters, templates, applied_to)
        SELECT key, value ->> 'queue', ARRAY(SELECT jsonb_array_elements_text(value -> 'scopes')),
               ARRAY(SELECT jsonb_array_elements_text(value -> 'parameters')), value -> 'templates',
               CASE WHEN value ? 'templates' THEN 0 END
        FROM jsonb_each(tasks) ORDER BY key
        ON CONFLICT (name) DO UPDATE SET queue = excluded.queue, scopes = excluded.scopes,
            parameters = excluded.parameters, templates = excluded.templates, applied_to = excluded.applied_to
        WHERE (known.queue, known.scopes, known.parameters, known.templates)
            IS DISTINCT FROM (excluded.queue, excluded.scopes, excluded.parameters, excluded.templates)
        RETURNING known.*
    LOOP
        CONTINUE WHEN changed.scopes = '{}';
        -- Jobs enqueued before the task's scopes were known must come under its limits too.
        UPDATE andon.jobs SET limits_version = -1, scopes = andon._with_scopes(jobs.scopes, changed.scopes)
        WHERE id = ANY (ARRAY(
            SELECT id FROM andon.jobs AS old
            WHERE old.task = changed.name AND old.stage <> 'running' AND NOT coalesce(old.scopes @> changed.scopes, false)
            FOR UPDATE SKIP LOCKED));
    END LOOP;
    PERFORM andon._place(andon._apply_templates());
END $$;
SELECT andon._expose('andon.register_worker(uuid, text[], jsonb, text[], integer)', 'worker');

-- The jobs that the database takes this worker to be running, as id and attempt.
CREATE OR REPLACE FUNCTION andon.jobs_of(holder uuid) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT coalesce(json_agg(json_build_array(id, attempt, cancelled)), '[]') FROM andon.jobs WHERE executor = holder
$$;
SELECT andon._expose('andon.jobs_of(uuid)', 'worker');
