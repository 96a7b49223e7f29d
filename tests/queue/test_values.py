import asyncio
import dataclasses
import json
import os
import random
import sys
from datetime import datetime
from pathlib import Path
from typing import Any, TypedDict

import msgspec
import numpy
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import andon
from andon.queue import codec, result_codec, step_codec, typed_json
from andon.queue.signature import Signature
from tests.queue.values import CASES, LINE, MOMENT, Line, echo, same


def nested(depth):
    value = 1
    for _ in range(depth):
        value = [value]
    return value


def test_arguments_and_results_come_back_exactly_through_a_worker(worker):
    running = worker(
        """
        import andon
        from tests.queue.values import CASES, echo

        app = andon.App()
        tasks = [app.task(name=f"t{n}")(echo(hint)) for n, (hint, _) in enumerate(CASES)]

        @app.task
        async def shared(text: str, times: int = 1) -> str:
            return text * times

        @app.task
        def alone(text: str) -> str:
            return text

        @app.task
        async def give(kind: str):
            import msgspec
            odd = {"object": object(), "raw": msgspec.Raw(b'[1,\\n2]'), "none": None}
            return odd.get(kind, kind)
        """,
        env={"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    module = running.module
    jobs = [task.enqueue(value) for task, (_, value) in zip(module.tasks, CASES, strict=True)]
    for job, (_, value) in zip(jobs, CASES, strict=True):
        assert same(job.result(20), value)

    large = random.Random(1).randbytes(5_000_000).hex() + "\0é\ud800"
    for job in [module.shared.enqueue(large), module.alone.enqueue(large)]:
        assert (job.result(60) == large) is True

    kinds = ["before", "object", "raw", "none", "after"]
    before, unstorable, raw, none, after = module.give.enqueue_many({"kind": k} for k in kinds)
    assert [job.result(20) for job in (before, raw, none, after)] == [
        "before",
        [1, 2],
        None,
        "after",
    ]
    with pytest.raises(andon.JobFailed, match="result cannot be stored: a object"):
        unstorable.result(20)
    assert unstorable.attempt == 1
    with pytest.raises(andon.JobFailed, match="limit is 16 MiB"):
        module.shared.enqueue("x", times=17 * 2**20).result(60)


@pytest.mark.parametrize("hinted", [True, False])
def test_a_steps_result_keeps_its_types_with_or_without_a_hint(hinted):
    for hint, value in CASES:
        hint = hint if hinted else Any
        assert same(step_codec.load(step_codec.dump(value, hint, "it"), hint, None), value)


TEXT = st.text(st.characters(exclude_categories=["Cs"]) | st.sampled_from("\0\n\u2028\udc80"))
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4),
    max_leaves=10,
)
NAIVE = st.datetimes().map(lambda moment: moment.replace(fold=0))
RICH = st.recursive(
    JSON | st.binary() | st.uuids() | NAIVE | st.decimals(allow_nan=False),
    lambda inner: (
        st.tuples(inner, inner)
        | st.dictionaries(st.integers() | st.dates(), inner, max_size=3)
        | st.builds(Line, inner, inner)
    ),
    max_leaves=6,
)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@seeded
@given(st.lists(JSON, min_size=1, max_size=3))
def test_any_json_value_survives_in_a_batch(values):
    signature = Signature("t", lambda value: None)
    calls = [{"value": value} for value in values]
    lines = signature.dump(calls)
    assert b"\0" not in lines.encode()
    assert same(signature.load(lines, len(calls)), calls)
    assert same(codec.load(codec.dump(values, "it")), values)


@seeded
@given(RICH)
def test_any_step_result_survives(value):
    assert same(step_codec.load(step_codec.dump(value, object, "it"), object, None), value)


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


@pytest.mark.parametrize(
    ("hint", "value", "words"),
    [
        (int, "7", "Expected `int`, got `str`"),
        (int, True, "Expected `int`, got `bool`"),
        (Line, {"price": "1"}, "missing required field `at`"),
        (dict, {"at": MOMENT}, "datetime at `.*at` would arrive as a str"),
        (dict, {1: "a"}, "key 1 .* would be lost"),
        (str, b"abc", "bytes .* would arrive as a str"),
        (list, [LINE], "Line .* would arrive as a dict"),
        (list, [object()], "object has no JSON form"),
        (Login, Login(password="hunter2"), "would not arrive unchanged"),
        (list, nested(100), "deeper than the limit of 100"),
        (list, nested(100_000), "deeper than the limit of 100"),
        (str, "x" * 2**24, "limit is 16 MiB"),
        (int, 10**5000, "cannot be stored"),
        (datetime | str, "a", 'cannot take "value"'),
    ],
    ids=lambda value: "",
)
def test_an_argument_that_would_not_arrive_as_given_is_refused(hint, value, words):
    signature = Signature("t", echo(hint))
    with pytest.raises(andon.UsageError, match=words) as refusal:
        signature.dump([{"value": value}])
    assert "hunter2" not in str(refusal.value)


def test_a_secret_is_not_silently_masked_in_a_step():
    with pytest.raises(andon.UsageError, match="SecretStr"):
        step_codec.dump(Login(password="hunter2"), Login, "it")


class Item(pydantic.BaseModel):
    kind: str


class Link(Item):
    url: str


class Open(Item, extra="allow"): ...


class Order(pydantic.BaseModel):
    items: list[Item]
    extra: Any = None


@dataclasses.dataclass
class Point:
    x: int


@dataclasses.dataclass
class Pixel(Point):
    colour: str


