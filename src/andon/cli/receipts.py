"""A receipt as text: what is proven, of whom, and what to do next."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime

from andon.cli import common
from andon.observe.text import printable
from andon.queue.words import moment
from andon.stop.commands import Action, resume_command
from andon.stop.receipt import ExecutorReceipt, Outcome, Receipt, ReceiptState, Replication

MEANINGS = {
    ReceiptState.RECORDED: "in force for every new grant and claim, but not yet confirmed",
    ReceiptState.SEALED: "nothing new can start, but some work is still running",
    ReceiptState.QUIET: "every executor reported that the work is gone",
    ReceiptState.PRESUMED: "nothing new can start, but not every executor reported back",
    ReceiptState.LIFTED: "this stop has been resumed, and holds nothing back",
}
# Those that need attention come first.
ORDER = (Outcome.PENDING, Outcome.ACKNOWLEDGED, Outcome.EXPIRED, Outcome.STOPPED)


def span(start: datetime, end: datetime | None) -> str:
    if end is None:
        return ""
    length = (end - start).total_seconds()
    return f"{length * 1000:.0f} ms" if abs(length) < 1 else f"{length:.1f} s"


def render(receipt: Receipt) -> str:
    return "\n\n".join(filter(None, (heading(receipt), executors(receipt), _conclusion(receipt))))


def heading(receipt: Receipt) -> str:
    lines = [
        f"database  {receipt.database}",
        f"stop      {receipt.epoch} of {receipt.scope}",
        f"by        {receipt.who}, {moment(receipt.recorded_at)}",
        *([f"reason    {receipt.reason}"] if receipt.reason else []),
    ]
    return "\n".join(map(printable, lines))


def executors(receipt: Receipt, most: int | None = None) -> str:
    listed = sorted(receipt.executors, key=lambda each: ORDER.index(each.outcome))
    rows = [
        (
            each.name,
            each.outcome,
            span(receipt.recorded_at, each.stopped_at or each.expired_at or each.acknowledged_at),
            f"{each.host} pid {each.pid}",
            _note(each),
        )
        for each in listed[:most]
    ]
    text = common.table(("executor", "outcome", "after", "where", ""), rows) if rows else ""
    return text + (f"\n... and {len(listed) - len(rows)} more" if len(listed) > len(rows) else "")


def _note(executor: ExecutorReceipt) -> str:
    work = ", ".join(f"{each.what} (pid {each.pid})" for each in executor.work)
    if executor.outcome is Outcome.EXPIRED:
        return f"lease ran out; last running: {work}" if work else "no answer; its lease ran out"
    return work and f"still running: {work}"


def verdict(receipt: Receipt) -> str:
    reached = span(receipt.recorded_at, getattr(receipt, f"{receipt.state}_at"))
    after = "" if receipt.state is ReceiptState.RECORDED else f" after {reached}"
    counts = Counter(each.outcome for each in receipt.executors)
    totals = ", ".join(f"{counts[each]} {each}" for each in reversed(ORDER) if counts[each])
    return f"{receipt.state}{after}: {MEANINGS[receipt.state]} ({totals or 'no executors'})."


def _conclusion(receipt: Receipt) -> str:
    lines = [verdict(receipt)]
    if receipt.restarted and not receipt.final:
        lines.append("The database has restarted: grants that it may have lost must run out first.")
    if receipt.fences:
        pids = ", ".join(f"pid {pid}" if pid else "a prepared one" for pid in receipt.fences)
        lines.append(f"Fenced transactions are still open in PostgreSQL: {pids}.")
    if receipt.bystanders:
        ids = ", ".join(map(str, receipt.bystanders))
        lines.append(f"Bystanders, killed for sharing a process with stopped work: jobs {ids}.")
    if receipt.replication is Replication.CONFIRMED:
        lines.append("A synchronous standby has this stop.")
    elif receipt.replication is Replication.UNCONFIRMED:
        lines.append("No synchronous standby has confirmed this stop: a failover could lose it.")
    if receipt.state is ReceiptState.LIFTED:
        return "\n".join(lines)
    if not receipt.known:
        lines.append(
            f'WARNING: nothing known carries "{receipt.scope}", so this may have stopped nothing.'
        )
        near = f"Did you mean: {', '.join(receipt.near)}? " if receipt.near else ""
        lines.append(f"{near}Check the database above, and `andon scopes`.")
    if receipt.state is not ReceiptState.QUIET:
        lines.append(f"Look again: andon receipt {receipt.epoch}")
    lines.append(f"To lift it: {resume_command(receipt.scope, receipt.epoch)}")
    return "\n".join(lines)


def render_actions(receipt: Receipt, actions: Sequence[Action]) -> str:
    if not actions:
        return "No action with this scope was recorded within a minute of the stop."

    def relative(time: datetime | None) -> str:
        return f"{(time - receipt.recorded_at).total_seconds():+.3f} s" if time else ""

    rows = [
        (each.name, each.ref, each.outcome, *map(relative, times), each.executor, each.job)
        for each in actions
        for times in [(each.started_at, each.ended_at)]
    ]
    header = ("action", "ref", "outcome", "started", "ended", "executor", "job")
    return "Actions, timed from the stop:\n" + common.table(header, rows)


@contextlib.contextmanager
def live() -> Iterator[Callable[[Receipt], None]]:
    from rich.live import Live
    from rich.text import Text

    with Live(transient=True, refresh_per_second=20) as screen:

        def show(receipt: Receipt) -> None:
            room = max(screen.console.height - 12, 3)
            parts = (heading(receipt), executors(receipt, room), verdict(receipt))
            screen.update(Text("\n\n".join(filter(None, parts))))

        yield show
