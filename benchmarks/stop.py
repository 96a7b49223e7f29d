"""How soon a stop holds, and what it costs: python -m benchmarks.stop [CASE...]"""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit

import psutil
import psycopg

import andon
from andon.db import ops
from andon.db.connection import Connection
from andon.dev.fault_proxy import FaultProxy
from andon.schema.migrate import migrate
from andon.stop import commands
from andon.stop.clock import clock
from andon.stop.gate import LeasedGate
from andon.stop.lease import DEFAULT_LEASE, ExecutorReport, Identity, LeaseHolder
from benchmarks import harness
from benchmarks.peers import ours
from tests.support import PgBouncer

PROCESSES = 50
SCOPE = "agent:aria"

forking = multiprocessing.get_context("fork")


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


@contextlib.contextmanager
def migrated(run):
    with harness.database(run.server) as url:
        migrate(url)
        yield url


@contextlib.contextmanager
def fleet(member, url, count=PROCESSES):
    """Yields a function that waits until each member is at work."""
    ready = forking.Semaphore(0)
    processes = [forking.Process(target=member, args=[url, ready]) for _ in range(count)]
    for process in processes:
        process.start()
    try:
        yield lambda: all(ready.acquire(timeout=60) for _ in processes) or sys.exit("no answer")
    finally:
        for process in processes:
            process.kill()
            process.join()


def guarded(url, ready):
    async def work():
        while True:
            try:
                async with app.guard(SCOPE):
                    ready.release()
                    await asyncio.sleep(3600)
            except andon.Stopped:
                await asyncio.sleep(0.25)

    logging.disable()  # Fifty of these would each say that they are cut off.
    app = andon.App(url)
    asyncio.run(work())


def listening(url, ready):
    with psycopg.connect(url, autocommit=True) as conn:
        conn.execute("LISTEN stop")
        while True:
            ready.release()
            [notice] = conn.notifies(stop_after=1)
            conn.execute("INSERT INTO acknowledged VALUES (%s)", [notice.payload])


def stop_times(url, rounds, count=PROCESSES):
    """Milliseconds from the call until a quiet receipt is in hand."""
    times = []
    with fleet(guarded, url, count) as at_work, andon.App(url) as operator:
        for _ in range(rounds):
            at_work()
            time.sleep(0.1)
            started = time.perf_counter()
            receipt = operator.stop(SCOPE)
            times.append(1000 * (time.perf_counter() - started))
            assert (receipt.state, len(receipt.executors)) == ("quiet", count)
            operator.resume(SCOPE, receipt.epoch)
    return times


def quiet(run, count=PROCESSES, stops=11):
    def mine(url):
        migrate(url)
        return statistics.median(stop_times(url, stops, count))

    def bare(url):
        times, answers = [], "SELECT count(*) FROM acknowledged WHERE stop = %s"
        harness.sql(url, "CREATE TABLE acknowledged (stop int); CREATE TABLE stops (stop int)")
        with fleet(listening, url, count) as at_work, psycopg.connect(url, autocommit=True) as conn:
            for number in range(stops):
                at_work()
                time.sleep(0.1)
                started = time.perf_counter()
                conn.execute(f"INSERT INTO stops VALUES ({number}); NOTIFY stop, '{number}'")
                while conn.execute(answers, [number]).fetchone()[0] < count:
                    time.sleep(0.002)
                times.append(1000 * (time.perf_counter() - started))
        return statistics.median(times)

    what = f"stop to quiet, {count} guarded processes, median"
    run.compare(what, "ms", mine, bare, "NOTIFY and acknowledge", "at most 2x")


def crowd(run):
    quiet(run, count=300, stops=7)


def draining(run):
    """Every executor must acknowledge these stops, but no work carries their scope."""
    with harness.database(run.server) as url:
        ours.fill(url, 800_000)
        harness.sql(url, "VACUUM ANALYZE")
        times, done = [], "SELECT count(*) FROM andon.history"
        with fleet(guarded, url) as at_work, ours.worker(url, 1000), andon.App(url) as operator:
            at_work()
            harness.wait_until(url, "EXISTS (SELECT FROM andon.history)")
            before, began = harness.sql(url, done)[0][0], time.perf_counter()
            while len(times) < 100:
                sealed, started = [], time.perf_counter()

                def note(receipt, sealed=sealed):
                    if receipt.sealed_at:
                        sealed.append(time.perf_counter())

                epoch = operator.database.run(commands.record("drill", "", None, None))
                operator.database.run(commands.follow("", epoch, 30, None, note))
                times.append(1000 * (sealed[0] - started))
            rate = (harness.sql(url, done)[0][0] - before) / (time.perf_counter() - began)
            assert harness.sql(url, "SELECT 1 FROM andon.jobs LIMIT 1"), "the queue ran dry"
    what = f"stop to sealed, {PROCESSES} guarded processes and a worker at {rate:,.0f} jobs/s"
    figures = f"median {statistics.median(times):.0f} ms, p99 {sorted(times)[98]:.0f} ms"
    row(what, figures, "p99 at most 250 ms")


