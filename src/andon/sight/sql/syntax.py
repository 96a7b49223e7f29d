"""Conditions as tokens, so that their pieces can be sent back to PostgreSQL.

What it prints (a policy, a view, a plan) has every operator in parentheses, so splitting at the top
level is exact. What people wrote goes through `parser` first. Its library cannot serve here: it has
no scanner, its trees do not say where a node ends, and it refuses the filters of a plan.
"""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from andon.errors import UsageError

Tokens: TypeAlias = tuple[str, ...]

# Every condition names the row that it tests by this alias, wherever it came from.
ROW = "andon_row"
LONGEST = 100_000
DEEPEST = 50
CLOCK = re.compile(r"(?i)now|\w+_timestamp|current_(date|time)|localtime(stamp)?|age")

_TOKEN = re.compile(
    r"""  --[^\n\r]*
        | [Ee]'(?:[^'\\]|\\.|'')*' | '(?:[^']|'')*' | "(?:[^"]|"")*"
        | \$(?P<tag>(?:[^\W\d]\w*)?)\$ .*? \$(?P=tag)\$
        | \d+(?:\.\d+)?(?:[Ee][-+]?\d+)? | [\w$]+ | :: | := | /\*
        | (?:(?!--|/\*)[-+*/<>=~!@\#%^&|`?])+ | \S
    """,
    re.VERBOSE | re.DOTALL,
)
_COMMENT_EDGE = re.compile(r"/\*|\*/")
_DEPTH = {"(": 1, "[": 1, "case": 1, ")": -1, "]": -1, "end": -1}
_BEFORE_A_NON_COLUMN = {".", "::", "as", "time", "character", "double", "collate"}
_LIVE_CLOCK = {
    "current_timestamp": "statement_timestamp()",
    "localtimestamp": "statement_timestamp()::timestamp",
    "current_date": "statement_timestamp()::date",
}


class SqlToken(NamedTuple):
    text: str
    start: int

    @property
    def is_comment(self) -> bool:
        return self.text.startswith("--") or (self.text.startswith("/*") and len(self.text) > 2)


def _with_comments(sql: str) -> Iterator[SqlToken]:
    end = 0
    while found := _TOKEN.search(sql, end):
        end, depth = found.end(), 1
        # Comments nest, which no pattern can follow. One that is never closed stays a bare `/*`.
        for edge in _COMMENT_EDGE.finditer(sql, end) if found[0] == "/*" else ():
            depth += 1 if edge[0] == "/*" else -1
            if not depth:
                end = edge.end()
                break
        yield SqlToken(sql[found.start() : end], found.start())
        if found[0] == "/*" and depth:
            return


def scan(sql: str) -> Iterator[SqlToken]:
    return (token for token in _with_comments(sql) if not token.is_comment)


def _replaced(sql: str, replace: Callable[[SqlToken], str]) -> str:
    parts: list[str] = []
    end = 0
    for token in _with_comments(sql):
        parts += (sql[end : token.start], replace(token))
        end = token.start + len(token.text)
    return "".join(parts) + sql[end:]


@functools.lru_cache(256)
def tokens(sql: str) -> Tokens:
    return tuple(token.text for token in scan(sql))


def text(words: Tokens) -> str:
    return " ".join(words)


@functools.lru_cache(256)
def lower(words: Tokens) -> Tokens:
    """Fold the case of everything but strings and quoted names, as PostgreSQL does."""
    return tuple(word if word[-1] in "'\"$" else word.lower() for word in words)


@functools.lru_cache(256)
def top_level(words: Tokens) -> Sequence[tuple[int, str]]:
    """The tokens outside any brackets or CASE, in lower case, with their positions."""
    depth, found = 0, []
    for index, word in enumerate(map(str.lower, words)):
        change = _DEPTH.get(word, 0)
        depth += change
        if not depth and not change:
            found.append((index, word))
    return found


def split(words: Tokens, separator: str) -> list[Tokens]:
    cuts = [index for index, word in top_level(words) if word == separator]
    edges = zip([-1, *cuts], [*cuts, len(words)], strict=True)
    return [words[start + 1 : end] for start, end in edges]


def closing(words: Tokens, start: int) -> int:
    """The position of the parenthesis that closes the one at `start`."""
    depth = 0
    for index in range(start, len(words)):
        depth += (words[index] == "(") - (words[index] == ")")
        if not depth:
            return index
    return len(words)


def is_subquery(words: Tokens) -> bool:
    return len(words) > 1 and words[0] == "(" and words[1].lower() in ("select", "with", "values")


def unwrap(words: Tokens) -> Tokens:
    """Drop enclosing parentheses, except a subquery's own."""
    while words[:1] == ("(",) and closing(words, 0) == len(words) - 1 and not is_subquery(words):
        words = words[1:-1]
    return words


def conjuncts(words: Tokens) -> list[Tokens]:
    parts = split(unwrap(words), "and")
    return parts if len(parts) == 1 else [each for part in parts for each in conjuncts(part)]


