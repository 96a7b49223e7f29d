"""`andon resume`."""

import contextlib
import sys
from typing import Annotated

import typer

from andon.cli import common
from andon.cli.common import warn
from andon.cli.stop import Reason, Scope
from andon.db.database import Database
from andon.errors import Blind, DatabaseError, NotFound, UsageError
from andon.queue import backlog, manage, words
from andon.stop import commands, scopes, status
from andon.stop.status import StopInForce

SHOWN = 10


def resume(
    scope: Scope,
    epoch: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=0, max=commands.MAX_EPOCH, help="The stop. A terminal is asked."
        ),
    ] = None,
    requeue: Annotated[
        bool, typer.Option("--requeue", help="Also run the jobs that it interrupted again.")
    ] = False,
    reason: Reason = "",
    db: common.Db = None,
    json: common.Json = False,
) -> None:
    """Lift one stop, named by its epoch, so that a late resume cannot lift a newer one."""
    scope = scopes.scope(scope)
    with contextlib.closing(Database(db)) as database:
        if epoch is None:
            epoch = _ask(database, scope)
        given = (scope, epoch, reason, None)
        requeued = database.run(manage.resume_and_requeue(*given)) if requeue else []
        resumed = database.urgent.run(commands.resume(*given))
        left = _other_stops(database, scope, epoch, _backlog(database, epoch))
    if json:
        facts = {"database": database.address, "epoch": resumed, "scope": scope, "lifted": epoch}
        common.print_json(facts | {"requeued": requeued, "stops": left})
        return
    common.say(f"database  {database.address}")
    common.say(f"Stop {epoch} of {scope} is lifted, at epoch {resumed}.")
    if requeue:
        common.say(f"Stopped jobs queued again: {len(requeued)}.")
    if left:
        whole = any(stop.scope in (scope, scopes.ALL) for stop in left)
        work = "Its work" if whole else "Some of its work"
        common.say(f"\n{work} is STILL STOPPED by:\n{stops_table(left)}")


def stops_table(stops: list[StopInForce]) -> str:
    rows = [
        (stop.epoch, stop.scope, state, words.moment(stop.at), stop.who, stop.reason)
        for stop in stops
        for state in [stop.state if stop.known else "matched nothing"]
    ]
    return common.table(("epoch", "stop of", "receipt", "since", "by", "reason"), rows)


def _backlog(database: Database, epoch: int) -> backlog.StopBacklog | None:
    """Jobs that are locked or hidden must not keep a stop from being lifted."""
    try:
        return database.run(backlog.of_stop(epoch))
    except (Blind, DatabaseError) as error:
        warn(f"warning: the jobs cannot be counted now: {error}")
        return None


def _other_stops(
    database: Database, scope: str, epoch: int, jobs: backlog.StopBacklog | None
) -> list[StopInForce]:
    return backlog.other_stops(database.urgent.run(status.read()), scope, epoch, jobs)


def _preview(database: Database, scope: str, epoch: int) -> None:
    if jobs := _backlog(database, epoch):
        due, later, held = (common.figure(n, jobs.exact) for n in (jobs.due, jobs.later, jobs.held))
        warn(
            f"Backlog of stop {epoch}: {due} free to run, {later} later, {held} held by other "
            f"stops. {jobs.interrupted} interrupted, which run again only with --requeue."
        )
    if others := _other_stops(database, scope, epoch, jobs):
        epochs = ", ".join(f"{stop.epoch} of {stop.scope}" for stop in others[-SHOWN:])
        warn(f"  Still in force on its work: {epochs}{', and more' * (len(others) > SHOWN)}.")


def _ask(database: Database, scope: str) -> int:
    stops = [stop for stop in database.urgent.run(status.read()).stops if stop.scope == scope]
    if not sys.stdin.isatty():
        choices = "".join(f"\n  {commands.resume_command(scope, stop.epoch)}" for stop in stops)
        raise UsageError(
            "name the stop with --epoch, so that a newer one is not lifted by mistake."
            + (choices or f' "{scope}" has none in force.')
        )
    if not stops:
        raise NotFound(f'"{scope}" is not stopped in {database.address}. See `andon status`.')
    warn(f"database  {database.address}\n\n{stops_table(stops)}\n")
    for stop in stops[-SHOWN:]:
        _preview(database, scope, stop.epoch)
    if len(stops) == 1:
        typer.confirm(f"Lift stop {stops[0].epoch}?", abort=True, err=True)
        return stops[0].epoch
    epochs = [stop.epoch for stop in stops]
    while (chosen := typer.prompt("Lift which epoch?", type=int, err=True)) not in epochs:
        warn(f"Choose one of {', '.join(map(str, epochs))}.")
    return int(chosen)
