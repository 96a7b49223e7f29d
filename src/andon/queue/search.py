"""Finding jobs, and retrying, cancelling or deleting all that match."""

from collections.abc import Iterable
from datetime import datetime
from typing import Literal, TypedDict

import msgspec

from andon.db.durations import Duration, seconds
from andon.db.functions import as_array, as_json, call, call_json, explained, storable
from andon.db.names import fold
from andon.db.ops import Op, Query
from andon.errors import UsageError
from andon.queue import words
from andon.queue.job import JobState, job_id
from andon.queue.options import checked_name, queue_name, whole_number
from andon.stop import scopes

# Of the jobs that one statement changes, so that none holds its locks for long.
BATCH = 5000
# Of the ids that one look returns.
PAGE = 50_000

LIVE = (JobState.QUEUED, JobState.RUNNING, JobState.WAITING)
SPELLINGS = {"canceled": "cancelled"}

Change = Literal["retry", "cancel"]


class Filters(TypedDict, total=False):
    """None matches anything. The ages are those of a job's enqueueing."""

    state: str | Iterable[str] | None
    task: str | None
    queue: str | None
    scope: str | None
    # Words, each of which is in the task's name, arguments, scopes, unique key or latest error.
    search: str | None
    parent: int | None
    # The epoch of a stop that holds the job back, or has interrupted it.
    stop: int | None
    newer_than: Duration | None
    older_than: Duration | None


class JobSummary(msgspec.Struct, frozen=True):
    id: int
    task: str
    queue: str
    state: JobState
    attempt: int
    scopes: list[str]
    enqueued_at: datetime
    run_at: datetime | None
    finished_at: datetime | None
    waiting_for: str | None
    cancelling: bool
    # The first 200 characters of its arguments' JSON, and of its latest error.
    preview: str
    error: str | None
    # Unlike `attempt`, it does not rise when the job goes on after a wait.
    attempts: int


class Deletion(msgspec.Struct, frozen=True):
    ids: list[int]
    # Jobs that are live, or that a live job descends from or is the parent of.
    refused: list[int]


class Found(msgspec.Struct, frozen=True):
    ids: list[int]
    # Where to go on from, or None if no job is left to look at.
    before: int | None


def states(given: str | Iterable[str]) -> list[JobState]:
    """From names, or from text that lists them with commas."""
    names = fold(given if isinstance(given, str) else ",".join(given)).replace(",", " ").split()
    try:
        return [JobState(SPELLINGS.get(name, name)) for name in names or [""]]
    except ValueError:
        raise UsageError(f"a state is one of {', '.join(JobState)}, not {given!r}.") from None


def _checked(filters: Filters) -> dict[str, object]:
    """As `andon._filter`. An empty value is refused: it is an unset variable, not a wildcard."""
    wanted: dict[str, object] = {}
    for name, value in filters.items():
        match name, value:
            case _, None:
                pass
            case "state", Iterable():
                wanted["states"] = states(value)
            case "task", _:
                wanted[name] = checked_name(value, "a task's name")
            case "queue", _:
                wanted[name] = queue_name(value)
            case "scope", str():
                wanted[name] = scopes.scope(value)
            case "search", str() if value.strip():
                wanted["words"] = storable(value.strip())
            case "parent", int():
                wanted[name] = job_id(value)
            case "stop", int():
                wanted[name] = whole_number(value, "a stop's epoch", 1, 2**63 - 1)
            case "newer_than" | "older_than", _:
                wanted[name] = seconds(value, name.replace("_", " "))  # type: ignore[arg-type]
            case _:
                raise UsageError(f"jobs cannot be filtered by {name}={value!r}.")
    return wanted


def look(filters: Filters, before: int | None, most: int) -> Op[Found]:
    """One bounded look, from the newest down. It may find nothing and still have more to read."""
    wanted = as_json(_checked(filters))
    return call_json(Found, "search_jobs", wanted, before and job_id(before), most)


def is_match(filters: Filters, id: int) -> Op[bool]:
    wanted = as_json(_checked(filters) | {"id": job_id(id)})
    return bool((yield from call_json(Found, "search_jobs", wanted, None, 1)).ids)


