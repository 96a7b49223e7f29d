"""`app.guard` and its permits, within one process."""

import asyncio
import sys
import threading
import time

import pytest

import andon
from andon.stop import clock
from andon.stop.guard import TurnedAway
from tests.stop.helpers import SHORT_LEASE, executors, held, reaches, refusal, use
from tests.support import sql, until

ACTIONS = "SELECT action, ref, outcome FROM andon.calls WHERE action <> '' ORDER BY started_at"


def test_a_stop_revokes_its_scope_and_no_other(app, operator):
    with held(app, "agent:aria") as aria, held(app, "agent:bob") as bob:
        reaches(operator, operator.stop(" AGENT:aria", timeout=0).epoch, "sealed")
        assert (refusal(aria).scope, refusal(aria).epoch, refusal(bob)) == ("agent:aria", 1, None)
        with pytest.raises(TurnedAway):
            use(app, "agent:aria")
        reaches(operator, operator.stop("all", timeout=0).epoch, "sealed")
        assert refusal(bob).scope == "all"
    assert andon.Stopped.__bases__ == (BaseException,)


def test_an_inner_guard_inherits_scopes_and_revocation(app):
    with app.guard("agent:aria"):
        assert use(app, "tool:email").scopes == {"all", "agent:aria", "tool:email"}
        app.resume("agent:aria", app.stop("agent:aria", timeout=0).epoch)
        with pytest.raises(andon.Stopped) as caught:
            use(app, "tool:email")
        assert type(caught.value) is andon.Stopped
    use(app, "agent:aria")


def test_a_stop_and_resume_that_went_unheard_still_revoke(make_app, url, link, operator):
    with held(make_app(link.url(url)), "agent:aria") as permit:
        link.cut()
        operator.resume("agent:aria", operator.stop("agent:aria", timeout=0).epoch)
        link.drop()
        link.heal()
        assert until(lambda: refusal(permit)).epoch == 1


def test_a_half_open_socket_cannot_delay_expiry_which_only_suspends(make_app, url, link):
    app = make_app(link.url(url), SHORT_LEASE)
    with app.guard("agent:aria") as permit:
        link.cut()
        time.sleep(SHORT_LEASE)
        assert type(refusal(permit)) is andon.LeaseExpired
        with pytest.raises(andon.LeaseExpired, match="no grant came"), app.guard(wait=0.05):
            pytest.fail("it began")
        threading.Timer(0.1, link.heal).start()
        use(app, "tool:email")
        until(lambda: not refusal(permit))


def test_it_reconnects_and_hears_what_it_missed(app, operator, admin_url):
    with held(app, "agent:aria") as permit:
        sql(
            admin_url,
            """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
               WHERE datname = current_database() AND application_name = 'andon'""",
        )
        sql(admin_url, "SELECT andon.stop('agent:aria')")
        assert until(lambda: refusal(permit)).scope == "agent:aria"


@pytest.mark.skipif(sys.platform != "linux", reason="the clock's name is Linux's")
def test_leases_run_through_a_suspend():
    assert clock.clock.args == (time.CLOCK_BOOTTIME,)


def test_no_schema_is_an_error_at_once(make_app, blank_url):
    with pytest.raises(andon.SetupError, match="andon migrate"):
        use(make_app(blank_url))


def test_an_app_that_is_used_again_forgets_stops_lifted_meanwhile(app, operator, url):
    use(app)
    epoch = operator.stop("all").epoch
    app.close()
    assert executors(url) == []
    operator.resume("all", epoch)
    assert use(app).epoch == 2


