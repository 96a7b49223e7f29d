"""The full check, in order of the certainty of what each part can find."""

import dataclasses
from collections.abc import Sequence

from andon.db.ops import Op
from andon.errors import DatabaseError, Unreachable, UsageError
from andon.sight import access_path, fixes, inputs, presets
from andon.sight import claim as claims
from andon.sight.access_path import Layer
from andon.sight.cached_check import CachedCheck
from andon.sight.call_graph import CallFollower
from andon.sight.checks import (
    access,
    claim_functions,
    connection,
    deletion,
    libraries,
    other_tables,
    other_triggers,
    stuck_rows,
    trial,
    wrong_table,
)
from andon.sight.checks.claim_functions import JobFunction
from andon.sight.claim import Claim
from andon.sight.context import CheckContext, CheckHistory, ConnectionFacts, WatchOptions
from andon.sight.known_queues import DELETES
from andon.sight.result import PASSED, CheckResult, merged, worst, worst_result
from andon.sight.sql import catalog
from andon.sight.sql.catalog import Relation
from andon.sight.sql.syntax import strings, tokens
from andon.sight.sql.transaction import DENIED, LOCKED, TIMED_OUT, CheckTransaction, sql
from andon.sight.verdict import State, Verdict

# Once a backlog has drained, statistics still promise a due row on every page of a plain scan.
BY_INDEX = ("SET LOCAL enable_seqscan = off", "SET LOCAL jit = off")


