"""The quick check: one statement that says that a proof still stands, and whether jobs are due."""

import time
from collections.abc import Sequence

from andon.db.ops import Op
from andon.errors import DatabaseError, Unreachable
from andon.sight import residue
from andon.sight.case import Case
from andon.sight.catalog import Column, Relation
from andon.sight.environment import POLL_SECONDS
from andon.sight.session import Session, sql
from andon.sight.syntax import literal
from andon.sight.verdict import State, Verdict

# What a glance cannot see (a new claim function, a new table of the same name) waits this long.
PROOF_SECONDS = 30.0
NEWEST = 5


class Glance:
    def __init__(
        self, case: Case, grounds: Sequence[Relation], status: Column | None, known: Sequence[str]
    ) -> None:
        self._expires = time.monotonic() + PROOF_SECONDS
        self._verdicts = {state: case.verdict(state) for state in (State.IDLE, State.WORKING)}
        relation, brief, target = case.relation, case.brief, case.target
        facts = _of_connection(case) | {
            expression: value for each in grounds for expression, value in _of_relation(each).items()
        }
        # One comparison is cheaper to plan than many.
        tests = [f"concat_ws(' ', {', '.join(facts)}) = {literal(' '.join(facts.values()))}"]
        if brief.canary:
            tests.append(f"EXISTS ({brief.canary})")
        if status and known and (order := residue.newest(relation)):
            values = ", ".join(map(literal, dict.fromkeys(known)))
            recent = f"SELECT {status.name}::text FROM {target} {order} LIMIT {NEWEST}"
            tests.append(f"ARRAY({recent}) <@ ARRAY[{values}]")
        proof = "SELECT WHERE " + " AND ".join(tests)
        due = f"FROM {target} WHERE {brief.wanted_now}"
        self._questions = {State.IDLE: [f"{proof} AND NOT EXISTS (SELECT {due})"]}
        if relation.addressable and "update" in relation.granted_whole:
            free = f"xmax = 0 AND ({brief.wanted})"
            sample = f"SELECT ({free}) IS TRUE {due} LIMIT {residue.SAMPLE}"
            self._questions[State.WORKING] = [
                f"LOCK {target} IN ROW EXCLUSIVE MODE",
                f"{proof} AND (SELECT every(free) FROM ({sample}) due (free))",
            ]
        self._order = list(self._questions)

    def take(self, session: Session) -> Op[Verdict | None]:
        """None if it takes a full check to tell."""
        if time.monotonic() > self._expires:
            return None
        for state in self._order:
            *first, question = self._questions[state]
            if session.wire.inside:
                question += (
                    " AND current_setting('transaction_isolation') = 'read committed'"
                    f" AND statement_timestamp() - now() < '{POLL_SECONDS} s'"
                )
            try:
                if (yield from session.ask(*first, question)):
                    self._order = sorted(self._order, key=lambda each: each != state)
                    return self._verdicts[state]
            except Unreachable:
                raise
            except DatabaseError:
                break
        return None


def _of_connection(case: Case) -> dict[str, str]:
    environment, relation = case.environment, case.relation
    facts = {
        "current_user": environment.role,
        "current_database()": environment.database,
        "pg_is_in_recovery()": "f",
        "current_setting('transaction_read_only')": "on" if environment.read_only else "off",
        "current_setting('search_path')": environment.search_path,
    }
    if "." not in case.brief.table:
        facts[f"{literal(relation.alias)}::regclass::oid"] = str(relation.oid)
    for command in case.writes:
        asks = "has_table_privilege" if command == "delete" else "has_any_column_privilege"
        facts[f"{asks}({relation.oid}::oid, '{command}')"] = "t"
    return facts


def _of_relation(relation: Relation) -> dict[str, str]:
    """Only what this relation has needs watching. To gain anything else changes its own row."""
    oid = f"'{relation.oid}'::oid"
    stamps = [name for name, value in relation.stamps.items() if value is not None]
    if not relation.filtered and "policies" in stamps:
        stamps.remove("policies")
    family = "'{" + ",".join(map(str, relation.family)) + "}'::oid[]"
    facts = {
        sql(f"stamp_{name}", oid=oid, family=family, role="current_user"): relation.stamps[name] or ""
        for name in stamps
    }
    facts[f"{literal(relation.name)}::regclass::oid"] = str(relation.oid)
    if relation.secured:
        facts[f"row_security_active({oid})"] = "t" if relation.filtered else "f"
    return facts
