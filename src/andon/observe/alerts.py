"""Telling people: once when something goes wrong, again while it lasts, and when it is over."""

import atexit
import dataclasses
import logging
import os
import re
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

from andon.errors import UsageError
from andon.observe import senders
from andon.observe.alert import Alert as Alert
from andon.observe.log import event
from andon.observe.outbox import Outbox

# While one of these lasts, the source is neither working nor proven idle.
DISABLING = frozenset({"blind", "stalled", "unproven", "cut_off"})
KINDS = DISABLING | {"no_worker", "lost_stop", "overdue_stop", "setup"}
KINDS |= {"budget_low", "budget_spent"}

REMIND_SECONDS = 3600.0
PING_SECONDS = 30.0
FLUSH_SECONDS = 3.0
MAX_ACTIVE = 10_000
MAX_TEXT = 10_000


@dataclass
class _Active:
    alert: Alert
    sent_at: float


class Alerts:
    """Sends to the log, a callback and a webhook. No call waits for the latter two."""

    def __init__(
        self,
        source: str,
        callback: Callable[[Alert], object] | None = None,
        webhook: str | None = None,
        deadman: str | None = None,
        board: str | None = None,
        remind: float = REMIND_SECONDS,
    ) -> None:
        if not remind > 0:
            raise UsageError(f"remind must be a positive number of seconds, not {remind!r}.")
        if callback is not None and not callable(callback):
            raise UsageError("the alert callback must be a function that takes an Alert.")
        self.source = source
        self._callback = callback
        self._webhook = _url(webhook, "ANDON_ALERT_WEBHOOK")
        self._deadman = _url(deadman, "ANDON_DEADMAN_URL")
        self._board = _without_secrets(_url(board, "ANDON_BOARD_URL"))
        self._remind = remind
        self._reset()
        _instances.add(self)

    def _reset(self) -> None:
        """Also run in a forked child, which has no threads and must not resend its parent's."""
        self._lock = threading.RLock()
        self._active: dict[tuple[str, str], _Active] = {}
        self._overflowed = False
        self._reminder: threading.Timer | None = None
        self._next_ping = 0.0
        self._outboxes: list[Outbox[Alert]] = []
        if self._callback:
            self._outboxes.append(Outbox(senders.Callback(self._callback)))
        if self._webhook:
            self._outboxes.append(Outbox(senders.Webhook(self._webhook)))
        self._pings = Outbox(senders.DeadMan(self._deadman), backlog=1)

    def fire(
        self,
        kind: str,
        message: str,
        cause: str = "",
        fix: str = "",
        subject: str = "",
        page: str = "/",
    ) -> None:
        """Report that something is wrong. A repeat is sent only if its cause or fix is new."""
        _check(kind)
        link = f"{self._board}/{page.lstrip('/')}" if self._board else ""
        alert = Alert(
            kind, subject, _cut(message), _cut(cause), _cut(fix), False, self.source, link
        )
        with self._lock:
            known = self._active.get((kind, subject))
            if known and (
                known.alert == alert or _without_numbers(known.alert) == _without_numbers(alert)
            ):
                known.alert = alert
            elif known or len(self._active) < MAX_ACTIVE:
                self._active[kind, subject] = _Active(alert, time.monotonic())
                self._send(alert)
                self._schedule_reminder()
            elif not self._overflowed:
                self._overflowed = True
                text = f"{MAX_ACTIVE} alerts are active; new ones wait until some clear"
                event("alert_overflow", text, logging.ERROR)

    def clear(self, kind: str, subject: str = "") -> None:
        """Report that it is fine. The all-clear is sent only if an alert was."""
        _check(kind)
        with self._lock:
            if known := self._active.pop((kind, subject), None):
                self._overflowed = False
                self._send(dataclasses.replace(known.alert, resolved=True, cause="", fix=""))

    def forget(self, kind: str, subject: str = "") -> None:
        """Drop an alert without an all-clear, as another is about to take its place."""
        with self._lock:
            self._active.pop((kind, subject), None)

    @property
    def delivers(self) -> bool:
        """Whether alerts go further than the log."""
        return bool(self._callback or self._webhook)

    def alive(self) -> None:
        """Ping the dead-man URL, if it is time. Call only while working or proven idle."""
        if self._deadman and (now := time.monotonic()) >= self._next_ping:
            with self._lock:
                if not any(kind in DISABLING for kind, _ in self._active):
                    self._next_ping = now + PING_SECONDS
                    self._pings.put(None, now)

    def close(self, timeout: float = FLUSH_SECONDS) -> None:
        """End reminders, and wait up to `timeout` for what is unsent. Sends no all-clear."""
        deadline = time.monotonic() + timeout
        with self._lock:
            self._active.clear()
            if self._reminder:
                self._reminder.cancel()
                self._reminder = None
        for outbox in self._outboxes:
            if unsent := outbox.close(deadline):
                event("alert_unsent", f"{unsent} alerts were not delivered", logging.ERROR)
        self._pings.close(deadline)

    def _send(self, alert: Alert) -> None:
        event(
            "alert_resolved" if alert.resolved else "alert",
            senders.headline(alert),
            logging.INFO if alert.resolved else logging.ERROR,
            kind=alert.kind,
            subject=alert.subject or None,
            source=alert.source,
            link=alert.link or None,
            cause=alert.cause or None,
            fix=alert.fix or None,
        )
        for outbox in self._outboxes:
            outbox.put((alert.kind, alert.subject), alert)

    def _schedule_reminder(self) -> None:
        if self._active and not self._reminder:
            due = min(known.sent_at for known in self._active.values()) + self._remind
            wait = min(due - time.monotonic(), threading.TIMEOUT_MAX)
            self._reminder = threading.Timer(wait, self._send_reminders)
            self._reminder.daemon = True
            self._reminder.start()

    def _send_reminders(self) -> None:
        with self._lock:
            now = time.monotonic()
            for known in list(self._active.values()):
                if now - known.sent_at >= self._remind:
                    known.sent_at = now
                    self._send(known.alert)
            self._reminder = None
            self._schedule_reminder()


