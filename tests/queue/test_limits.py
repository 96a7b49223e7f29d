import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import andon
from tests.queue.hand import ids


@pytest.fixture
def add(app):
    """`add(3, "tenant:a")` enqueues three jobs with that scope."""
    task = app.task(name="t")(lambda: None)
    return lambda count, *scopes, **how: task.using(scopes=scopes, **how).enqueue_many([{}] * count)


@pytest.fixture
def let_pass(url, sql):
    return lambda span: sql(url, "UPDATE andon.starts SET at = at - %s::interval", [span])


def scopes(held):
    return Counter(scope for job in held for scope in job.scopes)


def test_a_limit_counts_another_workers_uncommitted_claim(app, add, hand, url):
    app.limit("tenant:a", concurrency=2)
    add(10, "tenant:a")
    slow, quick = hand(), hand()
    with psycopg.connect(url) as conn:
        claim = "SELECT andon.finish_and_claim(%s, NULL, NULL, NULL, NULL, 9, %s, %s, %s, '{}', '')"
        conn.execute(claim, [slow.id, slow.head, ["default"], ["t"]])
        # These go to the front, so that it is not just row locks that keep the second claim out.
        add(2, "tenant:a", priority=1)
        assert quick.claim() == []
        assert quick.last.contended
    assert quick.claim() == []
    assert len(app.jobs(state="running")) == 2


def test_racing_workers_reach_every_limit_and_exceed_none(app, add, hand):
    limits = {"tenant:a": 3, "tenant:b": 3, "tenant:c": 1, "plan:big": 4}
    app.limit("tenant:*", concurrency=3)
    app.limit("tenant:c", concurrency=1)
    app.limit("plan:big", concurrency=4)
    jobs = []
    for _ in range(10):
        for tenant in ("tenant:a", "tenant:b", "tenant:c"):
            jobs += add(3, tenant, "plan:big") + add(2, tenant)
    running, peak, done, lock = Counter(), Counter(), [], threading.Lock()

    def work(worker):
        for _ in range(20_000):
            held = worker.claim(5)
            with lock:
                running.update(scopes(held))
                peak.update(running - peak)
            worker.sweep()
            with lock:
                running.subtract(scopes(held))
                done.extend(held)
            worker.finish(*held)
            if len(done) >= len(jobs):
                return

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, [hand() for _ in range(4)]))
    assert ids(done) == ids(jobs)
    assert peak == limits
    in_line = [job.id for job in done if "tenant:c" in job.scopes]
    assert in_line == sorted(in_line)


def test_real_workers_share_a_limit_that_changes_while_they_run(worker, url, sql, until):
    source = """
        import asyncio, time, andon
        app = andon.App()

        @app.task
        async def hold() -> list[float]:
            began = time.time()
            await asyncio.sleep(0.03)
            return [began, time.time()]
        """
    first = worker(source, wait=False)
    worker(first.path)
    app, hold = first.wait_up().app, first.module.hold.using(scopes=["tenant:a"])

    def peak(jobs):
        spans = [job.result(30) for job in jobs]
        return max(sum(start <= at < end for start, end in spans) for at, _ in spans)

    app.limit("tenant:*", concurrency=2)
    assert peak(hold.enqueue_many([{}] * 20)) == 2
    app.limit("tenant:*", concurrency=0)
    jobs = hold.enqueue_many([{}] * 30)
    first.module.hold.enqueue().result(20)
    assert {job.state for job in jobs} == {"queued"}
    app.limit("tenant:*", concurrency=5)
    assert peak(jobs) == 5
    app.limit("tenant:*", rate="5/0.3s")
    ends = [job.id for job in hold.enqueue_many([{}] * 15)]
    query = "SELECT started_at FROM andon.history WHERE id = ANY (%s) ORDER BY 1"
    until(lambda: len(sql(url, query, [ends])) == 15)
    starts = [at for (at,) in sql(url, query, [ends])]
    assert min((b - a).total_seconds() for a, b in zip(starts, starts[5:], strict=False)) >= 0.3


def test_a_rate_is_a_sliding_window_across_workers(app, add, hand, let_pass):
    app.limit("api:x", rate="5/m")
    one, two = hand(), hand()
    add(3, "api:x")
    one.finish(*one.claim())
    let_pass("40s")
    add(20, "api:x")
    assert len(two.claim()) == 2
    assert one.claim() == []
    assert 10 < one.last.due_in <= 20
    let_pass("21s")
    one.call("prune", 0)
    # A fixed window would now let five through, and seven within a minute.
    assert len(one.claim()) == 3
    assert two.claim() == []
    let_pass("40s")
    assert len(two.claim()) == 2


def test_a_wildcard_limits_each_tenant_apart_unless_it_has_its_own(app, add, hand):
    app.limit(" Tenant:* ", concurrency=2)
    app.limit("tenant:big", concurrency=4)
    for scope in ("tenant:a", "tenant:b", "tenant:big", "tenants:free"):
        add(6, scope)
    assert scopes(hand().claim()) == {
        "tenant:a": 2,
        "tenant:b": 2,
        "tenant:big": 4,
        "tenants:free": 6,
    }


@pytest.mark.parametrize("scope", ["all", "queue:default", "task:t", "task:*", "tenant:a"])
def test_a_new_limit_counts_the_jobs_that_are_already_running(app, add, hand, scope):
    add(20, "tenant:a")
    worker = hand()
    early = worker.claim(3)
    app.limit(scope, concurrency=4)
    assert len(worker.claim()) == 1
    app.limit(scope, concurrency=2)
    worker.finish(*early[:2])
    assert worker.claim() == []
    worker.finish(early[2])
    assert len(worker.claim()) == 1
    app.limit(scope)
    assert len(worker.claim()) == 15


