"""Enqueueing without the task's code: by its name, or JSON as a person or a file gives it.

That text is stored as it is, never rewritten.
"""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from andon.db.functions import call_json, explained
from andon.db.ops import Op, Query
from andon.errors import UsageError
from andon.queue import codec
from andon.queue.enqueue import enqueue
from andon.queue.job_scopes import ScopeTemplates
from andon.queue.options import USING, EnqueueOptions, checked_name
from andon.queue.signature import Signature
from andon.queue.task import DEFAULT_QUEUE, Task

PADDING = "\ufeff \t\r\n"


class DeclaredTask(msgspec.Struct, frozen=True):
    """What the latest worker said of a task. The defaults are for one that no worker has had."""

    queue: str = DEFAULT_QUEUE
    scopes: frozenset[str] = frozenset()
    templates: ScopeTemplates = msgspec.field(default_factory=ScopeTemplates)
    parameters: tuple[str, ...] = ()

    def options(self, **using: Any) -> EnqueueOptions:
        return EnqueueOptions(self.queue, 0, self.scopes, self.templates).changed(**using)


def declared_names() -> Op[list[str]]:
    return call_json(list[str], "declared_tasks")


def declared_task(name: str) -> Op[DeclaredTask]:
    rows = yield from explained(Query("SELECT andon.declared_task($1::text)", [name]))
    return msgspec.json.decode(rows[0][0] or "{}", type=DeclaredTask)


def by_name(
    tasks: Mapping[str, Task[..., Any]],
    name: str,
    arguments: Mapping[str, object] | None,
    keywords: dict[str, Any],
) -> Op[int]:
    """`app.enqueue`. Keywords that `using` takes are options, and the others are arguments."""
    name = checked_name(name, "a task's name")
    if arguments is None and isinstance(keywords.get("arguments"), Mapping):
        arguments = keywords.pop("arguments")
    if not isinstance(arguments, Mapping | None):
        raise UsageError(f"arguments are a mapping from name to value, not {arguments!r}.")
    task = tasks.get(name) or (yield from declared_task(name))
    if arguments is None:
        arguments = {key: keywords.pop(key) for key in list(keywords) if key not in USING}
        parameters = task.spec.parameters if isinstance(task, Task) else task.parameters
        if unclear := keywords.keys() & parameters:
            raise UsageError(
                f'{min(unclear)!r} is both an option and a parameter of task "{name}". '
                f'Give the arguments as a mapping: app.enqueue("{name}", {{...}}).'
            )
    if isinstance(task, Task):
        options, line = task.using(**keywords).options, task.signature.dump_one(arguments)
    else:
        options = task.options(**keywords)
        line = codec.dump_unmasked(arguments, f'the input of task "{name}"')
    return (yield from enqueue(name, line, options))[0]


def read_value(text: str, what: str) -> Any:
    try:
        text.encode()  # A command line's bytes that are no UTF-8 arrive as lone surrogates.
        return codec.parse(text.strip(PADDING))
    except UnicodeError:
        raise UsageError(f"{what} is not UTF-8.") from None
    except RecursionError:
        raise codec.too_deep(what) from None
    except json.JSONDecodeError as error:
        raise UsageError(f"{what} is not JSON: {error.msg} (character {error.pos + 1}).") from None
    except ValueError as error:
        raise UsageError(f"{what} cannot be read: {error}.") from None


def read_arguments(
    text: str, what: str, signature: Signature | None, templates: ScopeTemplates
) -> str:
    """One job's arguments, checked, on one line."""
    if not isinstance(value := read_value(text, what), dict):
        raise UsageError(f'{what} must be a JSON object of arguments, such as {{"ticket": 7}}.')
    # Outside its strings, which cannot hold one, a line end in JSON is just a space.
    line = text.strip(PADDING).replace("\r", " ").replace("\n", " ")
    if len(line) > 2 * codec.MAX_DEPTH:
        if (size := len(line.encode())) > codec.MAX_BYTES:
            raise UsageError(f"{what} is {size:,} bytes, and the limit is 16 MiB.")
        if codec.is_too_deep([value]):
            raise codec.too_deep(what)
    if signature:
        try:
            signature.load_one(line)
        except UsageError:
            raise
        except (TypeError, ValueError) as error:
            raise UsageError(f"{what} does not fit the task: {error}.") from None
    if templates:
        try:
            templates.fill(line)
        except UsageError as error:
            raise UsageError(f"{what} does not fit the task: {error}") from None
    return line


def read_lines(
    data: bytes, source: str, signature: Signature | None, templates: ScopeTemplates
) -> list[str]:
    """JSON Lines, checked. The first bad line is named."""
    lines = []
    for number, raw in enumerate(data.splitlines(), 1):
        if (text := raw.decode(errors="surrogateescape")).strip(PADDING).strip():
            lines.append(read_arguments(text, f"line {number} of {source}", signature, templates))
    return lines


def submit(task: str, lines: list[str], options: EnqueueOptions) -> Op[list[int]]:
    """All of them or none."""
    return (yield from enqueue(task, "\n".join(lines), options)) if lines else []
