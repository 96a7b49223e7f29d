"""The names under which an agent's calls are stored in their job, the same on every attempt.

A durable run is "(agent 1)", by its order within the enclosing step or tool call. Inside it are
"reply 1", then "tool 1 NAME ID DIGEST" for each tool that it asked for, "reply 2" and so on. The
first reply is stored with its question, so that a run never gets the replies of another.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator

from andon.db.functions import storable
from andon.db.ops import Op
from andon.integrations.content import digest, request_digest
from andon.integrations.question import Question, unwrap, wrap
from andon.integrations.replay_errors import (
    NO_APPROVALS,
    NO_WAITS,
    OVERLAP,
    ChangedRunUsageError,
    OverlapUsageError,
)
from andon.integrations.run_order import RunOrder
from andon.integrations.stored_errors import RunFailure, dump_error, load_error
from andon.integrations.sub_agents import SubAgents
from andon.queue.current import CurrentJob
from andon.queue.journal import NESTED, Branch, all_enclosing, enclosing
from andon.queue.steps import Unit

# Of a tool's name or a call's id in a key. The digest beside them covers the whole.
MAX_SHOWN = 60
_ERROR = '{"error":'


class _DurableRun(Branch):
    """Is around all the calls of a durable run."""

    __slots__ = ()


class StoredCall:
    """Is one call's place in its job. It owns the steps and waits inside the call.

    If it `replays`, it also stores how the call ended, and gives that to later attempts.
    """

    def __init__(self, store: "RunStore", name: str, kind: str, replays: bool) -> None:
        self.unit = Unit(store.job, name, kind)
        self.replays = replays
        # The text to store. It is set before the call closes.
        self.text: str | None = None
        # Whether it ended in an error of its own code, and not of a call inside it.
        self.has_own_error = False
        # For the first reply of a run.
        self.question: Question | None = None
        self._store = store

    def recall(self) -> Op[str | None]:
        """The result that an earlier attempt stored. If that stored an error, it is raised."""
        unit, store = self.unit, self._store
        store.raise_if_overlapped()
        unit.open()
        if unit.kind == "reply":
            yield from store.before_reply()
        if not self.replays:
            return None
        yield from unit.journal.load()
        if self.question:
            store.check_question(unit.key, self.question)
        # Only a durable run is handed back in a deploy, which `Unit.recall` would do.
        if not unit.journal.recall(unit.key):
            if not store.durable:
                return None
            if store.failure:
                store.failure.raise_if_stored()
        self.text = text = yield from unit.recall()
        if text and text.startswith(_ERROR):
            raise load_error(text[len(_ERROR) : -1])
        return text and unwrap(text)

    def keep(self, result: str) -> None:
        self.text = wrap(result, self.question)

    def keep_error(self, error: BaseException) -> None:
        self.text = f"{_ERROR}{dump_error(error)}}}"

    def forget_last_replies(self) -> Op[None]:
        """A tool has refused its sub-agent's answer, so its next try needs a new one."""
        journal, inside = self.unit.journal, self.unit.key + NESTED
        keys = (key for key in reversed(list(journal.reached)) if key.startswith(inside))
        if last := list(itertools.takewhile(_is_reply, keys)):
            yield from journal.forget(last)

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
        # A durable run also stores the calls of the agents that run inside it.
        self.inherits = not durable and any(type(each) is _DurableRun for each in all_enclosing())
        self.replays = durable or self.inherits
        self._is_in_a_tool = is_in_a_tool()
        # What tells this run's order from that of others in the same step, such as a graph's node.
        self.label = ""
        # It is all that its tool call does, so it cannot be taken for another.
        self.is_whole_tool = False
        self.number = self.replies = 0
        self._branch = enclosing.get()
        self._order: RunOrder | None = None
        self.failure: RunFailure | None = None
        self._earlier_failure: RunFailure | None = None
        self._sub_agents: SubAgents | None = None
        self._last_reply = ""
        self._by_order = False
        self.question: Question | None = None
        self._unfinished: dict[str, tuple[StoredCall, BaseException | None]] = {}

    @property
    def place(self) -> str:
        """Where the run is in its job, but for its number."""
        if self._order:
            return self._order.place
        outer = self._branch.key + NESTED if self._branch else ""
        return f"{outer}(agent {self.label}{' ' * bool(self.label)}"

    def begin(self, choose: Callable[[int], int] = lambda number: number) -> None:
        """Take the next number. A run that goes on from a checkpoint may `choose` another."""
        if self._order or not self.durable:
            return
        journal, place = self.job.journal_of(), self.place
        order = journal.agents.setdefault(place, RunOrder(journal, place, self._is_in_a_tool))
        self._order, self.number = order, choose(order.latest + 1)
        order.begin(self.number)
        with self._inside():
            self._branch = _DurableRun(f"{place}{self.number})")
        if not self.checkpointed:  # A checkpointer goes on with a failed run, under its number.
            self.failure = RunFailure(self.job, self._branch)
            self._earlier_failure, order.failure = order.failure, self.failure
            journal.at_end[place] = self.failure.settle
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
        except BaseException as error:
            if self.failure and self.failure.error:
                self._note_failure(error)  # The framework may have wrapped its call's error.
            raise
        finally:
            running.discard(self.number)

    def raise_if_overlapped(self) -> None:
        if self._order:
            self._order.raise_if_overlapped(self.number)

    def reply(
        self, request: bytes, agent: object, messages: Iterable[object], by_order: bool = True
    ) -> StoredCall:
        """`request` is all that the model is sent. `agent` and `messages` make its `Question`.

        Only finished replies are counted, so a fallback model takes the failed one's place.
        """
        if self.replays and not (self.replies or self.question):
            self.question = Question.of(agent, messages, self.job.journal_of())
        if self.inherits:
            call = self._call(self._sub_agents_reply(request, by_order), "reply", True)
        else:
            call = self._call(f"reply {self.replies + 1}", "reply", self.durable)
        call.question = None if self.replies else self.question
        return call

    def _sub_agents_reply(self, request: bytes, by_order: bool) -> str:
        assert self._branch and self.question
        asked = request_digest(request)
        if not self._sub_agents:
            shared, key = self.job.journal_of().agents, self._branch.key
            self._sub_agents = shared.get(key) or shared.setdefault(
                key, SubAgents(self.job, self._branch)
            )
            self.number = self._sub_agents.begin(asked, self.question)
        # A checkpointer skips replies, and a hook or a guardrail may skip whole runs.
        self._by_order = by_order = (
            by_order and isinstance(self._branch, Unit) and not self.checkpointed
        )
        self._last_reply = self._sub_agents.name(self.number, self.replies + 1, asked, by_order)
        return self._last_reply

    def check_question(self, key: str, question: Question) -> None:
        """Raise if the run that was stored under this one's number may be another."""
        if not self._order or self.is_whole_tool:
            return
        if self.failure:
            self.failure.question = question
            key = key if key in self.job.journal_of().stored else self.failure.key
        self._order.raise_if_changed(key, question, self.checkpointed)

    def reply_by_request(self, request: bytes) -> StoredCall:
        """For a model that is asked only now and then, so that order tells nothing."""
        return self._call(f"reply {request_digest(request)}", "reply", True)

    def tool(
        self, name: str, id: object, arguments: object, rerun: bool, asked_in: object = None
    ) -> StoredCall:
        """Parallel tools start in any order, and some vendors use one id twice.

        In a run that is not durable, `asked_in` tells one reply from another.
        """
        if self._sub_agents and self._sub_agents.has_twin(self.number):
            raise OverlapUsageError(OVERLAP)
        in_turn = self._sub_agents if self._by_order else None
        if in_turn and (key := in_turn.may_be_repeated(self.number)):
            raise ChangedRunUsageError(key)
        reply = None if self.durable else asked_in or self._last_reply
        whole = digest([name, id, arguments, reply])
        shown = storable(f"{name[:MAX_SHOWN]} {str(id)[:MAX_SHOWN]}").replace(NESTED, " ")
        resumes = self.replays or self.checkpointed
        turn = f"{self.replies} " if self.durable else ""
        call = self._call(f"tool {turn}{shown} {whole}", "tool", resumes and not rerun)
        call.unit.no_waits = None if resumes else NO_WAITS
        call.unit.no_approvals = NO_APPROVALS if rerun else None
        return call

    def note_end(self, call: StoredCall, error: BaseException | None) -> None:
        if call.text or error is None:
            self.replies += call.unit.kind == "reply"
            if call.unit.kind == "reply":
                self.note_progress()
            return
        self._note_failure(error)
        if call.replays:
            self._unfinished[call.unit.name] = call, error

    def note_progress(self) -> None:
        """The run has gone on, whatever errors its calls have had."""
        if self.failure:
            self.failure.error = None

    def _note_failure(self, error: BaseException) -> None:
        is_own = isinstance(error, Exception | asyncio.CancelledError)
        if not is_own or self.job.journal_of().suspended:
            self.note_progress()  # It only waits, or is stopped.
        elif self.failure and (isinstance(error, Exception) or self.failure.error is None):
            self.failure.error = error  # One call's error has its siblings cancelled.

    def before_reply(self) -> Op[None]:
        self.note_progress()
        if self._earlier_failure:
            yield from self._earlier_failure.save()
        if self._sub_agents:
            yield from self._sub_agents.save_overlap()
        # The run has gone on from these tools' errors, so a replay must not try them again.
        for name, (call, error) in list(self._unfinished.items()):
            if call.unit.kind == "tool" and self.replays and error and not call.unit.parked:
                del self._unfinished[name]
                call.keep_error(error)
                yield from call.unit.save(call.text or "")

    def _call(self, name: str, kind: str, replays: bool) -> StoredCall:
        self.begin()
        # A retry keeps the key, as a replay has no failed try before it.
        if earlier := self._unfinished.pop(name, None):
            return earlier[0]
        token = enclosing.set(self._branch)
        try:
            return StoredCall(self, name, kind, replays)
        finally:
            enclosing.reset(token)

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        token = enclosing.set(self._branch)
        try:
            yield
        finally:
            with contextlib.suppress(ValueError):  # A framework ends it in another context.
                enclosing.reset(token)


def is_in_a_tool() -> bool:
    return any(isinstance(each, Unit) and each.kind == "tool" for each in all_enclosing())


def _is_reply(key: str) -> bool:
    return key.rpartition(NESTED)[2].startswith("reply ")
