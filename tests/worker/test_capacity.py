"""Jobs are claimed only for runners that are ready, and a worker's connections stay few."""

import sys

import psycopg
import pytest

from andon.schema.migrate import grant
from andon.worker.supervisor.capacity import StartTimer
from tests.support import andon_cli, sql, until

APP = """
import asyncio, multiprocessing, os, time
from pathlib import Path
import andon

HERE = Path(__file__).parent

def password():
    if (HERE / "hang").exists():
        (HERE / "hang").unlink()
        time.sleep(600)
    return (HERE / "password").read_text()

app = andon.App(password=password if "ROTATES" in os.environ else None)

def wait_for(name):
    while not (HERE / name).exists():
        time.sleep(0.01)

@app.on_startup
def connect():
    if (HERE / "down").exists():
        os.write(1, b"started while down\\n")
        (waiting := HERE / f"waiting-{os.getpid()}").touch()
        wait_for("up")
        waiting.unlink()

@app.task
async def quick(n: int = 0) -> int:
    return await andon.current_job().astep("same", int, n)

@app.task(retries=0, timeout=5)
def plain() -> int:
    return 1

@app.task(retries=0)
def agent(n: int) -> int:
    job = andon.current_job()
    job.step("first", int)
    quick.enqueue(n)
    (HERE / f"at-{n}").touch()
    wait_for("go")
    return job.step("second", int, n)

@app.task
async def blocked() -> int:
    return (await quick.using(unique="taken").aenqueue()).id

@app.task
def forks() -> int:
    child = multiprocessing.get_context("fork").Process(target=quick.enqueue, args=[77])
    child.start()
    child.join()
    return andon.current_job().step("after", int, child.exitcode)
"""


def test_many_jobs_with_steps_share_six_connections(worker, url, make_role, tmp_path):
    role = make_role("agents", "CONNECTION LIMIT 6")
    grant(url, role.name, "worker")
    running = worker(APP, "--concurrency", 25, via=role.url(url))
    jobs = running.module.agent.enqueue_many([{"n": n} for n in range(20)])
    until(lambda: len(list(tmp_path.glob("at-*"))) == 20, 60)
    (tmp_path / "go").touch()
    assert [job.result(30) for job in jobs] == list(range(20))
    assert running.module.forks.enqueue().result(20) == 0
    assert "77" in running.app.jobs(task="quick")[0].preview
    assert "too many" not in running.output


def test_jobs_that_wait_for_a_lock_hold_up_no_others_and_are_reported(worker, url):
    running = worker(APP)
    tasks = running.module
    with psycopg.connect(url) as holder:
        taken = tasks.quick.using(conn=holder, unique="taken", delay="1h").enqueue()
        blocked = tasks.blocked.enqueue_many([{}] * 5)
        until(lambda: all(job.state == "running" for job in blocked))
        assert tasks.quick.enqueue(7).result(20) == 7
        assert "for a lock, in andon." in running.wait_event("alert", kind="stalled")["cause"]
        until(lambda: andon_cli("status", url=url).returncode == 1)
    assert {job.result(20) for job in blocked} == {taken.id}
    running.wait_event("alert_resolved", kind="stalled")


def test_through_a_pooler_too_jobs_that_wait_for_a_lock_hold_up_no_others(worker, url, pgbouncer):
    tasks = worker(APP, via=pgbouncer.url(url)).module
    with psycopg.connect(url) as holder:
        taken = tasks.quick.using(conn=holder, unique="taken", delay="1h").enqueue()
        blocked = tasks.blocked.enqueue_many([{}] * 5)
        until(lambda: all(job.state == "running" for job in blocked))
        assert tasks.quick.enqueue(7).result(20) == 7
    assert {job.result(20) for job in blocked} == {taken.id}


@pytest.mark.parametrize("pooled", [False, True], ids=["direct", "pooled"])
def test_a_stopped_jobs_enqueue_does_not_land_once_its_lock_is_free(pooled, worker, url, request):
    running = worker(APP, via=request.getfixturevalue("pgbouncer").url(url) if pooled else url)
    waiting = """SELECT FROM pg_stat_activity
                 WHERE wait_event_type = 'Lock' AND datname = current_database()"""
    with psycopg.connect(url) as holder:
        running.module.quick.using(conn=holder, unique="taken").enqueue()
        running.module.blocked.enqueue()
        until(lambda: sql(url, waiting))
        assert running.app.stop("task:blocked").state == "quiet"
        until(lambda: not any(sql(url, waiting) for _ in range(10)))
        holder.rollback()
    assert running.module.plain.enqueue().result(20) == 1
    assert running.app.jobs(task="quick") == []


