"""Ordinary jobs, with the libraries and habits that share things between the jobs of a runner."""

import _thread
import asyncio
import contextlib
import ctypes
import functools
import multiprocessing
import multiprocessing.pool
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import andon
from tests.worker.handlers import BEAT, abeat, beat, begin, keep, path, pulse, released

app = andon.App()
standing = {}


@app.on_startup
def make_pools():
    standing["threads"] = multiprocessing.pool.ThreadPool(2)
    standing["chain"] = multiprocessing.pool.ThreadPool(1)
    standing["executor"] = ThreadPoolExecutor(1)
    if "PROCESS_POOL" in os.environ:
        standing["processes"] = multiprocessing.get_context("fork").Pool(1)


async def wait(name):
    pulse(name)
    while not released(f"{name}.job"):
        await asyncio.sleep(BEAT)


def block(name):
    """One blocking call, which returns when the test opens the pipe."""
    os.mkfifo(path(f"{name}.pipe"))
    pulse(name)
    os.close(os.open(path(f"{name}.pipe"), os.O_RDONLY))
    pulse(f"{name}.after")


def block_and_defy(name):
    with contextlib.suppress(BaseException):
        block(name)
    time.sleep(600)


def block_the_loop(name):
    pulse(name)
    while not released(name):
        time.sleep(BEAT)


async def with_an_agent(name):
    from pydantic_ai import Agent
    from pydantic_ai.models.test import TestModel

    def look_up() -> int:
        return 1

    await Agent(TestModel(), tools=[look_up]).run("hello")


async def with_a_progress_bar(name):
    import tqdm

    with open(os.devnull, "w") as sink:
        list(tqdm.tqdm(range(3), file=sink))


async def with_children(name):
    async with asyncio.TaskGroup() as group:
        group.create_task(asyncio.wait_for(asyncio.gather(abeat(name), abeat(name)), 600))


def on_anyio(function, name):
    import anyio.to_thread

    return anyio.to_thread.run_sync(function, name)


def in_a_greenlet(function, name):
    import greenlet

    greenlet.greenlet(function).switch(name)


def repeat(schedule, name):
    def again():
        pulse(name)
        time.sleep(0.002)
        schedule(again)

    again()


def chain(give, name):
    """As a crawler does, it gives a pool more work each time that some is done."""

    def again(_=None):
        pulse(name)
        give(functools.partial(time.sleep, BEAT), again)

    again()


def in_executor(work, then):
    standing["executor"].submit(work).add_done_callback(then)


def in_task(_, then):
    keep(loop().create_task(asyncio.sleep(BEAT))).add_done_callback(then)


def through_a_thread(name):
    threading.Thread(target=asyncio.run_coroutine_threadsafe, args=[abeat(name), loop()]).start()


async def ping_pong(name):
    class Player(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport = transport
            transport.write(b"x")

        def data_received(self, data):
            repeat(bool, name)
            self.transport.write(data)

    for end in socket.socketpair():
        await loop().create_connection(Player, sock=end)


class Subscriber(asyncio.Protocol):
    """Like a broker's client, it calls back on each message, and reconnects if it is cut off."""

    __module__ = "psutil.as_if_it_were_installed"

    def __init__(self, name):
        self.name = name

    def connection_made(self, transport):
        self.transport = transport
        transport.write(b"x")

    def data_received(self, data):
        repeat(bool, self.name)
        self.transport.write(data)

    def connection_lost(self, error):
        loop().call_later(0.001, lambda: keep(loop().create_task(subscribe(self.name))))


async def subscribe(name):
    for end in socket.socketpair():
        await loop().create_connection(lambda: Subscriber(name), sock=end)


async def sleep_for_long(name):
    pulse(name)
    await asyncio.sleep(600)


async def with_a_heartbeat(name):
    heartbeat = asyncio.create_task(sleep_for_long(name))
    await asyncio.sleep(600)
    heartbeat.cancel()


async def in_own_process_pool(name):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        await loop().run_in_executor(pool, beat, name)


@functools.cache
def echo():
    return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)


def call_echo(name):
    echo().stdin.write(b"x")
    assert echo().stdout.read(1) == b"x"


class Client:
    """It has a background task, as a batching client or a websocket's reader does."""

    def __init__(self):
        self.requests = asyncio.Queue()
        self.pump = asyncio.create_task(self.run())

    async def run(self):
        while True:
            work, reply = await self.requests.get()
            await work()
            reply.set_result(None)

    async def call(self, work):
        self.requests.put_nowait((work, reply := asyncio.get_running_loop().create_future()))
        await reply


client = functools.cache(Client)


@functools.cache
def outbox():
    def pump():
        for name in iter(names.get, None):
            beat(name)

    names = queue.Queue()
    threading.Thread(target=pump, daemon=True).start()
    return names


async def call_twice(name):
    await client().call(lambda: asyncio.sleep(0))
    await wait(f"{name}.between")
    await client().call(lambda: asyncio.sleep(0))


