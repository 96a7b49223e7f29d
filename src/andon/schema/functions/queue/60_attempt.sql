-- Checks that a job's attempt is still the current one, and its progress.

CREATE OR REPLACE FUNCTION andon._assert_running(job_id bigint, its_attempt integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (
        SELECT FROM andon.jobs WHERE id = job_id AND attempt = its_attempt AND stage = 'running' AND NOT cancelled
    ) THEN
        RAISE EXCEPTION USING ERRCODE = 'AN002',
            MESSAGE = 'attempt ' || its_attempt || ' of job ' || job_id || ' is over: it was cancelled or taken back';
    END IF;
END $$;

-- After a copy that left the sequences behind, a job can have an ended one's id, and would find that one's steps.
CREATE OR REPLACE FUNCTION andon._assert_own_id(job_id bigint) RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF EXISTS (SELECT FROM andon.history WHERE id = job_id) AND andon._is_live(job_id) THEN
        RAISE unique_violation USING MESSAGE = 'job ' || job_id || ' has the id of an ended job. Run `andon migrate`';
    END IF;
END $$;

-- Like `_assert_running`, and it stays so until the commit. For Andon's own single statements only: a caller's
-- open transaction would hold up its worker's whole batch.
CREATE OR REPLACE FUNCTION andon._hold_attempt(job_id bigint, its_attempt integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM andon._commit_durably();
    PERFORM FROM andon.jobs WHERE id = job_id FOR KEY SHARE;
    PERFORM andon._assert_running(job_id, its_attempt), andon._assert_own_id(job_id);
END $$;

CREATE OR REPLACE FUNCTION andon.epoch() RETURNS bigint LANGUAGE sql STABLE AS $$ SELECT epoch FROM andon.head $$;
SELECT andon._expose('andon.epoch()', 'everyone');

-- Call it in a transaction. That transaction then cannot commit after a stop of any of these
-- scopes, made since `epoch`, has a final receipt.
CREATE OR REPLACE FUNCTION andon.fence(
    scopes text[], epoch bigint, job bigint DEFAULT NULL, attempt integer DEFAULT NULL, installation uuid DEFAULT NULL
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM andon._fence(scopes, epoch, installation);
    IF job IS NOT NULL THEN
        PERFORM andon._assert_running(job, attempt);
    END IF;
    RETURN true;
END $$;
SELECT andon._expose(
    'andon.fence(text[], bigint, bigint, integer, uuid)',
    'producer worker operator', pin_plans => true);

CREATE OR REPLACE FUNCTION andon.save_progress(job_id bigint, its_attempt integer, latest text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM andon._hold_attempt(job_id, its_attempt);
    INSERT INTO andon.progress (job, value) VALUES (job_id, latest)
    ON CONFLICT (job) DO UPDATE SET value = excluded.value, at = excluded.at;
END $$;
SELECT andon._expose('andon.save_progress(bigint, integer, text)', 'worker', pin_plans => true);
