-- Stops and resumes.

CREATE OR REPLACE FUNCTION andon._keep_log() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION 'andon.log is append-only';
END $$;
-- Replacing the trigger would lock the log, and so hold up a stop.
DO $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = 'andon.log'::regclass AND tgname = 'append_only') THEN
        CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON andon.log
        FOR EACH STATEMENT EXECUTE FUNCTION andon._keep_log();
    END IF;
END $$;

CREATE OR REPLACE FUNCTION andon._scope(given text) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    scope text := andon._fold(given);
BEGIN
    IF scope IS NULL OR length(scope) NOT BETWEEN 1 AND 256 THEN
        PERFORM andon._refuse('a scope needs 1 to 256 characters, such as agent:aria');
    ELSIF scope ~ E'[\\x01-\\x1f\\x7f-\\x9f]' THEN
        PERFORM andon._refuse('a scope cannot hold control characters');
    ELSIF right(scope, 1) = '*' THEN
        PERFORM andon._refuse('scopes match exactly, so "' || scope
            || '" is no wildcard. The scope of all work is "all"');
    END IF;
    RETURN scope;
END $$;

-- Whether a stop is in force on any of these scopes.
CREATE OR REPLACE FUNCTION andon._any_stopped(scopes text[]) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM andon.stops WHERE scope = ANY (scopes COLLATE "C") AND lifted IS NULL);
END $$;
SELECT andon._pin_plans('andon._any_stopped(text[])');

CREATE OR REPLACE FUNCTION andon._lock_head() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- A caller that froze inside its transaction would hold back every later stop.
    PERFORM set_config('idle_in_transaction_session_timeout', '1s', true), andon._commit_locally();
    PERFORM FROM andon.head FOR UPDATE;
END $$;

