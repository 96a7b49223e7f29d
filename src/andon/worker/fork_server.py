"""The fork server: it imports the user's app once, and forks the runners from it.

If that import leaves something that runners must not share, it starts again without the app, and
each runner imports the app itself.

It runs no job, so it is free to kill whatever a dead runner leaves behind, and everything if the
supervisor dies. It has a session of its own, so a signal to the supervisor's group misses it.
"""

import asyncio
import atexit
import contextlib
import gc
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
import weakref
from typing import Any, NoReturn

import psutil

from andon.errors import AndonError, UsageError
from andon.observe import log
from andon.process import tree
from andon.process.channel import Channel
from andon.process.freeze_policy import Froze, RunUntil
from andon.stop.clock import clock
from andon.stop.death import report_death
from andon.worker.app_import import CodeChanged, describe_app, import_app, warm_up_integrations
from andon.worker.callbacks import serve_callbacks
from andon.worker.fork_safety import ImportWatch, flush_files, reseeding_generators
from andon.worker.messages import Broken, Exited, Fork, Forked, Load, Outdated
from andon.worker.runner import loop
from andon.worker.runner.host import RunnerHost
from andon.worker.runner.main import Runner
from andon.worker.runner.relay import RelayClient
from andon.worker.shared_gate import ScopeCounts, SharedGate

# The sockets for work, orders and statements, and the scope counts.
DESCRIPTORS = 4
# For the exit handlers of an import that is thrown away.
EXIT_SECONDS = 3.0
# The supervisor acts on these. A service manager sends them to every process.
SHUTDOWN_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class ForkServer:
    """The fork server starts runners, cleans up after them, and times the lease as a backstop."""

    def __init__(self, channel: Channel, gate: SharedGate, load: Load, app: Any) -> None:
        """`app` is None if each runner imports it."""
        self._channel = channel
        self._gate = gate
        self._load = load
        self._app = app
        self._runners: dict[psutil.Process, int] = {}
        # What the app started as it was imported, and the process for its callbacks.
        self._spared = tree.children()
        self._dead: list[Exited] = []
        self._descriptors: list[int] = []
        self._freeze_at = self._frozen_for = float("-inf")
        self._wake_reader, self._wake_writer = socket.socketpair()
        self.last_order: Fork | None = None

    def serve(self) -> None:
        self._wake_writer.setblocking(False)
        signal.signal(signal.SIGCHLD, _ignore)
        signal.set_wakeup_fd(self._wake_writer.fileno(), warn_on_full_buffer=False)
        poll = select.poll()
        for sock in (self._wake_reader, self._channel.socket):
            poll.register(sock, select.POLLIN)
        while True:
            # What is unread may extend the lease, so it comes first.
            ready = dict(poll.poll(0) or poll.poll(1000 * self._patience()))
            if self._wake_reader.fileno() in ready:
                self._wake_reader.recv(4096)
            if self._channel.socket.fileno() in ready:
                data, descriptors, *_ = socket.recv_fds(self._channel.socket, 65536, 250)
                if not data:
                    return
                self._descriptors += descriptors
                for order in self._channel.feed(data):
                    if isinstance(order, RunUntil):
                        self._freeze_at = order.freeze_at
                    else:
                        self._fork(order)
            if self._dead or self._wake_reader.fileno() in ready:
                self._bury()

    def _patience(self) -> float:
        return min(self._watch_the_lease(), 0.002 if self._dead else 1.0)

    def _watch_the_lease(self) -> float:
        """In case the supervisor itself is frozen or stuck. Returns how long that can wait."""
        if (left := self._freeze_at - clock()) > 0:
            return left
        # A service manager follows its SIGTERM with SIGCONT to every process.
        if self._freeze_at > self._frozen_for or any(map(_is_moving, self._runners)):
            self._frozen_for = self._freeze_at
            tree.freeze(self._runners)
            self._channel.send(Froze())
        return 0.1

    def _bury(self) -> None:
        for process in list(self._runners):
            try:
                pid, status = os.waitpid(process.pid, os.WNOHANG)
            except ChildProcessError:  # A thread of the app's has reaped it.
                pid, status = process.pid, 0
            if pid:
                self._dead.append(
                    Exited(self._runners.pop(process), os.waitstatus_to_exitcode(status))
                )
        if self._dead and tree.kill_children([*self._runners, *self._spared]):
            for exited in self._dead:
                self._channel.send(exited)
            self._dead.clear()

    def _fork(self, order: Fork) -> None:
        self.last_order = order
        own, self._descriptors = self._descriptors[:DESCRIPTORS], self._descriptors[DESCRIPTORS:]
        _flush_output()
        # Or the first runner to retire would delete a TemporaryDirectory that all of them use.
        for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            finalizer.atexit = False
        gc.freeze()  # Or the child's collector would write to, and so copy, every shared page.
        if (pid := os.fork()) == 0:
            self._become(order, *own)
        for descriptor in own:
            os.close(descriptor)
        if order.kind == "callbacks":
            self._spared.add(psutil.Process(pid))
        else:
            self._runners[psutil.Process(pid)] = order.number
            self._channel.send(Forked(order.number, pid))

    def _become(
        self, order: Fork, work: int, orders: int, relay: int, scope_counts: int
    ) -> NoReturn:
        code = 1
        try:
            tree.die_with_parent()
            tree.adopt_orphans()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for sock in (self._wake_reader, self._wake_writer, self._channel.socket):
                sock.close()
            for descriptor in self._descriptors:
                os.close(descriptor)
            for descriptor in (work, orders, relay, scope_counts):
                os.set_inheritable(descriptor, False)
            channels = [Channel(socket.socket(fileno=each)) for each in (orders, work)]
            app, gate = self._app or _import_in_runner(self._load, channels[1]), self._gate
            if order.kind == "callbacks":
                serve_callbacks(app, channels[1], channels[0])
            statements = Channel(socket.socket(fileno=relay))
            app.database.relay_through(RelayClient(statements))
            app.host = RunnerHost(order, gate, app.database, ScopeCounts(scope_counts), channels[1])
            os.register_at_fork(after_in_child=lambda: _disown(app, [*channels, statements]))
            Runner(app, app.host, order, *channels).serve()
            atexit._run_exitfuncs()
            code = 0
        except (EOFError, BrokenPipeError):
            pass
        except BaseException:
            traceback.print_exc()
        finally:
            _flush_output()
            os._exit(code)


