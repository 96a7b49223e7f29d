"""The list of schedules."""

from starlette.responses import Response

from andon.db.functions import storable
from andon.queue import schedules
from andon.web.site import Visit

PAGE = 50


async def show(visit: Visit) -> Response:
    after = (storable(visit["after"]), bool(visit["in_code"]))
    op = schedules.read_page(visit["task"] or None, visit["scope"] or None, after, PAGE + 1)
    found = await visit.site.jobs(op)
    return visit.page("schedules.html", schedules=found[:PAGE], more=len(found) > PAGE)
