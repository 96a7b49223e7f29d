"""`andon.current_job()`: what a handler can do with the job that it is running."""

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import Any, ParamSpec, Protocol, TypeVar, overload

import msgspec

from andon.db.calls import call
from andon.db.database import Database
from andon.db.durations import Duration, seconds
from andon.db.names import fold
from andon.db.ops import Op, Pause
from andon.db.twins import awaitable, blocking
from andon.errors import Blind, GiveUp, Stopped, TimedOut, Unreachable, UsageError
from andon.observe import traces
from andon.queue import codec
from andon.queue.job import Approval, Job
from andon.queue.task import Task, checked_name
from andon.stop.fence import refusable
from andon.stop.gate import Gate
from andon.stop.permit import Permit, current

P = ParamSpec("P")
R = TypeVar("R")


class Suspended(BaseException):
    """Unwinds a handler that is giving up its slot. It runs again from the top, later."""

    def __init__(self, waiting_for: str | None, until: datetime | None = None) -> None:
        super().__init__(waiting_for)
        # None if it is only being handed back, by a worker that is draining.
        self.waiting_for = waiting_for
        self.until = until


class Setting(Protocol):
    """The process that a job runs in."""

    database: Database
    gate: Gate
    draining: bool

    def before_step(self, job: "CurrentJob", name: str) -> None: ...


class Kind(msgspec.Struct):
    """What the jobs of one group share."""

    setting: Setting
    task: Task[..., Any]
    queue: str
    scopes: frozenset[str]
    given: frozenset[str]
    epoch: int
    attempt: int
    trace: str | None


class Waited(msgspec.Struct):
    result: str | None
    until: datetime | None = None


class Journal:
    """What one attempt has done so far. Most jobs never need one."""

    def __init__(self) -> None:
        self.names: dict[str, int] = {}
        self.steps_running = 0
        # Between a step's return and its commit, when an interruption would have it repeated.
        self.saving = False
        self.suspended: Suspended | None = None
        self.over = False


