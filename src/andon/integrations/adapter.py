"""The options that every adapter takes, and the guard for a hand-written loop's tools."""

from andon.app import App
from andon.calls.call import CallGuard
from andon.calls.prices import list_price
from andon.calls.usage import Request
from andon.db.durations import Duration, seconds
from andon.errors import UsageError
from andon.integrations.tool_names import ListedTools, ToolNames
from andon.stop import scopes as scope_names
from andon.stop.guard import DEFAULT_WAIT, Guard
from andon.stop.scopes import scope_of


class Adapter:
    """Holds the settings that all runs of one adapter share."""

    def __init__(
        self,
        app: App,
        scopes: tuple[str, ...],
        record_arguments: bool = False,
        wait: Duration = DEFAULT_WAIT,
        durable: bool = False,
        rerun: ToolNames = (),
        approve: ToolNames = (),
    ) -> None:
        if not isinstance(app, App):
            raise UsageError(f"the first argument is your andon.App, not a {type(app).__name__}.")
        self.app = app
        self.scopes = scope_names.scopes(scopes)
        self.record_arguments = record_arguments
        self.wait = seconds(wait, "wait")
        self.listed = ListedTools(rerun, approve)
        self.durable = bool(durable or self.listed.approve)

    def __deepcopy__(self, memo: object) -> "Adapter":
        """Frameworks copy what they are given, and an app is not to be copied."""
        return self


class FrameworkAdapter:
    """Gives the adapters of the three agent frameworks their one constructor."""

    def __init__(
        self,
        app: App,
        *scopes: str,
        durable: bool = False,
        rerun: ToolNames = (),
        approve: ToolNames = (),
        record_arguments: bool = False,
        wait: Duration = DEFAULT_WAIT,
    ) -> None:
        self._adapter = Adapter(app, scopes, record_arguments, wait, durable, rerun, approve)
        self._prepare()

    def _prepare(self) -> None:
        """Check the framework's version, and hook into it."""
        raise NotImplementedError


def guard_tool(app: App, name: str, ref: object = None, arguments: object = None) -> Guard:
    """The guard for one tool call of a hand-written loop, whatever name the model has asked for.

    With `arguments`, the call counts towards a budget on repeats.
    """
    request = Request("tool", name or "tool", ref, arguments=arguments)
    return CallGuard(app.executor, frozenset([scope_of("tool", name)]), request, DEFAULT_WAIT)


def warm_up() -> None:
    """A worker calls this before it forks, so that its runners share the list of prices."""
    list_price("")
