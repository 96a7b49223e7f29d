"""Code that works in a plain program works in a job, and its failures can be seen."""

import sys

import pytest

import andon
from tests.support import until
from tests.worker.helpers import reaches


def test_what_works_under_asyncio_run_works_in_a_job(worker):
    running = worker(
        """
        import asyncio, andon, nest_asyncio
        app = andon.App()

        async def one():
            return 1

        @app.task(retries=0)
        async def own_group() -> int:
            child = await asyncio.create_subprocess_exec("false", process_group=0)
            return await child.wait()

        @app.task(retries=0)
        async def nested() -> int:
            nest_asyncio.apply()
            async with asyncio.timeout(20):
                return asyncio.run(asyncio.wait_for(one(), 20))
        """
    )
    assert running.module.own_group.enqueue().result(20) == 1
    # On later Pythons, nest_asyncio does not work under asyncio.run either.
    if sys.version_info < (3, 14):
        assert [job.result(20) for job in running.module.nested.enqueue_many([{}] * 5)] == [1] * 5


def test_threaded_jobs_and_blocking_steps_all_run_at_once(worker):
    running = worker(
        """
        import os, threading, andon
        app = andon.App()
        everyone = threading.Barrier(120, timeout=30)

        @app.task(threaded=True, retries=0)
        def threaded() -> int:
            andon.current_job().step("meet", everyone.wait)
            return os.getpid()

        @app.task(retries=0)
        async def stepping() -> int:
            await andon.current_job().astep("meet", everyone.wait)
            return os.getpid()
        """,
        "--concurrency",
        120,
    )
    tasks = running.module
    jobs = tasks.threaded.enqueue_many([{}] * 60) + tasks.stepping.enqueue_many([{}] * 60)
    assert len({job.result(40) for job in jobs}) == 1


@pytest.mark.parametrize("made", ["at import", "in a job"])
def test_with_sentry_and_opentelemetry_threads_run_and_failures_are_reported(worker, made):
    running = worker(
        """
        import asyncio, functools, logging, os, threading, andon, sentry_sdk
        from opentelemetry.sdk.trace import TracerProvider, export
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        from sentry_sdk.integrations.logging import LoggingIntegration
        app, reported = andon.App(), []

        class Transport(sentry_sdk.transport.HttpTransport):
            def _send_envelope(self, envelope):
                if event := envelope.get_event():
                    reported.append(event["exception"]["values"][0]["type"])

        @functools.cache
        def set_up():
            sentry_sdk.init(
                "http://key@127.0.0.1:9/1",
                transport=Transport,
                integrations=[LoggingIntegration(event_level=logging.ERROR)],
                auto_enabling_integrations=False,
            )

        if os.environ.get("MADE") == "at import":
            set_up()

        @app.task(retries=0)
        async def first():
            set_up()
            TracerProvider().add_span_processor(export.BatchSpanProcessor(InMemorySpanExporter()))
            raise ValueError(os.getpid())

        @app.task(retries=0)
        async def second() -> list[str]:
            thread = threading.Thread(target=reported.append, args=[str(os.getpid())])
            sentry_sdk.flush(20)
            thread.start()
            thread.join()
            return reported
        """,
        env={"MADE": made},
    )
    reaches(first := running.module.first.using(scopes=["tenant:a"]).enqueue(), "failed")

    assert running.app.stop("tenant:a").state == "quiet"

    assert running.module.second.enqueue().result(30) == first.error.split(": ")


def test_threaded_is_for_a_def_that_is_not_isolated():
    async def waits(): ...

    with pytest.raises(andon.UsageError, match="is for a def"):
        andon.App().task(threaded=True)(waits)
    with pytest.raises(andon.UsageError, match="not both"):
        andon.App().task(threaded=True, isolated=True)(lambda: None)


FAILING = """
    import asyncio, logging, os, andon
    app = andon.App()

    def note(*words):
        with open(os.environ["NOTES"], "a") as file:
            print(*words, file=file)

    class Tracker(logging.Handler):
        def emit(self, record):
            if record.exc_info and record.event.startswith("job_"):
                note("logged", record.levelname, record.exc_info[0].__name__)

    if "NOTES" in os.environ:
        logging.getLogger().addHandler(Tracker())

    @app.on_failure
    def broken(job, error):
        raise RuntimeError("it does not keep the others from running")

    @app.on_failure
    async def failed(job, error):
        note("hook", job.id, type(error).__name__)

    class Odd(Exception):
        def __getattr__(self, name):
            raise KeyError(name)

        def __bool__(self):
            return False

    @app.task(retries=1, backoff=0)
    def plain():
        raise ValueError("broken")

    @app.task(retries=0)
    async def odd():
        raise Odd("429")

    @app.task(retries=0, timeout=0.1)
    async def slow():
        await asyncio.sleep(600)

    @app.task(retries=0)
    def crashes():
        os._exit(3)
"""


