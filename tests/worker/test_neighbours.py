"""Ending one job ends its work, says no more than is known, and spares the jobs beside it."""

import os
from pathlib import Path

import psycopg
import pytest

from tests.support import gone, until
from tests.worker.helpers import LONG_LEASE, reaches

NEIGHBOURS = Path(__file__).with_name("neighbours.py")
TENANT = "tenant:acme"


@pytest.fixture
def start(worker, pulses):
    def start(*options, **env):
        env = {"PULSES": pulses.folder, "PYTHONPATH": NEIGHBOURS.parents[2], **env}
        return worker(NEIGHBOURS, "--lease", LONG_LEASE, "--concurrency", 50, *options, env=env)

    return start


def of_tenant(task, scope=TENANT):
    return task.using(scopes=[scope])


def neighbour(worker, pulses, name="neighbour"):
    """A job that would fail if it were disturbed."""
    job = worker.module.once.enqueue(name)
    pulses.seen(name)
    return job


def finish_undisturbed(job, pulses):
    __tracebackhide__ = True
    pulses.release(f"{job.arguments['name']}.job")
    pid = job.result(20)
    assert (job.attempt, job.failures) == (1, 0)
    return pid


def next_pid(worker):
    return worker.module.job.enqueue("next", stay=False).result(20)


def unblock(pulses, name):
    os.close(os.open(pulses.folder / f"{name}.pipe", os.O_WRONLY))


def waits_for(worker, epoch, words):
    """Until the receipt names this as what is left."""

    def named():
        receipt = worker.app.receipt(epoch)
        work = [each.what for executor in receipt.executors for each in executor.work]
        return receipt.state == "sealed" and any(words in what for what in work)

    until(named, message=lambda: worker.app.receipt(epoch))


def test_libraries_helper_threads_are_nobodys(start, pulses):
    worker = start()
    tasks, other = worker.module, neighbour(worker, pulses)
    habits = ("agent", "progress_bar", "children")
    cancelled = [tasks.job.enqueue(f"cancelled-{each}", each) for each in habits]
    stopped = [of_tenant(tasks.job).enqueue(f"stopped-{each}", each) for each in habits]
    of_tenant(tasks.job).enqueue("done", "agent", stay=False).result(60)
    pulses.seen(*[job.arguments["name"] for job in cancelled + stopped])

    worker.app.cancel(*cancelled)
    receipt = worker.app.stop(TENANT)

    assert (receipt.state, receipt.bystanders) == ("quiet", [])
    assert {job.state for job in stopped} == {"stopped"}
    for job in cancelled:
        reaches(job, "cancelled")
    assert next_pid(worker) == finish_undisturbed(other, pulses)


def test_a_jobs_own_tasks_and_pools_are_ended_without_moving_its_neighbours(start, pulses):
    worker = start("--drain", 0)
    tasks, habits = worker.module, ("own_process_pool", "as_completed", "wait", "heartbeat")
    movable = tasks.job.enqueue("movable")
    jobs = [tasks.job.enqueue(habit, habit) for habit in habits]
    pulses.seen("movable", *habits)

    worker.app.cancel(*jobs)

    for job in jobs:
        reaches(job, "cancelled")
    assert gone(pulses.pid("own_process_pool"))
    assert next_pid(worker) != finish_undisturbed(movable, pulses)


@pytest.mark.parametrize("stay", [True, False], ids=["running", "finished"])
def test_no_later_job_gets_a_cached_client_whose_process_was_ended(start, pulses, stay):
    worker = start()
    first = of_tenant(worker.module.job).enqueue("first", "echo", stay)
    pulses.seen("first") if stay else first.result(20)

    assert worker.app.stop(TENANT).state == "quiet"

    later = worker.module.once.enqueue("later", "echo", stay=False)
    assert later.result(20) != pulses.pid("first.start")


def test_the_pool_of_joblib_is_nobodys_and_the_work_in_it_is_its_jobs(start, pulses):
    worker = start("--concurrency", 1)
    task = worker.module.in_parallel
    pulses.release("first")
    pid = of_tenant(task, "tenant:first").enqueue("first").result(60)
    second = task.enqueue("second")
    pulses.wait("second")

    assert worker.app.stop("tenant:first").state == "quiet"

    pulses.wait("second", more=5)
    pulses.release("second")
    assert second.result(20) == pid == of_tenant(task).enqueue("left", leave=True).result(20)
    pulses.wait("left")
    assert worker.app.stop(TENANT).state == "quiet"
    assert pulses.acting("left") == []


def test_a_thread_that_sleeps_on_a_queue_outlasts_the_cancel_of_its_first_user(start, pulses):
    worker = start()
    other, first = neighbour(worker, pulses), worker.module.job.enqueue("first", "outbox")
    pulses.seen("first")

    worker.app.cancel(first)

    reaches(first, "cancelled")
    worker.module.job.enqueue("second", "through_outbox", stay=False).result(20)
    pulses.wait("second", more=3)
    assert finish_undisturbed(other, pulses) == pulses.pid("second")


