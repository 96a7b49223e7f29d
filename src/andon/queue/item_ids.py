"""What tells one item of a list from another, and stays the same when work changes the item."""

import contextlib
import zlib
from collections.abc import Iterable, Sequence
from datetime import date
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

# Enough for a batch of rows, each with an id. It also ends the search in a list that holds itself.
_DEEPEST = 4


def id_of(item: Any) -> str | None:
    """A plain value is its own id. A record is known by its `id`, or else by its first field.

    Times, floats and other objects have none, as they often differ from one attempt to the next.
    """
    with contextlib.suppress(Exception):  # An item that cannot be read has no id.
        for _ in range(_DEEPEST):
            # By its type, as `isinstance` would make a lazy object load itself.
            kind = type(item)
            if issubclass(kind, PurePath) or (kind is str and item.startswith("/")):
                return str(item).rpartition("/")[2]  # Its folder may be a temporary one.
            if kind in (int, bytes, date) or issubclass(kind, (str, UUID, Enum)):
                return str(item)
            if (item := _key_of(item, kind)) is None:
                break
    return None


def _key_of(record: Any, kind: type) -> object:
    # Dataclasses, named tuples, attrs and msgspec all list their fields there.
    names = getattr(kind, "__match_args__", ())
    name = "id" if "id" in names or not names else names[0]
    if issubclass(kind, dict):
        return record["id"] if "id" in record else next(iter(record.values()), None)
    if names and (issubclass(kind, tuple) or not kind.__dictoffset__):
        return getattr(record, name)
    if issubclass(kind, Sequence):
        return next(iter(record), None)
    # Reading an attribute could make an ORM send a query.
    attributes = vars(record) if kind.__dictoffset__ else {}
    if state := attributes.get("_sa_instance_state"):
        return state.identity  # SQLAlchemy's primary key, which a commit does not clear.
    return attributes if hasattr(kind, "model_fields") else attributes.get(name)


def checksum(ids: Iterable[str | None], start: int = 0) -> int:
    """A number that fits a signed integer. It is `start` if there is no id."""
    for id in ids:
        if id is not None:
            start = zlib.crc32(id.encode(errors="replace"), start + 1) >> 1
    return start
