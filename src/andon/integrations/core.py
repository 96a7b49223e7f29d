"""What every adapter is made of: a run, which is one permit, and the calls made under it."""

import asyncio
import json
import re
import sys
from collections.abc import Awaitable, Callable, Hashable
from contextvars import ContextVar
from functools import lru_cache
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

from andon.db import ops
from andon.db.durations import Duration, seconds
from andon.db.names import fold
from andon.errors import LeaseExpired, Stopped, UsageError
from andon.stop import scopes as scope_names
from andon.stop.guard import DEFAULT_WAIT, Block, Guard, TurnedAway, _end_action
from andon.stop.permit import Permit, current

if TYPE_CHECKING:
    from andon.app import App

T = TypeVar("T")

NO_SCOPES: frozenset[str] = frozenset()

# For hooks that a framework calls from inside a call, and tells nothing of it.
enclosing: ContextVar["Call | None"] = ContextVar("andon_call", default=None)

_UNFIT = re.compile("[\0-\x1f\x7f-\x9f\ud800-\udfff]|\\*$")


def scope_of(kind: str, name: str) -> str:
    """`tool:NAME` or `model:NAME` for any text. What a scope cannot hold becomes `_`, or is cut."""
    return _scope_of(kind, name[: 2 * scope_names.MAX_LENGTH])


@lru_cache(maxsize=4096)
def _scope_of(kind: str, name: str) -> str:
    return _UNFIT.sub("_", fold(f"{kind}:{fold(name)}"[: scope_names.MAX_LENGTH]))


def guard_tool(app: "App", name: str, ref: object = None) -> Guard:
    """The guard for one tool call of a hand-written loop, whatever name the model has asked for."""
    return app.guard(scope_of("tool", name), action=name or "tool", ref=ref)


class Adapter:
    """The settings that all runs of one adapter share."""

    def __init__(
        self,
        app: "App",
        scopes: tuple[str, ...],
        record_arguments: bool = False,
        wait: Duration = DEFAULT_WAIT,
    ) -> None:
        if not hasattr(app, "guard"):
            raise UsageError(f"the first argument is your andon.App, not a {type(app).__name__}.")
        self.app = app
        self.scopes = scope_names.scopes(scopes)
        self.record_arguments = record_arguments
        self.wait = seconds(wait, "wait")

    def __deepcopy__(self, memo: object) -> "Adapter":
        """Frameworks copy what they are given, and an app is not to be copied."""
        return self


class Run(Permit):
    """The permit of one run of an agent. Making it never waits and never raises.

    It is no guarded block: only its calls hold a receipt back, so nobody has to close it.
    """

    __slots__ = ("_begun", "adapter", "calls", "turned_away")

    def __init__(self, adapter: Adapter) -> None:
        host, outer, given = adapter.app._host(), current.get(), adapter.scopes
        gate = host.gate
        # Without a grant the epoch is stale, so the run takes that of the grant it waits for.
        epoch = gate.view().epoch if gate.granted else sys.maxsize
        if outer is None:
            super().__init__(gate, host.scopes | given, given, epoch)
        else:
            super().__init__(gate, outer.scopes | given, outer.given | given, epoch, outer)
        self.adapter = adapter
        self.calls: set[Call] = set()
        self.turned_away: TurnedAway | None = None
        self._begun = epoch != sys.maxsize and not self.revoked

    def begin(self) -> None:
        """Wait for a grant. Like any guard, it turns a run away whose own scope is stopped."""
        if not self._begun:
            with _Under(self, self._anchor), self.guard(self.adapter.scopes) as permit:
                self.epoch, self._begun = min(self.epoch, permit.epoch), True

    async def abegin(self) -> None:
        if not self._begun:
            with _Under(self, self._anchor):
                async with self.guard(self.adapter.scopes) as permit:
                    self.epoch, self._begun = min(self.epoch, permit.epoch), True

    def guard(self, scopes: frozenset[str] = NO_SCOPES) -> Guard:
        return Guard(self.adapter.app._host, scopes, None, None, self.adapter.wait)

    def model(self, *names: str) -> "Call":
        return Call(self, frozenset([scope_of("model", name) for name in names]))

    def tool(self, name: str, call_id: object = None, arguments: object = None) -> "Call":
        ref = call_id
        if self.adapter.record_arguments and arguments is not None:
            ref = arguments if isinstance(arguments, str) else _as_json(arguments)
        return Call(self, frozenset([scope_of("tool", name)]), name or "tool", ref)

    def end(self, why: Stopped) -> None:
        """A stop that hits one call hits the whole run, for good."""
        if isinstance(why, TurnedAway):
            # No call starts any more. Those under way stay good, so that a job is only parked.
            self.turned_away = self.turned_away or why
        elif not (self._ended or isinstance(why, LeaseExpired)):
            self.revoke(why)
            self.call_back()
            for call in list(self.calls):
                call.permit.interrupt()

    @property
    def hit(self) -> Stopped | None:
        """As `refusal`, but it also sees the stops of the calls under way."""
        for call in list(self.calls):
            if (refusal := call.permit.refusal) and not call.abandoned:
                self.end(refusal)
        return (self.refusal if self._begun else None) or self.turned_away

    def raise_if_hit(self) -> None:
        if refusal := self.hit:
            raise refusal


