-- Deleting ended jobs: when their retention is over, and when somebody asks.

-- Everything that is stored with a job, apart from its own row. Each table that has a job's id belongs here.
CREATE OR REPLACE FUNCTION andon._delete_stored(ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    chains bigint[];
BEGIN
    DELETE FROM andon.payloads WHERE job = ANY (ids);
    DELETE FROM andon.errors WHERE job = ANY (ids);
    DELETE FROM andon.lost_failures WHERE job = ANY (ids);
    DELETE FROM andon.steps WHERE job = ANY (ids);
    DELETE FROM andon.enqueues WHERE job = ANY (ids);
    DELETE FROM andon.lineage WHERE job = ANY (ids);
    DELETE FROM andon.events WHERE job = ANY (ids);
    DELETE FROM andon.signals WHERE job = ANY (ids);
    DELETE FROM andon.approvals WHERE job = ANY (ids);
    DELETE FROM andon.progress WHERE job = ANY (ids);
    -- One in flight still has holds to give back. `andon.tidy` deletes it later.
    DELETE FROM andon.calls WHERE job = ANY (ids) AND NOT in_flight;
    DELETE FROM andon.account_waits WHERE job = ANY (ids);
    DELETE FROM andon.budget_parks WHERE job = ANY (ids);
    DELETE FROM andon.budget_requests WHERE job = ANY (ids);
    DELETE FROM andon.ancestry WHERE job = ANY (ids);
    WITH gone AS (DELETE FROM andon.chain_jobs WHERE job = ANY (ids) RETURNING chain)
    SELECT array_agg(DISTINCT chain) INTO chains FROM gone;
    PERFORM andon._forget_chain(chain) FROM unnest(chains) AS chain;
END $$;

CREATE OR REPLACE FUNCTION andon._is_awaited(job_id bigint) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM andon.enqueues WHERE child = job_id AND awaited AND andon._is_live(job));
END $$;

-- Whether a live job may still ask for this ended job's result: its parent, or one that found it by its unique key.
CREATE OR REPLACE FUNCTION andon._is_needed(job_id bigint, parent bigint, unique_key text) RETURNS boolean
LANGUAGE sql STABLE
RETURN parent IS NOT NULL AND andon._is_live(parent) OR unique_key IS NOT NULL AND andon._is_awaited(job_id);

-- Links the children of deleted jobs to the ancestors above those, so that a cancellation still reaches
-- them. `deleted` is sorted, and `above` has the parent or linked ancestor of each.
CREATE OR REPLACE FUNCTION andon._keep_ancestry(deleted bigint[], above bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    place integer;
BEGIN
    -- An ancestor has the lower id, so its own answer is known by then. width_bucket is a binary search.
    FOR n IN 1..cardinality(deleted) LOOP
        place := width_bucket(above[n], deleted);
        above[n] := CASE WHEN deleted[place] = above[n] THEN above[place] ELSE coalesce(above[n], deleted[n]) END;
    END LOOP;
    INSERT INTO andon.ancestry
    SELECT id, above[width_bucket(gone, deleted)] FROM (
        SELECT id, parent FROM andon.jobs WHERE parent = ANY (deleted)
        UNION ALL
        SELECT id, parent FROM andon.history WHERE parent = ANY (deleted)
        UNION ALL
        SELECT job, ancestor FROM andon.ancestry WHERE ancestor = ANY (deleted)
    ) AS orphan (id, gone)
    WHERE above[width_bucket(gone, deleted)] <> gone
    ON CONFLICT (job) DO UPDATE SET ancestor = excluded.ancestor;
END $$;

-- Deletes those of these jobs that ended before a time, with all that is stored with them. Returns their ids.
CREATE OR REPLACE FUNCTION andon._delete_ended(ids bigint[], before timestamptz) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    deleted bigint[];
    above bigint[];
BEGIN
    -- Only what is still history: a retry may just have taken a job back, with its steps.
    WITH gone AS (
        DELETE FROM andon.history
        WHERE id = ANY (ids) AND finished_at < before AND NOT andon._is_needed(id, parent, unique_key)
        RETURNING id, CASE WHEN parent IS NOT NULL
                           THEN coalesce((SELECT ancestor FROM andon.ancestry WHERE job = id), parent) END AS ancestor
    )
    SELECT array_agg(id ORDER BY id), array_agg(ancestor ORDER BY id) INTO deleted, above FROM gone;
    IF deleted IS NULL THEN
        RETURN '{}';
    END IF;
    PERFORM andon._delete_stored(deleted);
    IF cardinality(array_remove(above, NULL)) > 0 THEN
        PERFORM andon._keep_ancestry(deleted, above);
    END IF;
    RETURN deleted;
END $$;

-- Held by whoever deletes jobs. Two at once could each link a job to one that the other has deleted.
CREATE OR REPLACE FUNCTION andon._deletion_lock() RETURNS bigint LANGUAGE sql IMMUTABLE RETURN 7020670233826915101;

-- Whether an ended job's retention is over. One that a stop in force has interrupted may yet be run again.
CREATE OR REPLACE FUNCTION andon._has_expired(finished_at timestamptz, stop bigint, cutoff timestamptz) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN finished_at < cutoff AND (stop IS NULL OR NOT EXISTS (SELECT FROM andon.stops WHERE epoch = stop AND lifted IS NULL));
END $$;

-- Whether a job that enqueued this one can still be retried, and would then ask for its result.
CREATE OR REPLACE FUNCTION andon._has_kept_parent(job_id bigint, cutoff timestamptz) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM andon.enqueues WHERE child = job_id AND awaited
          AND NOT (SELECT andon._has_expired(finished_at, stop, cutoff) FROM andon.history WHERE id = job));
