"""A job, as those who enqueue or look at it see it."""

from collections.abc import Callable
from datetime import datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar
from weakref import WeakKeyDictionary

import msgspec
from msgspec.structs import replace

from andon.db.database import Database
from andon.db.durations import Duration, seconds
from andon.db.functions import call_json, explained, storable
from andon.db.ops import Op, Pause, Query
from andon.db.sync_async import awaitable, blocking
from andon.errors import JobFailed, TimedOut, Unreachable, UsageError
from andon.queue import codec, result_codec, spending, typed_json, words
from andon.queue.signature import Signature
from andon.stop.clock import clock

R = TypeVar("R")

# Each app's tasks by name, for jobs that are known only by their id.
signatures: WeakKeyDictionary[Database, dict[str, Signature]] = WeakKeyDictionary()

# Even with no time left, a wait for a result gives the database this long to answer.
LAST_LOOK_SECONDS = 0.5

ENDING = "SELECT * FROM andon.read_ending($1::bigint)"


class JobState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    DONE = "done"
    FAILED = "failed"
    STOPPED = "stopped"
    CANCELLED = "cancelled"


class AttemptError(msgspec.Struct, frozen=True):
    attempt: int
    at: datetime
    executor: str | None
    error: str
    traceback: str | None


class Step(msgspec.Struct, frozen=True):
    """A stored step, durable call or wait."""

    name: str
    at: datetime
    finished: bool
    # In its JSON form.
    result: Any = None
    # step; reply or tool, for a durable call; or sleep, signal, children or approval.
    kind: str = "step"
    # The job's latest attempt went by without coming to it, so its code has probably changed.
    skipped: bool = False


class Approval(msgspec.Struct, frozen=True):
    """A question to a person. It is true only if they said yes."""

    approved: bool | None
    who: str | None = None
    reason: str | None = None
    job: int = 0
    name: str = ""
    digest: str = ""
    details: Any = None
    asked_at: datetime | None = None
    expires_at: datetime | None = None
    answered_at: datetime | None = None

    def __bool__(self) -> bool:
        return bool(self.approved)

    def parsed(self) -> "Approval":
        """From the database, whose details are still JSON text."""
        return replace(self, details=codec.load(self.details))


class JobRecord(msgspec.Struct):
    """Everything that is stored about one job."""

    id: int
    task: str
    queue: str
    state: JobState
    priority: int
    attempt: int
    failures: int
    scopes: list[str]
    parent: int | None
    unique_key: str | None
    enqueued_at: datetime
    run_at: datetime | None
    started_at: datetime | None
    finished_at: datetime | None
    waiting_for: str | None
    # It was cancelled while running, and its worker has not yet ended it.
    cancelling: bool
    # The epoch of the stop that interrupted it.
    stop: int | None
    error: str | None
    arguments: Any
    result: Any
    progress: Any
    errors: list[AttemptError]
    steps: list[Step]
    approvals: list[Approval]


class Ending(NamedTuple):
    state: str
    # As `result_codec` stored it.
    result: str | None
    error: str | None


def job_id(job: "int | Job[Any]") -> int:
    id = getattr(job, "id", job)
    if type(id) is not int or not 0 < id < 2**63:
        raise UsageError(f"a job's id is a positive whole number, not {job!r}.")
    return id


def read(id: int, step_results: bool = False) -> Op[JobRecord]:
    """Its steps' results can be large, so they are None unless they are asked for."""
    # As text, since Django's connection would decode JSON in its own way.
    rows = yield from explained(Query("SELECT andon.read_job($1::bigint)::text", [id]))
    record = msgspec.json.decode(rows[0][0], type=JobRecord)
    for name in ("arguments", "result", "progress"):
        setattr(record, name, codec.load(getattr(record, name)))
    if step_results and record.steps:
        rows = yield from explained(
            Query("SELECT * FROM andon.read_step_results($1::bigint)", [id])
        )
        results = {name: typed_json.json_form(text) for name, text in rows}
        record.steps = [replace(step, result=results.get(step.name)) for step in record.steps]
    record.approvals = [approval.parsed() for approval in record.approvals]
    return record


