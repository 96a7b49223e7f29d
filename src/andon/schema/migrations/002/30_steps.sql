-- A job's journal: its steps, and the jobs that it enqueued. `position` orders both by when they
-- began. It is the attempt times 2^32, plus a count within the attempt.
ALTER TABLE andon.steps
    -- step; reply or tool, for a durable call; or a wait: sleep, signal, children or approval.
    ADD kind text NOT NULL DEFAULT 'step',
    ADD position bigint NOT NULL DEFAULT 0,
    -- What it emitted, one line of JSON each, to be emitted again when it is replayed.
    ADD events text,
    -- Checksums of the code that called it, and of the item of a list that it was for. See call_sites.py.
    ADD site integer,
    ADD item integer,
    -- A later attempt went by without coming to it, so the code has probably changed.
    ADD skipped boolean NOT NULL DEFAULT false;

CREATE TABLE andon.enqueues (
    job bigint,
    position bigint,
    -- Its own child, or a job that it found by a unique key.
    child bigint NOT NULL,
    -- The latest attempt that made or committed this enqueue.
    attempt integer NOT NULL,
    -- The job's failures at that time, or -1 if a retry by hand has found the child ended badly.
    failures integer NOT NULL,
    -- Whether `wait_for_children` covers it.
    awaited boolean NOT NULL,
    -- The enclosing step, or ''. Version 1 did not store it, so its enqueues have NULL.
    step text COLLATE "C",
    -- Of the step, the task, the scopes and the arguments.
    digest text NOT NULL,
    PRIMARY KEY (job, position)
);
CREATE INDEX enqueues_by_child ON andon.enqueues (child);

-- The run of each job that has a parent: the id of its first ancestor.
CREATE TABLE andon.lineage (job bigint PRIMARY KEY, run bigint NOT NULL);
CREATE INDEX lineage_by_run ON andon.lineage (run);

-- Live output, a row for each batch. Every attempt but the first takes one offset for its reset,
-- which is not stored: an offset that no row covers is a reset.
CREATE TABLE andon.events (
    job bigint,
    -- The offset of its last event.
    last bigint,
    attempt integer NOT NULL,
    -- How many events the attempt has emitted, these included.
    total integer NOT NULL,
    -- One line of JSON each.
    lines text NOT NULL,
    PRIMARY KEY (job, last)
) WITH (autovacuum_vacuum_scale_factor = 0.05);

-- The workers whose release of the job's task lacks a parameter for one of its arguments, and what the
-- latest of them said.
ALTER TABLE andon.jobs ADD unfit_for uuid[], ADD why_unfit text;

UPDATE andon.steps SET kind = substring(name FROM '(?:^| > )[(](sleep|signal|children|approval)[ )][^>]*$')
WHERE name ~ '(^| > )[(](sleep|signal|children|approval)[ )][^>]*$';

WITH every_job AS NOT MATERIALIZED (
    SELECT id, parent, task, scopes, arguments, enqueued_at, failures, false AS done FROM andon.jobs
    UNION ALL
    SELECT id, parent, task, scopes, arguments, enqueued_at, failures, state = 'done' FROM andon.history
), children AS (
    SELECT child.parent, child.id, child.enqueued_at, elder.failures, left(encode(sha256(convert_to(concat_ws(E'\n',
        child.task, array_to_string(coalesce(child.scopes, '{}'), ' '),
        coalesce(nullif(child.arguments, ''), (SELECT arguments FROM andon.payloads WHERE job = child.id))
    ), 'UTF8')), 'hex'), 32) AS digest
    FROM every_job AS child JOIN every_job AS elder ON elder.id = child.parent
    WHERE child.parent IS NOT NULL AND (NOT elder.done OR EXISTS (SELECT FROM andon.steps WHERE job = elder.id))
), entries AS (
    SELECT *, row_number() OVER (PARTITION BY job ORDER BY at, child) AS position FROM (
        SELECT job, at, name, NULL::bigint, NULL::integer, NULL FROM andon.steps
        UNION ALL
        SELECT parent, enqueued_at, NULL, id, failures, digest FROM children
    ) AS entry (job, at, name, child, failures, digest)
), numbered AS (
    UPDATE andon.steps SET position = entries.position FROM entries
    WHERE (steps.job, steps.name) = (entries.job, entries.name)
)
INSERT INTO andon.enqueues (job, position, child, attempt, failures, awaited, digest)
SELECT job, position, child, 0, failures, true, digest FROM entries WHERE child IS NOT NULL;

WITH RECURSIVE links AS NOT MATERIALIZED (
    SELECT id, parent FROM andon.jobs WHERE parent IS NOT NULL
    UNION ALL
    SELECT id, parent FROM andon.history WHERE parent IS NOT NULL
), family (job, run) AS (
    SELECT id, parent FROM links WHERE NOT EXISTS (SELECT FROM links AS above WHERE above.id = links.parent)
    UNION ALL
    -- OFFSET keeps it a look-up by index. A join would read every link for each generation.
    SELECT child.id, run FROM family, LATERAL (SELECT id FROM links WHERE parent = family.job OFFSET 0) AS child
)
INSERT INTO andon.lineage SELECT * FROM family;

DROP FUNCTION IF EXISTS andon.read_step(bigint, text), andon.save_step(bigint, integer, text, text),
    andon.read_children(bigint), andon.wait(bigint, integer, text, text, text, double precision, text),
    andon._pick(text[], text[], jsonb, jsonb, integer, boolean, integer),
    andon._admit(text[], text[], jsonb, boolean, integer, text);
