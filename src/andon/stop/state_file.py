"""What an executor remembers on disk, in case the database goes back in time."""

import contextlib
import functools
import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import msgspec

from andon.observe.log import event
from andon.stop.gate import Stop


class StoredState(msgspec.Struct, frozen=True):
    epoch: int
    head: str | None
    stops: tuple[Stop, ...]
    format: int = 1


class StateFile:
    """Keeps the latest epoch and the stops in force on disk, for all of this user's executors.

    Each installation and database address has a folder, and each epoch its own file. Only lower
    ones are removed, so no writer can lower the epoch, and none needs a lock that a frozen process
    could be holding.
    """

    def __init__(self, address: Callable[[], str]) -> None:
        """`address` is first called once the database has answered."""
        import platformdirs

        self._address = address
        self._folder = functools.cache(self._folder_of)
        self._root = platformdirs.user_state_dir("andon")
        self._warned = False

    def holds(self, installation: str, epoch: int, head: str) -> bool:
        """Whether the highest file is of this log entry. It is quicker than `load`."""
        folder = self._folder(installation)
        name = f"{epoch}.json"
        try:
            if os.listdir(folder) != [name] and _epochs(folder)[-1:] != [epoch]:
                return False
            descriptor = os.open(f"{folder}/{name}", os.O_RDONLY)
            try:
                return f'"head":"{head}"'.encode() in os.read(descriptor, 100)
            finally:
                os.close(descriptor)
        except OSError:
            return False

    def load(self, installation: str) -> StoredState | None:
        folder = self._folder(installation)
        for epoch in reversed(_epochs(folder)):
            try:
                with open(f"{folder}/{epoch}.json", "rb", buffering=0) as file:
                    return msgspec.json.decode(file.read(), type=StoredState)
            except FileNotFoundError:
                if epoch not in _epochs(folder):  # A higher one has just replaced it.
                    return self.load(installation)
            except (OSError, msgspec.MsgspecError) as error:
                self._warn(error)
        return None

    def save(self, installation: str, memory: StoredState) -> None:
        folder = Path(self._folder(installation))
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            descriptor, name = tempfile.mkstemp(dir=folder)
            try:
                with open(descriptor, "wb") as file:
                    file.write(msgspec.json.encode(memory))
                    file.flush()
                    # Named before it is synced, so that the executors beside this one do not
                    # all write it too. The lower file stays until this one is safe.
                    os.replace(name, folder / f"{memory.epoch}.json")
                    os.fsync(descriptor)
            finally:
                Path(name).unlink(missing_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
            for epoch in _epochs(folder):
                if epoch < memory.epoch:
                    (folder / f"{epoch}.json").unlink(missing_ok=True)
        except OSError as error:
            self._warn(error)

    def _folder_of(self, installation: str) -> str:
        digest = hashlib.sha256(self._address().encode()).hexdigest()[:16]
        return f"{self._root}/{installation}-{digest}"

    def _warn(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            event(
                "marks_unusable",
                "cannot keep the state file, so a stop that the database loses is recovered only "
                "while this process runs",
                logging.WARNING,
                cause=str(error),
                fix="point XDG_STATE_HOME at a folder that can be written",
            )


def _epochs(folder: str | Path) -> list[int]:
    with contextlib.suppress(OSError):
        names = (name.removesuffix(".json") for name in os.listdir(folder) if "." in name)
        return sorted(int(name) for name in names if name.isdecimal())
    return []
