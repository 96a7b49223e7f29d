"""Each request to a model of the SDK as a call, streamed or not.

Hooks can neither skip a request nor see its retries, and the SDK treats a model by its class, which
a wrapper would hide. So the two public methods of each model class are wrapped, once. Outside a
guarded run the wrappers do nothing.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import AsyncIterator, Callable
from typing import Any

from agents import Model, ModelResponse, ModelSettings
from openai.types.responses import Response, ResponseCompletedEvent

from andon.integrations.call import AgentCall, enclosing, model_request
from andon.integrations.content import content_of
from andon.integrations.openai_agents.replies import REPLY, decision_of, events_of, reply_in
from andon.integrations.openai_agents.tools import LOCAL_TOOLS, tool_names
from andon.integrations.openai_agents.whole_run import WholeRun, running
from andon.integrations.perform import aperform, arecall, note
from andon.integrations.run import AgentRun
from andon.stop.scopes import model_scopes

_PARAMETERS = list(inspect.signature(Model.get_response).parameters)[1:]


def guard_models(kind: type[Model] = Model) -> None:
    """Also those that were defined or imported since the last time."""
    for each in kind.__subclasses__():
        for name, wrap in (("get_response", _guard_whole), ("stream_response", _guard_stream)):
            if not hasattr(method := getattr(each, name), "andon_guarded"):
                guarded = functools.wraps(method)(wrap(method))
                vars(guarded)["andon_guarded"] = True
                setattr(each, name, guarded)
        guard_models(each)


class _ModelCall:
    """Holds the arguments of one request, and its call."""

    def __init__(self, whole: WholeRun, model: Model, args: Any, options: dict[str, Any]) -> None:
        self._args, self._options = list(args), dict(options)
        given = {**dict(zip(_PARAMETERS, args, strict=False)), **options}
        self._settings: ModelSettings = given.get("model_settings") or ModelSettings()
        name = getattr(model, "model", None)
        names = [name] if isinstance(name, str) else []
        # Any other is asked by a tool's own code, or by a model that wraps it.
        if is_turn := enclosing.get() is whole:
            whole.expects_model = False
            names += whole.selected
            offered = given.get("tools", ())
            unguarded = [tool.name for tool in offered if not isinstance(tool, LOCAL_TOOLS)]
            unguarded += [handoff.tool_name for handoff in given.get("handoffs", ())]
            whole.run.check_tools(tool_names(whole.agent, offered), unguarded)
        names = names or [type(model).__name__]
        tools = [getattr(tool, "params_json_schema", tool.name) for tool in given.get("tools", ())]
        instructions, said = given.get("system_instructions"), given.get("input")
        content = content_of(names, instructions, said, tools)
        request = model_request(names[0], content, self._settings.max_tokens, None)
        run = whole.run if is_turn else AgentRun(whole.run.adapter, whole.run)
        asked = filter(_is_no_result, said if isinstance(said, list) else [said])
        stored = run.store.reply(content, (names, instructions), asked) if run.store else None
        self.call = AgentCall(run, model_scopes(names), request, stored, id=model)

    def send(self, method: Callable[..., Any], model: Model, streams: bool) -> Any:
        settings = self._settings
        if headers := self.call.headers:
            headers = {**(settings.extra_headers or {}), **headers}  # type: ignore[dict-item]
            settings = dataclasses.replace(settings, extra_headers=headers)
        if streams and settings.include_usage is None:
            # Except at OpenAI's own address, a stream of chat completions would report no usage.
            settings = dataclasses.replace(settings, include_usage=True)
        if "model_settings" in self._options:
            self._options["model_settings"] = settings
        elif len(self._args) > (position := _PARAMETERS.index("model_settings")):
            self._args[position] = settings
        return method(model, *self._args, **self._options)


def _is_no_result(item: object) -> bool:
    return not (isinstance(item, dict) and str(item.get("type")).endswith("_call_output"))


def _run_to_guard(model: Model) -> WholeRun | None:
    """None outside a guarded run, and where a subclass is calling its base."""
    call = enclosing.get()
    return None if call and call.id is model else running.get()


def _guard_whole(method: Callable[..., Any]) -> Callable[..., Any]:
    async def get_response(model: Model, /, *args: Any, **options: Any) -> ModelResponse:
        if not (whole := _run_to_guard(model)):
            return await method(model, *args, **options)  # type: ignore[no-any-return]
        asked = _ModelCall(whole, model, args, options)
        return await aperform(asked.call, lambda: asked.send(method, model, False), REPLY)

    return get_response


def _guard_stream(method: Callable[..., Any]) -> Callable[..., Any]:
    def stream_response(model: Model, /, *args: Any, **options: Any) -> Any:
        if not (whole := _run_to_guard(model)):
            return method(model, *args, **options)
        return _stream(_ModelCall(whole, model, args, options), method, model)

    return stream_response


async def _stream(
    asked: _ModelCall, method: Callable[..., Any], model: Model
) -> AsyncIterator[Any]:
    call = asked.call
    if (text := await arecall(call)) is not None:
        assert call.request
        for event in events_of(REPLY.load(text, call.run.adapter.app.database), call.request.name):
            yield event
        return
    await call.aopen()
    error = reply = events = None
    try:
        with call.current():
            events = aiter(asked.send(method, model, True))
        done: list[Any] = []
        while (event := await call.under(lambda: anext(events, None))) is not None:
            call.produced(getattr(event, "delta", None))
            if event.type == "response.output_item.done":
                done.append(event.item)
            elif isinstance(getattr(event, "response", None), Response):
                reply = reply_in(event, done)
                call.usage = REPLY.usage(reply)
                if not (isinstance(event, ResponseCompletedEvent) or reply.checkpoint_reason):
                    reply = None
            yield event
        # The SDK acts on a reply only once its stream has ended cleanly.
        if reply:
            note(call, reply, REPLY)
        else:
            call.failure = RuntimeError("the stream ended without a reply")
    except BaseException as raised:
        error = raised
        raise
    finally:
        try:
            if close := getattr(events, "aclose", None):
                with contextlib.suppress(RuntimeError):  # A cancelled read is still unwinding it.
                    await close()
        finally:
            await call.aclose(error)


def can_read_decisions() -> bool:
    event = Model.with_turn_decision(ResponseCompletedEvent.model_construct(), end_turn=False)
    return decision_of(event)["end_turn"] is False and "model_settings" in _PARAMETERS
