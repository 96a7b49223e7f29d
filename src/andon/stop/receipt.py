"""Receipts: what the facts about one stop prove. It is pure, and is given the times."""

from datetime import datetime
from enum import StrEnum

import msgspec

from andon.stop.expiry import ExpiryTimer, Lease
from andon.stop.gate import DRIFT
from andon.stop.lease import Work


class ReceiptState(StrEnum):
    RECORDED = "recorded"
    SEALED = "sealed"
    QUIET = "quiet"
    PRESUMED = "presumed"
    LIFTED = "lifted"


class Outcome(StrEnum):
    PENDING = "pending"
    ACKNOWLEDGED = "acknowledged"
    STOPPED = "stopped"
    EXPIRED = "expired"


class Replication(StrEnum):
    NONE = "none"  # The database has no synchronous standby.
    CONFIRMED = "confirmed"
    UNCONFIRMED = "unconfirmed"


class ExecutorReceipt(msgspec.Struct, frozen=True):
    name: str
    outcome: Outcome
    host: str
    pid: int
    acknowledged_at: datetime | None
    stopped_at: datetime | None
    expired_at: datetime | None
    # What was still running at its last report.
    work: list[Work]


class Receipt(msgspec.Struct, frozen=True):
    database: str
    epoch: int
    scope: str
    state: ReceiptState
    who: str
    reason: str
    executors: list[ExecutorReceipt]
    recorded_at: datetime
    sealed_at: datetime | None
    presumed_at: datetime | None
    quiet_at: datetime | None
    lifted_at: datetime | None
    # The jobs that were killed only because they shared a process with stopped work.
    bystanders: list[int]
    # The server processes with a fenced transaction open. 0 is a prepared transaction.
    fences: list[int]
    replication: Replication
    # The database has restarted, and grants that it may have lost are still being waited out.
    restarted: bool
    # False if nothing is known to carry the scope. `near` then has the closest names.
    known: bool = True
    near: list[str] = []

    @property
    def final(self) -> bool:
        """Whether waiting longer is unlikely to change it."""
        return self.state not in (ReceiptState.RECORDED, ReceiptState.SEALED)


class ExecutorFacts(msgspec.Struct, frozen=True):
    id: str
    name: str
    host: str
    pid: int
    serial: str
    lease: float
    acknowledged_at: datetime | None = None
    stopped_at: datetime | None = None
    expired_at: datetime | None = None
    work: list[Work] = []
    bystanders: list[int] = []
    # An observer has already waited out its latest renewal.
    lapsed: bool = False
    # It vanished over 5 minutes before the stop.
    long_gone: bool = False

    @property
    def as_lease(self) -> Lease:
        return Lease(self.id, self.serial, self.lease)


class Facts(msgspec.Struct, frozen=True):
    """One reading of `andon.read_receipt`."""

    epoch: int
    id: str
    scope: str
    who: str
    reason: str
    now: datetime
    recorded_at: datetime
    executors: list[ExecutorFacts]
    sealed_at: datetime | None = None
    presumed_at: datetime | None = None
    quiet_at: datetime | None = None
    replicated_at: datetime | None = None
    lifted_at: datetime | None = None
    known: bool = False
    fences: list[int] = []
    synchronous: bool = False
    # It changes when the database restarts, fails over or is restored.
    incarnation: str = ""
    unsettled: Lease | None = None


class Findings(msgspec.Struct, frozen=True):
    """A receipt, and what it adds to the stored facts."""

    receipt: Receipt
    # Leases that have stood still for their whole length.
    lapsed: list[Lease]
    # Executors that never acknowledged, and whose grants from before the stop have run out.
    expired: list[str]
    stages: dict[str, datetime]
    # Some executor with work left has not been seen to renew, so it may turn out to have expired.
    in_doubt: bool


