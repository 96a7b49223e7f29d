"""Lengths of time, as people write them."""

import math
import re
from datetime import timedelta
from typing import TypeAlias

from andon.errors import UsageError

Duration: TypeAlias = float | timedelta | str

LONGEST = 1000 * 365 * 86400.0

_UNITS = {
    name: size
    for size, names in {
        0.001: "ms msec msecs millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}
_PART = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+)\s*([a-z]+)[\s,]*(?:and\s+)?")


def seconds(value: Duration, what: str = "duration") -> float:
    """From a number of seconds, a timedelta, or text such as `90`, `1.5h` or `1 hour 30 min`."""
    if isinstance(value, timedelta):
        total = value.total_seconds()
    elif isinstance(value, str):
        total = _parse(value.strip().lower())
    else:
        total = value if isinstance(value, int | float) and type(value) is not bool else math.nan
    if not 0 <= total <= LONGEST:
        raise UsageError(
            f"{what} must be seconds, or a length of time such as 90s, 15m or 1h30m, "
            f"from zero to 1,000 years, not {value!r}."
        )
    return float(total)


def _parse(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        pass
    # As PostgreSQL and timedelta print it. With one colon it could be hours or minutes.
    text = re.sub(r"([0-9]{1,9}):([0-5][0-9]):([0-5][0-9](?:\.[0-9]+)?)$", r"\1h\2m\3s", text)
    # ISO 8601, where an M before the T is months, which have no fixed length.
    if iso := re.fullmatch(r"p([0-9.wd]*)(?:t([0-9.hms]+))?", text):
        text = iso[1] + (iso[2] or "")
    if not text or len(text) > 100 or _PART.sub("", text):
        return math.nan
    return sum(float(number) * _UNITS.get(unit, math.nan) for number, unit in _PART.findall(text))
