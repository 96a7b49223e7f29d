"""The gateway's connections to the vendors."""

import contextlib
import functools
import os
import ssl
from collections.abc import AsyncIterator
from urllib.request import getproxies, proxy_bypass

import httpx

from andon.calls import open_call
from andon.run.gateway.exchange import Exchange, Headers
from andon.run.gateway.routes import Route

# The program decides how long a reply may take, by hanging up.
TIMEOUTS = {"connect": 10.0, "read": None, "write": None, "pool": None}
KEEPALIVE_SECONDS = 30.0

CALL_HEADER = open_call.CALL_HEADER.encode()
# They apply to one connection, and are not forwarded.
_HOP_BY_HOP = {
    b"connection",
    b"expect",
    b"keep-alive",
    b"proxy-authorization",
    b"proxy-connection",
    b"te",
    b"trailer",
    b"transfer-encoding",
    b"upgrade",
}
_NOT_FORWARDED = _HOP_BY_HOP | {
    b"accept-encoding",
    b"content-length",
    b"host",
    b"http2-settings",
    CALL_HEADER,
}
_DECODED = ("gzip", "deflate")

# Nothing was sent, so nothing can be billed.
UNSENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError, httpx.LocalProtocolError)


class Upstream:
    """Sends requests along one route.

    Each request in flight has a transport to itself, since the time that httpx takes to pick a
    connection from a pool grows with the square of the pool's size. A client on top of it would
    only add cookies, redirects and time.
    """

    def __init__(self, route: Route) -> None:
        self.route = route
        self._url = functools.lru_cache(64)(lambda *parts: httpx.URL(route.url(*parts)))
        self._idle: list[httpx.AsyncHTTPTransport] = []
        self._login = httpx.Auth()
        if (base := httpx.URL(route.upstream)).userinfo:
            self._login = httpx.BasicAuth(base.username, base.password)
        proxies = {} if proxy_bypass(route.host) else getproxies()
        proxy = proxies.get(base.scheme) or proxies.get("all")
        self._proxy = f"http://{proxy}" if proxy and "://" not in proxy else proxy

    @contextlib.asynccontextmanager
    async def send(
        self, exchange: Exchange, body: bytes, more: Headers = ()
    ) -> AsyncIterator[httpx.Response]:
        headers = [each for each in exchange.headers if each[0] not in _NOT_FORWARDED]
        request = httpx.Request(
            exchange.method,
            self._url(exchange.path, exchange.query),
            # Usage is read from the reply, and compression can hold a stream's events back.
            headers=[*headers, *more, (b"accept-encoding", b"identity")],
            content=body,
            extensions={"timeout": TIMEOUTS},
        )
        transport = self._idle.pop() if self._idle else self._new_transport()
        try:
            response = await transport.handle_async_request(next(self._login.auth_flow(request)))
            try:
                yield response
            finally:
                await response.aclose()
        except BaseException:
            await transport.aclose()
            raise
        self._idle.append(transport)

    def _new_transport(self) -> httpx.AsyncHTTPTransport:
        limits = httpx.Limits(keepalive_expiry=KEEPALIVE_SECONDS)
        try:
            return httpx.AsyncHTTPTransport(verify=_tls(), limits=limits, proxy=self._proxy)
        except (ImportError, OSError, ValueError) as error:
            # Its text could quote the proxy's password.
            raise httpx.ConnectError(
                f"the proxy or the certificates that the environment names cannot be used "
                f"({type(error).__name__}). A SOCKS proxy needs: pip install socksio"
            ) from None


@functools.cache
def _tls() -> ssl.SSLContext:
    """It trusts the authorities that the program's own client would have, such as a company's."""
    context = httpx.create_ssl_context()
    if not (os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")):
        context.load_default_certs()
    if extra := os.environ.get("NODE_EXTRA_CA_CERTS"):
        with contextlib.suppress(OSError):  # Node, too, goes on without a file that it cannot use.
            context.load_verify_locations(extra)
    return context


def reply_headers(response: httpx.Response, *, changed: bool = False) -> Headers:
    """Pass `changed` if the body may not be passed on whole."""
    dropped = _HOP_BY_HOP
    if _is_compressed(response):
        dropped = dropped | {b"content-encoding", b"content-length"}
    elif changed:
        dropped = dropped | {b"content-length"}
    return [each for each in response.headers.raw if each[0].lower() not in dropped]


def reply_chunks(response: httpx.Response) -> AsyncIterator[bytes]:
    return response.aiter_bytes() if _is_compressed(response) else response.aiter_raw()


def _is_compressed(response: httpx.Response) -> bool:
    return response.headers.get("content-encoding", "").lower() in _DECODED
