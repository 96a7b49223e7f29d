"""The permit of one guarded block, and the executor that it runs under."""

import asyncio
import contextlib
from contextvars import Token
from typing import TYPE_CHECKING, Any

from andon.db.ops import Query, Rows
from andon.errors import Stopped
from andon.stop.gate import Gate
from andon.stop.permit import Permit

if TYPE_CHECKING:
    from andon.observe.alerts import Alerts


class Block(Permit):
    """The permit of one guarded block, from its entry until it is closed.

    Its guard fills in the rest, as an `__init__` of its own would slow every entry.
    """

    __slots__ = (
        "around",
        "call",
        "cancelled",
        "cancelling",
        "host",
        "span",
        "task",
        "thread",
        "token",
    )

    host: "Host"
    token: Token[Permit | None]
    thread: int
    around: Permit | None
    # If the block is a call, its `OpenCall`. That is of a higher layer.
    call: Any
    span: contextlib.AbstractContextManager[Any] | None
    # The task that a stop cancels, and how many cancellations that had pending on entry.
    task: asyncio.Task[Any] | None
    cancelling: int
    cancelled: bool

    @property
    def outer(self) -> Permit | None:
        return self.around

    def anchor_under(self, gate: Gate) -> Permit | None:
        return self._anchor if gate is self._gate else self

    @property
    def admitted(self) -> bool:
        """False if it never passed a check, and so was turned away."""
        return self._passed >= 0

    def interrupt(self) -> None:
        """Act on its revocation. Any thread may call this, any number of times."""
        self.call_back()
        if task := self.task:
            with contextlib.suppress(RuntimeError):  # Its loop is closed.
                task.get_loop().call_soon_threadsafe(self._cancel)

    def _cancel(self) -> None:
        if self.task and not self.cancelled:
            self.cancelled = True
            self.task.cancel()

    def withdraw_cancellation(self, error: BaseException | None) -> Stopped | None:
        """If the stop cancelled the task, what to raise instead. Others' cancellations go on."""
        task, self.task = self.task, None
        if not (task and self.cancelled):
            return None
        if task.uncancel() > self.cancelling and isinstance(error, asyncio.CancelledError):
            return None
        return self.refusal

    def close(self, error: BaseException | None) -> None:
        try:
            if self.call:
                self.call.end(error)
        finally:
            self._leave()

    async def aclose(self, error: BaseException | None) -> None:
        try:
            if self.call:
                await self.call.aend(error)
        finally:
            self._leave()

    def _leave(self) -> None:
        self.host.close(self)
        # Callbacks often refer back to the block, and would keep a whole reply in memory with it.
        if self._callbacks and not self.revoked:
            self._callbacks = None


class Host:
    """The executor that a guard runs under: this process, or the worker that it is part of."""

    name: str
    gate: Gate
    # What all of its work carries.
    scopes: frozenset[str]
    # Its gate still holds what an earlier executor knew, which may have been resumed long since.
    stale = False
    # None in a worker's runner, whose supervisor sends them.
    alerts: "Alerts | None" = None
    # The `CallHeartbeat`, which the layer of calls makes with the first call.
    heartbeat: Any = None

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
        """Finish the records of its calls, and give the grant up if it is this process's own."""
        if self.heartbeat:
            self.heartbeat.close()
