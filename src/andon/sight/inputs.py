"""Having PostgreSQL make sense of the table's name and the conditions that the user gave."""

from andon.db.ops import Op
from andon.errors import DatabaseError, UsageError
from andon.sight.context import CheckContext
from andon.sight.sql.syntax import joined, on_row, split, text, tokens, unquoted
from andon.sight.sql.transaction import DENIED, MISTAKES, TIMED_OUT, CheckTransaction, sql


def resolve(transaction: CheckTransaction, name: str) -> Op[int]:
    found = yield from transaction.attempt(transaction.fetch(sql("resolve"), name))
    if not isinstance(found, DatabaseError) and found[0][0]:
        return int(found[0][0])
    parts = [text(part) for part in split(tokens(name), ".")] if '"' in name else name.split(".")
    *_, schema, bare = ["", *(unquoted(p) if p[:1] == '"' else p.strip() for p in parts)]
    near = yield from transaction.fetch(sql("named"), schema, bare)
    for oid, _, exact in near:
        if exact:
            return int(oid)
    hint = f" Did you mean {' or '.join(row[1] for row in near[:5])}?" if near else ""
    if "(" in name:
        hint = " For a claim function, name its table, and the function with via."
    raise UsageError(f"there is no table or view {name} in this database.{hint}")


def read_conditions(context: CheckContext) -> Op[None]:
    """Have PostgreSQL check the user's conditions, and print them in its own regular way."""
    options, relation, transaction = context.options, context.relation, context.transaction
    if options.canary:
        error = yield from transaction.attempt(transaction.explain("SUMMARY off", options.canary))
        if isinstance(error, DatabaseError) and error.sqlstate in MISTAKES:
            raise UsageError(f"canary is not a valid query: {error}")
    if not (options.due or options.only):
        context.wanted = ("true",)
        return
    given = {"due": options.due or "true", "only": options.only or "true"}
    statement = sql("printed", type=relation.name, alias=relation.alias, **given)
    plan = yield from transaction.attempt(transaction.explain("VERBOSE", statement))
    if not isinstance(plan, DatabaseError):
        printed = [tokens(each) for each in plan["Output"] if each != "true"]
        context.wanted = on_row(joined("AND", printed), relation.alias, relation.column)
        return
    # System columns and fully qualified names work only on the table itself.
    for label, condition in given.items():
        statement = f"SELECT FROM {context.target} WHERE ({condition})"
        error = yield from transaction.attempt(transaction.explain("SUMMARY off", statement))
        if not isinstance(error, DatabaseError) or error.sqlstate in (DENIED, TIMED_OUT):
            continue
        # The parser's own complaints are the same with and without the table's policies.
        if not relation.filtered or error.sqlstate == plan.sqlstate:
            raise UsageError(f"{label} is not a valid condition on {relation.name}: {error}")
