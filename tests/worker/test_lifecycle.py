"""Starting, draining and ending."""

import signal
import textwrap

import psutil
import pytest

from tests.support import gone, sql, until
from tests.worker.helpers import HANDLERS, fork_server, reaches

APP = "import andon\napp = andon.App()\n@app.task\nasync def nothing() -> int: return 1\n"


def test_a_drain_claims_no_more_and_lets_jobs_finish_or_reach_their_next_step(start, pulses, url):
    worker = start()
    tasks = worker.module
    finishing, stepping = tasks.plain.enqueue("finishing"), tasks.two_steps.enqueue("stepping")
    pulses.wait("finishing", "stepping")

    # As a service manager does it.
    for process in [psutil.Process(worker.pid), *worker.descendants()]:
        process.terminate()
    worker.wait_event("draining")
    late = tasks.shared.enqueue("late", "none")
    pulses.wait("finishing", "stepping", more=5)
    pulses.release("finishing", "stepping")

    assert worker.wait() == 0
    assert (finishing.state, late.state, late.attempt) == ("done", "queued", 0)
    assert (stepping.state, stepping.failures) == ("queued", 0)
    assert [step.name for step in stepping.steps] == ["first"]
    assert (worker.descendants(), sql(url, "SELECT FROM andon.executors")) == ([], [])
    start()
    assert (stepping.result(20), pulses.count("stepping.second")) == ("stepping", 1)


@pytest.mark.parametrize("ended_by", ["the drain's end", "a second signal"])
def test_what_is_still_running_is_handed_back(start, pulses, ended_by):
    worker = start("--drain", 0.2 if ended_by == "the drain's end" else 600)
    tasks = worker.module
    jobs = [tasks.shared.enqueue("async", leaves="task"), tasks.plain.enqueue("def")]
    if ended_by == "a second signal":
        jobs.append(tasks.isolated.enqueue("stubborn", "swallow"))
    once = tasks.shared_once.enqueue("once")
    pulses.wait("once", *[job.arguments["name"] for job in jobs])

    worker.signal(signal.SIGINT)
    worker.wait_event("draining")
    if ended_by == "a second signal":
        worker.signal(signal.SIGINT)

    assert worker.wait() == 0
    assert [(job.state, job.failures) for job in jobs] == [("queued", 0)] * len(jobs)
    assert once.state == "failed"
    assert worker.descendants() == []


def test_a_claim_that_is_on_its_way_when_the_drain_begins_is_given_back(start, pulses, url):
    worker = start()
    worker.module.shared.enqueue("first", "none").result(20)
    sql(
        url,
        """CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
               PERFORM pg_sleep(0.7); RETURN NEW;
           END $$;
           CREATE TRIGGER hold BEFORE UPDATE ON andon.jobs FOR EACH ROW
           WHEN (NEW.id > 0 AND NEW.stage = 'running') EXECUTE FUNCTION hold()""",
    )
    job = worker.module.plain_once.enqueue("job")
    asleep = "SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
    until(lambda: sql(url, asleep))

    worker.signal()

    assert worker.wait() == 0
    assert (job.state, job.attempt, pulses.count("job.start")) == ("queued", 0, 0)


def test_hooks_run_in_each_runner_around_its_jobs(worker):
    running = worker(
        """
        import asyncio, os, andon
        app = andon.App()
        held = {}

        @app.on_startup
        async def connect():
            held.update(pid=os.getpid(), loop=asyncio.get_running_loop())

        @app.on_shutdown
        async def disconnect():
            os.write(1, f"closed {held['pid']}\\n".encode())

        @app.on_shutdown
        def broken():
            raise ValueError("it does not keep the others from running")

        @app.task
        async def shared() -> int:
            assert held["loop"] is asyncio.get_running_loop()
            return held["pid"]

        @app.task
        def plain() -> int:
            return held["pid"]
        """
    )
    pids = {task.enqueue().result(20) for task in (running.module.shared, running.module.plain)}

    running.signal()

    assert running.wait() == 0
    assert [running.output.count(f"closed {pid}\n") for pid in pids] == [1, 1]
    assert len(running.events("hook_failed")) == 2


def test_a_runner_that_is_killed_is_replaced(start, pulses):
    worker = start()
    job = worker.module.shared.enqueue("job")
    pulses.wait("job")

    psutil.Process(pulses.pid("job")).kill()

    pulses.release("job")
    assert (job.result(20), job.failures) == ("job", 1)
    worker.wait_event("runner_died")


