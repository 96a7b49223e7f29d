"""Retries, errors, zombies, cancelling and retention."""

import json
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial

import psycopg
import pytest

import andon
from andon.queue.claim import Done, rescue
from andon.worker.runner.failures import describe
from tests.queue.hand import ids
from tests.support import until


def test_a_job_is_retried_and_each_attempts_error_is_kept(app, inline):
    @app.task(retries=2)
    def flaky():
        raise KeyError(f"try {andon.current_job().attempt}")

    job = flaky.enqueue()
    assert inline.run(ahead="1m") == 3
    with pytest.raises(andon.JobFailed, match="failed: KeyError: 'try 3'"):
        job.result(0)
    assert [(e.attempt, e.error) for e in job.errors] == [
        (n, f"KeyError: 'try {n}'") for n in (1, 2, 3)
    ]
    assert all("in flaky" in error.traceback for error in job.errors)
    assert app.retry(job) == [job.id]
    assert inline.run(ahead="1m") == 3
    assert (job.attempt, len(job.errors)) == (6, 6)


def test_failures_on_one_line_each_keep_their_own_traceback(app, inline):
    expected = []

    @app.task(retries=0)
    def lookup(first: dict, second: dict):
        try:
            return first["a"] + second["b"]
        except KeyError as error:
            expected.append("".join(traceback.format_exception(error)[1:]).rstrip())
            raise

    jobs = [lookup.enqueue(first=first, second={}) for first in ({}, {"a": 1}, {})]
    inline.run()
    for job, ending in zip(jobs, expected, strict=True):
        assert job.errors[0].traceback.endswith(ending)
    assert expected[0] != expected[1]


def chained(how):
    try:
        {}["key"]
    except KeyError as error:
        error.add_note("a note\non two lines")
        if how == "group":
            raise ExceptionGroup("some", [error, ExceptionGroup("more", [OSError()])]) from None
        if how == "context":
            raise ValueError(how)  # noqa: B904
        raise ValueError(how) from (error if how == "cause" else None)


def deep(levels):
    return deep(levels - 1) if levels else levles  # noqa: F821


@pytest.mark.parametrize(
    "fail",
    [
        *(partial(chained, how) for how in ("cause", "context", "group", "suppressed")),
        partial(deep, 9),
        partial(compile, "1 +", "sum.py", "eval"),
    ],
)
def test_a_traceback_is_the_one_that_python_prints(fail):
    for _ in range(2):
        with pytest.raises(Exception) as caught:
            fail()
        summary, details = describe(caught.value)
        assert details == "".join(traceback.format_exception(caught.value)).strip()
        assert summary in details


def test_each_job_gets_its_own_result_in_whatever_order_they_end(app, hand):
    @app.task
    def number() -> int: ...

    jobs = number.enqueue_many([{}] * 5)
    worker = hand()
    worker.claim()
    order = [jobs[n].id for n in (3, 0, 4, 1, 2)]
    # A stale attempt is among them, and an id that is not there.
    report = Done([*order, order[0], 10**9], [1] * 5 + [0, 1], "\n".join(map(str, [*order, 0, 0])))
    worker.pool.run(worker.claimer.exchange([report], [], 0, worker.head))
    assert [app.job(job.id).result(0) for job in jobs] == ids(jobs)


def test_any_error_can_be_stored(app, inline, caplog):
    # pytest-xdist cannot pass on a captured log that holds a lone surrogate.
    caplog.set_level("CRITICAL", "andon")

    @app.task(retries=0)
    def odd():
        raise ValueError("\0 \ud800 postgresql://me:hunter2@db/x " + "y" * 1_000_000)

    job = odd.enqueue()
    inline.run()
    [error] = job.errors
    assert error.error.startswith("ValueError: \\x00 \\ud800 postgresql://me:***@db/x")
    assert len(error.traceback) < 110_000


def test_backoff_doubles_with_jitter_up_to_an_hour():
    spec = andon.App().task(name="t", backoff="10s")(lambda: None).spec
    for failures, longest in [(0, 10), (1, 20), (3, 80), (10, 3600), (1_000_000, 3600)]:
        delays = {spec.retry_delay(failures) for _ in range(50)}
        assert len(delays) > 1
        assert longest / 2 <= min(delays) <= max(delays) <= longest


def test_a_retry_waits_for_its_backoff_or_for_the_time_asked(app, inline):
    @app.task(backoff="1h")
    def fails(after: str | None):
        raise andon.Retry("busy", after=after)

    usual, asked = fails.enqueue(None), fails.enqueue("5h")
    assert inline.run() == 2
    now = datetime.now(UTC)
    assert timedelta(minutes=29) < usual.run_at - now <= timedelta(hours=1)
    assert timedelta(minutes=299) < asked.run_at - now <= timedelta(hours=5)
    assert (asked.state, asked.failures) == ("queued", 1)


def test_which_errors_are_retried(app, inline):
    cases = [
        (OSError, ConnectionError(), 3),
        (OSError, KeyError(), 1),
        ((OSError, KeyError), KeyError(), 3),
        (lambda error: "429" in str(error), RuntimeError("429"), 3),
        (lambda error: "429" in str(error), RuntimeError("400"), 1),
        (lambda error: error.no_such_field, RuntimeError(), 1),
        (OSError, andon.Retry(), 3),
        (Exception, andon.GiveUp("no"), 1),
        (Exception, SystemExit(0), 3),
    ]

    def fails(n: int):
        raise cases[n][1]

    jobs = [
        app.task(name=f"t{n}", retries=2, retry_on=retry_on)(fails).enqueue(n)
        for n, (retry_on, _, _) in enumerate(cases)
    ]
    inline.run(ahead="1h")
    assert [(job.state, job.attempt) for job in jobs] == [("failed", case[2]) for case in cases]


