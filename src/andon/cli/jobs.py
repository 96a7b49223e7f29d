"""`andon jobs` and `andon why`."""

import functools
import inspect
from typing import Annotated, Any

import msgspec
import typer

from andon.app import App
from andon.cli import common, job_changes
from andon.cli.job_output import describe, jobs_table, print_exactly
from andon.cli.usage import calls_table, summary
from andon.errors import UsageError
from andon.queue import manage, search, words
from andon.queue.search import Change, Filters

jobs = typer.Typer(no_args_is_help=True, help="List, show, retry, cancel and delete jobs.")

Id = Annotated[int, typer.Argument(metavar="JOB", help="The job's id.")]
States = Annotated[
    list[str] | None,
    typer.Option(
        "--state",
        metavar="STATE",
        help="queued, running, waiting, done, failed, stopped or cancelled. It can be repeated.",
    ),
]
Task = Annotated[str | None, typer.Option("--task", metavar="TASK")]
Queue = Annotated[str | None, typer.Option("--queue", metavar="QUEUE")]
Scope = Annotated[str | None, typer.Option("--scope", metavar="SCOPE")]
Search = Annotated[
    str | None,
    typer.Option(
        "--search", metavar="TEXT", help="Words in the task, arguments, scopes, key or error."
    ),
]
Parent = Annotated[int | None, typer.Option(metavar="JOB", help="Jobs that this one enqueued.")]
Epoch = Annotated[
    int | None,
    typer.Option("--stop", metavar="EPOCH", help="Jobs that this stop holds or has interrupted."),
]
Newer = Annotated[str | None, typer.Option(metavar="DURATION", help="Enqueued within, as in 2h.")]
Older = Annotated[str | None, typer.Option(metavar="DURATION", help="Enqueued longer ago.")]
FromStep = Annotated[
    str | None,
    typer.Option("--from", metavar="STEP", help="First forget this step, and those after it."),
]


def _filters(context: typer.Context) -> Filters:
    given = {name: context.params[name] for name in Filters.__annotations__}
    return {name: value for name, value in given.items() if value not in (None, (), [])}  # type: ignore[return-value]


def _require_unit(age: str | None, what: str) -> None:
    """Read as seconds, `30` would delete nearly all history at once."""
    if age is not None and not any(map(str.isalpha, age)):
        raise UsageError(f"give {what} a unit, as in {age.strip() or 30}d.")


@jobs.command("list")
def list_jobs(
    context: typer.Context,
    state: States = None,
    task: Task = None,
    queue: Queue = None,
    scope: Scope = None,
    search: Search = None,
    parent: Parent = None,
    stop: Epoch = None,
    newer_than: Newer = None,
    older_than: Older = None,
    limit: Annotated[int, typer.Option(min=0, metavar="N", help="0 lists them all.")] = 50,
    before: Annotated[int | None, typer.Option(metavar="JOB", help="Only lower ids.")] = None,
    db: common.Db = None,
    json: common.Json = False,
) -> None:
    """List jobs, the newest first."""
    with App(db) as app:
        found = app.jobs(limit=limit or None, before=before, **_filters(context))
    more = found[-1].id if found and len(found) == limit else None
    if json:
        common.print_json({"jobs": found, "before": more})
        return
    common.say(jobs_table(found) if found else "no job matches")
    if more:
        common.say(f"\nFor older ones, add --before {more}, or --limit 0 for all.")


@jobs.command()
def show(job: Id, db: common.Db = None, json: common.Json = False) -> None:
    """Show all that is stored about a job: arguments, result, steps, calls and errors."""
    with App(db) as app:
        found = app.job(job)
        record, calls, usage = found.record, found.calls, found.usage
        attempts = sum(each.attempts for each in app.database.run(search.summarize([job])))
    if json:
        print_exactly(msgspec.structs.asdict(record) | {"calls": calls, "usage": usage})
        return
    common.say(describe(record, attempts))
    if calls:
        common.say("\n" + calls_table(calls))
    if usage.calls or usage.usd:
        common.say(f"\nwith its descendants: {summary(usage)}")


def change(
    context: typer.Context,
    ids: Annotated[list[int] | None, typer.Argument(metavar="[JOB]...")] = None,
    state: States = None,
    task: Task = None,
    queue: Queue = None,
    scope: Scope = None,
    search: Search = None,
    parent: Parent = None,
    stop: Epoch = None,
    newer_than: Newer = None,
    older_than: Older = None,
    every: Annotated[bool, typer.Option("--all", help="Go ahead with no filter.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what it would do.")] = False,
    from_step: FromStep = None,
    db: common.Db = None,
    json: common.Json = False,
) -> None:
    filters = _filters(context)
    if bool(ids) == bool(filters or every):
        raise UsageError("give either ids of jobs, or filters such as --task (or --all).")
    action: Change = "retry" if context.info_name == "retry" else "cancel"
    with App(db) as app:
        if context.info_name == "delete":
            _require_unit(older_than, "--older-than")
            job_changes.delete(app, ids or [], filters, dry_run, json)
        elif from_step is not None:
            job_changes.retry_from_step(app, ids or [], from_step, dry_run, json)
        else:
            job_changes.retry_or_cancel(app, action, ids or [], filters, dry_run, json)


@functools.wraps(change)
def end(**options: Any) -> None:
    change(**options)


# Cancelling and deleting have all of a retry's options but one.
end.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [each for each in inspect.signature(change).parameters.values() if each.name != "from_step"]
)

jobs.command(
    "retry",
    help="Run ended or delayed jobs now, with their steps kept. "
    "Filters without --state pick only failed jobs.",
)(change)
jobs.command("cancel", help="Cancel jobs, running ones too, and their descendants.")(end)
jobs.command(
    "delete", help="Delete ended jobs for good, with their descendants and all that they stored."
)(end)


@jobs.command()
def retention(
    keep: Annotated[str | None, typer.Argument(metavar="[DURATION]", help="Such as 30d.")] = None,
    db: common.Db = None,
    json: common.Json = False,
) -> None:
    """Show or set how long ended jobs are kept."""
    _require_unit(keep, "the retention")
    with App(db) as app:
        kept = app.database.run(manage.retention(keep))
    if json:
        common.print_json({"seconds": kept})
    else:
        common.say(f"ended jobs are kept for {words.span(kept)}")


def why(job: Id, db: common.Db = None, json: common.Json = False) -> None:
    """Give the one reason that a job is not running, and what to do."""
    with App(db) as app:
        answer = app.why(job)
    if json:
        common.print_json(answer)
    else:
        common.say(f"job {job}: {answer.state or 'hidden'}")
        common.say(f"why: {answer.message}" + f"\nfix: {answer.fix}" * bool(answer.fix))
    if answer.state is None:
        raise typer.Exit(common.FINDING)
