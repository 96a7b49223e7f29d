-- Storing a job's steps, reading them back for a later attempt, and forgetting them.

-- Stores finished steps. For each it replies true, false if its attempt is over, or NULL if its
-- job is locked, so that one job does not hold up the others. It asks nothing of the stops: what a
-- step has done must be remembered, even if a stop came since.
CREATE OR REPLACE FUNCTION andon.save_steps(items jsonb) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    replies json;
BEGIN
    PERFORM andon._commit_durably();
    WITH given AS MATERIALIZED (
        SELECT step.*, coalesce(
            (SELECT attempt = step.attempt AND stage = 'running' AND NOT cancelled FROM andon.jobs
             WHERE id = step.job FOR KEY SHARE SKIP LOCKED),
            nullif(andon._is_live(step.job), true)) AS allowed
        FROM jsonb_to_recordset(items)
            AS step (job bigint, attempt integer, name text, kind text, position bigint, result text, events text,
                     site integer, item integer)
    ), saved AS (
        INSERT INTO andon.steps (job, name, kind, position, result, events, site, item)
        SELECT job, name, kind, given.position, result, events, site, item FROM given WHERE allowed
        ON CONFLICT DO NOTHING
    )
    SELECT json_agg(allowed) INTO replies FROM given;
    RETURN replies;
END $$;
SELECT andon._expose('andon.save_steps(jsonb)', 'worker', pin_plans => true);

-- All that earlier attempts stored. An enqueue's `name` is its digest, and its `result` is the
-- child's id. A wait has no result here if `wait` has to be asked.
CREATE OR REPLACE FUNCTION andon.read_journal(job_id bigint)
RETURNS TABLE (
    kind text, name text, "position" bigint, result text, events text, skipped boolean, site integer, item integer)
LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
DECLARE
    first_live bigint := (
        SELECT min(position) FROM andon.enqueues WHERE job = job_id AND awaited AND andon._is_live(child));
BEGIN
    PERFORM andon._assert_own_id(job_id);
    RETURN QUERY
    SELECT kind, name COLLATE "default", position,
           CASE WHEN kind = 'children' AND position > first_live THEN NULL ELSE result END, events, skipped, site, item
    FROM andon.steps WHERE job = job_id
    UNION ALL
    SELECT CASE WHEN step IS NULL THEN 'enqueue of version 1' ELSE 'enqueue' END, digest, position,
           CASE WHEN position NOT IN (SELECT andon._to_replace(job_id)) THEN child::text END, NULL, false, NULL, NULL
    FROM andon.enqueues WHERE job = job_id;
END $$;
SELECT andon._expose('andon.read_journal(bigint)', 'worker', pin_plans => true);

CREATE OR REPLACE FUNCTION andon.read_step_results(job_id bigint) RETURNS TABLE (name text, result text)
LANGUAGE sql STABLE AS $$
    SELECT name, result FROM andon.steps WHERE job = job_id
$$;
SELECT andon._expose('andon.read_step_results(bigint)', 'everyone', pin_plans => true);

