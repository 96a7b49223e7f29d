"""Ending one job: its tasks, threads and processes, and nobody else's."""

import asyncio
import contextlib
import contextvars
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import psutil

from andon.errors import Stopped
from andon.process import tree
from andon.queue.current import CurrentJob
from andon.stop.clock import clock
from andon.stop.lease import GRACE
from andon.worker.runner import origins
from andon.worker.runner.resources import OpenTransport, resources_of
from andon.worker.runner.threads import ThreadWork, context_for, may_interrupt

# It raises Stopped on the main thread. Few programs use this one, and by default it does nothing.
INTERRUPT = signal.SIGURG

# This long into the grace, threads get Stopped and processes are killed.
FORCE_AFTER = GRACE * 0.75
# What code then has to unwind in, counted from when it got the exception.
UNWIND_SECONDS = GRACE - FORCE_AFTER
# The same time for tasks is counted in turns, which stand still while a neighbour blocks the loop.
UNWIND_TURNS = 4
TURN_SECONDS = UNWIND_SECONDS / UNWIND_TURNS
# The turns that a handler has to cancel its own tasks in, before the rest are cancelled for it.
CLEANUP_TURNS = 2


class Termination:
    """A termination ends what one revoked job has running, and judges whether that defies it.

    The canceller's thread calls `press` until the job is gone. Tasks are handled on their loop.
    """

    def __init__(
        self, job: CurrentJob, loop: asyncio.AbstractEventLoop | None, outlived: bool
    ) -> None:
        """`loop` is the runner's, if it runs jobs. `outlived` says that the job had ended."""
        self._job = job
        self._resources = resources_of(job)
        self._loop = loop
        self._outlived = outlived
        self._began = clock()
        self._older_tasks = set(self._resources.tasks)
        self._asked: set[object] = set()
        self._interrupted: set[ThreadWork] = set()
        # The tasks that have been cancelled, and what each was waiting for at the last turn.
        self._cancelled: dict[asyncio.Task[Any], object] = {}
        self._turns = self._defiant_turns = 0
        self._main_received_at: float | None = None
        # The tasks that the handler was evidently using for itself when it was cancelled.
        self._private_tasks: set[asyncio.Task[Any]] = set()
        self._ended_leftover = self._ended_shared = self._closed = False
        if loop:
            _post(loop, self._cancel_handler)

    def close(self) -> None:
        self._closed = True

    @property
    def past_grace(self) -> bool:
        return clock() - self._began > GRACE

    @property
    def interrupted_a_thread(self) -> bool:
        """Such an exception can land anywhere, and leave a lock held or a client broken."""
        return bool(self._main_received_at or any(each.received_at for each in self._interrupted))

    @property
    def ended_a_leftover(self) -> bool:
        """Whether it ended a task or process that the job had left, which later jobs may miss."""
        return self._ended_leftover

    @property
    def ended_something_shared(self) -> bool:
        """Whether it ended what may be a cached client's, which other jobs would then wait for."""
        return self._ended_shared or any(
            each.received_at and (self._outlived or (each.own_thread and each.thread.daemon))
            for each in self._interrupted
        )

    @property
    def defied(self) -> bool:
        """Whether the job's code has been told to end, has had its time, and is still there."""
        received = [each.received_at for each in self._interrupted & self._resources.thread_work]
        received += [self._main_received_at] if self._is_on_main_thread() else []
        stayed = any(at and clock() - at > UNWIND_SECONDS for at in received)
        return self.past_grace and (stayed or self._defiant_turns >= UNWIND_TURNS)

    def press(self, returned: bool, strays: set[psutil.Process]) -> None:
        """Ask each thing to end, once, and force it when that is due.

        `returned` says that the handler has. `strays` are processes that are taken to be the job's.
        """
        resources, forced = self._resources, clock() - self._began > FORCE_AFTER
        if returned or self._turns >= CLEANUP_TURNS:
            for task in self._not_yet_asked(resources.tasks):
                _post(task.get_loop(), self._cancel_other, task)
            for connection in self._not_yet_asked(resources.connections):
                _post(connection.loop, self._disconnect, connection)
        for future in self._not_yet_asked(resources.futures):
            future.cancel()
        # Remembered, as a descendant's parent may die before it does.
        resources.processes.update(tree.family(resources.processes | strays))
        if self._outlived and resources.processes:
            self._ended_leftover = True
        tree.send(self._not_yet_asked(resources.processes), signal.SIGTERM)
        if forced:
            tree.kill(list(resources.processes))
            for work in list(resources.thread_work):
                self._interrupted.add(work)
                work.interrupt(self._job.refusal or Stopped())
            if self._main_received_at is None and self._is_on_main_thread():
                signal_main_thread()

    def on_signal(self, frame: FrameType | None) -> None:
        """The main thread is running the job's code, and has been interrupted at this frame."""
        due = clock() - self._began > FORCE_AFTER and self._main_received_at is None
        if due and may_interrupt(self._job, threading.get_ident(), frame):
            self._main_received_at = clock()
            raise self._job.refusal or Stopped()

    def _is_on_main_thread(self) -> bool:
        if not self._loop:
            return False
        task, resources = asyncio.current_task(self._loop), self._resources
        return bool(resources.callbacks or (task and task in (self._job.task, *resources.tasks)))

    def _not_yet_asked(self, things: set[Any]) -> set[Any]:
        fresh = things - self._asked
        self._asked |= fresh
        return fresh

    def _cancel_handler(self) -> None:
        if task := self._job.task:
            self._private_tasks = _private_tasks(task, set(self._resources.tasks))
            self._cancelled[task] = None
            task.cancel()
        self._schedule_turn()

    def _cancel_other(self, task: asyncio.Task[Any]) -> None:
        if task.done():
            return
        # The handler has not cancelled it, so it was meant to outlive the job.
        if task in self._older_tasks and not task.cancelling():
            frames = origins.awaited_frames(task.get_coro())
            adapters = origins.package_of(origins.acting_module(frames[-1:])) == "andon"
            if not adapters and (self._outlived or task.get_loop() is self._loop):
                self._ended_leftover = True
                self._ended_shared |= task not in self._private_tasks
        self._cancelled[task] = None
        task.cancel()

    def _disconnect(self, connection: OpenTransport) -> None:
        self._ended_shared |= not connection.transport.is_closing()
        # As the job, so that a protocol which connects again when it is cut off is refused.
        context_for(self._job).run(connection.transport.abort)

    def _schedule_turn(self) -> None:
        if self._loop and not self._closed:
            self._loop.call_later(TURN_SECONDS, self._turn)

    def _turn(self) -> None:
        self._turns += 1
        counted = self._turns > CLEANUP_TURNS and clock() - self._began > FORCE_AFTER
        if any([self._defies(task) for task in list(self._cancelled)]) and counted:  # noqa: C419
            self._defiant_turns += 1
        self._schedule_turn()

    def _defies(self, task: Any) -> bool:
        """One that only waits, for the job's threads or for a step to be stored, does not."""
        if task.done():
            del self._cancelled[task]
            return False
        before, self._cancelled[task] = self._cancelled[task], task._fut_waiter
        if before is None or before is not task._fut_waiter:
            return True
        storing = origins.is_andons(origins.acting_module(origins.awaited_frames(task.get_coro())))
        return not (storing or self._resources.off_the_loop)


