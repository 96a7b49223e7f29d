-- The jobs themselves: which are due, who has locked them, and how many there are.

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

-- name: pages
-- A table that has just been dropped has no size.
SELECT (coalesce(sum(pg_relation_size(member)), 0) / current_setting('block_size')::int)::bigint
FROM unnest($1::bigint[]::oid[]) member;

-- name: past_writes
SELECT sum(pg_stat_get_tuples_updated(member))::bigint, sum(pg_stat_get_tuples_deleted(member))::bigint
FROM unnest($1::bigint[]::oid[]) member;
