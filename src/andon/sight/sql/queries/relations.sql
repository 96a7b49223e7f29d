-- What the catalogs say of a table or view, and of a role's privileges on it.

-- name: relations
SELECT json_build_object(
    'oid', c.oid::bigint, 'name', format('%I.%I', nspname, relname), 'alias', quote_ident(relname),
    'bare_schema', nspname, 'bare_name', relname, 'kind', relkind,
    'temporary', relpersistence = 't',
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

-- name: index_predicates
SELECT pg_get_expr(indpred, indrelid) FROM pg_index JOIN pg_class c ON c.oid = indexrelid
WHERE indrelid = ANY ($1::bigint[]::oid[]) AND relname = ANY ($2::text[]) AND indpred IS NOT NULL;
