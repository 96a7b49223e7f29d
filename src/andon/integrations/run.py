"""One run of an agent: the permit from which its calls come."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from andon.calls.open_call import chain
from andon.errors import LeaseExpired, Stopped, UsageError
from andon.integrations.adapter import Adapter
from andon.integrations.durable import RunStore, StoredCall
from andon.queue.current import CurrentJob
from andon.stop.block import Block
from andon.stop.guard import Guard, TurnedAway, is_mild
from andon.stop.permit import Permit, current

NO_SCOPES: frozenset[str] = frozenset()


class ToolPlace(NamedTuple):
    """Where a tool call is: in which other call, and under which name in its job."""

    within: object
    stored: StoredCall | None


class AgentRun(Permit):
    """Ties an agent's calls together, so that a stop which hits one of them ends them all.

    Making it never waits and never raises. It is no guarded block: only its calls hold a receipt
    back, so nobody has to close it. `parent` is the run whose adapter a sub-agent has inherited.
    """

    __slots__ = (
        "_approve", "_rerun", "adapter", "begun", "blocks", "error", "parent", "store", "tools",
        "turned_away",
    )  # fmt: skip

    def __init__(
        self, adapter: Adapter, parent: "AgentRun | None" = None, outer: Permit | None = None
    ) -> None:
        host, given = adapter.app.executor(), adapter.scopes
        gate, outer = host.gate, outer or current.get()
        # Without a grant the epoch is stale, so the run takes that of the grant it waits for.
        epoch = gate.view().epoch if gate.granted else sys.maxsize
        if outer is None:
            super().__init__(gate, host.scopes | given, given, epoch)
        else:
            super().__init__(gate, outer.scopes | given, outer.given | given, epoch, outer)
        self.adapter = adapter
        self.parent = parent
        # The options of the runs around it hold too, or a sub-agent would get past an approval.
        self._approve: frozenset[str] = adapter.listed.approve
        self._rerun: frozenset[str] = adapter.listed.rerun
        if around := next((each for each in chain(outer) if isinstance(each, AgentRun)), None):
            self._approve |= around._approve
            self._rerun |= around._rerun
        self.store: RunStore | None = None
        # Those of its calls that are open.
        self.blocks: set[Block] = set()
        # Its tool calls from their look-up to their end.
        self.tools: dict[object, ToolPlace] = {}
        self.turned_away: Stopped | None = None
        self.error: Exception | None = None
        self.begun = epoch != sys.maxsize and not self.revoked

    def open_store(self, durable: bool) -> RunStore | None:
        """In a job, give its calls names, which their steps, waits and results are stored under."""
        if isinstance(job := self.job, CurrentJob):
            self.store = RunStore(job, durable)
        return self.store

    def begin(self) -> None:
        """Wait for a grant. Like any guard, it turns a run away whose own scope is stopped."""
        if not self.begun:
            with Under(self, self._anchor), self.guard(self.adapter.scopes) as permit:
                self.epoch, self.begun = min(self.epoch, permit.epoch), True

    async def abegin(self) -> None:
        if not self.begun:
            with Under(self, self._anchor):
                async with self.guard(self.adapter.scopes) as permit:
                    self.epoch, self.begun = min(self.epoch, permit.epoch), True

    def guard(self, scopes: frozenset[str] = NO_SCOPES) -> Guard:
        return Guard(self.adapter.app.executor, scopes, self.adapter.wait)

    def end(self, why: Stopped) -> None:
        """A stop that hits one call hits the whole run, for good."""
        if isinstance(why, LeaseExpired):
            return
        if is_mild(why):
            # No call starts any more. Those under way stay good, so that a job is only parked.
            self.turned_away = self.turned_away or why
            if self.store and isinstance(why, TurnedAway):
                self.store.job.journal_of().stopped_scope = why.scope
        elif not self._ended:
            self.revoke(why)
            self.call_back()
            for block in list(self.blocks):
                block.interrupt()
        if self.parent:
            self.parent.end(why)

    def fail(self, error: Exception) -> None:
        """End the run in an error of Andon's, which a framework would only pass on to the model."""
        self.error = self.error or error
        if self.parent:
            self.parent.fail(error)

    def check_tools(self, tools: Iterable[str], unguarded: Iterable[str] = ()) -> None:
        """End the run if a name in the adapter's options is a mistake for one of these."""
        if self.adapter.listed.unmatched or self.adapter.listed.approve:
            with self.failing():
                self.adapter.listed.check(tools, unguarded)

    @contextlib.contextmanager
    def failing(self) -> Iterator[None]:
        """A `UsageError` in this block ends the run."""
        try:
            yield
        except UsageError as error:
            self.fail(error)
            raise

    def must_approve(self, scopes: frozenset[str]) -> bool:
        return not scopes.isdisjoint(self._approve)

    def reruns(self, scopes: frozenset[str]) -> bool:
        return not scopes.isdisjoint(self._rerun)

    @property
    def hit(self) -> Stopped | None:
        """As `refusal`, but it also sees the stops of the calls under way."""
        for block in list(self.blocks):
            if refusal := block.refusal:
                self.end(refusal)
        return (self.refusal if self.begun else None) or self.turned_away

    def raise_if_hit(self) -> None:
        if why := self.hit or self.error:
            raise why

    def raise_if_ended(self) -> None:
        """For between its calls, and for its end."""
        self.raise_if_hit()
        if self.store:
            self.store.raise_if_overlapped()
            self.store.note_progress()


class Under:
    """Makes a permit the current one, for a guard to be entered. What stops that ends the run."""

    __slots__ = ("_permit", "_run", "_token")

    def __init__(self, run: AgentRun, permit: Permit | None) -> None:
        self._run = run
        self._permit = permit

    def __enter__(self) -> None:
        self._token = current.set(self._permit)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if kind is not GeneratorExit:  # The garbage collector has a context of its own.
            current.reset(self._token)
        if isinstance(error, Stopped):
            self._run.end(error)
