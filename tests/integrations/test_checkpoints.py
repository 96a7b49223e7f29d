"""LangGraph's own ways to go on with a run, together with Andon's."""

import asyncio

import pytest

import andon
from tests.integrations.agents import answer_in, langchain_model
from tests.integrations.office import asks, takes_a_while


@pytest.fixture
def saver():
    from langgraph.checkpoint.memory import InMemorySaver

    return InMemorySaver()


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.usefixtures("tools_start_together")
def test_one_approval_pays_one_refund_and_its_sibling_runs_once(office, saver, durable):
    charge = office.vendor.charge

    def with_the_same_calls(asked):
        made = charge(asked)
        made.answer.calls = [(name, name, {"input": ""}) for _, name, _ in made.answer.calls]
        return made

    office.vendor.charge = with_the_same_calls
    office.does = {"refund": asks, "email": takes_a_while}
    run = office.agent("langchain", checkpointer=saver, durable=durable)
    job = office.start(lambda: run("refund email; refund; refund"))
    for paid in range(3):
        assert office.done == ["email", *["refund"] * paid]
        office.approve(job)
    assert (job.state, office.started.count("email"), office.turns) == ("done", 1, [0, 2, 3, 4])


@pytest.mark.parametrize("how", ["resumed", "given its input again", "lost"])
def test_a_durable_run_repeats_nothing_whatever_became_of_its_checkpoint(office, saver, how):
    run = office.agent("langchain", checkpointer=saver, approve="refund")
    run.resumes = how == "resumed"

    async def handler():
        if how == "lost":
            saver.delete_thread("1")
        answer = await run("email; refund; lookup")
        await andon.current_job().aapprove("publish")
        return answer

    job = office.start(handler)
    office.approve(job)
    office.approve(job)
    assert answer_in(job.result(0)) == "email done, refund done, lookup done"
    assert (office.started, office.turns) == (["email", "refund", "lookup"], [0, 1, 2, 3])
    assert len(office.vendor.bill[-1].asked.prompts) == 1


def test_a_run_after_one_that_the_handler_skips_gets_none_of_its_replies(office, saver):
    run = office.agent("langchain", checkpointer=saver, durable=True)

    async def handler():
        job = andon.current_job()
        if job.attempt == 1:
            await run("first:")
        await job.aapprove("next")
        return await run("second: email")

    job = office.start(handler)
    office.approve(job)
    assert answer_in(job.result(0)) == "email done"


def test_agents_that_are_nodes_keep_their_own_replies(office, saver):
    import httpx2
    from langchain.agents import create_agent
    from langgraph.graph import MessagesState, StateGraph

    from andon.integrations.langchain import GuardMiddleware

    http = httpx2.Client(verify=False)
    model = langchain_model(office.vendor.url, None, sync_http=http)
    guard = GuardMiddleware(office.app, approve="refund")
    agent = create_agent(model, office.tools(sync=True), middleware=[guard])
    plans = iter(["email", "refund", "refund"])

    def node(state):
        return {"messages": [agent.invoke({"messages": [next(plans)]})["messages"][-1]]}

    graph = StateGraph(MessagesState).add_sequence([("first", node), ("second", node)])
    graph = graph.set_entry_point("first").compile(saver)

    def handler():
        thread = {"configurable": {"thread_id": "1"}}
        state = graph.invoke(None if graph.get_state(thread).next else {"messages": []}, thread)
        return [answer_in(message.content) for message in state["messages"]]

    with http:
        job = office.start(handler, awaited=False)
        office.approve(job)
    assert (job.result(0), office.turns) == (["email done", "refund done"], [0, 1, 0, 1])


def test_a_blocking_run_replays_commands_and_its_structured_response(office):
    import httpx2
    from langchain.agents import create_agent
    from langchain.agents.structured_output import ToolStrategy
    from langchain.tools import ToolRuntime
    from langchain_core.messages import ToolMessage
    from langgraph.types import Command
    from pydantic import BaseModel

    from andon.integrations.langchain import GuardMiddleware

    class Verdict(BaseModel):
        input: str

    def note(input: str, runtime: ToolRuntime):
        """A tool."""
        office.done.append("note")
        return Command(
            update={"messages": [ToolMessage("noted", tool_call_id=runtime.tool_call_id)]}
        )

    def handler():
        question = {"messages": ["note email refund; Verdict"]}
        *_, (_, state) = agent.stream(question, stream_mode=["messages", "values"])
        verdicts.append(state["structured_response"])
        andon.current_job().approve("publish")

    office.does["email"] = lambda _: asyncio.run(takes_a_while(""))
    with httpx2.Client(verify=False) as http:
        verdicts, agent = (
            [],
            create_agent(
                langchain_model(office.vendor.url, None, sync_http=http),
                [note, *office.tools(sync=True)],
                response_format=ToolStrategy(Verdict),
                middleware=[GuardMiddleware(office.app, approve="refund")],
            ),
        )
        job = office.start(handler, awaited=False)
        office.approve(job)
        office.approve(job)
    assert (job.state, office.done, office.turns) == ("done", ["note", "email", "refund"], [0, 3])
    assert "noted" in office.vendor.bill[-1].asked.results
    assert verdicts[0] == verdicts[1] and isinstance(verdicts[1], Verdict)
    assert job.usage.usd == office.vendor.usd


def test_langgraphs_own_interrupt_can_be_answered_by_an_approval(office, saver):
    from langchain.agents import create_agent
    from langchain.agents.middleware import HumanInTheLoopMiddleware
    from langgraph.types import Command

    from andon.integrations.langchain import GuardMiddleware
    from tests.integrations.agents import http_client

    middleware = [
        GuardMiddleware(office.app, durable=True),
        HumanInTheLoopMiddleware({"refund": True}),
    ]
    thread = {"configurable": {"thread_id": "1"}}

    async def handler():
        async with http_client() as http:
            model = langchain_model(office.vendor.url, http)
            agent = create_agent(model, office.tools(), middleware=middleware, checkpointer=saver)
            state = await agent.ainvoke({"messages": ["email; refund; refund"]}, thread)
            while "__interrupt__" in state:
                await andon.current_job().aapprove("refund")
                state = await agent.ainvoke(
                    Command(resume={"decisions": [{"type": "approve"}]}), thread
                )

    job = office.start(handler)
    office.approve(job)
    office.approve(job)
    assert job.state == "done", job.errors
    assert (office.started, office.turns) == (["email", "refund", "refund"], [0, 1, 2, 3])
