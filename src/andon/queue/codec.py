"""Arguments and results as JSON, and back again by their type hints."""

import contextlib
import dataclasses
import gc
import json
import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from pathlib import PurePath
from typing import Any, Literal

import msgspec

from andon.errors import UsageError

MAX_BYTES = 16 * 1024 * 1024
MAX_DEPTH = 100

_PLAIN = (str, int, float, bool, list, tuple, dict, type(None))

_MASK = "*" * 10
_SECRET = "a {} is never written to the database. Leave it out, or pass its get_secret_value()"


def is_numpy(value: Any) -> bool:
    """Whether it is one of numpy's numbers, or an array of numbers or text."""
    kind = type(value).__module__ == "numpy" and getattr(value, "dtype", None) is not None
    return kind and value.dtype.char in "?bBhHiIlLqQefdU"


def _is_secret(value: object) -> bool:
    return hasattr(value, "get_secret_value")


def equal(one: object, other: object) -> bool:
    """`==`, which numpy's arrays answer with an array."""
    try:
        return (one == other) is True
    except ValueError:
        return False


def _to_plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True, round_trip=True)
    if isinstance(value, PurePath):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str):  # Such as Django's SafeString.
        return "".join(value)
    if is_numpy(value):
        return value.tolist()
    for base in (int, float):
        if isinstance(value, base):
            return base(value)
    if _is_secret(value):
        raise TypeError(_SECRET.format(type(value).__name__))
    raise TypeError(f"a {type(value).__name__} has no JSON form")


def _from_plain(kind: type, value: Any) -> Any:
    if hasattr(kind, "model_validate_json"):
        return kind.model_validate_json(json.dumps(value))
    if issubclass(kind, PurePath):
        return kind(value)
    if isinstance(value, kind):
        return value
    raise TypeError(f"a {kind.__name__} cannot be rebuilt from JSON")


encoder = msgspec.json.Encoder(enc_hook=_to_plain)
decoder = msgspec.json.Decoder()


def plain(value: object, order: Literal["sorted"] | None = None) -> Any:
    """Its JSON form, as Python's own types."""
    return msgspec.to_builtins(value, enc_hook=_to_plain, str_keys=True, order=order)


def dump(value: object, what: str) -> str:
    """One line of JSON, within the limits."""
    try:
        data = _encode_text(value) if type(value) is str else _encode(value)
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is {len(data):,} bytes as JSON, and the limit is 16 MiB")
    except RecursionError:
        raise too_deep(what) from None
    except (TypeError, ValueError, OverflowError, msgspec.MsgspecError) as error:
        raise UsageError(f"{what} cannot be stored: {error}.") from None
    return data.decode()


def _encode_text(text: str) -> bytes:
    try:
        return encoder.encode(text)
    except UnicodeEncodeError:  # msgspec refuses lone surrogates.
        return json.dumps(text).encode()


def _encode(value: object) -> bytes:
    try:
        data = encoder.encode(value)
        # msgspec writes NaN and infinity as null.
        exact = b"null" not in data or equal(decoder.decode(data), value)
    except UnicodeEncodeError:
        exact = False
    if not exact:
        data = json.dumps(plain(value), separators=(",", ":")).encode()
    # From a msgspec.Raw. A line end separates the jobs of a batch, and a tab a result's forms.
    if b"\n" in data or b"\t" in data:
        return _encode(parse(data))
    if data.count(b"[") + data.count(b"{") > MAX_DEPTH and is_too_deep([parse(data)]):
        raise RecursionError
    return data


def dump_unmasked(value: object, what: str) -> str:
    """The same, but it refuses a model that Pydantic would write with asterisks for its secrets."""
    text = dump(value, what)
    # The search for one character is many times faster, and usually the only one.
    if "*" in text and _MASK in text and (secret := _find_secret(value)) is not None:
        raise UsageError(f"{what} cannot be stored: {_SECRET.format(type(secret).__name__)}.")
    return text


def _find_secret(value: Any) -> object:
    if _is_secret(value):
        return value
    if hasattr(value, "model_dump"):
        inside = [value.model_dump()]
    elif isinstance(value, list | tuple | set | frozenset | Mapping):
        inside = list(value.values() if isinstance(value, Mapping) else value)
    else:
        inside = [getattr(value, name) for name in fields(value)]
    return next((found for found in map(_find_secret, inside) if found is not None), None)


