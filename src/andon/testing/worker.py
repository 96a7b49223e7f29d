"""A worker for tests: it runs jobs one by one in the calling process, and can skip time."""

import asyncio
import contextvars
import inspect
import math
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import resources
from typing import Any

import msgspec

from andon.db.connection import Connection
from andon.db.database import Database
from andon.db.durations import Duration, seconds
from andon.db.functions import call
from andon.db.login import Url
from andon.db.names import fold
from andon.db.ops import Query, Rows
from andon.errors import Stopped, UsageError
from andon.queue.attempts import AttemptEnd
from andon.queue.claim import Claimed, Claimer, Done, Group
from andon.queue.current import CurrentJob
from andon.queue.journal import Suspended
from andon.queue.options import queue_name
from andon.stop import commands
from andon.stop import scopes as scope_names
from andon.stop.block import Block, Host
from andon.stop.clock import clock
from andon.stop.gate import Grant, LeasedGate, View
from andon.stop.permit import finish_callbacks
from andon.worker.runner.execute import Arguments, Handler, JobExecutor, batch_of

NAME = "test worker"
LOOK_SECONDS = 0.02
GRANT, SKIP = (resources.files("andon.testing") / "worker.sql").read_text("utf-8").split(";\n")[:2]

# Anything else, such as Ctrl-C or pytest.fail(), is meant for the test.
ENDS_AN_ATTEMPT = (
    Exception,
    BaseExceptionGroup,
    Stopped,
    Suspended,
    SystemExit,
    asyncio.CancelledError,
)


class QueryingGate(LeasedGate):
    """Asks the database at every check, so it has no lease for a debugger to outlast."""

    def __init__(self, url: Url, on_news: Callable[[], None]) -> None:
        super().__init__(math.inf, clock)
        self.connection = Connection(url)
        # An epoch that no permit has passed at, so that no check takes the fast path.
        self.page = [math.inf, math.nan]
        self._gate = LeasedGate(math.inf, clock)
        self._on_news = on_news
        self._lock = threading.Lock()

    def view(self) -> View:
        with self._lock:
            if self.connection.closed:
                return self._gate.view()
            text = self.connection.fetch(Query(GRANT, [self._gate.view().epoch]))[0][0]
            news = self._gate.apply(msgspec.json.decode(text, type=Grant), None)
        if news:
            self._on_news()
        return self._gate.view()


class InlineHost(Host):
    """The executor, as the app's guards and jobs see it."""

    gate: Any
    draining = False

    def __init__(self, database: Database, scopes: frozenset[str]) -> None:
        self.name = NAME
        self.database = database
        self.scopes = scopes | {scope_names.ALL}
        self.gate = QueryingGate(database.url, self._interrupt)
        self.stops_ahead: dict[str, str | None] = {}
        self.stops_made: list[int] = []
        self._blocks: set[Block] = set()

    def open(self, block: Block) -> None:
        self._blocks.add(block)

    def close(self, block: Block) -> None:
        self._blocks.discard(block)
        if block.admitted and (refusal := block.refusal) and (job := block.job):
            job.revoke(Stopped(str(refusal), refusal.scope, refusal.epoch))

    def revoke(self, job: CurrentJob, why: Stopped) -> None:
        job.revoke(why)

    def call(self, job: CurrentJob, handler: Handler, arguments: Arguments) -> Any:
        return handler(**arguments)

    async def call_on_thread(self, job: CurrentJob, handler: Handler, arguments: Arguments) -> Any:
        return await asyncio.to_thread(handler, **arguments)

    def fetch(self, query: Query) -> Rows:
        return self.database.pool.fetch(query)

    async def afetch(self, query: Query) -> Rows:
        return await self.database.pool.afetch(query)

    def before_step(self, job: CurrentJob, name: str) -> None:
        if name in self.stops_ahead:
            scope = self.stops_ahead.pop(name) or f"task:{fold(job.kind.task.name)}"
            stop = commands.record(scope, f'before step "{name}"', None, NAME)
            self.stops_made.append(self.database.run(stop))

    def _interrupt(self) -> None:
        for block in list(self._blocks):
            if block.revoked:
                block.interrupt()


