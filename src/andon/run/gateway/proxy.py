"""Passes a program's requests on to the vendors, and makes a call of each that asks a model."""

import asyncio
import contextlib
import hmac
import json
import ssl
from collections.abc import Callable, Iterator, Sequence
from urllib.parse import unquote

import httpx

from andon.calls.call import CallGuard
from andon.calls.program import SPENT_PATH
from andon.calls.usage import Request, Usage
from andon.calls.wire import ReplyReader, WireRequest, read_request
from andon.errors import AndonError, LeaseExpired, OverBudget, OverLimit, Stopped, UsageError
from andon.process.channel import Message
from andon.run.gateway.exchange import ErrorReply, Exchange, Json, Receive, Send
from andon.run.gateway.messages import BudgetSpent, CallsFinished, GatewayUsed, Notice
from andon.run.gateway.routes import Route
from andon.run.gateway.upstream import CALL_HEADER, UNSENT, Upstream, reply_chunks, reply_headers
from andon.stop.block import Block, Host
from andon.stop.renewer import RENEW_SECONDS
from andon.stop.scopes import model_scopes

# How long a request waits for the database, and how long for room before the wait is reported.
WAIT_SECONDS = 5.0
# For the program to read its last replies, and the refusal, before it is ended.
READING_SECONDS = 0.25
MOST_NOTICES = 100

METERED = "OpenAI's chat completions, Responses and embeddings, and Anthropic's messages"


class VendorError(Exception):
    """The vendor answered with an error, which the program has been given as it is."""


