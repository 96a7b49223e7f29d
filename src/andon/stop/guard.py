"""`app.guard`: a block of anybody's code, under the stop."""

import asyncio
import contextlib
import functools
import inspect
import logging
import uuid
from collections.abc import Callable
from contextvars import Token
from threading import get_ident
from types import TracebackType
from typing import Any, TypeVar, cast

from andon.db import ops
from andon.db.calls import call, storable
from andon.db.ops import Op, Pause, Query, Rows
from andon.errors import AndonError, Blind, LeaseExpired, Stopped, Unreachable, UsageError
from andon.observe import traces
from andon.observe.log import event
from andon.stop.fence import refusable
from andon.stop.gate import Gate
from andon.stop.permit import Permit, current

F = TypeVar("F", bound=Callable[..., Any])

DEFAULT_WAIT = 60.0


class Block(Permit):
    """The permit of one guarded block."""

    __slots__ = (
        "_action",
        "_cancelled",
        "_cancelling",
        "_host",
        "_span",
        "_task",
        "_thread",
        "_token",
    )

    _host: "Host"
    _token: Token[Permit | None]
    _thread: int
    _action: str | None
    _span: contextlib.AbstractContextManager[Any] | None
    # The task that runs an `async with`, and how many cancellations it had pending on entry.
    _task: asyncio.Task[Any] | None
    _cancelling: int
    _cancelled: bool

    def interrupt(self) -> None:
        """Act on its revocation. Any thread may call this, any number of times."""
        self.call_back()
        if task := self._task:
            with contextlib.suppress(RuntimeError):  # Its loop is closed.
                task.get_loop().call_soon_threadsafe(self._cancel)

    def _cancel(self) -> None:
        if self._task and not self._cancelled:
            self._cancelled = True
            self._task.cancel()


class Host:
    """The executor that a guard runs under: this process, or the worker that it is part of."""

    name: str
    gate: Gate
    # What all of its work carries.
    scopes: frozenset[str]
    # Its gate still holds what an earlier executor knew, which may have been resumed long since.
    stale = False

    def open(self, block: Block) -> None:
        raise NotImplementedError

    def close(self, block: Block) -> None:
        raise NotImplementedError

    def why_no_grant(self) -> str:
        """Raises instead, if waiting cannot help."""
        raise NotImplementedError

    def fetch(self, query: Query) -> Rows:
        raise NotImplementedError

    async def afetch(self, query: Query) -> Rows:
        raise NotImplementedError

    def sign_off(self) -> None:
        """Give the grant up, if it is this process's own."""


class TurnedAway(Stopped):
    """The guard's own scope was stopped, so its body never began."""


