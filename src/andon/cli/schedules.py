"""`andon schedules`: listing and removing schedules."""

from typing import Annotated

import typer

from andon.app import App
from andon.cli import common
from andon.cli.job_output import as_text, print_exactly
from andon.cli.jobs import Scope, Task
from andon.errors import NotFound, UsageError
from andon.queue import words
from andon.queue.schedules import Schedule


def schedules(
    task: Task = None,
    scope: Scope = None,
    remove: Annotated[
        str | None, typer.Option(metavar="NAME", help="Remove this schedule. Its jobs stay.")
    ] = None,
    db: common.Db = None,
    json: common.Json = False,
) -> None:
    """List the schedules, with their next ticks."""
    if remove is not None and (task, scope) != (None, None):
        raise UsageError("--remove takes a schedule's name, and no filter.")
    with App(db) as app:
        if remove is None:
            return _show(app.schedules(task=task, scope=scope), json)
        if not app.unschedule(remove):
            raise NotFound(f'there is no schedule "{remove}". `andon schedules` lists them.')
    return common.print_json({"removed": remove}) if json else common.say(f"removed {remove}")


def _show(found: list[Schedule], json: bool) -> None:
    if json:
        return print_exactly({"schedules": found})
    rows = (
        (
            *(each.name, each.task, each.cron, each.timezone),
            words.moment(each.next_at) if each.next_at else "no running worker has it",
            *(each.last_job, ",".join(each.scopes)),
            "(in code)" if each.in_code else as_text(each.arguments),
        )
        for each in found
    )
    header = ("name", "task", "cron", "time zone", "next", "last job", "scopes", "arguments")
    return common.say(common.table(header, rows) if found else "there is no schedule")
