"""Why the supervisor is ending a job, and how an attempt came out."""

from dataclasses import dataclass

import msgspec

from andon.queue.attempts import AttemptEnd, JobBatch
from andon.stop.gate import Stop


@dataclass(frozen=True, slots=True)
class Interruption:
    """Why a running job is being ended, and what is stored once it is gone."""

    # None if the job is no longer this worker's, so that there is nothing to store.
    end: AttemptEnd | None
    why: str

    @property
    def final(self) -> bool:
        """False if the job would run again, which a later stop must still prevent."""
        return self.end is None or self.end.kind in ("stopped", "cancelled")


class Ended(msgspec.Struct, frozen=True):
    """An attempt that is over."""

    batch: JobBatch
    end: AttemptEnd
    # The supervisor decided it, so the app has seen no exception.
    imposed: bool = False
    # It died only because it shared a process with work that had to be killed.
    bystander: bool = False


def stop_message(stop: Stop) -> str:
    return f'"{stop.scope}" was stopped at epoch {stop.epoch}'
