"""Each request to a Pydantic AI model as a call, streamed or not."""

import contextlib
import copy
from collections.abc import AsyncIterator, Sequence
from typing import Any, Self

import msgspec
from pydantic import TypeAdapter
from pydantic_ai import RunContext
from pydantic_ai.durable_exec import record_durable_unit
from pydantic_ai.messages import (
    BaseToolReturnPart,
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelResponse,
)
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestContext,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from andon.calls.usage import Request, Usage
from andon.db.database import Database
from andon.errors import UsageError
from andon.integrations.call import AgentCall, model_request
from andon.integrations.content import content_of
from andon.integrations.perform import ResultFormat, aperform, arecall, note
from andon.stop.scopes import model_scopes

_COUNTS = (
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "cache_write_1h_tokens",
    "input_audio_tokens",
    "output_audio_tokens",
    "web_searches",
)
_messages: TypeAdapter[list[ModelMessage]] = ModelMessagesTypeAdapter


def warm_up() -> None:
    """A worker calls this before it forks, as Pydantic builds a schema on its first use."""
    _messages.dump_json([])


def guard_model(model: Model, gate: AgentCall) -> Model:
    """`gate` is open around the request, and a stop cancels the request through it."""
    inner = model
    while isinstance(inner, WrapperModel):
        inner = inner.wrapped
    if not isinstance(inner, FallbackModel):
        return _GuardedModel(model, gate)
    # Each model of a chain is a call of its own, with its own name and price.
    chain: Any = copy.copy(model)
    if isinstance(model, WrapperModel):
        chain.wrapped = guard_model(model.wrapped, gate)
    else:
        chain.models = [guard_model(each, gate) for each in inner.models]
    return _BorrowedModel(chain)


class _ResponseFormat(ResultFormat[ModelResponse]):
    """Stores a reply as Pydantic AI stores a history."""

    def dump(self, result: ModelResponse) -> str:
        return _messages.dump_json([result]).decode()

    def load(self, text: str, database: Database) -> ModelResponse:
        record_durable_unit(executed=False)
        (reply,) = _messages.validate_json(text)
        assert isinstance(reply, ModelResponse)
        return reply

    def usage(self, result: ModelResponse) -> Usage | None:
        record_durable_unit(executed=True)
        counts = {key: count for key in _COUNTS if (count := getattr(result.usage, key, 0))}
        return Usage(counts, result.model_name) if result.usage.input_tokens else None


_REPLY = _ResponseFormat()


class _BorrowedModel(WrapperModel):
    """Wraps a model for one request, and leaves it to the model's owner to open and close it."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        pass


class _GuardedModel(_BorrowedModel):
    """Makes a call of whatever sets its model to work."""

    def __init__(self, wrapped: Model, gate: AgentCall) -> None:
        super().__init__(wrapped)
        self._gate = gate
        self._scopes = model_scopes([wrapped.model_name])

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        call = self._call(messages, model_settings, model_request_parameters)

        def ask() -> Any:
            settings = _with_headers(model_settings, call)
            return self.wrapped.request(messages, settings, model_request_parameters)

        return await aperform(call, ask, _REPLY)

    @contextlib.asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        parameters = model_request_parameters
        call = self._call(messages, model_settings, parameters)
        if (text := await arecall(call)) is not None:
            reply = _REPLY.load(text, call.run.adapter.app.database)
            yield CompletedStreamedResponse(
                reply, model_request_parameters=parameters, replay_events=True
            )
            return
        # The reader's own code runs while this is open, and must not become part of the call.
        await call.aopen()
        self._gate.add(call, call)
        stream = error = None
        try:
            async with contextlib.AsyncExitStack() as stack:
                settings = _with_headers(model_settings, call)
                with call.current():
                    stream = await stack.enter_async_context(
                        self.wrapped.request_stream(messages, settings, parameters, run_context)
                    )
                if call.stored:
                    # If the reader waits, the job must not wait for the stream to be read.
                    call.stored.unit.close()
                yield stream
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._gate.take(call)
            await _finish_stream(call, stream, error)

    async def compact_messages(
        self, request_context: ModelRequestContext, *, instructions: str | None = None
    ) -> ModelResponse:
        asked = request_context
        call = self._call(asked.messages, asked.model_settings, asked.model_request_parameters)
        return await aperform(
            call, lambda: self.wrapped.compact_messages(asked, instructions=instructions), _REPLY
        )

    async def count_tokens(self, *args: Any, **options: Any) -> RequestUsage:
        async with AgentCall(self._gate.run, self._scopes):
            return await self.wrapped.count_tokens(*args, **options)

    async def batch_encode(self, request: Any) -> Any:
        """Runs share batches, so only here is each request still its own run's."""
        if (store := self._gate.run.store) and store.durable:
            raise UsageError("a durable run cannot store batched model requests. Use one or none.")
        return await self.wrapped.batch_encode(request)

    async def batch_create(self, requests: Sequence[Any]) -> Any:
        request = Request("model", self.model_name, vendor=self.system, metered=False)
        async with AgentCall(self._gate.run, self._scopes, request):
            return await self.wrapped.batch_create(requests)

    def _call(
        self,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> AgentCall:
        run, name = self._gate.run, self.model_name
        parts = [part for message in messages for part in message.parts]
        tools = [
            (tool.name, tool.description, tool.parameters_json_schema)
            for tool in (*parameters.function_tools, *parameters.output_tools)
        ]
        instructions = getattr(messages[-1], "instructions", None) if messages else None
        content = content_of(name, instructions, tools, [_content(part) for part in parts])
        cap = {**(self.settings or {}), **(settings or {})}.get("max_tokens")
        request = model_request(name, content, cap, self.system)
        asked = (_content(part) for part in parts if not isinstance(part, BaseToolReturnPart))
        stored = run.store.reply(content, (name, instructions), asked) if run.store else None
        return AgentCall(run, self._scopes, request, stored)


async def _finish_stream(
    call: AgentCall, stream: StreamedResponse | None, error: BaseException | None
) -> None:
    try:
        if stream and call.is_open:
            reply = stream.get()
            if reply.state in ("complete", "suspended"):
                note(call, reply, _REPLY)
                error = None
            else:
                error = error or GeneratorExit()  # Its reader has left.
            if not call.usage:
                for part in reply.parts:
                    call.produced(str(_content(part) or ""))
                call.usage = _with_known_input(call.estimate(error), _REPLY.usage(reply))
    finally:
        await call.aclose(error)


def _with_known_input(estimate: Usage | None, told: Usage | None) -> Usage | None:
    """Some vendors count the input in a stream's first event."""
    if not (estimate and told):
        return estimate
    produced = max(each.counts.get("output_tokens", 0) for each in (estimate, told))
    return msgspec.structs.replace(estimate, counts={**told.counts, "output_tokens": produced})


def _content(part: object) -> object:
    return getattr(part, "content", None) or getattr(part, "args", None)


def _with_headers(settings: ModelSettings | None, call: AgentCall) -> ModelSettings | None:
    if not (headers := call.headers):
        return settings
    settings = settings or {}
    return {**settings, "extra_headers": {**settings.get("extra_headers", {}), **headers}}
