"""What a worker does for the whole fleet. There is no leader: each does it, and races are safe."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import msgspec

from andon.calls import metrics
from andon.calls.upkeep import ROUND_SECONDS, CallUpkeep
from andon.db.functions import as_json, call, call_json
from andon.db.ops import Op
from andon.observe.alerts import Alerts
from andon.observe.log import event
from andon.observe.spending import Spending
from andon.queue import claim, manage
from andon.queue.attempts import AttemptEnd
from andon.queue.scheduler import LOOK_SECONDS, Scheduler
from andon.queue.task import TaskSpec
from andon.stop.clock import clock
from andon.stop.expiry import ExpiryTimer, Lease
from andon.worker.supervisor.database_loop import DatabaseLoop
from andon.worker.supervisor.enforcer import Enforcer
from andon.worker.supervisor.outcomes import OutcomeBuffer

RESCUE_SECONDS = 30.0
UNSERVED_SECONDS = 5.0
PRUNE_SECONDS = 10.0
DEPTH_SECONDS = 5.0


class CheckIn(msgspec.Struct):
    """What the database has to tell a worker."""

    incarnation: str
    cancelled: list[tuple[int, int]]
    gone: list[str]
    # Each with its task. They failed with a lost worker, whose app could not be told.
    failures: list[tuple[str, AttemptEnd]]


class Maintenance:
    """Maintenance hears of cancellations, rescues dead workers' jobs, ticks cron and prunes."""

    def __init__(
        self,
        executor: str,
        tasks: Iterable[TaskSpec],
        enforcer: Enforcer,
        outcomes: OutcomeBuffer,
        alerts: Alerts,
        rescue_after: float,
        measure_depth: bool,
        database: DatabaseLoop,
        slow_database: DatabaseLoop,
        on_restart: Callable[[], None],
        on_failure: Callable[[str, AttemptEnd], None],
    ) -> None:
        """`database` is the loop that claims, and `slow_database` one that may be held up."""
        self._executor = executor
        self._enforcer = enforcer
        self._outcomes = outcomes
        self._alerts = alerts
        self._rescue_after = rescue_after
        self._scheduler = Scheduler(executor, tasks)
        self._counted: Counter[tuple[str, str, str]] = Counter()
        self._dead: list[Lease] = []
        self._rescued: set[Lease] = set()
        self._unserved: set[manage.Unserved] = set()
        self._pruned_to = 0
        self._incarnation: str | None = None
        self._on_restart = on_restart
        self._on_failure = on_failure
        self.checked_in_at = float("-inf")
        self.queues: list[manage.QueueStatus] = []
        self.spending: Spending | None = None
        self.check_in = database.schedule(self._check_in, 1.0)
        self._cron = slow_database.schedule(self._tick, LOOK_SECONDS)
        self._prune = slow_database.schedule(self._prune_history, PRUNE_SECONDS, due=clock() + 1)
        calls = CallUpkeep()
        slow_database.schedule(lambda: calls.round(alerts), ROUND_SECONDS)
        slow_database.schedule(self._look, UNSERVED_SECONDS)
        if measure_depth:
            slow_database.schedule(self._measure, DEPTH_SECONDS, share=0.02)
            slow_database.schedule(self._measure_spending, DEPTH_SECONDS, share=0.02)

    def note_silence(self, expiry_timer: ExpiryTimer, leases: Sequence[Lease]) -> None:
        """Called on the renewer's thread, which has watched these without a break."""
        self._dead = [
            Lease(lease.id, lease.serial, lease.lease)
            for lease in leases
            if lease.id != "database" and expiry_timer.overdue(lease, self._rescue_after)
        ]

    @property
    def counted(self) -> bool:
        return self._counted == self._outcomes.finished

    def _check_in(self) -> Op[None]:
        finished, counts = self._outcomes.finished.copy(), dict[str, list[int]]()
        for (queue, _, outcome), count in (finished - self._counted).items():
            if outcome in ("done", "failed"):
                counts.setdefault(queue, [0, 0])[outcome == "failed"] += count
        news = yield from call_json(CheckIn, "check_in", self._executor, as_json(counts))
        self._counted, self.checked_in_at = finished, clock()
        # A pooler can hide a restart, failover or restore, which may have undone claims.
        if self._incarnation not in (None, news.incarnation):
            self._on_restart()
        self._incarnation = news.incarnation
        if news.cancelled:
            self._enforcer.cancel(dict(news.cancelled))
        for task, end in news.failures:
            self._on_failure(task, end)
        for executor in news.gone:
            yield from self._rescue(executor, None)
        self._rescued &= set(dead := self._dead)
        for lease in set(dead) - self._rescued:
            yield from self._rescue(lease.id, lease.serial)
            self._rescued.add(lease)

    def _rescue(self, executor: str, serial: str | None) -> Op[None]:
        if count := (yield from claim.rescue(executor, serial)):
            event("rescued", f"took back {count} jobs of a worker that is gone", logging.WARNING)

    def _tick(self) -> Op[None]:
        self._cron.hurry((yield from self._scheduler.tick()))

    def _prune_history(self) -> Op[None]:
        started = clock()
        self._pruned_to = (yield from call("prune", self._pruned_to)) or 0
        if self._pruned_to:
            self._prune.hurry(3 * (clock() - started))

    def _look(self) -> Op[None]:
        """It alerts at the second sighting, which a worker that is just restarting avoids."""
        before, self._unserved = self._unserved, set((yield from manage.unserved()))
        for pair in before:
            subject = f"{pair.queue}/{pair.task}"
            if pair in self._unserved:
                self._alerts.fire("no_worker", pair.message, "", pair.fix, subject)
            else:
                self._alerts.clear("no_worker", subject)

    def _measure(self) -> Op[None]:
        self.queues = yield from manage.queues()

    def _measure_spending(self) -> Op[None]:
        self.spending = yield from metrics.measure()
