"""A queue that deletes its finished jobs needs DELETE, and one that keeps them does not."""

import pytest

from andon.sight.watch import Watch
from tests.sight.cluster import DUE
from tests.sight.test_projects import audit, gets_a_row
from tests.support import until

LOCKED = "locked_at timestamptz"
DELETING = [
    (f"{LOCKED}, locked_by text, scheduled_at timestamptz", "locked_at IS NULL"),
    ("attempts int, reserved_at int, available_at int, queue text", "reserved_at IS NULL"),
    ('"runAt" timestamptz, "lockedUntil" timestamptz', '"lockedUntil" < now()'),
    ("run_at timestamptz, attempts int, last_error text, failed_at timestamp", "run_at <= now()"),
    ("created_at timestamptz", None),
    (
        "status text DEFAULT 'queued' CHECK (status IN ('queued', 'running', 'failed'))",
        "status = 'queued'",
    ),
]
KEEPING = [
    (f"{LOCKED}, sent_at timestamptz", "locked_at IS NULL"),
    (f"{LOCKED}, ok boolean", "locked_at IS NULL"),
    (f"{LOCKED}, result jsonb", "locked_at IS NULL"),
    (f"{LOCKED}, summary text", "locked_at IS NULL AND summary IS NULL"),
    ("claimed_at timestamptz", "claimed_at IS NULL"),
    ("next_run_at timestamptz", "next_run_at <= now()"),
    (
        "status text DEFAULT 'queued' CHECK (status IN ('queued', 'running', 'sent'))",
        "status = 'queued'",
    ),
    ("status text DEFAULT 'queued'", "status = 'queued'"),
]


def create(cluster, columns):
    cluster.run(
        f"CREATE TABLE mail_jobs (id serial PRIMARY KEY, payload jsonb, {columns});"
        "INSERT INTO mail_jobs DEFAULT VALUES; GRANT SELECT, UPDATE ON mail_jobs TO worker"
    )
    return cluster.connect()


@pytest.mark.parametrize(("columns", "due"), DELETING)
def test_a_table_that_cannot_mark_a_job_as_finished_needs_delete(cluster, columns, due):
    conn, watch = create(cluster, columns), Watch("mail_jobs", due)
    assert Watch("mail_jobs", due, writes="update").check(conn).healthy
    assert not audit(cluster).healthy
    for fault in ("", "ALTER TABLE mail_jobs ENABLE ROW LEVEL SECURITY"):
        cluster.run(fault)
        verdict = watch.check(conn)
        assert verdict.state == "blind" and "--writes update" in verdict.fix
        assert not gets_a_row(conn, "DELETE FROM mail_jobs RETURNING 1")
        cluster.run(verdict.fix)
        assert watch.check(conn).healthy
        assert gets_a_row(conn, "DELETE FROM mail_jobs RETURNING 1")


@pytest.mark.parametrize(("columns", "due"), KEEPING)
def test_a_table_that_may_keep_finished_jobs_does_not(cluster, columns, due):
    assert Watch("mail_jobs", due).check(create(cluster, columns)).healthy


def test_a_worker_may_delete_through_a_function(cluster):
    conn = create(cluster, LOCKED)
    cluster.run(
        "CREATE FUNCTION finish(job int) RETURNS void LANGUAGE sql SECURITY DEFINER "
        "AS 'DELETE FROM mail_jobs WHERE id = job'"
    )
    assert Watch("mail_jobs", "locked_at IS NULL").check(conn).healthy


@pytest.mark.parametrize(
    ("before_deletion", "state"), [("", "unproven"), ("UPDATE jobs SET status = 'done';", "idle")]
)
def test_a_queue_with_a_status_is_judged_by_its_past(cluster, before_deletion, state):
    with cluster.connect(cluster.server.url()) as earlier_worker:
        earlier_worker.execute(
            "INSERT INTO jobs (tenant) SELECT 'a' FROM generate_series(1, 20);"
            f"UPDATE jobs SET status = 'running'; {before_deletion} DELETE FROM jobs;"
            "INSERT INTO jobs (status) VALUES ('running')"
        )
    counted = "SELECT pg_stat_get_tuples_deleted('jobs'::regclass)"
    until(lambda: cluster.run(counted).fetchone()[0])
    conn = cluster.connect()
    assert Watch("jobs", DUE).check(conn).state == "idle"
    cluster.run("REVOKE DELETE ON jobs FROM worker")
    verdict = Watch("jobs", DUE).check(conn)
    assert verdict.state == state
    cluster.run(verdict.fix)
    assert Watch("jobs", DUE).check(conn).state == "idle"
