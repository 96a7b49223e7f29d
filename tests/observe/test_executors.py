"""What the status and the alerts say of overdue stops, and of executors that sleep or die."""

import json
import signal

import pytest

import andon
from andon.stop import overdue
from tests.support import andon_cli, gone, sql, until

TASKS = """
import os
import time
import andon

app = andon.App()

@app.task
def nap():
    andon.current_job().progress(os.getpid())
    time.sleep(600)
"""


@pytest.fixture
def app(url):
    with andon.App(url) as app:
        yield app


def problems(app):
    return {problem.kind: problem for problem in app.status().problems}


def outcomes(receipt):
    return {each.name: each.outcome for each in receipt.executors}


def test_work_that_outlasts_a_stop_is_a_problem_and_an_alert(url, app, monkeypatch):
    alerts = []
    monkeypatch.setattr(overdue, "SECONDS", 0.5)
    with andon.App(url, name="deaf", on_alert=alerts.append) as agent:
        with agent.guard("agent:aria"):
            sql(url, "SELECT andon.stop('agent:aria')")
            [alert] = until(lambda: alerts)
            status = app.status()
            [executor], [stop], [problem] = status.executors, status.stops, status.problems
            assert (alert.kind, alert.subject, stop.state) == ("overdue_stop", "1", "sealed")
            assert f"deaf (pid {executor.pid} on {executor.host}) is still" in problem.cause
            assert (alert.cause, executor.overdue) == (problem.cause, True)
            sql(
                url,
                """ALTER TABLE andon.log DISABLE TRIGGER append_only;
                   UPDATE andon.log SET at = at - interval '15 s'""",
            )
            assert andon_cli("status", url=url).returncode == 1
        until(lambda: alerts[-1].resolved)
        status = app.status()
        assert (status.problems, status.stops[0].state, status.stops[0].known) == (
            [],
            "quiet",
            True,
        )


def test_a_stop_that_nobody_watched_shows_its_stage(url, role_url):
    sql(url, "SELECT andon.enqueue('t', delay => '1h'), andon.stop('task:t'), andon.stop('typo')")
    for kind in ("viewer", "operator"):
        with andon.App(role_url(kind)) as app:
            stops = app.status().stops
        assert [(stop.state, stop.known) for stop in stops] == [("quiet", True), ("quiet", False)]


def test_a_stop_whose_observer_left_early_is_not_said_to_match_nothing(url):
    def leave(receipt):
        raise KeyboardInterrupt

    sql(url, "SELECT andon.enqueue('t', delay => '1h'), andon.stop('task:t')")
    with andon.App(url) as app:
        with pytest.raises(KeyboardInterrupt):
            app.receipt(1, on_change=leave)
        assert [(stop.state, stop.known) for stop in app.status().stops] == [("quiet", True)]


def test_a_process_that_wakes_to_a_dead_connection_sends_no_alert(url, admin_url, link, spawn):
    program = f"""
import andon, time
app = andon.App({link.url(url)!r}, lease=0.5, on_alert=lambda alert: print("ALERT", alert.kind))
with app.guard("agent:aria"):
    print("ready")
time.sleep(600)"""
    agent = spawn("python", "-u", "-c", program)
    agent.wait_for("ready")
    agent.signal(signal.SIGSTOP)
    silent = "SELECT serial FROM andon.executors WHERE renewed_at < now() - interval '2.1 s'"
    [(serial,)] = until(lambda: sql(url, silent))
    sql(
        admin_url,
        """SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity
           WHERE datname = current_database() AND pid <> pg_backend_pid()""",
    )
    agent.signal(signal.SIGCONT)
    until(lambda: sql(url, "SELECT 1 FROM andon.executors WHERE serial > %s", [serial + 5]))
    assert "ALERT" not in agent.output
    link.close()
    agent.wait_for("ALERT cut_off")


def test_a_killed_worker_is_known_to_have_stopped_and_is_cleared_by_a_successor(worker, app, url):
    first = worker(TASKS, "--name", "first", "--lease", 1)
    job = first.module.nap.enqueue()
    runner = until(lambda: job.progress)
    first.signal(signal.SIGKILL)
    died = until(lambda: [each for each in app.status().problems if "has died" in each.message])
    assert gone(runner)
    assert f"pid {first.pid} on " in died[0].message
    assert "andon dismiss first" in died[0].fix
    assert app.stop("tenant:a").state == "quiet"

    worker(TASKS, "--name", "other", "--queue", "other", "--rescue-after", 0).wait_event("rescued")
    assert "cut_off" in problems(app)
    worker(TASKS, "--name", "second")
    until(lambda: not problems(app))
    assert [each.name for each in app.status().executors] == ["other", "second"]


def test_dismissing_a_silent_worker_proves_nothing(worker, app, url):
    frozen = worker(TASKS, "--name", "frozen", "--lease", 1)
    frozen.signal(signal.SIGSTOP)
    assert f"pid {frozen.pid} on " in until(lambda: problems(app).get("cut_off")).fix
    dismissed = andon_cli("dismiss", "frozen", "--json", url=url)
    assert json.loads(dismissed.stdout) == {"dismissed": 1}
    assert not problems(app)
    receipt = app.stop("all")
    assert (receipt.state, outcomes(receipt)) == ("presumed", {"frozen": "expired"})

    frozen.signal(signal.SIGCONT)
    until(lambda: [each.state for each in app.status().executors] == ["stopped"])
    for name, said in (("frozen", "is renewing"), ("nobody", "no executor is named")):
        assert said in andon_cli("dismiss", name, url=url).stderr


def test_a_runner_that_is_interrupted_as_it_exits_reports_no_death(worker, app):
    source = f"""{TASKS}
import sys

class Interrupted:
    write = len

    def flush(self):
        raise KeyboardInterrupt

@app.task
def spoil():
    sys.stdout = Interrupted()
    return os.getpid()
"""
    tasks = worker(source, "--name", "alive", "--max-jobs", 1).module
    runner = tasks.spoil.enqueue().result(20)
    until(lambda: gone(runner))
    job = tasks.nap.enqueue()
    until(lambda: job.progress)
    assert [each.died for each in app.status().executors] == [False]
    assert outcomes(app.stop("all")) == {"alive": "stopped"}
