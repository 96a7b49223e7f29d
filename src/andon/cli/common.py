"""What every subcommand shares: options, output and exit codes."""

import re
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, NoReturn

import typer

from andon.errors import AndonError, UsageError
from andon.observe.text import printable

FINDING = 1
BAD_USAGE = 2
UNCONFIRMED = 3

Db = Annotated[
    str | None,
    typer.Option("--db", metavar="URL", help="The database. Default: ANDON_DATABASE_URL."),
]
ScopeOrKind = Annotated[
    str | None,
    typer.Argument(metavar="[SCOPE]", help="tenant:acme, or tenant:* for each tenant apart."),
]
Http = Annotated[
    str | None, typer.Option(metavar="[HOST:]PORT", help="Serve /livez, /healthz and /metrics.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def repeated(option: str, values: list[str] | None) -> list[str]:
    """The values of an option that is repeated. Commas would join several into one wrong name."""
    # A scope's own name may hold a comma, so only one before another KIND: is taken for a list.
    separator = r",(?=\s*[\w-]+:)" if option == "--scope" else ","
    for value in values or ():
        if len(parts := re.split(separator, value)) > 1:
            apart = " ".join(f"{option} {part.strip()}" for part in parts)
            raise UsageError(f"{option} takes one name. For several, repeat it: {apart}")
    return values or []


def say(text: str = "") -> None:
    """Print text that may hold a user's own, with control characters made harmless."""
    print(printable(text, keep="\n"), flush=True)


def warn(text: str) -> None:
    print(printable(text, keep="\n"), file=sys.stderr, flush=True)


def figure(count: int, exact: bool) -> str:
    return str(count) if exact else f"~{count}"


def print_json(value: object) -> None:
    import msgspec

    print(msgspec.json.format(msgspec.json.encode(value)).decode(), flush=True)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns. Nothing is cut or wrapped, so that every value can be copied."""
    cells = [[printable("" if cell is None else str(cell)) for cell in row] for row in rows]
    lines = [[name.upper() for name in header], *cells]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def fail(error: AndonError) -> NoReturn:
    warn(f"error: {error}")
    sys.exit(BAD_USAGE if isinstance(error, UsageError) else FINDING)
