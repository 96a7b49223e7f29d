-- Cancelling jobs, with their descendants.

-- These jobs and their descendants, live or ended. One may be listed twice.
CREATE OR REPLACE FUNCTION andon._descendants(roots bigint[]) RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN roots || ARRAY(
        WITH RECURSIVE family (id) AS (
            -- Most jobs have no children, which three scans show sooner than three for each job.
            (SELECT id FROM andon.jobs WHERE parent = ANY (roots)
             UNION ALL
             SELECT id FROM andon.history WHERE parent = ANY (roots)
             UNION ALL
             SELECT job FROM andon.ancestry WHERE ancestor = ANY (roots))
            UNION
            SELECT child.id FROM family, LATERAL (
                SELECT id FROM andon.jobs WHERE parent = family.id
                UNION ALL
                SELECT id FROM andon.history WHERE parent = family.id
                UNION ALL
                SELECT job FROM andon.ancestry WHERE ancestor = family.id) AS child
        )
        SELECT id FROM family);
END $$;

-- The live ones among them.
CREATE OR REPLACE FUNCTION andon._family(roots bigint[]) RETURNS bigint[] LANGUAGE sql STABLE AS $$
    SELECT ARRAY(SELECT id FROM andon.jobs WHERE id = ANY ((SELECT andon._descendants(roots))::bigint[]))
$$;

CREATE OR REPLACE FUNCTION andon.would_cancel(ids bigint[]) RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    family bigint[] := andon._descendants(ids);
BEGIN
    RETURN ARRAY(SELECT id FROM andon.jobs WHERE id = ANY (family) AND NOT cancelled);
END $$;
SELECT andon._expose('andon.would_cancel(bigint[])', 'operator viewer', pin_plans => true);

-- A running job stays running until its worker has ended it, but can only end as cancelled.
CREATE OR REPLACE FUNCTION andon._cancel(roots bigint[]) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    reached bigint[] := '{}';
    pending bigint[];
    running bigint[];
    waiting bigint[];
    attempts integer[];
BEGIN
    -- Until nothing is left: a job that finishes meanwhile may leave a child behind.
    LOOP
        pending := andon.would_cancel(roots);
        EXIT WHEN pending = '{}';
        IF reached <> '{}' AND EXISTS (SELECT unnest(pending) INTERSECT SELECT unnest(reached)) THEN
            RAISE EXCEPTION 'nothing was cancelled: a trigger or rule on andon.jobs discards the change';
        END IF;
        SELECT array_agg(id) FILTER (WHERE stage = 'running'), array_agg(id) FILTER (WHERE stage <> 'running'),
               array_agg(attempt) FILTER (WHERE stage <> 'running')
        INTO running, waiting, attempts
        FROM (SELECT id, stage, attempt FROM andon.jobs WHERE id = ANY (pending) AND NOT cancelled ORDER BY id FOR UPDATE) AS locked;
        reached := reached || running || waiting;
        IF running IS NOT NULL THEN
            UPDATE andon.jobs SET cancelled = true WHERE id = ANY (running);
            PERFORM pg_notify('andon_jobs', '');
        END IF;
        IF waiting IS NOT NULL THEN
            PERFORM andon._archive(NULL, waiting, attempts, NULL,
                array_fill('cancelled'::andon.ending, ARRAY[cardinality(waiting)]));
        END IF;
    END LOOP;
    RETURN ARRAY(SELECT unnest(reached) ORDER BY 1);
END $$;

-- Returns the ids that it reached.
CREATE OR REPLACE FUNCTION andon.cancel(VARIADIC ids bigint[])
RETURNS bigint[] LANGUAGE sql AS $$ SELECT andon._cancel(ids) $$;
SELECT andon._expose('andon.cancel(bigint[])', 'producer worker operator', pin_plans => true);
