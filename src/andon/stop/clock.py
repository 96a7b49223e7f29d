"""The clock that leases run on. Unlike `time.monotonic`, it runs through a suspend."""

import sys
import time
from collections.abc import Callable
from functools import partial

if sys.platform == "linux":
    _CLOCK = time.CLOCK_BOOTTIME
else:
    _CLOCK = time.CLOCK_MONOTONIC

clock: Callable[[], float] = partial(time.clock_gettime, _CLOCK)
