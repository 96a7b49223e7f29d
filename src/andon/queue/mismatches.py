"""Keeps a stored result from going to another step of the same name."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Protocol

from andon.errors import GiveUp
from andon.queue.call_sites import Origin
from andon.queue.positions import ATTEMPT_SPAN

_COUNT = re.compile(r" #\d+$")
_CODE_HAS_CHANGED = (
    "which a change of code or parallel branches have upset. Give an added step, and those of each "
    "branch, names of their own."
)
_LIST_HAS_CHANGED = (
    "and this one was stored for another item. If a list can change between attempts, make it in a "
    'step, or put the item in the name, as in f"send {user.id}". If the items are the same but '
    "look different, as with random ids, put their number in the name."
)


class StoredStep(Protocol):
    @property
    def position(self) -> int: ...

    @property
    def result(self) -> str | None: ...

    @property
    def site(self) -> int | None: ...

    @property
    def item(self) -> int | None: ...


class Mismatches:
    """Finds out when a stored result has gone to another step of the same name than its own.

    That another site has stored it proves nothing, as the call may have been edited. The proof is
    that both sites come up in one attempt. That it was stored for another item is proof by itself.
    """

    def __init__(self, stored: Mapping[str, StoredStep]) -> None:
        self._stored = stored
        # By a name and the site that stored it, the key whose result has gone to another site.
        self._given_away: dict[tuple[str, int], str] = {}
        self._run_anew: set[tuple[str, int]] = set()
        # The same by a name and an item.
        self._items_given_away: dict[tuple[str, int], str] = {}
        self._doubted: set[str] = set()
        self._error: GiveUp | None = None

    def check(self, key: str, origin: Origin) -> None:
        """Raise if a step must not go on. It does so again if the handler has swallowed that."""
        step, site = self._stored.get(key), origin.site
        if self._stored and not self._error:
            is_in_doubt = site and not (step and step.site in (site, None))
            if is_in_doubt and (wrong := self._misplaced(key, site, step)):
                self._error = _refusal(wrong, _CODE_HAS_CHANGED)
            elif wrong := self._of_another_item(key, origin, step):
                self._error = _refusal(wrong, _LIST_HAS_CHANGED)
        if self._error:
            raise self._error

    def _of_another_item(self, key: str, origin: Origin, step: StoredStep | None) -> str | None:
        name = _COUNT.sub("", key)
        if name in self._doubted:
            return name
        if step is None:
            # It would run a second time if another item has taken its result.
            keys = (self._items_given_away.get((name, item)) for item in origin.possible_items())
            return next(filter(None, keys), None)
        if not step.item or not (own := origin.possible_items(step.item)) or step.item in own:
            return None
        self._items_given_away[name, step.item] = key
        # Two items that are both finished, with the same result, may stand in for each other.
        if any((name, item, step.result) in self._finished for item in own):
            return None
        if origin.has_a_fixed_name or step.item < 0 or name != key or f"{name} #2" in self._stored:
            return key
        # The name may have been made for this item, unless it comes up again.
        self._doubted.add(name)
        return None

    @cached_property
    def _finished(self) -> set[tuple[str, int | None, str | None]]:
        """The name, item and result of each stored step."""
        return {(_COUNT.sub("", key), step.item, step.result) for key, step in self._stored.items()}

    def _misplaced(self, key: str, site: int, step: StoredStep | None) -> str | None:
        name = _COUNT.sub("", key)
        given_away = self._given_away.get((name, site))
        if not (step and step.site):
            self._run_anew.add((name, site))
            return given_away
        self._given_away.setdefault((name, step.site), key)
        own = given_away or self._keys.get((name, step.position // ATTEMPT_SPAN, site))
        # Two steps that have both run, with the same result, may stand in for each other.
        differs = own is not None and self._stored[own].result != step.result
        return (given_away or key) if differs or (name, step.site) in self._run_anew else None

    @cached_property
    def _keys(self) -> dict[tuple[str, int, int | None], str]:
        """By name, attempt and site."""
        return {
            (_COUNT.sub("", key), step.position // ATTEMPT_SPAN, step.site): key
            for key, step in self._stored.items()
        }


def _refusal(key: str, cause_and_fix: str) -> GiveUp:
    return GiveUp(
        f'the stored result of step "{key}" belongs to another step of that name. Such steps are '
        f'matched by order, {cause_and_fix} Then retry the job, with --from "{key}" if that step '
        "is to run anew."
    )
