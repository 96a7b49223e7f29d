"""Errors that a durable run has gone on from, which a replay must raise again."""

import contextlib
import json
import sys
from typing import Any

from andon.db.ops import Op
from andon.integrations.question import Question, unwrap, wrap
from andon.queue.current import CurrentJob
from andon.queue.journal import NESTED, Branch
from andon.queue.steps import Unit

FAILED = "(failed)"

_SIMPLE = (str, int, float, type(None))


def dump_error(error: BaseException) -> str:
    return json.dumps(_fields(error))


def load_error(text: str) -> Exception:
    return _rebuild(**json.loads(text))


def _fields(error: BaseException) -> dict[str, Any]:
    """Whatever handled it may go by its class, or by a simple attribute such as a status."""
    if not isinstance(error, Exception):  # It was cancelled, and its caller went on.
        error = TimeoutError("the call timed out")
    is_simple = all(isinstance(each, _SIMPLE) for each in error.args) and error.args
    return {
        "name": type(error).__name__,
        "classes": [
            [kind.__module__, kind.__name__]
            for kind in type(error).__mro__
            if _find(kind.__module__, kind.__name__) is kind
        ],
        "args": error.args if is_simple else [str(error)],
        "attributes": {key: each for key, each in vars(error).items() if isinstance(each, _SIMPLE)},
        "parts": [*map(_fields, error.exceptions)] if isinstance(error, ExceptionGroup) else [],
    }


def _rebuild(
    name: str, classes: list[Any], args: list[Any], attributes: dict[str, Any], parts: list[Any]
) -> Exception:
    given = [args[0], [_rebuild(**part) for part in parts]] if parts else args
    kinds = [kind for each in classes if (kind := _find(*each))]
    for start, kind in enumerate(kinds):
        with contextlib.suppress(Exception):
            if not start and (kind.__name__ != name or not all(issubclass(kind, k) for k in kinds)):
                kind = type(name, tuple(kinds), {})  # Its own class was made by a function.
            # Its `__init__` may want things that are not stored, such as a response.
            error: Exception = kind.__new__(kind, *given)
            error.args = tuple(given)
            vars(error).update(attributes)
            str(error)
            return error
    return RuntimeError(*args)


def _find(module: str, name: str) -> Any:
    """A class of errors. Nothing is imported for that."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind if isinstance(kind, type) and issubclass(kind, Exception) else None


class RunFailure:
    """Remembers that a durable run has ended in a call's error, if its job goes on from that.

    Otherwise a replay would make the call again. Should it then succeed, the handler would take
    another path, and its later runs would be given the replies of others.
    """

    def __init__(self, job: CurrentJob, run: Branch) -> None:
        self._job = job
        self._run = run
        self.key = run.key + NESTED + FAILED
        # The error of its last call, unless the run has been seen to go on.
        self.error: BaseException | None = None
        self.question: Question | None = None
        self._replayed: Exception | None = None

    def raise_if_stored(self) -> None:
        """For the first call of a replay that has no stored result."""
        if (entry := self._job.journal_of().stored.get(self.key)) and entry.result:
            self._replayed = self._replayed or load_error(unwrap(entry.result))
            raise self._replayed

    def save(self) -> Op[None]:
        error, self.error = self.error, None
        if error is not None and self._replayed is None:
            # As a reply, so that it is forgotten with those around it.
            with self._run.inside():
                unit = Unit(self._job, FAILED, "reply")
            yield from unit.save(wrap(dump_error(error), self.question))

    def settle(self, error: BaseException | None) -> Op[None]:
        """For the last run in its place, when the attempt has ended in `error`."""
        journal = self._job.journal_of()
        if journal.suspended:
            yield from self.save()
        elif error and self._replayed and self._replayed in (error, error.__cause__):
            yield from journal.forget([self.key])  # It has failed the job, which is to try again.
