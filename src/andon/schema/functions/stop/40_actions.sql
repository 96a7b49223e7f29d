-- The calls that receipts list: uses of tools, and guards with an action.

-- The actions with a stop's scope that were under way within `margin` of it, or never ended.
-- Past 1,000, those that had not ended by the stop come first, then the latest.
CREATE OR REPLACE FUNCTION andon.actions_around(at_epoch bigint, margin interval DEFAULT '1 minute')
RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    stopped text;
    earliest timestamptz;
    latest timestamptz;
    -- What began before this and had not ended by `earliest` is in flight, or took over a minute.
    recent timestamptz;
    oldest timestamptz;
BEGIN
    SELECT stops.scope, at - margin, least(at + margin, (SELECT at FROM andon.log WHERE epoch = stops.lifted)),
           at - margin - interval '1 minute', at - interval '1 day'
    INTO stopped, earliest, latest, recent, oldest FROM andon.stops JOIN andon.log USING (epoch) WHERE epoch = at_epoch;
    RETURN (
        SELECT coalesce(json_agg(listed ORDER BY started_at), '[]') FROM (
            SELECT action AS name, ref, executor, job, started_at, ended_at, outcome FROM (
                SELECT * FROM andon.calls WHERE started_at BETWEEN recent AND latest
                UNION ALL
                SELECT * FROM andon.calls WHERE in_flight AND started_at >= oldest AND started_at < recent
                UNION ALL
                SELECT * FROM andon.calls
                WHERE action IS NOT NULL AND NOT in_flight AND (ended_at IS NULL OR ended_at - started_at > interval '1 minute')
                  AND started_at >= oldest AND started_at < recent
            ) AS call
            WHERE action IS NOT NULL AND stopped = ANY (scopes) AND (ended_at IS NULL OR ended_at > earliest)
            ORDER BY ended_at DESC NULLS FIRST LIMIT 1000
        ) AS listed);
END $$;
SELECT andon._expose('andon.actions_around(bigint, interval)', 'worker operator viewer', pin_plans => true);
