"""Looking at the queue, and changing it by hand."""

import difflib
import re
import shlex
from datetime import datetime

import msgspec

from andon.db.calls import call, call_json, explained, storable
from andon.db.durations import seconds
from andon.db.ops import Op, Query
from andon.errors import UsageError
from andon.queue import codec
from andon.queue.job import Approval
from andon.queue.task import checked_name, whole_number
from andon.stop import scopes

MAX_LIMIT = 1_000_000_000


class QueueStatus(msgspec.Struct, frozen=True):
    name: str
    # Due, including those that a stop or a limit holds back.
    due: int
    scheduled: int
    running: int
    waiting: int
    # For how many seconds the oldest due job has been due.
    oldest_due: float | None


class Unserved(msgspec.Struct, frozen=True):
    """Jobs are due, and no live worker takes this task from this queue."""

    queue: str
    task: str

    @property
    def message(self) -> str:
        return (
            f'jobs of task "{self.task}" are due in queue "{self.queue}", and no worker takes them'
        )

    @property
    def fix(self) -> str:
        command = f"andon worker MODULE:APP --queue {shlex.quote(self.queue)}"
        return f"start a worker whose app has this task: {command}"


class Backlog(msgspec.Struct, frozen=True):
    running: int
    queued: int
    stopped: int


class KnownScope(msgspec.Struct, frozen=True):
    scope: str
    executors: int
    jobs: int
    seen_at: datetime
    stopped: bool


class Limit(msgspec.Struct, frozen=True):
    scope: str
    concurrency: int | None
    # At most `rate` starts in any `per` seconds.
    rate: int | None
    per: float | None


def queues() -> Op[list[QueueStatus]]:
    return call_json(list[QueueStatus], "queue_status")


def unserved() -> Op[list[Unserved]]:
    return call_json(list[Unserved], "unserved")


def backlog(scope: str) -> Op[Backlog]:
    return call_json(Backlog, "backlog", scopes.scope(scope))


def known_scopes() -> Op[list[KnownScope]]:
    return call_json(list[KnownScope], "list_scopes")


def near_names(scope: str) -> Op[list[str] | None]:
    """None if something carries the scope, else the closest scopes that something does."""
    if (yield from call("knows_scope", scope)):
        return None
    names = [known.scope for known in (yield from known_scopes())]
    same_value = [name for name in names if name.partition(":")[2] == scope.rpartition(":")[2]]
    return list(dict.fromkeys([*same_value, *difflib.get_close_matches(scope, names, 5)]))[:5]


def cancel(ids: list[int]) -> Op[list[int]]:
    rows = yield from explained(Query("SELECT andon.cancel(VARIADIC $1::bigint[])", [ids]))
    return list(rows[0][0])


def retry(ids: list[int]) -> Op[list[int]]:
    rows = yield from explained(Query("SELECT andon.retry(VARIADIC $1::bigint[])", [ids]))
    return list(rows[0][0])


def requeue_stopped(epoch: int) -> Op[list[int]]:
    return call("requeue_stopped", epoch)


def signal(job: int, name: str, payload: object) -> Op[None]:
    name = checked_name(name, "a signal's name")
    yield from call("signal_text", job, name, codec.dump(payload, "the signal's payload"))


def approve(
    job: int, approved: bool, name: str | None, digest: str | None, reason: str | None, who: str
) -> Op[Approval]:
    if not isinstance(approved, bool):
        raise UsageError(f"an answer is True or False, not {approved!r}.")
    texts = (text and storable(text) for text in (name, digest, reason, who))
    return (yield from call_json(Approval, "approve", job, approved, *texts)).parsed()


def pending_approvals(job: int | None = None) -> Op[list[Approval]]:
    pending = yield from call_json(list[Approval], "pending_approvals", job)
    return [approval.parsed() for approval in pending]


def set_limit(scope: str, concurrency: int | None, rate: str | None) -> Op[None]:
    if concurrency is not None:
        whole_number(concurrency, "a concurrency", 0, MAX_LIMIT)
    count, per = (None, None) if rate is None else parse_rate(rate)
    arguments = (storable(scope), concurrency, count, per)
    yield from explained(Query("CALL andon.change_limit($1, $2, $3, $4)", arguments))


def limits() -> Op[list[Limit]]:
    return call_json(list[Limit], "read_limits")


def parse_rate(rate: str) -> tuple[int, float]:
    """From `100/m`, `100 per minute` or `5/10s` to a count and its span in seconds."""
    pattern = r"([1-9][0-9]{0,8}|[1-9][0-9]{0,2}(?:[,_][0-9]{3}){1,2})\s*(?:/|per\s)\s*(.+)"
    if parts := re.fullmatch(pattern, str(rate).strip().lower()):
        span = parts[2] if parts[2][0] in "0123456789." else "1" + parts[2]
        if per := seconds(span, "a rate's span"):
            return int(re.sub("[,_]", "", parts[1])), per
    raise UsageError(f"a rate is a whole number per length of time, as in 100/m, not {rate!r}.")
