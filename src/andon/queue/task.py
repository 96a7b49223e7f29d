"""Tasks: what `@app.task` makes, and how they are enqueued."""

import functools
import inspect
import random
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, Generic, Never, ParamSpec, Self, TypeVar

import msgspec

from andon.db.database import Database
from andon.db.durations import Duration, seconds
from andon.db.names import fold
from andon.db.ops import Op
from andon.errors import GiveUp, Retry, UsageError
from andon.queue import job_scopes, schedules
from andon.queue.cron import Cron
from andon.queue.enqueue import arun, enqueue, run, scopes_given_here
from andon.queue.job import Job, signatures
from andon.queue.job_scopes import ScopeTemplates
from andon.queue.options import (
    MAX_PRIORITY,
    EnqueueOptions,
    checked_name,
    queue_name,
    whole_number,
)
from andon.queue.schedules import ScheduledJob
from andon.queue.signature import Signature, parameters_of
from andon.stop import scopes as scope_names

P = ParamSpec("P")
R = TypeVar("R")

DEFAULT_QUEUE = "default"
DEFAULT_RETRIES = 3
DEFAULT_BACKOFF = 1.0
LONGEST_BACKOFF = 3600.0

RetryOn = type[BaseException] | tuple[type[BaseException], ...] | Callable[[Exception], bool]


def _can_judge_errors(retry_on: object) -> bool:
    if not isinstance(retry_on, type | tuple):
        return callable(retry_on)
    kinds = retry_on if isinstance(retry_on, tuple) else (retry_on,)
    return all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds)


def _runner_for(function: Callable[..., Any], isolated: bool, threaded: bool) -> str:
    is_async = inspect.iscoroutinefunction(function)
    if threaded and is_async:
        raise UsageError("threaded=True is for a def. An async def already shares its process.")
    if threaded and isolated:
        raise UsageError("a task is threaded, in a shared process, or isolated, but not both.")
    if is_async:
        return "isolated" if isolated else "shared"
    return "shared" if threaded else "sync"


class TaskSpec(msgspec.Struct, frozen=True):
    """What a worker's supervisor knows of a task. It never imports the code."""

    name: str
    queue: str
    # "shared" for an async def or a threaded def, "isolated" for an async def with a process to
    # itself, and "sync" for any other def.
    runner: str
    retries: int
    backoff: float
    timeout: float | None
    priority: int
    scopes: frozenset[str]
    cron: Cron | None
    templates: ScopeTemplates
    parameters: tuple[str, ...]

    def cron_job(self) -> ScheduledJob:
        scopes = self.scopes | self.templates.fill("{}")
        return ScheduledJob(self.name, self.queue, self.priority, sorted(scopes))

    def carries(self, queue: str, given: Iterable[str]) -> frozenset[str]:
        """A job's scopes, but for its executor's."""
        built_in = (scope_names.ALL, f"queue:{queue}", f"task:{fold(self.name)}")
        return self.scopes.union(given, built_in)

    def retry_delay(self, failures: int) -> float:
        """It doubles each time. Jitter keeps jobs that failed together from returning together."""
        longest = min(self.backoff * 2.0 ** min(failures, 40), max(self.backoff, LONGEST_BACKOFF))
        return longest * random.uniform(0.5, 1)


