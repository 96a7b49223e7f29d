"""What a PL/pgSQL trigger or function does and under which conditions, without running it."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from andon.sight.sql import parser, summary
from andon.sight.sql.parser import NotUnderstood, Tree
from andon.sight.sql.summary import SqlSummary
from andon.sight.sql.syntax import Tokens, joined, lower, tokens, unquoted, unwrap

# A condition that nothing can evaluate.
UNKNOWN: Tokens = ("andon_unknown",)
# One that nothing can evaluate, and that depends on who the worker is.
UNKNOWN_OF_THE_ROLE = "andon_unknown_role"
SIGNATURE = "() RETURNS trigger"
LONGEST_VALUE = 500
LOOPS = ("loop", "while", "fori", "fors", "forc", "foreach_a", "dynfors")
# These only run SQL and set variables.
SIMPLE = {"execsql", "perform", "dynexecute", "call", "getdiag", "open", "fetch", "close"}
SIMPLE |= {"return_next", "return_query", "commit", "rollback"}
BODIES = ("body", "then_body", "else_body", "stmts", "else_stmts", "exceptions")
BRANCHES = ("elsif_list", "case_when_list")
_numbers = itertools.count()


@dataclass(frozen=True)
class FunctionAction:
    """A `return`, `raise`, `assign` or `run`, and the condition on OLD and NEW for it."""

    kind: str
    when: Tokens
    value: Tokens = ()
    column: str = ""
    # For `run`: the SQL, and whether a handler would catch its errors.
    sql: SqlSummary | None = None
    caught: bool = False
    # The part of `when` that its own IFs make, without the earlier ways out of the function.
    branch: Tokens = ()
    # The variables whose values are known there.
    variables: Mapping[str, Tokens] = dataclasses.field(default_factory=dict)


def unknown() -> Tokens:
    """Each has a name of its own, lest two different ones be taken for the same."""
    return (f"{UNKNOWN[0]}_{next(_numbers)}",)


def is_unknown(words: Tokens) -> bool:
    return any(word.startswith(UNKNOWN[0]) for word in words)


def actions(
    source: str, columns: Collection[str], assigned: Collection[str]
) -> list[FunctionAction]:
    """`assigned` are the columns that an earlier trigger may have set."""
    try:
        return _read(source, SIGNATURE, frozenset(columns), frozenset(assigned), frozenset())
    except (NotUnderstood, RecursionError) as error:
        return [FunctionAction("run", ("true",), sql=SqlSummary(not_understood=[str(error)]))]


def function_actions(
    source: str, signature: str, personal: Collection[str]
) -> list[FunctionAction]:
    """`personal` are the words whose values depend on who the worker is. Raises NotUnderstood."""
    try:
        return _read(source, signature, frozenset(), frozenset(), frozenset(personal))
    except RecursionError:
        raise NotUnderstood("code that is nested too deeply") from None


@functools.lru_cache(256)
def _read(
    source: str,
    signature: str,
    columns: frozenset[str],
    assigned: frozenset[str],
    personal: frozenset[str],
) -> list[FunctionAction]:
    return PlpgsqlReader(parser.plpgsql(source, signature), columns, assigned, personal).read()


def lets_through(value: Tokens, command: str) -> bool:
    """Whether a BEFORE trigger that returns this lets the write happen."""
    if value[:2] == ("coalesce", "("):
        rows = [word for word in value[2:-1] if word != ","]
        return "old" in rows if command == "delete" else rows[0] == "new"
    if value[:3] == ("case", "when", "tg_op") and len(value) == 10 and value[3] == "=":
        value = value[6:7] if value[4] == f"'{command.upper()}'" else value[8:9]
    return value == (("old",) if command == "delete" else ("new",))


def _unless(condition: Tokens) -> Tokens:
    return ("(", *condition, ")", "is", "not", "true")


class PlpgsqlReader:
    """Goes through a function's statements, with the condition that reaches each."""

    def __init__(
        self,
        function: Tree,
        columns: Collection[str],
        assigned: Collection[str],
        personal: Collection[str],
    ) -> None:
        self._is_trigger = "new_varno" in function
        # It gains the variables that are set from one of them.
        self._personal = set(personal)
        self._function = function
        self._datums = [parser.only(each)[1] for each in function["datums"]]
        self._columns = {unquoted(name): name for name in columns}
        rows = (function.get("new_varno"), function.get("old_varno"))
        self._variables = {
            datum["refname"]
            for number, datum in enumerate(self._datums)
            if "refname" in datum and number not in rows
        }
        # The variables whose present value is a known expression.
        self._values: dict[str, Tokens] = {}
        # The fields of NEW and OLD that no longer hold what the statement gave them.
        self._changed = {("new", name) for name in assigned}
        self._exits: list[Tokens] = []
        self._found: list[FunctionAction] = []
        self._caught = False
        self._loops: list[str | None] = []

    def read(self) -> list[FunctionAction]:
        if self._is_trigger and self._variables & {"new", "old"}:
            raise NotUnderstood("a variable that hides NEW or OLD")
        self._run(self._function["datums"], [])
        top = self._function["action"]["PLpgSQL_stmt_block"]
        # The tree does not say which block declares a variable, or when its default is taken.
        nested = any(key == "PLpgSQL_stmt_block" for key, _ in parser.walk(top.get("body")))
        for datum in self._datums:
            if "default_val" in datum and not nested:
                self._remember(datum, datum["default_val"])
        self._statements([self._function["action"]], [])
        return self._found

    def _statements(self, statements: Sequence[Tree], path: list[Tokens]) -> bool:
        """Whether they always end the function."""
        return any(self._statement(*parser.only(each), path) for each in statements)

    def _statement(self, kind: str, node: Tree, path: list[Tokens]) -> bool:
        kind = kind.removeprefix("PLpgSQL_stmt_")
        own = {key: value for key, value in node.items() if key not in (*BODIES, *BRANCHES)}
        self._run({f"PLpgSQL_stmt_{kind}": own} if kind != "raise" else own, path)
        if kind == "block":
            return self._block(node, path)
        if kind in ("if", "case"):
            return self._choice(node, path)
        if kind in LOOPS:
            self._loop(node, path)
        elif kind == "return" and "expr" in node:
            return self._exit("return", path, unwrap(self._words(node["expr"])))
        elif kind == "return" and not self._is_trigger:
            return self._exit("return", path)
        elif kind == "return" or (kind == "raise" and node["elog_level"] >= summary.ERROR_LEVEL):
            # The parser adds a bare RETURN where a function can run off its end, which is an error.
            return self._exit("raise", path)
        elif kind == "assert":
            self._exit("raise", [*path, ("not", "(", *self._condition(node["cond"]), ")")])
        elif kind == "assign":
            self._assign(self._datums[node.get("varno", 0)], node["expr"], path)
        elif kind == "exit" and node.get("label") not in (None, *self._loops):
            raise NotUnderstood("an EXIT from a block")
        elif kind in SIMPLE:
            for target in self._targets(own):
                self._assign(target, None, path)
            if kind in ("execsql", "perform"):
                self._note_personal(own, [*self._targets(own), {"refname": "found"}])
        elif kind not in ("raise", "exit"):
            raise NotUnderstood(f"a {kind.upper()} statement")
        return False

    def _block(self, node: Tree, path: list[Tokens]) -> bool:
        if "exceptions" not in node:
            return self._statements(node.get("body", ()), path)
        start, caught, self._caught = len(self._exits), self._caught, True
        ends = [self._branch(node.get("body", ()), path)]
        self._caught = caught
        # An error may keep the block from getting to any of its exits.
        no_error = unknown()
        self._exits[start:] = [joined("AND", [each, no_error]) for each in self._exits[start:]]
        for handler in node["exceptions"]["PLpgSQL_exception_block"]["exc_list"]:
            statements = handler["PLpgSQL_exception"].get("action", ())
            ends.append(self._branch(statements, [*path, _unless(no_error), unknown()]))
        return all(ends)

    def _choice(self, node: Tree, path: list[Tokens]) -> bool:
        if "t_expr" in node:
            # The parser has turned each WHEN into a test of a variable of its own.
            subject = self._datums[node["t_varno"]]["refname"]
            self._values[subject] = ("(", *self._known(self._words(node["t_expr"])), ")")
        branches = [(node["cond"], node.get("then_body", ()))] if "cond" in node else []
        for _, each in map(parser.only, (each for key in BRANCHES for each in node.get(key, ()))):
            branches.append((each.get("cond") or each["expr"], each.get("stmts", ())))
        conditions = [self._condition(condition) for condition, _ in branches]
        ends = []
        for condition, (tree, statements) in zip(conditions, branches, strict=True):
            if tree is not node.get("cond"):
                self._run(tree, path)
            ends.append(self._branch(statements, [*path, condition]))
            path = [*path, _unless(condition)]
        if "cond" not in node and not node.get("have_else"):
            return self._exit("raise", path) and all(ends)
        return self._branch(node.get("else_body") or node.get("else_stmts", ()), path) and all(ends)

    def _loop(self, node: Tree, path: list[Tokens]) -> None:
        # A later round sees what an earlier one set.
        for target in self._targets(node):
            self._forget(target)
        inside = [*path, unknown()]
        for target in self._targets({"var": node.get("var")}):
            self._assign(target, None, inside)
        self._loops.append(node.get("label"))
        self._branch(node.get("body", ()), inside)
        self._loops.pop()

    def _branch(self, statements: Sequence[Tree], path: list[Tokens]) -> bool:
        """Statements that may not run, so that what they set is unknown afterwards."""
        before = dict(self._values)
        ends = self._statements(statements, path)
        self._values = {k: value for k, value in before.items() if self._values.get(k) == value}
        return ends

    def _add(self, kind: str, path: list[Tokens], value: Tokens = (), column: str = "") -> None:
        branch = joined("AND", path)
        self._found.append(FunctionAction(kind, self._when(path), value, column, branch=branch))

    def _note_personal(self, statement: Tree, targets: Sequence[Tree]) -> None:
        """What a query finds by the worker's identity depends on it. What a write did does not."""
        if not self._personal:
            return
        found = [node["query"] for key, node in parser.walk(statement) if key == "PLpgSQL_expr"]
        uses = summary.of_plpgsql(statement, self._function).uses
        names = {each.get("refname", "") for each in targets}
        names |= {each["name"] for row in targets for each in row.get("fields", ())}
        reads = all(each.command == "select" for each in uses)
        if reads and self._personal & {*lower(tokens(" ".join(found)))}:
            self._personal |= names
        else:
            self._personal -= names

    def _when(self, path: list[Tokens]) -> Tokens:
        return joined("AND", [*path, *map(_unless, self._exits)])

    def _run(self, part: object, path: list[Tokens]) -> None:
        found = summary.of_plpgsql(part, self._function)
        if found.uses or found.calls or found.not_understood or found.settings_needed:
            personal = dict.fromkeys(self._personal & self._variables, (UNKNOWN_OF_THE_ROLE,))
            when, known = self._when(path), personal | self._values
            action = FunctionAction("run", when, sql=found, caught=self._caught, variables=known)
            self._found.append(action)

    def _exit(self, kind: str, path: list[Tokens], value: Tokens = ()) -> bool:
        if kind == "raise" and self._caught:
            return False
        self._add(kind, path, value)
        self._exits.append(joined("AND", path))
        return True

    def _targets(self, part: object) -> Iterator[Tree]:
        """The variables and fields that some statements set."""
        for key, node in parser.walk(part):
            if key in ("varno", "dno") or (key == "target" and isinstance(node, int)):
                yield self._datums[node]
            elif key == "is_call":
                # A procedure may set any of its arguments.
                yield from (each for each in self._datums if each.get("refname") != "old")

    def _field(self, datum: Tree) -> tuple[str, str] | None:
        """For NEW, OLD or a field of one: which of the two, and the column."""
        row = self._datums[datum["recparentno"]] if "recparentno" in datum else datum
        if row.get("refname") not in ("new", "old"):
            return None
        name: str = datum.get("fieldname", "")
        return row["refname"], self._columns.get(name, name)

    def _forget(self, datum: Tree) -> None:
        self._values.pop(datum.get("refname", ""), None)
        if field := self._field(datum):
            self._changed.add(field)

    def _assign(self, datum: Tree, value: Tree | None, path: list[Tokens]) -> None:
        field = self._field(datum)
        if field and field[0] == "new":
            self._add("assign", path, unwrap(self._words(value)) if value else UNKNOWN, field[1])
        if value and not field:
            self._remember(datum, value)
        else:
            self._forget(datum)

    def _remember(self, datum: Tree, value: Tree) -> None:
        kind = datum.get("datatype", {}).get("PLpgSQL_type", {}).get("typname", "%")
        words = self._known(self._words(value))
        self._note_personal(value, [datum])
        self._forget(datum)
        alone = sum(each.get("refname") == datum.get("refname") for each in self._datums) == 1
        # An array may have had just one element set.
        if alone and not {"%", "["} & set(kind) and len(words) < LONGEST_VALUE:
            self._values[datum["refname"]] = ("(", "(", *words, ")", "::", *tokens(kind), ")")

    def _words(self, node: Tree) -> Tokens:
        return _as_the_catalog_spells(lower(tokens(parser.value_of(node))), self._columns)

    def _condition(self, node: Tree) -> Tokens:
        try:
            return parser.bracketed(self._words(node), self._known)
        except NotUnderstood:
            return unknown()

    def _known(self, words: Tokens) -> Tokens:
        """With its variables' values put in. It is unknown if one of them is."""
        result: list[str] = []
        for at, word in enumerate(words):
            name, dotted = unquoted(word), words[at + 1 : at + 2] == (".",)
            if at and words[at - 1] in (".", "::"):
                result.append(word)
                continue
            if {(word, words[at + 2] if dotted else ""), (word, "")} & self._changed:
                return unknown()
            if name not in self._variables or words[at + 1 : at + 2] == ("(",):
                result.append(word)
            elif dotted or name not in self._values or is_unknown(self._values[name]):
                return (UNKNOWN_OF_THE_ROLE,) if self._personal & {*words} else unknown()
            else:
                result += self._values[name]
        return tuple(result)


def _as_the_catalog_spells(words: Tokens, columns: Mapping[str, str]) -> Tokens:
    """So that `NEW."status"` is the same as `NEW.status`."""
    words = tuple(word[1:-1] if word in ('"new"', '"old"') else word for word in words)
    return tuple(
        columns.get(unquoted(word), word)
        if words[at - 2 : at] in (("new", "."), ("old", "."))
        else word
        for at, word in enumerate(words)
    )
