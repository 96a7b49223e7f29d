"""Two questions are the same if they differ only in the present date and time."""

from datetime import UTC, datetime, timedelta, timezone
from types import SimpleNamespace

import msgspec
import pytest

from andon.integrations import question
from andon.stop.clock import clock

THEN = datetime(2030, 1, 31, 23, 10, 5, 17, UTC)
LATER = THEN + timedelta(days=3, hours=14, minutes=7)
FORMATS = [
    str,
    datetime.ctime,
    datetime.timestamp,
    lambda moment: int(moment.timestamp() * 1000),
    lambda moment: moment.astimezone().replace(tzinfo=None),
    lambda moment: moment.astimezone(timezone(timedelta(hours=9))).isoformat(),
    *(f"{{:{each}}}".format for each in ("%F", "%x", "%d.%m.%Y", "%A, %B %d, %Y at %I:%M %p")),
    *(f"{{:{each}}}".format for each in ("%H:%M", "%a, %d %b %Y %T GMT", "%FT%TZ")),
]


@pytest.fixture
def is_same(monkeypatch):
    def ask(text, moment):
        class Clock(datetime):
            now = staticmethod(lambda _: moment)

        monkeypatch.setattr(question, "datetime", Clock)
        return question.Question(text.encode(), SimpleNamespace(began=clock()))

    def is_same(first, second):
        stored = msgspec.json.decode(ask(first, THEN).dump(), type=question.StoredQuestion)
        return ask(second, LATER).repeats(stored)

    return is_same


@pytest.mark.parametrize("show", FORMATS)
def test_only_the_present_may_differ(is_same, show):
    other = timedelta(days=9, hours=2, minutes=20)
    assert is_same(f"It is {show(THEN)}.", f"It is {show(LATER)}.")
    assert is_same(f"Sent {show(THEN)}; {show(THEN)}", f"Sent {show(THEN)}; {show(LATER)}")
    assert not is_same(f"Order 1, {show(THEN)}", f"Order 2, {show(LATER)}")
    assert not is_same(f"Book {show(THEN)}", f"Book {show(LATER + other)}")
    assert not is_same(f"Book {show(THEN + other)}", f"Book {show(LATER)}")


def test_what_only_looks_like_a_time_is_text(is_same):
    assert is_same(odd := "9999-99-99 99:99 0001-01-01T00:00+23:59 23:59 pm Mayhem 3", odd)
    assert not is_same(str(THEN), "")
