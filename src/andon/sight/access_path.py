"""The way from what a worker names down to the table: through views, and claim functions."""

from collections.abc import Mapping
from dataclasses import dataclass

from andon.db.ops import Op
from andon.sight.call_graph import Caller
from andon.sight.sql import catalog, parser
from andon.sight.sql.catalog import Relation
from andon.sight.sql.solver import RowCondition
from andon.sight.sql.summary import ASKS_OF_THE_ROLE
from andon.sight.sql.syntax import (
    ROW,
    Tokens,
    as_role,
    columns_of,
    on_row,
    quoted,
    split,
    substitute,
    tokens,
    unquoted,
)

# The clauses of a view that is only a filter on one relation.
SIMPLE = {"targetList", "fromClause", "whereClause", "sortClause", "limitOption", "op"}


@dataclass(frozen=True)
class Layer:
    """One view or table of the path, as seen by the role whose privileges apply to it."""

    relation: Relation
    # The name that each of its columns has at the top, where the worker's conditions apply.
    exposed: Mapping[str, str]
    # Who CURRENT_USER is, and why another role's privileges apply, if they do.
    caller: str
    reason: str = ""
    function: Caller | None = None
    without_children: bool = False
    # A view's own WHERE.
    where: Tokens = ()

    @property
    def who(self) -> str:
        """The role, as the subject of a cause."""
        return f'role "{self.relation.bare_role}"' + (f", {self.reason}," if self.reason else "")

    def lift(self, words: Tokens, row: str = ROW) -> Tokens:
        """Give a condition's columns the names that they have at the top."""
        names = {
            name: (row, ".", self.exposed.get(name) or quoted(f"{self.relation.oid} {name}"))
            for name in columns_of(words, row) & self.relation.column.keys()
        }
        return substitute(words, names, row)

    def read(self, printed: str) -> Tokens:
        return self.lift(on_row(tokens(printed), self.relation.alias, self.relation.column))

    def condition(self, words: Tokens, *, as_caller: bool = False) -> RowCondition:
        """`as_caller` is for triggers, which never run as the owner of a view."""
        function = self.function
        if not (function and (function.definer or function.changes_settings)):
            if self.reason and not as_caller:
                return RowCondition(words, lambda part: "FROM" in part and "SELECT" in part)
            return RowCondition(words)
        if function.changes_settings:
            return RowCondition(words, lambda _: True)
        personal = {f.name for each in self.relation.policies for f in each.functions if f.personal}
        return RowCondition(
            as_role(words, self.caller),
            lambda part: any(
                word.lower() == "select" or word in personal or ASKS_OF_THE_ROLE.fullmatch(word)
                for word in part
            ),
        )


def descend(top: Layer) -> Op[list[Layer]]:
    """From the top down. The last is no table if a view is more than a filter on one relation."""
    view = top.relation
    try:
        select = parser.statements(view.definition)[0]["SelectStmt"] if view.definition else {}
    except parser.NotUnderstood:
        return [top]
    source, *others = select.get("fromClause") or [{}]
    oids = [
        oid
        for name, oid in (view.reads or {}).items()
        if [unquoted(each) for each in tokens(name)[::2]] == _dotted(source.get("RangeVar", {}))
    ]
    if others or not oids or select.keys() - SIMPLE:
        return [top]
    table = source["RangeVar"]
    base = yield from catalog.relation(oids[0], top.caller if view.invoker else view.bare_owner)
    bare = {unquoted(name): name for name in base.column}
    exposed = {}
    for target, column in zip(select.get("targetList", ()), view.columns, strict=True):
        fields = target["ResTarget"]["val"].get("ColumnRef", {}).get("fields")
        if fields and (name := bare.get(parser.names(fields)[-1])) and column.name in top.exposed:
            exposed[name] = top.exposed[column.name]
    # A tree cannot be turned back into SQL, so the filter is cut from the printed text.
    head, *where = split(split(tokens(view.definition or "")[:-1], "order")[0], "where")
    without_children = not table.get("inh")
    reason = f"the owner of view {view.name}" if base.bare_role != top.caller else ""
    below = Layer(base, exposed, top.caller, reason, top.function, without_children)
    filters = below.lift(on_row(where[0], head[-1], base.column)) if where else ()
    this = Layer(view, top.exposed, top.caller, top.reason, top.function, where=filters)
    return [this, *(yield from descend(below))]


def _dotted(table: parser.Tree) -> list[str]:
    return [table[key] for key in ("schemaname", "relname") if key in table]


def start(relation: Relation, function: Caller | None = None, *, only: bool = False) -> Layer:
    same = {name: name for name in relation.column}
    reason = f"the owner of function {function.function}" if function and function.definer else ""
    return Layer(relation, same, relation.bare_role, reason, function, only)