def test_a_hung_hook_takes_no_job_and_no_timeout_and_is_reported(worker, tmp_path):
    running = worker(APP, "--concurrency", 3)
    (tmp_path / "down").touch()
    jobs = running.module.plain.enqueue_many([{}] * 4)
    # At first they keep their places at the front of the queue, and then others go ahead.
    assert running.module.quick.enqueue(7).result(30) == 7
    assert "start-up hook" in running.wait_event("alert", kind="stalled", timeout=40)["cause"]
    assert {(job.refresh().state, job.attempt) for job in jobs} == {("queued", 0)}
    (tmp_path / "up").touch()
    assert [job.result(20) for job in jobs] == [1] * 4
    running.wait_event("alert_resolved", kind="stalled")


def test_a_runner_that_becomes_ready_during_a_claim_is_not_started_again(worker, url, tmp_path):
    running = worker(APP, "--concurrency", 3)
    (tmp_path / "down").touch()
    job = running.module.plain.enqueue()
    until(lambda: list(tmp_path.glob("waiting-*")))
    with psycopg.connect(url) as holder:
        holder.execute("SELECT pg_advisory_xact_lock(andon._limits_lock())")
        running.module.quick.enqueue()
        until(lambda: sql(url, "SELECT FROM pg_stat_activity WHERE wait_event = 'advisory'"))
        (tmp_path / "up").touch()
        until(lambda: not list(tmp_path.glob("waiting-*")))
    assert job.result(20) == 1

    running.signal()

    assert running.wait() == 0
    assert running.output.count("started while down") == 1


def test_a_start_is_given_up_only_if_earlier_ones_were_much_quicker():
    starts = StartTimer()
    starts.started(1, "sync", 0)
    assert (starts.slow(10), starts.slow(20), starts.hung(1000)) == (None, (1, 20), [])
    starts.ready(1, 100)
    starts.started(2, "sync", 100)
    assert (starts.slow(250), starts.hung(850), starts.hung(950)) == (None, [], [2])


def test_with_few_files_it_runs_fewer_jobs_at_once(spawn, url, tmp_path):
    (tmp_path / "tasks.py").write_text(APP)
    command = ("prlimit", "--nofile=64:64", sys.executable, "-m", "andon", "worker", "tasks:app")
    running = spawn(*command, "--concurrency", 30, "--db", url, cwd=tmp_path)
    running.wait_for("allows only 6 runners")
    sql(
        url,
        "SELECT andon.enqueue('agent', jsonb_build_object('n', n)) FROM generate_series(1, 30) n",
    )
    until(lambda: len(list(tmp_path.glob("at-*"))) == 5)
    (tmp_path / "go").touch()
    until(lambda: sql(url, "SELECT count(*) FROM andon.history WHERE state = 'done'") == [(60,)])
    assert "Traceback" not in running.output


def test_a_worker_asks_the_app_for_a_password_that_has_rotated(
    worker, url, admin_url, make_role, tmp_path
):
    role = make_role("rotating")
    grant(url, role.name, "worker")
    (tmp_path / "password").write_text(role.password)
    without_password = role.url(url).replace(f":{role.password}@", "@")
    running = worker(APP, "--db", without_password, env={"ROTATES": 1})
    sql(admin_url, f"ALTER ROLE {role.quoted} PASSWORD 'second-password'")
    sql(
        admin_url,
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = %s",
        [role.name],
    )
    running.wait_for("password authentication failed")
    # One call of the function never returns.
    (tmp_path / "hang").touch()
    until(lambda: not (tmp_path / "hang").exists())
    (tmp_path / "password").write_text("second-password")
    assert running.module.quick.enqueue(7).result(30) == 7
    assert "second-password" not in running.output
    assert running.events("alert", kind="blind") == []
