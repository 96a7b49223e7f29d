"""What is recorded of a call, whatever becomes of it, its process or its statements."""

import asyncio
import contextvars
import gc
import json
import signal
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal

import psycopg
import pytest

import andon
from andon.calls.usage import Usage
from tests.calls.helpers import ask, balance, model, tool, used
from tests.support import sql, until

CENT = Decimal("0.01")
STATES = "SELECT outcome, estimated, trim_scale(cost) FROM andon.calls ORDER BY started_at"


@pytest.fixture
def app(app):
    app.budget("all", usd=100, calls=100, per="month")
    return app


def spent(app):
    """Dollars used and held, and calls used and in flight."""
    usd, calls = balance(app, "all"), balance(app, "all", "calls")
    assert app.usage().usd == usd.used
    return usd.used, usd.held, calls.used, calls.held


def test_each_way_of_ending_is_charged_what_it_can_have_cost(app, url):
    ask(app)
    with suppress(OSError), model(app):
        raise OSError("429")
    with suppress(KeyboardInterrupt), model(app):
        raise KeyboardInterrupt
    with suppress(OSError), model(app) as block:
        block.call.usage = Usage({"output_tokens": 100}, estimated=True)
        raise OSError("cut")
    with model(app, cap=200):
        pass
    assert sql(url, STATES) == [
        ("finished", False, CENT),
        ("failed", False, 0),
        ("interrupted", True, Decimal("0.0025")),
        ("failed", True, Decimal("0.0035")),
        ("finished", True, Decimal("0.0045")),
    ]
    assert spent(app) == (Decimal("0.0205"), 0, 5, 0)


def test_an_adapter_over_a_guarded_client_counts_each_request_once(app):
    app.limit("model:gpt-4o", concurrency=1, rate="2/h")
    with model(app, "agent:aria", name="azure/gpt-4o") as outer:
        ask(app, "tenant:acme")
        outer.call.usage = used(1000, 750)
    assert spent(app) == (CENT, 0, 1, 0)
    app.limit("model:gpt-4o", concurrency=1, rate="3/h")
    with model(app, "agent:aria") as outer:
        with suppress(OSError), model(app, wait=0):
            raise OSError("the SDK will try again")
        ask(app, wait=0)
        outer.call.usage = used(1000, 750)
    assert spent(app) == (2 * CENT, 0, 3, 0)
    assert (app.usage("agent:aria").calls, app.usage("tenant:acme").usd) == (3, CENT)


def test_a_call_that_only_seemed_to_be_the_same_request_is_charged_too(app):
    with model(app) as outer:
        ask(app, input=2000, output=500)
        outer.call.usage = used(1000, 750)
    with model(app) as outer:
        ask(app, name="gpt-4o-mini", input=0, output=0)
        outer.call.usage = used(1000, 750)
    assert spent(app) == (3 * CENT, 0, 4, 0)


def test_another_process_replaces_a_call_and_inherits_its_scopes(app):
    with model(app, "tenant:acme") as outer:
        contextvars.Context().run(ask, app, replaces=outer.call.id)
        outer.call.usage = used(1000, 750)
    assert spent(app) == (CENT, 0, 1, 0)
    assert app.usage("tenant:acme").usd == CENT


def test_statements_that_are_sent_again_hold_and_charge_once(app, url):
    id = str(uuid.uuid4())
    start = {"id": id, "kind": "model", "name": "m", "scopes": ["all"], "names": [], "epoch": 0}
    start |= {"executor": "", "hold": "0.5"}
    end = {"id": id, "event": "finished", "cost": "0.25", "spent": "0.01"}

    def send(function, *items):
        return sql(url, f"SELECT andon.{function}(%s)", [json.dumps(items)])[0][0]

    assert send("begin_calls", start) == send("begin_calls", start) == [None]
    assert spent(app) == (0, Decimal("0.5"), 1, 1)
    for function, *items in [("end_calls", end, end), ("end_calls", end), ("begin_calls", start)]:
        send(function, *items)
        assert spent(app) == (Decimal("0.26"), 0, 1, 0)


