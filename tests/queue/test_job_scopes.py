"""Scopes that come from a job's arguments, and scopes down a chain of jobs."""

import json
import uuid
from dataclasses import dataclass

import psycopg
import pytest

import andon
from andon.queue.chains import MAX_CHAIN_SCOPES
from andon.queue.job_scopes import ScopeTemplates

UNKNOWN = uuid.UUID(int=10)


@dataclass
class Order:
    shop: uuid.UUID


@pytest.fixture
def report(app):
    @app.task(scopes=["Tenant:{tenantId}", "region:{region}", "agent:a"], retries=0)
    def report(tenantId: str | int, region: str | None = "eu", notes: str = ""):
        return sorted(andon.current_job().scopes - {"all", "queue:default", "task:report"})

    return report


def test_every_way_to_enqueue_gives_the_same_scopes(app, url, sql, report, hand, andon_cli):
    hand()
    arguments = {"tenantId": "ÄCME"}
    report.enqueue("ÄCME")
    app.enqueue("report", arguments)
    with andon.App(url) as producer:
        producer.enqueue("report", tenantId="ÄCME")
    sql(url, "SELECT andon.enqueue('report', %s)", [json.dumps(arguments)])
    assert andon_cli("enqueue", "report", json.dumps(arguments), "--db", url).returncode == 0
    assert [job.scopes for job in app.jobs()] == [["agent:a", "region:eu", "tenant:äcme"]] * 5


def test_each_job_of_a_batch_is_under_its_own_stop_and_limit(app, url, sql, report, hand):
    worker = hand()
    app.stop("tenant:1", timeout=0)
    app.limit("tenant:2", concurrency=1)
    calls = [{"tenantId": n, "region": None} for n in (1, 2, 3, 2)]
    ids = [job.id for job in report.enqueue_many(calls)]
    many = "SELECT andon.enqueue_many('report', %s::jsonb[])"
    ids += sql(url, many, [list(map(json.dumps, calls))])[0][0]
    expected = [["agent:a", f"tenant:{call['tenantId']}"] for call in calls * 2]
    assert [app.job(id).scopes for id in ids] == expected
    worker.hear()
    assert sorted(job.id for job in worker.claim()) == [ids[1], ids[2], ids[6]]


def test_a_batch_in_which_some_jobs_have_no_scope(app):
    task = app.task(name="t", scopes="tenant:{tenant}")(lambda tenant=None: None)
    jobs = task.enqueue_many([{}, {"tenant": "a"}, {"tenant": None}])
    assert [job.scopes for job in jobs] == [[], ["tenant:a"], []]


def test_a_template_reaches_into_a_value_and_can_be_given_with_the_enqueue(app, url, sql):
    @app.task(scopes=["shop:{order.shop}"])
    def ship(order: Order, user: str = "bob"): ...

    job = ship.using(scopes=["user:{user}", "route:/a/{id}"]).enqueue(Order(UNKNOWN))
    assert job.scopes == ["route:/a/{id}", f"shop:{UNKNOWN}", "user:bob"]
    given = (
        """SELECT andon.enqueue('t', '{"user": "Al"}', scopes => ARRAY['user:{user}', 'r:{id}'])"""
    )
    assert app.job(sql(url, given)[0][0]).scopes == ["r:{id}", "user:al"]
    with pytest.raises(andon.UsageError, match=r'"tenant:\{tennant\}" names no parameter'):
        app.task(name="typo", scopes=["tenant:{tennant}"])(lambda tenant: None)


VALUES = ["a", " Ä b ", "", " ", "a*", "a\nb", "x" * 300, "{v}", "\\1", 7, -7, 10**30, 7.5, 7.0]
VALUES += [True, None, [], ["a"], {}, {"w": "a"}, {"w": None}, {"w": {"x": 1}}]


def test_sql_and_python_fill_and_refuse_alike(url):
    cases = [
        (ScopeTemplates((template,), positional=positional), arguments)
        for template in ("k:{v}", "{v.w}-{v.w}:{", "k:{v.0}")
        for value in VALUES
        for positional, arguments in [
            (None, {"v": value}),
            (("u", "v"), {"args": [1, value], "kwargs": {}}),
            (("u", "v"), {"args": [], "kwargs": {"v": value}}),
            (("u", "v"), {"args": [value]}),
        ]
    ]
    with psycopg.connect(url, autocommit=True) as conn:
        for templates, arguments in cases:
            line = json.dumps(arguments)
            try:
                in_python = sorted(templates.fill(line))
            except andon.UsageError:
                in_python = "refused"
            try:
                given = [andon.db.functions.as_json(templates), line]
                [in_sql] = conn.execute("SELECT andon._scopes_from(%s, NULL, %s)", given).fetchone()
            except psycopg.errors.InvalidParameterValue:
                in_sql = "refused"
            assert in_python == in_sql, (templates, line)


