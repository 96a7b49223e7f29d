"""Andon, with its defaults. This is also the app that its workers load."""

import time

import andon
from andon.schema.migrate import migrate

app = andon.App()

DRAINED = "(SELECT max(id) FROM andon.jobs) IS NULL"
FINISHED = """SELECT count(*), extract(epoch FROM max(finished_at) - min(started_at))
              FROM andon.history WHERE state = 'done'"""


@app.task
async def nothing(n: int, text: str = "") -> None:
    pass


@app.task
def nothing_sync(n: int) -> None:
    pass


@app.task
async def echo(text: str) -> str:
    return text


async def one(n: int) -> int:
    return n


@app.task
async def three_steps(n: int) -> None:
    job = andon.current_job()
    for name in "abc":
        await job.astep(name, one, n)


@app.task(backoff=0)
async def fails_once(n: int) -> None:
    if andon.current_job().attempt == 1:
        raise ValueError(n)


@app.task
async def latency(sent_at: float) -> None:
    print(time.monotonic() - sent_at, flush=True)


def install(url):
    migrate(url)
    app.database.point_at(url)


def fill(url, count, task=nothing, **arguments):
    install(url)
    add(url, count, task, **arguments)


def add(url, count, task=nothing, **arguments):
    size = max(1, 10_000_000 // (1000 + len(arguments.get("text", ""))))
    for start in range(0, count, size):
        task.enqueue_many({"n": n, **arguments} for n in range(start, min(start + size, count)))


def worker(url, concurrency, extra=()):
    from benchmarks.harness import running

    command = "-m", "andon", "worker", "benchmarks.peers.ours:app"
    return running(url, *command, "--concurrency", concurrency, *extra)
