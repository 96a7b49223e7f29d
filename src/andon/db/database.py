"""An app's database. Nothing is resolved, imported or connected until it is first used."""

from collections.abc import Callable, Coroutine
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from andon.db.ops import Op, T
from andon.errors import UsageError

if TYPE_CHECKING:
    from andon.db.login import Url
    from andon.db.pool import QueryRunner

# A stop gives up on a silent connection, and tries a new one.
URGENT_SECONDS = 10.0

_databases: "WeakSet[Database]" = WeakSet()
# In a runner, that of the worker's app, whose statements go through the supervisor.
_relayed: "Database | None" = None


class Database:
    """Where an app's database is, and the app's connections to it."""

    def __init__(
        self, url: str | Callable[[], str] | None, password: Callable[[], str] | None = None
    ) -> None:
        if not (password is None or callable(password)):
            raise UsageError("password must be a function. Put a fixed password in the URL.")
        self._given = url
        self._password = password
        _databases.add(self)

    @cached_property
    def url(self) -> "Url":
        """What connections are made with: if it rotates, a function."""
        from andon.db.url import fresh, resolve

        if callable(self._given) or self._password is not None:
            return partial(fresh, self._given, self._password)
        return resolve(self._given)

    @cached_property
    def address(self) -> str:
        """Its host, port and name, without the password."""
        from andon.db.login import current
        from andon.db.url import describe

        return describe(current(self.url))

    @cached_property
    def of_worker(self) -> "Database | None":
        """In a runner, the database of the worker's app, if this is another with the same login."""
        from andon.db.login import current
        from andon.db.url import same_login

        if _relayed is None or _relayed is self:
            return None
        return _relayed if same_login(current(self.url), current(_relayed.url)) else None

    @cached_property
    def pool(self) -> "QueryRunner":
        from andon.db.pool import Pool

        return self.of_worker.pool if self.of_worker else Pool(self.url)

    @cached_property
    def urgent(self) -> "QueryRunner":
        """For stops, which must not queue behind enqueues that are stuck."""
        from andon.db.pool import Pool

        if self.of_worker:
            return self.of_worker.urgent
        return Pool(self.url, timeout=URGENT_SECONDS, for_stops=True)

    def run(self, op: Op[T]) -> T:
        return self.pool.run(op)

    def arun(self, op: Op[T]) -> Coroutine[Any, Any, T]:
        return self.pool.arun(op)

    def close(self) -> None:
        for name in ("pool", "urgent"):
            if pool := vars(self).get(name):
                pool.close()

    def take_option(self, url: str) -> None:
        """Use `--db`. If the app has no URL of its own, its password function is for this one."""
        password = None if self._given else self._password
        self.point_at(url)
        self._password = password

    def point_at(self, url: str | None) -> Callable[[], None]:
        """Use another URL from now on. Returns a function that undoes this."""
        given, password = self._given, self._password

        def use(url: str | Callable[[], str] | None, password: Callable[[], str] | None) -> None:
            self.close()
            vars(self).clear()
            self._given, self._password = url, password

        use(url, None)
        return lambda: use(given, password)

    def relay_through(self, relay: "QueryRunner | None") -> None:
        """Have this run the statements of every app with the same login. None undoes it."""
        global _relayed
        _relayed = self if relay else None
        for database in _databases:
            for name in ("of_worker", "pool", "urgent"):
                vars(database).pop(name, None)
        if relay:
            self.pool = self.urgent = relay