def test_jobs_from_before_the_task_was_declared_get_their_scopes(app, url, sql, report, hand):
    many = """SELECT andon.enqueue_many('report', array_agg(jsonb_build_object('tenantId', n % 2)),
              delay => '1h') FROM generate_series(1, 2100) n"""
    sql(url, many)
    worker = hand()
    for _ in range(3):
        worker.sweep()
    assert len(app.jobs(scope="tenant:1", limit=None)) == 1050


@pytest.mark.parametrize("notes", ["", "long" * 1000])
def test_a_job_that_slipped_past_the_declaration_never_runs_under_its_stop(
    app, url, report, inline, notes
):
    epoch = app.stop("tenant:acme", timeout=0).epoch
    with psycopg.connect(url) as conn:
        for arguments in ({"tenantId": "acme"}, {"tenantId": "beta"}, {"tenantId": "a*"}):
            conn.execute(
                "SELECT andon.enqueue('report', %s)", [json.dumps(arguments | {"notes": notes})]
            )
        inline.run()
    assert inline.run() == 1
    acme, beta, bad = map(app.job, (1, 2, 3))
    assert (acme.state, acme.attempt, app.why(acme).stop) == ("queued", 0, epoch)
    assert (beta.result(), beta.attempt) == (["agent:a", "region:eu", "tenant:beta"], 1)
    assert (bad.state, "wildcard" in bad.error) == ("failed", True)
    app.resume("tenant:acme", epoch)
    assert inline.run() == 1


@pytest.mark.parametrize("detached", [False, True])
def test_scopes_do_not_pile_up_where_a_task_enqueues_itself(app, inline, detached):
    @app.task(scopes=["page:{n}"])
    def poll(n: int):
        delay = "1h" if n == 70 else None
        poll.using(scopes=[f"run:{n + 1}"], delay=delay, detached=detached).enqueue(n + 1)

    poll.using(scopes=["tenant:acme", "run:0"]).enqueue(0)
    inline.run()
    [last] = app.jobs(state="queued")
    assert len(last.scopes) <= MAX_CHAIN_SCOPES
    ends = {f"{kind}:{n}" for kind in ("run", "page") for n in (*range(10), *range(62, 72))}
    assert ends | {"tenant:acme"} <= set(last.scopes)


@pytest.mark.parametrize("detached", [False, True])
def test_nor_where_two_tasks_enqueue_each_other(app, inline, detached):
    @app.task(retries=0)
    def fetch(n: int):
        parse.using(scopes=[f"page:{n}"], detached=detached).enqueue(n)

    @app.task(retries=0)
    def parse(n: int):
        fetch.using(scopes=[f"run:{n}"], delay="1h" if n == 55 else None).enqueue(n + 1)

    fetch.using(scopes=["tenant:acme"]).enqueue(0)
    inline.run()
    [last] = app.jobs(state="queued")
    assert len(last.scopes) <= MAX_CHAIN_SCOPES
    assert {"tenant:acme", "page:0", "run:0", "page:55", "run:55"} <= set(last.scopes)


def test_a_job_that_is_given_back_for_a_scope_counts_once_on_each_budget(app, url, report, inline):
    for scope in ("all", "tenant:*"):
        app.budget(scope, jobs=1, per="month")
    with psycopg.connect(url) as conn:
        conn.execute("""SELECT andon.enqueue('report', '{"tenantId": "acme"}')""")
        inline.run()
    inline.run()
    assert app.job(1).state == "done"
    assert [each.used for budget in app.budgets() for each in budget.balances] == [1, 1]


def test_any_other_job_inherits_every_scope_or_is_refused(app, inline):
    child = app.task(name="child")(lambda: None)

    @app.task(retries=0)
    def parent():
        return child.using(scopes=["doc:new"]).enqueue().id

    fits, too_many = (
        parent.using(scopes=[f"doc:{n}" for n in range(count)]).enqueue() for count in (99, 100)
    )
    inline.run()
    assert set(app.job(fits.result()).scopes) == {*fits.scopes, "doc:new"}
    assert "at most 100 scopes" in too_many.error