class Task(Generic[P, R]):
    """A function that can be enqueued. Calling it still just calls it."""

    def __init__(
        self,
        database: Database,
        function: Callable[P, Any],
        passes_on: Mapping[str, inspect.Parameter] | None = None,
        *,
        name: str | None = None,
        queue: str = DEFAULT_QUEUE,
        retries: int = DEFAULT_RETRIES,
        retry_on: RetryOn = Exception,
        backoff: Duration = DEFAULT_BACKOFF,
        timeout: Duration | None = None,
        priority: int = 0,
        scopes: Iterable[str] = (),
        isolated: bool = False,
        threaded: bool = False,
        cron: str | None = None,
        timezone: str = "UTC",
    ) -> None:
        """`passes_on` is for a function that only hands its `args` and `kwargs` to another.

        It has that one's parameters, which are then what scopes name.
        """
        if not callable(function):
            raise UsageError(f"@app.task takes its options by name, as in name={function!r}.")
        self.name = checked_name(name or getattr(function, "__name__", None), "a task's name")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError(f'task "{self.name}" is a generator, so calling it would run nothing.')
        if not _can_judge_errors(retry_on):
            raise UsageError("retry_on is an exception class, a tuple of them, or a function.")
        own = parameters_of(function)
        self._parameters = own if passes_on is None else passes_on
        plain_scopes, templates = job_scopes.split(scopes)
        positional = None if passes_on is None else job_scopes.positional(passes_on)
        self.spec = TaskSpec(
            self.name,
            queue_name(queue),
            _runner_for(function, isolated, threaded),
            whole_number(retries, "retries", 0, 1_000_000),
            seconds(backoff, "backoff"),
            None if timeout is None else seconds(timeout, "timeout") or None,
            whole_number(priority, "a priority", -MAX_PRIORITY, MAX_PRIORITY),
            plain_scopes,
            None if cron is None else Cron.checked(cron, timezone),
            ScopeTemplates(templates, positional=positional).checked(self.name, self._parameters),
            tuple(own),
        )
        self.function = function
        self.signature = Signature(self.name, function)
        if cron is not None:
            self.signature.dump_one({}, ", which cron gives no arguments,")
            self.spec.cron_job()
        signatures.setdefault(database, {})[self.name] = self.signature
        self._database = database
        self._retry_on = retry_on
        spec = self.spec
        self.options = EnqueueOptions(spec.queue, spec.priority, spec.scopes, spec.templates)
        functools.update_wrapper(self, function, updated=())

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Task {self.name}>"

    def retries_on(self, error: BaseException) -> bool:
        if isinstance(error, Retry | GiveUp):
            return isinstance(error, Retry)
        if isinstance(self._retry_on, type | tuple):
            return self._retry_on is Exception or isinstance(error, self._retry_on)
        return isinstance(error, Exception) and bool(self._retry_on(error))

    def using(
        self,
        *,
        conn: object = None,
        delay: Duration | None = None,
        run_at: datetime | None = None,
        priority: int | None = None,
        queue: str | None = None,
        unique: str | None = None,
        scopes: Iterable[str] = (),
        detached: bool | None = None,
        expires: Duration | datetime | None = None,
        timeout: Duration | None = None,
        **unknown: Never,
    ) -> Self:
        """The same task, to be enqueued with these options. `scopes` adds to the task's own."""
        options = self.options.changed(
            conn=conn,
            delay=delay,
            run_at=run_at,
            priority=priority,
            queue=queue,
            unique=unique,
            scopes=scopes,
            detached=detached,
            expires=expires,
            timeout=timeout,
            **unknown,
        )
        if options.templates is not self.options.templates:
            templates = options.templates.checked(self.name, self._parameters)
            options = msgspec.structs.replace(options, templates=templates)
        task = object.__new__(type(self))
        vars(task).update(vars(self), options=options)
        return task

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        op = self._enqueue([self.signature.bind(args, kwargs)])
        [id] = run(op, self._database, self.options.conn)
        return Job(id, self._database, self._result_hint)

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        op = self._enqueue([self.signature.bind(args, kwargs)])
        [id] = await arun(op, self._database, self.options.conn)
        return Job(id, self._database, self._result_hint)

    def enqueue_many(self, calls: Iterable[Mapping[str, object]]) -> list[Job[R]]:
        """One job for each mapping of arguments: all of them, or none."""
        return run(self._enqueue_many(calls), self._database, self.options.conn)

    async def aenqueue_many(self, calls: Iterable[Mapping[str, object]]) -> list[Job[R]]:
        return await arun(self._enqueue_many(calls), self._database, self.options.conn)

    def schedule(
        self,
        name: str,
        *,
        cron: str,
        timezone: str = "UTC",
        arguments: Mapping[str, object] | None = None,
        scopes: Iterable[str] = (),
    ) -> None:
        """Enqueue a job at each tick, until `app.unschedule(name)`. A name's old schedule goes."""
        op = self.using(scopes=scopes)._schedule(name, cron, timezone, arguments)
        run(op, self._database, self.options.conn)

    async def aschedule(
        self,
        name: str,
        *,
        cron: str,
        timezone: str = "UTC",
        arguments: Mapping[str, object] | None = None,
        scopes: Iterable[str] = (),
    ) -> None:
        op = self.using(scopes=scopes)._schedule(name, cron, timezone, arguments)
        await arun(op, self._database, self.options.conn)

    def _schedule(
        self, name: str, cron: str, timezone: str, arguments: Mapping[str, object] | None
    ) -> Op[None]:
        options, expires = self.options, self.options.expires
        if options.delay or options.run_at or options.unique or isinstance(expires, datetime):
            raise UsageError("a schedule takes no delay, run_at, unique, or time to expire at.")
        if not isinstance(arguments, Mapping | None):
            raise UsageError(f"arguments are a mapping from name to value, not {arguments!r}.")
        line = self.signature.dump_one(arguments or {})
        scopes = job_scopes.within_limit(scopes_given_here(options), options.templates.fill(line))
        where = (options.queue, options.priority, scopes)
        job = ScheduledJob(self.name, *where, line, options.timeout, expires)
        return schedules.save(name, Cron.checked(cron, timezone), job)

    def _enqueue(self, calls: list[Mapping[str, object]]) -> Op[list[int]]:
        return enqueue(self.name, self.signature.dump(calls), self.options, calls)

    def _enqueue_many(self, calls: Iterable[Mapping[str, object]]) -> Op[list[Job[R]]]:
        if isinstance(calls, Mapping):
            raise UsageError("enqueue_many takes a list of mappings, one for each job.")
        if not (calls := list(calls)):
            return []
        ids = yield from self._enqueue(calls)
        database, hint = self._database, self._result_hint
        return [Job(id, database, hint) for id in ids]

    def _result_hint(self) -> object:
        return self.signature.returns
