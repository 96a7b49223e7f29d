"""What every page has at hand: the database, the request, and ways to answer it."""

import asyncio
import hashlib
import hmac
from datetime import datetime
from functools import cached_property
from typing import Any
from urllib.parse import urlencode

import msgspec
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from andon.app import App
from andon.db.ops import Op, T
from andon.db.pool import Pool, QueryRunner
from andon.errors import AndonError, Blind, DatabaseError, SetupError, Unreachable, UsageError
from andon.web import render
from andon.web.observers import Observers
from andon.web.tokens import Visitor

PAGE_SECONDS = 10.0
OPTIONAL_SECONDS = 1.5


async def within(seconds: float, pool: QueryRunner, op: Op[T]) -> T:
    """The time counts from now, so it covers the wait for a connection too."""
    try:
        async with asyncio.timeout(seconds):
            return await pool.arun(op)
    except TimeoutError:
        raise Unreachable(f"the database gave no answer in {seconds:g} s") from None


class Site:
    """What the requests of one board share: its connections, and its work in progress."""

    def __init__(self, app: App) -> None:
        self.app = app
        # A double click sends a form twice, and the second must see what the first has done.
        self.retry_lock = asyncio.Lock()
        self.bulk_changes: dict[str, asyncio.Task[tuple[int, int]]] = {}
        self.observers = Observers(app)

    @cached_property
    def _jobs_pool(self) -> Pool:
        return Pool(self.app.database.url, size=3)

    @cached_property
    def _stops_pool(self) -> Pool:
        return Pool(self.app.database.url, size=1)

    async def jobs(self, op: Op[T]) -> T:
        """Run on the pool for jobs, so that slow or locked tables of jobs hold up no stop."""
        return await within(PAGE_SECONDS, self._jobs_pool, op)

    async def without_timeout(self, op: Op[T]) -> T:
        """For a change to many jobs, which takes as many short statements as it needs."""
        return await self._jobs_pool.arun(op)

    async def urgent(self, op: Op[T]) -> T:
        """Run on the pool that makes stops, which nothing slow ever uses."""
        return await within(PAGE_SECONDS, self.app.database.urgent, op)

    async def optional(self, op: Op[T]) -> T | AndonError:
        """Read something that a page can do without. An error is returned, not raised."""
        try:
            return await within(OPTIONAL_SECONDS, self._jobs_pool, op)
        except (Blind, DatabaseError, SetupError) as error:
            return error

    async def stops(self, op: Op[T]) -> T:
        """Run on the pool for reading stops and executors."""
        return await within(PAGE_SECONDS, self._stops_pool, op)


class Visit:
    """One request."""

    visitor: Visitor

    def __init__(self, site: Site, request: Request) -> None:
        self.site = site
        self.request = request
        self.root: str = request.scope.get("root_path", "").rstrip("/")
        # The bearer token, or the cookie's session.
        self.secret = ""
        self.stop_sent = False
        # The query's values and, once read, the body's.
        self.values: dict[str, Any] = dict(request.query_params)
        # The request comes from board.js, which refreshes the page.
        self.polling = "x-andon-live" in request.headers

    def __getitem__(self, name: str) -> str:
        return str(self.values.get(name, "")).strip()

    def number(self, name: str) -> int:
        return int(self.request.path_params[name])

    def optional_number(self, name: str) -> int | None:
        if (text := self[name]) and not (text.isdecimal() and len(text) < 19):
            raise UsageError(f"{name} is a whole number, not {text!r}.")
        return int(text) if text else None

    def optional_time(self, name: str) -> datetime | None:
        try:
            return datetime.fromisoformat(self[name]) if self[name] else None
        except ValueError:
            raise UsageError(f"{name} is a time, not {self[name]!r}.") from None

    @property
    def csrf(self) -> str:
        return hmac.new(self.secret.encode(), b"andon form", "sha256").hexdigest()

    @property
    def csrf_field(self) -> Markup:
        return Markup('<input type="hidden" name="csrf" value="{}">').format(self.csrf)

    @property
    def cookie(self) -> str:
        """Browsers share cookies between ports, so each database's board has its own name."""
        address = self.site.app.database.address
        return "andon_" + hashlib.sha256(address.encode()).hexdigest()[:8]

    def url(self, path: str, **query: object) -> str:
        given = {name: value for name, value in query.items() if value not in (None, "")}
        return f"{self.root}{path}{'?' * bool(given)}{urlencode(given, errors='replace')}"

    def page(self, template: str, status_code: int = 200, /, **context: object) -> Response:
        visitor = getattr(self, "visitor", None)
        text = render.page(template, visit=self, url=self.url, visitor=visitor, **context)
        return HTMLResponse(text, status_code)

    def redirect(self, path: str, **query: object) -> Response:
        return RedirectResponse(self.url(path, **query), 303)


def json_response(value: object, status_code: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status_code, media_type="application/json")