def _is_moving(process: psutil.Process) -> bool:
    try:
        return process.status() not in tree.AT_REST + tree.GONE
    except psutil.Error:
        return False


def _import_in_runner(load: Load, supervisor: Channel) -> Any:
    try:
        app = import_app(load)
    except AndonError as error:
        supervisor.send((Outdated if isinstance(error, CodeChanged) else Broken)(str(error)))
        raise EOFError from None
    _ignore_shutdown_signals()
    return app


def _ignore_shutdown_signals() -> None:
    for number in SHUTDOWN_SIGNALS:
        signal.signal(number, _ignore)


def _disown(app: Any, channels: list[Channel]) -> None:
    """A process that a job forks is no runner. If it uses a guard, it is an executor of its own."""
    if isinstance(app.host, RunnerHost):
        app.scopes, app.host = app.host.scopes, None
        app.database.relay_through(None)
        for channel in channels:
            channel.socket.close()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _ignore(*_: object) -> None:
    """Unlike SIG_IGN, a handler is not passed on to the programs that a job runs."""


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _import_to_fork_from(order: Load, supervisor: Channel, kept: list[int]) -> Any:
    """Import the app and describe it. If it cannot be forked from, this process starts again."""
    environment, folder, watch = dict(os.environ), os.getcwd(), ImportWatch()
    try:
        with reseeding_generators():
            app = import_app(order)
        manifest = describe_app(app)
    except AndonError as error:
        supervisor.send(Broken(str(error), isinstance(error, UsageError)))
        raise EOFError from None
    flush_files()
    manifest.hazard = None if order.preload else watch.hazard()
    if not manifest.hazard:
        warm_up_integrations()
    supervisor.send(manifest)
    if manifest.hazard:
        _start_again(environment, folder, kept)
    return app


def _start_again(environment: dict[str, str], folder: str, kept: list[int]) -> None:
    """Become a new Python that has nothing of the app. The process id stays the same."""

    def replace_process() -> None:
        _flush_output()
        os.chdir(folder)
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                os.set_inheritable(descriptor, descriptor in (0, 1, 2, *kept))
        os.execve(sys.executable, sys.orig_argv, environment)

    while not tree.kill_children():
        time.sleep(0.002)
    threading.Timer(EXIT_SECONDS, replace_process).start()
    atexit._run_exitfuncs()
    replace_process()


def _read_load(channel: Channel) -> Load:
    """Byte by byte, as the orders that may follow it carry descriptors."""
    while data := channel.socket.recv(1):
        for order in channel.feed(data):
            return order  # type: ignore[no-any-return]
    raise EOFError


def main() -> None:
    tree.adopt_orphans()
    vars(asyncio)["Task"] = loop.TrackedTask
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    control, shared_gate = map(int, sys.argv[1:3])
    for descriptor in (control, shared_gate):
        os.set_inheritable(descriptor, False)
    channel = Channel(socket.socket(fileno=control))
    server, own_pid = None, os.getpid()
    try:
        order = _read_load(channel)
        log.configure(order.json_logs, order.log_level)
        app = (
            None if order.declared else _import_to_fork_from(order, channel, [control, shared_gate])
        )
        _ignore_shutdown_signals()
        server = ForkServer(channel, SharedGate(shared_gate), order, app)
        server.serve()
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        while not tree.kill_children():
            time.sleep(0.002)
        # A worker that ends in good order kills this process, which then never gets here. A runner
        # can, if it is interrupted as it exits, and it knows nothing of the others' work.
        if os.getpid() == own_pid and server and (last := server.last_order):
            report_death(last.url, last.executor_id)
        _flush_output()
        os._exit(0)


if __name__ == "__main__":
    main()
