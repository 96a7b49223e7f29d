"""psycopg, psycopg2 and asyncpg behind one interface. Only psycopg is ever imported."""

import contextlib
import functools
import re
import sys
import weakref
from typing import Any, Protocol

import psycopg
from psycopg import generators
from psycopg.abc import PQGen
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.rows import tuple_row

from andon.db.failures import failure, translate
from andon.db.ops import Frequent, Query, Rows
from andon.errors import DatabaseError, Unreachable

OPEN = (TransactionStatus.ACTIVE, TransactionStatus.INTRANS, TransactionStatus.INERROR)


class TransactionState(Protocol):
    @property
    def in_transaction(self) -> bool:
        """The server has a transaction open now. Most drivers begin one only with a statement."""

    @property
    def autocommit(self) -> bool:
        """A statement sent now would commit by itself."""


class Borrowed(TransactionState, Protocol):
    """A blocking connection of the user's, on which Andon runs its statements."""

    def fetch(self, query: Query) -> Rows: ...


class AsyncBorrowed(TransactionState, Protocol):
    """The same for a connection that is awaited."""

    async def fetch(self, query: Query) -> Rows: ...


def is_a(value: object, *classes: str) -> bool:
    """`isinstance` by dotted name. A library that nobody has imported has no instances."""
    for dotted in classes:
        module, _, name = dotted.rpartition(".")
        if isinstance(value, getattr(sys.modules.get(module), name, ())):
            return True
    return False


def sync_driver(conn: object) -> Borrowed | None:
    if isinstance(conn, psycopg.Connection):
        return Psycopg(conn)
    return Psycopg2(conn) if is_a(conn, "psycopg2.extensions.connection") else None


def async_driver(conn: object) -> AsyncBorrowed | None:
    if isinstance(conn, psycopg.AsyncConnection):
        return AsyncPsycopg(conn)
    return Asyncpg(conn) if is_a(conn, "asyncpg.Connection") else None


def ending(query: Query) -> str | None:
    """`commit` or `rollback`, if that is the whole statement."""
    word = query.sql.strip("; \n").lower() if len(query.sql) < 16 else ""
    return word if word in ("commit", "rollback") else None


def translated(error: BaseException | None) -> DatabaseError | None:
    """Any driver's error as Andon's, also from inside a framework's wrapper."""
    if error is None:
        return None
    if isinstance(error, psycopg.Error):
        return translate(error)
    found: Any = error
    summary = " ".join(str(error).split())
    if is_a(error, "psycopg2.Error"):
        return failure(
            found.diag.message_primary or summary,
            found.pgcode or "",
            found.diag.message_detail or "",
            lost=type(error).__name__ in ("OperationalError", "InterfaceError", "DatabaseError"),
        )
    if is_a(error, "asyncpg.PostgresError"):
        return failure(found.args[0], found.sqlstate or "", found.detail or "", lost=False)
    if is_a(error, "asyncpg.InterfaceError", "asyncpg.InternalClientError"):
        return failure(summary, lost="closed" in summary)
    if isinstance(error, OSError):
        return failure(summary or "the database did not answer in time", lost=True)
    return translated(error.__cause__)


class Translating:
    """A context in which drivers' errors become Andon's."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        foreign = isinstance(error, Exception) and not isinstance(error, DatabaseError)
        if foreign and (ours := translated(error)):
            raise ours from error


translating = Translating()


class Libpq:
    """Reads the transaction's state from a driver that is built on libpq."""

    def __init__(self, conn: Any) -> None:
        self._conn = conn

    @property
    def in_transaction(self) -> bool:
        return self._conn.info.transaction_status in OPEN

    @property
    def autocommit(self) -> bool:
        return self._conn.autocommit and not self.in_transaction


_UNPIPELINED = contextlib.nullcontext()


def _synchronized(conn: Any) -> Any:
    """In the user's pipeline a result arrives only at a synchronization point."""
    return conn.pipeline() if conn.pgconn.pipeline_status else _UNPIPELINED


# How many frequent statements each connection has run, and those known to reach no pooler.
_uses: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_direct: "weakref.WeakSet[Any]" = weakref.WeakSet()
WHO_ANSWERS = Query("SELECT pg_backend_pid()")


class Psycopg3(Libpq):
    """Holds what psycopg's blocking and async connections have in common."""

    def _should_ask(self, query: Query) -> bool:
        """True once, when psycopg would prepare the statement if no pooler were in between."""
        if not isinstance(query, Frequent) or self._conn.prepare_threshold is None:
            return False
        uses = _uses[self._conn] = _uses.get(self._conn, -1) + 1
        return bool(uses == self._conn.prepare_threshold)

    def _note_answer(self, rows: Rows) -> None:
        # A pooler makes up the process id that it gives its clients.
        if rows[0][0] == self._conn.info.backend_pid:
            _direct.add(self._conn)

    def _prepares(self, query: Query) -> bool:
        return isinstance(query, Frequent) and self._conn in _direct

    def _rolls_back(self, query: Query) -> bool:
        return query.sql.startswith("ROLLBACK") and not self._conn.pgconn.pipeline_status

    def _exchange(self, sql: str) -> PQGen[Rows]:
        # Below the cursor, which forgets every prepared statement when it sees a ROLLBACK.
        conn = self._conn
        conn.pgconn.send_query(sql.encode("ascii" if sql.isascii() else conn.info.encoding))
        results = yield from generators.execute(conn.pgconn)
        if results[-1].status == ExecStatus.FATAL_ERROR:
            raise psycopg.errors.error_from_result(results[-1], conn.info.encoding)
        return [()] * sum(result.ntuples for result in results)


