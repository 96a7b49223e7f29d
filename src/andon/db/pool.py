"""A few connections, shared by threads and by any number of event loops."""

import asyncio
import functools
import os
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from andon.db import ops
from andon.db.batches import LoopBatcher, ThreadBatcher
from andon.db.connection import Connection
from andon.db.login import Url
from andon.db.ops import Batched, Op, Query, Rows, T
from andon.errors import Unreachable

DEFAULT_SIZE = 4
# A login takes several round trips, so it gets this many seconds however short the timeout.
SHORTEST_LOGIN = 1.0

_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()


class Slots:
    """A fair semaphore that can be waited for with or without blocking."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._waiting: deque[Future[None]] = deque()
        self._lock = threading.Lock()

    def take(self) -> Future[None] | None:
        """None if a slot was free. Else a future that is done when one has been handed over."""
        with self._lock:
            if self._free:
                self._free -= 1
                return None
            self._waiting.append(turn := Future[None]())
            return turn

    def give_back(self, turn: Future[None] | None) -> None:
        with self._lock:
            if turn is not None and turn.cancel():
                return
            while self._waiting:
                if (following := self._waiting.popleft()).set_running_or_notify_cancel():
                    following.set_result(None)
                    return
            self._free += 1


class QueryRunner:
    """Whatever carries out an app's operations: its own pool, or its worker's."""

    def run(self, op: Op[T]) -> T:
        return ops.run(op, self.fetch)

    def arun(self, op: Op[T]) -> Coroutine[Any, Any, T]:
        return ops.arun(op, self.afetch)

    def fetch(self, query: Query) -> Rows:
        raise NotImplementedError

    async def afetch(self, query: Query) -> Rows:
        raise NotImplementedError

    def close(self) -> None:
        """Close the idle connections, if it has any. It can be used again."""


class Pool(QueryRunner):
    """Lends a connection for one statement at a time. It connects on first use."""

    def __init__(
        self, url: Url, size: int = DEFAULT_SIZE, timeout: float | None = None, **options: Any
    ) -> None:
        """`options` are those of `Connection`."""
        self._connect = functools.partial(Connection, url, **options)
        self._size = size
        self._timeout = timeout
        self._reset()
        _pools.add(self)

    def _reset(self) -> None:
        self._idle: list[Connection] = []
        self._late_logins: list[Future[Connection]] = []
        # Apart, or a blocking call on an event loop could wait for the tasks that it is blocking.
        self._slots = Slots(self._size)
        self._async_slots = Slots(self._size)
        self._batchers = defaultdict[str, ThreadBatcher](ThreadBatcher)
        self._async_batchers = defaultdict[str, LoopBatcher](LoopBatcher)

    def fetch(self, query: Query) -> Rows:
        if isinstance(query, Batched):
            return self._batchers[query.sql].fetch(query, self._send)
        return self._send(query)

    async def afetch(self, query: Query) -> Rows:
        if isinstance(query, Batched):
            return await self._async_batchers[query.sql].fetch(query, self._asend)
        return await self._asend(query)

    def _send(self, query: Query) -> Rows:
        slots, connection = self._slots, None
        turn = slots.take()
        try:
            if turn and not futures.wait([turn], query.timeout).done:
                raise _all_busy(query)
            connection = self._reuse() or self._connect_within(query.timeout)
            return connection.fetch(query, self._timeout)
        finally:
            self._keep(connection)
            slots.give_back(turn)

    async def _asend(self, query: Query) -> Rows:
        slots, connection = self._async_slots, None
        turn = slots.take()
        try:
            if turn:
                try:
                    await asyncio.wait_for(asyncio.wrap_future(turn), query.timeout)
                except TimeoutError:
                    raise _all_busy(query) from None
            connection = self._reuse() or await asyncio.to_thread(
                self._connect_within, query.timeout
            )
            return await connection.afetch(query, self._timeout)
        finally:
            self._keep(connection)
            slots.give_back(turn)

    def _connect_within(self, timeout: float | None) -> Connection:
        """A login cannot be interrupted, so one with a deadline is made on a thread.

        If it is late, the next caller waits for the same one, and does not start another.
        """
        if timeout is None:
            return self._connect()
        try:
            login = self._late_logins.pop()
        except IndexError:
            login = None
        # One that has ended meanwhile may be of any age, so its failure would be old news.
        if not login or (login.done() and not _is_open(login)):
            login = _on_a_thread(self._connect)
        if futures.wait([login], timeout := max(timeout, SHORTEST_LOGIN)).done:
            return login.result()
        self._late_logins.append(login)
        raise Unreachable(f"the database accepted no connection in {timeout:g} s")

    def _reuse(self) -> Connection | None:
        while True:
            try:
                connection = self._idle.pop()
                connection.notifications()
            except IndexError:
                return None
            except Unreachable:
                continue
            return connection

    def _keep(self, connection: Connection | None) -> None:
        if connection and not connection.closed:
            self._idle.append(connection)

    def close(self) -> None:
        idle, self._idle, self._late_logins = self._idle, [], []
        for connection in idle:
            connection.close()


def _on_a_thread(connect: Callable[[], Connection]) -> Future[Connection]:
    """Not an executor's, which the program's exit would wait for."""

    def log_in() -> None:
        try:
            login.set_result(connect())
        except Exception as error:
            login.set_exception(error)

    login = Future[Connection]()
    threading.Thread(target=log_in, name="andon-login", daemon=True).start()
    return login


def _is_open(login: Future[Connection]) -> bool:
    try:
        login.result().notifications()
    except Exception:
        return False
    return True


def _all_busy(query: Query) -> Unreachable:
    return Unreachable(f"this process's connections were all busy for {query.timeout:g} s")


def _after_fork() -> None:
    for pool in _pools:
        pool._reset()


os.register_at_fork(after_in_child=_after_fork)
