"""The cached check: one statement that says that a proof still stands, and whether jobs are due."""

import time
from collections.abc import Mapping, Sequence

from andon.db.ops import Op
from andon.errors import DatabaseError, Unreachable
from andon.sight.checks import stuck_rows
from andon.sight.checks.connection import FORGOTTEN_SECONDS
from andon.sight.context import CheckContext
from andon.sight.result import Dependencies
from andon.sight.sql.catalog import Column, Relation
from andon.sight.sql.syntax import calls_function, literal, tokens, unquoted
from andon.sight.sql.transaction import CheckTransaction, sql
from andon.sight.verdict import State, Verdict

# What it cannot see (a new claim function, an old row's misspelt status) waits this long.
PROOF_SECONDS = 30.0
NEWEST = 10
# A function takes at most 100, and concat_ws spends one on its separator.
MOST_ARGUMENTS = 99
FRESH_TRANSACTION = {
    "current_setting('transaction_isolation')": "read committed",
    f"statement_timestamp() - now() < '{FORGOTTEN_SECONDS} s'": "t",
}


class CachedCheck:
    """A cached check confirms, in one statement, that an earlier proof still holds."""

    def __init__(
        self,
        context: CheckContext,
        dependencies: Dependencies,
        status: Column | None,
        known: Sequence[str],
    ) -> None:
        self._expires = time.monotonic() + PROOF_SECONDS
        self._verdicts = {state: context.verdict(state) for state in (State.IDLE, State.WORKING)}
        options = context.options
        facts = _of_connection(context) | dict(dependencies.values)
        for each in dependencies.relations:
            facts |= _of_relation(context, each, with_columns=dependencies.evaluated)
        facts |= _of_rows("pg_class", dependencies.tables)
        facts |= _of_rows("pg_proc", dependencies.functions)
        self._harmless = not (
            options.canary
            or dependencies.evaluated
            or calls_function(context.wanted or tokens(options.wanted))
            or any(each.kind == "v" for each in dependencies.relations)
        )
        # By whether the check runs inside the caller's transaction.
        self._questions = {
            inside: _questions(
                context, facts | FRESH_TRANSACTION if inside else facts, status, known
            )
            for inside in (False, True)
        }

    def take(self, transaction: CheckTransaction) -> Op[Verdict | None]:
        """None if it takes a full check to tell."""
        if time.monotonic() > self._expires:
            return None
        questions = self._questions[transaction.connection.inside]
        for at, (state, statements) in enumerate(questions):
            try:
                if (yield from transaction.ask(*statements, harmless=self._harmless)):
                    # The next check starts with the question that this one ended on.
                    questions[:] = questions[at:] + questions[:at]
                    return self._verdicts[state]
            except Unreachable:
                raise
            except DatabaseError:
                break
        return None


def _questions(
    context: CheckContext, facts: Mapping[str, str], status: Column | None, known: Sequence[str]
) -> list[tuple[State, list[str]]]:
    """Statements whose last returns a row if the facts hold and the queue is in that state."""
    relation, options, target = context.relation, context.options, context.target
    name = relation.name if options.names_schema else relation.alias
    # One comparison is cheaper to plan than many.
    tests = [
        f"oid = {literal(name)}::regclass::oid",
        f"{_concatenated(list(facts))} = {literal(' '.join(facts.values()))}",
    ]
    if options.canary:
        tests.append(f"EXISTS ({options.canary})")
    if status and known and (recent := _recent(relation)):
        members = (each.replace("\\", "\\\\").replace('"', '\\"') for each in dict.fromkeys(known))
        values = literal('{"' + '","'.join(members) + '"}')
        tests.append(f"ARRAY(SELECT {status.name}::text FROM {target} {recent}) <@ {values}")
    proof = "SELECT FROM pg_class WHERE " + " AND ".join(tests)
    settings = context.planner_settings
    # Usually nothing is due at all, which is cheaper to ask than whether jobs rightly wait.
    questions = [
        (State.IDLE, [*settings, f"{proof} AND NOT EXISTS (SELECT FROM {target} WHERE {rows})"])
        for rows in dict.fromkeys((options.wanted_now, context.due_now))
    ]
    if relation.addressable and "update" in relation.granted_whole:
        free = f"(xmax = 0 AND ({options.wanted})) IS TRUE"
        sample = f"SELECT {free} FROM {target} WHERE {context.due_now} LIMIT {stuck_rows.SAMPLE}"
        lock = f"LOCK {target} IN ROW EXCLUSIVE MODE"
        question = f"{proof} AND (SELECT every(free) FROM ({sample}) due (free))"
        questions.insert(1, (State.WORKING, [*settings, lock, question]))
    return questions


