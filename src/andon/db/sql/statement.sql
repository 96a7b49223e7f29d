-- Installs version {version} of schema andon, unless it is there. From `andon migrate --sql`.
DO $andon_install$
BEGIN
    PERFORM pg_advisory_xact_lock({lock});
    IF getdatabaseencoding() <> 'UTF8' THEN
        RAISE EXCEPTION 'Andon needs a database that is encoded as UTF8';
    END IF;
    IF NOT EXISTS (
        SELECT FROM pg_proc JOIN pg_namespace ON pg_namespace.oid = pronamespace
        WHERE nspname = 'andon' AND proname = 'version'
    ) THEN
        EXECUTE replace($andon_script$
{script}
$andon_script$, '{{colon}}', ':');
    END IF;
END $andon_install$;
