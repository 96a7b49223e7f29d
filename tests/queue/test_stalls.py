"""A due job that somebody's transaction has locked is noticed, in whichever stage it waits."""

import psycopg
import pytest

from andon.queue.stall_watch import StallWatch

DUE = "UPDATE andon.jobs SET run_at = now()"


def delayed(app, task, worker, lock):
    task.using(delay="1h").enqueue()
    lock(DUE)


def sleeping(app, task, worker, lock):
    task.enqueue()
    worker.report(*worker.claim(), "waiting", waiting_for="sleep")
    lock(DUE)


def ready(app, task, worker, lock):
    task.enqueue()
    lock()


def under_a_lifted_stop(app, task, worker, lock):
    epoch = app.stop("tenant:a", timeout=0).epoch
    task.enqueue()
    lock()
    app.resume("tenant:a", epoch)


def under_a_new_limit(app, task, worker, lock):
    task.enqueue()
    lock()
    app.limit("tenant:a", concurrency=5)


def under_a_removed_limit(app, task, worker, lock):
    app.limit("tenant:a", concurrency=5)
    task.enqueue()
    lock()
    app.limit("tenant:a")


def under_one_removed_limit_of_two(app, task, worker, lock):
    app.limit("other", concurrency=5)
    under_a_removed_limit(app, task, worker, lock)


def among_many_full_limits(app, task, worker, lock):
    app.limit("tenant:a", concurrency=1)
    app.limit("paused:*", concurrency=0)
    task.enqueue()
    app.task(name="other", scopes="paused:{n}")(lambda n: None).enqueue_many(
        {"n": n} for n in range(500)
    )
    lock()


def stuck(worker):
    watch = StallWatch()
    for _ in range(2):
        worker.pool.run(watch.look(worker.claimer.arrays, came_short=True))
    return watch.stuck_job


@pytest.mark.parametrize(
    "arrange",
    [
        delayed,
        sleeping,
        ready,
        under_a_lifted_stop,
        under_a_new_limit,
        under_a_removed_limit,
        under_one_removed_limit_of_two,
        among_many_full_limits,
    ],
)
def test_a_locked_job_is_seen_with_its_locker(app, url, sql, hand, arrange):
    task = app.task(name="t", scopes=["tenant:a"])(lambda: None)
    worker = hand()
    with psycopg.connect(url) as locker:

        def lock(first=None):
            if first:
                sql(url, first)
            locker.execute("SELECT andon.signal(1, 'x')")

        arrange(app, task, worker, lock)
        worker.hear()
        assert worker.claim() == []
        assert (stuck(worker).id, stuck(worker).pid) == (1, locker.info.backend_pid)
    assert [job.id for job in worker.claim() + worker.claim()] == [1]
    assert stuck(worker) is None


def test_a_locked_job_that_this_worker_could_not_run_is_no_stall(app, url, sql, hand):
    task = app.task(name="t")(lambda: None).using(delay="1h")
    worker = hand()
    task.using(queue="other").enqueue()
    task.using(scopes=["tenant:a"]).enqueue()
    sql(url, DUE)
    task.enqueue()
    app.limit("paused", concurrency=0)
    task.using(delay=0, scopes=["paused"]).enqueue()
    app.stop("tenant:a", timeout=0)
    with psycopg.connect(url) as locker:
        locker.execute("SELECT FROM andon.jobs FOR UPDATE")
        assert stuck(worker) is None


def test_a_worker_says_stalled_until_the_lock_is_gone(worker, url, sql, until):
    started = worker("import andon\napp = andon.App()\nping = app.task(name='ping')(lambda: 1)")
    job = started.module.ping.using(delay="1h").enqueue()
    with psycopg.connect(url) as locker:
        # This lock, unlike the usual ones, lets the test make the job due afterwards.
        locker.execute("SELECT FROM andon.jobs FOR KEY SHARE")
        sql(url, DUE)
        until(lambda: started.app.why(job).reason == "stalled")
        assert f"pid = {locker.info.backend_pid} " in started.app.why(job).fix
    assert job.result(20) == 1
