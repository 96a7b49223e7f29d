"""Where alerts go. A sender never raises. To be tried again, it returns the least pause."""

import dataclasses
import functools
import html
import inspect
import json
import logging
import os
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any

from andon.observe.alert import Alert
from andon.observe.log import event
from andon.observe.text import printable

HTTP_SECONDS = 10.0
CALLBACK_SECONDS = 30.0
LONGEST_RETRY_AFTER = 3600.0
HTTP_LOGGERS = (
    "httpx",
    "httpcore.connection",
    "httpcore.http11",
    "httpcore.proxy",
    "httpcore.socks",
)

_thread = threading.local()

# A fork waits for this. A child that was forked in the middle of an import, or of loading
# certificates, would wait for ever for a lock of a thread that it does not have.
_preparing = threading.Lock()
os.register_at_fork(
    before=_preparing.acquire, after_in_parent=_preparing.release, after_in_child=_preparing.release
)


def headline(alert: Alert) -> str:
    kind = alert.kind.replace("_", " ")
    message = alert.message.removeprefix(f"{kind}: ")
    return f"all clear (was {kind}: {message})" if alert.resolved else f"{kind}: {message}"


class Callback:
    """Not retried: a function that failed halfway may already have paged someone."""

    def __init__(self, function: Callable[[Alert], object]) -> None:
        self._function = function

    def __call__(self, alert: Alert) -> None:
        try:
            if inspect.isawaitable(result := self._function(alert)):
                _finish(result)
        except BaseException as error:
            # Its message could quote the address of the user's own webhook.
            text = f"the alert callback raised {type(error).__name__}"
            event("alert_failed", text, logging.ERROR, to="callback", at=_where(error))


def _finish(work: Awaitable[object]) -> None:
    import asyncio

    asyncio.run(asyncio.wait_for(work, CALLBACK_SECONDS))


def _where(error: BaseException) -> str:
    """The line of the callback itself."""
    import traceback

    frames = traceback.extract_tb(error.__traceback__)
    own = (
        frame for frame in frames if frame.filename != __file__ and "asyncio" not in frame.filename
    )
    frame = next(own, frames[-1])
    return f"{frame.filename}:{frame.lineno}"


class Webhook:
    """Posts each alert to a URL, as JSON."""

    def __init__(self, url: str) -> None:
        self._url = url

    def __call__(self, alert: Alert) -> float | None:
        lines = [
            headline(alert),
            alert.cause and f"cause: {alert.cause}",
            alert.fix and f"fix: {alert.fix}",
            "from: " + ", ".join(filter(None, [alert.source, alert.subject])),
            alert.link,
        ]
        # Slack reads <...> as a mention or link, and with markup on would eat SQL's * and _.
        body = {
            "text": html.escape(printable("\n".join(filter(None, lines)), keep="\n"), quote=False),
            "mrkdwn": False,
            "unfurl_links": False,
            "andon": dataclasses.asdict(alert),
        }
        return _request("webhook", self._url, body)


class DeadMan:
    """Pings a URL whose owner raises the alarm when the pings end."""

    def __init__(self, url: str) -> None:
        self._url = url

    def __call__(self, _: float) -> None:
        # Never retried: a late ping would vouch for a moment that has passed.
        _request("deadman", self._url, None)


def _request(name: str, url: str, body: object) -> float | None:
    """None unless another try could help. Nothing that is logged holds any part of the URL."""
    _thread.sending = True
    try:
        options: dict[str, Any] = {"timeout": HTTP_SECONDS}
        if body is not None:
            options |= {
                "content": json.dumps(body),
                "headers": {"Content-Type": "application/json"},
            }
        with _preparing:
            client = _httpx().Client()
        with client, client.stream("GET" if body is None else "POST", url, **options) as response:
            status = response.status_code
    except Exception as error:
        problem, final, pause = type(error).__name__, False, 0.0
    else:
        if 200 <= status < 300:
            return None
        pause = _retry_after(response.headers.get("Retry-After", ""))
        problem, final = f"HTTP {status}", status < 500 and status not in (408, 429)
    asked = f". It asks for a pause of {pause:.0f} s" if pause else ""
    advice = ". Check its URL" if final else asked
    event("alert_failed", f"the {name} failed: {problem}{advice}", logging.WARNING, to=name)
    return None if final else pause


def _retry_after(header: str) -> float:
    """The header holds seconds or a date. Anything else asks for no pause."""
    from email.utils import mktime_tz, parsedate_tz

    try:
        date = parsedate_tz(header)
        pause = mktime_tz(date) - time.time() if date else float(header)
    except (ValueError, OverflowError):
        return 0.0
    return min(pause, LONGEST_RETRY_AFTER) if pause > 0 else 0.0


@functools.cache
def _httpx() -> Any:
    import encodings.idna  # noqa: F401  (Or the first connection would import it.)

    import httpx

    # httpx logs each URL. The application's own requests are logged as before.
    for name in HTTP_LOGGERS:
        logging.getLogger(name).addFilter(lambda _: not getattr(_thread, "sending", False))
    return httpx
