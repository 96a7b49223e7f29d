"""A run's page: its tree of jobs and its timeline. And running a job again from one step."""

import contextlib
from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal

import msgspec
from starlette.responses import Response

from andon.db.functions import as_array, call_json
from andon.errors import NotFound
from andon.queue import job as records
from andon.queue.job import JobState
from andon.web.site import Visit

MOST_JOBS = 500
# Each call may cost a read from disk.
MOST_CALLS = 10_000
PAGE = 200
DEEPEST_INDENT = 8


class RunJob(msgspec.Struct, frozen=True):
    id: int
    parent: int | None
    task: str
    state: JobState
    waiting_for: str | None
    enqueued_at: datetime
    finished_at: datetime | None


class JobUsage(msgspec.Struct, frozen=True):
    """The sums of one job's own calls, over so many rows."""

    job: int
    rows: int
    calls: int
    input_tokens: int
    output_tokens: int
    usd: Decimal
    unpriced: int
    unknown_usd: Decimal


class RunTree(msgspec.Struct, frozen=True):
    root: int
    jobs: list[RunJob]
    usage: list[JobUsage]


class RunEntry(msgspec.Struct, frozen=True):
    """A call, a step, a wait, an error, or a job's beginning or end."""

    job: int
    at: datetime
    kind: str
    name: str
    state: str
    ended_at: datetime | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    usd: Decimal | None = None


async def show(visit: Visit) -> Response:
    id, only = records.job_id(visit.number("job")), visit.optional_number("only")
    until = visit.optional_time("until")
    run = await visit.site.jobs(call_json(RunTree, "read_run", id, MOST_JOBS, MOST_CALLS))
    ids = as_array([only] if only else [job.id for job in run.jobs])
    op = call_json(list[RunEntry], "read_timeline", ids, until, PAGE + 1)
    entries = await visit.site.jobs(op)
    all_jobs = len(run.jobs) <= MOST_JOBS
    return visit.page(
        "run.html",
        run=run,
        tree=list(_depth_first(run.jobs)),
        jobs={job.id: job for job in run.jobs},
        usage={each.job: each for each in run.usage},
        all_jobs=all_jobs,
        all_calls=all_jobs and sum(each.rows for each in run.usage) < MOST_CALLS,
        only=only,
        entries=entries[:PAGE],
        earlier=entries[PAGE].at if entries[PAGE:] else None,
    )


def _depth_first(jobs: list[RunJob]) -> Iterator[tuple[int, RunJob]]:
    """Each job with its indent. One whose parent has been deleted stands at the top."""
    ids = {job.id for job in jobs}
    children: dict[int | None, list[RunJob]] = {}
    for job in reversed(jobs):
        children.setdefault(job.parent if job.parent in ids else None, []).append(job)
    stack = [(0, job) for job in children.get(None, [])]
    while stack:
        depth, job = stack.pop()
        yield min(depth, DEEPEST_INDENT), job
        stack += [(depth + 1, child) for child in children.get(job.id, [])]


async def confirm_rerun(visit: Visit) -> Response:
    id = records.job_id(visit.number("job"))
    job = await visit.site.jobs(records.read(id))
    forgotten = await visit.site.jobs(records.retry_from([id], visit["step"], dry_run=True))
    return visit.page("rerun.html", job=job, forgotten=forgotten)


async def rerun(visit: Visit) -> Response:
    """The form names the attempt that its page showed, so that sending it twice runs it once."""
    id = records.job_id(visit.number("job"))
    async with visit.site.retry_lock:
        if (await visit.site.jobs(records.read(id))).attempt != visit.optional_number("attempt"):
            return visit.redirect(f"/runs/{id}", moved_on=id)
        # The step is gone if this form has just been sent.
        with contextlib.suppress(NotFound):
            await visit.site.jobs(records.retry_from([id], visit["step"]))
    return visit.redirect(f"/runs/{id}")
