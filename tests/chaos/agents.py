"""The work under the stop. As a module it is a worker's app; as a program, a guard process.

`begun` is always read after the work was let in, and a start's time before its check. So a pause
between the two can make a violation go unseen, but cannot make one up.
"""

import asyncio
import contextlib
import os
import random
import sys
import threading
import time

import psycopg

import andon
from tests.chaos.acts import note

PACE = 0.3

app = andon.App(
    name=os.environ.get("CHAOS_NAME"),
    scopes=os.environ.get("CHAOS_SCOPES", "").split(),
    lease=os.environ.get("CHAOS_LEASE", 5),
)


def about(permit):
    return {"scopes": sorted(permit.scopes), "begun": time.time()}


def act(permit, work):
    """It asks first, and then acts whatever the answer."""
    asked_at = time.time()
    with contextlib.suppress(andon.Stopped):
        permit.check()
        note("start", asked_at, **work)
    note("effect", **work)


def commit_behind_a_fence(permit, work):
    with (
        contextlib.suppress(psycopg.Error, andon.AndonError),
        psycopg.connect(app.database.url, connect_timeout=2) as conn,
    ):
        permit.fence(conn)
        conn.execute("INSERT INTO payments DEFAULT VALUES")
        time.sleep(random.random())
        asked_at = time.time()
        conn.commit()
        note("commit", asked_at, **work)


@app.task(retries=1000, backoff=0)
async def think(token: int, rounds: int, stubborn: bool) -> None:
    permit = andon.current_job().permit
    work = about(permit)
    for _ in range(rounds):
        act(permit, work)
        with contextlib.suppress(*[BaseException] * stubborn):
            await asyncio.sleep(PACE)
    async with app.guard("tool:email") as inner:
        act(inner, about(inner))
    note("finish", token=token)


@app.task(retries=1000, backoff=0)
def toil(token: int, rounds: int, stubborn: bool) -> None:
    permit = andon.current_job().permit
    work = about(permit)

    def linger():
        for _ in range(rounds * 2):
            note("effect", **work)
            time.sleep(PACE)

    if stubborn:
        threading.Thread(target=linger).start()
    commit_behind_a_fence(permit, work)
    for _ in range(rounds):
        act(permit, work)
        time.sleep(PACE)
    note("finish", token=token)


def guard_for_ever(scope):
    while True:
        with contextlib.suppress(andon.Stopped), app.guard(scope) as permit:
            work = about(permit)
            for _ in range(random.randrange(3, 15)):
                act(permit, work)
                time.sleep(PACE)
            if random.random() < 0.1:
                commit_behind_a_fence(permit, work)
        time.sleep(PACE)


if __name__ == "__main__":
    random.seed(os.environ["CHAOS_NAME"])
    guard_for_ever(sys.argv[1])
