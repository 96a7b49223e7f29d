"""The names under which an agent's calls are stored in their job, the same on every attempt.

A durable run is "(agent 1)", by its order within the enclosing step or tool call. Inside it are
"reply 1", then "tool 1 NAME ID DIGEST" for each tool that it asked for, "reply 2" and so on.
"""

import contextlib
import hashlib
import json
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from andon.db.functions import storable
from andon.db.ops import Op
from andon.errors import GiveUp, UsageError
from andon.queue.current import CurrentJob
from andon.queue.journal import NESTED, Branch, Journal, enclosing
from andon.queue.steps import Unit

NO_WAITS = (
    "a tool cannot wait or ask for approval in this run: the job would start again from the top, "
    "and repeat the agent's earlier calls. Give this agent an adapter with durable=True."
)
NO_APPROVALS = (
    "a tool in rerun cannot ask for an approval: it runs on every attempt, but one approval allows "
    "one call. Put the approval and what it allows in one job.step, or take the tool out of rerun."
)
OVERLAP = (
    "two durable agent runs overlap in the same step or tool call, so another attempt could give "
    "one the replies of the other. Put each in a step with its own name: "
    'await job.astep(f"answer {customer}", ...).'
)
# Of a tool's name or a call's id in a key. The digest beside them covers the whole.
MAX_SHOWN = 60
_RESULT, _ERROR = '{"result":', '{"error":'


class OverlapUsageError(UsageError, GiveUp):
    """It is not retried, as the two runs might then begin in the other order, and apart."""


@dataclass
class _Order:
    """The durable runs that one attempt has begun in one step or tool call."""

    latest: int = 0
    running: set[int] = field(default_factory=set)
    overlapped: bool = False


_orders: weakref.WeakKeyDictionary[Journal, dict[str, _Order]] = weakref.WeakKeyDictionary()


class StoredCall:
    """Is one call's place in its job. It owns the steps and waits inside the call.

    If it `replays`, it also stores how the call ended, and gives that to later attempts.
    """

    def __init__(self, store: "RunStore", name: str, kind: str, replays: bool) -> None:
        self.unit = Unit(store.job, name, kind)
        self.replays = replays
        # The text to store. It is set before the call closes.
        self.text: str | None = None
        self._store = store

    def recall(self) -> Op[str | None]:
        """The result that an earlier attempt stored. If that stored an error, it is raised."""
        unit, store = self.unit, self._store
        store.raise_if_overlapped()
        unit.open()
        if unit.kind == "reply":
            yield from store.save_failures()
        if not self.replays:
            return None
        yield from unit.journal.load()
        # Only a durable run is handed back in a deploy, which `Unit.recall` would do.
        if not (store.durable or unit.journal.recall(unit.key)):
            return None
        self.text = text = yield from unit.recall()
        if text and text.startswith(_ERROR):
            raise _rebuild(*json.loads(text)["error"])
        return text and text[len(_RESULT) : -1]

    def keep(self, result: str) -> None:
        self.text = f"{_RESULT}{result}}}"

    def keep_error(self, error: BaseException) -> None:
        if not isinstance(error, Exception):  # It was cancelled, and the run went on.
            error = TimeoutError("the call timed out")
        kind = type(error)
        self.text = _ERROR + json.dumps([kind.__module__, kind.__qualname__, str(error)]) + "}"

    def use_up_approvals(self) -> None:
        """It may have acted, so it needs new ones to begin again, even if it waits first."""
        for key in self._approvals():
            del self.unit.journal.approvals[key]

    def return_approvals(self) -> None:
        """It was refused before it began."""
        self.unit.journal.approvals.update(dict.fromkeys(self._approvals()))

    def _approvals(self) -> list[str]:
        return [key for key, call in list(self.unit.journal.approvals.items()) if call is self.unit]

    def close(self, error: BaseException | None) -> None:
        if isinstance(error, Exception):
            self.use_up_approvals()
        if self.unit in self.unit.journal.open or self.text or error:
            self.unit.close(None if self.text else error)
            self._store.note_end(self, error)


