"""What the system catalogs say of a relation, for one role."""

import functools
from collections.abc import Sequence

import msgspec

from andon.db.ops import Op, Query
from andon.errors import DatabaseError
from andon.sight.sql import plpgsql
from andon.sight.sql.summary import SqlSummary, of_function
from andon.sight.sql.syntax import Tokens, lower, split, tokens
from andon.sight.sql.transaction import sql

STAMPS = ("columns", "policies", "triggers", "rules", "children")


class Column(msgspec.Struct):
    """Names in this module are quoted where SQL needs it, unless they are called `bare`."""

    name: str
    type: str
    category: str
    not_null: bool
    own_collation: bool
    readable: bool
    writable: bool
    labels: list[str] | None


class PolicyFunction(msgspec.Struct, frozen=True):
    name: str
    source: str
    language: str

    @property
    def personal(self) -> bool:
        """Its answer may depend on who calls it: it reads more than settings."""
        found = of_function(self.source, self.language)
        opaque = self.language in ("c", "internal") or found.not_understood
        return bool(opaque or found.reads_role or found.uses or found.calls)


class Policy(msgspec.Struct, frozen=True):
    """A row-level security policy, and whether it applies to the role."""

    name: str
    command: str = "all"
    permissive: bool = True
    using: str | None = None
    check: str | None = None
    applies: bool = True
    # For another role than the current one, the functions that it would call as that role.
    functions: tuple[PolicyFunction, ...] = ()

    def covers(self, command: str) -> bool:
        return self.applies and self.command in ("all", command)


class Trigger(msgspec.Struct):
    """A trigger that is switched on, with the source of its function."""

    name: str
    table: str
    # For the trigger of one partition, the rows that it holds.
    bounds: str | None
    timing: str
    commands: list[str]
    columns: list[str]
    definition: str
    function: str
    language: str
    source: str
    definer: bool
    bare_owner: str
    settings: list[str]
    transition_tables: list[str | None]

    @property
    def summary(self) -> SqlSummary:
        return of_function(self.source, self.language, plpgsql.SIGNATURE)

    @property
    def condition(self) -> Tokens:
        """Its WHEN."""
        head = split(lower(tokens(self.definition)), "execute")[0]
        return (*split(head, "when"), ("true",))[1]


class Rule(msgspec.Struct):
    name: str
    command: str
    definition: str


class Relation(msgspec.Struct, dict=True):
    """A table or view, with all that decides what one role can do to its rows."""

    oid: int
    name: str
    alias: str
    bare_schema: str
    bare_name: str
    kind: str
    temporary: bool
    bare_owner: str
    role: str
    bare_role: str
    secured: bool
    # Why row-level security does not bind the role: superuser, BYPASSRLS or owner.
    exemption: str | None
    schema_usable: bool
    granted: list[str]
    granted_whole: list[str]
    columns: list[Column]
    # The first column of the primary key.
    key: str | None
    checks: str | None
    policies: list[Policy]
    all_triggers: list[Trigger]
    # The rules that run instead of a command.
    all_rules: list[Rule]
    # The relation and its descendants.
    family: list[int]
    # The partition keys of the whole family, as printed.
    partitioning: str | None
    large: bool
    foreign: bool
    definition: str | None
    invoker: bool
    reads: dict[str, int] | None
    # Whether the role is in each of the other roles that policies name.
    groups: dict[int, bool] | None
    stamps: dict[str, str]

    @property
    def schema(self) -> str:
        return self.name.removesuffix("." + self.alias)

    @property
    def family_sql(self) -> str:
        return "'{" + ",".join(map(str, self.family)) + "}'::oid[]"

    @property
    def filtered(self) -> bool:
        return self.secured and not self.exemption

    @property
    def is_table(self) -> bool:
        return self.kind in "rp"

    @property
    def addressable(self) -> bool:
        """The role can read `ctid` and `xmax`."""
        return self.is_table and "select" in self.granted_whole and not self.foreign

    @property
    def triggers(self) -> list[Trigger]:
        """Those that can undo an UPDATE or DELETE. A row changes partitions by an INSERT."""
        return [
            each
            for each in self.all_triggers
            if each.commands != ["insert"] or (each.timing == "before" and self.kind == "p")
        ]

    @property
    def rules(self) -> list[Rule]:
        return [each for each in self.all_rules if each.command != "insert"]

    @functools.cached_property
    def column(self) -> dict[str, Column]:
        return {column.name: column for column in self.columns}


