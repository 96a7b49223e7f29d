"""Pydantic AI's tools and output functions as calls, and the threads that they run on."""

import asyncio
import dataclasses
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

import anyio.to_thread
from pydantic_ai import Agent, FunctionToolset, ModelRetry, ToolFailed, ToolReturn, _utils
from pydantic_ai.durable_exec import record_durable_unit
from pydantic_ai.exceptions import CallDeferred, ToolFailedError, ToolRetryError
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.output import NativeOutput, PromptedOutput, TextOutput, ToolOutput

from andon.db.database import Database
from andon.errors import UsageError
from andon.integrations.call import AgentCall
from andon.integrations.perform import ResultFormat, aperform, dump_exactly, plain

T = TypeVar("T")


@dataclasses.dataclass
class Deferral:
    """Is the result of a tool that has handed its work on, and has raised `CallDeferred`."""

    metadata: dict[str, Any] | None
    kind: Any


class ToolReturnFormat(ResultFormat[Any]):
    """Stores what a tool has returned, or has raised for the model to see."""

    def dump(self, result: Any) -> str:
        try:
            return dump_exactly(result)
        except UsageError:
            if isinstance(result, Deferral):
                return dump_exactly(Deferral(plain(result.metadata), result.kind))
            if not isinstance(result, ToolReturn):
                return dump_exactly(plain(result))
            values = {
                "return_value": plain(result.return_value),
                "metadata": plain(result.metadata),
            }
            return dump_exactly(dataclasses.replace(result, **values))

    def load(self, text: str, database: Database) -> Any:
        record_durable_unit(executed=False)
        return super().load(text, database)

    def answer_in(self, error: Exception) -> Exception | None:
        """After a tool's last try the run fails in another error, so a retry calls it again."""
        if isinstance(error, ToolRetryError):
            return ModelRetry(str(error.__cause__ or error))
        return ToolFailed(str(error.__cause__)) if isinstance(error, ToolFailedError) else None


class OutputFormat(ToolReturnFormat):
    """Stores what an output function has returned. The user's code gets it, so types must last."""

    def dump(self, result: Any) -> str:
        return dump_exactly(result)

    def denied(self, message: str) -> Any:
        raise ModelRetry(message)


def tool_names(agent: Agent[Any, Any] | None, offered: ModelRequestParameters) -> Iterator[str]:
    """Those that the model is offered, those that are hidden for now, and output functions."""
    yield from (tool.name for tool in (*offered.function_tools, *offered.output_tools))
    yield from own_tool_names(agent) if agent else ()


def own_tool_names(agent: Agent[Any, Any]) -> Iterator[str]:
    for toolset in agent.toolsets:
        yield from toolset.tools if isinstance(toolset, FunctionToolset) else ()
    yield from _output_functions(agent.output_type)


def _output_functions(output: object) -> Iterator[str]:
    if inspect.isroutine(output):
        yield output.__name__
    elif isinstance(output, list | tuple):
        for each in output:
            yield from _output_functions(each)
    elif isinstance(output, ToolOutput):
        yield from _output_functions(output.output)
    elif isinstance(output, TextOutput):
        yield from _output_functions(output.output_function)
    elif isinstance(output, NativeOutput | PromptedOutput):
        yield from _output_functions(output.outputs)


async def run_tool(
    call: AgentCall, work: Callable[[], Awaitable[T]], format: ToolReturnFormat
) -> Any:
    async def live() -> T | Deferral:
        record_durable_unit(executed=True)
        try:
            return await work()
        except CallDeferred as deferred:
            return Deferral(deferred.metadata, deferred.kind)

    if isinstance(result := await aperform(call, live, format, with_threads), Deferral):
        raise CallDeferred(result.metadata, kind=result.kind)
    return result


async def with_threads(call: AgentCall, work: Callable[[], Awaitable[T]]) -> T:
    """Make a call, any part of which Pydantic AI may run on a thread."""
    threads = _CallThreads(call, _users_executor())
    async with call:
        try:
            with Agent.using_thread_executor(threads):
                return await work()
        except asyncio.CancelledError:
            await threads.wait()
            raise


class _CallThreads(Executor):
    """Runs a call's blocking functions where they would have run, each under a guard of its own.

    So one that waited for a free thread does not start after a stop, and one that Pydantic AI has
    given up on, at a timeout, still holds the receipt back.
    """

    def __init__(self, call: AgentCall, executor: Executor | None) -> None:
        self._call = call
        self._executor = executor
        self._futures: list[Future[Any]] = []

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        def guarded() -> T:
            with self._call.current(), self._call.run.guard():
                return function(*args, **kwargs)

        future = self._executor.submit(guarded) if self._executor else _on_anyio_thread(guarded)
        self._futures.append(future)
        return future

    async def wait(self) -> None:
        while any(future.running() for future in self._futures):
            await asyncio.sleep(0.005)


_waiting_for_threads: set[asyncio.Task[None]] = set()


def _on_anyio_thread(function: Callable[[], T]) -> Future[T]:
    """Only there can a tool use `anyio.from_thread`."""
    future = Future[T]()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

    task = asyncio.create_task(anyio.to_thread.run_sync(run))
    _waiting_for_threads.add(task)
    task.add_done_callback(_waiting_for_threads.discard)
    task.add_done_callback(lambda _: future.cancel())
    return future


def _users_executor() -> Executor | None:
    """There is a public way to set it, but none to read it."""
    return _utils._thread_executor.get()


@functools.cache
def can_follow_threads() -> bool:
    with Agent.using_thread_executor(executor := Executor()):
        return _users_executor() is executor
