"""Shared memory, by which a supervisor and its runners need no message to know of a stop.

So a stop is enforced, and acknowledged, even in a runner that is blocked or frozen.
"""

import mmap
import os
import struct
import sys
import tempfile
import threading
import zlib
from collections.abc import Iterable

import msgspec

from andon.stop.clock import clock
from andon.stop.gate import DEADLINE, EPOCH, Gate, View

# After the deadline and the epoch: which of the two slots holds the view.
SLOT = 2
HEADER_BYTES = 64
# Only the pages that are written take memory.
SLOT_BYTES = 128 * 1024 * 1024
MIRROR_BYTES = HEADER_BYTES + 2 * SLOT_BYTES
_PREFIX = struct.Struct("II")

COUNTERS = 16384


def shared_memory(size: int) -> int:
    """A descriptor for `size` bytes of zeros."""
    if sys.platform == "linux":
        descriptor = os.memfd_create("andon")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


class MirrorWriter:
    def __init__(self) -> None:
        self.descriptor = shared_memory(MIRROR_BYTES)
        self._memory = mmap.mmap(self.descriptor, MIRROR_BYTES)
        self._page = memoryview(self._memory)[:HEADER_BYTES].cast("d")
        self._page[DEADLINE], self._page[EPOCH] = float("-inf"), -1

    def publish(self, gate: Gate) -> None:
        """The view, then the epoch, then the deadline: the opposite of a check's order."""
        deadline, view = gate.page[DEADLINE], gate.view()
        if view.epoch != self._page[EPOCH]:
            data, slot = msgspec.msgpack.encode(view), 1 - int(self._page[SLOT])
            if (size := _PREFIX.size + len(data)) > SLOT_BYTES:
                raise OverflowError("too many scopes were stopped in this worker's life")
            start = HEADER_BYTES + slot * SLOT_BYTES
            self._memory[start : start + size] = _PREFIX.pack(len(data), zlib.crc32(data)) + data
            self._page[SLOT] = slot
            self._page[EPOCH] = view.epoch
        self._page[DEADLINE] = deadline


class MirrorGate(Gate):
    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, MIRROR_BYTES, access=mmap.ACCESS_READ)
        self.page = memoryview(self._memory)[:HEADER_BYTES].cast("d")
        self.clock = clock
        self._view = View()

    def view(self) -> View:
        view = self._view
        while view.epoch < self.page[EPOCH]:
            start = HEADER_BYTES + int(self.page[SLOT]) * SLOT_BYTES
            size, checksum = _PREFIX.unpack_from(self._memory, start)
            data = self._memory[start + _PREFIX.size : start + _PREFIX.size + size]
            # It fails only if the slot was being written again while it was read.
            if size and zlib.crc32(data) == checksum:
                self._view = view = msgspec.msgpack.decode(data, type=View)
        return view


class Tally:
    """How many guards and leftovers in one runner carry each scope, by the scope's hash.

    It may say that a runner has a scope when it has not, which costs a question; never the reverse.
    """

    def __init__(self, descriptor: int) -> None:
        self._counts = memoryview(mmap.mmap(descriptor, COUNTERS * 4)).cast("i")
        self._lock = threading.RLock()

    def add(self, scopes: Iterable[str], count: int) -> None:
        with self._lock:
            for scope in scopes:
                self._counts[zlib.crc32(scope.encode()) % COUNTERS] += count

    def __contains__(self, scope: str) -> bool:
        return self._counts[zlib.crc32(scope.encode()) % COUNTERS] != 0
