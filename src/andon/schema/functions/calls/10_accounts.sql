-- Accounts: what is used and held of each budget.
--
-- Locks are taken in one order everywhere: jobs, then calls, then accounts, then the head of the log.

-- The budgets on one scope. Its own takes the place of its kind's with the same meter and `per`.
CREATE OR REPLACE FUNCTION andon._budgets_on(carried text) RETURNS SETOF andon.budgets LANGUAGE sql STABLE AS $$
    SELECT DISTINCT ON (meter, per) * FROM andon.budgets
    WHERE scope = ANY (ARRAY[carried, substring(carried FOR strpos(carried, ':')) || '*'] COLLATE "C")
    ORDER BY meter, per, scope <> carried COLLATE "C"
$$;

CREATE OR REPLACE FUNCTION andon._budget_of(account andon.accounts) RETURNS andon.budgets LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT budget FROM andon._budgets_on(account.scope) AS budget WHERE (meter, per) = (account.meter, account.per));
END $$;

-- The window that a moment lies in. Whole days are named by their local date, so that a change of time
-- zone does not begin a fresh one.
CREATE OR REPLACE FUNCTION andon._window(per text, zone text, moment timestamptz, OUT label text, OUT ends_at timestamptz)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    begins timestamp := moment AT TIME ZONE zone;
    seconds numeric;
BEGIN
    IF per IN ('run', 'total') THEN
        label := '';
    ELSIF per IN ('day', 'week', 'month') THEN
        begins := date_trunc(per, begins);
        label := to_char(begins, 'YYYY-MM-DD');
        ends_at := (begins + ('1 ' || per)::interval) AT TIME ZONE zone;
    ELSIF per = 'hour' THEN
        ends_at := date_trunc('hour', moment, zone) + interval '1 hour';
        label := trim_scale(extract(epoch FROM ends_at));
    ELSE
        seconds := rtrim(per, 's');
        IF seconds % 86400 = 0 THEN
            begins := date_bin(make_interval(secs => seconds), begins, 'epoch');
            label := to_char(begins, 'YYYY-MM-DD');
            ends_at := (begins + make_interval(secs => seconds)) AT TIME ZONE zone;
        ELSE
            ends_at := date_bin(make_interval(secs => seconds), moment, 'epoch') + make_interval(secs => seconds);
            label := trim_scale(extract(epoch FROM ends_at));
        END IF;
    END IF;
END $$;

-- A scope holds no tab, so all of its accounts lie together in the index.
CREATE OR REPLACE FUNCTION andon._account_key(scope text, meter text, per text, label text) RETURNS text
LANGUAGE sql IMMUTABLE RETURN scope || E'\t' || meter || ' ' || per || ' ' || label;

-- The job that an account's `run` names. NULL for a run outside jobs.
CREATE OR REPLACE FUNCTION andon._root_job(run text) RETURNS bigint
LANGUAGE sql IMMUTABLE RETURN CASE WHEN run ~ '^[0-9]{1,18}$' THEN run::bigint END;

CREATE OR REPLACE FUNCTION andon._account(wanted text) RETURNS SETOF andon.accounts LANGUAGE sql STABLE AS $$
    SELECT * FROM andon.accounts WHERE key = wanted COLLATE "C" ORDER BY serial DESC LIMIT 1
$$;

