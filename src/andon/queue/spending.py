"""The calls that a job made, and the totals of any set of calls."""

from datetime import datetime
from decimal import Decimal

import msgspec

from andon.db.functions import call, call_json
from andon.db.ops import Op


class CallRecord(msgspec.Struct, frozen=True):
    """One request to a model or use of a tool. Its arguments and its reply are not part of it."""

    # "model" or "tool". "spend" is a cost that `permit.spend` recorded outside any call.
    kind: str
    name: str
    # "running", "finished", "failed" or "interrupted". "estimated" if the vendor never said what
    # it used, as when it was cut. "unknown" if its process vanished.
    state: str
    started_at: datetime
    finished_at: datetime | None
    input_tokens: int
    output_tokens: int
    # None if its model has no price.
    usd: Decimal | None
    attempt: int | None
    action: str | None


class Totals(msgspec.Struct, frozen=True):
    """What some calls did and cost. One in flight counts once it has ended."""

    # The model, tool or scope, where totals are grouped.
    name: str = ""
    usd: Decimal = Decimal(0)
    calls: int = 0
    model_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    failed: int = 0
    # The calls whose processes vanished, and the part of `usd` that is their holds.
    unknown: int = 0
    unknown_usd: Decimal = Decimal(0)
    # The calls whose cost is missing from `usd`, as their models have no price.
    unpriced: int = 0

    @property
    def tool_calls(self) -> int:
        return self.calls - self.model_calls

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens


def calls_of(job: int) -> Op[list[CallRecord]]:
    yield from call("close_vanished_calls")
    return (yield from call_json(list[CallRecord], "read_calls", job))


def usage_of(job: int) -> Op[Totals]:
    """With that of its descendants."""
    yield from call("close_vanished_calls")
    return (yield from call_json(Totals, "read_job_usage", job))
