"""Makes calls of the models and tools that LangChain starts, wherever in a run that is.

Middleware sees only the agent's own. Callbacks also see retries, fallbacks, sub-agents, the models
of other middleware, and each token.
"""

import asyncio
import functools
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook

from andon.calls.usage import Usage
from andon.errors import UsageError
from andon.integrations.call import (
    AgentCall,
    announced,
    enclosing,
    model_request,
    tool_request,
)
from andon.integrations.content import content_of
from andon.integrations.langchain.models import ANSWERED, ModelTurn, said_in
from andon.integrations.langchain.results import REPLAY, ToolMessageFormat
from andon.integrations.langchain.state import run_of_node
from andon.integrations.replay_errors import NO_WAITS
from andon.integrations.run import AgentRun
from andon.queue import journal
from andon.stop.scopes import model_scopes, scope_of


class _Callbacks(BaseCallbackHandler):
    """Outside a guarded run these return at once.

    To wait, or to write, they must block if their caller does and be awaited if it is not, hence
    the properties.
    """

    raise_error = run_inline = True
    ignore_chain = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self) -> None:
        # Those that began in a run, but within none of its calls.
        self._loose: dict[UUID, AgentCall] = {}

    def _either(blocking: Any, awaitable: Any) -> Any:
        def choose(self: object) -> Any:
            try:
                asyncio.get_running_loop()
            except RuntimeError:
                return blocking.__get__(self)
            return awaitable.__get__(self)

        return property(choose)

    def _start(self, serialized: Any, given: Any, *, run_id: UUID, **details: Any) -> None:
        if outer := enclosing.get():
            outer.pass_gate()
        if call := _starting(outer, serialized or {}, given, details):
            if outer and (earlier := outer.take(ANSWERED)):
                earlier.close()
            call.open()
            self._keep(outer, run_id, call)

    async def _astart(self, serialized: Any, given: Any, *, run_id: UUID, **details: Any) -> None:
        if outer := enclosing.get():
            await outer.apass_gate()
        if call := _starting(outer, serialized or {}, given, details):
            if outer and (earlier := outer.take(ANSWERED)):
                await earlier.aclose()
            await call.aopen()
            self._keep(outer, run_id, call)

    def _keep(self, outer: AgentCall | None, run_id: UUID, call: AgentCall) -> None:
        if outer and outer.is_open:
            outer.add(run_id, call)
        else:
            self._loose[run_id] = call
        if call.request and call.request.kind == "model":
            announced.set(call)
        if isinstance(outer, ModelTurn):
            outer.extra_headers.update(call.headers)

    def _ending(self, outcome: object, run_id: UUID) -> AgentCall | None:
        """The call to close now."""
        outer = enclosing.get()
        # A cancelled part may have left a thread behind, so it stays until the outer call ends.
        if isinstance(outcome, asyncio.CancelledError) or not outer:
            call = self._loose.pop(run_id, None)
        else:
            call = outer.take(run_id) or self._loose.pop(run_id, None)
        if outer and not call and isinstance(outcome, Exception):
            outer.last_error = outcome
        if not call or isinstance(outcome, BaseException):
            return call
        if not isinstance(outcome, LLMResult):
            call.result = ToolMessageFormat("", None).shown(outcome)
            return call
        call.usage = _usage(outcome) or call.estimate(None)
        if isinstance(outer, ModelTurn) and outer.is_open:
            outer.add(ANSWERED, call)
            return None
        return call

    def _end(self, outcome: object, *, run_id: UUID, **_: object) -> None:
        if call := self._ending(outcome, run_id):
            call.close(outcome if isinstance(outcome, BaseException) else None)

    async def _aend(self, outcome: object, *, run_id: UUID, **_: object) -> None:
        if call := self._ending(outcome, run_id):
            await call.aclose(outcome if isinstance(outcome, BaseException) else None)

    def _streaming(self, token: object, run_id: UUID, chunk: Any) -> AgentCall | None:
        outer = enclosing.get()
        if call := (outer and outer.find(run_id)) or self._loose.get(run_id):
            call.produced(token if isinstance(token, str) else str(token))
            for asked in getattr(getattr(chunk, "message", None), "tool_call_chunks", ()):
                call.produced(asked.get("args"))
        return outer or call

    def _token(self, token: object, *, run_id: UUID, chunk: Any = None, **_: object) -> None:
        if call := self._streaming(token, run_id, chunk):
            call.pass_gate()

    async def _atoken(self, token: object, *, run_id: UUID, chunk: Any = None, **_: object) -> None:
        if call := self._streaming(token, run_id, chunk):
            await call.apass_gate()

    on_chat_model_start = on_llm_start = on_tool_start = _either(_start, _astart)
    on_llm_end = on_llm_error = on_tool_end = on_tool_error = _either(_end, _aend)
    on_llm_new_token = on_stream_event = _either(_token, _atoken)


