import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

import andon
from tests.queue.hand import ids


@pytest.fixture
def task(app):
    @app.task
    def double(n: int = 0) -> int:
        return 2 * n

    return double


def test_higher_priorities_go_first_and_equal_ones_in_order(task, hand):
    jobs = [task.using(priority=priority).enqueue() for priority in (0, 5, -1, 5, 0)]
    worker = hand()
    assert [worker.claim(1)[0].id for _ in jobs] == [jobs[n].id for n in (1, 3, 0, 4, 2)]


def test_a_job_does_not_run_before_its_time(task, inline):
    now = datetime.now(UTC)
    past = task.using(run_at=now - timedelta(days=1)).enqueue()
    delayed = task.using(delay="1 hour").enqueue()
    dated = task.using(run_at=now + timedelta(hours=2)).enqueue()
    for ahead, states in [
        ("58m", ["done", "queued", "queued"]),
        ("3m", ["done", "done", "queued"]),
        ("1h", ["done", "done", "done"]),
    ]:
        inline.run(ahead=ahead)
        assert [job.state for job in (past, delayed, dated)] == states


def test_a_worker_claims_only_its_own_queues_and_tasks(app, task, hand):
    worker = hand()
    app.task(name="newer")(lambda: None).enqueue_many([{}] * 50)
    task.using(queue="elsewhere").enqueue_many([{}] * 50)
    known = task.enqueue()
    assert ids(worker.claim(1)) == [known.id]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"delay": -1}, "delay must be"),
        ({"delay": 1, "run_at": datetime.now(UTC)}, "not both"),
        ({"run_at": datetime(2030, 1, 1)}, "time zone"),
        ({"priority": 1.5}, "whole number"),
        ({"queue": " "}, "queue's name"),
        ({"unique": ""}, "unique is a key"),
        ({"scopes": ["tenant:*"]}, "no wildcard"),
    ],
)
def test_bad_options_are_refused_at_once(options, words):
    with pytest.raises(andon.UsageError, match=words):
        andon.App().task(name="t")(lambda: None).using(**options)


def test_bad_tasks_are_refused_where_they_are_defined():
    app = andon.App()

    def generator():
        yield

    def first(): ...

    def second(): ...

    app.task(name="taken")(first)
    for define, words in [
        (lambda: app.task(generator), "generator"),
        (lambda: app.task(lambda *args: None), "by name"),
        (lambda: app.task("name"), "options by name"),
        (lambda: app.task(name="taken")(second), "two tasks"),
        (lambda: app.task(retries=-1)(second), "retries"),
        (lambda: app.task(retry_on=[OSError])(second), "retry_on"),
        (lambda: app.task(retry_on=(OSError, "KeyError"))(second), "retry_on"),
        (lambda: app.task(retry_on=int)(second), "retry_on"),
        (lambda: app.task(cron="@daily")(lambda needed: None), "cron gives no arguments"),
    ]:
        with pytest.raises(andon.UsageError, match=words):
            define()


def test_a_unique_key_names_one_live_job_of_one_task(app, task, hand):
    other = app.task(name="other", queue="elsewhere")(lambda: None)
    first = task.using(unique="k").enqueue(1)
    assert task.using(unique="k").enqueue(2) == first
    assert other.using(unique="k").enqueue() != first
    worker = hand()
    held = worker.claim()
    assert task.using(unique="k").enqueue(3) == first
    worker.finish(*held)
    assert task.using(unique="k").enqueue(4) != first
    assert first.arguments == {"n": 1}
    with pytest.raises(andon.UsageError, match="names one job"):
        task.using(unique="k").enqueue_many([{}, {}])


def test_racing_producers_get_the_same_unique_job(task, url, sql):
    start = threading.Barrier(6)

    def produce(_):
        with psycopg.connect(url, autocommit=True) as conn:
            start.wait()
            return [task.using(conn=conn, unique=str(key)).enqueue().id for key in range(50)]

    with ThreadPoolExecutor(6) as threads:
        first, *others = threads.map(produce, range(6))
    assert others == [first] * 5
    assert sql(url, "SELECT count(*) FROM andon.jobs") == [(50,)]


@pytest.mark.parametrize("commits", [True, False])
def test_a_duplicate_waits_to_see_if_the_first_commits(task, url, admin_url, sql, until, commits):
    with psycopg.connect(url) as conn, ThreadPoolExecutor() as threads:
        first = task.using(conn=conn, unique="k").enqueue()
        second = threads.submit(task.using(unique="k").enqueue)
        until(lambda: sql(admin_url, "SELECT FROM pg_locks WHERE NOT granted"))
        conn.commit() if commits else conn.rollback()
        assert (second.result() == first) is commits
    assert second.result().state == "queued"