def dump_sorted(value: object, what: str) -> str:
    """The same text for equal values, however their dicts and sets were built."""
    form = parse(dump(value, what))
    with contextlib.suppress(TypeError):  # A set of things that have no order.
        form = plain(value, "sorted")
    return dump(plain(form, "sorted"), what)


def fingerprint(arguments: object) -> str:
    """The same text for equal arguments, even in a process that orders its sets differently."""
    try:
        form = msgspec.to_builtins(arguments, enc_hook=_with_sets, str_keys=True, order="sorted")
    except TypeError:
        form = _ordered(arguments)
    return json.dumps(form)


def _ordered(value: Any) -> Any:
    """For sets of things that have no order of their own, such as enums. Their JSON has one."""
    if isinstance(value, set | frozenset):
        return sorted(map(_ordered, value), key=json.dumps)
    if isinstance(value, Mapping):
        return sorted(map(_ordered, value.items()), key=json.dumps)
    if isinstance(value, list | tuple):
        return list(map(_ordered, value))
    if names := fields(value):
        return {name: _ordered(getattr(value, name)) for name in names}
    return plain(value)


def _with_sets(value: Any) -> Any:
    return dict(value) if hasattr(value, "model_dump") else _to_plain(value)


def too_deep(what: str) -> UsageError:
    return UsageError(f"{what} is nested deeper than the limit of {MAX_DEPTH}.")


def is_too_deep(parsed: list[Any]) -> bool:
    """Whether any of these values, which `parse` gave, is nested beyond the limit."""
    depth = 0
    # All that the lists and dicts of one level hold, without a loop in Python.
    while depth <= MAX_DEPTH and (parsed := gc.get_referents(*parsed)):
        depth += 1
    return depth > MAX_DEPTH


def parse(text: str | bytes) -> Any:
    try:
        return decoder.decode(text)
    except msgspec.DecodeError:
        return json.loads(text)  # It takes NaN and lone surrogates.


def load(text: str | None, hint: object = Any) -> Any:
    """A stored result, as its hint says. One that never matched its hint comes back plain."""
    value = None if text is None else parse(text)
    try:
        return convert(value, hint)
    except (TypeError, msgspec.ValidationError):
        return value


def convert(value: object, hint: Any) -> Any:
    return msgspec.convert(value, hint, dec_hook=_from_plain, str_keys=True)


def difference(given: Any, loaded: Any, path: str = "$") -> str | None:
    """How a value that went through JSON differs, if that matters."""
    if is_numpy(given) and not is_numpy(loaded):
        given = given.tolist()
    if equal(given, loaded) or (_is_nan(given) and _is_nan(loaded)):
        return None
    if isinstance(given, list | tuple) and isinstance(loaded, list | tuple):
        if len(given) != len(loaded):
            return f"the items at `{path}` would not all arrive"
        pairs = {f"[{n}]": pair for n, pair in enumerate(zip(given, loaded, strict=True))}
    elif isinstance(given, dict) and isinstance(loaded, dict):
        if lost := [key for key in given if key not in loaded]:
            return f"the key {lost[0]!r} at `{path}` would be lost or changed; check its type hint"
        pairs = {f".{key}": (value, loaded[key]) for key, value in given.items()}
    elif type(given) is type(loaded) and (names := fields(given)):
        pairs = {f".{name}": (getattr(given, name), getattr(loaded, name, None)) for name in names}
    elif type(given) in _PLAIN and type(loaded) not in _PLAIN:
        return None  # Its JSON form was given, and the hint builds the real thing.
    elif isinstance(given, datetime) and isinstance(loaded, datetime):
        return None  # In a repeated hour, the same instant in two zones compares unequal.
    elif type(given) is type(loaded):
        return f"the {type(given).__name__} at `{path}` would not arrive unchanged"
    else:
        return (
            f"the {type(given).__name__} at `{path}` would arrive as a {type(loaded).__name__}; "
            "give the parameter a type hint that matches"
        )
    problems = (difference(*pair, path + step) for step, pair in pairs.items())
    return next(filter(None, problems), None)


def _is_nan(value: object) -> bool:
    return isinstance(value, float | Decimal) and value != value


def fields(value: object) -> Sequence[str]:
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    kind = type(value)
    if hasattr(kind, "model_fields"):
        return [*kind.model_fields, *(getattr(value, "model_extra", None) or ())]
    return list(getattr(kind, "__struct_fields__", ()))
