"""In a job, another `App` for the worker's database is part of that worker."""

from andon.schema.migrate import grant, migrate
from tests.support import sql

APP = """
import os, time
from pathlib import Path
import psutil
import andon

app, made_at_import = andon.App(), [andon.App()]

def connections():
    return len(psutil.Process().net_connections("tcp"))

@app.task
def uses_others() -> list[int]:
    [early] = made_at_import
    for other in (early, andon.App()):
        with other.guard("tenant:a", action="mail"):
            other.job(other.enqueue("later", {}, delay="1h"))
    early.close()
    with early.guard("tenant:a"):
        counts = [connections()]
    with andon.App(os.environ["ELSEWHERE"]) as elsewhere:
        elsewhere.limits()
        return [*counts, connections()]

@app.task
def guarded_by_another() -> None:
    with andon.App().guard("tenant:b") as permit:
        (Path(__file__).parent / "inside").touch()
        while True:
            permit.check()
            time.sleep(0.01)
"""


def test_it_opens_no_connection_and_its_guards_are_stopped(
    worker, url, blank_url, make_role, tmp_path, until
):
    migrate(blank_url)
    grant(url, (role := make_role("agents", "CONNECTION LIMIT 6")).name, "worker")
    running = worker(APP, via=role.url(url), env={"ELSEWHERE": blank_url})
    job = running.module.uses_others.enqueue()
    assert job.result(20) == [0, 1]
    assert sql(url, "SELECT parent FROM andon.jobs WHERE task = 'later'") == [(job.id,)] * 2

    job = running.module.guarded_by_another.enqueue()
    until((tmp_path / "inside").exists)
    assert running.app.stop("tenant:b").state == "quiet"
    until(lambda: job.state == "stopped")
