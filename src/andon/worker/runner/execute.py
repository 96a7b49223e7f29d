"""Running one job's handler, and working out how its attempt ended.

A worker's runners and the test worker both run their jobs through this.
"""

import asyncio
import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol

import msgspec

from andon.db.durations import seconds
from andon.db.functions import storable
from andon.errors import JobFailed, OverBudget, OverLimit, Retry, Stopped, UsageError
from andon.observe import traces
from andon.queue import result_codec
from andon.queue.attempts import AttemptEnd, JobBatch
from andon.queue.claim import Group
from andon.queue.current import CurrentJob, Kind, Setting, current_job
from andon.queue.signature import UnknownArgument
from andon.stop.guard import TurnedAway, is_mild, stop_in
from andon.stop.permit import current
from andon.worker.runner.failures import announce, describe, logging_mistakes

Handler = Callable[..., Any]
Arguments = dict[str, Any]


class JobHost(Setting, Protocol):
    """The process that jobs run in, as the code that runs them sees it."""

    def revoke(self, job: CurrentJob, why: Stopped) -> None:
        """A stop of a scope that is not the job's own has interrupted it."""

    def call(self, job: CurrentJob, handler: Handler, arguments: Arguments) -> Any:
        """Call a `def` handler on this thread."""

    async def call_on_thread(self, job: CurrentJob, handler: Handler, arguments: Arguments) -> Any:
        """Call a `def` handler on another thread."""


class JobExecutor:
    """It calls handlers. An attempt gives its result as JSON, or "" for None, or an `AttemptEnd`.

    A job that was interrupted ends as `stopped`. Whoever interrupted it may know better.
    """

    def __init__(
        self,
        app: Any,
        host: JobHost,
        complete: Callable[[Any], object],
        caught: tuple[type[BaseException], ...] = (BaseException,),
    ) -> None:
        """`complete` runs a coroutine, for a caller that is on no event loop.

        An exception that is not `caught` passes through, as one meant for a test must.
        """
        self._app = app
        self._host = host
        self._complete = complete
        self._caught = caught

    def unpack(self, group: Group, epoch: int) -> Iterator[tuple[CurrentJob, Handler, Arguments]]:
        """The handler is a plain function for `run` if the task's runner is "sync"."""
        task = self._app.tasks[group.task]
        kind, handler = Kind.of(self._host, task, group, epoch), task.function
        if not inspect.iscoroutinefunction(handler):
            handler = functools.partial(self._call_def, handler, task.spec.runner != "sync")
        if traces.active():
            handler = _traced(kind, handler)
        calls = task.signature.load(group.lines, len(group.ids))
        for id, arguments in zip(group.ids, calls, strict=True):
            if type(arguments) is dict:
                yield CurrentJob(id, kind), handler, arguments
            else:
                yield CurrentJob(id, kind), _reject, {"problem": arguments}

    def _call_def(self, function: Handler, threaded: bool, /, **arguments: Any) -> Any:
        call = self._host.call_on_thread if threaded else self._host.call
        return call(current_job(), functools.partial(_to_its_end, function), arguments)

    async def arun(
        self, job: CurrentJob, handler: Handler, arguments: Arguments
    ) -> str | AttemptEnd:
        current.set(job)
        try:
            job.check()
        except Stopped:
            return batch_of(job).not_begun(job.id)
        result = error = None
        try:
            result = await handler(**arguments)
        except self._caught as raised:
            error = raised
        if _forks:
            _leave_if_forked(job, error)
        if journal := job.journal:
            await journal.afinish(error)
        elif result is None and error is None and job.untouched():
            return ""
        end, failure = self._conclude(job, result, error)
        if failure is not None and isinstance(end, AttemptEnd):
            await self._atell(job.kind.task.name, end, failure)
        return end

    def run(self, job: CurrentJob, handler: Handler, arguments: Arguments) -> str | AttemptEnd:
        current.set(job)
        try:
            job.check()
        except Stopped:
            return batch_of(job).not_begun(job.id)
        result = error = None
        try:
            result = handler(**arguments)
        except self._caught as raised:
            error = raised
        if job.journal:
            job.journal.finish(error)
        end, failure = self._conclude(job, result, error)
        if failure is not None and isinstance(end, AttemptEnd):
            self._tell(job.kind.task.name, end, failure)
        return end

    def tell_imposed(self, task: str, end: AttemptEnd) -> None:
        """Tell the app of a failure that raised nothing, such as a timeout or a crash."""
        self._tell(task, end, JobFailed(str(end.error), end.id))

    async def atell_imposed(self, task: str, end: AttemptEnd) -> None:
        await self._atell(task, end, JobFailed(str(end.error), end.id))

    def _tell(self, task: str, end: AttemptEnd, error: BaseException) -> None:
        for hook in announce(self._app, task, end, error):
            with logging_mistakes(self._caught):
                if inspect.isawaitable(result := hook()):
                    self._complete(result)

    async def _atell(self, task: str, end: AttemptEnd, error: BaseException) -> None:
        for hook in announce(self._app, task, end, error):
            with logging_mistakes(self._caught):
                # Calling an async def on a thread only makes its coroutine.
                if inspect.isawaitable(result := await asyncio.to_thread(hook)):
                    await result

    def _conclude(
        self, job: CurrentJob, result: object, error: BaseException | None
    ) -> tuple[str | AttemptEnd, BaseException | None]:
        """How it ended, and the exception behind that if it failed."""
        if (stop := stop_in(error)) and not is_mild(stop):
            self._host.revoke(job, stop)
        if job.revoked:
            job.call_back()
            return interruption(job), None
        if isinstance(stop, OverBudget | OverLimit):  # It could not wait, and says why.
            return batch_of(job).failed(job.id, *describe(stop), may_retry=False), stop
        if end := _unfinished(job, stop):
            return end, None
        if isinstance(error, UnfitArguments) and isinstance(error.__cause__, UnknownArgument):
            return batch_of(job).unfit(job.id, storable(str(error))), None
        may_retry, delay = False, None
        try:
            if error is None:
                return "" if result is None else result_codec.dump(
                    result, job.kind.task.signature.returns
                ), None
            may_retry = not isinstance(error, UnfitArguments) and job.kind.task.retries_on(error)
            if isinstance(error, Retry) and error.after is not None:
                delay = seconds(error.after, "Retry's after")
        except Exception as mistake:
            may_retry = error is not None and isinstance(mistake, UsageError)
            mistake.__cause__ = error
            error = mistake.with_traceback(None) if error is None else mistake
        if isinstance(error, UnfitArguments):
            error = UsageError(str(error))
        texts = describe(error)
        return batch_of(job).failed(job.id, *texts, may_retry=may_retry, delay=delay), error


