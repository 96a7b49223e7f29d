"""Stores the calls of a durable run that no middleware sees.

They are the models that other middleware asks in its own hooks, as for a summary, and the models
and tools of sub-agents with no middleware. A callback sees such a call, but cannot answer it. So
the methods that they go through are wrapped, once. Outside a durable run the wrappers do nothing.
"""

import functools
from typing import Any

from langchain.agents.middleware import ToolCallRequest
from langchain_core.language_models import BaseChatModel
from langchain_core.outputs import LLMResult
from langgraph.prebuilt import ToolNode

from andon.integrations.call import enclosing
from andon.integrations.content import content_of
from andon.integrations.durable import RunStore
from andon.integrations.langchain.models import (
    ModelTurn,
    asked_in,
    model_name,
    model_needs_thread,
    said_in,
)
from andon.integrations.langchain.results import GenerationFormat, ReplayModel, stream_readers
from andon.integrations.langchain.state import configured, graph_path, is_checkpointed, run_of_node
from andon.integrations.langchain.tools import acall_tool, call_tool
from andon.integrations.perform import awithin, within
from andon.integrations.run import AgentRun
from andon.integrations.threads import outlasting
from andon.queue.current import CurrentJob
from andon.stop.scopes import scope_of


@functools.cache
def install() -> bool:
    blocking, awaitable = BaseChatModel.generate, BaseChatModel.agenerate
    execute, aexecute = ToolNode._execute_tool_sync, ToolNode._execute_tool_async

    @functools.wraps(blocking)
    def generate(model: BaseChatModel, messages: Any, *args: Any, **options: Any) -> LLMResult:
        ask = functools.partial(blocking, model, messages, *args, **options)
        turn = _turn(model, messages, options)
        return turn.take_turn(ask, GenerationFormat(), within) if turn else ask()

    @functools.wraps(awaitable)
    async def agenerate(
        model: BaseChatModel, messages: Any, *args: Any, **options: Any
    ) -> LLMResult:
        ask = functools.partial(awaitable, model, messages, *args, **options)
        if not (turn := _turn(model, messages, options)):
            return await ask()
        enter = outlasting if model_needs_thread(model, bool(stream_readers())) else awithin
        return await turn.atake_turn(ask, GenerationFormat(), enter)

    @functools.wraps(execute)
    def execute_tool(node: ToolNode, request: ToolCallRequest, *args: Any) -> Any:
        work = functools.partial(execute, node, request, *args)
        return call_tool(run, request, work) if (run := _run_of_tool(request)) else work()

    @functools.wraps(aexecute)
    async def aexecute_tool(node: ToolNode, request: ToolCallRequest, *args: Any) -> Any:
        work = functools.partial(aexecute, node, request, *args)
        return await (acall_tool(run, request, work) if (run := _run_of_tool(request)) else work())

    BaseChatModel.generate = generate  # type: ignore[method-assign,assignment]
    BaseChatModel.agenerate = agenerate  # type: ignore[method-assign,assignment]
    ToolNode._execute_tool_sync = execute_tool  # type: ignore[method-assign,assignment]
    ToolNode._execute_tool_async = aexecute_tool  # type: ignore[method-assign,assignment]
    return True


def _turn(model: BaseChatModel, prompts: Any, options: dict[str, Any]) -> ModelTurn | None:
    outer = enclosing.get()
    if isinstance(model, ReplayModel) or isinstance(outer, ModelTurn):
        return None
    name = model_name(model, options)
    if run := run_of_node():
        # If a tool is asking, its result is what is stored.
        if (outer and outer.run is run) or not isinstance(job := run.job, CurrentJob):
            return None
        if not ((store := RunStore(job, durable=False)).inherits or run.adapter.durable):
            return None
        reply = store.reply_by_request
    elif (run := _sub_agent_run()) and run.store:
        # Only that node of `create_agent` is sure to ask its questions in one order.
        by_order = configured().get("checkpoint_ns", "").startswith(f"{graph_path()}|model:")
        reply = functools.partial(
            run.store.reply, agent=name, messages=asked_in(prompts), by_order=by_order
        )
    else:
        return None
    return ModelTurn(run, name, reply(content_of(name, said_in(prompts), options.get("tools"))))


def _run_of_tool(request: ToolCallRequest) -> AgentRun | None:
    """None if the middleware has already made a call of it."""
    outer, asked = enclosing.get(), request.tool_call
    if outer and outer.id == asked.get("id") and scope_of("tool", asked["name"]) in outer.scopes:
        return None
    return _sub_agent_run()


def _sub_agent_run() -> AgentRun | None:
    """The run of a graph with no middleware, which a tool of a durable run has invoked."""
    if not ((outer := enclosing.get()) and outer.run.store and outer.run.store.replays):
        return None
    if (path := graph_path()) not in outer.graphs:
        if store := (run := AgentRun(outer.run.adapter, outer.run)).open_store(durable=False):
            store.checkpointed = is_checkpointed()
        outer.graphs.setdefault(path, run)
    return outer.graphs[path]
