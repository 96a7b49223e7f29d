"""The executor that a process becomes by using `app.guard`."""

import atexit
import multiprocessing.util
import os
import threading
import time
from collections.abc import Callable, Sequence

from andon.db.login import Url
from andon.db.ops import Query, Rows
from andon.db.pool import Pool
from andon.errors import SetupError, UsageError
from andon.observe.alerts import Alert, Alerts
from andon.stop.block import Block, Host
from andon.stop.clock import clock
from andon.stop.gate import LeasedGate, Stop
from andon.stop.lease import GRACE, ExecutorReport, Identity, StopProgress, Work
from andon.stop.permit import finish_callbacks
from andon.stop.renewer import Renewer
from andon.stop.scopes import ALL

# How long the answer to a stop waits for blocks to end: by cancellation, and at their next check.
CANCEL_SECONDS, CHECK_SECONDS = 0.2, 0.03

_running: set["LocalHost"] = set()


class RevivingGate(LeasedGate):
    """A forked child inherits open permits, but must get a grant of its own before they pass."""

    revive: Callable[[], None] | None = None

    def lapsed(self) -> None:
        if revive := self.revive:
            revive()
        super().lapsed()


class LocalHost(Host):
    """Makes this process an executor: it holds a grant, and knows its open guarded blocks."""

    gate: RevivingGate

    def __init__(
        self,
        url: Url,
        name: str | None,
        scopes: frozenset[str],
        lease: float,
        on_alert: Callable[[Alert], object] | None,
    ) -> None:
        self.gate = RevivingGate(lease, clock)
        self.scopes = scopes | {ALL}
        self._url = url
        self._pool = Pool(url, size=2, timeout=max(lease, 2))
        self._given_name = name
        self.name = name or ""
        self._on_alert = on_alert
        self._blocks: set[Block] = set()
        self._renewer: Renewer | None = None
        self._lock = threading.Lock()

    def _start(self) -> Renewer:
        with self._lock:
            if not self._renewer:
                own, self.stale = self.scopes - {ALL}, True
                identity = Identity.here("guard", self._given_name, own, self.gate.lease)
                self.name = identity.name
                self.alerts = alerts = Alerts(self.name, self._on_alert)
                renewer = Renewer(self._url, identity, self.gate, self, alerts)
                for block in list(self._blocks):
                    renewer.note_scopes(block.scopes - {ALL})
                renewer.reported_scopes.add(ALL)
                renewer.thread.start()
                self._renewer = renewer
                _running.add(self)
                # The children of multiprocessing leave without running atexit.
                multiprocessing.util.Finalize(None, self.sign_off, exitpriority=0)
            return self._renewer

    def open(self, block: Block) -> None:
        renewer = self._renewer or self._start()
        if not block.scopes <= renewer.reported_scopes:
            renewer.note_scopes(block.scopes)
        self._blocks.add(block)

    def close(self, block: Block) -> None:
        self._blocks.discard(block)
        if (renewer := self._renewer) and (stops := renewer.holder.unfinished):
            hit = (stop for stop in stops if stop.scope in block.scopes)
            # A loop of blocks that are turned away must not hurry us.
            if any(hit) and block.admitted:
                renewer.hurry()

    def why_no_grant(self) -> str:
        failure = self._start().failure
        if isinstance(failure, SetupError | UsageError) and not self.gate.view().head:
            raise type(failure)(str(failure))
        return str(failure or "the database has not answered")

    def fetch(self, query: Query) -> Rows:
        return self._pool.fetch(query)

    async def afetch(self, query: Query) -> Rows:
        return await self._pool.afetch(query)

    def granted(self, news: Sequence[Stop]) -> None:
        self.gate.revive, self.stale = None, False
        if news and (hit := [block for block in list(self._blocks) if block.revoked]):
            if renewer := self._renewer:
                cancelled = all(block.task for block in hit)
                renewer.linger(CANCEL_SECONDS if cancelled else CHECK_SECONDS)
            for block in hit:
                block.interrupt()

    def condition(self, stops: Sequence[Stop]) -> ExecutorReport:
        blocks, view = list(self._blocks), self.gate.view()
        progress = []
        for stop in stops:
            heard_at = view.revoked[stop.scope][0]
            if count := sum(stop.scope in each.scopes and each.epoch < heard_at for each in blocks):
                what = "a guarded block" if count == 1 else f"{count} guarded blocks"
                progress.append(StopProgress(stop.epoch, [Work(os.getpid(), what)]))
        stopped = not self.scopes.isdisjoint(view.stopped)
        state = "stopped" if stopped else "working" if blocks else "idle"
        return ExecutorReport(state, progress, len(blocks))

    def sign_off(self) -> None:
        """Give the grant up. The next guard makes this process a new executor."""
        super().sign_off()
        with self._lock:
            if renewer := self._renewer:
                finish_callbacks(GRACE)
                renewer.close(work_is_gone=lambda: not self._blocks)
                self._renewer = None
                _running.discard(self)
            self._pool.close()

    def _after_fork(self) -> None:
        self.gate.close()
        self.gate.revive = self._revive
        self._renewer, self._lock = None, threading.Lock()
        # Only the forking thread lives on, so only the blocks that it is inside can still end.
        self._blocks = {block for block in self._blocks if block.thread == threading.get_ident()}

    def _revive(self) -> None:
        self._start()
        deadline = clock() + self.gate.lease
        while not self.gate.granted and clock() < deadline:
            time.sleep(0.002)
        self.gate.revive = None


def _after_fork() -> None:
    for host in _running:
        host._after_fork()


@atexit.register
def _sign_off() -> None:
    for host in list(_running):
        host.sign_off()


os.register_at_fork(after_in_child=_after_fork)
