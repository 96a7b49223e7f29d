import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import andon
from andon.stop.guard import TurnedAway
from tests.integrations import agents
from tests.integrations.frameworks import functions, pydantic_ai, pydantic_model
from tests.integrations.scene import AGENT, HANG, stopped


@pytest.fixture
def sdk():
    return pytest.importorskip("pydantic_ai")


@pytest.mark.parametrize("order", ["before", "after"])
def test_a_capability_that_retries_starts_no_attempt_after_a_stop(sdk, scene, order):
    class Retry(sdk.capabilities.AbstractCapability):
        async def on_model_request_error(self, ctx, *, request_context, error):
            raise sdk.exceptions.RetryModelRequest

        async def wrap_tool_execute(self, ctx, *, call, tool_def, args, handler):
            try:
                return await handler(args)
            except Exception:
                return await handler(args)

    def fail():
        scene.stop_and_resume()
        raise ConnectionError

    run = pydantic_ai(scene, "async", **{order: [Retry()]})
    for started in (["model 1"], ["model 1", "lookup"]):
        scene.started, scene.at = [], {started[-1]: fail}
        with pytest.raises(andon.Stopped):
            run()
        assert scene.started == started


@pytest.mark.parametrize("how", ["capability", "model"])
def test_a_fallback_model_carries_its_own_scope(sdk, scene, how):
    from pydantic_ai.models.fallback import FallbackModel

    def fail():
        raise sdk.ModelAPIError("small", "overloaded")

    spare = pydantic_model(scene, "spare")
    if how == "model":
        run = pydantic_ai(scene, "async", FallbackModel(pydantic_model(scene), spare))
    else:
        run = pydantic_ai(scene, "async", after=[sdk.capabilities.ModelFallback(spare)])
    scene.at["model 1"] = fail
    scene.stop("model:spare")
    with pytest.raises(TurnedAway, match="model:spare"):
        run()
    assert "model 2" not in scene.started


def test_a_sub_agent_ends_with_its_parent(sdk, scene):
    helper = pydantic_ai(scene, "async").agent

    async def ask(text: str) -> str:
        scene.turns = [["email"]]
        return (await helper.run(text)).output

    run = pydantic_ai(scene, "async", tools=[ask])
    scene.turns = [["ask"]]
    scene.at["email"] = lambda: scene.stop_and_resume("tool:ask")
    with pytest.raises(andon.Stopped, match="tool:ask"):
        run()
    assert scene.started == ["model 1", "model 2", "email"]


def test_the_receipt_waits_for_a_blocking_tool_that_has_a_timeout(sdk, scene):
    tools = [sdk.Tool(each, timeout=60) for each in functions(scene, sync=True)]
    scene.at["lookup"] = HANG
    run = scene.background(pydantic_ai(scene, "async", tools=tools))
    scene.until_started("lookup")
    scene.assert_sealed(scene.stop())
    scene.released.set()
    stopped(run)


def test_a_real_models_stalled_stream_is_hung_up_on(sdk, scene, vendor):
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    vendor.stall = "stream"
    model = OpenAIChatModel("small", provider=OpenAIProvider(base_url=vendor.url, api_key="none"))
    run = scene.background(pydantic_ai(scene, "stream", model))
    assert vendor.stalled.wait(20)
    scene.until_quiet(scene.stop("model:small"))
    stopped(run)
    assert vendor.hung_up.wait(20)


def test_an_output_function_does_not_run_after_a_stop(sdk, scene):
    from pydantic_ai.models.test import TestModel

    from andon.integrations.pydantic_ai import GuardCapability

    class Interfere(sdk.capabilities.AbstractCapability):
        async def after_output_validate(self, ctx, *, output_context, output):
            scene.stop_and_resume()
            return output

    (email,) = functions(scene, sync=False, names=["email"])
    capabilities = [Interfere(), GuardCapability(scene.app, AGENT)]
    with pytest.raises(andon.Stopped):
        asyncio.run(sdk.Agent(TestModel(), output_type=email, capabilities=capabilities).run("?"))
    assert not scene.started