SABOTAGE = """
    import pathlib, sys, andon.cli, {module}
    owner = {module}.{owner}
    original = owner.{method}

    def broken(*args):
        if pathlib.Path(sys.argv[0]).with_name("break").exists():
            raise {error}("a bug")
        return original(*args)

    owner.{method} = broken
    andon.cli.main()
"""


@pytest.mark.parametrize(
    ("module", "part", "method", "error"),
    [
        ("andon.worker.supervisor.database_loop", "DatabaseLoop", "_listen", "RuntimeError"),
        ("andon.worker.supervisor.enforcer", "Enforcer", "tick", "RuntimeError"),
        ("andon.stop.renewer", "Renewer", "_renew", "SystemExit"),
    ],
)
def test_a_worker_whose_loop_dies_ends_with_its_work(
    spawn, url, pulses, tmp_path, module, part, method, error
):
    source = SABOTAGE.format(module=module, owner=part, method=method, error=error)
    (script := tmp_path / "sabotage.py").write_text(textwrap.dedent(source))
    sql(url, """SELECT andon.enqueue('plain', '{"name": "job"}')""")
    env = {"ANDON_DATABASE_URL": url, "PULSES": pulses.folder}
    worker = spawn("python", script, "worker", HANDLERS, env=env)
    pulses.seen("job")

    (tmp_path / "break").touch()

    assert worker.wait() == 1
    assert gone(pulses.pid("job"))


def test_a_runner_whose_canceller_dies_is_replaced(worker):
    running = worker(
        """
        import time, andon
        app = andon.App()

        @app.task(retries=0)
        def sabotage():
            app.host.tidy = None
            time.sleep(600)
        """
    )
    job = running.module.sabotage.enqueue()
    reaches(job, "failed")
    assert job.error == "its process ended with code 1"


def test_a_worker_whose_alert_process_dies_ends(worker):
    running = worker(APP + "app.on_alert = print")
    running.module.nothing.enqueue().result(20)

    min(fork_server(running).children(), key=lambda each: (each.create_time(), each.pid)).kill()

    assert running.wait() == 1
    assert "the app's callbacks has died" in running.output


def test_it_waits_for_a_database_that_is_not_there_yet(worker, url, link):
    link.cut()
    running = worker(APP, via=link.url(url), wait=False)
    running.wait_event("renewal_failed")
    assert running.events("idle") == []

    link.heal()

    assert running.module.nothing.enqueue().result(20) == 1


def test_the_usual_mistakes_end_it_with_their_cause(spawn, url, blank_url, owner, tmp_path):
    (tmp_path / "good.py").write_text(APP)
    (tmp_path / "empty.py").write_text("import andon\napp = andon.App()")
    (tmp_path / "broken.py").write_text("import andon\nimport no_such_library")
    (tmp_path / "hook.py").write_text(APP + "@app.on_startup\ndef hook(): 1 / 0")
    wrong = url.replace(owner.password, "hunter2")
    mistakes = [
        ("absent:app", url, 2, 'no module "absent"'),
        ("good:wrong", url, 2, "Try good:app"),
        ("empty:app", url, 2, "has no tasks"),
        ("broken:app", url, 1, "No module named 'no_such_library'"),
        ("hook:app", url, 1, "ZeroDivisionError"),
        ("good:app", blank_url, 1, "andon migrate"),
        ("good:app", wrong, 1, "Check the user and password"),
        ("good:app", None, 2, "ANDON_DATABASE_URL"),
    ]
    workers = [
        spawn("andon", "worker", app, env={"ANDON_DATABASE_URL": given}, cwd=tmp_path)
        for app, given, _, _ in mistakes
    ]
    for worker, (app, _, code, words) in zip(workers, mistakes, strict=True):
        assert worker.wait(60) == code, worker.output
        assert words in worker.output
        assert ("Traceback" in worker.output) == (app == "hook:app")
        assert "hunter2" not in worker.output
        assert "idle" not in worker.output


def test_a_runner_that_ends_leaves_the_apps_temporary_folder_to_the_others(worker, tmp_path):
    started = worker(f"""
        import tempfile, time, andon
        app = andon.App()
        folder = tempfile.TemporaryDirectory(prefix="shared", dir={str(tmp_path)!r})
        @app.task(timeout=0.1, retries=0)
        def slow():
            time.sleep(60)
    """)
    [folder] = tmp_path.glob("shared*")
    [runner] = fork_server(started).children()
    started.module.slow.enqueue()
    until(lambda: gone(runner.pid))
    started.module.folder.cleanup()
    assert folder.exists()
