"""The tests by which a function turns callers away, as `auth.uid() IS NULL` does in an RPC."""

from collections.abc import Mapping, Sequence

from andon.db.ops import Op
from andon.errors import DatabaseError
from andon.sight import fixes
from andon.sight.call_graph import Caller, CallGraph
from andon.sight.context import CheckContext
from andon.sight.result import PASSED, CheckResult, Dependencies, merged
from andon.sight.sql import deparse, logic, parser, plpgsql
from andon.sight.sql.catalog import Function
from andon.sight.sql.parser import Tree
from andon.sight.sql.plpgsql import UNKNOWN_OF_THE_ROLE, FunctionAction
from andon.sight.sql.solver import RowCondition, Solver
from andon.sight.sql.summary import DYNAMIC, RowFilter, SqlSummary
from andon.sight.sql.syntax import Tokens, as_role, calls_function, joined, literal, text, unquoted
from andon.sight.sql.transaction import sql
from andon.sight.verdict import State

ROLE_WORDS = {"current_user", "current_role", "session_user", "user", "pg_has_role"}


class CallerConditions:
    """This works out those conditions of some code that depend on the role and its settings."""

    def __init__(self, context: CheckContext, graph: CallGraph, caller: Caller) -> None:
        self._context, self._graph, self._caller = context, graph, caller
        self._solver = Solver(context.transaction, context.relation)
        self.words = ROLE_WORDS | {"current_setting", UNKNOWN_OF_THE_ROLE}
        # What a check must not call, since it writes, or would answer for another role.
        self._closed = {"select", "pg_has_role"} if caller.definer else set()
        if context.audits_by_set_role:
            self._closed.add("session_user")
        self._answers = Dependencies()

    def learn_functions(self) -> Op[None]:
        context, caller = self._context, self._caller
        login = self._closed & {"session_user"}
        for function in {each.oid: each for each in self._graph.functions}.values():
            graph = yield from context.follower.follow_function(function, caller, context.relation)
            writes = any(each.use.command != "select" for each in graph.accesses)
            as_owner = caller.definer and not function.definer
            if any(word in each.folded for each, _ in graph.bodies for word in login):
                self._closed.add(function.bare_name)
            if graph.personal and not writes:
                self.words.add(function.bare_name)
            if (
                writes
                or graph.not_understood
                or (as_owner and (graph.reads_role or graph.accesses))
            ):
                self._closed.add(function.bare_name)

    def matters_in(self, when: Tokens) -> bool:
        return bool(self.words & {*map(unquoted, when)})

    def holds(self, when: Tokens) -> Op[bool | None]:
        """True or False if that is sure on this connection, whatever the rows and arguments."""
        if when == ("true",):
            return True
        if self._caller.definer:
            when = as_role(when, self._caller.role)
        [tree] = yield from self._solver.trees([RowCondition(when, self._cannot_ask)])
        if not self._solver.possible(tree):
            return False
        return None if self._solver.possible(logic.fails(tree)) else True

    def _cannot_ask(self, part: Tokens) -> bool:
        words = {*map(unquoted, part)}
        if plpgsql.is_unknown(part) or words & {"new", "old", *self._closed}:
            return True
        if self.matters_in(part):
            return self._changes_settings
        return "select" in words or calls_function(tuple(w for w in part if w not in ("in", "not")))

    @property
    def _changes_settings(self) -> bool:
        return self._caller.changes_settings or any(
            each.changes_settings for each in self._graph.summaries
        )

    def refusal(self, action: FunctionAction) -> Op[State | None]:
        """An error about a job or an argument is no concern here, unless it is sure to come."""
        holds = yield from self.holds(action.when)
        if holds is None and self.matters_in(action.branch):
            return State.UNPROVEN
        return State.BLIND if holds else None

    def filtered_out(
        self, row_filter: RowFilter, variables: Mapping[str, Tokens]
    ) -> Op[State | None]:
        """Blind if it keeps due jobs from this connection, and unproven if that cannot be told."""
        on_jobs = row_filter.tables == {self._context.relation.bare_name}
        needed = self._needed(row_filter.where, variables, by_rows=on_jobs)
        if not needed:
            return None
        transaction = self._context.transaction
        rows = yield from transaction.attempt(transaction.fetch(f"SELECT {needed}"))
        self._answers |= Dependencies(values={f"({needed})::text": "true"}, evaluated=True)
        if isinstance(rows, DatabaseError) or rows[0][0] is None:
            return State.UNPROVEN
        return None if rows[0][0] else State.BLIND

    def _needed(self, where: Tree, variables: Mapping[str, Tokens], *, by_rows: bool) -> str:
        """What a WHERE asks of the connection, as SQL. Empty if it asks nothing.

        A test that depends on who the worker is, and that cannot be worked out, comes to NULL.
        With `by_rows`, every due job has to pass it, so that the jobs themselves can be asked.
        """
        kind, node = parser.only(where)
        if kind == "BoolExpr":
            word, tests = node["boolop"].removesuffix("_EXPR"), node["args"]
            parts = [
                self._needed(each, variables, by_rows=by_rows and word == "AND") for each in tests
            ]
            if word == "NOT":
                return f"NOT ({parts[0]})" if self._value(tests[0], variables) else ""
            if word == "OR" and any(parts) and not all(parts):
                others = [test for test, part in zip(tests, parts, strict=True) if not part]
                enough = self._let_every_job_through(others) if by_rows else ""
                personal = [test for test in tests if test not in others]
                # A way in for some roles, as in `is_admin() OR queue = $1`, hides no user's jobs.
                if not (enough or "ColumnRef" in dict(parser.walk(personal))):
                    return ""
                parts.append(enough or "NULL::boolean")
            return f" {word} ".join(f"({each})" for each in parts if each)
        if kind == "NullTest" and (value := self._value(node["arg"], variables)):
            return f"{value} {node['nulltesttype'].replace('_', ' ')}"
        if kind == "A_Expr" and node["kind"] == "AEXPR_OP" and parser.names(node["name"]) == ["="]:
            for one, other in (("lexpr", "rexpr"), ("rexpr", "lexpr")):
                if value := self._value(node[one], variables):
                    constant = parser.constant(node[other])
                    # After any SET LOCAL a setting reads '' where it read NULL.
                    test = f"= {literal(constant)}" if constant else "<> ''"
                    return f"({value}::text {test}) IS TRUE"
        if value := self._value(where, variables):
            return f"{value} IS TRUE"
        # A subquery on the jobs is a filter of its own.
        tables = {each["relname"] for key, each in parser.walk(where) if key == "RangeVar"}
        if self._context.relation.bare_name in tables:
            return ""
        names = {each["sval"] for key, each in parser.walk(where) if key == "String"}
        names |= {word for name in names for word in variables.get(name, ())}
        return "NULL::boolean" if names & self.words - {"current_setting", *ROLE_WORDS} else ""

    def _let_every_job_through(self, alternatives: Sequence[Tree]) -> str:
        """Whether each due job passes one of these tests, as SQL. Empty if we cannot ask that."""
        context, relation = self._context, self._context.relation
        columns = {unquoted(name): name for name in relation.column}
        tests = [deparse.row_test(each, columns) for each in alternatives]
        readable = relation.schema_usable and "select" in relation.granted_whole
        # A function's owner may see rows that this role does not.
        if not (readable and all(tests)) or (self._caller.definer and relation.filtered):
            return ""
        missed = f"{context.options.wanted_now} AND ({text(joined('OR', tests))}) IS NOT TRUE"
        return f"NOT EXISTS (SELECT FROM {context.target} WHERE {missed})"

    def _value(self, node: Tree, variables: Mapping[str, Tokens]) -> str:
        """A value that depends on who the worker is, as SQL. Empty for any other."""
        found = deparse.value(node, variables)
        return f"({text(found)})" if self.matters_in(found) and not self._cannot_ask(found) else ""

    def finding(self, state: State, cause: str) -> CheckResult:
        context, role = self._context, self._context.environment.role
        settings = sorted(self._graph.settings_read - {DYNAMIC})
        advice = ["Let this role through in that code, or connect as a role that it accepts."]
        if settings:
            advice.append(fixes.set_in_poll(settings, auditing=context.options.auditing))
        if state is State.UNPROVEN:
            if context.options.canary:
                return CheckResult()
            advice.append(fixes.GIVE_A_CANARY)
        # PostgREST would give this role the claims of its key.
        if settings and context.options.auditing and role == fixes.SERVICE_ROLE:
            state = State.UNPROVEN
        return CheckResult(context.verdict(state, cause, fixes.advice("\n".join(advice))))

    def passed(self) -> Op[CheckResult]:
        values = (
            None if self._context.options.auditing else (yield from self._solver.present_values())
        )
        if values is None:
            return CheckResult()
        return CheckResult(
            None, self._answers | Dependencies(values=values, evaluated=bool(values))
        )