class Call(Guard):
    """One model call or tool call. It is used once, in one of two ways.

    `with` and `async with` work as a guard's do. `open` and `close` are for a call that begins in
    one hook and ends in another: they leave the caller's context and task alone.
    """

    __slots__ = ("_parts", "_token", "abandoned", "permit", "run")

    permit: Block

    def __init__(
        self,
        run: Run,
        scopes: frozenset[str] = NO_SCOPES,
        action: str | None = None,
        ref: object = None,
    ) -> None:
        super().__init__(run.adapter.app._host, scopes, action, ref, run.adapter.wait)
        self.run = run
        # Its caller has gone, for reasons of its own. What becomes of it is no longer the run's.
        self.abandoned = False
        self._parts: dict[Hashable, list[Call]] = {}

    def open(self) -> None:
        self.run.begin()
        with self._admitting():
            host = self._host()
            block = None if self._action else self._try(host, None)
            self.permit = block or ops.run(self._admit(host, None), host.fetch)
        self.run.calls.add(self)

    async def aopen(self) -> None:
        if not self.run._begun:
            await self.run.abegin()
        with self._admitting():
            host = self._host()
            block = None if self._action else self._try(host, None)
            self.permit = block or await ops.arun(self._admit(host, None), host.afetch)
        self.run.calls.add(self)

    def _admitting(self) -> "_Under":
        if self.run.calls or self.run.turned_away:
            self.run.raise_if_hit()
        return _Under(self.run, self.run)

    def close(self, error: BaseException | None = None) -> None:
        self._settle(error)
        block = self.permit
        try:
            if block._action:
                ops.run(_end_action(block, error), block._host.fetch)
        finally:
            block._host.close(block)
            self.run.calls.discard(self)

    async def aclose(self, error: BaseException | None = None) -> None:
        self._settle(error)
        block = self.permit
        try:
            if block._action:
                await ops.arun(_end_action(block, error), block._host.afetch)
        finally:
            block._host.close(block)
            self.run.calls.discard(self)

    def __enter__(self) -> Permit:
        self.open()
        return self._enter()

    async def __aenter__(self) -> Permit:
        await self.aopen()
        block = self.permit
        if task := asyncio.current_task():
            block._task, block._cancelling = task, task.cancelling()
        return self._enter()

    def _enter(self) -> Permit:
        self._token = enclosing.set(self)
        if self.permit._task and self.permit.revoked:
            self.permit.interrupt()  # The stop came before there was a task to cancel.
        return self._begin(self.permit)

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        instead = self._exit(error)
        try:
            for part in self._leftovers():
                part.close(error)
        finally:
            super().__exit__(kind, error, traceback)
            self.run.calls.discard(self)
        if instead:
            raise instead

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        instead = self._exit(error)
        if not self.permit._cancelled:
            self.spare_task()  # Too late to cancel: that would cut the records short.
        try:
            if self._parts:
                await self._close_parts(error)
        finally:
            try:
                await super().__aexit__(kind, error, traceback)
            finally:
                self.run.calls.discard(self)
        if instead:
            raise instead

    def _exit(self, error: BaseException | None) -> Stopped | None:
        """What to raise instead. A finished tool keeps its result, or it would be redone."""
        try:  # noqa: SIM105 (contextlib.suppress is slow)
            enclosing.reset(self._token)
        except ValueError:  # The garbage collector is closing a coroutine.
            pass
        refusal = self._settle(error)
        if error is None:
            return None if self._action else refusal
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

    def add(self, key: Hashable, part: "Call") -> None:
        """Take over an open call that is made within this one. It ends with this at the latest."""
        self._parts.setdefault(key, []).append(part)
        part.permit.on_stop(lambda: self.run.end(part.permit.refusal or Stopped()))

    def take(self, key: Hashable) -> "Call | None":
        """Hand a part back, to be closed."""
        if not (parts := self._parts.get(key)):
            return None
        if len(parts) == 1:
            del self._parts[key]
        return parts.pop()

    def _leftovers(self) -> list["Call"]:
        parts, self._parts = self._parts, {}
        return [part for same in parts.values() for part in same]

    async def _close_parts(self, error: BaseException | None) -> None:
        recorded = []
        for part in self._leftovers():
            if part._action:
                recorded.append(part)
            else:
                part.close(error)
        if recorded:
            # Shielded, as a part that is never closed would hold the receipt back for ever.
            await asyncio.shield(asyncio.gather(*(part.aclose(error) for part in recorded)))

    def spare_task(self) -> None:
        """From now on, a stop does not cancel the task of this `async with`."""
        self.permit._task = None

    def pass_gate(self) -> None:
        """For the middle of a call. Raises if it is stopped, and pauses while there is no grant."""
        if not self._passes():
            with self._inside(), self.run.guard():
                pass

    async def apass_gate(self) -> None:
        if not self._passes():
            await self.under(lambda: asyncio.sleep(0))

    def _inside(self) -> "_Under":
        if self.abandoned:
            raise Stopped("the call was cancelled")
        if self.run.turned_away:
            raise self.run.turned_away
        return _Under(self.run, self.permit)

    def _passes(self) -> bool:
        try:
            self.permit.check()
        except LeaseExpired:
            return False
        return not (self.abandoned or self.run.turned_away)

    async def under(self, work: Callable[[], Awaitable[T]]) -> T:
        """Await one piece of an open call, on whichever task. A stop cancels it."""
        with self._inside():
            async with self.run.guard():
                return await work()


class _Under:
    """Makes a permit the current one, for a guard to be entered. What stops that ends the run."""

    __slots__ = ("_permit", "_run", "_token")

    def __init__(self, run: Run, permit: Permit | None) -> None:
        self._run = run
        self._permit = permit

    def __enter__(self) -> None:
        self._token = current.set(self._permit)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if kind is not GeneratorExit:  # The garbage collector has a context of its own.
            current.reset(self._token)
        if isinstance(error, Stopped):
            self._run.end(error)


def stop_in(error: BaseException | None) -> Stopped | None:
    """The `Stopped` that this is, or that a task group has wrapped in it."""
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(stop_in, error.exceptions)), None)
    return error if isinstance(error, Stopped) else None


def _as_json(arguments: Any) -> str:
    return json.dumps(arguments, ensure_ascii=False, default=repr, skipkeys=True)