class CurrentJob(Permit):
    """The running job. It is its own `permit`."""

    __slots__ = ("belongings", "id", "journal", "kind", "task")

    def __init__(self, id: int, kind: Kind) -> None:
        # Permit.__init__, spelled out: this runs for every job, and the call would double its cost.
        self.id = id
        self.kind = kind
        self._gate = kind.setting.gate
        self.scopes = kind.scopes
        self.given = kind.given
        self._passed = self.epoch = kind.epoch
        self._anchor = self._ended = self._callbacks = None
        self.journal: Journal | None = None
        # Both are its runner's: the asyncio task that runs it, and what it has started.
        self.task: asyncio.Task[None] | None = None
        self.belongings: Any = None

    @property
    def attempt(self) -> int:
        return self.kind.attempt

    @property
    def permit(self) -> Permit:
        return self

    @property
    def job(self) -> "CurrentJob":
        return self

    def identity(self) -> tuple[int, int]:
        return self.id, self.kind.attempt

    def __repr__(self) -> str:
        return f"<CurrentJob {self.id}, attempt {self.attempt}>"

    def step(self, name: str, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call `function` and store its result, unless an earlier attempt already has."""
        if inspect.iscoroutinefunction(function):
            raise UsageError(f'step "{name}" is an async def. Use `await job.astep(...)`.')
        key, stored = self.database.run(self._recall(name))
        if stored is None:
            with _Running(self, key):
                stored = self._do(key, function, args, kwargs)
        return codec.load(stored, _returns(function))  # type: ignore[no-any-return]

    @overload
    async def astep(
        self, name: str, function: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...

    @overload
    async def astep(
        self, name: str, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...

    async def astep(
        self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """The same. A function that is no `async def` runs on a thread."""
        key, stored = await self.database.arun(self._recall(name))
        if stored is None:
            with _Running(self, key):
                if inspect.iscoroutinefunction(function):
                    outcome = function(*args, **kwargs)
                else:
                    outcome = await asyncio.to_thread(self._do, key, function, args, kwargs, True)
                stored = outcome if isinstance(outcome, str) else await self._ado(key, outcome)
        return codec.load(stored, _returns(function))

    def _do(self, key: str, function: Any, args: Any, kwargs: Any, may_await: bool = False) -> Any:
        journal = self._journal()
        value = function(*args, **kwargs)
        journal.saving = True
        try:
            if may_await and inspect.isawaitable(value):
                return value
            return self.database.run(self._save(key, value))
        finally:
            journal.saving = False

    async def _ado(self, key: str, work: Awaitable[object]) -> str:
        saving = self.database.arun(self._save(key, await work))
        # Outside the job's context, so that a stop does not cancel it with the job's other tasks.
        task = asyncio.create_task(saving, context=contextvars.Context())
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            await asyncio.wait([task])
            raise

    def _recall(self, name: str) -> Op[tuple[str, str | None]]:
        key, stored = self._key(checked_name(name, "a step's name")), None
        self._pass_gate()
        if self.attempt > 1 and (stored := (yield from _surely("read_step", self.id, key))):
            return key, stored
        self.kind.setting.before_step(self, name)
        # A job without retries may not be started twice, so it keeps its slot to the end.
        if self.kind.setting.draining and self.kind.task.spec.retries:
            raise self._suspend(None, None)
        self._pass_gate()
        return key, None

    def _save(self, key: str, value: object) -> Op[str]:
        try:
            stored = codec.dump(value, f'the result of step "{key}"')
        except UsageError as error:
            raise GiveUp(str(error)) from None  # A retry would do the step again.
        yield from _surely("save_step", *self.identity(), key, stored)
        return stored

    def _sleep(self, duration: Duration) -> Op[None]:
        """Give up the slot, and go on after this long."""
        yield from self._wait("sleep", "", seconds(duration, "a sleep"))

    def _wait_for(self, signal: str, timeout: Duration | None = None) -> Op[Any]:
        """Give up the slot until this signal comes, and return its payload. Raises `TimedOut`."""
        signal = fold(checked_name(signal, "a signal's name"))
        if not (payload := (yield from self._wait("signal", signal, timeout))):
            raise TimedOut(f'signal "{signal}" did not come in time')
        return codec.load(payload)

    def _wait_for_children(self, timeout: Duration | None = None) -> Op[list[Job[Any]]]:
        """Give up the slot until every job that this one enqueued has ended, and return them."""
        if not (ids := (yield from self._wait("children", "", timeout))):
            raise TimedOut("the job's children did not end in time")
        return [Job(id, self.database, _no_hint) for id in codec.load(ids)]

    def _approve(
        self, name: str, details: object = None, timeout: Duration | None = None
    ) -> Op[Approval]:
        """Give up the slot until a person has answered. With no answer in time, it is no."""
        name = fold(checked_name(name, "an approval's name"))
        asked = codec.dump(details, f'the details of approval "{name}"')
        # In one order, so that equal details have one digest however they were built.
        asked = codec.dump(msgspec.to_builtins(codec.parse(asked), order="sorted"), name)
        answer = codec.load((yield from self._wait("approval", name, timeout, asked)))
        return Approval(**answer, job=self.id, name=name, details=details)

    def _progress(self, value: object) -> Op[None]:
        """Store how far the job has got, for `andon jobs show` and the board."""
        self._pass_gate()
        yield from _surely("save_progress", *self.identity(), codec.dump(value, "the progress"))

    sleep, asleep = blocking(_sleep), awaitable(_sleep)
    wait_for, await_for = blocking(_wait_for), awaitable(_wait_for)
    wait_for_children = blocking(_wait_for_children)
    await_for_children = awaitable(_wait_for_children)
    approve, aapprove = blocking(_approve), awaitable(_approve)
    progress, aprogress = blocking(_progress), awaitable(_progress)

    def _wait(
        self, kind: str, subject: str, timeout: Duration | None, asked: str | None = None
    ) -> Op[str]:
        what = f"{kind} {subject}".strip()
        patience = None if timeout is None else seconds(timeout, "timeout")
        self._pass_gate()
        arguments = (self._key(f"({what})"), kind, subject, patience, asked)
        reply = yield from _surely("wait", *self.identity(), *arguments)
        waited = msgspec.json.decode(reply, type=Waited)
        if waited.result is None:
            raise self._suspend(what, waited.until)
        return waited.result

    def _suspend(self, what: str | None, until: datetime | None) -> Suspended:
        """It is remembered, as the handler may swallow it. Parallel branches add theirs."""
        journal = self._journal()
        if other := journal.suspended:
            what = what and other.waiting_for and f"{other.waiting_for}, {what}"
            until = min(filter(None, (until, other.until)), default=None)
        journal.suspended = Suspended(what, until)
        return journal.suspended

    def _pass_gate(self) -> None:
        self.check()
        if (permit := current.get()) and permit is not self:
            permit.check()
        if self._journal().over:
            raise Stopped(f"attempt {self.attempt} of job {self.id} is over")

    def _key(self, name: str) -> str:
        """A name that comes up again, as in a loop, is a new step each time."""
        names = self._journal().names
        key = name
        while key in names:
            names[name] += 1
            key = f"{name} #{names[name]}"
        names[key] = 1
        return key

    def _journal(self) -> Journal:
        if self.journal is None:
            self.journal = Journal()
        return self.journal

    @property
    def database(self) -> Database:
        return self.kind.setting.database


class _Running:
    """Counts a step as under way, so that its attempt does not end before it is stored."""

    def __init__(self, job: CurrentJob, key: str) -> None:
        self._journal = job._journal()
        self._span = traces.span(f"step {key}", job=job.id)

    def __enter__(self) -> None:
        self._journal.steps_running += 1
        self._span.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._journal.steps_running -= 1
        self._span.__exit__(*error)


def _surely(function: str, *arguments: object) -> Op[Any]:
    """Outlast an outage, which costs a job nothing. Its worker ends it if that takes too long."""
    while True:
        try:
            return (yield from refusable(call(function, *arguments)))
        except (Unreachable, Blind):
            yield Pause(0.2)


def _returns(function: Callable[..., object]) -> object:
    return function if isinstance(function, type) else codec.hint_of(function, "return")


def _no_hint() -> object:
    return Any


def current_job() -> CurrentJob:
    permit = current.get()
    if not isinstance(job := permit and permit.job, CurrentJob):
        raise UsageError(
            "no job is running here. A thread gets its job only if it is started with "
            "asyncio.to_thread, or in contextvars.copy_context().run."
        )
    return job
