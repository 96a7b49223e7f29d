"""The middleware that takes a LangChain agent's run through Andon."""

import functools
import os
import uuid
from collections.abc import Callable
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ToolCallRequest
from langchain_core.messages import AIMessage
from langchain_core.tools import BaseTool, StructuredTool

from andon.calls.open_call import RUN_VARIABLE
from andon.integrations import require
from andon.integrations.adapter import FrameworkAdapter
from andon.integrations.content import content_of
from andon.integrations.langchain import callbacks, checkpoints, unseen_calls
from andon.integrations.langchain.models import (
    ModelTurn,
    asked_in,
    model_name,
    model_needs_thread,
    said_in,
)
from andon.integrations.langchain.results import (
    ReplayModel,
    TurnFormat,
    for_stream_readers,
    stream_readers,
)
from andon.integrations.langchain.state import (
    KEY,
    Invocation,
    can_read_state,
    messages_in,
    state_schema,
)
from andon.integrations.langchain.tools import acall_tool, call_tool, tool_needs_thread
from andon.integrations.perform import awithin, within
from andon.integrations.run import AgentRun
from andon.integrations.threads import aside, can_withdraw, outlasting

Handler = Callable[[Any], Any]


class GuardMiddleware(FrameworkAdapter, AgentMiddleware[Any, Any, Any]):
    """Puts each run of an agent under stops, limits and budgets. List it first."""

    def _prepare(self) -> None:
        self.state_schema = state_schema(self._adapter)
        require("langchain", "langchain", _is_known_version)

    def before_agent(self, state: Any, runtime: object) -> dict[str, Any] | None:
        run, taken_back = self._place(state, begins=True)
        run.begin()
        return {"messages": taken_back} if taken_back else None

    async def abefore_agent(self, state: Any, runtime: object) -> dict[str, Any] | None:
        run, taken_back = self._place(state, begins=True)
        await run.abegin()
        return {"messages": taken_back} if taken_back else None

    def wrap_model_call(self, request: ModelRequest[Any], handler: Handler) -> Any:
        turn, request = self._turn(request)
        format, enter = TurnFormat(request), aside if _streams(request) else within
        result = turn.take_turn(lambda: _identified(turn, handler(request)), format, enter)
        if format.replayed and stream_readers():
            ReplayModel(reply=format.replayed, cache=False).invoke([], for_stream_readers())
        return result

    async def awrap_model_call(self, request: ModelRequest[Any], handler: Handler) -> Any:
        turn, request = self._turn(request)
        on_thread = model_needs_thread(request.model, _streams(request))
        format, enter = TurnFormat(request), outlasting if on_thread else awithin

        async def ask() -> Any:
            return _identified(turn, await handler(request))

        result = await turn.atake_turn(ask, format, enter)
        if format.replayed and stream_readers():
            await ReplayModel(reply=format.replayed, cache=False).ainvoke([], for_stream_readers())
        return result

    def wrap_tool_call(self, request: ToolCallRequest, handler: Handler) -> Any:
        return call_tool(self._place(request.state)[0], request, lambda: handler(request))

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Handler) -> Any:
        return await acall_tool(self._place(request.state)[0], request, lambda: handler(request))

    def _place(self, state: object, begins: bool = False) -> tuple[AgentRun, list[Any]]:
        invocation = state.get(KEY) if isinstance(state, dict) else None
        if not isinstance(invocation, Invocation):  # A graph made by hand has no channel of ours.
            checkpoints.place_in_own_graph(run := AgentRun(self._adapter))
            return run, []
        with invocation.lock:
            run = invocation.run(self._adapter)
            return run, checkpoints.place(run, messages_in(state), begins)

    def _turn(self, request: ModelRequest[Any]) -> tuple[ModelTurn, ModelRequest[Any]]:
        run, model = self._place(request.state)[0], request.model
        # A dict describes a tool that the vendor runs.
        hosted = (str(t.get("name") or t.get("type")) for t in request.tools if isinstance(t, dict))
        run.check_tools((tool.name for tool in request.tools if isinstance(tool, BaseTool)), hosted)
        name, content, store = model_name(model, request.model_settings), b"", run.store
        agent, asked = (name, request.system_prompt), asked_in([request.messages])
        if store and store.inherits:
            content = content_of(*agent, said_in([request.messages]))
        turn = ModelTurn(run, name, store.reply(content, agent, asked) if store else None)
        if getattr(model, "stream_usage", False) is None:
            # Except at OpenAI's own address, ChatOpenAI's streams would report no usage.
            request = request.override(model=model.model_copy(update={"stream_usage": True}))
        if RUN_VARIABLE in os.environ and hasattr(model, "stream_usage"):
            # Only OpenAI's and Anthropic's have that field, and only they go through a gateway.
            turn.extra_headers.update(request.model_settings.get("extra_headers") or {})
            settings = {**request.model_settings, "extra_headers": turn.extra_headers}
            request = request.override(model_settings=settings)
        return turn, request


def _identified(turn: ModelTurn, response: Any) -> Any:
    """A stored reply must have the id that the graph would otherwise give it anew each time."""
    if (store := turn.run.store) and store.replays:
        for message in response.result:
            message.id = message.id or str(uuid.uuid4())
            if isinstance(message, AIMessage):
                checkpoints.mark(store, message)
    return response


def _streams(request: ModelRequest[Any]) -> bool:
    return getattr(request.model, "streaming", False) is True or bool(stream_readers())


@functools.cache
def _is_known_version() -> bool:
    blocking_model = ReplayModel(reply=AIMessage(""))
    blocking_tool = StructuredTool.from_function(lambda: "", name="probe", description="A probe.")
    return (
        model_needs_thread(blocking_model, streams=True)
        and tool_needs_thread(blocking_tool)
        and hasattr(BaseTool, "_arun")
        and can_read_state()
        and can_withdraw()
        and callbacks.install()
        and unseen_calls.install()
    )
