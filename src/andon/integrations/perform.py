"""What every adapter does with a call: replay it, or get it approved, make it and store it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from pydantic_core import to_jsonable_python

from andon.calls.usage import Usage
from andon.db.database import Database
from andon.db.ops import Op, Pause
from andon.errors import GiveUp, Stopped, UsageError
from andon.integrations.call import AgentCall, enclosing
from andon.integrations.replay_errors import is_replay_error
from andon.integrations.run import ToolPlace
from andon.queue import step_codec
from andon.queue.current import CurrentJob
from andon.queue.job import Approval
from andon.stop.guard import is_mild

T = TypeVar("T")

Work = Callable[[], T]


class ResultFormat(Generic[T]):
    """Tells how one kind of result of one framework is stored and recorded."""

    def dump(self, result: T) -> str:
        """As JSON. Where its types cannot be rebuilt, what the model is shown of it is stored."""
        try:
            return dump_exactly(result)
        except UsageError:
            return dump_exactly(self.shown(result))

    def load(self, text: str, database: Database) -> T:
        return step_codec.load(text, Any, database)  # type: ignore[no-any-return]

    def shown(self, result: T) -> object:
        """What the model gets of a tool's result. Repeats are told by it."""
        return plain(result)

    def usage(self, result: T) -> Usage | None:
        return None

    def is_failure(self, result: T) -> bool:
        """Whether a tool has reported an error as its result."""
        return False

    def answer_in(self, error: Exception) -> Exception | None:
        """If the framework tells the model of a tool's error, what a replay must raise."""
        return None

    def denied(self, message: str) -> T:
        """The result of a tool call that a person has refused."""
        return message  # type: ignore[return-value]


def dump_exactly(value: object) -> str:
    return step_codec.dump(value, Any, "its result")


def plain(value: object) -> Any:
    return to_jsonable_python(value, fallback=str, bytes_mode="base64", inf_nan_mode="strings")


def within(call: AgentCall, work: Work[T]) -> T:
    with call:
        return work()


async def awithin(call: AgentCall, work: Work[Awaitable[T]]) -> T:
    async with call:
        return await work()


def perform(
    call: AgentCall,
    work: Work[T],
    format: ResultFormat[T],
    enter: Callable[[AgentCall, Work[T]], T] = within,
) -> T:
    """The call's result. `enter` does the work inside the call."""
    database = call.run.adapter.app.database

    def noted() -> T:
        try:
            return note(call, work(), format)
        except Exception as error:
            _note_error(call, error, format)
            raise

    place = _take_place(call)
    try:
        with _Before(call):
            text = database.run(call.stored.recall()) if call.stored else None
        if text is not None:
            call.release(None)
            return format.load(text, database)
        if call.run.must_approve(call.scopes):
            with _Before(call), call.inside():
                answer = _job_to_ask(call).approve(*_question(call))
            if not answer:
                return _deny(call, answer, format)
        return enter(call, noted)
    except (Stopped, Exception) as error:
        database.run(_let_tools_finish(call, place, error))
        raise
    finally:
        call.run.tools.pop(call, None)


async def aperform(
    call: AgentCall,
    work: Work[Awaitable[T]],
    format: ResultFormat[T],
    enter: Callable[[AgentCall, Work[Awaitable[T]]], Awaitable[T]] = awithin,
) -> T:
    database = call.run.adapter.app.database

    async def noted() -> T:
        try:
            return note(call, await work(), format)
        except Exception as error:
            _note_error(call, error, format)
            raise

    place = _take_place(call)
    try:
        if (text := await arecall(call)) is not None:
            return format.load(text, database)
        if call.run.must_approve(call.scopes):
            with _Before(call), call.inside():
                answer = await _job_to_ask(call).aapprove(*_question(call))
            if not answer:
                return _deny(call, answer, format)
        return await enter(call, noted)
    except (Stopped, Exception) as error:
        await database.arun(_let_tools_finish(call, place, error))
        raise
    finally:
        call.run.tools.pop(call, None)


