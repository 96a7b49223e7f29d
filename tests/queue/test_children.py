"""A job's enqueues happen once, and it waits for all that they gave it."""

import asyncio
import contextlib
import contextvars
import dataclasses

import psycopg
import pydantic
import pytest

import andon
from andon import current_job
from andon.queue import codec
from andon.stop import commands


@pytest.fixture
def world(app):
    """A task `child`, which notes its runs in `ran`, and fails for the numbers in `broken`."""

    class World:
        def __init__(self):
            self.ran, self.broken = [], set()

    @app.task(retries=0)
    def child(n: int) -> int:
        made.ran.append(n)
        if n in made.broken:
            raise OSError
        return n

    made = World()
    made.child = child
    return made


def results():
    return [each.result(0) for each in current_job().wait_for_children()]


def test_a_deploy_between_the_enqueue_and_the_first_wait_doubles_nothing(worker, tmp_path, until):
    source = f"""
        import os, time, andon
        app = andon.App()

        @app.task
        async def send(tags: set[str]) -> int:
            return 1

        def prepare():
            while not os.path.exists({str(tmp_path / "go")!r}):
                time.sleep(0.01)

        @app.task
        def campaign() -> int:
            job = andon.current_job()
            send.enqueue_many({{"tags": set("abcdefgh")}} for _ in range(5))
            job.step("prepare", prepare)
            while job.attempt == 1:
                job.step("record", time.sleep, 0.01)
            return sum(child.result() for child in job.wait_for_children())
        """
    first = worker(source, "--concurrency", 2, env={"PYTHONHASHSEED": 1})
    job = first.module.campaign.enqueue()
    until(lambda: len(first.app.jobs(task="send")) == 5)
    first.signal()
    (tmp_path / "go").touch()
    assert first.wait(30) == 0
    second = worker(first.path, "--concurrency", 2, env={"PYTHONHASHSEED": 2})
    assert second.app.job(job.id).result(30) == 5
    assert len(second.app.jobs(task="send")) == 5


@pytest.mark.parametrize("cause", ["error", "stop", "wait"])
@pytest.mark.parametrize("in_step", [False, True])
def test_an_enqueue_is_not_repeated_whatever_the_cause(app, inline, world, cause, in_step):
    seen = []

    def fan_out():
        job = current_job()
        children = [world.child.enqueue(1), *world.child.enqueue_many([{"n": 2}, {"n": 1}])]
        seen.append([child.id for child in children])
        if cause == "error" and job.attempt == 1:
            raise OSError
        job.step("between", int)
        return results()

    @app.task
    def parent():
        return current_job().step("run", fan_out) if in_step else fan_out()

    job = parent.enqueue()
    if cause == "stop":
        inline.stop_at("between")
        inline.run()
        app.resume("task:parent", inline.stops[0], requeue=True)
    inline.run(ahead="1m")
    assert (job.result(0), world.ran) == ([1, 2, 1], [1, 2, 1])
    assert len(seen) > 1
    assert seen == [seen[0]] * len(seen)


def test_an_enqueue_is_known_by_its_step_task_arguments_and_scopes(app, inline, world):
    @app.task
    def parent():
        job, child = current_job(), world.child
        if job.attempt == 1:
            child.enqueue(1)
            raise OSError
        inside = job.step("inside", child.enqueue, 1)
        others = [child.using(scopes=["tenant:a"]).enqueue(1), child.enqueue(2)]
        return [each.id for each in (inside, *others, child.enqueue(n=1), child.enqueue(1))]

    job = parent.enqueue()
    inline.run(ahead="1m")
    assert [id - job.id for id in job.result(0)] == [2, 3, 4, 1, 5]


def test_equal_arguments_have_one_fingerprint():
    class Model(pydantic.BaseModel):
        numbers: set[int]

    one, two = {"a": Model(numbers=[0, 8]), "b": (1,)}, {"b": [1], "a": Model(numbers=[8, 0])}
    assert codec.dump(one["a"], "") != codec.dump(two["a"], "")
    assert codec.fingerprint(one) == codec.fingerprint(two)


def test_so_have_sets_of_things_that_have_no_order():
    @dataclasses.dataclass(frozen=True)
    class Tag:
        number: int

        def __hash__(self):
            return 0  # So a set keeps the order in which it was built.

    class Model(pydantic.BaseModel):
        tags: set[Tag]

    one, two, other = (
        {"a": [Model(tags=list(map(Tag, numbers)))]} for numbers in ([1, 2], [2, 1], [1, 3])
    )
    assert codec.dump(one, "") != codec.dump(two, "")
    assert codec.fingerprint(one) == codec.fingerprint(two) != codec.fingerprint(other)


def test_parallel_branches_find_their_own_children(app, inline, world):
    async def branch(n):
        return (await world.child.aenqueue(n)).id

    @app.task
    async def parent():
        ids = await asyncio.gather(*map(branch, range(5)))
        return sorted(ids) == sorted(each.id for each in await current_job().await_for_children())

    job = parent.enqueue()
    inline.run()
    assert (job.result(0), sorted(world.ran)) == (True, [0, 1, 2, 3, 4])


