-- What processes that make calls, and workers, do for the whole fleet. Each can be repeated or raced.

-- The calls whose processes have not renewed them for so long that they must be gone. The time counts from
-- the server's start at the earliest. A runner is not gone while its worker still has the job, though it may
-- be unable to renew, as in a long call into C.
CREATE OR REPLACE FUNCTION andon._silent_calls() RETURNS SETOF andon.calls LANGUAGE sql STABLE AS $$
    SELECT * FROM andon.calls
    WHERE in_flight AND started_at < now() - interval '6 seconds'
      AND greatest(seen_at, pg_postmaster_start_time()) < now() - interval '6 seconds'
      AND (SELECT (SELECT name = calls.executor AND renewed_at > now() - interval '6 seconds'
                   FROM andon.executors WHERE id = jobs.executor)
           FROM andon.jobs WHERE id = calls.job AND attempt = calls.attempt AND stage = 'running') IS NOT TRUE
$$;

-- Charges each silent call its hold, and frees its place under a limit. Returns how many there were.
CREATE OR REPLACE FUNCTION andon.close_vanished_calls() RETURNS integer LANGUAGE plpgsql SET lock_timeout = '500ms' AS $$
DECLARE
    ids uuid[];
BEGIN
    IF current_setting('transaction_read_only') = 'on' THEN
        RETURN 0;
    END IF;
    ids := ARRAY(SELECT id FROM andon._silent_calls() LIMIT 1000);
    ids := ARRAY(SELECT id FROM andon.calls WHERE id = ANY (ids) ORDER BY id FOR UPDATE SKIP LOCKED);
    -- Looked at again, as its process may have renewed it meanwhile.
    ids := ARRAY(SELECT id FROM andon._silent_calls() WHERE id = ANY (ids));
    PERFORM andon._report_calls(ids, 'vanished');
    RETURN cardinality(ids);
END $$;
SELECT andon._expose('andon.close_vanished_calls()', 'everyone', pin_plans => true);

-- A process says that these calls are still in flight. With `look`, returns the upkeep that is due, by its functions' names.
-- `delivers` is NULL if the process has no alerts, and true if they go further than its log.
CREATE OR REPLACE FUNCTION andon.renew_calls(ids uuid[], look boolean, delivers boolean) RETURNS json LANGUAGE plpgsql
SET lock_timeout = '500ms' AS $$
BEGIN
    PERFORM set_config('synchronous_commit', 'off', true);
    IF ids <> '{}' THEN
        ids := ARRAY(SELECT id FROM andon.calls WHERE id = ANY (ids) ORDER BY id FOR UPDATE SKIP LOCKED);
        UPDATE andon.calls SET seen_at = clock_timestamp() WHERE id = ANY (ids);
        PERFORM andon._report_calls(
            ARRAY(SELECT id FROM andon.calls WHERE id = ANY (ids) AND NOT in_flight AND ended_at IS NULL), 'alive');
    END IF;
    IF NOT look THEN
        RETURN '[]';
    END IF;
    RETURN to_json(array_remove(ARRAY[
        CASE WHEN EXISTS (SELECT FROM andon._silent_calls()) THEN 'close_vanished_calls' END,
        CASE WHEN EXISTS (SELECT FROM andon.budget_warnings WHERE owes_stop) THEN 'stop_spent_scopes' END,
        CASE WHEN EXISTS (SELECT FROM andon.account_waits) OR EXISTS (SELECT FROM andon.budget_requests WHERE pending)
             THEN 'wake_parked_jobs' END,
        CASE WHEN delivers IS NOT NULL AND EXISTS (SELECT FROM andon.budget_warnings WHERE NOT logged)
                 OR delivers AND EXISTS (SELECT FROM andon.budget_warnings WHERE NOT delivered AND expires_at > now())
             THEN 'take_budget_warnings' END,
        CASE WHEN (SELECT id FROM andon.usage_changes ORDER BY id DESC LIMIT 1) IS NOT NULL THEN 'sum_usage' END
    ], NULL));
END $$;
SELECT andon._expose('andon.renew_calls(uuid[], boolean, boolean)', 'worker', pin_plans => true);

-- Makes the stops of budgets that were spent with no call refused since. Returns how many it made.
-- The last calls of a budget on calls get some time to finish first.
CREATE OR REPLACE FUNCTION andon.stop_spent_scopes(patient boolean) RETURNS integer LANGUAGE plpgsql
SET lock_timeout = '500ms' AS $$
DECLARE
    owed record;
    made integer := 0;
BEGIN
    FOR owed IN
        SELECT warning.ctid AS place, account FROM andon.budget_warnings AS warning, andon._account(warning.key) AS account
        WHERE owes_stop AND (NOT patient OR at < now() - interval '500 ms')
          AND (meter <> 'calls' OR held = 0 OR at < now() - interval '30 seconds')
        LIMIT 100 FOR UPDATE OF warning SKIP LOCKED
    LOOP
        UPDATE andon.budget_warnings SET owes_stop = false WHERE ctid = owed.place;
        made := made + num_nonnulls(andon._stop_spent(owed.account, andon._budget_of(owed.account)));
    END LOOP;
    RETURN made;
