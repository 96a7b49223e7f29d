"""`app.events`: following a job's live output. A process's readers share one connection."""

import contextlib
import contextvars
import logging
import select
import socket
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from typing import Any

import msgspec

from andon.db import ops
from andon.db.connection import Connection
from andon.db.database import Database
from andon.db.functions import as_json, call_json
from andon.errors import NotFound, Unreachable, UsageError
from andon.observe.log import event
from andon.queue import codec
from andon.stop.clock import clock

CHANNEL = "andon_events"
# New events are announced, where LISTEN works. A job's end and its next attempt are not.
QUICKEST_POLL = 0.01
SLOWEST_POLL = 0.1
# However many readers wait, polling takes at most this share of the time.
POLL_SHARE = 0.2
RETRY_SECONDS = 0.25
READ_SECONDS = 30.0
IDLE_SECONDS = 5.0
READERS_PER_STATEMENT = 200
# A longer gap between offsets held the events of old attempts, which are deleted.
MOST_RESETS = 10


class Event(msgspec.Struct, frozen=True):
    """A value that a job emitted. If `reset` is true, forget all before it: the job runs again."""

    offset: int
    value: Any = None
    reset: bool = False


class Page(msgspec.Struct):
    """What a job has after some offset."""

    # The offset of each batch's last event, and its events as lines of JSON.
    batches: list[tuple[int, str]]
    head: int
    more: bool
    ended: bool

    def events(self, after: int) -> Iterator[Event]:
        for last, text in self.batches:
            lines = text.split("\n")
            first = last - len(lines) + 1
            yield from _resets(after, first - 1)
            for offset in range(max(first, after + 1), last + 1):
                yield Event(offset, codec.parse(lines[offset - first]))
            after = last
        if not self.more:
            yield from _resets(after, self.head)


def _resets(after: int, last: int) -> Iterator[Event]:
    first = max(after, last - MOST_RESETS) + 1
    return (Event(offset, reset=True) for offset in range(first, last + 1))


def _checked_offset(after: object) -> int:
    """It may come straight from a Last-Event-ID header."""
    offset = after
    if after is None or isinstance(after, str):
        text = (after or "").strip() or "0"
        offset = int(text) if text.isdecimal() and len(text) < 19 else None
    if type(offset) is not int or not 0 <= offset < 2**63:
        raise UsageError(f"after is an event's offset, or 0 for all of them, not {after!r:.40}.")
    return offset


Request = tuple[int, int]