def test_sql_enqueues_with_the_queue_and_scopes_that_a_worker_declared(app, url, sql, inline):
    @app.task(queue="Mail", scopes=["agent:aria"])
    def send(at: datetime) -> int:
        return at.year

    def enqueue(arguments):
        return app.job(sql(url, f"SELECT andon.enqueue({arguments})")[0][0])

    inline.run()
    good = enqueue("""'send', '{"at": "2030-01-01T00:00:00Z"}', scopes => '{" Tenant:A"}'""")
    bad = enqueue("""'send', '{"at": 5}'""")
    later = enqueue("'send', delay => '1 day', priority => 2, unique_key => 'k'")
    assert enqueue("'send', unique_key => 'k'") == later
    assert (good.queue, good.scopes) == ("mail", ["agent:aria", "tenant:a"])
    assert inline.run() == 2
    assert good.result(0) == 2030
    with pytest.raises(andon.JobFailed, match=r"arguments do not fit.*Expected `datetime`"):
        bad.result(0)


def test_sql_refuses_what_python_refuses(url, sql):
    for arguments, words in [
        ("NULL", "name of a task"),
        ("E'a\\nb'", "printable"),
        ("'t', '[]'", "JSON object"),
        ("'t', NULL", "JSON object"),
        ("'t', ('{\"a\":' || repeat('[', 100) || 1 || repeat(']', 100) || '}')::jsonb", "deeper"),
        ("'t', jsonb_build_object('a', repeat('x', 16777216))", "16 MiB"),
        ("'t', delay => '1s', run_at => now()", "not both"),
        ("'t', run_at => 'infinity'", "out of range"),
        ("'t', priority => -2147483648", "priority"),
        ("'t', scopes => '{NULL}'", "scope needs"),
    ]:
        with pytest.raises(psycopg.errors.InvalidParameterValue, match=words):
            sql(url, f"SELECT andon.enqueue({arguments})")


def test_the_async_twins_do_the_same(app, task, inline):
    async def main():
        job = await task.aenqueue(2)
        cancelled, delayed = await task.using(delay="1d").aenqueue_many([{"n": 3}, {"n": 4}])
        with pytest.raises(andon.TimedOut, match=f"andon why {job.id}"):
            await job.aresult(0.01)
        assert await app.acancel(cancelled) == [cancelled.id]
        assert await app.aretry(delayed) == [delayed.id]
        await app.alimit("task:double", concurrency=1)
        await inline.arun()
        assert (await job.aresult(), await delayed.aresult()) == (4, 8)
        assert (await cancelled.arefresh()).state is andon.JobState.CANCELLED
        assert (await app.ajob(job.id)).attempt == 1

    asyncio.run(main())


def test_jobs_inherit_the_scopes_that_users_gave_and_no_others(app, task, inline):
    @app.task(scopes=["agent:aria"], queue="parents")
    def parent() -> int:
        with app.guard("tool:spawn"):
            return task.using(scopes=["own:x"]).enqueue().id

    with app.guard("user:ann"):
        job = parent.using(scopes=["Tenant:A"]).enqueue()
    inline.run()
    child = app.job(job.result(0))
    assert child.scopes == ["agent:aria", "own:x", "tenant:a", "tool:spawn", "user:ann"]
    assert child.parent == job.id


def test_stopped_work_cannot_enqueue(app, task, inline, url, sql):
    with app.guard("agent:aria"):
        app.stop("agent:aria", timeout=0)
        with pytest.raises(andon.Stopped):
            task.enqueue()
    assert sql(url, "SELECT count(*) FROM andon.jobs") == [(0,)]


def test_sql_enqueues_many_in_order_or_none(app, url, sql):
    many = """SELECT andon.enqueue_many('t',
                  array_agg(jsonb_build_object('n', n, 'text', E'a\\nb')), scopes => '{Tenant:A}')
              FROM generate_series(1, %s) n"""
    assert sql(url, many, [0]) == [([],)]
    [(ids,)] = sql(url, many, [3])
    jobs = list(map(app.job, ids))
    assert [job.arguments for job in jobs] == [{"n": n, "text": "a\nb"} for n in (1, 2, 3)]
    assert jobs[2].scopes == ["tenant:a"]
    for bad in ("NULL", "'7'"):
        with pytest.raises(psycopg.Error, match="JSON object"):
            sql(url, f"SELECT andon.enqueue_many('t', ARRAY['{{}}', {bad}]::jsonb[])")
    assert len(app.jobs()) == 3
