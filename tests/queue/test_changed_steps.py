"""Neither a deploy nor parallel branches leave a job with another step's result."""

import asyncio
import contextlib
import textwrap

import pytest

from andon import current_job

DRAFT, CHECK = 'ask("draft")', 'ask("check")'


@pytest.fixture
def deploy(app):
    """`deploy(*calls)` gives the task new code, which makes these calls, sleeps and returns."""
    names = {"__name__": "release", "current_job": current_job}

    def deploy(*calls):
        source = f"""
        def ask(prompt):
            return current_job().step("llm", str, prompt)

        def task():
            job = current_job()
            results = [{", ".join(calls)}]
            job.sleep("1h")
            job.sleep("1h")
            return results
        """
        exec(textwrap.dedent(source), names)
        app.tasks.pop("task", None)
        return app.task(names["task"])

    return deploy


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([DRAFT], [CHECK, DRAFT]),
        ([CHECK, DRAFT], [DRAFT]),
        ([CHECK, DRAFT], [DRAFT, CHECK]),
        (["[ask(n) for n in 'ab']"], [CHECK, "[ask(n) for n in 'ab']"]),
        (['job.step("a", lambda: 1)'], ['job.step("a", lambda: 2)', 'job.step("a", lambda: 1)']),
    ],
)
def test_a_step_that_is_added_removed_or_moved_fails_the_job(app, inline, deploy, old, new):
    job = deploy(*old).enqueue()
    inline.run()
    stored = job.steps
    deploy(*new)
    inline.run(ahead="3h")
    assert (job.state, job.failures, job.steps) == ("failed", 1, stored)
    assert "belongs to another step of that name" in job.error


def test_naming_the_new_step_mends_the_job(app, inline, deploy):
    job = deploy(DRAFT).enqueue()
    inline.run()
    deploy(CHECK, DRAFT)
    inline.run(ahead="3h")
    deploy('job.step("check", str, "check")', DRAFT)
    app.retry(job)
    inline.run(ahead="3h")
    assert job.result(0) == ["check", "draft"]


@pytest.mark.parametrize(
    ("old", "new", "results"),
    [
        (["ask(job.attempt)"], ["ask(job.attempt)"], ["1"]),
        ([DRAFT, CHECK], ['ask("edited")', CHECK], ["draft", "check"]),
        ([DRAFT, DRAFT], ['ask("edited")', DRAFT], ["draft", "draft"]),
        ([DRAFT], [DRAFT, CHECK], ["draft", "check"]),
        (["[ask(n) for n in 'a']"], ["[ask(n * 2) for n in 'ab']"], [["a", "bb"]]),
        (
            ["ask(1) if job.attempt == 1 else ask(2)"],
            ["ask(1) if job.attempt == 1 else ask(2)"],
            ["1"],
        ),
    ],
)
def test_other_changes_keep_the_stored_results(inline, deploy, old, new, results):
    job = deploy(*old).enqueue()
    inline.run()
    deploy(*new)
    inline.run(ahead="3h")
    assert job.result(0) == results


def test_no_step_runs_after_the_error_is_swallowed(app, inline):
    ran = []

    @app.task
    async def task():
        job = current_job()
        if job.attempt > 1:
            await job.astep("llm", str, "check")
        with contextlib.suppress(Exception):
            await job.astep("llm", str, "draft")
        await job.asleep("1h")
        await job.astep("send", ran.append, 1)

    job = task.enqueue()
    inline.run(ahead="2h")
    assert (job.state, ran) == ("failed", [])


@pytest.mark.parametrize("cut_short", [None, "a", "b"])
@pytest.mark.parametrize("name", ["summarize", "summarize {}", "notify"])
def test_parallel_branches_never_swap_their_results(app, inline, name, cut_short):
    @app.task(backoff=0)
    async def task():
        job, b_has_begun = current_job(), asyncio.Event()

        async def fetch(item):
            if item == "a":
                await b_has_begun.wait()

        async def summarize(item):
            b_has_begun.set()
            assert (item, job.attempt) != (cut_short, 1)
            return None if name == "notify" else item

        async def branch(item):
            await job.astep("fetch", fetch, item)
            return await job.astep(name.format(item), summarize, item)

        results = await asyncio.gather(branch("a"), branch("b"), return_exceptions=job.attempt == 1)
        await job.asleep("1h")
        return results

    job = task.enqueue()
    inline.run(ahead="2h")
    if name == "summarize {}":
        assert job.result(0) == ["a", "b"]
    elif name == "notify" and not cut_short:
        assert job.result(0) == [None, None]
    else:
        assert "belongs to another step of that name" in job.error


