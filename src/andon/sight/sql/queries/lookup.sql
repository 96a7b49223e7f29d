-- Finding tables by name, and those that could be mistaken for them.

-- name: resolve
SELECT to_regclass($1::text)::oid::bigint;

-- name: named
-- For names that to_regclass misses: spelled in mixed case, or in a schema closed to the role.
SELECT c.oid::bigint, format('%I.%I', nspname, relname),
    relname = $2::text AND (nspname = $1::text OR $1::text = '' AND pg_table_is_visible(c.oid))
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE lower(relname) = lower($2::text) AND relkind IN ('r', 'p', 'v', 'm', 'f');

-- name: tables_named
SELECT json_build_object(
    'oid', c.oid::bigint, 'bare_name', relname,
    'bare_schema', (SELECT nspname FROM pg_namespace WHERE oid = relnamespace),
    'bare_columns', ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0))::text
FROM pg_class c WHERE relname = ANY ($1::text[]::name[]) AND relkind IN ('r', 'p', 'v', 'm', 'f', 'S');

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
