"""The gateway's process. It serves until its socket to `andon run` closes, however that happens."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Iterator
from typing import Any

import uvicorn
import uvloop

from andon.calls.prices import list_price
from andon.observe import log
from andon.process.channel import BufferedChannel
from andon.run.gateway.proxy import Proxy
from andon.stop.local import LocalHost

# For the last calls to be recorded. Those that are not are charged their holds.
SETTLING_SECONDS = 5.0


class QuietServer(uvicorn.Server):
    """A uvicorn that leaves the process's signals alone."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


async def serve(connection: socket.socket, listener: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    channel = BufferedChannel(connection, loop)

    async def receive() -> AsyncIterator[Any]:
        with contextlib.suppress(ConnectionError):
            while data := await loop.sock_recv(connection, 65536):
                for message in channel.feed(data):
                    yield message

    settings = await anext(received := receive())
    host = LocalHost(settings.url, settings.name, settings.scopes, settings.lease, None)
    proxy = Proxy(host, settings.routes, settings.nested, channel.send)
    config = uvicorn.Config(
        proxy.serve,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        # Longer than any client keeps a connection, so none is closed just as it is used again.
        timeout_keep_alive=3600,
    )
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(QuietServer(config).serve([listener]))
        async for _ in received:
            proxy.reopen()
        await proxy.close(SETTLING_SECONDS)
        await asyncio.to_thread(host.sign_off)
        os._exit(0)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """`andon run` itself tells of its grant, of refusals, and of a budget that is spent."""
    kind = getattr(record, "fields", {}).get("kind") or getattr(record, "event", "")
    return kind not in ("renewal_failed", "call_refused", "budget_spent")


def main() -> None:
    # A service manager signals every process, and the program may want to finish its calls.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    log.configure(level=logging.WARNING)
    log.logger.addFilter(_is_worth_logging)
    # It would report each reply that is cut on purpose.
    logging.getLogger("uvicorn.error").addFilter(lambda record: bool(record.exc_info))
    list_price("gpt-4o")  # The prices are slow to load, and the program is still starting.
    uvloop.run(serve(*(socket.socket(fileno=int(each)) for each in sys.argv[1:])))


if __name__ == "__main__":
    main()
