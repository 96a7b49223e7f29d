import asyncio
import sqlite3
import subprocess
import sys
from datetime import UTC, datetime

import psycopg
import pytest
import sqlalchemy
import sqlalchemy.orm

from andon.db.adapters import aadapt, adapt
from andon.db.ops import Query
from andon.errors import DatabaseError, Unreachable, UsageError
from tests.support import sql
from tests.support.database import database

VALUES = [
    ("text", None),
    ("boolean", True),
    ("bigint", -(2**63)),
    ("float8", -0.1),
    ("text", "it's 100%s $1 \\ \N{SNOWMAN}"),
    ("bytea", b"\x00\xff'"),
    ("timestamptz", datetime(2030, 1, 2, 3, 4, 5, 6, UTC)),
    ("text[]", ["a,b", '"', "NULL", "", None]),
    ("text[]", []),
    ("bigint[]", [1, -(2**40)]),
    ("bytea[]", [b"\x00", b""]),
]


@pytest.fixture(scope="module")
def shared_url(server):
    with database(server) as url:
        sql(url, "CREATE TABLE notes (id int PRIMARY KEY)")
        yield url


@pytest.fixture
def url(shared_url):
    sql(shared_url, "DELETE FROM notes")
    return shared_url


def notes(url):
    return [note for (note,) in sql(url, "SELECT id FROM notes ORDER BY id")]


def test_values_and_text_come_back_exactly_as_tuples(driver, url):
    client = driver.connect(url)
    casts = ", ".join(f"${number}::{kind}" for number, (kind, _) in enumerate(VALUES, 1))
    values = tuple(value for _, value in VALUES)
    [row] = client.fetch(f"SELECT {casts}", *values)
    assert row == values
    assert list(map(type, row)) == list(map(type, values))
    assert client.fetch("SELECT '100%s $1 :x', 7 % 4") == [("100%s $1 :x", 3)]
    tricky = r"""SELECT $2::int % 4 AS "$3", '%s $3', E'\'$3', $q$'$3$q$, $1::int AS a$3, -- it's $3
                 /* $3 ' */ $1::int"""
    assert client.fetch(tricky, 5, 7) == [(3, "%s $3", "'$3", "'$3", 5, 5)]
    assert client.fetch("DELETE FROM notes") == []
    for _ in range(10):
        client.fetch("SELECT $1::int", 1)
    ours = "SELECT statement FROM pg_prepared_statements WHERE statement ~ '[$]1'"
    assert client.fetch(ours) == []


def test_a_statement_shares_the_fate_of_the_users_transaction(driver, url):
    client = driver.connect(url)
    for end, expected in ((client.rollback, []), (client.commit, [1])):
        client.begin()
        assert not client.borrow().autocommit
        client.fetch("INSERT INTO notes VALUES ($1)", 1)
        assert client.borrow().in_transaction
        assert notes(url) == []
        end()
        assert notes(url) == expected
    assert not client.borrow().in_transaction


@pytest.mark.parametrize("autocommit", [False, True])
def test_autocommit_tells_the_truth(driver, url, autocommit):
    client = driver.connect(url, autocommit=autocommit)
    promised = client.borrow().autocommit
    client.fetch("INSERT INTO notes VALUES (1)")
    assert promised == (notes(url) == [1])
    assert promised or not autocommit
    if not promised:
        client.commit()
        assert notes(url) == [1]


def test_our_own_rollback_leaves_the_driver_as_it_was(driver, url):
    client = driver.connect(url)
    borrowed = client.borrow()
    for _ in range(2):
        opening = ["BEGIN"] if borrowed.autocommit else []
        for statement in (*opening, "INSERT INTO notes VALUES (1)", "ROLLBACK"):
            client.run(borrowed.fetch(Query(statement)))
        assert not borrowed.in_transaction
    if driver.name.startswith("sqlalchemy"):
        assert not client.conn.in_transaction()
    client.begin()
    client.execute("INSERT INTO notes VALUES (2)")
    client.rollback()
    assert notes(url) == []


def test_errors_look_the_same_on_every_driver(driver, url):
    client = driver.connect(url, autocommit=True)
    with pytest.raises(DatabaseError) as caught:
        client.fetch("INSERT INTO notes VALUES ($1), ($1)", 1)
    error = caught.value
    assert type(error) is DatabaseError
    assert str(error) == 'duplicate key value violates unique constraint "notes_pkey"'
    assert (error.sqlstate, error.detail) == ("23505", "Key (id)=(1) already exists.")
    assert error.__cause__ is not None
    with pytest.raises(Unreachable):
        client.fetch("SELECT pg_terminate_backend(pg_backend_pid()), pg_sleep(5)")


def test_a_dropped_connection_is_unreachable(driver, url, link):
    client = driver.connect(link.url(url))
    client.fetch("SELECT 1")
    link.drop()
    with pytest.raises(Unreachable):
        client.fetch("SELECT 1")


def test_the_wrong_twin_is_refused(driver, url):
    client = driver.connect(url)
    with pytest.raises(UsageError, match="twin"):
        client.call(lambda conn: driver.run(aadapt(conn)), adapt)


def test_it_works_through_a_transaction_pooler(url, pgbouncer):
    import asyncpg

    async def main():
        conns = [await asyncpg.connect(pgbouncer.url(url)) for _ in range(3)]
        for number in range(10):
            query = Query("SELECT $1::bigint[], pg_sleep(0.001)", [[number]])
            results = await asyncio.gather(*[(await aadapt(conn)).fetch(query) for conn in conns])
            assert [rows[0][0] for rows in results] == [[number]] * 3
        await asyncio.gather(*[conn.close() for conn in conns])

    asyncio.run(main())


def test_a_psycopg_pipeline_gives_its_rows(url):
    with psycopg.connect(url) as conn, conn.pipeline():
        conn.execute("INSERT INTO notes VALUES (1)")
        assert adapt(conn).fetch(Query("TABLE notes")) == [(1,)]
        assert notes(url) == []


def test_what_is_no_connection_gets_advice():
    engine = sqlalchemy.create_engine("sqlite://")
    lite = sqlite3.connect(":memory:")
    with engine.connect() as conn:
        for wrong, advice in [
            (engine, r"engine\.begin"),
            (conn, r"sqlite\+pysqlite"),
            (lite, "SQLite"),
            (sqlalchemy.orm.scoped_session(sqlalchemy.orm.sessionmaker()), "bind"),
            ("postgresql://me:secret@db/x", "a str is not a connection"),
        ]:
            with pytest.raises(UsageError, match=advice) as caught:
                adapt(wrong)
            assert "secret" not in str(caught.value)
    lite.close()
    engine.dispose()


def test_no_other_driver_is_imported():
    code = """import sys, contextlib, andon.db.adapters as adapters
with contextlib.suppress(ValueError): adapters.adapt(None)
print({"psycopg2", "asyncpg", "sqlalchemy", "django"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
