"""The first page: executors, queues, stops in force, and whatever needs a person."""

import contextlib
from dataclasses import dataclass, field

from starlette.responses import Response

from andon.db.functions import Problem
from andon.errors import AndonError, NotFound
from andon.queue import manage, words
from andon.queue.manage import Span
from andon.status import Status, problem_of, read_status, read_stops
from andon.stop import overdue
from andon.stop import status as stop_status
from andon.stop.receipt import ReceiptState
from andon.stop.status import Executor
from andon.web import budgets
from andon.web.site import Site, Visit

STEP_SECONDS = 30
SPANS = 60
MOST_APPROVALS = 100
MOST_OBSERVED = 3
MOST_BALANCES = 10
SEVERE = ("blind", "cut_off", overdue.KIND)


@dataclass
class Chart:
    """Attempts that ended in each span, the oldest first."""

    done: list[int] = field(default_factory=lambda: [0] * SPANS)
    failed: list[int] = field(default_factory=lambda: [0] * SPANS)

    @property
    def peak(self) -> int:
        return max(1, *map(sum, zip(self.done, self.failed, strict=True)))


async def show(visit: Visit) -> Response:
    if not visit.visitor.views:
        return visit.redirect("/stop")
    site = visit.site
    status, complete = await _status(site)
    spans = await site.optional(manage.throughput(STEP_SECONDS, SPANS)) if complete else []
    pending = await site.optional(manage.count_approvals(MOST_APPROVALS)) if complete else 0
    balances = await site.optional(budgets.near(MOST_BALANCES)) if complete else []
    # Only an observer that stays can find that a silent executor's lease has run out.
    unconfirmed = [stop for stop in status.stops if stop.state is ReceiptState.RECORDED]
    for stop in unconfirmed[-MOST_OBSERVED:]:
        site.observers.watch(stop.epoch)
    tone, headline = _headline(status)
    return visit.page(
        "overview.html",
        status=status,
        complete=complete,
        tone=tone,
        headline=headline,
        problems=_grouped(status.problems),
        silent={problem_of(each): each for each in status.executors if each.silent},
        balances=[] if isinstance(balances, AndonError) else balances,
        severe=SEVERE,
        zones=_zones(status.executors),
        charts={} if isinstance(spans, AndonError) else _charts(spans),
        minutes=STEP_SECONDS * SPANS // 60,
        pending=0 if isinstance(pending, AndonError) else pending,
        most_approvals=MOST_APPROVALS,
    )


async def dismiss(visit: Visit) -> Response:
    # It may have been forgotten since the page was made, which is just as good.
    with contextlib.suppress(NotFound):
        await visit.site.stops(stop_status.dismiss(visit["executor"]))
    return visit.redirect("/")


async def _status(site: Site) -> tuple[Status, bool]:
    """The status, and whether it has the queues. Executors and stops show even without them."""
    address = site.app.database.address
    status = await site.optional(read_status(address))
    if not isinstance(status, AndonError):
        return status, bool(status.queues) or not status.problems
    stops, _, of_stops = await site.stops(read_stops())
    problems = [Problem("unproven", "the queues cannot be read", str(status)), *of_stops]
    return Status(address, stops.epoch, stops.stops, stops.executors, [], problems), False


def _headline(status: Status) -> tuple[str, str]:
    """The tone and text of the banner. It is green only if a healthy executor is running."""
    if problems := _grouped(status.problems):
        tone = "bad" if any(each.kind in SEVERE for each, *_ in problems) else "warn"
        return (
            tone,
            f"{words.count(len(problems), 'thing')} need{'s' * (len(problems) == 1)} a person",
        )
    if len(stopped := {stop.scope for stop in status.stops}) > 1:
        return "held", f"Stops are in force on {len(stopped)} scopes"
    if stopped:
        return "held", f"A stop is in force on {stopped.pop()}"
    if not status.executors:
        return "off", "No executor is running"
    return "good", "All is well"


def _grouped(problems: list[Problem]) -> list[list[Problem]]:
    """Fifty workers that one policy blinds are one thing to fix."""
    groups: dict[tuple[str, str, str], list[Problem]] = {}
    for each in problems:
        alike = ("", "") if each.kind == "cut_off" else (each.cause, each.fix)
        groups.setdefault((each.kind, *alike), []).append(each)
    return list(groups.values())


def _zones(executors: list[Executor]) -> list[tuple[str, list[Executor]]]:
    zones: dict[str, list[Executor]] = {}
    for each in executors:
        names = [scope[5:] for scope in sorted(each.scopes) if scope.startswith("zone:")]
        zones.setdefault(", ".join(names), []).append(each)
    return sorted(zones.items(), key=lambda zone: (not zone[0], zone[0]))


def _charts(spans: list[Span]) -> dict[str, Chart]:
    charts: dict[str, Chart] = {}
    for span in spans:
        chart = charts.setdefault(span.queue, Chart())
        chart.done[-1 - span.ago], chart.failed[-1 - span.ago] = span.done, span.failed
    return charts
