"""Finding PostgreSQL's programs: an installed copy, else conda-forge's."""

import fcntl
import glob
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import platformdirs

from andon.dev.embedded.process import environment, server_account
from andon.errors import AndonError, UsageError

MAJORS = range(14, 19)
# Where Debian, Red Hat, Alpine, Homebrew and Postgres.app put what they leave off the PATH.
PLACES = (
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/usr/libexec/postgresql*",
    "/usr/local/pgsql/bin",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin",
    "/Applications/Postgres.app/Contents/Versions/*/bin",
)


def supported(major: int | str) -> int:
    if str(major).strip() not in map(str, MAJORS):
        raise UsageError(
            f"PostgreSQL {major!r} is not supported. Use a major version from "
            f"{MAJORS[0]} to {MAJORS[-1]}."
        )
    return int(major)


def locate(major: int | None) -> Path:
    """The directory of programs of that major version, or of any supported one."""
    on_path = [Path(found).resolve().parent for found in [shutil.which("initdb")] if found]
    elsewhere = [Path(found) for place in PLACES for found in sorted(glob.glob(place))[::-1]]
    for directory in [*on_path, *elsewhere]:
        if major_of(directory) in ([major] if major else MAJORS):
            return directory
    return fetched(major or MAJORS[-1])


def major_of(directory: Path) -> int | None:
    """None unless the account that will run the server can run this copy."""
    try:
        answer = subprocess.check_output(
            [directory / "postgres", "--version"],
            text=True,
            stderr=subprocess.DEVNULL,
            env=environment(),
            cwd="/",
            **server_account(),
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    version = re.search(r"\d+", answer)
    return int(version[0]) if version else None


def cache() -> Path:
    """Root uses the system's cache: the server's account cannot run programs in root's home."""
    return (
        platformdirs.site_cache_path("andon")
        if server_account()
        else platformdirs.user_cache_path("andon")
    )


def fetched(major: int) -> Path:
    prefix = cache() / f"postgresql-{major}"
    complete = prefix / ".complete"
    if not complete.exists():
        advice = f"Install PostgreSQL {major} with your system's package manager"
        if not find_spec("rattler"):
            raise UsageError(
                f"no PostgreSQL server is installed. {advice}, or run "
                "`pip install 'andon[embedded]'` so that Andon can fetch one."
            )
        prefix.parent.mkdir(parents=True, exist_ok=True)
        prefix.parent.chmod(0o755)
        with open(prefix.parent / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete.exists():
                # In a process of its own, so that rattler's threads and event loop end with it.
                script = Path(__file__).with_name("download.py")
                command = [sys.executable, "-P", os.fspath(script), str(major), os.fspath(prefix)]
                if subprocess.call(command, umask=0o022, pass_fds=[lock.fileno()]) != 0:
                    raise AndonError(
                        f"could not fetch PostgreSQL from conda-forge. {advice}, "
                        "or check the network and try again."
                    )
                complete.touch()
    return prefix / "bin"
