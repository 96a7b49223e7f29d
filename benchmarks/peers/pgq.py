"""pgqueuer on asyncpg and uvloop, with durable tables, and batches of half the concurrency."""

import contextlib
import json
import os
import sys
import time
from datetime import timedelta

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Queries, QueueManager

DRAINED = "(SELECT max(id) FROM pgqueuer) IS NULL"
FINISHED = """SELECT count(*) FILTER (WHERE status = 'successful'),
                     extract(epoch FROM max(created) - min(created))
              FROM pgqueuer_log WHERE status <> 'queued'"""


@contextlib.asynccontextmanager
async def client(url, install=False):
    connection = await asyncpg.connect(url)
    try:
        queries = Queries(AsyncpgDriver(connection))
        if install:
            await queries.install()
        yield queries
    finally:
        await connection.close()


@contextlib.asynccontextmanager
async def pooled_client(url):
    async with asyncpg.create_pool(url, min_size=10, max_size=10) as pool:
        yield Queries(AsyncpgPoolDriver(pool))


async def enqueue(queries, calls, task="nothing"):
    payloads = [json.dumps(call).encode() for call in calls]
    await queries.enqueue([task] * len(calls), payloads, [0] * len(calls))


def install(url):
    async def run():
        async with client(url, install=True):
            pass

    uvloop.run(run())


def fill(url, count, **arguments):
    install(url)
    add(url, count, **arguments)


def add(url, count, **arguments):
    async def run():
        size = max(1, 10_000_000 // (1000 + len(arguments.get("text", ""))))
        async with client(url) as queries:
            for start in range(0, count, size):
                numbers = range(start, min(start + size, count))
                await enqueue(queries, [{"n": n, **arguments} for n in numbers])

    uvloop.run(run())


def worker(url, concurrency, limit=0):
    from benchmarks.harness import running

    return running(url, "-m", __spec__.name, concurrency, limit)


async def work(concurrency, limit):
    async with client(os.environ["ANDON_DATABASE_URL"]) as queries:
        manager = QueueManager(queries)

        @manager.entrypoint("nothing", concurrency_limit=limit)
        async def nothing(job):
            json.loads(job.payload)

        @manager.entrypoint("latency")
        async def latency(job):
            print(time.monotonic() - json.loads(job.payload)["sent_at"], flush=True)

        await manager.run(
            # Or it can sleep for 30 s with jobs waiting, once it is at a limit.
            dequeue_timeout=timedelta(seconds=0.1),
            batch_size=max(min(concurrency, limit or concurrency) // 2, 1),
            max_concurrent_tasks=concurrency,
        )


if __name__ == "__main__":
    uvloop.run(work(*map(int, sys.argv[1:])))
