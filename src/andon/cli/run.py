"""`andon run`."""

import logging
from typing import Annotated

import typer

from andon.cli import common
from andon.cli.common import warn
from andon.db.money import dollars
from andon.db.url import resolve
from andon.observe import log
from andon.stop import scopes
from andon.stop.lease import DEFAULT_LEASE, Identity


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    scope: Annotated[
        list[str] | None, typer.Option(metavar="S", help="A scope that stops it. Repeat for more.")
    ] = None,
    meter: Annotated[
        bool,
        typer.Option("--meter", help="Put its model requests under stops, limits and budgets."),
    ] = False,
    budget: Annotated[
        str | None,
        typer.Option(metavar="USD", help="End it when it has spent this. Implies --meter."),
    ] = None,
    name: Annotated[str | None, typer.Option(metavar="N", help="Its name on receipts.")] = None,
    lease: Annotated[
        str, typer.Option(metavar="SECONDS", help="How long it may run when cut off.")
    ] = f"{DEFAULT_LEASE:g}",
    wait: Annotated[
        bool, typer.Option("--wait", help="When stopped, wait for a resume and start again.")
    ] = False,
    http: common.Http = None,
    db: common.Db = None,
) -> None:
    """Run any program under the stop. Exits with the program's code, or 77 if it was stopped."""
    from andon.run.launch import Launch

    log.configure(level=logging.WARNING)
    # The stream is the program's. A failed renewal is worth a line only once it costs the grant.
    log.logger.addFilter(lambda record: getattr(record, "event", "") != "renewal_failed")
    identity = Identity.here("run", name, scopes.scopes(common.repeated("--scope", scope)), lease)
    usd = None if budget is None else dollars(budget, "--budget")
    launch = Launch(resolve(db), identity, command, _say, meter=meter, budget=usd)
    raise typer.Exit(launch.run(wait, http))


def _say(text: str) -> None:
    warn(f"andon: {text}")


# What follows the program's name is the program's, with or without "--".
run.context_settings = {"allow_interspersed_args": False}  # type: ignore[attr-defined]
