-- The user's functions, and who may call them.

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
