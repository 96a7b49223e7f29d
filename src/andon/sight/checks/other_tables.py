"""The other tables and the functions that a claim needs, and whether the role may use them."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from andon.db.ops import Op
from andon.errors import DatabaseError
from andon.sight import access_path, discovery, fixes
from andon.sight.call_graph import Caller, CallGraph, TableAccess
from andon.sight.checks import guards, hidden_rows, policies
from andon.sight.checks.hidden_rows import HiddenRows
from andon.sight.context import CheckContext, OtherWrite, WatchOptions
from andon.sight.result import PASSED, CheckResult, Dependencies, merged, policy_values
from andon.sight.sql import catalog, logic, summary
from andon.sight.sql.catalog import Privileges, Relation
from andon.sight.sql.solver import Solver
from andon.sight.sql.syntax import calls_function, literal, lower, quoted, tokens
from andon.sight.sql.transaction import sql

FIRST_USER_OID = 16384
COMMANDS = ("select", "insert", "update", "delete", "lock", "usage")


class TableNeed(NamedTuple):
    """A role must be able to run these commands on this table."""

    oid: int
    commands: frozenset[str]
    caller: Caller
    # These count only if the role was granted them.
    optional: frozenset[str] = frozenset()
    # The columns that every INSERT gives a value, so that their sequences are not needed.
    given: frozenset[str] = frozenset()
    by_name: bool = True
    # The statements themselves, if they are known.
    uses: tuple[summary.TableUse, ...] = ()

    def columns(self, command: str) -> frozenset[str]:
        sets = (use.columns for use in self.uses if use.command == command)
        return frozenset(name for columns in sets for name, _ in columns)


def needs_of(accesses: Iterable[TableAccess]) -> list[TableNeed]:
    grouped: dict[tuple[int, Caller], list[summary.TableUse]] = {}
    for oid, use, caller in accesses:
        if oid and oid >= FIRST_USER_OID:
            grouped.setdefault((oid, caller), []).append(use)
    needs = []
    for (oid, caller), uses in grouped.items():
        inserts = [frozenset(dict(each.columns)) for each in uses if each.command == "insert"]
        given = frozenset.intersection(*inserts) if inserts else frozenset()
        commands = frozenset(each.command for each in uses)
        needs.append(TableNeed(oid, commands, caller, given=given, uses=tuple(uses)))
    return needs


def in_conditions(context: CheckContext) -> Op[CheckResult]:
    """A poll whose condition reads another table can get only the jobs that it sees there."""
    words = tokens(context.options.wanted)
    if "select" not in lower(words) and not calls_function(context.wanted or words):
        return PASSED
    source = "the poll's condition"
    read = summary.of_sql(f"SELECT WHERE {context.options.wanted}")
    graph = yield from context.follower.follow(read, context.caller, context.relation, source)
    others = [each for each in graph.accesses if each.oid != context.relation.oid]
    found = yield from of_graph(context, dataclasses.replace(graph, accesses=others), source)
    return merged(
        found, not_understood(context, graph), CheckResult(None, Dependencies(evaluated=True))
    )


def not_understood(context: CheckContext, graph: CallGraph) -> CheckResult:
    if not graph.not_understood or context.options.canary:
        return PASSED
    cause = f"{graph.not_understood[0]}, so what the claim needs cannot be told"
    advice = (
        f"Audit the tables that it uses by name, as the role that runs it.\n{fixes.GIVE_A_CANARY}"
    )
    return CheckResult(context.unproven(cause, fixes.advice(advice)))


def of_graph(
    context: CheckContext, graph: CallGraph, user: str, *, errors_only: bool = False
) -> Op[CheckResult]:
    tables = yield from check(context, needs_of(graph.accesses), user, errors_only=errors_only)
    results = [tables, (yield from guards.unset_settings(context, graph, user))]
    oids = [each.oid for each in graph.functions]
    for role in dict.fromkeys(role for _, role in graph.calls):
        calls = [overloads for overloads, caller in graph.calls if caller == role]
        allowed = {each.oid for each in graph.functions if each.executable}
        if role != context.environment.role:
            rows = yield from context.transaction.fetch(sql("executable"), oids, role)
            allowed = {oid for (oid,) in rows}
        for overloads in calls:
            closed = [each for each in overloads if each.oid not in allowed]
            if closed == overloads:
                results.append(cannot_call(context, role, closed, f", which {user} needs"))
            elif closed:
                # Only the types of its arguments tell which of them a call means.
                doubt = f'{user} may mean {closed[0].name}, which role "{role}" may not call'
                results.append(not_understood(context, CallGraph(not_understood=[doubt])))
    return merged(*results, versions(graph))


def versions(graph: CallGraph) -> CheckResult:
    """What was read of some functions holds until one of them is replaced."""
    return CheckResult(None, Dependencies(functions={f.oid: f.stamp for f in graph.functions}))


def cannot_call(
    context: CheckContext, role: str, functions: Sequence[catalog.Function], note: str = ""
) -> CheckResult:
    names = " or ".join(each.name for each in functions)
    grants = (fixes.grant_call(role, each, role == context.environment.role) for each in functions)
    fix = fixes.for_role(role, *grants)
    return CheckResult(context.blind(f'role "{role}" may not call {names}{note}', fix))


def check(
    context: CheckContext, needs: Sequence[TableNeed], user: str, *, errors_only: bool = False
) -> Op[CheckResult]:
    """`user` says what has these needs. With `errors_only`, rows that are hidden do not count."""
    results = []
    for role in dict.fromkeys(need.caller.role for need in needs):
        own = [need for need in needs if need.caller.role == role]
        found = yield from context.privileges([need.oid for need in own], role)
        for need in own:
            table = found[need.oid]
            wanted = need.commands | (need.optional & set(table.granted))
            wanted -= {"lock"} if "update" in wanted else set()
            need = need._replace(commands=wanted)
            found_here = yield from _one_table(context, need, table, user, errors_only=errors_only)
            results.append(_sparing_a_log(context, need, table, found_here))
    return merged(*results)


def _one_table(
    context: CheckContext, need: TableNeed, table: Privileges, user: str, *, errors_only: bool
) -> Op[CheckResult]:
    results = [(yield from _privileges(context, need, table, user))]
    for command in sorted(need.commands & {"insert", "update", "delete"}):
        write = OtherWrite(table.oid, command, need.columns(command), need.caller)
        if table.may_have_triggers and write not in context.other_writes:
            context.other_writes.append(write)
    if table.kind == "v":
        below = yield from _below_view(context, need)
        results.append((yield from check(context, below, user, errors_only=errors_only)))
        if not errors_only and table.oid not in context.open_views:
            results.append((yield from _inside_view(context, need)))
    elif table.filtered and not need.caller.row_security:
        results.append(without_row_security(context, need.caller, table.name))
    elif table.filtered and (not errors_only or "insert" in need.commands):
        if errors_only:
            loud = {"insert", *(use.command for use in need.uses if use.inserting)}
            need = need._replace(commands=frozenset(loud))
        results.append((yield from _policies(context, need, user)))
    return merged(*results)


def _sparing_a_log(
    context: CheckContext, need: TableNeed, table: Privileges, result: CheckResult
) -> CheckResult:
    """The right to change a log is for a person to give, who knows whether the worker needs it."""
    changes = need.commands & {"update", "delete"}
    if not (result.verdict and changes and discovery.has_a_logs_name(table.name)):
        return result
    warning = f"{table.name} looks like a log. Only if the worker is meant to change its rows:"
    fix = fixes.advice(fixes.lines(warning, result.verdict.fix))
    return (
        result if context.options.via else CheckResult(dataclasses.replace(result.verdict, fix=fix))
    )


def without_row_security(context: CheckContext, caller: Caller, table: str) -> CheckResult:
    cause = (
        f"function {caller.function} turns row_security off, so that it fails on {table}, "
        f'whose policies bind role "{caller.role}"'
    )
    advice = "Take SET row_security off the function, or have it run as the table's owner."
    return CheckResult(context.blind(cause, fixes.advice(advice)))


def _inside_view(context: CheckContext, need: TableNeed) -> Op[CheckResult]:
    """A view's functions run as its user, and its filter may ask who that is."""
    view = yield from context.other_relation(need.oid, need.caller.role)
    read, source = summary.of_sql(view.definition or ""), f"view {view.name}"
    calls = dataclasses.replace(read, uses=[])
    printed_for = dataclasses.replace(need.caller, search_path=context.environment.search_path)
    graph = yield from context.follower.follow(calls, printed_for, context.relation, source)
    # A function of the view may lead back to the view.
    inner = dataclasses.replace(context, open_views=context.open_views | {view.oid})
    return merged(
        (yield from of_graph(inner, graph, source)),
        not_understood(context, graph),
        (yield from guards.of_view(context, graph, need.caller, read, source)),
    )


