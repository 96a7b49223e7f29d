"""Budgets, as bars, and setting them."""

from starlette.responses import Response

from andon.calls import budgets
from andon.calls.balance import METERS, Balance
from andon.db.functions import as_json, call_json
from andon.db.ops import Op
from andon.errors import AndonError, UsageError
from andon.stop.scopes import ALL
from andon.web.site import Visit

MOST_SHOWN = 100
FULLEST = 5
# How many accounts of one budget are read.
MOST_READ = 1000


def near(most: int) -> Op[list[Balance]]:
    """The balances at 80% of their cap or more."""
    return call_json(list[Balance], "near_budgets", most)


async def show(visit: Visit) -> Response:
    named = [visit["scope"]] if visit["scope"] else None
    listed = await visit.site.jobs(budgets.budgets(named, fullest=0))
    # Budgets on KIND:* and on all come first, as nobody would look them up by name.
    listed.sort(key=lambda budget: not (budget.scope.endswith("*") or budget.scope == ALL))
    shown = listed[:MOST_SHOWN]
    op = call_json(
        list[tuple[bool, list[Balance]]], "fullest_balances", as_json(shown), FULLEST, MOST_READ
    )
    rows = list(zip(shown, await visit.site.jobs(op), strict=True))
    return visit.page("budgets.html", budgets=rows, more=len(listed) > MOST_SHOWN, fullest=FULLEST)


async def edit(visit: Visit) -> Response:
    return visit.page("budget_form.html", meters=METERS, error=None)


async def save(visit: Visit) -> Response:
    scope, meter = visit["scope"], visit["meter"]
    options = (visit["per"] or None, visit["timezone"] or None, visit["then"] or None)
    try:
        if meter not in METERS:
            raise UsageError(f"a budget is on one of {', '.join(METERS)}.")
        await visit.site.jobs(budgets.set_budget(scope, {meter: visit["cap"]}, *options))
    except UsageError as error:
        return visit.page("budget_form.html", 400, meters=METERS, error=str(error))
    uncarried = await visit.site.optional(budgets.uncarried(scope))
    unknown = "yes" if uncarried and not isinstance(uncarried, AndonError) else None
    return visit.redirect("/budgets", saved=budgets.budget_name(scope), unknown=unknown)
