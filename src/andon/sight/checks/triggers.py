"""Triggers and rules that swallow or refuse a write, found by reading them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from andon.db.ops import Op
from andon.sight import fixes
from andon.sight.access_path import Layer
from andon.sight.call_graph import Caller, CallGraph, TableAccess
from andon.sight.checks import other_tables
from andon.sight.checks.guards import ROLE_WORDS
from andon.sight.checks.policies import TRUE, Requirement
from andon.sight.claim import STATUS_COLUMN, Claim, JobWrite, job_writes
from andon.sight.context import CheckContext
from andon.sight.result import CheckResult, worst_result
from andon.sight.sql import parser, plpgsql, summary
from andon.sight.sql.catalog import Relation, Rule, Trigger
from andon.sight.sql.plpgsql import UNKNOWN, FunctionAction, is_unknown
from andon.sight.sql.row_changes import changes_settled, whole_rows_differ
from andon.sight.sql.summary import SqlSummary
from andon.sight.sql.syntax import (
    ROW,
    Tokens,
    calls_function,
    columns_of,
    joined,
    literal,
    lower,
    on_row,
    split,
    strings,
    substitute,
    text,
    tokens,
    unquoted,
)
from andon.sight.verdict import State

# Built-in and contrib triggers that let through every write that changes something.
HARMLESS = {"suppress_redundant_updates_trigger", "moddatetime", "insert_username", "autoinc"}
HARMLESS |= {"tsvector_update_trigger", "tsvector_update_trigger_column", "lo_manage"}


class Hazard(NamedTuple):
    """A hazard is one way in which a trigger or rule may undo a write."""

    when: Tokens
    # Whether it surely does so then.
    sure: bool
    does: str
    # For a statement that needs more than the role has, the fix that gives it that.
    grants: str = ""


def requirements(
    context: CheckContext, layers: Sequence[Layer], claim: Claim
) -> Op[tuple[list[Requirement], CheckResult]]:
    """What the triggers and rules ask of a job, and what the reading of them rests on."""
    found: list[Requirement] = []
    results: list[CheckResult] = []
    table = layers[-1].relation
    for layer in layers:
        relation = layer.relation
        for write in _with_moves(relation, job_writes(context.writes, claim, context.options.also)):
            for rule in relation.rules:
                if rule.command == write.command and not write.moves:
                    found.append(_of_rule(layer, claim, write, rule, table))
            assigned: set[str] = set()
            for trigger in relation.triggers:
                check = TriggerCheck(context, layer, claim, write, trigger, table)
                if check.fires:
                    found += yield from check.requirements(assigned)
                    results += check.results
    return found, worst_result(*results)


def _with_moves(relation: Relation, writes: Iterable[JobWrite]) -> Iterator[JobWrite]:
    """A row changes partitions by a DELETE and an INSERT, and a trigger can cancel either."""
    for write in writes:
        yield write
        if write.new.keys() & tokens(relation.partitioning or ""):
            yield JobWrite(write.step, "delete", write.old, {}, moves=True)
            yield JobWrite(write.step, "insert", write.old, write.new, moves=True)


def _of_rule(
    layer: Layer, claim: Claim, write: JobWrite, rule: Rule, table: Relation
) -> Requirement:
    relation, reader = layer.relation, summary.SqlReader()
    try:
        reader.visit(parser.statements(rule.definition)[0]["RuleStmt"].get("actions"), frozenset())
    except parser.NotUnderstood as error:
        reader.summary.not_understood.append(str(error))
    instead = reader.summary
    writes = any(each.name == table.bare_name and each.command != "select" for each in instead.uses)
    sure = not (writes or instead.not_understood)
    when = (*split(split(lower(tokens(rule.definition)), "do")[0], "where"), TRUE)[1]
    what = f"rule {rule.name} on {relation.name} runs instead of the {write.command}"
    fix = f"ALTER TABLE {relation.name} DISABLE RULE {rule.name};"
    if not relation.is_table:
        fix = f"DROP RULE {rule.name} ON {relation.name};"
    return _requirement(layer, claim, write, Hazard(when if sure else UNKNOWN, sure, what), fix)


class TriggerCheck:
    """This check reads one trigger for the ways in which it can undo one write."""

    def __init__(
        self,
        context: CheckContext,
        layer: Layer,
        claim: Claim,
        write: JobWrite,
        trigger: Trigger,
        table: Relation,
    ) -> None:
        """`table` is the relation at the bottom of the access path."""
        self._context, self._layer, self._claim = context, layer, claim
        self._write, self._trigger, self._table = write, trigger, table
        self._command = write.command.upper()
        # Whatever an unknown claim sets, it must make the job no longer due.
        sets = write.new or columns_of(context.wanted or ())
        self._changed = {name for name, top in layer.exposed.items() if top in sets}
        outside = layer.function or Caller(layer.caller, context.environment.search_path)
        self._caller = outside.in_trigger(trigger)
        self._whole = CallGraph()
        self.results: list[CheckResult] = []

    @property
    def fires(self) -> bool:
        write, trigger, changed = self._write, self._trigger, self._changed
        any_column = write.command != "update" or not (trigger.columns and changed)
        return write.command in trigger.commands and bool(
            any_column or changed & {*trigger.columns}
        )

    def requirements(self, assigned: set[str]) -> Op[list[Requirement]]:
        """`assigned` holds the columns that earlier triggers may have set, and gains our own."""
        trigger, relation = self._trigger, self._layer.relation
        self._whole = yield from self._follow(trigger.summary)
        actions = [FunctionAction("run", TRUE, sql=trigger.summary)]
        if trigger.language == "plpgsql":
            actions = plpgsql.actions(trigger.source, relation.column, assigned)
        hazards = list(self._cancellations(actions))
        for action in actions:
            if action.kind == "raise" and not self._write.moves:
                hazards += self._refusal(action.when)
            elif action.sql:
                hazards += yield from self._of_sql(action, action.sql)
                hazards += yield from self._of_hidden_rows(action, action.sql, actions)
        if trigger.timing == "before":
            assigned |= {action.column for action in actions if action.kind == "assign"}
        bounds = on_row(tokens(trigger.bounds or "true"), "", relation.column)
        row = "new" if self._write.command == "insert" else "old"
        fires = [trigger.condition, tuple(row if w == ROW else w for w in bounds)]
        return [
            _requirement(
                self._layer,
                self._claim,
                self._write,
                Hazard(
                    joined("AND", [*fires, when]),
                    sure,
                    f"trigger {trigger.name} on {trigger.table} {does}",
                    grants,
                ),
                grants or fixes.skip_trigger(self._layer.caller, trigger),
                self._whole.settings_read if self._asks_who(when) else set(),
            )
            for when, sure, does, grants in hazards
        ]

    def _follow(self, sql: SqlSummary) -> Op[CallGraph]:
        return self._context.follower.follow_trigger(self._trigger, sql, self._caller, self._table)

    def _of_sql(self, action: FunctionAction, sql: SqlSummary) -> Op[list[Hazard]]:
        graph, when = (yield from self._follow(sql)), self._as_worker(action.when)
        maybe = joined("AND", [when, plpgsql.unknown()])
        hazards = [
            Hazard(maybe, False, f"is not understood: {each}") for each in graph.not_understood
        ]
        changed = {unquoted(name) for name in self._changed}
        again = any(dict(use.columns).keys() & changed for _, use, _ in self._own_writes(graph))
        if again and self._trigger.timing == "after" and not self._write.moves:
            hazards.append(Hazard(maybe, False, f"writes to the table after the {self._command}"))
        if not action.caught and graph.personal and any(each.raises for each in graph.summaries):
            hazards.append(Hazard(maybe, False, "calls a function that may refuse this role"))
        # Rows that its statements cannot see do the job no harm, but an error undoes the write.
        needs = yield from other_tables.of_graph(self._context, graph, "it", errors_only=True)
        if needs.verdict and not action.caught:
            sure = needs.verdict.state is State.BLIND
            does = f"{'fails' if sure else 'may fail'}, as {needs.verdict.cause}"
            hazards.append(Hazard(when if sure else maybe, sure, does, needs.verdict.fix))
        # A statement that fails, but is never reached or is caught, only gets better by a change.
        self.results.append(
            other_tables.versions(graph) if needs.verdict else CheckResult(None, needs.dependencies)
        )
        return hazards

    def _of_hidden_rows(
        self, action: FunctionAction, sql: SqlSummary, actions: Sequence[FunctionAction]
    ) -> Op[list[Hazard]]:
        """A trigger may refuse a write for want of a row that is only hidden from it."""
        errors = [each.when for each in actions if each.kind == "raise"]
        errors = [when for when in errors if is_unknown(when) or "select" in when]
        graph = yield from self._follow(sql)
        if any(each.needs_a_row or each.raises for each in graph.summaries):
            errors = [TRUE]
        reads = [each for each in graph.accesses if each.oid not in self._table.family]
        if action.caught or not errors or any(each.use.command != "select" for each in reads):
            return []
        needs = yield from other_tables.check(self._context, other_tables.needs_of(reads), "it")
        if not needs.verdict:
            self.results.append(needs)
            return []
        parts = [action.when, joined("OR", errors)]
        when = joined("AND", [*map(self._as_worker, parts), plpgsql.unknown()])
        return [Hazard(when, False, f"may fail, as {needs.verdict.cause}", needs.verdict.fix)]

    def _own_writes(self, graph: CallGraph) -> list[TableAccess]:
        return graph.writes_to([*self._table.family, self._layer.relation.oid])

    def _asks_who(self, when: Tokens) -> bool:
        """Whether a condition may depend on the role, or on the settings of its connection."""
        if (ROLE_WORDS | {"current_setting"}) & set(when):
            return True
        names = {each.bare_name for each in self._whole.functions}
        return self._whole.personal and (is_unknown(when) or bool(names & {*map(unquoted, when)}))

    def _refusal(self, when: Tokens) -> Iterator[Hazard]:
        """An error about a row's values may be about our guess at them, and the worker would see
        it. So an error counts only if it is sure, or if it depends on who the worker is.
        """
        context, claim, write = self._context, self._claim, self._write
        if self._trigger.timing == "after" and {"tg_when", "tg_level"} & set(when):
            return
        personal, does = self._asks_who(when), f"refuses the {self._command}"
        changes = self._changed | (set() if write.new else {*filter(STATUS_COLUMN.search, when)})
        when = self._as_worker(
            changes_settled(when, changes if write.command == "update" else None)
        )
        new = columns_of(when, "new")
        known = context.options.due and not claim.guessed and new and new <= claim.taken.keys()
        if write.step == "claim" and not is_unknown(when) and ("new" not in when or known):
            yield Hazard(when, True, does)
        elif personal:
            yield Hazard(self._open_to_the_worker(when), True, does)

    def _as_worker(self, when: Tokens) -> Tokens:
        """What a trigger's owner would find cannot be worked out as the worker."""
        if not self._trigger.definer:
            return when
        personal = (ROLE_WORDS - {"session_user"}) & set(when)
        reads = self._whole.reads_role or self._whole.accesses
        return UNKNOWN if "select" in when or personal or (reads and self._calls(when)) else when

    def _calls(self, when: Tokens) -> bool:
        """Whether it calls a function of the user's that runs as the trigger's owner."""
        names = {each.bare_name for each in self._whole.functions if not each.definer}
        return calls_function(when) and bool(names & {*map(unquoted, when)})

    def _cancellations(self, actions: Sequence[FunctionAction]) -> Iterator[Hazard]:
        trigger, write, changed, command = self._trigger, self._write, self._changed, self._command
        if trigger.timing == "after":
            return
        if trigger.language in ("c", "internal") and trigger.function in HARMLESS:
            return
        if trigger.timing == "instead" or trigger.language != "plpgsql":
            yield Hazard(UNKNOWN, False, f"decides whether the {command} happens")
            return
        for action in actions:
            value, when = action.value, self._as_worker(action.when)
            if action.kind == "assign" and write.command != "delete":
                back = value[:1] == ("old",) and value[2:] in ((), (action.column,))
                back |= len(value) == 1 and bool(set(strings(value)) & set(self._claim.waiting))
                # With no idea of the claim, a status that cannot change is still a fault.
                frozen = back and not changed and STATUS_COLUMN.search(action.column)
                if not action.column or action.column in changed or frozen:
                    yield Hazard(when, back, f"sets NEW.{action.column or '*'} in the {command}")
            elif action.kind == "return" and not plpgsql.lets_through(value, write.command):
                sure = value in (("null",), ("old",), ("new",))
                sure &= not (self._own_writes(self._whole) or self._whole.not_understood)
                if write.command == "update" and write.new:
                    when = changes_settled(when, changed, others=False)
                does = f"returns {text(value).upper()}, which cancels the {command}"
                yield Hazard(self._open_to_the_worker(when), sure, does)

    def _open_to_the_worker(self, when: Tokens) -> Tokens:
        """The present rows say nothing of a value that the worker may be about to set."""
        claim, write = self._claim, self._write
        names = {name for name in columns_of(when, "new") if claim.may_set([name])}
        new_row = tuple(ROW if word == "new" else word for word in when)
        if not write.new or (write.step == "claim" and not claim.sure_of(new_row)):
            names |= set(filter(STATUS_COLUMN.search, columns_of(when, "new")))
        return substitute(when, {name: (ROW, ".", *plpgsql.unknown()) for name in names}, "new")


