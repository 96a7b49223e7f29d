"""Following SQL through the functions that it calls, to each table and the role that uses it."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from andon.db.ops import Op
from andon.sight.sql import catalog
from andon.sight.sql.catalog import Function, NamedTable, Relation, Trigger
from andon.sight.sql.summary import DYNAMIC, FunctionCall, SqlSummary, TableUse
from andon.sight.sql.syntax import split, text, tokens, unquoted

Named = TypeVar("Named", Function, NamedTable)

MOST_FUNCTIONS = 200
# pgmq builds all its SQL at run time, on the table of the queue that its first argument names.
PGMQ_COMMANDS = {"read": "update", "set": "update", "send": "insert"}
PGMQ_COMMANDS |= dict.fromkeys(("pop", "delete", "archive"), "delete")


@dataclass(frozen=True)
class Caller:
    """A caller is the role that some SQL runs as, with what decides the meaning of its names."""

    role: str
    search_path: str
    # The function that made it so, if any, and whether the role is that function's owner.
    function: str = ""
    definer: bool = False
    changes_settings: bool = False
    # With row_security off, a statement that a policy would filter fails.
    row_security: bool = True

    def entering(self, name: str, owner: str | None, settings: Sequence[str]) -> "Caller":
        """Inside a function, which has an `owner` if it is SECURITY DEFINER."""
        own = dict(each.split("=", 1) for each in settings)
        owner = own.get("role", owner)
        row_security = own.get("row_security", "on" if self.row_security else "off")
        return Caller(
            owner or self.role,
            own.get("search_path", self.search_path),
            name if owner or not self.function else self.function,
            self.definer or bool(owner),
            self.changes_settings or any("." in each for each in own),
            row_security.lower() in ("on", "true", "yes", "1"),
        )

    def in_trigger(self, trigger: Trigger) -> "Caller":
        owner = trigger.bare_owner if trigger.definer else None
        return self.entering(trigger.function, owner, trigger.settings)

    def meaning(self, schema: str, candidates: Sequence[Named]) -> list[Named]:
        """Those of several objects of one name that it may mean here, the likeliest first."""
        listed: list[str] = [unquoted(text(each)) for each in split(tokens(self.search_path), ",")]
        listed = ["pg_catalog", *(self.role if each == "$user" else each for each in listed)]
        order: list[str] = [schema] if schema else list(dict.fromkeys(listed))
        return [each for name in order for each in candidates if each.bare_schema == name]


class TableAccess(NamedTuple):
    # None if the table's name is made at run time.
    oid: int | None
    use: TableUse
    caller: Caller


@dataclass
class CallGraph:
    """A call graph holds all that some SQL does, itself and through functions at any depth."""

    accesses: list[TableAccess] = field(default_factory=list)
    # For each call, the overloads that it may mean and the role that makes it.
    calls: list[tuple[list[Function], str]] = field(default_factory=list)
    not_understood: list[str] = field(default_factory=list)
    summaries: list[SqlSummary] = field(default_factory=list)
    # Each function that runs, with the caller that its body runs as.
    bodies: list[tuple[Function, Caller]] = field(default_factory=list)

    @property
    def functions(self) -> list[Function]:
        return [function for overloads, _ in self.calls for function in overloads]

    @property
    def settings_read(self) -> set[str]:
        return {name for each in self.summaries for name in each.settings_read}

    @property
    def reads_role(self) -> bool:
        return any(each.reads_role for each in self.summaries)

    @property
    def personal(self) -> bool:
        """What it does may depend on who runs it."""
        return self.reads_role or bool(self.settings_read)

    def writes_to(self, oids: Collection[int]) -> list[TableAccess]:
        changes = (each for each in self.accesses if each.use.command in ("update", "delete"))
        return [each for each in changes if each.oid in oids]


class CallFollower:
    """The follower builds call graphs, and remembers what it has looked up in the catalog."""

    def __init__(self, every_function: Sequence[Function] | None = None) -> None:
        """An audit of many tables reads `every_function` once for all."""
        self._all = every_function
        self._functions: dict[str, list[Function]] = {}
        self._tables: dict[str, list[NamedTable]] = {}

    def mentioning(self, words: Collection[str]) -> Op[list[Function]]:
        """The functions with one of these words in their source, which are worth parsing."""
        words = [word.lower() for word in words]
        if self._all is None:
            return (yield from catalog.functions(mentioning=words))
        return [each for each in self._all if any(word in each.folded for word in words)]

    def functions(self, names: Iterable[str]) -> Op[dict[str, list[Function]]]:
        if new := {name for name in names if name not in self._functions}:
            found = yield from catalog.functions(named=list(new))
            self._functions |= {name: [f for f in found if f.bare_name == name] for name in new}
        return self._functions

    def tables(self, names: Iterable[str]) -> Op[dict[str, list[NamedTable]]]:
        if new := {name for name in names if name not in self._tables}:
            found = yield from catalog.tables_named(list(new))
            self._tables |= {name: [t for t in found if t.bare_name == name] for name in new}
        return self._tables

    def follow_function(self, function: Function, caller: Caller, queue: Relation) -> Op[CallGraph]:
        inside = _inside(function, caller)
        if uses := pgmq_uses(
            FunctionCall(function.bare_schema, function.bare_name, (None,)), queue
        ):
            return (yield from self.follow(SqlSummary(uses), inside, queue, function.name))
        graph = yield from self.follow(function.summary, inside, queue, f"function {function.name}")
        graph.bodies.insert(0, (function, inside))
        return graph

    def follow_trigger(
        self, trigger: Trigger, sql: SqlSummary, caller: Caller, queue: Relation
    ) -> Op[CallGraph]:
        """`sql` is all or part of the trigger's function, and `caller` is the one inside it."""
        own = [name for name in trigger.transition_tables if name]
        return self.follow(sql, caller, queue, f"function {trigger.function}", own)

    def follow(
        self,
        sql: SqlSummary,
        caller: Caller,
        queue: Relation,
        source: str,
        own: Collection[str] = (),
    ) -> Op[CallGraph]:
        """`source` says whose SQL it is. `own` are names that are no tables in it."""
        graph, seen = CallGraph(), set()
        pending = [(sql, caller, source)]
        for sql, caller, source in pending:
            graph.summaries.append(sql)
            graph.not_understood += [f"{source} has {each}" for each in sql.not_understood[:1]]
            uses = [each for each in sql.uses if each.schema or each.name not in own]
            functions = yield from self.functions(each.name for each in sql.calls)
            for call in sql.calls:
                if known := pgmq_uses(call, queue):
                    uses += known
                    continue
                overloads = caller.meaning(call.schema, functions[call.name])
                overloads = [each for each in overloads if each.takes(len(call.arguments))]
                graph.calls += [(overloads, caller.role)] if overloads else []
                if not overloads and call.schema not in ("", "pg_catalog", "information_schema"):
                    missing = f"{source} calls {call.schema}.{call.name}, which was not found"
                    graph.not_understood.append(missing)
                for function in overloads:
                    inside = _inside(function, caller)
                    if (function.oid, inside) not in seen:
                        seen.add((function.oid, inside))
                        graph.bodies.append((function, inside))
                        pending.append((function.summary, inside, f"function {function.name}"))
            tables = yield from self.tables(each.name for each in uses)
            for use in uses:
                if DYNAMIC in use.name + use.schema:
                    graph.accesses.append(TableAccess(None, use, caller))
                elif found := caller.meaning(use.schema, tables[use.name]):
                    graph.accesses.append(TableAccess(found[0].oid, use, caller))
                else:
                    graph.not_understood.append(f"{source} uses {use.name}, which was not found")
            if len(pending) > MOST_FUNCTIONS:
                graph.not_understood.append(f"{source} leads to over {MOST_FUNCTIONS} functions")
                break
        # A setting that any of them makes lasts until the transaction ends.
        if any(each.changes_settings for each in graph.summaries):
            graph.accesses = [
                TableAccess(oid, use, dataclasses.replace(who, changes_settings=True))
                for oid, use, who in graph.accesses
            ]
        return graph


def _inside(function: Function, caller: Caller) -> Caller:
    owner = function.bare_owner if function.definer else None
    # PostgreSQL prints a parsed body with names that suit the present path, not the function's.
    parsed = function.language == "atomic"
    inside = caller.entering(function.name, owner, function.settings)
    return dataclasses.replace(inside, search_path=function.printed_for) if parsed else inside


def pgmq_uses(call: FunctionCall, queue: Relation) -> list[TableUse]:
    """A call that does not spell out its queue's name is taken to mean the one being checked."""
    command = PGMQ_COMMANDS.get(call.name.partition("_")[0])
    if call.schema != "pgmq" or not command or not call.arguments:
        return []
    checked = queue.bare_name.removeprefix("q_") if queue.bare_schema == "pgmq" else DYNAMIC
    name = (call.arguments[0] or checked).lower()
    uses = [TableUse("pgmq", f"q_{name}", each) for each in ("select", command)]
    archived = [TableUse("pgmq", f"a_{name}", each) for each in ("select", "insert")]
    return uses + archived if call.name == "archive" else uses