class RunStore:
    """Gives each call of one run its place in the job."""

    def __init__(self, job: CurrentJob, durable: bool) -> None:
        self.job = job
        self.durable = durable
        # A LangGraph checkpointer resumes the run, so tools may wait even if it is not durable.
        self.checkpointed = False
        # A sub-agent with no adapter of its own in a durable run. Such runs may overlap, so only
        # their replies are stored, each known by its whole request.
        self.by_content = False
        # What tells this run's order from that of others in the same step, such as a graph's node.
        self.label = ""
        self.number = self.replies = 0
        self._branch = enclosing.get()
        self._order: _Order | None = None
        self._unfinished: dict[str, tuple[StoredCall, BaseException | None]] = {}

    @property
    def place(self) -> str:
        """Where the run is in its job, but for its number."""
        if self._order:
            return self._place
        outer = self._branch.key + NESTED if self._branch else ""
        return f"{outer}(agent {self.label}{' ' * bool(self.label)}"

    def begin(self, choose: Callable[[int], int] = lambda number: number) -> None:
        """Take the next number. A run that goes on from a checkpoint may `choose` another."""
        if self._order or not self.durable:
            return
        self._place = self.place
        orders = _orders.setdefault(self.job.journal_of(), {})
        self._order = order = orders.setdefault(self._place, _Order())
        self.number = order.latest = choose(order.latest + 1)
        order.overlapped |= bool(order.running)
        with self._inside():
            self._branch = Branch(f"{self._place}{self.number})")
        self.raise_if_overlapped()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around the whole run, for a framework that tells when it ends."""
        self.begin()
        running = self._order.running if self._order else set()
        running.add(self.number)
        try:
            with self._inside():
                yield
        finally:
            running.discard(self.number)

    def raise_if_overlapped(self) -> None:
        if order := self._order:
            order.overlapped |= order.latest != self.number
            if order.overlapped:
                raise OverlapUsageError(OVERLAP)

    def reply(self, request: bytes) -> StoredCall:
        """Only finished replies are counted, so a fallback model takes the failed one's place."""
        if self.by_content:
            return self._call(f"reply {hashlib.sha256(request).hexdigest()[:32]}", "reply", True)
        return self._call(f"reply {self.replies + 1}", "reply", self.durable)

    def tool(
        self, name: str, id: object, arguments: object, rerun: bool, asked_in: object = None
    ) -> StoredCall:
        """Parallel tools start in any order, and some vendors use one id twice.

        In a run that is not durable, `asked_in` tells one reply from another.
        """
        whole = digest([name, id, arguments, None if self.durable else asked_in])
        shown = storable(f"{name[:MAX_SHOWN]} {str(id)[:MAX_SHOWN]}").replace(NESTED, " ")
        resumes = self.durable or self.checkpointed
        turn = f"{self.replies} " if self.durable else ""
        call = self._call(f"tool {turn}{shown} {whole}", "tool", resumes and not rerun)
        call.unit.no_waits = None if resumes else NO_WAITS
        call.unit.no_approvals = NO_APPROVALS if rerun else None
        return call

    def note_end(self, call: StoredCall, error: BaseException | None) -> None:
        if call.text or error is None:
            self.replies += call.unit.kind == "reply"
        elif call.replays:
            self._unfinished[call.unit.name] = call, error

    def save_failures(self) -> Op[None]:
        """The run has gone on from these tools' errors, so a replay must not try them again."""
        for name, (call, error) in list(self._unfinished.items()):
            if call.unit.kind == "tool" and self.durable and error and not call.unit.parked:
                del self._unfinished[name]
                call.keep_error(error)
                yield from call.unit.save(call.text or "")

    def _call(self, name: str, kind: str, replays: bool) -> StoredCall:
        self.begin()
        # A retry keeps the key, as a replay has no failed try before it.
        if earlier := self._unfinished.pop(name, None):
            return earlier[0]
        with self._inside():
            return StoredCall(self, name, kind, replays)

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        token = enclosing.set(self._branch)
        try:
            yield
        finally:
            with contextlib.suppress(ValueError):  # A framework ends it in another context.
                enclosing.reset(token)


def digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True, default=repr, skipkeys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _rebuild(module: str, name: str, message: str) -> Exception:
    """Whatever handled the error before may go by its class. Nothing is imported for that."""
    kind = getattr(sys.modules.get(module), name, None)
    if isinstance(kind, type) and issubclass(kind, Exception):
        with contextlib.suppress(Exception):
            return kind(message)
    return RuntimeError(message)
