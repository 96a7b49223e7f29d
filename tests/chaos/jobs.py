"""The app of the queue's fault run. Each job logs what it does, and returns its attempt."""

import asyncio
import time

import andon
from tests.chaos.acts import note

app = andon.App()
OFTEN = {"retries": 1000, "backoff": 0}


def begin():
    job = andon.current_job()
    note("start", job=job.id, attempt=job.attempt)
    return job


def end(job, **fields):
    note("finish", job=job.id, attempt=job.attempt, **fields)
    return job.attempt


async def wait_a_little() -> int:
    job = begin()
    await asyncio.sleep(0.05)
    return end(job)


ordinary = app.task(name="ordinary", **OFTEN)(wait_a_little)
once = app.task(name="once", retries=0)(wait_a_little)


@app.task(**OFTEN)
def plain() -> int:
    return end(begin())


@app.task(**OFTEN)
async def limited() -> int:
    job, since = begin(), time.time()
    await asyncio.sleep(0.02)
    return end(job, since=since, tenant=min(job.permit.given))


@app.task(**OFTEN)
async def stepped() -> int:
    async def step(name):
        note("step", job=job.id, name=name)
        await asyncio.sleep(0.05)

    job = begin()
    for name in ("first", "second"):
        await job.astep(name, step, name)
        note("stored", job=job.id, name=name)
    await asyncio.sleep(0.1)
    return end(job)
