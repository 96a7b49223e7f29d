import threading
import time

import pytest

import andon
from tests.stop.helpers import SHORT_LEASE, executors, held, outcomes, program, reaches, use
from tests.support import sql, until


def test_all_five_states(make_app, url, link, operator):
    near, far = make_app(url, name="near"), make_app(link.url(url), SHORT_LEASE, name="far")
    use(far, "agent:aria")
    with held(near, "agent:aria"):
        link.cut()
        recorded = operator.stop("agent:aria", timeout=0)
        assert (recorded.state, outcomes(recorded)["far"]) == ("recorded", "pending")
        started = time.monotonic()
        sealed = operator.receipt(1)
        assert time.monotonic() - started >= SHORT_LEASE
        assert sealed.state == "sealed"
        assert outcomes(sealed) == {"near": "acknowledged", "far": "expired"}
    reaches(operator, 1, "presumed")
    link.heal()
    quiet = reaches(operator, 1, "quiet")
    assert outcomes(quiet) == {"near": "stopped", "far": "stopped"}
    operator.resume("agent:aria", 1)
    last = reaches(operator, 1, "lifted")
    assert last.recorded_at < last.sealed_at < last.presumed_at < last.quiet_at < last.lifted_at


def test_the_same_key_is_the_same_stop(operator):
    assert [operator.stop("a", key=key).epoch for key in ("k", " k ", None, "k")] == [1, 1, 2, 1]
    with pytest.raises(andon.UsageError, match="nothing was stopped"):
        operator.stop("b", key="k")
    operator.resume("a", 1)
    assert operator.stop("a", key="k").state == "lifted"


def test_a_vanished_executor_is_listed_for_five_minutes(spawn, url, operator):
    source = "with app.guard('agent:aria'): os._exit(0)"
    program(spawn, url, source, SHORT_LEASE).wait()
    first = operator.stop("agent:aria")
    assert (first.state, [each.outcome for each in first.executors]) == ("presumed", ["expired"])
    sql(url, "UPDATE andon.executors SET renewed_at = renewed_at - interval '301 seconds'")
    assert (operator.stop("agent:aria").executors, operator.status().executors) == ([], [])
    sql(url, "SELECT andon.tidy()")
    assert (executors(url), operator.receipt(first.epoch).state) == ([], "presumed")


def test_a_wall_clock_that_jumps_expires_nobody(make_app, url, link, operator):
    use(make_app(link.url(url)))
    link.cut()
    link.drop()
    sql(url, "UPDATE andon.executors SET renewed_at = renewed_at - interval '1 day'")
    assert operator.stop("all", timeout=0.2).state == "recorded"
    link.heal()


def test_a_scope_that_a_guard_has_only_just_used_is_known(app, operator, url):
    use(app)
    use(app, "tenant:acme")
    assert operator.stop("tenant:acme").known
    typo = operator.stop("tenant:acne")
    assert (typo.known, typo.near) == (False, ["tenant:acme"])


def test_an_executor_that_starts_during_a_stop_sees_it_or_is_seen(make_app, url, operator):
    def work(app):
        try:
            with app.guard(scope) as permit:
                while True:
                    permit.check()
                    acted.append(time.monotonic())
                    time.sleep(0.001)
        except andon.Stopped:
            app.close()

    for round in range(8):
        scope, acted = f"round:{round}", []
        threads = [threading.Thread(target=work, args=[make_app(url)]) for _ in range(3)]
        for thread in threads:
            thread.start()
        time.sleep(round * 0.004)
        assert operator.stop(scope).state == "quiet"
        quiet_at = time.monotonic()
        for thread in threads:
            thread.join()
        assert max(acted, default=0) < quiet_at


def test_through_a_transaction_pooler(make_app, url, pgbouncer):
    app, operator = make_app(pgbouncer.url(url)), make_app(pgbouncer.url(url))
    with held(app, "agent:aria", action="send") as permit:
        operator.stop("agent:aria", timeout=0)
        until(lambda: permit.revoked)
    reaches(operator, 1, "quiet")
    app.resume("agent:aria", 1)
    until(lambda: app.host.gate.view().epoch == 2)
    use(app, "agent:aria")
