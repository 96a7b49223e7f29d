"""Where in a job's code a step is called, to tell apart steps that have the same name."""

import dis
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from functools import cached_property
from types import CodeType, FrameType
from typing import Protocol

from andon.errors import GiveUp
from andon.queue.positions import ATTEMPT_SPAN

_NAMING = frozenset(dis.hasconst + dis.hasname + dis.haslocal + dis.hasfree)
_COUNT = re.compile(r" #\d+$")
MAX_CALLS_KEPT = 10_000
# The modules that are at the bottom of the stack in a task or a thread that a job has started.
_STARTERS = ("asyncio.events", "threading")
_first_step: ContextVar[str | None] = ContextVar("andon_first_step", default=None)

# By the id of a code object, which is kept alive here, and the offset of a call in it.
_calls: dict[tuple[int, int], tuple[CodeType, bytes]] = {}


def call_site(package: str, key: str) -> int:
    """A checksum of the calls in `package` that led to the calling method, or 0 if there are none.

    It goes by what each call says and not by its line, so edits elsewhere leave it alone. Parallel
    branches run the same code, so each adds the `key` of its first step to its later ones.
    """
    frame: FrameType | None = sys._getframe(2)
    checksum = 0
    while frame and (module := frame.f_globals.get("__name__", "")) not in _STARTERS:
        if (root := module.partition(".")[0]) == "andon":
            return checksum >> 1  # It must fit a signed integer.
        if root == package:
            place = (id(frame.f_code), frame.f_lasti)
            checksum = zlib.crc32((_calls.get(place) or _read(frame))[1], checksum)
        frame = frame.f_back
    if first := _first_step.get():
        return zlib.crc32(first.encode(), checksum) >> 1
    _first_step.set(key)
    return checksum >> 1


def _read(frame: FrameType) -> tuple[CodeType, bytes]:
    code, offset = frame.f_code, frame.f_lasti
    instructions = list(dis.get_instructions(code))
    start, end = _span([each for each in instructions if each.offset <= offset][-1])
    inside = [each for each in instructions if start <= _span(each)[0] and _span(each)[1] <= end]
    if len(_calls) > MAX_CALLS_KEPT:
        _calls.clear()
    call = _calls[id(code), offset] = code, ascii(list(_words(inside))).encode()
    return call


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    line, last_line, column, last_column = (each or 0 for each in instruction.positions or [0] * 4)
    return (line, column), (last_line, last_column)


def _words(instructions: list[dis.Instruction]) -> Iterator[object]:
    for each in instructions:
        if isinstance(each.argval, CodeType):
            yield from _words(list(dis.get_instructions(each.argval)))
        elif isinstance(each.argval, frozenset):
            continue  # Its order differs from process to process.
        elif each.opcode in _NAMING or each.opname == "LOAD_SMALL_INT":
            yield each.argval


class StoredStep(Protocol):
    @property
    def position(self) -> int: ...

    @property
    def result(self) -> str | None: ...

    @property
    def site(self) -> int | None: ...


class Mismatches:
    """Finds out when a stored result has gone to another step of the same name than its own.

    That another site has stored it proves nothing, as the call may have been edited. The proof is
    that both sites come up in one attempt.
    """

    def __init__(self, stored: Mapping[str, StoredStep]) -> None:
        self._stored = stored
        # By a name and the site that stored it, the key whose result has gone to another site.
        self._given_away: dict[tuple[str, int], str] = {}
        self._run_anew: set[tuple[str, int]] = set()
        self._error: GiveUp | None = None

    def check(self, key: str, site: int) -> None:
        """Raise if a step must not go on. It does so again if the handler has swallowed that."""
        step = self._stored.get(key)
        is_in_doubt = site and (step.site not in (site, None) if step else self._stored)
        if is_in_doubt and not self._error and (wrong := self._misplaced(key, site, step)):
            self._error = GiveUp(
                f'the stored result of step "{wrong}" belongs to another step of that name. Such '
                "steps are matched by order, which a change of code or parallel branches have "
                "upset. Give an added step, and those of each branch, names of their own. Then "
                f'retry the job, with --from "{wrong}" if that step is to run anew.'
            )
        if self._error:
            raise self._error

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
