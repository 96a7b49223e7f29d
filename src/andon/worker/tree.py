"""Process trees: finding, freezing and killing every descendant, whatever its session."""

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Iterable

import psutil

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36

# A process that is waiting on a disk, or for a vfork, stops before it runs any code of its own.
AT_REST = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_DISK_SLEEP)
GONE = (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
FREEZE_SECONDS = 0.1


def adopt_orphans() -> None:
    """Have orphaned descendants become this process's children, so that they can be found."""
    _prctl(PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    """It follows the thread that forked, and reaches this one process, even if frozen."""
    _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def has_children() -> bool:
    """One system call, where listing them takes several."""
    if sys.platform != "linux":
        return True
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def children() -> set[psutil.Process]:
    """Zombies included. A `psutil.Process` refuses to signal a later process with the same id."""
    return set(psutil.Process().children()) if has_children() else set()


def alive(process: psutil.Process) -> bool:
    try:
        # A process whose main thread has ended is a zombie while its other threads run on.
        return process.is_running() and (process.status() not in GONE or process.num_threads() > 1)
    except psutil.Error:
        return False


def family(roots: Iterable[psutil.Process]) -> list[psutil.Process]:
    """The living among these descendants of this process and their own, parents first."""
    if not (members := list(dict.fromkeys(roots))):
        return []
    # One pass over the machine's processes, however many roots there are.
    offspring: dict[int, list[psutil.Process]] = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            offspring.setdefault(process.ppid(), []).append(process)
    members = [root for root in members if root.is_running()]
    seen = set(members)
    for member in members:
        members += [child for child in offspring.pop(member.pid, ()) if child not in seen]
    return [member for member in members if alive(member)]


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def freeze(roots: Iterable[psutil.Process]) -> list[psutil.Process]:
    """SIGSTOP to whole trees, until a look finds nothing new and nothing still moving."""
    if not (frozen := list(roots)):
        return []
    send(frozen, signal.SIGSTOP)
    deadline = time.monotonic() + FREEZE_SECONDS
    while True:
        # Checked before the listing: what is at rest by now can add no child to it.
        resting = all(map(_at_rest, frozen))
        known = set(frozen)
        fresh = [process for process in family(frozen) if process not in known]
        send(fresh, signal.SIGSTOP)
        frozen += fresh
        if (resting and not fresh) or (time.monotonic() > deadline and not fresh):
            return frozen
        if time.monotonic() > deadline + 1:  # Something that cannot be signalled keeps forking.
            return frozen
        if not fresh:
            time.sleep(0.0005)


def _at_rest(process: psutil.Process) -> bool:
    try:
        return process.status() in AT_REST + GONE
    except psutil.Error:
        return True


def thaw(roots: Iterable[psutil.Process]) -> None:
    send(reversed(family(roots)), signal.SIGCONT)


def kill(roots: Iterable[psutil.Process]) -> None:
    """Frozen first, so that nothing forks or reacts while the others die."""
    send(freeze(roots), signal.SIGKILL)


def kill_children(spared: Iterable[psutil.Process] = ()) -> bool:
    """Kill and reap this process's children and their trees. Call it until it returns True."""
    doomed = children() - set(spared)
    kill(doomed)
    for process in doomed:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(process.pid, os.WNOHANG)
    return not doomed
