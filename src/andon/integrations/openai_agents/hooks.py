"""The run's hooks. They guard each model and tool just before the SDK calls it."""

import json
from typing import Any

from agents import FunctionTool, RunHooks
from agents.lifecycle import RunHooksBase

from andon.errors import UsageError
from andon.integrations.call import AgentCall, tool_request
from andon.integrations.openai_agents.models import guard_models
from andon.integrations.openai_agents.tools import guard_function_tool, parsed
from andon.integrations.openai_agents.whole_run import WholeRun
from andon.stop.scopes import scope_of


class GuardHooks(RunHooks[Any]):
    """They also call the user's own hooks."""

    def __init__(self, whole: WholeRun, own: RunHooks[Any] | None, config: Any) -> None:
        if own is not None and not isinstance(own, RunHooksBase):
            raise TypeError(f"Run hooks must be instances of RunHooks, not {type(own).__name__}.")
        self._whole = whole
        self._own = own or RunHooks()
        self._config = config

    async def on_agent_start(self, context: Any, agent: Any) -> None:
        await self._own.on_agent_start(context, agent)

    async def on_agent_end(self, context: Any, agent: Any, output: Any) -> None:
        await self._own.on_agent_end(context, agent, output)

    async def on_handoff(self, context: Any, from_agent: Any, to_agent: Any) -> None:
        await self._own.on_handoff(context, from_agent, to_agent)

    async def on_llm_start(
        self, context: Any, agent: Any, system_prompt: str | None, input_items: Any
    ) -> None:
        await self._own.on_llm_start(context, agent, system_prompt, input_items)
        config = self._config
        chosen = config.get("model") if isinstance(config, dict) else getattr(config, "model", None)
        model = chosen or agent.model
        if {"get_response", "stream_response"} & set(getattr(model, "__dict__", ())):
            raise _unguarded(agent)
        self._whole.selected = [model] if isinstance(model, str) else []
        self._whole.agent, self._whole.expects_model = agent, True
        guard_models()

    async def on_llm_end(self, context: Any, agent: Any, response: Any) -> None:
        if self._whole.expects_model:
            raise _unguarded(agent)
        await self._own.on_llm_end(context, agent, response)

    async def on_tool_start(self, context: Any, agent: Any, tool: Any) -> None:
        await self._own.on_tool_start(context, agent, tool)
        if isinstance(tool, FunctionTool):
            guard_function_tool(tool)
            return
        # The SDK drives a shell, a computer or an editor itself, and has no way to skip a call.
        run, scopes = self._whole.run, frozenset([scope_of("tool", tool.name)])
        with run.failing():
            if run.must_approve(scopes) or (
                run.store and run.store.replays and not run.reruns(scopes)
            ):
                raise _not_replayable(tool)
            run.adapter.listed.log_missing()
        asked = (
            getattr(context, "tool_call_id", None),
            parsed(getattr(context, "tool_arguments", "")),
        )
        call = AgentCall(run, scopes, tool_request(run, tool.name, *asked))
        await call.aopen()
        self._whole.add((id(context), id(tool)), call)

    async def on_tool_end(self, context: Any, agent: Any, tool: Any, result: object) -> None:
        if call := self._whole.take((id(context), id(tool))):
            await call.aclose()
        await self._own.on_tool_end(context, agent, tool, result)


def _not_replayable(tool: Any) -> UsageError:
    return UsageError(
        f"a {type(tool).__name__} can be neither replayed nor approved. Make it a function "
        f"tool, or have it run on every attempt with rerun=[{json.dumps(tool.name)}]."
    )


def _unguarded(agent: Any) -> UsageError:
    return UsageError(
        f'the model of agent "{agent.name}" cannot be guarded. It must be of a subclass of '
        "agents.Model, with that class's own get_response and stream_response."
    )
