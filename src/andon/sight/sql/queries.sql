-- Sight's statements. {{Braces}} take names and conditions, which cannot be parameters.

-- name: environment
SELECT current_user::text, session_user::text, current_database()::text, pg_is_in_recovery(),
    current_setting('transaction_read_only')::boolean, current_setting('transaction_isolation'),
    now()::text, extract(epoch FROM statement_timestamp() - now())::float8,
    current_setting('server_version_num')::int, current_setting('search_path'),
    current_schemas(false)::text, current_setting('session_replication_role'),
    current_setting('standard_conforming_strings')::boolean;

-- name: resolve
SELECT to_regclass($1::text)::oid::bigint;

-- name: named
-- For names that to_regclass misses: spelled in mixed case, or in a schema closed to the role.
SELECT c.oid::bigint, format('%I.%I', nspname, relname),
    relname = $2::text AND (nspname = $1::text OR $1::text = '' AND pg_table_is_visible(c.oid))
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE lower(relname) = lower($2::text) AND relkind IN ('r', 'p', 'v', 'm', 'f');

-- name: all_tables
-- With the columns of each that is locked. A partition, or a view that the role may write to, counts
-- only if the role has no other way to its rows.
WITH usable (oid) AS (
    SELECT oid FROM pg_class WHERE relkind IN ('r', 'p') AND oid >= 16384
        AND has_schema_privilege(relnamespace, 'USAGE') AND has_any_column_privilege(oid, 'update'))
SELECT c.oid::bigint, format('%I.%I', nspname, relname), relname::text,
    CASE WHEN c.oid IN (
        SELECT relation FROM pg_locks WHERE mode = 'AccessExclusiveLock'
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))
    THEN ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0) END,
    has_any_column_privilege(c.oid, 'select')
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE relpersistence <> 't' AND nspname NOT IN ('pg_catalog', 'information_schema') AND CASE
    WHEN relkind IN ('r', 'p') AND NOT relispartition THEN true
    WHEN relkind IN ('r', 'p') THEN
        c.oid IN (TABLE usable) AND pg_partition_root(c.oid)::oid NOT IN (TABLE usable)
    WHEN relkind = 'v' THEN
        has_schema_privilege(n.oid, 'USAGE')
        AND (has_any_column_privilege(c.oid, 'update') OR has_table_privilege(c.oid, 'delete'))
        AND (SELECT every(refobjid >= 16384 AND refobjid NOT IN (TABLE usable))
            FROM pg_rewrite w JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = w.oid
            WHERE ev_class = c.oid AND refclassid = 'pg_class'::regclass AND refobjid <> c.oid) END;

