"""Each kind of connection that users bring, driven the same way from a blocking test.

    client = driver.connect(url)
    client.begin()
    client.call(watch.check, watch.acheck)   # whichever fits, given the user's connection
    client.rollback()

A new client is as its library makes it: psycopg and SQLAlchemy begin a transaction with the first
statement, asyncpg and Django autocommit. `connect(url, autocommit=True)` makes them all autocommit.
"""

import asyncio
import contextlib
import inspect

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import dict_row

from andon.db.adapters import aadapt, adapt
from andon.db.ops import Query


class Client:
    """`.conn` is what a user would pass to Andon. Rows are dicts where the driver allows it."""

    is_async = False

    def __init__(self, driver, url, autocommit):
        self.run = driver.run
        self.defer = lambda close: driver.cleanup.callback(lambda: self.run(close()))
        self.autocommit = autocommit
        self.conn = self.run(self.open(url))

    def call(self, blocking, asynchronous):
        """Call whichever function suits this connection, with the connection."""
        return self.run((asynchronous if self.is_async else blocking)(self.conn))

    def borrow(self):
        return self.call(adapt, aadapt)

    def fetch(self, statement, *params):
        """Run a statement through Andon's adapter."""
        return self.run(self.borrow().fetch(Query(statement, params)))

    def execute(self, statement):
        """Run a statement as the user would, without Andon."""
        self.run(self.conn.execute(statement))

    def begin(self):
        """Begin as the library's users do, which may send nothing yet."""
        if self.autocommit:
            self.execute("BEGIN")

    def commit(self):
        self.execute("COMMIT") if self.autocommit else self.run(self.conn.commit())

    def rollback(self):
        self.execute("ROLLBACK") if self.autocommit else self.run(self.conn.rollback())


class Psycopg(Client):
    def open(self, url):
        conn = psycopg.connect(url, autocommit=self.autocommit, row_factory=dict_row)
        self.defer(conn.close)
        return conn


class AsyncPsycopg(Client):
    is_async = True

    async def open(self, url):
        conn = await psycopg.AsyncConnection.connect(
            url, autocommit=self.autocommit, row_factory=dict_row
        )
        self.defer(conn.close)
        return conn


class Psycopg2(Client):
    def open(self, url):
        import psycopg2.extras

        conn = psycopg2.connect(url, cursor_factory=psycopg2.extras.RealDictCursor)
        conn.autocommit = self.autocommit
        self.defer(conn.close)
        return conn

    def execute(self, statement):
        with self.conn.cursor() as cursor:
            cursor.execute(statement)


class Asyncpg(Client):
    is_async = True

    async def open(self, url):
        import asyncpg

        conn = await asyncpg.connect(url)
        self.defer(conn.terminate)
        return conn

    def begin(self):
        self._transaction = self.conn.transaction()
        self.run(self._transaction.start())

    def commit(self):
        self.run(self._transaction.commit())

    def rollback(self):
        self.run(self._transaction.rollback())


class AsyncpgPool(Asyncpg):
    async def open(self, url):
        import asyncpg

        pool = await asyncpg.create_pool(url, min_size=1, max_size=1)
        self.defer(pool.terminate)
        return await pool.acquire()


def alchemy(dialect, *, session, asynchronous=False):
    class Alchemy(Client):
        is_async = asynchronous

        def open(self, url):
            from sqlalchemy import create_engine
            from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
            from sqlalchemy.orm import Session

            engine = (create_async_engine if asynchronous else create_engine)(
                url.replace("postgresql:", f"postgresql+{dialect}:"),
                **({"isolation_level": "AUTOCOMMIT"} if self.autocommit else {}),
            )
            self.defer(engine.dispose)
            if session:
                conn = (AsyncSession if asynchronous else Session)(engine)
            else:
                conn = engine.connect()
            self.defer(conn.close)
            return conn

        def execute(self, statement):
            from sqlalchemy import text

            self.run(self.conn.execute(text(statement.replace(":", r"\:"))))

        def begin(self):
            if self.autocommit:
                super().begin()
            elif not self.conn.in_transaction():
                self.run(self.conn.begin())

    return Alchemy


class Django(Client):
    def open(self, url):
        import django
        from django.conf import settings
        from django.db import connection, connections
        from django.db.utils import ConnectionHandler

        if not settings.configured:
            settings.configure(USE_TZ=True)
            django.setup()
        parts = conninfo_to_dict(url)
        database = {key.upper(): parts[key] for key in ("user", "password", "host", "port")}
        database |= {"ENGINE": "django.db.backends.postgresql", "NAME": parts["dbname"]}
        self._wrapper = ConnectionHandler({"default": database})["default"]
        self.defer(self._wrapper.close)
        self._select = lambda: connections.__setitem__("default", self._wrapper)
        self._select()
        return connection

    def call(self, blocking, asynchronous):
        # `django.db.connection` is global, and a test may have several clients.
        self._select()
        return blocking(self.conn)

    def execute(self, statement):
        with self._wrapper.cursor() as cursor:
            cursor.execute(statement)

    def begin(self):
        from django.db import transaction

        self._select()
        self._atomic = transaction.atomic()
        self._atomic.__enter__()

    def commit(self):
        self._select()
        self._atomic.__exit__(None, None, None)

    def rollback(self):
        self._select()
        self._atomic.__exit__(Exception, Exception(), None)


DRIVERS = {
    "psycopg": Psycopg,
    "psycopg-async": AsyncPsycopg,
    "psycopg2": Psycopg2,
    "asyncpg": Asyncpg,
    "asyncpg-pool": AsyncpgPool,
    "sqlalchemy-connection-psycopg": alchemy("psycopg", session=False),
    "sqlalchemy-session-psycopg2": alchemy("psycopg2", session=True),
    "sqlalchemy-async-connection-asyncpg": alchemy("asyncpg", session=False, asynchronous=True),
    "sqlalchemy-async-session-asyncpg": alchemy("asyncpg", session=True, asynchronous=True),
    "sqlalchemy-async-session-psycopg": alchemy("psycopg", session=True, asynchronous=True),
    "django": Django,
}


class Driver:
    """Makes clients of one kind, on one event loop, and closes them afterwards."""

    def __init__(self, name):
        self.name = name
        self.is_async = DRIVERS[name].is_async
        self.cleanup = contextlib.ExitStack()
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self.cleanup.callback(self._runner.close)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cleanup.close()

    def connect(self, url, *, autocommit=False):
        return DRIVERS[self.name](self, url, autocommit)

    def run(self, value):
        """The value, awaited if it needs to be."""

        async def awaited():
            return await value

        return self._runner.run(awaited()) if inspect.isawaitable(value) else value
