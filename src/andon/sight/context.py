"""What the checks share: what the user declared, what was found so far, and what is remembered."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from andon.db.ops import Op
from andon.sight import fixes
from andon.sight.call_graph import Caller, CallFollower
from andon.sight.sql import catalog
from andon.sight.sql.catalog import Privileges, Relation
from andon.sight.sql.syntax import Tokens, live, portable, split, tokens
from andon.sight.sql.transaction import CheckTransaction
from andon.sight.verdict import State, Verdict


@dataclass(frozen=True)
class WatchOptions:
    """The options of a `Watch`, checked. See there for their meaning."""

    table: str
    due: str | None = None
    only: str | None = None
    writes: tuple[str, ...] | None = None
    claim: str | None = None
    via: tuple[str, ...] | None = None
    statuses: tuple[str, ...] | None = None
    canary: str | None = None
    database: str | None = None
    trial: bool = False
    patience: float = 1.0
    unclaimed_after: float | None = None
    timeout: float = 2.0
    # Commands that a known queue runs on its table beside the claim and the completion.
    also: tuple[str, ...] = ()
    # The audit found this view by itself, so rows that its filter leaves out are no fault.
    trusts_view: bool = False
    # The table was named as `ONLY jobs`.
    without_children: bool = False
    # An audit runs outside the worker, as a role that the user chose, and may check only once.
    auditing: bool = False
    after_empty_poll: bool = False

    @property
    def names_schema(self) -> bool:
        """If not, the search path decides which table is meant."""
        return len(split(tokens(self.table), ".")) > 1

    @property
    def wanted(self) -> str:
        """The rows that this worker should get."""
        return " AND ".join(f"({each})" for each in (self.due, self.only) if each) or "true"

    @property
    def wanted_now(self) -> str:
        return live(self.wanted)


class ConnectionFacts(NamedTuple):
    """The role, server and transaction of the connection being checked."""

    role: str
    login: str
    database: str
    standby: bool
    read_only: bool
    isolation: str
    began: str
    age: float
    version: int
    search_path: str
    schemas: str
    replication_role: str
    standard_strings: bool


@dataclass
class HiddenRowCount:
    """The last count of hidden rows that was slow enough not to be repeated at once."""

    subject: object
    next_at: float
    verdict: Verdict | None
    from_page: int
    hidden_there: float | None


@dataclass
class CheckHistory:
    """What one check leaves for the next."""

    transaction: str | None = None
    ends_transactions: bool = False
    last_count: HiddenRowCount | None = None
    held_since: dict[str, float] = field(default_factory=dict)
    waiting: frozenset[str] = frozenset()
    waiting_since: float = 0.0
    partitions: dict[int, "CheckHistory"] = field(default_factory=dict)


class OtherWrite(NamedTuple):
    """A write that the claim needs, other than the claim and completion themselves."""

    oid: int
    command: str
    # The columns that it sets, if they are known.
    columns: frozenset[str]
    caller: Caller


@dataclass
class CheckContext:
    """The state that all parts of one full check share."""

    transaction: CheckTransaction
    options: WatchOptions
    history: CheckHistory
    environment: ConnectionFacts
    relation: Relation
    follower: CallFollower
    # `options.wanted` as PostgreSQL prints it, if it can.
    wanted: Tokens | None = None
    # The condition under which a library makes a due job wait, as for another job to end.
    held_back: str = ""
    # Settings for the search for due rows.
    planner_settings: tuple[str, ...] = ()
    # What this check has read of other tables, by oid and role.
    known_privileges: dict[tuple[int, str], Privileges] = field(default_factory=dict)
    known_relations: dict[tuple[int, str], Relation] = field(default_factory=dict)
    # The views whose functions are being followed.
    open_views: frozenset[int] = frozenset()
    # Those that may fire triggers. They are read last, since a trigger can add to them.
    other_writes: list[OtherWrite] = field(default_factory=list)

    @property
    def target(self) -> str:
        return ("ONLY " if self.options.without_children else "") + self.relation.name

    @property
    def writes(self) -> tuple[str, ...]:
        return ("update",) if self.options.writes is None else self.options.writes

    @property
    def commands(self) -> tuple[str, ...]:
        """Every command by which the worker changes the table."""
        return self.writes + self.options.also

    @property
    def due_now(self) -> str:
        """The rows that a claim should get at this moment."""
        wanted = self.options.wanted_now
        return f"{wanted} AND NOT ({self.held_back})" if self.held_back else wanted

    @property
    def audits_by_set_role(self) -> bool:
        """If so, SESSION_USER is the auditor's login and not the worker's."""
        return self.options.auditing and self.environment.role != self.environment.login

    @property
    def caller(self) -> Caller:
        return Caller(self.environment.role, self.environment.search_path)

    def privileges(self, oids: Sequence[int], role: str) -> Op[dict[int, Privileges]]:
        if new := [oid for oid in oids if (oid, role) not in self.known_privileges]:
            for each in (yield from catalog.privileges(new, role)):
                self.known_privileges[each.oid, role] = each
        return {oid: self.known_privileges[oid, role] for oid in oids}

    def other_relation(self, oid: int, role: str) -> Op[Relation]:
        if (oid, role) not in self.known_relations:
            self.known_relations[oid, role] = yield from catalog.relation(oid, role)
        return self.known_relations[oid, role]

    def verdict(self, state: State, cause: str = "", fix: str = "") -> Verdict:
        # What a view's owner gains, or a trigger stops asking, reaches every user of this role too.
        if self.environment.role in fixes.SHARED_ROLES and fixes.gives_access(fix):
            fix = fixes.wrong_key(self.environment.role)
        fix = portable(fix, standard_strings=self.environment.standard_strings)
        return Verdict(state, cause, fix, self.relation.name, self.environment.role)

    def blind(self, cause: str, fix: str) -> Verdict:
        return self.verdict(State.BLIND, cause, fix)

    def unproven(self, cause: str, fix: str) -> Verdict:
        return self.verdict(State.UNPROVEN, cause, fix)
