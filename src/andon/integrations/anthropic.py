"""Hand-written loops on the `anthropic` client: `client = guarded(app, Anthropic(), ...)`."""

from andon.integrations.core import guard_tool
from andon.integrations.http import guarded

__all__ = ["guard_tool", "guarded"]
