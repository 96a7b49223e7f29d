"""Do the due rows meet the requirements? By logic where that settles it, else by the rows."""

import json
import re
import time
from collections.abc import Iterable, Sequence

from andon.db.ops import Op
from andon.errors import DatabaseError
from andon.sight import fixes
from andon.sight.access_path import Layer
from andon.sight.checks import hidden_rows
from andon.sight.checks.hidden_rows import HiddenRows
from andon.sight.checks.policies import TRUE, Requirement, combined_fix
from andon.sight.context import CheckContext, HiddenRowCount
from andon.sight.result import CheckResult, Dependencies, worst
from andon.sight.sql import catalog, logic
from andon.sight.sql.logic import ANYTHING, NULL, Node
from andon.sight.sql.solver import RowCondition, Solver
from andon.sight.sql.syntax import ROW, Tokens, columns_of, joined, live, text
from andon.sight.sql.transaction import DENIED, MISTAKES, TIMED_OUT, sql
from andon.sight.verdict import Verdict

# A count that takes longer than this is followed by a rest of so many times its length.
CHEAP_SECONDS = 0.05
REST = 10
SMALL_PAGES = 50
ASK_FOR_TRIAL = "Pass trial=True (--trial) to try a claim and roll it back. That fires triggers."
DECLARE_CLAIM = """If a claim is not as assumed, declare it: claim="status = 'busy'" (--claim)."""


