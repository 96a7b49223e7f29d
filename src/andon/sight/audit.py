"""Checking one table or all of them from outside the worker, as its role."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from andon.db.ops import Op
from andon.errors import DatabaseError, Unreachable, UsageError
from andon.sight import discovery, fixes, presets
from andon.sight.call_graph import Caller, CallFollower
from andon.sight.checks import claim_functions
from andon.sight.context import CheckHistory, ConnectionFacts, WatchOptions
from andon.sight.full_check import FullCheck
from andon.sight.sql import catalog
from andon.sight.sql.borrowed import BlockingCheckConnection, CheckConnection
from andon.sight.sql.catalog import Relation
from andon.sight.sql.syntax import literal, quoted, tokens, unquoted
from andon.sight.sql.transaction import DENIED, CheckTransaction, sql
from andon.sight.verdict import State, Verdict
from andon.sight.watch import limits

EVERY_TABLE = "*"


class TableFinding(NamedTuple):
    verdict: Verdict
    relation: Relation | None


class AuditReport(NamedTuple):
    findings: list[TableFinding]
    # Tables that are no business of the role's: it has no privilege on them at all.
    skipped: Sequence[str] = ()
    # Tables that hold no jobs, and whether the role can read them. They are no fault.
    others: Sequence[TableFinding] = ()
    # If not, `findings` say whether the role can read each table, since any may be a queue.
    found_queues: bool = True

    @property
    def healthy(self) -> bool:
        return all(finding.verdict.healthy for finding in self.findings)


class TableKind(Enum):
    """How an audit of every table classifies one of them."""

    QUEUE = auto()
    # A well-known queue needs it.
    COMPANION = auto()
    # The poll's condition may fit it, but nothing else says that it holds jobs.
    MAYBE = auto()
    OTHER = auto()
    UNUSED = auto()


class Audit:
    """Checks one table, or all of them, from outside the worker and as its role."""

    def __init__(
        self, options: WatchOptions, role: str | None, settings: Mapping[str, str]
    ) -> None:
        self._options = dataclasses.replace(options, auditing=True)
        self._role = role.strip() if role else None
        self._settings = settings
        self._histories: dict[str, CheckHistory] = defaultdict(CheckHistory)
        # The tables that the role can claim from through a function.
        self._claimed: set[int] = set()

    def run(self, conn: object, *, queues_only: bool = False) -> AuditReport:
        """With `queues_only`, other tables are looked at only if there is no queue."""
        connection = BlockingCheckConnection(conn)
        return connection.run(self._run(connection, queues_only))

    def _run(self, connection: CheckConnection, queues_only: bool) -> Op[AuditReport]:
        plain = CheckTransaction(connection, limits(self._options))
        transaction = CheckTransaction(
            connection, [*limits(self._options), *(yield from plain.run(self._impersonate(plain)))]
        )
        if self._options.table != EVERY_TABLE:
            return AuditReport([(yield from self._one(transaction, self._options))])
        return (yield from self._every_table(transaction, queues_only))

    def _every_table(self, transaction: CheckTransaction, queues_only: bool) -> Op[AuditReport]:
        tables, locked, follower = yield from transaction.run(self._list_tables(transaction))
        queues = []
        for name in locked:
            queues.append((yield from self._one(transaction, WatchOptions(name, auditing=True))))
        others = [relation for relation, kind in tables if kind is TableKind.OTHER]
        complaints = []
        # Whether the user's conditions suit a sure queue, and any table at all.
        suits_a_queue = suits_any = bool(locked)
        for wanted in (TableKind.COMPANION, TableKind.QUEUE, TableKind.MAYBE):
            for relation in (relation for relation, kind in tables if kind is wanted):
                options = self._options_for(relation, wanted)
                guess = wanted is TableKind.MAYBE and suits_a_queue
                if guess:
                    options = dataclasses.replace(options, unclaimed_after=None)
                try:
                    finding = yield from self._one(transaction, options, relation, follower)
                    suits_a_queue |= wanted is TableKind.QUEUE
                    suits_any |= wanted is not TableKind.COMPANION
                except UsageError as error:
                    # One condition cannot suit every table. Other queues are checked without it.
                    complaints.append(error)
                    if wanted is TableKind.MAYBE:
                        others.append(relation)
                        continue
                    finding = yield from self._plain(transaction, options, relation, follower)
                guess |= self._may_be_meant(finding, relation)
                queues.append(_as_a_guess(finding) if guess else finding)
        if complaints and not suits_any:
            raise complaints[0]
        queues.sort(key=lambda each: bool(each.relation and presets.as_companion(each.relation)))
        queues = self._unless_only_read(queues)
        doubtful = yield from transaction.run(_hidden_and_like_a_queue(others if queues else ()))
        for relation in doubtful:
            options = self._options_for(relation, TableKind.MAYBE)
            options = dataclasses.replace(options, via=(), unclaimed_after=None)
            finding = yield from self._plain(transaction, options, relation, follower)
            if not finding.verdict.healthy:
                queues.append(_as_a_guess(finding))
                others.remove(relation)
        read = []
        for relation in () if queues and queues_only else others:
            options = WatchOptions(
                relation.name,
                writes=(),
                via=(),
                auditing=True,
                timeout=self._options.timeout,
                database=self._options.database,
                trusts_view=True,
            )
            read.append(_as_no_queue((yield from self._plain(transaction, options, relation))))
        skipped = [relation.name for relation, kind in tables if kind is TableKind.UNUSED]
        if not (queues or read):
            raise UsageError(
                "this role can read no table of this database, and write to no view. "
                "Check the URL and the role, or name a table or view to see what it lacks."
            )
        if not queues:
            return AuditReport(read, skipped, found_queues=False)
        return AuditReport(_each_fix_once(queues), skipped, read)

    def _may_be_meant(self, finding: TableFinding, relation: Relation) -> bool:
        """A table that only has a queue's columns may be a log, which its trigger protects."""
        known = presets.recognise(relation) or presets.as_companion(relation)
        sure = known or relation.oid in self._claimed or discovery.has_a_queues_name(relation)
        return not sure and fixes.lifts_a_guard(finding.verdict.fix)

    def _unless_only_read(self, queues: list[TableFinding]) -> list[TableFinding]:
        """A worker may read other queues than its own, but it must be able to claim from one."""
        tables = [each.relation for each in queues if each.relation and each.verdict.healthy]
        if self._options.writes is not None or len(tables) < len(queues):
            return queues
        if any(t.oid in self._claimed or {"update", "delete"} & {*t.granted} for t in tables):
            return queues
        advice = "Name its table to get the fix. If the role is meant only to read: --writes none"
        found = []
        for verdict, relation in queues:
            cause = f'role "{verdict.role}" can read {verdict.table}, but may change no queue'
            doubt = Verdict(
                State.UNPROVEN, cause, fixes.advice(advice), verdict.table, verdict.role
            )
            found.append(TableFinding(doubt, relation))
        return found

    def _list_tables(
        self, transaction: CheckTransaction
    ) -> Op[tuple[list[tuple[Relation, TableKind]], list[str], CallFollower]]:
        """The tables, and apart from them the names of the queues that are locked."""
        yield from transaction.send("SET LOCAL statement_timeout = '60s'")
        rows = yield from transaction.fetch(sql("all_tables"))
        # Printing a policy waits for the table's lock, and one lock must not hold up the rest.
        relations = yield from catalog.relations([row[0] for row in rows if row[3] is None])
        locked = [
            name
            for _, name, bare_name, columns, readable in rows
            if columns is not None and readable and self._may_be_a_queue(bare_name, columns)
        ]
        follower = CallFollower((yield from catalog.functions(mentioning=[""])))
        facts = ConnectionFacts(*(yield from transaction.fetch(sql("environment")))[0])
        caller = Caller(facts.role, facts.search_path)
        tables = []
        for relation in relations:
            tables.append((relation, (yield from self._kind(relation, follower, caller))))
        return tables, locked, follower

    def _may_be_a_queue(self, name: str, columns: Sequence[str]) -> bool:
        named = {unquoted(word) for word in tokens(self._options.due or "")}
        return discovery.looks_like_a_queue(name, columns) or bool(named & set(columns))

    def _kind(self, relation: Relation, follower: CallFollower, caller: Caller) -> Op[TableKind]:
        if relation.bare_schema == "andon":
            # Andon's own workers prove their own sight.
            return TableKind.OTHER if "select" in relation.granted else TableKind.UNUSED
        found = yield from claim_functions.find(follower, relation, caller)
        self._claimed.discard(relation.oid)
        if any(each.claims and each.certain and each.function.executable for each in found):
            usable = relation.schema_usable and relation.granted
            if usable or any(each.definer and each.function.executable for each in found):
                self._claimed.add(relation.oid)
                return TableKind.QUEUE
        if not relation.schema_usable:
            return TableKind.UNUSED
        if presets.recognise(relation):
            return TableKind.QUEUE
        if presets.as_companion(relation) and relation.granted:
            return TableKind.COMPANION
        if not {"select", "update"} & set(relation.granted):
            return TableKind.UNUSED
        if not (yield from discovery.is_a_log(relation)):
            if discovery.looks_like_a_queue(relation.bare_name, relation.column):
                return TableKind.QUEUE
            writable = {"update", "delete"} & set(relation.granted)
            if self._options.due and (writable or self._options.writes is not None):
                return TableKind.MAYBE
        return TableKind.OTHER if "select" in relation.granted else TableKind.UNUSED

    def _options_for(self, relation: Relation, kind: TableKind) -> WatchOptions:
        options = dataclasses.replace(
            self._options, table=relation.name, trusts_view=not self._options.due
        )
        if kind is TableKind.COMPANION:
            return dataclasses.replace(options, due=None, only=None, claim=None, writes=None)
        if (
            presets.recognise(relation)
            or relation.oid in self._claimed
            or options.writes is not None
        ):
            return options
        if "update" in relation.granted:
            return options
        return dataclasses.replace(
            options, writes=("delete",) if "delete" in relation.granted else ()
        )

    def _plain(
        self,
        transaction: CheckTransaction,
        options: WatchOptions,
        relation: Relation,
        follower: CallFollower | None = None,
    ) -> Op[TableFinding]:
        """Without the user's conditions."""
        options = dataclasses.replace(options, due=None, only=None, claim=None)
        try:
            return (yield from self._one(transaction, options, relation, follower))
        except UsageError as error:
            return TableFinding(Verdict(State.UNPROVEN, str(error), "", options.table), None)

    def _one(
        self,
        transaction: CheckTransaction,
        options: WatchOptions,
        relation: Relation | None = None,
        follower: CallFollower | None = None,
    ) -> Op[TableFinding]:
        every_row = self._options.table == EVERY_TABLE and not options.due
        if every_row and relation and discovery.keeps_finished_jobs(relation):
            # With no condition to go by, they would count as jobs that nobody takes.
            options = dataclasses.replace(options, unclaimed_after=None)
        check = FullCheck(transaction, options, self._histories[options.table], relation, follower)
        return TableFinding((yield from check.run()), check.relation)

    def _impersonate(self, transaction: CheckTransaction) -> Op[list[str]]:
        """The statements that give a transaction the worker's role and settings."""
        settings, role = {}, None
        if self._role:
            rows = yield from transaction.fetch(sql("role"), self._role.strip('"'))
            if not rows:
                raise UsageError(f'there is no role "{self._role}".')
            role = rows[0][0]
            own = yield from transaction.fetch(sql("role_settings"), role)
            settings = dict(row[0].split("=", 1) for row in own)
        settings |= self._settings
        # The transaction has begun, so its default would come too late.
        if default := settings.pop("default_transaction_read_only", None):
            settings["transaction_read_only"] = default
        statements = [
            f"SELECT set_config({literal(name)}, {literal(value)}, true)"
            for name, value in settings.items()
        ]
        try:
            for statement in statements:
                yield from transaction.fetch(statement)
            if role:
                statements.append(f"SET LOCAL ROLE {quoted(role)}")
                yield from transaction.fetch(statements[-1])
        except Unreachable:
            raise
        except DatabaseError as error:
            advice = ""
            if error.sqlstate == DENIED and role and "role" in str(error):
                advice = f". Connect as that role, or run: GRANT {quoted(role)} TO CURRENT_USER"
            raise UsageError(f"{error}{advice}") from None
        return statements


