"""The executors' own logs, which are all that the checkers trust. It imports nothing of Andon."""

import json
import os
import time
from functools import cache


@cache
def _log():
    path = os.path.join(os.environ["CHAOS_LOGS"], os.environ["CHAOS_NAME"] + ".acts")
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def note(kind, at=None, **fields):
    """One write, so that neither a kill nor another process can tear the line."""
    os.write(_log(), json.dumps({"kind": kind, "at": at or time.time(), **fields}).encode() + b"\n")


def read(folder):
    for path in sorted(folder.glob("*.acts")):
        with path.open() as lines:
            for line in lines:
                yield json.loads(line) | {"by": path.stem}
