"""The parent of the program under `andon run`, which adopts all of its orphans.

It holds no connection and times the lease itself. So the tree is frozen even if `andon run` is
suspended, and dies when the socket to `andon run` closes, however that happens.
"""

import contextlib
import math
import os
import select
import signal
import socket
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

import psutil

from andon.observe.text import printable
from andon.process import tree
from andon.process.channel import Channel, Message
from andon.process.freeze_policy import Froze, RunUntil
from andon.run import messages
from andon.stop.clock import clock

ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
# A terminal sends these to a whole process group.
FOR_THE_GROUP = (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, signal.SIGWINCH)
FORWARDED = {*ENDING, *FOR_THE_GROUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM}

# A timeout stands still while the machine is suspended, so the clock is read at least this often.
TICK = 0.1


def handle(numbers: Iterable[int], handler: Callable[[int], object]) -> None:
    """A signal that is ignored, as under nohup, stays so, for the program to inherit."""
    for number in numbers:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: handler(number))


class Terminal:
    """Hands the terminal to the program and back.

    The program has a process group of its own, so that a shell's `fg` cannot thaw it.
    """

    def __init__(self) -> None:
        try:
            self._descriptor = os.open("/dev/tty", os.O_RDWR)
        except OSError:
            self._descriptor = -1
        # In a pipeline another program may need it. Then it is handed over only on demand.
        self.wanted = os.isatty(0) and os.isatty(1)

    def move(self, source: int, target: int) -> bool:
        """Put `target` in the foreground, if `source` is."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
        try:
            if moving := os.tcgetpgrp(self._descriptor) == source:
                os.tcsetpgrp(self._descriptor, target)
        except OSError:
            moving = False
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return moving


class Watchdog:
    """Starts the program, and freezes, thaws and kills its whole tree."""

    def __init__(
        self,
        connection: socket.socket,
        job: int,
        grace: float,
        longest_freeze: float,
        argv: Sequence[str],
    ) -> None:
        """`job` is the process group of `andon run`."""
        self._channel = Channel(connection)
        self._job = job
        self._grace = grace
        self._longest_freeze = longest_freeze
        self._argv = argv
        self._terminal = Terminal()
        self._pid = 0
        self._reaped = self._frozen = False
        self._freeze_at = -math.inf
        self._kill_at = math.inf
        # Those sent SIGTERM. On macOS, one whose parent ends first is no descendant any more.
        self._terminated: list[psutil.Process] = []
        # The last report. The first cause of the end stands.
        self._ending: messages.ProgramEnded | None = None

    def run(self) -> None:
        tree.adopt_orphans()
        wakeup, signalled = socket.socketpair()
        signalled.setblocking(False)
        signal.set_wakeup_fd(signalled.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        handle(FORWARDED, lambda _: None)
        started = clock()
        while self._reap() or not self._ending or any(map(tree.alive, self._terminated)):
            now = clock()
            if now >= max(self._freeze_at, started) + self._longest_freeze:
                self._end(None, grace=0)
            if now >= self._kill_at or (self._ending and now >= self._freeze_at):
                tree.kill([*tree.children(), *self._terminated])
            elif self._pid and not self._frozen and now >= self._freeze_at:
                self._freeze()
            waits = (moment - now for moment in (self._freeze_at, self._kill_at) if moment > now)
            sources = [each for each in (wakeup, self._channel.socket) if each.fileno() >= 0]
            ready = select.select(sources, [], [], min([TICK, *waits]))[0]
            if wakeup in ready:
                wakeup.recv(4096)
            if self._channel.socket in ready:
                self._listen()
            if not self._ending and clock() < self._freeze_at:
                if not self._pid:
                    self._start()
                elif self._frozen:
                    self._thaw()
        if self._terminal.move(self._pid, self._job) and self._ending.code == 130:
            self._report(messages.ProgramInterrupted())
        self._report(self._ending)

    def _listen(self) -> None:
        try:
            received = self._channel.receive()
        except (EOFError, OSError):
            self._channel.socket.close()
            self._end(None, grace=0)
            return
        for message in received:
            match message:
                case RunUntil():
                    self._freeze_at = message.freeze_at
                case messages.EndProgram():
                    self._end(None, self._grace)
                case messages.SendSignal():
                    self._signal(message.number)
                case messages.Continue() if not self._frozen and clock() < self._freeze_at:
                    self._hand_terminal_over()
                    self._signal(signal.SIGCONT)

    def _report(self, message: Message) -> None:
        with contextlib.suppress(OSError):
            self._channel.send(message)

    def _start(self) -> None:
        self._pid = os.fork()
        if not self._pid:
            self._become_program()
        with contextlib.suppress(OSError):  # Both do it, as either may run first.
            os.setpgid(self._pid, self._pid)
        self._report(messages.ProgramStarted(self._pid))

    def _become_program(self) -> NoReturn:
        code = 126
        try:
            tree.die_with_parent()
            self._pid = os.getpid()
            os.setpgid(0, 0)
            self._hand_terminal_over()
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these.
                signal.signal(number, signal.SIG_DFL)
            os.execvp(self._argv[0], list(self._argv))
        except (OSError, ValueError) as error:
            code = 127 if isinstance(error, FileNotFoundError) else 126
            why = getattr(error, "strerror", error)
            os.write(2, printable(f"andon: cannot run {self._argv[0]}: {why}").encode() + b"\n")
        finally:
            os._exit(code)

    def _hand_terminal_over(self) -> bool:
        return self._terminal.wanted and self._terminal.move(self._job, self._pid)

    def _reap(self) -> bool:
        """Whether any descendant is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
            except ChildProcessError:
                return False
            if not pid:
                return True
            if pid == self._pid and os.WIFSTOPPED(status):
                self._suspended(os.WSTOPSIG(status))
            elif pid == self._pid:
                self._reaped = True
                code = os.waitstatus_to_exitcode(status)
                self._end(code if code >= 0 else 128 - code, self._grace)

    def _suspended(self, number: int) -> None:
        if number == signal.SIGSTOP or self._frozen or self._ending:
            return
        if number != signal.SIGTSTP:
            self._terminal.wanted = True
            if self._hand_terminal_over():
                self._signal(signal.SIGCONT)
                return
        self._terminal.move(self._pid, self._job)
        self._report(messages.ProgramSuspended(number))

    def _signal(self, number: int) -> None:
        if number in ENDING and (self._frozen or not self._pid):
            self._end(128 + number, grace=0)  # It may not run, even to clean up.
        elif self._pid and not self._reaped:
            group = number in FOR_THE_GROUP or number == signal.SIGCONT
            with contextlib.suppress(OSError):
                (os.killpg if group else os.kill)(self._pid, number)

    def _freeze(self) -> None:
        self._frozen = True
        # Until nothing is new: a process that exits meanwhile leaves its children to this one.
        frozen: set[object] = set()
        while not frozen.issuperset(roots := tree.children()):
            frozen.update(tree.freeze(roots))
        self._terminal.move(self._pid, self._job)  # So that Ctrl-C still reaches somebody.
        self._report(Froze())

    def _thaw(self) -> None:
        self._frozen = False
        self._hand_terminal_over()
        tree.thaw(tree.children())
        self._report(messages.Thawed())

    def _end(self, code: int | None, grace: float) -> None:
        grace = 0 if self._frozen else grace
        if grace and not self._ending:
            self._terminated = tree.family(tree.children())
            tree.send(self._terminated, signal.SIGTERM)
        self._ending = self._ending or messages.ProgramEnded(code)
        self._kill_at = min(self._kill_at, clock() + grace)


if __name__ == "__main__":
    with socket.socket(fileno=int(sys.argv[1])) as given:
        given.set_inheritable(False)
        Watchdog(
            given, int(sys.argv[2]), float(sys.argv[3]), float(sys.argv[4]), sys.argv[5:]
        ).run()