def _concatenated(expressions: Sequence[str]) -> str:
    if len(expressions) > MOST_ARGUMENTS:
        starts = range(0, len(expressions), MOST_ARGUMENTS)
        return _concatenated([_concatenated(expressions[at:][:MOST_ARGUMENTS]) for at in starts])
    return f"concat_ws(' ', {', '.join(expressions)})"


def _of_rows(catalog: str, stamps: Mapping[int, str]) -> dict[str, str]:
    oids = sorted(stamps)
    stamp = sql("stamp_rows", catalog=catalog, oids=",".join(map(str, oids)))
    return {stamp: "{" + ",".join(stamps[oid] for oid in oids) + "}"} if oids else {}


def _recent(relation: Relation) -> str:
    """The clause that picks the newest rows: by their key, or else those of the last page."""
    if order := stuck_rows.newest(relation):
        return f"{order} LIMIT {NEWEST}"
    if not (relation.addressable and relation.kind == "r"):
        return ""
    pages = f"pg_relation_size({relation.oid}) / current_setting('block_size')::int"
    return f"WHERE ctid >= (SELECT format('(%s,0)', greatest({pages} - 1, 0))::tid)"


def _of_connection(context: CheckContext) -> dict[str, str]:
    environment = context.environment
    facts = {"current_user": environment.role}
    # A standby is always read-only.
    if environment.read_only:
        facts["pg_is_in_recovery()"] = "f"
    else:
        facts["current_setting('transaction_read_only')"] = "off"
    if context.options.database:
        facts["current_database()"] = environment.database
    if not context.options.names_schema:
        facts["current_schemas(false)"] = environment.schemas
    return facts


def _of_relation(
    context: CheckContext, relation: Relation, *, with_columns: bool
) -> dict[str, str]:
    """The cached check selects from the top relation's own row in pg_class."""
    oid = f"'{relation.oid}'::oid"
    stamps, facts = dict(relation.stamps), {}
    top = relation.oid == context.relation.oid
    if top:
        facts = {"oid": str(relation.oid), "xmin": stamps.pop("class")}
    if not (top and with_columns):
        del stamps["columns"]
    # A privilege can go with a membership, and leave the relation as it was.
    subject = "oid" if top else f"{literal(relation.bare_role)}, {oid}"
    for command in context.writes:
        if command in relation.granted_whole:
            facts[f"has_table_privilege({subject}, '{command}')"] = "t"
            continue
        for column in relation.columns:
            asked = f"{subject}, {literal(unquoted(column.name))}, '{command}'"
            facts[f"has_column_privilege({asked})"] = "t" if column.writable else "f"
    if stamps.keys() & {"triggers", "rules"}:
        facts["current_setting('session_replication_role')"] = context.environment.replication_role
    if relation.secured:
        facts[f"row_security_active({oid})"] = "t" if relation.filtered else "f"
    if relation.filtered:
        for group, member in (relation.groups or {}).items():
            facts[f"pg_has_role('{group}'::oid, 'USAGE')"] = "t" if member else "f"
    else:
        stamps.pop("policies", None)
    return facts | {
        sql(f"stamp_{name}", oid=oid, family=relation.family_sql): value
        for name, value in stamps.items()
    }
