"""Catches a mistake in `approve=` or `rerun=`, by which a tool would run without asking."""

import difflib
import logging
from collections.abc import Iterable

from andon.errors import UsageError
from andon.observe.log import event
from andon.stop.scopes import scope_of

ToolNames = Iterable[str] | str

SIMILAR = 0.8
# A shorter name is part of too many others by chance.
SHORTEST_PART = 4


class ListedTools:
    """Compares the names in an adapter's options with the tools that its agents turn out to have.

    A name that ends in "?" may be missing, as when it is another agent's tool or appears later.
    """

    def __init__(self, rerun: ToolNames = (), approve: ToolNames = ()) -> None:
        # The `tool:` scopes that no tool has had yet, each with its option.
        self.unmatched: dict[str, str] = {}
        # Both hold scopes, so that a name matches here just as it does for a stop.
        self.rerun, self.approve = self._read(rerun, "rerun"), self._read(approve, "approve")
        self._logged: set[str] = set()
        if both := self.rerun & self.approve:
            raise UsageError(
                f"{min(both)} is in both rerun and approve, but one approval allows one call. "
                "Take it out of rerun."
            )

    def _read(self, names: ToolNames, option: str) -> frozenset[str]:
        is_list = isinstance(names, Iterable) and not isinstance(names, str)
        scopes = set()
        for name in list(names) if is_list else [names]:
            if not isinstance(name, str) or not name.strip(" ?") or "*" in name or "," in name:
                raise UsageError(f'{option} takes the names of tools, as ["refund"], not {name!r}.')
            bare = scope_of("tool", name.strip().removesuffix("?"))[5:].removeprefix("tool:")
            scopes.add(scope := scope_of("tool", bare))
            if not name.strip().endswith("?"):
                self.unmatched[scope] = option
        return frozenset(scopes)

    def note(self, tools: Iterable[str]) -> dict[str, str]:
        """One of the adapter's agents has these tools. Returns their names, by scope."""
        names = {scope_of("tool", name): name for name in tools}
        for scope in names:
            self.unmatched.pop(scope, None)
        return names

    def check(self, tools: Iterable[str], unguarded: Iterable[str] = ()) -> None:
        """`unguarded` are those that are no calls, as the vendor or the framework runs them."""
        if held := self.approve.intersection(scope_of("tool", name) for name in unguarded):
            raise UsageError(
                f"{_lists('approve', min(held))}, which is a handoff or a tool that the vendor "
                "runs, so Andon cannot hold it back. Put what needs approval in a function tool."
            )
        if not self.unmatched:
            return
        names = self.note(tools)
        unlisted = names.keys() - self.rerun - self.approve
        for scope, option in self.unmatched.copy().items():
            if alike := [each for each in unlisted if _alike(scope, each)]:
                raise _near_miss(option, scope, names[min(alike)])

    def log_missing(self) -> None:
        """It is no error, as the name may be that of a sub-agent's tool, or another agent's."""
        for scope, option in self.unmatched.copy().items():
            if scope not in self._logged:
                self._logged.add(scope)
                text = f"{_lists(option, scope)}, but the agent has no such tool"
                event("unknown_tool", text, logging.WARNING)


def _lists(option: str, scope: str) -> str:
    return f'{option} lists "{scope.removeprefix("tool:")}"'


def _near_miss(option: str, scope: str, meant: str) -> UsageError:
    return UsageError(
        f'{_lists(option, scope)}, but the agent has no such tool. Did you mean "{meant}"? If it '
        f'is another agent\'s tool, or appears later, list it as "{scope.removeprefix("tool:")}?".'
    )


def _alike(*scopes: str) -> bool:
    letters = ("".join(filter(str.isalnum, each.removeprefix("tool:"))) for each in scopes)
    short, long = sorted(letters, key=len)
    return (
        sorted(short) == sorted(long)
        or (len(short) >= SHORTEST_PART and short in long)
        or difflib.SequenceMatcher(None, short, long).ratio() >= SIMILAR
    )
