"""The supervisor: the process that holds a worker's grant. It runs none of the user's code."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from andon.db.login import Url
from andon.db.url import describe
from andon.errors import AndonError, SetupError, UsageError
from andon.observe.alerts import Alerts
from andon.observe.health import Health
from andon.observe.health_server import serve
from andon.observe.log import event
from andon.process.freeze_policy import FreezePolicy, RunUntil
from andon.sight.verdict import State
from andon.stop.clock import clock
from andon.stop.gate import DEADLINE, LeasedGate, Stop, View
from andon.stop.lease import GRACE, ExecutorReport, Identity
from andon.stop.renewer import Renewer
from andon.stop.scopes import ALL
from andon.worker.messages import Exited, Fork, Forked, Manifest
from andon.worker.shared_gate import SharedGateWriter
from andon.worker.supervisor.callbacks import CallbackProcess
from andon.worker.supervisor.database_loop import DatabaseLoop
from andon.worker.supervisor.enforcer import Enforcer
from andon.worker.supervisor.fetcher import Fetcher
from andon.worker.supervisor.handle import ForkServerHandle
from andon.worker.supervisor.maintenance import RESCUE_SECONDS, Maintenance
from andon.worker.supervisor.outcomes import OutcomeBuffer
from andon.worker.supervisor.placement import PoolLimits
from andon.worker.supervisor.relay import RelayServer
from andon.worker.supervisor.runner_pool import RunnerPool
from andon.worker.supervisor.state import WorkerState

DEFAULT_CONCURRENCY = 10
DEFAULT_DRAIN = 25.0
TICK_SECONDS = 0.05
# How long a worker that is ending keeps trying to store its last outcomes.
FLUSH_SECONDS = 5.0


@dataclass(frozen=True)
class Settings:
    """The options of `andon worker`."""

    reference: str
    url: str | None = None
    queues: Sequence[str] = ()
    concurrency: int = DEFAULT_CONCURRENCY
    processes: int = 1
    scopes: frozenset[str] = frozenset()
    name: str | None = None
    lease: float | None = None
    drain: float = DEFAULT_DRAIN
    rescue_after: float = RESCUE_SECONDS
    max_jobs: int | None = None
    max_memory: int | None = None
    preload: bool = False
    http: str | None = None
    json_logs: bool = False
    log_level: str = "info"


class Supervisor:
    """The supervisor puts a worker's parts together, passes events between them, and ends them."""

    def __init__(
        self,
        settings: Settings,
        manifest: Manifest,
        fork_server: ForkServerHandle,
        shared_gate: SharedGateWriter,
    ) -> None:
        self._settings = settings
        self._fork_server = fork_server
        self._shared_gate = shared_gate
        self._loop = asyncio.get_running_loop()
        self._address = describe(manifest.url)
        tasks = {task.name: task for task in manifest.tasks}
        queues = sorted(set(settings.queues) or manifest.queues)
        own = (settings.scopes | manifest.scopes) - {ALL}
        lease = manifest.lease if settings.lease is None else settings.lease
        self._identity = me = Identity.here("worker", settings.name or manifest.name, own, lease)
        pattern = Fork(0, "", me.name, own | {ALL}, settings.concurrency, me.id, manifest.url)
        url: Url = manifest.url
        callback = None
        if manifest.has_alert_callback or manifest.url_rotates:
            callbacks = CallbackProcess(fork_server, pattern, self._fail)
            callback = callbacks.tell if manifest.has_alert_callback else None
            url = callbacks.url if manifest.url_rotates else url
        self._alerts = Alerts(me.name, callback)
        self._relay = relay = RelayServer(url)
        self._outcomes = outcomes = OutcomeBuffer()
        renewal = (settings.drain, settings.max_jobs, settings.max_memory)
        limits = PoolLimits(settings.concurrency, settings.processes, *renewal)
        self._pool = pool = RunnerPool(fork_server, pattern, tasks, limits, outcomes, relay, self)
        self._enforcer = enforcer = Enforcer(pool, outcomes)
        claiming, spare, slow = self._database_loops = (
            DatabaseLoop(url, self._on_notification, self._on_doubt),
            DatabaseLoop(url, None, lambda: None),
            DatabaseLoop(url, None, lambda: None),
        )
        self._fetcher = Fetcher(
            me.id,
            pattern.scopes,
            queues,
            tasks,
            settings.concurrency,
            pool,
            enforcer,
            outcomes,
            claiming,
            spare,
            self.on_progress,
        )
        self._maintenance = maintenance = Maintenance(
            me.id,
            manifest.tasks,
            enforcer,
            outcomes,
            self._alerts,
            settings.rescue_after,
            bool(settings.http),
            claiming,
            slow,
            self._on_doubt,
            pool.note_failure,
        )
        self._state = WorkerState(
            self._fetcher, pool, outcomes, [claiming, slow], relay, self._alerts
        )
        self._gate = LeasedGate(me.lease, clock)
        self._freeze_policy = FreezePolicy(me.lease)
        self._renewer = Renewer(
            url,
            me,
            self._gate,
            self,
            self._alerts,
            maintenance.note_silence,
            relay.fetch_from_thread,
        )
        self._served = sorted(
            ((queue, task) for queue in queues for task in tasks),
            key=lambda pair: tasks[pair[1]].queue != pair[0],
        )
        self._carried = {
            scope
            for task in manifest.tasks
            for queue in queues
            for scope in task.carries(queue, ())
        } - {ALL}
        self._failure: BaseException | None = None
        self._drain_until: float | None = None
        self._ticked_at = clock()

    async def run(self) -> None:
        self._loop.set_exception_handler(self._on_bug)
        self._fork_server.listen(self._on_fork_server, self._on_fork_server_death)
        for number in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(number, self._drain)
        with (
            serve(self._settings.http, self._health)
            if self._settings.http
            else contextlib.nullcontext()
        ):
            event(
                "started",
                f"worker {self._identity.name} has started",
                database=self._address,
                queues=sorted(self._fetcher.queues),
                concurrency=self._settings.concurrency,
            )
            self._pool.freeze()
            self._renewer.note_scopes(self._carried)
            self._renewer.thread.start()
            database_loops = [
                asyncio.create_task(database_loop.run()) for database_loop in self._database_loops
            ]
            for database_loop in database_loops:
                database_loop.add_done_callback(self._on_database_loop_end)
            try:
                await self._until(lambda: self._drain_until is not None)
                await self._shut_down()
            finally:
                for database_loop in database_loops:
                    database_loop.cancel()
                await asyncio.to_thread(self._renewer.close, lambda: not self._pool.states)
                self._relay.close()
                self._alerts.close()
        if self._failure:
            raise self._failure
        event("ended", f"worker {self._identity.name} has ended")

    async def _until(self, condition: Callable[[], object], limit: float = float("inf")) -> None:
        deadline = clock() + limit
        while not condition() and clock() < deadline:
            self._tick()
            await asyncio.sleep(TICK_SECONDS if self._drain_until is None else TICK_SECONDS / 5)

    def _tick(self) -> None:
        pool, failure, before = self._pool, self._renewer.failure, self._ticked_at
        self._ticked_at = now = clock()
        self._enforcer.tick(TICK_SECONDS)
        pool.replenish()
        if self._state.update(pool.frozen_since is None or self._gate.granted, failure):
            self._renewer.hurry()
        if int(now / 60) != int(before / 60):
            self._renewer.note_scopes(self._carried)
        if not self._renewer.thread.is_alive():
            self._fail(AndonError("the thread that renews the grant died"))
        if not pool.has_started and pool.broken:
            self._fail(AndonError(pool.broken))
        if isinstance(failure, SetupError | UsageError) and not self._gate.view().head:
            self._fail(failure)

    async def _shut_down(self) -> None:
        """Stop claiming, drain while still renewing, flush, and only then give up the grant."""
        pool = self._pool
        await self._until(lambda: not pool.running or clock() >= (self._drain_until or 0))
        self._enforcer.hand_back()
        await self._until(lambda: not pool.running, GRACE * 2)
        pool.close()
        await self._until(lambda: not pool.states, 15)
        # Periodic tasks take turns, so after a check-in no claim is still on its way.
        maintenance, since = self._maintenance, clock()

        def flushed() -> bool:
            maintenance.check_in.hurry()
            checked_in = maintenance.checked_in_at > since and maintenance.counted
            return not self._outcomes and bool(checked_in or maintenance.check_in.trouble)

        await self._until(flushed, FLUSH_SECONDS)

    def _drain(self) -> None:
        """A second signal ends the wait."""
        again = self._drain_until is not None
        self._drain_until = clock() + (0 if again else self._settings.drain)
        self._pool.drain()
        if not (again or self._failure):
            text = f"claiming no more; running jobs have {self._settings.drain:g} s to finish"
            event("draining", text, running=self._pool.running)

    def _fail(self, error: BaseException | None) -> None:
        """A worker with a part missing would look alive, so it ends, and can be restarted."""
        if self._failure is None:
            self._failure = error
            self._drain()
            self._drain_until = clock()

    def _on_fork_server_death(self) -> None:
        self._fail(AndonError("the process that starts the runners has died"))
        if self._fork_server.kill_all():
            self._pool.on_all_killed()

    def _on_database_loop_end(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            self._fail(task.exception())

    def _on_bug(self, _: object, context: dict[str, Any]) -> None:
        error = context.get("exception") or AndonError(context["message"])
        event("worker_failed", context["message"], logging.CRITICAL, exc_info=error)
        self._fail(error)

    def _on_notification(self, queue: str) -> None:
        if not queue:
            self._maintenance.check_in.hurry()
        elif queue in self._fetcher.queues:
            self._fetcher.expect_jobs()

    def _on_fork_server(self, message: object) -> None:
        if isinstance(message, Forked):
            self._pool.on_forked(message)
        elif isinstance(message, Exited):
            self._pool.on_exited(message)
        else:
            self._pool.freeze()
            self._fetcher.reconcile_soon()

    def _on_doubt(self) -> None:
        self._fetcher.doubt()

    def on_room(self) -> None:
        self._fetcher.exchange_soon()

    def on_progress(self) -> None:
        self._renewer.hurry()

    def on_outdated(self, why: str) -> None:
        if self._drain_until is None:
            event("code_changed", f"{why}, so this worker drains and exits", logging.WARNING)
            self._drain()
            self._failure = AndonError(f"{why}. Start the worker again.")

    def on_scopes(self, scopes: Iterable[str]) -> None:
        self._renewer.note_scopes(scopes)

    def granted(self, news: Sequence[Stop]) -> None:
        view, policy = self._gate.view(), self._freeze_policy
        policy.granted(self._gate.page[DEADLINE], bool(news))
        self._shared_gate.publish(view, policy.deadline)
        self._loop.call_soon_threadsafe(self._on_grant, list(news), view, policy.freeze_at)

    def _on_grant(self, news: list[Stop], view: View, freeze_at: float) -> None:
        self._fork_server.tell(RunUntil(freeze_at))
        self._enforcer.granted(news, view, freeze_at)
        if view is not self._fetcher.view:
            self._fetcher.see(view)
        if self._pool.frozen_since is not None:
            self._fetcher.reconcile_soon()

    def condition(self, stops: Sequence[Stop]) -> ExecutorReport:
        """Answered on the event loop. If that is stuck nothing is renewed, and the work freezes."""
        answer = Future[ExecutorReport]()

        def give() -> None:
            verdict, progress = self._state.verdict, self._enforcer.progress(stops)
            state = State.STOPPED if self._fetcher.stopped and verdict.healthy else verdict.state
            answer.set_result(
                ExecutorReport(state, progress, self._pool.running, verdict.cause, verdict.fix)
            )

        self._loop.call_soon_threadsafe(give)
        return answer.result(self._identity.lease)

    def _health(self) -> Health:
        queues, view = self._maintenance.queues, self._fetcher.view
        return Health(
            clock() - self._ticked_at < 30 and self._renewer.alive,
            self._state.verdict.state,
            max(view.epoch, 0),
            self._pool.running,
            len(view.in_force),
            dict(self._outcomes.finished),
            dict(self._outcomes.seconds),
            {queue.name: queue.due for queue in queues},
            {queue.name: queue.oldest_due or 0 for queue in queues},
            served=self._served,
            spending=self._maintenance.spending,
        )
