"""How an attempt ends. One type carries that from the runner to the SQL."""

import logging
from datetime import datetime
from typing import Literal

import msgspec

from andon.queue.task import TaskSpec


class AttemptEnd(msgspec.Struct, omit_defaults=True, frozen=True):
    """Any end of an attempt but success, which travels in bulk. See `andon._settle`."""

    id: int
    attempt: int
    # A job that is "released" goes back to the queue as it was, with its retries intact.
    # So does one that is "crashed", which then runs apart from other jobs.
    # One that is "not_begun" goes back as if it had not been claimed. So does one that is "unfit",
    # but only for other workers.
    kind: Literal[
        "retry",
        "failed",
        "stopped",
        "cancelled",
        "released",
        "not_begun",
        "unfit",
        "crashed",
        "waiting",
        "turned_away",
    ]
    error: str | None = None
    traceback: str | None = None
    delay: float | None = None
    stop: int | None = None
    scope: str | None = None
    waiting_for: str | None = None
    until: datetime | None = None
    # A worker numbers its "not_begun" ends, so that none is stored twice.
    serial: int | None = None

    @property
    def is_failure(self) -> bool:
        return self.kind in ("retry", "failed")


def failure_event(end: AttemptEnd) -> tuple[str, str, int]:
    """The name, text and level of a failure's line in the log."""
    if end.kind == "retry":
        text = f"job {end.id} will be retried in {end.delay:.1f} s: {end.error}"
        return "job_retry", text, logging.WARNING
    return "job_failed", f"job {end.id} failed: {end.error}", logging.ERROR


class JobBatch(msgspec.Struct, eq=False, gc=False):
    """A batch is what is known of jobs that are alike and were claimed together.

    Its methods hold the rules for what follows an attempt.
    """

    task: TaskSpec
    queue: str
    scopes: frozenset[str]
    epoch: int
    attempt: int
    failures: int
    claimed_at: float = 0.0

    def failed(
        self,
        id: int,
        error: str,
        traceback: str | None = None,
        *,
        may_retry: bool = True,
        delay: float | None = None,
    ) -> AttemptEnd:
        if not may_retry or self.failures >= self.task.retries:
            return AttemptEnd(id, self.attempt, "failed", error, traceback)
        delay = self.task.retry_delay(self.failures) if delay is None else delay
        return AttemptEnd(id, self.attempt, "retry", error, traceback, delay)

    def timed_out(self, id: int, limit: float) -> AttemptEnd:
        return self.failed(id, f"timed out after {limit:g} s")

    def not_begun(self, id: int) -> AttemptEnd:
        return AttemptEnd(id, self.attempt, "not_begun")

    def unfit(self, id: int, why: str) -> AttemptEnd:
        """A newer release enqueued it."""
        return AttemptEnd(id, self.attempt, "unfit", f"left to another worker, as {why}")

    def handed_back(self, id: int, why: str | None) -> AttemptEnd:
        """It was cut short through no fault of its own."""
        if self.task.retries:
            return AttemptEnd(id, self.attempt, "released", why)
        return self.failed(id, f"{why}, and it has retries=0")

    def suspected(self, id: int, why: str) -> AttemptEnd:
        """Its process crashed, and any of the jobs in it may be to blame."""
        end = self.handed_back(id, why)
        return end if end.is_failure else msgspec.structs.replace(end, kind="crashed")

    def stopped(self, id: int, why: str, stop: int) -> AttemptEnd:
        return AttemptEnd(id, self.attempt, "stopped", why or None, stop=stop or None)

    def cancelled(self, id: int) -> AttemptEnd:
        return AttemptEnd(id, self.attempt, "cancelled")

    def waiting(self, id: int, what: str, until: datetime | None, scope: str | None) -> AttemptEnd:
        """If another of its branches has come to a stopped `scope`, the resume wakes it too."""
        what += f', a resume of "{scope}"' if scope else ""
        return AttemptEnd(id, self.attempt, "waiting", scope=scope, waiting_for=what, until=until)

    def turned_away(self, id: int, why: str, scope: str, stop: int) -> AttemptEnd:
        """It reached a guard whose scope is stopped. It waits, if it may be started again."""
        if not self.task.retries:
            return self.stopped(id, why, stop)
        what = f'a resume of "{scope}"'
        return AttemptEnd(id, self.attempt, "turned_away", scope=scope, waiting_for=what)