def joined(operator: str, parts: Collection[Tokens]) -> Tokens:
    if not parts:
        return ("true",) if operator == "AND" else ("false",)
    return tuple(word for part in parts for word in (operator, "(", *part, ")"))[1:]


def on_row(words: Tokens, qualifier: str, columns: Collection[str]) -> Tokens:
    """Name the columns of a printed condition as `ROW.column`. Subqueries qualify all theirs."""
    result: list[str] = []
    inside_until = -1
    for index, word in enumerate(words):
        before = words[index - 1].lower() if index else ""
        after = words[index + 1] if index + 1 < len(words) else ""
        if index > inside_until and is_subquery(words[index : index + 2]):
            inside_until = closing(words, index)
        if word == qualifier and after == "." and before not in (".", "::", "from", "join"):
            result.append(ROW)
        elif (
            word in columns
            and index > inside_until
            and before not in _BEFORE_A_NON_COLUMN
            and after not in ("(", ".", "=>")
        ):
            result += (ROW, ".", word)
        else:
            result.append(word)
    return tuple(result)


def calls_function(words: Tokens) -> bool:
    """Whether a printed condition calls anything but the clock. Keywords print in capitals."""
    return any(
        after == "(" and re.fullmatch(r'[a-z_][\w$]*|".*"', word) and not CLOCK.fullmatch(word)
        for word, after in itertools.pairwise(words)
    )


def columns_of(words: Tokens, row: str = ROW) -> set[str]:
    return {words[at + 2] for at in range(len(words) - 2) if words[at : at + 2] == (row, ".")}


def substitute(words: Tokens, values: Mapping[str, Tokens], row: str = ROW) -> Tokens:
    """Put values in place of some of a row's columns."""
    result: list[str] = []
    for word in words:
        if word in values and result[-2:] == [row, "."]:
            result[-2:] = values[word]
        else:
            result.append(word)
    return tuple(result)


def as_role(words: Tokens, role: str) -> Tokens:
    """Put a role's name in place of CURRENT_USER, to evaluate a condition as that role."""
    names = dict.fromkeys(("current_user", "current_role"), (literal(role), "::", "name"))
    return tuple(new for word in words for new in names.get(word.lower(), (word,)))


def strings(words: Tokens) -> list[str]:
    """The values of the string constants, with the members of any that spell an array."""
    found = [word[1:-1].replace("''", "'") for word in words if word[0] == "'"]
    return [
        member.strip('"')
        for value in found
        for member in (value[1:-1].split(",") if value.startswith("{") else [value])
    ]


def literal(value: str) -> str:
    quoted = "'" + value.replace("'", "''") + "'"
    return "E" + quoted.replace("\\", "\\\\") if "\\" in value else quoted


def portable(sql: str, *, standard_strings: bool = True) -> str:
    """The same SQL, spelled so that it does not depend on standard_conforming_strings."""

    def escape(token: SqlToken) -> str:
        word = token.text
        if word[0] != "'" or "\\" not in word or sql.endswith("&", 0, token.start):
            return word
        return " E" + (word.replace("\\", "\\\\") if standard_strings else word)

    return _replaced(sql, escape)


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def unquoted(name: str) -> str:
    return name[1:-1].replace('""', '"') if name.startswith('"') else name.lower()


def clean(label: str, sql: object, lead: str = "where") -> str:
    """A user's fragment, without comments, and sure not to reach outside its parentheses."""
    if not isinstance(sql, str) or len(sql) > LONGEST or "\0" in sql:
        raise UsageError(f"{label} must be SQL in a string of at most {LONGEST:,} characters.")
    sql = _replaced(sql, lambda token: " " if token.is_comment else token.text)
    sql = re.sub(rf"(?i)^{lead}\b", "", sql.strip()) if lead else sql
    sql = sql.strip().rstrip("; \t\r\n")
    depth = 0
    for word in tokens(sql):
        depth += (word == "(") - (word == ")")
        if word == ";":
            raise UsageError(f"{label} has a semicolon in it. It must be a single piece of SQL.")
        if word in ("'", '"', "/*") or re.fullmatch(r"\$(?!\d)\w*\$", word):
            raise UsageError(f"{label} has a {word} that is never closed: {sql}")
        if depth > DEEPEST:
            raise UsageError(f"{label} nests parentheses more than {DEEPEST} deep.")
        if depth < 0:
            break
    if depth:
        raise UsageError(f"{label} has unbalanced parentheses: {sql}")
    if not sql:
        raise UsageError(f"{label} is empty.")
    return sql


@functools.lru_cache(64)
def live(sql: str) -> str:
    """The condition by a clock that does not stand still in a transaction, as `now()` does."""

    def replace(token: SqlToken) -> str:
        word = token.text.lower()
        if word not in ("now", "transaction_timestamp", *_LIVE_CLOCK):
            return token.text
        if sql[token.start + len(word) :].lstrip().startswith("("):
            return token.text if word in _LIVE_CLOCK else "statement_timestamp"
        return _LIVE_CLOCK.get(word, token.text)

    return _replaced(sql, replace)
