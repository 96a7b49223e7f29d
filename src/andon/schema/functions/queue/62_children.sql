-- The jobs that a job enqueues: made once, however often it runs, and waited for.

-- The id of a job's run, which is its first ancestor's.
CREATE OR REPLACE FUNCTION andon._run_of(job_id bigint) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT run FROM andon.lineage WHERE job = job_id), job_id);
END $$;
SELECT andon._pin_plans('andon._run_of(bigint)');

-- Records the enqueues of a job, in the statement that makes them. `ids` are the jobs just made or
-- found. `kept` are the positions of earlier enqueues that the caller's transaction takes over.
CREATE OR REPLACE FUNCTION andon.record_enqueues(ids text, details jsonb) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    job_id bigint := details ->> 'job';
    its_attempt integer := details ->> 'attempt';
    children bigint[] := string_to_array(ids, ',');
    elder record;
BEGIN
    IF (details ->> 'installation')::uuid <> (SELECT installation FROM andon.head) THEN
        -- The job is in another database, where its id means something else.
        UPDATE andon.jobs SET parent = NULL WHERE id = ANY (children) AND parent = job_id;
        RETURN ids;
    END IF;
    -- No later attempt can then begin before this is committed. A caller's own transaction takes no
    -- such lock, which would hold up its worker's whole batch.
    IF NOT (details -> 'borrowed')::boolean THEN
        PERFORM FROM andon.jobs WHERE id = job_id FOR KEY SHARE;
    END IF;
    -- A job that is being cancelled may still enqueue: its children are cancelled when it ends.
    SELECT attempt, failures, false AS cancelled INTO elder FROM andon.jobs WHERE id = job_id
    UNION ALL
    SELECT attempt, failures, state = 'cancelled' FROM andon.history WHERE id = job_id;
    IF NOT FOUND THEN
        RETURN ids;
    ELSIF elder.attempt <> its_attempt OR elder.cancelled THEN
        PERFORM andon._assert_running(job_id, its_attempt);
    END IF;
    PERFORM andon._assert_own_id(job_id);
    INSERT INTO andon.enqueues (job, position, child, attempt, failures, awaited, step, digest)
    SELECT job_id, place::bigint, id, its_attempt, elder.failures, (details -> 'awaited')::boolean AND id <> job_id,
           details ->> 'step', digest
    FROM (SELECT unnest(children), jsonb_array_elements(details -> 'positions'), jsonb_array_elements_text(details -> 'digests'))
        AS made (id, place, digest)
    ON CONFLICT (job, position) DO UPDATE SET child = excluded.child, attempt = excluded.attempt,
        failures = excluded.failures, awaited = excluded.awaited, step = excluded.step, digest = excluded.digest;
    UPDATE andon.enqueues SET attempt = its_attempt
    WHERE job = job_id AND position = ANY (ARRAY(SELECT jsonb_array_elements(details -> 'kept')::bigint));
    INSERT INTO andon.lineage
    SELECT id, (SELECT andon._run_of(job_id)) FROM unnest(children) AS child (id)
    WHERE (SELECT parent FROM andon.jobs WHERE jobs.id = child.id) = job_id
    ON CONFLICT DO NOTHING;
    INSERT INTO andon.chain_jobs SELECT unnest(children), chain FROM andon.chain_jobs WHERE job = job_id ON CONFLICT DO NOTHING;
    RETURN ids;
END $$;
-- It is called on the connection that the job enqueues on, which may be a producer's, of any driver.
SELECT andon._expose('andon.record_enqueues(text, jsonb)', 'producer worker operator', pin_plans => true);

-- Of the earlier enqueues that this attempt's transactions took over, those whose transaction was
-- rolled back. One that is still open holds its row's lock.
CREATE OR REPLACE FUNCTION andon.rolled_back_enqueues(job_id bigint, its_attempt integer, positions jsonb) RETURNS text
LANGUAGE sql AS $$
    SELECT to_json(ARRAY(
        SELECT position FROM andon.enqueues
        WHERE job = job_id AND position = ANY (ARRAY(SELECT jsonb_array_elements(positions)::bigint))
          AND attempt < its_attempt
        FOR UPDATE SKIP LOCKED))::text
$$;
SELECT andon._expose('andon.rolled_back_enqueues(bigint, integer, jsonb)', 'producer worker operator', pin_plans => true);

-- A job's enqueues whose child ended badly, and which no stored wait has returned.
CREATE OR REPLACE FUNCTION andon._bad_enqueues(job_id bigint)
RETURNS TABLE ("position" bigint, child bigint, failures integer, step text, finished_at timestamptz)
LANGUAGE sql STABLE AS $$
    SELECT position, child, enqueues.failures, step, finished_at
    FROM andon.enqueues, LATERAL (
        SELECT finished_at FROM andon.history WHERE id = child AND state::text <> 'done'
        UNION ALL
        SELECT 'infinity' FROM andon.jobs WHERE id = child AND cancelled) AS ended
    WHERE job = job_id AND NOT (awaited AND position < (
        SELECT coalesce(max(position), 0) FROM andon.steps WHERE job = job_id AND kind = 'children' AND result <> ''))
$$;

-- The positions of the enqueues that a running job should make anew, because it has failed, or was
-- retried by hand, since. A child that fails while its parent merely waits is not replaced.
CREATE OR REPLACE FUNCTION andon._to_replace(job_id bigint) RETURNS SETOF bigint LANGUAGE sql STABLE AS $$
    SELECT bad.position FROM andon._bad_enqueues(job_id) AS bad, andon.jobs
    WHERE jobs.id = job_id AND bad.failures < jobs.failures AND (bad.failures < 0 OR EXISTS (
        SELECT FROM andon.errors WHERE job = job_id AND (at >= finished_at OR attempt = jobs.attempt - 1)))
