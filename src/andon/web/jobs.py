"""Jobs and approvals."""

from starlette.responses import Response

from andon.errors import UsageError
from andon.queue import job as records
from andon.queue import manage, search, why
from andon.queue.job import JobState
from andon.web.site import Visit

PAGE = 50
TEXT_FILTERS = ("search", "state", "task", "queue", "scope")


async def listing(visit: Visit) -> Response:
    # `#12` is a job. A bare number may just as well be a ticket in some job's arguments.
    number = visit["search"].removeprefix("#")
    id = int(number) if number.isdecimal() and len(number) < 19 else None
    if id is not None and visit["search"].startswith("#"):
        return visit.redirect(f"/jobs/{id}")
    given = {name: visit[name] for name in TEXT_FILTERS if visit[name]}
    filters = search.Filters(**given, parent=visit.optional_number("parent"))  # type: ignore[typeddict-item]
    found = await visit.site.jobs(search.look(filters, visit.optional_number("before"), PAGE))
    ids = found.ids if id is None or visit["before"] else [*found.ids, id]
    jobs = await visit.site.jobs(search.summarize(ids))
    jobs.sort(key=lambda job: job.id != id)
    return visit.page(
        "jobs.html",
        jobs=jobs,
        before=found.before,
        full=len(found.ids) == PAGE,
        filters=given | {"parent": visit["parent"]},
        states=list(JobState),
    )


async def show(visit: Visit) -> Response:
    id = records.job_id(visit.number("job"))
    job = await visit.site.jobs(records.read(id))
    reason = await visit.site.jobs(why.explain(id))
    return visit.page("job.html", job=job, why=reason, faulty=reason.reason in why.FAULTS)


async def retry(visit: Visit) -> Response:
    id = visit.number("job")
    if not await visit.site.jobs(search.change("retry", [id])):
        raise UsageError(
            f"job {id} was not retried: it is done, under way, or a live job has its unique key."
        )
    return visit.redirect(f"/jobs/{id}")


async def cancel(visit: Visit) -> Response:
    id = visit.number("job")
    await visit.site.jobs(search.change("cancel", [id]))
    return visit.redirect(f"/jobs/{id}")


async def answer(visit: Visit) -> Response:
    """The digest binds it to the details that the page showed."""
    id, name, reason = visit.number("job"), visit["name"] or None, visit["reason"] or None
    if visit["answer"] not in ("approve", "deny") or not visit["digest"]:
        raise UsageError("an answer is approve or deny, with the digest of the details.")
    approved, who = visit["answer"] == "approve", visit.visitor.name
    await visit.site.jobs(manage.approve(id, approved, name, visit["digest"], reason, who))
    return visit.redirect(f"/jobs/{id}")


async def approvals(visit: Visit) -> Response:
    pending = await visit.site.jobs(manage.pending_approvals(None, PAGE))
    jobs = await visit.site.jobs(search.summarize([each.job for each in pending]))
    tasks = {job.id: job.task for job in jobs}
    return visit.page("approvals.html", pending=pending, tasks=tasks, full=len(pending) == PAGE)
