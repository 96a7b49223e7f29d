"""The functions through which a worker claims and completes jobs, and all that they need."""

import dataclasses
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from andon.db.ops import Op
from andon.errors import UsageError
from andon.sight import access_path, fixes, presets
from andon.sight.call_graph import Caller, CallFollower, CallGraph, TableAccess, pgmq_uses
from andon.sight.checks import access, guards, other_tables
from andon.sight.claim import RUNNING, STATUS_COLUMN, WAITING, Claim
from andon.sight.context import CheckContext
from andon.sight.result import CheckResult, Dependencies, as_a_doubt, merged
from andon.sight.sql.catalog import Function, Relation
from andon.sight.sql.summary import DYNAMIC, TableUse
from andon.sight.sql.syntax import split, text, tokens, unquoted
from andon.sight.verdict import Verdict

CLAIMS = re.compile(
    r"(?i)(?<!re)(?<!un)claim|dequeue|fetch|poll|acquire|reserve|(?<!re)lease|next|take|grab"
    r"|(^|_)(pop|receive|get_jobs?)(_|$)"
)
FINISHES = re.compile(r"(?i)complete|finish|fail|done|succe|retry|release|heartbeat|(^|_)n?ack")
MAINTAINS = re.compile(r"(?i)purge|prune|clean|reap|requeue|reclaim|rescue|reset|expire|cancel")


@dataclass(frozen=True)
class JobFunction:
    """A function that changes the rows of the jobs table, itself or through others."""

    function: Function
    graph: CallGraph
    # Its writes to the table. They may be ones whose table is named only at run time.
    writes: Sequence[TableAccess]

    @property
    def definer(self) -> bool:
        return any(each.caller.definer for each in self.writes)

    @property
    def certain(self) -> bool:
        return any(each.oid for each in self.writes)

    @property
    def claims(self) -> bool:
        values = {(value or "").lower() for each in self.writes for _, value in each.use.columns}
        name = self.function.bare_name
        if CLAIMS.search(name) or values & set(RUNNING):
            return True
        if MAINTAINS.search(name) or FINISHES.search(name) or values & set(WAITING):
            return False
        inner = [call.name for each in self.graph.summaries for call in each.calls]
        return (
            any(each.skips_locked for each in self.graph.summaries)
            or any(CLAIMS.search(each.bare_name) for each in self.graph.functions)
            or any(
                use.schema == "pgmq" and any(each.startswith(("read", "pop")) for each in inner)
                for _, use, _ in self.writes
            )
        )

    @property
    def finishes(self) -> bool:
        name = self.function.bare_name
        columns = (column for each in self.writes for column, _ in each.use.columns)
        sets_status = any(map(STATUS_COLUMN.search, columns)) and not MAINTAINS.search(name)
        return not self.claims and bool(FINISHES.search(name) or sets_status)


def find(follower: CallFollower, relation: Relation, caller: Caller) -> Op[list[JobFunction]]:
    """Those that may matter: any that is SECURITY DEFINER, and others that claim or finish."""
    writers: dict[int, Function] = {}
    names: set[str] = set()
    # A library that builds its tables' names at run time still spells out its schema.
    words = {relation.bare_name, relation.bare_schema} - {"public"}
    while words:
        known = set(names)
        for function in (yield from follower.mentioning(words)):
            if function.bare_schema != "pgmq" and _may_write(function, relation, known):
                writers[function.oid] = function
                names.add(function.bare_name)
        words = names - known
    found = []
    for function in writers.values():
        # A preset already says what its library's completion needs.
        finishes = FINISHES.search(function.bare_name) and not presets.recognise(relation)
        if function.definer or finishes or _may_claim(function):
            each = yield from _followed(follower, function, relation, caller)
            if each.writes and (each.definer or (each.certain and (each.claims or finishes))):
                found.append(each)
    return found


def _may_write(function: Function, relation: Relation, writers: Collection[str]) -> bool:
    sql, name = function.summary, relation.bare_name
    uses = [*sql.uses, *(use for call in sql.calls for use in pgmq_uses(call, relation))]
    writes = [use for use in uses if use.command in ("update", "delete")]
    return (
        any(use.name == name for use in writes)
        or any(DYNAMIC in use.name and use.schema == relation.bare_schema for use in writes)
        or any(
            call.name in writers or {name, relation.name} & {*call.arguments} for call in sql.calls
        )
        or bool(sql.not_understood and name.lower() in function.folded)
    )


