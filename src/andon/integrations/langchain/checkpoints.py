"""Finds a durable run's place in its job, also when a checkpointer resumes it in the middle.

A checkpointer skips the calls that it has saved, so counting them would start again. Each reply
therefore carries its own place, as a mark in its metadata.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from langchain_core.messages import AIMessage, BaseMessage, RemoveMessage, ToolMessage

from andon.errors import UsageError
from andon.integrations.content import digest
from andon.integrations.durable import RunStore, is_in_a_tool
from andon.integrations.langchain.models import asked_in, said_in
from andon.integrations.langchain.state import graph_path, is_checkpointed
from andon.integrations.question import Question, load_question
from andon.integrations.run import AgentRun

MARK = "andon_reply"


class Mark(NamedTuple):
    """Where a stored reply is: in the messages, among the runs, and among its run's replies."""

    at: int
    run: int
    reply: int
    # What the run was asked, if this is its first reply.
    question: str = ""


def place(run: AgentRun, messages: Sequence[BaseMessage], begins: bool) -> list[RemoveMessage]:
    """Open the run's store. If it `begins` with an input, returns the messages to take back."""
    if run.store or not (store := _open(run, run.adapter.durable)) or not store.durable:
        return []
    store.label = _label(store.checkpointed)
    marks = _marks(store, messages) if store.checkpointed else []
    if marks and not begins:
        store.begin(lambda _: marks[-1].run)
        store.replies = marks[-1].reply
        return []

    def first_of(number: int) -> Mark | None:
        return next((mark for mark in marks if mark.run == number), None)

    def choose(number: int) -> int:
        # The handler has skipped those runs, having seen in the thread that they are done.
        while (first := first_of(number)) and not _has_same_input(store, messages, first):
            number += 1
        return number

    store.begin(choose)
    if not (first := first_of(store.number)):
        return []
    # The handler has run again from the top. The input would stand twice in the thread, perhaps
    # between a tool call and its result. So the run's messages go, and its replay restores them.
    store.replies = first.reply - 1
    return [RemoveMessage(message.id or "") for message in messages[first.at :]]


def place_in_own_graph(run: AgentRun) -> None:
    """In a graph made by hand, each tool call is a run, and only a checkpointer can resume it."""
    store = _open(run, durable=False)
    if store and run.adapter.durable and not (store.checkpointed or store.inherits):
        raise UsageError(
            "durable=True cannot store the model's replies in a graph made by hand. Use "
            "create_agent, or compile the graph with a checkpointer."
        )


def mark(store: RunStore, reply: AIMessage) -> None:
    if store.durable and store.checkpointed:
        asked = f" {store.question.dump()}" if store.question and not store.replies else ""
        reply.response_metadata[MARK] = f"{_tag(store)} {store.number} {store.replies + 1}{asked}"


def _open(run: AgentRun, durable: bool) -> RunStore | None:
    if store := run.open_store(durable):
        store.checkpointed = is_checkpointed()
    return store


def _label(checkpointed: bool) -> str:
    """An agent in a node of a larger graph is known by that node, as nodes run in any order."""
    path = graph_path()
    if is_in_a_tool() or not path:
        return ""
    # A task's id tells two visits to a node apart, but only a checkpointer keeps it.
    return digest(path if checkpointed else re.sub(r":[^|]*", "", path))


def _tag(store: RunStore) -> str:
    return digest([store.job.id, store.place])


def _marks(store: RunStore, messages: Sequence[BaseMessage]) -> list[Mark]:
    tag = _tag(store)
    fields = (str(each.response_metadata.get(MARK, "")).split(" ", 3) for each in messages)
    return [
        Mark(at, int(its[1]), int(its[2]), *its[3:])
        for at, its in enumerate(fields)
        if its[0] == tag
    ]


def _has_same_input(store: RunStore, messages: Sequence[BaseMessage], first: Mark) -> bool:
    """Whether the newest message is the one that a run began with."""
    if first.reply > 1 or not first.at:  # A summary has taken the place of its beginning.
        return True
    began_with = messages[first.at - 1]
    if isinstance(began_with, ToolMessage) or said_in([began_with]) == said_in(messages[-1:]):
        return True
    question = Question.of(None, asked_in(messages[-1:]), store.job.journal_of())
    return bool(first.question) and question.has_prompt_of(load_question(first.question))
