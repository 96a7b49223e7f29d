"""A loopback proxy that cuts, drops and delays connections, for the demo and for tests."""

import asyncio
import contextlib
import socket
import struct
import threading
import time
from collections.abc import Coroutine
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

HOST = "127.0.0.1"
T = TypeVar("T")


def with_port(url: str, port: int) -> str:
    """The same login and database, at another loopback port."""
    parts = urlsplit(url)
    login, at, _ = parts.netloc.rpartition("@")
    return parts._replace(netloc=f"{login}{at}{HOST}:{port}").geturl()


class FaultProxy:
    """Forwards to the loopback port `target`. Set `.target` to send new connections elsewhere.

    Each method has taken effect when it returns.
    """

    def __init__(self, target: int) -> None:
        self.target = target
        self._delay = 0.0
        self._connected = asyncio.Event()
        self._connected.set()
        self._connections: set[asyncio.Task[None]] = set()
        self._listener = socket.create_server((HOST, 0), backlog=512)
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self._loop = asyncio.SelectorEventLoop()
        self._loop.add_reader(self._listener, self._accept)
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="fault-proxy", daemon=True
        )
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def url(self, url: str) -> str:
        return with_port(url, self.port)

    def cut(self) -> None:
        """Pass nothing, not even a close. Both ends think they are connected; new ones hang."""
        self._call(self._set_connected(False))

    def heal(self) -> None:
        """End a cut. What was sent meanwhile arrives late, as TCP would have it."""
        self._call(self._set_connected(True))

    def drop(self) -> None:
        """Reset every connection at both ends. What a cut or delay was holding is lost."""
        self._call(self._drop())

    def delay(self, seconds: float) -> None:
        """Hold what is sent from now on for this long, in each direction."""
        self._delay = seconds

    def close(self) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._loop.remove_reader, self._listener)
            self.drop()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            self._listener.close()

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _set_connected(self, connected: bool) -> None:
        if connected:
            self._connected.set()
        else:
            self._connected.clear()

    async def _drop(self) -> None:
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            client, _ = self._listener.accept()
            connection = self._loop.create_task(self._serve(client))
            self._connections.add(connection)
            connection.add_done_callback(self._connections.discard)
            connection.add_done_callback(lambda _: client.close())

    async def _serve(self, client: socket.socket) -> None:
        with socket.socket() as server, contextlib.suppress(OSError):
            try:
                for end in (client, server):
                    end.setblocking(False)
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await self._wait_until_connected()
                await self._loop.sock_connect(server, (HOST, self.target))
                async with asyncio.TaskGroup() as group:
                    for source, sink in ((client, server), (server, client)):
                        # Bounded, so that a sender feels back pressure during a cut.
                        in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(256)
                        group.create_task(self._receive(source, in_flight))
                        group.create_task(self._deliver(in_flight, sink))
            except asyncio.CancelledError:
                for end in (client, server):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                raise

    async def _receive(
        self, source: socket.socket, in_flight: asyncio.Queue[tuple[float, bytes]]
    ) -> None:
        with contextlib.suppress(OSError):
            while data := await self._loop.sock_recv(source, 65536):
                await in_flight.put((time.monotonic() + self._delay, data))
        await in_flight.put((time.monotonic() + self._delay, b""))

    async def _deliver(
        self, in_flight: asyncio.Queue[tuple[float, bytes]], sink: socket.socket
    ) -> None:
        while True:
            due, data = await in_flight.get()
            await asyncio.sleep(due - time.monotonic())
            await self._wait_until_connected()
            # If this end has closed, the other direction may still have its data to deliver.
            with contextlib.suppress(OSError):
                if data:
                    await self._loop.sock_sendall(sink, data)
                else:
                    sink.shutdown(socket.SHUT_WR)
            if not data:
                return

    async def _wait_until_connected(self) -> None:
        while not self._connected.is_set():
            await self._connected.wait()