class Guard:
    """A context manager, sync or async, and a decorator. It can be reused and shared."""

    __slots__ = ("_action", "_blocks", "_host", "_ref", "_scopes", "_wait")

    def __init__(
        self,
        host: Callable[[], Host],
        scopes: frozenset[str],
        action: str | None,
        ref: object,
        wait: float,
    ) -> None:
        self._host = host
        self._scopes = scopes
        self._action = action
        self._ref = ref
        self._wait = wait
        self._blocks: dict[Block, None] = {}

    def __enter__(self) -> Permit:
        host = self._host()
        block = None if self._action else self._try(host, None)
        return self._begin(block or ops.run(self._admit(host, None), host.fetch))

    async def __aenter__(self) -> Permit:
        host, task = self._host(), asyncio.current_task()
        block = None if self._action else self._try(host, task)
        return self._begin(block or await ops.arun(self._admit(host, task), host.afetch))

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        block = self._leave(error)
        try:
            if block._action:
                ops.run(_end_action(block, error), block._host.fetch)
        finally:
            block._host.close(block)

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        block = self._leave(error)
        refusal = _withdraw_cancellation(block, error)
        try:
            if block._action:
                await ops.arun(_end_action(block, error), block._host.afetch)
        finally:
            block._host.close(block)
        if refusal:
            raise refusal from error

    def __call__(self, function: F) -> F:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError(
                f"{function.__name__} is a generator, whose body would run after the guard had "
                "ended. Put the guard around the loop that reads it."
            )

        @functools.wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        @functools.wraps(function)
        async def aguarded(*args: Any, **kwargs: Any) -> Any:
            async with self:
                return await function(*args, **kwargs)

        return cast(F, aguarded if inspect.iscoroutinefunction(function) else guarded)

    def _try(self, host: Host, task: asyncio.Task[Any] | None) -> Block | None:
        """An open block, or None if there is no grant just now."""
        gate, given, outer = host.gate, self._scopes, current.get()
        # Read before the outer permit is checked, so that no stop can fall between the two.
        epoch = gate.view().epoch
        if outer is None:
            block = Block(gate, host.scopes | given, given, epoch)
        else:
            if refusal := outer.refusal:
                raise refusal
            anchor = outer._anchor if type(outer) is Block and outer._gate is gate else outer
            block = Block(gate, outer.scopes | given, outer.given | given, epoch, anchor)
        block._host, block._thread = host, get_ident()
        block._action = block._span = block._task = None
        block._cancelled = False
        # Opened before it is checked: a stop that the check misses will find the block.
        host.open(block)
        try:
            block._task, block._cancelling = task, task.cancelling() if task else 0
            if epoch < 0 or host.stale:
                raise LeaseExpired
            block.check()
        except BaseException as error:
            block._task = None
            host.close(block)
            if isinstance(error, LeaseExpired):
                return None
            raise _turned_away(error, outer) from None
        return block

    def _admit(self, host: Host, task: asyncio.Task[Any] | None) -> Op[Block]:
        """The slow way in: wait for a grant, and record the action."""
        deadline, pause = host.gate.clock() + self._wait, 0.001
        action = str(uuid.uuid4()) if self._action else None
        while True:
            if block := self._try(host, task):
                if not action:
                    return block
                try:
                    return (yield from self._begin_action(block, action))
                except (Unreachable, Blind, LeaseExpired) as error:
                    why = str(error)
            else:
                why = host.why_no_grant()
            if host.gate.clock() >= deadline:
                raise LeaseExpired(f"no grant came within {self._wait:g} s: {why}")
            yield Pause(pause := min(pause * 2, 0.05))

    def _begin_action(self, block: Block, action: str) -> Op[Block]:
        name, ref = storable(str(self._action)), self._ref
        row = (action, name, None if ref is None else storable(str(ref)), sorted(block.scopes))
        try:
            job = block.identity()[0]
            yield from refusable(call("begin_action", *row, block.epoch, block._host.name, job))
            block._action = action
            block.check()
        except BaseException as error:
            failure = _withdraw_cancellation(block, error) or error
            try:
                if block._action and not isinstance(error, LeaseExpired):
                    yield from _end_action(block, error)
            finally:
                block._host.close(block)
            raise _turned_away(failure, current.get()) from None
        return block

    def _begin(self, block: Block) -> Block:
        block._token = current.set(block)
        self._blocks[block] = None
        if traces.active():
            scopes = sorted(self._scopes)
            block._span = traces.span("guard", scopes=scopes, action=self._action)
            block._span.__enter__()
        return block

    def _leave(self, error: BaseException | None) -> Block:
        blocks, block = self._blocks, current.get()
        if not (isinstance(block, Block) and block in blocks):
            block = list(blocks)[-1]
        del blocks[block]
        # A framework may leave a block from another context than it entered it in.
        try:  # noqa: SIM105 (contextlib.suppress would be a fifth of a guard's whole cost)
            current.reset(block._token)
        except ValueError:
            pass
        if block._span:
            block._span.__exit__(type(error) if error else None, error, None)
        if block._callbacks and block.revoked:
            block.call_back()
        return block


def _turned_away(error: BaseException, outer: Permit | None) -> BaseException:
    if type(error) is Stopped and error.scope and not (outer and error.scope in outer.scopes):
        return TurnedAway(str(error), error.scope, error.epoch)
    return error


def _withdraw_cancellation(block: Block, error: BaseException | None) -> Stopped | None:
    """If the stop cancelled the task, what to raise instead. Others' cancellations go on."""
    task, block._task = block._task, None
    if not (task and block._cancelled):
        return None
    if task.uncancel() > block._cancelling and isinstance(error, asyncio.CancelledError):
        return None
    return block.refusal


def _end_action(block: Block, error: BaseException | None) -> Op[None]:
    outcome = "failed" if isinstance(error, Exception) else "interrupted"
    try:
        yield from call("end_action", block._action, outcome if error else "finished")
    except AndonError as failure:
        # The action has happened. Raising now would have its caller repeat it.
        event("action_unrecorded", f"an action's outcome stays unknown: {failure}", logging.WARNING)
