"""What an agent's run was first asked. It tells the run from others on a later attempt.

A question is the model, the instructions and the messages, of which the last is the prompt. Tools
and their results are left out: a deploy may change the one, and a replayed set has a new order.

A prompt often says what time it is, which makes it no other question. Any other date or time does,
as it may be all that tells two items of a list apart.
"""

import calendar
import re
from collections.abc import Container, Iterable
from datetime import UTC, datetime, time, timedelta

import msgspec

from andon.integrations.content import content_of, request_digest
from andon.queue.journal import Journal
from andon.stop.clock import clock

# A clock may be shown without its seconds.
SLACK = timedelta(minutes=1)

_RESULT = '"result":'
_STORED = re.compile(r'\{"question":(.*?),' + _RESULT)
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_TIMES = re.compile(
    rf"""(?=[\dADFJMNOSTW])(?<!\d)(?:
      (?P<stamp>\d{{4}}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:?\d\d)?)
    | (?P<unix>\d{{10}})(?:\d{{3}}|\.\d+)?
    | (?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)(?::\d\d(?:\.\d+)?)?(?:\ ?(?P<half>[AaPp])[Mm])?
    | (?P<date>\d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}}
        | {_MONTH}\ +\d\d?(?:,?\ \d{{4}})? | \d\d?\ {_MONTH}(?:\ \d{{4}})?)
    | (?P<weekday>Mon|Tue|Wed|Thu|Fri|Sat|Sun)(?:[a-z]*day)?\b
    )(?!\d)""",
    re.VERBOSE,
)


class StoredQuestion(msgspec.Struct, omit_defaults=True):
    # Of its text without `now`.
    digest: str
    # Those of its dates and times that were the present, by their places among them all.
    now: dict[int, str] = {}
    # The same for its last message alone.
    prompt: "StoredQuestion | None" = None


def wrap(result: str, question: "Question | None") -> str:
    """The text to store for a result."""
    asked = f'"question":{question.dump()},' if question else ""
    return f"{{{asked}{_RESULT}{result}}}"


def unwrap(text: str) -> str:
    return text[text.index(_RESULT) + len(_RESULT) : -1]


def load_question(text: str) -> StoredQuestion:
    return msgspec.json.decode(text, type=StoredQuestion)


def question_of(journal: Journal, key: str) -> StoredQuestion | None:
    """What a run's first reply, or its failure, was stored with."""
    entry = journal.stored.get(key)
    found = _STORED.match(entry.result or "") if entry else None
    return load_question(found[1]) if found else None


class Question:
    """Compares what a run asks now with what a stored run asked."""

    def __init__(self, asked: bytes, journal: Journal, prompt: bytes | None = None) -> None:
        self._prompt = Question(prompt, journal) if prompt else None
        self._text = asked.decode(errors="replace")
        self._times = list(_TIMES.finditer(self._text))
        # The attempt may have read the clock at any time since it began.
        now, age = datetime.now(UTC), timedelta(seconds=clock() - journal.began)
        span = now - age - SLACK, now + SLACK
        self._now = {n: each[0] for n, each in enumerate(self._times) if _is_within(each, *span)}
        self._digests: dict[frozenset[int], str] = {}

    @classmethod
    def of(cls, agent: object, messages: Iterable[object], journal: Journal) -> "Question":
        """`agent` is its model and its instructions."""
        said = list(messages)
        return cls(content_of(agent, said), journal, content_of(said[-1:]))

    def stored(self) -> StoredQuestion:
        prompt = self._prompt.stored() if self._prompt else None
        return StoredQuestion(self._digest(frozenset(self._now)), self._now, prompt)

    def dump(self) -> str:
        return msgspec.json.encode(self.stored()).decode()

    def repeats(self, earlier: StoredQuestion) -> bool:
        return earlier.digest == self._digest(frozenset(earlier.now)) and all(
            n in self._now or (n < len(self._times) and self._times[n][0] == then)
            for n, then in earlier.now.items()
        )

    def has_prompt_of(self, earlier: StoredQuestion) -> bool:
        return bool(self._prompt and earlier.prompt and self._prompt.repeats(earlier.prompt))

    def _digest(self, without: frozenset[int]) -> str:
        if without not in self._digests:
            self._digests[without] = request_digest(self._cut(without).encode())
        return self._digests[without]

    def _cut(self, places: Container[int]) -> str:
        pieces, start = [], 0
        for n, each in enumerate(self._times):
            if n in places:
                pieces.append(self._text[start : each.start()])
                start = each.end()
        return "\0".join([*pieces, self._text[start:]])


def _is_within(found: re.Match[str], start: datetime, end: datetime) -> bool:
    """Without an offset, it may be in UTC or in local time."""
    if found["unix"]:
        return start.timestamp() <= int(found["unix"]) <= end.timestamp()
    days = [moment.astimezone(zone) for moment in (start, end) for zone in (UTC, None)]
    if found["stamp"]:
        try:
            stamp = datetime.fromisoformat(found["stamp"])
        except ValueError:
            return False
        return any(start <= stamp.replace(tzinfo=stamp.tzinfo or d.tzinfo) <= end for d in days)
    if found["hour"]:
        hour = int(found["hour"])
        if found["half"]:
            hour = hour % 12 + 12 * (found["half"] in "Pp")
        shown = time(hour, int(found["minute"]))
        return any(start <= datetime.combine(day, shown, day.tzinfo) <= end for day in days)
    if found["date"]:
        return any(_is_on(found["date"], day) for day in days)
    return any(calendar.day_abbr[day.weekday()] == found["weekday"] for day in days)


def _is_on(date: str, day: datetime) -> bool:
    numbers = [int(each) for each in re.findall(r"\d+", date)]
    if month := re.search(_MONTH, date):
        is_in_month = month[0].startswith(calendar.month_abbr[day.month])
        return is_in_month and numbers in ([day.day], [day.day, day.year])
    return numbers == [day.year, day.month, day.day] or (
        numbers[2] in (day.year, day.year % 100)
        and numbers[:2] in ([day.day, day.month], [day.month, day.day])
    )
