"""The gateway, as `andon run` sees it."""

import contextlib
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping

from andon.process.channel import Channel, Message
from andon.run.gateway import messages
from andon.run.gateway.routes import HOST, read_routes, redirect
from andon.stop.lease import Identity

# How long the gateway has to record its last calls, once the program is gone.
CLOSING_SECONDS = 10.0


class GatewayHandle:
    """Starts the gateway's process, reads its messages, and ends it after the program."""

    def __init__(
        self,
        url: str,
        identity: Identity,
        environment: Mapping[str, str],
        nested: bool,
        say: Callable[[str], None],
    ) -> None:
        routes, name = read_routes(environment), f"{identity.name}/gateway"
        self._settings = messages.GatewaySettings(
            url, name, frozenset(identity.scopes), identity.lease, routes, nested
        )
        # Held here too: requests can queue while the gateway starts, and if it dies, nobody else
        # can take the port and be sent the program's keys.
        self._listener = socket.create_server((HOST, 0), backlog=2048)
        self.variables = redirect(environment, routes, self._listener.getsockname()[1])
        self._environment = environment
        self._say = say
        ours, self._theirs = socket.socketpair()
        self._channel = Channel(ours)
        self._closing = False
        self.used = self.spent = self.died = False

    @contextlib.contextmanager
    def running(self, end_program: Callable[[str], None]) -> Iterator[None]:
        """`end_program` is called, from another thread, with the reason."""
        handed = self._theirs.fileno(), self._listener.fileno()
        with self._theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "andon.run.gateway.main", *map(str, handed)],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=handed,
                start_new_session=True,  # What a terminal signals is for the program.
            )
        self._send(self._settings)
        reader = threading.Thread(target=self._read, args=[end_program], daemon=True)
        reader.start()
        with self._listener, self._channel.socket:
            try:
                yield
            finally:
                self._closing = True
                with contextlib.suppress(OSError):
                    self._channel.socket.shutdown(socket.SHUT_WR)
                reader.join(CLOSING_SECONDS)
                process.kill()
                process.wait()

    def expect_program(self) -> None:
        """Call it before each start of the program."""
        self.spent = False
        self._send(messages.ProgramStarting())

    def _send(self, message: Message) -> None:
        with contextlib.suppress(OSError):  # It has died, which the reader reports.
            self._channel.send(message)

    def _read(self, end_program: Callable[[str], None]) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                for message in self._channel.receive():
                    self._handle(message, end_program)
        if not self._closing:
            self.died = True
            end_program("its gateway has died")

    def _handle(self, message: Message, end_program: Callable[[str], None]) -> None:
        match message:
            case messages.GatewayUsed():
                self.used = True
            case messages.Notice():
                with contextlib.suppress(OSError):
                    self._say(message.text)
            case messages.BudgetSpent():
                self.spent = True
            case messages.CallsFinished() if self.spent:
                end_program("a budget is spent")