class Observer:
    """Watches one stop. SQL has no monotonic clock, so expiry is established here."""

    def __init__(self, database: str) -> None:
        self._database = database
        self._expiry_timer = ExpiryTimer()
        self._stop_id = self._incarnation = ""
        self._first_seen = 0.0
        self._first_serials: dict[str, str] = {}

    def look(self, facts: Facts, asked_at: float, answered_at: float) -> Findings:
        """`asked_at` and `answered_at` are this observer's times around the reading."""
        if facts.id != self._stop_id:
            self._stop_id, self._first_seen = facts.id, answered_at
        if facts.incarnation != self._incarnation:
            # Renewals may have been lost, so a serial that is seen again has not stood still.
            self._incarnation, self._expiry_timer = facts.incarnation, ExpiryTimer()
        leases = [each.as_lease for each in facts.executors if not (each.stopped_at or each.lapsed)]
        leases += [facts.unsettled] if facts.unsettled else []
        self._expiry_timer.look(leases, asked_at, answered_at)
        lapsed = [lease for lease in leases if self._expiry_timer.overdue(lease)]

        listed, expired, in_doubt = [], [], False
        for each in facts.executors:
            outcome = self._outcome(each, each.lapsed or each.as_lease in lapsed, asked_at)
            if outcome is Outcome.ACKNOWLEDGED:
                in_doubt |= self._first_serials.setdefault(each.id, each.serial) == each.serial
            if outcome is Outcome.EXPIRED and each.long_gone:
                continue
            if outcome is Outcome.EXPIRED and not (each.acknowledged_at or each.expired_at):
                expired.append(each.id)
            listed.append(_entry(each, outcome, facts.now))

        restarted = facts.unsettled is not None and facts.unsettled not in lapsed
        state = _state({each.outcome for each in listed}, restarted, facts)
        stages = _new_stages(state, facts)
        receipt = Receipt(
            self._database,
            facts.epoch,
            facts.scope,
            state,
            facts.who,
            facts.reason,
            sorted(listed, key=lambda each: each.name),
            facts.recorded_at,
            stages.get("sealed_at", facts.sealed_at),
            stages.get("presumed_at", facts.presumed_at),
            stages.get("quiet_at", facts.quiet_at),
            facts.lifted_at,
            sorted(job for each in facts.executors for job in each.bystanders),
            facts.fences,
            _replication(facts),
            restarted,
        )
        return Findings(receipt, lapsed, expired, stages, in_doubt)

    def _outcome(self, executor: ExecutorFacts, lapsed: bool, asked_at: float) -> Outcome:
        if executor.stopped_at:
            return Outcome.STOPPED
        if lapsed or executor.expired_at:
            return Outcome.EXPIRED
        if executor.acknowledged_at:
            return Outcome.ACKNOWLEDGED
        # Every renewal since the stop returns it. So a grant that lacks it was asked for before
        # this observer first saw the stop, even if the executor's requests still get through.
        if asked_at - self._first_seen >= executor.lease * (1 + DRIFT):
            return Outcome.EXPIRED
        return Outcome.PENDING


def _entry(facts: ExecutorFacts, outcome: Outcome, now: datetime) -> ExecutorReceipt:
    expired_at = (facts.expired_at or now) if outcome is Outcome.EXPIRED else None
    times = (facts.acknowledged_at, facts.stopped_at, expired_at)
    return ExecutorReceipt(facts.name, outcome, facts.host, facts.pid, *times, facts.work)


def _state(outcomes: set[Outcome], restarted: bool, facts: Facts) -> ReceiptState:
    if facts.lifted_at:
        return ReceiptState.LIFTED
    if restarted or Outcome.PENDING in outcomes:
        return ReceiptState.RECORDED
    if facts.fences or Outcome.ACKNOWLEDGED in outcomes:
        return ReceiptState.SEALED
    return ReceiptState.PRESUMED if Outcome.EXPIRED in outcomes else ReceiptState.QUIET


def _new_stages(state: ReceiptState, facts: Facts) -> dict[str, datetime]:
    if state in (ReceiptState.RECORDED, ReceiptState.LIFTED):
        return {}
    reached = ("sealed_at", f"{state}_at")
    return {stage: facts.now for stage in reached if getattr(facts, stage) is None}


def _replication(facts: Facts) -> Replication:
    if facts.replicated_at:
        return Replication.CONFIRMED
    return Replication.UNCONFIRMED if facts.synchronous else Replication.NONE
