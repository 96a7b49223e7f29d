"""For `andon run`: it ignores SIGTERM, checks nothing, and leaves a daemon that does the same."""

import os
import signal
import sys
import time

from tests.chaos.acts import note

if __name__ == "__main__":
    begun = time.time()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if os.fork() == 0:
        os.setsid()
        if os.fork():
            os._exit(0)
    while True:
        note("effect", scopes=["all", *sys.argv[1:]], begun=begun)
        time.sleep(0.4)
