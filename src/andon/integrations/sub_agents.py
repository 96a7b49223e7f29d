"""The names of the replies of agents that run inside a durable run, and are not durable themselves.

Such agents may overlap, so their order alone could give one the replies of another. Their requests
may hold the time, so those alone could miss. A reply is therefore named by both, as
"reply RUN.TURN DIGEST", and is matched by its request or, if the runs never overlapped, by order.
"""

import hashlib
import re
import threading

from andon.db.ops import Op
from andon.queue.current import CurrentJob
from andon.queue.journal import NESTED, Branch
from andon.queue.steps import Unit

OVERLAPPED = "(agents overlapped)"

_NAME = re.compile(r"reply (?P<order>\d+\.\d+) (?P<request>\w+)( #\d+)?")


def request_digest(request: bytes) -> str:
    return hashlib.sha256(request).hexdigest()[:32]


class SubAgents:
    """Names the replies of the sub-agents that one attempt runs in one step or tool call."""

    def __init__(self, job: CurrentJob, branch: Branch) -> None:
        self._job = job
        self._branch = branch
        journal, prefix = job.journal_of(), branch.key + NESTED
        names = [key[len(prefix) :] for key in list(journal.stored) if key.startswith(prefix)]
        # The stored replies that this attempt has not taken yet.
        self._earlier = [found for name in names if (found := _NAME.fullmatch(name))]
        self.overlapped = self._is_saved = OVERLAPPED in names
        if self.overlapped:
            journal.recall(prefix + OVERLAPPED)
        # The digest of each run's first request.
        self._first_requests: list[str] = []
        self._lock = threading.Lock()

    def begin(self, request: str) -> int:
        """The number of the run that begins with this request."""
        with self._lock:
            self._first_requests.append(request)
            return len(self._first_requests)

    def name(self, run: int, turn: int, request: str, by_order: bool) -> str:
        order = f"{run}.{turn}"
        under_way = list(self._job.journal_of().open)
        with self._lock:
            self.overlapped |= any(each.outer is self._branch for each in under_way)
            found = [each for each in self._earlier if each["request"] == request]
            if by_order and not self.overlapped:
                in_order = [each for each in self._earlier if each["order"] == order]
                found = [each for each in found if each in in_order] or found or in_order
            if not found:
                return f"reply {order} {request}"
            self._earlier.remove(found[0])
            return found[0].string

    def has_twin(self, run: int) -> bool:
        """Whether nothing would tell this run from another on a later attempt."""
        return self.overlapped and self._first_requests.count(self._first_requests[run - 1]) > 1

    def save_overlap(self) -> Op[None]:
        """So that no later attempt goes by order."""
        if self.overlapped and not self._is_saved:
            self._is_saved = True
            with self._branch.inside():
                unit = Unit(self._job, OVERLAPPED)
            yield from unit.save("true")
