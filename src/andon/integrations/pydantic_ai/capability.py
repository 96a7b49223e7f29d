"""The capability that takes a Pydantic AI run through Andon."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, Self, TypeVar

from pydantic_ai import Agent, ModelRetry, RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, WrapperCapability
from pydantic_ai.durable_exec import replay_scope
from pydantic_ai.messages import ToolCallPart
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.output import OutputContext
from pydantic_ai.tools import ToolDefinition

from andon.integrations import require
from andon.integrations.adapter import FrameworkAdapter
from andon.integrations.call import AgentCall, enclosing, tool_call
from andon.integrations.perform import plain
from andon.integrations.pydantic_ai.models import guard_model
from andon.integrations.pydantic_ai.tools import (
    OutputFormat,
    ToolReturnFormat,
    can_follow_threads,
    own_tool_names,
    run_tool,
    tool_names,
    with_threads,
)
from andon.integrations.run import AgentRun
from andon.stop.guard import stop_in
from andon.stop.scopes import scope_of

T = TypeVar("T")

_running: ContextVar["GuardCapability | None"] = ContextVar("andon_pydantic_run", default=None)


class GuardCapability(FrameworkAdapter, AbstractCapability[Any]):
    """Puts each run of an agent under stops, limits and budgets, with these scopes."""

    # Only the copy that serves one run has it.
    _run: AgentRun
    _parent: AgentRun | None = None
    # The gate around the model request that is under way.
    _request: AgentCall | None = None

    def _prepare(self) -> None:
        require("pydantic-ai-slim", "pydantic-ai", lambda: can_follow_threads() and _reach_in())

    # Its base is a dataclass, to which any two of these would be equal.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @classmethod
    def get_serialization_name(cls) -> None:
        """An agent's spec cannot name an app."""

    def get_ordering(self) -> CapabilityOrdering:
        """So that whatever another capability retries or reroutes passes the gate again."""
        return CapabilityOrdering(position="innermost")

    def for_agent(self, agent: Any) -> Self:
        """Agents may share it, so a name in its options may be the tool of any of them."""
        self._adapter.listed.note(own_tool_names(agent))
        return self

    def for_sub_agent(self) -> Self:
        """For an agent that has none of its own, and is run within this one's run."""
        inherited = copy.copy(self)
        inherited._parent = self._run
        return inherited

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        own, parent = copy.copy(self), self._parent
        own._run = run = AgentRun(self._adapter, parent, None if enclosing.get() else parent)
        run.open_store(self._adapter.durable and not parent)
        await run.abegin()
        return own

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Callable[[], Awaitable[T]]) -> T:
        with contextlib.ExitStack() as stack:
            stack.callback(_running.set, _running.get())
            _running.set(self)
            if (store := self._run.store) and store.durable:
                stack.enter_context(store.running())
                stack.enter_context(replay_scope())
            return await handler()

    async def after_run(self, ctx: RunContext[Any], *, result: T) -> T:
        self._run.raise_if_ended()
        return result

    async def on_run_error(self, ctx: RunContext[Any], *, error: BaseException) -> Any:
        if isinstance(error, Exception):
            self._run.raise_if_hit()
        raise stop_in(error) or error

    async def wrap_model_request(
        self,
        ctx: RunContext[Any],
        *,
        request_context: ModelRequestContext,
        handler: Callable[[ModelRequestContext], Awaitable[T]],
    ) -> T:
        offered = request_context.model_request_parameters
        native = (tool.kind for tool in offered.native_tools)
        self._run.check_tools(tool_names(ctx.agent, offered), native)
        # Its model is not settled yet. A stream is read elsewhere, but ends if this is cancelled.
        self._request = AgentCall(self._run)
        async with self._request:
            return await handler(request_context)

    def get_wrapper_model(self, model: Model) -> Model | None:
        return guard_model(model, self._request) if self._request else None

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: Any,
        handler: Callable[[Any], Awaitable[Any]],
    ) -> Any:
        guarded = tool_call(self._run, call.tool_name, call.tool_call_id, call.args_as_dict())
        return await run_tool(guarded, lambda: handler(args), ToolReturnFormat())

    async def wrap_output_process(
        self,
        ctx: RunContext[Any],
        *,
        output_context: OutputContext,
        output: Any,
        handler: Callable[[Any], Awaitable[Any]],
    ) -> Any:
        """An output function can act as a tool does, so it is one, under both of its names."""
        run, asked = self._run, output_context.tool_call
        names = [name for name in (output_context.function_name, asked and asked.tool_name) if name]
        scopes = frozenset(scope_of("tool", name) for name in names if output_context.has_function)
        if scopes and not ctx.partial_output:
            id, arguments = (asked.tool_call_id, asked.args_as_dict()) if asked else ("", output)
            guarded = tool_call(run, names[0], id, plain(arguments), aliases=names[1:])
            return await run_tool(guarded, lambda: handler(output), OutputFormat())
        if run.must_approve(scopes):
            raise ModelRetry("It needs an approval.")  # For a partial output, this only skips it.
        return await with_threads(AgentCall(run, scopes), lambda: handler(output))


@functools.cache
def _reach_in() -> bool:
    """Have sub-agents inherit the capability, as those that other capabilities make for themselves.

    No hook reaches them, but every run goes through `Agent.iter`. Outside a guarded run, this
    changes nothing.
    """
    unguarded = Agent.iter

    @functools.wraps(unguarded)
    def iter(agent: Agent[Any, Any], *args: Any, **options: Any) -> Any:
        given = list(options.get("capabilities") or ())
        if (outer := _running.get()) and not _has_guard([agent.root_capability, *given]):
            options["capabilities"] = [*given, outer.for_sub_agent()]
        return unguarded(agent, *args, **options)

    Agent.iter = iter  # type: ignore[method-assign,assignment]
    return "capabilities" in inspect.signature(unguarded).parameters


def _has_guard(capabilities: list[Any]) -> bool:
    leaves: list[Any] = []
    for capability in capabilities:
        if isinstance(capability, AbstractCapability):
            capability.apply(leaves.append)
    for leaf in leaves:
        while isinstance(leaf, WrapperCapability):
            leaf = leaf.wrapped
        if isinstance(leaf, GuardCapability):
            return True
    return False
