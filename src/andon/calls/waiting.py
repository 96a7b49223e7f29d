"""How long a call waits for room, or for the database."""

import logging
import random

from andon.calls.heartbeat import heartbeat_of
from andon.calls.parking import IN_FLIGHT_SECONDS, CallRefusal
from andon.errors import LeaseExpired
from andon.observe.log import event
from andon.stop.block import Host

LONGEST_PAUSE = 0.2
WARN_AFTER_SECONDS = 5.0


class Waiting:
    """Decides how long one call goes on trying, and says so if that takes a while."""

    def __init__(self, host: Host, wait: float) -> None:
        self._host = host
        self._wait = wait
        self._pause = 0.002
        self._seen: object = None
        self._since = 0.0
        self._failing_since: float | None = None
        self._warned = False
        # Another call may keep its hold until this one ends, and whether it surely does.
        self.keeps_a_hold = self.is_inside = False

    def after_failure(self, error: BaseException) -> float:
        now = self._host.gate.clock()
        self._failing_since = now if self._failing_since is None else self._failing_since
        if now - self._failing_since >= self._wait:
            raise LeaseExpired(f"no grant came within {self._wait:g} s: {error}")
        self._warn(now - self._failing_since, f"a call cannot be recorded yet: {error}")
        return self._next_pause()

    def after_refusal(self, refusal: CallRefusal) -> float | None:
        """How long to pause before the next try. None if there is to be none."""
        # Whatever is in the way may belong to a process that has vanished, or be worth an alert.
        heartbeat_of(self._host).need()
        held = refusal.reason == "held" or (refusal.reason == "nested" and not self.is_inside)
        if not (held or refusal.reason == "limited"):
            return None
        assert refusal.balance
        now, self._failing_since = self._host.gate.clock(), None
        # A budget refuses nothing until it is spent, so the wait for other calls' holds starts
        # again whenever one of them settles.
        seen = (refusal.balance.key, refusal.balance.used) if held else "limited"
        if seen != self._seen:
            self._seen, self._since = seen, now
        # Calls that each keep a hold while they wait could be waiting for one another.
        limit = max(IN_FLIGHT_SECONDS, self._wait) if held and not self.keeps_a_hold else self._wait
        if (left := self._since + limit - now) <= 0:
            return None
        self._warn(now - self._since, f"a call is waiting: {refusal.headline()}")
        pause = self._next_pause()
        if not held and refusal.opens_in is not None:
            pause = min(max(refusal.opens_in, 0.001), 1.0)
        return min(pause, left)

    def _next_pause(self) -> float:
        self._pause = min(2 * self._pause, LONGEST_PAUSE)
        return self._pause * random.uniform(0.5, 1)

    def _warn(self, waited: float, text: str) -> None:
        if waited > WARN_AFTER_SECONDS and not self._warned:
            self._warned = True
            event("call_waiting", text, logging.WARNING)