async def exit_in(wrap):
    async def parse():
        sys.exit(2)

    await wrap(parse())


async def crash(name):
    await wait(name)
    ctypes.CDLL(None).kill(os.getpid(), 9)


async def fork(name, leave):
    async def subtask():
        loop().call_soon(pulse, "other")  # It stands for the jobs that are next in line.
        if (pid := os.fork()) == 0:
            leave()
        return pid

    pid = await (subtask() if name == "inline" else asyncio.create_task(subtask()))
    if pid:
        pulse(f"{name}.child", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def loop():
    return asyncio.get_running_loop()


HABITS = {
    "nothing": lambda name: None,
    "agent": with_an_agent,
    "progress_bar": with_a_progress_bar,
    "children": with_children,
    "client": lambda name: client().call(lambda: asyncio.sleep(0)),
    "client_twice": call_twice,
    "outbox": lambda name: outbox(),
    "blocked_thread": lambda name: asyncio.to_thread(block, name),
    "blocked_then_defiant": lambda name: asyncio.to_thread(block_and_defy, name),
    "blocked_loop": block_the_loop,
    "exit_under_gather": lambda name: exit_in(asyncio.gather),
    "exit_under_wait_for": lambda name: exit_in(lambda work: asyncio.wait_for(work, 600)),
    "crash": crash,
    "fork_and_exit": lambda name: fork(name, lambda: sys.exit(3)),
    "fork_and_return": lambda name: fork(name, lambda: None),
    "echo": call_echo,
    "as_completed": lambda name: next(iter(asyncio.as_completed([sleep_for_long(name)]))),
    "wait": lambda name: asyncio.wait([asyncio.create_task(sleep_for_long(name))]),
    "heartbeat": with_a_heartbeat,
    # Each of the rest goes on acting until it is ended.
    "busy_loop": beat,
    "to_thread": lambda name: asyncio.to_thread(beat, name),
    "anyio": lambda name: on_anyio(beat, name),
    "named_thread": lambda name: threading.Thread(None, beat, "andon-impostor", [name]).start(),
    "thread_pool": lambda name: standing["threads"].apply_async(beat, [name]),
    "thread_pool_map": lambda name: standing["threads"].map_async(beat, [name] * 50, 1),
    "process_pool": lambda name: standing["processes"].apply_async(beat, [name]),
    "call_later": lambda name: repeat(functools.partial(loop().call_later, BEAT), name),
    "call_soon": lambda name: repeat(loop().call_soon, name),
    "threadsafe": lambda name: repeat(loop().call_soon_threadsafe, name),
    "bare_thread": lambda name: _thread.start_new_thread(beat, (name,)),
    "task_from_a_thread": through_a_thread,
    "protocol": ping_pong,
    "library_protocol": subscribe,
    "executor_chain": functools.partial(chain, in_executor),
    "task_chain": functools.partial(chain, in_task),
    "pool_chain": lambda name: chain(
        lambda work, then: standing["chain"].apply_async(work, callback=then), name
    ),
    "own_process_pool": in_own_process_pool,
    "add_writer": lambda name: loop().add_writer(os.pipe()[1], lambda: repeat(bool, name)),
    "greenlet_task": lambda name: in_a_greenlet(lambda n: keep(loop().create_task(abeat(n))), name),
    "greenlet_on_anyio": lambda name: on_anyio(functools.partial(in_a_greenlet, beat), name),
    "through_client": lambda name: client().call(lambda: abeat(name)),
    "through_outbox": lambda name: outbox().put(name),
}


async def behave(name: str, habit: str = "nothing", stay: bool = True) -> int:
    begin(name)
    if asyncio.iscoroutine(work := HABITS[habit](name)):
        await work
    if stay:
        await wait(name)
    return os.getpid()


job = app.task(name="job", backoff=0, retries=1)(behave)
once = app.task(name="once", retries=0)(behave)
timed = app.task(name="timed", backoff=0, retries=1, timeout=0.5)(behave)


@app.task(threaded=True, backoff=0)
def threaded(name: str) -> int:
    begin(name)
    try:
        andon.current_job().step("beat", beat, name)
    except andon.Stopped:
        pulse(f"{name}.raised")
        raise
    return os.getpid()


@app.task(threaded=True)
def on_trio(name: str) -> None:
    import trio

    trio.run(trio.to_thread.run_sync, beat, name)


@app.task(threaded=True)
def saves(name: str) -> None:
    andon.current_job().step("pay", beat, name)
    beat(f"{name}.after")


@app.task(retries=0)
def in_parallel(name: str, leave: bool = False) -> int:
    import joblib

    work = (joblib.delayed(beat)(name) for _ in range(2))
    results = keep(joblib.Parallel(2, return_as="generator")(work))
    if not leave:
        list(results)
    return os.getpid()


@app.task
def spawns_greenlet(name: str) -> None:
    import gevent

    def act():
        while True:
            pulse(name)
            gevent.sleep(BEAT)

    keep(gevent.spawn(act))
    gevent.sleep(0)
