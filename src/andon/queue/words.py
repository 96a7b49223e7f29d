"""Times, counts and the names of steps, as people read them."""

import re
from collections import Counter
from datetime import UTC, datetime

_TOOL_CALL = re.compile(r"^(tool .+) \S+ [0-9a-f]{12}( #[0-9]+)?$")
_BRACKETED = re.compile(r"^\((.*)\)( #[0-9]+)?(?: [0-9a-f]{12,16})?$")


def span(seconds: float) -> str:
    """To its two largest units: `45 s`, `3 min 20 s`, `2 d 4 h`."""
    whole = max(int(seconds), 0)
    parts = [
        (whole // 86400, "d"),
        (whole // 3600 % 24, "h"),
        (whole // 60 % 60, "min"),
        (whole % 60, "s"),
    ]
    first = next((place for place, (count, _) in enumerate(parts) if count), 3)
    return " ".join(f"{count} {unit}" for count, unit in parts[first : first + 2] if count) or "0 s"


def moment(at: datetime) -> str:
    return f"{at.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def step_name(key: str) -> str:
    """Without the brackets, ids and digests in `(agent 1) > tool 2 refund ID DIGEST`."""
    parts = (_TOOL_CALL.sub(r"\1\2", part) for part in key.split(" > "))
    return " > ".join(_BRACKETED.sub(r"\1\2", part) for part in parts)


def step_names(keys: list[str]) -> dict[str, str]:
    """A name for each of a job's steps, which is its whole key if a shorter one would be shared."""
    names = {key: step_name(key) for key in keys}
    uses = Counter(names.values())
    return {key: name if uses[name] == 1 else key for key, name in names.items()}
