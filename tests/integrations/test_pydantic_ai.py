import asyncio

import pytest

import andon
from andon.stop.guard import TurnedAway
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
