"""What `andon run` and its gateway say to each other. Closing the socket ends the gateway."""

from andon.process.channel import Message
from andon.run.gateway.routes import Route


class GatewaySettings(Message):
    """To the gateway, first. They hold secrets, which a command line would show to others."""

    url: str
    name: str
    scopes: frozenset[str]
    lease: float
    routes: list[Route]
    # It is under another `andon run`, whose gateway may be its upstream.
    nested: bool


class ProgramStarting(Message):
    """To the gateway: the program is about to start, perhaps again."""


class GatewayUsed(Message):
    """From the gateway: the program has sent its first model request."""


class Notice(Message):
    """From the gateway: something that the program's user should know."""

    text: str


class BudgetSpent(Message):
    """From the gateway: a budget has refused a request."""


class CallsFinished(Message):
    """From the gateway: no call is in flight any more, so the program can be ended."""
