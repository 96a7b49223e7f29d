"""An executor's side of the protocol: renew, enforce, remember, acknowledge.

These are operations without I/O of their own. The renewer runs them, and so does the simulator.
"""

import hashlib
import os
import socket
import uuid
from collections.abc import Sequence
from typing import Protocol

import msgspec

from andon.db.durations import Duration, seconds
from andon.db.functions import as_json, call, call_json, explained, storable
from andon.db.ops import Op, Query
from andon.db.versions import SCHEMA_VERSION
from andon.errors import UsageError
from andon.stop.gate import Grant, LeasedGate, Stop
from andon.stop.state_file import StoredState

DEFAULT_LEASE = 5.0
SHORTEST_LEASE = 0.5
LONGEST_LEASE = 60.0

# How long stopped work has to end by itself before it is killed.
GRACE = 2.0
# Work that is frozen for longer is killed.
LONGEST_FREEZE = 300.0


class Identity(msgspec.Struct, frozen=True):
    """Who an executor is, as receipts and `andon status` show it."""

    id: str
    name: str
    kind: str
    host: str
    pid: int
    scopes: list[str]
    lease: float
    schema_version: int = SCHEMA_VERSION

    @classmethod
    def here(
        cls, kind: str, name: str | None, scopes: frozenset[str], lease: Duration
    ) -> "Identity":
        """A new executor in this process."""
        host, pid = socket.gethostname(), os.getpid()
        name = storable((name or "").strip() or f"{kind}@{host}:{pid}")[:256]
        return cls(str(uuid.uuid4()), name, kind, host, pid, sorted(scopes), lease_seconds(lease))


def lease_seconds(lease: Duration) -> float:
    if not SHORTEST_LEASE <= (length := seconds(lease, "the lease")) <= LONGEST_LEASE:
        raise UsageError(f"a lease lasts {SHORTEST_LEASE:g} to {LONGEST_LEASE:g} s, not {lease}.")
    return length


class Work(msgspec.Struct, frozen=True):
    """Something that a stop has hit, and that is still running."""

    pid: int
    what: str


class StopProgress(msgspec.Struct, frozen=True):
    """How far one stop has got in one executor. With no work left, it is complete."""

    epoch: int
    work: list[Work] = []
    bystanders: list[int] = []


class ExecutorReport(msgspec.Struct, frozen=True):
    """What an executor says of itself in a renewal."""

    state: str
    progress: list[StopProgress] = []
    running: int = 0
    cause: str = ""
    fix: str = ""


class Served(Protocol):
    """The work that a grant is held for. It is called from the renewer's thread."""

    def granted(self, news: Sequence[Stop]) -> None:
        """The gate has changed. By the return, every gate served must enforce it."""

    def condition(self, stops: Sequence[Stop]) -> ExecutorReport:
        """Include the progress of each of these stops that still has work running."""


class Store(Protocol):
    """Where an executor keeps the stops that it knows of, across its restarts."""

    def holds(self, installation: str, epoch: int, head: str) -> bool: ...

    def load(self, installation: str) -> StoredState | None: ...

    def save(self, installation: str, memory: StoredState) -> None: ...


class Recovery(msgspec.Struct, frozen=True):
    epoch: int
    stops: list[Stop]


class Announcement(msgspec.Struct, frozen=True):
    """The notification of a log entry: its id, and the stop if it is one."""

    head: str
    stop: Stop | None = None

    @staticmethod
    def read(payload: str) -> "Announcement":
        try:
            return msgspec.json.decode(payload, type=Announcement)
        except msgspec.MsgspecError:
            return Announcement("")

    def follows(self, head: str | None) -> bool:
        """Whether it is of a stop whose entry comes right after that one. See `andon._append`.

        The id is a hash of all that the stop says. So no other stop can pass for it, and only
        somebody who knows the entry before it can make one up.
        """
        if not (head and (stop := self.stop)) or stop.lifted:
            return False
        digest = hashlib.sha256(f"{head} {stop.epoch} {stop.id} {stop.scope}".encode()).hexdigest()
        return self.head == "-".join(
            (digest[:8], digest[8:12], digest[12:16], digest[16:20], digest[20:32])
        )


