"""How a process is doing, as `--http` reports it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from andon.observe.spending import Spending

# Stopped is healthy, as somebody asked for it. Any state that is not listed is unhealthy.
HEALTHY = frozenset({"working", "idle", "stopped"})


@dataclass(frozen=True)
class Health:
    """One look at a process. Counters are totals since it started."""

    live: bool
    """False only if a restart would help."""
    state: str
    epoch: int = 0
    running: int = 0
    stops: int = 0
    finished: Mapping[tuple[str, str, str], int] = field(default_factory=dict)
    """Attempts that ended, by queue, task and outcome."""
    seconds: Mapping[tuple[str, str], float] = field(default_factory=dict)
    """Time spent in those attempts, by queue and task."""
    depth: Mapping[str, int] = field(default_factory=dict)
    """Due jobs, by queue."""
    oldest_due: Mapping[str, float] = field(default_factory=dict)
    """Seconds for which the oldest due job has waited, by queue."""
    served: Sequence[tuple[str, str]] = ()
    """The queues and tasks whose attempts can end here, the likeliest first."""
    spending: Spending | None = None

    @property
    def healthy(self) -> bool:
        return self.live and self.state in HEALTHY