def test_each_failure_reaches_the_apps_log_handlers_and_the_last_its_hooks(worker, tmp_path):
    (notes := tmp_path / "notes").touch()
    running = worker(FAILING, env={"NOTES": notes})
    expected, errors = [], []
    for name, error in [
        ("plain", "ValueError"),
        ("odd", "Odd"),
        ("slow", "JobFailed"),
        ("crashes", "JobFailed"),
    ]:
        reaches(job := getattr(running.module, name).enqueue(), "failed")
        errors.append(job.error)
        expected += ["logged WARNING ValueError"] * (name == "plain")
        expected += [f"logged ERROR {error}", f"hook {job.id} {error}"]
        until(
            lambda lines=expected: notes.read_text().splitlines() == lines, message=notes.read_text
        )

    assert (errors[0], errors[2]) == ("ValueError: broken", "timed out after 0.1 s")
    # Newer Pythons can format this exception themselves, and add its module and a note.
    assert errors[1].removeprefix("tasks.").splitlines()[0] == "Odd: 429"
    running.wait_event("hook_failed", count=4)
    assert len(running.events("job_failed")) == 4


def test_pools_that_jobs_left_do_not_hold_up_the_shut_down(worker):
    running = worker(
        """
        import concurrent.futures, time, andon
        app = andon.App()
        pools = []

        @app.task
        def parallel() -> list[int]:
            import joblib
            for kind in ("ProcessPoolExecutor", "ThreadPoolExecutor"):
                pools.append(getattr(concurrent.futures, kind)(1))
                pools[-1].submit(time.sleep, 600)
            return joblib.Parallel(n_jobs=2)(joblib.delayed(abs)(-n) for n in range(3))
        """
    )
    assert running.module.parallel.enqueue().result(60) == [0, 1, 2]

    running.signal()

    assert running.wait() == 0
    assert running.events("runner_killed", "runner_died", "alert") == []


GROWING = """
    import os, andon
    app = andon.App()
    kept = []

    def grow(megabytes: int = 0) -> int:
        kept.append(b"x" * (megabytes << 20))
        return os.getpid()

    plain = app.task(name="plain")(grow)

    @app.task
    async def shared(megabytes: int = 0) -> int:
        return await andon.current_job().astep("grow", grow, megabytes)
"""


def test_a_runner_is_renewed_after_so_many_jobs(worker):
    tasks = worker(GROWING, "--max-jobs", 3).module
    for task in (tasks.plain, tasks.shared):
        jobs = task.enqueue_many([{}] * 12)
        pids = [job.result(20) for job in jobs]
        assert max(map(pids.count, pids)) <= 3
        assert {job.failures for job in jobs} == {0}


def test_a_runner_is_renewed_once_it_is_too_large(worker):
    tasks = worker(GROWING, "--max-memory", " 0.2 gb", "--concurrency", 1).module
    for task in (tasks.plain, tasks.shared):
        pids = [task.enqueue(size).result(20) for size in (0, 200, 0)]
        assert pids[0] == pids[1] != pids[2]


@pytest.mark.parametrize("size", ["lots", "1,5GB", "-1", "500b", "536870912", ""])
def test_a_size_that_is_unclear_is_refused(andon_cli, size):
    refused = andon_cli("worker", "tasks:app", "--max-memory", size)
    assert (refused.returncode, "--max-memory is" in refused.stderr) == (2, True)


def test_a_slow_start_up_hook_takes_nothing_from_a_jobs_timeout(worker):
    running = worker(
        """
        import time, andon
        app = andon.App()
        app.on_startup(lambda: time.sleep(1))

        @app.task
        async def other(): ...

        @app.task(timeout=0.8, retries=0)
        def predict() -> int:
            return 1
        """
    )
    assert running.module.predict.enqueue().result(20) == 1
