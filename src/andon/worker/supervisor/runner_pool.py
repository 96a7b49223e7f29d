"""The runners of one worker: giving them jobs, hearing back, and replacing them."""

import itertools
import logging
import signal
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import msgspec

from andon.observe.log import event
from andon.process import tree
from andon.queue.attempts import AttemptEnd, JobBatch
from andon.queue.claim import Group
from andon.queue.task import TaskSpec
from andon.stop.clock import clock
from andon.stop.gate import View
from andon.worker import messages
from andon.worker.messages import Exited, Failed, Finished, Fork, Forked, StartJobs
from andon.worker.supervisor.capacity import StartTimer
from andon.worker.supervisor.handle import ForkServerHandle, RunnerHandle
from andon.worker.supervisor.outcomes import OutcomeBuffer
from andon.worker.supervisor.placement import Placement, PoolLimits
from andon.worker.supervisor.relay import RelayServer
from andon.worker.supervisor.runner_state import RunnerState

# After a runner has failed to start.
REST_SECONDS = 1.0
MAX_UNTOLD_FAILURES = 10_000


class PoolListener(Protocol):
    """What the pool tells the rest of the worker."""

    def on_room(self) -> None:
        """It may have outcomes to store, or room for more jobs."""

    def on_progress(self) -> None:
        """It has news for a stop's receipt."""

    def on_scopes(self, scopes: Iterable[str]) -> None: ...

    def on_outdated(self, why: str) -> None:
        """A runner has found other tasks on disk than the worker declared."""


