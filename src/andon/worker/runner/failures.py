"""Telling of a job's failure: in words, whatever its exception does, and to the app."""

import asyncio
import contextlib
import functools
import logging
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from andon.db.functions import storable
from andon.errors import Stopped
from andon.observe import log
from andon.queue.attempts import AttemptEnd, failure_event
from andon.queue.job import Job

MAX_ERROR = 10_000
MAX_TRACEBACK = 100_000
MAX_FORMATTED_FRAMES = 2000

# Each begins with plain text, which makes its search fast.
_PASSWORD_IN_URL = re.compile(r"(://[^\s:/@]{0,200}:)[^\s@/]{1,1000}(?=@)")
_PASSWORD_SETTING = re.compile(r"password=[^\s&'\"]+")


def announce(
    app: Any, task: str, end: AttemptEnd, error: BaseException
) -> list[Callable[[], object]]:
    """Log a failed attempt with its exception. Returns the app's hooks that are now due."""
    with logging_mistakes((Exception,), "a log handler"):
        log.echo(*failure_event(end), error, task=task, attempt=end.attempt)
    hooks = app.failure_hooks if end.kind == "failed" else ()
    return [functools.partial(hook, Job(end.id, app.database), error) for hook in hooks]


@contextlib.contextmanager
def logging_mistakes(
    caught: tuple[type[BaseException], ...], who: str = "an on_failure hook"
) -> Iterator[None]:
    try:
        yield
    except (Stopped, asyncio.CancelledError):
        pass
    except caught as mistake:
        summary, details = describe(mistake)
        log.event("hook_failed", f"{who} failed: {summary}", logging.ERROR, traceback=details)


def describe(error: BaseException) -> tuple[str, str | None]:
    """A summary, and the traceback from the first frame that is not the runner's own."""
    # Not by attribute, which the exception's class may have taken over.
    frames = BaseException.__traceback__.__get__(error)  # type: ignore[union-attr]
    while frames and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    try:
        report = traceback.TracebackException(type(error), error, frames)
        report.stack = _Stack(report.stack)
        summary, details = "".join(report.format_exception_only()), "".join(report.format())
    except BaseException:
        summary = f"{type(error).__qualname__}: {_message(error)}"
        details = "".join(["Traceback (most recent call last):\n", *traceback.format_tb(frames)])
        details += summary
    return _text(summary, MAX_ERROR), _text(details, MAX_TRACEBACK) if frames else None


class _Stack(traceback.StackSummary):
    """It formats each place in the code once. That parses the line, and failures come in floods."""

    _formatted: ClassVar[dict[tuple[object, ...], str]] = {}

    def format_frame_summary(self, frame_summary: traceback.FrameSummary, **options: Any) -> str:
        frame = frame_summary
        place = (*frame, frame.end_lineno, frame.colno, frame.end_colno)
        if (text := self._formatted.get(place)) is None:
            if len(self._formatted) > MAX_FORMATTED_FRAMES:
                self._formatted.clear()
            text = self._formatted[place] = super().format_frame_summary(frame, **options)
        return text


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except BaseException:
        return "(its message cannot be shown)"


def _text(text: str, limit: int) -> str:
    if len(text) > limit:
        text = f"{text[: limit // 2]}\n[...]\n{text[-limit // 2 :]}"
    text = _PASSWORD_IN_URL.sub(lambda found: found[1] + "***", text.strip())
    return storable(_PASSWORD_SETTING.sub("password=***", text))