def of_functions(context: CheckContext, graph: CallGraph) -> Op[CheckResult]:
    """Of a claim function, or of one that completes jobs, and of all that it calls."""
    if not graph.personal or not graph.bodies:
        return PASSED
    results = []
    for function, caller in graph.bodies:
        own = yield from context.follower.follow_function(function, caller, context.relation)
        if own.personal:
            conditions = CallerConditions(context, own, caller)
            yield from conditions.learn_functions()
            first = function is graph.bodies[0][0]
            results.append((yield from _of_function(context, conditions, function, caller, first)))
    return merged(*results)


def _of_function(
    context: CheckContext,
    conditions: CallerConditions,
    function: Function,
    caller: Caller,
    outermost: bool,
) -> Op[CheckResult]:
    role, name = context.environment.role, f"function {function.name}"
    actions = [FunctionAction("run", ("true",), sql=function.summary)]
    try:
        if function.language == "plpgsql":
            actions = plpgsql.function_actions(
                function.source, function.signature, conditions.words
            )
    except parser.NotUnderstood as error:
        return conditions.finding(State.UNPROVEN, f"{name} asks who calls it, and has {error}")
    # For each statement that changes jobs, whether the worker gets to it.
    reached = []
    for action in actions:
        if action.kind == "raise" and conditions.matters_in(action.when):
            if state := (yield from conditions.refusal(action)):
                # A helper may be called only for other roles.
                sure = state is State.BLIND and outermost
                cause = f'{name} {"refuses" if sure else "may refuse"} role "{role}"'
                return conditions.finding(State.BLIND if sure else State.UNPROVEN, cause)
        elif action.sql:
            graph = yield from context.follower.follow(action.sql, caller, context.relation, name)
            if not any(each.oid in context.relation.family for each in graph.accesses):
                continue
            asks = conditions.matters_in(action.when)
            runs = (yield from conditions.holds(action.when)) if asks else True
            for row_filter in action.sql.filters if runs is not False else ():
                if context.relation.bare_name in row_filter.tables and (
                    state := (yield from conditions.filtered_out(row_filter, action.variables))
                ):
                    changes = graph.writes_to(context.relation.family)
                    sure = bool(state is State.BLIND and runs and changes)
                    hides = "hides" if sure else "may hide"
                    cause = (
                        f'{name} picks jobs by who calls it, and {hides} jobs from role "{role}"'
                    )
                    return conditions.finding(State.BLIND if sure else State.UNPROVEN, cause)
            if graph.writes_to(context.relation.family):
                reached.append(
                    (runs is not False and UNKNOWN_OF_THE_ROLE not in action.when) or runs
                )
    if reached and not any(reached):
        sure = None not in reached
        cause = f'{name} {"changes" if sure else "may change"} no job for role "{role}"'
        return conditions.finding(State.BLIND if sure else State.UNPROVEN, cause)
    return (yield from conditions.passed())