@pytest.mark.parametrize("same_worker", [False, True])
def test_a_zombie_overwrites_nothing(app, hand, same_worker):
    job = app.task(name="t")(lambda: None).enqueue()
    zombie = hand()
    [old] = zombie.claim()
    if same_worker:
        zombie.report(old, "released")
    else:
        assert zombie.call("rescue", zombie.id, None) == 1
    heir = zombie if same_worker else hand()

    def haunt():
        before = app.job(job).record
        zombie.finish(old, result='"zombie"')
        for kind in ("retry", "failed", "stopped", "cancelled", "released", "waiting"):
            zombie.report(old, kind, error="zombie", delay=0)
        for function, *arguments in [
            ("forget_replies",),
            ("save_progress", "1"),
            ("wait", "(sleep)", 1, "sleep", "", 1.0, None),
        ]:
            with pytest.raises(andon.DatabaseError, match="is over"):
                zombie.call(function, old.id, old.attempt, *arguments)
        step = {"job": old.id, "attempt": old.attempt, "name": "a", "kind": "step", "position": 1}
        assert zombie.call("save_steps", json.dumps([step | {"result": "1"}])) == "[false]"
        assert app.job(job).record == before

    haunt()
    [new] = heir.claim()
    assert new.attempt == 2
    haunt()
    heir.finish(new, result='"heir"')
    haunt()
    assert job.result(0) == "heir"


def test_a_lost_job_without_retries_is_not_started_again(app, hand):
    job = app.task(name="t", retries=0)(lambda: None).enqueue()
    lost = hand()
    lost.claim()
    lost.call("rescue", lost.id, None)
    assert hand().claim() == []
    assert (job.state, job.error) == ("failed", "its worker was lost")


def test_a_late_success_does_not_overwrite_a_cancellation(app, hand):
    job = app.task(name="t")(lambda: None).enqueue()
    worker = hand()
    [held] = worker.claim()
    assert app.cancel(job) == [job.id]
    assert (job.state, job.cancelling) == ("running", True)
    worker.finish(held, result="1")
    with pytest.raises(andon.JobFailed, match="cancelled"):
        job.result(0)


def test_cancelling_reaches_descendants_through_finished_ones(app, inline):
    @app.task
    def spawn(depth: int):
        spawn.using(delay=None if depth else "1d").enqueue_many([{"depth": depth - 1}] * 2)

    root, _ = spawn.enqueue(2), spawn.enqueue(0)
    inline.run()
    assert len(app.cancel(root)) == 8
    assert len(app.jobs(state="cancelled")) == 8
    assert len(app.jobs(state="queued")) == 2


def test_a_child_enqueued_after_the_cancellation_is_cancelled_too(app, inline):
    child = app.task(name="child")(lambda: None)
    late = []

    @app.task
    def parent():
        app.cancel(andon.current_job().id)
        late.append(child.enqueue())

    parent.enqueue()
    assert inline.run() == 1
    assert late[0].state == "cancelled"


def test_old_history_goes_in_batches_with_all_that_belongs_to_it(app, inline, hand, url, sql):
    plain = app.task(name="plain")(lambda: None)

    @app.task(retries=0)
    def busy():
        job = andon.current_job()
        job.step("step", int)
        job.progress(1)
        app.signal(job.id, "unread")
        job.approve("go", timeout=0)
        raise KeyError

    @app.task
    def waiting():
        plain.enqueue()
        andon.current_job().wait_for("never")

    busy.enqueue()
    parent = waiting.enqueue()
    inline.run()
    plain.enqueue_many([{}] * 4500)
    worker = hand()
    worker.finish(*worker.claim(5000))
    sql(
        url,
        """UPDATE andon.history SET enqueued_at = now() - interval '8 days',
           finished_at = now() - interval '7 days 1 minute'""",
    )
    recent = plain.enqueue()
    inline.run()
    age = "now() - interval '6 days 23 hours'"
    sql(url, f"UPDATE andon.history SET finished_at = {age} WHERE id = {recent.id}")

    def count(table):
        return sql(url, f"SELECT count(*) FROM andon.{table} WHERE job <> {parent.id}")[0][0]

    tables = ("errors", "steps", "signals", "approvals", "progress")
    assert all(map(count, tables))
    place = worker.call("prune", 0)
    assert sql(url, "SELECT count(*) FROM andon.history")[0][0] > 2500
    while place:
        place = worker.call("prune", place)
    # A live job may still ask for its child's result.
    assert ids(app.jobs()) == [parent.id, parent.id + 1, recent.id]
    assert not any(map(count, tables))


def test_a_rescue_at_a_stricter_isolation_sees_the_claim_that_it_waited_for(app, url, sql, hand):
    job = app.task(name="t")(lambda: None).enqueue()
    dead = hand()
    rescuer = hand(url + "?options=-cdefault_transaction_isolation%3Dserializable")
    claim = "SELECT andon.finish_and_claim(%s, NULL, NULL, NULL, NULL, 1, %s, '{default}', '{t}', '{}', '')"  # noqa: E501
    with ThreadPoolExecutor() as threads, psycopg.connect(url) as conn:
        conn.execute(claim, [dead.id, dead.head])
        rescued = threads.submit(rescuer.pool.run, rescue(dead.id, None))
        until(lambda: sql(url, "SELECT FROM pg_locks WHERE NOT granted"))
    assert (rescued.result(), job.state) == (1, "queued")
