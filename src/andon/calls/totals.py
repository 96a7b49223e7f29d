"""`app.usage`: what the calls under a scope did and cost."""

from datetime import UTC, date, datetime, time, timedelta
from typing import TypeAlias

from andon.calls.budgets import budget_name
from andon.calls.upkeep import close_vanished
from andon.db.durations import Duration, seconds
from andon.db.functions import call_json
from andon.db.names import fold
from andon.db.ops import Op
from andon.errors import UsageError
from andon.queue.spending import Totals

Since: TypeAlias = Duration | datetime | date

GROUPS = ("model", "tool", "scope")


def totals(scope: str, since: Since | None) -> Op[Totals]:
    return next(iter((yield from _read(scope, since, None))), Totals())


def totals_by(group: str, scope: str, since: Since | None) -> Op[list[Totals]]:
    """The costliest first."""
    if (by := fold(group).removesuffix("s")) not in GROUPS:
        raise UsageError(f"usage is grouped by model, tool or scope, not by {group!r}.")
    return _read(scope, since, by)


def _read(scope: str, since: Since | None, by: str | None) -> Op[list[Totals]]:
    name, start = budget_name(scope), None if since is None else moment(since).isoformat()
    yield from close_vanished()
    return (yield from call_json(list[Totals], "read_usage", name, start, by))


def moment(since: Since) -> datetime:
    """So long ago, or that time. One without a zone is local."""
    try:
        if isinstance(since, str) and since.strip()[4:5] == "-":
            since = datetime.fromisoformat(since.strip().upper())
        if isinstance(since, date):
            start = since if isinstance(since, datetime) else datetime.combine(since, time())
            return start.astimezone(UTC)
        return datetime.now(UTC) - timedelta(seconds=seconds(since))
    except (ValueError, OverflowError):
        raise UsageError(
            f"since is a length of time such as 1d or 90m, or a time such as 2030-01-31 09:00, "
            f"not {since!r}."
        ) from None