async def arecall(call: AgentCall) -> str | None:
    """A call's stored result. Without one, the call must be opened next."""
    if not (stored := call.stored):
        return None
    with _Before(call):
        if stored.replays:
            await stored.unit.journal.aload()
        if (text := await stored.unit.job.database.arun(stored.recall())) is not None:
            call.release(None)
            await asyncio.sleep(0)  # A long replay must not hold up the loop's other jobs.
        return text


def note(call: AgentCall, result: T, format: ResultFormat[T]) -> T:
    """Tell an open call its result."""
    call.usage = format.usage(result)
    if call.request and call.request.kind == "tool":
        with contextlib.suppress(ValueError):
            call.result = format.shown(result)
        if format.is_failure(result):
            call.failure = RuntimeError("the tool reported an error")
    if (stored := call.stored) and stored.replays:
        try:
            stored.keep(format.dump(result))
        except (ValueError, RecursionError) as error:
            if call.run.adapter.durable and not (call.run.store and call.run.store.inherits):
                # A retry would only make the call again.
                problem = GiveUp(
                    f'"{stored.unit.name}" was made, but cannot be stored: {error} Have the tool '
                    "return plain data, or list it in rerun=[...]."
                )
                call.run.fail(problem)
                raise problem from None
    return result


def _job_to_ask(call: AgentCall) -> CurrentJob:
    if not call.run.store:
        raise UsageError(
            f'tool "{_question(call)[0]}" needs an approval, which only a job can wait for. '
            "Run the agent in a task."
        )
    return call.run.store.job


def _question(call: AgentCall) -> tuple[str, object]:
    assert call.request
    return call.request.name, call.request.arguments


def _deny(call: AgentCall, answer: Approval, format: ResultFormat[T]) -> T:
    call.release(None)
    reason = f" The reason given: {answer.reason}" if answer.reason else ""
    return format.denied(f"The call was denied by a person.{reason}")


class _Before:
    """Is around all that comes before a call is opened, and ends the call if that fails."""

    def __init__(self, call: AgentCall) -> None:
        self._call = call

    def __enter__(self) -> None:
        if (error := self._call.run.hit or self._call.run.error) is not None:
            self._call.release(error)
            raise error

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        call = self._call
        if isinstance(error, Stopped):
            call.run.end(error)
        elif isinstance(error, Exception) and not (call.stored and call.stored.text):
            call.run.fail(error)  # It is not a tool's own error, replayed.
        call.release(error)


def _note_error(call: AgentCall, error: Exception, format: ResultFormat[T]) -> None:
    call.result = f"{type(error).__name__}: {error}"
    if is_replay_error(error):
        call.run.fail(error)
    # An error that a stop has caused is no answer.
    if not (stored := call.stored) or call.run.error or call.permit.revoked:
        return
    if stored.replays and (answer := format.answer_in(error)):
        stored.keep_error(answer)
    elif stored.unit.kind == "tool":
        stored.has_own_error = stored.unit.journal.is_own_error(error)


def _take_place(call: AgentCall) -> ToolPlace:
    place = ToolPlace(enclosing.get(), call.stored)
    if call.request and call.request.kind == "tool":
        call.run.tools[call] = place
    return place


def _let_tools_finish(call: AgentCall, place: ToolPlace, error: BaseException) -> Op[None]:
    """A framework cancels the siblings of a tool that is refused or fails the run, and the next
    attempt would make them again."""
    run, refused = call.run, isinstance(error, Stopped)
    run.tools.pop(call, None)

    def is_busy(other: ToolPlace) -> bool:
        is_waiting = other.stored and other.stored.unit.parked
        # A call around this one cannot finish first, and so is no sibling.
        return other.within is place.within and (refused or not is_waiting)

    if isinstance(error, Stopped):
        waits = is_mild(error)
    else:  # If the error was stored, the model is told of it, and the run goes on.
        waits = bool(run.store and run.store.replays and place.stored and not place.stored.text)
        if waits and place.stored and place.stored.has_own_error:
            yield from place.stored.forget_last_replies()
    while waits and any(map(is_busy, list(run.tools.values()))) and not run.revoked:
        yield Pause(0.005)
