"""A list that changes between attempts never leaves one item with another's stored result."""

import asyncio
import contextlib
import dataclasses
import uuid
from pathlib import Path

import pydantic
import pytest

from andon import current_job

REFUSAL = "was stored for another item"


@dataclasses.dataclass(slots=True)
class Recipient:
    address: str
    sent: int = 0


class Ticket(pydantic.BaseModel):
    status: str
    id: int


async def in_a_for_loop(items, work):
    for item in items:
        current_job().step("send", work, item)


async def in_a_comprehension(items, work):
    return [current_job().step("send", work, item) for item in items]


async def with_enumerate(items, work):
    for number, item in enumerate(items):
        current_job().progress(number)
        await current_job().astep("send", work, item=item)


async def in_a_lambda(items, work):
    for item in items:
        current_job().step("send", lambda: work(item))  # noqa: B023


async def by_a_derived_value(items, work):
    for item in items:
        wrapped = {"to": item}
        current_job().step("send", lambda given: work(given["to"]), wrapped)


async def in_a_helper(items, work):
    def send(item):
        current_job().step("send", work, item)

    for item in items:
        send(item)


async def in_an_outer_loop(items, work):
    for item in items:
        for _ in range(1):
            current_job().step("send", work, item)


async def in_an_except_block(items, work):
    for item in items:
        try:
            raise KeyError
        except KeyError:
            current_job().step("send", work, item)


async def in_an_async_for(items, work):
    async def stream():
        for item in items:
            yield item

    async with contextlib.aclosing(stream()) as streamed:
        async for item in streamed:
            await current_job().astep("send", work, item)


async def in_an_unfinished_step(items, work):
    def send(item):
        current_job().step("mail", work, item)
        assert current_job().attempt > 1

    for item in items:
        current_job().step("send", send, item)


async def under_gather(items, work):
    async def send(item):
        await asyncio.sleep(0)
        return work(item)

    await asyncio.gather(*(current_job().astep("send", send, item) for item in items))


async def in_branches(items, work):
    async def branch(item):
        await current_job().astep("send", work, item)

    await asyncio.gather(*map(branch, items))


@pytest.fixture
def attempts(app, inline):
    """Run `code` on one list in a job's first attempt, and on another after a sleep."""

    def attempts(code, first, second, result=lambda item: None):
        worked_on = []

        def work(item):
            worked_on.append(item)
            return result(item)

        @app.task(backoff=0)
        async def task():
            await code(first if current_job().attempt == 1 else second, work)
            await current_job().asleep("1h")

        job = task.enqueue()
        inline.run(ahead="3h")
        return job, worked_on

    return attempts


WAYS = [
    *(in_a_for_loop, in_a_comprehension, with_enumerate, in_a_lambda, by_a_derived_value),
    *(in_a_helper, in_an_outer_loop, in_an_except_block, in_an_async_for, in_an_unfinished_step),
    *(under_gather, in_branches),
]


@pytest.mark.parametrize("code", WAYS)
def test_a_new_item_does_not_get_the_result_of_one_that_is_gone(attempts, code):
    job, worked_on = attempts(code, "ab", "c")
    assert job.state == "failed"
    assert REFUSAL in job.error
    assert "c" not in worked_on


@pytest.mark.parametrize("code", WAYS)
def test_a_list_that_only_grows_is_replayed(attempts, code):
    job, worked_on = attempts(code, "ab", "abc")
    assert (job.state, sorted(worked_on)) == ("done", ["a", "b", "c"])


@pytest.mark.parametrize("second", ["b", "bc", "cab", "ba", "ac"])
def test_every_shift_of_the_list_is_noticed(attempts, second):
    job, worked_on = attempts(in_a_for_loop, "ab", second, result=str)
    assert REFUSAL in job.error
    assert worked_on == ["a", "b"]


def test_finished_items_with_the_same_result_may_change_places(attempts):
    job, worked_on = attempts(in_a_for_loop, "ab", "bac")
    assert (job.state, worked_on) == ("done", ["a", "b", "c"])


@pytest.mark.parametrize(
    ("item", "the_same_later", "another"),
    [
        (1, 1, 2),
        ("\ud800", "\ud800", "é"),
        (uuid.UUID(int=1), uuid.UUID(int=1), uuid.UUID(int=2)),
        (Path("first/a.txt"), Path("second/a.txt"), Path("first/b.txt")),
        ((7, "new"), (7, "sent"), (8, "new")),
        ({"status": "new", "id": 7}, {"status": "sent", "id": 7}, {"status": "new", "id": 8}),
        ({"to": "a", "sent": 0}, {"to": "a", "sent": 1}, {"to": "b", "sent": 0}),
        (Recipient("a"), Recipient("a", 1), Recipient("b")),
        (Ticket(status="new", id=7), Ticket(status="sent", id=7), Ticket(status="new", id=8)),
        ([[1, 2]], [[1, 2, 3]], [[2, 3]]),
    ],
)
@pytest.mark.parametrize("has_changed", [False, True])
def test_an_item_is_known_by_its_id(attempts, item, the_same_later, another, has_changed):
    job, _ = attempts(in_a_for_loop, [item], [another if has_changed else the_same_later])
    assert job.state == ("failed" if has_changed else "done")


def _contains_itself():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize("unknown", [0.5, object(), [], {}, _contains_itself()])
def test_an_item_with_no_id_is_matched_by_order(attempts, unknown):
    job, worked_on = attempts(in_a_for_loop, ["a", unknown], [unknown, "b"])
    assert (job.state, len(worked_on)) == ("done", 2)


async def named_for_the_item(items, work):
    for number, item in enumerate(items):
        current_job().step(f"send {item}", lambda _, item: work(item), number, item)


async def after_a_step_that_is_about_no_item(items, work):
    settings = None
    for item in items:
        settings = settings or current_job().step("settings", str, "loaded")
        current_job().step(f"send {item}", work, item)


async def named_for_the_item_under_gather(items, work):
    def send(token, item):
        work(item)

    job = current_job()
    await asyncio.gather(*(job.astep(f"send {item}", send, uuid.uuid4(), item) for item in items))


@pytest.mark.parametrize(
    "code",
    [named_for_the_item, after_a_step_that_is_about_no_item, named_for_the_item_under_gather],
)
def test_steps_that_are_named_for_their_items_allow_any_change(attempts, code):
    job, worked_on = attempts(code, "ab", "cb")
    assert (job.state, sorted(worked_on)) == ("done", ["a", "b", "c"])


@pytest.mark.parametrize("in_a_task", [False, True])
def test_the_arguments_of_a_step_in_a_loop_may_change(attempts, in_a_task):
    async def code(items, work):
        for item in items:
            prompt = f"release {current_job().attempt}: {item}"
            step = current_job().astep("send", work, prompt)
            await (asyncio.create_task(step) if in_a_task else step)

    job, worked_on = attempts(code, "ab", "ab")
    assert (job.state, worked_on) == ("done", ["release 1: a", "release 1: b"])


def test_a_name_that_is_not_spelled_out_is_checked_once_it_repeats(attempts):
    name = "send"

    async def code(items, work):
        for item in items:
            current_job().step(name.upper(), work, item)

    job, _ = attempts(code, "ab", "cd")
    assert REFUSAL in job.error


def test_the_retry_that_the_error_suggests_works_on_the_new_list(app, inline, attempts):
    job, worked_on = attempts(in_a_for_loop, "ab", "cd")
    assert '--from "send"' in job.error
    app.retry(job, from_step="send")
    inline.run(ahead="3h")
    assert (job.state, worked_on) == ("done", ["a", "b", "c", "d"])
