"""The queue against its peers: python -m benchmarks.jobs [CASE...]"""

import asyncio
import json
import multiprocessing
import statistics
import time
from functools import partial

import psycopg
import uvloop

from benchmarks import harness
from benchmarks.peers import graphile, ours, pgq


def filled_and_drained(system, count, url, fill=None, **options):
    system.fill(url, count, **(fill or {}))
    return harness.drain(system, url, **options)


def drain(run, concurrency, count, target):
    measures = (
        partial(filled_and_drained, system, count, concurrency=concurrency)
        for system in (ours, pgq)
    )
    run.compare(f"drain, concurrency {concurrency:,}", "jobs/s", *measures, "pgqueuer", target)


def drain5000(run):
    mine = partial(filled_and_drained, ours, 300_000, concurrency=5000)
    theirs = partial(filled_and_drained, graphile, 300_000)
    run.compare("drain, concurrency 5,000", "jobs/s", mine, theirs, "Graphile Worker", "2x")


async def per_second(calls, size, enqueue):
    await enqueue([{"n": 0}])
    started = time.perf_counter()
    for call in range(calls):
        await enqueue([{"n": call + n} for n in range(size)])
    return calls * size / (time.perf_counter() - started)


def enqueue(run):
    async def blocking(calls):
        ours.nothing.enqueue_many(calls)

    def mine(how, calls, size, url):
        ours.install(url)
        return uvloop.run(per_second(calls, size, how))

    def theirs(calls, size, url):
        async def measure():
            async with pgq.client(url, install=True) as queries:
                return await per_second(calls, size, partial(pgq.enqueue, queries))

        return uvloop.run(measure())

    for name, how in ("sync", blocking), ("async", ours.nothing.aenqueue_many):
        measures = partial(mine, how, 100, 1000), partial(theirs, 100, 1000)
        run.compare(f"enqueue, batches of 1,000, {name}", "jobs/s", *measures, "pgqueuer", "3x")


PLAIN_TABLE = """CREATE TABLE plain (
    id bigserial PRIMARY KEY, task text, arguments jsonb, at timestamptz DEFAULT now())"""
PLAIN_INSERT = "INSERT INTO plain (task, arguments) VALUES (%s, %s) RETURNING id"


def single(run):
    """One enqueue at a time, against a prepared INSERT on the same driver.

    Both are mostly a wait for the disk, whose speed drifts, so they take turns every 200 jobs.
    """

    async def measure(awaited, url):
        ours.install(url)
        harness.sql(url, PLAIN_TABLE)
        with psycopg.connect(url, autocommit=True, prepare_threshold=0) as plain:
            async with await psycopg.AsyncConnection.connect(
                url, autocommit=True, prepare_threshold=0
            ) as other:

                async def enqueue(calls):
                    if awaited:
                        return await ours.nothing.aenqueue(**calls[0])
                    return ours.nothing.enqueue(**calls[0])

                async def insert(calls):
                    row = ["nothing", json.dumps(calls[0])]
                    if awaited:
                        return await (await other.execute(PLAIN_INSERT, row)).fetchone()
                    return plain.execute(PLAIN_INSERT, row).fetchone()

                return [
                    [await per_second(200, 1, how) for how in (enqueue, insert)]
                    for _ in range(15 * run.rounds)
                ]

    for name, awaited in ("sync", False), ("async", True):
        with harness.database(run.server) as url:
            results = zip(*uvloop.run(measure(awaited, url)), strict=True)
        run.show(f"enqueue, one by one, {name}", "jobs/s", results, "INSERT", "0.85x")


def concurrent(run):
    """100 callers at once, each with one job at a time, as in a web server."""

    async def callers(enqueue):
        await asyncio.gather(*(enqueue([{"n": 0}]) for _ in range(100)))
        started = time.perf_counter()
        await asyncio.gather(*(per_second(199, 1, enqueue) for _ in range(100)))
        return 20_000 / (time.perf_counter() - started)

    def mine(url):
        ours.install(url)
        return uvloop.run(callers(lambda calls: ours.nothing.aenqueue(**calls[0])))

    async def theirs(url):
        async with pgq.client(url, install=True), pgq.pooled_client(url) as queries:
            return await callers(partial(pgq.enqueue, queries))

    what = "enqueue, 100 concurrent callers"
    run.compare(what, "jobs/s", mine, lambda url: uvloop.run(theirs(url)), "pgqueuer", "3x")


