"""Budgets and limits in a real worker's jobs."""

import json
import os
import signal
import socket
from decimal import Decimal
from pathlib import Path

import httpx
import psutil
import pytest

import andon
from tests.support import andon_cli, sql, until

TASKS = Path(__file__).with_name("tasks.py")
CENT = Decimal("0.01")


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
def started(worker, address):
    env = {"PYTHONPATH": str(Path(__file__).parents[2])}
    return worker(TASKS, "--processes", 2, "--http", address, env=env)


@pytest.fixture
def tasks(started):
    return started.module


def parked(job):
    until(lambda: job.state == "waiting", 30, lambda: f"{job.state}: {job.error}")
    return job


def test_a_job_waits_for_its_budget_says_so_and_goes_on_when_that_is_raised(
    started, tasks, url, address
):
    app = tasks.app
    app.budget("tenant:*", usd="0.03", per="month")
    job = parked(tasks.stepwise.using(scopes=["tenant:acme"]).enqueue(5))
    why, (problem,) = app.why(job), app.status().problems
    assert (why.reason, problem.kind) == ("budget", "budget_spent")
    assert why.fix == problem.fix == "andon budget tenant:acme --usd 0.06 --per month"
    assert "$0.03 of $0.03 used; it turns at" in why.message
    assert problem.cause.endswith("1 job waits")
    started.wait_event("alert", kind="budget_spent")
    wanted = (
        'andon_budget_used{budget="tenant:*",meter="usd",per="month"} 0.03',
        'andon_calls_total{kind="model",name="gpt-4o"} 3.0',
        "andon_budgets_spent 1.0",
    )
    until(
        lambda: all(
            line in httpx.get(f"http://{address}/metrics", trust_env=False).text for line in wanted
        ),
        30,
    )

    andon_cli(*why.fix.split()[1:], url=url).check_returncode()
    job.result(30)
    assert (job.failures, app.status().problems) == (0, [])
    assert [(call.attempt, call.state, call.usd) for call in job.calls] == [
        (attempt, "finished", CENT) for attempt in (1, 1, 1, 2, 2)
    ]
    shown = andon_cli("jobs", "show", job.id, url=url).stdout
    assert shown.count("gpt-4o") == 5
    assert "$0.05 for 5 model calls and 0 tool calls, with 5,000 tokens in and 3,750 out" in shown
    shown = json.loads(andon_cli("jobs", "show", job.id, "--json", url=url).stdout)
    assert (shown["usage"]["usd"], len(shown["calls"])) == ("0.05", 5)

    app.delete(job)
    assert (sql(url, "SELECT FROM andon.calls"), app.usage("tenant:acme", "1d").calls > 0) == (
        [],
        True,
    )


def test_parked_jobs_go_on_as_windows_turn_unless_they_never_could_finish(tasks):
    app = tasks.app
    for scope in ("team:a", "team:b", "team:d"):
        app.budget(scope, calls=3, per="1s")
    app.budget("team:c", calls=0, per="month")
    crowd = tasks.stepwise.using(scopes=["team:a"]).enqueue_many([{"calls": 1}] * 10)
    hopeless = tasks.forgetful.using(scopes=["team:b"]).enqueue(50)
    unrepeatable = tasks.once.using(scopes=["team:c"]).enqueue()
    unlucky = tasks.unlucky.using(scopes=["team:d"]).enqueue()
    assert [job.result(60) for job in [*crowd, unlucky]] == [None] * 11
    assert app.usage("team:a").calls == 10
    with pytest.raises(andon.JobFailed, match="parked twice with nothing new stored"):
        hopeless.result(60)
    assert hopeless.attempt <= 3
    with pytest.raises(andon.JobFailed, match=r"(?s)0 calls per month.*retries=0"):
        unrepeatable.result(60)


def test_a_run_asks_once_on_its_root_even_an_ended_one(tasks):
    app = tasks.app
    app.budget("agent:aria", calls=4, per="run")
    root, other = (
        tasks.parent.using(scopes=["agent:aria"]).enqueue(*size) for size in ((3, 4), (1, 4))
    )

    def all_wait():
        states = [child.state for child in app.jobs(parent=root.id)]
        return len(states) == 3 and set(states) <= {"waiting", "done"} and app.approvals()

    (asked,) = until(all_wait, 30)
    assert (asked.job, asked.name, root.state, root.usage.calls) == (root.id, "budget", "done", 4)
    waiter = app.jobs(parent=root.id, state="waiting")[0]
    assert app.why(waiter.id).fix == f"andon approve {root.id} budget"
    app.approve(root, "budget")
    (again,) = until(lambda: root.usage.calls == 8 and all_wait(), 30)
    assert (again.details["allowed"], again.digest != asked.digest) == (8, True)
    app.approve(root, "budget", approved=False)
    until(lambda: not app.jobs(state=["waiting", "running", "queued"]), 30)
    assert app.jobs(parent=root.id, state="cancelled")
    assert (root.usage.usd, other.usage.calls, app.approvals()) == (8 * CENT, 4, [])


def test_a_task_that_breeds_starts_no_more_jobs_than_its_budget(tasks, url):
    app = tasks.app
    app.budget("task:breed", jobs=20, per="run")
    root = tasks.breed.enqueue()

    def count(state):
        return len(app.jobs(state=state, limit=None))

    until(lambda: count("waiting") == 21 and app.approvals(), 30)
    assert count("done") == 20
    assert app.why(app.jobs(state="waiting")[0].id).reason == "budget"
    app.budget("task:breed", jobs=30, per="run")
    until(lambda: count("waiting") == 31 and app.approvals(), 30)
    assert count("done") == 30
    app.cancel(root)
    until(lambda: not app.approvals())
    app.budget("task:breed", clear=True)
    assert (count("cancelled"), sql(url, "SELECT jobs_budgeted FROM andon.settings")) == (
        31,
        [(False,)],
    )


