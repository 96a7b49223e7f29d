"""Which database: from a URL as people write it to what libpq takes."""

import os
import re
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from andon.db.names import SPACES
from andon.errors import UsageError

ENVIRONMENT_VARIABLE = "ANDON_DATABASE_URL"

# Prisma's and Supabase's. None bears on which database is reached, or how safely.
FOREIGN_OPTIONS = ("connection_limit", "pgbouncer", "pool_timeout", "schema", "supa")


def resolve(url: str | None) -> str:
    """The given URL, else the environment's. There is no default: it could be the wrong one."""
    if not isinstance(url, str | None):
        raise UsageError(f"the database URL must be a str, not a {type(url).__name__}.")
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


def _for_libpq(url: str) -> str:
    """Hosting providers hand out URLs with options that only some other client knows."""
    address, _, query = url.rpartition("?")
    if not address or "@" in query:
        return url
    pairs = [pair for pair in query.split("&") if pair.partition("=")[0] not in FOREIGN_OPTIONS]
    # asyncpg's name for it.
    pairs = [re.sub(r"^ssl=(?=disable|allow|prefer|require|verify)", "sslmode=", p) for p in pairs]
    return f"{address}?{'&'.join(pairs)}" if pairs else address


def describe(url: str) -> str:
    """`host:port/name`, which is safe to show."""
    options: dict[str, Any] = conninfo_to_dict(url)

    def option(name: str, variable: str, default: str) -> str:
        return str(options.get(name) or os.environ.get(variable) or default)

    host = option("host", "PGHOST", options.get("hostaddr", "localhost"))
    name = option("dbname", "PGDATABASE", option("user", "PGUSER", ""))
    return f"{host}:{option('port', 'PGPORT', '5432')}/{name}"