def latency(run):
    async def median(process, send):
        times = []
        for _ in range(60):
            await send({"sent_at": time.monotonic()})
            times.append(float(process.stdout.readline()))
            await asyncio.sleep(0.05)
        return 1000 * statistics.median(times[10:])

    def mine(url):
        ours.install(url)
        with ours.worker(url, 10) as process:
            return uvloop.run(median(process, lambda call: ours.latency.aenqueue(**call)))

    async def theirs(url):
        async with pgq.client(url, install=True) as queries:
            with pgq.worker(url, 10) as process:
                return await median(process, lambda call: pgq.enqueue(queries, [call], "latency"))

    what = "enqueue to start, idle worker, median"
    run.compare(what, "ms", mine, lambda url: uvloop.run(theirs(url)), "pgqueuer", "at most 1x")


def limited(run):
    def mine(url):
        ours.fill(url, 30_000, ours.nothing.using(scopes=["tenant:a"]))
        ours.app.limit("tenant:a", concurrency=50)
        return harness.drain(ours, url, concurrency=100)

    theirs = partial(filled_and_drained, pgq, 30_000, concurrency=100, limit=50)
    run.compare("drain under a concurrency limit of 50", "jobs/s", mine, theirs, "pgqueuer", "2x")


def sync(run):
    from benchmarks.peers import procrast

    mine = partial(
        filled_and_drained, ours, 20_000, fill={"task": ours.nothing_sync}, concurrency=10
    )
    theirs = partial(filled_and_drained, procrast, 3000, concurrency=10)
    run.compare("`def` jobs, concurrency 10", "jobs/s", mine, theirs, "procrastinate", "5x")


def steps(run):
    from benchmarks.peers import durable

    mine = partial(filled_and_drained, ours, 5000, fill={"task": ours.three_steps}, concurrency=20)
    theirs = partial(durable.rate, count=500, concurrency=20)
    run.compare("three-step jobs, concurrency 20", "jobs/s", mine, theirs, "DBOS", "10x")


def produce(url, plain, start, count=1000):
    with psycopg.connect(url) as connection:
        task = ours.nothing.using(conn=connection)
        start.wait()
        for n in range(count):
            if plain:
                connection.execute(PLAIN_INSERT, ["nothing", json.dumps({"n": n})]).fetchone()
            else:
                task.enqueue(n=n)
            connection.commit()
        start.wait()


def producers(run):
    def measure(plain, url):
        ours.install(url)
        harness.sql(url, PLAIN_TABLE)
        context = multiprocessing.get_context("fork")
        start = context.Barrier(17, timeout=100)
        children = [context.Process(target=produce, args=(url, plain, start)) for _ in range(16)]
        for child in children:
            child.start()
        start.wait()
        started = time.perf_counter()
        start.wait()
        seconds = time.perf_counter() - started
        for child in children:
            child.join()
        return 16_000 / seconds

    what = "16 producers, each job in its own transaction"
    run.compare(what, "jobs/s", partial(measure, False), partial(measure, True), "INSERT", "0.7x")


def memory(run):
    with harness.database(run.server) as url:
        ours.fill(url, 1_000_000)
        with ours.worker(url, 100) as process:
            for count in (50_000, 500_000, 1_000_000):
                harness.wait_until(
                    url, f"(SELECT max(id) FROM andon.history) >= {count}", [process]
                )
                resident, shared_once = harness.memory(process)
                print(f"after {count:,} jobs: {resident:.0f} MB resident, {shared_once:.0f} MB PSS")


CASES = {
    "drain5000": drain5000,
    "drain1000": partial(drain, concurrency=1000, count=200_000, target="5x"),
    "drain100": partial(drain, concurrency=100, count=100_000, target="2x"),
    "drain10": partial(drain, concurrency=10, count=20_000, target="2x"),
    "enqueue": enqueue,
    "single": single,
    "concurrent": concurrent,
    "latency": latency,
    "limited": limited,
    "sync": sync,
    "steps": steps,
    "producers": producers,
    "memory": memory,
}

if __name__ == "__main__":
    harness.main(__doc__, CASES)