class Psycopg(Psycopg3):
    """Runs statements on a blocking psycopg connection."""

    def send(self, sql: str) -> Rows:
        """Statements without parameters, with no BEGIN before them. The rows come back empty."""
        with translating, self._conn.lock:
            rows: Rows = self._conn.wait(self._exchange(sql))
            return rows

    def fetch(self, query: Query) -> Rows:
        if not (prepare := self._prepares(query)):
            if self._rolls_back(query):
                return self.send(query.sql)
            if self._should_ask(query):
                self._note_answer(self.fetch(WHO_ANSWERS))
        cursor = psycopg.RawCursor(self._conn, row_factory=tuple_row)
        with translating:
            with _synchronized(self._conn):
                cursor.execute(query.sql, query.params or None, prepare=prepare)
            return [] if cursor.rownumber is None else cursor.fetchall()


class AsyncPsycopg(Psycopg3):
    """Runs statements on an async psycopg connection."""

    async def send(self, sql: str) -> Rows:
        with translating:
            async with self._conn.lock:
                rows: Rows = await self._conn.wait(self._exchange(sql))
                return rows

    async def fetch(self, query: Query) -> Rows:
        if not (prepare := self._prepares(query)):
            if self._rolls_back(query):
                return await self.send(query.sql)
            if self._should_ask(query):
                self._note_answer(await self.fetch(WHO_ANSWERS))
        cursor = psycopg.AsyncRawCursor(self._conn, row_factory=tuple_row)
        with translating:
            async with _synchronized(self._conn):
                await cursor.execute(query.sql, query.params or None, prepare=prepare)
            return [] if cursor.rownumber is None else await cursor.fetchall()


class Psycopg2(Libpq):
    """Runs statements on a psycopg2 connection."""

    def fetch(self, query: Query) -> Rows:
        extensions = sys.modules["psycopg2.extensions"]
        with translating:
            # psycopg2 does not notice the end of a transaction that it began, and would then
            # autocommit everything that the user sends.
            if (end := ending(query)) and self._conn.status == extensions.STATUS_BEGIN:
                getattr(self._conn, end)()
                return []
            with self._conn.cursor(cursor_factory=extensions.cursor) as cursor:
                if query.params:
                    named = {str(number): value for number, value in enumerate(query.params, 1)}
                    cursor.execute(_percent_style(query.sql), named)
                else:
                    cursor.execute(query.sql)
                rows = [] if cursor.description is None else cursor.fetchall()
        return [tuple(map(_with_bytes, row)) for row in rows]


_TOKEN = re.compile(
    r"""  [Ee]'(?:[^'\\]|\\.|'')*' | '[^']*' | "[^"]*" | --[^\n]* | /\*.*?\*/
        | \$(?P<tag>(?:[^\W\d]\w*)?)\$ .*? \$(?P=tag)\$
        | \w[\w$]*
        | \$(?P<number>\d+)
    """,
    re.VERBOSE | re.DOTALL,
)


@functools.lru_cache(256)
def _percent_style(sql: str) -> str:
    """`$1` as psycopg2 spells it, except inside strings, names and comments."""
    # The parentheses keep a negative number whole under a cast.
    return _TOKEN.sub(
        lambda token: f"(%({token['number']})s)" if token["number"] else token[0],
        sql.replace("%", "%%"),
    )


def _with_bytes(value: object) -> object:
    if isinstance(value, list):
        return list(map(_with_bytes, value))
    return bytes(value) if isinstance(value, memoryview) else value


class Asyncpg:
    """Runs statements on an asyncpg connection."""

    def __init__(self, conn: Any) -> None:
        self._given = conn

    @property
    def _conn(self) -> Any:
        if not is_a(self._given, "asyncpg.pool.PoolConnectionProxy"):
            return self._given
        if self._given._con is None:
            raise Unreachable("this asyncpg connection was lost, or has gone back to its pool.")
        return self._given._con

    @property
    def in_transaction(self) -> bool:
        return not self._conn.is_closed() and self._conn.is_in_transaction()

    @property
    def autocommit(self) -> bool:
        return not self.in_transaction

    async def fetch(self, query: Query) -> Rows:
        conn = self._conn
        # asyncpg has no public way to run one statement, and its type lookups, unprepared.
        caching, conn._stmt_cache_enabled = conn._stmt_cache_enabled, False
        try:
            with translating:
                return [tuple(row.values()) for row in await conn.fetch(query.sql, *query.params)]
        finally:
            conn._stmt_cache_enabled = caching
