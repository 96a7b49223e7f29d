"""Stops that have not ended their work in time."""

import math

import msgspec

from andon.db.functions import Problem, call_json
from andon.db.ops import Op
from andon.stop.receipt import ExecutorReceipt, Facts, Observer, Outcome, Receipt

KIND = "overdue_stop"
SECONDS = 15.0
AGAIN_SECONDS = 3.0
MOST_READ = 20
MOST_NAMED = 10


class LookTimer:
    """The timer says when to look for overdue stops: whenever one may have become overdue."""

    def __init__(self) -> None:
        self._epoch = -1
        # When to look next, and when the latest stop could first be overdue.
        self._due = self._latest_due = math.inf

    def is_due(self, epoch: int, now: float, unresolved: bool) -> bool:
        """`unresolved` says that the last look failed, or found an overdue stop."""
        if epoch != self._epoch:
            self._epoch, self._latest_due = epoch, now + SECONDS
            self._due = min(self._due, self._latest_due)
        if unresolved:
            self._due = min(self._due, now + AGAIN_SECONDS)
        if now < self._due:
            return False
        self._due = now + AGAIN_SECONDS if now < self._latest_due else math.inf
        return True


class OpenStop(msgspec.Struct, frozen=True):
    """A stop in force that was not known to be quiet, and what one look at it shows."""

    receipt: Receipt
    age: float
    # The executors that may still have work for it, and whose leases are not known to be over.
    laggards: list[ExecutorReceipt]

    @property
    def epoch(self) -> int:
        return self.receipt.epoch

    @property
    def overdue(self) -> bool:
        return self.age >= SECONDS and bool(self.laggards or self.receipt.fences)

    @property
    def problem(self) -> Problem:
        receipt, laggards = self.receipt, self.laggards
        causes = [_describe(each) for each in laggards[:MOST_NAMED]]
        if more := laggards[MOST_NAMED:]:
            causes.append(f"and {len(more)} more")
        steps = ["end those processes, on their hosts"] if laggards else []
        if receipt.fences:
            pids = ", ".join(f"pid {pid}" if pid else "a prepared one" for pid in receipt.fences)
            causes.append(f"fenced transactions are still open in PostgreSQL: {pids}")
            steps.append("end those transactions, with pg_terminate_backend or ROLLBACK PREPARED")
        return Problem(
            KIND,
            f'the stop of "{receipt.scope}" has not ended its work after {self.age:.0f} s',
            "; ".join(causes),
            f"{', and '.join(steps)}. Then look again: andon receipt {receipt.epoch}",
        )


def _describe(executor: ExecutorReceipt) -> str:
    who = f"{executor.name} (pid {executor.pid} on {executor.host})"
    if executor.outcome is Outcome.PENDING:
        return f"{who} has not answered"
    work = ", ".join(f"{each.what} (pid {each.pid})" for each in executor.work[:MOST_NAMED])
    return f"{who} is still running {work}"


def read_open() -> Op[list[OpenStop]]:
    return [
        _look(facts) for facts in (yield from call_json(list[Facts], "open_receipts", MOST_READ))
    ]


def read() -> Op[list[OpenStop]]:
    return [stop for stop in (yield from read_open()) if stop.overdue]


def _look(facts: Facts) -> OpenStop:
    receipt = Observer("").look(facts, 0, 0).receipt
    long_gone = {(each.name, each.host, each.pid) for each in facts.executors if each.long_gone}
    laggards = [
        each
        for each in receipt.executors
        if each.outcome in (Outcome.PENDING, Outcome.ACKNOWLEDGED)
        and (each.name, each.host, each.pid) not in long_gone
    ]
    return OpenStop(receipt, (facts.now - facts.recorded_at).total_seconds(), laggards)