def _below_view(context: CheckContext, need: TableNeed) -> Op[list[TableNeed]]:
    view = yield from context.other_relation(need.oid, need.caller.role)
    caller = need.caller if view.invoker else dataclasses.replace(need.caller, role=view.bare_owner)
    oids = [oid for oid in (view.reads or {}).values() if oid >= FIRST_USER_OID]
    commands = need.commands if len(oids) == 1 and not view.triggers else frozenset(["select"])
    return [TableNeed(oid, commands, caller, by_name=False) for oid in oids]


def _privileges(
    context: CheckContext, need: TableNeed, table: Privileges, user: str
) -> Op[CheckResult]:
    role = need.caller.role
    wanted = {"update" if each == "lock" else each for each in need.commands}
    lacks: dict[str, list[str]] = {}
    if need.by_name and wanted and not table.schema_usable:
        lacks[f"SCHEMA {table.schema}"] = ["usage"]
    if missing := [each for each in COMMANDS if each in wanted and each not in table.granted]:
        lacks[table.name] = missing
    for command in () if table.all_columns else ("insert", "update"):
        if command in table.granted and (columns := sorted(need.columns(command))):
            asked = (table.oid, role, command, columns)
            for (name,) in (yield from context.transaction.fetch(sql("closed_columns"), *asked)):
                lacks.setdefault(table.name, []).append(f"{command} ({quoted(name)})")
    for column, sequence in (table.closed_sequences or {}).items() if "insert" in wanted else ():
        if column not in need.given:
            lacks[f"SEQUENCE {sequence}"] = ["usage"]
    if lacks:
        what = ", nor ".join(
            f"{fixes.privileges(v, ' or ')} privilege on {k}" for k, v in lacks.items()
        )
        fix = fixes.for_role(role, *(fixes.grant(role, *each) for each in lacks.items()))
        return CheckResult(context.blind(f'role "{role}" has no {what}, which {user} needs', fix))
    # An exemption can go with a change to the role, and leave the table as it was.
    who, oid = f"{literal(role)}::name", f"'{table.oid}'::oid"
    values = {}
    if table.secured and not table.filtered:
        own = role == context.environment.role
        values[f"row_security_active({oid})" if own else sql("filtered", oid=oid, role=who)] = "f"
    return CheckResult(None, Dependencies(tables={table.oid: table.stamp}, values=values))


