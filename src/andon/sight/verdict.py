"""What a check concludes."""

from dataclasses import dataclass
from enum import StrEnum


class State(StrEnum):
    WORKING = "working"
    IDLE = "idle"
    BLIND = "blind"
    STALLED = "stalled"
    UNPROVEN = "unproven"
    STOPPED = "stopped"
    CUT_OFF = "cut_off"

    @property
    def healthy(self) -> bool:
        """Sight is proven, whether or not anything is due."""
        return self in (State.WORKING, State.IDLE)


@dataclass(frozen=True, slots=True)
class Verdict:
    """A state, why it holds, and what to do about it.

    `fix` can always be run as SQL: advice, and what no SQL can change, are `--` comments in it.
    """

    state: State
    cause: str = ""
    fix: str = ""
    table: str = ""
    role: str = ""

    @property
    def healthy(self) -> bool:
        return self.state.healthy

    def __str__(self) -> str:
        lines = [f"{self.state}: {self.table}" if self.table else str(self.state)]
        for label, text in (("cause: ", self.cause), ("fix:   ", self.fix)):
            if text:
                lines.append(label + text.replace("\n", "\n       "))
        return "\n".join(lines)
