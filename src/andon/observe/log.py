"""Andon's log: each line has a stable event name, a message for people and fields for programs."""

import functools
import logging
import sys
import time
from logging import INFO
from typing import Any

from andon.errors import UsageError
from andon.observe.text import printable

logger = logging.getLogger("andon")

# Fields that are prose, and get lines of their own at a terminal.
PARAGRAPHS = ("cause", "fix", "traceback")


def event(name: str, message: str, /, level: int = INFO, **fields: Any) -> None:
    """Log one event. Its record has `.event` and `.fields`. `exc_info=` is passed to logging."""
    if logger.isEnabledFor(level):
        exc_info = fields.pop("exc_info", None)
        _log(level, Line(message, fields), sys.exception() if exc_info is True else exc_info, name)


def echo(name: str, message: str, level: int, error: BaseException, **fields: Any) -> None:
    """Give an event that another process prints to this one's other handlers, such as Sentry's."""
    if logger.isEnabledFor(level):
        _log(level, Line(message, fields), error, name, echo=True)


def _log(level: int, line: "Line", error: BaseException | None, name: str, **extra: Any) -> None:
    """`logger.log` would search the stack for the caller, which is known."""
    caller = sys._getframe(2)
    code, extra["event"], extra["fields"] = caller.f_code, name, line.fields
    exc_info = None if error is None else (type(error), error, error.__traceback__)
    place = code.co_filename, caller.f_lineno
    logger.handle(
        logger.makeRecord("andon", level, *place, line, (), exc_info, code.co_name, extra)
    )


class Line:
    """Renders with its fields, so that an application's own handlers show the cause and fix too."""

    def __init__(self, message: str, fields: dict[str, Any]) -> None:
        self.message = message
        self.fields = fields

    def __str__(self) -> str:
        pairs = [
            f"{key}={_word(value)}"
            for key, value in self.fields.items()
            if key not in PARAGRAPHS and value is not None
        ]
        head = _indented(self.message, 4) + ("  " + " ".join(pairs) if pairs else "")
        paragraphs = [
            f"    {key + ':':<6} {_indented(str(self.fields[key]), 11)}"
            for key in PARAGRAPHS
            if self.fields.get(key)
        ]
        return "\n".join([head, *paragraphs])


def _word(value: object) -> str:
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    return text if text and text.isprintable() and " " not in text else repr(text)


def _indented(text: str, width: int) -> str:
    """Only a real record starts in the first column, so users' text cannot forge one."""
    return printable(text.rstrip("\n"), keep="\n").replace("\n", "\n" + " " * width)


@functools.lru_cache(maxsize=1)
def _local_time(second: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(second))


class TextFormatter(logging.Formatter):
    """Formats a line of the log for a person at a terminal."""

    def format(self, record: logging.LogRecord) -> str:
        when = _local_time(int(record.created))
        name = getattr(record, "event", record.name)
        text = record.getMessage()
        if not isinstance(record.msg, Line):
            text = _indented(text, 4)
        if record.exc_info:
            text += "\n    " + _indented(self.formatException(record.exc_info), 4)
        return f"{when}.{int(record.msecs):03} {record.levelname:<7} {name}: {text}"


class JsonFormatter(logging.Formatter):
    """Formats a line of the log as one JSON object."""

    def format(self, record: logging.LogRecord) -> str:
        import json

        when = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        line = record.msg if isinstance(record.msg, Line) else Line(record.getMessage(), {})
        head = {
            "time": f"{when}.{int(record.msecs):03}Z",
            "level": record.levelname.lower(),
            "event": getattr(record, "event", record.name),
            "message": line.message,
        }
        entry = head | line.fields | head
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    """Marks the handler as ours, so that `configure` can be repeated."""


def configure(json: bool = False, level: int | str = INFO) -> None:
    """Send this process's logs, its tasks' included, to stderr. Only Andon's commands call it."""
    root = logging.getLogger()
    try:
        logger.setLevel(level.strip().upper() if isinstance(level, str) else level)
    except ValueError:
        raise UsageError(f"{level!r} is no log level. Use debug, info, warning or error.") from None
    # Libraries' debug lines would drown Andon's, and can hold credentials.
    root.setLevel(max(logger.level, INFO))
    # At INFO these log the URL of each request that a task makes, with any token in it.
    for name in ("httpx", "httpx2"):
        if logging.getLogger(name).level == logging.NOTSET:
            logging.getLogger(name).setLevel(logging.WARNING)
    handler = _Handler(sys.stderr)
    handler.setFormatter(JsonFormatter() if json else TextFormatter())
    handler.addFilter(lambda record: not hasattr(record, "echo"))
    root.handlers = [*(kept for kept in root.handlers if not isinstance(kept, _Handler)), handler]