class InlineWorker:
    """Points an app at a database, until `close()`, and runs its jobs when it is told to."""

    def __init__(
        self, app: Any, url: str, *, queues: Iterable[str] = (), scopes: Iterable[str] = ()
    ) -> None:
        app.close()
        self._app = app
        self._host_before = app.host
        self._point_back = app.database.point_at(url)
        self._database: Database = app.database
        self._queues = {queue_name(queue) for queue in queues}
        self._host = app.host = InlineHost(app.database, app.scopes | scope_names.scopes(scopes))
        self._executor = JobExecutor(app, self._host, asyncio.run, ENDS_AN_ATTEMPT)
        self._id = str(uuid.uuid4())
        self._done: list[Done] = []
        self._ends: list[AttemptEnd] = []

    def close(self) -> None:
        finish_callbacks(1.0)
        self._host.sign_off()
        self._host.gate.connection.close()
        self._app.host = self._host_before
        self._point_back()

    def stop_at(self, step: str, scope: str | None = None) -> None:
        """Make a real stop when a job is next about to run this step. By default, of its task."""
        self._host.stops_ahead[step.strip()] = scope and scope_names.scope(scope)

    @property
    def stops(self) -> list[int]:
        """The epochs of the stops that `stop_at` has made."""
        return self._host.stops_made

    def run(self, ahead: Duration = 0) -> int:
        """Run jobs until none is due, and return the number of attempts.

        With `ahead`, that much time passes at once, and what falls due in it runs in its turn.
        """
        if asyncio._get_running_loop():
            raise UsageError("this test has an event loop. Use `await worker.arun()`.")
        with asyncio.Runner() as loop:
            for work in self._calls(seconds(ahead, "ahead")):
                context = contextvars.Context()
                if inspect.iscoroutinefunction(work):
                    loop.run(work(), context=context)
                else:
                    context.run(work)
        return self._attempts

    async def arun(self, ahead: Duration = 0) -> int:
        """The same on the test's event loop. A `def` job gets a thread."""
        for work in self._calls(seconds(ahead, "ahead")):
            running = work() if inspect.iscoroutinefunction(work) else asyncio.to_thread(work)
            await asyncio.create_task(running, context=contextvars.Context())
        return self._attempts

    def _calls(self, ahead: float) -> Iterator[Callable[[], Any]]:
        """Everything that one runner would call, from its start-up hooks to its shut-down hooks."""
        self._attempts = 0
        self._claimer = self._register()
        yield from self._app.startup_hooks
        while True:
            claimed, view = self._claim()
            if claimed.groups:
                self._attempts += 1
                yield self._start(claimed.groups[0], view.epoch)
            elif ahead > 0:
                skipped = min(ahead, max(claimed.due_in or ahead, 0.001))
                self._database.pool.fetch(Query(SKIP, [skipped]))
                ahead -= skipped
            else:
                break
        yield from reversed(self._app.shutdown_hooks)

    def _register(self) -> Claimer:
        tasks = self._app.tasks
        claimer = Claimer(self._id, sorted(self._queues or self._app.all_queues))
        specs = [task.spec for task in tasks.values()]
        self._database.run(claimer.register(specs, self._host.scopes, 1))
        claimer.serve(tasks)
        return claimer

    def _claim(self) -> tuple[Claimed, View]:
        run, claimer = self._database.run, self._claimer
        while True:
            moved, view = run(call("sweep", claimer.arrays[0])), self._host.gate.view()
            claimer.rewind()
            claimed = run(claimer.exchange(self._done, self._ends, 1, view.head))
            self._done, self._ends = [], []
            run(claimer.prepare(claimed))
            came_due = claimed.due_in is not None and claimed.due_in <= 0
            if claimed.groups or not (moved or claimed.more or claimed.behind or came_due):
                return claimed, view

    def _start(self, group: Group, epoch: int) -> Callable[[], Any]:
        [(job, handler, arguments)] = self._executor.unpack(group, epoch)
        job.kind.longest_stay = 0  # Its sleeps pass only when the test says so.
        run = self._run_sync if job.kind.task.spec.runner == "sync" else self._run_async
        self._timeout = group.spec(job.kind.task.spec).timeout
        return partial(run, job, handler, arguments)

    def _run_sync(self, job: CurrentJob, handler: Handler, arguments: Arguments) -> None:
        self._note(job, self._executor.run(job, handler, arguments))

    async def _run_async(self, job: CurrentJob, handler: Handler, arguments: Arguments) -> None:
        """Also do the supervisor's part: look for a time limit, a cancel and a stop."""
        task = asyncio.create_task(self._executor.arun(job, handler, arguments))
        began, imposed = clock(), None
        try:
            while not (await asyncio.wait([task], timeout=LOOK_SECONDS))[0]:
                if (imposed := self._imposed(job, began)) or job.revoked:
                    job.revoke(job.refusal or Stopped((imposed and imposed.error) or "cancelled"))
                    break
        finally:
            task.cancel()
        end = await task
        self._note(job, imposed or end)
        if imposed and imposed.is_failure:
            await self._executor.atell_imposed(job.kind.task.name, imposed)

    def _imposed(self, job: CurrentJob, began: float) -> AttemptEnd | None:
        if (limit := self._timeout) and clock() - began > limit:
            return batch_of(job).timed_out(job.id, limit)
        if (*job.identity(), True) in self._database.run(self._claimer.held()):
            return batch_of(job).cancelled(job.id)
        return None

    def _note(self, job: CurrentJob, end: str | AttemptEnd) -> None:
        if isinstance(end, str):
            self._done.append(Done([job.id], [job.attempt], end))
        else:
            self._ends.append(end)
