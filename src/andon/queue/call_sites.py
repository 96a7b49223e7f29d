"""Where in a job's code a step is called, to tell apart steps that have the same name."""

import dis
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Protocol

from andon.errors import GiveUp
from andon.queue.positions import ATTEMPT_SPAN

_NAMING = frozenset(dis.hasconst + dis.hasname + dis.haslocal + dis.hasfree)
_COUNT = re.compile(r" #\d+$")
MAX_CALLS_KEPT = 10_000

# By the id of a code object, which is kept alive here, and the offset of a call in it.
_calls: dict[tuple[int, int], tuple[CodeType, bytes]] = {}


def call_site(package: str) -> int:
    """A checksum of the calls in `package` that led to the calling method, or 0 if there are none.

    It goes by what each call says and not by its line, so edits elsewhere leave it alone.
    """
    frame: FrameType | None = sys._getframe(2)
    checksum = 0
    while frame and (root := frame.f_globals.get("__name__", "").partition(".")[0]) != "andon":
        if root == package:
            place = (id(frame.f_code), frame.f_lasti)
            checksum = zlib.crc32((_calls.get(place) or _read(frame))[1], checksum)
        frame = frame.f_back
    return checksum >> 1  # It must fit a signed integer.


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
    def site(self) -> int | None: ...


class Mismatches:
    """Finds out when a stored result has gone to another step of the same name than its own.

    That a step's call has changed proves nothing, as it may have been edited. The proof is that
    both calls, the one that stored the result and the one that gets it, are made by one attempt.
    """

    def __init__(self, stored: Mapping[str, StoredStep]) -> None:
        self._stored = stored
        self._together = {
            (_COUNT.sub("", key), step.position // ATTEMPT_SPAN, step.site)
            for key, step in stored.items()
        }
        # By a name and the site that stored it, the key whose result has gone to another site.
        self._given_away: dict[tuple[str, int], str] = {}
        self.error: GiveUp | None = None

    def check(self, key: str, site: int) -> None:
        """For a step that is not stored, or that another site has stored."""
        name, step = _COUNT.sub("", key), self._stored.get(key)
        wrong = self._given_away.get((name, site))
        if step and step.site:
            self._given_away.setdefault((name, step.site), key)
            if (name, step.position // ATTEMPT_SPAN, site) in self._together:
                wrong = wrong or key
        if wrong:
            self.error = GiveUp(
                f'the stored result of step "{wrong}" belongs to another step of that name: such '
                "steps are matched by order, and one has been added, removed or moved. Give an "
                "added step a name of its own, or else restore the order, and retry the job. "
                f'To run these steps anew instead, retry it --from "{wrong}".'
            )
            raise self.error
