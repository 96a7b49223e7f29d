"""The `openai` and `anthropic` clients, blocking and async, against a loopback server."""

import asyncio
import importlib
import inspect

import pytest

import andon
from andon.stop.guard import TurnedAway
from tests.integrations.scene import AGENT, stopped
from tests.support import until


class Client:
    """One blocking face for all four clients. An async one has a loop on another thread."""

    def __init__(self, scene, vendor, package, kind, **options):
        self.package = package
        self.plain = getattr(importlib.import_module(package), kind)(
            base_url=vendor.url, api_key="none"
        )
        guarded = importlib.import_module(f"andon.integrations.{package}").guarded
        self.guarded = guarded(scene.app, self.plain, AGENT, **options)
        self.loop = asyncio.new_event_loop()
        self.running = scene.background(self.loop.run_forever)

    def wait(self, result):
        if not inspect.isawaitable(result):
            return result

        async def awaited():
            return await result

        return asyncio.run_coroutine_threadsafe(awaited(), self.loop).result(20)

    def create(self, client=None, model="Small", **options):
        client = client or self.guarded
        endpoint = client.chat.completions if self.package == "openai" else client.messages
        messages = [{"role": "user", "content": "Help."}]
        return self.wait(endpoint.create(model=model, messages=messages, max_tokens=9, **options))

    def ask(self, **options):
        reply = self.create(**options)
        return (
            reply.choices[0].message.content if self.package == "openai" else reply.content[0].text
        )

    def words(self):
        stream = self.create(stream=True)
        step = anext if hasattr(stream, "__anext__") else next
        while event := self.wait(step(stream, None)):
            if self.package == "openai":
                yield event.choices[0].delta.content
            elif event.type == "content_block_delta":
                yield event.delta.text

    def close(self):
        self.wait(self.guarded.close())
        self.wait(self.loop.shutdown_asyncgens())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.running.result(20)
        self.loop.close()


KINDS = [
    ("openai", "OpenAI"),
    ("openai", "AsyncOpenAI"),
    ("anthropic", "Anthropic"),
    ("anthropic", "AsyncAnthropic"),
]


@pytest.fixture(params=KINDS, ids=[kind for _, kind in KINDS])
def client(request, scene, vendor):
    client = Client(scene, vendor, *request.param)
    yield client
    client.close()


def test_only_the_stopped_model_is_refused_and_only_on_the_guarded_client(client, scene, vendor):
    assert client.ask() == "".join(client.words()) == "answer"
    epoch = scene.stop("model:small")
    scene.until_quiet(epoch)
    for each in (client.guarded, client.guarded.with_options(timeout=5)):
        with pytest.raises(TurnedAway):
            client.ask(client=each)
    assert len(vendor.requests) == 2
    assert client.ask(model="large") == client.ask(client=client.plain) == "answer"
    scene.app.resume("model:small", epoch)
    assert client.ask() == "answer"


@pytest.mark.parametrize("status", [200, 500])
def test_a_request_that_a_stop_came_in_is_neither_answered_nor_retried(
    client, scene, vendor, status
):
    vendor.on_request = lambda: scene.stop_and_resume() or status
    with pytest.raises(andon.Stopped):
        client.ask()
    assert len(vendor.requests) == 1


def test_a_loop_in_a_guard_does_not_go_on_after_a_resume(client, scene, vendor):
    with scene.app.guard(AGENT):
        client.ask()
        scene.stop_and_resume()
        with pytest.raises(andon.Stopped):
            client.ask()
    assert len(vendor.requests) == 1


def test_a_stalled_stream_ends_at_the_stop(client, scene, vendor):
    vendor.stall, seen = "stream", []
    reading = scene.background(lambda: seen.extend(client.words()))
    until(lambda: seen == ["an", "sw"])
    scene.until_quiet(scene.stop())
    stopped(reading)
    assert vendor.hung_up.wait(20)


def test_a_stream_that_is_not_being_read_is_cut_and_gives_nothing_more(client, scene, vendor):
    vendor.stall, words = "stream", client.words()
    assert next(words) == "an"
    assert andon.current_permit() is None
    scene.until_quiet(scene.stop())
    assert vendor.hung_up.wait(20)
    with pytest.raises(andon.Stopped):
        next(words)


def test_a_request_without_a_reply_is_cancelled_or_holds_the_receipt(client, scene, vendor):
    vendor.stall = "headers"
    asking = scene.background(client.ask)
    assert vendor.stalled.wait(20)
    epoch = scene.stop()
    if type(client.plain).__name__.startswith("Async"):
        assert vendor.hung_up.wait(20)
    else:
        scene.assert_sealed(epoch)
        vendor.released.set()
    stopped(asking)
    scene.until_quiet(epoch)


@pytest.mark.parametrize("kind", KINDS[1:3], ids=str)
def test_a_lost_database_pauses_a_stream(linked_scene, link, vendor, kind):
    scene, client = linked_scene, Client(linked_scene, vendor, *kind)
    words = client.words()
    assert next(words) == "an"
    link.cut()
    until(lambda: not scene.app.host.gate.granted)
    rest = scene.background(lambda: "".join(words))
    with pytest.raises(TimeoutError):
        rest.exception(0.1)
    link.heal()
    assert rest.result(20) == "swer"
    client.close()


def test_an_upload_and_a_bare_http_client_carry_their_model_too(scene, vendor):
    import openai

    from andon.integrations.openai import guarded

    http_client = guarded(scene.app, openai.DefaultHttpxClient())
    scene.stop("model:ears")
    with (
        openai.OpenAI(base_url=vendor.url, api_key="none", http_client=http_client) as client,
        pytest.raises(TurnedAway),
    ):
        client.audio.transcriptions.create(model="ears", file=b"sound")
    assert not vendor.requests


def test_what_cannot_be_guarded_is_refused(scene):
    from andon.integrations.anthropic import guarded

    with pytest.raises(andon.UsageError, match=r"cannot guard a builtins\.str"):
        guarded(scene.app, AGENT)
    with pytest.raises(andon.UsageError, match=r"first argument is your andon\.App"):
        guarded(AGENT, scene.app)
