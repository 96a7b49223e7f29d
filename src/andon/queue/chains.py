"""The scopes of a chain: a task that enqueues itself, directly or through others.

A chain that adds a scope at every link, such as `page:7`, cannot carry them all. It drops old ones,
and carries one scope that stands for them. A stop of a dropped scope stops that one too.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec

from andon.db.functions import explained
from andon.db.ops import Op, Query
from andon.queue import job_scopes
from andon.queue.options import EnqueueOptions
from andon.stop.fence import refusable

# Up to this many, a job's scopes are stored sorted. Further ones follow as they came.
SORTED_SCOPES = 8
# It leaves room for the scopes of a link's other children.
MAX_CHAIN_SCOPES = 64
# Well below that, so that few links need to drop any.
THINNED_SCOPES = 48

INHERITANCE = "SELECT andon.inheritance($1::bigint, $2::text)"
DROP = "CALL andon.drop_scopes($1::bigint, $2::bigint, $3::text[], NULL)"


def arrangement(job: Any, task: str, lines: str, options: EnqueueOptions) -> Op[job_scopes.Arrange]:
    """How to store the scopes of the jobs that `job`, if there is one, enqueues."""
    if not job or len(job.given) < SORTED_SCOPES:
        return job_scopes.within_limit
    [[text]] = yield from explained(Query(INHERITANCE, [job.id, task]))
    inherited, in_a_loop = msgspec.json.decode(text, type=tuple[list[str], bool])
    own = options.scopes | options.templates.fill(lines.partition("\n")[0])
    dropped: set[str] = set()
    if in_a_loop and len(own.union(inherited)) > MAX_CHAIN_SCOPES:
        dropped = _middle(inherited, own)
    if dropped:
        # Never on the caller's connection, whose transaction would hold up every stop.
        drop = refusable(explained(Query(DROP, [job.id, job.epoch, sorted(dropped)])))
        [[stand_in]] = job.database.run(drop)
        inherited = [scope for scope in inherited if scope not in dropped]
        inherited += [stand_in] if stand_in not in inherited else []
    return partial(_oldest_first, inherited, dropped)


def _oldest_first(
    inherited: list[str], dropped: set[str], given: frozenset[str], filled: frozenset[str]
) -> list[str]:
    new = ((given - dropped) | filled).difference(inherited)
    return job_scopes.counted([*inherited, *sorted(new)])


def _middle(inherited: Sequence[str], own: frozenset[str]) -> set[str]:
    """The scopes to drop, of the kinds that the link adds.

    Limits and budgets count only those that are kept, which are the oldest and the newest.
    """
    by_kind: dict[str, list[str]] = {_kind(scope): [] for scope in own}
    for scope in inherited:
        if scope not in own and _kind(scope) in by_kind:
            by_kind[_kind(scope)].append(scope)
    dropped = set()
    for _ in range(len(own.union(inherited)) - THINNED_SCOPES):
        if len(pile := max(by_kind.values(), key=len, default=[])) <= SORTED_SCOPES:
            break
        dropped.add(pile.pop(len(pile) // 2))
    return dropped


def _kind(scope: str) -> str:
    return scope[: scope.find(":") + 1]
