"""Time limits, cancellation and crashes."""

from tests.support import gone
from tests.worker.helpers import reaches


def test_a_time_limit_ends_any_job_and_counts_as_a_failure(start, pulses):
    worker = start()
    tasks = worker.module
    patient = tasks.patient.enqueue("patient")
    late = [
        tasks.shared_timed.enqueue("async"),
        tasks.shared_timed.enqueue("succeeds", "succeed"),
        tasks.shared_timed.enqueue("child", leaves="multiprocessing"),
        tasks.plain_timed.enqueue("def"),
        tasks.plain_timed.enqueue("gil", "gil"),
    ]

    for job in late:
        reaches(job, "failed")
        assert job.error == "timed out after 0.5 s"

    assert [job.attempt for job in late] == [1, 1, 1, 2, 2]
    assert pulses.acting("async", "succeeds", "child", "def") == []
    assert gone(pulses.pid("gil"))
    pulses.release("patient")
    assert patient.result(20) == "patient"


def test_cancelling_ends_a_running_job_as_a_stop_does(start, pulses):
    worker = start()
    tasks = worker.module
    other = tasks.shared.enqueue("other")
    jobs = [
        tasks.shared.enqueue("async", "succeed"),
        tasks.shared.enqueue("child", leaves="subprocess"),
        tasks.plain.enqueue("def", "succeed"),
        tasks.isolated.enqueue("stubborn", "swallow"),
    ]
    names = [job.arguments["name"] for job in jobs]
    pulses.wait(*names, "other")

    worker.app.cancel(*jobs)

    for job in jobs:
        reaches(job, "cancelled")
    assert pulses.acting(*names) == []
    pulses.release("other")
    assert (other.result(20), other.attempt) == ("other", 1)


def test_a_crash_fails_its_job_and_takes_the_jobs_daemon_along(start, pulses):
    worker = start()
    job = worker.module.crashes.enqueue("daemon")

    reaches(job, "failed")

    assert (job.attempt, job.error) == (2, "its process ended with code 3")
    assert pulses.acting("daemon") == []
    assert worker.module.plain.enqueue("next", "none").result(20) == "next"
