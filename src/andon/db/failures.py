"""From PostgreSQL's errors to Andon's."""

import psycopg

from andon.errors import DatabaseError, Unreachable

# The server ended the session: shutdown, crash, start-up, a dropped database, or an idle timeout.
SESSION_ENDED = frozenset({"57P01", "57P02", "57P03", "57P04", "57P05", "25P03", "25P04"})


def failure(message: str, sqlstate: str = "", detail: str = "", *, lost: bool) -> DatabaseError:
    """`lost` says whether the driver blames the connection. It counts only without a sqlstate."""
    if sqlstate:
        lost = sqlstate.startswith("08") or sqlstate in SESSION_ENDED
    return (Unreachable if lost else DatabaseError)(message, sqlstate, detail)


def translate(error: psycopg.Error) -> DatabaseError:
    """Keep the primary message alone: the rest quotes the statement and may quote its values."""
    return failure(
        error.diag.message_primary or " ".join(str(error).split()),
        error.sqlstate or "",
        error.diag.message_detail or "",
        lost=isinstance(error, psycopg.OperationalError),
    )
