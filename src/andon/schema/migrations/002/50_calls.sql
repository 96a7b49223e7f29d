-- Calls to models and tools, their prices, and their sums. Recorded actions become calls.

DROP FUNCTION IF EXISTS andon.begin_action(uuid, text, text, text[], bigint, text, bigint),
    andon.end_action(uuid, text), andon.actions_around(bigint, interval);

ALTER TABLE andon.actions RENAME TO calls;
ALTER TABLE andon.calls RENAME CONSTRAINT actions_pkey TO calls_pkey;
ALTER TABLE andon.calls RENAME CONSTRAINT actions_outcome_check TO calls_outcome_check;
ALTER INDEX andon.actions_by_start RENAME TO calls_by_start;
ALTER TABLE andon.calls
    -- 'model', 'tool', or 'spend' for a row that is no call and has only `spent`: a cost from outside any
    -- call, a call that was never sent, or one that another has replaced.
    ADD kind text NOT NULL DEFAULT 'tool',
    -- What a receipt lists it as, if at all.
    ADD action text,
    -- Its own model: and tool: scopes, without those that it inherits.
    ADD names text[] NOT NULL DEFAULT '{}',
    ADD attempt integer,
    -- A call that is neither in flight nor ended has vanished with its process.
    ADD in_flight boolean NOT NULL DEFAULT false,
    -- When its process last said that it was still in flight.
    ADD seen_at timestamptz,
    ADD input_tokens bigint NOT NULL DEFAULT 0,
    ADD output_tokens bigint NOT NULL DEFAULT 0,
    -- In dollars. `hold` and `cost` are NULL without a price. `spent` is what `permit.spend` has added.
    ADD hold numeric DEFAULT 0,
    ADD cost numeric DEFAULT 0,
    ADD spent numeric NOT NULL DEFAULT 0,
    ADD estimated boolean NOT NULL DEFAULT false,
    -- The keys of the accounts that it is charged to, which fixes their windows at its start.
    ADD accounts text[];
UPDATE andon.calls SET action = name WHERE true;
CREATE INDEX calls_by_job ON andon.calls (job, started_at) WHERE job IS NOT NULL;
CREATE INDEX calls_in_flight ON andon.calls (started_at) WHERE in_flight;
ALTER TABLE andon.calls SET (autovacuum_vacuum_scale_factor = 0.02);

-- Prices that take the place of the list's, in dollars for a million tokens.
CREATE TABLE andon.prices (
    model text COLLATE "C" PRIMARY KEY,
    input numeric NOT NULL,
    cached_input numeric NOT NULL,
    output numeric NOT NULL
);

-- The sums of the calls that carried a scope and began in one minute, hour or day.
CREATE TABLE andon.usage (
    scope text COLLATE "C",
    span interval,
    at timestamptz,
    kind text COLLATE "C",
    name text COLLATE "C",
    calls bigint NOT NULL,
    failed bigint NOT NULL,
    unknown bigint NOT NULL,
    unpriced bigint NOT NULL,
    input_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    usd numeric NOT NULL,
    unknown_usd numeric NOT NULL,
    PRIMARY KEY (scope, span, at, kind, name)
) WITH (fillfactor = 80);
CREATE INDEX usage_by_time ON andon.usage (span, at);

-- The same without the names, so that comparing many scopes reads one row for each, and not one for each tool.
CREATE TABLE andon.scope_usage (
    span interval,
    at timestamptz,
    scope text COLLATE "C",
    kind text COLLATE "C",
    calls bigint NOT NULL,
    failed bigint NOT NULL,
    unknown bigint NOT NULL,
    unpriced bigint NOT NULL,
    input_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    usd numeric NOT NULL,
    unknown_usd numeric NOT NULL,
    PRIMARY KEY (span, at, scope, kind)
) WITH (fillfactor = 80);

-- What has yet to be added to those sums. Calls only append here, so they never queue for one row.
CREATE TABLE andon.usage_changes (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    scopes text[] NOT NULL,
    at timestamptz NOT NULL,
    kind text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    calls bigint NOT NULL,
    failed bigint NOT NULL,
    unknown bigint NOT NULL,
    unpriced bigint NOT NULL,
    input_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    usd numeric NOT NULL,
    unknown_usd numeric NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);
INSERT INTO andon.usage_changes (scopes, at, kind, name, calls, failed, unknown, unpriced, input_tokens, output_tokens, usd, unknown_usd)
SELECT scopes, date_bin('1 minute', started_at, 'epoch'), kind, name, count(*),
       count(*) FILTER (WHERE outcome = 'failed'), count(*) FILTER (WHERE outcome = 'unknown'), 0, 0, 0, 0, 0
FROM andon.calls GROUP BY 1, 2, 3, 4;

-- A call that asks to begin. `exempt` names the kinds of limit that an enclosing call has passed for it.
-- `hold` is at list prices, and `price_names` are the names under which another price is looked for.
-- `around` is a call that keeps its own hold while it waits for this one.
CREATE TYPE andon._call_start AS (
    id uuid, kind text, name text, action text, ref text, scopes text[], names text[], epoch bigint,
    executor text, job bigint, attempt integer, run text, exempt text[], arguments text,
    input_tokens bigint, output_tokens bigint, hold numeric, price_names text[], around uuid
);

-- News of a call. `event` is an outcome, or one of these:
--   unsent      it was never made
--   replaced    another call stands for the same request
--   vanished    its process has fallen silent
--   alive       it had not
--   NULL        only `spent` has risen
CREATE TYPE andon._call_news AS (
    id uuid, event text, name text, input_tokens bigint, cached_tokens bigint, output_tokens bigint,
    cost numeric, price_names text[], estimated boolean, spent numeric, result text,
    -- It was replaced, but has turned out to be a request of its own.
    restored boolean
);

-- What one call adds to the sums of its scopes, and from `begun` on, to its accounts.
CREATE TYPE andon._call_share AS (
    scopes text[] COLLATE "C", accounts text[] COLLATE "C", at timestamptz, kind text COLLATE "C", name text COLLATE "C",
    calls integer, failed integer, unknown integer, unpriced integer, input_tokens bigint, output_tokens bigint,
    usd numeric, unknown_usd numeric, begun integer, in_flight integer, held numeric, result text
);

-- Limits on model: and tool: scopes now count calls, so they no longer hold jobs back.
UPDATE andon.settings SET limits_version = limits_version + 1,
    limited = EXISTS (SELECT FROM andon.limits WHERE scope !~ '^(model|tool):')
WHERE EXISTS (SELECT FROM andon.limits WHERE scope ~ '^(model|tool):');
