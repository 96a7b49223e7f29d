"""Noticing what each job starts, by wrapping the ways of starting things. Only runners do it."""

import _thread
import contextlib
import functools
import inspect
import multiprocessing.pool
import multiprocessing.process
import multiprocessing.util
import os
import subprocess
import sys
import threading
import types
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any
from weakref import WeakKeyDictionary

import psutil

from andon.errors import Stopped
from andon.queue.current import CurrentJob
from andon.worker.runner import origins
from andon.worker.runner.children import ChildProcesses
from andon.worker.runner.loop_tracker import LoopTracker
from andon.worker.runner.resources import JobResources, resources_of
from andon.worker.runner.threads import ThreadWork, owner
from andon.worker.runner.tracking import Admission, Function, wrap

TRIO_POOL = "trio._core._thread_cache"


class _InPool(threading.local):
    """A pool's own threads and processes outlive the job that made them, and are nobody's."""

    active = False

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        before, self.active = self.active, True
        try:
            yield
        finally:
            self.active = before


_in_pool = _InPool()


class Tracker:
    """The tracker lists each new task, thread, process and piece of pooled work under its job."""

    def __init__(self, admission: Admission, children: ChildProcesses) -> None:
        self._admission = admission
        self._children = children
        self._pid = os.getpid()
        # The process pools that jobs have opened in a `with`, and the workers claimed so far.
        self._private_pools: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()
        self._loky_pools: set[type] = set()

    def _caller(self) -> CurrentJob | None:
        job = owner()
        return job if job and os.getpid() == self._pid else None

    def install(self) -> None:
        self._watch_processes()
        LoopTracker(self._admission, self._caller).install()
        wrap(_thread, "start_new_thread", self._start_bare_thread)
        wrap(Future, "add_done_callback", self._add_done_callback)
        wrap(ProcessPoolExecutor, "__enter__", self._enter_pool)
        wrap(threading.Thread, "start", self._start_thread)
        for executor in (ThreadPoolExecutor, ProcessPoolExecutor):
            wrap(executor, "submit", self._submit)
        wrap(multiprocessing.pool.ThreadPool, "__init__", _as_pool)
        for name in ("apply_async", "_map_async", "imap", "imap_unordered"):
            wrap(multiprocessing.pool.Pool, name, self._give_to_pool)

    def _watch_processes(self) -> None:
        def claiming(pid_of: Callable[[Any, Any], int | None], owned: bool = True) -> Function:
            def start(original: Function, /, *args: Any, **kwargs: Any) -> Any:
                if owned and (job := self._caller()):
                    resources_of(job).has_started_processes = True
                result = original(*args, **kwargs)
                self._claim_process(pid_of(args[0] if args else None, result), owned)
                return result

            return start

        for name in ("fork", "posix_spawn", "posix_spawnp"):
            wrap(os, name, claiming(lambda _, pid: pid))
        wrap(os, "system", claiming(lambda *_: None))
        wrap(subprocess.Popen, "__init__", claiming(lambda popen, _: popen.pid))
        wrap(subprocess.Popen, "__init__", self._note_pipe)
        wrap(multiprocessing.process.BaseProcess, "start", claiming(lambda each, _: each.pid))
        wrap(multiprocessing.process.BaseProcess, "start", _start_process)
        # The fork server and the resource tracker of `multiprocessing` serve every job.
        wrap(multiprocessing.util, "spawnv_passfds", claiming(lambda _, pid: pid, owned=False))

    def _note_pipe(self, init: Function, popen: Any, /, *args: Any, **kwargs: Any) -> None:
        init(popen, *args, **kwargs)
        if popen.stdin and (job := self._caller()):
            resources_of(job).pipes.add(popen.stdin)

    def _claim_process(self, pid: int | None, owned: bool) -> None:
        with contextlib.suppress(psutil.Error):
            if pid and os.getpid() == self._pid:
                self._children.claim(process := psutil.Process(pid))
                if owned and not _in_pool.active and (job := self._caller()):
                    resources_of(job).processes.add(process)
                    self._admission.admit(job)

    def _start_thread(self, start: Function, thread: Any) -> None:
        if type(thread).__module__.startswith("anyio.") and hasattr(thread, "queue"):
            wrap(thread.queue, "put_nowait", self._give_to_anyio)
            return start(thread)  # type: ignore[no-any-return]
        worker = type(getattr(getattr(thread, "_target", None), "__self__", None))
        if worker.__module__ == TRIO_POOL and "_job" in vars(worker):
            self._watch_trio(worker)
            return start(thread)  # type: ignore[no-any-return]
        if _is_lokys(thread) and hasattr(thread, "pending_work_items"):
            self._watch_loky(thread)
            return start(thread)  # type: ignore[no-any-return]
        job = None if _in_pool.active else self._caller()
        if job is None or origins.serves_every_job(thread, sys._getframe(2)):
            return start(thread)  # type: ignore[no-any-return]
        # A method, as Sentry's wrapper of `start` takes `run` to be.
        thread.run = types.MethodType(functools.partial(self._run_thread, job, thread.run), thread)
        start(thread)
        (resources := resources_of(job)).threads.add(thread)
        self._admission.admit(job)
        if len(resources.threads) % 256 == 0:
            resources.prune()
        return None

    def _watch_trio(self, worker_class: Any) -> None:
        """A thread of trio's pool is given work by an assignment to its slot `_job`."""
        if isinstance(slot := vars(worker_class)["_job"], types.MemberDescriptorType):

            def give(worker: object, item: Any) -> None:
                if item and (job := self._caller()):
                    item = (functools.partial(self._lend, job, item[0]), *item[1:])
                slot.__set__(worker, item)

            worker_class._job = property(slot.__get__, give)

    def _watch_loky(self, manager: Any) -> None:
        """The pool of joblib is first seen here, in the middle of its first `submit`."""
        pool = sys.modules[type(manager).__module__].ProcessPoolExecutor
        if pool not in self._loky_pools:
            self._loky_pools.add(pool)
            wrap(pool, "submit", self._submit)
            if job := self._caller():
                for item in list(manager.pending_work_items.values()):
                    _list_future(resources_of(job), item.future)
                self._admission.admit(job)

    def _run_thread(self, job: CurrentJob, run: Function, thread: threading.Thread) -> None:
        vars(thread).pop("run", None)
        self._run_own(job, run)

    def _start_bare_thread(self, start: Function, function: Function, /, *rest: Any) -> Any:
        job = self._caller()
        return start(functools.partial(self._run_own, job, function) if job else function, *rest)

    def _run_own(self, job: CurrentJob, function: Function, /, *args: Any, **kwargs: Any) -> None:
        with contextlib.suppress(Stopped):
            self._work(ThreadWork(job, own_thread=True), job, function, args, kwargs)

    def _work(
        self, work: ThreadWork, job: CurrentJob, function: Function, args: Any, kwargs: Any
    ) -> Any:
        (listed := resources_of(job).thread_work).add(work)
        try:
            if not self._admission.admit(job):
                raise job.refusal or Stopped()
            return work.run(function, args, kwargs)
        finally:
            listed.discard(work)

    def _lend(self, job: CurrentJob, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Run on a pool's thread, which is the job's for just this long."""
        return self._work(ThreadWork(job, own_thread=False), job, function, args, kwargs)

    def _add_done_callback(self, add: Function, future: Future[Any], callback: Function) -> None:
        job = None if _in_pool.active or origins.is_plumbing(callback) else self._caller()
        if job and future in (futures := resources_of(job).futures):
            # It stands for the callback, which runs only after the future has left the list.
            (pending := Future[None]()).set_running_or_notify_cancel()
            futures.add(pending)
            callback = functools.partial(_follow_up, job, callback, pending)
        add(future, callback)

    def _enter_pool(self, enter: Function, pool: Any) -> Any:
        if self._caller():
            self._private_pools[pool] = set()
        return enter(pool)

    def _giver(self) -> CurrentJob | None:
        """The job that is giving a pool work. If it has been ended, it is refused."""
        if (job := self._caller()) and job.revoked and not self._admission.admit(job):
            raise job.refusal or Stopped()
        return job

    def _submit(
        self, submit: Function, pool: Any, function: Function, /, *args: Any, **kwargs: Any
    ) -> Future[Any]:
        job = self._giver()
        # An InterpreterPoolExecutor shares no objects.
        threaded = isinstance(pool, ThreadPoolExecutor)
        if job and threaded and type(pool).__name__ != "InterpreterPoolExecutor":
            function = functools.partial(self._lend, job, function)
        future: Future[Any] = _as_pool(submit, pool, function, *args, **kwargs)
        if job:
            _list_future(resources_of(job), future)
            if not threaded and (claimed := self._private_pools.get(pool)) is not None:
                for pid in set(pool._processes or ()) - claimed:
                    claimed.add(pid)
                    self._claim_process(pid, owned=True)
            self._admission.admit(job)
        return future

    def _give_to_anyio(self, put: Function, item: Any) -> None:
        """An item is a context, a function and more; or None, which ends the thread."""
        if isinstance(item, tuple) and callable(item[1]) and (job := self._caller()):
            item = (item[0], functools.partial(self._lend, job, item[1]), *item[2:])
        put(item)

    def _give_to_pool(self, give: Function, pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (job := self._giver()) is None:
            return give(pool, *args, **kwargs)
        call = inspect.signature(give).bind(pool, *args, **kwargs)
        callbacks = [name for name in ("callback", "error_callback") if call.arguments.get(name)]
        for name in callbacks:
            call.arguments[name] = functools.partial(_follow_up, job, call.arguments[name], None)
        if isinstance(pool, multiprocessing.pool.ThreadPool):
            function = call.arguments["func"]
            call.arguments["func"] = functools.partial(self._lend_to_thread_pool, job, function)
            if not callbacks:
                return give(*call.args, **call.kwargs)
        result = give(*call.args, **call.kwargs)
        # With a chunk size, `imap` gives a generator over the real result.
        real = inspect.getgeneratorlocals(result)[".0"] if inspect.isgenerator(result) else result
        _list(resources_of(job), real)
        self._admission.admit(job)
        return result

    def _lend_to_thread_pool(self, job: CurrentJob, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._lend(job, *args, **kwargs)
        except Stopped as stop:  # This pool would lose its thread to anything but an Exception.
            raise CancelledError(str(stop)) from None


def _follow_up(job: CurrentJob, callback: Function, pending: Any, outcome: Any) -> None:
    """Run a pool's callback as the job's work. An ended job's runs too: it may release a lock."""
    resources = resources_of(job)
    resources.thread_work.add(work := ThreadWork(job, own_thread=False))
    try:
        with contextlib.suppress(Stopped):
            work.run(callback, [outcome], {})
    finally:
        resources.thread_work.discard(work)
        resources.futures.discard(pending)


def _is_lokys(thing: object) -> bool:
    return "loky" in type(thing).__module__.split(".")


def _start_process(start: Function, process: Any) -> Any:
    return _as_pool(start, process) if _is_lokys(process) else start(process)


def _list_future(resources: JobResources, future: Future[Any]) -> None:
    resources.futures.add(future)
    _as_pool(future.add_done_callback, resources.futures.discard)


def _list(resources: JobResources, result: Any) -> None:
    resources.pool_results.add(result)
    if len(resources.pool_results) % 256 == 0:
        resources.prune()


def _as_pool(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    with _in_pool():
        return function(*args, **kwargs)
