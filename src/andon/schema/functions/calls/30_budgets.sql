-- Setting and reading budgets and prices.

-- The one spelling of a budget's `per`.
CREATE OR REPLACE FUNCTION andon._per(given text) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    per text := andon._fold(given);
    span interval;
BEGIN
    IF per IN ('run', 'hour', 'day', 'week', 'month', 'total') THEN
        RETURN per;
    ELSIF given ~ '^[ 0-9]+M *$' THEN
        PERFORM andon._refuse('per "' || given || '" could be months or minutes. Write month, or minutes as in 15m');
    END IF;
    BEGIN
        span := per;
    EXCEPTION WHEN data_exception THEN
        NULL;
    END;
    IF span::text = '1 mon' THEN
        RETURN 'month';
    ELSIF NOT coalesce(andon._is_duration(span) AND span >= '1 second' AND date_trunc('month', span) = '0', false) THEN
        PERFORM andon._refuse('per is run, hour, day, week, month, or a length of time of at least a second, such as 15m');
    END IF;
    RETURN CASE span WHEN '1 hour' THEN 'hour' WHEN '1 day' THEN 'day' WHEN '7 days' THEN 'week'
                     ELSE trim_scale(extract(epoch FROM span)) || 's' END;
END $$;

-- Whether a key is of this scope, or of a scope of this KIND:*. An index can answer it.
CREATE OR REPLACE FUNCTION andon._is_under(key text, name text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN key >= CASE right(name, 1) WHEN '*' THEN left(name, -1) ELSE name || E'\t' END COLLATE "C"
   AND key < CASE right(name, 1) WHEN '*' THEN left(name, -2) || ';' ELSE name || E'\n' END COLLATE "C";

CREATE OR REPLACE FUNCTION andon._accounts_under(name text) RETURNS SETOF andon.accounts LANGUAGE sql STABLE AS $$
    SELECT * FROM andon.accounts WHERE andon._is_under(key, name)
$$;

-- The accounts that a budget governs now: all that have reached 80%, and up to `most` others.
CREATE OR REPLACE FUNCTION andon._accounts_of(budget andon.budgets, most integer) RETURNS SETOF andon.accounts
LANGUAGE plpgsql STABLE AS $$
DECLARE
    present record := andon._window(budget.per, budget.timezone, clock_timestamp());
    -- One scope's accounts of the present window lie together.
    lowest text := CASE right(budget.scope, 1) WHEN '*' THEN left(budget.scope, -1)
                   ELSE andon._account_key(budget.scope, budget.meter, budget.per, present.label) END;
BEGIN
    RETURN QUERY
    SELECT key, serial, scope, meter, per, run, present.ends_at, budget.cap, extra, used, held, unknown, result, expires_at
    FROM (
        (SELECT key FROM andon.accounts
         WHERE key >= lowest COLLATE "C" AND key < lowest || chr(1114111) COLLATE "C"
           AND starts_with(key, andon._account_key(scope, budget.meter, budget.per, present.label))
         ORDER BY key DESC LIMIT most)
        UNION
        SELECT key FROM andon.budget_warnings WHERE key >= lowest COLLATE "C" AND key < lowest || chr(1114111) COLLATE "C"
    ) AS candidate (wanted), andon._account(wanted) AS account
    WHERE starts_with(key, andon._account_key(scope, budget.meter, budget.per, present.label))
      AND (scope = budget.scope OR (
          SELECT true FROM andon.budgets WHERE (scope, meter, per) = (account.scope, account.meter, account.per)) IS NULL);
END $$;

CREATE OR REPLACE FUNCTION andon._review_waits_under(name text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM andon._review_waits(key) FROM (
        SELECT key FROM andon.account_waits WHERE andon._is_under(key, name)
        UNION
        SELECT key FROM andon.budget_requests WHERE pending AND andon._is_under(key, name)) AS awaited;
END $$;
SELECT andon._pin_plans('andon._review_waits_under(text)');

CREATE OR REPLACE FUNCTION andon._after_budget_change(name text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    on_jobs boolean := EXISTS (SELECT FROM andon.budgets WHERE meter = 'jobs');
BEGIN
    UPDATE andon.settings SET jobs_budgeted = on_jobs WHERE jobs_budgeted <> on_jobs;
    PERFORM andon._review_waits_under(name);
END $$;

-- Sets a budget on each meter that is given. Those on other meters, or with another `per`, stay.
CREATE OR REPLACE FUNCTION andon.set_budget(
    scope text, usd numeric DEFAULT NULL, calls bigint DEFAULT NULL, failures bigint DEFAULT NULL,
    repeats bigint DEFAULT NULL, jobs bigint DEFAULT NULL, per text DEFAULT 'day', timezone text DEFAULT 'UTC',
    "then" text DEFAULT 'wait'
) RETURNS void LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    zone text := coalesce(btrim(timezone), 'UTC');
    budget andon.budgets;
BEGIN
    scope := andon._limit_name(scope);
    per := andon._per(per);
    "then" := coalesce(andon._fold("then"), 'wait');
    IF upper(zone) = 'UTC' THEN
        zone := 'UTC';
    ELSE
        zone := (SELECT min(name) FROM pg_timezone_names WHERE lower(name) = lower(replace(zone, ' ', '_')));
    END IF;
    IF num_nonnulls(usd, calls, failures, repeats, jobs) = 0 THEN
        PERFORM andon._refuse('a budget needs at least one of usd, calls, failures, repeats and jobs');
    ELSIF least(usd, calls, failures, repeats, jobs) < 0 OR usd > 1e15 THEN
        PERFORM andon._refuse('a budget is an amount of zero or more');
    ELSIF zone IS NULL THEN
        PERFORM andon._refuse('there is no time zone "' || timezone || '". Name one such as Europe/Berlin or UTC');
    ELSIF "then" NOT IN ('wait', 'stop') THEN
        PERFORM andon._refuse('then is wait or stop, not "' || "then" || '"');
    END IF;
    -- Or a change that takes the last budget on jobs away could miss this one.
    PERFORM FROM andon.settings WHERE jobs IS NOT NULL FOR UPDATE;
    FOR budget IN
        INSERT INTO andon.budgets (scope, meter, per, cap, timezone, then_stop)
        SELECT scope, given.meter, per, given.cap, zone, "then" = 'stop'
        FROM (VALUES ('usd', usd), ('calls', calls), ('failures', failures), ('repeats', repeats), ('jobs', jobs))
            AS given (meter, cap)
        WHERE given.cap IS NOT NULL
        ON CONFLICT ON CONSTRAINT budgets_pkey DO UPDATE SET
            cap = excluded.cap, timezone = excluded.timezone, then_stop = excluded.then_stop, set_at = excluded.set_at
        RETURNING *
    LOOP
        PERFORM andon._warn(ARRAY(SELECT account FROM andon._accounts_of(budget, NULL) AS account)) WHERE per <> 'run';
    END LOOP;
    PERFORM andon._after_budget_change(scope);
END $$;
SELECT andon._expose(
    'andon.set_budget(text, numeric, bigint, bigint, bigint, bigint, text, text, text)', 'operator', pin_plans => true);

-- Removes a scope's budgets: all, or those with this `per`, or on these meters. Returns how many.
CREATE OR REPLACE FUNCTION andon.clear_budget(scope text, per text DEFAULT NULL, meters text[] DEFAULT NULL)
RETURNS integer LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    removed integer;
BEGIN
    scope := andon._limit_name(scope);
    per := CASE WHEN per IS NOT NULL THEN andon._per(per) END;
    PERFORM FROM andon.settings FOR UPDATE;
    DELETE FROM andon.budgets AS budget
    WHERE budget.scope = scope COLLATE "C" AND (per IS NULL OR budget.per = per) AND (meters IS NULL OR budget.meter = ANY (meters));
    GET DIAGNOSTICS removed = ROW_COUNT;
    PERFORM andon._after_budget_change(scope);
    RETURN removed;
END $$;
SELECT andon._expose('andon.clear_budget(text, text, text[])', 'operator', pin_plans => true);

-- Gives the run of a program a budget that never turns, and returns the scope that it must carry. Any role may,
-- as the scope is new: this can neither raise a budget nor hold back anybody else's work.
CREATE OR REPLACE FUNCTION andon.budget_run(run uuid, usd numeric) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    IF NOT coalesce(usd BETWEEN 0 AND 1e15, false) THEN
        PERFORM andon._refuse('a budget is an amount of zero or more');
    END IF;
    PERFORM andon._commit_durably();
    INSERT INTO andon.budgets (scope, meter, per, cap) VALUES ('run:' || run, 'usd', 'total', usd) ON CONFLICT DO NOTHING;
    RETURN 'run:' || run;
END $$;
SELECT andon._expose('andon.budget_run(uuid, numeric)', 'everyone');

-- Whether any executor has carried a scope of this KIND:*, or a task declares one, as with tenant:{tenant}.
CREATE OR REPLACE FUNCTION andon.knows_kind(name text) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (
        SELECT FROM andon.seen_scopes WHERE scope >= left(name, -1) COLLATE "C" AND scope < left(name, -2) || ';' COLLATE "C")
        OR EXISTS (
            SELECT FROM andon.tasks, unnest(scopes || ARRAY(SELECT jsonb_array_elements_text(templates -> 'declared'))) AS declared
            WHERE starts_with(declared, left(knows_kind.name, -1)))
$$;
SELECT andon._expose('andon.knows_kind(text)', 'worker operator viewer', pin_plans => true);

CREATE OR REPLACE FUNCTION andon._waiting_on(account_key text) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT count(*) FROM (
            SELECT FROM andon.account_waits AS wait JOIN andon.jobs ON andon._is(jobs.id, wait.job)
            WHERE key = account_key COLLATE "C" AND stage = 'waiting' AND jobs.attempt = wait.attempt LIMIT 10000) AS waiting);
END $$;

-- Budgets, each with its `fullest` accounts. With `of_scopes`, those that govern these scopes or are named so.
-- Those of programs' runs come last, and are left out after a day.
CREATE OR REPLACE FUNCTION andon.read_budgets(of_scopes text[] DEFAULT NULL, fullest integer DEFAULT 5)
RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    names text[] := ARRAY(SELECT andon._limit_name(given) FROM unnest(of_scopes) AS given);
BEGIN
    RETURN (
        SELECT coalesce(json_agg(json_build_object(
            'scope', scope, 'meter', meter, 'per', per, 'cap', trim_scale(cap)::text, 'timezone', timezone,
            'then', CASE WHEN then_stop THEN 'stop' ELSE 'wait' END,
            'turns_at', (andon._window(per, timezone, clock_timestamp())).ends_at,
            'balances', ARRAY(
                SELECT andon._balance(account, budget) || jsonb_build_object('waiting', andon._waiting_on((account).key))
                FROM (
                    SELECT account FROM andon._accounts_of(ROW(under, meter, per, cap, timezone, then_stop, set_at), 2000) AS account
                    ORDER BY account.used - account.extra DESC, account.key LIMIT fullest) AS chosen)
        ) ORDER BY per = 'total', scope, per, meter), '[]')
        FROM (
            (SELECT budget, scope FROM andon.budgets AS budget
             WHERE of_scopes IS NULL AND per <> 'total' ORDER BY scope LIMIT 1000)
            UNION ALL
            (SELECT budget, scope FROM andon.budgets AS budget
             WHERE of_scopes IS NULL AND per = 'total' AND set_at > now() - interval '1 day' ORDER BY set_at DESC LIMIT 20)
            UNION ALL
            SELECT budget, name COLLATE "C" FROM unnest(names) AS name, andon._budgets_on(name) AS budget
        ) AS found (budget, under), LATERAL (SELECT (budget).*) AS parts);
END $$;
SELECT andon._expose('andon.read_budgets(text[], integer)', 'worker operator viewer', pin_plans => true);

-- The accounts that are spent and matter now: their window has yet to turn, or jobs wait for them.
-- With `model`, jobs wait for its price instead.
CREATE OR REPLACE FUNCTION andon.spent_budgets() RETURNS json LANGUAGE sql STABLE AS $$
    SELECT to_json(ARRAY(
        SELECT andon._balance(account, budget) || jsonb_build_object('waiting', waiting, 'model', model)
        FROM (
            SELECT key FROM andon.budget_warnings WHERE expires_at > now() AND percent = 100
            UNION
            SELECT andon._awaited_accounts() COLLATE "C"
        ) AS suspect, andon._account(suspect.key) AS account, andon._budget_of(account) AS budget,
            andon._waiting_on(account.key) AS waiting,
            LATERAL (SELECT (SELECT model FROM andon.account_waits WHERE key = account.key AND model IS NOT NULL LIMIT 1))
                AS unpriced (model)
        WHERE CASE WHEN used >= budget.cap + extra THEN waiting > 0 OR account.meter <> 'repeats' AND ends_at > now()
                   ELSE budget.cap IS NOT NULL AND waiting > 0 AND model IS NOT NULL END
        LIMIT 100))
$$;
SELECT andon._expose('andon.spent_budgets()', 'worker operator viewer', pin_plans => true);

-- Sets a model's price, in dollars for a million tokens. With none, goes back to the list's.
CREATE OR REPLACE FUNCTION andon.set_price(
    model text, input numeric DEFAULT NULL, output numeric DEFAULT NULL, cached_input numeric DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
#variable_conflict use_variable
BEGIN
    model := regexp_replace(andon._fold(model), '^model:', '');
    IF coalesce(length(model), 0) NOT BETWEEN 1 AND 256 THEN
        PERFORM andon._refuse('a model''s name needs 1 to 256 characters');
    ELSIF num_nulls(input, output) = 1 OR input IS NULL AND cached_input IS NOT NULL THEN
        PERFORM andon._refuse('a price needs both input and output');
    ELSIF least(input, output, cached_input) < 0 OR greatest(input, output, cached_input) > 1e15 THEN
        PERFORM andon._refuse('a price is an amount of zero or more');
    END IF;
    DELETE FROM andon.prices WHERE prices.model = model COLLATE "C";
    INSERT INTO andon.prices SELECT model, input, coalesce(cached_input, input), output WHERE input IS NOT NULL;
    PERFORM andon._review_waits(key) FROM andon._awaited_accounts() AS key;
END $$;
SELECT andon._expose('andon.set_price(text, numeric, numeric, numeric)', 'operator', pin_plans => true);

CREATE OR REPLACE FUNCTION andon.read_prices() RETURNS json LANGUAGE sql STABLE AS $$
    SELECT to_json(ARRAY(
        SELECT json_build_object('model', model, 'input', input::text, 'cached_input', cached_input::text, 'output', output::text)
        FROM andon.prices ORDER BY model))
$$;
SELECT andon._expose('andon.read_prices()', 'worker operator viewer');