def _private_tasks(handler: asyncio.Task[Any], tasks: set[Any]) -> set[asyncio.Task[Any]]:
    """Those that no other job can be waiting for in vain, as far as can be told.

    The handler awaits them in a way that passes no cancellation on, has them in a task group, or
    keeps them in a variable while they sleep, as a heartbeat does.
    """
    if not tasks:
        return set()
    frames = origins.awaited_frames(handler.get_coro())
    held = [value for frame in frames for value in frame.f_locals.values()]
    groups = [each for each in held if type(each).__name__ == "TaskGroup"]
    private = {task for group in groups for task in getattr(group, "_tasks", ())}
    variables = set(map(id, held))
    for task in tasks:
        inner = origins.awaited_frames(task.get_coro())[:1]
        asleep = bool(inner) and inner[0].f_code is asyncio.sleep.__code__
        awaited = any(_is_waiter(callback) for callback, _ in task._callbacks or ())
        if awaited or (asleep and id(task) in variables):
            private.add(task)
    return private


def _is_waiter(callback: Any) -> bool:
    """Whether `asyncio.wait`, `as_completed` or `shield` added it. `gather` may be unawaited."""
    name = getattr(callback, "__qualname__", "")
    return origins.module_of(callback) == "asyncio.tasks" and not name.startswith("gather")


def signal_main_thread() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT)


def _post(loop: asyncio.AbstractEventLoop, callback: Callable[..., None], *args: Any) -> None:
    with contextlib.suppress(RuntimeError):  # The loop is closed.
        loop.call_soon_threadsafe(callback, *args, context=contextvars.Context())
