"""What tells one item of a list from another, and stays the same when work changes the item."""

import zlib
from collections.abc import Iterable, Sequence
from datetime import date
from pathlib import PurePath
from typing import Any
from uuid import UUID

# Enough for a batch of rows, each with an id. It also ends the search in a list that holds itself.
_DEEPEST = 4


def id_of(item: Any) -> str | None:
    """A plain value is its own id. A record is known by its `id`, or else by its first field.

    Times, floats and other objects have none, as they often differ from one attempt to the next.
    """
    for _ in range(_DEEPEST):
        # By its type, as `isinstance` would make a lazy object load itself.
        if issubclass(kind := type(item), (str, UUID)) or kind is date:
            return str(item)
        if kind is int:
            return hex(item)  # `str` refuses a very long number.
        if issubclass(kind, PurePath):
            return str(item.name)  # Its folder may be a temporary one.
        item = _key_of(item, kind)
    return None


def _key_of(record: Any, kind: type) -> object:
    if issubclass(kind, dict):
        return record["id"] if "id" in record else next(iter(record.values()), None)
    if issubclass(kind, Sequence):
        return next(iter(record), None)
    if fields := getattr(kind, "__dataclass_fields__", None):
        return getattr(record, "id" if "id" in fields else next(iter(fields)), None)
    # Reading an attribute could make an ORM send a query.
    attributes = vars(record) if kind.__dictoffset__ else {}
    return attributes if hasattr(kind, "model_fields") else attributes.get("id")


def checksum(ids: Iterable[str | None], start: int = 0) -> int:
    """A number that fits a signed integer. It is `start` if there is no id."""
    for id in ids:
        if id is not None:
            start = zlib.crc32(id.encode(errors="replace"), start + 1) >> 1
    return start
