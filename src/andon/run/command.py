"""`andon run`: holds the grant for one program. The watchdog is its parent and does the killing."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from andon.db.functions import storable
from andon.errors import AndonError, SetupError, Unreachable, UsageError
from andon.observe.alerts import Alerts
from andon.observe.health import Health
from andon.process import tree
from andon.process.channel import Channel, Message, frame
from andon.process.freeze_policy import FreezePolicy, Froze, RunUntil
from andon.run import messages
from andon.run.watchdog import ENDING, FORWARDED, handle
from andon.stop.clock import clock
from andon.stop.gate import DEADLINE, LeasedGate, Stop
from andon.stop.lease import GRACE, LONGEST_FREEZE, ExecutorReport, Identity, StopProgress, Work
from andon.stop.renewer import Renewer
from andon.stop.scopes import ALL

STOPPED = 77
FIRST_GRANT_SECONDS = 10.0


class Program:
    """One start of the program under a watchdog, until its whole tree is gone."""

    def __init__(self, argv: Sequence[str], environment: Mapping[str, str], epoch: int) -> None:
        self.epoch = epoch
        self.socket, theirs = socket.socketpair()
        with theirs:
            theirs.set_inheritable(True)
            settings = map(str, (theirs.fileno(), os.getpgrp(), GRACE, LONGEST_FREEZE))
            self.watchdog = subprocess.Popen(
                [sys.executable, "-P", "-m", "andon.run.watchdog", *settings, *argv],
                env=environment,
                close_fds=False,  # What this process was handed is meant for the program.
                process_group=0,  # So that it outlives a SIGKILL to this process's group.
            )
        self.pid = self.watchdog.pid
        self.revoked = False

    def tell(self, message: Message) -> None:
        # Not by the channel's lock, as a signal handler may call this in the middle of a call.
        with contextlib.suppress(OSError):  # It has just ended.
            self.socket.sendall(frame(message))

    def reports(self) -> Iterator[Message]:
        channel = Channel(self.socket)
        with contextlib.suppress(EOFError):
            while True:
                yield from channel.receive()


class Command:
    """Holds the grant for one program, and starts it whenever it may run."""

    def __init__(
        self,
        url: str,
        identity: Identity,
        argv: Sequence[str],
        environment: Mapping[str, str],
        say: Callable[[str], None],
        prepare: Callable[[], None],
    ) -> None:
        """`prepare` is called before each start, and again if the database was unreachable."""
        self._argv = argv
        self._environment = environment
        self._prepare = prepare
        self._say = say
        self._scopes = {*identity.scopes, ALL}
        self._gate = LeasedGate(identity.lease, clock)
        self._freeze_policy = FreezePolicy(identity.lease)
        self._alerts = Alerts(identity.name)
        self._renewer = Renewer(url, identity, self._gate, self, self._alerts)
        # Held from the check of the gate until the renewer can find the run that it let start.
        self._lock = threading.Lock()
        self._run: Program | None = None
        self._asked_to_end = 0
        # Why the program is ended for good, though it is not stopped.
        self._ended_for = ""

    def run(self, wait: bool) -> int:
        """The exit code. Call it on the main thread: it takes over the process's signals."""
        tree.adopt_orphans()
        # A shell that replaced itself with this process may have left it children of its own.
        inherited = tree.children()
        handle(FORWARDED, self._forward)
        self._renewer.thread.start()
        try:
            while run := self._start(wait):
                try:
                    code = self._wait_for(run)
                finally:
                    run.socket.close()
                    run.watchdog.wait()
                    # Only a watchdog that was itself killed leaves any.
                    while not tree.kill_children(inherited):
                        time.sleep(0.005)
                    self._run = None
                if code is not None:
                    return code
                if not wait or self._asked_to_end or self._ended_for:
                    return STOPPED
                self._renewer.hurry()
            return 128 + self._asked_to_end if self._asked_to_end else STOPPED
        finally:
            self._renewer.close(work_is_gone=lambda: self._run is None)

    def end(self, why: str) -> None:
        """End the program as a stop would, but for good. A stop that has come first stands."""
        with self._lock:
            if self._scopes.isdisjoint(self._gate.view().stopped):
                self._ended_for = why
                if run := self._run:
                    run.tell(messages.EndProgram())

    def _start(self, wait: bool) -> Program | None:
        deadline, said, pause = clock() + FIRST_GRANT_SECONDS, "", 0.003
        prepared = False
        while not (self._asked_to_end or self._ended_for):
            with self._lock:
                granted, view = self._gate.granted, self._gate.view()
                refusal = view.refusal(self._scopes, view.epoch)
                if granted and prepared and not (refusal or self._ended_for):
                    self._run = Program(self._argv, self._environment, view.epoch)
                    self._run.tell(RunUntil(self._freeze_policy.freeze_at))
                    self._renewer.hurry()
                    return self._run
            failure = self._renewer.failure
            if granted and not (prepared or refusal):
                try:
                    self._prepare()
                except Unreachable as error:
                    failure = error
                else:
                    prepared = True
                    continue
            if isinstance(failure, SetupError | UsageError) and not view.head:
                raise failure
            if refusal and not wait:
                self._say(f"not started: {refusal}")
                return None
            if not wait and clock() > deadline:
                why = failure or "the database has not answered"
                raise AndonError(f"not started, for want of a grant: {why}")
            if refusal and said != (said := f"waiting for a resume: {refusal}"):
                self._say(said)
            time.sleep(pause := min(pause * 1.5, 0.1))
        return None

    def _wait_for(self, run: Program) -> int | None:
        """The program's exit code, or None if it was stopped."""
        for report in run.reports():
            match report:
                case messages.ProgramStarted():
                    run.pid = report.pid
                case Froze():
                    self._say("frozen: the grant is running out, so a stop could go unheard")
                case messages.Thawed():
                    self._say("thawed: the grant is back")
                case messages.ProgramSuspended():
                    self._suspend(report.number)
                    run.tell(messages.Continue())
                case messages.ProgramInterrupted():
                    # The terminal told only the program. A calling script must hear it too.
                    os.killpg(0, signal.SIGINT)
                case messages.ProgramEnded():
                    if report.code is None:
                        refusal = self._gate.view().refusal(self._scopes, run.epoch)
                        why = refusal or self._ended_for or "it was frozen for too long"
                        self._say(f"ended: {why}")
                    return report.code
        raise AndonError("the program was killed, because the process that guards it died")

    def _suspend(self, number: int) -> None:
        """Stop as the program did, so that the shell sees a stopped job, until `fg` or `bg`."""
        handler = signal.signal(number, signal.SIG_DFL)
        os.killpg(0, number)
        time.sleep(0.05)  # Without a shell the signal is discarded, and this must not spin.
        signal.signal(number, handler)

    def _forward(self, number: int) -> None:
        if number in ENDING:
            self._asked_to_end = number
        if run := self._run:
            run.tell(messages.SendSignal(number))
        elif number == signal.SIGTSTP:
            os.kill(os.getpid(), signal.SIGSTOP)

    def granted(self, news: Sequence[Stop]) -> None:
        with self._lock:
            self._freeze_policy.granted(self._gate.page[DEADLINE], bool(news))
            if run := self._run:
                if not run.revoked and self._gate.view().refusal(self._scopes, run.epoch):
                    run.revoked = True
                    run.tell(messages.EndProgram())
                run.tell(RunUntil(self._freeze_policy.freeze_at))
        self._alerts.alive()

    def condition(self, stops: Sequence[Stop]) -> ExecutorReport:
        progress = []
        if (run := self._run) and run.revoked:
            work = [Work(run.pid, storable(os.path.basename(self._argv[0])))]
            progress = [
                StopProgress(stop.epoch, work) for stop in stops if stop.scope in self._scopes
            ]
        return ExecutorReport(self._state(), progress, int(run is not None))

    def _state(self) -> str:
        return "working" if self._scopes.isdisjoint(self._gate.view().stopped) else "stopped"

    def health(self) -> Health:
        view = self._gate.view()
        return Health(
            live=self._renewer.alive or not view.head,
            state=self._state() if self._gate.granted else "cut_off",
            epoch=max(view.epoch, 0),
            running=int(self._run is not None),
            stops=len(view.in_force),
        )