$$;

-- Readies jobs that are retried by hand to replace their children that ended badly.
CREATE OR REPLACE FUNCTION andon._prepare_retry(ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    job_id bigint;
    to_retry bigint[];
    to_replace bigint[];
BEGIN
    FOR job_id IN SELECT DISTINCT job FROM andon.enqueues WHERE job = ANY (ids) LOOP
        -- A finished step does not enqueue again, so its children are retried themselves.
        SELECT array_agg(child) FILTER (WHERE stranded AND (SELECT parent FROM andon.history WHERE id = child) = job_id),
               array_agg(bad.position) FILTER (WHERE NOT stranded)
        INTO to_retry, to_replace
        FROM andon._bad_enqueues(job_id) AS bad, LATERAL (SELECT step IS NULL OR EXISTS (
            SELECT FROM andon.steps WHERE job = job_id AND result IS NOT NULL AND andon._is_within(step, name)
        )) AS placed (stranded);
        IF to_retry IS NOT NULL THEN
            PERFORM andon.retry(VARIADIC to_retry);
        END IF;
        UPDATE andon.enqueues SET failures = CASE WHEN position = ANY (to_replace) THEN -1 ELSE 0 END WHERE job = job_id;
        -- A wait that had not ended begins anew, so that it covers whatever the job now enqueues.
        DELETE FROM andon.steps WHERE job = job_id AND kind = 'children' AND result IS NULL;
    END LOOP;
END $$;
SELECT andon._pin_plans('andon._prepare_retry(bigint[])');

-- The jobs that a wait covers, in the order of their enqueues, and whether any is still live. Later
-- ones do not count, or a job that enqueues something new on each attempt would never get past.
CREATE OR REPLACE FUNCTION andon._children_before(
    job_id bigint, wait_position bigint, OUT ids bigint[], OUT live boolean, OUT look_again timestamptz
) LANGUAGE plpgsql AS $$
DECLARE
    others bigint[] := ARRAY(
        SELECT DISTINCT child FROM andon.enqueues
        WHERE job = job_id AND awaited AND (SELECT parent IS DISTINCT FROM job_id FROM andon.jobs WHERE id = child));
BEGIN
    IF others <> '{}' THEN
        -- A job that was found by its unique key may itself wait for this one, as when a crawl goes in a circle.
        WITH RECURSIVE waiters (id) AS (
            SELECT job_id
            UNION
            SELECT waiter.job FROM waiters, LATERAL (
                SELECT job FROM andon.enqueues WHERE child = waiters.id AND awaited AND andon._is_live(job) OFFSET 0) AS waiter
        )
        UPDATE andon.enqueues SET awaited = false
        WHERE job = job_id AND child = ANY (others) AND child IN (SELECT id FROM waiters);
        -- One that is ending just now may not have seen this job's enqueue, and would not wake it.
        IF cardinality(others) > (
            SELECT count(*) FROM (SELECT FROM andon.jobs WHERE id = ANY (others) FOR KEY SHARE SKIP LOCKED) AS held
        ) THEN
            look_again := clock_timestamp() + interval '1 second';
        END IF;
    END IF;
    SELECT coalesce(array_agg(child ORDER BY first), '{}'), coalesce(bool_or(andon._is_live(child)), false) INTO ids, live
    FROM (
        SELECT child, min(position) AS first FROM andon.enqueues
        -- One that a retry was to replace, and that the job has not enqueued again, is left out.
        WHERE job = job_id AND position < wait_position AND awaited
          AND (failures >= 0 OR NOT EXISTS (SELECT FROM andon.history WHERE id = child AND state::text <> 'done'))
        GROUP BY child
    ) AS covered;
END $$;

-- Whether a job has a child that it would have to wait for.
CREATE OR REPLACE FUNCTION andon._has_live_children(job_id bigint) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    -- The first is only quicker, as it passes no child that has ended.
    RETURN job_id IN (
        SELECT job FROM andon.enqueues
        WHERE child = (SELECT id FROM andon.jobs WHERE parent = job_id LIMIT 1) AND awaited OFFSET 0
    ) OR EXISTS (SELECT FROM andon.enqueues WHERE job = job_id AND awaited AND andon._is_live(child));
END $$;
SELECT andon._pin_plans('andon._has_live_children(bigint)');

-- Wakes the jobs that were waiting for these, which have just ended, and for no others.
CREATE OR REPLACE FUNCTION andon._wake_parents(ended bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    parents bigint[];
BEGIN
    -- Locked first: the last two children may end at once, and each would see the other live.
    parents := ARRAY(
        SELECT id FROM andon.jobs
        WHERE id = ANY (ARRAY(SELECT DISTINCT job FROM andon.enqueues WHERE child = ANY (ended) AND awaited))
        ORDER BY id FOR NO KEY UPDATE);
    IF parents <> '{}' THEN
        PERFORM andon._wake(ARRAY(
            SELECT id FROM andon.jobs
            WHERE id = ANY (parents) AND (stage = 'running' OR waiting_for LIKE '%children%')
              AND NOT andon._has_live_children(id)));
    END IF;
END $$;
SELECT andon._pin_plans('andon._wake_parents(bigint[])');
