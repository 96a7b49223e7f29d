"""The runner that takes a run of the OpenAI Agents SDK through Andon."""

import asyncio
import contextlib
import contextvars
import functools
import sys
import warnings
from collections.abc import AsyncIterator, Callable
from typing import Any

from agents import Agent, Runner, RunResult, RunResultStreaming, StreamEvent
from agents.tool_context import ToolContext

from andon.errors import UsageError
from andon.integrations import require
from andon.integrations.adapter import FrameworkAdapter
from andon.integrations.call import AgentCall, enclosing
from andon.integrations.openai_agents import models, sessions, tools
from andon.integrations.openai_agents.hooks import GuardHooks
from andon.integrations.openai_agents.whole_run import WholeRun, running
from andon.integrations.run import AgentRun
from andon.stop.permit import current


class GuardedRunner(FrameworkAdapter):
    """It has `Runner`'s three methods, and puts each run under stops, limits and budgets."""

    def _prepare(self) -> None:
        require("openai-agents", "openai-agents", _install)

    async def run(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        return await _run(self._new_run(), starting_agent, input, options)

    def run_sync(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        return _run_sync(self._new_run(), starting_agent, input, options)

    def run_streamed(
        self, starting_agent: Agent[Any], input: Any, **options: Any
    ) -> RunResultStreaming:
        return _run_streamed(self._new_run(), starting_agent, input, options)

    def _new_run(self) -> AgentRun:
        run = AgentRun(self._adapter)
        run.open_store(self._adapter.durable)
        return run


async def _run(run: AgentRun, agent: Agent[Any], input: Any, options: dict[str, Any]) -> RunResult:
    whole = WholeRun(run)
    token = running.set(whole)
    try:
        with _storing(run):
            async with whole:
                result = await Runner.run(agent, input, **_guarded(whole, options))
    except Exception:
        run.raise_if_hit()
        raise
    finally:
        running.reset(token)
        await _wind_down(run)
    whole.finish(result)
    return result


def _run_sync(run: AgentRun, agent: Agent[Any], input: Any, options: dict[str, Any]) -> RunResult:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        loop = _default_loop()
    else:
        raise UsageError("run_sync would block the event loop. Use `await runner.run(...)`.")
    task = loop.create_task(_run(run, agent, input, options))
    try:
        return loop.run_until_complete(task)
    finally:
        if task.cancel():
            loop.run_until_complete(asyncio.wait([task]))


def _run_streamed(
    run: AgentRun, agent: Agent[Any], input: Any, options: dict[str, Any]
) -> RunResultStreaming:
    whole, storing = WholeRun(run), contextlib.ExitStack()

    def start() -> RunResultStreaming:
        running.set(whole)
        enclosing.set(whole)
        current.set(run)
        storing.enter_context(_storing(run))
        try:
            return Runner.run_streamed(agent, input, **_guarded(whole, options))
        except BaseException:
            storing.close()
            raise

    result = contextvars.copy_context().run(start)
    follower = asyncio.create_task(_follow(whole, result))
    follower.add_done_callback(lambda _: storing.close())
    follower.add_done_callback(lambda _: follower.cancelled() or follower.exception())
    unguarded = result.stream_events

    async def stream_events() -> AsyncIterator[StreamEvent]:
        events: Any = unguarded()
        try:
            async with contextlib.aclosing(events):
                async for event in events:
                    if run.hit and run.revoked:
                        break
                    yield event
        except Exception:
            if not (run.hit or run.error):
                raise
        await asyncio.shield(follower)
        storing.close()
        whole.finish(result)

    result.stream_events = stream_events  # type: ignore[method-assign]
    return result


def _storing(run: AgentRun) -> contextlib.AbstractContextManager[None]:
    return run.store.running() if run.store and run.store.durable else contextlib.nullcontext()


def _guarded(whole: WholeRun, options: dict[str, Any]) -> dict[str, Any]:
    session, store = options.get("session"), whole.run.store
    if session is not None and store and store.replays:
        options = {**options, "session": sessions.durable(session, store.job)}
    return {**options, "hooks": GuardHooks(whole, options.get("hooks"), options.get("run_config"))}


def _default_loop() -> asyncio.AbstractEventLoop:
    """The loop that `Runner.run_sync` would use. The SDK's shared clients are tied to it."""
    with warnings.catch_warnings(), contextlib.suppress(RuntimeError):
        warnings.simplefilter("ignore", DeprecationWarning)
        if not (loop := asyncio.get_event_loop()).is_closed():
            return loop
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    return loop


async def _follow(whole: AgentCall, result: RunResultStreaming) -> None:
    """A streamed run goes on in a task of the SDK's, whether or not anybody reads its events."""
    task = result.run_loop_task
    assert task
    try:
        async with whole:
            try:
                await asyncio.wait([task])
            finally:
                if not task.done():
                    result.cancel()
                    await asyncio.wait([task])
            if not task.cancelled() and (error := task.exception()):
                raise error
    except Exception:
        pass  # The SDK gives it to the reader.
    finally:
        if not task.done():
            result.cancel()
        await _wind_down(whole.run)


async def _wind_down(run: AgentRun) -> None:
    """The SDK does not wait for the tools that it cancels, and the loop may end with the run."""
    while run.blocks and run.hit:
        await asyncio.sleep(0.005)


@functools.cache
def _install() -> bool:
    """Guard the runs that begin within a guarded one: those of `as_tool`, and of guardrails.

    No hook reaches them, but they all go through `Runner`. Outside a guarded run, it is unchanged.
    """
    if not (tools.can_wrap() and models.can_read_decisions()):
        return False
    for name, guarded in [("run", _run), ("run_sync", _run_sync), ("run_streamed", _run_streamed)]:
        setattr(Runner, name, staticmethod(_inheriting(getattr(Runner, name), guarded)))
    sessions.guard_compaction()
    return True


def _inheriting(unguarded: Callable[..., Any], guarded: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(unguarded)
    def start(starting_agent: Agent[Any], input: Any, *args: Any, **options: Any) -> Any:
        outer = running.get()
        if not outer or isinstance(options.get("hooks"), GuardHooks):
            return unguarded(starting_agent, input, *args, **options)
        options |= zip(("context", "max_turns", "hooks", "run_config"), args, strict=len(args) > 4)
        run, store = AgentRun(outer.run.adapter, outer.run), outer.run.store
        # One tool call has one `as_tool` run, so its order is certain. Other runs may overlap.
        as_tool = isinstance(options.get("context"), ToolContext)
        if own := run.open_store(as_tool and bool(store and store.replays)):
            # A tool of the user's may pass its context on too, to any number of runs.
            own.is_whole_tool = sys._getframe(1).f_globals.get("__name__") == Agent.__module__
        return guarded(run, starting_agent, input, options)

    return start
