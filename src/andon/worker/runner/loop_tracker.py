"""Noticing what each job leaves on an event loop: tasks, callbacks and connections."""

import asyncio
import asyncio.selector_events
import contextlib
import contextvars
import functools
from collections.abc import Callable
from typing import Any, ClassVar

from andon.errors import Stopped
from andon.queue.current import CurrentJob
from andon.worker.runner import origins
from andon.worker.runner.resources import OpenTransport, resources_of
from andon.worker.runner.threads import context_for, is_borrowed
from andon.worker.runner.tracking import Admission, Function, wrap


class LoopTracker:
    """It lists tasks and connections under their job, and drops the callbacks of an ended one."""

    installed: ClassVar["LoopTracker | None"] = None

    def __init__(self, admission: Admission, caller: Callable[[], CurrentJob | None]) -> None:
        """`caller` gives the job that the calling code is working for."""
        self._admission = admission
        self._caller = caller

    def install(self) -> None:
        LoopTracker.installed = self
        self._watch_loops()
        for way in ("reader", "writer"):
            watch = functools.partial(self._watch_file, f"remove_{way}")
            wrap(asyncio.SelectorEventLoop, f"add_{way}", watch)
        wrap(vars(asyncio.selector_events)["_SelectorTransport"], "__init__", self._connect)

    def _watch_loops(self) -> None:
        """These are on every job's path, so they are wrapped by hand."""
        loops: Any = asyncio.BaseEventLoop
        create_task, call_soon, call_at = loops.create_task, loops.call_soon, loops.call_at
        call_threadsafe = loops.call_soon_threadsafe

        def tracked_create_task(loop: Any, coro: Any, **options: Any) -> Any:
            self.claim_task(task := create_task(loop, coro, **options), options.get("context"))
            return task

        def tracked_call_soon(loop: Any, callback: Any, *args: Any, context: Any = None) -> Any:
            # Tasks and futures always give a context.
            if context is None:
                return call_soon(loop, self._guard_callback(callback), *args)
            if loop._debug or loop._closed:
                return call_soon(loop, callback, *args, context=context)
            # All that asyncio does then, but without three calls that are a fifth of a job's cost.
            loop._ready.append(handle := asyncio.Handle(callback, args, loop, context))
            return handle

        def tracked_threadsafe(loop: Any, callback: Any, *args: Any, context: Any = None) -> Any:
            if context is None and (job := self._caller()):
                callback = self._guard_callback(callback, shared=not is_borrowed())
                context = context_for(job)
            return call_threadsafe(loop, callback, *args, context=context)

        def tracked_call_at(
            loop: Any, when: float, callback: Any, *args: Any, context: Any = None
        ) -> Any:
            guard = self._guard_callback
            callback = guard(callback) if context is None else context.copy().run(guard, callback)
            return call_at(loop, when, callback, *args, context=context)

        loops.create_task, loops.call_soon_threadsafe = tracked_create_task, tracked_threadsafe
        loops.call_soon, loops.call_at = tracked_call_soon, tracked_call_at

    def claim_task(self, task: asyncio.Task[Any], context: contextvars.Context | None) -> None:
        if job := self._caller() if context is None else context.copy().run(self._caller):
            (tasks := resources_of(job).tasks).add(task)
            task.add_done_callback(tasks.discard)
            if not self._admission.admit(job):
                task.cancel()
                if _is_restart(task):
                    raise job.refusal or Stopped()

    def _connect(
        self, init: Function, transport: Any, loop: Any, sock: Any, protocol: Any, *args: Any
    ) -> None:
        init(transport, loop, sock, protocol, *args)
        # A passive one is likely to be in a pool, and in use by another job by now.
        if (job := self._caller()) and not origins.is_passive(protocol):
            resources_of(job).connections.add(OpenTransport(transport, sock, loop))
            self._admission.admit(job)

    def _watch_file(
        self, remove: str, add: Function, loop: Any, fd: Any, callback: Function, *args: Any
    ) -> Any:
        guarded = self._guard_callback(callback, lambda: getattr(loop, remove)(fd))
        return add(loop, fd, guarded, *args)

    def _guard_callback(
        self, callback: Function, on_drop: Function = bool, shared: bool = True
    ) -> Function:
        """Make a callback one that is dropped once its job has been ended.

        `shared` says that other jobs may be waiting for it.
        """
        if origins.is_plumbing(callback) or not (job := self._caller()):
            return callback
        return functools.partial(self._call_back, job, callback, on_drop, shared)

    def _call_back(
        self, job: CurrentJob, callback: Function, on_drop: Function, shared: bool, *args: Any
    ) -> None:
        (callbacks := resources_of(job).callbacks).append(callback)
        try:
            if self._admission.admit(job):
                with contextlib.suppress(Stopped):
                    callback(*args)
            else:
                on_drop()
                if shared:
                    self._admission.on_callback_dropped(job)
        finally:
            callbacks.pop()


def _is_restart(task: asyncio.Task[Any]) -> bool:
    """Whether a callback made it. One that replaces each cancelled task would never end."""
    loop, frames = task.get_loop(), origins.awaited_frames(task.get_coro())
    in_callback = asyncio._get_running_loop() is loop and asyncio.current_task(loop) is None
    accepting = bool(frames) and frames[0].f_globals is vars(asyncio.selector_events)
    return in_callback and not accepting
