"""Types that users bring, and a value of each."""

import dataclasses
import enum
import math
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict
from uuid import UUID

import msgspec
import pydantic


class Colour(enum.Enum):
    RED = "red"


class Level(enum.IntEnum):
    HIGH = 3


@dataclasses.dataclass(frozen=True)
class Line:
    price: Decimal
    at: datetime


class Cat(msgspec.Struct, tag=True):
    name: str


class Dog(msgspec.Struct, tag=True):
    name: str


class Order(pydantic.BaseModel):
    id: UUID
    note: str | None = pydantic.Field(None, alias="Note")
    lines: list[Line] = []


class Point(NamedTuple):
    x: int
    on: date


class Row(TypedDict):
    on: date


MOMENT = datetime(2030, 1, 2, 3, 4, 5, 678901, UTC)
LINE = Line(Decimal("1.10"), MOMENT)

CASES = [
    (str, "a\0b"),
    (str, "\ud800 alone \udfff"),
    (str, "\u2028\u2029\x85\n\r\x0b\x1c"),
    (str, "null '; DROP TABLE andon.jobs; -- %s $1 \\u0000 \\ 😀"),
    (str, ""),
    (int, 2**200),
    (int, 10**4299),
    (int, -(2**63) - 1),
    (int, 0),
    (bool, False),
    (float, math.nan),
    (float, -math.inf),
    (float, -0.0),
    (float, 5e-324),
    (float | None, math.inf),
    (bytes, bytes(range(256))),
    (Decimal, Decimal("1.10")),
    (Decimal, Decimal("1E+400")),
    (UUID, UUID(int=7)),
    (datetime, MOMENT),
    (datetime, MOMENT.replace(tzinfo=None)),
    (datetime, MOMENT.astimezone(timezone(timedelta(hours=5, minutes=45)))),
    (date, MOMENT.date()),
    (time, MOMENT.time()),
    (timedelta, timedelta(days=-2, microseconds=1)),
    (Path, Path("/a b/é")),
    (Colour, Colour.RED),
    (Level, Level.HIGH),
    (Literal["a", 1], 1),
    (Line, LINE),
    (list[Line], [LINE, LINE]),
    (Cat | Dog, Dog("\0\ud800")),
    (Order, Order(id=UUID(int=1), Note="\0", lines=[LINE])),
    (Order | None, None),
    (dict[str, Order], {"a": Order(id=UUID(int=2))}),
    (int | str, "1"),
    (Point, Point(1, MOMENT.date())),
    (Row, {"on": MOMENT.date()}),
    (tuple[int, bytes], (1, b"\0")),
    (frozenset[int], frozenset([1])),
    (dict[int, set[UUID]], {1: {UUID(int=3)}}),
    (dict[str, float | None], {"\0": math.nan, "\udc80": None}),
    (Any, {"a": [1, 1.0, True, None, {"": 10**30}], "$andon": "job"}),
    (Any, {"$andon": {"$andon": "job", "id": 1}}),
]


def echo(hint):
    async def handler(value):
        return value

    handler.__annotations__ = {"value": hint, "return": hint}
    return handler


def same(left, right):
    """Unlike ==, it tells 1 from 1.0 and True, and 1.10 from 1.1, and takes NaN for NaN."""
    return repr(left) == repr(right) or (isinstance(left, pydantic.BaseModel) and left == right)
