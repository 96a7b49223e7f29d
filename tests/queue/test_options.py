"""Expiry, a job's own timeout, enqueueing by name, and what SQL and Python both refuse."""

import asyncio
from datetime import UTC, datetime, timedelta, timezone

import psycopg
import pytest

import andon

EXPIRE = "UPDATE andon.jobs SET expires_at = now() WHERE expires_at IS NOT NULL"


@pytest.mark.parametrize("limit", [None, 1, 5])
def test_an_expired_job_never_starts_even_before_it_is_swept(app, url, sql, hand, limit):
    task = app.task(name="t")(lambda: None)
    app.limit("all", concurrency=limit)
    worker = hand()
    late, plain = task.using(expires="1h").enqueue(), task.enqueue()
    sql(url, EXPIRE)
    assert [job.id for job in worker.claim_once(10)] == [plain.id]
    worker.sweep()
    assert (late.state, late.attempt) == ("cancelled", 0)
    assert "expired" in app.why(late).message
    assert app.retry(late) == [late.id]
    worker.sweep()
    assert late.state == "queued"


def test_a_job_that_has_started_no_longer_expires(app, url, sql, hand):
    task = app.task(name="t")(lambda: None)
    worker = hand()
    job = task.using(expires=datetime.now(UTC) + timedelta(hours=1)).enqueue()
    worker.report(*worker.claim(), "retry", delay=0)
    sql(url, EXPIRE)
    assert [held.id for held in worker.claim()] == [job.id]


def test_a_job_that_was_claimed_and_never_began_still_expires(app, url, sql, hand):
    task = app.task(name="t")(lambda: None)
    worker = hand()
    job = task.using(expires="1h").enqueue()
    [held] = worker.claim()
    sql(url, EXPIRE)
    worker.sweep()
    assert job.state == "running"
    worker.report(held, "not_begun")
    assert (worker.claim_once(1), worker.claim(), job.state) == ([], [], "cancelled")


def test_a_claim_that_never_began_is_no_attempt_and_is_given_back_only_once(app, hand):
    job, worker = app.task(name="t")(lambda: None).enqueue(), hand()
    [held] = worker.claim()
    worker.report(held, "not_begun", serial=1)
    assert (job.state, job.attempt, job.started_at) == ("queued", 0, None)
    [held] = worker.claim()
    worker.report(held, "not_begun", serial=1)
    assert (job.state, job.attempt) == ("running", 1)
    worker.report(held, "not_begun", serial=2)
    assert (job.state, job.attempt) == ("queued", 0)


@pytest.mark.parametrize("trace", ["step", "child", "event"])
def test_an_attempt_that_stored_anything_is_never_given_back(app, url, sql, hand, trace):
    """A worker gives back a job that it does not know of, but a failover may have lost its end."""
    job, worker = app.task(name="t")(lambda: None).enqueue(), hand()
    [held] = worker.claim()
    stored = {
        "step": "steps (job, name, kind, result) VALUES (%s, 'pay', 'step', '1')",
        "child": "enqueues VALUES (%s, 1, 99, 1, 0, true, '', 'digest')",
        "event": "events VALUES (%s, 1, 1, 1, '1')",
    }
    sql(url, f"INSERT INTO andon.{stored[trace] % job.id}")
    worker.report(held, "not_begun", serial=1)
    # A first attempt would not look for what is stored.
    [held] = worker.claim()
    assert held.attempt == 2
    worker.report(held, "not_begun", serial=2)
    assert (job.state, job.attempt) == ("queued", 1)


def test_expiry_wakes_the_parent_and_passes_with_a_tests_time(app, inline):
    child = app.task(name="child", queue="nobody")(lambda: None)

    @app.task
    def parent():
        child.using(expires="1h", queue="elsewhere").enqueue()
        return [each.state for each in andon.current_job().wait_for_children()]

    job = parent.enqueue()
    inline.run(ahead="2h")
    assert job.result(0) == ["cancelled"]


def test_a_jobs_timeout_takes_the_place_of_its_tasks(worker):
    source = """
        import andon, asyncio
        app = andon.App()

        @app.task(retries=0)
        async def unlimited(): await asyncio.sleep(60)

        @app.task(retries=0, timeout=0.1)
        async def brief(): await asyncio.sleep(1)
        """
    tasks = worker(source).module
    cut, longer = (
        tasks.unlimited.using(timeout=0.2).enqueue(),
        tasks.brief.using(timeout="1m").enqueue(),
    )
    lifted = tasks.brief.using(timeout=0).enqueue()
    for _ in range(2):
        with pytest.raises(andon.JobFailed, match=r"timed out after 0\.2 s"):
            cut.result(20)
        tasks.app.retry(cut)
    assert longer.result(20) is lifted.result(20) is None


def test_sql_sets_an_expiry_and_a_timeout(app, url, sql, inline):
    @app.task
    async def slow():
        await asyncio.sleep(60)

    enqueue = "SELECT andon.enqueue_timed('slow', {})".format
    for bad in ("expires => '0'", "timeout => '-1s'", "delay => '2h', expires => '1h'"):
        with pytest.raises(psycopg.errors.InvalidParameterValue):
            sql(url, enqueue(bad))
    [(timed,)] = sql(url, enqueue("timeout => '0.05s'"))
    [(expired,)] = sql(url, enqueue("queue => 'unserved', expires => '1h'"))
    inline.run(ahead="2h")
    assert app.job(timed).error == "timed out after 0.05 s"
    assert app.job(expired).error == "it expired before it could start"


