"""A list that changes between attempts never leaves one item with another's stored result."""

import asyncio
import collections
import contextlib
import dataclasses
import enum
import functools
import uuid
from pathlib import Path

import msgspec
import pydantic
import pytest
import sqlalchemy
from sqlalchemy import orm

from andon import current_job

REFUSAL = "was stored for another item"


@dataclasses.dataclass(slots=True)
class Recipient:
    address: str
    sent: int = 0


class Ticket(pydantic.BaseModel):
    status: str
    id: int


class Order(msgspec.Struct):
    state: str
    id: int


class Table(orm.MappedAsDataclass, orm.DeclarativeBase):
    pass


class User(Table):
    __tablename__ = "users"
    number: orm.Mapped[int] = orm.mapped_column(primary_key=True)


class Unreadable(collections.UserList):
    def __getitem__(self, index):
        raise OSError


Row = collections.namedtuple("Row", "state id")
Color = enum.Enum("Color", "RED GREEN")


async def in_a_for_loop(items, work):
    for item in items:
        current_job().step("send", work, item)


async def in_a_comprehension(items, work):
    return [current_job().step("send", work, item) for item in items]


async def with_enumerate(items, work):
    for number, item in enumerate(items):
        await current_job().astep("send", lambda _, item: work(item), number, item=item)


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


async def by_a_partial_under_gather(items, work):
    await asyncio.gather(*(current_job().astep("send", functools.partial(work, i)) for i in items))


async def with_a_new_token_under_gather(items, work):
    def send(token, item):
        work(item)

    token = uuid.uuid4()
    await asyncio.gather(*(current_job().astep("send", send, token, item) for item in items))


async def by_a_name_that_is_worked_out(items, work):
    for item in items:
        current_job().step(f"send {current_job().id}", work, item)


async def beside_a_value_that_changes(items, work):
    for item, attempt in dict.fromkeys(items, current_job().attempt).items():
        message = item, attempt
        current_job().step("send", lambda message: work(message[0]), message)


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
    *(under_gather, in_branches, by_a_partial_under_gather, with_a_new_token_under_gather),
    *(by_a_name_that_is_worked_out, beside_a_value_that_changes),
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
        ("/tmp/first/a.txt", "/tmp/second/a.txt", "/tmp/first/b.txt"),
        (b"user:1", b"user:1", b"user:2"),
        (Color.RED, Color.RED, Color.GREEN),
        (Row("new", 7), Row("sent", 7), Row("new", 8)),
        (Order("new", 7), Order("sent", 7), Order("new", 8)),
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


@pytest.mark.parametrize("unknown", [0.5, object(), [], {}, _contains_itself(), Unreadable()])
def test_an_item_with_no_id_is_matched_by_order(attempts, unknown):
    job, worked_on = attempts(in_a_for_loop, ["a", unknown], [unknown, "b"])
    assert (job.state, len(worked_on)) == ("done", 2)


async def named_for_the_item(items, work):
    for number, item in enumerate(items):
        current_job().step(f"send {item}", lambda _, item: work(item), number, item)
        current_job().step("report", str, number)


async def named_for_the_item_twice_in_batches(items, work):
    for batch in [items]:
        for item in batch:
            for act in (str, work):
                current_job().step(f"send {item}", lambda _, act, item: act(item), batch, act, item)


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
    [
        named_for_the_item,
        named_for_the_item_twice_in_batches,
        after_a_step_that_is_about_no_item,
        named_for_the_item_under_gather,
    ],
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


def test_a_name_that_is_worked_out_is_checked_once_it_repeats(attempts):
    job, worked_on = attempts(by_a_name_that_is_worked_out, "a", "bc")
    assert REFUSAL in job.error
    assert worked_on == ["a"]


def test_a_step_does_not_run_again_after_another_item_took_its_result(attempts):
    async def code(items, work):
        for item in items:
            with contextlib.suppress(KeyError):
                current_job().step("send", work, item)

    job, worked_on = attempts(code, "abc", "ca", result={"a": None, "c": None}.__getitem__)
    assert REFUSAL in job.error
    assert worked_on == ["a", "b", "c"]


async def named_by_number(items, work):
    def send(item):
        current_job().step("mail", work, item)
        assert current_job().attempt > 1

    for number, item in enumerate(items):
        current_job().step(f"send {number}", send, item)


async def with_a_variable_that_is_assigned_again(items, work):
    for item in "12":
        item = items[int(item) - 1]
        current_job().step("send", work, item)


@pytest.mark.parametrize("code", [named_by_number, with_a_variable_that_is_assigned_again])
def test_the_same_items_may_look_different(attempts, code):
    job, worked_on = attempts(code, "ab", "AB")
    assert job.state == "done"
    assert "A" not in worked_on


@pytest.mark.parametrize(("second", "state"), [([1, 2], "done"), ([1, 3], "failed")])
def test_rows_that_a_commit_has_expired_are_told_apart_without_a_query(attempts, second, state):
    engine, queries = sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.NullPool), []

    async def code(numbers, work):
        with engine.connect() as connection, orm.Session(connection) as session:
            Table.metadata.create_all(session.connection())
            session.add_all(users := [User(number) for number in numbers])
            session.commit()
            sqlalchemy.event.listen(connection, "before_execute", lambda *_: queries.append(1))
            await in_a_for_loop(users, work)

    job, _ = attempts(code, [1, 2], second)
    assert (job.state, queries) == (state, [])


def test_branches_begin_in_the_order_given_whatever_their_arguments(attempts):
    async def code(items, work):
        async def send(item="b"):
            work(item)

        await asyncio.gather(current_job().astep("a", send, "a"), current_job().astep("b", send))

    assert attempts(code, "", "")[1] == ["a", "b"]


def test_the_retry_that_the_error_suggests_works_on_the_new_list(app, inline, attempts):
    job, worked_on = attempts(in_a_for_loop, "ab", "cd")
    assert '--from "send"' in job.error
    app.retry(job, from_step="send")
    inline.run(ahead="3h")
    assert (job.state, worked_on) == ("done", ["a", "b", "c", "d"])
