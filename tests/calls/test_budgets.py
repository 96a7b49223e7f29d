import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal

import psycopg
import pytest

import andon
from tests.calls.helpers import ask, balance, model, tool, used
from tests.support import sql, until

CENT = Decimal("0.01")


def count_until_refused(call, most=1000):
    for made in range(most):
        try:
            call()
        except andon.OverBudget:
            return made
    pytest.fail("nothing was refused")


def test_money_is_spent_to_the_last_cent_and_the_refusal_says_what_to_do(app):
    app.budget("tenant:acme", usd="$0.05", per="month")
    assert count_until_refused(lambda: ask(app, "tenant:acme")) == 5
    with pytest.raises(andon.OverBudget) as refused, tool(app, "email", "tenant:acme"):
        pytest.fail("it began")
    assert isinstance(refused.value, andon.Stopped)
    assert (refused.value.scope, refused.value.reason) == ("tenant:acme", "spent")
    for part in (
        "$0.05 of $0.05 used",
        "it turns at",
        "andon budget tenant:acme --usd 0.1 --per month",
    ):
        assert part in str(refused.value)
    ask(app, "tenant:other")
    assert app.usage("tenant:acme").usd == 5 * CENT


@pytest.mark.parametrize("isolation", ["read committed", "repeatable read", "serializable"])
def test_callers_on_many_connections_never_pass_a_budget_and_use_all_of_it(
    url, admin_url, isolation
):
    name = sql(url, "SELECT current_database()")[0][0]
    sql(admin_url, f"ALTER DATABASE {name} SET default_transaction_isolation = '{isolation}'")
    with andon.App(url) as operator:
        operator.budget("tenant:*", usd="0.40", per="month")
        operator.budget("agent:aria", calls=25, per="month")

        def caller(scope):
            with andon.App(url) as app:
                return count_until_refused(lambda: ask(app, scope, cap=1000))

        with ThreadPoolExecutor(8) as pool:
            made = list(pool.map(caller, ["tenant:acme", "agent:aria"] * 4))
        assert (sum(made[::2]), sum(made[1::2])) == (40, 25)
        after = balance(operator, "tenant:acme")
        assert (after.used, after.held) == (40 * CENT, 0)


def test_a_batch_of_concurrent_calls_passes_money_by_at_most_one_call(app):
    app.budget("all", usd="0.995", per="month")

    async def caller():
        made = 0
        with suppress(andon.OverBudget):
            while True:
                async with model(app, cap=750) as block:
                    await asyncio.sleep(0.001)
                    block.call.usage = used(1000, 750)
                made += 1
        return made

    async def main():
        return sum(await asyncio.gather(*(caller() for _ in range(150))))

    assert asyncio.run(main()) == 100
    assert app.usage().usd == 1


def test_what_is_only_held_has_a_call_wait_and_never_refuses_it(app):
    app.budget("all", usd="0.10", per="month")
    with ThreadPoolExecutor(1) as pool:
        with model(app) as first:
            assert balance(app, "all").held == Decimal("0.0025") + Decimal("0.16384")
            second = pool.submit(ask, app, wait=0.01)
            with pytest.raises(TimeoutError):
                second.result(0.3)
            first.call.usage = used(1000, 750)
        second.result(20)
    assert balance(app, "all").used == 2 * CENT


def test_a_call_inside_another_goes_if_only_one_of_them_can_pass_the_budget(app):
    app.budget("all", usd="0.10", per="month")
    with model(app) as outer:
        # It holds $0.0928, which fits beside what is spent only once.
        small = {"name": "gpt-4.1", "cap": 11_350, "input": 1000, "output": 1000}
        ask(app, **small)
        with pytest.raises(andon.OverBudget, match=r"is made in .* lower max_tokens") as refused:
            ask(app, **small, wait=3600)
        assert refused.value.reason == "held"
        outer.call.usage = used(1000, 750)
    assert (balance(app, "all").used, balance(app, "all").held) == (2 * CENT, 0)


def test_a_call_waits_only_briefly_for_a_stream_that_its_own_thread_has_open(app):
    app.budget("all", usd="0.10", per="month")
    stream = model(app).admit()
    with pytest.raises(andon.OverBudget, match="lower max_tokens"):
        ask(app, wait=0.05)
    stream.close(None)


def test_a_call_takes_all_of_its_holds_or_none(app):
    app.budget("agent:aria", usd=5, calls=5, per="month")
    app.budget("tenant:acme", calls=0, per="month")
    ask(app, "agent:aria")
    with pytest.raises(andon.OverBudget, match="tenant:acme"):
        ask(app, "agent:aria", "tenant:acme")
    assert (balance(app, "agent:aria").held, balance(app, "agent:aria", "calls").used) == (0, 1)