class LeaseHolder:
    """Asks for grants, applies them to the gate, and acknowledges the stops that they bring."""

    def __init__(
        self, identity: Identity, gate: LeasedGate, served: Served, state_file: Store
    ) -> None:
        self.identity = identity
        self.gate = gate
        self._served = served
        self._state_file = state_file
        self._serial = 0
        self._reported_epoch = -1
        self._born = gate.clock()
        # The stops that have not yet been reported as having no work left here.
        self.unfinished = list(gate.view().in_force)
        # The stops that the database had lost, and that this executor recorded again.
        self.recovered: list[Stop] = []

    def renew(self) -> Op[bool]:
        """Acknowledge what is enforced, and extend the lease. True if another renewal is due."""
        view = self.gate.view()
        condition = self._served.condition(self.unfinished)
        self._serial, self._reported_epoch = self._serial + 1, view.epoch
        report = msgspec.structs.asdict(condition) | {
            "identity": self.identity,
            "serial": self._serial,
            "epoch": view.epoch if view.head else None,
            "head": view.head,
            "age": self.gate.clock() - self._born + self.gate.lease,
        }
        sent_at = self.gate.clock()
        rows = yield from explained(Query("CALL andon.renew($1, NULL)", [as_json(report)]))
        winding = {each.epoch for each in condition.progress if each.work}
        self.unfinished = [stop for stop in self.unfinished if stop.epoch in winding]
        return (yield from self._receive(msgspec.json.decode(rows[0][0], type=Grant), sent_at))

    def report(self) -> Op[bool]:
        """Acknowledge without a renewal, if one new stop is all the news and has no work left.

        True if it does take a renewal.
        """
        view, stops = self.gate.view(), self.unfinished
        if len(stops) != 1 or not self._reported_epoch < stops[0].epoch == view.epoch:
            return True
        if self._served.condition(stops).progress:
            return True
        if not (yield from call("report_stopped", self.identity.id, view.epoch, view.head)):
            return True
        self.unfinished = []
        return False

    def listen(self) -> Op[None]:
        """Have this session hear of stops, and be ready to answer the first as fast as the rest."""
        yield from call("listen_for_stops")
        # No log entry has this id, so it only gets the statement prepared and planned.
        yield from call("report_stopped", self.identity.id, 0, self.identity.id)

    def hear(self, notifications: Sequence[str]) -> Op[bool]:
        """Enforce what has been announced. It extends no lease. True if there is news to report."""
        if not (self.gate.view().head and self._serial):
            return False
        known = len(self.unfinished)
        for heard in map(Announcement.read, notifications):
            view = self.gate.view()
            if heard.stop and heard.stop.epoch == view.epoch + 1 and heard.follows(view.head):
                stops = [*view.in_force, heard.stop]
                grant = Grant(view.installation, heard.stop.epoch, heard.head, stops)
                yield from self._receive(grant, None)
            elif heard.head != view.head:
                # Only the database's own word lifts a stop. It is newer than the other payloads.
                arguments = (self.identity.id, view.epoch, view.head)
                grant = yield from call_json(Grant, "read_grant", *arguments)
                if (yield from self._receive(grant, None)) and self.gate.view() is view:
                    return True  # The database had gone back in time.
                break
        return len(self.unfinished) > known

    def take_recovered(self) -> list[tuple[Stop, bool]]:
        """The recovered stops, and whether each is in force. One that is not is given only once."""
        view = self.gate.view()
        # A stop is recorded again before the gate hears of it.
        heard = [
            (stop, stop.scope in view.stopped)
            for stop in self.recovered
            if stop.epoch <= view.epoch
        ]
        for stop, in_force in heard:
            if not in_force:
                self.recovered.remove(stop)
        return heard

    def _receive(self, grant: Grant, sent_at: float | None) -> Op[bool]:
        if grant.diverged:
            yield from self._recover(self._memory())
            return True
        before = self.gate.view()
        changed = grant.head != before.head
        # Mostly another executor on this machine has been through all this for the same entry.
        unsaved = changed and not self._state_file.holds(
            grant.installation, grant.epoch, grant.head
        )
        stored = self._state_file.load(grant.installation) if unsaved else None
        # Written by an earlier process, or by another that may know what the database has lost.
        if stored and stored.head not in (grant.head, before.head):
            trusted_from = yield from self._recover(stored)
            if grant.epoch < trusted_from:
                return True
        news = self.gate.apply(grant, sent_at)
        self.unfinished += news
        self._served.granted(news)
        if unsaved and (memory := self._memory()).epoch > (stored.epoch if stored else 0):
            self._state_file.save(self.gate.view().installation, memory)
        return changed

    def _memory(self) -> StoredState:
        view = self.gate.view()
        return StoredState(view.epoch, view.head, view.in_force)

    def _recover(self, memory: StoredState) -> Op[int]:
        recovery = yield from call_json(Recovery, "recover", as_json(memory), self.identity.name)
        self.recovered += recovery.stops
        return recovery.epoch
