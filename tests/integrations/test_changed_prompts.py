"""Which differences between two attempts make a run another one, and which do not."""

from datetime import datetime

import pytest

import andon
from tests.integrations.agents import (
    FRAMEWORKS,
    MODEL,
    http_client,
    langchain_model,
    openai_client,
    pydantic_model,
)

frameworks = pytest.mark.parametrize("framework", FRAMEWORKS)
sub_agents = pytest.mark.parametrize("durable", [False, True], ids=["inherits", "durable"])


def attempt():
    return andon.current_job().attempt


async def chat(office, framework, prompt, instructions="Help.", history=(), tools=4, **options):
    """One run, with the first few of the office's tools. Returns the history for the next."""
    import agents
    from langchain.agents import create_agent
    from pydantic_ai import Agent

    from andon.integrations.langchain import GuardMiddleware
    from andon.integrations.openai_agents import GuardedRunner
    from andon.integrations.pydantic_ai import GuardCapability

    app, url, tools = office.app, office.vendor.url, office.tools()[:tools]
    options, said = {"durable": True, **options}, [*history, {"role": "user", "content": prompt}]
    async with http_client() as http:
        if framework == "langchain":
            model, guard = langchain_model(url, http), GuardMiddleware(app, **options)
            agent = create_agent(model, tools, system_prompt=instructions, middleware=[guard])
            return (await agent.ainvoke({"messages": said}))["messages"]
        if framework == "pydantic_ai":
            model, guard = pydantic_model(url, http), GuardCapability(app, **options)
            agent = Agent(model, tools=tools, instructions=instructions, capabilities=[guard])
            return (await agent.run(prompt, message_history=history)).all_messages()
        tools = [agents.function_tool(each) for each in tools]
        agent = agents.Agent("Aria", instructions=instructions, model=MODEL, tools=tools)
        provider = agents.OpenAIProvider(openai_client=openai_client(url, http))
        config = agents.RunConfig(model_provider=provider)
        result = await GuardedRunner(app, **options).run(agent, said, run_config=config)
        return result.to_input_list()


def replayed(office, work, in_a_tool_of=None, **options):
    """A job that has done `work`, waited, and done it again."""

    async def then_wait(_=None):
        await work()
        await andon.current_job().aapprove("publish")

    office.does["ask"] = then_wait
    run = in_a_tool_of and office.agent(in_a_tool_of, durable=True, **options)
    job = office.start((lambda: run("ask")) if run else then_wait)
    office.approve(job)
    return job


@frameworks
@pytest.mark.parametrize(
    ("before", "after"), [("ab", "b"), ("ab", "ac"), ("a", "bc")], ids=["less", "other", "more"]
)
def test_runs_that_only_their_instructions_tell_apart_fail_if_those_change(
    office, framework, before, after
):
    async def work():
        for customer in before if attempt() == 1 else after:
            await chat(office, framework, "email", f"The customer is {customer}.")

    job = replayed(office, work)
    assert (job.state, len(office.started)) == ("failed", len(before))
    assert "asked something else" in job.error


@frameworks
def test_runs_that_their_prompts_tell_apart_go_on_with_new_instructions(office, framework):
    async def work():
        for prompt in ("lookup", "email", "lookup"):
            await chat(office, framework, prompt, f"Release {attempt()}")

    job = replayed(office, work)
    assert (job.state, len(office.started), len(office.turns)) == ("done", 3, 6)


@frameworks
@sub_agents
def test_a_sub_agent_goes_on_if_a_tools_result_in_its_history_reads_differently(
    office, framework, durable
):
    async def work():
        options = {"durable": durable, "rerun": ["lookup"]}
        history = await chat(office, framework, "lookup", **options)
        await chat(office, framework, "lookup; email", history=history, **options)

    # So does a replayed set, in a process with another hash seed.
    office.does["lookup"] = lambda _: f"read in attempt {attempt()}"
    job = replayed(office, work, framework, rerun=["lookup"])
    assert (job.state, office.started.count("email"), len(office.turns)) == ("done", 1, 6)


@frameworks
@sub_agents
def test_a_sub_agent_goes_on_after_it_is_given_another_tool(office, framework, durable):
    def work():
        return chat(office, framework, "email", tools=1 + attempt(), durable=durable)

    job = replayed(office, work, framework)
    assert (job.state, office.started.count("email"), len(office.turns)) == ("done", 1, 4)


@pytest.mark.parametrize("where", ["job", "tool", "tool with no adapter", "checkpointer"])
def test_the_ids_that_langchain_gives_blocks_of_content_are_no_change(office, where):
    from langchain_core.messages import HumanMessage
    from langchain_core.messages.content import create_text_block
    from langgraph.checkpoint.memory import InMemorySaver

    options = {
        "job": {"durable": True},
        "tool": {},
        "tool with no adapter": {"guard": False},
        "checkpointer": {"durable": True, "checkpointer": InMemorySaver()},
    }
    run = office.agent("langchain", **options[where])

    async def work():
        for prompt in ("email", "lookup"):
            await run(HumanMessage(content_blocks=[create_text_block(prompt)]), thread=prompt)

    job = replayed(office, work, "langchain" if "tool" in where else None)
    assert job.state == "done", job.error
    assert [name for name in office.started if name != "ask"] == ["email", "lookup"]
    assert len(office.turns) == (6 if "tool" in where else 4)


@pytest.mark.parametrize("in_a_tool_of", [None, "pydantic_ai"])
def test_runs_that_only_an_hour_tells_apart_keep_their_own_replies(office, in_a_tool_of):
    run, answers = office.agent("pydantic_ai", durable=not in_a_tool_of), set()

    async def work():
        for hour in (3, 4) if attempt() == 1 else (5, 4):
            answers.add((hour, await run(f"Is {hour} o'clock free:")))

    job = replayed(office, work, in_a_tool_of)
    assert job.state == ("done" if in_a_tool_of else "failed")
    assert len(answers) == len({answer for _, answer in answers})


def test_the_time_in_its_input_makes_no_new_run_of_one_with_a_checkpointer(office):
    from langgraph.checkpoint.memory import InMemorySaver

    run = office.agent("langchain", durable=True, checkpointer=InMemorySaver())
    job = replayed(office, lambda: run(f"It is {datetime.now()}: email"))
    assert (job.state, office.started, office.turns) == ("done", ["email"], [0, 1])


def test_a_guardrail_that_is_given_the_same_prompt_is_no_second_run(office):
    import agents

    async def check(context, agent, input):
        async with http_client() as http:
            provider = agents.OpenAIProvider(openai_client=openai_client(office.vendor.url, http))
            config = agents.RunConfig(model_provider=provider)
            await agents.Runner.run(agents.Agent("Judge", model=MODEL), input, run_config=config)
        return agents.GuardrailFunctionOutput(None, tripwire_triggered=False)

    def team(agent):
        return agent.clone(
            instructions=lambda _, __: f"Release {attempt()}",
            input_guardrails=[agents.InputGuardrail(check, run_in_parallel=False)],
        )

    run = office.agent("openai_agents", durable=True, team=team)
    job = replayed(office, lambda: run("hello:"))
    assert (job.state, len(office.turns)) == ("done", 2)