class RunnerPool:
    """The pool starts runners, gives them jobs, and carries out what their states decide."""

    def __init__(
        self,
        fork_server: ForkServerHandle,
        pattern: Fork,
        tasks: Mapping[str, TaskSpec],
        limits: PoolLimits,
        outcomes: OutcomeBuffer,
        relay: RelayServer,
        listener: PoolListener,
    ) -> None:
        self._fork_server = fork_server
        self._pattern = pattern
        self._tasks = tasks
        self._limits = limits
        self._outcomes = outcomes
        self._listener = listener
        self._relay = relay
        self._starts = StartTimer()
        self._runners: dict[int, RunnerHandle] = {}
        kinds = {task.runner for task in tasks.values()}
        self._placement = Placement(kinds, limits, self._runners, self._starts, self._start)
        self._numbers = itertools.count(1)
        self._untold: deque[Failed] = deque(maxlen=MAX_UNTOLD_FAILURES)
        self._bystanders: dict[int, list[int]] = {}
        self._running = 0
        self._rest_until = 0.0
        self._frozen_since: float | None = None
        self._broken: str | None = None
        self._has_started = self._draining = False

    @property
    def states(self) -> dict[RunnerState, int | None]:
        """Each runner, with its process id."""
        return {each.state: each.pid for each in self._runners.values()}

    @property
    def running(self) -> int:
        return self._running

    @property
    def frozen_since(self) -> float | None:
        """While frozen, no runner may act, and none is given anything."""
        return self._frozen_since

    @property
    def broken(self) -> str | None:
        """Why the latest runner failed to start."""
        return self._broken

    @property
    def has_started(self) -> bool:
        return self._has_started

    @property
    def draining(self) -> bool:
        return self._draining

    @property
    def available(self) -> bool:
        resting = self._frozen_since is not None or clock() < self._rest_until
        return self._has_started and not (self._draining or resting)

    @property
    def slow_start(self) -> str | None:
        """Why jobs cannot start, if a runner is taking far too long to."""
        if self._frozen_since is not None or not (slow := self._starts.slow(clock())):
            return None
        return (
            f"a runner (pid {self._runners[slow[0]].pid}) has been starting for {slow[1]:.0f} s: "
            "a start-up hook or the app's import has not returned"
        )

    @property
    def held_up(self) -> str | None:
        """Why a retired runner that should be gone by now is not."""
        reasons = (each.state.held_up(clock()) for each in self._runners.values())
        return next(filter(None, reasons), None)

    def room(self, want: int) -> dict[str, int | None]:
        return self._placement.room(want)

    def prepare(self, kind: str, jobs: int) -> None:
        if self.available:
            self._placement.prepare(kind, jobs)

    def bystanders(self, epochs: set[int]) -> dict[int, list[int]]:
        """Those of other stops are forgotten: the renewer asks until a stop's are stored."""
        self._bystanders = {key: ids for key, ids in self._bystanders.items() if key in epochs}
        return dict(self._bystanders)

    def replenish(self) -> None:
        """Start the runners that are missing, and retire those that have long been idle."""
        now = clock()
        if self._frozen_since is None and now >= self._rest_until and not self._draining:
            self._placement.start_standing()
            for number in self._starts.hung(now):
                self._runners[number].state.kill("its start took far longer than earlier ones")
        self._placement.retire_idle()

    def dispatch(self, groups: list[Group], epoch: int, view: View) -> None:
        """Start jobs that were claimed at `epoch`, unless a stop, freeze or drain came since."""
        now, loads = clock(), dict[RunnerHandle, list[Group]]()
        for group in groups:
            task = group.spec(self._tasks[group.task])
            scopes = task.carries(group.queue, group.scopes or ()) | self._pattern.scopes
            if self._draining or self._frozen_since is not None or view.refusal(scopes, epoch):
                self._outcomes.release(group.ids, group.attempt)
                continue
            batch = JobBatch(task, group.queue, scopes, epoch, group.attempt, group.failures, now)
            for runner, part in self._placement.place(task.runner, group):
                if runner.state.running and runner.state.holds_any(part.ids):
                    # It would lose track of one of the two, and no stop could then end that one.
                    runner.state.kill("the database went back in time")
                    self._carry_out(runner)
                    self._outcomes.release(part.ids, group.attempt)
                    continue
                runner.state.assign(part.ids, batch, task.timeout)
                loads.setdefault(runner, []).append(part)
                self._running += len(part.ids)
        for runner, parts in loads.items():
            runner.send(StartJobs(epoch, parts))

    def drain(self) -> None:
        self._draining = True
        for runner in self._runners.values():
            runner.state.drain()
        self.advance()

    def close(self) -> None:
        """End every runner: with its shut-down hooks, if it can run them."""
        for state in self.states:
            if self._frozen_since is None and state.ready and not state.running:
                state.retire("its worker was shut down", clock(), routine=True)
            else:
                state.kill("its worker was shut down")
        self.advance()

    def advance(self) -> None:
        """Do what is due to each runner. Call it after changing their states, and often."""
        for runner in list(self._runners.values()):
            self._advance(runner)
        self._tell_failures()

    def _advance(self, runner: RunnerHandle) -> None:
        if self._frozen_since is None:
            runner.state.advance(clock())
        else:
            runner.state.advance_frozen()
        self._carry_out(runner)

    def _carry_out(self, runner: RunnerHandle) -> None:
        if not runner.state.accepting:
            self._placement.withdraw(runner)
        runner.obey_state()

    def note_failure(self, task: str, end: AttemptEnd) -> None:
        """Have a runner tell the app of a failure that raised nothing in it."""
        self._untold.append(Failed(task, end))

    def _tell_failures(self) -> None:
        while self._untold and (runner := self._placement.first_open()):
            runner.send(self._untold.popleft())

    def freeze(self) -> None:
        tree.freeze([each.process for each in self._runners.values() if each.process])
        if self._frozen_since is None:
            self._frozen_since = clock()
            if self._runners:
                text = "the grant is running out, so all work is frozen"
                event("frozen", text, logging.WARNING, jobs=self._running)
            self.advance()

    def thaw(self) -> None:
        """Call it with a grant, and once each job that may not go on has been interrupted."""
        self.advance()
        runners = [each for each in self._runners.values() if not each.state.killed_for]
        pause, self._frozen_since = clock() - (self._frozen_since or 0), None
        for runner in runners:
            runner.state.thaw(pause)
        self._starts.thaw(pause)
        tree.thaw([each.process for each in runners if each.process])
        if runners:
            event("thawed", f"work goes on after {pause:.1f} s frozen", jobs=self._running)

    def on_forked(self, forked: Forked) -> None:
        runner = self._runners[forked.number]
        runner.find_process(forked.pid)
        if runner.process and self._frozen_since is not None:
            tree.freeze([runner.process])
        runner.obey_state()

    def on_all_killed(self) -> None:
        for number in list(self._runners):
            self.on_exited(Exited(number, -signal.SIGKILL))

    def on_exited(self, exited: Exited) -> None:
        runner, code = self._runners[exited.number], exited.code
        state = runner.state
        runner.close()
        del self._runners[exited.number]
        self._starts.forget(exited.number)
        self._placement.withdraw(runner)
        how = f"on {signal.strsignal(-code)}" if code < 0 else f"with code {code}"
        if not state.told_to_end:
            event("runner_died", f"a runner ended {how}", logging.ERROR, jobs=state.running)
            if not state.ready:
                self._broken = self._broken or f"a runner ended {how} as it started"
                self._rest_until = clock() + REST_SECONDS
        for ended in state.settle(how, clock()):
            for stop in state.stops if ended.bystander else ():
                self._bystanders.setdefault(stop.epoch, []).append(ended.end.id)
            self._outcomes.add(ended.batch, ended.end, cut_off=self._frozen_since is not None)
            if ended.end.is_failure:
                self.note_failure(ended.batch.task.name, ended.end)
        self._running -= state.running
        self._listener.on_room()
        if state.stops:
            self._listener.on_progress()

    def _start(self, kind: str, crashes: int) -> RunnerHandle:
        order = msgspec.structs.replace(self._pattern, number=next(self._numbers), kind=kind)
        runner = RunnerHandle(order, self._limits.drain, self._hear, self._relay, crashes)
        self._starts.started(order.number, "apart" if crashes else kind, clock())
        self._runners[order.number] = runner
        self._fork_server.fork(order, runner.their_descriptors)
        return runner

    def _hear(self, runner: RunnerHandle, message: Any) -> None:
        state = runner.state
        match message:
            case Finished():
                self._finished(runner, message)
            case messages.Hit():
                state.job_stopped(message.id, message.why, message.stop, clock())
            case messages.Remaining():
                state.note_remaining(message.stop, message.what)
                self._listener.on_progress()
            case messages.Clear():
                state.clear(message.stop)
                self._listener.on_progress()
            case messages.Overstayed():
                state.kill(message.why)
            case messages.Retire():
                state.retire(message.why, clock(), shared=message.shared)
                state.drain()
            case messages.Scopes():
                self._listener.on_scopes(message.scopes)
            case messages.Ready():
                state.mark_ready()
                self._starts.ready(runner.number, clock())
                self._placement.offer(runner)
                self._has_started |= self._placement.is_complete
                self._broken = None
                self._listener.on_room()
            case messages.Broken():
                self._broken = message.message
                if self._has_started:
                    event("hook_failed", message.message, logging.ERROR)
            case messages.Outdated():
                state.kill(message.message)
                self._listener.on_outdated(message.message)
            case None:  # It is ending. The fork server says so once all that it started is gone.
                self._placement.withdraw(runner)
        if not state.accepting:
            self._advance(runner)

    def _finished(self, runner: RunnerHandle, report: Finished) -> None:
        state = runner.state
        if report.done:
            self._outcomes.done(report.done, state.succeeded(report.done), report.results)
        for end in report.ends:
            if ended := state.ended(end):
                self._outcomes.add(ended.batch, ended.end)
                if ended.imposed and ended.end.is_failure:
                    self.note_failure(ended.batch.task.name, ended.end)
            # An exception raised at an arbitrary point can leave a lock held or a client broken,
            # and only the end of the process reaches work that was handed to its standing pools.
            if end.kind == "stopped" and state.kind != "shared":
                state.retire("its job was interrupted", clock(), routine=True)
        self._running -= len(report.done) + len(report.ends)
        self._placement.offer(runner)
        self._listener.on_room()
