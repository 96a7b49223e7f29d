"""`andon budget`: caps on money, calls, failures, repeats and jobs."""

import contextlib
from decimal import Decimal
from typing import Annotated

import typer

from andon.calls import budgets
from andon.calls.balance import Balance, amount, terms
from andon.calls.budgets import Budget
from andon.cli import common
from andon.db.database import Database
from andon.errors import NotFound, UsageError
from andon.queue import words


def _option(name: str, metavar: str, text: str) -> typer.models.OptionInfo:
    return typer.Option(f"--{name}", metavar=metavar, help=text)  # type: ignore[no-any-return]


def budget(
    scope: common.ScopeOrKind = None,
    usd: Annotated[str | None, _option("usd", "USD", "Dollars, at list prices.")] = None,
    calls: Annotated[
        str | None, _option("calls", "N", "Calls to models. On a tool: scope, to that tool.")
    ] = None,
    failures: Annotated[str | None, _option("failures", "N", "Calls that fail.")] = None,
    repeats: Annotated[
        str | None, _option("repeats", "N", "Uses of a tool with the same arguments and result.")
    ] = None,
    jobs: Annotated[str | None, _option("jobs", "N", "Jobs that start.")] = None,
    per: Annotated[
        str | None, _option("per", "SPAN", "run, hour, day (the default), week, month, or as 15m.")
    ] = None,
    timezone: Annotated[
        str | None, _option("timezone", "ZONE", "Whose midnight a day turns at. Default: UTC.")
    ] = None,
    then: Annotated[
        str | None, _option("then", "WHAT", "When it is spent: wait (the default), or stop.")
    ] = None,
    clear: Annotated[
        bool, typer.Option("--clear", help="Remove its budgets: all, or those with this --per.")
    ] = False,
    db: common.Db = None,
    json: common.Json = False,
) -> None:
    """Give a scope a budget, with effect at once. With no amount, show budgets and what is used."""
    caps = {"usd": usd, "calls": calls, "failures": failures, "repeats": repeats, "jobs": jobs}
    setting = any(each is not None for each in (*caps.values(), timezone, then))
    if scope is None and (setting or clear or per):
        raise UsageError("name the scope, as in `andon budget tenant:acme --usd 50 --per day`.")
    if setting and clear:
        raise UsageError("--clear removes budgets, so it takes no option but --per.")
    unknown = None
    with contextlib.closing(Database(db)) as database:
        if scope is not None and clear:
            if not database.run(budgets.clear_budget(scope, per)):
                which = "such budget" if per else "budget"
                raise NotFound(f'"{scope}" has no {which} of its own. `andon budget` lists them.')
        elif scope is not None and (setting or per):
            database.run(budgets.set_budget(scope, dict(caps), per, timezone, then))
            unknown = database.run(budgets.warn_if_uncarried(scope))
        found = database.run(budgets.budgets(None if scope is None else [scope]))
    if json:
        common.print_json({"budgets": found, "warning": unknown})
    elif found:
        rows = [row for each in found for row in _rows(each)]
        common.say(common.table(("scope", "budget", "used", "state", "turns"), rows))
    else:
        common.say("no budget is set" if scope is None else f"{scope} has no budget")
    if unknown and not json:
        common.warn(f"warning: {unknown}")


def _rows(budget: Budget) -> list[tuple[str, ...]]:
    return [_row(budget, balance) for balance in budget.balances] or [_row(budget, None)]


def _row(budget: Budget, balance: Balance | None) -> tuple[str, ...]:
    what = terms(budget.meter, budget.cap, budget.per)
    if budget.timezone != "UTC":
        what += f" in {budget.timezone}"
    if budget.then == "stop":
        what += ", then stop"
    turns = words.moment(budget.turns_at) if budget.turns_at else ""
    if balance is None:
        return budget.scope, what, amount(budget.meter, Decimal(0)), "", turns
    scope = balance.scope + (f" ({budget.scope})" if balance.scope != budget.scope else "")
    scope += f", run of job {balance.root_job}" if balance.root_job else ""
    parts = {"held": balance.held, "unknown": balance.unknown} if budget.meter == "usd" else {}
    notes = [f"{amount('usd', part)} {name}" for name, part in parts.items() if part]
    notes += [f"{amount(budget.meter, balance.extra)} more approved"] * bool(balance.extra)
    used = amount(budget.meter, balance.used) + (f" ({', '.join(notes)})" if notes else "")
    state = "spent" if balance.spent else f"{100 * balance.used // balance.allowed}%"
    return scope, what, used, state + f", {balance.waiting} waiting" * bool(balance.waiting), turns
