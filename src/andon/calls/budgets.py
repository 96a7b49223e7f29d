"""Setting and reading budgets, and the prices that take the place of the list's."""

import contextlib
import difflib
import logging
import re
from collections.abc import Iterable
from datetime import datetime
from decimal import Decimal

import msgspec

from andon.calls.balance import METERS, Balance, terms
from andon.calls.upkeep import close_vanished
from andon.db.durations import Duration, seconds
from andon.db.functions import call, call_json, storable
from andon.db.money import Money, count, dollars
from andon.db.names import fold
from andon.db.ops import Op
from andon.errors import AndonError, UsageError
from andon.observe.log import event
from andon.queue import manage
from andon.stop import scopes

PERIODS = {
    spelling: period
    for period, spellings in {
        "run": "run",
        "total": "total",
        "hour": "hour hourly",
        "day": "day daily",
        "week": "week weekly",
        "month": "month monthly 1month 1mo",
        "60s": "minute",
        "1s": "second",
    }.items()
    for spelling in spellings.split()
}


class Budget(msgspec.Struct, frozen=True):
    """A cap on one meter of one scope, or of each scope of a kind apart."""

    scope: str
    meter: str
    per: str
    cap: Decimal
    timezone: str
    then: str
    turns_at: datetime | None
    # The fullest first. A budget on a kind, or per run, has many; an unused one has none.
    balances: list[Balance]

    def __str__(self) -> str:
        return f'{terms(self.meter, self.cap, self.per)} on "{self.scope}"'


class Price(msgspec.Struct, frozen=True):
    """In dollars for a million tokens."""

    model: str
    input: Decimal
    cached_input: Decimal
    output: Decimal


def budget_name(given: str) -> str:
    """A scope, or KIND:*."""
    if isinstance(given, str) and fold(given).endswith(":*"):
        return scopes.scope(fold(given)[:-1]) + "*"
    if isinstance(given, str) and fold(given).endswith("*"):
        raise UsageError('the only wildcard is KIND:*, as in tenant:*. All work carries "all".')
    return scopes.scope(given)


def period(per: Duration) -> str:
    if isinstance(per, str) and (known := PERIODS.get(fold(per).replace(" ", ""))):
        return known
    # Read as minutes, a month's budget could be spent 43,200 times.
    if isinstance(per, str) and re.fullmatch(r"[\s\d]+M\s*", per):
        raise UsageError(
            f"per {per!r} could be months or minutes. Write month, or minutes as in 15m."
        )
    try:
        return f"{seconds(per):.3f} seconds"
    except UsageError:
        raise UsageError(
            f"per is run, hour, day, week, month, or a length of time such as 15m, not {per!r}."
        ) from None


def set_budget(
    scope: str,
    amounts: dict[str, Money | None],
    per: Duration | None = None,
    timezone: object = None,
    then: str | None = None,
) -> Op[None]:
    caps = [
        None if (given := amounts.get(meter)) is None else _cap(meter, given) for meter in METERS
    ]
    options = (period("day" if per is None else per), _text(timezone), _text(then))
    yield from call("set_budget", budget_name(scope), *caps, *options)


def uncarried(scope: str) -> Op[str | None]:
    """If nothing is known to carry a scope, or any of a kind, a sentence that says so."""
    if (name := budget_name(scope)) == scopes.ALL:
        near = None
    elif not name.endswith("*"):
        near = yield from manage.near_names(name)
    elif (yield from call("knows_kind", name)):
        near = None
    else:
        kinds = {each.scope.partition(":")[0] + ":*" for each in (yield from manage.known_scopes())}
        near = None if name in kinds else difflib.get_close_matches(name, kinds, 3)
    if near is None:
        return None
    hint = f" Did you mean {' or '.join(near)}?" if near else ""
    return f'nothing has carried "{name}" so far.{hint}'


def warn_if_uncarried(scope: str) -> Op[str | None]:
    text = yield from uncarried(scope)
    return text and f"the budget is set, but {text}"


class TypoWarnings:
    """Logs the budgets that a program sets on scopes which nothing has carried."""

    def __init__(self) -> None:
        # Looking for near names is slow, and a program may set a budget for each new tenant.
        self._left = 20

    def check(self, scope: str) -> Op[None]:
        # The budget is set, whatever becomes of the advice.
        with contextlib.suppress(AndonError):
            if self._left > 0 and (text := (yield from warn_if_uncarried(scope))):
                self._left -= 1
                event("budget_uncarried", text, logging.WARNING, scope=budget_name(scope))


def _cap(meter: str, given: Money) -> str:
    return str(dollars(given) if meter == "usd" else count(given, meter))  # type: ignore[arg-type]


def _text(value: object) -> str | None:
    return None if value is None else storable(str(value))


def clear_budget(scope: str, per: Duration | None = None) -> Op[int]:
    named = None if per is None else period(per)
    return call("clear_budget", budget_name(scope), named)


def budget_run(run: str, usd: Money) -> Op[str]:
    """Give a program's run, by its UUID, so much in all. Returns the scope that its work must
    carry."""
    return call("budget_run", run, str(dollars(usd, "the budget")))


def budgets(of_scopes: Iterable[str] | None = None, fullest: int = 5) -> Op[list[Budget]]:
    """All budgets, or those that govern these scopes, as their own or through their kind's."""
    names = None if of_scopes is None else sorted(set(map(budget_name, of_scopes)))
    yield from close_vanished()
    return (yield from call_json(list[Budget], "read_budgets", names, fullest))


def spent_budgets() -> Op[list[Balance]]:
    """Those that hold work back now, or will at its next call."""
    return call_json(list[Balance], "spent_budgets")


def awaited_by(job: int) -> Op[list[Balance]]:
    return call_json(list[Balance], "awaited_balances", job)


def set_price(
    model: str, input: Money | None, output: Money | None, cached_input: Money | None = None
) -> Op[None]:
    """With no amounts, the model goes back to its list price."""
    given = {"input": input, "output": output, "cached input": cached_input}
    amounts = [
        None if amount is None else str(dollars(amount, f"the price of {what}"))
        for what, amount in given.items()
    ]
    yield from call("set_price", storable(model), *amounts)


def prices() -> Op[list[Price]]:
    return call_json(list[Price], "read_prices")
