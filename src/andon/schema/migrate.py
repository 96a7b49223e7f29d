"""Installing schema `andon`, and giving roles their share of it. The only DDL that Andon runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg import sql

from andon.db.connection import Connection, not_primary
from andon.db.failures import translate
from andon.db.functions import storable
from andon.db.login import connect
from andon.db.url import describe
from andon.db.versions import SCHEMA_VERSION
from andon.errors import DatabaseError, SetupError, UsageError
from andon.schema.script import MIGRATION_LOCK, statement

ROLES = ("producer", "worker", "operator", "viewer")

LOCK_TIMEOUT = "5s"

INSTALLED = """SELECT count(*) FROM pg_proc JOIN pg_namespace ON pg_namespace.oid = pronamespace
               WHERE nspname = 'andon' AND proname = 'version'"""
OPEN_TO_ALL = """SELECT bool_or(has_function_privilege('public', pg_proc.oid, 'EXECUTE'))
                 FROM pg_proc JOIN pg_namespace ON pg_namespace.oid = pronamespace
                 WHERE nspname = 'andon' AND proname = '_grant'"""


def migrate(url: str) -> int:
    """Bring the schema up to date and repair it. Returns the version that it had.

    A newer schema is left alone, and is an error only if this release cannot use it.
    """
    with _transaction(url) as connection:
        if _value(connection, "SELECT pg_is_in_recovery()"):
            raise not_primary(describe(url))
        installed: int = _value(connection, INSTALLED) and _value(
            connection, "SELECT andon.version()"
        )
        connection.execute(statement().encode())
    if installed > SCHEMA_VERSION:
        Connection(url).close()
    return installed


def is_open_to_all(url: str) -> bool:
    """Whether a restore has dropped the privileges, so that each role has to be granted anew."""
    with _transaction(url) as connection:
        return bool(_value(connection, OPEN_TO_ALL))


def grant(url: str, role: str, kind: str) -> str:
    """Let an existing role call the functions for `kind`. Returns the role's exact name."""
    kind = kind.strip().lower()
    if kind not in ROLES:
        raise UsageError(f"{kind!r} is no kind of role. Use {', '.join(ROLES)}.")
    Connection(url).close()
    with _transaction(url) as connection:
        return str(_value(connection, "SELECT andon._grant(%s, %s)", storable(role), kind))


def _value(connection: psycopg.Connection[Any], query: str, *params: object) -> Any:
    return connection.execute(query.encode(), params or None).fetchall()[0][0]


@contextmanager
def _transaction(url: str) -> Iterator[psycopg.Connection[Any]]:
    with connect(url) as connection:
        try:
            with connection.transaction():
                connection.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
                connection.execute("SELECT pg_advisory_xact_lock(%s)", [MIGRATION_LOCK])
                # DDL that queues behind pg_dump would stall everyone who queues behind the DDL.
                connection.execute(sql.SQL("SET LOCAL lock_timeout = {}").format(LOCK_TIMEOUT))
                yield connection
        except psycopg.Error as error:
            raise _explain(translate(error), connection.info) from None


def _quoted(name: str) -> str:
    return sql.Identifier(name).as_string()


def _explain(error: DatabaseError, info: psycopg.ConnectionInfo) -> Exception:
    match error.sqlstate:
        case "42501" if "row-level security" in str(error):
            return SetupError(f"{error}. Nothing was changed. `andon status` gives the fix.")
        case "42501":
            return SetupError(
                f"{error}. Connect as the owner of schema andon. To install it, a role needs: "
                f"GRANT CREATE ON DATABASE {_quoted(info.dbname)} TO {_quoted(info.user)};"
            )
        case "22023":
            return UsageError(str(error))
        case "55000":
            return SetupError(f"{error}.")
        case "40P01":
            return SetupError(
                f"{error}, with a client of schema andon. Nothing was changed. Try again."
            )
        case "55P03":
            return SetupError(
                f"{error}. Nothing was changed. A long transaction, such as pg_dump's, is using "
                "schema andon. Try again when it has ended."
            )
    return error