class Function(msgspec.Struct, dict=True):
    """A function or procedure of the user's, and whether the current role may call it."""

    oid: int
    # With its schema and the types of its arguments.
    name: str
    schema: str
    bare_schema: str
    bare_name: str
    procedure: bool
    definer: bool
    bare_owner: str
    settings: list[str]
    # `atomic` for a body that is stored parsed, and was printed for the search path `printed_for`.
    language: str
    printed_for: str
    signature: str
    source: str
    fewest_arguments: int
    most_arguments: int
    schema_usable: bool
    granted: bool
    stamp: str

    @property
    def executable(self) -> bool:
        return self.granted and self.schema_usable

    @property
    def summary(self) -> SqlSummary:
        return of_function(self.source, self.language, self.signature)

    @functools.cached_property
    def folded(self) -> str:
        return self.source.lower()

    def takes(self, arguments: int) -> bool:
        return self.fewest_arguments <= arguments <= self.most_arguments


class NamedTable(msgspec.Struct):
    oid: int
    bare_schema: str
    bare_name: str
    bare_columns: list[str]


class Privileges(msgspec.Struct):
    """What a role may do with a table. It is much cheaper to read than a `Relation`."""

    oid: int
    name: str
    schema: str
    kind: str
    schema_usable: bool
    granted: list[str]
    # If not, INSERT and UPDATE may have been granted on some columns only.
    all_columns: bool
    may_have_triggers: bool
    secured: bool
    filtered: bool
    # The sequences that the role may not use, by the bare name of the column that each fills.
    closed_sequences: dict[str, str] | None
    stamp: str


@functools.cache
def _relations_query() -> str:
    stamps = {name: sql(f"stamp_{name}", oid="c.oid", family="family.oids") for name in STAMPS}
    return sql("relations", **stamps)


def relations(oids: Sequence[int], role: str | None = None) -> Op[list[Relation]]:
    """As the current role, or as another. A relation that has just been dropped is left out."""
    rows = yield Query(_relations_query(), [list(oids), role or ""])
    return [msgspec.json.decode(row[0], type=Relation) for row in rows]


def relation(oid: int, role: str | None = None) -> Op[Relation]:
    for found in (yield from relations([oid], role)):
        return found
    raise DatabaseError("a table was dropped during the check", "42P01")


def functions(named: Sequence[str] = (), mentioning: Sequence[str] = ()) -> Op[list[Function]]:
    """The user's functions with one of these names, or one of these words in their source."""
    which = "functions_named" if named else "functions_mentioning"
    oids = [row[0] for row in (yield Query(sql(which), [list(named or mentioning)]))]
    # Usually there is none, and this query takes much longer to plan.
    rows = (yield Query(sql("functions"), [oids])) if oids else ()
    return [msgspec.json.decode(row[0], type=Function) for row in rows]


def tables_named(names: Sequence[str]) -> Op[list[NamedTable]]:
    rows = yield Query(sql("tables_named"), [list(names)])
    return [msgspec.json.decode(row[0], type=NamedTable) for row in rows]


def privileges(oids: Sequence[int], role: str) -> Op[list[Privileges]]:
    statement = sql("privileges", filtered=sql("filtered", oid="c.oid", role="$2::text::name"))
    rows = yield Query(statement, [list(oids), role])
    if len(rows) < len(set(oids)):
        raise DatabaseError("a table was dropped during the check", "42P01")
    return [msgspec.json.decode(row[0], type=Privileges) for row in rows]
