"""Units of work whose results are stored with their job: steps, durable calls and waits."""

import asyncio
import contextvars
import hashlib
from collections.abc import Iterable
from datetime import datetime
from functools import partial
from typing import Protocol, Self

import msgspec

from andon.db.functions import batched, call_json
from andon.db.ops import Op, Pause
from andon.errors import UsageError
from andon.queue.call_sites import Origin
from andon.queue.event_writer import attempt_is_over
from andon.queue.journal import CALLS, Attempt, Branch, Journal, all_enclosing, enclosing
from andon.queue.outage import surely
from andon.stop.clock import clock


class Owner(Attempt, Protocol):
    """The running job, as its steps see it."""

    def journal_of(self) -> Journal: ...

    def pass_gate(self) -> None: ...

    def admit(self, step: str) -> Op[None]: ...

    def may_stay(self, until: float) -> bool: ...


class Unit(Branch):
    """Runs a piece of a job's work at most once, by storing its result under a key.

        with Unit(job, "send") as unit:
            if (text := await unit.arecall()) is None:
                await unit.asave(text := await work())

    `kind` is "step", or "reply" or "tool" for a durable call. A unit that is never recalled or
    saved only gives a name to what is inside it.
    """

    __slots__ = ("_token", "job", "journal", "kind", "name", "no_approvals", "origin", "position")

    def __init__(self, job: Owner, name: str, kind: str = "step") -> None:
        self.job = job
        self.journal = journal = job.journal_of()
        self.name = name
        self.kind = kind
        self.origin: Origin | None = None
        # If set, an approval directly inside it raises a `UsageError` that says this.
        self.no_approvals: str | None = None
        super().__init__(journal.key(name))
        self.position = journal.positions.take()

    def __enter__(self) -> Self:
        self.open()
        self._token = enclosing.set(self)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.close(error)
        enclosing.reset(self._token)

    def open(self) -> None:
        """Until it is closed, the job does not park, unless for a wait inside it."""
        self.journal.open.add(self)

    def find_origin(self, package: str, arguments: Iterable[object]) -> None:
        """Note where the calling method's step comes from, to tell it from others of its name."""
        around = (each.origin for each in all_enclosing() if isinstance(each, Unit))
        outer = next(filter(None, around), None) if self.outer else None
        self.origin = origin = Origin(package, self.name, self.key, arguments, outer)
        if previous := self.journal.latest.get((self.outer, self.name)):
            origin.overlap_with(previous)
        self.journal.latest[self.outer, self.name] = origin

    def close(self, error: BaseException | None = None) -> None:
        if self.origin and self.journal.latest.get((self.outer, self.name)) is self.origin:
            self.journal.latest.pop((self.outer, self.name), None)
        self.journal.open.discard(self)
        self.journal.running.discard(self)
        if error is not None and self.job.revoked:
            self.journal.has_lost_work = True
        if error is not None and self.kind in CALLS:
            self.journal.call_errors.append(error)

    def recall(self) -> Op[str | None]:
        """Its stored result. Without one, it has begun, and its attempt will wait for it."""
        journal = self.journal
        self.job.pass_gate()
        yield from journal.load()
        journal.has_replies |= self.kind == "reply"
        if self.origin:
            journal.mismatches.check(self.key, self.origin)
        if entry := journal.recall(self.key):
            if entry.events:
                journal.emit(entry.events.split("\n"), self.outer)
            return entry.result
        # The handler has swallowed a wait, and would act on an answer that it does not have.
        if journal.suspended:
            raise journal.suspended
        with self.inside():
            yield from self.job.admit(self.name)
        if self in journal.open:
            journal.running.add(self)
        return None

    async def arecall(self) -> str | None:
        if self.origin and self.origin.is_in_a_branch:
            await asyncio.sleep(0)  # Branches that were started with this one show their overlap.
        await self.journal.aload()
        if (stored := await self.job.database.arun(self.recall())) is not None:
            await asyncio.sleep(0)  # Parallel branches take turns, as when the steps ran.
        return stored

    def saving(self, result: str) -> Op[dict[str, object]]:
        """An item for `andon.save_steps`. A call has it stored in the commit that ends the call."""
        # A wait has cut it short, so it has no result, whatever it returned.
        if self.parked and self.journal.suspended:
            raise self.journal.suspended
        if self.emitted and self.journal.events:
            # Whoever finds the step finished has its events too. A stop does not wait for that.
            yield from self.journal.events.flush(lambda: self.job.revoked)
        return {
            "job": self.job.id,
            "attempt": self.job.attempt,
            "name": self.key,
            "kind": self.kind,
            "position": self.position,
            "site": (self.origin and self.origin.site) or None,
            "item": (self.origin and self.origin.item_to_store) or None,
            "result": result,
            "events": "\n".join(self.emitted) or None,
        }

    def save(self, result: str) -> Op[None]:
        item = yield from self.saving(result)
        reply: type[bool | None] = bool | None  # type: ignore[assignment]
        while (saved := (yield from surely(lambda: batched(reply, "save_steps", item)))) is None:
            yield Pause(0.01)  # Somebody has locked the job.
        if not saved:
            raise attempt_is_over(self.job.id, self.job.attempt)

    async def asave(self, result: str) -> None:
        """Work that is done is stored even if its task is cancelled meanwhile."""
        try:
            await self.job.database.arun(self.save(result))
        except asyncio.CancelledError:
            # Outside the job's context, or a stop would cancel it with the job's other tasks.
            again = self.job.database.arun(self.save(result))
            task = asyncio.create_task(again, context=contextvars.Context())
            # The cancellation says all that a refusal would.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            await asyncio.wait([task])
            raise


