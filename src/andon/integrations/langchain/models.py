"""One turn of a LangChain model, and what can be told of a model before it is asked."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, TypeVar

from langchain_core.language_models import BaseChatModel, SimpleChatModel
from langchain_core.messages import LC_AUTO_PREFIX, ToolMessage

from andon.integrations.call import AgentCall
from andon.integrations.durable import StoredCall
from andon.integrations.perform import ResultFormat, Work, aperform, perform
from andon.integrations.run import AgentRun
from andon.stop.scopes import model_scopes

T = TypeVar("T")

# The key of a turn's last model call, which stays open so that its commit also stores the reply.
ANSWERED = "answered"

_BASE_MODELS = (BaseChatModel, SimpleChatModel)


class ModelTurn(AgentCall):
    """Is the gate around one turn of a model. Each attempt at it is a call within."""

    def __init__(self, run: AgentRun, name: str, stored: StoredCall | None) -> None:
        super().__init__(run, model_scopes([name]), None, stored)
        self.name = name
        # The model was given this very dict before its call had headers to put in it.
        self.extra_headers: dict[str, str] = {}

    def take_turn(
        self, ask: Work[T], format: ResultFormat[T], enter: Callable[[AgentCall, Work[T]], T]
    ) -> T:
        def stored(work: Work[T]) -> T:
            result = work()
            # Otherwise the commit that ends the model's call stores it.
            if self.stored and self.stored.text and not self.find(ANSWERED):
                self.run.adapter.app.database.run(self.stored.unit.save(self.stored.text))
            return result

        return perform(self, ask, format, lambda call, work: enter(call, lambda: stored(work)))

    async def atake_turn(
        self,
        ask: Work[Awaitable[T]],
        format: ResultFormat[T],
        enter: Callable[[AgentCall, Work[Awaitable[T]]], Awaitable[T]],
    ) -> T:
        async def stored(work: Work[Awaitable[T]]) -> T:
            result = await work()
            if self.stored and self.stored.text and not self.find(ANSWERED):
                await self.stored.unit.asave(self.stored.text)
            return result

        return await aperform(
            self, ask, format, lambda call, work: enter(call, lambda: stored(work))
        )


def model_name(model: object, settings: dict[str, Any]) -> str:
    fields = vars(getattr(model, "bound", model))
    for field in ("model", "model_name", "model_id", "deployment_name"):
        if isinstance(name := settings.get(field) or fields.get(field), str):
            return name
    return type(model).__name__


def said_in(prompts: Iterable[Any]) -> list[object]:
    """What a model is sent, without the ids that its messages get anew on each attempt."""
    return [_said(message) for message in _messages(prompts)]


def asked_in(prompts: Iterable[Any]) -> Iterator[object]:
    """The same, without the results of tools."""
    return (_said(each) for each in _messages(prompts) if not isinstance(each, ToolMessage))


def _messages(prompts: Iterable[Any]) -> Iterator[Any]:
    for prompt in prompts:
        yield from prompt if isinstance(prompt, list) else [prompt]


def _said(message: Any) -> object:
    content = getattr(message, "content", message)
    if isinstance(content, list):
        content = [_without_generated_id(block) for block in content]
    return content, getattr(message, "tool_calls", None)


def _without_generated_id(block: object) -> object:
    if isinstance(block, dict) and str(block.get("id")).startswith(LC_AUTO_PREFIX):
        return {**block, "id": None}
    return block


def model_needs_thread(model: object, streams: bool) -> bool:
    """It goes by the methods that LangChain documents for a model's author to write."""
    kind: Any = type(getattr(model, "bound", model))
    if not issubclass(kind, BaseChatModel):
        return False
    if streams and not _inherits(kind, "_astream"):
        return False
    return _inherits(kind, "_agenerate") or (streams and not _inherits(kind, "_stream"))


def _inherits(kind: type, method: str) -> bool:
    """Whether a model leaves a method to LangChain."""
    return any(getattr(kind, method) is getattr(base, method) for base in _BASE_MODELS)
