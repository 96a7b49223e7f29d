-- A run's page. A runaway's run can be of any size, so each part reads a bounded amount.

-- The run that a job is part of: its jobs, and what each has used. It sums at most `most_calls` calls.
CREATE OR REPLACE FUNCTION andon.read_run(job_id bigint, most_jobs integer, most_calls integer) RETURNS json
LANGUAGE plpgsql STABLE SET lock_timeout = '500ms' AS $$
DECLARE
    root bigint := andon._run_of(job_id);
    members bigint[] := root || ARRAY(SELECT job FROM andon.lineage WHERE run = root LIMIT most_jobs);
BEGIN
    IF NOT EXISTS (SELECT FROM andon._all_jobs WHERE id = ANY (members || job_id)) THEN
        PERFORM andon.read_job(job_id);  -- It says what may have become of the job.
    END IF;
    RETURN json_build_object(
        'root', root,
        'jobs', ARRAY(
            SELECT json_build_object('id', id, 'parent', parent, 'task', task, 'state', state, 'waiting_for', waiting_for,
                                     'enqueued_at', enqueued_at, 'finished_at', finished_at)
            FROM andon._all_jobs WHERE id = ANY (members) ORDER BY id),
        'usage', ARRAY(
            SELECT json_build_object(
                'job', job, 'rows', count(*), 'calls', count(*) FILTER (WHERE kind <> 'spend'),
                'input_tokens', sum(input_tokens), 'output_tokens', sum(output_tokens),
                'usd', sum(coalesce(cost, 0) + spent)::text,
                'unpriced', count(*) FILTER (WHERE cost IS NULL AND kind <> 'spend' AND NOT in_flight),
                'unknown_usd', coalesce(sum(cost) FILTER (WHERE outcome = 'unknown'), 0)::text)
            FROM (SELECT * FROM andon.calls WHERE job = ANY (members) LIMIT most_calls) AS counted
            GROUP BY job));
END $$;
SELECT andon._expose('andon.read_run(bigint, integer, integer)', 'operator viewer', pin_plans => true);

-- The latest `most` things that these jobs did up to a time, the latest first.
CREATE OR REPLACE FUNCTION andon.read_timeline(ids bigint[], up_to timestamptz, most integer) RETURNS json
LANGUAGE plpgsql STABLE SET lock_timeout = '500ms' AS $$
DECLARE
    callers bigint[];
    -- No earlier call can be among the latest.
    since timestamptz;
BEGIN
    up_to := coalesce(up_to, 'infinity');
    SELECT array_agg(id), CASE WHEN count(*) = most THEN min(started_at) ELSE '-infinity' END INTO callers, since FROM (
        SELECT id, started_at FROM unnest(ids) AS id, LATERAL (
            SELECT started_at FROM andon.calls WHERE job = id.id AND started_at <= up_to AND (kind <> 'spend' OR spent > 0)
            ORDER BY job DESC, started_at DESC LIMIT 1) AS latest
        ORDER BY started_at DESC LIMIT most) AS active;
    RETURN to_json(ARRAY(
        SELECT json_strip_nulls(to_json(entry)) FROM (
            (SELECT job, started_at AS at, kind, name, ended_at, input_tokens, output_tokens,
                    CASE WHEN kind = 'spend' THEN 'finished' WHEN in_flight THEN 'running' WHEN estimated THEN 'estimated'
                         ELSE outcome END AS state,
                    (CASE WHEN spent > 0 THEN coalesce(cost, 0) ELSE cost END + spent)::text AS usd
             FROM unnest(callers) AS caller, LATERAL (
                 SELECT * FROM andon.calls
                 WHERE job = caller AND started_at BETWEEN since AND up_to AND (kind <> 'spend' OR spent > 0)
                 ORDER BY job DESC, started_at DESC LIMIT most) AS call
             ORDER BY started_at DESC LIMIT most)
            UNION ALL
            (SELECT job, at, CASE WHEN kind IN ('reply', 'tool') THEN 'stored ' || kind ELSE kind END, name, NULL, NULL, NULL,
                    CASE WHEN result IS NULL THEN 'waiting' WHEN skipped THEN 'skipped'
                         WHEN kind = 'approval' THEN CASE WHEN result ~ '^[{]"approved" *: *true' THEN 'approved' ELSE 'denied' END
                         WHEN kind IN ('signal', 'children') AND result = '' THEN 'timed out' ELSE 'finished' END, NULL
             FROM andon.steps WHERE job = ANY (ids) AND at <= up_to ORDER BY at DESC LIMIT most)
            UNION ALL
            (SELECT job, at, 'error', left(error, 300), NULL, NULL, NULL, 'failed', NULL
             FROM andon.errors WHERE job = ANY (ids) AND at <= up_to ORDER BY at DESC LIMIT most)
            UNION ALL
            SELECT id, at, 'job', task, NULL, NULL, NULL, became, NULL
            FROM andon._all_jobs, LATERAL (VALUES (enqueued_at, 'enqueued'), (finished_at, state)) AS change (at, became)
            WHERE id = ANY (ids) AND at <= up_to
        ) AS entry ORDER BY at DESC LIMIT most));
END $$;
SELECT andon._expose('andon.read_timeline(bigint[], timestamptz, integer)', 'operator viewer', pin_plans => true);
