"""The app's `on_failure` hooks hear of the jobs that fail because their whole worker is lost."""

APP = """
import andon

app = andon.App()
app.task(name="once", retries=0)(lambda: None)

@app.on_failure
def report(job, error):
    print(f"hook: job {job.id} is {job.state}: {error}", flush=True)
"""


def test_one_worker_that_has_the_task_tells_its_hooks(app, url, sql, hand, worker):
    other, once = (app.task(name=name, retries=0)(lambda: None) for name in ("other", "once"))
    lost = hand()
    unknown, job, retried = other.enqueue(), once.enqueue(), once.enqueue()
    lost.claim()
    assert lost.call("rescue", lost.id, None) == 3
    app.retry(retried)
    running = worker(APP)
    running.wait_for(f"hook: job {job.id} is failed: its worker was lost")
    assert sql(url, "SELECT job FROM andon.lost_failures") == [(unknown.id,)]
