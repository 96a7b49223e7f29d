"""The durable runs of one job, step or tool call, which are known by their order.

That holds only while they run in turn, and each is asked what the stored run of its number was.
"""

import re
from collections import defaultdict
from functools import cached_property

from andon.integrations.question import Question, question_of
from andon.integrations.replay_errors import OVERLAP, ChangedRunUsageError, OverlapUsageError
from andon.integrations.stored_errors import FAILED, RunFailure
from andon.queue.journal import NESTED, Journal


class RunOrder:
    """The durable runs that one attempt has begun in one place."""

    def __init__(self, journal: Journal, place: str, is_in_a_tool: bool) -> None:
        """`place` is the key of each run, up to its number."""
        self.place = place
        self.latest = 0
        self.running: set[int] = set()
        # That of the latest run.
        self.failure: RunFailure | None = None
        self._journal = journal
        self._is_in_a_tool = is_in_a_tool
        self._overlapped = False
        # The key of the first run that was asked something else.
        self._changed: str | None = None
        # The keys of those that kept their prompt, but not what came before it, by that prompt.
        self._same_prompt: dict[str, str] = {}

    def begin(self, number: int) -> None:
        self.latest = number
        self._overlapped |= bool(self.running)

    def raise_if_overlapped(self, number: int) -> None:
        self._overlapped |= self.latest != number
        if self._overlapped:
            raise OverlapUsageError(OVERLAP)

    def raise_if_changed(self, key: str, question: Question, checkpointed: bool) -> None:
        """For the latest run, whose first reply or failure has this key."""
        earlier = question_of(self._journal, key)
        if earlier and not question.repeats(earlier):
            # A tool's list often differs only in instructions, but a thread may lose its history.
            goes_by_prompt = checkpointed or not self._is_in_a_tool
            if goes_by_prompt and earlier.prompt and question.has_prompt_of(earlier):
                self._same_prompt.setdefault(earlier.prompt.digest, key)
            else:
                self._changed = self._changed or key
        if self._same_prompt and (prompt := (asked := earlier or question.stored()).prompt):
            (questions := self._questions[prompt.digest]).add(asked.digest)
            # New instructions, as after a deploy, matter if the prompt does not tell runs apart.
            if len(questions) > 1:
                self._changed = self._changed or self._same_prompt.get(prompt.digest)
        # The only run of a job or a step is known by that, as a step is by its name.
        if self._changed and (self._is_in_a_tool or self.latest > 1 or self._has_stored(2)):
            raise ChangedRunUsageError(self._changed)

    @cached_property
    def _questions(self) -> defaultdict[str, set[str]]:
        """The digests of the runs' questions, by those of their prompts."""
        questions: defaultdict[str, set[str]] = defaultdict(set)
        first = re.compile(rf"{re.escape(self.place)}\d+\){NESTED}(reply 1|{re.escape(FAILED)})")
        for key in filter(first.fullmatch, list(self._journal.stored)):
            if (asked := question_of(self._journal, key)) and asked.prompt:
                questions[asked.prompt.digest].add(asked.digest)
        return questions

    def _has_stored(self, number: int) -> bool:
        inside = f"{self.place}{number}){NESTED}"
        return any(key.startswith(inside) for key in list(self._journal.stored))
