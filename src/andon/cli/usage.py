"""`andon usage`: what calls did and cost."""

import contextlib
from collections.abc import Sequence
from typing import Annotated

import typer

from andon.calls import budgets, totals
from andon.cli import common
from andon.db.database import Database
from andon.db.money import show_dollars
from andon.queue import words
from andon.queue.spending import CallRecord, Totals

MOST_ROWS = 50


def usage(
    scope: Annotated[
        str, typer.Argument(metavar="[SCOPE]", help="tenant:acme, or tenant:* for all tenants.")
    ] = "all",
    since: Annotated[
        str | None, typer.Option(metavar="WHEN", help="So long ago, as 1d, or a time.")
    ] = None,
    by: Annotated[str | None, typer.Option(metavar="WHAT", help="model, tool or scope.")] = None,
    db: common.Db = None,
    json: common.Json = False,
) -> None:
    """Show how many calls were made, with their tokens and their cost."""
    name, start = budgets.budget_name(scope), None if since is None else totals.moment(since)
    with contextlib.closing(Database(db)) as database:
        rows = [] if by is None else database.run(totals.totals_by(by, name, start))
        total = database.run(totals.totals(name, start))
        unknown = None if total.calls or total.usd else database.run(budgets.uncarried(name))
    if json:
        common.print_json({"scope": name, "since": start, "total": total, "rows": rows})
        return
    if rows:
        header = (by or "", "calls", "failed", "input tokens", "output tokens", "usd")
        common.say(common.table(header, map(_row, rows[:MOST_ROWS])))
        common.say("and more, which --json lists\n" if rows[MOST_ROWS:] else "")
    when = f" since {words.moment(start)}" if start else ""
    common.say(f"{name}{when}: {summary(total)}")
    if unknown:
        common.warn(f"warning: {unknown}")


def _row(row: Totals) -> tuple[str, ...]:
    counts = (row.calls, row.failed, row.input_tokens, row.output_tokens)
    return row.name, *(f"{count:,}" for count in counts), _cost(row)


def _cost(total: Totals) -> str:
    notes = []
    if total.unknown:
        calls = words.count(total.unknown, "call")
        notes.append(f"{show_dollars(total.unknown_usd)} of it unknown, for {calls} that vanished")
    if total.unpriced:
        notes.append(f"without {words.count(total.unpriced, 'call')} with no price")
    return show_dollars(total.usd) + (f" ({'; '.join(notes)})" if notes else "")


def summary(total: Totals) -> str:
    return (
        f"{_cost(total)} for {words.count(total.model_calls, 'model call')} and "
        f"{words.count(total.tool_calls, 'tool call')}, with {total.input_tokens:,} tokens in and "
        f"{total.output_tokens:,} out"
    )


def calls_table(calls: Sequence[CallRecord]) -> str:
    header = ("call", "name", "state", "attempt", "started", "took", "tokens in", "out", "usd")
    return common.table(header, map(_call_row, calls))


def _call_row(call: CallRecord) -> tuple[object, ...]:
    ended, is_model = call.finished_at, call.kind == "model"
    took = f"{(ended - call.started_at).total_seconds():.2f} s" if ended else ""
    tokens = (f"{call.input_tokens:,}", f"{call.output_tokens:,}") if is_model else ("", "")
    cost = "no price" if call.usd is None else show_dollars(call.usd) * bool(is_model or call.usd)
    started = words.moment(call.started_at)
    return call.kind, call.name, call.state, call.attempt, started, took, *tokens, cost