@pytest.mark.parametrize("stay", [True, False], ids=["running", "finished"])
def test_work_that_was_handed_on_is_gone_by_the_quiet_receipt(start, pulses, stay):
    worker = start()
    other = neighbour(worker, pulses)
    habits = ["named_thread", "thread_pool", "call_later", "call_soon", "add_writer"]
    habits += ["greenlet_task", "threadsafe", "bare_thread", "task_from_a_thread", "protocol"]
    habits += ["executor_chain", "pool_chain", "task_chain", "library_protocol"]
    habits += (
        [
            "to_thread",
            "anyio",
            "greenlet_on_anyio",
        ]
        if stay
        else []
    )
    for habit in [*habits, "thread_pool_map"]:
        job = of_tenant(worker.module.job).enqueue(habit, habit, stay)
        pulses.wait(habit, more=2)
        if not stay:
            job.result(20)

    receipt = worker.app.stop(TENANT)

    assert pulses.acting(*habits, "thread_pool_map") == []
    assert (receipt.state, receipt.bystanders) == ("quiet", [])
    # An exception that was sent to a thread may have broken something, so the runner is renewed.
    fresh, pid = next_pid(worker), finish_undisturbed(other, pulses)
    assert fresh != pid
    until(lambda: gone(pid))
    assert worker.events("runner_killed") == []


def test_a_job_that_hogs_the_loop_and_a_threaded_one_get_stopped_alone(start, pulses):
    worker = start()
    other = neighbour(worker, pulses)
    jobs = [of_tenant(worker.module.threaded).enqueue("threaded")]
    pulses.wait("threaded")
    # The second is lent the thread that the first left idle.
    pulses.release("first")
    worker.module.on_trio.enqueue("first").result(30)
    jobs.append(of_tenant(worker.module.on_trio).enqueue("trio"))
    pulses.wait("trio")
    jobs.append(of_tenant(worker.module.job).enqueue("hog", "busy_loop"))
    pulses.wait("hog")

    receipt = worker.app.stop(TENANT)

    assert (receipt.state, receipt.bystanders) == ("quiet", [])
    assert (pulses.acting("hog", "threaded", "trio"), pulses.count("threaded.raised")) == ([], 1)
    assert [job.state for job in jobs] == ["stopped"] * 3
    assert finish_undisturbed(other, pulses) == pulses.pid("threaded")


def test_a_thread_is_not_interrupted_while_it_stores_a_step(start, pulses, url):
    worker = start()
    other, job = neighbour(worker, pulses), of_tenant(worker.module.saves).enqueue("paid")
    pulses.seen("paid")
    with psycopg.connect(url) as slow_database:
        slow_database.execute("LOCK andon.steps IN SHARE MODE")
        pulses.release("paid")
        epoch = worker.app.stop(TENANT, timeout=0).epoch
        worker.wait_event("runner_retired")

    assert worker.app.receipt(epoch, timeout=20).state == "quiet"
    assert (job.state, [step.name for step in job.steps]) == ("stopped", ["pay"])
    assert pulses.acting("paid.after") == []
    finish_undisturbed(other, pulses)


def test_a_thread_in_one_blocking_call_retires_its_runner_and_holds_its_job(start, pulses):
    worker = start("--drain", 0)
    tasks, other = worker.module, neighbour(worker, pulses)
    patient = tasks.job.enqueue("patient")
    late = tasks.timed.enqueue("late", "blocked_thread")
    pulses.seen("late", "patient")

    until(lambda: next_pid(worker) != pulses.pid("late"))

    assert (late.state, pulses.count("late.start")) == ("running", 1)
    unblock(pulses, "late")
    until(lambda: pulses.count("late.start") == 2)
    assert pulses.count("late.after") == 0
    assert late.errors[0].error == "timed out after 0.5 s"
    # No receipt waited, and nothing shared was ended, so nobody was handed back.
    assert finish_undisturbed(other, pulses) == finish_undisturbed(patient, pulses)
    assert worker.events("runner_killed") == []


def test_a_stop_stays_sealed_and_names_a_blocked_thread_until_it_defies_it(start, pulses):
    worker = start("--drain", 0)
    tasks, other = worker.module, neighbour(worker, pulses)
    movable = tasks.job.enqueue("movable")
    stuck = of_tenant(tasks.job).enqueue("stuck", "blocked_then_defiant")
    pulses.seen("stuck", "movable")

    epoch = worker.app.stop(TENANT, timeout=0).epoch

    # The job with retries is handed back after --drain. The other runs on, and that is reported.
    until(lambda: pulses.count("movable.start") == 2)
    until(lambda: [each.state for each in worker.app.status().executors] == ["stalled"])
    assert f"job {other.id} (once)" in worker.app.status().executors[0].cause
    waits_for(worker, epoch, f"job {stuck.id} (job)")
    assert (other.state, movable.failures) == ("running", 0)

    unblock(pulses, "stuck")

    receipt = worker.app.receipt(epoch, timeout=20)
    assert (receipt.state, receipt.bystanders) == ("quiet", [other.id])
    assert stuck.state == "stopped"


