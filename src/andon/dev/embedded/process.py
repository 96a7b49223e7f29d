"""Running server programs: never as root, and never beyond the life of this process."""

import contextlib
import json
import os
import pwd
import random
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"
# Below the ephemeral range, where an outgoing connection could take the port during a restart.
PORTS = range(20_000, 32_000)
SHUTDOWN_SECONDS = 30


def server_account() -> dict[str, Any]:
    """Arguments for `subprocess` that give up root, as PostgreSQL demands."""
    if os.geteuid() != 0:
        return {}
    try:
        entry = pwd.getpwnam("postgres")
    except KeyError:
        entry = pwd.getpwnam("nobody")
    return {"user": entry.pw_uid, "group": entry.pw_gid, "extra_groups": []}


def give_to_server(path: Path) -> None:
    if owner := server_account():
        os.chown(path, owner["user"], owner["group"], follow_symlinks=False)


def environment() -> dict[str, str]:
    """The caller's PGDATA, PGPORT and secrets are none of the server's business."""
    libraries = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
    return {"PATH": os.defpath, "LC_ALL": "C", "TZ": "UTC", **libraries}


@contextlib.contextmanager
def reachable(directory: Path) -> Iterator[tuple[str, list[int]]]:
    """A path by which a program reaches `directory`, and the descriptors that it must inherit.

    Root's home is closed to the account that runs the server. An open descriptor leads past the
    directories above, so that their permissions can stay as they are.
    """
    if not server_account() or sys.platform != "linux":
        yield str(directory), []
        return
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}", [descriptor]
    finally:
        os.close(descriptor)


def is_free(port: int) -> bool:
    try:
        socket.create_server((HOST, port)).close()
    except OSError:
        return False
    return True


def free_port() -> int:
    # The system's generator, as parallel tests may have seeded the shared one alike.
    return next(filter(is_free, random.SystemRandom().sample(PORTS, 200)))


class ServerProcess:
    """A program under a launcher, which sends it SIGQUIT and removes `scratch` if we die.

    The program inherits the descriptors in `inherit`. Those in `hold` stay open until it ends.
    """

    def __init__(
        self,
        argv: Sequence[str],
        log: Path,
        *,
        inherit: Sequence[int] = (),
        hold: Sequence[int] = (),
        scratch: Path | None = None,
    ) -> None:
        spec = {
            "argv": argv,
            "options": {**server_account(), "pass_fds": inherit, "env": environment(), "cwd": "/"},
            "owner": os.getpid(),
            "scratch": scratch and str(scratch),
        }
        launcher = Path(__file__).with_name("launcher.py")
        with open(log, "wb", opener=open_private) as output:
            self._launcher = subprocess.Popen(
                [sys.executable, "-I", "-S", launcher, json.dumps(spec)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[*inherit, *hold],
                # Ctrl-C must reach the owner alone, whose workers need the database to wind down.
                start_new_session=True,
            )

    @property
    def running(self) -> bool:
        return self._launcher.poll() is None

    def end(self, first: signal.Signals) -> None:
        assert self._launcher.stdin
        with self._launcher.stdin as requests:
            for number in (first, signal.SIGQUIT, signal.SIGKILL):
                with contextlib.suppress(BrokenPipeError):
                    requests.write(bytes([number]))
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._launcher.wait(SHUTDOWN_SECONDS)
                    return


def open_private(path: str, flags: int) -> int:
    """An opener for files that only their owner may read."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