class Proxy:
    """The gateway's ASGI application."""

    def __init__(
        self, host: Host, routes: Sequence[Route], nested: bool, report: Callable[[Message], None]
    ) -> None:
        self._host = host
        self._upstreams = [Upstream(route) for route in routes]
        self._nested = nested
        self._report = report
        self._noticed: set[str] = set()
        self._used = False
        self._tasks: set[asyncio.Task[object]] = set()
        self._closing = asyncio.get_running_loop().create_future()
        # The calls that are in flight, or waiting to begin.
        self._calls = 0
        self._no_calls = asyncio.Event()
        self._no_calls.set()
        # Once a budget has refused one request, this refuses the rest.
        self._spent: OverBudget | None = None
        self._draining: asyncio.Task[None] | None = None

    def reopen(self) -> None:
        """The program is starting, perhaps again."""
        self._spent = None

    async def close(self, timeout: float) -> None:
        """Cut the calls in flight, and wait for them to be recorded."""
        self._closing.set_result(None)
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout)

    async def serve(self, scope: Json, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        if not (upstream := self._upstream_of(exchange)):
            await exchange.refuse(ErrorReply("not_found", "there is nothing here.", 404), "openai")
            return
        task = asyncio.current_task()
        assert task
        self._tasks.add(task)
        try:
            await self._forward(exchange, upstream)
        except ErrorReply as refusal:
            self._notice(str(refusal))
            await exchange.refuse(refusal, upstream.route.vendor)
        except asyncio.CancelledError:
            pass  # The program has hung up, or is gone.
        finally:
            self._tasks.discard(task)

    def _upstream_of(self, exchange: Exchange) -> Upstream | None:
        given = exchange.secret.encode()
        return next(
            (up for up in self._upstreams if hmac.compare_digest(up.route.secret.encode(), given)),
            None,
        )

    def _notice(self, text: str) -> None:
        """Tell the user once, however many requests have the same problem."""
        if text not in self._noticed:
            if len(self._noticed) > MOST_NOTICES:
                self._noticed.clear()
            self._noticed.add(text)
            self._report(Notice(text))

    async def _forward(self, exchange: Exchange, upstream: Upstream) -> None:
        body = await exchange.read_body()
        if exchange.path == SPENT_PATH:
            self._end_if_spent(OverBudget(*json.loads(body)))
            await exchange.begin(204, [])
            await exchange.end()
            return
        wire = read_request(exchange.method, exchange.path, body)
        _refuse_the_unmetered(exchange, wire)
        if self._closing.done():
            return
        try:
            with exchange.cancelled_by(self._closing):
                if wire.billing == "free":
                    await self._pass_on(exchange, upstream, body)
                else:
                    await self._meter(exchange, upstream, wire, body)
        except (httpx.HTTPError, ssl.SSLError) as error:
            # The text of other errors can quote a header.
            why = f": {error}" if isinstance(error, httpx.ConnectError) else ""
            text = f"the request to {upstream.route.host} failed with {type(error).__name__}{why}"
            raise ErrorReply("upstream_failed", text, 502) from None

    async def _pass_on(self, exchange: Exchange, upstream: Upstream, body: bytes) -> None:
        async with upstream.send(exchange, body) as response:
            await exchange.begin(response.status_code, reply_headers(response))
            async for chunk in reply_chunks(response):
                await exchange.write(chunk)
            await exchange.end()

    async def _meter(
        self, exchange: Exchange, upstream: Upstream, wire: WireRequest, body: bytes
    ) -> None:
        if not self._used:
            self._used = True
            self._report(GatewayUsed())
        try:
            with self._counted():
                await self._call(exchange, upstream, wire, wire.body_with_usage or body)
        except VendorError:
            pass
        except OverBudget as error:
            if self._end_if_spent(error):
                # Most programs crash on a refusal, which would cut calls that are being paid for.
                await self._no_calls.wait()
            raise ErrorReply("over_budget", _explain(error)) from None
        except UsageError as error:
            raise ErrorReply("bad_request", str(error)) from None
        except (LeaseExpired, AndonError) as error:
            raise ErrorReply("unavailable", f"a model request cannot begin: {error}", 503) from None
        except Stopped as error:
            if error.scope in self._host.scopes:
                # `andon run` is about to end the program, which must not exit with an error first.
                await asyncio.sleep(RENEW_SECONDS * 1.5)
            raise ErrorReply("stopped", str(error)) from None

    @contextlib.contextmanager
    def _counted(self) -> Iterator[None]:
        self._calls += 1
        self._no_calls.clear()
        try:
            yield
        finally:
            self._calls -= 1
            if not self._calls:
                self._no_calls.set()

    def _end_if_spent(self, error: OverBudget) -> bool:
        """Have the program ended after its calls in flight, if this budget is its own and spent.

        One on a scope that only a guard in it carries, such as a tenant's, leaves it running.
        """

        async def finish() -> None:
            await self._no_calls.wait()
            await asyncio.sleep(READING_SECONDS)
            self._report(CallsFinished())

        own = error.scope in self._host.scopes or error.scope.startswith("model:")
        if error.reason != "spent" or not own:
            return False
        if not self._spent:
            self._spent = error
            self._report(BudgetSpent())
            self._notice(_explain(error))
            self._draining = asyncio.create_task(finish())
        return True

    async def _call(
        self, exchange: Exchange, upstream: Upstream, wire: WireRequest, body: bytes
    ) -> None:
        block = await self._admit(exchange, wire)
        try:
            await self._relay(block, exchange, upstream, wire, body)
        except BaseException as error:
            ending = block.withdraw_cancellation(error) or error
            exchange.stop_watching()
            await block.aclose(ending)
            raise ending from None
        block.withdraw_cancellation(None)
        await block.aclose(None)

    async def _admit(self, exchange: Exchange, wire: WireRequest) -> Block:
        assert wire.model and wire.format
        request = Request(
            "model",
            wire.model,
            input_tokens=wire.input_tokens,
            output_cap=wire.output_cap,
            vendor=wire.format.vendor,
            replaces=exchange.header(CALL_HEADER),
        )
        scopes = model_scopes(wire.models)
        while not self._spent:
            try:
                guard = CallGuard(lambda: self._host, scopes, request, WAIT_SECONDS)
                return await guard.aadmit(asyncio.current_task())
            except OverLimit as error:
                # It waits for as long as the program does: a refusal would only be tried again.
                self._notice(f"a request is waiting: {error}")
        raise self._spent.with_traceback(None)

    async def _relay(
        self, block: Block, exchange: Exchange, upstream: Upstream, wire: WireRequest, body: bytes
    ) -> None:
        reader: ReplyReader | None = None
        call = block.call
        assert call
        call.usage = Usage(estimated=True)
        # So that an outer gateway counts it only once.
        headers = [(CALL_HEADER, call.id.encode())] * self._nested
        try:
            async with upstream.send(exchange, body, headers) as response:
                status, kind = response.status_code, response.headers.get("content-type", "")
                reader = ReplyReader(wire, status, kind, hide_usage=bool(wire.body_with_usage))
                if response.is_redirect:
                    raise _redirected(upstream.route)
                events = "text/event-stream" in kind.lower()
                await exchange.begin(status, reply_headers(response, changed=events), events=events)
                async for chunk in reply_chunks(response):
                    passed = b"".join(reader.feed(chunk))
                    await _wait_for_grant(block)
                    await exchange.write(passed)
                block.withdraw_cancellation(None)
                await exchange.end(reader.finish())
        except UNSENT:
            call.usage = None
            raise
        except asyncio.CancelledError:
            # Clients hang up as soon as they have a reply's last byte, or a stream's last event.
            if reader:
                reader.finish()
            if block.cancelled or not reader or reader.estimated:
                raise
        finally:
            if reader:
                reader.finish()
                call.usage = Usage(reader.counts, reader.model, reader.estimated)
        if status >= 400:
            raise VendorError(status)


async def _wait_for_grant(block: Block) -> None:
    """Without one, a stop could have gone unheard. Raises if the call is stopped."""
    while True:
        with contextlib.suppress(LeaseExpired):
            return block.check()
        await asyncio.sleep(0.02)


def _refuse_the_unmetered(exchange: Exchange, wire: WireRequest) -> None:
    if (exchange.header(b"upgrade") or "").lower() == "websocket":
        what = "a WebSocket"
    elif {".", ".."} & set(unquote(exchange.path).split("/")):
        what = "a path with . or .. in it"
    elif wire.billing == "free":
        return
    elif wire.billing == "unmetered":
        in_background = exchange.path.rstrip("/").endswith("/responses")
        what = "a response in the background" if in_background else f"POST {exchange.path[:200]}"
    elif exchange.header(b"content-encoding") not in (None, "identity"):
        what = "a compressed request"
    elif not wire.model:
        what = "a request that is not JSON, or names no model"
    else:
        return
    raise ErrorReply("cannot_be_metered", f"the gateway cannot meter {what}. It meters {METERED}.")


def _explain(error: OverBudget) -> str:
    # It ends with the program, so raising it would not help.
    if error.scope.startswith("run:") and error.reason == "spent":
        return str(error).partition("\nfix:")[0] + "\nfix:   run it again with a larger --budget"
    return str(error)


def _redirected(route: Route) -> ErrorReply:
    return ErrorReply(
        "redirected",
        f"{route.host} answered with a redirect, which would lead the program around the gateway. "
        f"Set {route.variable} to the final address.",
    )