def test_a_producer_enqueues_by_name(app, url, hand):
    @app.task(queue="mail")
    def send(to: str, timeout: int = 0): ...

    hand()
    with andon.App(url) as producer:
        jobs = [
            producer.enqueue("send", to="a", priority=5),
            producer.enqueue("send", {"to": "a"}, priority=5),
            asyncio.run(producer.aenqueue(" send", arguments={"to": "a"}, priority=5)),
        ]
        assert [(j.queue, j.priority, j.arguments) for j in jobs] == [("mail", 5, {"to": "a"})] * 3
        with psycopg.connect(url) as conn:
            producer.enqueue("send", {"to": "b"}, conn=conn)
            conn.rollback()
        with pytest.raises(andon.UsageError, match="both an option and a parameter"):
            producer.enqueue("send", to="a", timeout=5)
        with pytest.raises(andon.UsageError, match="no option 'to'"):
            producer.enqueue("send", {}, to="a")
    with pytest.raises(andon.UsageError, match="does not fit"):
        app.enqueue("send", to=7)
    assert len(app.jobs()) == 3


def test_an_unknown_option_names_ours(app):
    for name, hint in {
        "max_retries": "use retries=",
        "bind": "current_job",
        "retires": "mean retries=",
    }.items():
        with pytest.raises(andon.UsageError, match=f"{name}.*{hint}.*name, queue, retries, "):
            app.task(**{name: 1})
    with pytest.raises(andon.UsageError, match=r"countdown.*delay=.*conn, delay, run_at"):
        app.task(name="t")(lambda: None).using(countdown=5)


def test_limits_and_pending_approvals_are_listed(app, inline):
    task = app.task(name="t")(lambda: bool(andon.current_job().approve("refund", {"usd": 5})))
    first, second = task.enqueue(), task.enqueue()
    inline.run()
    app.approve(first)
    assert [(each.job, each.details) for each in app.approvals()] == [(second.id, {"usd": 5})]
    assert asyncio.run(app.aapprovals(first)) == []
    app.limit("Tenant:*", rate="5/m")
    assert [(each.scope, each.rate, each.per) for each in app.limits()] == [("tenant:*", 5, 60)]


EAST = timezone(timedelta(hours=14))
OPTIONS = {
    "task": ["", " ", "\u00a0", "a\tb", "a\u200bb", "a\u00a0b", "a\x85b", "x" * 200, "x" * 201],
    "queue": ["", " A ", "\u3000", "a\nb", "x" * 201],
    "unique_key": ["", " ", "a\nb", "a\u00adb", "x" * 400, "x" * 401],
    "priority": [1_000_000, 1_000_001, -1_000_001],
    "delay": [timedelta(days) for days in (0, -1, 365_000, 365_001, -3_000_000)],
    "run_at": [datetime(year, 1, 1, tzinfo=EAST) for year in (1, 1000, 1001, 9000, 9001, 9999)],
    "scopes": [
        [""],
        ["a*"],
        [None],
        [["a"], ["b"]],
        list(map(str, range(100))),
        list(map(str, range(101))),
    ],
}


def test_sql_and_python_refuse_the_same_options(app, url):
    with psycopg.connect(url, autocommit=True) as conn:
        for name, value in ((key, each) for key in OPTIONS for each in OPTIONS[key]):
            options = {"task": "t", name: value}
            call = ", ".join(f"{key} => %({key})s" for key in options)
            try:
                in_sql = app.job(
                    conn.execute(f"SELECT andon.enqueue({call})", options).fetchone()[0]
                ).task
            except psycopg.errors.InvalidParameterValue:
                in_sql = None
            options["unique"] = options.pop("unique_key", None)
            try:
                in_python = app.enqueue(options.pop("task"), {}, **options).task
            except andon.UsageError:
                in_python = None
            assert in_sql == in_python, (name, value)
    assert len(app.jobs()) > 10


@pytest.mark.parametrize(
    "call",
    [
        """enqueue('t', '{"n": 1e100000}')""",
        "signal(1, 's', '1e100000')",
        "signal(1, 's', (repeat('[', 200) || repeat(']', 200))::jsonb)",
        "signal(1, E'a\\nb')",
        "set_limit('a', rate => 1, per => '100000 years')",
        "set_limit('a', 2000000000)",
    ],
)
def test_sql_refuses_what_python_could_not_give_or_read(app, url, sql, call):
    app.enqueue("t")
    with pytest.raises(psycopg.errors.InvalidParameterValue):
        sql(url, f"SELECT andon.{call}")


@pytest.mark.parametrize("call", ["signal(NULL, 's')", "approve(NULL)", "read_job(NULL)"])
def test_a_null_id_is_named(url, sql, call):
    with pytest.raises(psycopg.Error, match="NULL was given for an id"):
        sql(url, f"SELECT andon.{call}")


def test_a_roles_name_that_is_not_utf_8_is_refused(url, andon_cli):
    done = andon_cli("grant", "a\udcff", "--as", "worker", url=url)
    assert (done.returncode, "role" in done.stderr, "Traceback" in done.stderr) == (2, True, False)
