"""Retrying, cancelling and deleting jobs, and saying what came of it."""

import textwrap

import typer

from andon.app import App
from andon.cli import common
from andon.cli.job_output import jobs_table
from andon.errors import NotFound
from andon.queue import search, words
from andon.queue.job import retry_from
from andon.queue.search import Change, Filters

SHOWN = 20
DONE = {"retry": "retried", "cancel": "cancelled", "delete": "deleted"}


def retry_from_step(app: App, ids: list[int], step: str, dry_run: bool, json: bool) -> None:
    forgotten = app.database.run(retry_from(ids, step, dry_run))
    if json:
        common.print_json({"ids": ids, "dry_run": dry_run, "unchanged": [], "forgotten": forgotten})
        return
    retried, forgot = ("would retry", "forget") if dry_run else ("retried", "forgot")
    common.say(f"{retried} job {ids[0]}, and {forgot} {words.count(len(forgotten), 'step')}:")
    common.say(textwrap.indent("\n".join(map(words.step_name, forgotten[:SHOWN])), "  "))
    if len(forgotten) > SHOWN:
        common.say(f"and {len(forgotten) - SHOWN:,} more")


def retry_or_cancel(
    app: App, action: Change, named: list[int], filters: Filters, dry_run: bool, json: bool
) -> None:
    run = app.database.run
    ids = named or run(search.candidates(action, filters))
    # Cancelling a job that has ended still does something if it has live descendants.
    effective = run(search.with_live_family(named)) if action == "cancel" else []
    changed = run(search.change(action, ids, dry_run=dry_run))
    left = {
        id: _why_not(app, action, id) for id in sorted(set(named).difference(changed, effective))
    }
    _report(app, action, changed, left, dry_run, json)


def delete(app: App, named: list[int], filters: Filters, dry_run: bool, json: bool) -> None:
    run = app.database.run
    plan = run(search.plan_deletion(named or run(search.find(filters))))
    done = plan if dry_run else run(search.delete(plan))
    left = dict.fromkeys(set(named).difference(done.ids), "there is no such job")
    for job in run(search.summarize(done.refused)):
        live = "its parent or a descendant is live" if job.finished_at else f"it is {job.state}"
        left[job.id] = f"{live}. Cancel that job first"
    _report(app, "delete", done.ids, dict(sorted(left.items())), dry_run, json)


def _report(
    app: App, action: str, changed: list[int], left: dict[int, str], dry_run: bool, json: bool
) -> None:
    if json:
        unchanged = [{"id": id, "reason": reason} for id, reason in left.items()]
        common.print_json({"ids": changed, "dry_run": dry_run, "unchanged": unchanged})
    else:
        verb = f"would {action}" if dry_run else DONE[action]
        common.say(f"{verb} {words.count(len(changed), 'job')}")
        if shown := app.database.run(search.summarize(changed[-SHOWN:])):
            common.say(jobs_table(shown))
            if len(changed) > SHOWN:
                common.say(f"and {len(changed) - SHOWN:,} more")
        for id, reason in list(left.items())[:SHOWN]:
            common.say(f"job {id} is unchanged: {reason}")
        if len(left) > SHOWN:
            common.say(f"and so are {len(left) - SHOWN:,} more")
    if left:
        raise typer.Exit(common.FINDING)


def _why_not(app: App, action: Change, id: int) -> str:
    try:
        job = app.job(id).record
    except NotFound:
        return "there is no such job"
    if action == "retry" and job.finished_at and job.state != "done":
        return "a live job has its unique key"
    return "it is already being cancelled" if job.cancelling else f"it is {job.state}"