class Waited(msgspec.Struct):
    result: str | None
    until: datetime | None = None
    # Seconds from now to then, by the database's clock.
    left: float | None = None


def wait(
    job: Owner, kind: str, subject: str, patience: float | None, asked: str | None = None
) -> Op[str]:
    """The result of a wait as JSON, or "" if its time ran out. Without one, the job parks."""
    job.pass_gate()
    if refusal := next((each.no_waits for each in all_enclosing() if each.no_waits), None):
        raise UsageError(refusal)
    units = [each for each in all_enclosing() if isinstance(each, Unit) and kind == "approval"]
    if units and units[0].no_approvals:
        raise UsageError(units[0].no_approvals)
    tool = next((unit for unit in units if unit.kind == "tool"), None)
    while True:
        key, result = yield from _wait(job, kind, subject, patience, asked)
        if not (tool and msgspec.json.decode(result)["approved"]):
            return result
        # One approval allows one call, so a tool that has failed or was cut short asks again.
        used = Unit(job, f"(used approval {subject}) {key[-16:]}")
        if not used.journal.recall(used.key):
            yield from used.save("true")
            used.journal.approvals[used.key] = tool
            return result


def _wait(
    job: Owner, kind: str, subject: str, patience: float | None, asked: str | None
) -> Op[tuple[str, str]]:
    """Its key, and its result."""
    journal, what = job.journal_of(), f"{kind} {subject}".strip()
    key = journal.key(f"({what})")
    if asked is not None:
        # The key is part of the digest, so one answer never serves for a second asking.
        key += " " + hashlib.sha256(f"{key}\n{asked}".encode()).hexdigest()[:16]
    yield from journal.load()
    if entry := journal.recall(key):
        return key, entry.result or ""
    arguments = (job.id, job.attempt, key, journal.positions.take(), kind, subject, patience, asked)
    journal.open.add(branch := Branch(key))
    waited = Waited(None)
    try:
        while (waited := (yield from _ask(arguments))).result is None and kind == "sleep":
            may_stay = partial(job.may_stay, clock() + (left := waited.left or 0))
            if not (yield from journal.stay(left, may_stay)):
                break
    except BaseException:
        if job.revoked and waited.until:
            journal.sleeps.append(waited.until)
        raise
    finally:
        journal.open.discard(branch)
    if waited.result is None:
        yield from journal.park(what, waited.until)
    return key, waited.result or ""


def _ask(arguments: tuple[object, ...]) -> Op[Waited]:
    return surely(lambda: call_json(Waited, "wait", *arguments))