def _may_claim(function: Function) -> bool:
    values = {(value or "").lower() for use in function.summary.uses for _, value in use.columns}
    return bool(
        CLAIMS.search(function.bare_name) or function.summary.skips_locked or values & set(RUNNING)
    )


def _followed(
    follower: CallFollower, function: Function, relation: Relation, caller: Caller
) -> Op[JobFunction]:
    graph = yield from follower.follow_function(function, caller, relation)
    writes = graph.writes_to(relation.family)
    if not writes and graph.not_understood:
        named = any(relation.bare_name.lower() in f.folded for f in (function, *graph.functions))
        writes = [
            each
            for each in graph.accesses
            if each.oid is None
            and each.use.command in ("update", "delete")
            and (named or each.use.schema == relation.bare_schema)
        ]
        if named and not writes and function.definer and CLAIMS.search(function.bare_name):
            inside = caller.entering(function.name, function.bare_owner, function.settings)
            writes = [TableAccess(None, TableUse("", DYNAMIC, "update"), inside)]
    return JobFunction(function, graph, writes)


def named(context: CheckContext) -> Op[list[JobFunction]]:
    """Those that the user gave as `via`."""
    found = []
    for given in context.options.via or ():
        *_, schema, name = ["", *(text(part) for part in split(tokens(given), "."))]
        spellings = (unquoted(name), name)
        functions = yield from context.follower.functions(spellings)
        candidates = functions[spellings[0]] or functions[spellings[1]]
        overloads = context.caller.meaning(unquoted(schema), candidates)
        overloads = overloads or ([] if schema else candidates)
        if not overloads:
            raise UsageError(f"there is no function {given} in this database.")
        for each in [each for each in overloads if each.executable] or overloads:
            found.append(
                (yield from _followed(context.follower, each, context.relation, context.caller))
            )
    return found


def can_delete(found: Sequence[JobFunction]) -> bool:
    """Whether the role can delete jobs through one of these, with its owner's privileges."""
    writes = (write for each in found if each.function.executable for write in each.writes)
    return any(write.use.command == "delete" and write.caller.definer for write in writes)


def maybe_used(found: Sequence[JobFunction]) -> list[JobFunction]:
    """Those that a worker may be using, though it is taken to write to the table itself."""
    usable = [each for each in found if each.function.executable and each.certain]
    return usable if any(each.claims for each in usable) else []


def required(found: Sequence[JobFunction]) -> list[JobFunction]:
    """Those that a worker must be using, since it may not write to the table itself."""
    definers = [each for each in found if each.definer]
    usable = [each for each in definers if each.function.executable]
    # A role that can call none of a kind needs the outermost ones, and not their helpers.
    inner = {function.oid for each in definers for function in each.graph.functions}
    outer = [each for each in definers if each.certain and each.function.oid not in inner]
    if not any(each.claims for each in usable):
        usable += [each for each in outer if each.claims]
    if not any(each.claims for each in usable):
        return []
    if not any(each.finishes for each in usable):
        usable += [f for f in outer if f.finishes and FINISHES.search(f.function.bare_name)]
    return [each for each in usable if each.certain or each.claims]


def check(
    context: CheckContext,
    functions: Sequence[JobFunction],
    claim: Claim,
    *,
    direct: bool,
    sees: bool,
) -> Op[CheckResult]:
    """With `direct`, the worker's own access to the table is checked too, so it may use none."""
    results, checked = [], set()
    for each in functions:
        function, relation = each.function, context.relation
        if not function.executable:
            results.append(other_tables.cannot_call(context, context.environment.role, [function]))
        own = each.graph.writes_to([relation.oid])
        for caller in dict.fromkeys(write.caller for write in own):
            made = {write.use.command for write in own if write.caller == caller}
            # A function that only deletes does so to claimed rows.
            made |= set() if each.claims else set(context.writes[:1])
            same = (
                direct and not (caller.definer or caller.changes_settings) and caller.row_security
            )
            key = (dataclasses.replace(caller, function=""), frozenset(made))
            if key not in checked and not (same and made <= set(context.commands)):
                checked.add(key)
                found = yield from _own_table(context, caller, made, claim, sees=sees)
                results.append(as_a_doubt(found) if same else found)
        if context.options.via or each.claims or each.finishes:
            found = yield from _other_needs(context, each, own)
            results.append(as_a_doubt(found) if direct else found)
        stamp = CheckResult(None, Dependencies(functions={function.oid: function.stamp}))
        results += (stamp, other_tables.versions(each.graph))
    results.append((yield from _guards(context, functions, direct=direct)))
    if context.options.via and context.writes:
        results.append(_writes_nothing(context, functions))
    return merged(*results)


