"""The one path that every call takes, blocking or not.

    stops -> limits -> budgets (hold) -> [ the call ] -> outcome, usage, cost, stored result

One commit comes before the call, and `OpenCall` makes the one after.
"""

import asyncio
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import msgspec

from andon.calls import parking
from andon.calls.open_call import OpenCall, calls_around, digest, is_transient, run_of
from andon.calls.parking import CallRefusal
from andon.calls.prices import family
from andon.calls.pricing import Charge, hold_for
from andon.calls.spend import record_cost
from andon.calls.usage import Request
from andon.calls.waiting import Waiting
from andon.db import ops
from andon.db.functions import batched, call_json, storable
from andon.db.ops import Op, Pause
from andon.errors import Blind, DatabaseError, LeaseExpired, Stopped, UsageError
from andon.observe import traces
from andon.stop.block import Block, Host
from andon.stop.guard import Guard, turned_away
from andon.stop.permit import Permit, current

if TYPE_CHECKING:
    from andon.queue.steps import Unit

OWN_KINDS = ("model:", "tool:")

Permit.record_cost = record_cost


class Replaced(msgspec.Struct):
    """What a call inherits from an outer one for the same request."""

    scopes: list[str]
    names: list[str]
    job: int | None
    attempt: int | None


class CallGuard(Guard):
    """A guard whose block is a call: it is limited, budgeted and recorded.

    The `model:` and `tool:` scopes that it is given are the call's own names. Each block that it
    opens has the call's record as `block.call`.
    """

    __slots__ = ("_request", "_unit")

    def __init__(
        self,
        host: Callable[[], Host],
        scopes: frozenset[str],
        request: Request,
        wait: float,
        unit: "Unit | None" = None,
    ) -> None:
        super().__init__(host, scopes, wait)
        self._request = request
        self._unit = unit

    def admit(self) -> Block:
        host = self._host()
        return ops.run(self._pass(host, None), host.fetch)

    async def aadmit(self, task: asyncio.Task[Any] | None = None) -> Block:
        host = self._host()
        return await ops.arun(self._pass(host, task), host.afetch)

    def _pass(self, host: Host, task: asyncio.Task[Any] | None) -> Op[Block]:
        """No block is open while the call waits, so that a waiting call holds no receipt back."""
        names = frozenset([scope for scope in self._scopes if scope.startswith(OWN_KINDS)])
        call, waiting = OpenCall(host, self._request, names, self._unit), Waiting(host, self._wait)
        hold = hold_for(self._request)
        item: dict[str, Any] | None = None
        # Whether the database has recorded the call, or may have.
        taken = unsure = False
        block: Block | None = None
        try:
            while True:
                block = self._try(host, task) or (yield from self._admit(host, task))
                refusal: CallRefusal | None = None
                try:
                    item = item or (yield from self._describe(call, block, hold))
                    was_unsure, unsure = unsure, True
                    start = item | {"epoch": block.epoch}
                    refusal = yield from batched(CallRefusal | None, "begin_calls", start)  # type: ignore[arg-type]
                    taken, unsure = taken or refusal is None, was_unsure
                    if refusal is None:
                        block.check()
                        call.begun()
                        block.call = call
                        return block
                    if refusal.reason == "held" and "around" not in item:
                        # Only now, as few calls meet a budget that holds have filled.
                        item["around"], waiting.is_inside = call.holder_around(block.outer)
                        waiting.keeps_a_hold = item["around"] is not None
                    if refusal.reason == "stopped":
                        stop = f'"{refusal.scope}" was stopped at epoch {refusal.epoch}'
                        raise Stopped(stop, refusal.scope, refusal.epoch)
                except (DatabaseError, Blind, LeaseExpired) as error:
                    if not (is_transient(error) or isinstance(error, LeaseExpired)):
                        raise
                    pause: float | None = waiting.after_failure(error)
                else:
                    pause = waiting.after_refusal(refusal)
                given_up, block = block, None
                given_up.withdraw_cancellation(None)
                given_up.close(None)
                if pause is None:
                    assert refusal
                    break
                yield Pause(pause)
        except BaseException as error:
            failure = (block and block.withdraw_cancellation(error)) or error
            try:
                if (taken or unsure) and not isinstance(error, GeneratorExit):
                    yield from call.withdraw(taken, try_now=not isinstance(error, LeaseExpired))
            finally:
                if block:
                    block.close(None)
            raise turned_away(failure, current.get()) from None
        if taken or unsure:
            yield from call.withdraw(taken)
        raise (yield from parking.refuse(call, given_up, refusal))

    def _describe(self, call: OpenCall, block: Block, hold: Charge) -> Op[dict[str, Any]]:
        """The call as `andon.begin_calls` takes it."""
        request, (job, attempt) = self._request, block.identity()
        call.job, call.scopes = block.job, block.scopes
        scopes, names, exempt = block.scopes, call.names, []
        around = [outer for outer in calls_around(block.outer) if outer.is_open]
        if outer_id := _same_request(call, around):
            replaced = yield from call_json(Replaced | None, "replace_call", outer_id)  # type: ignore[arg-type]
            if replaced:
                scopes, names = scopes.union(replaced.scopes), names.union(replaced.names)
                job, attempt = (job, attempt) if job else (replaced.job, replaced.attempt)
                # Only the first replacement inherits names. A retry counts against the rate.
                exempt += ["rate"] * bool(replaced.names)
        elif any(outer.names & names for outer in around):
            exempt.append("concurrency")  # It would wait for the place that it is holding itself.
        arguments = request.arguments
        return {
            "id": call.id,
            "kind": request.kind,
            "name": storable(request.name[:256]),
            "action": _action(request),
            "ref": None if request.ref is None else storable(str(request.ref)[:10_000]),
            "scopes": sorted(scopes),
            "names": sorted(names),
            "executor": block.host.name,
            "job": job,
            "attempt": attempt,
            "run": None if job else run_of(block),
            "exempt": exempt,
            "arguments": None if arguments is None else digest([request.name, arguments]),
            "input_tokens": hold.input_tokens,
            "output_tokens": hold.output_tokens,
            "hold": hold.usd,
            "price_names": hold.price_names,
        }

    def _span(self, block: Block) -> AbstractContextManager[Any]:
        return traces.span("guard", scopes=sorted(self._scopes), action=_action(self._request))


