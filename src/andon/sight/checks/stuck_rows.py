"""Rows that are visible and yet stay: under a lock, with no taker, or with a misspelt status."""

import difflib
import math
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass

from andon.db.ops import Op, Pause, Query
from andon.errors import DatabaseError
from andon.sight import fixes
from andon.sight.claim import FINISHED, RUNNING, SET_ASIDE, WAITING, Claim
from andon.sight.context import CheckContext
from andon.sight.result import PASSED, CheckResult
from andon.sight.sql.catalog import Relation
from andon.sight.sql.syntax import literal, strings, tokens
from andon.sight.sql.transaction import sql
from andon.sight.verdict import State, Verdict

SAMPLE = 100
STATUS_SAMPLE = 10_000
RECENT = 1000
FIRST_PAUSE = 0.01
LONGEST_WAIT = 1.0
ROW_LOCKERS = ("RowShareLock", "RowExclusiveLock")
TABLE_LOCKS = ("ShareLock", "ShareRowExclusiveLock", "ExclusiveLock", "AccessExclusiveLock")


@dataclass(frozen=True)
class LockHolder:
    """A transaction that keeps jobs or their table locked."""

    pid: int | None
    transaction: str
    prepared: str | None
    user: str | None
    state: str | None
    wrote: bool
    certain: bool

    def __str__(self) -> str:
        if self.prepared:
            return f"prepared transaction {literal(self.prepared)}"
        return f"process {self.pid} ({', '.join(filter(None, (self.user, self.state)))})"

    @property
    def fix(self) -> str:
        if self.pid and not self.prepared:
            return fixes.end_transaction(self.pid, self.transaction)
        return fixes.end_prepared(self.prepared or "")


def holders(
    oids: Sequence[int], modes: Sequence[str], xids: Sequence[str] = ()
) -> Op[list[LockHolder]]:
    found = [
        LockHolder(*row) for row in (yield Query(sql("holders"), [oids, list(modes), list(xids)]))
    ]
    return [holder for holder in found if holder.certain] or found


def describe_holders(found: Sequence[LockHolder], relation: str) -> tuple[str, str]:
    """Who holds the lock, and the fix."""
    if len(found) != 1:
        who = "one of " + ", ".join(map(str, found[:10])) if found else "another transaction"
        return who, fixes.find_lock_holders(relation)
    return str(found[0]), found[0].fix


def _identity(relation: Relation) -> dict[str, str]:
    if relation.addressable:
        return {"key": "concat(tableoid, ctid)", "locker": "xmax::text"}
    readable = ", ".join(column.name for column in relation.columns if column.readable)
    return {"key": f"md5(ROW({readable})::text)", "locker": "''"}


def look(context: CheckContext, table: Relation, *, locks: bool) -> Op[Verdict]:
    """Working, idle or stalled. `locks` is whether this role may try to lock rows."""
    transaction, options, history = context.transaction, context.options, context.history
    parts = {"target": context.target, "due": context.due_now, "limit": SAMPLE}
    parts |= _identity(context.relation)
    known = set(history.held_since)
    pause = FIRST_PAUSE
    while True:
        yield from transaction.send(*context.planner_settings)
        due = yield from transaction.fetch(sql("due_rows", **parts))
        # A row that nobody has ever locked is free, and is spared a lock of ours.
        touched = [key for key, locker in due if locker != "0"] if locks else []
        held: dict[str, str] = {}
        if touched:
            among = "true"
            if context.relation.addressable:
                places = ",".join(f'"{key[key.index("(") :]}"' for key in touched)
                among = f"ctid = ANY ('{{{places}}}')"
            held = {row[0]: row[1] for row in (yield Query(sql("held_rows", among=among, **parts)))}
            yield from transaction.undo()
        now = time.monotonic()
        # Only the rows that were locked at the first look are waited for.
        if pause == FIRST_PAUSE:
            history.held_since = {key: history.held_since.get(key, now) for key in held}
        else:
            history.held_since = {k: since for k, since in history.held_since.items() if k in held}
        left = min(history.held_since.values(), default=math.inf) + options.patience - now
        if left <= 0:
            return (yield from _stalled(context, table, held, first=not known & set(held)))
        if left > LONGEST_WAIT:
            return _unclaimed(context, [row[0] for row in due]) or context.verdict(
                State.WORKING if due else State.IDLE
            )
        yield Pause(min(pause, left))
        pause *= 2


def _stalled(
    context: CheckContext, table: Relation, held: dict[str, str], *, first: bool
) -> Op[Verdict]:
    stuck = context.history.held_since
    found = yield from holders(table.family, ROW_LOCKERS, [held[key] for key in stuck])
    who, fix = describe_holders(found, table.name)
    jobs = f"{len(stuck)} due job{'s' * (len(stuck) > 1)} in {context.relation.name}"
    claiming = found and all(each.wrote and each.pid for each in found)
    if first and claiming and not context.options.auditing:
        wait = fixes.advice("The next check will tell whether it is stuck.")
        return context.unproven(f"{who} is in the middle of changing {jobs}", wait)
    seconds = time.monotonic() - min(stuck.values())
    patience = "If workers keep a job locked while it runs, set patience above the longest job."
    return context.verdict(
        State.STALLED,
        f"{who} has kept {jobs} locked for {seconds:.0f} s or more",
        fixes.lines(fix, fixes.advice(patience)),
    )


