"""The methods of `App` that look at jobs and change what governs them."""

from datetime import tzinfo
from typing import Any, Unpack

from andon.calls import budgets, totals
from andon.calls.why import explain
from andon.db.database import Database
from andon.db.durations import Duration
from andon.db.money import Money
from andon.db.ops import Op
from andon.db.sync_async import awaitable, blocking
from andon.errors import UsageError
from andon.queue import job as jobs
from andon.queue import limits, manage, schedules, search
from andon.queue.job import Approval, Job, job_id, retry_from
from andon.queue.limits import Limit
from andon.queue.schedules import Schedule
from andon.queue.search import Filters, JobSummary
from andon.queue.spending import Totals
from andon.queue.why import Why
from andon.status import Status, read_status
from andon.stop import commands

JobOrId = int | Job[Any]


class Management:
    """The part of an app that needs only its database: jobs, schedules, limits and budgets."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._typo_warnings = budgets.TypoWarnings()

    def _job(self, job: JobOrId) -> Op[Job[Any]]:
        """A job as it is now."""
        record = yield from jobs.read(job_id(job), step_results=True)
        return Job(record.id, self.database, record=record)

    def _jobs(
        self, *, limit: int | None = 50, before: JobOrId | None = None, **filters: Unpack[Filters]
    ) -> Op[list[JobSummary]]:
        """The newest jobs that match every filter, and whose ids are below `before`."""
        return search.jobs(filters, limit, None if before is None else job_id(before))

    def _why(self, job: JobOrId) -> Op[Why]:
        """The one reason that a job is not running, and what to do about it."""
        return explain(job_id(job))

    def _cancel(self, *jobs: JobOrId) -> Op[list[int]]:
        """Cancel jobs and their descendants. Returns the ids of those that had not yet ended."""
        return search.change("cancel", [job_id(job) for job in jobs])

    def _retry(self, *jobs: JobOrId, from_step: str | None = None) -> Op[list[int]]:
        """Run failed, stopped, cancelled or delayed jobs now. Returns the ids of those it moved.

        With `from_step`, one job that is not running forgets that step and those after it.
        """
        if from_step is not None:
            ids = [job_id(job) for job in jobs]
            yield from retry_from(ids, from_step)
            return ids
        return (yield from search.change("retry", [job_id(job) for job in jobs]))

    def _delete(
        self, *jobs: JobOrId, dry_run: bool = False, **filters: Unpack[Filters]
    ) -> Op[list[int]]:
        """Delete ended jobs with their descendants and all their data. Returns the ids."""
        return search.delete_all([job_id(job) for job in jobs], filters, dry_run)

    def _schedules(
        self, *, task: str | None = None, scope: str | None = None
    ) -> Op[list[Schedule]]:
        """Those made by `task.schedule`, and those of tasks that have a `cron`."""
        return schedules.read(task, scope)

    def _unschedule(self, name: str) -> Op[bool]:
        """Remove a schedule, and say whether there was one. Its jobs stay."""
        return schedules.remove(name)

    def _signal(self, job: JobOrId, name: str, payload: object = None) -> Op[None]:
        """Send what `job.wait_for(name)` waits for. It is kept until then."""
        return manage.signal(job_id(job), name, payload)

    def _approve(
        self,
        job: JobOrId,
        name: str | None = None,
        *,
        approved: bool = True,
        digest: str | None = None,
        reason: str | None = None,
        who: str | None = None,
    ) -> Op[Approval]:
        """Answer a job's pending approval: with `digest`, only if its details are those."""
        return manage.approve(job_id(job), approved, name, digest, reason, commands.whoever(who))

    def _approvals(self, job: JobOrId | None = None) -> Op[list[Approval]]:
        """Those that are pending, the oldest first."""
        return manage.pending_approvals(None if job is None else job_id(job), None)

    def _limits(self) -> Op[list[Limit]]:
        """Every limit that is set."""
        return limits.limits()

    def _limit(
        self, scope: str, *, concurrency: int | None = None, rate: str | None = None
    ) -> Op[None]:
        """Replace the limit on a scope, or on `KIND:*`. With neither number, remove it."""
        return limits.set_limit(scope, concurrency, rate)

    def _budget(
        self,
        scope: str,
        *,
        usd: Money | None = None,
        calls: int | None = None,
        failures: int | None = None,
        repeats: int | None = None,
        jobs: int | None = None,
        per: Duration | None = None,
        timezone: str | tzinfo | None = None,
        then: str | None = None,
        clear: bool = False,
    ) -> Op[None]:
        """Cap each meter that is given, on a scope or on `KIND:*`, `per` day unless told otherwise.

        With `clear`, remove the scope's budgets instead: all of them, or those with this `per`.
        """
        caps = dict(usd=usd, calls=calls, failures=failures, repeats=repeats, jobs=jobs)  # noqa: C408
        if not clear:
            yield from budgets.set_budget(scope, caps, per, timezone, then)
            return (yield from self._typo_warnings.check(scope))
        if any(cap is not None for cap in caps.values()):
            raise UsageError("clear=True removes budgets, so it takes no amounts.")
        yield from budgets.clear_budget(scope, per)

    def _budgets(self, scope: str | None = None) -> Op[list[budgets.Budget]]:
        """Every budget, or those that govern one scope, with what is used."""
        return budgets.budgets(None if scope is None else [scope])

    def _usage(self, scope: str = "all", since: totals.Since | None = None) -> Op[Totals]:
        """What the calls under a scope did and cost, since a time or so long ago."""
        return totals.totals(scope, since)

    def _status(self) -> Op[Status]:
        """The stops in force, the executors, the queues, and whatever needs a person."""
        return read_status(self.database.address)

    job, ajob = blocking(_job), awaitable(_job)
    jobs, ajobs = blocking(_jobs), awaitable(_jobs)
    why, awhy = blocking(_why), awaitable(_why)
    cancel, acancel = blocking(_cancel), awaitable(_cancel)
    retry, aretry = blocking(_retry), awaitable(_retry)
    signal, asignal = blocking(_signal), awaitable(_signal)
    approve, aapprove = blocking(_approve), awaitable(_approve)
    limit, alimit = blocking(_limit), awaitable(_limit)
    limits, alimits = blocking(_limits), awaitable(_limits)
    approvals, aapprovals = blocking(_approvals), awaitable(_approvals)
    delete, adelete = blocking(_delete), awaitable(_delete)
    schedules, aschedules = blocking(_schedules), awaitable(_schedules)
    unschedule, aunschedule = blocking(_unschedule), awaitable(_unschedule)
    budget, abudget = blocking(_budget), awaitable(_budget)
    budgets, abudgets = blocking(_budgets), awaitable(_budgets)
    usage, ausage = blocking(_usage), awaitable(_usage)
    status, astatus = blocking(_status), awaitable(_status)
