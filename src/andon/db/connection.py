"""Andon's own connections: autocommit, with deadlines, and tied to no thread or event loop.

Statements go straight to libpq. They are prepared only where no pooler is in between.
"""

import contextlib
import os
import re
import select
import threading
import time
from collections.abc import Callable, Generator
from typing import Any

import psycopg
from psycopg import pq
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq.abc import PGcancelConn, PGresult
from psycopg.sql import Literal
from psycopg.types.string import TextLoader

from andon.db import login, ops, versions
from andon.db.failures import translate
from andon.db.login import Url
from andon.db.ops import AnyVersion, Query, Replicated, Rows
from andon.db.url import describe
from andon.errors import DatabaseError, NotPrimary, SetupError, Unreachable

MAX_PREPARED = 100
CANCEL_SECONDS = 5
CANCEL_EVENTS: dict[int, int] = {
    pq.PollingStatus.READING: select.POLLIN,
    pq.PollingStatus.WRITING: select.POLLOUT,
}

# Each statement is a transaction of its own, so one that lost a race can simply be sent again.
LOST_RACE = ("40001", "40P01")
TRIES = 20
READ_ONLY = "25006"

GREETING_SECONDS = 10
GREETING = "SELECT pg_backend_pid(), pg_is_in_recovery(), to_regnamespace('andon') IS NOT NULL"
# Or a killed client's statement would run on.
WATCH_CLIENT = "SET client_connection_check_interval = '1s'"
SET_LOCK_TIMEOUT = "SELECT set_config('lock_timeout', $1, false)"
# Through a pooler, a setting must end with its transaction. The condition is evaluated first.
WITH_LOCK_TIMEOUT = """SELECT * FROM ({sql}
) AS statement WHERE (SELECT set_config('lock_timeout', '{timeout}', true)) IS NOT NULL"""
# For what cannot be nested, such as a CALL. Only a query without parameters can hold several
# statements. With the isolation set already, Andon's procedures have no need to commit first.
AFTER_LOCK_TIMEOUT = """SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SET LOCAL lock_timeout = '{timeout}'; {sql}"""

# A forked child must neither use nor close its parent's connections.
_inherited: list[object] = []


def not_primary(address: str) -> NotPrimary:
    return NotPrimary(
        f"{address} is a read-only standby. Point the database URL at the primary, unless a "
        "failover is under way."
    )


