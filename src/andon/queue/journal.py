"""What one attempt of a job has done so far, and what it must not do again."""

import asyncio
import contextlib
import contextvars
import logging
import math
import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

from andon.db.database import Database
from andon.db.functions import as_json, call, explained
from andon.db.ops import Op, Pause, Query
from andon.errors import AndonError, Stopped, UsageError
from andon.observe.log import event
from andon.queue.call_sites import Origin
from andon.queue.event_writer import EventBuffer
from andon.queue.mismatches import Mismatches
from andon.queue.outage import surely
from andon.queue.positions import Positions
from andon.stop.clock import clock

NESTED = " > "
CALLS = ("reply", "tool")
WAITS = ("sleep", "signal", "children", "approval")
# An index entry holds 2,704 bytes.
MAX_KEY_BYTES = 2600
REPORT_SECONDS = 30.0
STAY_LOOK_SECONDS = 0.05

READ = "SELECT * FROM andon.read_journal($1)"


class Attempt(Protocol):
    """The running job, as its journal sees it."""

    id: int

    @property
    def attempt(self) -> int: ...

    @property
    def database(self) -> Database: ...

    @property
    def revoked(self) -> bool: ...


class Suspended(BaseException):
    """Unwinds a handler that is giving up its slot. It runs again from the top, later."""

    def __init__(self, waiting_for: str | None, until: datetime | None = None) -> None:
        super().__init__(waiting_for)
        # None if it is only being handed back, by a worker that is draining.
        self.waiting_for = waiting_for
        self.until = until


class Entry(NamedTuple):
    """A step, a wait or an enqueue that an earlier attempt stored."""

    kind: str
    name: str
    position: int
    result: str | None
    events: str | None
    skipped: bool
    site: int | None
    item: int | None


class Branch:
    """Work that a job has under way, such as a step. Whatever it starts belongs to it."""

    __slots__ = ("emitted", "key", "no_waits", "outer", "parked")

    def __init__(self, key: str) -> None:
        self.key = key
        self.outer = enclosing.get()
        # How many waits inside it have come to a halt.
        self.parked = 0
        # If set, a wait inside it raises a `UsageError` that says this.
        self.no_waits: str | None = None
        self.emitted: list[str] = []

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        """The steps, waits, enqueues and events of this block belong to the branch."""
        token = enclosing.set(self)
        try:
            yield
        finally:
            enclosing.reset(token)


# The innermost step or call that the calling code is inside.
enclosing: contextvars.ContextVar[Branch | None] = contextvars.ContextVar(
    "andon_step", default=None
)


def all_enclosing() -> Iterator[Branch]:
    branch = enclosing.get()
    while branch:
        yield branch
        branch = branch.outer