def test_each_scope_of_a_kind_is_apart_and_its_own_budget_keeps_what_was_used(app):
    app.budget("Tenant:*", calls=2, per="month")
    assert count_until_refused(lambda: ask(app, "tenant:a")) == 2
    assert count_until_refused(lambda: ask(app, "tenant:b")) == 2
    app.budget("tenant:a", calls=5, per="month")
    assert count_until_refused(lambda: ask(app, "tenant:a")) == 3
    assert [(each.scope, [one.scope for one in each.balances]) for each in app.budgets()] == [
        ("tenant:*", ["tenant:b"]),
        ("tenant:a", ["tenant:a"]),
    ]
    app.budget("tenant:*", clear=True)
    ask(app, "tenant:b")


def test_calls_counts_models_except_on_a_tools_own_scope(app):
    app.budget("agent:aria", calls=2, per="month")
    app.budget("tool:research", calls=1, per="month")
    with tool(app, "research", "agent:aria"):
        ask(app)
        ask(app)
        with tool(app, "email"):
            pass
    with pytest.raises(andon.OverBudget, match="tool:research"), tool(app, "research"):
        pass
    with pytest.raises(andon.OverBudget, match="agent:aria"):
        ask(app, "agent:aria")


def test_failures_open_a_circuit(app):
    app.budget("tool:crm", failures=3, per="month")

    def fail():
        with tool(app, "crm"):
            pass
        with suppress(OSError), tool(app, "crm"):
            raise OSError

    assert count_until_refused(fail) == 3


def test_repeats_are_the_same_tool_arguments_and_result_so_polling_is_none(app):
    app.budget("agent:aria", repeats=3, per="run")

    def look(arguments, result):
        with tool(app, "search", arguments=arguments) as call:
            call.result = result

    with app.guard("agent:aria"):
        for progress in range(10):
            look({"job": 7}, progress)
        assert (
            count_until_refused(lambda: (look({"a": 1, "b": 2}, "x"), look({"b": 2, "a": 1}, "x")))
            == 1
        )
        look({"a": 2}, "x")
    with app.guard("agent:aria"):
        assert count_until_refused(lambda: look({"a": 1, "b": 2}, "x")) == 3


def test_outside_jobs_a_run_is_the_outermost_guard(app):
    app.budget("agent:aria", calls=3, per="run")

    def sub_agent():
        with app.guard("agent:aria"), tool(app, "delegate"):
            ask(app)

    for _ in range(2):
        with app.guard():
            assert count_until_refused(sub_agent) == 3


def test_a_hold_belongs_to_the_window_that_it_began_in(app, url):
    app.budget("all", usd=1, per="1s")
    with model(app, name="gpt-4o-2024-08-06") as block:
        ((first,),) = sql(url, "SELECT ends_at FROM andon.accounts")
        until(lambda: datetime.now(UTC) > first)
        contextvars.Context().run(ask, app, output=1750)
        block.call.usage = used(1000, 750)
    assert sql(url, "SELECT used, held FROM andon.accounts ORDER BY ends_at") == [
        (CENT, 0),
        (2 * CENT, 0),
    ]


@pytest.mark.parametrize(
    ("per", "zone", "moment", "turns"),
    [
        ("day", "UTC", "2030-03-10 12:00Z", "2030-03-11 00:00Z"),
        ("day", "America/New_York", "2030-03-10 05:00Z", "2030-03-11 04:00Z"),
        ("day", "America/New_York", "2030-03-10 04:59Z", "2030-03-10 05:00Z"),
        ("hour", "Asia/Kolkata", "2030-03-10 12:00Z", "2030-03-10 12:30Z"),
        ("hour", "America/New_York", "2030-11-03 05:30Z", "2030-11-03 06:00Z"),
        ("week", "Europe/Berlin", "2030-03-10 12:00Z", "2030-03-10 23:00Z"),
        ("month", "Asia/Tokyo", "2030-02-28 14:59Z", "2030-02-28 15:00Z"),
        ("900s", "UTC", "2030-03-10 12:07Z", "2030-03-10 12:15Z"),
    ],
)
def test_windows_are_fixed_and_turn_by_the_local_clock(server, _template, per, zone, moment, turns):
    query = f"SELECT ends_at FROM andon._window('{per}', '{zone}', '{moment}')"
    assert sql(server.url(_template), query) == [(datetime.fromisoformat(turns),)]