END $$;

-- Deletes expired history from the next batch of ids above `after`. Returns where to go on from, or
-- NULL at the end. History has no index on time, which every job would pay for; ids rise with it.
CREATE OR REPLACE FUNCTION andon.prune(after bigint) RETURNS bigint LANGUAGE plpgsql
SET lock_timeout = '500ms' AS $$
DECLARE
    batch constant integer := 2000;
    slice constant integer := 200;
    began timestamptz := clock_timestamp();
    cutoff timestamptz := began - (SELECT retention FROM andon.settings);
    expired bigint[];
    last_id bigint;
BEGIN
    IF NOT pg_try_advisory_xact_lock(andon._deletion_lock()) THEN
        RETURN NULL;
    END IF;
    PERFORM set_config('synchronous_commit', 'off', true);
    SELECT CASE WHEN count(*) = batch AND bool_or(enqueued_at < cutoff) THEN max(id) END,
           array_agg(id ORDER BY id) FILTER (
               WHERE finished_at < cutoff AND (stop IS NULL OR andon._has_expired(finished_at, stop, cutoff))
                 AND NOT (is_child AND andon._has_kept_parent(id, cutoff)))
    INTO last_id, expired
    FROM (SELECT id, enqueued_at, finished_at, stop, parent IS NOT NULL OR unique_key IS NOT NULL AS is_child
          FROM andon.history WHERE id > after ORDER BY id LIMIT batch) AS old;
    -- In slices, as jobs with many steps take much longer to delete than others.
    FOR start IN 1..coalesce(cardinality(expired), 0) BY slice LOOP
        IF start > 1 AND clock_timestamp() > began + interval '500 ms' THEN
            last_id := expired[start - 1];
            EXIT;
        END IF;
        PERFORM andon._delete_ended(expired[start : start + slice - 1], cutoff);
    END LOOP;
    IF after = 0 THEN
        DELETE FROM andon.throughput WHERE at < now() - interval '1 day';
        DELETE FROM andon.starts WHERE at < now() - (SELECT coalesce(max(per), '0') FROM andon.limits);
    END IF;
    RETURN last_id;
END $$;
SELECT andon._expose('andon.prune(bigint)', 'worker', pin_plans => true);

-- The twin of `seconds` in durations.py. Each part is bounded, as '9000 years -3240000 days' compares as zero.
CREATE OR REPLACE FUNCTION andon._is_duration(span interval) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN span BETWEEN '0' AND '365000 days'
    AND abs(date_part('year', span)) <= 1000 AND abs(date_part('day', span)) <= 365000;

-- Sets how long history is kept, if given, and returns it in seconds.
CREATE OR REPLACE FUNCTION andon.retention(keep interval DEFAULT NULL) RETURNS double precision LANGUAGE plpgsql AS $$
BEGIN
    IF keep IS NOT NULL THEN
        IF NOT andon._is_duration(keep) OR keep < '1 second' THEN
            PERFORM andon._refuse('history is kept for at least a second, and at most 1,000 years');
        END IF;
        UPDATE andon.settings SET retention = keep WHERE one;
    END IF;
    RETURN extract(epoch FROM (SELECT retention FROM andon.settings));
END $$;
SELECT andon._expose('andon.retention(interval)', 'operator');

-- What deleting these jobs would take: each with its descendants. A job is refused if it is live, or if its
-- parent or a descendant is.
CREATE OR REPLACE FUNCTION andon.plan_deletion(ids bigint[]) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    family bigint[] := andon._descendants(ids);
    refused bigint[];
BEGIN
    -- Upward from the live ones. Each job is visited once, however many of them are below it.
    WITH RECURSIVE blocked (id) AS (
        SELECT id FROM andon.jobs WHERE id = ANY (family)
        UNION
        SELECT coalesce((SELECT ancestor FROM andon.ancestry WHERE job = blocked.id),
                        (SELECT parent FROM andon.history WHERE id = blocked.id),
                        (SELECT parent FROM andon.jobs WHERE id = blocked.id))
        FROM blocked WHERE id IS NOT NULL
    ), named AS (
        (SELECT id FROM blocked INTERSECT SELECT unnest(ids))
        UNION
        SELECT id FROM andon.history WHERE id = ANY (ids) AND andon._is_needed(id, parent, unique_key)
    )
    SELECT array_agg(id ORDER BY id) INTO refused FROM named WHERE id IS NOT NULL;
    IF refused IS NOT NULL THEN
        family := andon._descendants(ARRAY(SELECT unnest(ids) EXCEPT SELECT unnest(refused)));
    END IF;
    RETURN json_build_object(
        'ids', ARRAY(SELECT id FROM andon.history WHERE id = ANY (family) ORDER BY id),
        'refused', coalesce(refused, '{}'));
END $$;
SELECT andon._expose('andon.plan_deletion(bigint[])', 'operator viewer', pin_plans => true);

-- Deletes one batch of a plan. Returns the ids that it deleted.
CREATE OR REPLACE FUNCTION andon.delete_jobs(ids bigint[]) RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    PERFORM andon._commit_locally(), pg_advisory_xact_lock(andon._deletion_lock());
    RETURN andon._delete_ended(ids, 'infinity');
END $$;
SELECT andon._expose('andon.delete_jobs(bigint[])', 'operator', pin_plans => true);
