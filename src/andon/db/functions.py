"""Calling the functions of schema `andon`, and explaining their refusals."""

import contextlib
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, cast

import msgspec

from andon.db.ops import Batched, Op, Query, Rows, T
from andon.errors import AndonError, Blind, DatabaseError, NotFound, SetupError, UsageError

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


class Problem(msgspec.Struct, frozen=True):
    """Something that needs a person."""

    kind: str
    message: str
    cause: str = ""
    fix: str = ""


def call(function: str, *arguments: object) -> Op[Any]:
    """The value of `andon.function(arguments)`."""
    rows = yield from explained(Query(_statement(function, len(arguments)), arguments))
    return rows[0][0]


def call_json(kind: type[T], function: str, *arguments: object) -> Op[T]:
    """The same for a function that returns JSON, decoded as `kind`."""
    return _decoder(kind).decode((yield from call(function, *arguments)) or "null")


def batched(kind: type[T], function: str, item: object) -> Op[T]:
    """The reply to one item, from `andon.function(items)`, which concurrent callers share.

    The function takes a JSON array, and returns a JSON array with a reply for each item, in order.
    It should refuse an item by its reply: after an error, each item is sent again by itself.
    """
    rows = yield from explained(Batched(_statement(function, 1), (as_json([item]),)))
    return _decoder(kind).decode(rows[0][0].strip()[1:-1])


_decoder = cast("Callable[[type[T]], msgspec.json.Decoder[T]]", cache(msgspec.json.Decoder))


@cache
def _statement(function: str, count: int) -> str:
    return f"SELECT andon.{function}({', '.join(f'${n + 1}' for n in range(count))})"


def may_call(function: str) -> str:
    """SQL for whether this role may call `andon.function`, even if somebody has overloaded it."""
    return f"""(SELECT bool_or(has_function_privilege(oid, 'EXECUTE')) FROM pg_proc
                WHERE proname = '{function}' AND pronamespace = 'andon'::regnamespace)"""


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def as_array(values: Sequence[int] | Sequence[str]) -> str:
    """As PostgreSQL writes it, much faster than the driver. JSON quotes printable text alike."""
    return "{" + as_json(values)[1:-1] + "}"


def storable(text: str) -> str:
    """PostgreSQL's text holds neither NUL nor lone surrogates, so spell those out."""
    if text.isascii() and "\0" not in text:
        return text
    return _UNSTORABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def explained(query: Query) -> Op[Rows]:
    try:
        return (yield query)
    except DatabaseError as error:
        raise (yield from _explain(error)) from None


def _explain(error: DatabaseError) -> Op[AndonError]:
    match error.sqlstate:
        case "22023":
            return UsageError(str(error))
        case "P0002":
            return (yield from _damage("no_data")) or NotFound(str(error))
        case "23505":
            return (yield from _damage("repeated_ids")) or error
        case "3F000" | "42883":
            return SetupError(f"schema andon is missing or old ({error}). Run `andon migrate`.")
        case "25006":
            return SetupError(f"the database is read-only ({error}). Connect to the primary.")
        case "53100":
            advice = "The database's disk is full: free some space, then try again."
            return DatabaseError(f"{error}. {advice}", error.sqlstate)
        case "42501":
            return (yield from _explain_refusal(error))
    return error


def _damage(kind: str) -> Op[SetupError | None]:
    """An error that a damaged copy of the database would explain."""
    with contextlib.suppress(DatabaseError):  # The caller's own transaction may be aborted.
        for problem in (yield from setup_problems()):
            if problem.kind == kind:
                return SetupError(
                    f"{problem.message}: {problem.cause}. To repair it, {problem.fix}"
                )
    return None


def _explain_refusal(error: DatabaseError) -> Op[AndonError]:
    """A missing privilege and row-level security share their code."""
    try:
        if blind := (yield from blindness()):
            return blind
    except DatabaseError:
        pass  # The refusal has aborted the caller's own transaction.
    if "row-level security" in str(error):
        return Blind(str(error), "-- Run `andon status` for the fix.")
    return SetupError(
        f"{error}. This role may not do that. As the schema's owner, run "
        "`andon grant ROLE --as producer|worker|operator|viewer`."
    )


def blindness() -> Op[Blind | None]:
    """Whether row-level security applies to the role that Andon's functions run as."""
    rows = yield Query("SELECT cause, fix FROM andon.blindness()")
    return Blind(*rows[0]) if rows else None


def setup_problems() -> Op[list[Problem]]:
    """What a copy or a restore has done to the schema, and `andon migrate` would repair."""
    return [Problem(*row) for row in (yield Query("SELECT * FROM andon.setup_problems()"))]