def pooler(run):
    with migrated(run) as url, PgBouncer(run.server) as pgbouncer:
        times = stop_times(pgbouncer.url(url), 5)
    row("stop to quiet through PgBouncer, worst of 5", f"{max(times):.0f} ms", "at most 1,500 ms")


def cut_off(run):
    with (
        migrated(run) as url,
        FaultProxy(run.server.port) as link,
        andon.App(url) as operator,
        fleet(guarded, link.url(url)) as at_work,
    ):
        at_work()
        link.cut()
        started = time.perf_counter()
        assert operator.stop(SCOPE).state == "presumed"
        taken = time.perf_counter() - started
    row("stop to presumed, all cut off", f"{taken:.2f} s", f"at most {DEFAULT_LEASE + 1:g} s")


def checks(run):
    def microseconds(statement, number):
        return 1e6 * min(timeit.repeat(statement, globals=names, number=number, repeat=9)) / number

    with migrated(run) as url, andon.App(url) as app, psycopg.connect(url, autocommit=True) as conn:
        names = {"app": app, "conn": conn}
        read = microseconds("conn.execute('SELECT epoch FROM andon.head').fetchone()", 1000)
        guard = microseconds("with app.guard('agent:aria'): pass", 20_000)
        with app.guard(SCOPE) as names["permit"]:
            check = microseconds("permit.check()", 200_000)
    for what, cost, target in ("permit.check()", check, 0.5), ("a guard, in and out", guard, 5):
        against = f"one read: {read:.0f} µs"
        row(what, f"{cost:.2f} µs", against, f"1/{read / cost:.0f}", f"under {target} µs")


def cold(run):
    def milliseconds(*arguments):
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], stdout=subprocess.DEVNULL, check=True)
        return 1000 * (time.perf_counter() - started)

    with migrated(run) as url, andon.App(url) as app, app.guard(SCOPE):
        command = ("-m", "andon", "stop", SCOPE, "--no-wait", "--db", url)
        pairs = [(milliseconds(*command), milliseconds("-c", "import psycopg")) for _ in range(11)]
    mine, bare = map(statistics.median, zip(*pairs, strict=True))
    against = f"import psycopg: {bare:.0f}"
    row(
        "andon stop --no-wait, cold", f"{mine:.0f} ms", against, f"{mine / bare:.2f}x", "at most 2x"
    )


class Idle:
    """An executor's work and state file, where there is nothing to do or remember."""

    def condition(self, stops):
        return ExecutorReport("idle")

    granted = holds = load = save = lambda *_: None


def idle(run, seconds=5):
    """Each grant renews once a second, and looks at the others' leases every fifth time."""
    for count in (50, 1000):
        with migrated(run) as url, contextlib.closing(Connection(url)) as connection:
            identities = (Identity.here("guard", None, frozenset(), 5) for _ in range(count))
            holders = [
                LeaseHolder(each, LeasedGate(5, clock), Idle(), Idle()) for each in identities
            ]
            for holder in holders:
                ops.run(holder.renew(), connection.fetch)
            backend = psutil.Process(connection.fetch(ops.Query("SELECT pg_backend_pid()"))[0][0])
            written = "SELECT pg_current_wal_lsn() - '0/0'"
            wal, cpu = harness.sql(url, written)[0][0], sum(backend.cpu_times()[:2])
            started = time.perf_counter()
            for turn in range(count * seconds):
                time.sleep(max(started + turn / count - time.perf_counter(), 0))
                ops.run(holders[turn % count].renew(), connection.fetch)
                if turn % 5 == 0:
                    connection.fetch(ops.Query("SELECT andon.silent_leases()"))
            taken = time.perf_counter() - started
            wal = float(harness.sql(url, written)[0][0] - wal) / taken
            load = (sum(backend.cpu_times()[:2]) - cpu) / taken
        renewals = f"{count * seconds / taken:,.0f} renewals/s"
        row(
            f"{count:,} idle grants", renewals, f"{load:.1%} of a core", f"{wal / 1e3:.0f} kB/s WAL"
        )


if __name__ == "__main__":
    cases = (quiet, crowd, draining, pooler, cut_off, checks, cold, idle)
    # A process that starts opens a second connection for a moment.
    harness.SETTINGS["max_connections"] = "700"
    with tempfile.TemporaryDirectory() as os.environ["XDG_STATE_HOME"]:
        harness.main(__doc__, {case.__name__: case for case in cases})