-- Accounts share a fixed number of locks, so that no batch can fill the server's table of them.
CREATE OR REPLACE FUNCTION andon._lock_accounts(keys text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(1634625000, stripe)
    FROM unnest(ARRAY(SELECT DISTINCT hashtext(key COLLATE "C") & 63 FROM unnest(keys) AS key ORDER BY 1)) AS stripe;
END $$;

-- Notes those that have reached 80% or all of their allowance. A first use is no repeat.
CREATE OR REPLACE FUNCTION andon._warn(changed andon.accounts[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO andon.budget_warnings (key, allowance, percent, expires_at, owes_stop)
    SELECT key, cap + extra, reached, coalesce(ends_at, clock_timestamp() + interval '1 hour'),
           reached = 100 AND meter <> 'jobs' AND coalesce((andon._budget_of(account)).then_stop, false)
    FROM unnest(changed) AS account,
        LATERAL (SELECT CASE WHEN used >= cap + extra THEN 100 ELSE 80 END) AS level (reached)
    WHERE used >= 0.8 * (cap + extra) AND meter NOT IN ('concurrency', 'rate') AND (meter, used) <> ('repeats', 1)
      -- Looked for first, as the insert would wait for whoever is delivering it.
      AND (SELECT true FROM andon.budget_warnings
           WHERE (key, allowance, percent) = (account.key, account.cap + account.extra, reached)) IS NULL
    ON CONFLICT DO NOTHING;
END $$;

-- Stores accounts that the caller has locked and read. With a snapshot from before the lock, as at
-- REPEATABLE READ, it fails rather than lose another's charge.
CREATE OR REPLACE FUNCTION andon._write_accounts(changed andon.accounts[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    nearly_spent boolean;
    any_new boolean;
BEGIN
    WITH replaced AS (
        DELETE FROM andon.accounts USING unnest(changed) AS old
        WHERE accounts.key = ANY (ARRAY[old.key]) AND accounts.serial = old.serial
    ), written AS (
        INSERT INTO andon.accounts
        SELECT key, serial + 1, scope, meter, per, run, ends_at, cap, extra, used, held, unknown, result,
               CASE WHEN ends_at IS NOT NULL THEN ends_at + interval '1 day'
                    WHEN andon._root_job(run) IS NOT NULL THEN now() + (SELECT retention FROM andon.settings)
                    ELSE now() + interval '30 days' END
        FROM unnest(changed)
        RETURNING used >= 0.8 * (cap + extra) AS near, serial = 1 AS is_new
    )
    SELECT bool_or(near), bool_or(is_new) INTO nearly_spent, any_new FROM written;
    IF any_new THEN
        INSERT INTO andon.account_keys SELECT key FROM unnest(changed) WHERE serial = 0 ON CONFLICT DO NOTHING;
    END IF;
    IF nearly_spent THEN
        PERFORM andon._warn(changed);
    ELSIF nearly_spent IS NULL AND changed <> '{}' THEN
        RAISE EXCEPTION 'nothing was charged: a trigger or rule on andon.accounts discards the change';
    END IF;
END $$;

-- An account with its budget, as the client's `Balance`.
CREATE OR REPLACE FUNCTION andon._balance(account andon.accounts, budget andon.budgets) RETURNS jsonb LANGUAGE sql STABLE
RETURN jsonb_build_object(
    'key', account.key, 'scope', account.scope, 'meter', account.meter, 'per', account.per, 'run', account.run,
    'turns_at', account.ends_at, 'cap', trim_scale(coalesce(budget.cap, account.cap))::text,
    'extra', trim_scale(account.extra)::text, 'used', trim_scale(account.used)::text,
    'held', trim_scale(account.held)::text, 'unknown', trim_scale(account.unknown)::text,
    'timezone', coalesce(budget.timezone, 'UTC'), 'then', CASE WHEN budget.then_stop THEN 'stop' ELSE 'wait' END);

-- Stops a spent account's scope if its budget says so, once for each allowance. Returns the stop's epoch.
CREATE OR REPLACE FUNCTION andon._stop_spent(account andon.accounts, budget andon.budgets) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    allowance numeric := trim_scale(budget.cap + account.extra);
    once text := 'budget ' || left(encode(sha256(convert_to(account.key || ' ' || allowance, 'UTF8')), 'hex'), 32);
    made bigint;
BEGIN
    IF NOT coalesce(budget.then_stop AND account.used >= allowance, false)
        OR EXISTS (SELECT FROM andon.stops WHERE key = once) THEN
        RETURN NULL;
    END IF;
    made := andon.stop(account.scope, 'its budget of '
        || CASE budget.meter WHEN 'usd' THEN '$' || allowance ELSE allowance || ' ' || budget.meter END
        || ' per ' || budget.per || ' is spent', once, 'budget');
    -- Work has carried the scope, though it may be gone before anybody reads the receipt.
    UPDATE andon.stops SET known = true WHERE epoch = made;
    RETURN made;
END $$;

-- How many more calls may begin under a scope's limit now, and when a rate that is used up opens again.
CREATE OR REPLACE FUNCTION andon._room_for_calls(own text, meter text, OUT room integer, OUT opens timestamptz)
LANGUAGE plpgsql AS $$
DECLARE
    rule andon.limits := (SELECT chosen FROM andon._limit_on_calls(own) AS chosen);
BEGIN
    IF meter = 'concurrency' THEN
        room := rule.concurrency - (SELECT count(*) FROM andon.calls WHERE in_flight AND own = ANY (names));
    ELSE
        rule.concurrency := NULL;
        SELECT * INTO room, opens FROM andon._room(own, rule, '{}');
    END IF;
    room := coalesce(room, 2147483647);
END $$;

CREATE OR REPLACE FUNCTION andon._limit_on_calls(own text) RETURNS SETOF andon.limits LANGUAGE sql STABLE AS $$
    SELECT * FROM andon.limits WHERE scope = own COLLATE "C"
    UNION ALL
    SELECT * FROM andon.limits WHERE scope = substring(own FOR strpos(own, ':')) || '*' COLLATE "C"
    LIMIT 1
$$;

-- Gives each item of a batch, in order, room on all of its accounts or on none. The caller has locked them.
--
-- `holds` has each item's hold in dollars, or NULL if it has no price. Items among `skipped` take nothing,
-- and those among `incurred` have happened already, so nothing refuses them.
-- `around` has, for each item, any call that cannot end before it does.
-- There is a row for each item: the keys that it is charged to, or why it cannot go. Only what is spent
-- refuses an item; what others merely hold has it wait.
CREATE OR REPLACE FUNCTION andon._take_room(
    needs andon._need[], holds numeric[], skipped integer[] DEFAULT '{}', incurred integer[] DEFAULT '{}', around uuid[] DEFAULT '{}'
) RETURNS TABLE (charged text[], refusal jsonb) LANGUAGE plpgsql AS $$
DECLARE
    accounts andon.accounts[];
    account andon.accounts;
    budget andon.budgets;
    keys text[];
    meters text[];
    allowed numeric[];
    used numeric[];
    held numeric[];
    changed boolean[] := array_fill(false, ARRAY[cardinality(needs)]);
    spent integer[] := '{}';
    item integer;
    slots integer[];
    slot integer;
    blocker integer;
    reason text;
    outer_hold numeric;
BEGIN
    SELECT array_agg(opened), array_agg(need.key), array_agg(need.meter), array_agg((opened).cap + (opened).extra),
           array_agg((opened).used), array_agg((opened).held)
    INTO accounts, keys, meters, allowed, used, held
    FROM unnest(needs) AS need LEFT JOIN LATERAL andon._account(need.key) AS old ON true
        LEFT JOIN LATERAL (
            SELECT * FROM andon._room_for_calls(need.scope, need.meter) WHERE need.meter IN ('concurrency', 'rate') OFFSET 0
        ) AS free ON true,
        LATERAL (SELECT ROW(
            need.key, coalesce(old.serial, 0), need.scope, need.meter, need.per, need.run,
            coalesce(free.opens, need.ends_at), coalesce(free.room, need.cap), coalesce(old.extra, 0),
            CASE WHEN free.room IS NULL THEN coalesce(old.used, 0) ELSE 0 END, coalesce(old.held, 0),
            coalesce(old.unknown, 0), old.result, NULL)::andon.accounts) AS made (opened);

    FOR item, slots IN
        SELECT position, array_agg(place ORDER BY place) FILTER (WHERE place IS NOT NULL AND position <> ALL (skipped))
        FROM (
            SELECT generate_series(1, cardinality(holds)), NULL::integer
            UNION ALL
            SELECT unnest(need.items), need.ordinality::integer FROM unnest(needs) WITH ORDINALITY AS need
        ) AS pair (position, place)
        GROUP BY position ORDER BY position
    LOOP
        charged := NULL;
        refusal := NULL;
        reason := NULL;
        FOREACH slot IN ARRAY coalesce(slots, '{}') LOOP
            IF used[slot] >= allowed[slot] THEN
                blocker := slot;
                reason := CASE WHEN meters[slot] IN ('concurrency', 'rate') THEN 'limited' ELSE 'spent' END;
                EXIT WHEN reason = 'spent';
            ELSIF meters[slot] = 'usd' AND holds[item] IS NULL THEN
                blocker := slot;
                reason := 'unpriced';
                EXIT;
            ELSIF meters[slot] = 'usd' AND holds[item] > 0 AND used[slot] + held[slot] >= allowed[slot] THEN
                outer_hold := 0;
                IF around[item] IS NOT NULL THEN
                    SELECT coalesce(sum(hold), 0) INTO outer_hold FROM andon.calls
                    WHERE id = around[item] AND in_flight AND keys[slot] = ANY (calls.accounts);
                END IF;
                -- If the outer call would have gone after this one, it is the only one that can pass the budget.
                IF used[slot] + held[slot] - outer_hold + holds[item] >= allowed[slot] AND reason IS DISTINCT FROM 'nested' THEN
                    blocker := slot;
                    reason := CASE WHEN used[slot] + least(outer_hold, holds[item]) >= allowed[slot] THEN 'nested' ELSE 'held' END;
                END IF;
            END IF;
        END LOOP;
        IF reason IS NULL OR item = ANY (incurred) THEN
            FOREACH slot IN ARRAY coalesce(slots, '{}') LOOP
                CASE meters[slot]
                    WHEN 'usd' THEN held[slot] := held[slot] + holds[item];
                    WHEN 'calls' THEN used[slot] := used[slot] + 1; held[slot] := held[slot] + 1;
                    WHEN 'jobs', 'concurrency', 'rate' THEN used[slot] := used[slot] + 1;
                    ELSE NULL;
                END CASE;
                changed[slot] := true;
                IF meters[slot] NOT IN ('concurrency', 'rate') THEN
                    charged := charged || keys[slot];
                END IF;
            END LOOP;
        ELSE
            account := accounts[blocker];
            account.used := used[blocker];
            account.held := held[blocker];
            budget := andon._budget_of(account);
            refusal := jsonb_build_object('reason', reason, 'balance', andon._balance(account, budget),
                'opens_in', date_part('epoch', account.ends_at - clock_timestamp()));
            -- Jobs may be about to wait for it, so it must exist.
            changed[blocker] := changed[blocker] OR account.serial = 0 OR reason = 'spent';
            IF reason = 'spent' AND blocker <> ALL (spent) THEN
                spent := spent || blocker;
            END IF;
        END IF;
        RETURN NEXT;
    END LOOP;

    accounts := ARRAY(
        SELECT ROW(key, serial, scope, meter, per, run, ends_at, cap, extra, now_used, now_held, unknown, result, NULL)::andon.accounts
        FROM ROWS FROM (unnest(accounts), unnest(used), unnest(held), unnest(changed)) AS each (
            key, serial, scope, meter, per, run, ends_at, cap, extra, was_used, was_held, unknown, result, expires_at,
            now_used, now_held, is_changed)
        WHERE is_changed);
    PERFORM andon._write_accounts(accounts);
    IF 'rate' = ANY (meters) THEN
        INSERT INTO andon.starts (scope, at, total, count)
        SELECT rated.scope, greatest(clock_timestamp(), latest.at), coalesce(latest.total, 0) + rated.used, rated.used
        FROM unnest(accounts) AS rated LEFT JOIN LATERAL (
            SELECT at, total FROM andon.starts WHERE scope = rated.scope ORDER BY at DESC, total DESC LIMIT 1
        ) AS latest ON true
        WHERE rated.meter = 'rate' AND rated.used > 0;
    END IF;
    -- With its last calls still in flight the stop is left to `andon.stop_spent_scopes`, so that they can finish.
    FOREACH slot IN ARRAY spent LOOP
        PERFORM andon._stop_spent(refused, andon._budget_of(refused)) FROM andon._account(keys[slot]) AS refused
        WHERE NOT (refused.meter = 'calls' AND changed[slot] AND refused.held > 0);
    END LOOP;
END $$;

-- Applies what calls have turned out to owe.
CREATE OR REPLACE FUNCTION andon._charge_accounts(charges andon._charge[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM andon._lock_accounts(ARRAY(SELECT key FROM unnest(charges)));
    PERFORM andon._write_accounts(ARRAY(
        SELECT ROW(
            old.key, serial, scope, meter, per, run, ends_at, cap, extra,
            CASE meter WHEN 'usd' THEN used + charge.usd WHEN 'calls' THEN used + charge.calls
                       WHEN 'failures' THEN used + charge.failed
                       ELSE CASE WHEN result = latest THEN used ELSE 0 END + cardinality(array_positions(results, latest)) END,
            old.held + CASE meter WHEN 'usd' THEN charge.held WHEN 'calls' THEN charge.in_flight ELSE 0 END,
            old.unknown + CASE meter WHEN 'usd' THEN charge.unknown ELSE 0 END,
            CASE meter WHEN 'repeats' THEN latest END, NULL)::andon.accounts
        FROM unnest(charges) AS charge, andon._account(charge.key) AS old,
            LATERAL (SELECT results[cardinality(results)]) AS last (latest)
        WHERE CASE meter WHEN 'repeats' THEN latest IS NOT NULL WHEN 'failures' THEN charge.failed <> 0 ELSE true END));
END $$;
