"""Whether a worker that has not declared its writes must be deleting the jobs that it finishes."""

import dataclasses
import re
from collections.abc import Collection, Sequence

from andon.db.ops import Op
from andon.sight import discovery, fixes
from andon.sight.access_path import Layer
from andon.sight.checks import access
from andon.sight.claim import RUNNING, STATUS_COLUMN, WAITING, Claim
from andon.sight.context import CheckContext
from andon.sight.known_queues import DELETES
from andon.sight.result import PASSED, CheckResult, as_a_doubt
from andon.sight.sql.catalog import Column, Relation
from andon.sight.sql.syntax import columns_of, strings, tokens
from andon.sight.sql.transaction import sql

UNFINISHED = {*WAITING, *RUNNING, "scheduled", "retry", "retrying", "failed", "error", "dead"}
# Fewer deletions than this may have been somebody's tidying up.
FEWEST_DELETIONS = 10

# A column that can say that a job is finished, or that makes a job run again and again.
FINISH_MARK = re.compile(
    r"status|state|phase|stage|step|result|outcome|output|response|done|finish|complet|process"
    r"|cron|interval|period|recur|repeat|every|^(next|last)_(?!attempt|retry|error)"
)
# A claim that is given up again, unlike a `claimed_at`, which may stay on a finished job.
TEMPORARY_CLAIM = re.compile(r"(?<!b)lock|lease|reserv|until|heartbeat|attempt|retr[yi]|^vt$")
LASTING_CLAIM = re.compile(r"claim|taken|pick|start|worker")
# When a job was made, may run or has failed, and whose it is.
ROUTING = re.compile(
    r"creat|insert|queue|updat|modif|schedul|availab|visible|^(run|execute|due)_|not_before"
    r"|fail|error|priority|tenant|type|kind|name|topic|channel"
)


def is_implied(context: CheckContext, table: Relation) -> bool:
    """The table has no way to mark a job as finished. If it might have one, this is False."""
    if not (table.is_table and discovery.looks_like_a_queue(table.bare_name, table.column)):
        return False
    wanted = context.wanted
    if wanted is None or "SELECT" in wanted or "SubPlan" in wanted:
        return False
    # The worker may finish a job by filling in anything that the poll asks about.
    polled = columns_of(wanted)
    names = {discovery.snake_case(name): column for name, column in table.column.items()}
    released = any(map(TEMPORARY_CLAIM.search, names))
    for name, column in names.items():
        if STATUS_COLUMN.search(name) and _has_no_finished_value(table, column):
            continue
        claims = TEMPORARY_CLAIM.search(name) or (released and LASTING_CLAIM.search(name))
        known = claims or ROUTING.search(name)
        telling = column.category in "BDET" or column.name in polled
        if FINISH_MARK.search(name) or (telling and not known):
            return False
    return True


def _has_no_finished_value(table: Relation, status: Column) -> bool:
    checks = tokens(table.checks or "")
    listed = status.name in checks and "ANY" in checks and "OR" not in checks
    values = {each.lower() for each in status.labels or (strings(checks) if listed else ())}
    return values <= UNFINISHED and bool(values & {*WAITING})


def check_by_history(
    context: CheckContext, layers: Sequence[Layer], claim: Claim, statuses: Collection[str | None]
) -> Op[CheckResult]:
    """A queue that could keep finished jobs may have none, as each was claimed and then deleted.

    `statuses` are those that its rows have. A worker that cannot delete leaves its jobs running.
    """
    values = {(each or "").lower() for each in statuses}
    if not (values & {*RUNNING} and values <= UNFINISHED):
        return PASSED
    deleting = dataclasses.replace(
        context, options=dataclasses.replace(context.options, writes=DELETES), other_writes=[]
    )
    result = yield from access.check(deleting, layers, claim, sees=True)
    if not result.verdict:
        return PASSED
    family = layers[-1].relation.family
    [(updated, deleted)] = yield from context.transaction.fetch(sql("past_writes"), family)
    # A job that is marked as finished, and pruned later, has been updated twice.
    if not FEWEST_DELETIONS <= deleted <= updated < 1.5 * deleted:
        return PASSED
    return as_a_doubt(with_hint(result, "Its finished jobs have been deleted so far"))


def with_hint(result: CheckResult, reason: str) -> CheckResult:
    """Say why a DELETE was asked for, and how to tell Sight that the worker needs none."""
    verdict = result.verdict
    if not (verdict and "DELETE" in f"{verdict.cause} {verdict.fix}".upper()):
        return result
    advice = f"{reason}. If the worker deletes none, say so with writes (--writes update)."
    fix = fixes.lines(verdict.fix, fixes.advice(advice))
    return CheckResult(dataclasses.replace(verdict, fix=fix))