def test_threads_share_a_decorator_and_their_connections(app, url, make_app):
    inside, ended = threading.Barrier(9), []

    @app.guard("agent:aria", action="loop")
    def work():
        inside.wait()
        while True:
            andon.current_permit().check()
            time.sleep(0.005)

    def run():
        with pytest.raises(andon.Stopped):
            work()
        ended.append(andon.current_permit())

    for _ in range(8):
        threading.Thread(target=run).start()
    inside.wait()
    own = """SELECT FROM pg_stat_activity
             WHERE datname = current_database() AND application_name = 'andon'"""
    # One is the lease's alone, and the actions share two.
    until(lambda: len(sql(url, own)) <= 3)
    assert make_app(url).stop("agent:aria").state == "quiet"
    assert sql(url, ACTIONS) == [("loop", None, "interrupted")] * 8
    until(lambda: ended == [None] * 8)


@pytest.mark.parametrize("swallows", [False, True])
def test_an_async_body_is_cancelled_and_raises_stopped(app, operator, swallows):
    async def main():
        async def work():
            async with app.guard("agent:aria"), app.guard("tool:email"):
                began.set()
                try:
                    await asyncio.sleep(600)
                except asyncio.CancelledError:
                    if not swallows:
                        raise

        async def caller():
            with pytest.raises(andon.Stopped):
                await work()
            return asyncio.current_task().cancelling()

        began, task = asyncio.Event(), asyncio.create_task(caller())
        await began.wait()
        assert (await operator.astop("agent:aria")).state == "quiet"
        assert await task == 0

    asyncio.run(main())


def test_somebody_elses_timeout_stays_a_timeout(app):
    async def main():
        use(app)
        async with asyncio.timeout(0.01), app.guard("agent:aria"):
            await asyncio.sleep(600)

    with pytest.raises(TimeoutError):
        asyncio.run(main())


def test_a_guarded_thread_keeps_the_receipt_sealed_after_its_task_is_cancelled(app, operator):
    began, release = threading.Event(), threading.Event()

    @app.guard()
    def blocking():
        began.set()
        release.wait(20)

    async def work():
        async with app.guard("agent:aria"):
            await asyncio.to_thread(blocking)

    async def main():
        gathered = asyncio.gather(work(), return_exceptions=True)
        await asyncio.to_thread(began.wait)
        await operator.astop("agent:aria", timeout=0)
        assert isinstance((await gathered)[0], andon.Stopped)
        assert (await operator.areceipt(1)).state == "sealed"
        release.set()
        assert (await operator.areceipt(1, timeout=20)).state == "quiet"

    asyncio.run(main())


def test_on_stop_is_called_once_and_only_for_running_work(app, operator):
    calls = []

    async def asynchronous():
        calls.append("async")

    with app.guard("agent:aria") as over:
        over.on_stop(lambda: calls.append("over"))
    with held(app, "agent:aria") as permit:
        permit.on_stop(lambda: 1 / 0)
        permit.on_stop(lambda: calls.append("sync"))
        permit.on_stop(asynchronous)
        operator.stop("agent:aria", timeout=0)
        until(lambda: len(calls) == 2)
        permit.on_stop(lambda: calls.append("late"))
    assert operator.stop("all").state == "quiet"
    app.close()
    assert sorted(calls) == ["async", "late", "sync"]


def test_actions_are_committed_first_and_their_outcome_after(app, url):
    with app.guard("tool:email", action="send", ref="a\0"):
        assert sql(url, ACTIONS) == [("send", "a\\x00", "unknown")]
    with pytest.raises(ZeroDivisionError), app.guard("tool:email", action="send", ref=2):
        raise ZeroDivisionError
    assert [row[2] for row in sql(url, ACTIONS)] == ["finished", "failed"]


def test_an_action_is_refused_by_a_stop_that_nobody_announced(app, url):
    use(app)
    sql(url, "SELECT andon.stop('tool:email')")
    with pytest.raises(TurnedAway), app.guard("tool:email", action="send"):
        pytest.fail("it began")
    assert sql(url, ACTIONS) == []


def test_a_generator_cannot_be_decorated(app):
    def lines():
        yield

    with pytest.raises(andon.UsageError, match="generator"):
        app.guard("agent:aria")(lines)
