"""What each part of a full check returns: its finding, and what a clean one rests on."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from andon.sight import fixes
from andon.sight.sql.catalog import Relation
from andon.sight.sql.syntax import literal
from andon.sight.sql.transaction import sql
from andon.sight.verdict import State, Verdict

MOST_CAUSES = 3


@dataclass(frozen=True)
class Dependencies:
    """These are the facts that a cached check must confirm, to stand in for a proof."""

    # The relations that the jobs pass through.
    relations: tuple[Relation, ...] = ()
    # The version of each other table's and each function's row in the catalog, by its oid.
    tables: Mapping[int, str] = field(default_factory=dict)
    functions: Mapping[int, str] = field(default_factory=dict)
    # Expressions, with the values that they had.
    values: Mapping[str, str] = field(default_factory=dict)
    # Conditions were evaluated, which may call the user's functions and rely on a NOT NULL.
    evaluated: bool = False

    def __or__(self, other: "Dependencies") -> "Dependencies":
        return Dependencies(
            self.relations + other.relations,
            {**self.tables, **other.tables},
            {**self.functions, **other.functions},
            {**self.values, **other.values},
            self.evaluated or other.evaluated,
        )


class CheckResult(NamedTuple):
    """A result is cached only if it names its dependencies, so to forget them is safe."""

    verdict: Verdict | None = None
    dependencies: Dependencies | None = None


# Nothing was found, and that rests only on the facts that every cached check confirms.
PASSED = CheckResult(None, Dependencies())


def worst(*verdicts: Verdict | None) -> Verdict | None:
    order = (State.BLIND, State.STALLED, State.UNPROVEN, State.WORKING, State.IDLE)
    found = [verdict for verdict in verdicts if verdict]
    return min(found, key=lambda verdict: order.index(verdict.state), default=None)


def worst_result(*results: CheckResult) -> CheckResult:
    found, dependencies = PASSED
    for verdict, each in (result for result in results if result is not PASSED):
        found = worst(found, verdict) if verdict else found
        dependencies = dependencies | each if dependencies and each else None
    return CheckResult(found, dependencies)


def merged(*results: CheckResult) -> CheckResult:
    """The worst result with the fixes of all, so that a worker does not meet them one by one."""
    verdict, dependencies = worst_result(*results)
    # A role that was left set explains all the other findings.
    if not verdict or fixes.RESET_ROLE in verdict.fix:
        return CheckResult(verdict, dependencies)
    found = [verdict, *(each.verdict for each in results if each.verdict)]
    causes = list(dict.fromkeys(each.cause for each in found))
    if len(causes) > MOST_CAUSES:
        causes[MOST_CAUSES:] = [f"and {len(causes) - MOST_CAUSES} more"]
    fix = fixes.without_repeats(fixes.lines(*(each.fix for each in found)), set())
    return CheckResult(dataclasses.replace(verdict, cause="; ".join(causes), fix=fix), dependencies)


def as_a_doubt(result: CheckResult) -> CheckResult:
    """For a fault in code that the worker may never run."""
    if not result.verdict:
        return result
    return CheckResult(dataclasses.replace(result.verdict, state=State.UNPROVEN))


def trigger_values(relation: Relation) -> dict[str, str]:
    """What shows that a relation still has the same triggers."""
    stamp = relation.stamps.get("triggers")
    return {sql("stamp_triggers", family=relation.family_sql): stamp} if stamp else {}


def policy_values(relation: Relation) -> dict[str, str]:
    """What shows that the same policies still bind the role."""
    values = {sql("stamp_policies", oid=f"'{relation.oid}'::oid"): relation.stamps["policies"]}
    role = f"{literal(relation.bare_role)}::name"
    for group, member in (relation.groups or {}).items():
        values[f"pg_has_role({role}, '{group}'::oid, 'USAGE')"] = "t" if member else "f"
    return values
