-- Jobs that wait for a budget, a limit on calls or a price, and the approvals with which runs ask for more.

-- The distinct accounts that jobs wait for, by skipping through the index.
CREATE OR REPLACE FUNCTION andon._awaited_accounts() RETURNS SETOF text LANGUAGE sql STABLE AS $$
    WITH RECURSIVE found (key) AS (
        SELECT '' COLLATE "C"
        UNION ALL
        SELECT (SELECT key FROM andon.account_waits WHERE key > found.key ORDER BY key LIMIT 1) FROM found WHERE key IS NOT NULL
    )
    SELECT key FROM found WHERE key > ''
$$;

-- If a run of jobs has spent this account, asks for as much again, unless the run is already asking.
-- Two that race make the same digest, and so one approval.
CREATE OR REPLACE FUNCTION andon._ask_for_more(account_key text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH spent AS (
        SELECT account.*, budget.cap AS amount, root, earlier.requests
        FROM andon._account(account_key) AS account, andon._budget_of(account) AS budget,
            andon._root_job(run) AS root,
            LATERAL (SELECT count(*), bool_or(pending) FROM andon.budget_requests WHERE job = root) AS earlier (requests, asking)
        WHERE root IS NOT NULL AND used >= budget.cap + extra AND asking IS NOT TRUE
    ), asked AS (
        INSERT INTO andon.budget_requests (job, digest, key, amount)
        SELECT root, left(encode(sha256(convert_to('budget ' || root || ' ' || requests, 'UTF8')), 'hex'), 16), key, amount
        FROM spent ON CONFLICT DO NOTHING
        RETURNING digest
    )
    INSERT INTO andon.approvals (job, name, digest, details, expires_at)
    SELECT root, 'budget', digest, json_build_object(
        'scope', scope, 'meter', meter, 'used', trim_scale(used), 'allowed', trim_scale(amount + extra), 'more', trim_scale(amount)),
        'infinity'
    FROM spent, asked ON CONFLICT DO NOTHING;
END $$;

-- Acts on the answer to a run's request. Returns false if the approval was not one.
CREATE OR REPLACE FUNCTION andon._answer_request(root bigint, its_digest text, approved boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    request andon.budget_requests;
    account andon.accounts;
BEGIN
    UPDATE andon.budget_requests SET pending = false WHERE (job, digest) = (root, its_digest) AND pending RETURNING * INTO request;
    IF NOT FOUND THEN
        RETURN false;
    ELSIF NOT approved THEN
        PERFORM andon._cancel(ARRAY[root]);
        RETURN true;
    END IF;
    PERFORM andon._lock_accounts(ARRAY[request.key]);
    FOR account IN SELECT * FROM andon._account(request.key) LOOP
        account.extra := account.extra + request.amount;
        PERFORM andon._write_accounts(ARRAY[account]);
    END LOOP;
    PERFORM andon._review_waits(request.key);
    RETURN true;
END $$;

-- Wakes the jobs that wait for an account, as far as it has room for them. It waits for no lock on a job:
-- whoever it misses is found by the next `andon.wake_parked_jobs`.
CREATE OR REPLACE FUNCTION andon._review_waits(account_key text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    batch constant integer := 2000;
    account andon.accounts := (SELECT latest FROM andon._account(account_key) AS latest);
    budget andon.budgets := andon._budget_of(account);
    room integer := batch;
    woken bigint[];
BEGIN
    IF account.meter IN ('concurrency', 'rate') THEN
        room := least(batch, greatest((andon._room_for_calls(account.scope, account.meter)).room, 0));
    ELSIF account.used >= budget.cap + account.extra AND starts_with(account.key, andon._account_key(
        account.scope, account.meter, account.per, (andon._window(budget.per, budget.timezone, clock_timestamp())).label))
    THEN
        IF account.run IS NOT NULL AND EXISTS (
            SELECT FROM andon.account_waits AS wait JOIN andon.jobs ON andon._is(jobs.id, wait.job)
            WHERE key = account.key AND jobs.attempt = wait.attempt AND NOT cancelled
        ) THEN
            PERFORM andon._ask_for_more(account.key);
            RETURN;
        END IF;
        -- Only a run whose jobs have all ended has no more use for an answer.
        IF NOT EXISTS (
            SELECT FROM andon.budget_requests WHERE key = account.key AND pending AND andon._family(ARRAY[job]) = '{}'
        ) THEN
            RETURN;
        END IF;
    END IF;
    -- A question that no longer needs an answer is withdrawn.
    WITH withdrawn AS (
        DELETE FROM andon.approvals WHERE ctid = ANY (ARRAY(
            SELECT approval.ctid FROM andon.budget_requests AS request, LATERAL (
                SELECT ctid FROM andon.approvals WHERE (job, name, digest) = (request.job, 'budget', request.digest)
                  AND approved IS NULL FOR UPDATE SKIP LOCKED) AS approval
            WHERE key = account_key COLLATE "C" AND pending))
        RETURNING job, digest
    )
    UPDATE andon.budget_requests AS request SET pending = false FROM withdrawn
    WHERE andon._is(request.job, withdrawn.job) AND request.digest = withdrawn.digest;

    woken := ARRAY(
        SELECT waiter.id FROM andon.account_waits AS wait, LATERAL (
            SELECT id FROM andon.jobs
            WHERE id = wait.job AND attempt = wait.attempt AND stage::text IN ('waiting', 'running') FOR NO KEY UPDATE SKIP LOCKED
        ) AS waiter
        WHERE key = account_key COLLATE "C"
          AND (model IS NULL OR budget.cap IS NULL OR (SELECT true FROM andon.prices WHERE prices.model = ANY (price_names) LIMIT 1))
        ORDER BY wait.job LIMIT room);
    PERFORM andon._wake(woken);
    DELETE FROM andon.account_waits WHERE key = account_key COLLATE "C" AND job = ANY (woken);
END $$;

-- Returns how many accounts it looked at.
CREATE OR REPLACE FUNCTION andon.wake_parked_jobs() RETURNS integer LANGUAGE plpgsql SET lock_timeout = '500ms' AS $$
DECLARE
    keys text[];
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtextextended('andon wake parked jobs', 0)) THEN
        RETURN 0;
    END IF;
    PERFORM set_config('synchronous_commit', 'off', true);
    keys := ARRAY(SELECT andon._awaited_accounts() COLLATE "C" UNION SELECT key FROM andon.budget_requests WHERE pending);
    PERFORM andon._review_waits(key) FROM unnest(keys) AS key;
    -- The waits of jobs that have gone on or ended. Only each account's first are looked at, so many waiters cost little.
    DELETE FROM andon.account_waits AS wait USING unnest(keys) AS awaited, LATERAL (
        SELECT job, attempt FROM andon.account_waits WHERE key = awaited COLLATE "C" ORDER BY job LIMIT 200) AS first
    WHERE (SELECT true FROM andon.jobs WHERE id = first.job AND attempt = first.attempt) IS NULL
      AND wait.key = awaited COLLATE "C" AND andon._is(wait.job, first.job) AND wait.attempt = first.attempt;
    RETURN cardinality(keys);
END $$;
SELECT andon._expose('andon.wake_parked_jobs()', 'worker', pin_plans => true);

-- Notes that an attempt is about to wait for an account. Returns true if it should fail instead: a budget has
-- parked it twice, each time after calls, and it has stored nothing in between, so it would buy them for ever.
CREATE OR REPLACE FUNCTION andon.park_job(job_id bigint, its_attempt integer, account_key text, unpriced text[], is_spent boolean)
RETURNS boolean LANGUAGE plpgsql SET lock_timeout = '2s' AS $$
DECLARE
    hopeless boolean;
BEGIN
    PERFORM andon._hold_attempt(job_id, its_attempt);
    INSERT INTO andon.account_waits VALUES (account_key, job_id, its_attempt, unpriced[1], unpriced)
    ON CONFLICT (key, job) DO UPDATE SET attempt = excluded.attempt, model = excluded.model, price_names = excluded.price_names;
    IF NOT is_spent THEN
        RETURN false;
    END IF;
    -- A call that failed bought nothing, and may well succeed the next time.
    INSERT INTO andon.budget_parks AS before
    SELECT job_id, its_attempt, (SELECT count(result) FROM andon.steps WHERE job = job_id), false
    WHERE EXISTS (
        SELECT FROM andon.calls
        WHERE job = job_id AND attempt = its_attempt AND (spent > 0 OR kind <> 'spend' AND outcome <> 'failed'))
    -- A job that failed for this and was retried by hand begins anew.
    ON CONFLICT (job) DO UPDATE SET attempt = excluded.attempt, stored = excluded.stored, in_vain = CASE
        WHEN before.attempt = excluded.attempt THEN before.in_vain ELSE before.stored = excluded.stored AND NOT before.in_vain END
    RETURNING in_vain INTO hopeless;
    IF hopeless IS NOT TRUE THEN
        PERFORM andon._ask_for_more(account_key);
    END IF;
    RETURN coalesce(hopeless, false);
END $$;
SELECT andon._expose('andon.park_job(bigint, integer, text, text[], boolean)', 'worker', pin_plans => true);

-- Charges the first starts among the jobs that a claim has locked. Those that a budget has no room for wait
-- for it. Returns the rest.
CREATE OR REPLACE FUNCTION andon._charge_starts(places tid[], workers_scopes text[], moment timestamptz) RETURNS tid[]
LANGUAGE plpgsql AS $$
DECLARE
    ids bigint[] := ARRAY(SELECT id FROM andon.jobs WHERE ctid = ANY (places) AND attempt = 0 ORDER BY -priority, id);
    needs andon._need[];
    refused bigint[];
    balances jsonb[];
BEGIN
    needs := ARRAY(
        WITH shape AS (
            SELECT queue, task, scopes, array_agg(position::integer) AS positions
            FROM unnest(ids) WITH ORDINALITY AS given (job, position) JOIN andon.jobs ON andon._is(jobs.id, job)
            GROUP BY queue, task, scopes
        ), need AS (
            SELECT andon._account_key(carried, meter, per, coalesce(run, label)) COLLATE "C" AS key,
                   carried, per, run, ends_at, cap, position
            FROM shape, unnest(andon._carried(queue, task, scopes) || workers_scopes) AS carried,
                andon._budgets_on(carried) AS budget, andon._window(per, timezone, moment), unnest(positions) AS position,
                LATERAL (SELECT CASE WHEN per = 'run' THEN andon._run_of(ids[position])::text END OFFSET 0) AS its (run)
            WHERE meter = 'jobs'
        )
        SELECT ROW(key, min(carried COLLATE "C"), 'jobs', min(per), min(run), min(ends_at), min(cap), array_agg(DISTINCT position))::andon._need
        FROM need GROUP BY key);
    IF needs = '{}' THEN
        RETURN places;
    END IF;
    PERFORM andon._lock_accounts(ARRAY(SELECT key FROM unnest(needs)));
    SELECT array_agg(id), array_agg(refusal -> 'balance') INTO refused, balances
    FROM ROWS FROM (unnest(ids), andon._take_room(needs, array_fill(0, ARRAY[cardinality(ids)])))
        AS judged (id, charged, refusal)
    WHERE refusal IS NOT NULL;
    IF refused IS NULL THEN
        RETURN places;
    END IF;
    places := ARRAY(SELECT ctid FROM andon.jobs WHERE ctid = ANY (places) AND id <> ALL (refused));
    UPDATE andon.jobs SET stage = 'waiting', lane = NULL, woken = false, waiting_for = 'budget ' || (balance ->> 'scope'),
        run_at = coalesce((balance ->> 'turns_at')::timestamptz, 'infinity')
    FROM unnest(refused, balances) AS wait (job, balance) WHERE andon._is(jobs.id, wait.job);
    INSERT INTO andon.account_waits (key, job, attempt)
    SELECT balance ->> 'key', job, 0 FROM unnest(refused, balances) AS wait (job, balance) ON CONFLICT DO NOTHING;
    PERFORM andon._ask_for_more(key)
    FROM (SELECT DISTINCT balance ->> 'key' FROM unnest(balances) AS balance WHERE balance ->> 'per' = 'run') AS spent (key);
    RETURN nullif(places, '{}');
END $$;

-- Gives back what the claim charged for those of these jobs that it took for a first start.
CREATE OR REPLACE FUNCTION andon._refund_starts(ids bigint[], workers_scopes text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    keys text[] := ARRAY(
        SELECT key FROM (
            SELECT DISTINCT id, andon._account_key(
                carried, meter, per, CASE WHEN per = 'run' THEN andon._run_of(id)::text ELSE label END) AS key
            FROM andon.jobs, unnest(andon._carried(queue, task, scopes) || workers_scopes) AS carried,
                andon._budgets_on(carried) AS budget, andon._window(per, timezone, started_at)
            WHERE id = ANY (ids) AND attempt = 1 AND meter = 'jobs' AND set_at < started_at
        ) AS charged);
BEGIN
    PERFORM andon._lock_accounts(keys);
    PERFORM andon._write_accounts(ARRAY(
        SELECT ROW(old.key, serial, scope, meter, per, run, ends_at, cap, extra, greatest(used - starts, 0), held,
                   unknown, result, NULL)::andon.accounts
        FROM (SELECT key, count(*) AS starts FROM unnest(keys) AS key GROUP BY key) AS refund,
            andon._account(refund.key) AS old));
END $$;

-- What a waiting job's budgets and limits on calls stand at.
CREATE OR REPLACE FUNCTION andon.awaited_balances(job_id bigint) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT to_json(ARRAY(
        SELECT andon._balance(account, andon._budget_of(account)) || jsonb_build_object('model', model)
        FROM andon.account_waits AS wait JOIN andon.jobs ON jobs.id = job_id, andon._account(wait.key) AS account
        WHERE wait.job = job_id AND wait.attempt = jobs.attempt))
$$;
SELECT andon._expose('andon.awaited_balances(bigint)', 'worker operator viewer', pin_plans => true);
