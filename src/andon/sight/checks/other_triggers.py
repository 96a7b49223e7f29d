"""The triggers and rules that fire on the other writes of a claim, such as a row in a log."""

import dataclasses

from andon.db.ops import Op
from andon.sight import fixes
from andon.sight.checks import guards, other_tables
from andon.sight.checks.guards import CallerConditions
from andon.sight.checks.triggers import HARMLESS
from andon.sight.context import CheckContext, OtherWrite
from andon.sight.result import PASSED, CheckResult, Dependencies, as_a_doubt, merged, trigger_values
from andon.sight.sql import parser, plpgsql
from andon.sight.sql.catalog import Trigger
from andon.sight.sql.plpgsql import FunctionAction
from andon.sight.sql.row_changes import changes_settled
from andon.sight.sql.syntax import Tokens, joined, literal, quoted, unquoted


def check(context: CheckContext) -> Op[CheckResult]:
    """What it finds is a doubt, since the claim may never get to that write or care about it."""
    results = []
    # The list grows as triggers are read.
    for write in context.other_writes:
        table = context.relation
        # The cached check already watches the triggers of the jobs table.
        if write.oid != table.oid:
            table = yield from context.other_relation(write.oid, write.caller.role)
            results.append(CheckResult(None, Dependencies(values=trigger_values(table))))
        if any(rule.command == write.command for rule in table.all_rules):
            cause = f"a rule on {table.name} runs instead of the {write.command.upper()}"
            results.append(_doubt(context, cause))
        for trigger in table.all_triggers:
            if _fires(context, trigger, write):
                results.append((yield from _of_trigger(context, trigger, write)))
    return merged(*results)


def _fires(context: CheckContext, trigger: Trigger, write: OtherWrite) -> bool:
    # The triggers of the claim and the completion have been read, with more to go by.
    if write.oid == context.relation.oid and write.command in {*context.commands} - {"insert"}:
        return False
    any_column = write.command != "update" or not (trigger.columns and write.columns)
    return write.command in trigger.commands and bool(
        any_column or write.columns & {*map(unquoted, trigger.columns)}
    )


def _doubt(context: CheckContext, cause: str) -> CheckResult:
    """No fix switches such a trigger off, since it may be what protects its table."""
    if context.options.canary:
        return CheckResult()
    advice = f"Correct it. {fixes.GIVE_A_CANARY}"
    cause = f"{cause} that the worker needs"
    return CheckResult(context.unproven(cause, fixes.advice(advice)))


def _of_trigger(context: CheckContext, trigger: Trigger, write: OtherWrite) -> Op[CheckResult]:
    name, command = f"trigger {trigger.name} on {trigger.table}", write.command.upper()
    if trigger.language != "plpgsql":
        harmless = trigger.language in ("c", "internal") and (
            trigger.function in HARMLESS or trigger.timing == "after"
        )
        unread = f"{name} cannot be read, and fires on the {command}"
        return PASSED if harmless else _doubt(context, unread)
    caller, follow = write.caller.in_trigger(trigger), context.follower.follow_trigger
    graph = yield from follow(trigger, trigger.summary, caller, context.relation)
    conditions = CallerConditions(context, graph, caller)
    yield from conditions.learn_functions()
    try:
        actions = plpgsql.function_actions(trigger.source, plpgsql.SIGNATURE, conditions.words)
    except parser.NotUnderstood as error:
        return _doubt(context, f"{name} has {error}, and fires on the {command}")
    fires = trigger.condition
    # One that writes the row somewhere else has done the command's work.
    moves = any(each.use.command == write.command for each in graph.accesses)
    results = [other_tables.versions(graph)]
    for action in actions:
        when = joined("AND", [fires, action.when]) if fires != ("true",) else action.when
        action = dataclasses.replace(action, when=_for_write(when, write))
        if action.kind == "raise" and (yield from conditions.refusal(action)):
            return _doubt(context, f"{name} may refuse the {command}")
        cancels = _cancels(trigger, action, write) and not moves
        # A log may well drop some rows, but to drop a change is to undo part of the claim.
        if cancels and (
            (yield from conditions.refusal(action))
            if command == "INSERT"
            else (yield from conditions.holds(action.when)) is not False
        ):
            return _doubt(context, f"{name} may cancel the {command}")
        if action.sql and not action.caught:
            settles = "tg_op" in when or conditions.matters_in(when)
            if settles and (yield from conditions.holds(action.when)) is False:
                continue
            own = yield from follow(trigger, action.sql, caller, context.relation)
            needs = yield from other_tables.of_graph(context, own, name, errors_only=True)
            guarded = yield from guards.of_functions(context, own)
            results += (
                as_a_doubt(merged(needs, guarded)),
                other_tables.not_understood(context, own),
            )
    return merged(*results, (yield from conditions.passed()))


def _for_write(when: Tokens, write: OtherWrite) -> Tokens:
    if write.command == "update" and write.columns:
        when = changes_settled(when, {*write.columns, *map(quoted, write.columns)})
    return tuple(literal(write.command.upper()) if word == "tg_op" else word for word in when)


def _cancels(trigger: Trigger, action: FunctionAction, write: OtherWrite) -> bool:
    returns = action.kind == "return" and trigger.timing != "after"
    return returns and not plpgsql.lets_through(action.value, write.command)
