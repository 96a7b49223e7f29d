"""An app's database. Nothing is resolved, imported or connected until it is first used."""

from functools import cached_property
from typing import TYPE_CHECKING

from andon.db.ops import Op, T

if TYPE_CHECKING:
    from andon.db.pool import Pool

# A stop gives up on a silent connection, and tries a new one.
URGENT_SECONDS = 10.0


class Database:
    def __init__(self, url: str | None) -> None:
        self._given = url

    @cached_property
    def url(self) -> str:
        from andon.db.url import resolve

        return resolve(self._given)

    @cached_property
    def address(self) -> str:
        """Its host, port and name, without the password."""
        from andon.db.url import describe

        return describe(self.url)

    @cached_property
    def pool(self) -> "Pool":
        from andon.db.pool import Pool

        return Pool(self.url)

    @cached_property
    def urgent(self) -> "Pool":
        """For stops, which must not queue behind enqueues that are stuck."""
        from andon.db.pool import Pool

        return Pool(self.url, timeout=URGENT_SECONDS)

    def run(self, op: Op[T]) -> T:
        return self.pool.run(op)

    async def arun(self, op: Op[T]) -> T:
        return await self.pool.arun(op)

    def close(self) -> None:
        for name in ("pool", "urgent"):
            if pool := vars(self).get(name):
                pool.close()

    def point_at(self, url: str | None) -> None:
        """Use another URL from now on."""
        self.close()
        vars(self).clear()
        self._given = url

    @property
    def given(self) -> str | None:
        return self._given
