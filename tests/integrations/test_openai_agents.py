import asyncio
import json

import pytest

import andon
from andon.stop.guard import TurnedAway
from tests.integrations.frameworks import functions, openai_agents, openai_model
from tests.integrations.scene import AGENT, HANG, stopped

modes = pytest.mark.parametrize("mode", ["async", "stream"])


@pytest.fixture
def sdk():
    return pytest.importorskip("agents")


def team(sdk, scene, how):
    """Aria passes the work to a helper, who sends an email."""
    tools = [sdk.function_tool(each) for each in functions(scene, sync=False)]
    sends_at = 1 if how == "handoff" else 0
    model = openai_model(scene, "helper", lambda results: ["email"] * (results == sends_at))
    helper = sdk.Agent(name="helper", model=model, tools=tools)
    if how == "handoff":
        scene.turns = [["transfer_to_helper"]]
        return sdk.Agent(name="Aria", model=openai_model(scene), handoffs=[sdk.handoff(helper)])
    scene.turns = [["ask"]]
    return sdk.Agent(name="Aria", model=openai_model(scene), tools=[helper.as_tool("ask", "Ask.")])


@modes
@pytest.mark.parametrize("how", ["handoff", "as_tool"])
def test_sub_agents_pass_the_gate(sdk, scene, mode, how):
    run = openai_agents(scene, mode, team(sdk, scene, how))
    assert run() == "answer"
    assert ("email", "finished") in scene.outcomes()

    scene.started, scene.at = [], {"email": scene.stop_and_resume}
    with pytest.raises(andon.Stopped):
        run()
    assert scene.started == ["model 1", "model 2", "email"]

    for scope, started in [("tool:email", 2), ("model:helper", 1)]:
        scene.started.clear()
        scene.stop(scope)
        with pytest.raises(TurnedAway, match=scope):
            run()
        assert scene.started == ["model 1", "model 2"][:started]


@modes
def test_the_sdk_does_not_retry_a_model_after_a_stop(sdk, scene, mode):
    def fail():
        scene.stop_and_resume()
        raise ConnectionError

    scene.at["model 1"] = fail
    retry = sdk.ModelRetrySettings(
        max_retries=3, backoff={"initial_delay": 0, "jitter": False}, policy=lambda _: True
    )
    settings = sdk.ModelSettings(retry=retry)
    agent = sdk.Agent(name="Aria", model=openai_model(scene), model_settings=settings)
    with pytest.raises(andon.Stopped):
        openai_agents(scene, mode, agent)()
    assert scene.started == ["model 1"]


def test_a_tool_made_by_hand_passes_the_gate(sdk, scene):
    async def invoke(context, arguments):
        return await scene.aplay(context.tool_name)

    schema = {"type": "object", "properties": {}}
    tools = [sdk.FunctionTool(name, "A tool.", schema, invoke) for name in ("lookup", "email")]
    scene.at["email"] = HANG
    agent = sdk.Agent(name="Aria", model=openai_model(scene), tools=tools)
    run = scene.background(openai_agents(scene, "async", agent))
    scene.until_started("email")
    scene.until_quiet(scene.stop("tool:email"))
    stopped(run)
    assert scene.outcomes() == [("lookup", "finished"), ("email", "interrupted")]


def test_an_agent_keeps_its_hooks_and_is_unguarded_under_the_plain_runner(sdk, scene):
    class Hooks(sdk.AgentHooks):
        seen = ()

        async def on_tool_end(self, context, agent, tool, result):
            self.seen += (tool.name,)

    tools = [sdk.function_tool(each) for each in functions(scene, sync=False)]
    agent = sdk.Agent(name="Aria", model=openai_model(scene), tools=tools, hooks=Hooks())
    scene.at["lookup"] = lambda: json.loads("")
    openai_agents(scene, "async", agent)()
    scene.stop("all")
    assert asyncio.run(sdk.Runner.run(agent, "Help.")).final_output == "answer"
    assert agent.hooks.seen == ("lookup", "email") * 2
    assert scene.outcomes() == [("lookup", "failed"), ("email", "finished")]


def test_a_streamed_run_that_nobody_reads_is_stopped(sdk, scene):
    from andon.integrations.openai_agents import GuardedRunner

    async def main():
        agent = sdk.Agent(name="Aria", model=openai_model(scene))
        result = GuardedRunner(scene.app, AGENT).run_streamed(agent, "Help.")
        await asyncio.to_thread(scene.until_started, "model 1")
        assert (await scene.app.astop(AGENT)).state == "quiet"
        assert result.run_loop_task.done()
        with pytest.raises(andon.Stopped):
            await anext(result.stream_events())

    scene.at["model 1"] = HANG
    asyncio.run(main())


def test_a_real_models_stalled_stream_is_hung_up_on(sdk, scene, vendor):
    import openai

    vendor.stall = "stream"
    client = openai.AsyncOpenAI(base_url=vendor.url, api_key="none")
    agent = sdk.Agent(name="Aria", model=sdk.OpenAIChatCompletionsModel("small", client))
    run = scene.background(openai_agents(scene, "stream", agent))
    assert vendor.stalled.wait(20)
    scene.until_quiet(scene.stop("model:small"))
    stopped(run)
    assert vendor.hung_up.wait(20)
