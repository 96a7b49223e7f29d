"""`andon web`: the board."""

import contextlib
import socket
from typing import Annotated

import typer

from andon.app import App
from andon.cli import common
from andon.errors import SetupError, UsageError
from andon.web import DEFAULT_PORT, board, tokens


def web(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks one.")] = DEFAULT_PORT,
    host: Annotated[
        str, typer.Option(help="Beyond loopback, put a proxy with TLS in front.")
    ] = "127.0.0.1",
    sign_in: Annotated[
        bool, typer.Option("--sign-in", help="Print a sign-in link, as the first start does.")
    ] = False,
    db: common.Db = None,
) -> None:
    """Serve the board: executors, queues, jobs, spend and the stop button."""
    with App(db) as app:
        try:
            import uvicorn

            served = board(app)
        except ModuleNotFoundError as error:
            raise SetupError(f"{error}. The board needs: pip install 'andon[web]'") from None
        with _listen(host.strip().strip("[]"), port) as listener:
            address, port = listener.getsockname()[:2]
            address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
            url = f"http://[{address}]:{port}/" if ":" in address else f"http://{address}:{port}/"
            sign_in_hint = _how_to_sign_in(app, url, sign_in)
            common.say(f"The board of {app.database.address} is on port {port}.\n{sign_in_hint}")
            # No access log: a sign-in link holds its token.
            config = uvicorn.Config(
                served,
                access_log=False,
                log_level="warning",
                lifespan="off",
                ws="none",
                server_header=False,
                timeout_graceful_shutdown=2,
            )
            with contextlib.suppress(KeyboardInterrupt):
                uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host or "127.0.0.1", port), family=family)
    except OSError as error:
        raise UsageError(f"cannot listen on {host}:{port}: {error.strerror}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _how_to_sign_in(app: App, url: str, sign_in: bool) -> str:
    if app.database.run(tokens.listed()) and not sign_in:
        return f"Open {url} with your token, or start with --sign-in for a new link."
    try:
        return f"Sign in, for a day: {url}?token={app.database.run(tokens.create_for_link())}"
    except SetupError:
        return f"Open {url} with a token. This role cannot make one: an operator's can."
