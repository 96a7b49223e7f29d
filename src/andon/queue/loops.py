"""The loops around a call, as its function's bytecode shows them."""

import dis
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import CodeType

_JUMPS = frozenset(dis.hasjrel)
_NEVER_TO_THE_NEXT = (
    "JUMP_FORWARD",
    "JUMP_BACKWARD",
    "RETURN_VALUE",
    "RETURN_CONST",
    "RAISE",
    "RERAISE",
)
_FOR = ("FOR_ITER", "GET_ANEXT")
_STORES = ("STORE_FAST", "STORE_DEREF")


class Loops:
    """Follows the paths that lead to each instruction of one function."""

    def __init__(self, code: CodeType, instructions: list[dis.Instruction]) -> None:
        self._instructions = instructions
        self._enumerates = "enumerate" in code.co_names
        # By offset, the instructions that can run just before that one.
        self._entrances: defaultdict[int, list[int]] = defaultdict(list)
        handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        # An `await` jumps back to its SEND until it is done, which is no loop of the user's.
        after_await = {each.offset: each.argval for each in instructions if each.opname == "SEND"}
        for each, following in zip(instructions, [*instructions[1:], None], strict=True):
            exits = [h.target for h in handlers if h.start <= each.offset < h.end]
            if each.opcode in _JUMPS:
                exits.append(after_await.get(each.argval, each.argval))
            if following and not each.opname.startswith(_NEVER_TO_THE_NEXT):
                exits.append(following.offset)
            for offset in exits:
                self._entrances[offset].append(each.offset)

    def contain(self, offset: int) -> bool:
        """Whether an instruction is inside a loop of any kind."""
        return offset in self._leading_to(offset)

    def item_variables(self, offset: int, named: list[object]) -> Iterator[str]:
        """The variable that holds the item, for each `for` loop that a call works for.

        A call works for a loop if it has `named` anything that the loop assigns. Of several
        variables, the item is the first. The count of an `enumerate` is neither.
        """
        instructions = [each for each in self._instructions if each.opname != "EXTENDED_ARG"]
        for place, head in enumerate(instructions):
            if head.opname not in _FOR or not (targets := _targets(instructions[place:])):
                continue
            body = self._leading_to(head.offset, avoiding=instructions[place - 1].offset)
            assigned = list(_stored(each for each in instructions if each.offset in body))
            count = targets.pop(0) if self._enumerates and len(targets) > 1 else None
            works_for_it = offset in body and any(n in named and n != count for n in assigned)
            # If the loop's body assigns the variable too, it may no longer hold the item.
            if works_for_it and assigned.count(targets[0]) == 1:
                yield targets[0]

    def _leading_to(self, offset: int, avoiding: int | None = None) -> set[int]:
        found: set[int] = set()
        waiting = [offset]
        while waiting:
            new = set(self._entrances[waiting.pop()]) - found - {avoiding}
            found |= new
            waiting += new
        return found


def _targets(from_the_head: list[dis.Instruction]) -> list[str]:
    """The variables between `for` and `in`."""
    rest = itertools.dropwhile(lambda each: not each.opname.startswith("STORE_"), from_the_head)
    stores = itertools.takewhile(lambda each: each.opname.startswith((*_STORES, "UNPACK_")), rest)
    return list(_stored(stores))


def _stored(instructions: Iterable[dis.Instruction]) -> Iterator[str]:
    for each in instructions:
        if each.opname.startswith(_STORES):
            # Since Python 3.13, a store may share its instruction with another, or with a load.
            names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
            yield from names[: each.opname.count("STORE")]
