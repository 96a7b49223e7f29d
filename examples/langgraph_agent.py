"""A LangGraph agent that a stop ends, and that goes on from its checkpoint when started again.

It needs the extra `langchain` and `langgraph-checkpoint-sqlite`, and no API key. With
ANDON_DATABASE_URL set:

    andon stop tool:publish
    python examples/langgraph_agent.py      # it researches, and is stopped before it publishes
    andon resume tool:publish --epoch 1
    python examples/langgraph_agent.py      # it publishes, without researching again

It keeps its checkpoints in checkpoints.sqlite, in the current directory.
"""

import sys

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.sqlite import SqliteSaver

import andon
from andon.integrations.langchain import GuardMiddleware

app = andon.App()


def research(topic: str) -> str:
    """Collect notes on a topic."""
    print(f"researched {topic}")
    return "Anybody on the line may pull the cord."


def publish(topic: str) -> str:
    """Publish the article on a topic."""
    print(f"published {topic}")
    return "It is online."


class Scripted(BaseChatModel):
    """Stands in for a model. Give the agent a name such as "openai:gpt-5" instead."""

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, **options):
        last = messages[-1]
        tool = "research" if last.type == "human" else {"research": "publish"}.get(last.name)
        call = {"name": tool, "args": {"topic": "andon cords"}, "id": f"call-{len(messages)}"}
        reply = AIMessage("", tool_calls=[call]) if tool else AIMessage("The article is out.")
        return ChatResult(generations=[ChatGeneration(message=reply)])


with SqliteSaver.from_conn_string("checkpoints.sqlite") as checkpoints:
    agent = create_agent(
        Scripted(),
        [research, publish],
        middleware=[GuardMiddleware(app, "agent:writer")],
        checkpointer=checkpoints,
    )
    thread = {"configurable": {"thread_id": "article"}}
    # With no input, LangGraph goes on from where the thread had got to.
    unfinished = agent.get_state(thread).next
    request = None if unfinished else {"messages": ["Write about andon cords."]}
    try:
        print(agent.invoke(request, thread)["messages"][-1].content)
    except andon.Stopped as stop:
        print(f"stopped: {stop}")
        sys.exit(77)
