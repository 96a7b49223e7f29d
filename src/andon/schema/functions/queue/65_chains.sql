-- The scopes of a task that enqueues itself. See chains.py.

-- A job's scopes, oldest first, and whether a job of this task is among the last that led to it, itself included.
CREATE OR REPLACE FUNCTION andon.inheritance(job_id bigint, of_task text) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    link bigint := job_id;
    in_a_loop boolean;
BEGIN
    FOR generation IN 1..100 LOOP
        in_a_loop := (SELECT task FROM andon._all_jobs WHERE id = link) = of_task;
        EXIT WHEN in_a_loop IS NOT false;
        -- Others may have found it by its unique key since.
        link := (SELECT min(job) FROM (SELECT job FROM andon.enqueues WHERE child = link OFFSET 0) AS enqueuer);
    END LOOP;
    RETURN json_build_array(coalesce((SELECT scopes FROM andon._all_jobs WHERE id = job_id), '{}'), in_a_loop IS true);
END $$;
SELECT andon._expose('andon.inheritance(bigint, text)', 'producer worker operator', pin_plans => true);

CREATE OR REPLACE FUNCTION andon._chain_scope(chain bigint) RETURNS text LANGUAGE sql IMMUTABLE
RETURN 'chain-of-job:' || chain::text;

-- Records that a job's next link will not carry these scopes, and gives the scope that stands for them.
CREATE OR REPLACE PROCEDURE andon.drop_scopes(job_id bigint, since bigint, scopes text[], INOUT stand_in text)
LANGUAGE plpgsql AS $$
BEGIN
    CALL andon.read_committed();
    stand_in := andon.record_dropped_scopes(job_id, since, scopes);
END $$;
SELECT andon._expose('andon.drop_scopes(bigint, bigint, text[], text)', 'worker');

CREATE OR REPLACE FUNCTION andon.record_dropped_scopes(job_id bigint, since bigint, scopes text[]) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    its_chain bigint := coalesce((SELECT chain FROM andon.chain_jobs WHERE job = job_id), job_id);
BEGIN
    -- Stops wait for this commit, so it waits for no standby.
    PERFORM andon._commit_locally();
    INSERT INTO andon.chain_jobs VALUES (job_id, its_chain) ON CONFLICT DO NOTHING;
    INSERT INTO andon.dropped_scopes SELECT scope, its_chain FROM unnest(scopes) AS scope ORDER BY 1 ON CONFLICT DO NOTHING;
    -- Each stop either comes first and is seen here, or comes after and sees these rows. A lock alone
    -- would not do for a stop at REPEATABLE READ.
    UPDATE andon.head SET one = true WHERE one;
    PERFORM andon._assert_permitted(scopes, since);
    RETURN andon._chain_scope(its_chain);
END $$;
SELECT andon._expose('andon.record_dropped_scopes(bigint, bigint, text[])', 'worker', pin_plans => true);

-- Stops the chains that have dropped a scope, for the stop of it that takes the next epoch after theirs.
-- An executor that has heard of that stop has then heard of these. The caller holds the head's lock.
CREATE OR REPLACE FUNCTION andon._stop_chains(dropped text, who text, above bigint DEFAULT 0) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    stand_ins text[] := ARRAY(SELECT andon._chain_scope(chain) FROM andon.dropped_scopes WHERE scope = dropped COLLATE "C");
    whole bigint := (SELECT greatest(epoch, above) FROM andon.head) + cardinality(stand_ins) + 1;
    stand_in text;
BEGIN
    FOREACH stand_in IN ARRAY stand_ins LOOP
        INSERT INTO andon.stops (epoch, id, scope, known, part_of)
        VALUES (andon._append('stop', stand_in, who, 'it inherited "' || dropped || '", so it is part of stop ' || whole,
                    above => above),
                gen_random_uuid(), stand_in, true, whole)
        RETURNING scope INTO STRICT stand_in;
    END LOOP;
END $$;
SELECT andon._pin_plans('andon._stop_chains(text, text, bigint)');

-- The epochs of a stop and of its parts.
CREATE OR REPLACE FUNCTION andon._with_parts(at_epoch bigint) RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT epoch FROM andon.stops WHERE part_of = at_epoch) || at_epoch;
END $$;
SELECT andon._pin_plans('andon._with_parts(bigint)');

-- A chain's dropped scopes go with its last job, unless a schedule has inherited them.
CREATE OR REPLACE FUNCTION andon._forget_chain(its_chain bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM andon.chain_jobs WHERE chain = its_chain) THEN
        DELETE FROM andon.dropped_scopes WHERE chain = its_chain
           AND NOT EXISTS (SELECT FROM andon.schedules WHERE andon._chain_scope(its_chain) = ANY (scopes));
    END IF;
END $$;