END $$;
SELECT andon._expose('andon.stop_spent_scopes(boolean)', 'worker', pin_plans => true);

-- The accounts that have reached 80% or all of their allowance, and that nobody has told of.
CREATE OR REPLACE FUNCTION andon.take_budget_warnings(delivers boolean) RETURNS json LANGUAGE plpgsql
SET lock_timeout = '500ms' AS $$
DECLARE
    places tid[] := ARRAY(SELECT ctid FROM andon.budget_warnings WHERE NOT logged LIMIT 100 FOR UPDATE SKIP LOCKED);
    taken json;
BEGIN
    places := places || ARRAY(
        SELECT ctid FROM andon.budget_warnings WHERE delivers AND NOT delivered AND expires_at > now()
        LIMIT 100 FOR UPDATE SKIP LOCKED);
    WITH told AS (
        UPDATE andon.budget_warnings SET logged = true, delivered = delivered OR delivers WHERE ctid = ANY (places)
        RETURNING key, allowance, percent
    )
    SELECT json_agg(json_build_array(percent, andon._balance(account, budget)) ORDER BY percent) INTO taken
    FROM told, andon._account(told.key) AS account, andon._budget_of(account) AS budget
    WHERE budget.cap + extra = allowance;
    RETURN coalesce(taken, '[]');
END $$;
SELECT andon._expose('andon.take_budget_warnings(boolean)', 'worker', pin_plans => true);

-- For each of these accounts that still matters, how many percent of its allowance are used.
CREATE OR REPLACE FUNCTION andon.percent_used(keys text[]) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT coalesce(json_object_agg(key, coalesce(floor(100 * used / nullif(budget.cap + extra, 0)), 100)), '{}')
    FROM unnest(keys) AS wanted, andon._account(wanted) AS account, andon._budget_of(account) AS budget
    WHERE budget.cap IS NOT NULL AND (
        ends_at > now() OR (SELECT true FROM andon.account_waits WHERE key = wanted COLLATE "C" LIMIT 1)
        OR (SELECT true FROM andon.budget_warnings WHERE key = wanted COLLATE "C" AND expires_at > now() LIMIT 1))
$$;
SELECT andon._expose('andon.percent_used(text[])', 'worker', pin_plans => true);

CREATE OR REPLACE FUNCTION andon._is_kept(job_id bigint) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN andon._is_live(job_id) OR EXISTS (SELECT FROM andon.history WHERE id = job_id);
END $$;

-- Deletes what has outlived its use. A job's calls last as long as the job does.
CREATE OR REPLACE FUNCTION andon._tidy_calls(cutoff timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    length interval;
    since timestamptz;
BEGIN
    DELETE FROM andon.calls WHERE id = ANY (ARRAY(
        SELECT id FROM andon.calls
        WHERE started_at < cutoff AND NOT in_flight
          AND (job IS NULL OR NOT andon._is_kept(job))
        ORDER BY started_at LIMIT 50000 FOR UPDATE SKIP LOCKED));
    FOR length, since IN VALUES (interval '1 minute', cutoff), ('1 hour', least(cutoff, now() - interval '400 days')) LOOP
        DELETE FROM andon.usage WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM andon.usage WHERE span = length AND at < since - length LIMIT 50000 FOR UPDATE SKIP LOCKED));
        DELETE FROM andon.scope_usage WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM andon.scope_usage WHERE span = length AND at < since - length LIMIT 50000 FOR UPDATE SKIP LOCKED));
    END LOOP;
    DELETE FROM andon.budget_warnings WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM andon.budget_warnings WHERE expires_at < now() - interval '1 day' LIMIT 50000 FOR UPDATE SKIP LOCKED));
    -- A program keeps its budget while anything carries it, and a run its account while any job of it could run again.
    DELETE FROM andon.budgets WHERE per = 'total' AND set_at < now() - interval '30 days'
        AND (SELECT true FROM andon.seen_scopes WHERE seen_scopes.scope = budgets.scope) IS NULL
        AND NOT EXISTS (SELECT FROM andon.jobs WHERE budgets.scope = ANY (scopes));
    WITH closed AS (
        DELETE FROM andon.accounts WHERE ctid = ANY (ARRAY(
            SELECT account.ctid FROM andon.accounts AS account, LATERAL (SELECT andon._root_job(run)) AS its (root)
            WHERE expires_at < now() AND held = 0
              AND (SELECT true FROM andon.account_waits WHERE key = account.key LIMIT 1) IS NULL
              AND CASE WHEN per = 'total' THEN (andon._budget_of(account)).cap IS NULL
                       WHEN root IS NULL THEN true
                       ELSE NOT andon._is_kept(root) AND andon._descendants(ARRAY[root]) = ARRAY[root] END
            LIMIT 50000 FOR UPDATE OF account SKIP LOCKED))
        RETURNING key
    )
    DELETE FROM andon.account_keys WHERE key = ANY (ARRAY(SELECT key FROM closed));
END $$;
SELECT andon._pin_plans('andon._tidy_calls(timestamptz)');
