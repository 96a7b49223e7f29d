"""A call from its first commit until its second."""

import asyncio
import contextlib
import contextvars
import hashlib
import logging
import os
import threading
import time
import weakref
from collections.abc import Iterator
from decimal import Decimal
from typing import TYPE_CHECKING

import msgspec

from andon.calls.heartbeat import News, heartbeat_of
from andon.calls.pricing import charge_for
from andon.calls.spans import CallSpan
from andon.calls.usage import Request, Usage
from andon.db import ops
from andon.db.functions import batched
from andon.db.ops import Op, Pause
from andon.errors import AndonError, Blind, DatabaseError, Stopped, Unreachable
from andon.observe import traces
from andon.observe.log import event

if TYPE_CHECKING:
    from andon.queue.steps import Unit
    from andon.stop.block import Host
    from andon.stop.permit import Permit

RUN_VARIABLE = "ANDON_RUN"
CALL_HEADER = "x-andon-call"
# Lock timeout, serialization failure, deadlock and unique violation: all worth another try.
CONFLICTS = frozenset({"55P03", "40001", "40P01", "23505"})

_NO_RESULT = object()
_lock = threading.Lock()


class OpenCall:
    """The record of a call in flight. Its caller fills in what it learns before the block
    closes."""

    __slots__ = (
        "__weakref__", "_ended", "_heartbeat", "_span", "_unit", "caller", "host", "id",
        "is_parked", "job", "names", "replacements", "request", "result", "scopes", "spent",
        "store", "usage",
    )  # fmt: skip

    def __init__(
        self, host: "Host", request: Request, names: frozenset[str], unit: "Unit | None"
    ) -> None:
        self.id = new_id()
        self.host = host
        self.request = request
        # Its own model: and tool: scopes.
        self.names = names
        self.scopes = names
        self.job: Permit | None = None
        # Only for a call to a model.
        self.usage: Usage | None = None
        # For a tool, and the budget on repeats. Only its digest leaves the process.
        self.result: object = _NO_RESULT
        # The result that the job keeps under the call's unit, in the same commit.
        self.store: str | None = None
        self.spent = Decimal(0)
        # A call inside it has been refused, so it will not finish.
        self.is_parked = False
        # The calls inside it that were taken to be the same request.
        self.replacements: list[OpenCall] = []
        self.caller = None if request.input_tokens is None else weakref.ref(_caller())
        self._unit = unit
        self._heartbeat = heartbeat_of(host)
        self._span = CallSpan(request) if traces.active() else None
        self._ended: News | None = None

    @property
    def headers(self) -> dict[str, str]:
        """To send with the request, so that the gateway of `andon run` counts it only once."""
        return {CALL_HEADER: self.id} if RUN_VARIABLE in os.environ else {}

    @property
    def is_open(self) -> bool:
        """False too in a process that was forked inside it, whose call it is not."""
        return self.id in self._heartbeat.calls

    def holder_around(self, permit: "Permit | None") -> tuple[str | None, bool]:
        """The id of a call that may keep its hold until this one ends, and whether it surely does.

        It may not, if another task has made it, or if it is a stream that another task could read.
        """
        for outer in calls_around(permit):
            if outer.caller and outer.is_open and not outer.replacements:
                return outer.id, outer.caller == self.caller
        for other in reversed(self._heartbeat.open_calls()):
            if other.caller and other.caller == self.caller:
                return other.id, False
        return None, False

    def begun(self) -> None:
        self._heartbeat.calls[self.id] = weakref.ref(self)
        self._heartbeat.need()

    def withdraw(self, sure: bool, try_now: bool = True) -> Op[None]:
        """Give back what it took, as it will not be made. Unless `sure`, it may not have begun."""
        news = self._close({"id": self.id, "event": "unsent"})
        if not try_now:
            return
        with contextlib.suppress(AndonError):  # The heartbeat tries again, and says so.
            known, _ = yield from batched(tuple[bool, bool | None], "end_calls", news)
            if known or sure:
                self._heartbeat.delivered(news)

    def spend(self, amount: Decimal) -> Op[None]:
        """The sum so far is what is sent, so sending it twice adds nothing."""
        with _lock:
            self.spent += amount
            news = (self._ended or {"id": self.id}) | {"spent": self.spent}
            self._heartbeat.post(news)
        return deliver(self.host, news)

    def end(self, error: BaseException | None) -> None:
        if self._unit and self.store is not None:
            with self._unit.journal.storing():
                ops.run(self._end(error), self.host.fetch)
        else:
            ops.run(self._end(error), self.host.fetch)

    async def aend(self, error: BaseException | None) -> None:
        ending = ops.arun(self._end(error), self.host.afetch)
        if self.store is None:
            try:
                return await ending
            except asyncio.CancelledError:
                # The loop may stop with this task, and its statement would keep a connection.
                if self._ended:
                    await ops.arun(deliver(self.host, self._ended), self.host.afetch)
                raise
        # Outside the job's context, so that a stop does not cancel it with the job's other tasks.
        task = asyncio.create_task(ending, context=contextvars.Context())
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            await asyncio.wait([task])
            raise

    def _end(self, error: BaseException | None) -> Op[None]:
        if self._ended:
            return
        news = self._news(error)
        if not self._unit or self.store is None:
            yield from deliver(self.host, self._close(news))
            return
        try:
            step = yield from self._unit.saving(self.store)
        except BaseException:
            yield from deliver(self.host, self._close(news))
            raise
        yield from self._end_with(self._close(news | {"step": step}), self._unit)

    def _end_with(self, news: News, unit: "Unit") -> Op[None]:
        """A job goes on only once its result is stored. Its worker ends it if that takes too
        long."""
        while True:
            try:
                _, kept = yield from batched(tuple[bool, bool | None], "end_calls", news)
            except (DatabaseError, Blind) as error:
                if not is_transient(error):
                    # The call has still to be charged, without the result that was refused.
                    self._heartbeat.post({key: news[key] for key in news.keys() - {"step"}})
                    raise
                kept = None
            if kept is not None:
                break
            yield Pause(0.1)
        self._heartbeat.delivered(news)
        if not kept:
            over = f"attempt {unit.job.attempt} of job {unit.job.id} is over"
            raise Stopped(f"{over}: it was cancelled or taken back")

    def _news(self, error: BaseException | None) -> News:
        outcome = "failed" if isinstance(error, Exception) else "interrupted"
        outcome = outcome if error else "finished"
        news: News = {"id": self.id, "event": outcome, "cost": 0}
        if self._span and not self.replacements:
            self._span.record(outcome, self.usage)
        if self.request.kind == "model":
            charge = charge_for(self.request, self.usage, outcome)
            news |= {
                "name": charge.model,
                "cost": charge.usd,
                "input_tokens": charge.input_tokens,
                "cached_tokens": charge.cached_tokens,
                "output_tokens": charge.output_tokens,
                "price_names": charge.price_names,
                "estimated": charge.estimated,
                "restored": self._was_its_own_request(),
            }
        elif self.request.arguments is not None:
            if outcome == "failed":
                news["result"] = digest(repr(error))
            elif self.result is not _NO_RESULT:
                news["result"] = digest(self.result)
        return news

    def _was_its_own_request(self) -> bool:
        """Whether it was replaced by mistake, as by a middleware's own use of the same model."""
        if not (self.replacements and self.usage and self.usage.counts) or self.usage.estimated:
            return False
        for unit in ("input_tokens", "output_tokens"):
            theirs = [each.usage.counts.get(unit, 0) for each in self.replacements if each.usage]
            if not theirs or self.usage.counts.get(unit, 0) in (*theirs, sum(theirs)):
                return False
        return True

    def _close(self, news: News) -> News:
        with _lock:
            self._ended = news = news | {"spent": self.spent}
            self._heartbeat.post(news)
        self._heartbeat.calls.pop(self.id, None)
        return news


