"""A worker's sight of Andon's own tables: is an empty claim really an empty queue?"""

import msgspec

from andon.db.functions import as_array, blindness, call, call_json, explained
from andon.db.ops import Op, Query
from andon.errors import AndonError, Blind, DatabaseError, SetupError, Unreachable
from andon.sight import fixes
from andon.sight.verdict import State, Verdict
from andon.stop.clock import clock

STALL_SECONDS = 2.0
CLEAR_SECONDS = 3.0

LOCK_TIMEOUT = "55P03"
FIND_THE_LOCK = fixes.find_lock_holders("andon.jobs")
TRANSACTION_OF = (
    "SELECT virtualtransaction FROM pg_locks "
    "WHERE pid = $1::int AND relation = 'andon.jobs'::regclass LIMIT 1"
)


class Stall(AndonError):
    """Something that is due cannot be taken up."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause)
        self.fix = fix


class StuckJob(msgspec.Struct, frozen=True):
    id: int
    attempt: int
    # The server process that has it locked, if one does.
    pid: int | None


class StuckJobSearch(msgspec.Struct, frozen=True):
    """What `andon.stuck_job` returns."""

    job: StuckJob | None
    lockers: list[str]


def verdict_on(error: AndonError) -> Verdict:
    """What a failed statement says of a worker."""
    if isinstance(error, Blind):
        return Verdict(State.BLIND, error.cause, error.fix)
    if isinstance(error, Stall):
        return Verdict(State.STALLED, str(error), error.fix)
    # A refused login is an outage, which says nothing of what the worker can see.
    if isinstance(error, SetupError) and not isinstance(error, Unreachable):
        return Verdict(State.BLIND, str(error))
    if isinstance(error, DatabaseError) and error.sqlstate == LOCK_TIMEOUT:
        return Verdict(State.STALLED, "somebody holds a lock on Andon's tables", FIND_THE_LOCK)
    return Verdict(State.UNPROVEN, str(error))


def prove_sight(executor: str) -> Op[None]:
    """Raise `Blind` unless no policy applies and a canary gets through the claim's own path."""
    if blind := (yield from blindness()):
        raise blind
    if stage := (yield from call("canary", executor)):
        foreign_triggers = yield from explained(
            Query("SELECT name, fix FROM andon.foreign_triggers()")
        )
        suspects = ", ".join(name for name, _ in foreign_triggers)
        cause = f"a canary job's {stage} silently did nothing"
        fix = (
            "\n".join(fix for _, fix in foreign_triggers)
            or "-- Compare with `andon migrate --sql`."
        )
        raise Blind(f"{cause}; suspect {suspects}" if suspects else cause, fix)


class StallWatch:
    """Notices due jobs that stay visible and unclaimed, though a worker keeps asking for more."""

    def __init__(self) -> None:
        self.stuck_job: StuckJob | None = None
        self._stuck_job_since = self._looked_at = 0.0
        self._contended_since: float | None = None
        self._clear_at = float("-inf")
        self._lockers = "{}"
        self._fix = FIND_THE_LOCK

    def note_claim(self, contended: bool) -> None:
        self._contended_since = (self._contended_since or clock()) if contended else None

    def look(self, arrays: tuple[str, str, str], came_short: bool) -> Op[None]:
        """`came_short` says that a claim of everything has come up short since the last look."""
        seen = None
        if came_short:
            found = yield from call_json(StuckJobSearch, "stuck_job", *arrays, self._lockers)
            seen, self._lockers = found.job, as_array(found.lockers)
        rows = (yield Query(TRANSACTION_OF, [seen.pid])) if seen and seen.pid else ()
        self._fix = FIND_THE_LOCK
        if seen and seen.pid and rows:
            self._fix = fixes.end_transaction(seen.pid, rows[0][0])
        before, self.stuck_job = self.stuck_job, seen
        if not (seen and before and (seen.id, seen.attempt) == (before.id, before.attempt)):
            self._stuck_job_since = clock()
        self._looked_at = clock()
        if came_short:
            self._clear_at = float("-inf") if seen else self._looked_at

    @property
    def clear(self) -> bool:
        """Whether a recent look found no due job that the claims had passed over."""
        return clock() - self._clear_at < CLEAR_SECONDS

    @property
    def suspicious(self) -> bool:
        return bool(self.stuck_job or self._contended_since)

    @property
    def verdict(self) -> Verdict | None:
        if (job := self.stuck_job) and self._looked_at - self._stuck_job_since > STALL_SECONDS:
            cause = f"job {job.id} is due and visible, but no claim gets it"
            if job.pid:
                cause += f": server process {job.pid} has it locked"
            return Verdict(State.STALLED, cause, self._fix)
        if self._contended_since and clock() - self._contended_since > STALL_SECONDS:
            return Verdict(State.STALLED, "jobs under a limit stay locked", FIND_THE_LOCK)
        return None
