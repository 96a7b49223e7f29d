"""Every address of the board, and who may use it."""

from starlette.convertors import Convertor, register_url_convertor
from starlette.responses import Response
from starlette.routing import Route, Router

from andon.app import App
from andon.errors import NotFound
from andon.web import access, jobs, overview, stops
from andon.web.access import Handler, Need
from andon.web.site import Site, Visit


class Id(Convertor[int]):
    """A number that fits a bigint."""

    regex = "[0-9]{1,18}"

    def convert(self, value: str) -> int:
        return int(value)

    def to_string(self, value: int) -> str:
        return str(value)


register_url_convertor("andon_id", Id())


async def _missing(visit: Visit) -> Response:
    raise NotFound("there is no such page.")


ROUTES: list[tuple[str, str, Need, Handler]] = [
    ("GET", "/", "token", overview.show),
    ("GET", "/log", "view", stops.log),
    ("GET", "/stop", "token", stops.choose),
    ("POST", "/stop", "stop", stops.stop),
    ("GET", "/stops/{epoch:andon_id}", "token", stops.receipt),
    ("GET", "/stops/{epoch:andon_id}/resume", "operate", stops.preview_resume),
    ("POST", "/stops/{epoch:andon_id}/resume", "operate", stops.resume),
    ("GET", "/jobs", "view", jobs.listing),
    ("GET", "/jobs/{job:andon_id}", "view", jobs.show),
    ("POST", "/jobs/{job:andon_id}/retry", "operate", jobs.retry),
    ("POST", "/jobs/{job:andon_id}/cancel", "operate", jobs.cancel),
    ("POST", "/jobs/{job:andon_id}/answer", "operate", jobs.answer),
    ("GET", "/approvals", "view", jobs.approvals),
    ("POST", "/api/stop", "stop", stops.api_stop),
    ("GET", "/api/stops/{epoch:andon_id}", "token", stops.api_receipt),
    ("POST", "/sign-in", "nothing", access.sign_in),
    ("POST", "/sign-out", "token", access.sign_out),
    ("GET", "/{rest:path}", "token", _missing),
]


def application(app: App) -> Router:
    door = access.Door(Site(app))
    return Router(
        [
            Route(path, door.endpoint(handler, need, path.startswith("/api/")), methods=[method])
            for method, path, need, handler in ROUTES
        ]
    )
