"""A worker's state, in its log and in its alerts. It says `idle` only with proof."""

from collections.abc import Iterable

from andon.errors import AndonError, Blind
from andon.observe.alerts import Alerts
from andon.observe.log import event
from andon.queue.stall_watch import verdict_on
from andon.sight.verdict import State, Verdict
from andon.stop.clock import clock
from andon.worker.supervisor.database_loop import DatabaseLoop
from andon.worker.supervisor.fetcher import Fetcher
from andon.worker.supervisor.outcomes import OutcomeBuffer
from andon.worker.supervisor.relay import RelayServer
from andon.worker.supervisor.runner_pool import RunnerPool

HEARTBEAT_SECONDS = 60.0
# How old a proof may be.
PROOF_SECONDS = 3.0
# A worker is still `working` this long after a job, or a steady trickle would flood the log.
AFTERGLOW_SECONDS = 1.0
# A blip, such as a reconnection or the start itself, wakes nobody.
UNPROVEN_SECONDS = 5.0

ALERTS = {
    State.BLIND: "this worker cannot trust what it sees of Andon's tables",
    State.STALLED: "jobs cannot be claimed, or cannot go on",
    State.UNPROVEN: "this worker cannot tell whether jobs are due",
}
MESSAGES = {
    State.WORKING: "jobs are running",
    State.IDLE: "nothing is due, and a canary shows that a due job would be seen",
    State.STOPPED: "nothing that this worker runs may start",
}


class WorkerState:
    """It judges the worker's state from the other parts, and logs and alerts when that changes."""

    def __init__(
        self,
        fetcher: Fetcher,
        pool: RunnerPool,
        outcomes: OutcomeBuffer,
        databases: Iterable[DatabaseLoop],
        relay: RelayServer,
        alerts: Alerts,
    ) -> None:
        self.verdict = Verdict(State.UNPROVEN, "it is starting")
        self._fetcher = fetcher
        self._pool = pool
        self._outcomes = outcomes
        self._databases = list(databases)
        self._relay = relay
        self._alerts = alerts
        self._since = self._log_at = clock()
        self._worked_at = float("-inf")
        self._finished = 0

    def update(self, granted: bool, failure: AndonError | None) -> bool:
        """True if the state has changed."""
        before, now = self.verdict.state, clock()
        finished = self._outcomes.finished.total()
        if finished != self._finished or self._pool.running:
            self._finished, self._worked_at = finished, now
        self.verdict = verdict = self._judge(granted, failure)
        state = verdict.state
        if state is not before:
            self._since = self._log_at = now
        for kind, message in ALERTS.items():
            if kind is state and (
                kind is not State.UNPROVEN
                or (now - self._since > UNPROVEN_SECONDS and not self._pool.draining)
            ):
                self._alerts.fire(kind, message, verdict.cause, verdict.fix)
            elif state in MESSAGES or (kind is not state and state is State.BLIND):
                self._alerts.clear(kind)
        # It may be `working` a moment before its first job starts, and after its last has ended.
        premature = state is State.WORKING and self._worked_at < now
        if state in MESSAGES and now >= self._log_at and not premature:
            self._log_at = now + HEARTBEAT_SECONDS
            self._log(state)
        if state.healthy:
            self._alerts.alive()
        return state is not before

    def _log(self, state: State) -> None:
        epoch, running = self._fetcher.view.epoch, self._pool.running
        if state is State.WORKING and not running:
            event(state, "jobs have just run", epoch=epoch)
        else:
            event(state, MESSAGES[state], epoch=epoch, running=running)

    def _judge(self, granted: bool, failure: AndonError | None) -> Verdict:
        fetcher, now = self._fetcher, clock()
        troubles = [trouble for database in self._databases for trouble in database.troubles]
        troubles += [verdict_on(failure)] if isinstance(failure, Blind) else []
        troubles += filter(None, [fetcher.stalls.verdict])
        by_state = {trouble.state: trouble for trouble in reversed(troubles)}
        if State.BLIND in by_state:
            return by_state[State.BLIND]
        if not granted:
            return Verdict(State.CUT_OFF, str(failure or "it has no grant"))
        if fetcher.stopped:
            return Verdict(State.STOPPED)
        if troubles:
            return by_state.get(State.STALLED, troubles[0])
        if trouble := self._relay.trouble:
            return trouble
        if cause := self._pool.broken or self._pool.slow_start:
            return Verdict(State.STALLED, cause)
        if cause := self._pool.held_up:
            return Verdict(State.STALLED, cause, "wait, or end the jobs: andon jobs cancel JOB")
        if not self._pool.has_started:
            return Verdict(State.UNPROVEN, "its first runner is starting")
        if now - fetcher.proven_at > PROOF_SECONDS:
            return Verdict(State.UNPROVEN, "no canary has got through lately")
        if (
            now - self._worked_at < AFTERGLOW_SECONDS
            or fetcher.stalls.suspicious
            or fetcher.awaits_runners
        ):
            return Verdict(State.WORKING)
        if self._pool.draining:
            return Verdict(State.UNPROVEN, "it is shutting down")
        if not fetcher.found_nothing:
            return Verdict(State.UNPROVEN, "it has not been able to claim lately")
        return Verdict(State.IDLE)
