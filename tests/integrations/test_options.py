"""No mistake in `approve=` or `rerun=`, and no kind of tool or request, gets past them."""

import asyncio
import logging

import pytest

import andon
from andon.integrations.tool_names import ListedTools
from tests.integrations import agents as shapes
from tests.integrations.agents import FRAMEWORKS


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("option", ["approve", "rerun"])
def test_a_misspelt_name_ends_the_run_before_its_first_call(office, framework, option):
    run = office.agent(framework, durable=True, **{option: ["refnd"]})
    error = office.start(lambda: run("refund")).errors[0].error
    assert f'UsageError: {option} lists "refnd"' in error and 'Did you mean "refund"' in error
    assert not office.started and not office.vendor.requests


@pytest.mark.parametrize(
    "listed", ["sendemail", "send-email", "send email", "send_emial", "send_emails", "email"]
)
def test_a_name_that_is_much_like_a_tools_is_a_mistake(listed):
    tools = ListedTools(approve=listed)
    with pytest.raises(andon.UsageError, match='Did you mean "Send_Email"'):
        tools.check(["lookup", "Send_Email"])


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_approve_may_list_another_agents_tools(office, framework):
    run = office.agent(framework, approve=["pay_back", "emails ?", "refund"])
    job = office.start(lambda: run("email; refund"))
    assert (job.state, office.started) == ("waiting", ["email"])


@pytest.mark.parametrize("option", ["approve", "rerun"])
def test_a_missing_name_is_logged_once(caplog, option):
    tools = ListedTools(**{option: ["send_email"]})
    with caplog.at_level(logging.WARNING, "andon"):
        for _ in range(2):
            tools.log_missing()
    assert [record.getMessage().split('"')[1] for record in caplog.records] == ["send_email"]


def test_pydantic_ai_shows_hidden_tools_and_output_functions(office):
    from pydantic_ai import Agent, Tool
    from pydantic_ai.models.test import TestModel

    from andon.integrations.pydantic_ai import GuardCapability

    def refund_policy() -> str:
        return "none"

    def refund() -> str:
        return "paid"

    async def hide(ctx, definition):
        return None

    def agent(listed, *tools, **options):
        guard = GuardCapability(office.app, rerun=listed)
        return Agent(TestModel(), tools=[refund_policy, *tools], capabilities=[guard], **options)

    asyncio.run(agent("refund", Tool(refund, prepare=hide)).run("?"))
    assert asyncio.run(agent("refund", output_type=[refund]).run("?")).output == "paid"
    with pytest.raises(andon.UsageError, match="Did you mean"):
        asyncio.run(agent("rfeund").run("?", output_type=refund))


def test_openai_agents_shows_the_tools_of_its_team_and_cannot_approve_a_handoff(office):
    import agents

    def team(expert):
        tool = expert.as_tool("refund_expert", "An agent.")
        return agents.Agent("Desk", model=shapes.MODEL, tools=[tool])

    run = office.agent("openai_agents", team=team, approve="refund")
    assert office.start(lambda: run("")).state == "done"

    def triage(expert):
        return agents.Agent("Desk", model=shapes.MODEL, handoffs=[expert])

    run = office.agent("openai_agents", team=triage, approve="transfer_to_aria")
    assert "cannot hold it back" in office.start(lambda: run("")).errors[0].error


@pytest.mark.parametrize("kind", ["shell", "local_shell", "computer", "apply_patch", "custom"])
def test_a_tool_that_the_sdk_drives_is_refused_unless_it_may_be_rerun(office, kind):
    import agents
    from openai.types.responses import Response

    from andon.integrations.openai_agents import GuardedRunner

    def act(*_):
        office.done.append(kind)
        return "done"

    methods = dict.fromkeys(agents.Computer.__abstractmethods__, act)
    editor = type("Editor", (), dict.fromkeys(["create_file", "update_file", "delete_file"], act))
    command = {"type": "exec", "command": ["ls"], "env": {}}
    tool, asked = {
        "shell": (agents.ShellTool(act), {"action": {"commands": ["ls"]}}),
        "local_shell": (agents.LocalShellTool(act), {"action": command}),
        "computer": (
            agents.ComputerTool(type("Screen", (agents.Computer,), methods)()),
            {"action": {"type": "screenshot"}, "pending_safety_checks": []},
        ),
        "apply_patch": (
            agents.ApplyPatchTool(editor()),
            {"operation": {"type": "delete_file", "path": "a"}},
        ),
        "custom": (
            agents.CustomTool("custom", "A tool.", act),
            {"type": "custom_tool_call", "name": "custom", "input": ""},
        ),
    }[kind]
    call = {"type": f"{kind}_call", "id": "1", "call_id": "1", "status": "completed", **asked}
    text = {"type": "output_text", "text": "answer", "annotations": []}
    answer = {"type": "message", "id": "2", "role": "assistant", "content": [text]}

    class Scripted(agents.Model):
        stream_response = None

        async def get_response(self, system_instructions, input, *args, **options):
            output = Response.model_construct(output=[call if len(input) == 1 else answer]).output
            return agents.ModelResponse(output, agents.Usage(), None)

    def start(**options):
        async def handler():
            agent = agents.Agent("Aria", model=Scripted(), tools=[tool])
            return (await GuardedRunner(office.app, **options).run(agent, "?")).final_output

        return office.start(handler)

    for options in ({"durable": True}, {"approve": tool.name}):
        job = start(**options)
        assert "neither replayed nor approved" in job.errors[0].error
        office.app.cancel(job)
    assert not office.done
    assert start(durable=True, rerun=tool.name).result(0) == "answer"
    office.done.clear()
    office.app.stop(f"tool:{tool.name}", timeout=0)
    assert (start().state, office.done) == ("waiting", [])


def test_a_durable_run_refuses_batched_requests(office, monkeypatch):
    from datetime import timedelta

    from pydantic_ai.capabilities import BatchModelRequests
    from pydantic_ai.models.openai import OpenAIChatModel

    # Otherwise it offers batches only at OpenAI's own address.
    monkeypatch.setattr(OpenAIChatModel, "batch_max_requests", 10)
    batching = BatchModelRequests(max_requests=1, max_wait=timedelta(milliseconds=10))
    run = office.agent("pydantic_ai", before=[batching], durable=True)
    assert "cannot store batched" in office.start(lambda: run("email")).errors[0].error
    assert not office.vendor.requests
