"""`App`: the one object that users hold."""

import logging
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypedDict, TypeVar, Unpack, overload
from weakref import WeakValueDictionary

from andon.calls.call import action_guard
from andon.db.database import Database
from andon.db.durations import Duration, seconds
from andon.db.ops import Op, Pause
from andon.db.sync_async import awaitable, blocking
from andon.errors import SetupError, Unreachable, UsageError
from andon.management import JobOrId, Management
from andon.observe.log import event
from andon.queue import enqueue, hints, manage, submit
from andon.queue.job import Job, job_id
from andon.queue.options import queue_name, whole_number
from andon.queue.task import DEFAULT_QUEUE, RetryOn, Task
from andon.stop import commands
from andon.stop import scopes as scope_names
from andon.stop.block import Host
from andon.stop.clock import clock
from andon.stop.guard import DEFAULT_WAIT, Guard
from andon.stop.lease import DEFAULT_LEASE, lease_seconds
from andon.stop.permit import current_permit
from andon.stop.receipt import Receipt

if TYPE_CHECKING:
    from andon.observe.alerts import Alert
    from andon.queue.events import Event, EventFeed

P = ParamSpec("P")
R = TypeVar("R")
Hook = TypeVar("Hook", bound=Callable[[], object])
FailureHook = TypeVar("FailureHook", bound=Callable[[Job[Any], Any], object])

_apps: "WeakValueDictionary[Database, App]" = WeakValueDictionary()


class TaskOptions(TypedDict, total=False):
    name: str
    queue: str
    retries: int
    retry_on: RetryOn
    backoff: Duration
    timeout: Duration | None
    priority: int
    scopes: Iterable[str]
    isolated: bool
    threaded: bool
    cron: str
    timezone: str


class TaskDecorator:
    """Makes a function a task of an app, with the options that `@app.task(...)` was given."""

    def __init__(self, app: "App", options: TaskOptions) -> None:
        self._app = app
        self._options = options

    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]]) -> Task[P, R]: ...

    @overload
    def __call__(self, function: Callable[P, R]) -> Task[P, R]: ...

    def __call__(self, function: Callable[P, Any]) -> Task[P, Any]:
        task: Task[P, Any] = Task(self._app.database, function, **self._options)
        if (other := self._app.tasks.get(task.name)) and _origin(other) != _origin(task):
            raise UsageError(
                f'two tasks are named "{task.name}": {_origin(other)} and {_origin(task)}. '
                "Give one another name, with @app.task(name=...)."
            )
        self._app.tasks[task.name] = task
        return task


def _origin(task: Task[..., Any]) -> str:
    return f"{task.function.__module__}.{getattr(task.function, '__qualname__', task.name)}"


