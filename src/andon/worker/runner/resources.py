"""What a job has started: tasks, threads, work lent to pools, and processes.

They are the job's until they end, even after the job has, so a stop of its scopes ends them too.
"""

import asyncio
import multiprocessing.pool
import socket
import threading
from concurrent.futures import Future
from typing import Any, NamedTuple
from weakref import WeakSet

import psutil

from andon.process import tree
from andon.queue.current import CurrentJob
from andon.worker.runner.threads import ThreadWork


class OpenTransport(NamedTuple):
    """An `asyncio` transport whose protocol may act by itself."""

    transport: asyncio.Transport
    socket: socket.socket
    loop: asyncio.AbstractEventLoop

    @property
    def is_closed(self) -> bool:
        """The socket is closed after the protocol's last callback."""
        return self.socket.fileno() < 0 or self.loop.is_closed()


class JobResources:
    """It lists what one job has started that may still be running. Any thread may add to it."""

    def __init__(self) -> None:
        self.tasks: set[asyncio.Task[Any]] = set()
        # Its timers and other callbacks that an event loop is in the middle of.
        self.callbacks: list[object] = []
        self.connections: set[OpenTransport] = set()
        self.threads: set[threading.Thread] = set()
        self.thread_work: set[ThreadWork] = set()
        self.futures: set[Future[Any]] = set()
        # The results that it awaits from a `multiprocessing.Pool`.
        self.pool_results: set[Any] = set()
        self.processes: set[psutil.Process] = set()
        # Processes of unknown origin that appeared while this job ran.
        self.strays: set[psutil.Process] = set()
        self.has_started_processes = False
        # The standard input of those that it started with a pipe there.
        self.pipes: WeakSet[Any] = WeakSet()
        # The scopes that it is counted under in the runner's scope counts.
        self.counted: set[str] = set()

    def prune(self) -> bool:
        """Forget what has ended. True if anything is left."""
        # Not `is_alive`, which turns false if an exception from a signal interrupts a `join`.
        if threads := set(self.threads):
            self.threads -= threads.difference(threading.enumerate())
        self.tasks -= {each for each in list(self.tasks) if each.get_loop().is_closed()}
        self.connections -= {each for each in list(self.connections) if each.is_closed}
        self.pool_results -= {each for each in list(self.pool_results) if _is_complete(each)}
        self.processes -= {each for each in list(self.processes) if not tree.alive(each)}
        self.strays -= {each for each in list(self.strays) if not tree.alive(each)}
        return bool(self.tasks or self.callbacks or self.connections or self.off_the_loop)

    @property
    def off_the_loop(self) -> bool:
        """Whether it has threads or processes at work, which its tasks may be waiting for."""
        in_pools = self.thread_work or self.futures or self.pool_results
        return bool(in_pools or self.threads or self.processes or self.strays)

    @property
    def may_serve_others(self) -> bool:
        """Whether it has a task or a thread, to which other jobs could be handing work."""
        return bool(self.tasks or self.threads or self.thread_work)

    @property
    def has_open_pipe(self) -> bool:
        """Once the job is gone, that is the sign of a cached client with a helper process."""
        return any(not pipe.closed for pipe in list(self.pipes))

    def describe(self) -> str:
        kinds = {
            "a task": self.tasks or self.callbacks,
            "a connection": self.connections,
            "a thread": self.threads or self.thread_work,
            "work in a pool": (self.futures and not self.thread_work) or self.pool_results,
            "a process": self.processes or self.strays,
        }
        return " and ".join(kind for kind, present in kinds.items() if present) or "a thread"


def _is_complete(result: Any) -> bool:
    """The results of `imap` have no `ready`. The pool lists each kind until it is complete."""
    terminated = getattr(result._pool, "_state", None) == multiprocessing.pool.TERMINATE
    return terminated or result._job not in result._cache


def resources_of(job: CurrentJob) -> JobResources:
    if job.job_resources is None:
        with _lock:
            job.job_resources = job.job_resources or JobResources()
    return job.job_resources  # type: ignore[no-any-return]


_lock = threading.RLock()
