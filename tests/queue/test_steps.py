import asyncio
import contextlib
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime

import psycopg
import pytest

import andon
from andon import current_job
from andon.queue import codec
from tests.queue.values import LINE


def test_a_finished_step_is_not_repeated_by_a_retry(app, inline):
    made, seen = [], []

    def make(n):
        made.append(value := (n, uuid.uuid4(), datetime.now(UTC), LINE))
        return value

    @app.task
    def task():
        job = current_job()
        seen.append([job.step("make", make, n) for n in range(3)])
        assert job.step("nothing", made.append, None) is None
        if job.attempt < 3:
            raise OSError

    job = task.enqueue()
    inline.run(ahead="1m")
    assert (job.state, len(made)) == ("done", 4)
    assert seen == [made[:3]] * 3
    assert [step.name for step in job.steps] == ["make", "make #2", "make #3", "nothing"]


def test_astep_takes_any_function(app, inline):
    calls = []

    async def asynchronous(name):
        calls.append(name)
        return name

    def blocking(name):
        calls.append(name)
        return name, current_job().id

    @app.task
    async def task():
        job = current_job()
        results = await asyncio.gather(
            job.astep("a", asynchronous, name="a"),
            job.astep("b", blocking, "b"),
            job.astep("c", lambda: asynchronous("c")),
        )
        await job.asleep(1000)
        return results

    job = task.enqueue()
    assert inline.run(ahead=1000) == 2
    assert job.result(0) == ["a", ["b", job.id], "c"]
    assert sorted(calls) == ["a", "b", "c"]


def test_steps_and_waits_inside_a_step_do_not_stand_in_for_later_ones(app, inline):
    @app.task
    def task():
        job = current_job()
        inner = job.step("outer", lambda: [job.step("ask", lambda: "inner"), job.wait_for("go")])
        return [inner, job.step("ask", lambda: "later"), job.wait_for("go")]

    job = task.enqueue()
    for payload in (1, 2):
        app.signal(job, "go", payload)
        inline.run()
    assert job.result(0) == [["inner", 1], "later", 2]


def test_a_result_that_cannot_be_stored_fails_the_job_rather_than_repeat_the_step(app, inline):
    job = app.task(name="t")(lambda: current_job().step("open", object)).enqueue()
    assert inline.run(ahead="1h") == 1
    assert 'step "open" cannot be stored' in job.error


def test_a_step_passes_the_gate_and_a_stop_repeats_none(app, inline):
    calls = []

    @app.task(scopes=["agent:aria"])
    def task():
        for name in ("draft", "send"):
            with contextlib.suppress(Exception):
                current_job().step(name, calls.append, name)

    job = task.enqueue()
    inline.stop_at("send", "agent:aria")
    inline.run(ahead="1h")
    assert (job.state, calls) == ("stopped", ["draft"])
    app.resume("agent:aria", inline.stops[0], requeue=True)
    inline.run()
    assert (job.state, calls) == ("done", ["draft", "send"])


def test_a_step_that_a_stop_lands_in_is_still_stored(app, inline):
    stops = []

    @app.task
    def task():
        current_job().step("send", lambda: stops.append(app.stop("all", timeout=0).epoch))

    job = task.enqueue()
    inline.run()
    assert job.state == "stopped"
    app.resume("all", stops[0], requeue=True)
    inline.run()
    assert (job.state, len(stops)) == ("done", 1)


def test_steps_waits_and_children_survive_crashes_in_a_real_worker(worker, tmp_path, until):
    source = f"""
        import os, datetime, andon
        app = andon.App()

        def note(word):
            with open({str(tmp_path / "notes")!r}, "a") as notes:
                notes.write(word + " ")

        @app.task
        async def child(day: int) -> datetime.date:
            note("child")
            return datetime.date(2030, 1, day)

        @app.task(backoff=0)
        def parent() -> int:
            job = andon.current_job()
            job.step("first", note, "first")
            if job.attempt == 1:
                os._exit(9)
            child.enqueue_many([{{"day": 1}}, {{"day": 2}}])
            days = sum(each.result().day for each in job.wait_for_children())
            job.sleep(0.05)
            job.progress("waiting")
            days += job.wait_for("more")
            job.step("last", note, "last")
            return days
        """
    # With one slot, the children run only if the parent really gives its own up.
    first = worker(source, "--concurrency", 1)
    job = first.module.parent.enqueue()
    until(lambda: job.waiting_for == "signal more")
    first.close()
    second = worker(first.path)
    job = second.app.job(job.id)
    assert job.progress == "waiting"
    second.app.signal(job, "more", 10)
    assert job.result(20) == 13
    assert (tmp_path / "notes").read_text() == "first child child last "


