-- The stops in force that are quiet only because nothing was found to carry their scope.
CREATE FUNCTION andon.unmatched_stops() RETURNS bigint[] LANGUAGE sql STABLE AS $$
    SELECT ARRAY(SELECT epoch FROM andon.stops WHERE lifted IS NULL AND quiet_at IS NOT NULL AND NOT known)
$$;
SELECT andon._expose('andon.unmatched_stops', 'operator viewer');
