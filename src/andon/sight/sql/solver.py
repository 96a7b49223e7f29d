"""Asking PostgreSQL what the parts of a condition that need no row come to, on this connection."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from andon.db.ops import Op
from andon.errors import DatabaseError
from andon.sight.sql import logic
from andon.sight.sql.catalog import Relation
from andon.sight.sql.logic import ANYTHING, FALSE, NULL, TRUE, Leaf, Node
from andon.sight.sql.syntax import CLOCK, ROW, Tokens, columns_of, conjuncts, joined, split, text
from andon.sight.sql.transaction import DENIED, CheckTransaction, sql

MOST_VALUES = 200
# A plan refers to its subqueries by number, and a random value proves nothing of the next one.
UNREPEATABLE = {"SubPlan", "InitPlan", "random", "gen_random_uuid", "nextval"}


def repeatable(words: Tokens) -> bool:
    return not any(word in UNREPEATABLE or word[0] == "$" for word in words)


@dataclass(frozen=True)
class RowCondition:
    """Something that a row must pass."""

    words: Tokens
    # Picks out the parts that another role evaluates, so that our own answer would not count.
    foreign: Callable[[Tokens], bool] = lambda _: False


class Solver:
    """The solver has PostgreSQL evaluate parts of conditions, so that logic can settle them."""

    def __init__(self, transaction: CheckTransaction, relation: Relation) -> None:
        self._transaction = transaction
        # The expressions whose values were used. None if a change would escape a cached check.
        self._assumed: dict[str, str | None] | None = {}
        # What they came to, apart from the time.
        self.answers: list[object] = []
        # Those that this role may not name. A policy runs them all the same.
        self.denied: set[Leaf] = set()
        self._never_null = [(ROW, ".", each.name) for each in relation.columns if each.not_null]
        self._collated = {each.name for each in relation.columns if each.own_collation}

    def present_values(self) -> Op[dict[str, str] | None]:
        """The expressions that the trees rest on, with their values, if those can be watched."""
        if not self._assumed:
            return None if self._assumed is None else {}
        transaction = self._transaction
        rows = yield from transaction.attempt(
            transaction.fetch("SELECT " + ", ".join(self._assumed))
        )
        if isinstance(rows, DatabaseError):
            return None
        pairs = zip(self._assumed.items(), rows[0], strict=True)
        return {expression: known or value for (expression, known), value in pairs}

    def possible(self, *conditions: Node) -> bool:
        return logic.possible(conditions, self._never_null)

    def trees(self, conditions: Sequence[RowCondition]) -> Op[list[Node]]:
        """Only trees from one call may be used together, since they share an order of values."""
        trees = [logic.parse(condition.words) for condition in conditions]
        compared: dict[Tokens, list[Leaf]] = defaultdict(list)
        asked: dict[Tokens, list[Leaf]] = defaultdict(list)
        for condition, tree in zip(conditions, trees, strict=True):
            for leaf in logic.leaves(tree):
                if leaf.truth != ANYTHING or leaf.ranks is not None:
                    continue
                if not repeatable(leaf.words) or condition.foreign(leaf.words):
                    # It shares its variable with no leaf that merely looks the same.
                    leaf.words += (str(id(leaf)),)
                elif ROW not in leaf.words:
                    asked[leaf.words].append(leaf)
                elif leaf.value and not columns_of(leaf.term) & self._collated:
                    compared[leaf.term].append(leaf)
                elif relaxed := _without_the_row(leaf.words):
                    asked[relaxed].append(leaf)
        for question, group in asked.items():
            yield from self._answer(question, group)
        needed = {leaf for tree in trees for leaf in logic.leaves(tree, negated=False)}
        for group in compared.values():
            yield from self._rank(group, needed)
        return trees

    def _answer(self, question: Tokens, group: list[Leaf]) -> Op[None]:
        rows = yield from self._transaction.attempt(
            self._transaction.fetch(f"SELECT ({text(question)})::boolean")
        )
        self._note_denial(rows, group)
        if not isinstance(rows, DatabaseError):
            truth = {True: TRUE, False: FALSE, None: NULL}[rows[0][0]]
            known = {TRUE: "'true'", FALSE: "'false'", NULL: "NULL"}[truth]
            self.answers.append(truth)
            self._note(("(", *question, ")", "::", "boolean"), known)
            for leaf in group:
                if leaf.words == question or truth == FALSE:
                    leaf.truth = truth

    def _note_denial(self, rows: object, group: list[Leaf]) -> None:
        if isinstance(rows, DatabaseError) and rows.sqlstate == DENIED:
            self.denied.update(group)

    def _note(self, words: Tokens, value: str | None = None) -> None:
        if any(CLOCK.fullmatch(word) for word in words):
            self._assumed = None
        elif self._assumed is not None:
            self._assumed[f"quote_nullable(({text(words)})::text)"] = value

    def _rank(self, group: list[Leaf], needed: Collection[Leaf]) -> Op[None]:
        sources = list(dict.fromkeys((leaf.quantifier, leaf.value) for leaf in group))
        if len(sources) == 1 and not sources[0][0] and _is_plain(sources[0][1]):
            for leaf in group:
                leaf.ranks = [1]
            return
        selects = []
        for number, (quantifier, words) in enumerate(sources):
            value = text(words)
            if not _is_plain(words) or words[0][0] != "'":
                self._note(("ARRAY", *words) if quantifier == "in" else words)
            if quantifier == "in":
                selects.append(f"SELECT {number}, * FROM {value} AS members")
            elif quantifier:
                selects.append(f"SELECT {number}, unnest({value})")
                selects.append(f"SELECT {number}, NULL WHERE {value} IS NULL")
            else:
                selects.append(f"SELECT {number}, {value}")
        statement = sql("ranks", values=" UNION ALL ".join(selects), limit=MOST_VALUES)
        rows = yield from self._transaction.attempt(self._transaction.fetch(statement))
        self._note_denial(rows, group)
        if isinstance(rows, DatabaseError) or len(rows) == MOST_VALUES:
            return
        timeless = [not any(map(CLOCK.fullmatch, words)) for _, words in sources]
        self.answers += [(source, value) for source, _, value in rows if timeless[source]]
        for leaf in group:
            number = sources.index((leaf.quantifier, leaf.value))
            leaf.ranks = [rank for source, rank, _ in rows if source == number]
            # After any SET LOCAL a setting reads '' where it read NULL, and is just as unset.
            unset = "current_setting" in leaf.value and not leaf.quantifier
            if unset and leaf.operator == "=" and leaf in needed:
                empty = any(source == number and found == "" for source, _, found in rows)
                leaf.ranks = [logic.NO_VALUE] if empty else leaf.ranks


def _is_plain(value: Tokens) -> bool:
    """A constant or the time, which is surely not NULL."""
    return value == ("now", "(", ")") or (value[0][0] == "'" and len(value) in (1, 3))


def _without_the_row(words: Tokens) -> Tokens | None:
    """An EXISTS without its tests of our row. If that finds nothing, neither does the original."""
    if words[:3] != ("EXISTS", "(", "SELECT"):
        return None
    head, *rest = split(words[2:-1], "where")
    if len(rest) != 1 or ROW in head or {"GROUP", "HAVING", "UNION", "EXCEPT"} & set(words):
        return None
    kept = [part for part in conjuncts(rest[0]) if ROW not in part]
    return ("EXISTS", "(", *head, "WHERE", *joined("AND", kept), ")")