def test_a_sleep_counts_from_when_it_began_and_uses_no_retry(app, inline):
    @app.task(retries=1)
    def task():
        for _ in range(3):
            current_job().sleep("1h")

    job = task.enqueue()
    inline.run(ahead="179m")
    assert (job.state, job.waiting_for, job.failures) == ("waiting", "sleep", 0)
    inline.run(ahead="1m")
    assert (job.state, job.attempt) == ("done", 4)


def test_signals_are_kept_taken_in_order_and_remembered(app, inline):
    @app.task
    def task():
        return [current_job().wait_for("Reply") for _ in range(3)]

    job = task.enqueue()
    app.signal(job, "reply", "\0 early")
    app.signal(job, " REPLY ")
    app.signal(job, "other", "ignored")
    inline.run(ahead="100w")
    assert job.state == "waiting"
    app.signal(job, "reply", {"n": 3})
    inline.run()
    assert job.result(0) == ["\0 early", None, {"n": 3}]
    with pytest.raises(andon.NotFound, match="already done"):
        app.signal(job, "reply")


def test_a_timeout_is_remembered_and_a_late_signal_goes_to_the_next_wait(app, inline):
    @app.task
    def task():
        with contextlib.suppress(andon.TimedOut):
            return ["first", current_job().wait_for("reply", timeout="1h")]
        return ["second", current_job().wait_for("reply")]

    job = task.enqueue()
    assert inline.run(ahead="2h") == 2
    app.signal(job, "reply", 1)
    inline.run()
    assert job.result(0) == ["second", 1]


def test_a_signal_that_comes_as_the_job_is_about_to_wait_is_not_missed(app, inline):
    @app.task
    def task():
        try:
            return current_job().wait_for("go")
        finally:
            if current_job().attempt == 1:
                app.signal(current_job().id, "go", 7)

    job = task.enqueue()
    inline.run()
    assert job.result(0) == 7


def test_a_swallowed_wait_lets_no_step_run_or_be_stored(app, inline):
    sent = []

    def ask():
        with contextlib.suppress(BaseException):
            return current_job().wait_for("to")

    @app.task
    def task():
        to = None
        with contextlib.suppress(BaseException):
            to = current_job().step("ask", ask)
        current_job().step("send", sent.append, to)

    job = task.enqueue()
    inline.run()
    assert (job.state, sent) == ("waiting", [])
    app.signal(job, "to", "ann")
    inline.run()
    assert sent == ["ann"]


def test_a_wait_lets_a_parallel_branch_go_as_far_as_it_can(app, inline):
    async def request(job):
        await job.astep("draft", asyncio.sleep, 0.1)
        await job.astep("send", app.asignal, job.id, "reply", "yes")

    @app.task
    async def task():
        job = current_job()
        return (await asyncio.gather(job.await_for("reply"), request(job)))[0]

    job = task.enqueue()
    inline.run()
    assert job.result(0) == "yes"


def test_a_blocking_wait_in_an_async_job_does_not_hang_on_its_own_steps(app, inline):
    @app.task
    async def task():
        job = current_job()
        step = asyncio.create_task(job.astep("slow", asyncio.sleep, 0.01))
        await asyncio.sleep(0)
        job.sleep("1h")
        await step

    job = task.enqueue()
    inline.run(ahead="1h")
    assert job.state == "done"


@pytest.fixture
def child(app):
    @app.task(retries=0)
    def child(day: int) -> date:
        return date(2030, 1, day)

    return child


def test_children_are_enqueued_once_however_often_their_parent_wakes(app, inline, child):
    @app.task
    def parent():
        job = current_job()
        first = child.enqueue_many([{"day": 1}, {"day": 1}, {"day": 99}])
        states = [each.state for each in job.wait_for_children()]
        stepped = job.step("spawn", child.enqueue, 2)
        job.sleep("1h")
        again = child.enqueue(2)
        job.wait_for_children()
        return [states, [each.result().day for each in (*first[:2], stepped, again)]]

    job = parent.enqueue()
    inline.run(ahead="2h")
    assert job.result(0) == [["done", "done", "failed"], [1, 1, 2, 2]]
    assert len(app.jobs(task="child")) == 5


def test_children_enqueued_in_the_jobs_own_transaction_are_enqueued_once(app, inline, child, url):
    @app.task
    def parent():
        with psycopg.connect(url) as conn:
            child.using(conn=conn).enqueue(1)
        current_job().wait_for_children()

    job = parent.enqueue()
    inline.run()
    assert (job.state, len(app.jobs(task="child"))) == ("done", 1)


def test_a_job_enqueued_after_the_last_wait_is_new_even_if_it_looks_old(app, inline, child):
    @app.task
    def parent():
        current_job().step("spawn", child.enqueue, 1)
        current_job().sleep("1h")
        child.enqueue(1)

    parent.enqueue()
    inline.run(ahead="1h")
    assert len(app.jobs(task="child")) == 2