class RequirementCheck:
    """Finds out whether the due rows meet every requirement on their way."""

    def __init__(
        self,
        context: CheckContext,
        requirements: Sequence[Requirement],
        bottom: Layer,
        *,
        sees: bool,
    ) -> None:
        """`sees` is false if this role's own view of the rows says nothing about them."""
        self._context = context
        self._bottom = bottom
        self._table = bottom.relation
        self._sees = sees
        self._requirements = list(requirements)
        self._trees: dict[Requirement, Node] = {}
        self._wanted: Node | None = None

    def run(self) -> Op[CheckResult]:
        context = self._context
        solver = Solver(context.transaction, context.relation)
        # A policy FOR ALL makes several requirements.
        alike: dict[tuple[Tokens, bool, int], RowCondition] = {}
        for requirement in self._requirements:
            alike.setdefault(_identity(requirement), requirement.condition)
        wanted, *trees = yield from solver.trees(
            [RowCondition(context.wanted or TRUE), *alike.values()]
        )
        self._wanted = wanted if context.wanted else None
        if not solver.possible(wanted):
            return CheckResult(self._nothing_wanted())
        failing = {
            identity: tree
            for identity, tree in zip(alike, trees, strict=True)
            if solver.possible(wanted, logic.fails(tree))
        }
        self._trees = {
            each: failing[_identity(each)]
            for each in self._requirements
            if _identity(each) in failing
        }
        if not self._trees:
            values = None if context.options.auditing else (yield from solver.present_values())
            if values is None:
                return CheckResult()
            return CheckResult(None, Dependencies(values=values, evaluated=True))
        # The requirements that no due job at all can meet.
        impossible = {key for key, tree in failing.items() if not solver.possible(wanted, tree)}
        closed = [each for each in self._trees if _identity(each) in impossible]
        sure = [each for each in self._trees if each.sure]
        if first := [each for each in closed if each.sure][:1]:
            return CheckResult((yield from self._found(first, "none")))
        if len(failing) > 1 and not solver.possible(wanted, *(self._trees[each] for each in sure)):
            return CheckResult((yield from self._found(sure, "none")))
        by_rows = yield from self._rate_limited(solver.answers)
        unread = [each for each in sure if solver.denied & {*logic.leaves(self._trees[each])}]
        if unread and not by_rows and not (yield from self._has_row_that_passes(unread)):
            by_rows = self._doubt(unread, "judging that takes USAGE on the schemas it names")
        return CheckResult(worst(by_rows, self._doubt(closed)))

    def _has_row_that_passes(self, requirements: Sequence[Requirement]) -> Op[bool]:
        """If they test a due column, only a due row counts: a finished one may pass for that."""
        context = self._context
        tested = {name for each in requirements for name in columns_of(each.condition.words)}
        due = columns_of(context.wanted or ())
        wanted = context.options.wanted if due and tested & {*due, "*"} else "true"
        seen = yield from context.transaction.attempt(
            context.transaction.fetch(f"SELECT FROM {context.target} WHERE {wanted} LIMIT 1")
        )
        return not isinstance(seen, DatabaseError) and bool(seen)

    def _nothing_wanted(self) -> Verdict:
        return self._context.blind(
            f"no row can satisfy {self._context.options.wanted} on this connection",
            fixes.advice("Set what that condition reads, in the transaction of the poll."),
        )

    def _rate_limited(self, answers: object) -> Op[Verdict | None]:
        context = self._context
        if not self._sees:
            return self._doubt(list(self._trees))
        tests = [answers, *(requirement.condition.words for requirement in self._trees)]
        subject = (
            context.environment.database,
            context.environment.role,
            context.relation.oid,
            tests,
        )
        last, began = context.history.last_count, time.monotonic()
        if last and last.subject == subject and began < last.next_at:
            if last.verdict or last.hidden_there == (
                yield from hidden_rows.since(context, last.from_page)
            ):
                return last.verdict
            return self._doubt(list(self._trees), "new rows are hidden since the last count")
        [(pages,)] = yield from context.transaction.fetch(sql("pages"), self._table.family)
        large = pages > SMALL_PAGES
        verdict = yield from self._by_rows(large=large)
        if large and (took := time.monotonic() - began) > CHEAP_SECONDS:
            there = yield from hidden_rows.since(context, pages - 1)
            rested = time.monotonic() + took * REST
            context.history.last_count = HiddenRowCount(subject, rested, verdict, pages - 1, there)
        return verdict

    def _by_rows(self, *, large: bool) -> Op[Verdict | None]:
        # What a function's owner cannot see, we can test on the rows that we see ourselves.
        unseen = [
            requirement
            for requirement in self._trees
            if requirement.step == "see" and not requirement.layer.function
        ]
        passed = {requirement.condition.words for requirement in unseen}
        verdict = (yield from self._count(unseen, large=large)) if unseen else None
        for requirement in self._trees:
            if requirement.condition.words not in passed:
                passed.add(requirement.condition.words)
                verdict = worst(verdict, (yield from self._test(requirement)))
        return verdict

    def _count(self, requirements: Sequence[Requirement], *, large: bool) -> Op[Verdict | None]:
        context = self._context
        found = yield from context.transaction.attempt(
            hidden_rows.find(context, self._table, self._wanted, large=large)
        )
        if isinstance(found, DatabaseError):
            return (yield from self._failed(requirements, found))
        if found is HiddenRows.NONE:
            return None
        if found is HiddenRows.DUE:
            return (yield from self._found(requirements, "some"))
        tested = {
            name for requirement in requirements for name in columns_of(requirement.condition.words)
        }
        if not tested & (due := columns_of(context.wanted or ())):
            if found is HiddenRows.WAITING:
                return (yield from self._found(requirements, "waiting"))
            if self._divides_by_owner(requirements, due):
                return (yield from self._found(requirements, "rows"))
        behind = yield from self._behind_the_view(requirements)
        if behind is None:
            return self._doubt(requirements, "rows are hidden, and some of them may be due")
        return (yield from self._found(requirements, "some")) if behind else None

    def _divides_by_owner(self, requirements: Sequence[Requirement], due: Iterable[str]) -> bool:
        """A hidden row's enum status cannot be tested. But a policy that hides rows for whose
        they are, not for a flag that could mean finished, will hide that owner's due jobs too.
        """
        relation = self._context.relation
        enum = any(column.labels for name in due if (column := relation.column.get(name)))
        leaves = (
            leaf for requirement in requirements for leaf in logic.leaves(self._trees[requirement])
        )
        return enum and relation.is_table and any(leaf.operator == "=" for leaf in leaves)

    def _behind_the_view(self, requirements: Sequence[Requirement]) -> Op[bool | None]:
        """Whether a view's filter hides a due row. None unless this role can read its table."""
        context, table = self._context, self._table
        if not context.wanted or any(
            requirement.command or requirement.layer.reason for requirement in requirements
        ):
            return None
        if (yield from catalog.relation(table.oid)).filtered:
            return None
        passes = joined("AND", [requirement.condition.words for requirement in requirements])
        columns = (f"{name} AS {self._bottom.lift((ROW, '.', name))[2]}" for name in table.column)
        source = "ONLY " * self._bottom.without_children + table.name
        found = yield from context.transaction.attempt(
            context.transaction.fetch(
                f"SELECT FROM (SELECT {', '.join(columns)} FROM {source}) AS {ROW} "
                f"WHERE ({live(text(context.wanted))}) "
                f"AND ({text(passes)}) IS NOT TRUE LIMIT 1"
            )
        )
        return None if isinstance(found, DatabaseError) else bool(found)

    def _test(self, requirement: Requirement) -> Op[Verdict | None]:
        context, words = self._context, requirement.condition.words
        if any(
            requirement.condition.foreign(leaf.words)
            for leaf in logic.leaves(self._trees[requirement])
        ):
            return self._doubt([requirement])
        columns = ", ".join(name for name in columns_of(words) if name != "*")
        failing = yield from context.transaction.attempt(
            context.transaction.fetch(
                f"SELECT FROM (SELECT {columns} FROM {context.target} "
                f"WHERE {context.options.wanted} OFFSET 0) AS {ROW} "
                f"WHERE ({text(words)}) IS NOT TRUE LIMIT 1"
            )
        )
        if isinstance(failing, DatabaseError):
            if requirement.trigger or failing.sqlstate in (*MISTAKES, DENIED):
                return self._doubt([requirement])
            return (yield from self._failed([requirement], failing))
        if not failing:
            return None
        if not requirement.sure:
            return self._doubt([requirement])
        return (yield from self._found([requirement], "some"))

    def _failed(
        self, requirements: Sequence[Requirement], error: DatabaseError
    ) -> Op[Verdict | None]:
        if error.sqlstate == TIMED_OUT:
            took = f"counting the hidden rows took over {self._context.options.timeout:g} s"
            return self._doubt(requirements, f"{took}, which an index on the due columns would fix")
        return (yield from self._found(requirements, "none", f", which fails: {error}"))

    def _who(self, requirement: Requirement) -> str:
        layer = requirement.layer
        return layer.who if requirement.command else f'role "{layer.caller}"'

    def _doubt(self, requirements: Sequence[Requirement], why: str = "") -> Verdict | None:
        if self._context.options.trial and self._sees:
            requirements = [each for each in requirements if not each.trigger]
        if not requirements:
            return None
        requirement = requirements[0]
        name = self._context.relation.name
        cause = f"{self._who(requirement)} may be unable to {requirement.step} jobs of {name}"
        cause += f": {'; '.join(dict.fromkeys(each.what for each in requirements))}"
        hint = ASK_FOR_TRIAL if requirement.trigger else "" if requirement.sure else DECLARE_CLAIM
        fixable = [each for each in self._trees if not each.trigger or each.other_tables]
        fix = fixes.lines(
            combined_fix(self._context, fixable),
            fixes.advice(hint),
            _hints(self._context, requirements, "none"),
        )
        return self._context.unproven(cause + (f"; {why}" if why else ""), fix)

    def _found(
        self, requirements: Sequence[Requirement], extent: str, note: str = ""
    ) -> Op[Verdict]:
        context, requirement = self._context, requirements[0]
        reach = {
            "none": f"can {requirement.step} none of the jobs in {context.relation.name}",
            "waiting": f"cannot see some waiting jobs in {context.relation.name}",
            "rows": f"cannot see some rows of {context.relation.name}, nor any due job like them",
            "some": f"cannot {requirement.step} some due jobs in {context.relation.name}",
        }
        whats = dict.fromkeys(each.what for each in requirements)
        if requirement.command and requirement.step == "see" and not note and extent == "none":
            note = _null_here(self._trees[requirement])
        cause = f"{self._who(requirement)} {reach[extent]}: {'; '.join(whats)}{note}"
        if (yield from self._lacks_request(requirement)):
            claims = json.dumps({"role": context.environment.role})
            advice = (
                "PostgREST sets the claims of each request. To audit such a worker, give them:\n"
                f"--set 'request.jwt.claims={claims}'\n"
                "A worker that connects directly has none, and is blind."
            )
            return context.unproven(cause, fixes.advice(advice))
        if requirement.command and (yield from self._set_role_leaked(requirement)):
            login = context.environment.login
            cause += f'. The connection logged in as "{login}", and a SET ROLE is in force'
            where = (
                "Run this on the worker's connection, and change that SET ROLE to SET LOCAL ROLE."
            )
            return context.blind(cause, fixes.lines(fixes.advice(where), fixes.RESET_ROLE))
        fixable = [
            each
            for each in self._trees
            if each in requirements or each.other_tables or not each.trigger
        ]
        return context.blind(
            cause,
            fixes.lines(combined_fix(context, fixable), _hints(context, requirements, extent)),
        )

    def _lacks_request(self, requirement: Requirement) -> Op[bool]:
        """An audit of the service role, without the settings that PostgREST would give it."""
        context = self._context
        if not context.options.auditing or context.environment.role != fixes.SERVICE_ROLE:
            return False
        if not any(name.startswith("request.") for name in _settings([requirement])):
            return False
        [(claims,)] = yield from context.transaction.fetch(sql("request_claims"))
        return not claims

    def _set_role_leaked(self, requirement: Requirement) -> Op[bool]:
        environment = self._context.environment
        if (
            environment.role == environment.login
            or self._context.options.auditing
            or requirement.layer.reason
        ):
            return False
        own = yield from catalog.relation(requirement.layer.relation.oid, environment.login)
        allowed = any(each.applies and each.using == "true" for each in own.policies)
        return own.exemption != "superuser" and bool(own.exemption or allowed)


