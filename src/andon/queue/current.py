"""`andon.current_job()`: what a handler can do with the job that it is running."""

import asyncio
import functools
import inspect
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import AbstractContextManager
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

import msgspec

from andon.db.database import Database
from andon.db.durations import Duration, seconds
from andon.db.functions import call
from andon.db.names import fold
from andon.db.ops import Op
from andon.db.sync_async import awaitable, blocking
from andon.errors import GiveUp, Stopped, TimedOut, UsageError
from andon.observe import traces
from andon.queue import codec, step_codec
from andon.queue.claim import Group
from andon.queue.event_writer import EventBuffer, check_size
from andon.queue.job import Approval, Job
from andon.queue.journal import Journal, enclosing
from andon.queue.options import checked_name
from andon.queue.outage import surely
from andon.queue.steps import Unit, wait
from andon.queue.task import Task
from andon.stop.gate import Gate
from andon.stop.permit import Permit, current

P = ParamSpec("P")
R = TypeVar("R")

# Seconds that an attempt may last for each step that it has replayed: about a hundred times what
# the replay took. So a loop that sleeps spends little of its time replaying, however long it is.
STAY_PER_STEP = 0.001
LONGEST_STAY = 60.0
STAY_SHARE_OF_TIMEOUT = 0.05


class Setting(Protocol):
    """The process that a job runs in."""

    database: Database
    gate: Gate
    scopes: frozenset[str]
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
    failures: int
    trace: str | None
    # For how many seconds at most an attempt may keep its slot through sleeps.
    longest_stay: float

    @classmethod
    def of(cls, setting: Setting, task: Task[..., Any], group: Group, epoch: int) -> "Kind":
        given = task.spec.scopes.union(group.scopes or ())
        scopes = task.spec.carries(group.queue, given) | setting.scopes
        counts = (epoch, group.attempt, group.failures)
        # A job without retries would fail of a crash that it outlives by waiting.
        stay = LONGEST_STAY if task.spec.retries else 0
        if timeout := task.spec.timeout if group.timeout is None else group.timeout:
            stay = min(stay, timeout * STAY_SHARE_OF_TIMEOUT)
        return cls(setting, task, group.queue, scopes, given, *counts, group.trace, stay)

    @property
    def package(self) -> str:
        """The top-level package or module of the task's code."""
        package = (getattr(self.task.function, "__module__", None) or "").partition(".")[0]
        # A Django task runs in a function of ours, and is named after its own module.
        return self.task.name.partition(".")[0] if package == "andon" else package


def _awaitable_wait(
    method: Callable[Concatenate["CurrentJob", P], Op[R]],
) -> Callable[Concatenate["CurrentJob", P], Coroutine[Any, Any, R]]:
    """Like `awaitable`, but parallel branches share the one read of the journal."""

    @functools.wraps(twin := awaitable(method))
    async def call(job: "CurrentJob", /, *args: P.args, **kwargs: P.kwargs) -> R:
        await job.journal_of().aload()
        return await twin(job, *args, **kwargs)

    return call


