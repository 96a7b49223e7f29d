"""`andon signal` and `andon approve`: answering jobs that wait."""

import sys
from typing import Annotated

import typer

from andon.app import App
from andon.cli import common
from andon.cli.job_output import as_text, print_exactly
from andon.cli.jobs import Id
from andon.db.names import fold
from andon.errors import NotFound, UsageError
from andon.queue import manage, submit, words
from andon.queue.job import Approval, job_id

LISTED = 1000


def signal(
    job: Id,
    name: Annotated[str, typer.Argument(metavar="NAME")],
    payload: Annotated[
        str, typer.Argument(metavar="[JSON]", help="What job.wait_for(NAME) returns.")
    ] = "null",
    db: common.Db = None,
    json: common.Json = False,
) -> None:
    """Send a job a signal. It is kept until the job waits for it."""
    value = submit.read_value(payload, "the payload")
    with App(db) as app:
        app.signal(job, name, value)
    if json:
        common.print_json({"job": job, "name": fold(name)})
    else:
        common.say(f'sent signal "{fold(name)}" to job {job}')


def approve(
    job: Annotated[int | None, typer.Argument(metavar="[JOB]")] = None,
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="If the job has several pending.")
    ] = None,
    deny: Annotated[bool, typer.Option("--deny", help="Answer no.")] = False,
    digest: Annotated[
        str | None,
        typer.Option("--digest", metavar="D", help="Answer only if the details are still those."),
    ] = None,
    reason: Annotated[str | None, typer.Option(metavar="TEXT")] = None,
    db: common.Db = None,
    json: common.Json = False,
) -> None:
    """Answer a job's request for approval. With no job, list those that are pending."""
    with App(db) as app:
        if job is None:
            if deny or digest is not None or reason is not None:
                raise UsageError("name the job to answer. `andon approve` alone lists them.")
            return _list(app.database.run(manage.pending_approvals(None, LISTED)), json)
        if digest is None and not json and sys.stdin.isatty():
            asked = _ask(app, job_id(job), name, "Deny" if deny else "Approve")
            name, digest = asked.name, asked.digest
        answer = app.approve(job, name, approved=not deny, digest=digest, reason=reason)
    if json:
        return print_exactly(answer)
    verb = "denied" if deny else "approved"
    return common.say(f'{verb} "{answer.name}" of job {job}: {as_text(answer.details)}')


def _list(pending: list[Approval], json: bool) -> None:
    if json:
        print_exactly({"approvals": pending})
    elif not pending:
        common.say("no approval is pending")
    else:
        rows = (
            (
                a.job,
                a.name,
                a.digest,
                a.expires_at and words.moment(a.expires_at),
                as_text(a.details),
            )
            for a in pending
        )
        common.say(common.table(("job", "name", "digest", "expires", "details"), rows))
        if len(pending) == LISTED:
            common.say(f"These are the oldest {LISTED:,}.")


def _ask(app: App, job: int, name: str | None, verb: str) -> Approval:
    pending = app.database.run(manage.pending_approvals(job))
    pending = [each for each in pending if name is None or each.name == fold(name)]
    if not pending:
        raise NotFound(f"job {job} has no such approval pending. See `andon why {job}`.")
    if len(pending) > 1:
        names = ", ".join(each.name for each in pending)
        raise UsageError(f"job {job} has several approvals pending. Name one: {names}.")
    common.say(
        f'job {job} asks for approval "{pending[0].name}":\n{as_text(pending[0].details, 2)}'
    )
    typer.confirm(f"{verb} exactly this?", abort=True)
    return pending[0]