def _policies(context: CheckContext, need: TableNeed, user: str) -> Op[CheckResult]:
    role = need.caller.role
    relation = yield from context.other_relation(need.oid, role)
    layer = access_path.start(relation, need.caller if need.caller.function else None)
    commands = [each for each in COMMANDS if each in need.commands]
    requirements = [each for name in commands for each in policies.of_command(layer, name)]
    solver = Solver(context.transaction, relation)
    trees = yield from solver.trees([each.condition for each in requirements])
    failing = {
        requirement: tree
        for requirement, tree in zip(requirements, trees, strict=True)
        if solver.possible(logic.fails(tree))
    }
    if not failing:
        values = None if context.options.auditing else (yield from solver.present_values())
        if values is None:
            return CheckResult()
        values |= policy_values(relation)
        return CheckResult(None, Dependencies(values=values, evaluated=bool(requirements)))
    closed = [requirement for requirement, tree in failing.items() if not solver.possible(tree)]
    reading = {each.condition.words for each in failing if each.command == "select"}
    # A row that a SELECT policy lets through also passes the same policy for another command.
    by_rows = all(each.condition.words in reading and each.step == "see" for each in failing)
    countable = by_rows and not (closed or need.caller.changes_settings)
    if countable and (yield from _sees_every_row(context, relation)):
        return CheckResult()
    shown = closed or list(failing)
    unable = " or ".join(dict.fromkeys(each.command.upper() for each in shown))
    cause = (
        f'role "{role}" {"cannot" if closed else "may be unable to"} {unable} rows of '
        f"{relation.name}, which {user} needs: {shown[0].what}"
    )
    fix = policies.policy_fix(layer, list(failing), "true")
    return CheckResult((context.blind if closed else context.unproven)(cause, fix))


def _sees_every_row(context: CheckContext, relation: Relation) -> Op[bool]:
    if relation.bare_role != context.environment.role:
        return False
    options = WatchOptions(relation.name)
    inner = dataclasses.replace(context, relation=relation, options=options, wanted=("true",))
    found = yield from context.transaction.attempt(
        hidden_rows.find(inner, relation, None, large=False)
    )
    return not isinstance(found, DatabaseError) and found is HiddenRows.NONE
