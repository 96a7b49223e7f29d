"""A loop that sleeps keeps its slot for as long as that is cheaper than replaying it."""

import time

APP = """
import asyncio, andon
from andon.queue import current

app = andon.App()
# So that one stored step pays for any stay, however slow the machine is.
app.on_startup(lambda: setattr(current, "STAY_PER_STEP", 60))

async def poll(turns: int, pause: float):
    job = andon.current_job()
    await job.asleep(0.3)
    for _ in range(turns):
        await job.asleep(pause)

app.task(name="poll")(poll)
app.task(name="once", retries=0)(poll)

@app.task
async def beside_a_wait():
    job = andon.current_job()
    await job.asleep(0.3)
    await asyncio.gather(job.asleep(30), job.await_for("go"))

@app.task
def blocking():
    job = andon.current_job()
    job.sleep(0.3)
    job.sleep(30)

@app.task
async def awaiting(beside_a_step: bool):
    job = andon.current_job()
    await job.asleep(0.3)
    steps = [job.astep("work", asyncio.sleep, 30)] if beside_a_step else []
    await asyncio.gather(job.asleep(30), *steps)
"""


def test_only_short_sleeps_of_jobs_that_can_afford_it_keep_the_slot(worker, until):
    running = worker(APP)
    tasks = running.module.app.tasks
    short, once = (tasks[name].enqueue(3, 0.3) for name in ("poll", "once"))
    timed = tasks["poll"].using(timeout=60).enqueue(1, 30)
    long, beside = tasks["poll"].enqueue(1, 100), tasks["beside_a_wait"].enqueue()
    staying = tasks["poll"].enqueue(1, 30)
    short.result(20), once.result(20)
    assert (short.attempt, once.attempt) == (2, 5)
    assert (short.finished_at - short.started_at).total_seconds() >= 0.9
    until(
        lambda: [(job.state, job.attempt) for job in (timed, long, beside)] == [("waiting", 2)] * 3
    )
    assert beside.run_at is not None
    assert staying.state == "running"

    running.signal()
    until(lambda: staying.state == "waiting")
    assert (staying.waiting_for, staying.failures) == ("sleep", 0)


def test_a_stop_leaves_a_job_waiting_if_it_only_slept_in_its_slot(worker, until):
    running = worker(APP)
    app, tasks = running.app, running.module.app.tasks
    jobs = [tasks["awaiting"].using(scopes=["a"]).enqueue(each) for each in (True, False)]
    jobs.append(tasks["blocking"].using(scopes=["a"]).enqueue())
    until(lambda: [len(job.steps) for job in jobs] == [2] * 3)
    time.sleep(0.3)  # Until they have heard that the sleep is stored.
    receipt = app.stop("a")
    assert receipt.state == "quiet"
    assert [job.state for job in jobs] == ["stopped", "waiting", "waiting"]
    assert [(job.waiting_for, job.failures) for job in jobs[1:]] == [("sleep", 0)] * 2
    assert all(job.run_at for job in jobs[1:])
    app.resume("a", receipt.epoch)
    assert [job.state for job in jobs] == ["stopped", "waiting", "waiting"]
