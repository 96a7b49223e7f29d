"""The migration that gives pollers in any language a function to call after an empty poll."""

from importlib.resources import files

from andon.errors import UsageError
from andon.sight import fixes
from andon.sight.context import WatchOptions
from andon.sight.sql.syntax import literal, portable, quoted, split, tokens, unquoted

MOST_COMPARED = 10_000
LONGEST_NAME = 63


def _qualified(label: str, name: str) -> tuple[str, str]:
    parts = split(tokens(name), ".")
    if len(parts) > 2 or not all(
        len(part) == 1 and (part[0].isidentifier() or part[0][0] == '"' == part[0][-1] != part[0])
        for part in parts
    ):
        raise UsageError(f"{name!r} is not the name of a {label}. Write NAME or SCHEMA.NAME.")
    *_, schema, bare = ["public", *(unquoted(part[0]) for part in parts)]
    return schema, bare


def migration(options: WatchOptions, role: str, name: str | None = None) -> str:
    """`name` is the function's, by default `TABLE_witness` in `public`."""
    if not options.due:
        raise UsageError("""a witness needs the poll's condition: --due "status = 'pending'".""")
    schema, bare = _qualified("table", options.table)
    home, function = _qualified("function", name) if name else ("public", f"{bare}_witness")
    if len(f"{home}.{function}".encode()) > LONGEST_NAME:
        raise UsageError(f"the name {home}.{function} is too long. Give a shorter one with --name.")
    due = portable(options.wanted)
    table = f"{quoted(schema)}.{quoted(bare)}"
    counter = f"andon_witness.{quoted(f'{home}.{function}')}"
    claim = f"SELECT FROM {table} WHERE {due} LIMIT {MOST_COMPARED} FOR UPDATE SKIP LOCKED"
    measure = (
        f"EXPLAIN (ANALYZE, TIMING off, FORMAT json) SELECT FROM ({claim}) claimable "
        f"UNION ALL SELECT FROM generate_series(1, {counter}()) andon_due"
    )
    quote = "$andon$"
    while quote in measure + role:
        quote = quote[:-1] + "_$"
    audit = "For the fix, run andon audit on the table with --role."
    schemas = dict.fromkeys(("pg_catalog", quoted(schema), '"public"', "pg_temp"))
    return (
        files(__package__)
        .joinpath("sql/witness.sql")
        .read_text()
        .format(
            comment=" ".join(f"{schema}.{bare}".split()),
            table=table,
            table_literal=literal(table),
            due=due,
            role=quoted(role),
            role_literal=literal(role),
            function=f"{quoted(home)}.{quoted(function)}",
            counter=counter,
            counter_literal=literal(f"{counter}()"),
            plan_literal=literal(f"EXPLAIN (FORMAT json) SELECT FROM {table} FOR UPDATE"),
            measure_literal=literal(measure),
            path=", ".join(schemas),
            wrong_key=literal(
                'this request runs as "%s", not as the worker\'s role: it has the wrong key, or a '
                f"user's session has replaced the service key. {fixes.USE_OWN_KEY}"
            ),
            hidden=literal(f"due jobs are hidden from this role. {audit}"),
            closed=literal(f"no policy lets this role claim a job. {audit}"),
            rows_locked=literal(f"every due job is locked\n{fixes.find_lock_holders(table)}"),
            table_locked=literal(f"the table is locked\n{fixes.find_lock_holders(table)}"),
            limit=MOST_COMPARED,
            quote=quote,
        )
    )
