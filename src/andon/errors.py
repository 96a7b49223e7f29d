"""Every exception that Andon raises."""


class AndonError(Exception):
    """The base of all of Andon's errors, except `Stopped`."""


class UsageError(AndonError, ValueError):
    """A bad argument or setting. Nothing was changed."""


class DatabaseError(AndonError):
    """PostgreSQL refused a statement. It looks the same whichever driver carried it."""

    def __init__(self, message: str, sqlstate: str = "", detail: str = "") -> None:
        super().__init__(message)
        self.sqlstate = sqlstate
        self.detail = detail


class Unreachable(DatabaseError):
    """The connection failed or was lost, so a statement under way may or may not have run."""
