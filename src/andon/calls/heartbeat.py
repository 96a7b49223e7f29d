"""The heartbeat of a process's calls, without which they count as vanished."""

import contextvars
import logging
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

from andon.calls.upkeep import ROUND_SECONDS, CallUpkeep
from andon.db import ops
from andon.db.functions import as_json, call_json
from andon.db.ops import Op
from andon.errors import AndonError
from andon.observe.log import event
from andon.stop.block import Host
from andon.stop.permit import Permit

# The start of a withdrawn call may reach the database late, so its withdrawal is sent this often.
SEARCH_ROUNDS = 5
NEWS_IN_A_BATCH = 500

# A change to one call, as `andon.end_calls` takes it: its outcome, its cost or what it has spent.
News = dict[str, Any]

_heartbeats: "weakref.WeakSet[CallHeartbeat]" = weakref.WeakSet()
_making = threading.Lock()


class CallInFlight(Protocol):
    """A call in flight, as its heartbeat sees it."""

    id: str
    job: Permit | None
    is_parked: bool
    # The task or thread that began it, if it has a hold.
    caller: "weakref.ref[object] | None"


class CallHeartbeat:
    """Tells the database each second which calls are alive, and delivers the news that their
    callers could not. Its thread runs only while there is something to do."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._reset()
        _heartbeats.add(self)

    def _reset(self) -> None:
        # Weakly, to notice a call whose caller was cut off before it could end it.
        self.calls: dict[str, weakref.ref[CallInFlight]] = {}
        # The latest news of each call, until the database has it.
        self.unsent: dict[str, News] = {}
        self._upkeep = CallUpkeep()
        self._needed = self._failing = False
        self._thread: threading.Thread | None = None
        self._closing = threading.Event()
        self._lock = threading.Lock()

    def need(self) -> None:
        """Have it do at least one more round."""
        self._needed = True
        if not self._thread:
            with self._lock:
                if not self._thread:
                    thread = threading.Thread(target=self._run, name="andon-calls", daemon=True)
                    # In a context of its own, or it would belong to the job that needed it first.
                    contextvars.Context().run(thread.start)
                    self._thread = thread

    def open_calls(self) -> list[CallInFlight]:
        return [call for reference in list(self.calls.values()) if (call := reference())]

    def close(self) -> None:
        """Do a last round. A later call starts the thread again."""
        if thread := self._thread:
            self._closing.set()
            thread.join(3 * ROUND_SECONDS)

    def _run(self) -> None:
        while True:
            last = self._closing.wait(ROUND_SECONDS)
            was_needed, self._needed = self._needed, False
            if not last or self.unsent or self._host.gate.granted:
                self._round(last)
            with self._lock:
                # Cleared before the test below, so that `need` is seen there or starts a thread.
                self._thread = None
                self._closing.clear()
                pending = was_needed or self.unsent or self._upkeep.warned
                if not (self._needed or self.calls or (pending and not last)):
                    self._upkeep.rest()
                    return
                self._thread = threading.current_thread()

    def _round(self, last: bool) -> None:
        try:
            ops.run(self._beat(last), self._host.fetch)
        except Exception as error:
            if not self._failing:
                bug = None if isinstance(error, AndonError) else error
                text = f"cannot bring the records of calls up to date just now: {error}"
                event("calls_unrecorded", text, logging.WARNING, exc_info=bug)
            self._failing = True
        else:
            self._failing = False

    def _beat(self, last: bool) -> Op[None]:
        for id, reference in self.calls.copy().items():
            if reference() is None and self.calls.pop(id, None) is not None:
                with self._lock:
                    self.unsent[id] = {"id": id, "event": "vanished"} | self.unsent.get(id, {})
        unsent = list(self.unsent.values())
        try:
            for start in range(0, len(unsent), NEWS_IN_A_BATCH):
                yield from self._deliver(unsent[start : start + NEWS_IN_A_BATCH])
        finally:
            ids = [call.id for call in self.open_calls()]
            yield from self._upkeep.round(self._host.alerts, ids, last)

    def _deliver(self, batch: Sequence[News]) -> Op[None]:
        replies = yield from call_json(list[tuple[bool, bool | None]], "end_calls", as_json(batch))
        for news, (known, _) in zip(batch, replies, strict=True):
            if not known and news.get("event") == "unsent":
                news["rounds"] = news.get("rounds", 0) + 1
                if news["rounds"] < SEARCH_ROUNDS:
                    continue
            self.delivered(news)

    def delivered(self, news: News) -> None:
        with self._lock:
            if self.unsent.get(news["id"]) is news:
                del self.unsent[news["id"]]

    def post(self, news: News) -> None:
        """Note news before it is sent, so that it arrives whatever becomes of its sender."""
        with self._lock:
            self.unsent[news["id"]] = news
        self.need()


def heartbeat_of(host: Host) -> CallHeartbeat:
    if host.heartbeat is None:
        with _making:
            host.heartbeat = host.heartbeat or CallHeartbeat(host)
    return host.heartbeat  # type: ignore[no-any-return]


def _after_fork() -> None:
    global _making
    _making = threading.Lock()
    for heartbeat in _heartbeats:
        heartbeat._reset()


os.register_at_fork(after_in_child=_after_fork)
