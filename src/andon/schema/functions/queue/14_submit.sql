-- Enqueueing from SQL. It refuses what Python refuses: see task.py and codec.py.

-- A value as it is stored, within the limits.
CREATE OR REPLACE FUNCTION andon._json_text(value jsonb, what text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    line text := value;
BEGIN
    IF octet_length(line) <= 200 THEN
        RETURN line;
    ELSIF octet_length(line) > 16 * 1024 * 1024 THEN
        PERFORM andon._refuse(what || ' over the limit of 16 MiB');
    ELSIF value @? 'strict $.**{101}' THEN
        PERFORM andon._refuse(what || ' nested deeper than the limit of 100');
    ELSIF octet_length(line) > 4300 AND value @? 'strict $.** ? (@.type() == "number" && @.abs() >= 1e4300)' THEN
        PERFORM andon._refuse(what || ' over the limit of 4,300 digits for a number');
    END IF;
    RETURN line;
END $$;

CREATE OR REPLACE FUNCTION andon._line(arguments jsonb) RETURNS text LANGUAGE sql
RETURN CASE WHEN jsonb_typeof(arguments) = 'object' THEN andon._json_text(arguments, 'the arguments are')
            ELSE andon._refuse('arguments must be a JSON object, such as {"ticket": 7}')::text END;

CREATE OR REPLACE FUNCTION andon._is_name(name text, longest integer) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN coalesce(length(name) BETWEEN 1 AND longest AND name !~ E'[\\x01-\\x1f\\x7f-\\x9f]', false);

-- Each once, in their one spelling.
CREATE OR REPLACE FUNCTION andon._checked_scopes(given text[]) RETURNS text[] LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    scopes text[] := ARRAY(SELECT DISTINCT andon._scope(scope) COLLATE "C" FROM unnest(given) AS scope ORDER BY 1);
BEGIN
    IF cardinality(scopes) > 100 THEN
        PERFORM andon._refuse('a job has at most 100 scopes');
    END IF;
    RETURN scopes;
END $$;

-- Checks a caller's options, and enqueues. The queue and scopes that a worker declared for the task apply.
CREATE OR REPLACE FUNCTION andon._submit(
    task text, lines text, queue text, priority integer, delay interval, run_at timestamptz, unique_key text,
    scopes text[], expires interval DEFAULT NULL, timeout interval DEFAULT NULL
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    declared andon.tasks;
    templates text[];
    job_scopes text;
BEGIN
    task := btrim(task, {spaces});
    SELECT * INTO declared FROM andon.tasks WHERE name = task COLLATE "C";
    IF NOT FOUND AND NOT andon._is_name(task, 200) THEN
        PERFORM andon._refuse('the name of a task needs 1 to 200 printable characters');
    END IF;
    -- Each transaction sets up every expression that it reaches, which costs the usual call more than its INSERT.
    IF num_nonnulls(queue, delay, run_at, unique_key, scopes, expires, timeout, declared.templates) = 0 AND priority = 0 THEN
        RETURN andon.enqueue_now(task, lines, coalesce(declared.queue, 'default'), declared.scopes, 0);
    END IF;
    queue := coalesce(andon._fold(queue), declared.queue, 'default');
    IF NOT andon._is_name(queue, 200) THEN
        PERFORM andon._refuse('the name of a queue needs 1 to 200 printable characters');
    ELSIF delay IS NOT NULL AND run_at IS NOT NULL THEN
        PERFORM andon._refuse('give delay or run_at, not both');
    ELSIF run_at NOT BETWEEN '1000-01-01Z' AND '9000-01-01Z' THEN
        PERFORM andon._refuse('run_at is out of range: it is a time between the years 1000 and 9000');
    ELSIF NOT andon._is_duration(delay) THEN
        PERFORM andon._refuse('the delay is out of range: it is from zero to 1,000 years');
    ELSIF priority IS NULL OR abs(priority::bigint) > 1000000 THEN
        PERFORM andon._refuse('a priority is from -1000000 to 1000000');
    ELSIF unique_key IS NOT NULL AND NOT andon._is_name(unique_key, 400) THEN
        PERFORM andon._refuse('a unique key needs 1 to 400 printable characters');
    ELSIF array_ndims(scopes) > 1 THEN
        PERFORM andon._refuse('scopes are a list of texts, such as {agent:aria}');
    END IF;
    IF strpos(array_to_string(scopes, ''), '{') > 0 THEN
        SELECT array_agg(scope) FILTER (WHERE is_template), array_agg(scope) FILTER (WHERE is_template IS NOT true)
        INTO templates, scopes FROM unnest(scopes) AS scope, LATERAL (SELECT scope ~ andon._field_pattern()) AS kind (is_template);
    END IF;
    scopes := scopes || declared.scopes;
    IF templates IS NULL AND declared.templates IS NULL THEN
        IF scopes <> '{}' THEN
            scopes := andon._checked_scopes(scopes);
        END IF;
    ELSIF strpos(lines COLLATE "C", E'\n') = 0 THEN
        scopes := andon._checked_scopes(scopes || andon._scopes_from(declared.templates, templates, lines::jsonb));
    ELSE
        SELECT string_agg(array_to_string(
            andon._checked_scopes(scopes || andon._scopes_from(declared.templates, templates, line::jsonb)), E'\t'), E'\n')
        INTO job_scopes FROM string_to_table(lines COLLATE "C", E'\n') AS line;
    END IF;
    IF num_nonnulls(delay, run_at, unique_key, expires, timeout, job_scopes) = 0 THEN
        RETURN andon.enqueue_now(task, lines, queue, scopes, priority);
    END IF;
    RETURN andon.enqueue_lines(task, lines, queue, scopes, priority,
        run_at => coalesce(run_at, clock_timestamp() + delay), unique_key => unique_key, job_scopes => job_scopes,
        timeout => date_part('epoch', timeout), expires_at => clock_timestamp() + expires);
END $$;

-- Enqueues from any language.
CREATE OR REPLACE FUNCTION andon.enqueue(
    task text, arguments jsonb DEFAULT '{}', queue text DEFAULT NULL, priority integer DEFAULT 0,
    delay interval DEFAULT NULL, run_at timestamptz DEFAULT NULL, unique_key text DEFAULT NULL,
    scopes text[] DEFAULT NULL
) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN andon._submit(task, andon._line(arguments), queue, priority, delay, run_at, unique_key, scopes);
END $$;
SELECT andon._expose(
    'andon.enqueue(text, jsonb, text, integer, interval, timestamptz, text, text[])',
    'producer worker operator');

-- The same with two more options, which cannot be added to a signature that programs rely on.
CREATE OR REPLACE FUNCTION andon.enqueue_timed(
    task text, arguments jsonb DEFAULT '{}', queue text DEFAULT NULL, priority integer DEFAULT 0,
    delay interval DEFAULT NULL, run_at timestamptz DEFAULT NULL, unique_key text DEFAULT NULL,
    scopes text[] DEFAULT NULL, expires interval DEFAULT NULL, timeout interval DEFAULT NULL
) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    IF NOT (andon._is_duration(expires) AND andon._is_duration(timeout)) THEN
        PERFORM andon._refuse('expires or timeout is out of range: each is from zero to 1,000 years');
    ELSIF expires = '0' THEN
        PERFORM andon._refuse('with expires of zero the job could never start. Leave it out for no expiry');
    END IF;
    RETURN andon._submit(task, andon._line(arguments), queue, priority, delay, run_at, unique_key, scopes, expires, timeout);
END $$;
SELECT andon._expose(
    'andon.enqueue_timed(text, jsonb, text, integer, interval, timestamptz, text, text[], interval, interval)',
    'producer worker operator');

-- One job for each element. NULL, which is what `array_agg` makes of no rows, is none.
CREATE OR REPLACE FUNCTION andon.enqueue_many(
    task text, arguments jsonb[], queue text DEFAULT NULL, priority integer DEFAULT 0,
    delay interval DEFAULT NULL, run_at timestamptz DEFAULT NULL, scopes text[] DEFAULT NULL
) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    lines text := (SELECT string_agg(andon._line(one), E'\n') FROM (SELECT unnest(arguments)) AS given (one));
BEGIN
    IF lines IS NULL THEN
        RETURN '{}';
    ELSIF octet_length(lines) > 512 * 1024 * 1024 THEN
        PERFORM andon._refuse('one call can enqueue at most 512 MiB of arguments. Use several');
    END IF;
    RETURN '{' || andon._submit(task, lines, queue, priority, delay, run_at, NULL, scopes) || '}';
END $$;
SELECT andon._expose(
    'andon.enqueue_many(text, jsonb[], text, integer, interval, timestamptz, text[])',
    'producer worker operator');