-- name: relations
SELECT json_build_object(
    'oid', c.oid::bigint, 'name', format('%I.%I', nspname, relname), 'alias', quote_ident(relname),
    'bare_schema', nspname, 'bare_name', relname, 'kind', relkind,
    'temporary', relpersistence = 't', 'partition', relispartition,
    'bare_owner', pg_get_userbyid(relowner), 'role', quote_ident(rolname), 'bare_role', rolname,
    'secured', relrowsecurity,
    'exemption', CASE
        WHEN rolsuper THEN 'superuser'
        WHEN rolbypassrls THEN 'BYPASSRLS'
        WHEN pg_has_role(r.oid, relowner, 'USAGE') AND NOT relforcerowsecurity THEN 'owner' END,
    'schema_usable', relpersistence = 't' OR has_schema_privilege(r.oid, n.oid, 'USAGE'),
    'granted', ARRAY(
        SELECT command FROM unnest(ARRAY['select', 'insert', 'update', 'delete']) command
        WHERE CASE command WHEN 'delete' THEN has_table_privilege(r.oid, c.oid, command)
            ELSE has_any_column_privilege(r.oid, c.oid, command) END),
    'granted_whole', ARRAY(
        SELECT command FROM unnest(ARRAY['select', 'insert', 'update', 'delete']) command
        WHERE has_table_privilege(r.oid, c.oid, command)),
    'columns', ARRAY(
        SELECT json_build_object(
            'name', quote_ident(attname), 'type', format_type(atttypid, -1),
            'category', typcategory,
            -- An inheriting table may lack the constraint, and since 18 it can be NOT VALID.
            'not_null', NOT EXISTS (
                SELECT FROM pg_attribute same
                WHERE same.attrelid = ANY (CASE relkind WHEN 'r' THEN family.oids ELSE ARRAY[c.oid] END)
                    AND same.attname = pg_attribute.attname
                    AND (NOT same.attnotnull OR EXISTS (
                        SELECT FROM pg_constraint
                        WHERE conrelid = same.attrelid AND contype = 'n' AND NOT convalidated
                            AND conkey = ARRAY[same.attnum]))),
            'own_collation', attcollation NOT IN (0, 100),
            'readable', has_column_privilege(r.oid, c.oid, attnum, 'select') IS TRUE,
            'writable', has_column_privilege(r.oid, c.oid, attnum, 'update') IS TRUE,
            'labels', CASE typcategory WHEN 'E' THEN ARRAY(
                SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder) END)
        FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
        WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
    'key', (
        SELECT quote_ident(attname) FROM pg_index
        JOIN pg_attribute ON attrelid = indrelid AND attnum = indkey[0]
        WHERE indrelid = c.oid AND indisprimary),
    'checks', CASE WHEN relchecks > 0 THEN (
        SELECT string_agg(pg_get_expr(conbin, conrelid), ' ')
        FROM pg_constraint WHERE conrelid = c.oid) END,
    'policies', ARRAY(
        SELECT json_build_object(
            'name', quote_ident(polname), 'permissive', polpermissive,
            'command', CASE polcmd WHEN 'r' THEN 'select' WHEN 'w' THEN 'update'
                WHEN 'd' THEN 'delete' WHEN 'a' THEN 'insert' ELSE 'all' END,
            'using', pg_get_expr(polqual, polrelid), 'check', pg_get_expr(polwithcheck, polrelid),
            'applies', EXISTS (
                SELECT FROM unnest(polroles) target
                WHERE CASE target WHEN 0 THEN true ELSE pg_has_role(r.oid, target, 'USAGE') END),
            'functions', CASE WHEN rolname = current_user THEN ARRAY[]::json[] ELSE ARRAY(
                SELECT json_build_object(
                    'name', quote_ident(proname), 'source', coalesce(pg_get_function_sqlbody(f.oid), prosrc),
                    'language', CASE WHEN prosqlbody IS NOT NULL THEN 'atomic'
                        ELSE (SELECT lanname FROM pg_language WHERE oid = prolang) END)
                FROM pg_depend JOIN pg_proc f ON f.oid = refobjid
                WHERE classid = 'pg_policy'::regclass AND objid = p.oid AND NOT prosecdef
                    AND refclassid = 'pg_proc'::regclass) END)
        FROM pg_policy p WHERE polrelid = c.oid ORDER BY polname),
    'all_triggers', ARRAY(
        SELECT json_build_object(
            'name', quote_ident(tgname), 'table', tgrelid::regclass::text,
            'timing', CASE WHEN tgtype & 64 > 0 THEN 'instead'
                WHEN tgtype & 3 = 3 THEN 'before' ELSE 'after' END,
            'commands', array_remove(ARRAY[CASE WHEN tgtype & 16 > 0 THEN 'update' END,
                CASE WHEN tgtype & 8 > 0 THEN 'delete' END,
                CASE WHEN tgtype & 4 > 0 THEN 'insert' END], NULL),
            'columns', ARRAY(
                SELECT quote_ident(attname) FROM pg_attribute
                WHERE attrelid = tgrelid AND attnum = ANY (tgattr)),
            'bounds', CASE WHEN tgrelid <> c.oid THEN pg_get_partition_constraintdef(tgrelid) END,
            'definition', (
                -- One that a partition inherits can be replaced only where it was made.
                WITH RECURSIVE line (oid, parent) AS (
                    SELECT t.oid, t.tgparentid
                    UNION ALL SELECT up.oid, up.tgparentid FROM line JOIN pg_trigger up ON up.oid = parent)
                SELECT pg_get_triggerdef(oid) FROM line WHERE parent = 0),
            'function', proname, 'source', prosrc,
            'bare_owner', pg_get_userbyid(proowner), 'settings', coalesce(proconfig, ARRAY[]::text[]),
            'transition_tables', ARRAY[tgoldtable, tgnewtable],
            'language', (SELECT lanname FROM pg_language WHERE oid = prolang), 'definer', prosecdef)
        FROM pg_trigger t JOIN pg_proc f ON f.oid = tgfoid
        -- In 14, the trigger that a partition inherits counts as internal.
        WHERE tgrelid = ANY (family.oids) AND (NOT tgisinternal OR tgparentid <> 0 AND tgconstraint = 0)
            AND tgtype & 28 > 0 AND tgenabled::text IN ('A', firing.mode) AND (tgparentid = 0 OR tgrelid = c.oid)
        ORDER BY tgname),
    'all_rules', ARRAY(
        SELECT json_build_object(
            'name', quote_ident(rulename), 'definition', pg_get_ruledef(oid),
            'command', CASE ev_type WHEN '2' THEN 'update' WHEN '3' THEN 'insert' ELSE 'delete' END)
        FROM pg_rewrite
        WHERE ev_class = c.oid AND is_instead AND ev_type <> '1'
            AND ev_enabled::text IN ('A', firing.mode)),
    'family', family.oids::bigint[],
    'partitioning', CASE relkind WHEN 'p' THEN (
        SELECT string_agg(pg_get_partkeydef(member), ' ') FROM unnest(family.oids) member) END,
    'large', (SELECT sum(relpages) > 1000 FROM pg_class WHERE oid = ANY (family.oids)),
    'foreign', EXISTS (SELECT FROM pg_foreign_table WHERE ftrelid = ANY (family.oids)),
    'definition', CASE relkind WHEN 'v' THEN pg_get_viewdef(c.oid) END,
    'invoker', coalesce((
        SELECT option_value::boolean FROM pg_options_to_table(reloptions)
        WHERE option_name = 'security_invoker'), false),
    'reads', CASE WHEN relkind IN ('v', 'm') THEN (
        SELECT json_object_agg(refobjid::regclass::text, refobjid::bigint)
        FROM pg_rewrite w JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = w.oid
        WHERE ev_class = c.oid AND ev_type = '1' AND refclassid = 'pg_class'::regclass
            AND refobjid <> c.oid) END,
    'groups', (
        SELECT json_object_agg(target, pg_has_role(r.oid, target, 'USAGE'))
        FROM pg_policy, unnest(polroles) target WHERE polrelid = c.oid AND target NOT IN (0, r.oid)),
    -- To gain its first trigger, rule or child changes the relation's own row.
    'stamps', json_strip_nulls(json_build_object(
        'class', c.xmin::text, 'columns', {columns},
        'policies', CASE WHEN relrowsecurity THEN {policies} END,
        'triggers', CASE WHEN relhastriggers OR relhassubclass THEN {triggers} END,
        'rules', CASE WHEN relhasrules THEN {rules} END,
        'children', CASE WHEN relhassubclass THEN {children} END))
)::text
FROM pg_class c
JOIN pg_namespace n ON n.oid = relnamespace
JOIN pg_roles r ON rolname = coalesce(nullif($2::text, '')::name, current_user)
CROSS JOIN (
    SELECT CASE current_setting('session_replication_role') WHEN 'replica' THEN 'R' ELSE 'O' END
) firing (mode)
CROSS JOIN LATERAL (
    WITH RECURSIVE member (oid) AS (
        SELECT c.oid UNION SELECT inhrelid FROM pg_inherits JOIN member ON inhparent = member.oid)
    SELECT array_agg(oid) FROM member
) family (oids)
-- The functions here read a newer catalog than the snapshot, and give NULL for what has gone.
WHERE c.oid = ANY ($1::bigint[]::oid[]) AND pg_table_is_visible(c.oid) IS NOT NULL
ORDER BY nspname, relname;

-- name: closed_columns
SELECT attname::text FROM pg_attribute
WHERE attrelid = $1::bigint::oid AND attname = ANY ($4::text[]::name[])
    AND NOT has_column_privilege($2::text::name, attrelid, attnum, $3::text);

-- name: column_words
-- Each column's default, and the constraints that may list its values.
SELECT quote_ident(attname), coalesce((
        SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE adrelid = attrelid AND adnum = attnum), ''),
    coalesce((
        SELECT string_agg(pg_get_expr(conbin, conrelid), ' ') FROM pg_constraint
        WHERE conrelid = attrelid AND conkey = ARRAY[attnum]), '')
FROM pg_attribute WHERE attrelid = $1::bigint::oid AND attnum > 0 AND NOT attisdropped;

-- name: unset
SELECT name FROM unnest($1::text[]) name WHERE current_setting(name, true) IS NULL;

-- name: stamp_class
-- Each stamp changes with any DDL on its part of a relation.
(SELECT xmin::text FROM pg_class WHERE oid = {oid});

-- name: stamp_columns
ARRAY(SELECT xmin FROM pg_attribute WHERE attrelid = {oid} AND attnum > 0 ORDER BY attnum)::text;

-- name: stamp_rows
ARRAY(SELECT xmin FROM {catalog} WHERE oid = ANY ('{{{oids}}}') ORDER BY oid)::text;

-- name: stamp_namesakes
ARRAY(SELECT concat(oid, ':', xmin) FROM pg_class WHERE relname IN ({names}) ORDER BY oid)::text;

-- name: stamp_policies
ARRAY(SELECT xmin FROM pg_policy WHERE polrelid = {oid})::text;

-- name: stamp_triggers
ARRAY(SELECT concat(t.xmin, ':', (SELECT xmin FROM pg_proc WHERE oid = tgfoid))
FROM pg_trigger t WHERE tgrelid = ANY ({family})
    AND (NOT tgisinternal OR tgparentid <> 0 AND tgconstraint = 0))::text;

-- name: stamp_rules
ARRAY(SELECT xmin FROM pg_rewrite WHERE ev_class = {oid})::text;

-- name: stamp_children
ARRAY(SELECT concat(inhrelid, ':', xmin) FROM pg_inherits WHERE inhparent = ANY ({family})
ORDER BY inhrelid)::text;

-- name: functions_named
SELECT oid::bigint FROM pg_proc WHERE proname = ANY ($1::text[]::name[]) AND oid >= 16384;

-- name: functions_mentioning
-- Andon's own workers prove their own sight.
SELECT oid::bigint FROM pg_proc
WHERE oid >= 16384 AND prorettype <> 'trigger'::regtype AND pronamespace::regnamespace::text <> 'andon'
    AND lower(CASE WHEN prosqlbody IS NULL THEN prosrc ELSE pg_get_function_sqlbody(oid) END)
        LIKE ANY (ARRAY(SELECT '%' || replace(word, chr(92), '_') || '%' FROM unnest($1::text[]) word));

-- name: functions
SELECT json_build_object(
    'oid', p.oid::bigint, 'name', format('%I.%I(%s)', nspname, proname, oidvectortypes(proargtypes)),
    'schema', quote_ident(nspname), 'bare_schema', nspname, 'bare_name', proname,
    'procedure', prokind = 'p', 'definer', prosecdef, 'bare_owner', pg_get_userbyid(proowner),
    'settings', coalesce(proconfig, ARRAY[]::text[]),
    'language', CASE WHEN prosqlbody IS NULL THEN lanname ELSE 'atomic' END,
    'printed_for', array_to_string(ARRAY(SELECT quote_ident(unnest(current_schemas(false)))), ','),
    'signature', format('(%s) RETURNS %s',
        pg_get_function_arguments(p.oid), coalesce(pg_get_function_result(p.oid), 'void')),
    'source', coalesce(pg_get_function_sqlbody(p.oid), prosrc),
    'fewest_arguments', pronargs - pronargdefaults,
    'most_arguments', CASE WHEN provariadic <> 0 OR prokind = 'p' THEN 1000 ELSE pronargs END,
    'schema_usable', has_schema_privilege(pronamespace, 'USAGE') IS TRUE,
    'granted', has_function_privilege(p.oid, 'EXECUTE') IS TRUE, 'stamp', p.xmin::text)::text
FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace JOIN pg_language l ON l.oid = prolang
WHERE p.oid = ANY ($1::bigint[]::oid[]) ORDER BY p.oid;

-- name: executable
SELECT oid::bigint FROM pg_proc WHERE oid = ANY ($1::bigint[]::oid[])
    AND has_function_privilege($2::text::name, oid, 'EXECUTE')
    AND has_schema_privilege($2::text::name, pronamespace, 'USAGE');

-- name: tables_named
SELECT json_build_object(
    'oid', c.oid::bigint, 'bare_name', relname,
    'bare_schema', (SELECT nspname FROM pg_namespace WHERE oid = relnamespace),
    'bare_columns', ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0))::text