class App(Management):
    """An application's tasks, guards and commands, on one database.

    It connects on first use, to `url` or else to ANDON_DATABASE_URL. If the login rotates, `url` or
    `password` is a function, which is called for each new connection.
    Its workers take jobs from its tasks' queues, from `default`, and from `queues`.
    `name`, `scopes` and `lease` describe this process as an executor, if it uses `guard`.
    Every method that waits for the database has a twin for `await`, whose name starts with `a`.
    """

    def __init__(
        self,
        url: str | Callable[[], str] | None = None,
        *,
        password: Callable[[], str] | None = None,
        queues: Iterable[str] = (),
        name: str | None = None,
        scopes: Iterable[str] = (),
        lease: Duration = DEFAULT_LEASE,
        on_alert: "Callable[[Alert], object] | None" = None,
    ) -> None:
        super().__init__(Database(url, password))
        self.tasks: dict[str, Task[..., Any]] = {}
        self.queues = set(map(queue_name, [queues] if isinstance(queues, str) else queues))
        self.name = name
        self.scopes = scope_names.scopes(scopes) | scope_names.inherited()
        self.lease = lease_seconds(lease)
        self.on_alert = on_alert
        self.startup_hooks: list[Callable[[], object]] = []
        self.shutdown_hooks: list[Callable[[], object]] = []
        self.failure_hooks: list[Callable[[Job[Any], BaseException], object]] = []
        # A worker's runner puts its own here.
        self.host: Host | None = None
        self._feeds: dict[tuple[int, bool], EventFeed] = {}
        self._lock = threading.Lock()
        _apps[self.database] = self

    @overload
    def task(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> Task[P, R]: ...

    @overload
    def task(self, function: Callable[P, R], /) -> Task[P, R]: ...

    @overload
    def task(self, /, **options: Unpack[TaskOptions]) -> TaskDecorator: ...

    def task(self, function: Any = None, /, **options: Unpack[TaskOptions]) -> Any:
        """Make a `def` or an `async def` a task."""
        hints.refuse_unknown(options, TaskOptions.__annotations__, "@app.task")
        decorator = TaskDecorator(self, options)
        return decorator if function is None else decorator(function)

    @property
    def all_queues(self) -> set[str]:
        return {DEFAULT_QUEUE, *self.queues, *(task.spec.queue for task in self.tasks.values())}

    def on_startup(self, hook: Hook) -> Hook:
        """Run this in each runner process before its first job. It may be an `async def`."""
        self.startup_hooks.append(hook)
        return hook

    def on_shutdown(self, hook: Hook) -> Hook:
        """Run this in each runner process that ends by itself, after its last job."""
        self.shutdown_hooks.append(hook)
        return hook

    def on_failure(self, hook: FailureHook) -> FailureHook:
        """Call this in a runner, with the job and its exception, when a job has failed for good."""
        self.failure_hooks.append(hook)
        return hook

    def guard(
        self,
        *scopes: str,
        action: str | None = None,
        ref: object = None,
        wait: Duration = DEFAULT_WAIT,
    ) -> Guard:
        """Put a block or a function under the stop. With `action`, it is a call.

        A call is recorded, and comes under budgets and the limits on calls.
        """
        patience = DEFAULT_WAIT if wait is DEFAULT_WAIT else seconds(wait, "wait")
        if action:
            return action_guard(self.executor, scope_names.scopes(scopes), action, ref, patience)
        return Guard(self.executor, scope_names.scopes(scopes), patience)

    def executor(self) -> Host:
        """The executor that its guards run under, for adapters that make guards of their own."""
        if host := self.host:
            return host
        # In a runner, another app for the worker's database is part of that worker too.
        host = _apps[workers].host if (workers := self.database.of_worker) else None
        if host and self.scopes <= host.scopes:
            return host
        from andon.stop.local import LocalHost

        with self._lock:
            url = self.database.url
            self.host = self.host or LocalHost(
                url, self.name, self.scopes, self.lease, self.on_alert
            )
            return self.host

    def close(self) -> None:
        """Sign off as an executor and close the connections. The app can be used again."""
        if self.host:
            self.host.sign_off()
        for feed in self._feeds.values():
            feed.close()
        self.database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stop(
        self,
        scope: str,
        reason: str = "",
        *,
        key: str | None = None,
        who: str | None = None,
        timeout: Duration = commands.DEFAULT_TIMEOUT,
        on_change: Callable[[Receipt], object] | None = None,
    ) -> Op[Receipt]:
        """Stop a scope, and wait up to `timeout` for its receipt to be final."""
        patience = seconds(timeout, "timeout")
        epoch = yield from commands.record(scope, reason, key, who)
        try:
            receipt = yield from self._receipt(epoch, timeout=patience, on_change=on_change)
        except (SetupError, Unreachable) as error:
            # Raising would suggest that nothing was stopped.
            text = f"stop {epoch} is recorded, but its receipt cannot be read: {error}"
            event("receipt_unreadable", text, logging.WARNING)
            return commands.unconfirmed(self.database.address, epoch, scope, reason, who)
        yield from self._catch_up(epoch)
        return receipt

    def _receipt(
        self,
        epoch: int,
        *,
        timeout: Duration | None = None,
        on_change: Callable[[Receipt], object] | None = None,
    ) -> Op[Receipt]:
        """How a stop stands, which can take a lease to find out. With `timeout`, wait for more."""
        whole_number(epoch, "an epoch", 0, commands.MAX_EPOCH)
        patience = None if timeout is None else seconds(timeout, "timeout")
        return commands.follow(self.database.address, epoch, patience, manage.near_names, on_change)

    def _resume(
        self,
        scope: str,
        epoch: int,
        *,
        reason: str = "",
        who: str | None = None,
        requeue: bool = False,
    ) -> Op[int]:
        """Lift the stop made at `epoch`, and return the new epoch."""
        whole_number(epoch, "an epoch", 0, commands.MAX_EPOCH)
        if requeue:
            yield from manage.resume_and_requeue(scope, epoch, reason, who)
        resumed = yield from commands.resume(scope, epoch, reason, who)
        yield from self._catch_up(resumed)
        return resumed

    def _catch_up(self, epoch: int) -> Op[None]:
        """So that this process's next guard already knows what this process has just done."""
        deadline = clock() + 2
        while self.host and self.host.gate.granted and clock() < deadline:
            if self.host.gate.view().epoch >= epoch:
                return
            yield Pause(0.001)

    def enqueue(
        self, task: str, arguments: Mapping[str, object] | None = None, /, **keywords: Any
    ) -> Job[Any]:
        """Enqueue by name, without the task's code. The options are those of `task.using`."""
        op = submit.by_name(self.tasks, task, arguments, keywords)
        return Job(enqueue.run(op, self.database, keywords.get("conn")), self.database)

    async def aenqueue(
        self, task: str, arguments: Mapping[str, object] | None = None, /, **keywords: Any
    ) -> Job[Any]:
        op = submit.by_name(self.tasks, task, arguments, keywords)
        return Job(await enqueue.arun(op, self.database, keywords.get("conn")), self.database)

    def events(self, job: JobOrId, after: int | str | None = 0) -> "Iterator[Event]":
        """What a job emits after this offset, as it comes, until the job ends."""
        return self._feed().follow(job_id(job), after)

    def aevents(self, job: JobOrId, after: int | str | None = 0) -> "AsyncIterator[Event]":
        return self._feed().afollow(job_id(job), after)

    def _feed(self) -> "EventFeed":
        from andon.queue.events import EventFeed

        # A job's readers open no connection, as a worker has a fixed number.
        listens = not ((permit := current_permit()) and permit.job)
        with self._lock:
            if (key := (os.getpid(), listens)) not in self._feeds:
                self._feeds[key] = EventFeed(self.database, listens)
            return self._feeds[key]

    stop, astop = blocking(_stop, urgent=True), awaitable(_stop, urgent=True)
    receipt, areceipt = blocking(_receipt, urgent=True), awaitable(_receipt, urgent=True)
    resume, aresume = blocking(_resume), awaitable(_resume)
