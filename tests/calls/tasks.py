import asyncio
import contextlib
import os
import signal
import time
from pathlib import Path

import andon
from tests.calls.helpers import ask, model, tool, used

app = andon.App()


@app.task
def stepwise(calls: int, name: str = "gpt-4o"):
    for _ in range(calls):
        andon.current_job().step("ask", lambda: ask(app, name=name))


@app.task
def forgetful(calls: int):
    for _ in range(calls):
        ask(app)


@app.task
def unlucky():
    """As an SDK does, it tries again after errors, which end with its third attempt."""
    while andon.current_job().attempt < 3:
        with contextlib.suppress(ConnectionError), model(app):
            raise ConnectionError
    ask(app)


@app.task(retries=0)
def once():
    ask(app)


@app.task
def parent(children: int, calls: int):
    stepwise.enqueue_many([{"calls": calls}] * children)


@app.task
def breed():
    breed.enqueue_many([{}, {}])


@app.task
def email():
    with tool(app, "email", wait=0.05):
        andon.current_permit().spend(usd="0.5")


@app.task
async def fan_out(release: str):
    """Its first call is still in flight when its second is refused."""
    began = asyncio.Event()

    async def slow():
        async with model(app) as block:
            began.set()
            while not os.path.exists(release):
                await asyncio.sleep(0.01)
            block.call.usage = used(1000, 750)

    async def refused():
        await began.wait()
        async with model(app):
            pass

    async with asyncio.TaskGroup() as group:
        group.create_task(slow())
        group.create_task(refused())


@app.task
def crash(marker: str):
    if not Path(marker).exists():
        with model(app, cap=10_000):
            Path(marker).write_text(str(os.getpid()))
            time.sleep(60)


@app.task
def crunch(marker: str):
    """Its runner says nothing in the middle of a call, until it is told to go on."""
    with tool(app, "solver"):
        Path(marker).write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGSTOP)


@app.task
def drop(marker: str):
    block = model(app).admit()
    block.call = None
    while not Path(marker).exists():
        time.sleep(0.01)


@app.task(scopes=["customer:{customer}"])
def greet(customer: str):
    pass


@app.task
def spendthrift():
    andon.current_permit().spend(usd=1)
    ask(app)
