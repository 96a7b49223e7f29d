-- The two commits of a call. Each takes a batch, and each can be sent again after a lost reply.

-- What tokens cost at the first price that was set for one of these names. Without one, the `listed` cost.
CREATE OR REPLACE FUNCTION andon._cost(
    listed numeric, price_names text[], input_tokens bigint, cached_tokens bigint, output_tokens bigint
) RETURNS numeric LANGUAGE plpgsql STABLE AS $$
DECLARE
    name text;
    price andon.prices;
BEGIN
    FOREACH name IN ARRAY coalesce(price_names, '{}') LOOP
        SELECT * INTO price FROM andon.prices WHERE model = name COLLATE "C";
        IF FOUND THEN
            RETURN ((input_tokens - cached_tokens) * price.input + cached_tokens * price.cached_input
                    + output_tokens * price.output) * 0.000001;
        END IF;
    END LOOP;
    RETURN listed;
END $$;

-- The accounts that these calls need room on.
CREATE OR REPLACE FUNCTION andon._needs_of_calls(starts andon._call_start[]) RETURNS andon._need[] LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    RETURN ARRAY(
        WITH item AS MATERIALIZED (
            SELECT ordinality::integer AS position, kind, scopes, names, job, run, exempt, arguments
            FROM unnest(starts) WITH ORDINALITY
        ), carried AS (
            SELECT scope COLLATE "C", array_agg(item) AS members FROM item, unnest(scopes) AS scope GROUP BY 1
        ), need AS (
            SELECT andon._account_key(carried.scope, meter, per, coalesce(its.run, label)
                       || CASE meter WHEN 'repeats' THEN ' ' || arguments ELSE '' END) COLLATE "C" AS key,
                   carried.scope, meter, per, its.run, ends_at, cap, position
            FROM carried, andon._budgets_on(carried.scope) AS budget, andon._window(per, timezone, moment),
                unnest(members) AS member (
                    position integer, kind text, scopes text[], names text[], job bigint, run text, exempt text[], arguments text),
                LATERAL (SELECT CASE WHEN per = 'run' THEN
                    CASE WHEN job IS NULL THEN member.run ELSE andon._run_of(job)::text END END OFFSET 0) AS its (run),
                LATERAL (SELECT carried.scope LIKE 'tool:%', carried.scope = ANY (names)) AS is_ (on_tool, own)
            WHERE CASE meter
                WHEN 'usd' THEN true
                WHEN 'calls' THEN CASE WHEN on_tool THEN own ELSE kind = 'model' END
                WHEN 'failures' THEN kind <> 'spend' AND (own OR NOT on_tool)
                WHEN 'repeats' THEN arguments IS NOT NULL
                ELSE false END
            UNION ALL
            SELECT andon._account_key(carried.scope, meter, 'limit', ''), carried.scope, meter, 'limit', NULL, NULL, NULL, position
            FROM carried, andon._limit_on_calls(carried.scope) AS rule,
                LATERAL (VALUES ('concurrency', rule.concurrency), ('rate', rule.rate)) AS part (meter, most),
                unnest(members) AS member (
                    position integer, kind text, scopes text[], names text[], job bigint, run text, exempt text[], arguments text)
            WHERE NOT andon._counts_jobs(carried.scope)
              AND most IS NOT NULL AND carried.scope = ANY (names) AND meter <> ALL (coalesce(exempt, '{}'))
        )
        SELECT ROW(key, min(scope), min(meter), min(per), min(run), min(ends_at), min(cap), array_agg(DISTINCT position))::andon._need
        FROM need GROUP BY key);
END $$;

-- Why the stops refuse a permit with these scopes, begun at this epoch. NULL if they do not.
CREATE OR REPLACE FUNCTION andon._stop_refusal(scopes text[], since bigint) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT jsonb_build_object('reason', 'stopped', 'scope', scope, 'epoch', epoch) FROM (
            SELECT scope, epoch FROM andon.stops WHERE scope = ANY (scopes) AND lifted IS NULL
            UNION ALL
            SELECT scope, epoch FROM andon.stops WHERE scope = ANY (scopes) AND epoch > since
        ) AS revokers LIMIT 1);
