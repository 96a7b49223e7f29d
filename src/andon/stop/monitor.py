"""What every executor does beside its lease, on a thread of its own so that no renewal waits."""

import contextlib
import logging
import threading

from andon.db import ops
from andon.db.connection import Connection
from andon.db.functions import call, setup_problems
from andon.db.login import Url
from andon.db.ops import Fetch, Op
from andon.errors import AndonError, Blind, LoginRefused, Unreachable
from andon.observe.alerts import Alerts
from andon.observe.log import event
from andon.stop import overdue
from andon.stop.lease import LeaseHolder

UPKEEP_SECONDS = 60.0
# A process that starts, or wakes from a suspension, may need a few tries to connect. So it alerts
# only after failing for this long. One try counts for half of it at most, as it may span a sleep.
OUTAGE_SECONDS = 2.0
STATEMENT_SECONDS = 10.0
HUNG_SECONDS = 10.0


class ExecutorMonitor:
    """Alerts on an executor's grant, overdue stops and a damaged schema, and deletes old rows."""

    def __init__(self, url: Url, holder: LeaseHolder, alerts: Alerts, shared: Fetch | None) -> None:
        self._shared = shared
        self._url = url
        self._holder = holder
        self._gate = holder.gate
        self._alerts = alerts
        self._failure: Exception | None = None
        self._logged: type[Exception] | None = None
        self._setup_problems: set[str] = set()
        self._started_at = self._upkeep_due = self._gate.clock()
        self._failed_at: float | None = None
        self._failing_for = 0.0
        self._overdue: set[str] = set()
        self._overdue_timer = overdue.LookTimer()
        # The renewer's thread asks for a look at the stops. This one says whether to ask again.
        self._look_wanted = self._look_again = False
        self._renewals = 0
        self._news = threading.Event()
        self._closing = False
        self.thread = threading.Thread(target=self._run, name="andon-monitor", daemon=True)

    def note_renewal(self, failure: Exception | None) -> None:
        """Called by the renewer after each renewal, with its error if it failed."""
        changed, self._failure = failure is not self._failure, failure
        self._renewals += 1
        now = self._gate.clock()
        watched = min(now - (self._failed_at or now), OUTAGE_SECONDS / 2)
        self._failing_for = self._failing_for + watched if failure else 0.0
        self._failed_at = now if failure else None
        view, again = self._gate.view(), self._look_again
        if not failure and self._overdue_timer.is_due(view.epoch, now, again):
            # Workers watch every stop, for the whole fleet. Others watch only while they owe work.
            watching = self._holder.identity.kind == "worker" or self._holder.unfinished
            self._look_wanted = again or bool(view.in_force and watching)
        if changed or self._look_wanted or self._holder.recovered or now >= self._upkeep_due:
            self._news.set()

    def close(self) -> None:
        self._closing = True
        self._news.set()

    def _run(self) -> None:
        while self._await_news():
            self._news.clear()
            self._report_grant(failure := self._failure)
            self._report_recovered_stops()
            if self._look_wanted and not failure:
                self._look_wanted = False
                what = "see whether the stops have ended their work"
                looked = self._run_apart(self._report_overdue(), what)
                self._look_again = bool(self._overdue) or not looked
            if self._gate.clock() >= self._upkeep_due and not isinstance(failure, Unreachable):
                self._upkeep_due = self._gate.clock() + UPKEEP_SECONDS
                self._run_apart(self._upkeep(), "delete expired rows", quietly=failure is not None)

    def _await_news(self) -> bool:
        """False once it is closed. A renewal that hangs brings no news, and is an outage too."""
        silent, seen = 0, self._renewals
        while not self._news.wait(HUNG_SECONDS / 2):
            silent, seen = silent + 1 if seen == self._renewals else 0, self._renewals
            # Twice, as one wait may have spanned a suspension of the whole process.
            if silent >= 2 and not self._gate.granted:
                cause = "a renewal has not returned, perhaps from the app's function for the login"
                self._alerts.fire("cut_off", "no grant, so no work is being done", cause)
                self._failure = self._failure or Unreachable(cause)
        return not self._closing

    def _report_grant(self, failure: Exception | None) -> None:
        logged, self._logged = self._logged, type(failure) if failure else None
        if failure is None:
            if logged:
                event("granted", "the grant is being renewed again", epoch=self._gate.view().epoch)
            self._alerts.clear("cut_off")
            return
        if type(failure) is not logged:
            bug = None if isinstance(failure, AndonError) else failure
            text = (
                f"cannot renew the grant: {bug!r}" if bug else f"cannot renew the grant: {failure}"
            )
            event("renewal_failed", text, logging.WARNING, exc_info=bug)
        if not self._gate.granted and self._failing_for >= OUTAGE_SECONDS:
            cause, fix = str(failure) or repr(failure), ""
            if isinstance(failure, Blind):
                cause, fix = failure.cause, failure.fix
            elif isinstance(failure, LoginRefused):
                fix = (
                    "if the password rotates, give App a function: App(url, password=get_password)"
                )
            self._alerts.fire("cut_off", "no grant, so no work is being done", cause, fix)

    def _report_recovered_stops(self) -> None:
        """A recovered stop stays an alert until somebody lifts it."""
        for stop, in_force in self._holder.take_recovered():
            if in_force:
                self._alerts.fire(
                    "lost_stop",
                    f'the database had lost the stop of "{stop.scope}". It is in force again',
                    "a restore or an asynchronous failover took the database back in time",
                    f"see what ran meanwhile: andon receipt {stop.epoch} --actions",
                    stop.scope,
                    f"/stops/{stop.epoch}",
                )
            else:
                self._alerts.clear("lost_stop", stop.scope)

    def _report_overdue(self) -> Op[None]:
        late = {str(stop.epoch): stop for stop in (yield from overdue.read())}
        for epoch, stop in late.items():
            problem, page = stop.problem, f"/stops/{epoch}"
            self._alerts.fire(
                problem.kind, problem.message, problem.cause, problem.fix, epoch, page
            )
        for epoch in self._overdue - late.keys():
            self._alerts.clear(overdue.KIND, epoch)
        self._overdue = set(late)

    def _run_apart(self, op: Op[None], what: str, quietly: bool = False) -> bool:
        """A connection of its own lasts only this long, so that an idle executor holds just one."""
        try:
            if shared := self._shared:
                ops.run(op, lambda query: shared(query._replace(timeout=STATEMENT_SECONDS)))
            else:
                with contextlib.closing(Connection(self._url, connect_timeout=2)) as connection:
                    ops.run(op, lambda query: connection.fetch(query, STATEMENT_SECONDS))
        except AndonError as error:
            if not (quietly or self._closing):
                event("upkeep_failed", f"cannot {what} just now: {error}", logging.WARNING)
            return False
        return True

    def _upkeep(self) -> Op[None]:
        problems = {problem.kind: problem for problem in (yield from setup_problems())}
        for kind, problem in problems.items():
            self._alerts.fire("setup", problem.message, problem.cause, problem.fix, kind)
        for kind in self._setup_problems - problems.keys():
            self._alerts.clear("setup", kind)
        self._setup_problems = set(problems)
        if self._gate.clock() - self._started_at >= UPKEEP_SECONDS:
            yield from call("tidy")