def _check(kind: str) -> None:
    if kind not in KINDS:
        raise UsageError(f"{kind!r} is no kind of alert. Use one of {', '.join(sorted(KINDS))}.")


def _cut(text: str) -> str:
    return text if len(text) <= MAX_TEXT else text[:MAX_TEXT] + " [cut short]"


def _without_numbers(alert: Alert) -> str:
    """Counts and ages change with every poll, which must not make an alert new."""
    return re.sub(r"\b\d[\d,.]*", "", f"{alert.cause}\n{alert.fix}")


def _url(given: str | None, variable: str) -> str:
    url = (os.environ.get(variable, "") if given is None else given).strip()
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if url and not (valid and url.isprintable() and " " not in url):
        # The value is not repeated: it is a secret.
        raise UsageError(f"the URL for {variable} is malformed. Write it as https://HOST/PATH.")
    return url


def _without_secrets(url: str) -> str:
    """People paste the board's sign-in link, whose token must not go out with each alert."""
    parts = urlsplit(url)
    address = parts.netloc.rpartition("@")[2]
    return parts._replace(netloc=address, query="", fragment="").geturl().rstrip("/")


_instances: weakref.WeakSet[Alerts] = weakref.WeakSet()


def _after_fork() -> None:
    for alerts in list(_instances):
        alerts._reset()


@atexit.register
def _flush() -> None:
    """A poller that exits because it is blind must still get to say so."""
    deadline = time.monotonic() + FLUSH_SECONDS
    for alerts in list(_instances):
        alerts.close(deadline - time.monotonic())


os.register_at_fork(after_in_child=_after_fork)