-- Whether a step's key is that of `outer_key`, or of something inside it.
CREATE OR REPLACE FUNCTION andon._is_within(key text, outer_key text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN starts_with(key || ' > ', outer_key || ' > ');

CREATE OR REPLACE FUNCTION andon._delete_steps(job_id bigint, names text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH gone AS (
        DELETE FROM andon.steps WHERE job = job_id AND name = ANY (names COLLATE "C") RETURNING kind, name
    )
    DELETE FROM andon.approvals
    WHERE job = job_id AND digest IN (SELECT right(gone.name, 16) FROM gone WHERE kind = 'approval');
END $$;

-- Forgets these steps, with all that is inside them.
CREATE OR REPLACE FUNCTION andon.forget_steps(job_id bigint, its_attempt integer, keys jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    names text[] := ARRAY(SELECT jsonb_array_elements_text(keys));
BEGIN
    PERFORM andon._hold_attempt(job_id, its_attempt);
    PERFORM andon._delete_steps(job_id, ARRAY(
        SELECT name FROM andon.steps
        WHERE job = job_id AND EXISTS (SELECT FROM unnest(names) AS key WHERE andon._is_within(name, key))));
    DELETE FROM andon.enqueues
    WHERE job = job_id AND EXISTS (SELECT FROM unnest(names) AS key WHERE andon._is_within(step, key));
END $$;
SELECT andon._expose('andon.forget_steps(bigint, integer, jsonb)', 'worker', pin_plans => true);

-- Forgets the model replies that nothing has acted on, so that a retry can get a new answer.
CREATE OR REPLACE FUNCTION andon.forget_replies(job_id bigint, its_attempt integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM andon._hold_attempt(job_id, its_attempt);
    DELETE FROM andon.steps WHERE job = job_id AND kind = 'reply' AND position > (
        SELECT coalesce(max(position), 0) FROM andon.steps
        WHERE job = job_id AND kind IN ('step', 'tool', 'approval') AND result IS NOT NULL);
END $$;
SELECT andon._expose('andon.forget_replies(bigint, integer)', 'worker', pin_plans => true);

-- Marks these steps, and no others, as ones that the job's code went by without coming to.
CREATE OR REPLACE FUNCTION andon.mark_skipped(job_id bigint, its_attempt integer, keys jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM andon._hold_attempt(job_id, its_attempt);
    UPDATE andon.steps SET skipped = NOT skipped WHERE job = job_id AND skipped <> (keys ? name);
END $$;
SELECT andon._expose('andon.mark_skipped(bigint, integer, jsonb)', 'worker', pin_plans => true);

-- Runs a job again from one of its steps or waits. It forgets that one, those around it and after
-- it, and their enqueues. Returns the names of what it forgot.
CREATE OR REPLACE FUNCTION andon.retry_from(job_id bigint, step_name text, dry_run boolean DEFAULT false) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    live andon.stage := (SELECT stage FROM andon.jobs WHERE id = job_id FOR UPDATE);
    target andon.steps;
    since bigint;
    forgotten text[];
BEGIN
    IF live = 'running' THEN
        PERFORM andon._refuse('job ' || job_id || ' is running. Let it end, or cancel it, and then retry it');
    ELSIF live IS NULL AND (SELECT id FROM andon.history WHERE id = job_id FOR UPDATE) IS NULL THEN
        PERFORM andon._missing('there is no job ' || job_id);
    END IF;
    target := andon._find_step(job_id, step_name);
    -- What is inside a step may be older than it, from an attempt in which the step did not finish.
    SELECT min(position) INTO since FROM (
        SELECT name, position FROM andon.steps WHERE job = job_id
        UNION ALL
        SELECT step, position FROM andon.enqueues WHERE job = job_id
    ) AS entry WHERE andon._is_within(name, target.name);
    forgotten := ARRAY(
        SELECT name FROM andon.steps
        WHERE job = job_id AND (position >= since OR andon._is_within(target.name, name)) ORDER BY position);
    IF NOT dry_run THEN
        PERFORM andon._delete_steps(job_id, forgotten);
        DELETE FROM andon.enqueues WHERE job = job_id AND position >= since;
        -- `retry` leaves a job that is done alone.
        UPDATE andon.history SET state = 'failed' WHERE id = job_id AND state = 'done';
        IF andon.retry(job_id) = '{}' AND live IS NULL THEN
            PERFORM andon._refuse('job ' || job_id || ' cannot run again while another job holds its unique key');
        ELSIF live IS NOT NULL THEN
            PERFORM andon._prepare_retry(ARRAY[job_id]);
            PERFORM andon._wake(ARRAY[job_id]);
        END IF;
    END IF;
    RETURN to_json(forgotten);
END $$;
SELECT andon._expose('andon.retry_from(bigint, text, boolean)', 'operator', pin_plans => true);

-- The step that a person means. Letter case may differ, and a wait needs neither brackets nor digest.
CREATE OR REPLACE FUNCTION andon._find_step(job_id bigint, given text) RETURNS andon.steps LANGUAGE plpgsql STABLE AS $$
DECLARE
    wanted text := andon._fold(given);
    matches andon.steps[] := ARRAY(SELECT steps FROM andon.steps WHERE job = job_id AND name = btrim(given) COLLATE "C");
BEGIN
    IF matches = '{}' THEN
        matches := ARRAY(
            SELECT steps FROM andon.steps,
                andon._fold(CASE kind WHEN 'approval' THEN left(name, -17) ELSE name END) AS plain
            WHERE job = job_id AND wanted IN (plain, translate(plain, '()', '')));
    END IF;
    IF cardinality(matches) > 1 THEN
        PERFORM andon._refuse('"' || given || '" could be any of ' || (
            SELECT string_agg('"' || name || '"', ', ') FROM unnest(matches)) || '. Give its exact name');
    ELSIF matches = '{}' THEN
        PERFORM andon._missing('job ' || job_id || ' has no stored step "' || coalesce(given, '') || '". ' || coalesce(
            (SELECT 'It has ' || string_agg('"' || name || '"', ', ') || CASE WHEN count(*) = 20 THEN ', ...' ELSE '' END
             FROM (SELECT name FROM andon.steps WHERE job = job_id ORDER BY position LIMIT 20) AS first),
            'It has none, so a plain retry runs all of it'));
    END IF;
    RETURN matches[1];
END $$;
