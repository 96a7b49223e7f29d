import pytest

import andon
from tests.integrations.agents import follow_plan
from tests.integrations.office import Office
from tests.integrations.scene import Scene
from tests.support.vendor import Vendor


@pytest.fixture
def scene(url):
    scene = Scene(andon.App(url), url)
    yield scene
    scene.close()


@pytest.fixture
def linked_scene(url, link):
    """Its app has a short lease, and reaches the database through `link`."""
    scene = Scene(andon.App(link.url(url), lease=1), url)
    yield scene
    link.heal()
    scene.close()


@pytest.fixture
def vendor(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Vendor(lambda asked: "answer") as vendor:
        yield vendor


@pytest.fixture
def office(url, vendor):
    vendor.script = follow_plan
    office = Office(url, vendor)
    yield office
    office.close()


@pytest.fixture
def tools_start_together():
    """LangChain passes each tool call through a thread, so one can begin long after its sibling.

    A tool that has not begun when its job parks is left to the next attempt.
    """
    import langsmith

    async def on_the_loop(default, context, function, /, *args, **kwargs):
        return context.run(function, *args, **kwargs)

    langsmith.set_runtime_overrides(aio_to_thread=on_the_loop)
    yield
    langsmith.set_runtime_overrides()
