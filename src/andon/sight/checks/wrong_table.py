"""Another table, where the jobs land instead of in the one that the worker polls."""

import itertools
import re
from collections.abc import Sequence

from andon.db.ops import Op
from andon.errors import DatabaseError
from andon.sight import fixes
from andon.sight.access_path import Layer
from andon.sight.context import CheckContext
from andon.sight.result import PASSED, CheckResult, Dependencies, worst_result
from andon.sight.sql import catalog
from andon.sight.sql.catalog import Relation
from andon.sight.sql.syntax import literal
from andon.sight.sql.transaction import sql
from andon.sight.verdict import Verdict

RETIRED = re.compile(r"(?i)(^|_)(old|bak|backup|legacy|archived?|prev|orig|copy|history|dead)(_|$)")


def find(context: CheckContext, layers: Sequence[Layer]) -> Op[CheckResult]:
    """Whenever another table's rows decide, the result has no dependencies and is not cached."""
    bottom = layers[-1]
    results = [(yield from _similar_names(context, layers)), (yield from _shadowed(context))]
    if bottom.without_children and len(bottom.relation.family) > 1:
        results.append(CheckResult((yield from _children(context, bottom.relation))))
    if context.options.due and (len(layers) > 1 or bottom.relation.kind == "p"):
        results.append((yield from _copies(context, bottom.relation)))
    return worst_result(*results)


def _similar_names(context: CheckContext, layers: Sequence[Layer]) -> Op[CheckResult]:
    """The proof ends when a table appears that could be mistaken for this one."""
    names = set()
    if not context.options.names_schema and context.environment.schemas != "{public}":
        names.add(context.relation.bare_name)
    if len(layers) > 1:
        # The table behind a view may have given up its name, or a part of it.
        parts = re.split(r"(_|\d+)", layers[-1].relation.bare_name)
        spans = itertools.combinations(range(len(parts) + 1), 2)
        names |= {"".join(parts[start:end]) for start, end in spans}
    if not names or context.options.auditing:
        return PASSED
    stamp = sql("stamp_names", names=", ".join(map(literal, sorted(names))))
    [(value,)] = yield from context.transaction.fetch(f"SELECT {stamp}")
    return CheckResult(None, Dependencies(values={stamp: value}))


def _due_in(context: CheckContext, other: Relation) -> Op[bool | None]:
    """None if this role cannot tell."""
    found = yield from context.transaction.attempt(
        context.transaction.fetch(
            f"SELECT FROM {other.name} AS {context.relation.alias} "
            f"WHERE {context.options.wanted_now} LIMIT 1"
        )
    )
    if isinstance(found, DatabaseError):
        # A table that lacks the columns is no jobs table.
        return False if found.sqlstate in ("42703", "42883") else None
    return True if found else None if other.filtered else False


def _shadowed(context: CheckContext) -> Op[CheckResult]:
    relation = context.relation
    if context.options.names_schema or (
        context.environment.schemas == "{public}" and relation.bare_schema == "public"
    ):
        return PASSED
    if len((yield from context.follower.tables([relation.bare_name]))[relation.bare_name]) == 1:
        return PASSED
    rows = yield from context.transaction.fetch(sql("same_name"), relation.oid, relation.bare_name)
    found = {row[0]: row[1] for row in rows}
    result = PASSED
    for other in (yield from catalog.relations(list(found))) if found else ():
        # A view that stands in front of its own table is no mistake.
        if other.oid in (relation.reads or {}).values():
            continue
        cause = (
            f"the name {relation.alias} means {relation.name} on this connection "
            f"(search_path is {context.environment.search_path}), not {other.name}"
        )
        fix = fixes.advice(f"Name the schema, in the poll and here: {other.name}")
        due = yield from _due_in(context, other)
        if relation.temporary or due:
            return CheckResult(context.blind(cause + (", where jobs are due" if due else ""), fix))
        result = CheckResult(result.verdict)
        if due is None and found[other.oid] == "shadowed":
            result = CheckResult(context.unproven(f"{cause}, where jobs may be due", fix))
    return result


def _children(context: CheckContext, table: Relation) -> Op[Verdict | None]:
    cause = f"the poll reads ONLY {table.name}, and so none of the tables that inherit from it"
    fix = fixes.advice("Drop the word ONLY.")
    found = yield from context.transaction.attempt(
        context.transaction.fetch(
            f"SELECT FROM {table.name} WHERE tableoid <> {table.oid} "
            f"AND {context.options.wanted_now} LIMIT 1"
        )
    )
    if table.kind == "p":
        return context.blind(cause, fix)
    if isinstance(found, DatabaseError):
        return context.unproven(cause, fix)
    return context.blind(f"{cause}, where jobs are due", fix) if found else None


def _copies(context: CheckContext, table: Relation) -> Op[CheckResult]:
    """A detached partition, or the table that took the name of the one behind a view."""
    view = context.relation if context.relation.oid != table.oid else None
    suspects = {}
    for oid, name, beside, key in (yield from context.transaction.fetch(sql("copies"), table.oid)):
        if name.startswith(table.bare_name + "_") and table.kind == "p":
            if beside and not RETIRED.search(name.removeprefix(table.bare_name)):
                suspects[oid] = "detached"
        elif view and beside:
            if key == f"{name}_pkey":
                suspects[oid] = "renamed"
            elif RETIRED.search(table.bare_name.replace(name, "")):
                suspects[oid] = "retired"
        elif view and name == table.bare_name and table.bare_schema != view.bare_schema:
            suspects[oid] = "moved"
    result = PASSED
    for copy in (yield from catalog.relations(list(suspects))) if suspects else ():
        if view and suspects[copy.oid] == "moved" and copy.bare_schema != view.bare_schema:
            continue
        result, due = CheckResult(), (yield from _due_in(context, copy))
        if view and suspects[copy.oid] != "detached":
            cause = f"view {view.name} still reads {table.name}, though {copy.name} has replaced it"
            if due or suspects[copy.oid] == "renamed":
                return CheckResult(context.blind(cause, _repoint(view, table, copy)))
            if due is None:
                return CheckResult(context.unproven(cause, _repoint(view, table, copy)))
        elif due:
            cause = f"jobs are due in {copy.name}, which seems a detached partition of {table.name}"
            advice = (
                f"ALTER TABLE {table.name} ATTACH PARTITION {copy.name} FOR VALUES ...,\n"
                "with the bounds that it had. Or move its jobs back."
            )
            return CheckResult(context.blind(cause, fixes.advice(advice)))
    return result


def _repoint(view: Relation, old: Relation, new: Relation) -> str:
    printed = next((name for name, oid in (view.reads or {}).items() if oid == old.oid), None)
    if not printed or not view.definition:
        return fixes.advice(f"Define the views under {view.name} again, on {new.name}.")
    # The old name stays as an alias, since the columns may be qualified by it.
    definition = re.sub(
        rf"FROM {re.escape(printed)}(?![\w$])( [^\s;]+)?",
        lambda found: f"FROM {new.name}{found[1] or ' ' + old.alias}",
        view.definition,
        count=1,
    )
    options = " WITH (security_invoker)" if view.invoker else ""
    return f"CREATE OR REPLACE VIEW {view.name}{options} AS{definition}"
