"""Database logic, written once for sync and async callers.

An operation is a generator. It yields a `Query` and is sent the rows, or has a `DatabaseError`
raised at the yield. `run` and `arun` supply the I/O.
"""

import time
from collections.abc import Awaitable, Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")
Rows: TypeAlias = Sequence[Sequence[Any]]


class Query(NamedTuple):
    """One statement. Its placeholders are PostgreSQL's own: `$1`, `$2`."""

    sql: str
    params: Sequence[object] = ()
    # On Andon's own connections, it fails with `Unreachable` after this many seconds.
    timeout: float | None = None


class Frequent(Query):
    """A statement that is worth preparing even on a connection of the user's."""


class Replicated(Query):
    """A statement that fails unless its commit is confirmed by the synchronous standbys in time."""


class Batched(Query):
    """A call of a function that takes a JSON array of items, and returns an array of their replies.

    Its one parameter is such an array. A pool merges the calls that wait together.
    """


class AnyVersion(Query):
    """A statement that every version of the schema takes, older or newer than this release's."""


class Pause(NamedTuple):
    seconds: float


Op: TypeAlias = Generator[Query | Pause, Rows, T]
Fetch: TypeAlias = Callable[[Query], Rows]
AsyncFetch: TypeAlias = Callable[[Query], Awaitable[Rows]]


def run(op: Op[T], fetch: Fetch) -> T:
    """Carry out an operation, blocking."""
    try:
        step = next(op)
        while True:
            rows: Rows = ()
            try:
                if isinstance(step, Query):
                    rows = fetch(step)
                else:
                    time.sleep(step.seconds)
            except BaseException as error:
                step = op.throw(error)
            else:
                step = op.send(rows)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


async def arun(op: Op[T], fetch: AsyncFetch) -> T:
    """Carry out an operation on the running event loop."""
    import asyncio

    try:
        step = next(op)
        while True:
            rows: Rows = ()
            try:
                if isinstance(step, Query):
                    rows = await fetch(step)
                else:
                    await asyncio.sleep(step.seconds)
            except BaseException as error:
                step = op.throw(error)
            else:
                step = op.send(rows)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
