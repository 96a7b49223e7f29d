-- What calls did and cost: by the job, and by the scope.

-- Adds a batch of changes to the sums. Returns how many.
CREATE OR REPLACE FUNCTION andon.sum_usage() RETURNS integer LANGUAGE plpgsql SET lock_timeout = '500ms' AS $$
DECLARE
    count integer;
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtextextended('andon sum usage', 0)) THEN
        RETURN 0;
    END IF;
    PERFORM set_config('synchronous_commit', 'off', true);
    WITH taken AS (
        DELETE FROM andon.usage_changes
        WHERE id = ANY (ARRAY(SELECT id FROM andon.usage_changes ORDER BY id DESC LIMIT 5000)) RETURNING *
    ), by_scope AS MATERIALIZED (
        SELECT scope COLLATE "C", at, kind, name, sum(calls) AS calls, sum(failed) AS failed, sum(unknown) AS unknown,
               sum(unpriced) AS unpriced, sum(input_tokens) AS input_tokens, sum(output_tokens) AS output_tokens,
               sum(usd) AS usd, sum(unknown_usd) AS unknown_usd
        FROM taken, unnest(scopes) AS scope GROUP BY 1, 2, 3, 4
    ), added AS (
        INSERT INTO andon.usage AS sums
        SELECT scope, span, date_bin(span, at, 'epoch'), kind, name, sum(calls), sum(failed), sum(unknown), sum(unpriced),
               sum(input_tokens), sum(output_tokens), sum(usd), sum(unknown_usd)
        FROM by_scope, unnest('{1 minute,1 hour,24 hours}'::interval[]) AS span GROUP BY 1, 2, 3, 4, 5
        ON CONFLICT (scope, span, at, kind, name) DO UPDATE SET
            calls = sums.calls + excluded.calls, failed = sums.failed + excluded.failed,
            unknown = sums.unknown + excluded.unknown, unpriced = sums.unpriced + excluded.unpriced,
            input_tokens = sums.input_tokens + excluded.input_tokens, output_tokens = sums.output_tokens + excluded.output_tokens,
            usd = sums.usd + excluded.usd, unknown_usd = sums.unknown_usd + excluded.unknown_usd
    ), added_by_scope AS (
        INSERT INTO andon.scope_usage AS sums
        SELECT span, date_bin(span, at, 'epoch'), scope, kind, sum(calls), sum(failed), sum(unknown), sum(unpriced),
               sum(input_tokens), sum(output_tokens), sum(usd), sum(unknown_usd)
        FROM by_scope, unnest('{1 minute,1 hour,24 hours}'::interval[]) AS span GROUP BY 1, 2, 3, 4
        ON CONFLICT (span, at, scope, kind) DO UPDATE SET
            calls = sums.calls + excluded.calls, failed = sums.failed + excluded.failed,
            unknown = sums.unknown + excluded.unknown, unpriced = sums.unpriced + excluded.unpriced,
            input_tokens = sums.input_tokens + excluded.input_tokens, output_tokens = sums.output_tokens + excluded.output_tokens,
            usd = sums.usd + excluded.usd, unknown_usd = sums.unknown_usd + excluded.unknown_usd
    )
    SELECT count(*) INTO count FROM taken;
    RETURN count;
END $$;
SELECT andon._expose('andon.sum_usage()', 'worker', pin_plans => true);

-- The sums of one span's length that begin between two times, for a scope, a KIND:* or, with NULL, every scope.
CREATE OR REPLACE FUNCTION andon._sums(name text, length interval, since timestamptz, before timestamptz)
RETURNS SETOF andon.usage LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF right(_sums.name, 1) <> '*' THEN
        -- As one range of the primary key, or the planner may read the other index, which has every scope.
        RETURN QUERY SELECT * FROM andon.usage
        WHERE scope = _sums.name COLLATE "C" AND span = length AND at >= since AND at < before ORDER BY scope, span, at, kind;
    ELSE
        RETURN QUERY SELECT * FROM andon.usage
        WHERE span = length AND at >= since AND at < before AND starts_with(scope, coalesce(left(_sums.name, -1), ''));
    END IF;
END $$;

-- The totals of the calls that began since a time, in one row, or in one for each model, tool or scope.
-- Whole days, hours and minutes come from the sums, and only the first part of a minute from the calls.
CREATE OR REPLACE FUNCTION andon.read_usage(of_scope text DEFAULT 'all', since timestamptz DEFAULT NULL, grouped_by text DEFAULT NULL)
RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    wanted text := CASE WHEN grouped_by = 'scope' AND andon._limit_name(of_scope) = 'all' THEN NULL ELSE andon._limit_name(of_scope) END;
    prefix text := CASE WHEN wanted IS NULL THEN '' WHEN right(wanted, 1) = '*' THEN left(wanted, -1) END;
    nameless boolean := prefix IS NOT NULL AND coalesce(grouped_by, 'scope') = 'scope';
    minute timestamptz;
    hour timestamptz;
    day timestamptz;
