"""Calls that involve a thread, which can be neither cancelled nor woken."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from andon.errors import Stopped
from andon.integrations.call import AgentCall

T = TypeVar("T")


async def outlasting(call: AgentCall, work: Callable[[], Awaitable[T]]) -> T:
    """Make a call whose work only waits for a thread.

    Cancelling would not end the thread, only hide it from the receipt. So the call has a task of
    its own, which a stop does not cancel.
    """

    async def held() -> T:
        async with call as permit:
            call.spare_task()
            permit.on_stop(lambda: _withdraw(task))
            try:
                return await work()
            except asyncio.CancelledError:
                call.run.raise_if_hit()
                raise

    task = asyncio.create_task(held())
    # A task that is cancelled before its first step runs none of its code.
    task.add_done_callback(lambda _: call.release(asyncio.CancelledError()))
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        if not hasattr(call, "permit"):
            task.cancel()
        elif call.run.hit:
            _withdraw(task)
            # Or else the loop may close now, and cancel the task after all.
            await asyncio.wait([task])
        else:
            call.abandon()
            _withdraw(task)
        raise


def _withdraw(waiting: Any) -> None:
    """Take a task's work back from a busy thread pool, if no thread has started on it yet.

    asyncio's own way is to cancel the task, which does not tell whether it came too late.
    """
    while isinstance(waiting, asyncio.Task):
        waiting = getattr(waiting, "_fut_waiter", None)
    for child in getattr(waiting, "_children", ()):
        _withdraw(child)
    for callback, _ in getattr(waiting, "_callbacks", None) or ():
        if inspect.isfunction(callback):
            for value in inspect.getclosurevars(callback).nonlocals.values():
                if isinstance(value, Future):
                    value.cancel()


@functools.cache
def can_withdraw() -> bool:
    """Whether this Python's asyncio is as `_withdraw` expects. It has no public way to do that."""
    queued = Future[None]()
    with contextlib.closing(asyncio.new_event_loop()) as spare:
        # In a task, `gather` takes only the futures of that task's loop.
        waiting = asyncio.wrap_future(queued, loop=asyncio._get_running_loop() or spare)
        _withdraw(asyncio.gather(waiting, return_exceptions=True))
    return queued.cancelled() and hasattr(asyncio.Task, "_fut_waiter")


def aside(call: AgentCall, work: Callable[[], T]) -> T:
    """Make a call that may stall on a thread of its own, so that the run can end without it."""
    outcome, over = Future[T](), threading.Event()

    def make() -> None:
        try:
            with call as permit:
                permit.on_stop(over.set)
                result = work()
            outcome.set_result(result)
        except BaseException as error:
            outcome.set_exception(error)
        over.set()

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=[make], name="andon-call", daemon=True).start()
    try:
        over.wait()
    except BaseException as error:
        call.run.end(error if isinstance(error, Stopped) else Stopped("the run was interrupted"))
        raise
    if not outcome.done():
        call.run.raise_if_hit()
    return outcome.result()
