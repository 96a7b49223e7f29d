-- Having PostgreSQL print a condition, and put the values in it in order.

-- name: printed
-- Needs no privilege on the table. The WHERE refuses what a poll's would, such as an aggregate.
SELECT ({due}) AND true, ({only}) AND true
FROM json_populate_record(NULL::{type}, NULL) AS {alias}
WHERE ({due}) AND ({only}) OR true;

-- name: ranks
SELECT source, CASE WHEN value IS NOT NULL THEN dense_rank() OVER (ORDER BY value) END, value::text
FROM (SELECT * FROM ({values}) every (source, value) LIMIT {limit}) found;
