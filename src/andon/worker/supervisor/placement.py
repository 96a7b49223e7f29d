"""Which runner gets which job, and which runners are started for that."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import msgspec

from andon.queue.claim import Group
from andon.stop.clock import clock
from andon.worker.supervisor.capacity import RESERVED_SECONDS, StartTimer, most_runners
from andon.worker.supervisor.handle import RunnerHandle

IDLE_SECONDS = 60.0
# The suspects of a crash are spread over this many runners, so each round narrows them as much.
MAX_APART = 16


@dataclass(frozen=True)
class PoolLimits:
    """How many runners there are, and when one is retired."""

    concurrency: int
    processes: int
    drain: float
    max_jobs: int | None
    max_memory: int | None


class Placement:
    """It knows which runners are open for a job, chooses among them, and asks for more."""

    def __init__(
        self,
        kinds: set[str],
        limits: PoolLimits,
        runners: Mapping[int, RunnerHandle],
        starts: StartTimer,
        start: Callable[[str, int], RunnerHandle],
    ) -> None:
        """`start` starts a runner of a kind, for the suspects of so many crashes."""
        self._kinds = kinds
        self._limits = limits
        self._runners = runners
        self._starts = starts
        self._start = start
        one_job_runners = limits.concurrency if kinds - {"shared"} else 0
        self._most_runners = most_runners(one_job_runners + limits.processes * ("shared" in kinds))
        # Kept even when idle: the shared runners, or else one runner to show that it starts.
        self._standing = ("shared", limits.processes) if "shared" in kinds else (min(kinds), 1)
        # By kind, those that are ready for a job, and since when.
        self._open: defaultdict[str, dict[RunnerHandle, float]] = defaultdict(dict)

    @property
    def is_complete(self) -> bool:
        """Whether the standing runners are all ready, so that the first jobs are spread evenly."""
        kind, count = self._standing
        return len(self._open[kind]) >= count

    def offer(self, runner: RunnerHandle) -> None:
        """It has become ready, or has finished jobs."""
        state, most = runner.state, self._limits.max_memory
        if state.crashes:
            if not state.running:
                state.retire("its suspects have ended", clock(), routine=True)
        elif most and state.has_finished_a_job and runner.memory() > most:
            state.retire("it has outgrown --max-memory", clock())
            state.drain()
        elif state.accepting and (state.kind == "shared" or not state.running):
            self._open[state.kind][runner] = clock()

    def withdraw(self, runner: RunnerHandle) -> None:
        self._open[runner.state.kind].pop(runner, None)

    def first_open(self) -> RunnerHandle | None:
        return next(itertools.chain.from_iterable(self._open.values()), None)

    def room(self, want: int) -> dict[str, int | None]:
        """The kinds whose ready runners can take fewer than `want` jobs, and how many they can.

        None means that no more of that kind will be ready soon, so that others should go first.
        """
        room: dict[str, int | None] = {}
        for kind in self._kinds:
            if (ready := len(self._open[kind])) < (1 if kind == "shared" else want):
                ages = self._starts.ages(kind, clock())
                spare = len(self._runners) < self._most_runners or self._idle_besides(kind)
                coming = min(ages) < RESERVED_SECONDS if ages else spare
                room[kind] = ready if ready or coming else None
        return room

    def prepare(self, kind: str, jobs: int) -> None:
        """See that this many due jobs will each have a runner, besides those that are at work."""
        if kind != "shared":
            missing = jobs - len(self._open[kind]) - len(self._starts.ages(kind, clock()))
            for _ in range(min(missing, spare := self._most_runners - len(self._runners))):
                self._start(kind, 0)
            for runner in self._idle_besides(kind)[: max(missing - spare, 0)]:
                runner.state.retire("another kind needs its place", clock(), routine=True)

    def _idle_besides(self, kind: str) -> list[RunnerHandle]:
        return [runner for other in self._kinds - {"shared", kind} for runner in self._open[other]]

    def start_standing(self) -> None:
        kind, count = self._standing
        for _ in range(count - len(self._accepting(kind, 0))):
            self._start(kind, 0)

    def retire_idle(self) -> None:
        for kind in self._kinds - {"shared"}:
            for runner, since in itertools.islice(self._open[kind].items(), 1):
                if clock() - since > IDLE_SECONDS and len(self._runners) > 1:
                    runner.state.retire("it was idle", clock(), routine=True)

    def place(self, kind: str, group: Group) -> Iterator[tuple[RunnerHandle, Group]]:
        """Share the jobs out. The caller assigns each part before it asks for the next."""
        most = self._limits.max_jobs
        alone = kind != "shared" or group.crashes
        parts = _split(group, len(group.ids) if alone else self._limits.processes)
        while parts:
            part, runner = parts.pop(), self._choose(kind, group.crashes)
            if most and len(part.ids) > (quota := most - runner.state.jobs_assigned):
                parts.append(_slice(part, slice(quota, None)))
                part = _slice(part, slice(quota))
            yield runner, part
            if most and runner.state.jobs_assigned >= most:
                # Its jobs finish in it. Moved at their next step, they could be moved for ever.
                runner.state.retire("it has had --max-jobs", clock(), routine=True)
            if not runner.state.accepting:
                self.withdraw(runner)

    def _choose(self, kind: str, crashes: int) -> RunnerHandle:
        if kind != "shared":
            return self._open[kind].popitem()[0] if self._open[kind] else self._start(kind, 0)
        if crashes:
            candidates = self._accepting(kind, crashes)
            spare = len(candidates) < MAX_APART and len(self._runners) < self._most_runners
        else:
            candidates, spare = list(self._open[kind]) or self._accepting(kind, 0), False
        if spare or not candidates:
            return self._start(kind, crashes)
        return min(candidates, key=lambda each: each.state.running)

    def _accepting(self, kind: str, crashes: int) -> list[RunnerHandle]:
        return [
            each
            for each in self._runners.values()
            if (each.state.kind, each.state.crashes) == (kind, crashes) and each.state.accepting
        ]


def _split(group: Group, parts: int) -> list[Group]:
    """The first part comes last."""
    if (parts := min(parts, len(group.ids))) <= 1:
        return [group]
    lines = group.lines.split("\n")
    return [
        msgspec.structs.replace(group, ids=group.ids[n::parts], lines="\n".join(lines[n::parts]))
        for n in reversed(range(parts))
    ]


def _slice(group: Group, which: slice) -> Group:
    lines = "\n".join(group.lines.split("\n")[which])
    return msgspec.structs.replace(group, ids=group.ids[which], lines=lines)
