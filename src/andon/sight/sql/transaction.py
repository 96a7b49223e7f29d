"""A transaction, or a savepoint in the caller's, that is always rolled back."""

import functools
import json
import re
from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import Any

from andon.db.ops import Op, Query, Rows, T
from andon.errors import DatabaseError, Unreachable, UsageError
from andon.sight.sql.borrowed import CheckConnection, StatementBatch

LOCKED = "55P03"
TIMED_OUT = "57014"
DENIED = "42501"
ABORTED = "25P02"
# A syntax error, and a table, column or function that does not exist.
MISTAKES = ("42601", "42P01", "42703", "42883")

ENTER = ("SAVEPOINT andon",)
LEAVE: tuple[str, ...] = ("ROLLBACK TO andon", "RELEASE andon")

Plan = dict[str, Any]


@functools.cache
def _statements() -> dict[str, str]:
    parts = []
    for file in files(__package__).joinpath("queries").iterdir():
        if file.name.endswith(".sql"):
            parts += re.split(r"(?m)^-- name: (\w+)\n", file.read_text())[1:]
    return {
        name: re.sub(r"(?m)^ *--.*\n|^ +", "", body).strip().rstrip(";")
        for name, body in zip(parts[::2], parts[1::2], strict=True)
    }


def sql(name: str, /, **fragments: object) -> str:
    """A statement from `queries/`. Its `{fragments}` take what cannot be a parameter: names and
    conditions."""
    return _statements()[name].format_map(fragments)


def nodes(plan: Plan, *, subplans: bool = False) -> Iterator[Plan]:
    yield plan
    for child in plan.get("Plans", ()):
        if subplans or "Subplan Name" not in child:
            yield from nodes(child, subplans=subplans)


class CheckTransaction:
    """A check runs its statements in this transaction or savepoint, which is rolled back."""

    def __init__(self, connection: CheckConnection, settings: Sequence[str]) -> None:
        self.connection = connection
        self._settings = (
            [*settings, "SET TRANSACTION READ ONLY"] if connection.read_only else settings
        )

    def send(self, *statements: str) -> Op[Rows]:
        if statements and self.connection.batches:
            return (yield StatementBatch(";".join(statements)))
        rows: Rows = ()
        for statement in statements:
            rows = yield Query(statement)
        return rows

    def _within(self, op: Op[T], *first: str, ends_itself: bool = False) -> Op[T]:
        connection = self.connection
        end = LEAVE if connection.inside else ("ROLLBACK",)
        try:
            yield from self.send(*first)
            return (yield from op)
        except DatabaseError as error:
            if isinstance(error, Unreachable) or error.sqlstate == ABORTED:
                end = ()
            if error.sqlstate == ABORTED:
                raise UsageError(
                    "this connection's transaction has failed. Roll it back before the check."
                ) from None
            raise
        finally:
            # A batch that was interrupted may still have run to its end.
            if end and (not ends_itself or connection.failed):
                yield from self.send(*end)

    @property
    def _begin(self) -> tuple[str, ...]:
        return ENTER if self.connection.inside else ("BEGIN",) if self.connection.autocommit else ()

    def run(self, op: Op[T]) -> Op[T]:
        """Carry out `op`, and undo whatever it did."""
        # Each look at the rows needs a new snapshot, whatever the role's default.
        fresh = [] if self.connection.inside else ["SET TRANSACTION ISOLATION LEVEL READ COMMITTED"]
        steps = (*fresh, *self._settings, "SET LOCAL jit = off", "SAVEPOINT andon_step")
        return self._within(op, *self._begin, *steps)

    def ask(self, *statements: str, harmless: bool) -> Op[Rows]:
        """The rows of the last statement, in as few round trips as can be.

        `harmless` statements run no function of the user's, and so need no rollback.
        """
        connection, steps = self.connection, (*self._settings, *statements)
        if harmless and connection.autocommit and connection.batches:
            # Statements sent together are a transaction by themselves.
            return self.send(*steps)
        if connection.direct:
            end = LEAVE if connection.inside else ("ROLLBACK",)
            return self._within(self.send(*self._begin, *steps, *end), ends_itself=True)
        return self._within(self.send(*self._begin, *steps))

    def undo(self) -> Op[None]:
        """Give up the settings, locks and error of the last step."""
        yield from self.send("ROLLBACK TO andon_step")

    def attempt(self, op: Op[T]) -> Op[T | DatabaseError]:
        """Return an error instead of raising it, unless nothing more can be learned."""
        try:
            return (yield from op)
        except DatabaseError as error:
            yield from self.recover(error)
            return error

    def recover(self, error: DatabaseError) -> Op[None]:
        if isinstance(error, Unreachable) or error.sqlstate == LOCKED:
            raise error
        yield from self.undo()

    def fetch(self, statement: str, *params: object) -> Op[Rows]:
        return (yield Query(statement, params))

    def explain(self, options: str, statement: str) -> Op[Plan]:
        """The plan's top node."""
        [(found,)] = yield Query(f"EXPLAIN ({options}, COSTS off, FORMAT json) {statement}")
        # Only some drivers decode json.
        plan: Plan = (json.loads(found) if isinstance(found, str | bytes) else found)[0]["Plan"]
        return plan