class Connection:
    """One connection to a primary whose schema this release can use."""

    def __init__(
        self, url: Url, *, for_stops: bool = False, lock_timeout: str | None = None, **options: Any
    ) -> None:
        """One that is `for_stops` does not wait after a refused login, and takes `AnyVersion`."""
        self._pid = os.getpid()
        url = login.current(url)
        self._address = describe(url)
        self._owner = (login.connect if for_stops else login.connect_with_backoff)(url, **options)
        # Whether a pooler is in between, so that the next statement may meet another session.
        self.pooled = True
        self._mismatch: str | None = None
        self._lock_timeout_each: str | None = None
        self._owner.adapters.register_loader("json", TextLoader)
        notices = self._notices = list[str | None]()
        self._owner.add_notice_handler(lambda notice: notices.append(notice.severity_nonlocalized))
        self._wire = self._owner.pgconn
        self._adapter = Transformer(self._owner)
        self._poll = select.poll()
        self.socket = self._wire.socket
        self._prepared: dict[object, bytes] = {}
        try:
            self._greet()
            if self._mismatch and not for_stops:
                raise SetupError(self._mismatch)
            if self.pooled:
                self._lock_timeout_each = lock_timeout
            elif lock_timeout:
                self.fetch(Query(SET_LOCK_TIMEOUT, [lock_timeout]), GREETING_SECONDS)
        except BaseException:
            self.close()
            raise

    def _greet(self) -> None:
        pid, standby, installed = self.fetch(Query(GREETING), GREETING_SECONDS)[0]
        if standby:
            raise not_primary(self._address)
        if not installed:
            raise SetupError(f"{self._address} has no schema andon. Run `andon migrate`.")
        # A pooler makes up the process id that it gives its clients.
        self.pooled = pid != self._wire.backend_pid
        if not self.pooled:
            try:
                self.fetch(Query(WATCH_CLIENT), GREETING_SECONDS)
            except DatabaseError as error:
                # A server on Windows refuses it, and so does 14 on anything but Linux.
                if isinstance(error, Unreachable):
                    raise
        check = versions.mismatch(self._address, self._owner.info.user)
        self._mismatch = ops.run(check, lambda query: self.fetch(query, GREETING_SECONDS))

    def listen(self, channel: str) -> None:
        """Through a pooler it does nothing: LISTEN would stay on a session that others get next."""
        if not self.pooled:
            self.fetch(Query(f"LISTEN {channel}"), GREETING_SECONDS)

    @property
    def closed(self) -> bool:
        return self._owner.closed

    def close(self) -> None:
        if self._pid == os.getpid():
            self._owner.close()
        else:
            _inherited.append(self._owner)

    def __del__(self) -> None:
        if hasattr(self, "_owner"):
            self.close()

    def notifications(self) -> list[str]:
        """The payloads that have arrived. Raises `Unreachable` if the server has hung up."""
        try:
            self._poll.register(self.socket, select.POLLIN)
            while self._poll.poll(0):
                self._wire.consume_input()
        except psycopg.Error as error:
            self.close()
            raise translate(error) from None
        return [notice.extra.decode() for notice in iter(self._wire.notifies, None)]

    def fetch(self, query: Query, timeout: float | None = None) -> Rows:
        timeout = query.timeout or timeout
        deadline = None if timeout is None else time.monotonic() + timeout
        steps = self._steps(query)
        try:
            while True:
                self._poll.register(self.socket, next(steps))
                left = None if deadline is None else max(deadline - time.monotonic(), 0) * 1000
                if not self._poll.poll(left):
                    raise self._give_up(timeout)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        finally:
            steps.close()

    async def afetch(self, query: Query, timeout: float | None = None) -> Rows:
        import asyncio

        loop = asyncio.get_running_loop()
        timeout = query.timeout or timeout
        deadline = None if timeout is None else time.monotonic() + timeout
        steps = self._steps(query)
        try:
            while True:
                writing = next(steps) & select.POLLOUT
                left = None if deadline is None else deadline - time.monotonic()
                if not await ready(loop, self.socket, left, writing=bool(writing)):
                    raise self._give_up(timeout)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        finally:
            steps.close()

    def _steps(self, query: Query) -> Generator[int, None, Rows]:
        """Run a statement, yielding the socket events to wait for."""
        if self._mismatch and not isinstance(query, AnyVersion):
            self.close()  # The next connection asks again, in case somebody has migrated.
            raise SetupError(self._mismatch)
        adapter = self._adapter
        self._notices.clear()
        try:
            if self._lock_timeout_each:
                query = self._with_lock_timeout(query)
            values = adapter.dump_sequence(query.params, [PyFormat.AUTO] * len(query.params))
        except (psycopg.Error, UnicodeError) as error:
            raise DatabaseError(f"PostgreSQL cannot store this text: {error}", "22023") from None
        for _ in range(TRIES - 1):
            try:
                return (yield from self._execute(query, values))
            except DatabaseError as error:
                if error.sqlstate not in LOST_RACE:
                    raise
        return (yield from self._execute(query, values))

    def _with_lock_timeout(self, query: Query) -> Query:
        timeout = self._lock_timeout_each
        if query.sql.startswith("SELECT"):
            return query._replace(sql=WITH_LOCK_TIMEOUT.format(sql=query.sql, timeout=timeout))
        literals = [Literal(value).as_string(self._owner) for value in query.params]
        call = re.sub(r"\$(\d+)", lambda number: literals[int(number[1]) - 1], query.sql)
        return query._replace(sql=AFTER_LOCK_TIMEOUT.format(sql=call, timeout=timeout), params=())

    def _execute(self, query: Query, values: Any) -> Generator[int, None, Rows]:
        wire, adapter = self._wire, self._adapter
        sql, key = query.sql.encode(), (query.sql, adapter.types)
        name = self._prepared.get(key)
        if not name and values and not self.pooled and len(self._prepared) < MAX_PREPARED:
            name = b"andon_%d" % len(self._prepared)
            yield from self._request(wire.send_prepare, name, sql, adapter.types)
            self._prepared[key] = name
        if name:
            result = yield from self._request(
                wire.send_query_prepared, name, values, adapter.formats
            )
        elif values:
            described = (values, adapter.types, adapter.formats)
            result = yield from self._request(wire.send_query_params, sql, *described)
        else:
            result = yield from self._request(wire.send_query, sql)
        # A wait for the standbys that somebody cancels reports success, with only a warning.
        if isinstance(query, Replicated) and "WARNING" in self._notices:
            raise DatabaseError("the wait for a synchronous standby was cancelled", "57014")
        adapter.set_pgresult(result)
        return adapter.load_rows(0, result.ntuples, tuple)

    def _request(self, send: Callable[..., None], *what: object) -> Generator[int, None, PGresult]:
        wire, results = self._wire, []
        try:
            send(*what)
            while wire.flush():
                yield select.POLLIN | select.POLLOUT
                wire.consume_input()
            while True:
                while wire.is_busy():
                    yield select.POLLIN
                    wire.consume_input()
                if (result := wire.get_result()) is None:
                    break
                results.append(result)
        except BaseException as error:
            # Its reply may still come, and would be taken for the next statement's.
            self.close()
            if isinstance(error, psycopg.Error):
                raise translate(error) from None
            raise
        for result in results:
            if result.status == pq.ExecStatus.FATAL_ERROR:
                failure = translate(psycopg.errors.error_from_result(result))
                if wire.status == pq.ConnStatus.BAD and not failure.sqlstate:
                    failure = Unreachable(str(failure))
                elif failure.sqlstate == READ_ONLY:
                    failure = NotPrimary(f"{self._address} is read-only ({failure}).")
                if isinstance(failure, Unreachable):
                    self.close()
                raise failure
        return results[-1]

    def _give_up(self, timeout: float | None) -> Unreachable:
        # A commit that waits for an absent standby would keep its connection slot for ever.
        with contextlib.suppress(psycopg.Error, RuntimeError):
            request = self._wire.cancel_conn()
            threading.Thread(
                target=_cancel, args=[request], name="andon-cancel", daemon=True
            ).start()
        return Unreachable(f"the database gave no answer in {timeout:g} s")


def _cancel(request: PGcancelConn) -> None:
    """Step by step, as `request.blocking()` would hold the GIL for as long as a partition lasts."""
    with contextlib.suppress(psycopg.Error):
        request.start()
        awaited: int | None = select.POLLOUT
        while awaited:
            poll = select.poll()
            poll.register(request.socket, awaited)
            if not poll.poll(1000 * CANCEL_SECONDS):
                break
            awaited = CANCEL_EVENTS.get(request.poll())
    request.finish()


async def ready(loop: Any, socket: int, timeout: float | None, *, writing: bool = False) -> bool:
    """Wait until the socket can be read, or written if asked. False if the time ran out."""
    outcome = loop.create_future()

    def settle(value: bool) -> None:
        if not outcome.done():
            outcome.set_result(value)

    timer = None if timeout is None else loop.call_later(timeout, settle, False)
    loop.add_reader(socket, settle, True)
    if writing:
        loop.add_writer(socket, settle, True)
    try:
        return await outcome  # type: ignore[no-any-return]
    finally:
        if timer:
            timer.cancel()
        loop.remove_reader(socket)
        if writing:
            loop.remove_writer(socket)