def test_lost_replies_and_dropped_connections_lose_and_double_nothing(app, url, link):
    with andon.App(link.url(url)) as far, ThreadPoolExecutor(4) as pool:
        ask(far)
        link.delay(0.003)
        calls = [pool.submit(ask, far) for _ in range(39)]
        for done in range(2, 36, 4):
            until(lambda done=done: sum(call.done() for call in calls) >= done, 60)
            link.drop()
        assert [call.result() for call in calls] == [None] * 39
        until(lambda: app.usage().calls == 40)
    assert spent(app) == (40 * CENT, 0, 40, 0)


def test_a_call_that_is_cancelled_on_its_way_in_leaves_no_hold(app, url):
    ask(app)
    waiting = "SELECT FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"

    async def main():
        with psycopg.connect(url) as blocker:
            blocker.execute("SELECT andon._lock_accounts(array_agg(key)) FROM andon.accounts")
            entering = asyncio.create_task(model(app).aadmit())
            await asyncio.to_thread(until, lambda: sql(url, waiting))
            entering.cancel()
            await asyncio.wait([entering])
        await asyncio.to_thread(until, lambda: len(sql(url, STATES)) == 2)

    asyncio.run(main())
    until(lambda: balance(app, "all").held == 0)
    assert spent(app) == (CENT, 0, 1, 0)


HOLDER = """
import sys, andon
from tests.calls.helpers import model, used
with andon.App(sys.argv[1]) as app, model(app, cap=10_000) as block:
    print("in flight", flush=True)
    __import__("signal").sigwait([{}])
    block.call.usage = used(1000, 750)
"""


def test_a_killed_process_frees_its_place_and_is_charged_its_hold(app, url, spawn):
    app.limit("model:gpt-4o", concurrency=1)
    holder = spawn("python", "-c", HOLDER.format(int(signal.SIGUSR1)), url)
    holder.wait_for("in flight")
    with pytest.raises(andon.OverLimit, match="model:gpt-4o"):
        ask(app, wait=0.05)
    holder.signal(signal.SIGKILL)
    ask(app, wait=30)
    hold, total = Decimal("0.1025"), app.usage()
    assert spent(app) == (hold + CENT, 0, 2, 0)
    assert (total.unknown, total.unknown_usd, balance(app, "all").unknown) == (1, hold, hold)


def test_a_call_that_was_only_silent_is_settled_late_and_a_live_one_never_vanishes(app, url):
    def vanish(id):
        sql(url, "SELECT andon._report_calls(ARRAY[%s]::uuid[], 'vanished')", [id])

    with model(app, cap=10_000) as block:
        until(lambda: sql(url, "SELECT FROM andon.calls WHERE seen_at IS NOT NULL"))
        vanish(block.call.id)
        until(lambda: spent_and_held(app) == (0, Decimal("0.1025")))
        vanish(block.call.id)
        block.call.usage = used(1000, 750)
    assert spent(app) == (CENT, 0, 1, 0)
    assert (app.usage().calls, app.usage().unknown, balance(app, "all").unknown) == (1, 0, 0)


def spent_and_held(app):
    found = balance(app, "all")
    return found.used, found.held


def test_a_call_that_has_ended_is_freed_without_the_garbage_collector(app):
    gc.disable()
    try:
        block = model(app).admit()
        block.on_stop(block.check)
        block.close(None)
        call = weakref.ref(block.call)
        del block
        until(lambda: call() is None)
    finally:
        gc.enable()


def test_in_a_batch_only_the_call_of_an_attempt_that_is_over_hears_that_nothing_was_kept(url):
    step = {"job": 1, "attempt": 1, "name": "m", "kind": "reply", "position": 1, "result": "1"}
    items = [{"id": f"{n:032}"} | ({"step": step} if n == 1 else {}) for n in range(3)]
    [(replies,)] = sql(url, "SELECT andon.end_calls(%s::jsonb)", [json.dumps(items)])
    assert [kept for _, kept in replies] == [True, False, True]


def test_spending_is_exact_and_is_committed_at_once(app, url):
    with app.guard("tool:geocode", action="look up") as permit:
        for _ in range(3):
            permit.spend(usd=0.1)
        assert app.usage().usd == Decimal("0.3")
        with app.guard("tenant:acme") as inner:
            asyncio.run(inner.aspend(usd="$1,000.50"))
        with pytest.raises(andon.UsageError, match="zero or more"):
            permit.spend(usd=-1)
    assert app.usage("tenant:acme").usd == Decimal("1000.50")
    total = app.usage("tool:geocode")
    assert (total.usd, total.calls) == (Decimal("1000.80"), 1)
    with pytest.raises(andon.OverBudget):
        ask(app)


