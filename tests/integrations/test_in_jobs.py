"""The adapters in the jobs of a real worker."""

from pathlib import Path

from tests.support import until

SOURCE = """
import andon
from tests.integrations import frameworks
from tests.integrations.scene import HANG, Scene

app = andon.App()


def make_scene(plot):
    scene, job = Scene(app, None), andon.current_job()
    scene.turns = [["lookup", "email"]] if plot == "parallel" else [["email"]]
    if plot == "hang" and job.attempt == 1:
        scene.at["email"] = HANG
    return scene


@app.task(name="blocking")
def blocking(framework: str, plot: str) -> str:
    return getattr(frameworks, framework)(make_scene(plot), "sync")()


@app.task(name="awaited", scopes=["tenant:acme"])
async def awaited(framework: str, plot: str) -> str:
    return await getattr(frameworks, framework)(make_scene(plot), "async").arun()
"""
FRAMEWORKS = ("langchain", "openai_agents", "pydantic_ai")


def test_a_stopped_tool_parks_a_job_and_a_stop_of_its_own_scope_ends_it(worker, url, sql):
    root = Path(__file__).parents[2]
    running = worker(SOURCE, "--processes", 1, env={"PYTHONPATH": root})
    app, tasks = running.app, running.module

    def all_become(jobs, state):
        def states():
            return [app.job(job).state for job in jobs]

        until(lambda: set(states()) == {state}, 40, lambda: f"{states()}\n{running.output}")

    epoch = app.stop("tool:email", timeout=0).epoch
    jobs = [tasks.awaited.enqueue(each, "parallel") for each in FRAMEWORKS]
    jobs.append(tasks.blocking.enqueue("pydantic_ai", "parallel"))
    all_become(jobs, "waiting")
    assert not sql(url, "SELECT FROM andon.calls WHERE action = 'email'")
    app.resume("tool:email", epoch)
    assert [job.result(60) for job in jobs] == ["answer"] * 4
    recorded = sql(url, "SELECT job FROM andon.calls WHERE action = 'email' ORDER BY job")
    assert recorded == [(job.id,) for job in jobs]

    in_flight = "SELECT FROM andon.calls WHERE action IS NOT NULL AND ended_at IS NULL"
    for scope in ("tool:email", "tenant:acme"):
        jobs = [tasks.awaited.enqueue(each, "hang") for each in FRAMEWORKS]
        until(lambda: len(sql(url, in_flight)) == 3)
        receipt = app.stop(scope)
        assert receipt.state == "quiet"
        all_become(jobs, "stopped")
        app.resume(scope, receipt.epoch)
    assert not running.events(level="error")
