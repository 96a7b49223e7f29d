-- Producers in SQL may go on during the upgrade. If it took its locks as it came to need them, it would
-- deadlock with one that takes them in another order. So it takes them all now, and gives way: when one
-- is busy, it lets go of the rest, and begins again with that one.
DO $$
DECLARE
    relations regclass[] := ARRAY(
        SELECT oid FROM pg_class WHERE relnamespace = 'andon'::regnamespace AND relkind IN ('r', 'v') ORDER BY oid);
    callers_timeout text := current_setting('lock_timeout');
    relation regclass;
    holds_nothing boolean;
    last_wait_at timestamptz;
BEGIN
    FOR try IN 1..100 LOOP
        -- Whoever queues behind these locks looks for a deadlock after this long, and must find none.
        last_wait_at := clock_timestamp() + current_setting('deadlock_timeout')::interval / 2;
        BEGIN
            FOREACH relation IN ARRAY relations LOOP
                -- Locking a view takes several locks, as it covers the view's tables.
                SELECT relation = relations[1] AND relkind = 'r' INTO holds_nothing FROM pg_class WHERE oid = relation;
                PERFORM set_config('lock_timeout', CASE WHEN holds_nothing THEN callers_timeout ELSE '50ms' END, true);
                EXECUTE 'LOCK ' || relation || CASE WHEN clock_timestamp() > last_wait_at THEN ' NOWAIT' ELSE '' END;
            END LOOP;
            PERFORM set_config('lock_timeout', callers_timeout, true);
            RETURN;
        EXCEPTION WHEN lock_not_available THEN
            IF holds_nothing THEN
                RAISE;
            END IF;
            relations := relation || array_remove(relations, relation);
        END;
    END LOOP;
    RAISE object_not_in_prerequisite_state USING MESSAGE =
        'nothing was changed, because other transactions never left schema andon free. Pause the producers, and then migrate again';
END $$;

-- The routines that each kind of role needs. `migrate` writes it anew, and `andon grant` reads it.
CREATE TABLE andon.routines (signature text PRIMARY KEY, kinds text[] NOT NULL);

-- Version 1 kept this in comments, which a dump may have dropped. It tells `migrate` what kind each role is.
INSERT INTO andon.routines
SELECT 'andon.' || unnest(signatures), kinds::text[] FROM (VALUES
    ('{operator}', ARRAY[
        'approve(bigint, boolean, text, text, text, text)',
        'change_limit(text, integer, integer, double precision)',
        'create_token(text, text, text, double precision, boolean)', 'requeue(bigint, bigint[])',
        'requeue_stopped(bigint)', 'resume(text, bigint, text, text)', 'retention(interval)', 'retry(bigint[])',
        'revoke_token(text)', 'set_limit(text, integer, integer, interval)']),
    ('{operator,viewer}', ARRAY[
        'check_token(text)', 'count_approvals(integer)', 'job_circumstances(bigint)', 'list_tokens()',
        'pending_approvals(bigint, integer)', 'read_limits()', 'read_throughput(integer, integer)',
        'search_jobs(jsonb, bigint, integer)', 'would_cancel(bigint[])', 'would_retry(bigint[])']),
    ('{producer,worker,operator}', ARRAY[
        'cancel(bigint[])', 'declared_tasks()',
        'enqueue(text, jsonb, text, integer, interval, timestamptz, text, text[])',
        'enqueue_lines(text, text, text, text[], integer, double precision, timestamptz, text, bigint, text)',
        'enqueue_many(text, jsonb[], text, integer, interval, timestamptz, text[])',
        'fence(text[], bigint, bigint, integer, uuid)', 'read_children(bigint)', 'signal(bigint, text, jsonb)',
        'signal_text(bigint, text, text)']),
    ('{producer,worker,operator,viewer}', ARRAY[
        'blindness()', 'epoch()', 'read_committed()', 'read_job(bigint)', 'read_result(bigint)',
        'summarize_jobs(bigint[])', 'version()']),
    ('{worker}', ARRAY[
        'begin_action(uuid, text, text, text[], bigint, text, bigint)', 'canary(uuid)', 'check_in(uuid, jsonb)',
        'end_action(uuid, text)',
        'exchange(uuid, bigint[], integer[], text, jsonb, integer, uuid, text[], text[], jsonb, text, json, text)',
        'finish_and_claim(uuid, bigint[], integer[], text, jsonb, integer, uuid, text[], text[], jsonb, text)',
        'jobs_of(uuid)', 'meddlers()', 'note_scopes(text[])', 'prune(bigint)', 'read_grant(uuid, bigint, uuid)',
        'read_payloads(bigint[])', 'read_step(bigint, text)', 'record_renewal(jsonb)',
        'register_worker(uuid, text[], jsonb, text[], integer)', 'renew(jsonb, json)', 'rescue(uuid, bigint)',
        'rescue_jobs(uuid, bigint, integer)', 'residue(text[], text[])', 'save_progress(bigint, integer, text)',
        'save_step(bigint, integer, text, text)', 'sign_off(uuid, jsonb)', 'sweep(text[])',
        'tick(text, timestamptz, text, text, text, text[], integer)', 'tidy()',
        'wait(bigint, integer, text, text, text, double precision, text)']),
    ('{worker,operator}', ARRAY[
        'announce()', 'echo()', 'mark_expired(jsonb)', 'note_receipt(bigint, uuid, jsonb, uuid[])',
        'recover(jsonb, text)', 'silent_leases()', 'stop(text, text, text, text)']),
    ('{worker,operator,viewer}', ARRAY[
        'actions_around(bigint, interval)', 'awaited(bigint)', 'backlog(text, boolean)', 'knows_scope(text)',
        'list_scopes()', 'queue_status()', 'read_log(text, integer, bigint)', 'read_receipt(bigint)',
        'stop_status()', 'unserved()', 'vacuum_holder()'])
) AS version_1 (kinds, signatures);

DO $$
DECLARE
    routine regprocedure;
BEGIN
    FOR routine IN
        SELECT oid FROM pg_proc
        WHERE pronamespace = 'andon'::regnamespace AND starts_with(obj_description(oid, 'pg_proc'), 'for: ')
    LOOP
        EXECUTE 'COMMENT ON ROUTINE ' || routine || ' IS NULL';
    END LOOP;
END $$;

DROP FUNCTION IF EXISTS andon._expose(regproc, text), andon._pin_plans(regproc), andon.meddlers(),
    andon.residue(text[], text[]);
