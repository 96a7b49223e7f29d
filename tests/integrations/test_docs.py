"""The snippets of docs/agents.md, in programs such as a reader would put around them."""

import asyncio
import re
import sys
import textwrap
from pathlib import Path

import pytest

from tests.integrations.agents import MODEL
from tests.support.processes import environment

PAGE = (Path(__file__).parents[2] / "docs" / "agents.md").read_text()
START = '''
import asyncio
import andon

app = andon.App()

def email(input: str) -> str:
    """Send an email."""
    return "sent"
'''


def snippet(heading, indent=""):
    section = PAGE.split(f"# {heading}\n")[1]
    return textwrap.indent(re.search(r"(?ms)^```python\n(.*?)^```", section)[1], indent)


PROGRAMS = {
    "langchain": f"""
from langchain.agents import create_agent

model, tools = "openai:{MODEL}", [email]
{snippet("LangChain and LangGraph")}
print(agent.invoke({{"messages": ["email"]}})["messages"][-1].content)
""",
    "own graph": f"""
from operator import itemgetter
import openai
from langchain_openai import ChatOpenAI
from langgraph.graph import MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from andon.integrations.langchain import GuardMiddleware

tools = [email]
{snippet("Your own `StateGraph`")}
graph = StateGraph(MessagesState)
graph.add_node("model", itemgetter("messages") | model | (lambda reply: dict(messages=[reply])))
graph.add_node("tools", node)
graph.set_entry_point("model").add_conditional_edges("model", tools_condition)
graph.add_edge("tools", "model")
graph, given = graph.compile(), dict(messages=["email"])
with app.guard("agent:aria"):
    print(graph.invoke(given)["messages"][-1].content)
""",
    "openai agents": f"""
from agents import Agent, function_tool

agent = Agent("Aria", model="{MODEL}", tools=[function_tool(email)])

async def main():
{snippet("OpenAI Agents SDK", "    ")}
    print(result.final_output)

asyncio.run(main())
""",
    "own loop": f"""
from openai import OpenAI

model, messages = "{MODEL}", [dict(role="user", content="email")]
schemas = [dict(type="function", function=dict(name="email"))]
{snippet("A loop of your own").replace("...", 'print("=", email(""))')}
""",
}
PROGRAMS["own async graph"] = PROGRAMS["own graph"].replace(
    "graph.invoke(given)", "asyncio.run(graph.ainvoke(given))"
)


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_agent_is_metered_and_stopped(office, spawn, tmp_path, name):
    def run():
        env = {"OPENAI_BASE_URL": vendor.url, "OPENAI_API_BASE": vendor.url, "OPENAI_API_KEY": "-"}
        env["LANGCHAIN_OPENAI_TCP_KEEPALIVE"] = 0  # Or it warns of any proxy that is set.
        process = spawn("python", path, env={"ANDON_DATABASE_URL": office.url, **env})
        return process.wait(60), process.output

    app, vendor = office.app, office.vendor
    vendor.script = lambda asked: "= sent" if asked.results else [("email", {"input": ""})]
    (path := tmp_path / "agent.py").write_text(START + PROGRAMS[name])
    assert run() == (0, "= sent\n")
    usage = app.usage("agent:aria")
    assert (usage.usd, usage.tool_calls) == (vendor.usd, 1)
    app.stop("tool:email", timeout=0)
    code, output = run()
    assert code == 1 and '"tool:email" was stopped' in output and "= sent" not in output


SERVERS = {
    "mcp": "from mcp.server.mcpserver import MCPServer\n" + snippet("MCP servers"),
    "fastmcp": "from fastmcp import FastMCP as MCPServer\n"
    + snippet("MCP servers").replace("integrations.mcp", "integrations.fastmcp"),
}


@pytest.mark.parametrize("name", SERVERS)
def test_an_mcp_server_refuses_a_stopped_tool(office, tmp_path, name):
    from mcp import Client, StdioServerParameters, stdio_client

    async def talk(log):
        server = StdioServerParameters(
            command=sys.executable, args=[str(path)], env=environment(env)
        )
        async with Client(stdio_client(server, log)) as client:
            first = await client.call_tool("email", {"input": ""})
            receipt = await office.app.astop("server:tools")
            return first, receipt, await client.call_tool("email", {"input": ""})

    env = {"ANDON_DATABASE_URL": office.url}
    (path := tmp_path / "server.py").write_text(
        f"{START}{SERVERS[name]}\nserver.tool()(email)\nserver.run()"
    )
    with (tmp_path / "log").open("w") as log:
        first, receipt, second = asyncio.run(talk(log))
    assert (first.is_error, first.content[0].text) == (False, "sent")
    assert (receipt.state, receipt.known) == ("quiet", True)
    assert second.is_error and "stopped" in second.content[0].text
    # Having signed off, it holds no later receipt back.
    assert office.app.stop("all", timeout=3).state == "quiet"
