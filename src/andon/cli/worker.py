"""`andon worker`."""

import re
from typing import Annotated

import typer

from andon.cli.common import Db, Http, repeated
from andon.db.durations import seconds
from andon.errors import UsageError
from andon.observe import log
from andon.queue.options import queue_name, whole_number
from andon.stop import scopes
from andon.stop.lease import lease_seconds
from andon.worker.start import work
from andon.worker.supervisor.main import DEFAULT_CONCURRENCY, DEFAULT_DRAIN, Settings
from andon.worker.supervisor.maintenance import RESCUE_SECONDS

_SIZE = re.compile(r"(\d{1,15}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(?:i?b?)|(b))?")


def _size(text: str) -> int:
    """In bytes. A bare number is megabytes, and each unit is 1,024 of the one before."""
    if not (match := _SIZE.fullmatch(text.strip().lower())):
        raise UsageError(f"--max-memory is a size such as 500MB or 1.5GB, not {text!r}.")
    size = int(float(match[1]) * 1024 ** "bkmgt".index(match[2] or match[3] or "m"))
    if not 2**20 <= size < 2**44:
        raise UsageError(f"--max-memory is from 1MB to 16TB, not {text!r}. A bare number is in MB.")
    return size


def worker(
    app: Annotated[str, typer.Argument(metavar="MODULE:APP", help="Where the andon.App is.")],
    queue: Annotated[
        list[str] | None, typer.Option(help="A queue to take jobs from. Default: all of the app's.")
    ] = None,
    concurrency: Annotated[
        int, typer.Option(help="Jobs at once, over all of its processes.")
    ] = DEFAULT_CONCURRENCY,
    processes: Annotated[int, typer.Option(help="Processes that the async jobs share.")] = 1,
    scope: Annotated[
        list[str] | None, typer.Option(help="A scope for all of its work, such as zone:eu-1.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="Its name in receipts and status.")] = None,
    lease: Annotated[
        str | None,
        typer.Option(metavar="SECONDS", help="How long it may act when cut off. Default: 5."),
    ] = None,
    drain: Annotated[
        str, typer.Option(metavar="SECONDS", help="How long jobs have to finish after SIGTERM.")
    ] = f"{DEFAULT_DRAIN:g}",
    rescue_after: Annotated[
        str,
        typer.Option(metavar="SECONDS", help="When to take back the jobs of an expired worker."),
    ] = f"{RESCUE_SECONDS:g}",
    max_jobs: Annotated[
        int | None,
        typer.Option(metavar="N", help="Renew a runner after this many jobs."),
    ] = None,
    max_memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Renew a runner that outgrows it, as 1GB."),
    ] = None,
    preload: Annotated[
        bool, typer.Option("--preload", help="Fork all runners from one import, whatever it opens.")
    ] = False,
    http: Http = None,
    log_level: Annotated[str, typer.Option(help="debug, info, warning or error.")] = "info",
    json: Annotated[bool, typer.Option("--json", help="Log one JSON object a line.")] = False,
    db: Db = None,
) -> None:
    """Run an app's jobs."""
    log.configure(json, log_level)
    settings = Settings(
        reference=app,
        url=db,
        queues=[queue_name(each) for each in repeated("--queue", queue)],
        concurrency=whole_number(concurrency, "--concurrency", 1, 100_000),
        processes=whole_number(processes, "--processes", 1, 1000),
        scopes=scopes.scopes(repeated("--scope", scope)),
        name=name,
        lease=None if lease is None else lease_seconds(lease),
        drain=seconds(drain, "--drain"),
        rescue_after=seconds(rescue_after, "--rescue-after"),
        max_jobs=None if max_jobs is None else whole_number(max_jobs, "--max-jobs", 1, 10**12),
        max_memory=None if max_memory is None else _size(max_memory),
        preload=preload,
        http=http,
        json_logs=json,
        log_level=log_level,
    )
    work(settings)