FROM pg_class c WHERE relname = ANY ($1::text[]::name[]) AND relkind IN ('r', 'p', 'v', 'm', 'f', 'S');

-- name: filtered
(SELECT relrowsecurity AND (relforcerowsecurity OR NOT pg_has_role({role}, relowner, 'USAGE'))
    AND NOT (SELECT rolsuper OR rolbypassrls FROM pg_roles WHERE rolname = {role})
FROM pg_class own WHERE own.oid = {oid});

-- name: privileges
SELECT json_build_object(
    'oid', c.oid::bigint, 'name', format('%s.%I', relnamespace::regnamespace, relname),
    'schema', relnamespace::regnamespace, 'kind', relkind, 'stamp', c.xmin::text,
    'schema_usable', has_schema_privilege($2::text::name, relnamespace, 'USAGE'),
    'granted', ARRAY(
        SELECT command FROM unnest(ARRAY['select', 'insert', 'update', 'delete', 'usage']) command
        WHERE CASE command WHEN 'delete' THEN has_table_privilege($2::text::name, c.oid, command)
            WHEN 'usage' THEN CASE relkind WHEN 'S'
                THEN has_sequence_privilege($2::text::name, c.oid, 'USAGE, UPDATE') END
            ELSE has_any_column_privilege($2::text::name, c.oid, command) END),
    'all_columns', has_table_privilege($2::text::name, c.oid, 'insert')
        AND has_table_privilege($2::text::name, c.oid, 'update'),
    'may_have_triggers', relhasrules OR relhassubclass OR EXISTS (
        SELECT FROM pg_trigger WHERE tgrelid = c.oid AND (NOT tgisinternal OR tgparentid <> 0)),
    'secured', relrowsecurity, 'filtered', {filtered},
    'closed_sequences', (
        SELECT json_object_agg(
            (SELECT attname FROM pg_attribute WHERE attrelid = adrelid AND attnum = adnum),
            (pg_identify_object(refclassid, refobjid, 0)).identity)
        FROM pg_attrdef d JOIN pg_depend ON classid = 'pg_attrdef'::regclass AND objid = d.oid
        WHERE adrelid = c.oid AND refclassid = 'pg_class'::regclass
            AND CASE (SELECT relkind FROM pg_class WHERE oid = refobjid) WHEN 'S'
                THEN NOT has_sequence_privilege($2::text::name, refobjid, 'USAGE, UPDATE') END))::text