def deliver(host: "Host", news: News) -> Op[None]:
    """Send news that the heartbeat has been given.

    It raises no error of the database's: the call has happened, and its caller would repeat it.
    """
    try:
        yield from batched(msgspec.Raw, "end_calls", news)
    except AndonError as error:
        text = f"a call's outcome is not recorded yet, and will be sent again: {error}"
        event("call_unrecorded", text, logging.WARNING)
    else:
        heartbeat_of(host).delivered(news)


def is_transient(error: BaseException) -> bool:
    """Whether the same statement is worth sending again."""
    return isinstance(error, Unreachable | Blind) or getattr(error, "sqlstate", "") in CONFLICTS


def _caller() -> object:
    return (asyncio._get_running_loop() and asyncio.current_task()) or threading.current_thread()


def new_id() -> str:
    """A UUID that rises with time, so that new calls share the pages of the index."""
    return f"{time.time_ns() // 1_000_000:012x}{os.urandom(10).hex()}"


def digest(value: object) -> str:
    try:
        text = msgspec.json.encode(value, enc_hook=repr, order="sorted")
    except (TypeError, ValueError, RecursionError):
        text = ascii(value).encode()
    return hashlib.blake2b(text, digest_size=12).hexdigest()


def chain(permit: "Permit | None") -> Iterator["Permit"]:
    """A permit and those around it, the innermost first."""
    while permit is not None:
        yield permit
        permit = permit.outer


def calls_around(permit: "Permit | None") -> list[OpenCall]:
    return [call for each in chain(permit) if (call := getattr(each, "call", None))]


def run_of(permit: "Permit") -> str:
    """The id of the run, for work outside jobs."""
    if inherited := os.environ.get(RUN_VARIABLE):
        return f"program {inherited[:64]}"
    *_, outermost = chain(permit)
    with _lock:
        if not hasattr(outermost, "run_id"):
            outermost.run_id = f"guard {new_id()}"
    return outermost.run_id


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
