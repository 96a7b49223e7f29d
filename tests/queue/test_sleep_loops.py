"""A loop that sleeps keeps its slot for as long as that is cheaper than replaying it."""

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
"""


def test_only_short_sleeps_of_jobs_that_can_afford_it_keep_the_slot(worker, until):
    running = worker(APP)
    app, tasks = running.app, running.module.app.tasks
    short, once = (tasks[name].enqueue(3, 0.3) for name in ("poll", "once"))
    timed = tasks["poll"].using(timeout=60).enqueue(1, 30)
    long, beside = tasks["poll"].enqueue(1, 100), tasks["beside_a_wait"].enqueue()
    stopped = tasks["poll"].using(scopes=["a"]).enqueue(1, 30)
    staying = tasks["poll"].enqueue(1, 30)
    short.result(20), once.result(20)
    assert (short.attempt, once.attempt) == (2, 5)
    assert (short.finished_at - short.started_at).total_seconds() >= 0.9
    until(
        lambda: [(job.state, job.attempt) for job in (timed, long, beside)] == [("waiting", 2)] * 3
    )
    assert beside.run_at is not None
    assert (app.stop("a").state, staying.state) == ("quiet", "running")
    until(lambda: stopped.state == "stopped")

    running.signal()
    until(lambda: staying.state == "waiting")
    assert (staying.waiting_for, staying.failures) == ("sleep", 0)
