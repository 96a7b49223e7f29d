"""Typed messages between two of Andon's processes, over a socket pair."""

import contextlib
import functools
import operator
import socket
import struct
import threading
from typing import TYPE_CHECKING, Any

import msgspec

if TYPE_CHECKING:
    import asyncio

_LENGTH = struct.Struct("!I")
_CHUNK = 256 * 1024
_SEND_BUFFER = 1024 * 1024
_encoder = msgspec.msgpack.Encoder()


class Message(msgspec.Struct, array_like=True, tag=True):
    """A channel can read each subclass that was defined before the channel was made."""


def frame(message: Message) -> bytes:
    body = _encoder.encode(message)
    return _LENGTH.pack(len(body)) + body


@functools.cache
def _decoder(*kinds: type[Message]) -> "msgspec.msgpack.Decoder[Any]":
    return msgspec.msgpack.Decoder(functools.reduce(operator.or_, kinds))


class _ReadBuffer(threading.local):
    """Each thread reads into a buffer of its own, which saves allocating one for each read."""

    def __init__(self) -> None:
        self.bytes = memoryview(bytearray(_CHUNK))


_buffer = _ReadBuffer()


class Channel:
    """A channel is one end of a socket pair. Any thread may send, and one may receive."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._decode = _decoder(*Message.__subclasses__()).decode
        self._received = bytearray()
        self._lock = threading.Lock()

    def send(self, message: Message) -> None:
        data = frame(message)
        with self._lock:
            self.socket.sendall(data)

    def receive(self, flags: int = 0) -> list[Any]:
        """The messages that one read completes. Raises EOFError once the other end is gone."""
        try:
            count = self.socket.recv_into(_buffer.bytes, 0, flags)
        except ConnectionResetError:
            count = 0
        if not count:
            raise EOFError
        return self.feed(_buffer.bytes[:count])

    def feed(self, data: bytes | memoryview) -> list[Any]:
        received, messages, start = self._received, [], 0
        received += data
        while len(received) >= (body := start + _LENGTH.size):
            if len(received) < (end := body + _LENGTH.unpack_from(received, start)[0]):
                break
            messages.append(self._decode(received[body:end]))
            start = end
        del received[:start]
        return messages


class BufferedChannel(Channel):
    """This channel never waits to send, as the other end may be frozen. It needs an event loop."""

    def __init__(self, sock: socket.socket, loop: "asyncio.AbstractEventLoop") -> None:
        super().__init__(sock)
        sock.setblocking(False)
        # So that a batch of large arguments goes in one write. The system may grant less.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        self._loop = loop
        self._unsent = bytearray()

    def send(self, message: Message) -> None:
        idle = not self._unsent
        self._unsent += frame(message)
        if idle and not self._write():
            self._loop.add_writer(self.socket.fileno(), self._resume)

    def _write(self) -> bool:
        try:
            del self._unsent[: self.socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # The other end is gone, which is reported in another way.
            self._unsent.clear()
        return not self._unsent

    def _resume(self) -> None:
        if self._write():
            self._loop.remove_writer(self.socket.fileno())

    def pending(self) -> list[Any]:
        """Every message that has arrived."""
        messages = []
        with contextlib.suppress(BlockingIOError, EOFError):
            while True:
                messages += self.receive()
        return messages

    def close(self) -> None:
        if (descriptor := self.socket.fileno()) >= 0:
            self._loop.remove_reader(descriptor)
            self._loop.remove_writer(descriptor)
            self.socket.close()
