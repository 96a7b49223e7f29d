"""The operator's side: making a stop, following its receipt, and lifting it."""

import contextlib
import getpass
import logging
import shlex
import socket
import uuid
from collections.abc import Callable
from datetime import UTC, datetime

import msgspec

from andon.db.functions import as_json, call, call_json, explained, storable
from andon.db.ops import AnyVersion, Op, Pause, Replicated, T
from andon.errors import (
    DatabaseError,
    LoginRefused,
    NoConnectionLeft,
    NotFound,
    NotPrimary,
    SetupError,
    Unreachable,
)
from andon.observe.log import event
from andon.stop import scopes
from andon.stop.clock import clock
from andon.stop.receipt import (
    Facts,
    Findings,
    Observer,
    Outcome,
    Receipt,
    ReceiptState,
    Replication,
)

DEFAULT_TIMEOUT = 30.0
LOOK_SECONDS = 0.1
MAX_EPOCH = 2**63 - 1
FAILOVER_SECONDS = 15.0
REPLICATION_SECONDS = 2.0

# Every version of the schema has this function, with this signature.
STOP = "SELECT andon.stop($1::text, $2::text, $3::text, $4::text)"

# Gives None if something carries a scope, else the nearest names that something does carry.
NearNames = Callable[[str], Op[list[str] | None]]


class Action(msgspec.Struct, frozen=True):
    name: str
    ref: str | None
    executor: str
    job: int | None
    started_at: datetime
    ended_at: datetime | None
    # finished, failed, interrupted, or unknown if it never reported an end.
    outcome: str


class LogEntry(msgspec.Struct, frozen=True):
    epoch: int
    kind: str
    scope: str | None
    lifts: int | None
    who: str
    role: str
    reason: str
    at: datetime


def whoever(who: str | None) -> str:
    """The name for the log: the given one, else this user and host."""
    if who:
        return storable(who)
    try:
        return storable(f"{getpass.getuser()}@{socket.gethostname()}")
    except (KeyError, OSError):  # A container's user may have no name.
        return socket.gethostname()


def record(scope: str, reason: str, key: str | None, who: str | None) -> Op[int]:
    """Make a stop, in any version of the schema, and return its epoch."""
    # With a key, a request whose reply was lost can be sent again.
    key = storable((key or "").strip()) or str(uuid.uuid4())
    query = AnyVersion(STOP, (scopes.scope(scope), storable(reason), key, whoever(who)))
    [(epoch,)] = yield from _through_failover(lambda: explained(query))
    yield from _announce()
    return int(epoch)


def _through_failover(attempt: Callable[[], Op[T]]) -> Op[T]:
    """Try twice. If the server is a standby or is full, keep trying as long as a failover takes."""
    deadline, tries = None, 0
    while True:
        tries += 1
        try:
            return (yield from attempt())
        except LoginRefused:
            raise
        except Unreachable as error:
            if deadline is None and isinstance(error, NotPrimary | NoConnectionLeft):
                deadline = clock() + FAILOVER_SECONDS
                text = f"{error} Trying again for {FAILOVER_SECONDS:g} s."
                event("waiting_for_database", text, logging.WARNING)
            if (tries > 1 and not deadline) or (deadline and clock() >= deadline):
                raise
        if deadline is not None:
            yield Pause(0.2)


def unconfirmed(database: str, epoch: int, scope: str, reason: str, who: str | None) -> Receipt:
    """The receipt of a stop that was just recorded, where nothing more can be read of it."""
    return Receipt(
        database=database,
        epoch=epoch,
        scope=scopes.scope(scope),
        state=ReceiptState.RECORDED,
        who=whoever(who),
        reason=reason,
        executors=[],
        recorded_at=datetime.now(UTC),
        sealed_at=None,
        presumed_at=None,
        quiet_at=None,
        lifted_at=None,
        bystanders=[],
        fences=[],
        replication=Replication.UNCONFIRMED,
        restarted=False,
    )


def resume(scope: str, epoch: int, reason: str, who: str | None) -> Op[int]:
    arguments = (scopes.scope(scope), epoch, storable(reason), whoever(who))
    resumed: int = yield from call("resume", *arguments)
    yield from _announce()
    return resumed


def is_lifted(epoch: int) -> Op[bool]:
    return call("is_lifted", epoch)


def resume_command(scope: str, epoch: int) -> str:
    return f"andon resume {shlex.quote(scope)} --epoch {epoch}"


