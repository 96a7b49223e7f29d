"""`andon stop` and `andon receipt`. Somebody is waiting for these, so they import little."""

import argparse
import contextlib
import sys
from typing import Annotated

import msgspec
import typer

from andon.cli import common, receipts
from andon.cli.common import warn
from andon.db.database import Database
from andon.db.durations import seconds
from andon.db.ops import Op
from andon.errors import AndonError, DatabaseError, NotFound
from andon.stop import commands
from andon.stop.commands import MAX_EPOCH
from andon.stop.receipt import Receipt, ReceiptState

Scope = Annotated[str, typer.Argument(metavar="SCOPE", help="Such as agent:aria, or all.")]
Reason = Annotated[str, typer.Option(metavar="TEXT", help="Why, for the log.")]
Timeout = Annotated[str, typer.Option(metavar="SECONDS", help="How long to wait for the receipt.")]


def stop(
    scope: Scope,
    reason: Reason = "",
    key: Annotated[
        str | None, typer.Option(metavar="K", help="The same key is the same stop.")
    ] = None,
    timeout: Timeout = f"{commands.DEFAULT_TIMEOUT:g}",
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Return once it is recorded.")] = False,
    db: common.Db = None,
    json: common.Json = False,
) -> None:
    """Stop all work that carries a scope, and show the receipt filling in.

    Exit 0: quiet. 3: in force, but not confirmed, or nothing known carries the scope.
    """
    wait = seconds(timeout, "--timeout")
    with contextlib.closing(Database(db)) as database:
        try:
            epoch = database.urgent.run(commands.record(scope, reason, key, None))
        except DatabaseError as error:
            raise AndonError(f"the stop is NOT confirmed as recorded: {error}") from None
        try:
            found = follow(database, epoch, 0 if no_wait else wait, live=not json)
        except NotFound:
            raise
        except (AndonError, KeyboardInterrupt) as error:
            why = f" ({error})" if str(error) else ""
            warn(f"Stop {epoch} is recorded, but not confirmed{why}.")
            warn(f"See how it stands: andon receipt {epoch}")
            sys.exit(common.UNCONFIRMED)
    if json:
        common.print_json(found)
    else:
        common.say(receipts.render(found))
    sys.exit(_exit_code(found, recorded_is_enough=no_wait))


def stop_at_once(arguments: list[str]) -> None:
    """Run a well-formed `andon stop` without Typer's parser, whose imports would double its time.

    It returns only if the arguments need Typer's help or error message.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("scope", nargs="?")
    for name in ("--reason", "--key", "--timeout", "--db"):
        parser.add_argument(name, default=argparse.SUPPRESS)
    for name in ("--no-wait", "--json"):
        parser.add_argument(name, action="store_true")
    try:
        options, unknown = parser.parse_known_args(arguments)
    except argparse.ArgumentError:
        return
    if options.scope and not unknown:
        try:
            stop(**vars(options))
        except AndonError as error:
            common.fail(error)


def receipt(
    epoch: Annotated[int, typer.Argument(metavar="EPOCH", min=0, max=MAX_EPOCH, help="The stop.")],
    actions: Annotated[
        bool, typer.Option("--actions", help="Also list the recorded actions around the stop.")
    ] = False,
    timeout: Annotated[
        str | None, typer.Option(metavar="SECONDS", help="Wait this long for it to be final.")
    ] = None,
    db: common.Db = None,
    json: common.Json = False,
) -> None:
    """Show who has stopped, and how that is known. Finding out can take one lease.

    Exit 0: quiet. 1: lifted. 3: in force, but not confirmed.
    """
    wait = None if timeout is None else seconds(timeout, "--timeout")
    with contextlib.closing(Database(db)) as database:
        found = follow(database, epoch, wait, live=not json)
        around = database.urgent.run(commands.actions(epoch)) if actions else None
    if json:
        common.print_json(msgspec.structs.asdict(found) | ({"actions": around} if actions else {}))
    else:
        common.say(receipts.render(found))
        if around is not None:
            common.say("\n" + receipts.render_actions(found, around))
    sys.exit(_exit_code(found))


def _near_names(scope: str) -> Op[list[str] | None]:
    from andon.queue.manage import near_names

    return near_names(scope)


def follow(
    database: Database,
    epoch: int,
    timeout: float | None,
    near_names: commands.NearNames | None = _near_names,
    *,
    live: bool,
) -> Receipt:
    """At a terminal, show the receipt while it fills in, and then make way for the final one."""
    with contextlib.ExitStack() as stack:
        show = None
        if live and timeout != 0 and sys.stdout.isatty():
            show = stack.enter_context(receipts.live())
        return database.urgent.run(
            commands.follow(database.address, epoch, timeout, near_names, show)
        )


def _exit_code(found: Receipt, recorded_is_enough: bool = False) -> int:
    if found.state is ReceiptState.LIFTED:
        return common.FINDING
    confirmed = recorded_is_enough or found.state is ReceiptState.QUIET
    return 0 if confirmed and found.known else common.UNCONFIRMED