class UnfitArguments(Exception):
    """A job's stored arguments do not fit its task, which no retry would change."""


def _reject(problem: Exception) -> NoReturn:
    task = current_job().kind.task.name
    raise UnfitArguments(f'the arguments do not fit task "{task}": {problem}') from problem


def batch_of(job: CurrentJob) -> JobBatch:
    kind = job.kind
    counts = (kind.epoch, kind.attempt, kind.failures)
    return JobBatch(kind.task.spec, kind.queue, kind.scopes, *counts)


def interruption(job: CurrentJob) -> AttemptEnd:
    why = job.refusal or Stopped()
    end, journal = batch_of(job).stopped(job.id, str(why), why.epoch), job.journal
    if journal and journal.sleeps and not journal.has_lost_work:
        return msgspec.structs.replace(end, until=min(journal.sleeps))
    return end


def _unfinished(job: CurrentJob, stop: Stopped | None) -> AttemptEnd | None:
    """The end of an attempt that gave up its slot, to run again later."""
    journal = job.journal
    if journal and (wait := journal.suspended) and wait.waiting_for:
        scope = stop.scope if isinstance(stop, TurnedAway) else journal.stopped_scope
        if not stop or (scope and job.kind.task.spec.retries):
            return batch_of(job).waiting(job.id, wait.waiting_for, wait.until, scope)
    if isinstance(stop, TurnedAway):
        return batch_of(job).turned_away(job.id, str(stop), stop.scope, stop.epoch)
    if stop:
        return batch_of(job).handed_back(job.id, str(stop))
    return batch_of(job).handed_back(job.id, None) if journal and journal.suspended else None


def _to_its_end(function: Handler, /, **arguments: Any) -> Any:
    job, error = current_job(), None
    try:
        if inspect.iscoroutine(result := function(**arguments)):
            return asyncio.run(result)  # An async def behind a plain decorator.
        return result
    except BaseException as raised:
        error = raised
        raise
    finally:
        _leave_if_forked(job, error)
        del error


# In a process that a job forked, that job. Asking for the process id would cost each job a call.
_forks: list[object] = []


def _note_fork() -> None:
    if (permit := current.get()) and permit.job:
        _forks.append(permit.job)


os.register_at_fork(after_in_child=_note_fork)


def _leave_if_forked(job: CurrentJob, error: BaseException | None) -> None:
    """A child that returns from the handler must not go on to be a second runner."""
    if job in _forks:
        exit_child(error)


def exit_child(error: BaseException | None) -> NoReturn:
    code = error.code if isinstance(error, SystemExit) else error
    os._exit(code & 0xFF if isinstance(code, int) else int(code is not None))


def _traced(kind: Kind, handler: Handler) -> Handler:
    def span() -> contextlib.AbstractContextManager[Any]:
        name, id = kind.task.name, current_job().id
        about: dict[str, Any] = {"task": name, "job": id, "queue": kind.queue}
        return traces.span(f"job {name}", kind.trace, "consumer", attempt=kind.attempt, **about)

    def traced(**arguments: Any) -> Any:
        with span():
            return handler(**arguments)

    async def atraced(**arguments: Any) -> Any:
        with span():
            return await handler(**arguments)

    return traced if kind.task.spec.runner == "sync" else atraced
