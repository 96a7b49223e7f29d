"""The names of the replies of agents that run inside a durable run, and are not durable themselves.

Such agents may overlap, and another attempt may run other ones, so their order could give one the
replies of another. A run therefore takes the number of the stored run that began with the same
question. Its replies are named "reply RUN.TURN DIGEST", and matched by request, or else by turn.
"""

import re
import threading

from andon.db.ops import Op
from andon.integrations.question import Question, question_of
from andon.queue.current import CurrentJob
from andon.queue.journal import NESTED, Branch
from andon.queue.steps import Unit

OVERLAPPED = "(agents overlapped)"

_NAME = re.compile(r"reply (?P<order>(?P<run>\d+)\.\d+) (?P<request>\w+)( #\d+)?")


class SubAgents:
    """Names the replies of the sub-agents that one attempt runs in one step or tool call."""

    def __init__(self, job: CurrentJob, branch: Branch) -> None:
        self._job = job
        self._branch = branch
        self._prefix = prefix = branch.key + NESTED
        journal = job.journal_of()
        names = [key[len(prefix) :] for key in list(journal.stored) if key.startswith(prefix)]
        # The stored replies that this attempt has not taken yet.
        self._earlier = [found for name in names if (found := _NAME.fullmatch(name))]
        # The stored runs that it has not taken yet, by their first replies.
        self._runs = {
            each: asked
            for each in self._earlier
            if (asked := question_of(journal, prefix + each.string))
        }
        self._last_stored = self._last = max(
            (int(each["run"]) for each in self._earlier), default=0
        )
        # What tools have done, which a run that is taken for a new one might do again.
        self._acts = [
            prefix + name
            for name in names
            if name.startswith("tool ") and journal.stored[prefix + name].kind in ("tool", "step")
        ]
        self.overlapped = self._is_saved = OVERLAPPED in names
        if self.overlapped:
            journal.recall(prefix + OVERLAPPED)
        # The digest of each run's first request.
        self._first_requests: dict[int, str] = {}
        self._lock = threading.Lock()

    def begin(self, request: str, question: Question) -> int:
        """The number of the run that begins with this request."""
        with self._lock:
            same = (each for each in self._runs if each["request"] == request)
            alike = (each for each, asked in self._runs.items() if question.repeats(asked))
            if first := next(same, None) or next(alike, None):
                del self._runs[first]
                run = int(first["run"])
            else:
                run = self._last = self._last + 1
            self._first_requests[run] = request
            return run

    def name(self, run: int, turn: int, request: str, by_order: bool) -> str:
        order = f"{run}.{turn}"
        under_way = list(self._job.journal_of().open)
        with self._lock:
            self.overlapped |= any(each.outer is self._branch for each in under_way)
            found = [each for each in self._earlier if each["request"] == request]
            if by_order:
                in_order = [each for each in self._earlier if each["order"] == order]
                found = [each for each in found if each in in_order] or found or in_order
            if not found:
                return f"reply {order} {request}"
            self._earlier.remove(found[0])
            return found[0].string

    def has_twin(self, run: int) -> bool:
        """Whether nothing would tell this run from another on a later attempt."""
        requests = list(self._first_requests.values())
        return self.overlapped and requests.count(self._first_requests[run]) > 1

    def may_be_repeated(self, run: int) -> str | None:
        """If a new run may be an earlier one in other words, the key of that one's first reply."""
        journal = self._job.journal_of()
        with self._lock:
            if run <= self._last_stored or self.overlapped or not self._runs:
                return None
            if all(map(journal.has_passed, self._acts)):
                return None
            return self._prefix + next(iter(self._runs)).string

    def save_overlap(self) -> Op[None]:
        """A later attempt may run them in turn, and must still know that they overlapped."""
        if self.overlapped and not self._is_saved:
            self._is_saved = True
            with self._branch.inside():
                unit = Unit(self._job, OVERLAPPED)
            yield from unit.save("true")
