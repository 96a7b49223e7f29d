"""Every address of the board, and who may use it."""

from starlette.convertors import Convertor, register_url_convertor
from starlette.responses import Response
from starlette.routing import Route, Router

from andon.app import App
from andon.errors import NotFound
from andon.web import (
    access,
    approvals,
    budgets,
    job_lists,
    jobs,
    limits,
    overview,
    runs,
    schedules,
    spend,
    stops,
)
from andon.web.access import Handler, Need
from andon.web.site import Site, Visit


class BigintConvertor(Convertor[int]):
    """A number that fits a bigint."""

    regex = "[0-9]{1,18}"

    def convert(self, value: str) -> int:
        return int(value)

    def to_string(self, value: int) -> str:
        return str(value)


register_url_convertor("andon_id", BigintConvertor())


async def _missing(visit: Visit) -> Response:
    raise NotFound("there is no such page.")


ROUTES: list[tuple[str, str, Need, Handler]] = [
    ("GET", "/", "token", overview.show),
    ("POST", "/executors/dismiss", "operate", overview.dismiss),
    ("GET", "/log", "view", stops.log),
    ("GET", "/stop", "token", stops.choose),
    ("POST", "/stop", "stop", stops.stop),
    ("GET", "/stops/{epoch:andon_id}", "token", stops.receipt),
    ("GET", "/stops/{epoch:andon_id}/resume", "operate", stops.preview_resume),
    ("POST", "/stops/{epoch:andon_id}/resume", "operate", stops.resume),
    ("GET", "/jobs", "view", job_lists.show),
    ("GET", "/jobs/all", "operate", job_lists.confirm),
    ("POST", "/jobs/all", "operate", job_lists.change),
    ("GET", "/jobs/{job:andon_id}", "view", jobs.show),
    ("POST", "/jobs/{job:andon_id}/retry", "operate", jobs.retry),
    ("POST", "/jobs/{job:andon_id}/cancel", "operate", jobs.cancel),
    ("POST", "/jobs/{job:andon_id}/answer", "operate", approvals.answer),
    ("GET", "/jobs/{job:andon_id}/from", "operate", runs.confirm_rerun),
    ("POST", "/jobs/{job:andon_id}/from", "operate", runs.rerun),
    ("GET", "/runs/{job:andon_id}", "view", runs.show),
    ("GET", "/spend", "view", spend.show),
    ("GET", "/budgets", "view", budgets.show),
    ("GET", "/budgets/set", "operate", budgets.edit),
    ("POST", "/budgets/set", "operate", budgets.save),
    ("GET", "/limits", "view", limits.show),
    ("GET", "/schedules", "view", schedules.show),
    ("GET", "/approvals", "view", approvals.show),
    ("POST", "/api/stop", "stop", stops.api_stop),
    ("GET", "/api/stops/{epoch:andon_id}", "token", stops.api_receipt),
    ("POST", "/sign-in", "nothing", access.sign_in),
    ("POST", "/sign-out", "token", access.sign_out),
    ("GET", "/{rest:path}", "token", _missing),
]


def application(app: App) -> Router:
    control = access.AccessControl(Site(app))
    return Router(
        [
            Route(path, control.endpoint(handler, need, path.startswith("/api/")), methods=[method])
            for method, path, need, handler in ROUTES
        ]
    )