def _action(request: Request) -> str | None:
    """What a receipt lists the call as."""
    action = request.action or (request.name or "tool" if request.kind == "tool" else None)
    return action and storable(action[:256])


def action_guard(
    host: Callable[[], Host], scopes: frozenset[str], action: str, ref: object, wait: float
) -> CallGuard:
    """`app.guard(..., action=...)`. It is a call to a model if a `model:` scope is its only own
    name."""
    own = [scope.partition(":") for scope in sorted(scopes) if scope.startswith(OWN_KINDS)]
    kind, _, name = own[-1] if own else ("tool", ":", str(action))
    return CallGuard(host, scopes, Request(kind, name, ref, str(action)), wait)  # type: ignore[arg-type]


def _same_request(call: OpenCall, around: list[OpenCall]) -> str | None:
    """The id of the outer call that stands for the same request to a model, if there is one."""
    if given := call.request.replaces:
        try:
            return uuid.UUID(given).hex
        except ValueError:
            raise UsageError("the id of the call to replace is malformed.") from None
    if not (around and call.request.kind == around[0].request.kind == "model"):
        return None
    # A guard's own call has no price, and stands for no request but its own.
    if call.request.input_tokens is None:
        return None
    ours, theirs = ({family(name[6:]) for name in each.names} for each in (call, around[0]))
    if theirs and not ours & theirs:
        return None
    around[0].replacements.append(call)
    return around[0].id
