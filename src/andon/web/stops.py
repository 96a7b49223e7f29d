"""Stopping, receipts, resuming and the log. None of it needs the jobs to be readable."""

import uuid
from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec
from starlette.responses import Response

from andon.db.durations import seconds
from andon.errors import AndonError, UsageError
from andon.queue import backlog as backlogs
from andon.queue import manage
from andon.queue.backlog import StopBacklog, carrying
from andon.status import current_stops
from andon.stop import commands, overdue, scopes
from andon.stop import status as stop_status
from andon.stop.receipt import Outcome, Receipt, ReceiptState
from andon.stop.status import StopInForce, StopStatus
from andon.web.access import HttpError
from andon.web.site import Visit, json_response

MOST_SCOPES = 200
LOG_PAGE = 100
API_WAIT = 5.0
LONGEST_API_WAIT = 60.0


class StopRequest(msgspec.Struct):
    """Other fields are ignored: a pager may send its own, and that must not cost the stop."""

    scope: str
    reason: str | None = None
    key: str | int | float | None = None
    timeout: float | str | None = None


@dataclass(frozen=True)
class TimelineEntry:
    at: datetime
    tone: str
    subject: str
    text: str
    # It is a stage of the receipt, not an event of one executor.
    stage: bool = False


async def choose(visit: Visit) -> Response:
    status = await visit.site.stops(stop_status.read())
    if visit["scope"]:
        return await _confirm(visit, status, scopes.scope(visit["scope"]))
    listed = await visit.site.optional(manage.known_scopes())
    if status.stops and not isinstance(listed, AndonError):
        current = await visit.site.optional(current_stops())
        status = status if isinstance(current, AndonError) else current
    known = [] if isinstance(listed, AndonError) else listed
    busiest = sorted(known, key=lambda each: (-each.executors, -each.jobs))[:MOST_SCOPES]
    offered = {each.scope for each in busiest}.union(*(each.scopes for each in status.executors))
    kinds: dict[str, list[str]] = {}
    for name in sorted(offered - {scopes.ALL}):
        kinds.setdefault(name.partition(":")[0] if ":" in name else "other", []).append(name)
    more = sum(each.scope not in offered for each in known)
    return visit.page("choose.html", kinds=kinds, more=more, stops=status.stops, listed=listed)


async def _confirm(visit: Visit, status: StopStatus, scope: str) -> Response:
    executors = carrying(status, scope)
    backlog = await visit.site.optional(manage.backlog(scope))
    near = None
    if not (executors or isinstance(backlog, AndonError) or backlog.running or backlog.queued):
        listed = await visit.site.optional(manage.known_scopes())
        names = [scope] if isinstance(listed, AndonError) else [each.scope for each in listed]
        if scope not in (scopes.ALL, *names):
            near = manage.closest(scope, names[:2000])
    return visit.page(
        "confirm.html",
        scope=scope,
        executors=executors,
        backlog=backlog,
        near=near,
        stops=[stop for stop in status.stops if stop.scope == scope],
        key=uuid.uuid4(),
    )


async def _record(visit: Visit, scope: str, reason: str, key: str | None) -> int:
    visit.stop_sent = True
    op = commands.record(scope, reason, key, visit.visitor.name)
    epoch = await visit.site.app.database.urgent.arun(op)
    lifted = await visit.site.urgent(commands.is_lifted(epoch)) if key else False
    if lifted:
        raise HttpError(
            409, f'key "{key}" belongs to stop {epoch}, which has been lifted. Use another key.'
        )
    # So that the receipt is established even if nobody stays to look.
    visit.site.observers.watch(epoch)
    return epoch


async def stop(visit: Visit) -> Response:
    epoch = await _record(visit, visit["scope"], visit["reason"], visit["key"])
    return visit.redirect(f"/stops/{epoch}")


async def api_stop(visit: Visit) -> Response:
    try:
        asked = msgspec.convert(visit.values, StopRequest)
    except msgspec.ValidationError as error:
        raise UsageError(f"{error}.") from None
    timeout = API_WAIT if asked.timeout is None else seconds(asked.timeout, "timeout")
    wait, key = min(timeout, LONGEST_API_WAIT), None if asked.key is None else str(asked.key)
    epoch = await _record(visit, asked.scope, asked.reason or "", key)
    try:
        return json_response(await visit.site.observers.receipt(epoch, wait))
    except AndonError as error:
        # The stop is in force, whatever became of its receipt.
        recorded = {"epoch": epoch, "scope": scopes.scope(asked.scope), "state": "recorded"}
        return json_response({**recorded, "executors": [], "error": str(error)})


