"""Where a step is called, and for which item, to tell apart steps that have the same name."""

import asyncio
import dis
import sys
import threading
import zlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import NamedTuple

from andon.queue.item_ids import checksum, id_of
from andon.queue.loops import Loops

_VARIABLES = frozenset(dis.haslocal + dis.hasfree)
_NAMING = _VARIABLES.union(dis.hasconst, dis.hasname)
MAX_CALLS_KEPT = 10_000
# The modules that are at the bottom of the stack in a handler or a step. A session's steps get no
# site, as the framework may come to them by other paths on a replay.
_RUNNERS = (
    "andon.worker.",
    "andon.testing.",
    "andon.queue.current",
    "andon.integrations.openai_agents.sessions",
)
# And in a task or a thread that a job has started.
_STARTERS = ("asyncio.events", "threading")
# The key of the first step of a task or thread. Those that it starts inherit it, so it says whose.
_first_step: ContextVar[tuple[object, str]] = ContextVar("andon_first_step", default=(None, ""))


class _Call(NamedTuple):
    # Kept alive, as its id is in the key of `_calls`.
    code: CodeType
    words: bytes
    may_recur: bool
    item_variables: tuple[str, ...]


# By the id of a code object, and the offset of a call in it.
_calls: dict[tuple[int, int], _Call] = {}


class Origin:
    """Where a step comes from, and which item it is for, as checksums. Each is 0 if it is unknown.

    `outer` is the origin of the step around it, whose item is this one's too. A branch, which is a
    task or thread of the job's, cannot see the loop that started it, so an argument stands for its
    item. The checksum of an argument is negative, to tell it from that of a loop's item.
    """

    __slots__ = (
        *("_arguments", "_loop_item", "_outer", "_telling_argument"),
        *("has_a_fixed_name", "is_in_a_branch", "site"),
    )

    def __init__(
        self, package: str, name: str, key: str, arguments: Iterable[object], outer: "Origin | None"
    ) -> None:
        calls: list[tuple[FrameType, str, _Call]] = []
        # The caller of `job.step`, which has called `Unit.find_origin`.
        frame: FrameType | None = sys._getframe(3)
        while frame and not (module := frame.f_globals.get("__name__", "")).startswith(_RUNNERS):
            if module in _STARTERS:
                frame = None
                break
            call = _calls.get((id(frame.f_code), frame.f_lasti)) or _read(frame)
            calls.append((frame, module.partition(".")[0], call))
            frame = frame.f_back
        self.is_in_a_branch = frame is None
        self.site = _site(calls, package, key if self.is_in_a_branch else None)
        self._outer = outer
        self._loop_item: int = outer._loop_item if outer and outer.has_a_fixed_name else 0
        # Whether its name is spelled out in the code, and so is the same for every item.
        self.has_a_fixed_name: bool = bool(self._loop_item)
        if any(call.item_variables for _, _, call in calls):
            # The loops of a library are not the job's, unless it is the one that calls the step.
            own = [(frame, call) for frame, its, call in calls if its in (package, calls[0][1])]
            ids = [id_of(frame.f_locals.get(v)) for frame, call in own for v in call.item_variables]
            self.has_a_fixed_name = any(name in call.code.co_consts for _, call in own)
            if self.has_a_fixed_name or not any(id and id in name for id in ids):
                self._loop_item = checksum(ids, self._loop_item)
        self._arguments: list[int] = []
        if self.is_in_a_branch:
            self._arguments = [-checksum([id_of(each)]) for each in arguments]
        self._telling_argument = 0

    def overlap_with(self, other: "Origin") -> None:
        """Two steps of one name are open at once. The first argument that differs is the item."""
        for own, others in zip(self._arguments, other._arguments, strict=False):
            if own and others and own != others:
                self._telling_argument, other._telling_argument = own, others
                return

    @property
    def item_to_store(self) -> int:
        arguments = (each._telling_argument for each in self._and_outer())
        return next(filter(None, arguments), self._loop_item)

    def possible_items(self, like: int | None = None) -> list[int]:
        """What an earlier attempt may have stored as its item. `like` keeps those of one kind."""
        items = [self._loop_item, *(item for each in self._and_outer() for item in each._arguments)]
        return [item for item in items if item and (like is None or (item < 0) == (like < 0))]

    def _and_outer(self) -> Iterator["Origin"]:
        origin: Origin | None = self
        while origin:
            yield origin
            origin = origin._outer


def _site(calls: list[tuple[FrameType, str, _Call]], package: str, branch_key: str | None) -> int:
    """A checksum of the calls in `package`.

    It goes by what each call says and not by its line, so edits elsewhere leave it alone. The calls
    inside a loop are not told apart, as each turn may rightly take another side of an `if` on a
    replay. Parallel branches run the same code, so each adds the key of its first step.
    """
    site, in_a_loop = 0, False
    for _, its_package, call in calls:
        if call.may_recur:
            site, in_a_loop = zlib.crc32(call.code.co_name.encode()), True
        elif its_package == package:
            site = zlib.crc32(call.words, site)
    if branch_key is None:
        return site >> 1  # It must fit a signed integer.
    if in_a_loop:
        return 0  # Branches may share out the items anew.
    loop = asyncio._get_running_loop()
    branch = (loop and asyncio.current_task()) or threading.current_thread()
    owner, first = _first_step.get()
    if owner is not branch:
        _first_step.set((branch, first := branch_key))
    return zlib.crc32(first.encode(), site) >> 1


def _read(frame: FrameType) -> _Call:
    code = frame.f_code
    instructions = list(dis.get_instructions(code))
    here = [each for each in instructions if each.offset <= frame.f_lasti][-1]
    start, end = _span(here)
    inside = [each for each in instructions if start <= _span(each)[0] and _span(each)[1] <= end]
    words, all_words = (ascii(list(_words(each)))[1:-1] for each in (inside, instructions))
    loops = Loops(code, instructions)
    may_recur = all_words.count(words) > 1 or "'map'" in words or loops.contain(here.offset)
    named = list(_words([each for each in inside if each.opcode in _VARIABLES]))
    variables = tuple(loops.item_variables(here.offset, named))
    if len(_calls) > MAX_CALLS_KEPT:
        _calls.clear()
    call = _calls[id(code), frame.f_lasti] = _Call(code, words.encode(), may_recur, variables)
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
        elif each.opcode in dis.haslocal and isinstance(each.argval, tuple):
            yield from each.argval  # Since Python 3.13, neighbours may share an instruction.
        elif each.opcode in _NAMING or each.opname == "LOAD_SMALL_INT":
            yield each.argval