@pytest.mark.parametrize("how", ["tool_timeout", "timed out", "executor", "output function"])
def test_the_receipt_waits_for_whatever_is_on_a_thread(sdk, scene, how):
    from pydantic_ai.models.test import TestModel

    from andon.integrations.pydantic_ai import GuardCapability

    (email,) = functions(scene, sync=True, names=["email"])
    options = {"output_type": email} if how == "output function" else {"tools": [email]}
    options["tool_timeout"] = {"tool_timeout": 60, "timed out": 0.05}.get(how)
    agent = sdk.Agent(TestModel(), capabilities=[GuardCapability(scene.app, AGENT)], **options)

    async def main():
        with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
            if how == "executor":
                stack.enter_context(sdk.Agent.using_thread_executor(pool))
            stack.callback(over.set)
            await agent.run("?")

    scene.at["email"], over = HANG, threading.Event()
    run = scene.background(lambda: asyncio.run(main()))
    scene.until_started("email")
    if how == "timed out":
        assert over.wait(20)
    epoch = scene.stop()
    scene.assert_sealed(epoch)
    scene.released.set()
    scene.until_quiet(epoch)
    run.exception(20)


def test_an_output_function_is_a_tool_under_both_of_its_names(sdk, office):
    from andon.integrations.pydantic_ai import GuardCapability

    output = sdk.ToolOutput(office.tools()[2], name="finish")
    agent = sdk.Agent(output_type=output, capabilities=[GuardCapability(office.app, durable=True)])

    async def handler():
        async with agents.http_client() as http:
            result = await agent.run("finish", model=agents.pydantic_model(office.vendor.url, http))
        await andon.current_job().aapprove("publish")
        return result.output

    epochs = {
        name: office.app.stop(name, timeout=0).epoch for name in ("tool:finish", "tool:refund")
    }
    job = office.start(handler)
    for scope, epoch in epochs.items():
        assert (job.state, office.started) == ("waiting", [])
        office.app.resume(scope, epoch)
        office.go_on()
    office.approve(job)
    assert (job.result(0), office.started, office.turns) == ("refund done", ["refund"], [0])


def test_the_agent_inside_another_capability_is_stopped_and_replayed(sdk, office):
    from pydantic_ai.capabilities import FileUnderstanding
    from pydantic_ai.models.test import TestModel

    from andon.integrations.pydantic_ai import GuardCapability

    async def handler():
        async with agents.http_client() as http:
            eyes = agents.pydantic_model(office.vendor.url, http)
            capabilities = [GuardCapability(office.app, durable=True), FileUnderstanding(eyes)]
            blind = TestModel(profile={"supports_image_input": False})
            images = [sdk.BinaryContent(data, media_type="image/png") for data in (b"1", b"2")]
            await sdk.Agent(blind, capabilities=capabilities).run(["?", *images])
        await andon.current_job().aapprove("publish")
        # Outside the guarded run, nothing is inherited.
        await sdk.Agent(TestModel(model_name=agents.MODEL)).run("?")

    office.vendor.script = lambda asked: "{wording}"
    epoch = office.app.stop(f"model:{agents.MODEL}", timeout=0).epoch
    job = office.start(handler)
    assert (job.state, office.turns) == ("waiting", [])
    office.app.resume(f"model:{agents.MODEL}", epoch)
    office.go_on()
    office.approve(job)
    assert (job.state, office.turns, len(job.calls)) == ("done", [0, 0], 3)


def test_run_stream_is_replayed_and_its_reader_may_wait(sdk, office):
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    from andon.integrations.pydantic_ai import GuardCapability

    guard, texts = GuardCapability(office.app, durable=True), []

    async def handler():
        async with agents.http_client() as http:
            provider = AnthropicProvider(base_url=office.vendor.url, api_key="k", http_client=http)
            model = AnthropicModel("claude-haiku-4-5", provider=provider)
            agent = sdk.Agent(model, tools=office.tools(), capabilities=[guard])
            async with agent.run_stream("email") as result:
                texts.append("".join([text async for text in result.stream_text(delta=True)]))
                await andon.current_job().aapprove("publish")

    job = office.start(handler)
    office.approve(job)
    assert (job.state, office.turns, office.started) == ("done", [0, 1], ["email"])
    assert texts == [office.vendor.bill[-1].answer.text] * 2
    assert job.usage.usd == office.vendor.usd


def test_a_tool_that_has_deferred_its_call_does_not_hand_it_on_again(sdk, office):
    from andon.integrations.pydantic_ai import GuardCapability

    def defer(_):
        raise sdk.CallDeferred({"ticket": len(office.started)})

    guard, output = GuardCapability(office.app, durable=True), [str, sdk.DeferredToolRequests]
    agent = sdk.Agent(tools=office.tools(), output_type=output, capabilities=[guard])

    async def handler():
        async with agents.http_client() as http:
            result = await agent.run("email", model=agents.pydantic_model(office.vendor.url, http))
        await andon.current_job().aapprove("go on")
        return list(result.output.metadata.values())

    office.does["email"] = defer
    office.approve(job := office.start(handler))
    assert (job.result(0), office.started) == ([{"ticket": 1}], ["email"])
