"""Claiming jobs for the runners, and keeping the worker in step with the database."""

from collections.abc import Callable, Mapping, Sequence

from andon.db.functions import call
from andon.db.ops import Op
from andon.errors import AndonError
from andon.queue.claim import Claimed, Claimer
from andon.queue.stall_watch import StallWatch, prove_sight
from andon.queue.task import TaskSpec
from andon.sight.verdict import State
from andon.stop.clock import clock
from andon.stop.gate import View
from andon.worker.supervisor.database_loop import NEVER, DatabaseLoop
from andon.worker.supervisor.enforcer import Enforcer
from andon.worker.supervisor.outcomes import OutcomeBuffer
from andon.worker.supervisor.runner_pool import RunnerPool

# A claim that comes up short is repeated after these, as a NOTIFY can be skipped or lost.
FIRST_POLL, LONGEST_POLL = 0.005, 0.5
SIGHT_SECONDS = 0.8
# Larger batches are split in two, so that the database and a runner work at the same time. But a
# runner's time for a job is all that is gained, and the price is a second round trip.
SMALLEST_SPLIT = 32
JOB_SECONDS = 20e-6
LARGEST_CLAIM = 5000


class Fetcher:
    """The fetcher claims jobs when there is room, stores outcomes, and proves that it can see."""

    def __init__(
        self,
        executor: str,
        scopes: frozenset[str],
        queues: Sequence[str],
        tasks: Mapping[str, TaskSpec],
        concurrency: int,
        pool: RunnerPool,
        enforcer: Enforcer,
        outcomes: OutcomeBuffer,
        database: DatabaseLoop,
        spare_database: DatabaseLoop,
        hurry_renewal: Callable[[], None],
    ) -> None:
        """Only a very busy worker ever opens the connection of `spare_database`."""
        self._executor = executor
        self._scopes = scopes
        self.queues = frozenset(queues)
        self._tasks = tasks
        self._concurrency = concurrency
        self._pool = pool
        self._enforcer = enforcer
        self._outcomes = outcomes
        self._database = database
        self._hurry_renewal = hurry_renewal
        self._claimer = Claimer(executor, queues)
        # Others read these five, and only the fetcher changes them.
        self.view = View()
        self.stopped = False
        # Whether the latest claim may have left due jobs for want of a ready runner.
        self.awaits_runners = False
        self.stalls = StallWatch()
        self.proven_at = float("-inf")
        # When a claim of everything last came up short.
        self._came_short_at = float("-inf")
        self._reconciling = database.schedule(self._reconcile, NEVER)
        self._proving = database.schedule(self._prove_sight, SIGHT_SECONDS, share=1)
        self._sweeping = database.schedule(self._sweep, 1.0)
        self._claiming = database.schedule(self._exchange, LONGEST_POLL, share=1)
        self._looking = database.schedule(self._look_for_stuck_job, SIGHT_SECONDS)
        self._offloading = spare_database.schedule(self._offload, NEVER)
        self._registered = self._in_step = False
        self._poll = FIRST_POLL
        self._came_full_at = self._alone_until = self._look_seconds = 0.0
        self._rewind_at = self._claim_seconds = self._recheck = self._looked_at = 0.0

    def see(self, view: View) -> None:
        """The gate is at a new epoch."""
        self.view = view
        tasks = [
            name for name, task in self._tasks.items() if not view.refusal(_own(task), view.epoch)
        ]
        self._claimer.serve(tasks)
        queues = [queue for queue in self.queues if f"queue:{queue}" not in view.stopped]
        self.stopped = bool(view.refusal(self._scopes, view.epoch) or not tasks or not queues)
        # Under a stop it too looks at everything, so it waits for the claim's turn to.
        self._sweeping.hurry(self._rewind_at - clock())
        self.expect_jobs()

    @property
    def found_nothing(self) -> bool:
        """Whether the latest claim of everything came up short, and the next is not overdue."""
        recent = clock() < max(self._rewind_at, self._came_short_at) + 3
        # A claim also comes up short when it skips jobs that somebody has locked.
        return recent and self._came_short_at > self._came_full_at and self.stalls.clear

    def expect_jobs(self) -> None:
        """There may be a new job."""
        self._poll = FIRST_POLL
        self._claiming.hurry()

    def doubt(self) -> None:
        """A claim may have been made, or undone, without this worker knowing."""
        self._in_step = False
        self._recheck = 1.0
        self._reconciling.hurry()

    def exchange_soon(self) -> None:
        self._claiming.hurry()

    def reconcile_soon(self) -> None:
        self._reconciling.hurry()

    def _want(self) -> int:
        blind = self._proving.trouble and self._proving.trouble.state is State.BLIND
        if self.stopped or blind or not (self._in_step and self._pool.available):
            return 0
        per_round_trip = int(self._database.round_trip / JOB_SECONDS)
        half = max((self._concurrency + 1) // 2, SMALLEST_SPLIT, per_round_trip)
        return min(self._concurrency - self._pool.running, half, LARGEST_CLAIM)

    def _exchange(self) -> Op[None]:
        want = self._want() if self._enforcer.may_run else 0
        if want and not self._registered:
            yield from self._claimer.register(self._tasks.values(), self._scopes, self._concurrency)
            self._registered = True
        if want and clock() >= self._alone_until and self._outcomes.set_aside():
            self._offloading.hurry()
        if not (want or self._outcomes.has_offer):
            return
        view, started = self.view, clock()
        if started >= self._rewind_at:
            self._claimer.rewind()
        from_the_top = self._claimer.from_the_top
        done, outcomes = self._outcomes.offer()
        room = self._pool.room(want) if want else {}
        claimed = yield from self._claimer.exchange(done, outcomes, want, view.head, room)
        self._outcomes.stored()
        if want:
            self.awaits_runners = bool(claimed.left_out) or None in room.values()
        for kind, jobs in (claimed.left_out or {}).items():
            # The claim's own jobs count too, as more runners may be ready now than when it began.
            self._pool.prepare(kind, jobs + (room[kind] or 0))
        if claimed.groups:
            try:
                yield from self._claimer.prepare(claimed)
            except AndonError:
                for group in claimed.groups:
                    self._outcomes.release(group.ids, group.attempt)
                raise
            self._pool.dispatch(claimed.groups, view.epoch, self.view)
        self._claim_seconds = clock() - started
        if from_the_top:
            # Looking at everything gets slow between vacuums, so it has a tenth of the time.
            # One slow look may be a hiccup.
            self._rewind_at = started + 10 * min(self._claim_seconds, self._look_seconds)
            self._look_seconds = self._claim_seconds
        if any(outcome.stop for outcome in outcomes):
            self._hurry_renewal()
        if want:
            self._plan(claimed, want, from_the_top)
        if self._outcomes.has_offer:
            self._claiming.hurry()

    def _offload(self) -> Op[None]:
        """Store a large batch while the next is being claimed. One server process has one core."""
        if self._outcomes.aside:
            try:
                yield from self._claimer.exchange(self._outcomes.aside, [], 0, None)
                self._outcomes.settle_aside(stored=True)
            except AndonError:
                self._outcomes.settle_aside(stored=False)
                self._alone_until = clock() + 60
            # Under a limit, these have only now made room.
            self._claiming.hurry()

    def _plan(self, claimed: Claimed, want: int, from_the_top: bool) -> None:
        count = sum([len(group.ids) for group in claimed.groups or ()])
        self.stalls.note_claim(claimed.contended)
        if claimed.unregistered:
            self._registered = False
            self.doubt()
        elif claimed.behind:
            self._hurry_renewal()
        elif count == want or claimed.more:
            self._came_full_at = clock() if count else self._came_full_at
            self.expect_jobs()
        else:
            if count:
                self._poll = FIRST_POLL
            if from_the_top and not self.awaits_runners:
                self._came_short_at = clock()
                if not (self.stalls.clear or self.stalls.stuck_job):
                    self._looking.hurry()
            self._claiming.hurry(FIRST_POLL if claimed.contended else self._poll)
            self._poll = min(self._poll * 4, LONGEST_POLL)
            if claimed.due_in is not None:
                self._sweeping.hurry(max(claimed.due_in, FIRST_POLL))
                self._claiming.hurry(max(claimed.due_in, FIRST_POLL))

    def _reconcile(self) -> Op[None]:
        """It is the only way out of a freeze: first the database must say which jobs are ours."""
        frozen = self._pool.frozen_since is not None
        if frozen and not self._enforcer.may_run:
            return
        if self._registered:
            rows = yield from self._claimer.held()
            known = self._outcomes.ids().union(*(each.job_ids for each in self._pool.states))
            for id, attempt, _ in rows:
                if id not in known:
                    self._outcomes.release([id], attempt)
        else:
            rows = []
        self._enforcer.keep_only({id: attempt for id, attempt, _ in rows})
        self._enforcer.cancel({id: attempt for id, attempt, cancelled in rows if cancelled})
        if frozen and self._enforcer.may_run:
            self._enforcer.thaw()
        # A lost job could be claimed again while its zombie is still here.
        self._in_step = not any(each.has_lost_jobs for each in self._pool.states)
        if not self._in_step:
            self._reconciling.hurry(0.1)
        elif 0 < self._recheck < 100:
            # A request that was held up on its way can still arrive, and claim for us.
            self._reconciling.hurry(self._recheck)
            self._recheck *= 2
        self.expect_jobs()

    def _sweep(self) -> Op[None]:
        # While there is much to move, it gets as much time as the claims that it is in the way of.
        until = clock() + self._claim_seconds
        while moved := (yield from call("sweep", self._claimer.arrays[0])):
            self.expect_jobs()
            if moved < 2000:
                break
            if clock() > until:
                self._sweeping.hurry()
                break

    def _prove_sight(self) -> Op[None]:
        was_blind = self._proving.trouble
        yield from prove_sight(self._executor)
        self.proven_at = clock()
        if was_blind:
            self._database.hurry_all()

    def _look_for_stuck_job(self) -> Op[None]:
        came_short, self._looked_at = self._came_short_at > self._looked_at, clock()
        yield from self.stalls.look(self._claimer.arrays, came_short)


def _own(task: TaskSpec) -> frozenset[str]:
    """What a task's jobs carry in any queue."""
    return task.carries("", ())
