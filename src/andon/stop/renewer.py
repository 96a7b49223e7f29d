"""The thread, and the one connection, that keep an executor's grant renewed."""

import contextlib
import functools
import itertools
import math
import os
import select
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from andon.db import login, ops
from andon.db.connection import Connection
from andon.db.functions import as_json, call, call_json
from andon.db.login import Url
from andon.db.ops import Fetch, Op, Query, Rows
from andon.db.url import describe
from andon.errors import AndonError, LoginRefused
from andon.observe.alerts import Alerts
from andon.stop.expiry import ExpiryTimer, Lease
from andon.stop.gate import LeasedGate
from andon.stop.lease import Identity, LeaseHolder, Served
from andon.stop.monitor import ExecutorMonitor
from andon.stop.scopes import MAX_SCOPES_KEPT, SCOPES_SECONDS
from andon.stop.state_file import StateFile

RENEW_SECONDS = 1.0
RETRY_SECONDS = 0.25
# A stop puts off a renewal that is due within this share of the interval by as much again, so that
# the answers to it go first.
GIVE_WAY = 0.25
# After this long with its login refused, a restart may be the only cure.
REFUSED_SECONDS = 10.0
# New scopes are reported at once, lest a stop call them unknown, but no more often than this.
NEW_SCOPES_SECONDS = 0.1

Duty = Callable[[ExpiryTimer, Sequence[Lease]], None]


