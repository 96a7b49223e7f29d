"""The tools that a LangGraph `ToolNode` runs, as calls."""

from typing import Any

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import AIMessage
from langchain_core.tools import BaseTool, StructuredTool, Tool

from andon.integrations.call import AgentCall, tool_call
from andon.integrations.langchain.results import ToolMessageFormat
from andon.integrations.langchain.state import messages_in
from andon.integrations.perform import Work, aperform, awithin, perform
from andon.integrations.run import AgentRun
from andon.integrations.threads import outlasting


def call_tool(run: AgentRun, request: ToolCallRequest, work: Work[Any]) -> Any:
    call, format = _call(run, request)
    return perform(call, work, format)


async def acall_tool(run: AgentRun, request: ToolCallRequest, work: Work[Any]) -> Any:
    call, format = _call(run, request)
    enter = outlasting if tool_needs_thread(request.tool) else awithin
    return await aperform(call, work, format, enter)


def _call(run: AgentRun, request: ToolCallRequest) -> tuple[AgentCall, ToolMessageFormat]:
    asked = request.tool_call
    name, id = asked["name"], asked.get("id")
    # A graph made by hand shows its tools only here.
    run.check_tools(tool.name for tool in getattr(request.runtime, "tools", ()))
    replies = (each for each in reversed(messages_in(request.state)) if isinstance(each, AIMessage))
    reply = next(replies, None)
    call = tool_call(run, name, id, asked.get("args"), asked_in=reply and reply.id)
    return call, ToolMessageFormat(name, id)


def tool_needs_thread(tool: BaseTool | None) -> bool:
    if isinstance(tool, StructuredTool | Tool):
        return tool.coroutine is None
    return tool is not None and type(tool)._arun is BaseTool._arun
