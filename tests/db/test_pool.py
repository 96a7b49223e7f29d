import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import andon
from andon.db.connection import Connection
from andon.db.ops import Query
from andon.db.pool import DEFAULT_SIZE, Pool
from andon.dev.embedded import Server
from andon.schema.migrate import migrate
from tests.support import sql, until


@pytest.fixture
def pool(url):
    with contextlib.closing(Pool(url)) as pool:
        yield pool


def echo(n):
    return Query("SELECT $1::integer, pg_backend_pid()", [n])


def test_threads_and_loops_share_a_few_connections_and_get_their_own_answers(pool):
    async def on_a_loop(numbers):
        return await asyncio.gather(*(pool.afetch(echo(n)) for n in numbers))

    def work(thread):
        numbers = range(100 * thread, 100 * thread + 100)
        if thread % 2:
            return asyncio.run(on_a_loop(numbers[:50])) + asyncio.run(on_a_loop(numbers[50:]))
        return [pool.fetch(echo(n)) for n in numbers]

    with ThreadPoolExecutor(12) as threads:
        rows = [answer[0] for answers in threads.map(work, range(12)) for answer in answers]
    assert [n for n, _ in rows] == list(range(1200))
    assert len({pid for _, pid in rows}) <= 2 * DEFAULT_SIZE


def test_cancelled_calls_leave_no_slot_taken_and_no_answer_behind(pool, url):
    async def main():
        wait = Query("SELECT -1, pg_advisory_xact_lock(1)::text")
        calls = [asyncio.create_task(pool.afetch(wait)) for _ in range(3 * DEFAULT_SIZE)]
        waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
        await asyncio.to_thread(until, lambda: sql(url, waiting) == [(DEFAULT_SIZE,)])
        # With every slot of the loop's taken, a blocking call on it still gets through.
        assert pool.fetch(echo(5))[0][0] == 5
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
        answers = await asyncio.gather(*(pool.afetch(echo(n)) for n in range(20)))
        assert [answer[0][0] for answer in answers] == list(range(20))

    with psycopg.connect(url) as holder:
        holder.execute("SELECT pg_advisory_xact_lock(1)")
        asyncio.run(main())


def test_a_forked_child_neither_uses_nor_closes_its_parents_connection(url, spawn):
    program = """
import gc, os, sys, andon
from andon.db.ops import Query

app = andon.App(sys.argv[1])
backend = lambda: app.database.pool.fetch(Query("SELECT pg_backend_pid()"))
mine = backend()
if os.fork() == 0:
    shared = backend() == mine
    app.close()
    gc.collect()
    sys.exit(shared)
print(os.wait()[1], backend() == mine)
"""
    process = spawn("python", "-c", program, url)
    assert (process.wait(), process.output) == (0, "0 True\n")


def test_an_app_outlasts_a_crash_of_the_server():
    with Server(settings={"fsync": "off"}) as server, andon.App(server.url()) as app:
        migrate(server.url())
        task = app.task(name="t")(lambda: None)
        job = task.enqueue()
        server.stop(crash=True)
        server.start()
        assert task.enqueue().state == "queued"
        server.stop(crash=True)
        with pytest.raises(andon.Unreachable, match="Check that PostgreSQL is running") as error:
            asyncio.run(task.aenqueue())
        assert server.password not in str(error.value)
        with ThreadPoolExecutor() as threads:
            waiting = threads.submit(job.result, 60)
            server.start()
            app.cancel(job)
            with pytest.raises(andon.JobFailed, match="cancelled"):
                waiting.result()


def test_giving_up_on_a_statement_cancels_it_and_holds_up_no_thread(url, link):
    def cancelling():
        return [each for each in threading.enumerate() if each.name == "andon-cancel"]

    sleeping = "SELECT FROM pg_stat_activity WHERE query = 'SELECT pg_sleep(600)'"
    connection = Connection(link.url(url))
    connection.fetch(Query("SET client_connection_check_interval = 0"))
    link.delay(0.5)
    with pytest.raises(andon.Unreachable):
        connection.fetch(Query("SELECT pg_sleep(600)"), timeout=0.01)
    # The link is a thread of this process, so the request gets through only if that can run.
    until(lambda: sql(url, sleeping))
    until(lambda: not sql(url, sleeping) and not cancelling())


def test_a_wait_for_a_result_ends_in_time_if_its_login_gets_no_answer(url, link):
    def logins():
        return [each for each in threading.enumerate() if each.name == "andon-login"]

    [(id,)] = sql(url, "SELECT andon.enqueue('t')")
    sql(url, "SELECT andon.cancel(%s::bigint)", [id])
    with andon.App(link.url(url) + "?connect_timeout=600") as app:
        job = andon.Job(id, app.database)
        link.cut()
        for wait in (job.result, lambda timeout: asyncio.run(job.aresult(timeout))):
            with pytest.raises(andon.TimedOut, match="accepted no connection"):
                wait(0.1)
        assert len(logins()) == 1
        link.heal()
        with pytest.raises(andon.JobFailed, match="cancelled"):
            job.result(20)


@pytest.mark.parametrize("isolation", ["read committed", "serializable"])
def test_through_a_pooler_a_call_has_its_lock_timeout_and_leaves_none_behind(
    url, admin_url, pgbouncer, isolation
):
    database = url.rpartition("/")[2]
    sql(admin_url, f"ALTER DATABASE {database} SET default_transaction_isolation = '{isolation}'")
    scope = "tenant:o'b\\$2{x}"
    change = Query("CALL andon.change_limit($1, $2, $3, $4)", [scope, 2, None, None], timeout=20)
    with contextlib.closing(Connection(pgbouncer.url(url), lock_timeout="50ms")) as connection:
        with psycopg.connect(url) as holder:
            holder.execute("LOCK andon.limits")
            with pytest.raises(andon.DatabaseError, match="lock timeout"):
                connection.fetch(change)
        connection.fetch(change)
    assert sql(url, "SELECT scope, concurrency FROM andon.limits") == [(scope, 2)]
    assert sql(pgbouncer.url(url), "SHOW lock_timeout") == [("0",)]


def test_a_wait_for_a_result_ends_in_time_behind_a_table_lock(url):
    with andon.App(url) as app, psycopg.connect(url) as holder, ThreadPoolExecutor(9) as threads:
        job = app.task(name="t")(lambda: None).enqueue()
        holder.execute("LOCK andon.jobs")
        # More than there are connections. The lock is held until all of them have given up.
        waits = [threads.submit(job.result, 0.2) for _ in range(8)]
        waits.append(threads.submit(asyncio.run, job.aresult(0.2)))
        try:
            assert {type(each.exception(20)) for each in waits} == {andon.TimedOut}
        finally:
            holder.rollback()
