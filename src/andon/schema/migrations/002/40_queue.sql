-- With the stopped scopes in the head's row, each stop had to write all the others again.
ALTER TABLE andon.head ADD stops_in_force integer NOT NULL DEFAULT 0;
UPDATE andon.head SET stops_in_force = (SELECT count(*) FROM andon.stops WHERE lifted IS NULL) WHERE one;
DROP FUNCTION IF EXISTS andon._hindered(text, andon._rules, integer);
DROP VIEW IF EXISTS andon._rules;
ALTER TABLE andon.head DROP stopped;

-- The stopped scopes as of one log entry, as the keys of an object, for the claim to test each job against.
CREATE TABLE andon.stop_cache (
    one boolean PRIMARY KEY DEFAULT true CHECK (one),
    head uuid NOT NULL,
    built_at timestamptz NOT NULL,
    scopes jsonb NOT NULL
);

-- For a job whose parent has been deleted, its nearest ancestor that was not, or else the first of its line.
CREATE TABLE andon.ancestry (job bigint PRIMARY KEY, ancestor bigint NOT NULL);
CREATE INDEX ancestry_by_ancestor ON andon.ancestry (ancestor);

-- The scopes that a chain of jobs has inherited and no longer carries. `chain` is the job that first dropped any.
CREATE TABLE andon.dropped_scopes (scope text COLLATE "C", chain bigint, PRIMARY KEY (scope, chain));
CREATE INDEX dropped_scopes_by_chain ON andon.dropped_scopes (chain);
-- That job, and all that come from it, detached or not.
CREATE TABLE andon.chain_jobs (job bigint PRIMARY KEY, chain bigint NOT NULL);
CREATE INDEX chain_jobs_by_chain ON andon.chain_jobs (chain);
-- For the stop of a chain, the stop of the dropped scope that called for it.
ALTER TABLE andon.stops ADD part_of bigint;
CREATE INDEX stops_by_whole ON andon.stops (part_of) WHERE part_of IS NOT NULL;

-- Version 1 took a retention so long that no time could be that far back.
UPDATE andon.settings SET retention = '1000 years' WHERE retention > '1000 years';
-- And a time to run at that Python could not read back.
UPDATE andon.jobs SET run_at = least(greatest(run_at, '1000-01-01Z'), '9000-01-01Z')
WHERE isfinite(run_at) AND run_at NOT BETWEEN '1000-01-01Z' AND '9000-01-01Z';

-- A timeout in seconds that takes the place of the task's, where 0 is none. And when to give up on
-- a job that has not yet started, which is cleared when an attempt that began ends.
ALTER TABLE andon.jobs ADD timeout double precision, ADD expires_at timestamptz;
ALTER TABLE andon.history ADD timeout double precision;
CREATE INDEX jobs_to_expire ON andon.jobs (expires_at) WHERE expires_at IS NOT NULL;
DROP FUNCTION IF EXISTS
    andon.enqueue_lines(text, text, text, text[], integer, double precision, timestamptz, text, bigint, text);

ALTER TABLE andon.tasks
    ADD parameters text[] NOT NULL DEFAULT '{}',
    -- Its scopes that are made from arguments. See ScopeTemplates.
    ADD templates jsonb,
    -- While older jobs are still being given those scopes, the id up to which that is done.
    ADD applied_to bigint;
CREATE INDEX tasks_to_apply ON andon.tasks (name) WHERE applied_to IS NOT NULL;

-- Version 1 had a row for each spelling of a task's cron, named 'TASK EXPRESSION ZONE'.
CREATE TABLE andon.old_ticks AS
SELECT DISTINCT ON (task.name) task.name, task.queue, task.scopes, old.tick,
       regexp_match(substr(old.name, length(task.name) + 2), '^(.*) ([^ ]+)$') AS spelling
FROM andon.schedules AS old, LATERAL (
    SELECT * FROM andon.tasks WHERE starts_with(old.name COLLATE "C", name || ' ') ORDER BY length(name) DESC LIMIT 1) AS task
ORDER BY task.name, old.tick DESC;
DROP FUNCTION IF EXISTS andon.tick(text, timestamptz, text, text, text, text[], integer);
DROP TABLE andon.schedules;
CREATE TABLE andon.schedules (
    name text COLLATE "C",
    -- It comes from a task's cron=, and has that task's name. `declared_by` is the worker whose code it is.
    in_code boolean,
    declared_by uuid,
    cron text NOT NULL,
    timezone text NOT NULL,
    -- The latest tick that needs no job, and when to look again, which is never after the next tick.
    tick timestamptz NOT NULL,
    next_at timestamptz NOT NULL,
    last_job bigint,
    -- The job that each tick enqueues. Its timeout and expiry are in seconds.
    task text COLLATE "C" NOT NULL,
    queue text COLLATE "C" NOT NULL,
    priority integer NOT NULL,
    scopes text[] COLLATE "C" NOT NULL,
    arguments text NOT NULL,
    timeout double precision,
    expires double precision,
    PRIMARY KEY (name, in_code)
);
CREATE INDEX schedules_by_time ON andon.schedules (next_at);
INSERT INTO andon.schedules (name, in_code, cron, timezone, tick, next_at, task, queue, priority, scopes, arguments)
SELECT name, true, spelling[1], spelling[2], tick, tick, name, queue, 0, scopes, '{}' FROM andon.old_ticks;
DROP TABLE andon.old_ticks;

DROP PROCEDURE IF EXISTS andon.requeue(bigint, bigint[]);
DROP FUNCTION IF EXISTS andon._submit(text, text, text, integer, interval, timestamptz, text, text[]);

-- Jobs that failed for good when their worker was lost, until another worker has told the app's hooks.
CREATE TABLE andon.lost_failures (job bigint PRIMARY KEY);