async def api_receipt(visit: Visit) -> Response:
    return json_response(await visit.site.observers.receipt(visit.number("epoch")))


async def receipt(visit: Visit) -> Response:
    found = await visit.site.observers.receipt(visit.number("epoch"))
    actions = await visit.site.optional(commands.actions(found.epoch))
    backlog, others = None, list[StopInForce]()
    if found.lifted_at:
        status = await visit.site.stops(stop_status.read())
        backlog, others = await _without_stop(visit, status, found.scope, found.epoch)
    late = (datetime.now(UTC) - found.recorded_at).total_seconds() >= overdue.SECONDS
    return visit.page(
        "receipt.html",
        receipt=found,
        events=_timeline(found),
        actions=actions,
        overdue=late and found.state is ReceiptState.SEALED,
        backlog=backlog,
        others=others,
        requeued=visit.optional_number("requeued"),
    )


async def _without_stop(
    visit: Visit, status: StopStatus, scope: str, epoch: int
) -> tuple[StopBacklog | AndonError, list[StopInForce]]:
    """How a stop's jobs stand without it, and the other stops that hold any of its work."""
    backlog = await visit.site.optional(backlogs.of_stop(epoch))
    counted = None if isinstance(backlog, AndonError) else backlog
    return backlog, backlogs.other_stops(status, scope, epoch, counted)


def _timeline(receipt: Receipt) -> list[TimelineEntry]:
    events = [
        TimelineEntry(
            receipt.recorded_at, "held", "Recorded", f"asked for by {receipt.who}", stage=True
        )
    ]
    for each in receipt.executors:
        heard, ended = each.acknowledged_at, each.stopped_at
        # One report can say both. Its two times are then microseconds apart.
        if heard and (not ended or (ended - heard).total_seconds() > 0.001):
            events.append(TimelineEntry(heard, "warn", each.name, "acknowledged"))
        if ended:
            events.append(TimelineEntry(ended, "good", each.name, "has none of the work left"))
        if each.outcome is Outcome.EXPIRED and each.expired_at:
            events.append(
                TimelineEntry(each.expired_at, "bad", each.name, "fell silent; its lease ran out")
            )
    stages = (
        (receipt.sealed_at, "held", "Sealed", "nothing new can start"),
        (receipt.presumed_at, "warn", "Presumed", "not every executor reported"),
        (receipt.quiet_at, "good" if receipt.known else "warn", "Quiet", "all of the work is gone"),
        (receipt.lifted_at, "off", "Lifted", "this stop holds nothing back any more"),
    )
    events += [TimelineEntry(at, tone, name, text, True) for at, tone, name, text in stages if at]
    return sorted(events, key=lambda event: event.at)


async def preview_resume(visit: Visit) -> Response:
    epoch, status = visit.number("epoch"), await visit.site.stops(stop_status.read())
    if not (stop := next((each for each in status.stops if each.epoch == epoch), None)):
        return visit.redirect(f"/stops/{epoch}")
    backlog, others = await _without_stop(visit, status, stop.scope, epoch)
    stopped = {each.scope for each in others}
    freed = [
        each
        for each in carrying(status, stop.scope)
        if not each.silent and stopped.isdisjoint([scopes.ALL, *each.scopes])
    ]
    return visit.page("resume.html", stop=stop, others=others, executors=freed, backlog=backlog)


async def resume(visit: Visit) -> Response:
    site, epoch = visit.site, visit.number("epoch")
    given = (visit["scope"], epoch, visit["reason"], visit.visitor.name)
    requeued = None
    if visit["requeue"]:
        # None, not 0: a double click's first request may have done it.
        requeued = len(await site.jobs(manage.resume_and_requeue(*given))) or None
    await site.urgent(commands.resume(*given))
    # An observer that is still at work needs one more look to see it.
    await site.observers.receipt(epoch, wait=1)
    return visit.redirect(f"/stops/{epoch}", requeued=requeued)


async def log(visit: Visit) -> Response:
    cursor = visit.optional_number("before")
    entries = await visit.site.stops(commands.log(visit["scope"] or None, LOG_PAGE, cursor))
    older = entries[-1].epoch if len(entries) == LOG_PAGE else None
    return visit.page("log.html", entries=entries, older=older)