def find(filters: Filters, limit: int | None = None, before: int | None = None) -> Op[list[int]]:
    """The ids of the newest `limit` matches, however far back they are."""
    left = 2**62 if limit is None else whole_number(limit, "a limit", 1, 2**62)
    ids: list[int] = []
    while len(ids) < left:
        found = yield from look(filters, before, min(left - len(ids), PAGE))
        ids += found.ids
        if not (before := found.before):
            break
    return ids


def summarize(ids: list[int]) -> Op[list[JobSummary]]:
    summaries: list[JobSummary] = []
    for batch in _batches(ids):
        summaries += yield from call_json(list[JobSummary], "summarize_jobs", batch)
    return summaries


def jobs(filters: Filters, limit: int | None, before: int | None) -> Op[list[JobSummary]]:
    return (yield from summarize((yield from find(filters, limit, before))))


def candidates(action: Change, filters: Filters) -> Op[list[int]]:
    """Jobs that a person stopped or cancelled are run again only if their state is named."""
    usual = LIVE if action == "cancel" else (JobState.FAILED,)
    return find(filters if filters.get("state") is not None else {**filters, "state": usual})


def change(action: Change, ids: list[int], *, dry_run: bool = False) -> Op[list[int]]:
    """The ids that it changed, or would. It works in batches."""
    sql = f"would_{action}($1::bigint[])" if dry_run else f"{action}(VARIADIC $1::bigint[])"
    changed: set[int] = set()
    # A parent that is run again before its children would replace them.
    for batch in _batches(sorted(map(job_id, ids), reverse=action == "retry")):
        changed.update((yield from explained(Query(f"SELECT andon.{sql}", [batch])))[0][0])
    return sorted(changed)


def with_live_family(ids: list[int]) -> Op[list[int]]:
    """Those of these jobs that have ended, and have descendants that a cancellation would reach."""
    ended = [job.id for job in (yield from summarize(list(map(job_id, ids)))) if job.finished_at]
    found = []
    if ended and (yield from call("would_cancel", as_array(ended))):
        for id in ended:
            if (yield from call("would_cancel", as_array([id]))):
                found.append(id)
    return found


def plan_deletion(ids: list[int]) -> Op[Deletion]:
    return call_json(Deletion, "plan_deletion", as_array(list(map(job_id, ids))))


def delete(plan: Deletion) -> Op[Deletion]:
    """Delete ended jobs, and all that is stored with them."""
    deleted: set[int] = set()
    # Descendants go first, so that what an interruption leaves can be found from the same jobs.
    for batch in _batches(plan.ids[::-1]):
        deleted.update((yield from call("delete_jobs", batch)))
    # Any that are still there were run again meanwhile.
    left = yield from summarize([id for id in plan.ids if id not in deleted])
    return Deletion(sorted(deleted), sorted(plan.refused + [job.id for job in left]))


def delete_all(ids: list[int], filters: Filters, dry_run: bool) -> Op[list[int]]:
    """`app.delete`. A refusal raises, or the data that stays would go unnoticed."""
    if unset := [name for name, value in filters.items() if value is None]:
        raise UsageError(f"{unset[0]}=None would match every job. Leave it out, or give a value.")
    if ids and filters:
        raise UsageError("give either jobs or filters, not both.")
    plan = yield from plan_deletion((yield from find(filters)) if filters else ids)
    done = plan if dry_run else (yield from delete(plan))
    if done.refused:
        verb = "would delete" if dry_run else "deleted"
        raise UsageError(
            f"{verb} {words.count(len(done.ids), 'job')}, but not {_named(done.refused)}. A live "
            "job cannot be deleted, nor can its ancestors or children. Cancel it, or let it end."
        )
    return done.ids


def _named(ids: list[int]) -> str:
    listed = ", ".join(map(str, ids[:10])) + ", …" * (len(ids) > 10)
    return f"{words.count(len(ids), 'job')} ({listed})"


def _batches(ids: list[int]) -> Iterable[str]:
    for start in range(0, len(ids), BATCH):
        yield as_array(ids[start : start + BATCH])