class CurrentJob(Permit):
    """The running job. It is its own `permit`."""

    __slots__ = ("id", "job_resources", "journal", "kind", "task")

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
        self.job_resources: Any = None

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

    @overload
    def step(self, name: str, function: Task[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...

    @overload
    def step(
        self, name: str, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...

    def step(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` and store its result, unless an earlier attempt already has."""
        if isinstance(function, Task):
            function = function.function
        if inspect.iscoroutinefunction(function):
            raise UsageError(f'step "{name}" is an async def. Use `await job.astep(...)`.')
        hint = step_codec.hint_of(function)
        with Unit(self, checked_name(name, "a step's name")) as step:
            step.find_origin(self.kind.package, _all_arguments(function, args, kwargs))
            if (stored := self.database.run(step.recall())) is None:
                with _span(step):
                    stored = self._run_step(step, hint, function, args, kwargs)
        return step_codec.load(stored, hint, self.database)

    @overload
    async def astep(
        self, name: str, function: Task[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...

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
        if isinstance(function, Task):
            function = function.function
        hint = step_codec.hint_of(function)
        with Unit(self, checked_name(name, "a step's name")) as step:
            step.find_origin(self.kind.package, _all_arguments(function, args, kwargs))
            if (stored := await step.arecall()) is None:
                with _span(step):
                    if inspect.iscoroutinefunction(function):
                        stored = function(*args, **kwargs)
                    else:
                        work = (step, hint, function, args, kwargs)
                        stored = await asyncio.to_thread(self._run_step, *work, may_await=True)
                    if not isinstance(stored, str):
                        await step.asave(stored := _dump(step, await stored, hint))
        return step_codec.load(stored, hint, self.database)

    def _run_step(
        self,
        step: Unit,
        hint: object,
        function: Any,
        args: Any,
        kwargs: Any,
        may_await: bool = False,
    ) -> Any:
        """Its stored result, or else the awaitable that the function returned."""
        value = function(*args, **kwargs)
        with step.journal.storing():
            if may_await and inspect.isawaitable(value):
                return value
            self.database.run(step.save(stored := _dump(step, value, hint)))
            return stored

    def admit(self, step: str) -> Op[None]:
        """Let a step begin, unless the job is stopped or its worker wants it back."""
        self.kind.setting.before_step(self, step)
        # A job without retries may not be started twice, so it keeps its slot to the end.
        if self.kind.setting.draining and self.kind.task.spec.retries:
            yield from self.journal_of().park(None)
        self.pass_gate()

    def may_stay(self, until: float) -> bool:
        """Whether to keep the slot through a sleep, rather than replay its steps after it."""
        self.pass_gate()
        journal, kind = self.journal_of(), self.kind
        allowed = min(len(journal.stored) * STAY_PER_STEP, kind.longest_stay)
        return until < journal.began + allowed and not kind.setting.draining

    def emit(self, value: object) -> None:
        """Append a JSON value to the job's events. It waits only if the database is far behind."""
        if (events := self._emit(value)).is_full:
            self.database.run(events.flush(lambda: self.revoked))

    async def aemit(self, value: object) -> None:
        if (events := self._emit(value)).is_full:
            await self.database.arun(events.flush(lambda: self.revoked))

    def _emit(self, value: object) -> EventBuffer:
        self.pass_gate()
        check_size(line := codec.dump_unmasked(value, "an event"))
        return self.journal_of().emit([line], enclosing.get())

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
        return [Job(id, self.database) for id in codec.load(ids)]

    def _approve(
        self, name: str, details: object = None, timeout: Duration | None = None
    ) -> Op[Approval]:
        """Give up the slot until a person has answered. With no answer in time, it is no."""
        name = fold(checked_name(name, "an approval's name"))
        asked = codec.dump_sorted(details, f'the details of approval "{name}"')
        answer = codec.load((yield from self._wait("approval", name, timeout, asked)))
        return Approval(**answer, job=self.id, name=name, details=details)

    def _progress(self, value: object) -> Op[None]:
        """Store how far the job has got, for `andon jobs show` and the board."""
        self.pass_gate()
        text = codec.dump(value, "the progress")
        yield from surely(lambda: call("save_progress", *self.identity(), text))

    sleep, asleep = blocking(_sleep), _awaitable_wait(_sleep)
    wait_for, await_for = blocking(_wait_for), _awaitable_wait(_wait_for)
    wait_for_children = blocking(_wait_for_children)
    await_for_children = _awaitable_wait(_wait_for_children)
    approve, aapprove = blocking(_approve), _awaitable_wait(_approve)
    progress, aprogress = blocking(_progress), awaitable(_progress)

    def _wait(
        self, kind: str, subject: str, timeout: Duration | None, asked: str | None = None
    ) -> Op[str]:
        patience = None if timeout is None else seconds(timeout, "timeout")
        return wait(self, kind, subject, patience, asked)

    def pass_gate(self) -> None:
        """Raise `Stopped` unless the job, and any guard that the caller is in, may go on."""
        self.check()
        if (permit := current.get()) and permit is not self:
            permit.check()
        if self.journal_of().over:
            raise Stopped(f"attempt {self.attempt} of job {self.id} is over")

    def journal_of(self) -> Journal:
        """Its journal, which is made on first use."""
        if self.journal is None:
            journal = Journal(self)
            # Another thread may have been quicker.
            self.journal = self.journal or journal
        return self.journal

    @property
    def database(self) -> Database:
        return self.kind.setting.database

    @property
    def installation(self) -> str:
        return self._gate.view().installation


def _all_arguments(function: object, args: Any, kwargs: Any) -> Iterator[object]:
    if isinstance(function, functools.partial):
        yield from (*function.args, *function.keywords.values())
    yield from (*args, *kwargs.values())


def _span(step: Unit) -> AbstractContextManager[Any]:
    return traces.span(f"step {step.key}", job=step.job.id)


def _dump(step: Unit, value: object, hint: object) -> str:
    try:
        return step_codec.dump(value, hint, f'the result of step "{step.key}"')
    except UsageError as error:
        raise GiveUp(str(error)) from None  # A retry would do the step again.


def current_job() -> CurrentJob:
    permit = current.get()
    if not isinstance(job := permit and permit.job, CurrentJob):
        raise UsageError(
            "no job is running here. A thread gets its job only if it is started with "
            "asyncio.to_thread, or in contextvars.copy_context().run."
        )
    return job


def _before_fork() -> None:
    """What the new process enqueues belongs in the same journal."""
    if isinstance(job := (permit := current.get()) and permit.job, CurrentJob):
        job.journal_of().positions.share()


os.register_at_fork(before=_before_fork)
