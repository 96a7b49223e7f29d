"""The caller's connection, with a way to send several statements in one round trip.

That is what keeps a check as cheap as a poll. Drivers that cannot do it get them one by one.
"""

from typing import Any

import psycopg
from psycopg import generators
from psycopg.abc import PQGen
from psycopg.pq import ExecStatus

from andon.db.adapters import aadapt, adapt
from andon.db.adapters.drivers import TransactionState, is_a, translating
from andon.db.ops import Op, Query, Rows, T, arun, run


class Batch(Query):
    """Statements without parameters. Only the number of rows of the last one comes back."""


class Wire:
    """How a check must begin and end on this connection."""

    def __init__(self, conn: Any, state: TransactionState) -> None:
        self.conn = conn
        self.inside = state.in_transaction
        self._raw = (
            isinstance(conn, psycopg.BaseConnection)
            and not conn.closed
            and not conn.pgconn.pipeline_status
        )
        self.batches = self._raw or is_a(
            conn, "psycopg2.extensions.connection", "asyncpg.Connection"
        )
        self.autocommit = not self.inside and (self._raw or state.autocommit)

    def _exchange(self, sql: str) -> PQGen[Rows]:
        # Below the cursor, which forgets every prepared statement when it sees a ROLLBACK.
        encoding = "ascii" if sql.isascii() else self.conn.info.encoding
        self.conn.pgconn.send_query(sql.encode(encoding))
        last = (yield from generators.execute(self.conn.pgconn))[-1]
        if last.status == ExecStatus.FATAL_ERROR:
            raise psycopg.errors.error_from_result(last, self.conn.info.encoding)
        return [()] * last.ntuples


class BlockingWire(Wire):
    def __init__(self, conn: object) -> None:
        self._borrowed = adapt(conn)
        super().__init__(conn, self._borrowed)

    def run(self, op: Op[T]) -> T:
        return run(op, self._fetch)

    def _fetch(self, query: Query) -> Rows:
        if not (self._raw and isinstance(query, Batch)):
            return self._borrowed.fetch(query)
        with translating, self.conn.lock:
            rows: Rows = self.conn.wait(self._exchange(query.sql))
            return rows


class AsyncWire(Wire):
    @classmethod
    async def borrow(cls, conn: object) -> "AsyncWire":
        return cls(conn, await aadapt(conn))

    def __init__(self, conn: object, borrowed: Any) -> None:
        self._borrowed = borrowed
        super().__init__(conn, borrowed)

    async def run(self, op: Op[T]) -> T:
        return await arun(op, self._fetch)

    async def _fetch(self, query: Query) -> Rows:
        rows: Rows
        if not isinstance(query, Batch):
            rows = await self._borrowed.fetch(query)
            return rows
        with translating:
            if self._raw:
                async with self.conn.lock:
                    rows = await self.conn.wait(self._exchange(query.sql))
                    return rows
            command, _, count = (await self.conn.execute(query.sql)).partition(" ")
            return [()] * int(count) if command == "SELECT" else []
