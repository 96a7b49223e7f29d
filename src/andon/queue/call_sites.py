"""Where in a job's code a step is called, to tell apart steps that have the same name."""

import asyncio
import dis
import re
import sys
import threading
import zlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from functools import cached_property
from types import CodeType, FrameType
from typing import NamedTuple, Protocol

from andon.errors import GiveUp
from andon.queue.positions import ATTEMPT_SPAN

_NAMING = frozenset(dis.hasconst + dis.hasname + dis.haslocal + dis.hasfree)
_JUMPS = frozenset(dis.hasjrel)
_NEVER_TO_THE_NEXT = (
    "JUMP_FORWARD",
    "JUMP_BACKWARD",
    "RETURN_VALUE",
    "RETURN_CONST",
    "RAISE",
    "RERAISE",
)
_COUNT = re.compile(r" #\d+$")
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


# By the id of a code object, and the offset of a call in it.
_calls: dict[tuple[int, int], _Call] = {}


def call_site(package: str, key: str) -> int:
    """A checksum of the calls in `package` that led to the calling method, or 0 if unknown.

    It goes by what each call says and not by its line, so edits elsewhere leave it alone. The calls
    inside a loop are not told apart, as each turn may rightly take another side of an `if` on a
    replay. Parallel branches run the same code, so each adds the `key` of its first step.
    """
    frame: FrameType | None = sys._getframe(2)
    checksum, in_a_loop = 0, False
    while frame and (module := frame.f_globals.get("__name__", "")) not in _STARTERS:
        if module.startswith(_RUNNERS):
            return checksum >> 1  # It must fit a signed integer.
        call = _calls.get((id(frame.f_code), frame.f_lasti)) or _read(frame)
        if call.may_recur:
            checksum, in_a_loop = zlib.crc32(call.code.co_name.encode()), True
        elif module.partition(".")[0] == package:
            checksum = zlib.crc32(call.words, checksum)
        frame = frame.f_back
    if in_a_loop:
        return 0  # Branches may share out the items anew.
    loop = asyncio._get_running_loop()
    branch = (loop and asyncio.current_task()) or threading.current_thread()
    owner, first = _first_step.get()
    if owner is not branch:
        _first_step.set((branch, first := key))
    return zlib.crc32(first.encode(), checksum) >> 1


def _read(frame: FrameType) -> _Call:
    code = frame.f_code
    instructions = list(dis.get_instructions(code))
    here = [each for each in instructions if each.offset <= frame.f_lasti][-1]
    start, end = _span(here)
    inside = [each for each in instructions if start <= _span(each)[0] and _span(each)[1] <= end]
    words, all_words = (ascii(list(_words(each)))[1:-1] for each in (inside, instructions))
    may_recur = (
        all_words.count(words) > 1 or "'map'" in words or _is_in_a_loop(code, instructions, here)
    )
    if len(_calls) > MAX_CALLS_KEPT:
        _calls.clear()
    call = _calls[id(code), frame.f_lasti] = _Call(code, words.encode(), may_recur)
    return call


def _is_in_a_loop(
    code: CodeType, instructions: list[dis.Instruction], here: dis.Instruction
) -> bool:
    """Whether any path leads from an instruction back to it, but for that of one `await`."""
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    after_await = {each.offset: each.argval for each in instructions if each.opname == "SEND"}
    exits: dict[int, list[int]] = {}
    for each, following in zip(instructions, [*instructions[1:], None], strict=True):
        exits[each.offset] = targets = [
            h.target for h in handlers if h.start <= each.offset < h.end
        ]
        if each.opcode in _JUMPS:
            targets.append(after_await.get(each.argval, each.argval))
        if following and not each.opname.startswith(_NEVER_TO_THE_NEXT):
            targets.append(following.offset)
    reached = [*exits.pop(here.offset)]
    for offset in reached:
        reached += exits.pop(offset, ())
    return here.offset in reached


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
