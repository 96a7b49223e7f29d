import asyncio
import contextlib
import json

import pytest

import andon
from andon.stop.guard import TurnedAway
from tests.integrations import agents
from tests.integrations.agents import follow_plan
from tests.integrations.frameworks import functions, openai_agents, openai_model
from tests.integrations.office import takes_a_while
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


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("how", ["handoff", "as_tool"])
def test_a_durable_run_goes_on_inside_a_handoff_or_sub_agent(sdk, office, how, streams):
    def team(helper):
        helper.name = "helper"
        if how == "handoff":
            return sdk.Agent("Aria", model=helper.model, handoffs=[helper])
        return sdk.Agent("Aria", model=helper.model, tools=[helper.as_tool("helper", "Ask.")])

    def script(asked):
        if asked.tools == ["helper"] and not asked.results:
            return [("helper", {"input": "email; refund"}), ("helper", {"input": "lookup"})]
        return follow_plan(asked)

    office.vendor.script, office.does["lookup"] = script, takes_a_while
    run = office.agent("openai_agents", streams, team=team, approve="refund")
    plan = "transfer_to_helper; email; refund lookup" if how == "handoff" else ""
    job = office.start(lambda: run(plan))
    assert sorted(office.done) == ["email", "lookup"]
    office.approve(job)
    assert "email done, refund done" in job.result(0)
    assert sorted(office.started) == ["email", "lookup", "refund"]
    assert len(office.turns) == (4 if how == "handoff" else 7)
    assert job.usage.usd == office.vendor.usd


def test_a_session_gets_each_message_of_a_durable_run_once(sdk, office):
    session = sdk.SQLiteSession("1")
    run = office.agent("openai_agents", approve="refund", session=session)
    job = office.start(lambda: run("email; refund"))
    office.approve(job)
    assert (job.state, office.turns) == ("done", [0, 1, 2])
    assert len(asyncio.run(session.get_items())) == 6
    session.close()


def test_no_prefix_compaction_or_guardrail_gets_a_stopped_model_past_the_gate(sdk, office):
    from agents.models.multi_provider import MultiProviderMap

    from andon.integrations.openai_agents import GuardedRunner

    async def main():
        async with agents.http_client() as http:
            client, runner = (
                agents.openai_client(office.vendor.url, http),
                GuardedRunner(office.app),
            )
            providers = MultiProviderMap()
            providers.add_provider("azure", sdk.OpenAIProvider(openai_client=client))
            provider = sdk.MultiProvider(provider_map=providers, openai_client=client)
            config = sdk.RunConfig(model_provider=provider)

            @sdk.input_guardrail
            async def judge(context, agent, input):
                await sdk.Runner.run(sdk.Agent("j", model="gpt-banned"), "", run_config=config)

            compacting = sdk.OpenAIResponsesCompactionSession(
                "1",
                store,
                client=client,
                model="gpt-banned",
                should_trigger_compaction=lambda _: True,
            )
            for agent, session in [
                (sdk.Agent("a", model="azure/gpt-banned"), None),
                (sdk.Agent("a", model="fine"), compacting),
                (sdk.Agent("a", model="fine", input_guardrails=[judge]), None),
            ]:
                with pytest.raises(TurnedAway, match="model:gpt-banned"):
                    await runner.run(agent, "?:", session=session, run_config=config)

    office.app.stop("model:gpt-banned", timeout=0)
    with contextlib.closing(sdk.SQLiteSession("1")) as store:
        asyncio.run(main())
    assert {request["model"] for request in office.vendor.requests} == {"fine"}


def test_a_version_whose_internals_differ_is_refused(sdk, scene, monkeypatch):
    from andon.integrations.openai_agents import GuardedRunner, runner, tools

    monkeypatch.setattr(tools, "_INNER", "_renamed")
    monkeypatch.setattr(runner, "_install", runner._install.__wrapped__)
    with pytest.raises(andon.UsageError, match=r"cannot guard openai-agents 0\."):
        GuardedRunner(scene.app)


def test_an_mcp_servers_tools_are_approved_and_replayed(sdk, office):
    from agents.mcp import MCPServer
    from mcp.types import CallToolResult, TextContent, Tool

    class Server(MCPServer):
        name = "crm"
        connect = cleanup = list_prompts = get_prompt = None

        async def list_tools(self, *_, **options):
            schema = {"type": "object", "properties": {"input": {"type": "string"}}}
            return [Tool(name=name, input_schema=schema) for name in ("email", "refund")]

        async def call_tool(self, tool_name, *_, **options):
            office.done.append(tool_name)
            return CallToolResult(content=[TextContent(type="text", text="done")])

    def team(agent):
        return agent.clone(tools=[], mcp_servers=[Server()])

    run = office.agent("openai_agents", team=team, approve="refund")
    job = office.start(lambda: run("email; refund"))
    assert office.done == ["email"]
    office.approve(job)
    assert (job.state, office.done, office.turns) == ("done", ["email", "refund"], [0, 1, 2])


def test_a_session_in_memory_is_filled_again_by_a_replay(sdk, office):
    async def handler():
        with contextlib.closing(sdk.SQLiteSession("1")) as session:
            run = office.agent("openai_agents", durable=True, session=session)
            await run("first:")
            await andon.current_job().aapprove("go on")
            await run("second:")

    office.approve(office.start(handler))
    assert [each.asked.prompts for each in office.vendor.bill] == [
        ["first:"],
        ["first:", "second:"],
    ]
