"""Triggers and rules that swallow a write: found by reading them, or by a rolled-back trial."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from andon.db.ops import Op
from andon.errors import DatabaseError
from andon.sight import plpgsql, remedy
from andon.sight.case import Case
from andon.sight.catalog import Relation, Trigger
from andon.sight.claim import Claim
from andon.sight.evaluate import Condition
from andon.sight.gates import TRUE, Gate
from andon.sight.plpgsql import UNKNOWN
from andon.sight.route import Layer, writes_to
from andon.sight.syntax import (
    ROW,
    Tokens,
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
)
from andon.sight.verdict import Verdict

TRIAL_ROWS = 100
# Built-in and contrib triggers that let through every write that changes something.
HARMLESS = {"suppress_redundant_updates_trigger", "moddatetime", "insert_username", "autoinc"}
HARMLESS |= {"tsvector_update_trigger", "tsvector_update_trigger_column", "lo_manage"}


@dataclass(frozen=True)
class Write:
    step: str
    command: str
    old: dict[str, Tokens]
    new: dict[str, Tokens]


def _writes(case: Case, claim: Claim) -> Iterator[Write]:
    updates = "update" in case.writes
    if updates:
        yield Write("claim", "update", {}, claim.taken)
    if "delete" in case.writes:
        yield Write(
            "complete" if updates else "claim", "delete", claim.taken if updates else {}, {}
        )
    elif updates and claim.finished:
        yield Write("complete", "update", claim.taken, claim.taken | claim.finished)


def of_writes(case: Case, layer: Layer, claim: Claim, table: Relation) -> Iterator[Gate]:
    """`table` is the relation at the bottom of the route."""
    relation = layer.relation
    for write in _writes(case, claim):
        for rule in relation.rules:
            if rule.command == write.command:
                head, *action = split(lower(tokens(rule.definition)), "do")
                when = (*split(head, "where"), TRUE)[1]
                sure = not writes_to(text(action[0]), table)
                what = f"rule {rule.name} on {relation.name} runs instead of the {write.command}"
                fix = f"ALTER TABLE {relation.name} DISABLE RULE {rule.name};"
                if not relation.is_table:
                    fix = f"DROP RULE {rule.name} ON {relation.name};"
                yield _gate(layer, claim, write, when if sure else UNKNOWN, sure, what, fix)
        for trigger in relation.triggers:
            # Whatever an unknown claim sets, it must make the job no longer due.
            sets = write.new or columns_of(case.wanted or ())
            changed = {name for name, top in layer.exposed.items() if top in sets}
            listed = write.command != "update" or not (trigger.columns and changed)
            if write.command in trigger.commands and (listed or changed & set(trigger.columns)):
                head = split(lower(tokens(trigger.definition)), "execute")[0]
                fires = (*split(head, "when"), TRUE)[1]
                bounds = on_row(tokens(trigger.bounds or "true"), "", relation.column)
                fires = joined("AND", [fires, tuple("old" if w == ROW else w for w in bounds)])
                for when, sure, does in _dangers(trigger, write, claim, changed, table):
                    what = f"trigger {trigger.name} on {trigger.table} {does}"
                    fix = remedy.skip_trigger(layer.caller, trigger)
                    when = joined("AND", [fires, when])
                    yield _gate(layer, claim, write, when, sure, what, fix)


def _dangers(
    trigger: Trigger, write: Write, claim: Claim, changed: set[str], table: Relation
) -> Iterator[tuple[Tokens, bool, str]]:
    """When the trigger may undo the write, whether it surely does then, and how."""
    command = write.command.upper()
    rewrites = writes_to(trigger.source, table)
    if trigger.timing == "after":
        sets = (rf"(?is)\bset\b[^;]*?(?<![.\w]){re.escape(name)}\s*=" for name in changed)
        if "update" in rewrites and any(re.search(each, trigger.source) for each in sets):
            yield UNKNOWN, False, f"writes to the table after the {command}"
        return
    if trigger.language in ("c", "internal") and trigger.function in HARMLESS:
        return
    if trigger.timing == "instead" or trigger.language != "plpgsql":
        yield UNKNOWN, False, f"decides whether the {command} happens"
        return
    for event in plpgsql.events(trigger.source):
        value, when = event.value, event.when
        # What a trigger's owner would find cannot be worked out as the worker.
        if trigger.definer and {"current_user", "current_role", "select"} & set(when):
            when = joined("AND", [when, UNKNOWN]) if "select" in when else UNKNOWN
        if event.kind == "raise":
            # A complaint about the new row may be about our guess at it.
            if "new" not in when and write.step == "claim" and not _unknown(when):
                yield when, True, f"refuses the {command}"
        elif event.kind == "assign":
            if write.command == "update" and (not event.column or event.column in changed):
                back = value[:1] == ("old",) and value[2:] in ((), (event.column,))
                back |= len(value) == 1 and bool(set(strings(value)) & set(claim.waiting))
                yield when, back, f"sets NEW.{event.column or '*'} in the {command}"
        elif not _lets_through(value, write.command):
            sure = value in (("null",), ("old",), ("new",)) and not rewrites
            yield when, sure, f"returns {text(value).upper()}, which cancels the {command}"


def _unknown(words: Tokens) -> bool:
    return any(word.startswith(UNKNOWN[0]) or word == "found" for word in words)


def _lets_through(value: Tokens, command: str) -> bool:
    if value[:2] == ("coalesce", "("):
        rows = [word for word in value[2:-1] if word != ","]
        return "old" in rows if command == "delete" else rows[0] == "new"
    if value[:3] == ("case", "when", "tg_op") and len(value) == 10 and value[3] == "=":
        value = value[6:7] if value[4] == f"'{command.upper()}'" else value[8:9]
    return value == (("new",) if command == "update" else ("old",))


def _gate(
    layer: Layer, claim: Claim, write: Write, when: Tokens, sure: bool, what: str, fix: str
) -> Gate:
    for row in ("old", "new"):
        when = layer.lift(_whole_rows_differ(when), row)
    # The worker may set more columns than we know of.
    sure &= not claim.may_set(
        columns_of(when, "new") | (columns_of(when, "old") if write.old else set())
    )
    sure &= not _unknown(when) and (bool(write.new) or "new" not in when)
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
    passes: Condition = layer.condition(("(", *when, ")", "is", "not", "true"), as_caller=True)
    return Gate(layer, passes, write.step, what, sure, fix=fix, trigger=True)


def _whole_rows_differ(words: Tokens) -> Tokens:
    """A claim always changes its row, whichever columns it sets."""
    row = r"(?:row \( (?:old|new) \. \* \)|(?:old|new)(?: \. \*)?)"
    pattern = rf"(?<!\S){row} (=|<>|!=|is (?:not )?distinct from) {row}(?! \.)(?!\S)"
    return tokens(re.sub(pattern, r"0 \1 1", text(words)))


def trial(case: Case, claim: Claim) -> Op[Verdict | None]:
    """Claim and complete some due rows for real, and see whether they change."""
    if not claim.taken and "update" in case.writes:
        cause = "a trial needs to know how a job is claimed"
        return case.unproven(cause, remedy.advice("""Declare it, as in claim="state = 'busy'"."""))
    outcome = yield from case.session.attempt(_try(case, claim))
    yield from case.session.undo()
    if outcome is None:
        return None
    relation = case.relation
    suspects = [each.name for each in relation.triggers] + [each.name for each in relation.rules]
    names = ", ".join(suspects) or "none"
    if isinstance(outcome, DatabaseError):
        advice = "If the worker claims in another way, declare it with claim=."
        found = case.blind if claim.declared else case.unproven
        return found(f"the trial failed: {outcome}", remedy.advice(advice))
    before = [each for each in relation.triggers if each.timing == "before"]
    fix = remedy.lines(*(remedy.skip_trigger(case.environment.role, each) for each in before))
    return case.blind(
        f"in a trial, the {outcome} left jobs of {relation.name} as they were "
        f"(its triggers and rules: {names})",
        fix if len(before) == 1 else remedy.advice(f"Correct whichever of {names} undoes it."),
    )


def _try(case: Case, claim: Claim) -> Op[str | None]:
    relation, fetch, wanted = case.relation, case.session.fetch, case.brief.wanted_now
    key = relation.column[relation.key] if relation.key else relation.columns[0]
    rows: Sequence[Sequence[str]] = yield from fetch(
        f"SELECT {key.name}::text FROM {case.target} WHERE {wanted} "
        f"LIMIT {TRIAL_ROWS} FOR UPDATE SKIP LOCKED"
    )
    keys = [row[0] for row in rows]
    chosen = f"{key.name} = ANY ($1::text[]::{key.type}[])"
    unchanged = wanted
    for write in _writes(case, claim) if keys else ():
        values = {
            name: text(tuple(relation.alias if word == ROW else word for word in value))
            for name, value in write.new.items()
        }
        where = f"WHERE {chosen} AND {unchanged}"
        if write.command == "delete":
            yield from fetch(f"DELETE FROM {case.target} {where}", keys)
        else:
            assignments = ", ".join(f"{name} = {value}" for name, value in values.items())
            yield from fetch(f"UPDATE {case.target} SET {assignments} {where}", keys)
        if (yield from fetch(f"SELECT FROM {case.target} {where} LIMIT 1", keys)):
            return "claim" if write.step == "claim" else "completion"
        status = claim.status.name if claim.status else ""
        unchanged = f"{status} = {values[status]}" if status in values else "true"
    return None