class FullCheck:
    """Runs every check on one table, and reaches a verdict."""

    def __init__(
        self,
        transaction: CheckTransaction,
        options: WatchOptions,
        history: CheckHistory,
        relation: Relation | None = None,
        follower: CallFollower | None = None,
    ) -> None:
        """An audit of many tables has read each `relation`, and shares one `follower`."""
        self._transaction = transaction
        self._options = options
        self._history = history
        self._oid = 0
        self._role = ""
        self._follower = follower or CallFollower()
        self.relation = relation
        self.cached: CachedCheck | None = None

    def run(self) -> Op[Verdict]:
        return (yield from self._transaction.run(self._guarded()))

    def _guarded(self) -> Op[Verdict]:
        try:
            return (yield from self._check())
        except Unreachable:
            raise
        except DatabaseError as error:
            yield from self._transaction.undo()
            name = self.relation.name if self.relation else self._options.table
            if error.sqlstate == LOCKED:
                oid = self.relation.oid if self.relation else self._oid
                rows = yield from self._transaction.fetch(sql("underlying"), oid)
                holders = yield from stuck_rows.holders(
                    [row[0] for row in rows], stuck_rows.TABLE_LOCKS
                )
                who, fix = stuck_rows.describe_holders(holders, name)
                state, cause = State.STALLED, f"{who} has locked {name}, so every poll waits"
            elif error.sqlstate == TIMED_OUT:
                state = State.UNPROVEN
                cause = f"looking for due jobs in {name} took over {self._options.timeout:g} s"
                fix = fixes.advice("Index the columns of the due condition, or raise timeout.")
            elif error.sqlstate == DENIED or (self.relation and self.relation.filtered):
                state, cause = State.BLIND, f'a poll of {name} by "{self._role}" fails: {error}'
                fix = fixes.advice("Grant or set what that error names.")
            elif error.sqlstate[:2] in ("22", "42", "0A"):
                raise UsageError(f"cannot check {name}: {error}") from None
            else:
                raise
            return Verdict(state, cause, fix, name, self._role)

    def _check(self) -> Op[Verdict]:
        transaction = self._transaction
        [row] = yield from transaction.fetch(sql("environment"))
        self._role = row[0]
        if not self.relation:
            self._oid = yield from inputs.resolve(transaction, self._options.table)
            self.relation = yield from catalog.relation(self._oid)
        if behind := presets.table_behind(self.relation):
            self.relation = yield from catalog.relation(behind)
            self._options = dataclasses.replace(self._options, table=self.relation.name)
        relation = self.relation
        if relation.kind not in "rpvmf":
            raise UsageError(f"{self._options.table} is not a table or a view.")
        options = presets.apply(self._options, relation)
        facts = ConnectionFacts(*row)
        context = CheckContext(transaction, options, self._history, facts, relation, self._follower)
        if relation.schema_usable:
            yield from inputs.read_conditions(context)
        if fault := connection.server(context):
            return fault
        if (known := presets.as_companion(relation)) and not options.due and options.writes is None:
            found = yield from libraries.companion(context, *known, relation.oid)
            found = merged(found, (yield from other_triggers.check(context)))
            return found.verdict or context.verdict(State.IDLE)
        if relation.kind == "m":
            cause = f"{relation.name} is a materialized view, which gets no new jobs by itself"
            source = " or ".join(relation.reads or ()) or "its table"
            return context.blind(cause, fixes.advice(f"Poll {source} instead."))
        layers = yield from access_path.descend(
            access_path.start(relation, only=options.without_children)
        )
        if layers[-1].relation.large:
            context.planner_settings = BY_INDEX
        claim = claims.infer(context, [word for layer in layers for word in _mentioned(layer)])
        return (yield from self._follow(context, layers, claim))

    def _follow(self, context: CheckContext, layers: Sequence[Layer], claim: Claim) -> Op[Verdict]:
        """Check the worker's whole way to the jobs: directly, or through functions."""
        relation, table, options = context.relation, layers[-1].relation, context.options
        found = yield from self._job_functions(context)
        # A worker that has a function to finish its jobs with needs no DELETE of its own.
        undeclared = options.writes is None and not claim_functions.can_delete(found)
        if deletes := undeclared and not options.via and deletion.is_implied(context, table):
            context.options = dataclasses.replace(options, writes=DELETES)
        granted = access.is_granted(context, layers)
        functions = found if options.via else [] if granted else claim_functions.required(found)
        direct = not functions
        if direct:
            functions = claim_functions.maybe_used(found)
        readable = direct or (
            relation.schema_usable
            and all("select" in each.relation.granted for each in layers)
            and not any(each.relation.filtered for each in layers)
        )
        results: list[CheckResult] = []
        if direct:
            # It comes first, since it reads at once the tables that triggers are likely to use.
            of_library = yield from libraries.check(context, claim)
            results += ((yield from access.check(context, layers, claim, sees=True)), of_library)
        through = yield from claim_functions.check(
            context, functions, claim, direct=direct, sees=readable
        )
        result = merged(*results, through, (yield from other_tables.in_conditions(context)))
        result = merged(result, (yield from other_triggers.check(context)))
        if deletes:
            result = deletion.with_hint(result, "No column of this table marks a job as finished")
        if result.verdict and not options.via:
            others = [each for each in found if each.definer and each.function.executable]
            shown = functions if through.verdict else others
            if through.verdict or result.verdict.state is State.BLIND:
                hinted = claim_functions.with_hint(result.verdict, shown, direct=direct)
                result = CheckResult(hinted)
        if not _is_blind(result):
            tables = [each.relation for each in layers]
            result = worst_result(
                result,
                (yield from connection.check(context, tables, readable=readable)),
                (yield from wrong_table.find(context, layers))
                if relation.schema_usable
                else PASSED,
            )
        if result.verdict and (_is_blind(result) or not readable):
            return result.verdict
        if not readable:
            return (yield from _without_reading_rows(context, table, functions))
        sample = yield from stuck_rows.sample_statuses(context, claim)
        if sample and undeclared and direct and not deletes:
            past = yield from deletion.check_by_history(context, layers, claim, sample)
            result = worst_result(result, past)
        return (yield from self._look_at_rows(context, table, claim, sample, result, direct=direct))

    def _look_at_rows(
        self,
        context: CheckContext,
        table: Relation,
        claim: Claim,
        sample: Sequence[str | None] | None,
        so_far: CheckResult,
        *,
        direct: bool,
    ) -> Op[Verdict]:
        relation, options = context.relation, context.options
        context.held_back = yield from libraries.held_back(context)
        statuses, harmless = yield from stuck_rows.check_statuses(context, claim, sample)
        locks = direct and table.is_table and bool(context.writes and options.due)
        if locks and "update" in relation.granted_whole:
            yield from context.transaction.send(f"LOCK {context.target} IN ROW EXCLUSIVE MODE")
        rows = yield from stuck_rows.look(
            context, table, locks=locks and "update" in relation.granted
        )
        tried = None
        if options.trial and direct and rows.state is State.WORKING:
            tried = yield from trial.run(context, claim)
        found, dependencies = worst_result(so_far, statuses)
        verdict = worst(found, tried, rows) or rows
        repeats = direct and not (options.auditing or options.unclaimed_after or options.trial)
        if verdict.healthy and dependencies and repeats:
            self.cached = CachedCheck(context, dependencies, claim.status, harmless)
        return verdict

    def _job_functions(self, context: CheckContext) -> Op[list[JobFunction]]:
        if context.options.via:
            return (yield from claim_functions.named(context))
        if context.options.via is not None or not context.writes:
            return []
        return (yield from claim_functions.find(context.follower, context.relation, context.caller))


def _is_blind(result: CheckResult) -> bool:
    return bool(result.verdict and result.verdict.state is State.BLIND)


def _mentioned(layer: Layer) -> list[str]:
    relation = layer.relation
    sources = [
        relation.checks or "",
        *(f"{each.using} {each.check}" for each in relation.policies),
        *(f"{each.definition} {each.source}" for each in relation.triggers),
    ]
    return [value for source in sources for value in strings(tokens(source))]


def _without_reading_rows(
    context: CheckContext, table: Relation, functions: Sequence[JobFunction]
) -> Op[Verdict]:
    """Sight is proven, but only the claim itself could tell whether jobs are due."""
    [(pages,)] = yield from context.transaction.fetch(sql("pages"), table.family)
    # A poll is also empty when every due job is locked.
    lockers = yield from stuck_rows.holders(table.family, stuck_rows.ROW_LOCKERS)
    if not pages or (context.options.after_empty_poll and not lockers):
        return context.verdict(State.IDLE)
    names = ", ".join(each.function.name for each in functions)
    return context.verdict(
        State.WORKING, f"{names} can claim every job; whether any is due, only they see"
    )