@pytest.mark.parametrize("rolls_back_in", [(), (1,), (2,), (1, 2, 3)])
def test_a_transaction_that_is_tried_again_enqueues_once(app, inline, world, url, rolls_back_in):
    @app.task
    def parent():
        attempt = current_job().attempt
        with psycopg.connect(url) as conn:
            conn.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            conn.execute("SELECT")
            twins = world.child.using(conn=conn)
            if attempt in rolls_back_in:
                twins.enqueue(1)
                conn.rollback()
            twins.enqueue(1)
            twins.enqueue(1)
        if attempt == 1:
            raise OSError
        return results()

    job = parent.enqueue()
    inline.run(ahead="1m")
    assert (job.result(0), world.ran) == ([1, 1], [1, 1])


def test_every_driver_enqueues_a_child_once(app, inline, world, driver, role_url):
    client = driver.connect(role_url("producer"), autocommit=True)

    async def in_context(work, context):
        await asyncio.create_task(work, context=context)

    @app.task
    def parent():
        for _ in range(2):
            task = world.child.using(conn=client.conn)
            if client.is_async:
                client.run(in_context(task.aenqueue(1), contextvars.copy_context()))
            else:
                task.enqueue(1)
        return results()

    job = parent.enqueue()
    inline.run()
    assert (job.result(0), world.ran) == ([1, 1], [1, 1])


def test_an_attempt_that_was_taken_over_enqueues_nothing(app, inline, world, url, sql):
    @app.task
    def parent():
        sql(url, "UPDATE andon.jobs SET attempt = 2")
        world.child.enqueue(1)

    parent.enqueue()
    inline.run()
    assert app.jobs(task="child") == []


def test_a_job_found_by_its_unique_key_is_waited_for_and_outlives_a_cancel(app, inline, world):
    @app.task
    def total(numbers: list[int]):
        for n in numbers:
            world.child.using(unique=str(n), delay=3600 * n).enqueue(n)
        return results()

    first, second, third = total.enqueue([2, 3]), total.enqueue([2, 1]), total.enqueue([3])
    inline.run()
    assert app.cancel(third) == [third.id]
    inline.run(ahead="150m")
    assert (second.result(0), second.attempt, first.state) == ([2, 1], 2, "waiting")
    inline.run(ahead="1h")
    assert (first.result(0), world.ran) == ([2, 3], [1, 2, 3])


def test_a_crawl_that_goes_in_a_circle_ends(app, inline):
    links = {"a": "abc", "b": "ac", "c": "b"}

    @app.task
    def crawl(page: str):
        for link in links[page]:
            crawl.using(unique=link).enqueue(link)
        current_job().wait_for_children()

    crawl.using(unique="a").enqueue("a")
    inline.run()
    assert [job.state for job in app.jobs()] == ["done"] * 3


def test_retrying_everything_after_an_outage_waits_for_the_children_again(app, inline, world):
    @app.task
    def parent():
        world.child.enqueue_many([{"n": 1}, {"n": 2}])
        return results()

    world.broken = {1}
    job = parent.enqueue()
    inline.run(ahead="1h")
    # The stored wait returned the failed child, so no retry of the parent replaced it.
    assert (job.state, world.ran) == ("failed", [1, 2])
    world.broken = set()
    app.retry(*[each.id for each in app.jobs(state="failed")])
    inline.run()
    assert (job.result(0), job.failures, world.ran) == ([1, 2], 0, [1, 2, 1])


@pytest.mark.parametrize("in_step", [False, True])
def test_a_cancelled_parent_that_is_retried_gets_its_children(app, inline, world, in_step):
    def spawn():
        world.child.using(delay="1h").enqueue(1)
        world.child.enqueue(2)

    @app.task
    def parent():
        current_job().step("spawn", spawn) if in_step else spawn()
        return results()

    job = parent.enqueue()
    inline.run()
    app.cancel(job)
    app.retry(job)
    inline.run(ahead="2h")
    assert (job.result(0), world.ran) == ([1, 2], [2, 1])


def test_a_failed_child_is_replaced_only_after_its_parent_has_failed(app, inline, world):
    seen = []

    @app.task
    def parent():
        seen.append(child := world.child.enqueue(1))
        current_job().sleep("1h")
        if current_job().attempt == 3:
            return results()
        world.broken.clear()
        return child.result(0)

    world.broken = {1}
    job = parent.enqueue()
    inline.run(ahead="2h")
    assert seen[0] == seen[1] != seen[2] == seen[3]
    assert (job.result(0), world.ran) == (1, [1, 1])


