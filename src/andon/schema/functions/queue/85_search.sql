-- Finding jobs. No index serves it, as every job would pay for one: a call reads a bounded stretch.

-- JSON as it is stored, followed by the same with its escapes read. The whole is read as one JSON
-- string, since `jsonb` would refuse a NaN. A NUL or half a surrogate pair is left out.
CREATE OR REPLACE FUNCTION andon._unescaped(stored text) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    plain text COLLATE "C" := replace(replace(stored COLLATE "C", E'\\\\', E'\\u005c'), E'\\"', '"');
BEGIN
    IF plain LIKE ANY (ARRAY[E'%\\\\ud%', E'%\\\\uD%', E'%\\\\u0000%']) THEN
        plain := regexp_replace(plain, E'(\\\\ud[89ab]..\\\\ud[c-f]..)|\\\\ud[89a-f]..|\\\\u0000', E'\\1', 'gi');
    END IF;
    RETURN stored || E'\n' || (('"' || replace(replace(plain, '"', E'\\"'), E'\t', ' ') || '"')::json #>> '{}');
END $$;

CREATE OR REPLACE FUNCTION andon._latest_error(job_id bigint) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT error FROM andon.errors WHERE job = job_id ORDER BY attempt DESC LIMIT 1);
END $$;
SELECT andon._pin_plans('andon._latest_error(bigint)');

-- All of a job's text that a search reads, with ASCII in lower case. An `error` of '' stands for a live job's
-- latest, as an argument that costly would keep `_matches` from being inlined.
CREATE OR REPLACE FUNCTION andon._searched(id bigint, task text, scopes text[], arguments text, unique_key text, error text)
RETURNS text LANGUAGE sql STABLE
RETURN lower(concat_ws(E'\n', task, array_to_string(scopes, E'\n'), unique_key,
    CASE WHEN error = '' THEN andon._latest_error(id) ELSE error END,
    CASE WHEN arguments = '' OR strpos(arguments COLLATE "C", E'\\') > 0
         THEN andon._unescaped(andon._arguments(id, arguments)) ELSE arguments END) COLLATE "C");

-- The database's own lower() knows no Ü in the C locale, and `_fold` is too slow for every row. So only
-- the letters that the search holds are folded.
CREATE OR REPLACE FUNCTION andon._with_patterns(wanted andon._filter) RETURNS andon._filter LANGUAGE plpgsql STABLE AS $$
DECLARE
    words text COLLATE "C" := andon._fold(wanted.words);
BEGIN
    wanted.patterns := (
        SELECT array_agg('%' || regexp_replace(word, E'[\\\\%_]', E'\\\\\\&', 'g') || '%')
        FROM regexp_split_to_table(words, E'\\s+') AS word);
    IF octet_length(words) > length(words) THEN
        SELECT coalesce(string_agg(capital, ''), ''), coalesce(string_agg(letter, ''), '') INTO wanted.capitals, wanted.small
        FROM unnest(string_to_array({capitals}, NULL), string_to_array({small}, NULL)) AS pair (capital, letter)
        WHERE octet_length(letter) > 1 AND strpos(words, letter) > 0;
    END IF;
    RETURN wanted;
END $$;

CREATE OR REPLACE FUNCTION andon._matches(
    wanted andon._filter, id bigint, queue text, task text, scopes text[], enqueued_at timestamptz,
    arguments text, unique_key text, error text
) RETURNS boolean LANGUAGE sql STABLE
RETURN ((wanted).task IS NULL OR lower(task COLLATE "C") = lower((wanted).task COLLATE "C"))
    AND ((wanted).queue IS NULL OR queue = (wanted).queue)
    AND ((wanted).scope IS NULL OR andon._falls_under(queue, task, scopes, (wanted).scope, NULL))
    AND ((wanted).newer_than IS NULL OR enqueued_at >= now() - make_interval(secs => (wanted).newer_than))
    AND ((wanted).older_than IS NULL OR enqueued_at < now() - make_interval(secs => (wanted).older_than))
    AND ((wanted).words IS NULL OR CASE
        WHEN (wanted).capitals IS NULL THEN andon._searched(id, task, scopes, arguments, unique_key, error)
        ELSE translate(normalize(andon._searched(id, task, scopes, arguments, unique_key, error), NFC),
                       (wanted).capitals, (wanted).small)
        END COLLATE "C" LIKE ALL ((wanted).patterns));

-- The ids of the newest matching jobs below `before`, and the `before` to go on from, if any.
CREATE OR REPLACE FUNCTION andon.search_jobs(filter jsonb, before bigint, most integer) RETURNS json
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_custom_plan SET lock_timeout = '500ms' AS $$
DECLARE
    wanted andon._filter := andon._with_patterns(jsonb_populate_record(NULL::andon._filter, filter));
    stopped text := (SELECT scope FROM andon.stops WHERE epoch = wanted.stop);
    taken text[] := CASE WHEN stopped IS NOT NULL THEN andon._taken_under(stopped) END;
    states text[] := coalesce(wanted.states, '{queued,running,waiting,done,failed,stopped,cancelled}');
    -- How many jobs of each state it reads at most, which is fewer where each costs more.
    stretch integer := CASE WHEN filter = '{}' THEN most WHEN coalesce(stopped, wanted.scope) LIKE 'task:%' THEN 5000
                            WHEN wanted.words IS NULL THEN 50000 ELSE 10000 END;
    -- No job below this id has been looked at.
    horizon bigint := coalesce(wanted.id, 0);
    ids bigint[] := '{}';
    ending andon.ending;
