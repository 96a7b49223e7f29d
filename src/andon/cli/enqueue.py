"""`andon enqueue`: jobs from the command line, or from a file."""

import difflib
import re
import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from andon.app import App
from andon.cli import common
from andon.errors import UsageError
from andon.queue import submit, words
from andon.queue.options import checked_name


def enqueue(
    task: Annotated[str, typer.Argument(metavar="TASK")],
    arguments: Annotated[
        str | None, typer.Argument(metavar="[JSON]", help="Such as '{\"ticket\": 7}'.")
    ] = None,
    file: Annotated[
        str | None,
        typer.Option("--file", "-f", metavar="FILE", help="JSON Lines, a job a line. - is stdin."),
    ] = None,
    app: Annotated[
        str | None,
        typer.Option("--app", metavar="MODULE:APP", help="Check against the task's type hints."),
    ] = None,
    queue: Annotated[str | None, typer.Option(help="Default: the task's own.")] = None,
    priority: Annotated[int | None, typer.Option(help="The higher runs first.")] = None,
    delay: Annotated[str | None, typer.Option(metavar="DURATION", help="Such as 15m.")] = None,
    run_at: Annotated[
        str | None, typer.Option(metavar="TIME", help="Such as 2030-01-31T09:00+01:00.")
    ] = None,
    unique: Annotated[
        str | None, typer.Option(metavar="KEY", help="A live job with this key is reused.")
    ] = None,
    scope: Annotated[
        list[str] | None, typer.Option("--scope", metavar="SCOPE", help="It can be repeated.")
    ] = None,
    expires: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Cancel it unless it starts within this.")
    ] = None,
    timeout: Annotated[
        str | None, typer.Option(metavar="DURATION", help="For each attempt. Default: the task's.")
    ] = None,
    db: common.Db = None,
    json: common.Json = False,
) -> None:
    """Enqueue a job, or one for each line of a file: all of them, or none."""
    name = checked_name(task, "a task's name")
    if arguments is not None and file is not None:
        raise UsageError("give the arguments as JSON or with --file, not both.")
    with _open(app, db) as opened:
        run = opened.database.run
        declared = list(opened.tasks) if app else run(submit.declared_names())
        near = difflib.get_close_matches(name.lower(), declared, 1)
        hint = f' Did you mean "{near[0]}"?' if near else ""
        if app and name not in declared:
            raise UsageError(f'{app} has no task "{name}".{hint}')
        using: dict[str, Any] = {
            "delay": delay,
            "run_at": None if run_at is None else _time(run_at),
            "priority": priority,
            "queue": queue,
            "unique": unique,
            "scopes": common.repeated("--scope", scope) or None,
            "expires": expires,
            "timeout": timeout,
        }
        if app:
            known = opened.tasks[name]
            options, signature = known.using(**using).options, known.signature
        else:
            options, signature = run(submit.declared_task(name)).options(**using), None
        checks = (signature, options.templates)
        if file is None:
            given = "{}" if arguments is None else arguments
            lines = [submit.read_arguments(given, "the input", *checks)]
        else:
            lines = submit.read_lines(_read(file), "stdin" if file == "-" else file, *checks)
        ids = run(submit.submit(name, lines, options))
    if declared and name not in declared:
        common.warn(f'warning: no worker has declared task "{name}".{hint}')
    if json:
        common.print_json({"id": ids[0], "ids": ids} if file is None else {"ids": ids})
    elif len(ids) == 1:
        common.say(f"enqueued job {ids[0]}")
    else:
        span = f", from {ids[0]} to {ids[-1]}" if ids else ""
        common.say(f"enqueued {words.count(len(ids), 'job')}{span}")


def _open(reference: str | None, db: str | None) -> App:
    if reference is None:
        return App(db)
    from andon.worker.load import load_app

    app: App = load_app(reference)
    if db:
        app.database.take_option(db)
    return app


def _read(file: str) -> bytes:
    try:
        return sys.stdin.buffer.read() if file == "-" else Path(file).expanduser().read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}.") from None


def _time(text: str) -> datetime:
    try:
        at = datetime.fromisoformat(re.sub(r"\s*(UTC|GMT)$", "Z", text.strip().upper()))
    except ValueError:
        raise UsageError(
            f"--run-at takes a time such as 2030-01-31T09:00Z, not {text!r}."
        ) from None
    if at.utcoffset() is None:
        raise UsageError(f"{text!r} has no time zone. End it with Z or an offset such as +01:00.")
    return at
