"""What becomes of a call that a budget or a limit has refused: its job waits, or it raises."""

import asyncio
import contextlib
import logging
from datetime import UTC, datetime, timedelta

import msgspec

from andon.calls.balance import Balance
from andon.calls.heartbeat import heartbeat_of
from andon.calls.open_call import OpenCall, calls_around
from andon.calls.pricing import hold_for
from andon.calls.program import report_spent
from andon.db.functions import call as call_function
from andon.db.ops import Op, Pause
from andon.errors import AndonError, DatabaseError, OverBudget, OverLimit, Stopped
from andon.observe.log import event
from andon.queue.current import CurrentJob
from andon.queue.journal import Suspended
from andon.queue.outage import surely
from andon.stop.block import Block
from andon.stop.clock import clock

# The longest wait for calls in flight: as long as the SDKs wait for a reply.
IN_FLIGHT_SECONDS = 600.0
RETRY_HELD = timedelta(minutes=1)


class CallRefusal(msgspec.Struct):
    """Why `andon.begin_calls` did not let a call go."""

    # "stopped", "limited", "held", "spent" or "unpriced"; or "nested" if it is held, and would be
    # with no call in flight but the one around it.
    reason: str
    scope: str = ""
    epoch: int = 0
    balance: Balance | None = None
    opens_in: float | None = None

    def headline(self) -> str:
        assert self.balance
        if self.reason == "held":
            return f"calls in flight hold the rest of {self.balance.title()}"
        if self.reason == "nested":
            return f"the call that this one is made in holds the rest of {self.balance.title()}"
        return self.balance.headline()

    @property
    def is_held(self) -> bool:
        return self.reason in ("held", "nested")


def refuse(call: OpenCall, block: Block, refusal: CallRefusal) -> Op[BaseException]:
    """Returns what to raise. In a job that is a `Suspended`, once its other calls have finished."""
    assert refusal.balance
    unpriced = hold_for(call.request).price_names if refusal.reason == "unpriced" else ()
    if unpriced:
        refusal.balance = msgspec.structs.replace(refusal.balance, model=unpriced[0])
    balance, error = refusal.balance, _error(refusal)
    if balance.then == "stop" and refusal.reason == "spent":
        with contextlib.suppress(AndonError):  # Executors also hear of it at their next renewal.
            yield from call_function("announce")
    job = block.job
    event("call_refused", str(error), logging.WARNING, scope=balance.scope, job=block.identity()[0])
    if job is None and refusal.reason == "spent":
        report_spent(error)
    if not isinstance(job, CurrentJob) or job.journal_of().over:
        return error
    for outer in calls_around(block.outer):
        outer.is_parked = True
    if refusal.reason == "unpriced" and balance.model is None:
        return error  # No price could help it.
    if not job.kind.task.spec.retries:
        yield from _let_calls_finish(call, job)
        return _error(
            refusal, "The job cannot wait, as with retries=0 it may not be started twice."
        )
    try:
        yield from job.journal_of().park(_waiting_for(refusal), _until(refusal))
    except Suspended as suspended:
        yield from _let_calls_finish(call, job)
        if not refusal.is_held and (yield from _note_wait(job, refusal, unpriced)):
            return _error(
                refusal,
                "The job was parked twice with nothing new stored, so it would buy the same calls "
                "for ever. Raise the budget, or store its calls with durable=True or steps.",
            )
        return job.journal_of().suspended or suspended
    return error


def _error(refusal: CallRefusal, why_it_fails: str = "") -> Stopped:
    balance = refusal.balance
    assert balance
    if refusal.reason == "held":
        text = f"{refusal.headline()}, and none has settled for too long"
    elif refusal.reason == "nested":
        text = f"{refusal.headline()}. Give one of them a lower max_tokens, or raise the budget"
    elif refusal.reason == "unpriced" and balance.model is None:
        text = f"Andon cannot meter what this request costs, so {balance.title()} refuses it"
    else:
        text = balance.explain(asks=not why_it_fails)
    text = f"{text}\n{why_it_fails}".strip()
    if refusal.reason == "limited":
        return OverLimit(text, balance.scope)
    return OverBudget(text, balance.scope, reason="held" if refusal.is_held else refusal.reason)


def _waiting_for(refusal: CallRefusal) -> str:
    assert refusal.balance
    if refusal.reason == "unpriced":
        return f"price {refusal.balance.model}"
    return f"{'limit' if refusal.reason == 'limited' else 'budget'} {refusal.balance.scope}"


def _until(refusal: CallRefusal) -> datetime | None:
    assert refusal.balance
    if refusal.is_held:
        return datetime.now(UTC) + RETRY_HELD
    # A limit's jobs are woken as it has room for them, and not all at once.
    return refusal.balance.turns_at if refusal.reason == "spent" else None


def _note_wait(job: CurrentJob, refusal: CallRefusal, unpriced: tuple[str, ...]) -> Op[bool]:
    assert refusal.balance
    arguments = (refusal.balance.key, list(unpriced) or None, refusal.reason == "spent")
    while True:
        try:
            noting = surely(lambda: call_function("park_job", *job.identity(), *arguments))
            return bool((yield from noting))
        except DatabaseError as error:
            if error.sqlstate != "55P03":
                raise


def _let_calls_finish(call: OpenCall, job: CurrentJob) -> Op[None]:
    """They have been paid for. Those around a refused call cannot finish, and are not waited
    for."""
    heartbeat, deadline = heartbeat_of(call.host), clock() + IN_FLIGHT_SECONDS
    while not job.revoked and clock() < deadline:
        if not any(each.job is job and not each.is_parked for each in heartbeat.open_calls()):
            return
        ran: list[bool] = []
        if loop := asyncio._get_running_loop():
            loop.call_soon(ran.append, True)
        yield Pause(0.02)
        if loop and not ran:
            return  # This call is blocking the event loop that they need.