def retry_from(ids: list[int], step: str, dry_run: bool = False) -> Op[list[str]]:
    """Run one job again from a step or a wait. Returns the names of the steps that it forgot."""
    if len(ids) != 1:
        raise UsageError("a retry from a step takes the id of one job.")
    if not isinstance(step, str) or not step.strip():
        raise UsageError(f"give the name of a step, as `andon jobs show {ids[0]}` lists it.")
    job = yield from read(job_id(ids[0]))
    keys = {name: key for key, name in words.step_names([each.name for each in job.steps]).items()}
    key = keys.get(step.strip(), step)
    return (yield from call_json(list[str], "retry_from", job.id, storable(key), dry_run))


class Job(typed_json.JobReference, Generic[R]):
    """A job's `id`, its `result()`, and the fields of `JobRecord`.

    From `app.job`, or after `refresh()`, the fields are those of that moment. Otherwise each is
    read from the database when it is asked for.
    """

    __slots__ = ("_hint", "_record", "database", "id")

    if TYPE_CHECKING:
        task: str
        queue: str
        state: JobState
        attempt: int
        error: str | None
        errors: list[AttemptError]
        steps: list[Step]

    def __init__(
        self,
        id: int,
        database: Database,
        hint: Callable[[], object] | None = None,
        record: JobRecord | None = None,
    ) -> None:
        self.id = id
        self.database = database
        self._hint = hint
        self._record = record

    def __getattr__(self, name: str) -> Any:
        if name not in JobRecord.__struct_fields__:
            raise AttributeError(f"a job has no {name!r}")
        return getattr(self._record or self.database.run(read(self.id, name == "steps")), name)

    @property
    def record(self) -> JobRecord:
        return self._record or self.database.run(read(self.id, step_results=True))

    @property
    def calls(self) -> list[spending.CallRecord]:
        """Its own calls to models and tools, of all its attempts, as they are now."""
        return self.database.run(spending.calls_of(self.id))

    @property
    def usage(self) -> spending.Totals:
        """What its calls and those of its descendants have used so far."""
        return self.database.run(spending.usage_of(self.id))

    async def acalls(self) -> list[spending.CallRecord]:
        return await self.database.arun(spending.calls_of(self.id))

    async def ausage(self) -> spending.Totals:
        return await self.database.arun(spending.usage_of(self.id))

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other.id == self.id

    def __hash__(self) -> int:
        return self.id

    def result(self, timeout: Duration | None = None) -> R:
        """Wait for what the handler returned. Raises `JobFailed`, or `TimedOut`."""
        return self.database.run(self._result(timeout))

    async def aresult(self, timeout: Duration | None = None) -> R:
        return await self.database.arun(self._result(timeout))

    def _result(self, timeout: Duration | None) -> Op[R]:
        started, patience = clock(), None if timeout is None else seconds(timeout, "timeout")
        while True:
            why = "has not finished"
            left = (
                None if patience is None else max(started + patience - clock(), LAST_LOOK_SECONDS)
            )
            try:
                if ending := (yield from _ending(self.id, left)):
                    break
            except Unreachable as error:
                why = f"cannot be read ({error})"
            waited = clock() - started
            if patience is not None and waited >= patience:
                raise TimedOut(
                    f"job {self.id} {why} after {patience:g} s. See `andon why {self.id}`."
                )
            yield Pause(min(max(waited / 10, 0.001), 0.25))
        if (state := JobState(ending.state)) is not JobState.DONE:
            reason = f": {ending.error}" if ending.error else ""
            raise JobFailed(f"job {self.id} is {state}{reason}", self.id, state)
        hint = self._hint() if self._hint else (yield from self._look_up_hint())
        result: R = result_codec.load(ending.result, hint, lambda id: Job(id, self.database))
        return result

    def _look_up_hint(self) -> Op[object]:
        record = self._record or (yield from read(self.id))
        signature = signatures.get(self.database, {}).get(record.task)
        return signature.returns if signature else Any

    def _refresh(self) -> Op[Self]:
        self._record = yield from read(self.id, step_results=True)
        return self

    refresh, arefresh = blocking(_refresh), awaitable(_refresh)


def _ending(id: int, timeout: float | None) -> Op[Ending | None]:
    rows = yield from explained(Query(ENDING, [id], timeout))
    return None if rows[0][0] is None else Ending(*rows[0])