END $$;

-- Passes calls through the stops, the limits and the budgets, and records those that may go.
-- Each one's reply is null, or why it may not.
CREATE OR REPLACE FUNCTION andon.begin_calls(items jsonb) RETURNS json LANGUAGE plpgsql SET lock_timeout = '2s' AS $$
DECLARE
    -- A hold that a crash could undo would let the budget be spent twice.
    durable text := andon._commit_durably();
    rules record;
    start andon._call_start;
    starts andon._call_start[] := '{}';
    holds numeric[] := '{}';
    refusals jsonb[] := '{}';
    incurred integer[] := '{}';
    around uuid[] := '{}';
    charged text[];
    needs andon._need[] := '{}';
BEGIN
    SELECT epoch, stops_in_force, EXISTS (SELECT FROM andon.prices) AS priced,
           EXISTS (SELECT FROM andon.budgets) OR EXISTS (SELECT FROM andon.limits) AS governed
    INTO STRICT rules FROM andon.head;
    FOR n IN 1..jsonb_array_length(items) LOOP
        start := jsonb_populate_record(NULL::andon._call_start, items -> (n - 1));
        IF rules.priced THEN
            start.hold := andon._cost(start.hold, start.price_names, start.input_tokens, 0, start.output_tokens);
        END IF;
        starts[n] := start;
        holds[n] := start.hold;
        around[n] := start.around;
        IF start.kind = 'spend' THEN
            incurred := incurred || n;
        END IF;
        refusals[n] := CASE WHEN start.kind <> 'spend' AND (start.epoch < rules.epoch OR rules.stops_in_force > 0)
                            THEN andon._stop_refusal(start.scopes, start.epoch) END;
    END LOOP;
    IF rules.governed THEN
        needs := andon._needs_of_calls(starts);
    END IF;
    IF needs <> '{}' THEN
        PERFORM andon._lock_accounts(ARRAY(SELECT key FROM unnest(needs)));
        -- Only under the lock is it certain whether an earlier sending of a call got through.
        SELECT array_agg(room.charged::text), array_agg(coalesce(refusals[ordinality], refusal)) INTO charged, refusals
        FROM andon._take_room(needs, holds, ARRAY(
            SELECT ordinality::integer FROM unnest(starts) WITH ORDINALITY AS sent
            WHERE refusals[ordinality] IS NOT NULL OR (SELECT true FROM andon.calls WHERE calls.id = sent.id)
        ), incurred, around) WITH ORDINALITY AS room;
    END IF;
    INSERT INTO andon.calls (id, kind, name, action, ref, scopes, names, executor, job, attempt, hold, accounts, in_flight)
    SELECT id, kind, name, action, ref, scopes, names, executor, job, attempt, hold, charged[ordinality]::text[], true
    FROM unnest(starts) WITH ORDINALITY WHERE refusals[ordinality] IS NULL
    ON CONFLICT (id) DO NOTHING;
    RETURN to_json(refusals);
END $$;
SELECT andon._expose('andon.begin_calls(jsonb)', 'worker', pin_plans => true);

-- What a call adds to the sums of its scopes and to its accounts. With a `sign` of -1, what takes that back.
CREATE OR REPLACE FUNCTION andon._share(call andon.calls, sign integer DEFAULT 1, result text DEFAULT NULL)
RETURNS andon._call_share LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    begun integer := CASE WHEN call.kind = 'spend' THEN 0 ELSE sign END;
    over integer := CASE WHEN call.in_flight THEN 0 ELSE begun END;
BEGIN
    RETURN ROW(
        call.scopes, call.accounts, date_bin('1 minute', call.started_at, 'epoch'), call.kind, call.name, over,
        over * (call.outcome = 'failed')::integer, over * (call.outcome = 'unknown')::integer, over * (call.cost IS NULL)::integer,
        sign * call.input_tokens, sign * call.output_tokens, sign * (coalesce(call.cost, 0) + call.spent),
        CASE WHEN call.outcome = 'unknown' THEN sign * coalesce(call.cost, 0) ELSE 0 END,
        begun, begun - over, CASE WHEN call.in_flight THEN sign * coalesce(call.hold, 0) ELSE 0 END, result
    )::andon._call_share;