class EventFeed:
    """Serves all of a process's readers from one thread, which reads for many in one statement.

    With `listens`, it has a connection of its own. Otherwise it polls through `database`.
    """

    def __init__(self, database: Database, listens: bool) -> None:
        self._database = database
        self._listens = listens
        self._lock = threading.Lock()
        self._new: list[tuple[Request, Future[Page]]] = []
        self._thread: threading.Thread | None = None
        self._wake_socket: socket.socket | None = None
        self._closing = False
        # The rest are the thread's own.
        self._waiting: defaultdict[Request, list[Future[Page]]] = defaultdict(list)
        self._connection: Connection | None = None
        self._url = database.url
        self._cut_off = False

    def follow(self, job: int, after: object) -> Iterator[Event]:
        return self._follow(job, _checked_offset(after))

    def afollow(self, job: int, after: object) -> AsyncIterator[Event]:
        return self._afollow(job, _checked_offset(after))

    def _follow(self, job: int, after: int) -> Iterator[Event]:
        while True:
            reply = self._ask(job, after)
            try:
                page = reply.result()
            finally:
                reply.cancel()
            for each in page.events(after):
                after = each.offset
                yield each
            if page.ended and not page.more:
                return

    async def _afollow(self, job: int, after: int) -> AsyncIterator[Event]:
        import asyncio

        while True:
            page = await asyncio.wrap_future(self._ask(job, after))
            for each in page.events(after):
                after = each.offset
                yield each
            if page.ended and not page.more:
                return

    def close(self) -> None:
        """Give up the connection, unless somebody is still reading."""
        with self._lock:
            thread, self._closing = self._thread, True
            self._wake_thread()
        if thread:
            thread.join(0.2)

    def _ask(self, job: int, after: int) -> Future[Page]:
        """The next page that has something to say."""
        with self._lock:
            self._closing = False
            self._new.append(((job, after), reply := Future[Page]()))
            if not self._thread:
                self._wake_socket, woken_by = socket.socketpair()
                self._wake_socket.setblocking(False)
                self._thread = threading.Thread(
                    target=self._serve, args=[woken_by], name="andon-event-feed", daemon=True
                )
                # Outside any job's context, or it would count as that job's thread.
                contextvars.Context().run(self._thread.start)
            elif len(self._new) == 1:
                self._wake_thread()
        return reply

    def _wake_thread(self) -> None:
        if self._wake_socket:
            with contextlib.suppress(BlockingIOError):
                self._wake_socket.send(b"!")

    def _serve(self, woken_by: socket.socket) -> None:
        busy_at = news_at = poll_at = clock()
        while (due := self._take_requests(woken_by, busy_at)) is not None:
            began = clock()
            if self._waiting or due:
                busy_at = began
            try:
                announced = self._announced()
                if polls := began >= poll_at or "" in announced:
                    self._drop_cancelled()
                    due = set(self._waiting)
                elif announced:
                    due.update(asked for asked in self._waiting if str(asked[0]) in announced)
                if self._read(list(due)):
                    news_at = began
                pause = SLOWEST_POLL
                if not self._connection or self._connection.pooled:
                    pause = min(max((began - news_at) / 10, QUICKEST_POLL), pause)
                if polls:
                    poll_at = began + max(pause, (clock() - began) / POLL_SHARE)
                elif due:
                    poll_at = min(poll_at, began + pause)
            except Exception as error:
                self._fail(error)
                poll_at = clock() + RETRY_SECONDS
                due = set()
            # An announcement that came during a read is no longer on the socket.
            if not due:
                self._sleep(woken_by, poll_at - clock())

    def _take_requests(self, woken_by: socket.socket, busy_at: float) -> set[Request] | None:
        """The new ones. None if nobody needs the thread any more, which has then cleaned up."""
        with self._lock:
            new, self._new = self._new, []
            if self._closing:
                self._drop_cancelled()
            if not (new or self._waiting) and (self._closing or clock() > busy_at + IDLE_SECONDS):
                for end in (woken_by, self._wake_socket, self._connection):
                    if end:
                        end.close()
                self._thread = self._wake_socket = self._connection = None
                return None
        for asked, reply in new:
            self._waiting[asked].append(reply)
        return {asked for asked, _ in new if not self._cut_off}

    def _drop_cancelled(self) -> None:
        for asked, replies in list(self._waiting.items()):
            replies[:] = [reply for reply in replies if not reply.cancelled()]
            if not replies:
                del self._waiting[asked]

    def _announced(self) -> set[str]:
        """The ids of the jobs that have new events, or "" for any."""
        payloads = self._connection.notifications() if self._connection else ()
        return {id for payload in payloads for id in payload.split(" ")}

    def _sleep(self, woken_by: socket.socket, seconds: float) -> None:
        poll = select.poll()
        poll.register(woken_by, select.POLLIN)
        if self._connection:
            poll.register(self._connection.socket, select.POLLIN)
        if any(ready == woken_by.fileno() for ready, _ in poll.poll(max(seconds, 0) * 1000)):
            woken_by.recv(4096)

    def _read(self, due: list[Request]) -> bool:
        """Answer those that have something new. False if none has."""
        before = len(self._waiting)
        for start in range(0, len(due), READERS_PER_STATEMENT):
            some = due[start : start + READERS_PER_STATEMENT]
            pages = self._run(call_json(list[Page | None], "read_events", as_json(some)))
            self._cut_off = False
            for (job, after), page in zip(some, pages, strict=True):
                if not page:
                    problem = "Its transaction may not have committed, or it may have been deleted"
                    self._answer((job, after), NotFound(f"there is no job {job}. {problem}."))
                elif page.head > after or page.ended:
                    self._answer((job, after), page)
        return len(self._waiting) < before

    def _run(self, op: ops.Op[ops.T]) -> ops.T:
        if not self._listens:
            return self._database.run(op)
        connection = self._connection
        if not connection or self._url != self._database.url:  # A test may point its app elsewhere.
            self._url = self._database.url
            connection = self._connection = Connection(self._url)
            connection.listen(CHANNEL)
        return ops.run(op, lambda query: connection.fetch(query, READ_SECONDS))

    def _answer(self, asked: Request, answer: Page | Exception) -> None:
        for reply in self._waiting.pop(asked, ()):
            if not reply.set_running_or_notify_cancel():
                continue
            if isinstance(answer, Page):
                reply.set_result(answer)
            else:
                reply.set_exception(answer)

    def _fail(self, error: Exception) -> None:
        """Readers outlast an outage. Any other error is theirs."""
        if self._connection:
            self._connection.close()
            self._connection = None
        if not isinstance(error, Unreachable):
            self._cut_off = False
            for asked in list(self._waiting):
                self._answer(asked, error)
        elif self._waiting and not self._cut_off:
            self._cut_off = True
            text = f"events cannot be read, and their readers wait: {error}"
            event("events_unreadable", text, logging.WARNING)