FROM pg_class c WHERE c.oid = ANY ($1::bigint[]::oid[]) AND pg_table_is_visible(c.oid) IS NOT NULL;

-- name: printed
-- Needs no privilege on the table. The WHERE refuses what a poll's would, such as an aggregate.
SELECT ({due}) AND true, ({only}) AND true
FROM json_populate_record(NULL::{type}, NULL) AS {alias}
WHERE ({due}) AND ({only}) OR true;

-- name: ranks
SELECT source, CASE WHEN value IS NOT NULL THEN dense_rank() OVER (ORDER BY value) END, value::text
FROM (SELECT * FROM ({values}) every (source, value) LIMIT {limit}) found;

-- name: same_name
-- Tables that may hold the jobs meant for relation $1, which was asked for by the name $2.
WITH own AS (SELECT * FROM pg_class WHERE oid = $1::bigint::oid)
SELECT c.oid::bigint, CASE WHEN on_path THEN 'shadowed' ELSE 'off_path' END
FROM own, pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace,
    LATERAL (SELECT nspname = ANY (current_schemas(false))) place (on_path)
WHERE c.relname = $2::text::name AND c.oid <> own.oid AND c.relkind IN ('r', 'p', 'v')
    AND (on_path OR nspname = 'public' AND own.relkind = 'r' AND pg_relation_size(own.oid) = 0);

