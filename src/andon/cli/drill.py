"""`andon drill`: test the stop without stopping any work."""

import contextlib
import secrets
import signal

import msgspec
import typer

from andon.cli import common, receipts
from andon.cli.stop import Timeout, follow
from andon.db.database import Database
from andon.db.durations import seconds
from andon.db.functions import may_call
from andon.db.ops import Query
from andon.errors import AndonError, SetupError
from andon.stop import commands
from andon.stop.receipt import Receipt, ReceiptState

MAY_LIFT = f"SELECT {may_call('resume')}"


def drill(
    timeout: Timeout = f"{commands.DEFAULT_TIMEOUT:g}",
    db: common.Db = None,
    json: common.Json = False,
) -> None:
    """Stop and lift a scope that no work carries, and time each executor's answer.

    Exit 0: every executor answered. 1: one did not, or there are none.
    """
    wait, scope = seconds(timeout, "--timeout"), f"drill:{secrets.token_hex(6)}"
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with contextlib.closing(Database(db)) as database:
        if not database.urgent.fetch(Query(MAY_LIFT))[0][0]:
            raise SetupError(
                "this role could not lift the drill's stop. As the schema's owner, run "
                "`andon grant ROLE --as operator`."
            )
        try:
            epoch = _record(database, scope)
            found = follow(database, epoch, wait, None, live=not json)
        finally:
            _lift(database, scope)
    passed = found.state is ReceiptState.QUIET and bool(found.executors)
    if json:
        common.print_json(_timed(found) | {"passed": passed})
    else:
        common.say("\n\n".join(filter(None, (receipts.heading(found), receipts.executors(found)))))
        common.say(f"\n{receipts.verdict(found)}")
        common.say(f"The drill {'passed' if passed else 'FAILED'}. Its stop is lifted.")
    raise typer.Exit(0 if passed else common.FINDING)


def _record(database: Database, scope: str) -> int:
    return database.urgent.run(commands.record(scope, "drill", scope, None))


def _lift(database: Database, scope: str) -> None:
    try:
        # The key finds the stop, even if an interruption came before its epoch was known.
        database.urgent.run(commands.resume(scope, _record(database, scope), "drill", None))
    except AndonError:
        common.warn(f"The drill's stop holds no work back, but is left: andon resume {scope}")
        raise


def _timed(found: Receipt) -> dict[str, object]:
    executors = [
        msgspec.structs.asdict(each)
        | {"seconds": each.stopped_at and (each.stopped_at - found.recorded_at).total_seconds()}
        for each in found.executors
    ]
    return msgspec.structs.asdict(found) | {"executors": executors}
