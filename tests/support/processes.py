import contextlib
import os
import re
import secrets
import signal
import subprocess
import sys
import threading

import psutil

from tests.support.waiting import until

# Inherited by every descendant, so that orphans can still be told from strangers.
MARK = "TEST_PROCESS_MARK"


def environment(extra=None):
    """Ours, with `extra` on top. A value of None removes the variable."""
    merged = {**os.environ, "PYTHONUNBUFFERED": "1", **(extra or {})}
    return {name: str(value) for name, value in merged.items() if value is not None}


def gone(pid):
    """A zombie counts: in a container nobody may reap it."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def andon_cli(*args, url=None, input=None, env=None, cwd=None, timeout=90):
    """Run the `andon` command to its end."""
    return subprocess.run(
        [sys.executable, "-m", "andon", *map(str, args)],
        input=input or "",
        capture_output=True,
        text=True,
        env=environment(({"ANDON_DATABASE_URL": url} if url else {}) | (env or {})),
        cwd=cwd,
        timeout=timeout,
    )


class Process:
    """A running program in its own session. `.output` is its stdout and stderr so far.

    A first argument of `andon` or `python` means this environment's.
    """

    def __init__(self, *argv, env=None, cwd=None):
        self.argv = [str(argument) for argument in argv]
        known = {"andon": [sys.executable, "-m", "andon"], "python": [sys.executable]}
        self._mark = secrets.token_hex(8)
        self._collected = bytearray()
        self._popen = subprocess.Popen(
            known.get(self.argv[0], self.argv[:1]) + self.argv[1:],
            bufsize=0,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment({**(env or {}), MARK: self._mark}),
            cwd=cwd,
            start_new_session=True,
        )
        self.pid = self._popen.pid
        self._reader = threading.Thread(target=self._collect, daemon=True)
        self._reader.start()

    def _collect(self):
        with self._popen.stdout as pipe:
            while chunk := pipe.read(65536):
                self._collected += chunk

    @property
    def output(self):
        return bytes(self._collected).decode(errors="replace")

    @property
    def returncode(self):
        """None while it runs."""
        return self._popen.poll()

    def wait_for(self, text, timeout=20, *, count=1):
        """Wait for text or a compiled pattern to appear `count` times. Returns that match."""
        __tracebackhide__ = True
        pattern = text if isinstance(text, re.Pattern) else re.compile(re.escape(text))

        def found():
            ended = not self._reader.is_alive()
            matches = list(pattern.finditer(self.output))[count - 1 :]
            assert matches or not ended, f"ended without printing {text!r}:\n{self.output}"
            return matches

        return until(found, timeout, lambda: f"waiting for {text!r} in:\n{self.output}")[0]

    def wait(self, timeout=20):
        """The exit code, negative for a signal."""
        __tracebackhide__ = True
        until(lambda: self.returncode is not None, timeout, lambda: f"running:\n{self.output}")
        # A descendant may keep the pipe open.
        self._reader.join(1)
        return self.returncode

    def signal(self, number=signal.SIGTERM):
        self._popen.send_signal(number)

    def descendants(self):
        """Live ones, as `psutil.Process`, including those orphaned or in other sessions."""
        found = set()
        if self.returncode is None:
            with contextlib.suppress(psutil.Error):
                found.update(psutil.Process(self.pid).children(recursive=True))
        for candidate in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if candidate.environ().get(MARK) == self._mark:
                    found.add(candidate)
        return [each for each in found if each.pid != self.pid and not gone(each.pid)]

    def close(self):
        def none_left():
            left = self.descendants()
            self._popen.kill()
            for descendant in left:
                with contextlib.suppress(psutil.NoSuchProcess):
                    descendant.kill()
            return not left and self.returncode is not None

        until(none_left)
        self._reader.join(5)
