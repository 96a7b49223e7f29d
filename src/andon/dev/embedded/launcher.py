"""Runs one program, and ends it when the process that wanted it is gone, even by kill -9.

This is a script for a bare interpreter: it imports nothing of Andon. Each byte on its standard
input is a signal to pass on.
"""

import ctypes
import json
import os
import select
import shutil
import signal
import subprocess
import sys

PR_SET_PDEATHSIG = 1


def die_with_launcher() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGQUIT))


def main() -> int:
    spec = json.loads(sys.argv[1])
    # A service manager signals every process at once. The owner decides when the program ends.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    program = subprocess.Popen(
        spec["argv"], stdin=subprocess.DEVNULL, preexec_fn=die_with_launcher, **spec["options"]
    )
    poll_seconds = 0.2
    # A forked child of the owner keeps the pipe open, so end of file alone would not do.
    while os.getppid() == spec["owner"]:
        if program.poll() is not None:
            return program.returncode
        if select.select([0], [], [], poll_seconds)[0]:
            if not (request := os.read(0, 1)):
                break
            program.send_signal(request[0])
            poll_seconds = 0.005
    program.send_signal(signal.SIGQUIT)
    program.wait()
    if spec["scratch"]:
        shutil.rmtree(spec["scratch"], ignore_errors=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
