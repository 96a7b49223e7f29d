"""Faults of the connection: the wrong server, an old snapshot, a stale plan."""

import re
from collections.abc import Sequence

from andon.db.ops import Op
from andon.errors import DatabaseError
from andon.sight import fixes
from andon.sight.checks import stuck_rows
from andon.sight.context import CheckContext
from andon.sight.result import PASSED, CheckResult, worst
from andon.sight.sql.catalog import Relation
from andon.sight.sql.syntax import literal, tokens
from andon.sight.sql.transaction import DENIED, Plan, nodes, sql
from andon.sight.verdict import Verdict

# A poll's transaction is younger than the first. One older than the second has been forgotten.
POLL_SECONDS = 1.0
FORGOTTEN_SECONDS = 5.0
FIXED_SNAPSHOT = ("repeatable read", "serializable")
# From these versions on, a change to a role makes prepared statements plan again.
REPLANS_FROM = {14: 24, 15: 19, 16: 15, 17: 11, 18: 6}


def server(context: CheckContext) -> Verdict | None:
    environment, expected = context.environment, context.options.database
    if expected and environment.database != expected:
        return context.blind(
            f'this connection is to database "{environment.database}", not "{expected}"',
            fixes.advice(f'Point the worker\'s database URL at "{expected}".'),
        )
    if environment.standby:
        return context.blind(
            "this connection is to a standby, which shows the past and can claim nothing",
            fixes.advice("Connect to the primary, for example with target_session_attrs=primary."),
        )
    if environment.read_only and context.writes:
        return context.blind(
            "this connection's transaction is read-only, so it can claim nothing",
            fixes.advice("Turn off default_transaction_read_only, or the driver's read-only mode."),
        )
    return None


def check(context: CheckContext, tables: Sequence[Relation], *, readable: bool) -> Op[CheckResult]:
    verdict = worst(
        (yield from _old_transaction(context, readable=readable)),
        (yield from _stale_plans(context, tables)),
        (yield from _canary(context)),
    )
    # A cached check runs the canary itself, and refuses an old transaction or a fixed snapshot.
    fixed = context.environment.isolation in FIXED_SNAPSHOT
    return CheckResult(verdict) if verdict or fixed else PASSED


def _old_transaction(context: CheckContext, *, readable: bool) -> Op[Verdict | None]:
    """Blindness that comes of a transaction that is never ended."""
    environment, history, options = context.environment, context.history, context.options
    if not context.transaction.connection.inside:
        return None
    # Any transaction misses the job that arrives a moment after it began. That is no fault in a
    # caller who has been seen to end them.
    same = history.transaction == environment.began
    if history.transaction and not same:
        history.ends_transactions = True
    history.transaction = environment.began
    suspect = not history.ends_transactions or environment.age > POLL_SECONDS
    forgotten = environment.age > FORGOTTEN_SECONDS
    began = f"this connection's transaction began {environment.age:.1f} s ago"
    fix = fixes.advice("Commit or roll back after every poll, even an empty one.")
    doubt = None
    fixed = environment.isolation in FIXED_SNAPSHOT
    if fixed and (forgotten or (suspect and (yield from _snapshot_is_behind(context)))):
        cause = f"{began} at {environment.isolation.upper()}, and cannot see jobs committed since"
        both = fixes.lines(fix, fixes.advice("Poll at READ COMMITTED."))
        lingers = same or environment.age > POLL_SECONDS
        if forgotten or lingers or (readable and (yield from _has_newer_rows(context))):
            return context.blind(cause, both)
        # What was committed may have nothing to do with this table.
        doubt = context.unproven(f"{cause}; the next check will tell whether it ends", both)
    if options.wanted != options.wanted_now and suspect:
        yield from context.transaction.send(*context.planner_settings)
        missed = f"WHERE {options.wanted_now} AND ({options.wanted}) IS NOT TRUE LIMIT 1"
        if forgotten or (
            readable
            and (yield from context.transaction.fetch(f"SELECT FROM {context.target} {missed}"))
        ):
            return context.blind(
                f"{began}, and now() stands still in it: later jobs are never due", fix
            )
    return doubt


