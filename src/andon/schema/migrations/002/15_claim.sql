-- The claim's functions have new parameters.
DROP FUNCTION IF EXISTS andon.finish_and_claim(uuid, bigint[], integer[], text, jsonb, integer, uuid, text[], text[], jsonb, text);
DROP PROCEDURE IF EXISTS andon.exchange(uuid, bigint[], integer[], text, jsonb, integer, uuid, text[], text[], jsonb, text, json, text);
DROP FUNCTION IF EXISTS andon._running_by_scope();

-- It is now `_notify_workers`.
DROP FUNCTION IF EXISTS andon._ring(text);

-- Every job's row is written a second time, by its claim. With room for that on the same page, neither the
-- table nor its primary key has to grow or split a page then.
ALTER TABLE andon.jobs SET (fillfactor = 45);
ALTER INDEX andon.jobs_pkey SET (fillfactor = 45);