class Journal:
    """Keeps track of one attempt's steps, and of what earlier attempts stored.

    It is made on first use, as most jobs never need one.
    """

    def __init__(self, job: Attempt) -> None:
        self.job = job
        # Steps and waits by key, and enqueues by digest. A first attempt has none to read.
        self.stored: dict[str, Entry] = {}
        self.enqueues: defaultdict[str, deque[Entry]] = defaultdict(deque)
        self.loaded = job.attempt == 1
        self.has_enqueues_of_version_1 = False
        # The earlier enqueues that this attempt took over in transactions of the user's.
        self.lent: defaultdict[str, list[Entry]] = defaultdict(list)
        # The keys that this attempt has come to. True for those whose stored result it used.
        self.reached: dict[str, bool] = {}
        self.open: set[Branch] = set()
        # Those that have begun their work, which would be lost if the attempt ended.
        self.running: set[Branch] = set()
        # The threads that are between a step's return and its commit, where an interruption would
        # have the step repeated.
        self.saving: set[int] = set()
        self.has_replies = False
        # What the agent runs in each step or call know of each other, and what they have left to
        # store when the attempt ends, given its error.
        self.agents: dict[str, Any] = {}
        self.at_end: dict[str, Callable[[BaseException | None], Op[None]]] = {}
        self.call_errors: list[BaseException] = []
        # The steps that say an approval has been used, each with the tool call that is using it, or
        # None if that was refused before it began.
        self.approvals: dict[str, Branch | None] = {}
        # A stopped scope that one of its calls has come to.
        self.stopped_scope: str | None = None
        self.events: EventBuffer | None = None
        self.suspended: Suspended | None = None
        # The ends of the sleeps that a stop has cut short, and whether it cut a step or call too.
        self.sleeps: list[datetime] = []
        self.has_lost_work = False
        self.over = False
        self.positions = Positions(job.attempt)
        self.began = clock()
        self.mismatches = Mismatches(self.stored)
        # The latest step of each name in each enclosing step, while it is open.
        self.latest: dict[tuple[Branch | None, str], Origin] = {}
        self._names: dict[str, int] = {}
        self._pid = os.getpid()
        self._waits: list[Suspended] = []
        self._loading: asyncio.Task[None] | None = None
        self._lock = threading.RLock()

    def load(self) -> Op[None]:
        """Read all that earlier attempts stored, once."""
        if self.loaded:
            return
        rows = yield from surely(lambda: explained(Query(READ, (self.job.id,))))
        with self._lock:
            if self.loaded:  # Another thread was quicker.
                return
            for entry in sorted(map(Entry._make, rows), key=attrgetter("position")):
                if entry.kind.startswith("enqueue"):
                    self.enqueues[entry.name].append(entry)
                    self.has_enqueues_of_version_1 |= entry.kind != "enqueue"
                else:
                    self.stored[entry.name] = entry
            self.loaded = True

    async def aload(self) -> None:
        """The same. Parallel branches share the read, and go on in the order that they came in."""
        if self.loaded:
            return
        loading = self._loading
        if not loading or loading.done() or loading.get_loop() is not asyncio.get_running_loop():
            loading = self._loading = asyncio.create_task(self.job.database.arun(self.load()))
        await asyncio.shield(loading)

    def key(self, name: str) -> str:
        """A name that comes up again, as in a loop, is a new step each time.

        Those inside a step are counted apart, as they do not come up once that step is stored.
        """
        if outer := enclosing.get():
            name = outer.key + NESTED + name
            if len(name.encode()) > MAX_KEY_BYTES:
                raise UsageError(
                    f"the names of nested steps may add up to {MAX_KEY_BYTES:,} bytes, and these "
                    f'are longer: "{name[:60]}...{name[-60:]}". Use shorter names.'
                )
        names, key = self._names, name
        with self._lock:
            while key in names:
                names[name] += 1
                key = f"{name} #{names[name]}"
            names[key] = 1
        return key

    def recall(self, key: str) -> Entry | None:
        """What is stored under a key, if that has finished."""
        entry = self.stored.get(key)
        self.reached[key] = finished = entry is not None and entry.result is not None
        return entry if finished else None

    def has_passed(self, key: str) -> bool:
        """Whether this attempt has come to a key, or has replayed a step around it."""
        passed = key in self.reached
        while not passed and (key := key.rpartition(NESTED)[0]):
            passed = self.reached.get(key, False)
        return passed

    def forget(self, keys: Iterable[str]) -> Op[None]:
        """Delete stored results, with the steps, waits and enqueues inside them."""
        keys = list(keys)
        yield from self.load()
        yield from self._call("forget_steps", as_json(keys))
        inside = tuple(key + NESTED for key in keys)
        for key in [key for key in self.stored if (key + NESTED).startswith(inside)]:
            del self.stored[key]

    def emit(self, lines: list[str], inside: Branch | None) -> EventBuffer:
        """Append to the job's events. Each step around them keeps a copy, for its replay."""
        if os.getpid() != self._pid:
            raise UsageError("a process that a job has forked cannot emit. Emit from the job.")
        with self._lock:
            if not self.events:
                self.events = EventBuffer(self.job.database, self.job.id, self.job.attempt)
            self.events.add(lines)
            while inside:
                inside.emitted += lines
                inside = inside.outer
        return self.events

    @contextlib.contextmanager
    def storing(self) -> Iterator[None]:
        """A stop does not interrupt this thread meanwhile."""
        outermost = (thread := threading.get_ident()) not in self.saving
        self.saving.add(thread)
        try:
            yield
        finally:
            if outermost:
                self.saving.discard(thread)

    def park(self, what: str | None, until: datetime | None = None) -> Op[None]:
        """Raise `Suspended`, once every parallel branch has finished or is waiting too.

        They go as far as they can first, as what is waited for may depend on them.
        """
        around, wait = list(all_enclosing()), Suspended(what, until)
        self._halt(wait, around, 1)
        try:
            if around:  # A framework may be just about to start this call's siblings.
                yield from _let_others_run(0.005)
            yield from self._outlast(
                lambda: [] if self.over else [each for each in list(self.open) if not each.parked]
            )
        except BaseException:
            if not self.suspended:  # The handler has cancelled this wait, and goes on without it.
                self._halt(wait, around, -1)
            raise
        # It is remembered, as the handler may swallow it.
        waits = list(self._waits)
        reasons = dict.fromkeys(each.waiting_for or "" for each in waits)
        soonest = min((each.until for each in waits if each.until), default=None)
        self.suspended = Suspended(None if "" in reasons else ", ".join(reasons), soonest)
        raise self.suspended

    def stay(self, seconds: float, may_stay: Callable[[], bool]) -> Op[bool]:
        """Let this long pass without parking. False if the job has to park after all."""
        end, pause = clock() + seconds, 0.0
        while may_stay() and not self._waits and (yield from _let_others_run(pause)):
            if (pause := min(end - clock(), STAY_LOOK_SECONDS)) <= 0:
                return True
        return False

    def _outlast(self, busy: Callable[[], list[Branch]]) -> Op[None]:
        """Wait until no branch is busy."""
        pause, report_at = 0.001, clock() + REPORT_SECONDS
        while (branches := busy()) and not self.job.revoked and (yield from _let_others_run(pause)):
            pause = min(pause * 2, 0.02)
            if clock() > report_at:
                report_at = math.inf
                text = f'job {self.job.id} keeps its slot until "{branches[0].key}" has finished'
                event("waiting_for_step", text)

    def _halt(self, wait: Suspended, around: list[Branch], change: int) -> None:
        with self._lock:
            (self._waits.append if change > 0 else self._waits.remove)(wait)
            for branch in around:
                branch.parked += change

    def finish(self, error: BaseException | None) -> None:
        """End the attempt, whose handler has returned or raised `error`. It raises nothing."""
        self.job.database.run(self._finish(error))

    async def afinish(self, error: BaseException | None) -> None:
        with contextlib.suppress(asyncio.CancelledError):
            await self.job.database.arun(self._finish(error))

    def _finish(self, error: BaseException | None) -> Op[None]:
        self.over = True
        # A parallel branch may be midway through a step, which must not be lost.
        if self.running:
            yield from self._outlast(lambda: list(self.running))
        try:
            if self.events:
                yield from self.events.flush(lambda: self.job.revoked)
            if self.job.revoked:
                return
            for settle in list(self.at_end.values()):
                yield from settle(error)
            # A call that only waits goes on in the next attempt, under the same approval.
            if unused := [key for key, call in self.approvals.items() if not call or call.parked]:
                yield from self.forget(unused)
            if self.suspended.waiting_for if self.suspended else error is None:
                yield from self._mark_skipped()
            elif self.has_replies and not self.suspended and self.is_own_error(error):
                yield from self._call("forget_replies")
        except Stopped:
            pass  # The job has been taken back, so its outcome will be refused too.
        except AndonError as problem:
            text = f"job {self.job.id} could not bring its steps and events up to date: {problem}"
            event("journal_failed", text, logging.ERROR)

    def _mark_skipped(self) -> Op[None]:
        yield from self.load()
        if not self.stored:
            return
        skipped = [
            key
            for key, entry in self.stored.items()
            if entry.result is not None and entry.kind not in CALLS and self._went_by(key)
        ]
        if set(skipped) == {key for key, entry in self.stored.items() if entry.skipped}:
            return
        yield from self._call("mark_skipped", as_json(skipped))
        if skipped:
            names = ", ".join(f'"{key}"' for key in skipped[:10])
            text = (
                f"job {self.job.id} never came to its stored steps {names}: has its code changed?"
            )
            event("steps_skipped", text, logging.WARNING)

    def _went_by(self, key: str) -> bool:
        """Whether the code around a key ran without coming to it. In a replayed step, none ran."""
        outer = key.rpartition(NESTED)[0]
        return key not in self.reached and (not outer or self.reached.get(outer) is False)

    def is_own_error(self, error: BaseException | None) -> bool:
        """Whether an error came from the user's own code, and not from a call or a stop."""
        chain = [error]
        for link in chain:
            if not isinstance(link, Exception) or any(link is each for each in self.call_errors):
                return False
            parts = link.exceptions if isinstance(link, ExceptionGroup) else ()
            causes = (link.__cause__, link.__context__, *parts)
            chain += [cause for cause in causes if cause is not None and cause not in chain]
        return True

    def _call(self, function: str, *arguments: object) -> Op[object]:
        return surely(lambda: call(function, self.job.id, self.job.attempt, *arguments))


def _let_others_run(seconds: float) -> Op[bool]:
    """False if none could, because this call is blocking their event loop."""
    ran: list[bool] = []
    if loop := asyncio._get_running_loop():
        loop.call_soon(ran.append, True)
    yield Pause(seconds)
    return bool(ran or not loop)
