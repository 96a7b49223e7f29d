"""A task's parameters and return hint, by which its arguments are stored and rebuilt."""

import inspect
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NotRequired, TypedDict

import msgspec

from andon.errors import UsageError
from andon.queue import codec

# Since 3.14, hints are evaluated when they are read, and may name what only type checkers see.
if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    _signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)
    _annotations = partial(get_annotations, format=Format.FORWARDREF)
else:
    _signature, _annotations = inspect.signature, inspect.get_annotations


def hint_of(function: Callable[..., object], name: str) -> object:
    """One of a function's type hints. One that exists only for type checkers is no hint."""
    function = inspect.unwrap(function.func if isinstance(function, partial) else function)
    written = _annotations(function).get(name, Any)
    if written is Any or isinstance(written, type):
        return written
    holder = type("Hints", (), {"__annotations__": {name: written}})
    try:
        namespace = getattr(function, "__globals__", {})
        return typing.get_type_hints(holder, namespace, namespace, include_extras=True)[name]
    except (NameError, AttributeError, TypeError):
        return Any


def parameters_of(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    return _signature(function).parameters


class UnknownArgument(ValueError):
    """A job has an argument, or a field of one, that a newer release of the task may take."""


def _is_unknown_field(error: msgspec.ValidationError) -> bool:
    """Whether it comes from a Pydantic model or a Struct that forbids fields other than its own."""
    if errors := getattr(error.__cause__, "errors", None):
        return all(each["type"] == "extra_forbidden" for each in errors())
    return str(error).startswith("Object contains unknown field")


class Signature:
    """What one task takes and returns."""

    def __init__(self, task: str, function: Callable[..., object]) -> None:
        self._task = task
        self._function = function
        self._parameters = {}
        self._open = False
        for name, parameter in parameters_of(function).items():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
                raise UsageError(f'task "{task}" gets its arguments by name, so not "{parameter}".')
            if parameter.kind is parameter.VAR_KEYWORD:
                self._open = True
            else:
                self._parameters[name] = parameter

    @cached_property
    def returns(self) -> object:
        return hint_of(self._function, "return")

    @cached_property
    def shape(self) -> Any:
        """Worked out on first use, when the hints' forward references can be resolved."""
        hints = {}
        for name, parameter in self._parameters.items():
            hint: Any = hint_of(self._function, name)
            if parameter.default is None:
                hint = hint | None if hint is not Any else hint
            try:
                msgspec.json.Decoder(hint)
            except TypeError as error:
                raise UsageError(f'task "{self._task}" cannot take "{name}": {error}.') from None
            hints[name] = hint if parameter.default is parameter.empty else NotRequired[hint]
        return TypedDict("Arguments", hints)  # type: ignore[operator]

    @cached_property
    def _shapes(self) -> Any:
        """In a Struct, the one kind of type that `convert` does not study anew at each call."""
        return msgspec.defstruct("Calls", [("calls", list[self.shape])], array_like=True)  # type: ignore[name-defined]

    def bind(self, args: Sequence[object], kwargs: dict[str, object]) -> dict[str, object]:
        if not args:
            return kwargs
        named = dict(zip(self._parameters, args, strict=False))
        if len(named) < len(args) or named.keys() & kwargs.keys():
            raise UsageError(f'task "{self._task}" takes ({", ".join(self._parameters)}).')
        return named | kwargs

    def dump(self, calls: list[Mapping[str, object]]) -> str:
        """One line for each call, shown to give the handler what the caller gave."""
        try:
            data = codec.encoder.encode_lines(calls)
            if self._arrives_unchanged(calls, data):
                return str(memoryview(data)[:-1], "utf-8")
        except (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError):
            pass  # The careful way names the call and the cause.
        if len(calls) == 1:
            return self.dump_one(calls[0])
        return "\n".join(self.dump_one(call, f" (item {n})") for n, call in enumerate(calls))

    def _arrives_unchanged(self, calls: list[Mapping[str, object]], data: bytes) -> bool:
        if len(data) > codec.MAX_BYTES and max(map(len, data.splitlines())) > codec.MAX_BYTES:
            return False
        given = codec.decoder.decode_lines(data)
        if len(data) > 2 * codec.MAX_DEPTH and codec.is_too_deep(given):
            return False
        return self._typed(given) == calls

    def dump_one(self, call: Mapping[str, object], where: str = "") -> str:
        what = f'the input of task "{self._task}"{where}'
        line = codec.dump(call, what)
        try:
            problem = codec.difference(dict(call), self.load_one(line))
        except (TypeError, ValueError) as error:
            problem = str(error)
        if problem:
            raise UsageError(f"{what} does not fit: {problem}.")
        return line

    def load(self, lines: str, count: int) -> list[dict[str, Any] | Exception]:
        """Each call's arguments, or why it has none. One bad job spares its batch."""
        try:
            if len(calls := self._typed(codec.decoder.decode_lines(lines))) == count:
                return calls
        except Exception:
            pass
        loaded: list[dict[str, Any] | Exception] = []
        for line in lines.split("\n"):
            try:
                loaded.append(self.load_one(line))
            except Exception as error:
                loaded.append(error)
        return loaded

    def load_one(self, line: str) -> dict[str, Any]:
        given = codec.parse(line)
        try:
            typed: dict[str, Any] = codec.convert(given, self.shape)
        except msgspec.ValidationError as error:
            if _is_unknown_field(error):
                raise UnknownArgument(str(error)) from None
            typed, problem = {}, str(error)
        else:
            problem = ""
        unknown = given.keys() - self._parameters.keys() if isinstance(given, dict) else ()
        if unknown and not self._open:
            kind = ValueError if problem else UnknownArgument
            raise kind(
                f'there is no parameter "{min(unknown)}", only ({", ".join(self._parameters)})'
            )
        if problem:
            raise ValueError(problem)
        return given | typed if unknown else typed

    def _typed(self, given: list[Any]) -> list[Any]:
        typed: list[Any] = codec.convert([given], self._shapes).calls
        if sum(map(len, typed)) == sum(map(len, given)):
            return typed
        if self._open:
            return list(map(dict.__or__, given, typed))
        raise ValueError("unknown parameter")
