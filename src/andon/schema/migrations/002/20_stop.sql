-- Under a publication, a table without a primary key refuses deletes.
ALTER TABLE andon.echoes ADD id uuid PRIMARY KEY DEFAULT gen_random_uuid();
ALTER TABLE andon.echoes DROP at;

-- The schema version of its release, so that `migrate` can tell whether it would go on working.
ALTER TABLE andon.executors ADD schema_version integer NOT NULL DEFAULT 1;

-- NULL until an observer has looked for work that carries the scope.
ALTER TABLE andon.stops ALTER known DROP NOT NULL, ALTER known DROP DEFAULT;
UPDATE andon.stops SET known = NULL WHERE NOT known AND sealed_at IS NULL;

-- A parameter of each is renamed or added, which cannot be done in place.
DROP FUNCTION IF EXISTS andon._acknowledge(andon.executors, bigint, jsonb), andon.sign_off(uuid, jsonb),
    andon._append(text, text, text, text, bigint, uuid, bigint);

-- A worker numbers the jobs that it gives back before they began. This is the last number stored.
CREATE TABLE andon.given_back (executor uuid PRIMARY KEY, serial bigint NOT NULL);
ALTER TYPE andon._outcome ADD ATTRIBUTE serial bigint;