def test_a_parent_that_enqueues_something_else_each_time_still_ends(app, inline, child):
    @app.task
    def parent() -> int:
        child.enqueue(current_job().attempt)
        return len(current_job().wait_for_children())

    job = parent.enqueue()
    assert inline.run() == 4
    assert job.result(0) == 1


def test_waiting_for_children_can_time_out(app, inline, child):
    @app.task(retries=0)
    def parent():
        child.using(delay="1d").enqueue(1)
        current_job().wait_for_children(timeout="1h")

    job = parent.enqueue()
    inline.run(ahead="2h")
    assert "children did not end in time" in job.error


def test_the_last_two_children_ending_at_once_wake_their_parent(
    app, inline, child, hand, url, admin_url, sql, until
):
    @app.task
    def parent():
        child.using(queue="children").enqueue_many([{"day": 1}, {"day": 2}])
        current_job().wait_for_children()

    job = parent.enqueue()
    inline.run()
    app.task(name="other", queue="children")(lambda: None)
    one, two = hand(), hand()
    [first], [second] = one.claim(1), two.claim(1)
    finish = "CALL andon.exchange(%s, %s, '{1}', NULL, NULL, 0, NULL, NULL, NULL, NULL, '')"
    with ThreadPoolExecutor() as threads, psycopg.connect(url) as conn:
        conn.execute(finish, [one.id, [first.id]])
        ending = threads.submit(two.finish, second)
        until(lambda: ending.done() or sql(admin_url, "SELECT FROM pg_locks WHERE NOT granted"))
    ending.result()
    assert job.state == "queued"


def pending(job):
    return [asked for asked in job.approvals if asked.approved is None]


def test_an_approval_records_who_answered_and_is_no_on_timeout(app, inline):
    @app.task
    def task():
        answer = current_job().approve("Refund", {"amount": 5}, timeout="1d")
        return [bool(answer), answer.who, answer.reason]

    yes, no, silent = task.enqueue_many([{}] * 3)
    with pytest.raises(andon.NotFound):
        app.approve(yes)
    inline.run()
    assert app.approve(yes, "refund", who="ann").details == {"amount": 5}
    app.approve(no, approved=False, who="bo", reason="too much")
    with pytest.raises(andon.NotFound):
        app.approve(no)
    inline.run(ahead="25h")
    assert [job.result(0) for job in (yes, no, silent)] == [
        [True, "ann", None],
        [False, "bo", "too much"],
        [False, None, "timed out"],
    ]


def test_an_answer_holds_only_for_the_details_that_were_shown(app, inline):
    details, paid = {"amount": 5, "to": "ann"}, []

    @app.task
    def task():
        if current_job().approve("pay", details):
            paid.append(details["amount"])

    job = task.enqueue()
    inline.run()
    small = app.approve(job)
    details["amount"] = 5000
    inline.run()
    assert (job.state, paid) == ("waiting", [])
    with pytest.raises(andon.NotFound, match="other details"):
        app.approve(job, digest=small.digest)
    app.approve(job, digest=pending(job)[0].digest)
    details = {"to": "ann", "amount": 5000}
    inline.run()
    assert paid == [5000]


def test_a_question_whose_details_change_is_withdrawn(app, inline):
    @app.task
    async def task():
        job = current_job()
        asking = [job.aapprove("pay", job.attempt), job.asleep("1h")]
        await asyncio.gather(*asking, return_exceptions=True)

    job = task.enqueue()
    inline.run(ahead="1h")
    assert [asked.details for asked in pending(job)] == [2]


def test_one_yes_does_not_answer_a_second_asking(app, inline):
    @app.task
    def task():
        return [bool(current_job().approve("pay", {"amount": 5})) for _ in range(2)]

    job = task.enqueue()
    for answer in (True, False):
        inline.run()
        app.approve(job, approved=answer)
    inline.run()
    assert job.result(0) == [True, False]


def test_parallel_approvals_of_one_name_each_get_their_answer(app, inline):
    @app.task
    async def task():
        asking = [current_job().aapprove("send", to) for to in ("ann", "bo")]
        return list(map(bool, await asyncio.gather(*asking)))

    job = task.enqueue()
    inline.run()
    with pytest.raises(andon.UsageError, match="several"):
        app.approve(job)
    for asked in pending(job):
        app.approve(job, digest=asked.digest, approved=asked.details == "bo")
        inline.run()
    assert job.result(0) == [False, True]


def test_equal_details_have_one_spelling():
    assert codec.dump_sorted({"b": {8, 0}, "a": 1}, "it") == '{"a":1,"b":[0,8]}'


def test_there_is_no_current_job_outside_one():
    with pytest.raises(andon.UsageError, match="no job is running"):
        current_job()
