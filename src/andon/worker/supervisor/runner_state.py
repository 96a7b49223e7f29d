"""The state of one runner. It does no I/O and is given the time, so it can be tested directly."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import msgspec

from andon.process.channel import Message
from andon.queue.attempts import AttemptEnd, JobBatch
from andon.stop.gate import Stop
from andon.stop.lease import GRACE
from andon.worker.messages import Drain, Quit, Revoke, Survey
from andon.worker.supervisor.interruptions import Ended, Interruption, stop_message

# For a runner's shut-down hooks, and for them when a receipt is already waiting.
QUIT_SECONDS = 10.0
HURRIED_QUIT_SECONDS = 1.0
MAX_JOBS_NAMED = 5


class RunnerMemory(Protocol):
    """What a runner keeps in shared memory, which can be read while it is blocked or dead."""

    @property
    def jobs_begun(self) -> int: ...

    def jobs_inside(self, scope: str) -> set[int]: ...

    def __contains__(self, scope: str) -> bool: ...


class RunnerState:
    """It owns all that the supervisor knows of one runner, and decides what is done to it.

    A runner accepts jobs until it is retired. It then finishes those that it has, and is told to
    quit. It is killed instead if work defies its end, or if only work that should be gone is left.
    """

    def __init__(self, kind: str, memory: RunnerMemory, drain: float, crashes: int = 0) -> None:
        """With `crashes`, it runs only jobs that are suspects of that many."""
        self.kind = kind
        self.crashes = crashes
        self._memory = memory
        self._drain = drain
        self._orders: list[Message] = []
        # In the order in which the runner begins them.
        self._jobs: dict[int, JobBatch] = {}
        self._assigned = 0
        # Jobs with a time limit: their place in that order, and then when their time is up.
        self._untimed: deque[tuple[int, int, float]] = deque()
        self._time_limits: dict[int, tuple[float, float]] = {}
        # With the end of each one's grace.
        self._interruptions: dict[int, tuple[Interruption, float]] = {}
        self._stops: dict[Stop, float] = {}
        self._remaining: dict[int, str] = {}
        self._ready = self._draining = self._routine = self._kill_unconfirmed = False
        self._retired_for: str | None = None
        self._shared_ended_at = self._quit_at = math.inf
        self._killed_for: str | None = None

    @property
    def ready(self) -> bool:
        return self._ready

    @property
    def accepting(self) -> bool:
        return self._retired_for is None and self._killed_for is None

    @property
    def retired_for(self) -> str | None:
        return self._retired_for

    @property
    def retirement_is_routine(self) -> bool:
        return self._routine

    @property
    def has_finished_a_job(self) -> bool:
        return self._assigned > len(self._jobs)

    @property
    def killed_for(self) -> str | None:
        return self._killed_for

    @property
    def told_to_end(self) -> bool:
        return self._killed_for is not None or self._quit_at < math.inf

    @property
    def jobs_assigned(self) -> int:
        return self._assigned

    @property
    def running(self) -> int:
        return len(self._jobs)

    @property
    def job_ids(self) -> Iterable[int]:
        return self._jobs.keys()

    @property
    def stops(self) -> Iterable[Stop]:
        """The stops whose receipts wait for it."""
        return self._stops.keys()

    @property
    def has_lost_jobs(self) -> bool:
        return any(each.end is None for each, _ in self._interruptions.values())

    def holds_any(self, ids: Iterable[int]) -> bool:
        return not self._jobs.keys().isdisjoint(ids)

    def take_orders(self) -> list[Message]:
        orders, self._orders = self._orders, []
        return orders

    def mark_ready(self) -> None:
        self._ready = True

    def assign(self, ids: list[int], batch: JobBatch, timeout: float | None) -> None:
        self._jobs.update(dict.fromkeys(ids, batch))
        if timeout:
            self._untimed.extend(zip(itertools.count(self._assigned), ids, [timeout] * len(ids)))
        self._assigned += len(ids)

    def succeeded(self, ids: list[int]) -> list[JobBatch]:
        for id in ids if self._interruptions or self._time_limits else ():
            self._interruptions.pop(id, None)
            self._time_limits.pop(id, None)
        return list(map(self._jobs.pop, ids))

    def ended(self, end: AttemptEnd) -> Ended | None:
        """The runner has reported this. Of a job that it was told to end, it knows no more."""
        interruption, _ = self._interruptions.get(end.id, (None, 0))
        [batch] = self.succeeded([end.id])
        if interruption and end.kind == "stopped" and not end.stop:
            if not interruption.end:
                return None
            imposed = msgspec.structs.replace(interruption.end, until=end.until)
            return Ended(batch, imposed, imposed=True)
        return Ended(batch, end)

    def interrupt(self, choose: Callable[[int, JobBatch], Interruption | None], now: float) -> None:
        """Begin to end each job that `choose` gives a reason for."""
        revoked = []
        for id, batch in self._jobs.items():
            if (chosen := choose(id, batch)) and self._interrupt(id, chosen, now):
                revoked.append((id, batch.attempt, chosen.why))
        if revoked:
            self._orders.append(Revoke(revoked))

    def _interrupt(self, id: int, chosen: Interruption, now: float) -> bool:
        """True if it is the job's first."""
        first, deadline = self._interruptions.get(id, (None, now + GRACE))
        if first is None or (chosen.final and not first.final):
            self._interruptions[id] = (chosen, deadline)
        return first is None

    def job_stopped(self, id: int, why: str, stop: int, now: float) -> None:
        if batch := self._jobs.get(id):
            self._interrupt(id, Interruption(batch.stopped(id, why, stop), why), now)

    def enforce(self, stop: Stop, heard_at: int, now: float) -> None:
        """The runner's gate already refuses the scope. This ends what was running."""
        hit = [
            id
            for id, batch in self._jobs.items()
            if stop.scope in batch.scopes and batch.epoch < heard_at
        ]
        for id in hit:
            self.job_stopped(id, stop_message(stop), stop.epoch, now)
        if hit or stop.scope in self._memory:
            self._stops[stop] = now + GRACE
            self._orders.append(Survey(stop.epoch, stop.scope, heard_at))

    def note_remaining(self, epoch: int, what: str) -> None:
        self._remaining[epoch] = what

    def clear(self, epoch: int) -> None:
        # Only the end of a one-job process reaches what its job handed to standing pools.
        ending = self.kind != "shared" and not (self.accepting or self._jobs)
        if not (ending or self._killed_for):
            self._stops = {stop: at for stop, at in self._stops.items() if stop.epoch != epoch}
            self._remaining.pop(epoch, None)

    def drain(self) -> None:
        if not self._draining:
            self._draining = True
            self._orders.append(Drain())

    def retire(self, why: str, now: float, *, shared: bool = False, routine: bool = False) -> None:
        """`shared` says that its jobs may be waiting for something that has been ended."""
        if self._retired_for is None or (self._routine and not routine):
            self._retired_for, self._routine = why, routine
        if shared:
            self._shared_ended_at = min(self._shared_ended_at, now)

    def kill(self, why: str) -> None:
        self._killed_for, self._kill_unconfirmed = self._killed_for or why, False

    def advance(self, now: float) -> None:
        """Apply the time limits and the graces."""
        if self._killed_for:
            return
        if self._untimed or self._time_limits:
            self._time_jobs(now)
        if overdue := self._overdue(now):
            self._stop_jobs_inside_guards(now)
            if any(self._innocents(now)):
                self._spare(overdue, now)
            elif self.accepting or self._jobs or now > self._quit_at + HURRIED_QUIT_SECONDS:
                self._kill_unconfirmed = self._killed_for is None
                self._killed_for = self._killed_for or overdue
        if self._retired_for is None or self._killed_for:
            return
        if now > self._quit_at + QUIT_SECONDS:
            self.kill("its shut-down took too long")
        elif not self._jobs and self._quit_at == math.inf:
            self._quit_at = now
            self._orders.append(Quit())
        elif now > self._hand_back_at():
            self.interrupt(self._hand_back, now)

    def _spare(self, overdue: str, now: float) -> None:
        self.retire(f"work has outlasted its grace ({overdue})", now)
        self.drain()

    @property
    def kill_unconfirmed(self) -> bool:
        """It is to be killed because no other job has begun in it, which may change any moment."""
        return self._kill_unconfirmed

    def confirm_kill(self, now: float) -> bool:
        """Call it while the runner is frozen. False if a job has begun, so that it is spared."""
        self._kill_unconfirmed = False
        if spared := any(self._innocents(now)):
            self._spare(str(self._killed_for), now)
            self._killed_for = None
        return not spared

    def advance_frozen(self) -> None:
        """Work that is stopped, or is another worker's by now, may not run again even to end."""
        for stop in self._stops:
            self.kill(stop_message(stop))
        for interruption, _ in self._interruptions.values():
            alone = len(self._interruptions) == len(self._jobs)
            if alone or interruption.end is None or interruption.end.kind == "stopped":
                self.kill(interruption.why)

    def thaw(self, pause: float) -> None:
        """Time spent frozen counts towards no limit."""
        limits, interruptions = self._time_limits.items(), self._interruptions.items()
        self._time_limits = {id: (at + pause, limit) for id, (at, limit) in limits}
        self._interruptions = {id: (each, at + pause) for id, (each, at) in interruptions}
        self._shared_ended_at += pause
        self._quit_at += pause

    def _time_jobs(self, now: float) -> None:
        begun = self._memory.jobs_begun
        while self._untimed and self._untimed[0][0] < begun:
            _, id, limit = self._untimed.popleft()
            if id in self._jobs:
                self._time_limits[id] = (now + limit, limit)
        late = {}
        for id in [id for id, (at, _) in self._time_limits.items() if at < now]:
            end = self._jobs[id].timed_out(id, self._time_limits.pop(id)[1])
            late[id] = Interruption(end, str(end.error))
        if late:
            self.interrupt(lambda id, _: late.get(id), now)

    def _overdue(self, now: float) -> str | None:
        for interruption, deadline in self._interruptions.values():
            if deadline < now and interruption.end is None:
                self.kill(interruption.why)  # Another worker may be running it already.
        reasons = [stop_message(stop) for stop, at in self._stops.items() if at < now]
        reasons += [each.why for each, at in self._interruptions.values() if at < now]
        return reasons[0] if reasons else None

    def _stop_jobs_inside_guards(self, now: float) -> None:
        """A runner that is blocked or dead cannot say which these are."""
        for stop, deadline in self._stops.items():
            for id in self._memory.jobs_inside(stop.scope):
                self.job_stopped(id, stop_message(stop), stop.epoch, min(now, deadline - GRACE))

    def _begun(self) -> list[int]:
        waiting = self._assigned - self._memory.jobs_begun
        return list(self._jobs)[: max(len(self._jobs) - waiting, 0)]

    def _innocents(self, now: float) -> Iterator[int]:
        """The jobs that a kill would harm."""
        for id in self._begun():
            if id not in self._interruptions or self._interruptions[id][1] >= now:
                yield id

    def _hand_back_at(self) -> float:
        # However short the drain, a receipt is not held up until its stop's grace is over.
        late = [deadline + max(self._drain - GRACE, 0) for deadline in self._stops.values()]
        return min([self._shared_ended_at + self._drain, *late])

    def _hand_back(self, id: int, batch: JobBatch) -> Interruption | None:
        why = f"its process was retired: {self._retired_for}"
        return Interruption(batch.handed_back(id, why), why) if batch.task.retries else None

    def held_up(self, now: float) -> str | None:
        """Why it stays, if it should be gone by now and only jobs with `retries=0` keep it."""
        if self._retired_for and not self._killed_for and now > self._hand_back_at():
            ids = [id for id in self._innocents(now) if not self._jobs[id].task.retries]
            if ids:
                return (
                    f"a retired runner cannot end before {self._name(ids)}, with retries=0. "
                    f"It was retired because {self._retired_for}"
                )
        return None

    def work_of(self, stop: Stop) -> str:
        """What the stop's receipt is waiting for."""
        ids = [
            id
            for id, (each, _) in self._interruptions.items()
            if stop.scope in self._jobs[id].scopes or (each.end and each.end.stop == stop.epoch)
        ]
        named = filter(None, [self._name(ids), self._remaining.get(stop.epoch)])
        return "; ".join(named) or "a guarded block, or what a job left running"

    def _name(self, ids: list[int]) -> str:
        names = [f"job {id} ({self._jobs[id].task.name})" for id in ids[:MAX_JOBS_NAMED]]
        more = len(ids) - MAX_JOBS_NAMED
        return ", ".join([*names, f"{more} more"] if more > 0 else names)

    def settle(self, how: str, now: float) -> list[Ended]:
        """Its process has ended, as `how` says. This is what becomes of the jobs that it had."""
        self._stop_jobs_inside_guards(now)
        begun, settled = set(self._begun()), []
        for id, batch in self._jobs.items():
            bystander = False
            if id not in begun:
                end: AttemptEnd | None = batch.not_begun(id)
            elif id in self._interruptions:
                end = self._interruptions[id][0].end
            elif self._killed_for:
                end = batch.handed_back(id, f"its process was killed: {self._killed_for}")
                bystander = True
            elif len(begun) > 1:
                end = batch.suspected(id, f"its process ended {how}, with other jobs in it")
            else:
                end = batch.failed(id, f"its process ended {how}")
            if end:
                settled.append(Ended(batch, end, True, bystander))
        return settled