BEGIN
    before := coalesce(wanted.id + 1, before, 9223372036854775807);
    IF 'queued' = ANY (states) THEN
        IF wanted.parent IS NULL THEN
            horizon := greatest(horizon, (
                SELECT id FROM andon.jobs WHERE id < before ORDER BY id DESC OFFSET stretch LIMIT 1));
        END IF;
        ids := ARRAY(
            SELECT id FROM andon.jobs
            WHERE id < before AND id >= horizon AND (wanted.parent IS NULL OR parent = wanted.parent)
              AND andon._state(stage, waiting_for) = ANY (states)
              AND (wanted.stop IS NULL OR stage <> 'running' AND andon._holds(stopped, taken, queue, task, scopes, lane))
              AND andon._matches(wanted, id, queue, task, scopes, enqueued_at, arguments, unique_key,
                                 CASE WHEN attempt > 0 THEN '' END)
            ORDER BY id DESC LIMIT most + 1);
    ELSIF states && '{running,waiting}' THEN
        -- Those that have started are mostly at the far end, so they are sought in one go, and not by id.
        ids := ARRAY(
            SELECT id FROM (
                SELECT * FROM andon.jobs WHERE 'running' = ANY (states) AND stage = 'running'
                UNION ALL
                SELECT * FROM andon.jobs WHERE 'waiting' = ANY (states) AND stage = 'waiting'
                UNION ALL
                SELECT * FROM andon.jobs
                WHERE 'waiting' = ANY (states) AND stage = 'parked' AND lane IS NOT NULL AND waiting_for IS NOT NULL
                OFFSET 0
            ) AS started
            WHERE id < before AND (wanted.parent IS NULL OR parent = wanted.parent)
              AND (wanted.stop IS NULL OR stage <> 'running' AND andon._holds(stopped, taken, queue, task, scopes, lane))
              AND andon._matches(wanted, id, queue, task, scopes, enqueued_at, arguments, unique_key, '')
            ORDER BY id DESC LIMIT most + 1);
    END IF;
    FOREACH ending IN ARRAY enum_range(ending) LOOP
        CONTINUE WHEN ending::text <> ALL (states) OR wanted.stop IS NOT NULL AND ending <> 'stopped';
        IF wanted.parent IS NULL THEN
            horizon := greatest(horizon, (
                SELECT id FROM andon.history WHERE id < before AND id >= horizon AND (ending = 'done' OR state = ending)
                ORDER BY id DESC OFFSET stretch LIMIT 1));
        END IF;
        ids := ids || ARRAY(
            SELECT id FROM andon.history
            WHERE id < before AND id >= horizon AND state = ending AND (wanted.parent IS NULL OR parent = wanted.parent)
              AND (wanted.stop IS NULL OR stop = wanted.stop)
              AND andon._matches(wanted, id, queue, task, scopes, enqueued_at, arguments, unique_key, error)
            ORDER BY id DESC LIMIT most + 1);
    END LOOP;
    ids := ARRAY(SELECT id FROM unnest(ids) AS id WHERE id >= horizon ORDER BY id DESC);
    RETURN json_build_object('ids', ids[:most],
        'before', CASE WHEN cardinality(ids) > most THEN ids[most] ELSE nullif(horizon, 0) END);
END $$;
SELECT andon._expose('andon.search_jobs(jsonb, bigint, integer)', 'operator viewer');

CREATE OR REPLACE FUNCTION andon.summarize_jobs(ids bigint[]) RETURNS json
LANGUAGE sql STABLE SET lock_timeout = '500ms' AS $$
    SELECT coalesce(json_agg(job ORDER BY id DESC), '[]') FROM (
        SELECT id, task, queue, state, attempt, scopes, enqueued_at, run_at, finished_at, waiting_for, cancelling,
               left(arguments, 200) AS preview,
               left(CASE WHEN finished_at IS NULL THEN andon._latest_error(id) ELSE error END, 200) AS error,
               -- Each earlier attempt that went wrong, and the latest. One that waited has only gone on.
               (SELECT count(*) FROM andon.errors WHERE job = id AND errors.attempt < _all_jobs.attempt)
                   + least(attempt, 1) AS attempts
        FROM andon._all_jobs WHERE id = ANY (ids)
    ) AS job
$$;
SELECT andon._expose('andon.summarize_jobs(bigint[])', 'everyone', pin_plans => true);

CREATE OR REPLACE FUNCTION andon.would_retry(ids bigint[]) RETURNS bigint[] LANGUAGE sql STABLE AS $$
    SELECT ARRAY(
        SELECT id FROM andon.jobs WHERE id = ANY (ids) AND stage IN ('scheduled', 'held') AND run_at > clock_timestamp()
        UNION ALL
        SELECT min(id) FROM andon.history AS ended
        WHERE id = ANY (ids) AND state <> 'done'
          AND (SELECT id FROM andon.jobs WHERE task = ended.task AND unique_key = ended.unique_key) IS NULL
        GROUP BY task, unique_key, CASE WHEN unique_key IS NULL THEN id END)
$$;
SELECT andon._expose('andon.would_retry(bigint[])', 'operator viewer', pin_plans => true);

-- What workers have said of their tasks.
CREATE OR REPLACE FUNCTION andon.declared_tasks() RETURNS json LANGUAGE sql STABLE AS $$
    SELECT coalesce(json_agg(name), '[]') FROM andon.tasks
$$;
SELECT andon._expose('andon.declared_tasks()', 'producer worker operator');

CREATE OR REPLACE FUNCTION andon.declared_task(task text) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT json_strip_nulls(to_json(tasks)) FROM andon.tasks WHERE name = task COLLATE "C");
END $$;
SELECT andon._expose('andon.declared_task(text)', 'producer worker operator');
