"""Holds the executors' logs against what the receipts said."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

NEVER = math.inf
# Cut off, work must have ceased within the lease plus this.
FREEZE_SECONDS = 1.0


@dataclass
class Stop:
    """Its times are when the operator had learned each thing, or was about to ask for it."""

    scope: str
    asked_at: float
    epoch: int = 0
    recorded_at: float = NEVER
    resume_asked_at: float = NEVER
    # When each state was first seen, and each executor first acknowledged and reported its end.
    states: dict = field(default_factory=dict)
    acknowledged: dict = field(default_factory=dict)
    stopped: dict = field(default_factory=dict)

    def first(self, *states):
        return min(self.states.get(state, NEVER) for state in states)


def check(acts, stops, rewinds, lease):
    """The violations, and counts that show how much there was to check."""
    by_scope, counts, violations = defaultdict(list), Counter(), []
    for stop in stops:
        by_scope[stop.scope].append((stop, lost_at(rewinds, stop.asked_at, stop.recorded_at)))
    for act in acts:
        counts[act["kind"]] += 1
        for scope in act.get("scopes", ()):
            for stop, lost in by_scope[scope]:
                # Work that began before the resume is revoked for good.
                if act["begun"] < stop.resume_asked_at and act["at"] > stop.asked_at:
                    if rule := _broken_rule(act, stop, lost, lease):
                        violations.append(f"{rule}: stop {stop.epoch} of {scope}, {act}")
                    elif act["kind"] == "effect" and _is_late(act, stop, lost, 0):
                        counts["effects within 1 s after presumed"] += 1
    return violations, counts


def lost_at(rewinds, asked_at, answered_at):
    """When the database may have lost what it was told between these times."""
    times = [each.at for each in rewinds if each.since < answered_at and asked_at < each.until]
    return min(times, default=NEVER)


def _broken_rule(act, stop, lost, lease):
    at, by = act["at"], act["by"]
    if act["kind"] == "start" and at > _acknowledged_at(stop, by):
        return "a start after its executor acknowledged"
    if act["kind"] == "effect" and at > stop.stopped.get(by, NEVER):
        return "an effect after its executor reported the work gone"
    if at > lost:  # Nothing binds an executor that never heard of a stop that was lost.
        return None
    if act["kind"] == "start" and at > stop.first("sealed", "presumed", "quiet"):
        return "a start after the seal"
    if act["kind"] == "start" and at > stop.recorded_at + lease:
        return "a start on a grant older than its lease"
    if act["kind"] == "effect" and at > stop.first("quiet"):
        return "an effect after quiet"
    if act["kind"] == "effect" and _is_late(act, stop, lost, FREEZE_SECONDS):
        return "an effect of work that should be frozen"
    if act["kind"] == "commit" and at > stop.first("presumed", "quiet"):
        return "a fenced commit after a final receipt"
    return None


def _acknowledged_at(stop, by):
    """In this life or an earlier one: it must remember, whatever the database forgets."""
    slot, _, life = by.rpartition("-")
    return min(stop.acknowledged.get(f"{slot}-{each}", NEVER) for each in range(int(life) + 1))


def _is_late(act, stop, lost, allowance):
    """A guard process is its user's own, and nothing freezes it."""
    freezable = not act["by"].startswith("guard")
    return freezable and stop.first("presumed") + allowance < act["at"] < lost