-- Takes the next epoch above `above`. The caller holds the head's lock.
-- A new stop's entry gets a hash for its id, so that an executor which knows the entry before it can
-- check an announcement. `Announcement.follows` in lease.py computes the same.
CREATE OR REPLACE FUNCTION andon._append(
    kind text, scope text, who text, reason text,
    lifts bigint DEFAULT NULL, continues uuid DEFAULT NULL, above bigint DEFAULT 0, new_stop uuid DEFAULT NULL
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    entry andon.log;
BEGIN
    INSERT INTO andon.log (epoch, id, kind, scope, lifts, continues, who, reason)
    SELECT next_epoch, coalesce(left(encode(digest, 'hex'), 32)::uuid, gen_random_uuid()), kind, scope, lifts, continues,
           coalesce(nullif(left(who, 256), ''), session_user), left(coalesce(reason, ''), 10000)
    FROM andon.head, LATERAL (SELECT greatest(head.epoch, above) + 1) AS following (next_epoch),
        sha256(convert_to(head.id || ' ' || next_epoch || ' ' || new_stop || ' ' || scope, 'UTF8')) AS digest
    RETURNING * INTO STRICT entry;
    UPDATE andon.head SET
        epoch = entry.epoch,
        id = entry.id,
        stops_in_force = stops_in_force + CASE entry.kind WHEN 'stop' THEN 1 WHEN 'resume' THEN -1 ELSE 0 END
    WHERE one
    -- STRICT, so that a trigger that swallows a write cannot pass for success.
    RETURNING epoch INTO STRICT entry.epoch;
    RETURN entry.epoch;
END $$;

-- Records a stop and returns its epoch. The same key is the same stop.
CREATE OR REPLACE FUNCTION andon.stop(
    scope text, reason text DEFAULT '', key text DEFAULT NULL, who text DEFAULT NULL
) RETURNS bigint LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    recorded andon.stops;
BEGIN
    scope := andon._scope(scope);
    key := nullif(btrim(key), '');
    IF length(key) > 256 THEN
        PERFORM andon._refuse('a key has at most 256 characters');
    END IF;
    PERFORM andon._lock_head();
    SELECT * INTO recorded FROM andon.stops WHERE stops.key = key;
    IF NOT FOUND THEN
        PERFORM andon._stop_chains(scope, who);
        recorded.id := gen_random_uuid();
        INSERT INTO andon.stops (epoch, id, scope, key)
        VALUES (andon._append('stop', scope, who, reason, new_stop => recorded.id), recorded.id, scope, key)
        RETURNING * INTO STRICT recorded;
    ELSIF recorded.scope <> scope THEN
        PERFORM andon._refuse('nothing was stopped: key "' || key || '" belongs to stop '
            || recorded.epoch || ' of "' || recorded.scope || '". Use another key');
    END IF;
    RETURN recorded.epoch;
END $$;
SELECT andon._expose('andon.stop(text, text, text, text)', 'worker operator');

-- Lifts one stop and returns the resume's epoch. Lifting it again changes nothing.
CREATE OR REPLACE FUNCTION andon.resume(
    scope text, epoch bigint, reason text DEFAULT '', who text DEFAULT NULL
) RETURNS bigint LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    recorded andon.stops;
BEGIN
    scope := andon._scope(scope);
    PERFORM andon._lock_head();
    SELECT * INTO recorded FROM andon.stops WHERE stops.epoch = epoch AND stops.scope = scope;
    IF NOT FOUND THEN
        PERFORM andon._missing('"' || scope || '" has no stop at epoch '
            || coalesce(epoch::text, 'NULL') || '. `andon status` lists the stops in force');
    ELSIF recorded.lifted IS NULL THEN
        PERFORM andon.resume(part.scope, part.epoch, reason, who) FROM andon.stops AS part WHERE part_of = epoch;
        recorded.lifted := andon._append('resume', scope, who, reason, epoch);
        UPDATE andon.stops SET lifted = recorded.lifted WHERE stops.epoch = epoch
        RETURNING * INTO STRICT recorded;
    END IF;
    RETURN recorded.lifted;
END $$;
SELECT andon._expose('andon.resume(text, bigint, text, text)', 'operator');

-- It reads only what `stop` writes, so it answers whenever a stop can be made.
CREATE OR REPLACE FUNCTION andon.is_lifted(at_epoch bigint) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (SELECT FROM andon.stops WHERE epoch = at_epoch AND lifted IS NOT NULL)
$$;
SELECT andon._expose('andon.is_lifted(bigint)', 'worker operator');

-- Any role may listen on any channel, and scopes are not every role's to read. So the channel is named
-- after the installation's random id, which only executors are told.
CREATE OR REPLACE FUNCTION andon._channel(installation uuid) RETURNS text LANGUAGE sql IMMUTABLE
RETURN 'andon_' || installation::text;

-- For the session that renews an executor's grant, and is used for nothing else.
CREATE OR REPLACE FUNCTION andon.listen_for_stops() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    channel text;
BEGIN
    SELECT andon._channel(installation) INTO STRICT channel FROM andon.head;
    EXECUTE 'LISTEN ' || quote_ident(channel);
    -- Or the answers to its first five stops would each be planned anew.
    PERFORM set_config('plan_cache_mode', 'force_generic_plan', false);
END $$;
SELECT andon._expose('andon.listen_for_stops()', 'worker');

-- Tells the executors of the latest log entry. Call it after the stop has committed, never before:
-- NOTIFY commits under a lock of the whole cluster, which some other commit may be sitting on.
CREATE OR REPLACE FUNCTION andon.announce() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('lock_timeout', '100ms', true);
    PERFORM pg_notify(andon._channel(installation), json_build_object('head', head.id, 'stop', (
        SELECT json_build_object('epoch', epoch, 'id', id, 'scope', scope) FROM andon.stops WHERE epoch = head.epoch))::text)
    FROM andon.head;
END $$;
SELECT andon._expose('andon.announce()', 'worker operator');

CREATE OR REPLACE FUNCTION andon._in_log(at_epoch bigint, entry uuid) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF at_epoch = 0 THEN
        PERFORM FROM andon.head WHERE installation = entry;
    ELSE
        PERFORM FROM andon.log WHERE epoch = at_epoch AND id = entry;
    END IF;
    RETURN FOUND;
END $$;

-- Takes what an executor remembers. If the log lacks it, the database has gone back in time: the
-- stops without a trace are recorded again, and the epoch moves above the executor's.
-- Returns the epoch from which grants can be trusted, and the stops recorded by this call.
CREATE OR REPLACE FUNCTION andon.recover(memory jsonb, who text) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    highest bigint := memory ->> 'epoch';
    entry uuid := memory ->> 'head';
    mended bigint;
    lost record;
    found_again jsonb := '[]';
BEGIN
    IF andon._in_log(highest, entry) THEN
        RETURN json_build_object('epoch', 0, 'stops', found_again);
    END IF;
    PERFORM andon._lock_head();
    mended := (SELECT epoch FROM andon.log WHERE continues = entry);
    IF mended IS NULL THEN
        IF highest > (SELECT epoch FROM andon.head) + 100000000 THEN
            PERFORM andon._refuse('epoch ' || highest || ' is too far ahead to be believed');
        END IF;
        FOR lost IN
            SELECT * FROM jsonb_to_recordset(memory -> 'stops') AS stop (epoch bigint, id uuid, scope text)
            WHERE NOT EXISTS (SELECT FROM andon.stops WHERE stops.id = stop.id) ORDER BY epoch
        LOOP
            lost.scope := andon._scope(lost.scope);
            PERFORM andon._stop_chains(lost.scope, who, highest);
            lost.epoch := andon._append('stop', lost.scope, who,
                'recovered: the database lost stop ' || lost.epoch, above => highest);
            INSERT INTO andon.stops (epoch, id, scope) VALUES (lost.epoch, lost.id, lost.scope);
            -- An executor remembers a stop's parts as stops like any other, just before it.
            UPDATE andon.stops SET part_of = lost.epoch WHERE part_of IS NULL AND epoch IN (
                SELECT max(earlier.epoch) FROM andon.stops AS part
                JOIN jsonb_to_recordset(found_again) AS earlier (epoch bigint, scope text) USING (scope)
                WHERE part.part_of = lost.epoch GROUP BY scope);
            found_again := found_again || to_jsonb(lost);
        END LOOP;
        mended := andon._append('recovery', NULL, who,
            'the database went back in time: an executor had seen epoch ' || highest,
            continues => entry, above => highest);
    END IF;
    RETURN json_build_object('epoch', mended, 'stops', found_again);
END $$;
SELECT andon._expose('andon.recover(jsonb, text)', 'worker operator');

-- Raises unless a permit with these scopes, begun at this epoch, is still good.
CREATE OR REPLACE FUNCTION andon._assert_permitted(scopes text[], since bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    revoker andon.stops;
BEGIN
    SELECT * INTO revoker FROM (
        SELECT * FROM andon.stops WHERE scope = ANY (scopes) AND lifted IS NULL
        UNION ALL
        SELECT * FROM andon.stops WHERE scope = ANY (scopes) AND epoch > since
    ) AS revokers LIMIT 1;
    IF FOUND THEN
        RAISE EXCEPTION USING ERRCODE = 'AN001',
            MESSAGE = '"' || revoker.scope || '" was stopped at epoch ' || revoker.epoch,
            DETAIL = revoker.epoch || ' ' || revoker.scope;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION andon.read_log(of_scope text DEFAULT NULL, newest integer DEFAULT 100, before bigint DEFAULT NULL)
RETURNS json LANGUAGE sql STABLE AS $$
    SELECT coalesce(json_agg(entry), '[]') FROM (
        SELECT epoch, kind, scope, lifts, who, role, reason, at FROM andon.log
        WHERE (of_scope IS NULL OR scope = andon._scope(of_scope)) AND (before IS NULL OR epoch < before)
        ORDER BY epoch DESC LIMIT newest
    ) AS entry
$$;
SELECT andon._expose('andon.read_log(text, integer, bigint)', 'worker operator viewer');