def test_a_job_behind_a_blocked_loop_waits_for_its_turn_to_be_cancelled(start, pulses):
    worker = start()
    tasks = worker.module
    polite = tasks.job.enqueue("polite")
    pulses.seen("polite")
    blocker = tasks.once.enqueue("blocker", "blocked_loop")
    pulses.seen("blocker")
    unbegun = tasks.job.enqueue("unbegun")
    untimed = tasks.timed.enqueue("untimed", stay=False)
    reaches(untimed, "running")

    worker.app.cancel(polite, unbegun)

    worker.wait_event("runner_retired")
    # The blocker stays, or the runner could be killed for having no other job.
    pulses.release("blocker")
    reaches(polite, "cancelled")
    reaches(unbegun, "cancelled")
    assert pulses.count("unbegun.start") == 0
    assert untimed.result(20) == finish_undisturbed(blocker, pulses)
    assert untimed.failures == 0


@pytest.mark.parametrize("maker", ["client", "outbox"])
def test_a_stop_is_not_quiet_while_another_jobs_consumer_may_do_its_work(start, pulses, maker):
    worker = start()
    tasks, other = worker.module, neighbour(worker, pulses)
    of_tenant(tasks.job, "tenant:first").enqueue("first", maker, stay=False).result(20)
    job = of_tenant(tasks.job).enqueue("handed", f"through_{maker}")
    pulses.wait("handed", more=3)

    epoch = worker.app.stop(TENANT, timeout=0).epoch

    reaches(job, "stopped")
    waits_for(worker, epoch, "what an earlier job left running")
    pid = finish_undisturbed(other, pulses)
    assert worker.app.receipt(epoch, timeout=20).state == "quiet"
    assert gone(pid)


def test_work_in_a_standing_process_pool_or_a_greenlet_ends_with_its_runner(start, pulses):
    worker = start(PROCESS_POOL=1)
    of_tenant(worker.module.job).enqueue("pooled", "process_pool", stay=False).result(20)
    of_tenant(worker.module.spawns_greenlet).enqueue("greenlet").result(20)
    pulses.wait("pooled")

    assert worker.app.stop(TENANT).state == "quiet"

    assert gone(pulses.pid("pooled"))
    assert gone(pulses.pid("greenlet"))


@pytest.mark.parametrize("ended_by", ["a stop after its job", "a cancel of its job"])
def test_no_job_hangs_on_a_cached_client_whose_task_was_ended(start, pulses, ended_by):
    worker = start("--drain", 0.5)
    tasks, running = worker.module, ended_by == "a cancel of its job"
    first = of_tenant(tasks.job).enqueue("first", "client", running)
    pulses.seen("first") if running else first.result(20)
    user = tasks.job.enqueue("user", "client_twice", stay=False)
    pulses.seen("user.between")

    if running:
        worker.app.cancel(first)
        reaches(first, "cancelled")
    else:
        assert worker.app.stop(TENANT).state == "quiet"
    pulses.release("user.between.job")

    later = tasks.once.enqueue("later", "client", stay=False)
    assert later.result(20) == user.result(20) != pulses.pid("first.start")
    assert user.failures == 0


def test_an_exit_in_a_subtask_or_a_fork_touches_no_other_job(start, pulses):
    worker = start()
    tasks = worker.module
    other = tasks.once.enqueue("other", "children")
    pulses.seen("other")

    for habit in ("exit_under_gather", "exit_under_wait_for"):
        reaches(job := tasks.once.enqueue(habit, habit), "failed")
        assert job.error == "SystemExit: 2"
    for name in ("inline", "subtask"):
        for habit in ("fork_and_exit", "fork_and_return"):
            tasks.once.enqueue(name, habit, stay=False).result(20)
        assert [line.split()[2] for line in pulses.lines(f"{name}.child")] == ["3", "0"]

    pulses.release("other")
    pid = finish_undisturbed(other, pulses)
    assert {int(line.split()[0]) for line in pulses.lines("other")} == {pid}


def test_a_crash_is_charged_to_its_culprit_alone(start, pulses):
    worker = start()
    tasks, once = worker.module, neighbour(worker, pulses)
    names = [f"innocent{number}" for number in range(20)]
    innocents = tasks.job.enqueue_many([{"name": name} for name in names])
    culprit = tasks.job.enqueue("culprit", "crash")
    pulses.seen(*names, "culprit")

    pulses.release("culprit.job")

    reaches(culprit, "failed")
    assert (culprit.failures, culprit.error) == (2, "its process ended on Killed")
    assert "retries=0" in once.error
    pulses.release(*[f"{name}.job" for name in names])
    assert {(bool(job.result(20)), job.failures) for job in innocents} == {(True, 0)}
    assert max(pulses.count(f"{name}.start") for name in names) <= 3
