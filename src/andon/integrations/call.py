"""One model call or tool call of an agent's run."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar, Token
from types import TracebackType
from typing import Any, TypeVar

from andon.calls.call import CallGuard
from andon.calls.usage import Request, Usage
from andon.calls.wire.reply import estimate_output
from andon.calls.wire.request import estimate_tokens
from andon.errors import LeaseExpired, Stopped
from andon.integrations.durable import StoredCall
from andon.integrations.run import NO_SCOPES, AgentRun, Under
from andon.queue import journal
from andon.stop.block import Block
from andon.stop.guard import stop_in
from andon.stop.permit import Permit, current
from andon.stop.scopes import scope_of

T = TypeVar("T")

# For hooks that a framework calls from inside a call, and tells nothing of it.
enclosing: ContextVar["AgentCall | None"] = ContextVar("andon_call", default=None)
# A model call that a callback has opened, and so could not make the current permit.
announced: ContextVar["AgentCall | None"] = ContextVar("andon_announced_call", default=None)

# What httpx and httpx2 raise once a request has gone out, when the vendor may bill it.
_AFTER_SENDING = {"ReadTimeout", "ReadError", "RemoteProtocolError", "TimeoutError"}


class AgentCall:
    """Takes one call through the call path, and ends its run if a stop hits it.

    Without a request it only passes the gate and holds a receipt back. It is used once, in one of
    two ways. `with` and `async with` work as a guard's do. `open` and `close` are for a call that
    begins in one hook and ends in another: they leave the caller's context and task alone.
    """

    permit: Block

    def __init__(
        self,
        run: AgentRun,
        scopes: frozenset[str] = NO_SCOPES,
        request: Request | None = None,
        stored: StoredCall | None = None,
        id: object = None,
    ) -> None:
        self.run = run
        # What its framework knows it by.
        self.id = id
        self.scopes = scopes
        self.request = request
        self.stored = stored
        self.is_open = False
        # Its caller has gone, for reasons of its own. What becomes of it is no longer the run's.
        self.abandoned = False
        # These are set while it is open, and recorded when it closes.
        self.usage: Usage | None = None
        self.result: object = None
        self.failure: Exception | None = None
        # How often LangChain has started its tool, and the error that the last try ended in.
        self.tries = 0
        self.last_error: Exception | None = None
        # The runs of the LangGraph graphs with no middleware that it has started, by their paths.
        self.graphs: dict[str, AgentRun] = {}
        self._pieces = self._characters = 0
        self._parts: dict[Hashable, list[AgentCall]] = {}
        self._tokens: list[Token[Any]] = []
        # A part leaves it to the call that it is made within to close their place in the job.
        self._is_part = False
        self._outer: Permit = run
        adapter, unit = run.adapter, stored.unit if stored else None
        self._guard = (
            CallGuard(adapter.app.executor, scopes, request, adapter.wait, unit)
            if request
            else run.guard(scopes)
        )

    @property
    def headers(self) -> dict[str, str]:
        """To send with the request, so that a gateway does not count it a second time."""
        return self.permit.call.headers if self.permit.call else {}

    def produced(self, text: object) -> None:
        """Note a piece of streamed output, for the estimate if the stream is cut."""
        if text and isinstance(text, str):
            self._pieces += 1
            self._characters += len(text)

    def open(self) -> None:
        with self._admitting():
            self.run.begin()
            self._opened(self._guard.admit())

    async def aopen(self) -> None:
        with self._admitting():
            await self.run.abegin()
            self._opened(await self._guard.aadmit())

    def close(self, error: BaseException | None = None) -> None:
        if self.is_open:
            self._settle(error)
            with self._closing(error):
                self.permit.close(error or self.failure)

    async def aclose(self, error: BaseException | None = None) -> None:
        if self.is_open:
            self._settle(error)
            with self._closing(error):
                await self.permit.aclose(error or self.failure)

    def __enter__(self) -> Permit:
        with self._admitting():
            self.run.begin()
            self._opened(self._guard.__enter__())
        return self._enter()

    async def __aenter__(self) -> Permit:
        with self._admitting():
            await self.run.abegin()
            self._opened(await self._guard.__aenter__())
        return self._enter()

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        instead = self._instead(error)
        with self._closing(error):
            try:
                for part in self._leftovers():
                    part.close(part.own_share_of(error))
            finally:
                self._guard.__exit__(kind, error or self.failure, traceback)
        if instead:
            raise instead

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        instead = self._instead(error)
        if not self.permit.cancelled:
            self.spare_task()  # Too late to cancel: that would cut the records short.
        with self._closing(error):
            try:
                if parts := self._leftovers():
                    closing = (part.aclose(part.own_share_of(error)) for part in parts)
                    # Shielded, as a part that is never closed would hold the receipt for ever.
                    await asyncio.shield(asyncio.gather(*closing))
            finally:
                await self._guard.__aexit__(kind, error or self.failure, traceback)
        if instead:
            raise instead

    @contextlib.contextmanager
    def _admitting(self) -> Iterator[None]:
        try:
            self.run.raise_if_hit()
            with Under(self.run, self._outer), self.inside():
                yield
        except BaseException as error:
            self.turn_back(error)
            raise

    def turn_back(self, error: BaseException) -> None:
        """End a call that has not begun."""
        if self.stored and not self._is_part:
            self.stored.return_approvals()
        self.release(error)

    def _opened(self, block: Permit) -> None:
        assert isinstance(block, Block)
        self.permit, self.is_open = block, True
        self.run.blocks.add(block)

    def _enter(self) -> Permit:
        self._tokens = [current.set(self.permit), enclosing.set(self)]
        if self.stored:
            self._tokens.append(journal.enclosing.set(self.stored.unit))
        if self.permit.task and self.permit.revoked:
            self.permit.interrupt()  # The run ended before this call was known to it.
        return self.permit

    @contextlib.contextmanager
    def _closing(self, error: BaseException | None) -> Iterator[None]:
        self.is_open = False
        if record := self.permit.call:
            record.usage = self.usage or self.estimate(error)
            record.result = self.result
            record.store = self.stored.text if self.stored else None
            if self.stored and record.is_parked:  # A budget or a limit has cut it short.
                self.stored.use_up_approvals()
        try:
            yield
        finally:
            self.run.blocks.discard(self.permit)
            self.release(error)
            with contextlib.suppress(ValueError):  # The garbage collector is closing a coroutine.
                while self._tokens:
                    token = self._tokens.pop()
                    token.var.reset(token)

    def release(self, error: BaseException | None) -> None:
        """Give up its place in the job, so that the job can park or end."""
        if self.stored and not self._is_part:
            stored, self.stored = self.stored, None
            stored.close(error)

    def estimate(self, error: BaseException | None) -> Usage | None:
        """For a model call that the vendor gave no count for, but may well bill."""
        size = self.request and self.request.input_tokens
        if not size or not (self._pieces or _was_sent(error)):
            return None
        produced = estimate_output(self._pieces, self._characters)
        return Usage({"input_tokens": size, "output_tokens": produced}, estimated=True)

    def _instead(self, error: BaseException | None) -> Stopped | None:
        """What to raise instead. A finished tool keeps its result, or it would be redone."""
        refusal = self._settle(error)
        if error is None:
            return None if self.request and self.request.kind == "tool" else refusal
        return refusal if isinstance(error, Exception | BaseExceptionGroup) else None

    def _settle(self, error: BaseException | None) -> Stopped | None:
        if self.abandoned:
            return None
        stop = stop_in(error) or self.permit.refusal
        for parts in list(self._parts.values()):
            for part in parts:
                stop = stop or part.permit.refusal
        if stop:
            self.run.end(stop)
        return stop or self.run.turned_away

    def abandon(self) -> None:
        self.abandoned = True
        self.run.blocks.discard(self.permit)

    def part(self, scopes: frozenset[str], request: Request, stores: bool) -> "AgentCall":
        """A call within this one. If it `stores`, this one's result is stored as it closes."""
        part = AgentCall(self.run, scopes, request, self.stored if stores else None)
        part._is_part = True
        # A fallback model must not carry the name of the one that failed.
        part._outer = self.run if stores else self.permit
        return part

    def add(self, key: Hashable, part: "AgentCall") -> None:
        """Take over an open call that is made within this one. It ends with this at the latest."""
        self._parts.setdefault(key, []).append(part)
        part.permit.on_stop(lambda: self.run.end(part.permit.refusal or Stopped()))

    def find(self, key: Hashable) -> "AgentCall | None":
        return parts[-1] if (parts := self._parts.get(key)) else None

    def take(self, key: Hashable) -> "AgentCall | None":
        """Hand a part back, to be closed."""
        if not (parts := self._parts.get(key)):
            return None
        if len(parts) == 1:
            del self._parts[key]
        return parts.pop()

    def own_share_of(self, error: BaseException | None) -> BaseException | None:
        """How a part ends whose outer call does so. A reply that is lost was still in flight."""
        lost = self.stored and self.stored.replays and not self.stored.text
        return error if not self.usage or (lost and not isinstance(error, Exception)) else None

    def _leftovers(self) -> list["AgentCall"]:
        parts, self._parts = self._parts, {}
        return [part for same in parts.values() for part in same]

    def spare_task(self) -> None:
        """From now on, a stop does not cancel the task of this `async with`."""
        self.permit.task = None

    def inside(self) -> contextlib.AbstractContextManager[None]:
        """The steps and waits of this block belong to the call."""
        return self.stored.unit.inside() if self.stored else contextlib.nullcontext()

    def pass_gate(self) -> None:
        """For the middle of a call. Raises if it is stopped, and pauses while there is no grant."""
        if not self._passes():
            with self.current(), self.run.guard():
                pass

    async def apass_gate(self) -> None:
        if not self._passes():
            await self.under(lambda: asyncio.sleep(0))

    def _passes(self) -> bool:
        try:
            self.permit.check()
        except LeaseExpired:
            return False
        return not self.abandoned

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make an open call the calling code's own for a while."""
        if self.abandoned:
            raise Stopped("the call was cancelled")
        token = enclosing.set(self)
        try:
            with Under(self.run, self.permit), self.inside():
                yield
        finally:
            with contextlib.suppress(ValueError):
                enclosing.reset(token)

    async def under(self, work: Callable[[], Awaitable[T]]) -> T:
        """Await one piece of an open call, on whichever task. A stop cancels it."""
        with self.current():
            async with self.run.guard():
                return await work()


