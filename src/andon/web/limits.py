"""The list of limits."""

from starlette.responses import Response

from andon.db.names import fold
from andon.queue import limits
from andon.web.site import Visit

MOST_LIMITS = 200


async def show(visit: Visit) -> Response:
    wanted = fold(visit["scope"])
    found = [each for each in await visit.site.jobs(limits.limits()) if wanted in each.scope]
    return visit.page("limits.html", limits=found[:MOST_LIMITS], more=len(found[MOST_LIMITS:]))
