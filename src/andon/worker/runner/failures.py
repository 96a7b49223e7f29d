"""Telling of a job's failure: in words, whatever its exception does, and to the app."""

import asyncio
import contextlib
import functools
import logging
import re
import traceback
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any

from andon.db.functions import storable
from andon.errors import Stopped
from andon.observe import log
from andon.queue.attempts import AttemptEnd, failure_event
from andon.queue.job import Job

MAX_ERROR = 10_000
MAX_TRACEBACK = 100_000
MAX_STACKS = 500

_HEADING = "Traceback (most recent call last):\n"
_stacks: dict[tuple[object, ...], list[str]] = {}

_PASSWORD_IN_URL = re.compile(r"(://[^\s:/@]{0,200}:)[^\s@/]{1,1000}(?=@)")
_PASSWORD_SETTING = re.compile(r"password=[^\s&'\"]+")


def announce(
    app: Any, task: str, end: AttemptEnd, error: BaseException
) -> list[Callable[[], object]]:
    """Log a failed attempt with its exception. Returns the app's hooks that are now due."""
    try:
        log.echo(*failure_event(end), error, task=task, attempt=end.attempt)
    except (Stopped, asyncio.CancelledError):
        pass
    except Exception as mistake:
        _log_mistake("a log handler", mistake)
    hooks = app.failure_hooks if end.kind == "failed" else ()
    return [functools.partial(hook, Job(end.id, app.database), error) for hook in hooks]


@contextlib.contextmanager
def logging_mistakes(caught: tuple[type[BaseException], ...]) -> Iterator[None]:
    try:
        yield
    except (Stopped, asyncio.CancelledError):
        pass
    except caught as mistake:
        _log_mistake("an on_failure hook", mistake)


def _log_mistake(who: str, mistake: BaseException) -> None:
    summary, details = describe(mistake)
    log.event("hook_failed", f"{who} failed: {summary}", logging.ERROR, traceback=details)


def describe(error: BaseException) -> tuple[str, str | None]:
    """A summary, and the traceback from the first frame that is not the runner's own."""
    frames = _frames_of(error)
    while frames and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    try:
        report = traceback.TracebackException(type(error), error, frames, limit=0, compact=True)
        summary = "".join(report.format_exception_only())
        if report.__cause__ or report.__context__ or report.exceptions:
            _add_stacks(report, error, frames)
            details = "".join(report.format())
        else:
            details = _HEADING + "".join(_stack(frames)) + summary
    except BaseException:
        summary = f"{type(error).__qualname__}: {_message(error)}"
        details = _HEADING + "".join(_stack(frames)) + summary
    return _text(summary, MAX_ERROR), _text(details, MAX_TRACEBACK) if frames else None


def _frames_of(error: BaseException) -> TracebackType | None:
    # Not by attribute, which the exception's class may have taken over.
    return BaseException.__traceback__.__get__(error)  # type: ignore[union-attr, no-any-return]


class _Stack(traceback.StackSummary):
    """A stack whose items are the formatted frames."""

    def format(self, **options: Any) -> list[Any]:
        return self


def _stack(frames: TracebackType | None) -> list[Any]:
    """Each path through the code is formatted once. That parses its lines, and failures repeat."""
    path, frame = [], frames
    while frame:
        code = frame.tb_frame.f_code
        path.append((code.co_filename, code, frame.tb_lasti))
        frame = frame.tb_next
    if (stack := _stacks.get(key := tuple(path))) is None:
        if len(_stacks) >= MAX_STACKS:
            _stacks.clear()
        stack = _stacks[key] = traceback.format_tb(frames)
    return stack


def _add_stacks(
    report: traceback.TracebackException, error: BaseException, frames: TracebackType | None
) -> None:
    """Give an exception's report, and those of its causes and members, their stacks."""
    pending = [(report, error, frames)]
    for part, raised, its_frames in pending:
        part.stack = _Stack(_stack(its_frames))
        linked = [(part.__cause__, raised.__cause__), (part.__context__, raised.__context__)]
        linked += zip(part.exceptions or (), getattr(raised, "exceptions", ()), strict=False)
        pending += [(each, of, _frames_of(of)) for each, of in linked if each and of is not None]


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except BaseException:
        return "(its message cannot be shown)"


def _text(text: str, limit: int) -> str:
    if len(text) > limit:
        text = f"{text[: limit // 2]}\n[...]\n{text[-limit // 2 :]}"
    if "://" in text:
        text = _PASSWORD_IN_URL.sub(lambda found: found[1] + "***", text)
    if "password=" in text:
        text = _PASSWORD_SETTING.sub("password=***", text)
    return storable(text.strip())
