"""One embedded server: its directory, its port and its life."""

import contextlib
import errno
import fcntl
import json
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Self
from urllib.parse import quote

from andon.dev.embedded import process, programs
from andon.errors import AndonError, UsageError

SUPERUSER = "postgres"
START_SECONDS = 120
# Long enough for the server of an owner that was just killed to go down.
LOCK_SECONDS = 1.0


class Server:
    """PostgreSQL on a loopback port, closed to anyone without its generated password.

    With a `directory`, the data, password and port last from run to run. Without, the data lasts
    until `close()`, so that `stop()` and `start()` make a restart.
    """

    bin: Path
    port = 0
    password = ""

    def __init__(
        self,
        directory: Path | None = None,
        *,
        major: int | None = None,
        settings: Mapping[str, str] | None = None,
    ) -> None:
        self.settings = dict(settings or {})
        self._major = None if major is None else programs.supported(major)
        self._temporary = directory is None
        self.directory = Path(directory or tempfile.mkdtemp(prefix="andon-")).expanduser().resolve()
        if self._temporary:
            weakref.finalize(self, _discard, self.directory, os.getpid())
        self.log = self.directory / "server.log"
        # Only this part belongs to the account that runs the server.
        self._home = self.directory / "postgresql"
        self._data = self._home / "data"
        self._process: process.ServerProcess | None = None
        self._had_started = False

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()

    def url(
        self, database: str = "postgres", user: str = SUPERUSER, password: str | None = None
    ) -> str:
        if not self.port:
            raise UsageError("the server has no address until it is started.")
        login = f"{quote(user, safe='')}:{quote(password or self.password, safe='')}"
        return f"postgresql://{login}@{process.HOST}:{self.port}/{quote(database, safe='')}"

    def start(self) -> Self:
        """Return once the server accepts connections."""
        if self._process and self._process.running:
            return self
        self.stop()
        with self._locked() as lock:
            self.bin = programs.locate(self._wanted_major())
            self._choose_port_and_password()
            if not self._data.exists():
                self._create()
            # Another program can take a port between our look at it and the server's bind.
            while not self._launch(lock):
                if self._had_started or process.is_free(self.port):
                    log = self.log.read_text(errors="replace")[-2000:]
                    raise AndonError(f"PostgreSQL did not start. Its log ends:\n{log}")
                self._choose_port_and_password()
        return self

    def stop(self, *, crash: bool = False) -> None:
        """Shut down, keeping the data. After a `crash` the next start has to recover."""
        if self._process:
            self._process.end(signal.SIGQUIT if crash else signal.SIGINT)
            self._process = None

    def close(self) -> None:
        """Stop, and remove the data if it is temporary."""
        self.stop(crash=self._temporary)
        if self._temporary:
            shutil.rmtree(self.directory, ignore_errors=True)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        """The launcher inherits the lock, so it lasts exactly as long as the server."""
        try:
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = process.open_private(str(self.directory / "lock"), os.O_CREAT | os.O_RDWR)
        except OSError as error:
            raise UsageError(
                f"cannot keep a database in {self.directory}: {error.strerror}"
            ) from None
        try:
            deadline = time.monotonic() + LOCK_SECONDS
            while not _try_lock(lock):
                if time.monotonic() > deadline:
                    raise UsageError(
                        f"the database in {self.directory} is in use by another process. "
                        "End that one first, or use another directory."
                    )
                time.sleep(0.05)
            yield lock
        finally:
            os.close(lock)

    def _wanted_major(self) -> int | None:
        if not self._data.exists():
            chosen = self._major or os.environ.get("ANDON_POSTGRES_MAJOR", "").strip()
            return programs.supported(chosen) if chosen else None
        existing = int((self._data / "PG_VERSION").read_text())
        if self._major not in (None, existing):
            raise UsageError(
                f"the data in {self.directory} is from PostgreSQL {existing}, not {self._major}. "
                "Use another directory."
            )
        return existing

    def _choose_port_and_password(self) -> None:
        """Those of the last run are kept if they can be, and are written down for the next."""
        path = self.directory / "server.json"
        saved = json.loads(path.read_text()) if path.exists() else {}
        if self._data.exists() and not saved:
            raise UsageError(f"{path}, which holds this database's password, is missing.")
        self.password = saved.get("password") or self.password or secrets.token_hex(16)
        if not (saved and (self._had_started or process.is_free(saved["port"]))):
            saved["port"] = process.free_port()
        self.port = saved["port"]
        draft = path.with_suffix(".new")
        with open(draft, "w", opener=process.open_private) as file:
            json.dump({"port": self.port, "password": self.password}, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)

    def _create(self) -> None:
        """Build the data under another name, so that an interrupted attempt is never started."""
        shutil.rmtree(self._home, ignore_errors=True)
        self._home.mkdir(mode=0o700)
        password = self._home / "password"
        with open(password, "x", opener=process.open_private) as file:
            file.write(self.password)
        process.give_to_server(password)
        process.give_to_server(self._home)
        with process.reachable(self._home) as (home, descriptors):
            done = subprocess.run(
                self._creation_command(f"{home}/new", f"{home}/password"),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                env=process.environment() | {"PGPASSWORD": self.password},
                cwd="/",
                pass_fds=descriptors,
                **process.server_account(),
            )
        password.unlink()
        if done.returncode != 0:
            if (full := os.strerror(errno.ENOSPC)) in done.stderr:
                raise OSError(errno.ENOSPC, full, str(self.directory))
            raise AndonError(f"could not create a database in {self.directory}:\n{done.stderr}")
        (self._home / "new").rename(self._data)

    def _creation_command(self, data: str, password_file: str) -> list[str]:
        return [
            str(self.bin / "initdb"),
            f"--pgdata={data}",
            f"--username={SUPERUSER}",
            f"--pwfile={password_file}",
            "--auth=scram-sha-256",
            "--encoding=UTF8",
            "--no-locale",
            *(["--no-sync"] if self._temporary else []),
        ]

    def _launch(self, lock: int) -> bool:
        settings = self.settings | {
            "listen_addresses": process.HOST,
            "port": str(self.port),
            "unix_socket_directories": "",
        }
        stale = self._pid_file()
        with process.reachable(self._home) as (home, descriptors):
            self._process = process.ServerProcess(
                [str(self.bin / "postgres"), "-D", f"{home}/data"]
                + [f"--{name}={value}" for name, value in settings.items()],
                self.log,
                inherit=descriptors,
                hold=[lock],
                scratch=self.directory if self._temporary else None,
            )
        deadline = time.monotonic() + START_SECONDS
        while self._process.running and time.monotonic() < deadline:
            lines = self._pid_file()
            if lines != stale and lines[7:] in (["ready"], ["standby"]):
                self._had_started = True
                return True
            time.sleep(0.01)
        self.stop(crash=True)
        return False

    def _pid_file(self) -> list[str]:
        """Where the server announces that it is ready, as `pg_ctl` reads it."""
        try:
            return [
                line.strip() for line in (self._data / "postmaster.pid").read_text().splitlines()
            ]
        except FileNotFoundError:
            return []


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _discard(directory: Path, owner: int) -> None:
    # A forked child that exits must not take its parent's data along.
    if os.getpid() == owner:
        shutil.rmtree(directory, ignore_errors=True)