def test_a_detached_job_is_nobodys_child_and_begins_its_own_run(app, inline, world, url, sql):
    @app.task
    def link(left: int):
        if left:
            link.enqueue(left - 1)

    @app.task(scopes=["tenant:a"])
    def parent():
        link.enqueue(2)
        world.child.using(detached=True, delay="1h").enqueue(1)
        current_job().progress(len(current_job().wait_for_children()))
        current_job().sleep("1d")

    job = parent.enqueue()
    inline.run()
    assert (job.progress, app.cancel(job)) == (1, [job.id])
    [free] = [app.job(each.id) for each in app.jobs(task="child")]
    assert (free.parent, free.scopes, free.state) == (None, ["tenant:a"], "queued")
    runs = sql(url, "SELECT DISTINCT task, andon._run_of(id) FROM andon._all_jobs ORDER BY 1")
    assert runs == [("child", free.id), ("link", job.id), ("parent", job.id)]


def test_a_retry_from_a_step_forgets_it_those_after_it_and_their_enqueues(app, inline, world):
    did = []

    def work(n):
        did.append(n)
        world.child.enqueue(n)

    @app.task
    def task():
        job = current_job()
        job.step("first", work, 1)
        job.step("outer", lambda: [job.step("a", work, 2), job.step("b", work, 3)])
        world.child.enqueue(4)
        return job.approve("go") and results()

    job = task.enqueue()
    for step, again in [
        (None, [1, 2, 3]),
        (" Outer > B ", [3]),
        ("approval go", []),
        ("outer", [2, 3]),
    ]:
        did.clear()
        if step:
            assert app.retry(job, from_step=step) == [job.id]
        inline.run()
        app.approve(job)
        inline.run()
        assert (job.result(0), did) == ([1, 2, 3, 4], again)
    assert world.ran == [1, 2, 3, 4, 3, 4, 2, 3, 4]
    with pytest.raises(andon.NotFound, match=r'no stored step "frist".*It has "first", "outer"'):
        app.retry(job, from_step="frist")
    assert job.state == "done"


def test_a_retry_from_the_wait_replaces_the_child_that_failed(app, inline, world, andon_cli, url):
    @app.task(retries=0)
    def parent():
        world.child.enqueue_many([{"n": 1}, {"n": 2}])
        current_job().step("note", lambda: {"at": (1, 2)})
        return results()

    world.broken = {1}
    job = parent.enqueue()
    inline.run()
    world.broken = set()
    assert '{"at": [1, 2]}' in andon_cli("jobs", "show", job.id, url=url).stdout
    retry = ("jobs", "retry", job.id, "--from", "children")
    assert "  children" in andon_cli(*retry, "--dry-run", url=url).stdout
    assert job.state == "failed"
    assert andon_cli(*retry, url=url).returncode == 0
    inline.run()
    assert (job.result(0), world.ran) == ([1, 2], [1, 2, 1])


def test_a_running_job_cannot_be_retried_from_a_step(app, inline):
    @app.task
    def task():
        current_job().step("first", int)
        with contextlib.suppress(andon.UsageError):
            return app.retry(current_job().id, from_step="first")

    job = task.enqueue()
    inline.run()
    assert (job.result(0), len(job.steps)) == (None, 1)


FORKING = """
    import multiprocessing
    import andon
    app = andon.App()

    @app.task
    async def child(n: int) -> int:
        return n

    def in_forks(function, values):
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=function, args=[value]) for value in values]
        for each in processes:
            each.start()
        for each in processes:
            each.join()
        return [each.exitcode for each in processes]

    @app.task
    def parent():
        job = andon.current_job()
        refused = in_forks(job.emit, ["from a fork"])
        child.enqueue(1)
        in_forks(child.enqueue, [2, 3, 4])
        child.enqueue(5)
        return refused, sorted(each.result() for each in job.wait_for_children())
"""


def test_a_forked_process_enqueues_children_of_its_job_and_cannot_emit(worker, app):
    job = worker(FORKING).module.parent.enqueue()
    assert job.result(40) == [[1], [1, 2, 3, 4, 5]]
    assert len(app.jobs(task="child")) == 5


def test_a_parent_cannot_go_on_between_a_resume_and_its_requeue(app, inline, monkeypatch):
    child = app.task(name="child")(lambda: current_job().step("work", int))

    @app.task(scopes=["agent:aria"])
    def parent():
        child.enqueue()
        return [each.state for each in current_job().wait_for_children()]

    def resume_and_run(*arguments, resume=commands.resume):
        epoch = yield from resume(*arguments)
        inline.run()
        return epoch

    job = parent.enqueue()
    inline.stop_at("work", "agent:aria")
    inline.run()
    with pytest.raises(andon.NotFound):
        app.resume("agent:other", inline.stops[0], requeue=True)
    assert [each.task for each in app.jobs(state="stopped")] == ["child"]
    monkeypatch.setattr(commands, "resume", resume_and_run)
    app.resume("agent:aria", inline.stops[0], requeue=True)
    assert job.result(0) == ["done"]
