"""The outcomes of attempts, kept until the database has them."""

import itertools
import logging
from collections import Counter, defaultdict, deque

import msgspec

from andon.observe.log import event
from andon.queue.attempts import AttemptEnd, JobBatch, failure_event
from andon.queue.claim import MAX_RESULT_BYTES, Done
from andon.stop.clock import clock
from andon.stop.gate import View

MAX_OUTCOMES = 1000
LARGE_BATCH = 200
# The label of an end in metrics, where it is not its kind.
LABELS = {
    "not_begun": "released",
    "unfit": "released",
    "retry": "failed",
    "crashed": "released",
    "turned_away": "waiting",
}


class OutcomeBuffer:
    """The buffer holds outcomes until they are stored, and logs and counts them."""

    def __init__(self) -> None:
        self._done: deque[Done] = deque()
        self._outcomes: list[AttemptEnd] = []
        self._deferred: dict[int, tuple[JobBatch, AttemptEnd]] = {}
        self._offered = (0, 0)
        self._serials = itertools.count(1)
        # A large batch that is being stored on a connection of its own.
        self._aside: list[Done] = []
        # Totals since the start: by queue, task and outcome, and by queue and task.
        self.finished: Counter[tuple[str, str, str]] = Counter()
        self.seconds: defaultdict[tuple[str, str], float] = defaultdict(float)

    def __bool__(self) -> bool:
        return bool(self._done or self._outcomes or self._aside)

    @property
    def has_offer(self) -> bool:
        return bool(self._done or self._outcomes)

    def set_aside(self) -> bool:
        """Call it between exchanges. True if there was a batch worth a second connection."""
        if self._aside or not self._done or len(self._done[0].ids) < LARGE_BATCH:
            return False
        self._aside.append(self._done.popleft())
        return True

    @property
    def aside(self) -> list[Done]:
        return list(self._aside)

    def settle_aside(self, stored: bool) -> None:
        if not stored:
            self._done.extend(self._aside)
        self._aside.clear()

    def offer(self) -> tuple[list[Done], list[AttemptEnd]]:
        """The next exchange's share. It is offered again until `stored` is called."""
        done, size = [], 0
        for each in self._done:
            done.append(each)
            if (size := size + len(each.results)) > MAX_RESULT_BYTES:
                break
        outcomes = self._outcomes[:MAX_OUTCOMES]
        self._offered = (len(done), len(outcomes))
        return done, outcomes

    def stored(self) -> None:
        for _ in range(self._offered[0]):
            self._done.popleft()
        del self._outcomes[: self._offered[1]]

    def ids(self) -> set[int]:
        done = {id for each in (*self._done, *self._aside) for id in each.ids}
        return done.union([each.id for each in self._outcomes], self._deferred)

    def stops(self) -> set[int | None]:
        """The stops whose interrupted jobs the database still shows as running."""
        return {outcome.stop for outcome in self._outcomes}

    def done(self, ids: list[int], batches: list[JobBatch], results: str) -> None:
        self._done.append(Done(ids, [batch.attempt for batch in batches], results))
        alike = batches.count(batches[0]) == len(batches)
        for batch, count in [(batches[0], len(ids))] if alike else Counter(batches).items():
            self._count(batch, "done", count)

    def release(self, ids: list[int], attempt: int) -> None:
        """Jobs that never started go back as they were."""
        for id in ids:
            self._outcomes.append(AttemptEnd(id, attempt, "not_begun", serial=next(self._serials)))

    def add(self, batch: JobBatch, end: AttemptEnd, *, cut_off: bool = False) -> None:
        """While cut off, no job may go back before it is known that no stop was missed."""
        if cut_off and end.error and end.kind != "stopped":
            self._deferred[end.id] = (batch, end)
            return
        if end.kind == "stopped" and end.until:
            # It was only sleeping in its slot, so it fares as if it had given that up.
            end = msgspec.structs.replace(end, kind="waiting", error=None, waiting_for="sleep")
        if end.kind == "not_begun":
            self.release([end.id], end.attempt)
        else:
            self._outcomes.append(end)
        self._count(batch, LABELS.get(end.kind, end.kind), 1)
        if end.is_failure:
            name, text, level = failure_event(end)
            traceback = end.traceback if end.kind == "failed" else None
            event(name, text, level, task=batch.task.name, attempt=end.attempt, traceback=traceback)
        elif end.kind == "unfit":
            event("job_left", f"job {end.id} is {end.error}", logging.WARNING, task=batch.task.name)
        elif end.kind == "stopped":
            event("job_stopped", f"job {end.id} was stopped: {end.error}", task=batch.task.name)

    def decide(self, view: View) -> None:
        """The grant is back, so the ends that were held while cut off can be settled."""
        deferred, self._deferred = self._deferred, {}
        for id, (batch, end) in deferred.items():
            missed = view.refusal(batch.scopes, batch.epoch)
            self.add(batch, batch.stopped(id, str(missed), missed.epoch) if missed else end)

    def _count(self, batch: JobBatch, label: str, count: int) -> None:
        self.finished[batch.queue, batch.task.name, label] += count
        self.seconds[batch.queue, batch.task.name] += count * (clock() - batch.claimed_at)
