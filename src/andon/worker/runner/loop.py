"""A runner's event loop. It is the standard one, so code that works under `asyncio.run` works."""

import asyncio
import contextvars
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from andon.worker.runner.execute import exit_child
from andon.worker.runner.loop_tracker import LoopTracker

# What `asyncio.to_thread` has at most under `asyncio.run`.
SMALLEST_POOL = 32


def new_loop(concurrency: int) -> asyncio.AbstractEventLoop:
    if sys.version_info < (3, 14) and "uvloop" in sys.modules:
        # If the app has installed uvloop's policy, this loop could start no process under it.
        if type(asyncio.get_event_loop_policy()).__module__.startswith("uvloop"):
            asyncio.set_event_loop_policy(None)
    loop = asyncio.SelectorEventLoop()
    loop.set_default_executor(ThreadPoolExecutor(max(concurrency, SMALLEST_POOL), "asyncio"))
    return loop


def run_until(loop: asyncio.AbstractEventLoop, finished: Callable[[], bool]) -> None:
    """Run the loop, which no job can end for the others. Stop it once `finished` is true."""
    pid = os.getpid()
    _end_forks_at_next_turn(loop)
    asyncio.set_event_loop(loop)
    while not finished():
        try:
            loop.run_forever()
        except (SystemExit, KeyboardInterrupt) as error:
            # The task that raised it has it as its result, for whoever awaits that task.
            if os.getpid() != pid:
                exit_child(error)
        except IndexError:
            # A job has applied nest_asyncio, and run callbacks that this turn had counted on.
            if "nest_asyncio" not in sys.modules:
                raise


def _end_forks_at_next_turn(loop: Any) -> None:
    """A child that a job has forked holds a copy of every other job, and must run none."""
    forking: asyncio.Task[Any] | None = None

    def before() -> None:
        nonlocal forking
        forking = asyncio.current_task(loop)

    def leave() -> None:
        # On newer Pythons, `sys.exit` in the child gets no further than its task.
        raised = forking and forking.done() and not forking.cancelled() and forking.exception()
        exit_child(raised if isinstance(raised, SystemExit) else None)

    def in_child() -> None:
        loop._ready.appendleft(asyncio.Handle(leave, (), loop, contextvars.Context()))

    os.register_at_fork(before=before, after_in_child=in_child)


class _AnyTask(type):
    """It makes every task count as an instance of `TrackedTask`."""

    def __instancecheck__(cls, value: object) -> bool:
        return issubclass(type(value), asyncio.tasks.Task if cls is TrackedTask else cls)


class TrackedTask(asyncio.tasks.Task[Any], metaclass=_AnyTask):
    """The fork server makes this `asyncio.Task`, which libraries such as aiohttp call directly."""

    def __init__(self, coro: Any, **options: Any) -> None:
        super().__init__(coro, **options)
        if tracker := LoopTracker.installed:
            tracker.claim_task(self, options.get("context"))
