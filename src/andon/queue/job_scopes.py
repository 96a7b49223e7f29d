"""The scopes that a job gets from its arguments."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

import msgspec

from andon.errors import UsageError
from andon.queue import codec
from andon.stop import scopes as scope_names

# A parameter's name in braces, with dots to reach into its value. As `andon._field_pattern`.
FIELD = re.compile(r"\{([A-Za-z_][A-Za-z0-9_]*(?:\.[A-Za-z0-9_]+)*)\}")

# From the scopes that a job is given and those from its arguments, to the list that is stored.
Arrange = Callable[[frozenset[str], frozenset[str]], list[str]]

_MISSING = object()


def split(given: Iterable[str] | str) -> tuple[frozenset[str], tuple[str, ...]]:
    """The plain scopes, folded, and the templates, whose fields keep their case."""
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    scopes = scope_names.scopes(names)
    if not (templates := {name for name in names if "{" in name and FIELD.search(name)}):
        return scopes, ()
    return scope_names.scopes(set(names) - templates), tuple(sorted(templates))


def positional(parameters: Mapping[str, inspect.Parameter]) -> tuple[str, ...]:
    return tuple(
        name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD
    )


class ScopeTemplates(msgspec.Struct, frozen=True, omit_defaults=True):
    """Makes scopes such as `tenant:acme` from `tenant:{tenant}` and a job's arguments.

    `andon._scopes_from` is its twin, for jobs that are enqueued in SQL.
    """

    # The task's own. A job must have the arguments that they name.
    declared: tuple[str, ...] = ()
    # Given with one enqueue. One that names no argument is a plain scope, such as `route:/a/{id}`.
    given: tuple[str, ...] = ()
    # A JSON object with the defaults of the parameters that the templates name.
    defaults: str = "{}"
    # If a job's arguments are `args` and `kwargs`, as Django's are, the names of the `args`.
    positional: tuple[str, ...] | None = None

    def __bool__(self) -> bool:
        return bool(self.declared or self.given)

    def checked(self, task: str, parameters: Mapping[str, inspect.Parameter]) -> "ScopeTemplates":
        """The same templates, for a function with these parameters and their defaults."""
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        defaults = codec.parse(self.defaults)
        for template in self.declared + self.given:
            for name in (field.partition(".")[0] for field in FIELD.findall(template)):
                if parameter := parameters.get(name):
                    if parameter.default is not parameter.empty:
                        defaults[name] = parameter.default
                elif template in self.declared and not takes_any:
                    raise UsageError(
                        f'the scope "{template}" names no parameter of task "{task}", '
                        f"which takes ({', '.join(parameters)})."
                    )
        text = codec.dump(defaults, f'a default that the scopes of task "{task}" use')
        return msgspec.structs.replace(self, defaults=text)

    def fill(self, line: str) -> frozenset[str]:
        """The scopes of a job whose arguments are this JSON."""
        arguments = codec.parse(line)
        if self.positional is not None:
            named = dict(zip(self.positional, arguments.get("args") or (), strict=False))
            arguments = named | (arguments.get("kwargs") or {})
        if self.defaults != "{}":
            arguments = codec.parse(self.defaults) | arguments
        filled = {_fill(each, arguments, each in self.given) for each in self.declared + self.given}
        return frozenset(filter(None, filled))


_pieces = lru_cache(maxsize=1024)(FIELD.split)


def _fill(template: str, arguments: dict[str, Any], may_be_plain: bool) -> str | None:
    """None if an argument is None: a job for no tenant is under no tenant's scope."""
    pieces = _pieces(template).copy()
    for place in range(1, len(pieces), 2):
        field = pieces[place]
        name, *path = field.split(".")
        if may_be_plain and name not in arguments:
            return scope_names.scope(template)
        value = arguments.get(name, _MISSING)
        for key in path:
            if value is not None:
                value = value.get(key, _MISSING) if isinstance(value, dict) else _MISSING
        if value is None:
            return None
        if type(value) is not int and not (type(value) is str and value.strip(" ")):
            problem = "is missing" if value is _MISSING else "is no text or whole number"
            raise UsageError(f'the scope "{template}" needs the argument {field}, which {problem}.')
        pieces[place] = str(value)
    return scope_names.scope("".join(pieces))


def within_limit(given: frozenset[str], filled: frozenset[str]) -> list[str]:
    return counted(sorted(given | filled))


def counted(scopes: list[str]) -> list[str]:
    if len(scopes) > scope_names.MAX_SCOPES:
        raise UsageError(
            f"a job has at most {scope_names.MAX_SCOPES} scopes, and this one would have "
            f"{len(scopes)}, with those of its task and of the job or guard that enqueues it."
        )
    return scopes