class Named(TypedDict):
    name: str


LINK = Link(kind="a", url="u")


def as_result(value, hint):
    return result_codec.load(result_codec.dump(value, hint), hint, None)


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (Item, LINK),
        (list[Item], [Item(kind="b"), LINK]),
        (Order, Order(items=[LINK], extra=MOMENT)),
        (Order, Order(items=[], extra=numpy.int64(1))),
        (Open, Open(kind="a", at=MOMENT)),
        (Point | None, Pixel(1, "red")),
        (Named, {"name": "a", "more": 1}),
        (dict, {1: MOMENT, "$andon": b"\t"}),
        (set[int], [1, 2]),
        (str, b"abc"),
        (float, numpy.mean([1, 2])),
        (Any, numpy.mean([1, 2])),
        (int, numpy.int64(7)),
        (dict[str, bool], {"ok": numpy.bool_(True)}),
    ],
    ids=lambda value: "",
)
def test_a_result_comes_back_equal(hint, value):
    assert as_result(value, hint) == (set(value) if hint == set[int] else value)


@pytest.mark.parametrize("array", [numpy.eye(2, dtype="float32"), numpy.array([1, numpy.nan])])
def test_an_array_comes_back_as_its_hint_says(array):
    stored = step_codec.dump(array, Any, "it")
    for back in (as_result(array, numpy.ndarray), step_codec.load(stored, Any, None)):
        numpy.testing.assert_array_equal(back, array, strict=True)
    for back in (as_result(array, list), as_result(array, Any), typed_json.json_form(stored)):
        assert same(back, array.tolist())


@pytest.mark.parametrize("hint", [Any, Login, dict, list[Login]])
def test_a_secret_is_not_silently_masked_in_a_result(hint):
    login = Login(password="hunter2")
    with pytest.raises(andon.UsageError, match="SecretStr is never written") as refusal:
        result_codec.dump(login if hint is Login else [login], hint)
    assert "hunter2" not in str(refusal.value)


def test_a_secret_is_not_silently_masked_in_a_signal_or_an_enqueue_by_name(app):
    login = Login(password="hunter2")
    for send in (lambda: app.signal(1, "go", login), lambda: app.enqueue("t", {"login": login})):
        with pytest.raises(andon.UsageError, match="SecretStr is never written"):
            send()


def test_sql_reads_the_json_form_of_a_result_that_names_its_types(app, inline, url, sql):
    @app.task
    def item() -> Item:
        return LINK

    job = item.enqueue()
    inline.run()
    assert job.result(0) == app.job(job).result(0) == LINK
    for function in ("read_result", "read_job"):
        [(text,)] = sql(url, f"SELECT andon.{function}(%s) ->> 'result'", [job.id])
        assert json.loads(text) == {"kind": "a", "url": "u"}


def test_a_class_that_cannot_be_imported_needs_a_hint_in_a_step():
    @dataclasses.dataclass
    class Local:
        path: Path

    assert step_codec.load(step_codec.dump(Local(Path("a")), Local, "it"), Local, None) == Local(
        Path("a")
    )
    with pytest.raises(andon.UsageError, match="Local cannot be imported"):
        step_codec.dump(Local(Path("a")), object, "it")


def test_the_limits_themselves_are_allowed():
    signature = Signature("t", lambda value: None)
    for value in (nested(99), "x" * (2**24 - len('{"value":""}')), ["[{" * 200]):
        assert signature.load(signature.dump([{"value": value}]), 1) == [{"value": value}]


def test_a_loop_is_refused():
    loop = []
    loop.append(loop)
    for store in (codec.dump, lambda value, what: step_codec.dump(value, object, what)):
        with pytest.raises(andon.UsageError, match="nested deeper"):
            store(loop, "it")


def test_wrong_parameters_are_named_and_a_batch_is_all_or_nothing(app, url, sql):
    @app.task
    def add(a: int, b: int = 1): ...

    for call, words in [
        (lambda: add.enqueue(), "missing required field `a`"),
        (lambda: add.enqueue(1, c=2), 'no parameter "c"'),
        (lambda: add.enqueue(1, 2, 3), r"takes \(a, b\)"),
        (lambda: add.enqueue(1, a=2), r"takes \(a, b\)"),
        (lambda: add.enqueue_many([{"a": 1}, {"a": "x"}]), "item 1"),
        (lambda: add.enqueue_many([{"a": 1}, 5]), "item 1"),
        (lambda: add.enqueue_many({"a": 1}), "a list of mappings"),
        (lambda: asyncio.run(add.aenqueue("x")), "Expected `int`"),
    ]:
        with pytest.raises(andon.UsageError, match=words):
            call()
    assert add.enqueue_many([]) == []
    assert sql(url, "SELECT count(*) FROM andon.jobs") == [(0,)]


def test_raw_json_stays_on_one_line():
    assert codec.dump(msgspec.Raw(b'{\n"a": 1}'), "it") == '{"a":1}'


@pytest.mark.parametrize(
    "wrap", [lambda inner: [inner], lambda inner: {"a": inner, "b": "[{" * 99}]
)
def test_the_limit_on_nesting_is_exact_in_a_batch(wrap):
    signature, value = Signature("t", echo(Any)), 1
    for _ in range(codec.MAX_DEPTH - 1):
        value = wrap(value)
    assert signature.dump([{"value": 1}, {"value": value}]).count("\n") == 1
    with pytest.raises(andon.UsageError, match=r"item 1.*nested deeper"):
        signature.dump([{"value": 1}, {"value": wrap(value)}])
