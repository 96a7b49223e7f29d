"""Reading a PL/pgSQL trigger, without running it, for the ways in which it can undo a write."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from andon.sight.syntax import Tokens, joined, lower, tokens, top_level, unwrap

# A condition that nothing can evaluate.
UNKNOWN: Tokens = ("andon_unknown",)
QUIET_LEVELS = ("debug", "log", "info", "notice", "warning")


@dataclass(frozen=True)
class Event:
    """`return`, `raise` or `assign`, with the condition on OLD and NEW under which it happens."""

    kind: str
    when: Tokens
    value: Tokens = ()
    column: str = ""


@dataclass
class _Branch:
    """An open IF, CASE, loop or block."""

    conditions: list[Tokens] = field(default_factory=list)
    subject: Tokens = ()
    handler: bool = False

    def entered(self) -> list[Tokens]:
        *passed, current = self.conditions or [("true",)]
        return [*map(_unless, passed), current]


def _unless(condition: Tokens) -> Tokens:
    return ("(", *condition, ")", "is", "not", "true")


def _statements(words: Tokens) -> Iterator[Tokens]:
    start = 0
    for index, word in enumerate((*words, ";")):
        if word == ";":
            yield words[start:index]
            start = index + 1


def _until(words: Tokens, keyword: str) -> tuple[Tokens, Tokens]:
    index = next((index for index, word in top_level(words) if word == keyword), len(words))
    return words[:index], words[index + 1 :]


def _enter(words: Tokens, stack: list[_Branch]) -> Tokens:
    """Follow the control words that lead a statement, and return what is left of it."""
    while words:
        word, rest = words[0], words[1:]
        if word == "<<":
            words = rest[2:]
        elif word == "begin":
            stack.append(_Branch())
            words = rest
        elif word == "if":
            stack.append(_Branch())
            words = ("elsif", *rest)
        elif word == "case":
            subject, words = _until(rest, "when")
            stack.append(_Branch(subject=subject))
            words = ("when", *words)
        elif word in ("elsif", "elseif", "when"):
            condition, words = _until(rest, "then")
            if subject := stack[-1].subject:
                condition = ("(", *subject, ")", "in", "(", *condition, ")")
            stack[-1].conditions.append(UNKNOWN if stack[-1].handler else condition)
        elif word == "else":
            stack[-1].conditions.append(("true",))
            words = rest
        elif word in ("loop", "while", "for", "foreach"):
            stack.append(_Branch([UNKNOWN]))
            words = _until(words, "loop")[1]
        elif word == "exception":
            stack[-1].handler = True
            words = rest
        elif word == "end":
            stack.pop()
            return ()
        else:
            break
    return words


def _actions(words: Tokens) -> Iterator[tuple[str, Tokens, str]]:
    if words[0] == "return":
        yield "return", unwrap(words[1:]), ""
    elif words[0] == "raise" and words[1:2] and words[1] not in QUIET_LEVELS:
        yield "raise", (), ""
    elif words[:2] == ("new", "."):
        yield "assign", unwrap(words[4:]), words[2]
    elif words[0] == "new":
        yield "assign", unwrap(words[2:]), ""
    elif "into" in words and words[0] != "insert":
        targets = _until(words[words.index("into") :], "from")[0]
        for index, word in enumerate(targets):
            if word == "new":
                dotted = targets[index + 1 : index + 2] == (".",)
                yield "assign", UNKNOWN, targets[index + 2] if dotted else ""


def events(source: str) -> list[Event]:
    words = lower(tokens(source))
    if "begin" not in words:
        return [Event("return", UNKNOWN, UNKNOWN)]
    declarations = _statements(words[: words.index("begin")])
    variables = {each[each[0] == "declare"] for each in declarations if len(each) > 1}
    statements = list(_statements(words[words.index("begin") :]))
    catches = any(each[:1] == ("exception",) for each in statements)
    stack: list[_Branch] = []
    found: list[Event] = []
    exits: list[Tokens] = []
    declaring = False
    for statement in statements:
        declaring = (declaring or "declare" in statement) and "begin" not in statement
        statement = _enter(statement, stack)
        if declaring:
            variables.update(statement[:2])
        for kind, value, column in _actions(statement) if statement else ():
            if kind == "raise" and catches:
                continue
            path = [each for branch in stack for each in branch.entered() if each != ("true",)]
            here = joined("AND", [_known(each, variables) for each in path])
            # A handler runs because the statements before it did not get to return.
            earlier = [] if any(branch.handler for branch in stack) else exits
            found.append(Event(kind, joined("AND", [here, *map(_unless, earlier)]), value, column))
            if kind != "assign":
                exits.append(here)
            elif column:
                variables.add(f"new.{column}")
    return found


def _known(condition: Tokens, variables: Collection[str]) -> Tokens:
    """A condition on a variable, or on what the trigger itself has set, is beyond us."""
    for index, word in enumerate(condition):
        if index and condition[index - 1] == ".":
            word = "".join(condition[index - 2 : index + 1])
        if word in variables:
            # Each gets a name of its own, lest two different ones be taken for the same.
            return (f"{UNKNOWN[0]}_{abs(hash(condition))}",)
    return condition
