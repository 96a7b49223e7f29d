"""The first incident: a policy hides the jobs."""

import time

import psycopg

from andon.dev.demo import plain_workers
from andon.dev.demo.harness import Demo, LoggedProcess, until
from andon.sight.watch import Watch

EMAILS, EVERY = 200, 0.2

TABLE = """
CREATE TABLE emails (id serial PRIMARY KEY, status text DEFAULT 'pending', run_at timestamptz);
GRANT SELECT, UPDATE ON emails TO worker"""

POLICY = """\
ALTER TABLE {0} ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY signed_in ON {0} USING (current_setting('app.user', true) <> '');"""

WAITING = {
    "plain poller": f"SELECT count(*) FROM emails WHERE {plain_workers.DUE}",
    "Andon worker": "SELECT count(*) FROM andon.jobs WHERE run_at <= now()",
}


def run(demo: Demo) -> None:
    demo.title("1. The worker that looked idle")
    demo.explain(
        "Two workers send emails, each from its own queue in PostgreSQL: a plain poller, and an "
        "Andon worker. Five emails fall due for each of them every second."
    )
    demo.sql(TABLE, demo.owner)
    poller, worker = (
        demo.start_plain("poller", demo.worker),
        demo.start_worker("mailer", demo.worker),
    )
    until("the workers to start", lambda: poller.logged("idle") and worker.logged("idle"))
    times = f"(SELECT now() + n * interval '{EVERY} s' FROM generate_series(1, {EMAILS}) n) t (at)"
    demo.sql(
        f"INSERT INTO emails (run_at) SELECT at FROM {times};"
        f"SELECT andon.enqueue('send_email', run_at => at) FROM {times}"
    )
    _watch(demo, poller, worker, 2)

    demo.explain("Somebody tightens security: from now on, only signed-in users may see any row.")
    policies = "\n".join(POLICY.format(table) for table in ("emails", "andon.jobs"))
    demo.show(policies, "dim")
    demo.sql(policies, demo.owner)
    hidden_at = time.monotonic()
    alert = until("the alert", lambda: worker.logged("alert", hidden_at))[0]
    noticed = worker.last("alert") - hidden_at
    time.sleep(0.3)
    _watch(demo, poller, worker, 3)

    demo.explain(
        "A worker is not a signed-in user. The poller gets no error, only no rows, so it says idle "
        f"while emails pile up. Andon's worker raised this alert {noticed:.1f} s after the change:"
    )
    demo.show(f"{alert['kind']}\ncause: {alert['cause']}\nfix:   {_indented(alert['fix'])}", "red")
    demo.explain("Andon can also check the poller's own table, on the poller's own role:")
    with psycopg.connect(demo.worker, autocommit=True) as connection:
        verdict = Watch("emails", due=plain_workers.DUE).check(connection)
    demo.show(str(verdict), "red")

    demo.explain("Both fixes are run just as they were printed. Neither worker is restarted.")
    for fix in (alert["fix"], verdict.fix):
        demo.sql(fix, demo.owner)
    _watch(demo, poller, worker, 3)
    demo.end(poller, worker)
    demo.sql("SELECT andon.cancel(VARIADIC ARRAY(SELECT id FROM andon.jobs))")


def _indented(text: str) -> str:
    return text.replace("\n", "\n       ")


def _watch(demo: Demo, poller: LoggedProcess, worker: LoggedProcess, seconds: int) -> None:
    demo.show("\n" + "".join(f"{name:<42}" for name in WAITING).rstrip(), "bold")
    for _ in range(seconds):
        since = time.monotonic()
        time.sleep(1)
        # The poller's last line may be "idle" even in a second in which it has acted.
        polling = "working" if poller.logged("acted", since) else poller.lines[-1][1]["event"]
        states = (polling, _state(worker))
        cells = [
            f"says {state:<8} sent {len(process.logged('acted', since)):>2}   "
            f"waiting {demo.sql(query):>2}"
            for process, state, query in zip(
                (poller, worker), states, WAITING.values(), strict=True
            )
        ]
        demo.show("".join(f"{cell:<42}" for cell in cells).rstrip())


def _state(worker: LoggedProcess) -> str:
    states = [
        line["kind"] if line["event"] == "alert" else line["event"]
        for _, line in worker.lines
        if line["event"] in ("alert", "working", "idle")
    ]
    return str(states[-1])
