"""The upkeep of calls and budgets. There is no leader: workers do it, and so does any process that
makes calls."""

import logging
from collections.abc import Sequence

from andon.calls.balance import Balance
from andon.db.functions import as_array, call, call_json
from andon.db.ops import Op
from andon.observe.alerts import Alerts
from andon.observe.log import event
from andon.stop.clock import clock

ROUND_SECONDS = 1.0
# After an outage, how long processes have to renew their calls before those count as vanished.
RECOVERY_SECONDS = 6.0
LONGEST_REST = 10.0
ALERT_KINDS = {80: "budget_low", 100: "budget_spent"}
CHANGES_IN_A_BATCH = 5000


class CallUpkeep:
    """Closes vanished calls, wakes parked jobs, makes budgets' stops, alerts, and sums usage."""

    def __init__(self) -> None:
        # The accounts that this process has alerted on, each with the percentage.
        self.warned: dict[str, int] = {}
        self._heard_at: float | None = None
        self._trusted_from = 0.0
        self._checked_at = self._look_at = 0.0

    def round(self, alerts: Alerts | None, ids: Sequence[str] = (), last: bool = False) -> Op[None]:
        """`ids` are this process's calls in flight. Its `last` round leaves nothing for later."""
        delivers = alerts.delivers if alerts else None
        before, self._heard_at = self._heard_at, float("-inf")
        look = (started := clock()) >= self._look_at or last
        due = yield from call_json(list[str], "renew_calls", as_array(ids), look, delivers)
        self._heard_at = clock()
        if look:
            # An old transaction makes this query slow, so it gets a twentieth of the time at most.
            self._look_at = started + min(20 * (self._heard_at - started), LONGEST_REST)
        if before is not None and self._heard_at - before > 3 * ROUND_SECONDS:
            self._trusted_from = self._heard_at + RECOVERY_SECONDS
        if "stop_spent_scopes" in due and (yield from call("stop_spent_scopes", not last)):
            yield from call("announce")
        if alerts and "take_budget_warnings" in due:
            yield from self._warn(alerts)
        if "close_vanished_calls" in due and clock() >= self._trusted_from:
            yield from close_vanished()
        if "wake_parked_jobs" in due:
            yield from call("wake_parked_jobs")
        if alerts and self.warned and clock() - self._checked_at > 2 * ROUND_SECONDS:
            yield from self._clear(alerts)
        deadline = clock() + (0 if last else ROUND_SECONDS / 2)
        while "sum_usage" in due and (yield from call("sum_usage")) == CHANGES_IN_A_BATCH:
            if clock() > deadline:
                break

    def rest(self) -> None:
        """No round follows for a while, and that is no outage."""
        self._heard_at = None

    def _warn(self, alerts: Alerts) -> Op[None]:
        taken = yield from call_json(
            list[tuple[int, Balance]], "take_budget_warnings", alerts.delivers
        )
        for percent, balance in taken:
            if percent == 100 and not balance.spent:
                continue
            if self.warned.get(balance.key, percent) != percent:
                alerts.forget(ALERT_KINDS[self.warned[balance.key]], _subject(balance.key))
            self.warned[balance.key] = percent
            headline = balance.headline() if percent == 100 else f"{balance.title()} is past 80%"
            kind, subject = ALERT_KINDS[percent], _subject(balance.key)
            alerts.forget(kind, subject)  # It may be of an allowance that has been raised since.
            alerts.fire(kind, headline, balance.cause(), balance.fix(), subject, "/budgets")

    def _clear(self, alerts: Alerts) -> Op[None]:
        self._checked_at, warned = clock(), dict(self.warned)
        used = yield from call_json(dict[str, float], "percent_used", list(warned))
        for key, percent in warned.items():
            if used.get(key, 0) < percent:
                del self.warned[key]
                alerts.clear(ALERT_KINDS[percent], _subject(key))


def _subject(key: str) -> str:
    return key.replace("\t", " ").strip()


def close_vanished() -> Op[None]:
    if count := (yield from call("close_vanished_calls")):
        text = f"{count} calls vanished with their processes. Each is charged its hold, as unknown"
        event("calls_vanished", text, logging.WARNING, calls=count)