def _identity(requirement: Requirement) -> tuple[Tokens, bool, int]:
    return requirement.condition.words, requirement.trigger, id(requirement.layer)


def _null_here(tree: Node) -> str:
    nulls = [leaf.truth == NULL or leaf.ranks == [None] for leaf in logic.leaves(tree)]
    settled = [leaf.truth != ANYTHING for leaf in logic.leaves(tree)]
    if any(nulls):
        return ", which comes to NULL on this connection"
    if any(leaf.ranks == [logic.NO_VALUE] for leaf in logic.leaves(tree)):
        return ", and that setting is empty on this connection"
    words = {word for leaf in logic.leaves(tree) for word in leaf.words}
    return ", which is false on this connection" if all(settled) and words != {"false"} else ""


def _settings(requirements: Sequence[Requirement]) -> list[str]:
    whats = " ".join(each.what for each in requirements)
    named = re.findall(r"current_setting\('([^']+)'", whats)
    return list(dict.fromkeys([*named, *(name for each in requirements for name in each.settings)]))


def _hints(context: CheckContext, requirements: Sequence[Requirement], extent: str) -> str:
    hints = []
    if settings := _settings(requirements):
        hints.append(fixes.set_in_poll(settings, auditing=context.options.auditing))
    if extent != "none" and requirements[0].command and not context.options.only:
        hints.append("If this worker is meant to get just those rows, declare them with only.")
    return fixes.advice("\n".join(hints))