def test_a_limit_counts_calls_by_their_own_name_over_the_fleet(app, url):
    app.limit("tool:*", concurrency=2)
    assert [each.counts for each in app.limits()] == ["calls"]
    running, peak = [], []

    def caller(_):
        with andon.App(url) as own:
            for _ in range(5):
                with tool(own, "research"):
                    running.append(1)
                    peak.append(len(running))
                    with tool(own, "research", wait=0), own.guard(action="note", wait=0):
                        pass
                    running.pop()

    with ThreadPoolExecutor(5) as pool:
        list(pool.map(caller, range(5)))
    assert (len(peak), max(peak)) == (25, 2)


def test_a_rate_on_calls_is_kept_and_reached(app, url):
    app.limit("tool:email", rate="4/0.3s")

    async def send():
        async with app.guard("tool:email", action="send"):
            pass

    async def main():
        await asyncio.gather(*(send() for _ in range(12)))

    asyncio.run(main())
    starts = sql(url, "SELECT extract(epoch FROM at), count FROM andon.starts ORDER BY at")
    times = [at for at, count in starts for _ in range(count)]
    assert len(times) == 12
    assert min(later - earlier for earlier, later in zip(times, times[4:], strict=False)) >= 0.3


FORKER = """
import os, sys, andon
with andon.App(sys.argv[1]) as app, app.guard("tool:render", action="render") as permit:
    if not os.fork():
        permit.spend(usd=1)
        os._exit(0)
    os.wait()
    permit.spend(usd=1)
"""


def test_what_a_forked_child_spends_adds_to_its_parents(app, url, spawn):
    assert spawn("python", "-c", FORKER, url).wait(60) == 0
    assert spent_and_held(app) == (2, 0)


TRACED = """
import json, sys, andon
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from tests.calls.helpers import ask, model, tool
trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(export.SimpleSpanProcessor(spans := InMemorySpanExporter()))
with andon.App(sys.argv[1]) as app, tool(app, "research"):
    with model(app):
        ask(app, answered="gpt-4o-2024-08-06")
    given = {"gen_ai.operation.name": "chat"}
    with trace.get_tracer("framework").start_as_current_span("guard", attributes=given):
        ask(app)
made = [(span.name, dict(span.attributes)) for span in spans.get_finished_spans()]
print(json.dumps([each for each in made if each[0] != "guard"]))
"""


def test_each_request_has_one_genai_span_unless_its_framework_made_one(url, spawn):
    traced = spawn("python", "-c", TRACED, url)
    assert traced.wait(60) == 0
    (chat, of_chat), (use, of_use) = json.loads(traced.output)
    assert (chat, use) == ("chat gpt-4o", "execute_tool research")
    assert (of_chat["gen_ai.usage.output_tokens"], of_use["gen_ai.tool.name"]) == (750, "research")
    assert of_chat["gen_ai.response.model"] == "gpt-4o-2024-08-06"


def test_a_cost_is_recorded_and_charged_though_a_budget_is_already_spent(app):
    app.budget("tenant:acme", usd=1, per="month")
    with app.guard("tenant:acme") as permit:
        for _ in range(3):
            permit.spend(usd=1)
    assert balance(app, "tenant:acme").used == balance(app, "all").used == app.usage().usd == 3


def test_a_guard_inside_a_guard_of_the_same_model_is_a_call_of_its_own(app):
    app.limit("model:gpt-4o", concurrency=1)
    with app.guard("model:gpt-4o", action="draft"), app.guard("model:gpt-4o", action="check"):
        pass
    assert spent(app) == (0, 0, 2, 0)


def test_a_snapshot_from_before_an_account_was_opened_cannot_open_it_again(app, url):
    start = {"id": str(uuid.uuid4()), "kind": "model", "name": "m", "scopes": ["all"]}
    start |= {"names": [], "epoch": 0, "executor": "", "hold": 0}
    with psycopg.connect(url) as late:
        late.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        late.execute("SELECT FROM andon.accounts")
        ask(app)
        with pytest.raises(psycopg.errors.SerializationFailure):
            late.execute("SELECT andon.begin_calls(%s)", [json.dumps([start])])