-- name: copies
-- Free-standing tables with the same columns as $1 and a related name, and the name that $1's
-- primary key says it was made with.
SELECT c.oid::bigint, c.relname::text, c.relnamespace = own.relnamespace,
    (SELECT conname::text FROM pg_constraint WHERE conrelid = own.oid AND contype = 'p')
FROM pg_class own, pg_class c
WHERE own.oid = $1::bigint::oid AND c.oid <> own.oid AND c.relkind IN ('r', 'p')
    AND NOT c.relispartition AND c.relpersistence <> 't'
    AND (strpos(c.relname, own.relname) > 0 OR strpos(own.relname, c.relname) > 0)
    AND ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0
            AND NOT attisdropped)
        @> ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = own.oid AND attnum > 0
            AND NOT attisdropped);

-- name: later_commits
-- Goes through the transactions numbered since the snapshot, and fails on reaching the future.
SELECT FROM generate_series(0, 1000) later WHERE later = 1000 OR pg_xact_status(
    (pg_snapshot_xmax(pg_current_snapshot())::text::numeric + later)::text::xid8) = 'committed'
LIMIT 1;

-- name: commits_since_snapshot
SELECT FROM pg_snapshot_xip(pg_current_snapshot()) running
WHERE pg_xact_status(running) = 'committed';

