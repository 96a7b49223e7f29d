"""Running a job again from the top: what that reads, what it reports, and when it parks."""

import asyncio
import contextlib

import pytest

import andon
from andon import current_job
from andon.queue.steps import Unit


def test_running_again_costs_one_read(app, inline, monkeypatch):
    child = app.task(name="child", queue="elsewhere")(lambda n: None)
    statements = []

    @app.task
    async def task():
        job = current_job()
        statements.clear()
        await asyncio.gather(*(job.astep(f"branch {n}", asyncio.sleep, 0) for n in range(5)))
        for n in range(10):
            await job.astep("check", asyncio.sleep, 0)
            await child.aenqueue(n)
            await job.asleep(0)
        replay = list(statements)
        await job.asleep("1h")
        return replay

    def noting(fetch):
        def note(query):
            if andon.current_permit():  # The others are the worker's own.
                statements.append(query.sql)
            return fetch(query)

        return note

    job = task.enqueue()
    for name in ("fetch", "afetch"):
        monkeypatch.setattr(app.database.pool, name, noting(getattr(app.database.pool, name)))
    inline.run(ahead="1h")
    assert job.result(0) == ["SELECT * FROM andon.read_journal($1)"]


def test_steps_that_changed_code_never_reached_are_shown(app, inline, andon_cli, url, caplog):
    names = ["charge"]

    @app.task
    def task():
        job = current_job()
        job.step("outer", lambda: job.step("inner", lambda: (1, 2)))
        job.step(names[0], int)
        job.sleep("1h")

    job = task.enqueue()
    inline.run()
    names[0] = "charge card"
    inline.run(ahead="1h")
    assert [(step.name, step.result, step.skipped) for step in job.steps] == [
        ("outer", [1, 2], False),
        ("outer > inner", [1, 2], False),
        ("charge", 0, True),
        ("(sleep)", None, False),
        ("charge card", 0, False),
    ]
    assert 'never came to its stored steps "charge"' in caplog.text
    assert "done, not reached" in andon_cli("jobs", "show", job.id, url=url).stdout


def test_parallel_waits_are_all_waited_for(app, inline):
    @app.task
    async def task():
        job = current_job()
        async with asyncio.TaskGroup() as group:
            group.create_task(job.await_for("a"))
            group.create_task(job.asleep("1h"))
            group.create_task(job.await_for("b"))

    job = task.enqueue()
    inline.run()
    assert sorted(job.waiting_for.split(", ")) == ["signal a", "signal b", "sleep"]
    assert job.run_at


def test_waits_inside_one_step_let_its_other_work_finish(app, inline):
    sent = []

    async def send():
        sent.append("email")
        await asyncio.sleep(0.1)

    async def run():
        job = current_job()
        async with asyncio.TaskGroup() as group:
            for name in "ab":
                group.create_task(job.astep(name, job.aapprove, name))
            group.create_task(job.astep("send", send))

    job = app.task(name="t")(lambda: asyncio.run(current_job().astep("run", run))).enqueue()
    inline.run()
    for name in "ab":
        app.approve(job, name)
        inline.run()
    assert (job.state, sent) == ("done", ["email"])


def test_a_step_that_is_cancelled_on_its_way_to_the_database_is_stored(app, inline, monkeypatch):
    fetch, steps = app.database.pool.afetch, []

    async def cancelling(query):
        if "save_steps" in query.sql and steps:
            steps.pop().cancel()
            await asyncio.sleep(60)
        return await fetch(query)

    @app.task
    async def task():
        steps.append(asyncio.create_task(current_job().astep("send", asyncio.sleep, 0, "sent")))
        [step], _ = await asyncio.wait(steps)
        return step.cancelled()

    monkeypatch.setattr(app.database.pool, "afetch", cancelling)
    job = task.enqueue()
    inline.run()
    assert (job.result(0), [step.result for step in job.steps]) == (True, ["sent"])


def call(name, kind, result):
    job = current_job()
    with Unit(job, name, kind) as unit:
        if (text := job.database.run(unit.recall())) is None:
            job.database.run(unit.save(text := str(result())))
    return int(text)


@pytest.mark.parametrize(("fails_in", "last"), [("handler", 2), ("tool", 1)])
def test_only_the_handlers_own_error_forgets_the_replies_that_led_to_nothing(
    app, inline, fails_in, last
):
    @app.task
    def task():
        attempt = current_job().attempt
        replies = [call("model", "reply", lambda: attempt)]
        call("tool", "tool", int)
        replies.append(call("model", "reply", lambda: attempt))
        try:
            if fails_in == "tool":
                call("tool", "tool", lambda: 1 // (attempt - 1))
            return [1 // (attempt - 1), replies][1]
        except ZeroDivisionError as error:
            raise OSError from error

    job = task.enqueue()
    inline.run(ahead="1m")
    assert job.result(0) == [1, last]


def test_a_unit_can_be_forgotten_and_can_forbid_waits(app, inline):
    @app.task
    def task():
        job = current_job()
        with Unit(job, "run") as run:
            seen = job.step("inner", lambda: job.attempt)
            run.no_waits = "not here"
            with contextlib.suppress(andon.UsageError):
                job.sleep("1d")
        if job.attempt == 1:
            job.database.run(job.journal_of().forget([run.key]))
        job.sleep("1h")
        return seen

    job = task.enqueue()
    inline.run(ahead="1h")
    assert job.result(0) == 2


def test_names_too_long_to_store_are_refused_before_the_work(app, inline):
    def nest(depth):
        return current_job().step("x" * 200, nest, depth - 1) if depth else pytest.fail("it ran")

    job = app.task(name="t", retries=0)(lambda: nest(14)).enqueue()
    inline.run()
    assert "Use shorter names" in job.error