END $$;

-- A call as it is after some news. Once it has ended, only what is spent in it can change.
CREATE OR REPLACE FUNCTION andon._after_news(call andon.calls, news andon._call_news) RETURNS andon.calls
LANGUAGE plpgsql AS $$
BEGIN
    call.spent := greatest(call.spent, news.spent);
    IF call.ended_at IS NOT NULL OR news.event IS NULL THEN
        RETURN call;
    ELSIF news.event IN ('unsent', 'replaced') THEN
        call.kind := 'spend';
        call.names := '{}';
        call.hold := 0;
        call.cost := 0;
        IF news.event = 'unsent' THEN
            call.action := NULL;
            call.in_flight := false;
            call.ended_at := clock_timestamp();
        END IF;
    ELSIF news.event IN ('vanished', 'alive') THEN
        call.in_flight := news.event = 'alive';
        call.cost := CASE WHEN call.in_flight THEN 0 ELSE call.hold END;
    ELSE
        call.outcome := news.event;
        call.in_flight := false;
        call.ended_at := clock_timestamp();
        IF call.kind <> 'spend' OR news.restored THEN
            call.kind := CASE call.kind WHEN 'spend' THEN 'model' ELSE call.kind END;
            call.name := coalesce(news.name, call.name);
            call.cost := news.cost;
            call.input_tokens := coalesce(news.input_tokens, 0);
            call.output_tokens := coalesce(news.output_tokens, 0);
            call.estimated := coalesce(news.estimated, false);
        END IF;
    END IF;
    RETURN call;
END $$;

-- Applies an array of news to calls, and returns the calls that exist. Accounts and sums get the difference
-- between each call's share before and after, so news that comes twice, or late, is counted once.
CREATE OR REPLACE FUNCTION andon._settle_calls(items jsonb) RETURNS uuid[] LANGUAGE plpgsql AS $$
DECLARE
    found_ record;
    news andon._call_news;
    before andon.calls;
    after andon.calls;
    changed andon.calls[] := '{}';
    known uuid[] := '{}';
    shares andon._call_share[] := '{}';
    charged boolean := false;
BEGIN
    FOR found_ IN
        SELECT sorted.news, locked.call, EXISTS (SELECT FROM andon.prices) AS priced
        FROM (SELECT each AS news FROM jsonb_populate_recordset(NULL::andon._call_news, items) AS each ORDER BY id OFFSET 0) AS sorted,
            LATERAL (SELECT calls AS call FROM andon.calls WHERE id = (sorted.news).id FOR UPDATE) AS locked
    LOOP
        news := found_.news;
        IF after.id = news.id THEN
            before := after;
        ELSE
            before := found_.call;
            known := known || news.id;
        END IF;
        IF found_.priced THEN
            news.cost := andon._cost(news.cost, news.price_names, news.input_tokens, news.cached_tokens, news.output_tokens);
        END IF;
        after := andon._after_news(before, news);
        changed[cardinality(known)] := after;
        charged := charged OR after.accounts IS NOT NULL;
        -- As most calls that end were in flight, and had added nothing to any sum.
        IF NOT (before.in_flight AND before.spent = 0 AND before.accounts IS NULL) THEN
            shares := shares || andon._share(before, -1);
        END IF;
        shares := shares || andon._share(after, 1, CASE WHEN before.ended_at IS NULL THEN news.result END);
    END LOOP;
    WITH written AS (
        UPDATE andon.calls SET
            kind = new.kind, name = new.name, action = new.action, names = new.names, outcome = new.outcome,
            ended_at = new.ended_at, in_flight = new.in_flight, input_tokens = new.input_tokens,
            output_tokens = new.output_tokens, hold = new.hold, cost = new.cost, spent = new.spent, estimated = new.estimated
        FROM unnest(changed) AS new WHERE calls.id = ANY (ARRAY[new.id])
    )
    INSERT INTO andon.usage_changes (
        scopes, at, kind, name, calls, failed, unknown, unpriced, input_tokens, output_tokens, usd, unknown_usd)
    SELECT scopes, at, kind, name, sum(calls), sum(failed), sum(unknown), sum(unpriced), sum(input_tokens),
           sum(output_tokens), sum(usd), sum(unknown_usd)
    FROM unnest(shares) WHERE calls <> 0 OR usd <> 0 GROUP BY scopes, at, kind, name;
    IF charged THEN
        PERFORM andon._charge_accounts(ARRAY(
            SELECT ROW(key, sum(usd), sum(held), sum(unknown_usd), sum(begun), sum(in_flight), sum(failed),
                       array_agg(result) FILTER (WHERE result IS NOT NULL))::andon._charge
            FROM unnest(shares), unnest(accounts) AS key GROUP BY key));
    END IF;
    RETURN known;