-- name: prepared
SELECT quote_ident(name), statement, parameter_types::text[]
FROM pg_prepared_statements WHERE strpos(lower(statement), lower($1::text)) > 0 LIMIT 50;

-- name: index_predicates
SELECT pg_get_expr(indpred, indrelid) FROM pg_index JOIN pg_class c ON c.oid = indexrelid
WHERE indrelid = ANY ($1::bigint[]::oid[]) AND relname = ANY ($2::text[]) AND indpred IS NOT NULL;

-- name: pages
-- A table that has just been dropped has no size.
SELECT (coalesce(sum(pg_relation_size(member)), 0) / current_setting('block_size')::int)::bigint
FROM unnest($1::bigint[]::oid[]) member;

-- name: due_rows
SELECT {key}, {locker} FROM {target} WHERE {due} LIMIT {limit};

-- name: held_rows
-- One snapshot for both, so a row is missing from `free` only if it is locked or just taken.
WITH seen (key, locker) AS MATERIALIZED (
    SELECT {key}, {locker} FROM {target} WHERE ({due}) AND {among} LIMIT {limit}
), free (key) AS MATERIALIZED (
    SELECT {key} FROM {target} WHERE ({due}) AND {among} LIMIT {limit} FOR UPDATE SKIP LOCKED
)
SELECT key, locker FROM seen
WHERE key NOT IN (SELECT key FROM free) AND (SELECT count(*) FROM free) < {limit};

-- name: underlying
-- A relation with its partitions and what it is a view of. It waits for no lock on them.
WITH RECURSIVE member (oid) AS (
    SELECT $1::bigint::oid
    UNION SELECT below FROM member, LATERAL (
        SELECT inhrelid FROM pg_inherits WHERE inhparent = member.oid
        UNION SELECT refobjid FROM pg_rewrite w
        JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = w.oid
        WHERE ev_class = member.oid AND refclassid = 'pg_class'::regclass) found (below))
SELECT oid::bigint FROM member;

-- name: holders
SELECT held.pid, held.virtualtransaction, prepared.gid, activity.usename::text, activity.state,
    bool_or(held.mode = 'RowExclusiveLock'),
    coalesce(bool_or(own.transactionid::text = ANY ($3::text[])), false)
FROM pg_locks held
LEFT JOIN pg_locks own
    ON own.virtualtransaction = held.virtualtransaction AND own.locktype = 'transactionid'
LEFT JOIN pg_prepared_xacts prepared ON prepared.transaction = own.transactionid
LEFT JOIN pg_stat_activity activity ON activity.pid = held.pid
WHERE held.relation = ANY ($1::bigint[]::oid[]) AND held.mode = ANY ($2::text[])
    AND held.database = (SELECT oid FROM pg_database WHERE datname = current_database())
    AND held.pid IS DISTINCT FROM pg_backend_pid() AND held.granted
GROUP BY 1, 2, 3, 4, 5;

-- name: statuses
SELECT DISTINCT status::text FROM (
    (SELECT {status} FROM {target} LIMIT {limit})
    UNION ALL (SELECT {status} FROM {target} {newest} LIMIT {recent})
) sample (status) LIMIT 200;

-- name: past_writes
SELECT sum(pg_stat_get_tuples_updated(member))::bigint, sum(pg_stat_get_tuples_deleted(member))::bigint
FROM unnest($1::bigint[]::oid[]) member;

-- name: request_claims
SELECT concat(current_setting('request.jwt.claims', true), current_setting('request.jwt.claim.role', true));

-- name: role_settings
-- What a login as this role would be given, which SET ROLE leaves out.
SELECT setting FROM pg_db_role_setting, unnest(setconfig) setting
WHERE setrole = (SELECT oid FROM pg_roles WHERE rolname = $1::text)
    AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
    AND setting ~ '^(search_path|row_security|default_transaction_read_only|[^=]+[.][^=]+)='
ORDER BY setdatabase;

-- name: role
SELECT rolname::text FROM pg_roles WHERE rolname IN ($1::text, lower($1::text))
ORDER BY rolname = $1::text DESC LIMIT 1;
