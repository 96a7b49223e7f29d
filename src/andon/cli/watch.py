"""`andon watch`: repeats the audit, and alerts."""

import contextlib
import signal
import time
from typing import Annotated

import typer

from andon.cli import audit, common
from andon.db.durations import seconds
from andon.db.login import connect_with_backoff
from andon.db.url import describe, resolve
from andon.errors import AndonError, DatabaseError, LoginRefused, Unreachable, UsageError
from andon.observe import health, health_server, log
from andon.observe.alerts import Alerts
from andon.sight.audit import Audit
from andon.sight.lookout import HEADLINES, VerdictReporter
from andon.sight.result import worst
from andon.sight.verdict import State, Verdict

HEARTBEAT_SECONDS = 60.0
# A round that is this much overdue is hanging.
HUNG_SECONDS = 60.0


def watch(
    context: typer.Context,
    table: audit.Table = None,
    due: audit.Due = None,
    only: audit.Only = None,
    role: audit.Role = None,
    settings: audit.Settings = None,
    writes: audit.Writes = None,
    claim: audit.Claim = None,
    via: audit.Via = None,
    statuses: audit.Statuses = None,
    canary: audit.Canary = None,
    database: audit.Database = None,
    trial: audit.Trial = False,
    patience: audit.Patience = "1",
    timeout: audit.Timeout = "2",
    interval: Annotated[
        str, typer.Option(metavar="SECONDS", help="The pause between checks.")
    ] = "2",
    unclaimed_after: Annotated[
        str, typer.Option(metavar="SECONDS", help="Alert when due jobs wait this long. 0: never.")
    ] = "60",
    webhook: Annotated[
        str | None, typer.Option(metavar="URL", help="For alerts. Default: ANDON_ALERT_WEBHOOK.")
    ] = None,
    deadman: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Pinged while all is well. Default: ANDON_DEADMAN_URL."),
    ] = None,
    http: common.Http = None,
    db: common.Db = None,
    json: common.Json = False,
) -> None:
    """Audit without end, beside a worker in any language, and alert when it cannot get its jobs."""
    if not 0 < (pause := seconds(interval, "--interval")) <= 86_400:
        raise UsageError(f"--interval must be above 0 and at most a day, not {interval}.")
    checks = audit.build(context.params)
    url = resolve(db)
    log.configure(json=json)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as cleanup:
        alerts = Alerts(f"andon watch of {describe(url)}", webhook=webhook, deadman=deadman)
        cleanup.callback(alerts.close)
        loop = WatchLoop(checks, url, alerts, pause)
        if http:
            server = cleanup.enter_context(health_server.serve(http, loop.health))
            log.event("http", "serving health and metrics", port=server.port)
        loop.run()


class WatchLoop:
    """Repeats an audit, reports its verdicts, and reconnects when it has to."""

    def __init__(self, checks: Audit, url: str, alerts: Alerts, interval: float) -> None:
        self._checks = checks
        self._url = url
        self._alerts = alerts
        self._interval = interval
        self._reporter = VerdictReporter(alerts, HEARTBEAT_SECONDS)
        self._states: dict[str, State] = {}
        self._state = State.UNPROVEN
        self._ended_at = time.monotonic()
        self._has_run = False

    def health(self) -> health.Health:
        live = time.monotonic() - self._ended_at < self._interval + HUNG_SECONDS
        return health.Health(live, self._state)

    def run(self) -> None:
        while True:
            try:
                with connect_with_backoff(self._url) as conn:
                    while True:
                        report = self._checks.run(conn, queues_only=True)
                        self._report([each.verdict for each in report.findings])
                        time.sleep(self._interval)
            except AndonError as error:
                # At the start it is a typing mistake. Later it is a fault, such as a dropped table.
                outage = isinstance(error, DatabaseError) and not isinstance(error, LoginRefused)
                if not (self._has_run or outage):
                    raise
                self._state = State.CUT_OFF if isinstance(error, Unreachable) else State.UNPROVEN
                self._reporter.report(describe(self._url), Verdict(self._state, str(error)))
                self._ended_at = time.monotonic()
                time.sleep(self._interval)

    def _report(self, verdicts: list[Verdict]) -> None:
        states = {verdict.table: verdict.state for verdict in verdicts}
        if not self._has_run:
            log.event("watching", f"watching {len(states)} of the tables in {describe(self._url)}")
        for subject in {describe(self._url), *self._states} - set(states):
            for kind in HEADLINES:
                self._alerts.clear(kind, subject)
        for verdict in verdicts:
            known = self._states.get(verdict.table)
            if verdict.state is State.WORKING and not (known and known.healthy):
                log.event(
                    "working", "due jobs can be claimed", table=verdict.table, role=verdict.role
                )
            self._reporter.report(verdict.table, verdict)
        self._alerts.alive()
        self._states, self._state = states, (worst(*verdicts) or verdicts[0]).state
        self._ended_at, self._has_run = time.monotonic(), True