def _hidden_and_like_a_queue(relations: Sequence[Relation]) -> Op[list[Relation]]:
    found = []
    for relation in relations:
        if relation.filtered and (yield from discovery.may_hold_jobs(relation)):
            found.append(relation)
    return found


def _name_it(finding: TableFinding, state: State) -> TableFinding:
    """No SQL is printed for a table that may be closed on purpose."""
    verdict = finding.verdict
    if verdict.healthy:
        return finding
    fix = fixes.advice(f"If it holds jobs, name it to get the fix: andon audit {verdict.table}")
    return finding._replace(verdict=dataclasses.replace(verdict, state=state, fix=fix))


def _as_a_guess(finding: TableFinding) -> TableFinding:
    return _name_it(finding, State.UNPROVEN)


def _as_no_queue(finding: TableFinding) -> TableFinding:
    return _name_it(finding, finding.verdict.state)


def _each_fix_once(findings: Sequence[TableFinding]) -> list[TableFinding]:
    """Queues can share a table, and all their fixes must run one after another."""
    printed: set[str] = set()
    result = []
    for verdict, relation in findings:
        fix = fixes.without_repeats(verdict.fix, printed)
        printed = {each for each in printed if not each.startswith("--")}
        if tokens(verdict.fix) and not tokens(fix):
            fix = fixes.advice("A fix above covers this table.")
        result.append(TableFinding(dataclasses.replace(verdict, fix=fix), relation))
    return result