def _has_newer_rows(context: CheckContext) -> Op[bool]:
    """A bitmap scan counts an index's entries whether or not the snapshot shows their rows."""
    transaction, key = context.transaction, context.relation.key
    if not stuck_rows.newest(context.relation):
        return False
    [(last,)] = yield from transaction.fetch(f"SELECT max({key})::text FROM {context.target}")
    newer = ">= 0" if last is None else f"> {literal(last)}"
    methods = ("seqscan", "indexscan", "indexonlyscan")
    yield from transaction.send(*(f"SET LOCAL enable_{each} = off" for each in methods))
    plan = yield from transaction.explain(
        "ANALYZE", f"SELECT FROM {context.target} WHERE {key} {newer}"
    )
    yield from transaction.undo()
    return any(
        each["Node Type"] == "Bitmap Index Scan" and each["Actual Rows"] for each in nodes(plan)
    )


def _snapshot_is_behind(context: CheckContext) -> Op[bool]:
    transaction = context.transaction
    later = yield from transaction.attempt(transaction.fetch(sql("later_commits")))
    if not isinstance(later, DatabaseError):
        return True
    return bool((yield from transaction.fetch(sql("commits_since_snapshot"))))


def _stale_plans(context: CheckContext, tables: Sequence[Relation]) -> Op[Verdict | None]:
    """A prepared poll keeps the policies that it was planned with, even once the role is fixed."""
    major, minor = divmod(context.environment.version, 10_000)
    secured = [table for table in tables if table.secured]
    if not secured or minor >= REPLANS_FROM.get(major, 0) or context.options.auditing:
        return None
    transaction = context.transaction
    # Only words that come from a policy count, since plans differ for many harmless reasons.
    policies = " ".join(each.using or "" for table in secured for each in table.policies)
    telling = {word for word in tokens(policies) if word[0] == "'" or word.isupper()}
    telling -= {"AND", "OR", "ANY", "ARRAY", "IS", "NOT", "NULL"}
    telling |= {"false", "One-Time Filter"} | (set(tokens(policies)) & set(secured[-1].column))
    for name, source, types in (
        yield from transaction.fetch(sql("prepared"), context.relation.bare_name)
    ):
        statement = re.sub(r"(?is)^.*?\bprepare\s.*?\bas\b", "", source, count=int(_is_sql(source)))
        old = yield from transaction.attempt(_planned(context, name, types))
        if isinstance(old, DatabaseError) or not (marks := old & telling - set(tokens(statement))):
            continue
        listed = f"({', '.join(types)})" if types else ""
        made = transaction.fetch(f"PREPARE andon_fresh {listed} AS {_first(statement)}")
        if isinstance((yield from transaction.attempt(made)), DatabaseError):
            continue
        try:
            fresh = yield from transaction.attempt(_planned(context, "andon_fresh", types))
        finally:
            # A rollback does not undo PREPARE.
            yield from transaction.undo()
            yield from transaction.send("DEALLOCATE andon_fresh")
        if not isinstance(fresh, DatabaseError) and marks - fresh:
            return context.blind(
                f"prepared statement {name} was planned when policies hid {context.relation.name} "
                f'from role "{context.environment.role}", and PostgreSQL {major}.{minor} keeps it',
                fixes.lines(
                    fixes.advice("Run this on the worker's connection, or have it reconnect."),
                    "DISCARD PLANS;",
                ),
            )
    yield from transaction.undo()
    return None


def _is_sql(source: str) -> bool:
    return "prepare" in (word.lower() for word in tokens(source))


def _first(statements: str) -> str:
    words = tokens(statements)
    return " ".join(words[: words.index(";")]) if ";" in words else statements


def _planned(context: CheckContext, name: str, types: Sequence[str]) -> Op[set[str]]:
    """The words of the conditions in a prepared statement's plan."""
    yield from context.transaction.send("SET LOCAL plan_cache_mode = force_generic_plan")
    arguments = f"({', '.join(['NULL'] * len(types))})" if types else ""
    plan: Plan = yield from context.transaction.explain(
        "SUMMARY off", f"EXECUTE {name} {arguments}"
    )
    return {
        word
        for node in nodes(plan, subplans=True)
        for key, value in node.items()
        if key.endswith(("Filter", "Cond"))
        for word in (key, *tokens(value))
    }


def _canary(context: CheckContext) -> Op[Verdict | None]:
    if not context.options.canary:
        return None
    found = yield from context.transaction.attempt(
        context.transaction.fetch(context.options.canary)
    )
    yield from context.transaction.undo()
    if isinstance(found, DatabaseError) and found.sqlstate != DENIED:
        raise found
    if found and not isinstance(found, DatabaseError):
        return None
    outcome = f"fails ({found})" if found else "returns no row"
    return context.blind(
        f'the canary {outcome} for role "{context.environment.role}": {context.options.canary}',
        fixes.advice("See that its row exists in this database, and that this role may read it."),
    )