def test_a_job_enqueued_while_a_limit_was_being_set_obeys_it(app, add, hand, url):
    with psycopg.connect(url) as conn:
        add(5, "tenant:a", conn=conn)
        app.limit("tenant:a", concurrency=2)
    worker = hand()
    assert len(worker.claim_once(10) + worker.claim()) == 2


def test_a_job_needs_room_under_all_of_its_limits(app, add, hand, let_pass):
    app.limit("tenant:*", concurrency=3)
    app.limit("plan:big", rate="2/h")
    add(5, "tenant:a", "plan:big")
    add(5, "tenant:a")
    worker = hand()
    held = worker.claim()
    assert scopes(held) == {"tenant:a": 3, "plan:big": 2}
    let_pass("2h")
    assert worker.claim() == []
    worker.finish(held[0])
    assert len(worker.claim()) == 1


@pytest.mark.parametrize("names", [("a:x", "b:x"), ("b:x", "a:x")])
def test_a_limit_counts_the_jobs_of_its_own_line_and_of_others_in_one_claim(app, add, hand, names):
    wide, narrow = names
    app.limit(wide, concurrency=4)
    app.limit(narrow, concurrency=3)
    add(3, wide)
    add(3, wide, narrow)
    assert scopes(hand().claim_once(100))[wide] == 4


def test_jobs_that_each_have_a_second_limit_of_their_own_all_start(app, add, hand):
    app.limit("tenant:*", concurrency=450)
    app.limit("user:*", concurrency=1000)
    app.limit("plan:big", concurrency=430)
    for n in range(500):
        add(1, "tenant:a", f"user:{n}", "plan:big")
    worker = hand()
    first = worker.claim_once(1000)
    assert len(first) < 430
    assert scopes(first + worker.claim(1000))["plan:big"] == 430


def test_jobs_behind_many_that_another_limit_holds_back_start(app, add, hand):
    app.limit("tenant:*", concurrency=3)
    app.limit("plan:*", rate="1/h")
    add(1200, "tenant:a", "plan:big")
    add(1200, "tenant:a", "plan:small")
    add(5, "tenant:a")
    assert scopes(hand().claim()) == {"tenant:a": 3, "plan:big": 1, "plan:small": 1}


def test_concurrency_1_keeps_order_over_retries_hand_backs_and_rescues(app, add, hand):
    app.limit("chat:*", concurrency=1)
    first, second, third = add(3, "chat:7")
    worker = hand()
    [held] = worker.claim()
    worker.report(held, "retry", error="oops", delay=3600)
    assert worker.claim() == []
    assert 3500 < worker.last.due_in <= 3600
    app.retry(first)
    [held] = worker.claim()
    assert held.id == first.id
    worker.report(held, "released")
    assert ids(worker.claim()) == [first.id]
    worker.call("rescue", worker.id, None)
    worker = hand()
    [held] = worker.claim()
    assert held.id == first.id
    worker.report(held, "failed", error="for good")
    [held] = worker.claim()
    worker.finish(held)
    assert [held.id, *ids(worker.claim())] == [second.id, third.id]


def test_order_is_kept_while_the_first_job_is_stopped_or_under_another_limit(app, add, hand):
    app.limit("chat:*", concurrency=1)
    app.limit("plan:big", concurrency=0)
    [first] = add(1, "chat:7", "plan:big", "agent:a")
    add(1, "chat:7")
    worker = hand()
    assert worker.claim() == []
    epoch = app.stop("agent:a", timeout=0).epoch
    app.limit("plan:big")
    worker.hear()
    assert worker.claim() == []
    app.resume("agent:a", epoch)
    worker.hear()
    assert ids(worker.claim()) == [first.id]


def test_a_job_in_two_lines_runs_alone_in_both(app, add, hand):
    app.limit("account:*", concurrency=1)
    worker = hand()
    add(1, "account:a")
    [blocker] = worker.claim()
    [transfer] = add(1, "account:a", "account:b")
    [after] = add(1, "account:b")
    started = worker.claim()
    # Order is kept in one line only, but the limit holds in both.
    assert ids(started) == [after.id]
    worker.finish(blocker)
    assert worker.claim() == []
    worker.finish(*started)
    assert ids(worker.claim()) == [transfer.id]


def test_tenants_take_turns(app, add, hand):
    app.limit("tenant:*", concurrency=50)
    add(200, "tenant:a")
    add(1, "tenant:b")
    worker = hand()
    assert "tenant:b" in scopes(worker.claim(1) + worker.claim(1))


def test_a_tasks_own_scopes_limit_jobs_that_sql_enqueued_before_it_was_known(app, hand, url, sql):
    app.limit("plan:big", concurrency=1)
    sql(url, "SELECT andon.enqueue('ask') FROM generate_series(1, 3)")
    app.task(name="ask", scopes=["plan:big"])(lambda: None)
    assert len(hand().claim()) == 1


def test_bad_limits_are_refused(app):
    for scope, numbers in [
        ("ten*", {"concurrency": 1}),
        ("*", {"concurrency": 1}),
        ("a", {"concurrency": -1}),
        ("a", {"rate": "0/s"}),
        ("a", {"rate": "often"}),
    ]:
        with pytest.raises(andon.UsageError):
            app.limit(scope, **numbers)
