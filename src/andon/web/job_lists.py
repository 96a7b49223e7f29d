"""Lists of jobs, and retrying or cancelling all that match."""

import asyncio
import uuid
from typing import cast

from starlette.responses import Response

from andon.db.ops import Op
from andon.errors import UsageError
from andon.queue import search
from andon.queue.job import JobState
from andon.queue.search import Change, Filters
from andon.web.site import Visit

PAGE = 50
MOST_COUNTED = 10_000
SAMPLE = 10
REMEMBERED_CHANGES = 100
TEXT_FILTERS = ("search", "state", "task", "queue", "scope")
NUMBER_FILTERS = ("parent", "stop")
RETRIABLE = (JobState.FAILED, JobState.STOPPED, JobState.CANCELLED)


def _filters(visit: Visit) -> Filters:
    texts = {name: visit[name] for name in TEXT_FILTERS if visit[name]}
    numbers = {name: visit.optional_number(name) for name in NUMBER_FILTERS if visit[name]}
    return cast(Filters, texts | numbers)


def _states(action: Change, filters: Filters) -> list[JobState]:
    """As on the command line, what a person stopped or cancelled is retried only if it is named."""
    named = search.states(state) if (state := filters.get("state")) else None
    if action == "retry":
        return [each for each in named if each in RETRIABLE] if named else [JobState.FAILED]
    return [each for each in search.LIVE if not named or each in named]


async def show(visit: Visit) -> Response:
    try:
        return await _list(visit)
    except UsageError as error:
        # With the form as it was typed, so that it can be put right.
        return visit.page("jobs.html", 400, error=str(error), states=list(JobState))


async def _list(visit: Visit) -> Response:
    filters, before, site = _filters(visit), visit.optional_number("before"), visit.site
    # `#12` is a job. A bare number may just as well be a ticket in some job's arguments.
    number = visit["search"].removeprefix("#")
    id = int(number) if number.isdecimal() and len(number) < 19 and not before else 0
    if id and visit["search"].startswith("#") and len(filters) == 1:
        return visit.redirect(f"/jobs/{id}")
    found = await site.jobs(search.look(filters, before, MOST_COUNTED))
    numbered = id and await site.jobs(search.is_match({**filters, "search": None}, id))
    jobs = await site.jobs(search.summarize(found.ids[:PAGE] + [id] * numbered))
    jobs.sort(key=lambda job: job.id != id)
    more = len(found.ids) > PAGE
    return visit.page(
        "jobs.html",
        error=None,
        states=list(JobState),
        filters=filters,
        jobs=jobs,
        count=len(found.ids) + (numbered and id not in found.ids),
        whole=found.before is None,
        before=found.ids[PAGE - 1] if more else found.before,
        more=more,
        actions=[action for action in ("retry", "cancel") if _states(action, filters)],
    )


def _wanted(visit: Visit) -> tuple[Change, Filters]:
    if visit["action"] not in ("retry", "cancel"):
        raise UsageError("the action is retry or cancel.")
    action, filters = cast(Change, visit["action"]), _filters(visit)
    if not (states := _states(action, filters)):
        raise UsageError(f"there is nothing to {action} among jobs that are {filters['state']}.")
    return action, {**filters, "state": ",".join(states)}


async def confirm(visit: Visit) -> Response:
    action, filters = _wanted(visit)
    # Jobs that are enqueued from now on are spared, as nobody has seen them.
    newest = await visit.site.jobs(search.look({}, None, 1))
    before = max(newest.ids, default=0) + 1
    found = await visit.site.jobs(search.look(filters, before, MOST_COUNTED))
    return visit.page(
        "bulk.html",
        action=action,
        filters=filters,
        listed=_filters(visit),
        before=before,
        ids=found.ids,
        count=len(found.ids),
        whole=found.before is None,
        jobs=await visit.site.jobs(search.summarize(found.ids[:SAMPLE])),
        key=uuid.uuid4(),
    )


async def change(visit: Visit) -> Response:
    """It goes on if the browser gives up. The same form again only waits for the same change."""
    (action, filters), before = _wanted(visit), visit.optional_number("before")
    if not (before and visit["key"]):
        raise UsageError("a change to many jobs is made from the page that confirms it.")
    changes = visit.site.bulk_changes
    if not (task := changes.get(visit["key"])):
        for key in [key for key, each in changes.items() if each.done()][:-REMEMBERED_CHANGES]:
            del changes[key]
        work = visit.site.without_timeout(
            _change_all(action, filters, before, set(visit["ids"].split()))
        )
        changes[visit["key"]] = task = asyncio.create_task(work)
    changed, left = await asyncio.shield(task)
    outcome = {"retried" if action == "retry" else "cancelled": changed, "left": left or None}
    return visit.redirect("/jobs", **_filters(visit), **outcome)


def _change_all(
    action: Change, filters: Filters, before: int, counted: set[str]
) -> Op[tuple[int, int]]:
    """How many jobs it changed, and how many of those that matched it could not.

    If the page counted them all, jobs that have come to match since then are spared.
    """
    ids = yield from search.find(filters, None, before)
    ids = [id for id in ids if str(id) in counted] if counted else ids
    changed = yield from search.change(action, ids)
    return len(changed), len(set(ids).difference(changed))