def test_a_job_waits_for_a_limit_or_a_price_and_lets_its_calls_finish(
    started, tasks, url, tmp_path
):
    app = tasks.app
    app.limit("tool:email", concurrency=0)
    app.budget("team:a", usd=1, per="month")
    app.budget("team:b", calls=1, per="month")
    limited = tasks.email.enqueue()
    unpriced = tasks.stepwise.using(scopes=["team:a"]).enqueue(1, "our-llama")
    parallel = tasks.fan_out.using(scopes=["team:b"]).enqueue(str(tmp_path / "release"))
    assert app.why(parked(limited)).reason == "call_limit"
    known = "SELECT andon.knows_kind('customer:*'), andon.knows_kind('custom:*')"
    assert sql(url, known) == [(True, False)]  # A task declares it, and no job has carried it.
    assert app.why(parked(unpriced)).fix.startswith("andon price our-llama --input")
    assert "no_price" in [problem.kind for problem in app.status().problems]

    started.wait_event("call_refused", scope="team:b")
    assert [call.state for call in parallel.calls] == ["running"]
    (tmp_path / "release").touch()
    assert [call.state for call in parked(parallel).calls] == ["finished"]

    app.limit("tool:email", concurrency=1)
    andon_cli("price", "Our-Llama", "--input", "$1", "--output", 4, url=url).check_returncode()
    assert (limited.result(30), unpriced.result(30)) == (None, None)
    assert [(call.kind, call.name, call.usd) for call in limited.calls + unpriced.calls] == [
        ("tool", "email", Decimal("0.5")),
        ("model", "our-llama", Decimal("0.004")),
    ]


def test_the_call_of_a_killed_runner_is_unknown_though_its_worker_lives(started, tasks, tmp_path):
    job = tasks.crash.enqueue(str(marker := tmp_path / "pid"))
    os.kill(int(until(lambda: marker.exists() and marker.read_text(), 30)), signal.SIGKILL)
    started.wait_event("calls_vanished", timeout=40)
    assert [(call.state, call.usd) for call in job.calls] == [("unknown", Decimal("0.1025"))]


def test_a_silent_runner_keeps_its_place_but_a_call_that_its_job_has_lost_does_not(
    tasks, url, tmp_path
):
    busy = tasks.crunch.enqueue(str(marker := tmp_path / "pid"))
    careless = tasks.drop.enqueue(str(tmp_path / "release"))
    pid = int(until(lambda: marker.exists() and marker.read_text(), 30))
    until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    until(lambda: [call.state for call in careless.calls] == ["unknown"], 30)
    long_ago = "UPDATE andon.calls SET started_at = started_at - interval '1 min', seen_at = NULL"
    until(lambda: sql(url, "SELECT now() - pg_postmaster_start_time() > '6 s'")[0][0], 30)
    sql(url, long_ago)
    assert sql(url, "SELECT andon.close_vanished_calls()") == [(0,)]
    assert [call.state for call in busy.calls] == ["running"]
    os.kill(pid, signal.SIGCONT)
    (tmp_path / "release").touch()
    assert (busy.result(30), careless.result(30)) == (None, None)


def test_a_run_s_account_is_deleted_with_the_last_of_its_jobs(tasks, url):
    def accounts_after_deleting(*jobs):
        sql(url, "SELECT andon.delete_jobs(%s::bigint[])", [[job.id for job in jobs]])
        sql(url, "UPDATE andon.accounts SET expires_at = expires_at - interval '2 hours'")
        sql(url, "SELECT andon.tidy()")
        counts = "SELECT count(*), (SELECT count(*) FROM andon.account_keys) FROM andon.accounts"
        return sql(url, counts)[0]

    tasks.app.budget("all", usd=1, per="run")
    sql(url, "SELECT andon.retention('1 hour')")
    (root := tasks.parent.enqueue(1, 1)).result(30)
    (child := tasks.app.job(root.id + 1)).result(30)
    assert accounts_after_deleting() == (1, 1)
    assert accounts_after_deleting(root) == (1, 1)  # The child could still be retried.
    assert accounts_after_deleting(child) == (0, 0)


def test_no_job_waits_in_vain_or_is_told_of_an_approval_that_nobody_asked_for(tasks, url):
    app = tasks.app
    app.budget("team:a", usd=1, per="month")
    app.budget("team:b", usd=1, per="2s")
    app.budget("team:c", calls=0, per="run")
    unpriced = tasks.stepwise.using(scopes=["team:a"]).enqueue(1, "ollama/our-llama")
    hopeless = tasks.spendthrift.using(scopes=["team:b"]).enqueue()
    unrepeatable = tasks.once.using(scopes=["team:c"]).enqueue()
    parked(unpriced)
    sql(url, "SELECT andon.set_price('our-llama', 1, 4)")
    assert unpriced.result(30) is None
    until(lambda: hopeless.state in ("failed", "done"), 30)
    # It gets through only if a window turns between its cost and its call.
    assert hopeless.state == "done" or "parked twice" in str(hopeless.error)
    with pytest.raises(andon.JobFailed, match="andon budget team:c --calls 2 --per run"):
        unrepeatable.result(30)