def test_then_stop_makes_a_real_stop_that_no_turn_lifts(app, url):
    app.budget("agent:aria", calls=0, per="1s", then="stop")
    with pytest.raises(andon.OverBudget) as refused:
        ask(app, "agent:aria")
    (stop,) = app.status().stops
    assert (stop.scope, stop.who) == ("agent:aria", "budget")
    assert "0 calls per 1s is spent" in stop.reason
    assert sql(url, "SELECT known FROM andon.stops") == [(True,)]
    assert app.receipt(stop.epoch, timeout=20).state == "quiet"
    app.budget("agent:aria", calls=5, per="1s", then="stop")
    with pytest.raises(andon.Stopped) as refused:
        ask(app, "agent:aria")
    assert refused.value.epoch == stop.epoch
    app.resume("agent:aria", stop.epoch)
    ask(app, "agent:aria")


def test_then_stop_needs_no_further_call_and_stops_once(app):
    app.budget("agent:aria", usd=1, per="month", then="stop")
    with app.guard("agent:aria") as permit:
        permit.spend(usd=1)
    (stop,) = until(lambda: app.status().stops)
    app.resume("agent:aria", stop.epoch)
    with pytest.raises(andon.OverBudget):
        ask(app, "agent:aria")
    assert app.status().stops == []


def test_80_percent_and_all_of_it_each_alert_once_and_raising_it_clears_that(app, url, alerts):
    app.budget("agent:aria", calls=5, per="month")
    for _ in range(4):
        ask(app, "agent:aria")
    until(lambda: alerts)
    with andon.App(url, on_alert=alerts.append) as other:
        assert count_until_refused(lambda: ask(other, "agent:aria")) == 1
        until(lambda: len(alerts) == 2)
        assert [alert.kind for alert in alerts] == ["budget_low", "budget_spent"]
        assert "5 of 5 used" in alerts[1].cause
        assert alerts[1].fix == "andon budget agent:aria --calls 10 --per month"
        app.budget("agent:aria", calls=100, per="month")
        until(lambda: any(each.resolved and each.kind == "budget_spent" for each in alerts))
    assert sum(not alert.resolved for alert in alerts) == 2


def test_a_model_with_no_price_is_refused_under_money_until_it_has_one(app, url):
    ask(app, "agent:aria", name="our-llama")
    assert (app.usage().calls, app.usage().unpriced) == (1, 1)
    app.budget("agent:aria", usd=1, per="month")
    with pytest.raises(andon.OverBudget, match="andon price our-llama --input") as refused:
        ask(app, "agent:aria", name="Our-Llama")
    assert refused.value.reason == "unpriced"
    with pytest.raises(andon.OverBudget, match="cannot meter"):
        ask(app, "agent:aria", metered=False)
    sql(url, "SELECT andon.set_price('OUR-LLAMA', 1, 4)")
    ask(app, "agent:aria", name="Our-Llama")
    assert balance(app, "agent:aria").used == Decimal("0.004")


def test_only_an_operator_sets_a_budget_but_anybody_may_cap_a_run_of_their_own(app, role_url):
    from andon.calls import budgets

    run = "2f0c5e1a-0000-4000-8000-000000000001"
    with andon.App(role_url("worker")) as worker:
        with pytest.raises(andon.SetupError):
            worker.budget("all", usd=1000)
        scope = worker.database.run(budgets.budget_run(run, "0.02"))
        worker.database.run(budgets.budget_run(run, 1000))
        assert count_until_refused(lambda: ask(worker, scope)) == 2


def test_threads_share_one_process_s_batches(app):
    app.budget("all", calls=60, per="month")
    start = threading.Barrier(20)

    def caller(_):
        start.wait()
        return count_until_refused(lambda: ask(app))

    with ThreadPoolExecutor(20) as pool:
        assert sum(pool.map(caller, range(20))) == 60


def test_a_capital_m_could_be_a_month_so_it_is_never_taken_for_a_minute(app, url):
    with pytest.raises(andon.UsageError, match="months or minutes"):
        app.budget("all", usd=500, per="1M")
    with pytest.raises(psycopg.Error, match="months or minutes"):
        sql(url, "SELECT andon.set_budget('all', 500, per => '1M')")


def test_a_budget_that_nothing_carries_is_logged_with_near_names(url, caplog):
    with andon.App(url, scopes=["agent:aria"]) as app:
        ask(app)
        for scope in ("agent:aria", "all", "agent:aira"):
            app.budget(scope, usd=1)
    (told,) = [each for each in caplog.records if getattr(each, "event", "") == "budget_uncarried"]
    assert 'carried "agent:aira" so far. Did you mean agent:aria?' in told.getMessage()
