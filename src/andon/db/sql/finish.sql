-- Ends every migration.

CREATE OR REPLACE FUNCTION andon.version() RETURNS integer LANGUAGE sql STABLE RETURN {version};
SELECT andon._expose('andon.version', 'everyone');

-- Anyone may call a new function, and ALTER DEFAULT PRIVILEGES may have opened more.
DO $$
DECLARE
    revocation text;
BEGIN
    REVOKE ALL ON ALL ROUTINES IN SCHEMA andon FROM PUBLIC;
    FOR revocation IN
        SELECT DISTINCT 'REVOKE ALL ON ALL '
            || CASE defaclobjtype WHEN 'r' THEN 'TABLES' WHEN 'S' THEN 'SEQUENCES' ELSE 'ROUTINES' END
            || ' IN SCHEMA andon FROM '
            || CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
        FROM pg_default_acl, aclexplode(defaclacl)
        WHERE defaclobjtype IN ('r', 'S', 'f') AND grantee <> defaclrole
          AND pg_get_userbyid(defaclrole) = current_user
          AND defaclnamespace IN (0, 'andon'::regnamespace::oid)
    LOOP
        EXECUTE revocation;
    END LOOP;
END $$;