def _unclaimed(context: CheckContext, due: Sequence[str]) -> Verdict | None:
    history, limit, now = context.history, context.options.unclaimed_after, time.monotonic()
    if limit is None:
        return None
    # The clock restarts whenever one of the same jobs is taken, so a backlog that moves is fine.
    still = history.waiting.intersection(due) or frozenset(due)
    if still != history.waiting:
        history.waiting, history.waiting_since = still, now
    if not still or now - history.waiting_since < limit:
        return None
    count = f"{len(still)}{' or more' if len(still) == SAMPLE else ''}"
    return context.verdict(
        State.STALLED,
        f"nobody has taken {count} of the due jobs in {context.relation.name} "
        f"for {now - history.waiting_since:.0f} s",
        fixes.advice("Start a worker. If one is running, audit its role: andon audit --role ROLE"),
    )


def newest(relation: Relation) -> str:
    """The clause that puts the newest rows first, if there is a cheap one."""
    key = relation.column.get(relation.key or "")
    return f"ORDER BY {key.name} DESC" if key and key.category == "N" and key.readable else ""


def sample_statuses(context: CheckContext, claim: Claim) -> Op[list[str | None] | None]:
    """The statuses of the first rows and the newest. None if they tell nothing."""
    status, relation, declared = claim.status, context.relation, context.options.statuses
    if not (status and claim.verbatim) or (status.category == "N" and declared is None):
        return None
    order = newest(relation)
    if not order and relation.addressable and relation.kind == "r":
        [(pages,)] = yield from context.transaction.fetch(sql("pages"), [relation.oid])
        order = f"WHERE ctid >= '({max(pages - 3, 0)},0)'"
    parts = {"status": status.name, "target": context.target, "newest": order}
    found = yield from context.transaction.attempt(
        context.transaction.fetch(sql("statuses", limit=STATUS_SAMPLE, recent=RECENT, **parts))
    )
    return None if isinstance(found, DatabaseError) else [value for (value,) in found]


def check_statuses(
    context: CheckContext, claim: Claim, found: Sequence[str | None] | None
) -> Op[tuple[CheckResult, list[str]]]:
    """Also returns the statuses that are harmless. A cached check lets only those pass."""
    status, relation, declared = claim.status, context.relation, context.options.statuses
    if not status or found is None:
        return PASSED, []
    harmless = [*claim.waiting, *(declared or (*RUNNING[:2], *FINISHED[:2], *SET_ASIDE[:1]))]
    meant = claim.waiting[0]
    allowed = status.labels or strings(tokens(relation.checks or ""))
    result = PASSED
    for value in found:
        if value in claim.waiting or value in (declared or ()):
            continue
        misspelt = value is not None and any(_alike(value, each) for each in claim.waiting)
        synonym = (value or "").lower() in WAITING and value not in allowed
        if value is not None and not (misspelt or synonym or declared is not None):
            harmless.append(value)
            continue
        result = CheckResult(result.verdict)
        test = f"{status.name} " + ("IS NULL" if value is None else f"= {literal(value)}")
        if context.options.only and not (yield from _in_scope(context, test)):
            continue
        cause = f"rows of {relation.name} have {test}, and the poll asks for {literal(meant)}"
        listed = fixes.advice("If that status is meant, list every status in statuses (--status).")
        if misspelt:
            update = f"UPDATE {relation.name} SET {status.name} = {literal(meant)} WHERE {test};"
            fix = fixes.lines(fixes.advice("Correct the producer, and then:"), update, listed)
            return CheckResult(context.blind(cause, fix)), []
        if declared is not None:
            fix = fixes.lines(fixes.advice("Correct the producer."), listed)
            return CheckResult(context.blind(cause, fix)), []
        result = CheckResult(context.unproven(cause, listed))
    return result, harmless


def _in_scope(context: CheckContext, test: str) -> Op[bool]:
    statement = f"SELECT FROM {context.target} WHERE {test} AND ({context.options.only}) LIMIT 1"
    return bool((yield from context.transaction.attempt(context.transaction.fetch(statement))))


def _alike(found: str, meant: str) -> bool:
    found, meant = (re.sub(r"[\W_]+", "", each.lower()) for each in (found, meant))
    if found == meant:
        return True
    # One letter off, in a word that is none of the usual ones: not "sending" for "pending".
    return (
        found[:1] == meant[:1]
        and abs(len(found) - len(meant)) <= 1
        and len(meant) > 5
        and found not in (*RUNNING, *FINISHED, *SET_ASIDE)
        and difflib.SequenceMatcher(None, found, meant).ratio() >= 0.85
    )
