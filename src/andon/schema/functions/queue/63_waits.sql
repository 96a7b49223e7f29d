-- Waits, and the signals and approvals that end them.

-- One wait of a job, as a step whose deadline is fixed when it is first reached. Its result is JSON,
-- or '' if the time ran out. Without a result, the job should come back at `until` at the latest.
CREATE OR REPLACE FUNCTION andon.wait(
    job_id bigint, its_attempt integer, step text, its_position bigint, its_kind text, subject text,
    patience double precision, asked text
) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    wait andon.steps;
    children record;
    look_again timestamptz;
    -- An approval's key ends with the digest of its details.
    fingerprint text := right(step, 16);
BEGIN
    PERFORM andon._hold_attempt(job_id, its_attempt);
    INSERT INTO andon.steps (job, name, kind, position, until)
    VALUES (job_id, step, its_kind, its_position, clock_timestamp() + make_interval(secs => patience))
    ON CONFLICT DO NOTHING;
    SELECT * INTO STRICT wait FROM andon.steps WHERE job = job_id AND name = step COLLATE "C";
    IF its_kind = 'children' AND wait.result IS DISTINCT FROM '' THEN
        SELECT * INTO children FROM andon._children_before(job_id, wait.position);
    END IF;
    IF its_kind = 'children' AND wait.result <> '' THEN
        -- Somebody may have retried a child that it returned. It then waits for that one again.
        RETURN json_build_object('result', CASE WHEN NOT children.live THEN wait.result END, 'until', children.look_again);
    ELSIF wait.result IS NOT NULL THEN
        RETURN json_build_object('result', wait.result);
    END IF;
    IF its_kind = 'signal' THEN
        DELETE FROM andon.signals WHERE (job, name, id) = (
            SELECT job, name, id FROM andon.signals WHERE job = job_id AND name = subject COLLATE "C"
            ORDER BY id LIMIT 1)
        RETURNING payload INTO wait.result;
    ELSIF its_kind = 'children' THEN
        wait.result := CASE WHEN NOT children.live THEN to_json(children.ids) END;
        look_again := children.look_again;
    ELSIF its_kind = 'approval' THEN
        -- If the details have changed, the old question is withdrawn.
        WITH withdrawn AS (
            DELETE FROM andon.steps
            WHERE job = job_id AND left(name, -16) = left(step, -16) AND name <> step AND result IS NULL
            RETURNING right(name, 16) AS digest
        )
        DELETE FROM andon.approvals WHERE job = job_id AND digest IN (SELECT digest FROM withdrawn) AND approved IS NULL;
        INSERT INTO andon.approvals (job, name, digest, details, expires_at)
        VALUES (job_id, subject, fingerprint, asked, coalesce(wait.until, 'infinity')) ON CONFLICT DO NOTHING;
        UPDATE andon.approvals SET approved = false, reason = 'timed out', answered_at = clock_timestamp()
        WHERE (job, name, digest) = (job_id, subject, fingerprint) AND approved IS NULL
          AND expires_at <= clock_timestamp();
        SELECT json_build_object('approved', approved, 'who', who, 'reason', reason) INTO wait.result
        FROM andon.approvals WHERE (job, name, digest) = (job_id, subject, fingerprint) AND approved IS NOT NULL;
    END IF;
    IF wait.result IS NULL AND its_kind <> 'approval' AND wait.until <= clock_timestamp() THEN
        wait.result := '';
    END IF;
    UPDATE andon.steps SET result = wait.result, at = clock_timestamp()
    WHERE job = job_id AND name = step COLLATE "C" AND wait.result IS NOT NULL;
    RETURN json_build_object('result', wait.result, 'until', least(wait.until, look_again),
        'left', date_part('epoch', wait.until - clock_timestamp()));
END $$;
SELECT andon._expose(
    'andon.wait(bigint, integer, text, bigint, text, text, double precision, text)',
    'worker', pin_plans => true);

