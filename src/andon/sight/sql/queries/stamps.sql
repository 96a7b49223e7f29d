-- Expressions whose values change with any DDL on their part of a relation. The cached check compares them.

-- name: stamp_class
(SELECT xmin::text FROM pg_class WHERE oid = {oid});

-- name: stamp_columns
ARRAY(SELECT xmin FROM pg_attribute WHERE attrelid = {oid} AND attnum > 0 ORDER BY attnum)::text;

-- name: stamp_rows
ARRAY(SELECT xmin FROM {catalog} WHERE oid = ANY ('{{{oids}}}') ORDER BY oid)::text;

-- name: stamp_names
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
