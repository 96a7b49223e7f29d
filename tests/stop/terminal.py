"""An interactive shell on a pseudo-terminal, to type into."""

import contextlib
import os
import subprocess
import sys

import psutil

from tests.support import until
from tests.support.processes import environment

LOGIN = "import os; os.login_tty(0); os.execvp('bash', ['bash', '--norc', '--noprofile', '-i'])"


class Terminal:
    def __init__(self, command, url, start=True):
        self._command, self._screen, self._read_to = command, "", 0
        self._keyboard, device = os.openpty()
        os.set_blocking(self._keyboard, False)
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        settings = {"ANDON_DATABASE_URL": url, "PATH": path, "TERM": "xterm", "HISTFILE": ""}
        self._shell = subprocess.Popen(
            [sys.executable, "-c", LOGIN], stdin=device, env=environment(settings | {"PS1": "> "})
        )
        os.close(device)
        self.expect("> ")
        if start:
            self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in psutil.Process(self._shell.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._shell.kill()
        self._shell.wait()
        os.close(self._keyboard)

    def start(self):
        self.type(self._command + "\n")

    def type(self, keys):
        os.write(self._keyboard, keys.encode())

    def expect(self, *texts):
        """Wait for these to appear, in order, after what was last expected."""
        for text in texts:
            until(lambda text=text: self._shows(text), message=lambda: f"{texts}: {self._screen}")

    def _shows(self, text):
        with contextlib.suppress(BlockingIOError):
            self._screen += os.read(self._keyboard, 1 << 16).decode(errors="replace")
        if (place := self._screen.find(text, self._read_to)) >= 0:
            self._read_to = place + len(text)
        return place >= 0
