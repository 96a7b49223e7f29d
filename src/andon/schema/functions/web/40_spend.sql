-- Spend over time, from the sums of calls.

-- What one scope's calls cost in each span since a time: by model, and by tool where a tool has cost anything.
-- Only model calls are counted.
CREATE OR REPLACE FUNCTION andon.spend_by_model(of_scope text, length interval, since timestamptz) RETURNS json
LANGUAGE sql STABLE SET lock_timeout = '500ms' AS $$
    SELECT to_json(ARRAY(
        SELECT json_build_array(name, at, sum(usd)::text, sum(CASE kind WHEN 'model' THEN calls ELSE 0 END),
                                sum(input_tokens + output_tokens), sum(unpriced), sum(unknown_usd)::text)
        FROM (
            SELECT at, kind, name, usd, calls, input_tokens, output_tokens, unpriced, unknown_usd
            FROM andon._sums(andon._scope(of_scope), length, since, 'infinity')
            UNION ALL
            SELECT date_bin(length, at, 'epoch'), kind, name, usd, calls, input_tokens, output_tokens, unpriced, unknown_usd
            FROM andon.usage_changes WHERE at >= since AND of_scope = ANY (scopes)
        ) AS part WHERE kind = 'model' OR usd <> 0 GROUP BY name, at))
$$;
SELECT andon._expose('andon.spend_by_model(text, interval, timestamptz)', 'operator viewer', pin_plans => true);

-- The same by scope, for the scopes of one kind, as only those add up. Without a kind it takes the users' own
-- that has cost most. All but the `most` costliest are summed under a NULL name.
--
-- It reads the latest `most_rows` sums. If there are more, `cut_at` is the earliest span, which is incomplete.
CREATE OR REPLACE FUNCTION andon.spend_by_scope(of_kind text, length interval, since timestamptz, most integer, most_rows integer)
RETURNS json LANGUAGE sql STABLE SET lock_timeout = '500ms' SET work_mem = '32MB' AS $$
    WITH part AS MATERIALIZED (
        SELECT scope, at, sum(usd) AS usd, sum(calls) FILTER (WHERE counts) AS calls, sum(tokens) AS tokens,
               sum(unpriced) AS unpriced, count(*) FILTER (WHERE summed) AS rows
        FROM (
            (SELECT scope, at, usd, calls, kind = 'model' AS counts, input_tokens + output_tokens AS tokens,
                    unpriced, true AS summed
             FROM andon.scope_usage WHERE span = length AND at >= since ORDER BY span DESC, at DESC LIMIT most_rows)
            UNION ALL
            SELECT scope COLLATE "C", date_bin(length, at, 'epoch'), usd, calls, kind = 'model',
                   input_tokens + output_tokens, unpriced, false
            FROM andon.usage_changes, unnest(scopes) AS scope WHERE at >= since
        ) AS sums GROUP BY scope, at
    ), totals AS MATERIALIZED (
        SELECT scope, split_part(scope, ':', 1) AS kind, sum(usd) AS usd, sum(calls) AS calls FROM part
        WHERE scope <> 'all' GROUP BY scope HAVING sum(calls) > 0 OR sum(usd) <> 0
    ), kinds AS MATERIALIZED (
        SELECT ARRAY(SELECT kind FROM totals WHERE kind <> 'model' GROUP BY kind
                     ORDER BY kind IN ('queue', 'task', 'tool', 'run'), sum(usd) DESC, count(*) DESC, kind LIMIT 12) AS names
    ), chosen AS MATERIALIZED (
        SELECT shown, ARRAY(SELECT scope FROM totals WHERE kind = shown ORDER BY usd DESC, calls DESC NULLS LAST, scope LIMIT most) AS costliest
        FROM kinds, coalesce(of_kind COLLATE "C", names[1]) AS shown
    )
    SELECT json_build_object(
        'kinds', names, 'kind', shown,
        'cut_at', (SELECT min(at) FILTER (WHERE rows > 0) FROM part HAVING sum(rows) = most_rows),
        'cells', ARRAY(
            SELECT json_build_array(name, at, sum(usd)::text, coalesce(sum(calls), 0), sum(tokens), sum(unpriced))
            FROM (SELECT CASE WHEN scope = ANY (costliest) THEN scope END AS name, * FROM part
                  WHERE split_part(scope, ':', 1) = shown AND (calls > 0 OR usd <> 0)) AS named
            GROUP BY name, at))
    FROM kinds, chosen
$$;
SELECT andon._expose('andon.spend_by_scope(text, interval, timestamptz, integer, integer)', 'operator viewer', pin_plans => true);
