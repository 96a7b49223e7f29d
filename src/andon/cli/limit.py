"""`andon limit`: concurrency and rate limits on scopes."""

from typing import Annotated

import typer

from andon.app import App
from andon.cli import common
from andon.db.names import fold
from andon.errors import NotFound, UsageError
from andon.queue import limits


def limit(
    scope: common.ScopeOrKind = None,
    concurrency: Annotated[
        int | None, typer.Option(metavar="N", help="Jobs or calls at a time, over the fleet.")
    ] = None,
    rate: Annotated[
        str | None, typer.Option("--rate", metavar="RATE", help="Starts, as in 100/m or 5/10s.")
    ] = None,
    clear: Annotated[
        bool, typer.Option("--clear", help="Remove the numbers that are not given.")
    ] = False,
    db: common.Db = None,
    json: common.Json = False,
) -> None:
    """Limit a scope, with effect at once. With no scope, list the limits.

    A limit on a model: or tool: scope counts calls. Any other counts jobs.
    """
    numbers = concurrency is not None or rate is not None
    if scope is None and (numbers or clear):
        raise UsageError("name the scope, as in `andon limit tenant:acme --concurrency 10`.")

    def listed() -> list[limits.Limit]:
        every = app.limits()
        return [each for each in every if scope is None or each.scope == fold(scope)]

    with App(db) as app:
        if clear and not numbers and not listed():
            raise NotFound(f'"{scope}" has no limit of its own. `andon limit` lists them.')
        if scope is not None and clear:
            app.limit(scope, concurrency=concurrency, rate=rate)
        elif scope is not None and numbers:
            app.database.run(limits.adjust_limit(scope, concurrency, rate))
        found = listed()
    if json:
        common.print_json({"limits": found})
    elif found:
        rows = ((each.scope, each.concurrency, each.rate_text, each.counts) for each in found)
        common.say(common.table(("scope", "concurrency", "rate", "counts"), rows))
    else:
        common.say("no limit is set" if scope is None else f"{fold(scope)} has no limit of its own")
