"""DBOS, with workflows of three steps, started directly: its queue would only add to their cost."""

import asyncio
import os
import sys
import time

from dbos import DBOS


@DBOS.step()
async def one(n):
    return n


@DBOS.workflow()
async def three_steps(n):
    for _ in range(3):
        await one(n)


async def run(count, concurrency):
    numbers = iter(range(count))

    async def lane():
        for n in numbers:
            await three_steps(n)

    await three_steps(0)
    started = time.perf_counter()
    await asyncio.gather(*(lane() for _ in range(concurrency)))
    print(count / (time.perf_counter() - started), flush=True)


def rate(url, count, concurrency):
    from benchmarks.harness import running

    with running(url, "-m", __spec__.name, count, concurrency) as process:
        return float(process.stdout.readline())


if __name__ == "__main__":
    url = os.environ["ANDON_DATABASE_URL"]
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
    DBOS.launch()
    asyncio.run(run(*map(int, sys.argv[1:])))
    DBOS.destroy()