END $$;

-- Records how calls ended and what they cost, with any results that their jobs keep as steps.
-- Each one's reply says whether the call is known, and whether its result was kept.
CREATE OR REPLACE FUNCTION andon.end_calls(items jsonb) RETURNS json LANGUAGE plpgsql SET lock_timeout = '2s' AS $$
DECLARE
    durable text := andon._commit_durably();
    count integer := jsonb_array_length(items);
    replies boolean[] := array_fill(true, ARRAY[count, 2]);
    steps jsonb := jsonb_path_query_array(items, '$[*].step');
    places integer[] := '{}';
    jobs_with_steps bigint[] := '{}';
    kept jsonb;
    known uuid[];
BEGIN
    IF steps <> '[]' THEN
        FOR n IN 1..count LOOP
            CONTINUE WHEN NOT items -> (n - 1) ? 'step';
            places := places || n;
            jobs_with_steps := jobs_with_steps || (items -> (n - 1) -> 'step' ->> 'job')::bigint;
        END LOOP;
        -- It waits for a job that is locked, as a call must not be charged in one commit and stored in another.
        PERFORM FROM andon.jobs WHERE id = ANY (jobs_with_steps) ORDER BY id FOR KEY SHARE;
        kept := andon.save_steps(steps);
        FOR n IN 1..cardinality(places) LOOP
            replies[places[n]][2] := kept ->> (n - 1);
        END LOOP;
    END IF;
    -- A cost from outside any call begins and ends at once. It has been incurred, so nothing refuses it.
    IF items @> '[{"kind": "spend"}]' THEN
        PERFORM andon.begin_calls(jsonb_path_query_array(items, '$[*] ? (@.kind == "spend")'));
    END IF;
    known := andon._settle_calls(items);
    FOR n IN 1..CASE WHEN cardinality(known) < count THEN count ELSE 0 END LOOP
        replies[n][1] := (items -> (n - 1) ->> 'id')::uuid = ANY (known);
    END LOOP;
    RETURN to_json(replies);
END $$;
SELECT andon._expose('andon.end_calls(jsonb)', 'worker', pin_plans => true);

CREATE OR REPLACE FUNCTION andon._report_calls(ids uuid[], event text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM andon._settle_calls(jsonb_agg(jsonb_build_object('id', id, 'event', event))) FROM unnest(ids) AS id HAVING count(*) > 0;
END $$;

-- Takes back a call's hold and its count, for an inner call that stands for the same request. Returns what
-- that one inherits, and whether it is the first to.
CREATE OR REPLACE FUNCTION andon.replace_call(outer_id uuid) RETURNS json LANGUAGE plpgsql SET lock_timeout = '2s' AS $$
DECLARE
    old andon.calls;
BEGIN
    -- The inner call's own commit comes later, and makes this one durable too.
    PERFORM set_config('synchronous_commit', 'off', true);
    SELECT * INTO old FROM andon.calls WHERE id = outer_id AND kind <> 'tool' FOR UPDATE;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    PERFORM andon._report_calls(ARRAY[outer_id], 'replaced');
    RETURN json_build_object('scopes', old.scopes, 'names', old.names, 'job', old.job, 'attempt', old.attempt);
END $$;
SELECT andon._expose('andon.replace_call(uuid)', 'worker', pin_plans => true);
