"""Which database: from a URL as people write it to what libpq takes."""

import os
import re
import traceback
from collections.abc import Callable
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from andon.db.names import SPACES
from andon.errors import Unreachable, UsageError

ENVIRONMENT_VARIABLE = "ANDON_DATABASE_URL"

# Prisma's and Supabase's. None bears on which database is reached, or how safely.
FOREIGN_OPTIONS = ("connection_limit", "pgbouncer", "pool_timeout", "schema", "supa")


def resolve(url: str | None) -> str:
    """The given URL, else the environment's. There is no default: it could be the wrong one."""
    if not isinstance(url, str | None):
        raise UsageError(
            f"the database URL must be a str or a function, not a {type(url).__name__}."
        )
    url = (url or os.environ.get(ENVIRONMENT_VARIABLE, "")).strip(SPACES)
    # Docker's --env-file keeps the quotes that a shell would take off.
    if len(url) > 1 and url[0] == url[-1] and url[0] in "'\"":
        url = url[1:-1].strip()
    if not url:
        raise UsageError(
            f"no database is set. Pass --db URL or App(url), or set {ENVIRONMENT_VARIABLE}. "
            "For a local one to try things on, run `andon dev`."
        )
    # SQLAlchemy, Java and Django each have their own spellings of the scheme.
    url = re.sub(r"(?i)^(jdbc:)?postg(res|resql|is)(\+\w+)?://", "postgresql://", url)
    if (scheme := re.match(r"([\w+]+)://", url)) and scheme[1] != "postgresql":
        raise UsageError(f"the database URL must start with postgresql://, not {scheme[0]}.")
    if scheme:
        url = _for_libpq(url)
    try:
        options = conninfo_to_dict(url)
    except psycopg.ProgrammingError:
        options = None
    # Neither libpq's complaint nor the host is repeated: in a malformed URL they hold the password.
    if (
        options is None
        or "@" in str(options.get("host", "")).lstrip("@").partition("/")[0]
        or not re.fullmatch(r"[\d,]*", str(options.get("port", "")))
        or (url.startswith("postgresql://") and re.search(r"://[^/?]*:[^/?]*/[^?]*@", url))
    ):
        raise UsageError(
            "the database URL is malformed. Write it as postgresql://USER:PASSWORD@HOST:5432/NAME, "
            "with any @, / or % in the password percent-encoded, and only libpq's options after ?."
        )
    return url


def fresh(url: str | Callable[[], str] | None, password: Callable[[], str] | None) -> str:
    """The URL for one new connection, from the user's functions."""
    resolved = resolve(_ask(url, "URL") if callable(url) else url)
    # A file that holds a password usually ends with a line break.
    return (
        make_conninfo(resolved, password=_ask(password, "password").rstrip("\r\n"))
        if password
        else resolved
    )


def _ask(function: Callable[[], str], what: str) -> str:
    try:
        answer = function()
    except UsageError:
        raise
    except Exception as error:
        # Its message is not repeated, as it may hold the secret.
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise Unreachable(
            f"the function that gives the database {what} raised {type(error).__name__}, "
            f"at {place.filename}:{place.lineno}."
        ) from None
    if not (isinstance(answer, str) and answer):
        raise UsageError(
            f"the function that gives the database {what} must be a plain `def` that returns a "
            f"str, which is not empty. It returned a {type(answer).__name__}."
        )
    return answer


def _for_libpq(url: str) -> str:
    """Hosting providers hand out URLs with options that only some other client knows."""
    address, _, query = url.rpartition("?")
    if not address or "@" in query:
        return url
    pairs = [pair for pair in query.split("&") if pair.partition("=")[0] not in FOREIGN_OPTIONS]
    # asyncpg's name for it.
    pairs = [re.sub(r"^ssl=(?=disable|allow|prefer|require|verify)", "sslmode=", p) for p in pairs]
    return f"{address}?{'&'.join(pairs)}" if pairs else address


def same_login(url: str, other: str) -> bool:
    """Whether they differ at most in spelling and in the password, which may rotate."""
    anyone = {"password": None}
    return conninfo_to_dict(url) | anyone == conninfo_to_dict(other) | anyone


def describe(url: str) -> str:
    """`host:port/name`, which is safe to show."""
    options: dict[str, Any] = conninfo_to_dict(url)

    def option(name: str, variable: str, default: str) -> str:
        return str(options.get(name) or os.environ.get(variable) or default)

    host = option("host", "PGHOST", options.get("hostaddr", "localhost"))
    name = option("dbname", "PGDATABASE", option("user", "PGUSER", ""))
    return f"{host}:{option('port', 'PGPORT', '5432')}/{name}"