def of_view(
    context: CheckContext, graph: CallGraph, caller: Caller, read: SqlSummary, name: str
) -> Op[CheckResult]:
    if not graph.personal:
        return PASSED
    conditions = CallerConditions(context, graph, caller)
    yield from conditions.learn_functions()
    for row_filter in read.filters:
        if (yield from conditions.filtered_out(row_filter, {})):
            cause = f"{name} picks rows by who reads it, and may hide some from the worker"
            return conditions.finding(State.UNPROVEN, cause)
    return (yield from conditions.passed())


def unset_settings(context: CheckContext, graph: CallGraph, user: str) -> Op[CheckResult]:
    names = sorted({name for each in graph.summaries for name in each.settings_needed})
    sets = any(each.changes_settings for each in graph.summaries)
    if not names or sets or any(caller.changes_settings for _, caller in graph.bodies):
        return PASSED
    unset = [name for (name,) in (yield from context.transaction.fetch(sql("unset"), names))]
    if not unset:
        return CheckResult(None, Dependencies(values={_is_set(name): "t" for name in names}))
    cause = f"{user} reads {', '.join(unset)}, which is not set on this connection"
    advice = "Set it inside the transaction of each poll. To an audit, give it with --set."
    return CheckResult(context.unproven(cause, fixes.advice(advice)))


def _is_set(name: str) -> str:
    return f"current_setting({literal(name)}, true) IS NOT NULL"
