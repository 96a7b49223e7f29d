"""`app.status()`: the stops, executors and queues, and whatever needs a person."""

import shlex

import msgspec

from andon.calls import budgets
from andon.calls.balance import Balance
from andon.db.functions import Problem, blindness, call, call_json, setup_problems
from andon.db.ops import Op
from andon.errors import Blind, DatabaseError
from andon.observe.health import HEALTHY
from andon.queue import manage
from andon.queue.manage import QueueStatus, Unserved
from andon.queue.stall_watch import LOCK_TIMEOUT, verdict_on
from andon.stop import commands, overdue
from andon.stop import status as stop_status
from andon.stop.overdue import OpenStop
from andon.stop.status import Executor, StopInForce, StopStatus


class VacuumHolder(msgspec.Struct, frozen=True):
    """An old transaction or slot. While it lasts, dead rows pile up and claims get slower."""

    what: str
    transactions: int
    seconds: float | None
    fix: str


class Status(msgspec.Struct, frozen=True):
    database: str
    # None if the stops are hidden. The lists that are hidden are empty, and a problem says so.
    epoch: int | None
    stops: list[StopInForce]
    executors: list[Executor]
    queues: list[QueueStatus]
    problems: list[Problem]
    # It may be a backup, so it is named but is no problem.
    vacuum_holder: VacuumHolder | None = None


def problem_of(executor: Executor) -> Problem:
    what = "has died" if executor.died else f"is {executor.state.replace('_', ' ')}"
    message = f"{executor.name} {what}"
    if not executor.silent:
        return Problem(executor.state, message, executor.cause, executor.fix)
    place = f"pid {executor.pid} on {executor.host}"
    step = (
        "start it again"
        if executor.died
        else f"see whether {place} runs and can reach the database. If it is gone, start it again"
    )
    fix = f"{step}, or dismiss it: andon dismiss {shlex.quote(executor.name)}"
    return Problem(executor.state, f"{message} ({place})", executor.cause, fix)


def _problem_of_budget(balance: Balance) -> Problem:
    kind = "budget_spent" if balance.spent else "no_price"
    return Problem(kind, balance.headline(), balance.cause(), balance.fix())


def read_stops() -> Op[tuple[StopStatus, list[OpenStop], list[Problem]]]:
    """The stops and executors, and what is wrong with them. It needs none of the jobs."""
    stops = yield from stop_status.read()
    unfinished = (yield from overdue.read_open()) if stops.stops else []
    late = [stop for stop in unfinished if stop.overdue]
    places = {(each.name, each.host, each.pid) for stop in late for each in stop.laggards}
    executors = [
        msgspec.structs.replace(each, overdue=(each.name, each.host, each.pid) in places)
        for each in stops.executors
    ]
    problems = [stop.problem for stop in late]
    problems += [problem_of(each) for each in executors if each.state not in HEALTHY]
    return msgspec.structs.replace(stops, executors=executors), unfinished, problems


def _with_current_stages(stops: StopStatus, unfinished: list[OpenStop]) -> Op[StopStatus]:
    """Observe the stops that have moved on since anybody last did."""
    listed = {stop.epoch: stop for stop in stops.stops}
    for each in unfinished:
        if (stop := listed.get(each.epoch)) and stop.state is not each.receipt.state:
            receipt = yield from commands.follow("", stop.epoch, 0, _is_carried)
            listed[stop.epoch] = msgspec.structs.replace(
                stop, state=receipt.state, known=receipt.known
            )
    return msgspec.structs.replace(stops, stops=list(listed.values()))


def current_stops() -> Op[StopStatus]:
    stops, unfinished, _ = yield from read_stops()
    return (yield from _with_current_stages(stops, unfinished))


def _is_carried(scope: str) -> Op[list[str] | None]:
    """As `manage.near_names`, without the cost of the names."""
    return None if (yield from call("knows_scope", scope)) else []


def read_status(database: str) -> Op[Status]:
    stops: StopStatus | None = None
    queues: list[QueueStatus] = []
    unserved: list[Unserved] = []
    of_stops: list[Problem] = []
    spent: list[Balance] = []
    problems = yield from setup_problems()
    if any(problem.kind == "no_data" for problem in problems):
        return Status(database, None, [], [], [], problems)
    blind = yield from blindness()
    try:
        stops, unfinished, of_stops = yield from read_stops()
        queues = yield from manage.queues()
        unserved = yield from manage.unserved()
        spent = yield from budgets.spent_budgets()
        stops = yield from _with_current_stages(stops, unfinished)
    except Blind as error:
        blind = error
    except DatabaseError as error:
        if not (stops and error.sqlstate == LOCK_TIMEOUT):
            raise
        stalled = verdict_on(error)
        problems.append(Problem("stalled", "the queues cannot be read", stalled.cause, stalled.fix))
    if blind:
        problems.append(Problem("blind", "Andon cannot see its own tables", blind.cause, blind.fix))
    problems += of_stops
    problems += [Problem("no_worker", each.message, fix=each.fix) for each in unserved]
    problems += map(_problem_of_budget, spent)
    holder = yield from call_json(VacuumHolder | None, "vacuum_holder")  # type: ignore[arg-type]
    if not stops:
        return Status(database, None, [], [], queues, problems, holder)
    return Status(database, stops.epoch, stops.stops, stops.executors, queues, problems, holder)