def _requirement(
    layer: Layer,
    claim: Claim,
    write: JobWrite,
    hazard: Hazard,
    fix: str,
    settings: Iterable[str] = (),
) -> Requirement:
    when, sure = hazard.when, hazard.sure
    for row in ("old", "new"):
        when = layer.lift(whole_rows_differ(when), row)
    # Nothing can stand for a whole row, as in to_jsonb(NEW), whose values we only partly know.
    when = tuple(
        plpgsql.unknown()[0]
        if word in ("old", "new") and (when[at + 1 : at + 2] != (".",) or when[at + 2] == "*")
        else word
        for at, word in enumerate(when)
    )
    # The worker may set more columns than we know of.
    sure &= not claim.may_set(
        columns_of(when, "new") | (columns_of(when, "old") if write.old else set())
    )
    sure &= not is_unknown(when) and (bool(write.new) or "new" not in when)
    sure &= claim.sure_of(tuple(ROW if word in ("old", "new") else word for word in when))
    when = substitute(substitute(when, write.old, "old"), write.new, "new")
    words = {
        "old": (ROW,),
        "new": (ROW,),
        "tg_op": (literal(write.command.upper()),),
        "tg_when": ("'BEFORE'",),
        "tg_level": ("'ROW'",),
        "tg_table_name": (literal(layer.relation.bare_name),),
    }
    when = tuple(new for word in when for new in words.get(word, (word,)))
    # A trigger that runs for a statement of the worker's is one deep.
    when = tokens(text(when).replace("pg_trigger_depth ( )", "1"))
    return Requirement(
        layer,
        layer.condition(("(", *when, ")", "is", "not", "true"), as_caller=True),
        write.step,
        hazard.does,
        sure,
        fix=fix,
        trigger=True,
        other_tables=bool(hazard.grants),
        settings=tuple(sorted(set(settings) - {summary.DYNAMIC})),
    )
