"""Keeps an invocation's run in its graph's state, where no checkpoint stores it."""

import threading
from typing import Annotated, Any, NotRequired, Self

from langchain.agents.middleware import AgentState
from langchain.agents.middleware.types import PrivateStateAttr
from langchain_core.runnables.config import var_child_runnable_config
from langgraph._internal import _constants
from langgraph.channels import UntrackedValue
from langgraph.constants import CONFIG_KEY_CHECKPOINTER

from andon.integrations.adapter import Adapter
from andon.integrations.run import AgentRun

KEY = "andon"


class Invocation(dict[str, object]):
    """Holds one invocation's runs. To whoever streams or stores the state, it is an empty dict."""

    __slots__ = ("adapter", "lock", "runs")

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.runs: dict[Adapter, AgentRun] = {}
        # Parallel tools may be the first to come to a run that resumes.
        self.lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()

    def run(self, adapter: Adapter) -> AgentRun:
        with self.lock:
            return self.runs.get(adapter) or self.runs.setdefault(adapter, AgentRun(adapter))


class _RunChannel(UntrackedValue[Invocation]):
    """LangGraph makes it anew for each invocation, also for one that resumes from a checkpoint.

    It is read before each node and told of the end, when the last node's writes are already saved.
    So it can end a run between any two nodes, and lose nothing. Hooks could not: each is a node.
    """

    adapter: Adapter

    def from_checkpoint(self, checkpoint: object) -> Self:
        channel = type(self)(self.typ)
        channel.key, channel.value = self.key, Invocation(self.adapter)
        return channel

    def copy(self) -> Any:
        """Edges read a copy before their node's writes are saved, so that one must not raise."""
        plain: UntrackedValue[Invocation] = UntrackedValue(self.typ)
        plain.key, plain.value = self.key, self.value
        return plain

    def update(self, values: object) -> bool:
        """A sub-agent's state may be written to its parent's, but its run is its own."""
        return False

    def get(self) -> Invocation:
        self.finish()
        return super().get()

    def finish(self) -> bool:
        for run in list(getattr(self.value, "runs", {}).values()):
            run.raise_if_ended()
        return False


def state_schema(of: Adapter) -> type[AgentState[Any]]:
    class Channel(_RunChannel):
        adapter = of

    class State(AgentState[Any]):
        andon: NotRequired[Annotated[Invocation, Channel, PrivateStateAttr]]

    return State


def messages_in(state: object) -> list[Any]:
    if isinstance(state, list):
        return state
    found = state.get("messages") if isinstance(state, dict) else getattr(state, "messages", None)
    return found or []


def graph_path() -> str:
    """Tells the invocation of the graph whose node is running from others in the same one."""
    return str(configured().get("checkpoint_ns", "")).rpartition("|")[0]


def is_checkpointed() -> bool:
    return bool(configured().get(CONFIG_KEY_CHECKPOINTER))


def configured() -> dict[str, Any]:
    """What LangGraph has told the node that is running."""
    return (var_child_runnable_config.get() or {}).get("configurable") or {}


def run_of_node() -> AgentRun | None:
    """The run of the node that is running, for code that is not given the state."""
    if not (read := configured().get(_constants.CONFIG_KEY_READ)):
        return None
    try:
        invocation = read(KEY, False)
    except KeyError:
        return None
    return invocation.run(invocation.adapter) if isinstance(invocation, Invocation) else None


def can_read_state() -> bool:
    return isinstance(_constants.CONFIG_KEY_READ, str)