def model_request(name: str, content: bytes, output_cap: object, vendor: str | None) -> Request:
    """`content` is JSON of all that the model is sent."""
    cap = output_cap if isinstance(output_cap, int) and output_cap > 0 else None
    size = estimate_tokens(content)
    return Request("model", name, input_tokens=size, output_cap=cap, vendor=vendor)


def tool_request(run: AgentRun, name: str, id: object, arguments: object) -> Request:
    ref = id
    if run.adapter.record_arguments and arguments is not None:
        ref = json.dumps(arguments, ensure_ascii=False, default=repr, skipkeys=True)
    return Request("tool", name or "tool", ref, arguments={} if arguments is None else arguments)


def tool_call(
    run: AgentRun,
    name: str,
    id: object = None,
    arguments: object = None,
    *,
    aliases: Iterable[str] = (),
    asked_in: object = None,
) -> AgentCall:
    names = (name, *aliases)
    scopes = frozenset([scope_of("tool", each) for each in names])
    with run.failing():
        if (listed := run.adapter.listed).unmatched:
            listed.check(names)  # A framework does not show every tool ahead of its call.
            listed.log_missing()
        rerun = run.reruns(scopes)
        stored = run.store.tool(name, id, arguments, rerun, asked_in) if run.store else None
    return AgentCall(run, scopes, tool_request(run, name, id, arguments), stored, id)


def _was_sent(error: BaseException | None) -> bool:
    for _ in range(10):
        if error is None or type(error).__name__ in _AFTER_SENDING:
            break
        error = error.__cause__
    return error is not None and type(error).__name__ in _AFTER_SENDING