def test_a_job_with_an_ended_jobs_id_gets_none_of_its_results(app, url, sql, inline):
    seen = []

    @app.task
    def task():
        seen.append(current_job().wait_for("reply"))

    app.signal(task.enqueue(), "reply", "for the old job")
    inline.run()
    sql(url, "ALTER TABLE andon.jobs ALTER id RESTART")
    job = task.enqueue()
    inline.run(ahead=1)
    assert seen == ["for the old job"]
    assert "andon migrate" in sql(url, "SELECT error FROM andon.errors")[0][0]
    assert job.id == 1


def _in_a_for_loop(save):
    ids = []
    for item in "abc":
        ids.append(save(item))
    return ids


def _in_a_loop_of_retries(save):
    items, ids = list("abc"), []
    while True:
        try:
            raise KeyError(items.pop(0))
        except KeyError as error:
            ids.append(save(error.args[0]))
        except IndexError:
            return ids


def _by_the_same_words(save):
    item = "a"
    first = save(item)
    item = "b"
    second = save(item)
    item = "c"
    return [first, second, save(item)]


def _in_tasks(save):
    async def branch(item):
        return save(item)

    async def main():
        current_job().step("plan", str)
        return await asyncio.gather(*map(branch, "abc"))

    return asyncio.run(main())


@pytest.mark.parametrize(("is_task", "present"), [(False, ""), (True, "b")])
@pytest.mark.parametrize(
    "each",
    [
        _in_a_for_loop,
        _in_a_loop_of_retries,
        _by_the_same_words,
        _in_tasks,
        lambda save: [save(item) for item in "abc"],
        lambda save: list(map(save, "abc")),
        lambda save: [save("a"), save("b"), save("c")],
    ],
)
def test_a_replay_may_take_the_other_side_of_an_if(app, inline, each, is_task, present):
    rows, failures = set(present), [OSError()]

    def insert(item):
        if item == "c" and failures:
            raise failures.pop()
        rows.add(item)
        return item

    def save(item):
        if item in rows:
            return current_job().step("save", str, item)
        return current_job().step("save", insert, item)

    helper = app.task(save) if is_task else save

    @app.task(backoff=0)
    def task():
        return each(helper)

    job = task.enqueue()
    inline.run(ahead="1h")
    assert job.result(0) == ["a", "b", "c"]


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_an_await_is_no_loop_but_may_be_in_one(app, inline, in_a_loop):
    async def save(item):
        with contextlib.suppress(KeyError):
            await asyncio.sleep(0)
        if current_job().attempt == 1 and item == "a":
            return await current_job().astep("save", str.lower, item)
        return await current_job().astep("save", str, item)

    @app.task
    async def task():
        results = []
        if in_a_loop:
            for item in "ab":
                results.append(await save(item))
        else:
            if current_job().attempt > 1:
                await save("new")
            await save("old")
        await current_job().asleep("1h")
        return results

    job = task.enqueue()
    inline.run(ahead="2h")
    if in_a_loop:
        assert job.result(0) == ["a", "b"]
    else:
        assert "belongs to another step of that name" in job.error


def test_tasks_that_share_a_list_of_items_may_divide_it_anew(app, inline):
    @app.task
    async def task():
        job, items, results = current_job(), list("abcde"), {}
        last_has_begun = asyncio.Event()

        async def fetch(item):
            if item == "a":
                await last_has_begun.wait()
            elif item == "e":
                last_has_begun.set()
            return item

        async def work():
            while items:
                item = items.pop(0)
                results[item] = await job.astep("fetch", fetch, item)

        await asyncio.gather(work(), work())
        await job.asleep("1h")
        return results

    job = task.enqueue()
    inline.run(ahead="2h")
    assert job.result(0) == {item: item for item in "abcde"}
