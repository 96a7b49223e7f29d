"""The conditions that a due row must pass on its way through claim and completion."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from andon.sight import fixes
from andon.sight.access_path import Layer
from andon.sight.claim import Claim
from andon.sight.context import CheckContext
from andon.sight.sql.catalog import Policy
from andon.sight.sql.solver import RowCondition
from andon.sight.sql.syntax import Tokens, columns_of, joined, substitute

TRUE: Tokens = ("true",)


@dataclass(frozen=True, eq=False)
class Requirement:
    """A requirement is a condition that a policy, view, rule or trigger puts on a job."""

    layer: Layer
    condition: RowCondition
    # see, claim or complete
    step: str
    what: str
    # Whether failing it shows blindness, or only casts doubt.
    sure: bool = True
    # For a policy: the command that it governs, and the policy itself if it is restrictive.
    command: str = ""
    restrictive: Policy | None = None
    # For anything else.
    fix: str = ""
    trigger: bool = False
    # The trigger lacks access to another table, and the fix gives it that.
    other_tables: bool = False
    # The settings that the trigger reads.
    settings: tuple[str, ...] = ()


def needed(writes: Sequence[str], granted: Sequence[str]) -> list[str]:
    """FOR UPDATE is bound by UPDATE policies, even in a worker that goes on to DELETE."""
    locks = ["update"] if writes and "update" in granted else []
    return list(dict.fromkeys(["select", *locks, *writes]))


def of_view(context: CheckContext, layer: Layer) -> Iterator[Requirement]:
    if layer.where and not context.options.trusts_view:
        view = layer.relation
        shown = " ".join((view.definition or "").partition("WHERE")[2].split()).rstrip(";")
        fix = (
            f"Widen view {view.name}. If the worker is meant to get just those rows, declare only."
        )
        what = f"view {view.name} needs {shown}"
        yield Requirement(layer, layer.condition(layer.where), "see", what, fix=fixes.advice(fix))


def using(policy: Policy) -> str | None:
    return policy.using


def check(policy: Policy) -> str | None:
    return policy.check or policy.using


def of_command(layer: Layer, command: str) -> Iterator[Requirement]:
    """For a table that holds no jobs. To `lock` a row takes an UPDATE policy, but no new row."""
    if command == "lock":
        for each in _policies(layer, "update", using, "see", None):
            yield dataclasses.replace(each, command="lock")
        return
    if command != "insert":
        yield from _policies(layer, command, using, "see", None)
    if command == "insert" or (
        command == "update" and any(p.check for p in layer.relation.policies)
    ):
        yield from _policies(layer, command, check, "write", None)


def of_policies(context: CheckContext, layer: Layer, claim: Claim) -> Iterator[Requirement]:
    if not layer.relation.filtered:
        return
    writes = context.writes
    claims = "update" in writes and bool(claim.taken)
    for command in needed(writes, layer.relation.granted):
        step = "see" if command == "select" else "claim"
        if command == "delete" and "update" in writes:
            yield from _policies(layer, command, using, "complete", claim)
        else:
            yield from _policies(layer, command, using, step, None)
    if "update" in writes:
        # A failed WITH CHECK is an error that the worker will see, so a doubt is no news.
        yield from (each for each in _policies(layer, "update", check, "claim", claim) if each.sure)
    if "delete" in context.options.also:
        yield from _policies(layer, "delete", using, "complete", claim)
    if "insert" in context.options.also:
        yield from _policies(layer, "insert", check, "insert", None)
    if claims:
        yield from _policies(layer, "select", using, "complete", claim)
        if "delete" not in writes:
            yield from _policies(layer, "update", using, "complete", claim)


def _policies(
    layer: Layer,
    command: str,
    clause: Callable[[Policy], str | None],
    step: str,
    claim: Claim | None,
) -> Iterator[Requirement]:
    """With a `claim`, for the row as that leaves it."""
    relation = layer.relation
    found = {each: printed for each in relation.policies if (printed := clause(each))}
    found = {policy: printed for policy, printed in found.items() if policy.covers(command)}
    permissive = [policy for policy in found if policy.permissive]
    for group in (permissive, *([policy] for policy in found if not policy.permissive)):
        if any(found[policy] == "true" for policy in group):
            continue
        before = joined("OR", [layer.read(found[policy]) for policy in group])
        words = substitute(before, claim.taken) if claim else before
        kind = "policy" if group is permissive else "restrictive policy"
        needs = (f"{kind} {each.name} needs {' '.join(found[each].split())}" for each in group)
        what = ", or ".join(needs) or f"row-level security is on, with no {command.upper()} policy"
        what += f" on {relation.name}" if layer.reason and not group else ""
        what += "" if group else " for this role"
        what += " of a job that has been claimed" if words != before else ""
        yield Requirement(
            layer,
            layer.condition(words),
            step,
            what,
            sure=not claim or (claim.sure_of(before) and not claim.may_set(columns_of(before))),
            command=command,
            restrictive=None if group is permissive else group[0],
        )


def combined_fix(context: CheckContext, requirements: Sequence[Requirement]) -> str:
    """One fix for them all, so that a worker does not get past one only to meet the next."""
    parts = [each.fix for each in requirements]
    for layer in {id(each.layer): each.layer for each in requirements if each.command}.values():
        relation = layer.relation
        if relation.bare_role in fixes.SHARED_ROLES:
            return fixes.wrong_key(relation.bare_role)
        own = [each for each in requirements if each.layer is layer and each.command]
        # `only` speaks of the columns at the top, which a view may have renamed.
        rows = (context.options.only if relation.oid == context.relation.oid else None) or "true"
        parts.append(policy_fix(layer, own, rows))
    return fixes.without_repeats(fixes.lines(*parts), set())


def policy_fix(layer: Layer, requirements: Sequence[Requirement], rows: str) -> str:
    relation, role = layer.relation, layer.relation.bare_role
    commands = dict.fromkeys(each.command for each in requirements if not each.restrictive)
    restrictive = dict.fromkeys(each.restrictive for each in requirements)
    return fixes.for_role(
        role,
        fixes.allow(role, relation.name, commands, rows, [each.name for each in relation.policies]),
        *(fixes.exempt(layer.caller, relation.name, each, rows) for each in restrictive if each),
        fixes.bypass(role),
    )