-- A signal is kept until the job waits for it. `payload` is JSON.
CREATE OR REPLACE FUNCTION andon.signal_text(job_id bigint, signal text, payload text)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    ended andon.ending;
BEGIN
    signal := andon._fold(signal);
    IF NOT andon._is_name(signal, 200) THEN
        PERFORM andon._refuse('a signal''s name needs 1 to 200 printable characters');
    END IF;
    PERFORM FROM andon.jobs WHERE id = job_id FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        SELECT state INTO ended FROM andon.history WHERE id = job_id;
        -- A stopped job may well be run again, and must then find it.
        IF ended IS DISTINCT FROM 'stopped' THEN
            PERFORM andon._missing(coalesce('job ' || job_id || ' is already ' || ended, 'there is no job ' || job_id));
        END IF;
    END IF;
    INSERT INTO andon.signals (job, name, payload) VALUES (job_id, signal, payload);
    PERFORM andon._wake(ARRAY(
        SELECT id FROM andon.jobs WHERE id = job_id AND (stage = 'running' OR waiting_for LIKE '%signal%')));
END $$;
SELECT andon._expose('andon.signal_text(bigint, text, text)', 'producer worker operator', pin_plans => true);

CREATE OR REPLACE FUNCTION andon.signal(job bigint, name text, payload jsonb DEFAULT 'null')
RETURNS void LANGUAGE sql AS $$
    SELECT andon.signal_text(job, name, andon._json_text(coalesce(payload, 'null'), 'the payload is'))
$$;
SELECT andon._expose('andon.signal(bigint, text, jsonb)', 'producer worker operator');

-- Whether an approval is a run's request for more budget, which stands even if its root job has ended.
CREATE OR REPLACE FUNCTION andon._is_request(root bigint, its_digest text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM andon.budget_requests WHERE (job, digest) = (root, its_digest) AND pending);
END $$;

-- Answers a job's pending approval. `digest` makes sure that it is the one whose details were shown.
CREATE OR REPLACE FUNCTION andon.approve(
    job bigint, approved boolean DEFAULT true, name text DEFAULT NULL, digest text DEFAULT NULL,
    reason text DEFAULT NULL, who text DEFAULT NULL
) RETURNS json LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    answered json[];
BEGIN
    IF approved IS NULL THEN
        PERFORM andon._refuse('an answer is true or false');
    END IF;
    PERFORM FROM andon.jobs WHERE id = job FOR NO KEY UPDATE;
    WITH changed AS (
        UPDATE andon.approvals AS pending
        SET approved = approved, who = coalesce(who, session_user), role = session_user, reason = reason,
            answered_at = clock_timestamp()
        WHERE pending.job = job AND pending.approved IS NULL AND expires_at > clock_timestamp()
          AND (FOUND OR andon._is_request(job, pending.digest))
          AND (name IS NULL OR pending.name = andon._fold(name))
          AND (digest IS NULL OR pending.digest = andon._fold(digest))
        RETURNING andon._approval(pending)
    )
    SELECT array_agg(_approval) INTO answered FROM changed;
    IF answered IS NULL THEN
        PERFORM andon._missing('job ' || job || ' has no such approval pending. It may have been answered, '
            || 'have timed out, or have other details now');
    ELSIF cardinality(answered) > 1 THEN
        PERFORM andon._refuse('job ' || job || ' has several approvals pending. Name one');
    END IF;
    -- A run's request for more budget is its root's only in name: any of its jobs may be the ones that wait.
    IF NOT andon._answer_request(job, answered[1] ->> 'digest', approved) THEN
        PERFORM andon._wake(ARRAY[job]);
    END IF;
    RETURN answered[1];
END $$;
SELECT andon._expose('andon.approve(bigint, boolean, text, text, text, text)', 'operator', pin_plans => true);

CREATE OR REPLACE FUNCTION andon._approval(asked andon.approvals) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT json_build_object('job', asked.job, 'name', asked.name, 'digest', asked.digest, 'details', asked.details,
        'asked_at', asked.asked_at, 'expires_at', nullif(asked.expires_at, 'infinity'), 'approved', asked.approved,
        'who', asked.who, 'reason', asked.reason, 'answered_at', asked.answered_at)
$$;

CREATE OR REPLACE FUNCTION andon.pending_approvals(
    of_job bigint DEFAULT NULL, oldest integer DEFAULT 200, since timestamptz DEFAULT NULL
) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT to_json(ARRAY(
        SELECT andon._approval(approvals) FROM andon.approvals
        WHERE approved IS NULL AND expires_at > clock_timestamp() AND (of_job IS NULL OR job = of_job)
          AND (andon._is_live(job) OR andon._is_request(job, digest))
          AND asked_at >= coalesce(since, '-infinity')
        ORDER BY asked_at LIMIT oldest))
$$;
SELECT andon._expose('andon.pending_approvals(bigint, integer, timestamptz)', 'operator viewer', pin_plans => true);