@functools.cache
def install() -> bool:
    """From now on, LangChain gives the callbacks to every model and tool in this process."""
    always: ContextVar[BaseCallbackHandler | None] = ContextVar("andon", default=_Callbacks())  # noqa: B039
    # Not inherited, it comes after the others, and so leaves none of them out when it raises.
    register_configure_hook(always, inheritable=False)
    return True


def _starting(
    outer: AgentCall | None, serialized: dict[str, Any], given: Any, details: dict[str, Any]
) -> AgentCall | None:
    """The call that is starting, unless the middleware has made it one or it is in no run."""
    parameters, metadata = details.get("invocation_params"), details.get("metadata") or {}
    if parameters and parameters.get("_type") == REPLAY:
        return None
    if not (run := outer.run if outer else run_of_node()):
        return None
    if parameters is None:
        name, id = serialized.get("name") or "", details.get("tool_call_id")
        scopes = frozenset([scope_of("tool", name)])
        if outer and scopes <= outer.scopes and (id or None) == (outer.id or None):
            _count_try(outer)
            return None
        _check_unguarded_tool(run, scopes, id)
        request = tool_request(run, name, id, details.get("inputs") or given)
    else:
        known = outer.name if isinstance(outer, ModelTurn) else serialized.get("name")
        name = metadata.get("ls_model_name") or known or "model"
        content, scopes = content_of(said_in(given), parameters.get("tools")), model_scopes([name])
        cap, vendor = metadata.get("ls_max_tokens"), metadata.get("ls_provider")
        request = model_request(name, content, cap, vendor)
    if outer and outer.is_open:
        return outer.part(scopes, request, stores=isinstance(outer, ModelTurn))
    return AgentCall(run, scopes, request)


def _count_try(call: AgentCall) -> None:
    """Later middleware may run a tool again within one call, which one approval does not allow."""
    call.tries += 1
    if call.tries > 1:
        if call.run.must_approve(call.scopes):
            raise call.last_error or UsageError("one approval allows a tool to run only once.")
        if call.stored:
            call.stored.use_up_approvals()


def _check_unguarded_tool(run: AgentRun, scopes: frozenset[str], id: object) -> None:
    """A tool that neither the middleware nor a `ToolNode` runs, so no attempt can resume it."""
    if run.must_approve(scopes):
        run.fail(error := UsageError(NO_WAITS))
        raise error
    # If a model has asked for it, a wait would repeat that agent, unless a step has stored it.
    if id and (around := journal.enclosing.get()):
        around.no_waits = NO_WAITS


def _usage(result: LLMResult) -> Usage | None:
    message: Any = next((getattr(g[0], "message", None) for g in result.generations if g), None)
    if not (told := getattr(message, "usage_metadata", None)):
        return None
    if told.get("total_cost") == 0:  # It came from LangChain's own cache.
        return Usage()
    read, written = told.get("input_token_details", {}), told.get("output_token_details", {})

    def total(ending: str) -> int:
        """OpenAI's service tiers put their names before the keys."""
        return sum(count or 0 for key, count in read.items() if key.endswith(ending))

    counts = {
        "input_tokens": told["input_tokens"],
        "output_tokens": told["output_tokens"],
        "cache_read_tokens": total("cache_read"),
        "cache_write_tokens": total("cache_creation") or total("_input_tokens"),
        "cache_write_1h_tokens": total("1h_input_tokens"),
        "input_audio_tokens": read.get("audio"),
        "output_audio_tokens": written.get("audio"),
    }
    model = message.response_metadata.get("model_name")
    return Usage({key: count for key, count in counts.items() if count}, model)
