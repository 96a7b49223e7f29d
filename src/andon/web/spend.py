"""What calls have cost over time, by model and by scope."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import msgspec
from starlette.responses import Response

from andon.db.functions import call_json
from andon.db.names import fold
from andon.errors import UsageError
from andon.stop import scopes
from andon.web.site import Visit

# The length of a bar, which is one that the database sums calls by, and the number of bars.
PERIODS = {
    "hour": (timedelta(minutes=1), 60),
    "day": (timedelta(hours=1), 24),
    "week": (timedelta(days=1), 7),
    "month": (timedelta(days=1), 30),
}
COLOURS = 6
MOST_LISTED = 20
MOST_SUMS = 60_000


class SpendCell(msgspec.Struct, frozen=True, array_like=True):
    """What one model or scope used in one bar. With no name, all those that are not listed."""

    name: str | None
    at: datetime
    usd: Decimal
    calls: int
    tokens: int
    unpriced: int
    unknown_usd: Decimal = Decimal(0)


class SpendByScope(msgspec.Struct, frozen=True):
    kinds: list[str]
    kind: str | None
    # If set, there were too many sums to read, and this is the earliest bar, which is incomplete.
    cut_at: datetime | None
    cells: list[SpendCell]


@dataclass
class SpendSeries:
    name: str | None
    cells: list[SpendCell] = field(default_factory=list)
    # Its place among the colours, or None for the grey of all the rest.
    colour: int | None = None

    @property
    def usd(self) -> Decimal:
        return sum((cell.usd for cell in self.cells), Decimal(0))


class SpendChart:
    """Stacked bars, one for each span of time, with a colour for each of the costliest names."""

    def __init__(self, cells: list[SpendCell], times: list[datetime]) -> None:
        named: dict[str | None, SpendSeries] = {}
        for cell in cells:
            named.setdefault(cell.name, SpendSeries(cell.name)).cells.append(cell)
        rest = named.pop(None, SpendSeries(None))
        ranked = sorted(named.values(), key=lambda each: (-each.usd, each.name))
        rest.cells += [cell for each in ranked[MOST_LISTED:] for cell in each.cells]
        for colour, each in enumerate(ranked[:COLOURS]):
            each.colour = colour
        self.series = ranked[:MOST_LISTED] + [rest] * bool(rest.cells)
        self.bars: dict[datetime, dict[int | None, Decimal]] = {at: {} for at in times}
        for each in self.series:
            for cell in each.cells:
                # The database's clock may be ahead of this one.
                bar = self.bars[min(cell.at, times[-1])]
                bar[each.colour] = bar.get(each.colour, 0) + cell.usd
        self.peak = max(sum(bar.values(), Decimal(0)) for bar in self.bars.values())


async def show(visit: Visit) -> Response:
    period, scope = fold(visit["over"]) or "day", scopes.scope(visit["scope"] or scopes.ALL)
    if period not in PERIODS:
        raise UsageError(f"spend is shown over an hour, a day, a week or a month, not {period!r}.")
    length, count = PERIODS[period]
    now = datetime.now(UTC)
    latest = now - (now - datetime.fromtimestamp(0, UTC)) % length
    times = [latest - ago * length for ago in reversed(range(count))]
    op = call_json(list[SpendCell], "spend_by_model", scope, length, times[0])
    cells = await visit.site.jobs(op)
    by_scope = None
    if scope == scopes.ALL:
        kind = scopes.scope(visit["kind"]) if visit["kind"] else None
        by_scope = await visit.site.jobs(
            call_json(
                SpendByScope, "spend_by_scope", kind, length, times[0], MOST_LISTED, MOST_SUMS
            )
        )
    return visit.page(
        "spend.html",
        periods=PERIODS,
        period=period,
        scope=scope,
        times=times,
        cells=cells,
        model_chart=SpendChart(cells, times),
        by_scope=by_scope,
        scope_chart=by_scope and SpendChart(by_scope.cells, times),
    )
