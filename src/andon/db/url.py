"""Which database: from a URL as people write it to what libpq takes."""

import os
import re
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from andon.errors import UsageError

ENVIRONMENT_VARIABLE = "ANDON_DATABASE_URL"


def resolve(url: str | None) -> str:
    """The given URL, else the environment's. There is no default: it could be the wrong one."""
    url = (url or os.environ.get(ENVIRONMENT_VARIABLE, "")).strip()
    if not url:
        raise UsageError(
            f"no database is set. Pass --db URL or App(url), or set {ENVIRONMENT_VARIABLE}. "
            "For a local one to try things on, run `andon dev`."
        )
    # SQLAlchemy names its driver in the scheme.
    url = re.sub(r"(?i)^postgres(ql)?(\+\w+)?://", "postgresql://", url)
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
            "with any @, / or % in the password percent-encoded."
        )
    return url


def describe(url: str) -> str:
    """`host:port/name`, which is safe to show."""
    options: dict[str, Any] = conninfo_to_dict(url)

    def option(name: str, variable: str, default: str) -> str:
        return str(options.get(name) or os.environ.get(variable) or default)

    host = option("host", "PGHOST", options.get("hostaddr", "localhost"))
    name = option("dbname", "PGDATABASE", option("user", "PGUSER", ""))
    return f"{host}:{option('port', 'PGPORT', '5432')}/{name}"
