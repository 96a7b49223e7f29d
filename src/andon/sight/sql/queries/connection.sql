-- The connection: its role, settings, snapshot and prepared statements.

-- name: environment
SELECT current_user::text, session_user::text, current_database()::text, pg_is_in_recovery(),
    current_setting('transaction_read_only')::boolean, current_setting('transaction_isolation'),
    now()::text, extract(epoch FROM statement_timestamp() - now())::float8,
    current_setting('server_version_num')::int, current_setting('search_path'),
    current_schemas(false)::text, current_setting('session_replication_role'),
    current_setting('standard_conforming_strings')::boolean;

-- name: role
SELECT rolname::text FROM pg_roles WHERE rolname IN ($1::text, lower($1::text))
ORDER BY rolname = $1::text DESC LIMIT 1;

-- name: role_settings
-- What a login as this role would be given, which SET ROLE leaves out.
SELECT setting FROM pg_db_role_setting, unnest(setconfig) setting
WHERE setrole = (SELECT oid FROM pg_roles WHERE rolname = $1::text)
    AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
    AND setting ~ '^(search_path|row_security|default_transaction_read_only|[^=]+[.][^=]+)='
ORDER BY setdatabase;

-- name: request_claims
SELECT concat(current_setting('request.jwt.claims', true), current_setting('request.jwt.claim.role', true));

-- name: unset
SELECT name FROM unnest($1::text[]) name WHERE current_setting(name, true) IS NULL;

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