BEGIN
    IF grouped_by NOT IN ('model', 'tool', 'scope') THEN
        PERFORM andon._refuse('usage is grouped by model, tool or scope');
    END IF;
    since := greatest(since, 'epoch');
    -- Beyond the retention only hours are kept, and beyond 400 days only days.
    IF since < now() - (SELECT retention FROM andon.settings) THEN
        since := date_bin(CASE WHEN since < now() - interval '400 days' THEN interval '24 hours' ELSE '1 hour' END, since, 'epoch');
    END IF;
    minute := date_bin('1 minute', since + interval '1 minute -1 microsecond', 'epoch');
    hour := date_bin('1 hour', since + interval '1 hour -1 microsecond', 'epoch');
    day := date_bin('24 hours', since + interval '24 hours -1 microsecond', 'epoch');
    RETURN (
        WITH unsummed AS (
            SELECT scopes, kind, name, calls, failed, unknown, unpriced, input_tokens, output_tokens, usd, unknown_usd
            FROM andon.usage_changes WHERE at >= minute
            UNION ALL
            SELECT share.scopes COLLATE "default", share.kind, share.name, calls, failed, unknown, unpriced,
                   share.input_tokens, share.output_tokens, usd, unknown_usd
            FROM andon.calls AS call, andon._share(call) AS share WHERE started_at >= since AND started_at < minute
        ), level (length, first, before) AS (
            VALUES (interval '1 minute', minute, hour), ('1 hour', hour, day), ('24 hours', day, 'infinity')
        ), part AS (
            SELECT scope COLLATE "C", kind, name, calls, failed, unknown, unpriced, input_tokens, output_tokens, usd, unknown_usd
            FROM unsummed, unnest(scopes) AS scope WHERE coalesce(starts_with(scope, prefix), scope = wanted)
            UNION ALL
            SELECT scope, kind, name, calls, failed, unknown, unpriced, input_tokens, output_tokens, usd, unknown_usd
            FROM level, andon._sums(wanted, length, first, before) WHERE NOT nameless
            UNION ALL
            SELECT scope, kind, '', calls, failed, unknown, unpriced, input_tokens, output_tokens, usd, unknown_usd
            FROM level, LATERAL (
                SELECT * FROM andon.scope_usage
                WHERE span = length AND at >= first AND at < before AND starts_with(scope, prefix) OFFSET 0) AS sums
            WHERE nameless
        )
        SELECT coalesce(json_agg(totals ORDER BY usd::numeric DESC, calls DESC, name), '[]') FROM (
            SELECT CASE grouped_by WHEN 'scope' THEN scope WHEN kind THEN name ELSE '' END AS name,
                   sum(calls) AS calls, coalesce(sum(calls) FILTER (WHERE kind = 'model'), 0) AS model_calls,
                   sum(failed) AS failed, sum(unknown) AS unknown, sum(unpriced) AS unpriced,
                   sum(input_tokens) AS input_tokens, sum(output_tokens) AS output_tokens,
                   trim_scale(sum(usd))::text AS usd, trim_scale(sum(unknown_usd))::text AS unknown_usd
            FROM part WHERE grouped_by IS NULL OR grouped_by IN ('scope', kind)
            GROUP BY 1 HAVING sum(calls) <> 0 OR sum(usd) <> 0 ORDER BY sum(usd) DESC, sum(calls) DESC LIMIT 10000
        ) AS totals);
END $$;
SELECT andon._expose('andon.read_usage(text, timestamptz, text)', 'worker operator viewer', pin_plans => true);

-- A job's own calls, of all its attempts, in order.
CREATE OR REPLACE FUNCTION andon.read_calls(job_id bigint) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT coalesce(json_agg(call ORDER BY started_at), '[]') FROM (
        SELECT kind, name, action, attempt, started_at, ended_at AS finished_at, input_tokens, output_tokens,
               CASE WHEN kind = 'spend' THEN 'finished' WHEN in_flight THEN 'running' WHEN estimated THEN 'estimated'
                    ELSE outcome END AS state,
               trim_scale(CASE WHEN spent > 0 THEN coalesce(cost, 0) ELSE cost END + spent)::text AS usd
        FROM andon.calls WHERE job = job_id AND (kind <> 'spend' OR spent > 0)
    ) AS call
$$;
SELECT andon._expose('andon.read_calls(bigint)', 'everyone', pin_plans => true);

-- The totals of a job and its descendants.
CREATE OR REPLACE FUNCTION andon.read_job_usage(job_id bigint) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT json_strip_nulls(to_json(totals)) FROM (
        SELECT sum(calls) AS calls, sum(calls) FILTER (WHERE call.kind = 'model') AS model_calls, sum(failed) AS failed,
               sum(unknown) AS unknown, sum(unpriced) AS unpriced, sum(share.input_tokens) AS input_tokens,
               sum(share.output_tokens) AS output_tokens, trim_scale(sum(usd))::text AS usd,
               trim_scale(sum(unknown_usd))::text AS unknown_usd
        FROM andon.calls AS call, andon._share(call) AS share WHERE job = ANY (andon._descendants(ARRAY[job_id]))
    ) AS totals
$$;
SELECT andon._expose('andon.read_job_usage(bigint)', 'everyone', pin_plans => true);
