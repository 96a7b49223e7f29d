"""Who is asking, whether they may, and what they are told when something goes wrong."""

import asyncio
import hmac
import json
import re
import uuid
from collections.abc import Awaitable, Callable
from typing import Literal
from urllib.parse import parse_qsl

from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response

from andon.errors import AndonError, Blind, NotFound, UsageError
from andon.observe.text import printable
from andon.web import render, tokens
from andon.web.site import PAGE_SECONDS, Site, Visit, json_response
from andon.web.tokens import Visitor

Need = Literal["nothing", "token", "view", "stop", "operate"]
Handler = Callable[[Visit], Awaitable[Response]]

MAX_BODY = 256 * 1024
BAD_TOKEN = "this token is unknown, revoked or expired."
SIGNED_OUT = "you were signed out, or your token was revoked or has expired."
NEEDS = {
    "view": "Reading this page takes a token that can view or operate.",
    "stop": "Stopping takes a token that can stop or operate.",
    "operate": "That takes a token that can operate.",
}

HEADERS = {
    "Content-Security-Policy": render.POLICY,
    "Cache-Control": "no-store",
    # Not no-referrer, under which browsers send "Origin: null" with the board's own forms.
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class HttpError(AndonError):
    """A refusal that the board answers with this status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class AccessControl:
    """Checks who is asking before each handler runs, and turns its errors into answers."""

    def __init__(self, site: Site) -> None:
        self._site = site
        # Digests of the secrets that were valid when last checked. While the database cannot check
        # any, only their holders are shown its error.
        self._last_valid: set[str] = set()

    def endpoint(
        self, handler: Handler, need: Need, api: bool
    ) -> Callable[[Request], Awaitable[Response]]:
        async def serve(request: Request) -> Response:
            visit = Visit(self._site, request)
            try:
                response = await self._admit(visit, handler, need, api)
            except AndonError as error:
                response = self._explain(visit, error, api, stopping=need == "stop")
            response.headers.update(HEADERS)
            return response

        return serve

    async def _admit(self, visit: Visit, handler: Handler, need: Need, api: bool) -> Response:
        request = visit.request
        posted = request.method == "POST"
        scheme, _, bearer = request.headers.get("authorization", "").strip().partition(" ")
        bearer = bearer.strip() if scheme.lower() == "bearer" else ""
        if posted and not api:
            # Read before the checks, so that a refusal can show the form as it was typed.
            visit.values |= dict(parse_qsl((await _body(request)).decode(errors="replace")))
        if posted and not bearer and not api and _from_elsewhere(request):
            raise HttpError(403, "this form was sent from another site.")
        if need == "nothing":
            return await handler(visit)
        if not (api or posted) and "token" in visit.values:
            return await sign_in(visit)

        # The API takes no cookie, so no other site can have a browser call it.
        visit.secret = bearer or ("" if api else request.cookies.get(visit.cookie, ""))
        op = tokens.check(visit.secret, "token" if bearer else "session")
        if not (visitor := await visit.site.urgent(op) if visit.secret else None):
            self._last_valid.discard(tokens.digest(visit.secret))
            raise HttpError(401, BAD_TOKEN if bearer else SIGNED_OUT * bool(visit.secret))
        self._last_valid.add(tokens.digest(visit.secret))
        visit.visitor = visitor
        _permit(visitor, need)
        if posted and api:
            visit.values |= _object(await _body(request))
        elif posted and not (
            bearer or hmac.compare_digest(visit["csrf"].encode(), visit.csrf.encode())
        ):
            raise HttpError(403, "this form is out of date.")
        return await handler(visit)

    def _explain(self, visit: Visit, error: AndonError, api: bool, stopping: bool) -> Response:
        statuses = {UsageError: 400, NotFound: 404}
        status = error.status if isinstance(error, HttpError) else statuses.get(type(error), 503)
        if status == 503 and tokens.digest(visit.secret) not in self._last_valid:
            error = HttpError(503, "the board cannot check tokens now. Run `andon status`.")
        message = printable(str(error), keep="\n")
        # A request that had reached the database may have been carried out.
        in_doubt = status == 503 and visit.stop_sent
        verdict = "the stop is NOT confirmed as recorded" if in_doubt else "nothing was stopped"
        message = message.removeprefix(f"{verdict}: ")
        if api:
            said = f"{verdict}: " * stopping + (message or "give a bearer token.")
            response = json_response({"error": said}, status)
        elif stopping:
            again = visit.url("/stop", scope=visit["scope"], reason=visit["reason"])
            # The stop may have been recorded after a 503, so a retry must have the same key.
            key = visit["key"] if status == 503 else uuid.uuid4()
            context = {"verdict": verdict, "message": message, "onward": again, "key": key}
            response = visit.page("not_stopped.html", status, status=status, **context)
        elif visit.polling:
            signed_out = "You are signed out. Load this page again."
            response = PlainTextResponse(signed_out if status == 401 else message, status)
        elif status == 401:
            here = visit.request.url
            asked = f"{here.path}?{here.query}".rstrip("?") if visit.request.method == "GET" else ""
            onward = visit["next"] if "token" in visit.values else asked
            response = visit.page("sign_in.html", status, message=message, onward=onward)
        else:
            blind = error if isinstance(error, Blind) else None
            response = visit.page("error.html", status, status=status, message=message, blind=blind)
        if status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response


def _permit(visitor: Visitor, need: Need) -> None:
    allowed = {"view": visitor.views, "stop": visitor.stops, "operate": visitor.operates}
    if allowed.get(need, True):
        return
    if need != "view" and not visitor.writable:
        raise HttpError(403, "this board is read-only: its database role is a viewer.")
    raise HttpError(403, f"your token can only {visitor.can}. {NEEDS[need]}")


def _from_elsewhere(request: Request) -> bool:
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    hosts = (request.headers.get("host"), request.headers.get("x-forwarded-host"))
    return origin is not None and origin.partition("://")[2] not in hosts


async def _body(request: Request) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(PAGE_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY:
                    raise HttpError(413, f"a request holds at most {MAX_BODY // 1024} KiB.")
    except (ClientDisconnect, TimeoutError):
        raise HttpError(408, "the request did not arrive whole.") from None
    return bytes(body)


def _object(body: bytes) -> dict[str, object]:
    """Not msgspec, which refuses half an emoji: a reason cut short must not cost a stop."""
    try:
        if isinstance(value := json.loads(body), dict):
            return value
        problem = "it is no object"
    except (ValueError, RecursionError) as error:
        problem = str(error)
    example = '{"scope": "agent:aria", "reason": "looping"}'
    raise UsageError(f"the body must be JSON, such as {example}: {problem}.")


async def sign_in(visit: Visit) -> Response:
    """From the form or from a link. Either way the token leaves the address bar at once."""
    visit.values.setdefault("token", "")
    # People paste the whole link into the form.
    token = visit["token"].rpartition("token=")[2]
    if not (session := await visit.site.urgent(tokens.open_session(token))):
        raise HttpError(401, BAD_TOKEN)
    onward = visit["next"]
    if not re.fullmatch(re.escape(visit.root) + r"/(?![/\\])[!-~]*", onward):
        onward = visit.url("/")
    response = RedirectResponse(onward, 303)
    scheme = visit.request.headers.get("origin", "").partition(":")[0]
    # Lax, not Strict: a link in an alert must open the page, and no GET changes anything.
    response.set_cookie(
        visit.cookie,
        session,
        tokens.SESSION_SECONDS,
        path=visit.root or "/",
        secure="https" in (scheme, visit.request.url.scheme),
        httponly=True,
        samesite="lax",
    )
    return response


async def sign_out(visit: Visit) -> Response:
    await visit.site.urgent(tokens.close_session(visit.secret))
    response = visit.redirect("/")
    response.delete_cookie(visit.cookie, path=visit.root or "/")
    return response
