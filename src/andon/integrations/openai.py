"""Hand-written loops on the `openai` client: `client = guarded(app, OpenAI(), ...)`."""

from andon.integrations.core import guard_tool
from andon.integrations.http import guarded

__all__ = ["guard_tool", "guarded"]