class Renewer:
    """Renews an executor's lease, hears of stops, and times the leases of silent executors.

    It reconnects for ever. Expiry never waits for it: the gate reads the clock itself.
    """

    def __init__(
        self,
        url: Url,
        identity: Identity,
        gate: LeasedGate,
        served: Served,
        alerts: Alerts,
        duty: Duty | None = None,
        shared: Fetch | None = None,
    ) -> None:
        """`duty` is run after each look at the other executors' leases.

        With `shared`, the monitor uses that, and opens no connection of its own.
        """
        self.holder = LeaseHolder(identity, gate, served, StateFile(self._address))
        # Why the last renewal failed.
        self.failure: AndonError | None = None
        self.reported_scopes: set[str] = set()
        self._new_scopes = deque(identity.scopes, maxlen=MAX_SCOPES_KEPT)
        self._url = url
        self._gate = gate
        self._served = served
        self._monitor = ExecutorMonitor(url, self.holder, alerts, shared)
        self._refused_since: float | None = None
        self._duty = duty
        self._interval = min(RENEW_SECONDS, gate.lease / 5)
        self._patience = max(gate.lease / 2, 1.5)
        self._connection: Connection | None = None
        self._hurried = self._closing = self._must_listen = False
        self._linger = 0.0
        self._work_is_gone: Callable[[], bool] = bool
        self._expiry_timer = ExpiryTimer()
        self._looked_at = self._scopes_due = float("-inf")
        self._scopes_since = gate.clock()
        self._wake_reader, self._wake_writer = os.pipe()
        os.set_blocking(self._wake_writer, False)
        self._wake_lock = threading.RLock()
        self.thread = threading.Thread(target=self._run, name="andon-renewer", daemon=True)

    @property
    def alive(self) -> bool:
        """False if it has died, or if its login has been refused for some time."""
        since = self._refused_since
        return self.thread.is_alive() and not (
            since and self._gate.clock() - since > REFUSED_SECONDS
        )

    def hurry(self) -> None:
        """There is something to report."""
        self._hurried = True
        self._wake_thread()

    def linger(self, seconds: float) -> None:
        """From `granted`: the work is likely to end by then, and one report can say it all."""
        self._linger = seconds

    def note_scopes(self, scopes: Iterable[str]) -> None:
        """Make these known to `andon scopes`, and to the receipt of a stop that names them."""
        new = [scope for scope in scopes if scope not in self.reported_scopes]
        if len(self.reported_scopes) > MAX_SCOPES_KEPT:
            self.reported_scopes.clear()
        self.reported_scopes.update(new)
        was_empty = not self._new_scopes
        self._new_scopes.extend(new)
        if was_empty:
            self._wake_thread()

    def close(self, work_is_gone: Callable[[], bool]) -> None:
        """Close the gate. If the work is gone by then, sign off; otherwise be left to expire."""
        self._work_is_gone, self._closing = work_is_gone, True
        self._wake_thread()
        self.thread.join(self._patience)
        self._gate.close()

    def _wake_thread(self) -> None:
        with self._wake_lock, contextlib.suppress(BlockingIOError):
            if self._wake_writer >= 0:
                os.write(self._wake_writer, b".")

    def _run(self) -> None:
        self._monitor.thread.start()
        try:
            while not self._closing:
                try:
                    self._keep()
                except Exception as error:
                    self._fail(error)
                    self._wait(RETRY_SECONDS)
            self._gate.close()
            if self._gate.view().head and self._work_is_gone():
                with contextlib.suppress(AndonError):
                    ops.run(self._sign_off(), self._fetch)
        finally:
            self._monitor.close()
            if self._connection:
                self._connection.close()
            with self._wake_lock:
                os.close(self._wake_reader)
                os.close(self._wake_writer)
                self._wake_writer = -1

    def _keep(self) -> None:
        clock = self._gate.clock
        renew_at = renew_by = clock()
        report_at = math.inf
        while not self._closing:
            connection, self._linger = self._connection, 0.0
            heard = connection.notifications() if connection and not connection.closed else ()
            if heard and ops.run(self.holder.hear(heard), self._fetch):
                report_at = min(report_at, clock() + self._linger)
                if renew_at < clock() + self._interval * GIVE_WAY:
                    renew_at = renew_by
            now = clock()
            if now >= renew_at:
                self._hurried, report_at = False, math.inf
                again = ops.run(self._renew(), self._fetch)
                if again and self._linger and not self.failure:
                    again, report_at = False, clock() + self._linger
                pause = 0.0 if again else self._interval
                renew_at, renew_by = now + pause, now + pause * (1 + GIVE_WAY)
            elif self._hurried or now >= report_at:
                self._hurried, report_at = False, math.inf
                if ops.run(self._report(), self._fetch):
                    renew_at = renew_by = now
            elif self._new_scopes and now >= self._scopes_due:
                ops.run(self._report_scopes(), self._fetch)
            else:
                scopes_at = self._scopes_due if self._new_scopes else math.inf
                self._wait(min(renew_at, report_at, scopes_at) - now)

    def _renew(self) -> Op[bool]:
        """True if another renewal is due at once."""
        # Before the acknowledgement, so that a receipt never calls a scope in use unknown.
        yield from self._report_scopes()
        if (yield from self.holder.renew()):
            return True
        self.failure = self._refused_since = None
        self._monitor.note_renewal(None)
        yield from self._watch_others()
        return False

    def _report(self) -> Op[bool]:
        yield from self._report_scopes()
        return (yield from self.holder.report())

    def _report_scopes(self) -> Op[None]:
        if self._gate.clock() - self._scopes_since > SCOPES_SECONDS:
            self._scopes_since = self._gate.clock()
            self.reported_scopes.clear()
            self.note_scopes(self.holder.identity.scopes)
        if scopes := list(itertools.islice(self._new_scopes.copy(), 5000)):
            self._scopes_due = self._gate.clock() + NEW_SCOPES_SECONDS
            yield from call("note_scopes", scopes)
            for _ in scopes:
                self._new_scopes.popleft()

    def _watch_others(self) -> Op[None]:
        """There is no leader: every executor times the leases that have fallen silent."""
        clock = self._gate.clock
        every = RENEW_SECONDS * (0.9 if self._duty else 5)
        if (asked_at := clock()) - self._looked_at < every:
            return
        if asked_at - self._looked_at > every + 5:
            self._expiry_timer = ExpiryTimer()
        self._looked_at = asked_at
        leases = yield from call_json(list[Lease], "silent_leases")
        self._expiry_timer.look(leases, asked_at, clock())
        if overdue := [
            each for each in leases if not each.expired and self._expiry_timer.overdue(each)
        ]:
            yield from call("mark_expired", as_json(overdue))
        if self._duty:
            self._duty(self._expiry_timer, leases)

    def _sign_off(self) -> Op[None]:
        yield from self._report_scopes()
        progress = self._served.condition(self.holder.unfinished).progress
        yield from call("sign_off", self.holder.identity.id, as_json(progress))

    def _address(self) -> str:
        return describe(login.current(self._url))

    def _fetch(self, query: Query) -> Rows:
        if not self._connection or self._connection.closed:
            self._connection = Connection(self._url, connect_timeout=2)
            # Through a pooler, LISTEN would stay on a session that others get next.
            self._must_listen = not self._connection.pooled
        if self._must_listen:
            fetch = functools.partial(self._connection.fetch, timeout=self._patience)
            ops.run(self.holder.listen(), fetch)
            self._must_listen = False
        return self._connection.fetch(query, self._patience)

    def _wait(self, timeout: float) -> None:
        poll = select.poll()
        poll.register(self._wake_reader, select.POLLIN)
        if self._connection and not self._connection.closed and not self.failure:
            poll.register(self._connection.socket, select.POLLIN)
        if any(ready == self._wake_reader for ready, _ in poll.poll(max(timeout, 0) * 1000)):
            os.read(self._wake_reader, 4096)

    def _fail(self, error: Exception) -> None:
        # What was seen before a gap says nothing of who could reach the database during it.
        self._expiry_timer = ExpiryTimer()
        self.failure = error if isinstance(error, AndonError) else AndonError(repr(error))
        refused = isinstance(error, LoginRefused)
        self._refused_since = (self._refused_since or self._gate.clock()) if refused else None
        self._monitor.note_renewal(error)
