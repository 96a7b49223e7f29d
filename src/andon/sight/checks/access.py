"""Whether a role can claim the jobs of one relation: its privileges, policies and triggers."""

from collections.abc import Sequence

from andon.db.ops import Op
from andon.sight import fixes
from andon.sight.access_path import Layer
from andon.sight.checks import policies, triggers
from andon.sight.checks.policies import Requirement
from andon.sight.checks.requirements import RequirementCheck
from andon.sight.claim import Claim
from andon.sight.context import CheckContext
from andon.sight.result import PASSED, CheckResult, Dependencies, merged, worst_result
from andon.sight.sql.syntax import CLOCK, lower
from andon.sight.verdict import Verdict


def is_granted(context: CheckContext, layers: Sequence[Layer]) -> bool:
    return not any(_lacks(context, layer, layers[0]) for layer in layers)


def check(
    context: CheckContext, layers: Sequence[Layer], claim: Claim, *, sees: bool
) -> Op[CheckResult]:
    """`sees` is false if the connection's own view of the rows says nothing about this path."""
    of_rows = [
        requirement
        for layer in layers
        for requirement in (
            *policies.of_view(context, layer),
            *policies.of_policies(context, layer, claim),
        )
    ]
    of_triggers, read = yield from triggers.requirements(context, layers, claim)
    # What a trigger needs of other tables is a fault of its own, with a fix that is always safe.
    needs = [each for each in of_triggers if each.other_tables]
    found = of_rows + [each for each in of_triggers if not each.other_tables]
    granted = is_granted(context, layers)
    if not granted:
        result = CheckResult(_ungranted(context, layers, of_rows))
    elif fault := _unwritable(context, layers[0], claim) or _needs_the_login(context, found):
        result = CheckResult(fault)
    elif found or _reads_the_connection(context):
        result = yield from RequirementCheck(context, found, layers[-1], sees=sees).run()
    else:
        result = PASSED
    if needs:
        needed = RequirementCheck(context, needs, layers[-1], sees=sees and granted)
        result = merged(result, (yield from needed.run()))
    return worst_result(result, read, _path(context, layers))


def _path(context: CheckContext, layers: Sequence[Layer]) -> CheckResult:
    table = layers[-1].relation
    if table.is_table and not table.foreign:
        # A cached check can ask only whether row-level security binds its own role.
        if any(each.reason and each.relation.secured for each in layers):
            return CheckResult()
        return CheckResult(None, Dependencies(tuple(each.relation for each in layers)))
    if context.options.canary:
        return CheckResult()
    what = (
        "is more than a filter on one table" if table.kind == "v" else "has rows on another server"
    )
    advice = "Watch the table that holds the jobs, as the role that reads it. Or give a canary."
    cause = f"{table.name} {what}, so what it hides cannot be seen from here"
    return CheckResult(context.unproven(cause, fixes.advice(advice)))


def _reads_the_connection(context: CheckContext) -> bool:
    """The poll's condition may read a setting that this connection lacks, as auth.uid() does."""
    wanted = context.wanted or ()
    return any(
        word == "current_setting"
        or (wanted[at + 1 : at + 3] == ("(", ")") and not CLOCK.fullmatch(word))
        for at, word in enumerate(wanted)
    )


def _lacks(context: CheckContext, layer: Layer, top: Layer) -> list[str]:
    relation = layer.relation
    lacking = [each for each in ("select", *context.commands) if each not in relation.granted]
    return lacking + (["usage"] if layer is top and not relation.schema_usable else [])


def _unwritable(context: CheckContext, top: Layer, claim: Claim) -> Verdict | None:
    """The role may update some columns, but not those of the claim."""
    relation, role = top.relation, top.relation.bare_role
    names = ", ".join(name for name in claim.taken if not relation.column[name].writable)
    if not names or "update" not in context.writes:
        return None
    return context.blind(
        f'role "{role}" has no UPDATE privilege on {names} of {relation.name}',
        fixes.for_role(role, f"GRANT UPDATE ({names}) ON {relation.name} TO {relation.role};"),
    )


def _needs_the_login(context: CheckContext, found: Sequence[Requirement]) -> Verdict | None:
    role = context.environment.role
    if context.audits_by_set_role:
        for each in found:
            if "session_user" in lower(each.condition.words):
                advice = fixes.advice(f'Run the audit logged in as "{role}".')
                return context.unproven(f"{each.what}, which depends on who logs in", advice)
    return None


def _ungranted(
    context: CheckContext, layers: Sequence[Layer], requirements: Sequence[Requirement]
) -> Verdict:
    causes, grants = [], []
    for layer in layers:
        relation, lacking = layer.relation, _lacks(context, layer, layers[0])
        role = relation.bare_role
        if "usage" in lacking:
            lacking.remove("usage")
            causes.append(f"{layer.who} has no USAGE privilege on schema {relation.schema}")
            grants.append(fixes.grant(role, f"SCHEMA {relation.schema}", ["usage"]))
        if lacking:
            commands = " or ".join(lacking).upper()
            causes.append(f"{layer.who} has no {commands} privilege on {relation.name}")
            grants.append(fixes.grant(role, relation.name, lacking))
        if role in fixes.SHARED_ROLES and causes:
            return context.blind("; ".join(causes), fixes.wrong_key(role))
    closed = [each for each in requirements if each.command]
    fix = fixes.lines(*grants, policies.combined_fix(context, closed))
    return context.blind("; ".join(causes), fix)