def _announce() -> Op[None]:
    with contextlib.suppress(DatabaseError):  # The next renewal brings the news anyway.
        yield AnyVersion("SELECT andon.announce()")


def follow(
    database: str,
    epoch: int,
    timeout: float | None,
    near_names: NearNames | None,
    on_change: Callable[[Receipt], object] | None = None,
) -> Op[Receipt]:
    """Observe a stop until its receipt is final, or for `timeout` seconds.

    With no timeout, only until it is known how things stand, which takes at most one lease.
    Without `near_names`, nothing is meant to carry the scope.
    """
    observer, started, receipt, facts = Observer(database), clock(), None, None
    while True:
        try:
            asked_at = clock()
            facts = yield from _read(epoch, facts)
            findings = observer.look(facts, asked_at, clock())
            yield from _store(facts, findings)
        except Unreachable:
            if receipt is None:
                raise
            if clock() - started >= (DEFAULT_TIMEOUT if timeout is None else timeout):
                return receipt
        else:
            if on_change and findings.receipt != receipt:
                on_change(findings.receipt)
            receipt = findings.receipt
            if timeout is None:
                done = receipt.state is not ReceiptState.RECORDED and not findings.in_doubt
            else:
                done = clock() - started >= timeout
            if done or receipt.final:
                return (yield from _complete(receipt, facts, near_names, wait=timeout != 0))
        yield from _await_news(epoch, receipt, started)


def _await_news(epoch: int, receipt: Receipt, started: float) -> Op[None]:
    """Reading the facts costs as much as several acknowledgements, and would crowd them out."""
    outcomes = {executor.outcome for executor in receipt.executors}
    known = 2 if Outcome.PENDING in outcomes else 1 if Outcome.ACKNOWLEDGED in outcomes else 0
    look_at = clock() + LOOK_SECONDS
    with contextlib.suppress(Unreachable):
        while True:
            # Often at first, when most receipts complete.
            yield Pause(min(max((clock() - started) / 16, 0.002), LOOK_SECONDS))
            if not known or clock() >= look_at:
                return
            if (yield from call_json(int, "awaited", epoch)) < known:
                return


def _read(epoch: int, before: Facts | None) -> Op[Facts]:
    if before is None:
        return (yield from _through_failover(lambda: call_json(Facts, "read_receipt", epoch)))
    with contextlib.suppress(NotFound):
        # After a failover the epoch may be another stop's, whose receipt proves nothing here.
        if (facts := (yield from call_json(Facts, "read_receipt", epoch))).id == before.id:
            return facts
    raise NotFound(
        f'the database went back in time and lost stop {epoch} of "{before.scope}". Stop it again.'
    )


def _store(facts: Facts, findings: Findings) -> Op[None]:
    with contextlib.suppress(SetupError):  # A viewer may establish things, but not store them.
        if findings.lapsed:
            yield from call("mark_expired", as_json(findings.lapsed))
        if findings.stages or findings.expired:
            stages = as_json(findings.stages)
            yield from call("note_receipt", facts.epoch, facts.id, stages, findings.expired)


def _complete(
    receipt: Receipt, facts: Facts, near_names: NearNames | None, wait: bool
) -> Op[Receipt]:
    """Add what is too slow to ask at each look."""
    learned = {}
    if wait and receipt.replication is Replication.UNCONFIRMED:
        with contextlib.suppress(DatabaseError, SetupError):
            yield Replicated("SELECT andon.echo()", timeout=REPLICATION_SECONDS)
            receipt = msgspec.structs.replace(receipt, replication=Replication.CONFIRMED)
            learned["replicated"] = True
    if not facts.known:
        near = (yield from near_names(facts.scope)) if near_names else None
        learned["known"] = near is None
        if near is not None:
            receipt = msgspec.structs.replace(receipt, known=False, near=near)
    if learned:
        with contextlib.suppress(SetupError, DatabaseError):
            yield from call("note_receipt", facts.epoch, facts.id, as_json(learned), None)
    return receipt


def actions(epoch: int) -> Op[list[Action]]:
    return call_json(list[Action], "actions_around", epoch)


def log(scope: str | None, limit: int, before: int | None = None) -> Op[list[LogEntry]]:
    """Stops, resumes and recoveries, the latest first."""
    return call_json(list[LogEntry], "read_log", scope and scopes.scope(scope), limit, before)