def _guards(
    context: CheckContext, functions: Sequence[JobFunction], *, direct: bool
) -> Op[CheckResult]:
    """Functions that finish jobs may be for signed-in users, so a worker needs only one of them."""
    claiming, finishing = [], []
    for each in functions:
        if context.options.via or each.claims:
            claiming.append((yield from guards.of_functions(context, each.graph)))
        elif each.finishes and not direct and FINISHES.search(each.function.bare_name):
            finishing.append((yield from guards.of_functions(context, each.graph)))
    found = merged(*claiming)
    passed = [each for each in finishing if not each.verdict]
    return merged(
        as_a_doubt(found) if direct else found, as_a_doubt(merged(*passed[:1] or finishing))
    )


def _own_table(
    context: CheckContext, caller: Caller, made: Collection[str], claim: Claim, *, sees: bool
) -> Op[CheckResult]:
    relation = context.relation
    if caller.role != relation.bare_role:
        relation = yield from context.other_relation(relation.oid, caller.role)
    if relation.filtered and not caller.row_security:
        return other_tables.without_row_security(context, caller, relation.name)
    commands = tuple(each for each in ("update", "delete") if each in made)
    options = dataclasses.replace(context.options, writes=commands, also=())
    layers = yield from access_path.descend(access_path.start(relation, caller))
    inner = dataclasses.replace(context, options=options)
    return (yield from access.check(inner, layers, claim, sees=sees))


def _other_needs(
    context: CheckContext, found: JobFunction, own: Sequence[TableAccess]
) -> Op[CheckResult]:
    """All but the reads and changes of jobs that `_own_table` has covered."""
    graph, covered = found.graph, {write.caller for write in own}
    rest = [
        each
        for each in graph.accesses
        if each.oid != context.relation.oid
        or each.caller not in covered
        or each.use.command == "insert"
    ]
    user = f"function {found.function.name}"
    needs = yield from other_tables.of_graph(
        context, dataclasses.replace(graph, accesses=rest), user
    )
    return merged(needs, other_tables.not_understood(context, graph))


def _writes_nothing(context: CheckContext, functions: Sequence[JobFunction]) -> CheckResult:
    """They may write through a view, or to the table behind one, which counts as well."""
    related = {*context.relation.family, *(context.relation.reads or {}).values()}
    views = {oid for (oid, _), table in context.known_privileges.items() if table.kind == "v"}
    for each in functions:
        if each.graph.not_understood or each.graph.writes_to(related | views):
            return CheckResult()
    names = ", ".join(each.function.name for each in functions)
    cause = f"{names} neither updates nor deletes rows of {context.relation.name}"
    advice = "Name the function that claims, or give --writes none if the worker only reads."
    return CheckResult(context.unproven(cause, fixes.advice(advice)))


def with_hint(verdict: Verdict, found: Sequence[JobFunction], *, direct: bool) -> Verdict:
    """Say how to tell Sight which way the worker really goes."""
    names = ", ".join(each.function.name for each in found[:5])
    if not direct:
        advice = "If the worker claims without a function, say so with via=[] (--via none)."
    elif found:
        advice = f"If the worker claims only through {names}, or never, say so with via (--via)."
    elif "GRANT " in verdict.fix:
        advice = "If the worker claims through a function, name it with via (--via) instead."
    else:
        return verdict
    return dataclasses.replace(verdict, fix=fixes.lines(verdict.fix, fixes.advice(advice)))
