"""Known queues need no `due`. The first two schemas are the libraries' own."""

import subprocess
import sys

import pytest

from andon.sight.watch import Watch


def procrastinate():
    from procrastinate.schema import SchemaManager

    return SchemaManager.get_schema()


def pgqueuer():
    command = [sys.executable, "-m", "pgqueuer", "sql", "install"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


OBAN = """
CREATE TYPE phase AS ENUM ('available', 'scheduled', 'executing', 'retryable', 'completed');
CREATE TABLE oban_jobs (id bigserial PRIMARY KEY, state phase DEFAULT 'available', queue text,
    worker text, attempted_by text[], discarded_at timestamp,
    attempt int DEFAULT 0, max_attempts int DEFAULT 20,
    scheduled_at timestamp DEFAULT timezone('UTC', now()))"""
GRAPHILE = """
CREATE TABLE _private_jobs (id bigserial PRIMARY KEY, run_at timestamptz DEFAULT now(),
    attempts smallint DEFAULT 0, max_attempts smallint DEFAULT 25, locked_at timestamptz,
    locked_by text, revision int, flags jsonb,
    is_available boolean GENERATED ALWAYS AS
        (locked_at IS NULL AND attempts < max_attempts) STORED)"""
BOSS = """
CREATE TYPE phase AS ENUM ('created', 'retry', 'active', 'completed');
CREATE TABLE job (id uuid DEFAULT gen_random_uuid(), name text,
    state phase DEFAULT 'created', retry_limit int,
    singleton_key text, start_after timestamptz DEFAULT now()) PARTITION BY LIST (name);
CREATE TABLE job_common PARTITION OF job DEFAULT"""
PGMQ = """
CREATE TABLE q_mail (msg_id bigserial PRIMARY KEY, read_ct int DEFAULT 0, enqueued_at timestamptz,
    vt timestamptz DEFAULT now(), message jsonb)"""
RIVER = """
CREATE TYPE phase AS ENUM ('available', 'cancelled', 'completed', 'pending', 'running');
CREATE TABLE river_job (id bigserial PRIMARY KEY, state phase DEFAULT 'available', kind text,
    queue text DEFAULT 'default', scheduled_at timestamptz DEFAULT now(), finalized_at timestamptz,
    CHECK ((finalized_at IS NOT NULL) = (state IN ('cancelled', 'completed'))));
CREATE TABLE river_queue (name text, paused_at timestamptz)"""
QUE = """
CREATE TABLE que_jobs (id bigserial PRIMARY KEY, run_at timestamptz DEFAULT now(), job_class text,
    error_count int DEFAULT 0, finished_at timestamptz, expired_at timestamptz);
CREATE TABLE que_lockers (pid int)"""
SOLID = """
CREATE TABLE solid_queue_jobs (id bigserial PRIMARY KEY, queue_name text DEFAULT 'default',
    scheduled_at timestamp DEFAULT timezone('UTC', now()), finished_at timestamp);
CREATE TABLE solid_queue_ready_executions (id bigserial PRIMARY KEY, job_id int, queue_name text);
CREATE TABLE solid_queue_claimed_executions (id bigserial PRIMARY KEY, job_id int);
CREATE TABLE solid_queue_pauses (queue_name text)"""
QUEUES = {
    "que_jobs": (lambda: QUE, "DEFAULT VALUES"),
    "solid_queue_jobs": (lambda: SOLID, "DEFAULT VALUES"),
    "river_job": (lambda: RIVER, "DEFAULT VALUES"),
    "procrastinate_jobs": (procrastinate, "(queue_name, task_name) VALUES ('q', 't')"),
    "pgqueuer": (pgqueuer, "(priority, status, entrypoint) VALUES (0, 'queued', 'e')"),
    "oban_jobs": (lambda: OBAN, "DEFAULT VALUES"),
    "_private_jobs": (lambda: GRAPHILE, "DEFAULT VALUES"),
    "job": (lambda: BOSS, "DEFAULT VALUES"),
    "q_mail": (lambda: PGMQ, "DEFAULT VALUES"),
}
LATER = {"scheduled_at", "execute_after", "run_at", "start_after", "vt"}


@pytest.mark.parametrize("table", QUEUES)
def test_a_known_queue(cluster, table):
    _, job = QUEUES[table]
    install(cluster, table)
    conn, watch = cluster.connect(), Watch(table)
    conn.execute("SET timezone = 'America/Los_Angeles'")
    assert watch.check(conn).state == "idle"
    cluster.run(f"INSERT INTO {table} {job}")
    assert watch.check(conn).state == "working"
    assert Watch(table, trial=True).check(conn).state == "working"
    assert Watch(table, writes=["update", "delete"]).check(conn).state == "working"
    cluster.run(f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY")
    verdict = watch.check(conn)
    assert verdict.state == "blind"
    cluster.run(verdict.fix)
    assert watch.check(conn).state == "working"
    [column] = LATER & {each.name for each in cluster.run(f"TABLE {table}").description}
    cluster.run(f"UPDATE {table} SET {column} = now() + interval '2 days'")
    assert watch.check(conn).state == "idle"


GRAPHILE_QUEUES = """; ALTER TABLE _private_jobs ADD job_queue_id int;
CREATE TABLE _private_job_queues (id int, locked_at timestamptz)"""
WAITS = {
    "procrastinate's lock": (
        "procrastinate_jobs",
        """; INSERT INTO procrastinate_jobs (queue_name, task_name, lock, status)
            VALUES ('q', 't', 'x', 'doing'), ('q', 't', 'x', 'todo'), ('q', 't', 'x', 'todo')""",
        "UPDATE procrastinate_jobs SET status = 'succeeded' WHERE status = 'doing'",
    ),
    "pg-boss's dependency": (
        "job",
        "; ALTER TABLE job ADD blocked boolean; INSERT INTO job (blocked) VALUES (true)",
        "UPDATE job SET blocked = false",
    ),
    "Graphile Worker's named queue": (
        "_private_jobs",
        GRAPHILE_QUEUES
        + """; INSERT INTO _private_job_queues VALUES (1, now());
            INSERT INTO _private_jobs (job_queue_id) VALUES (1)""",
        "UPDATE _private_job_queues SET locked_at = NULL",
    ),
    "Que's running job": (
        "que_jobs",
        "; INSERT INTO que_jobs DEFAULT VALUES; SELECT pg_advisory_lock(1)",
        "SELECT pg_advisory_unlock(1)",
    ),
    "Solid Queue's running job": (
        "solid_queue_jobs",
        """; INSERT INTO solid_queue_jobs DEFAULT VALUES;
            INSERT INTO solid_queue_claimed_executions (job_id) VALUES (1)""",
        "DELETE FROM solid_queue_claimed_executions",
    ),
    "River's paused queue": (
        "river_job",
        "; INSERT INTO river_job DEFAULT VALUES; INSERT INTO river_queue VALUES ('default', now())",
        "UPDATE river_queue SET paused_at = NULL",
    ),
}


def install(cluster, table, more=""):
    cluster.run(QUEUES[table][0]() + more)
    for kind in ("TABLES", "SEQUENCES"):
        cluster.run(f"GRANT ALL ON ALL {kind} IN SCHEMA public TO worker")


@pytest.mark.parametrize("name", WAITS)
def test_a_job_that_rightly_waits_is_no_stall(cluster, name):
    table, jobs, release = WAITS[name]
    install(cluster, table, jobs)
    conn, watch, cached = cluster.connect(), Watch(table, unclaimed_after=0.001), Watch(table)
    assert [each.check(conn).state for each in (watch, cached) * 2] == ["idle"] * 4
    cluster.run(release)
    assert [each.check(conn).state for each in (watch, cached, watch)] == [
        "working",
        "working",
        "stalled",
    ]


@pytest.mark.parametrize("privilege", ["DELETE", "UPDATE"])
@pytest.mark.parametrize(
    ("queue", "named", "closed"),
    [
        ("que_jobs", "que_jobs", "que_jobs"),
        ("solid_queue_jobs", "solid_queue_jobs", "solid_queue_ready_executions"),
        ("solid_queue_jobs", "solid_queue_ready_executions", "solid_queue_ready_executions"),
    ],
)
def test_a_known_queue_that_deletes(cluster, queue, named, closed, privilege):
    install(cluster, queue, f"; INSERT INTO {named} DEFAULT VALUES")
    conn, watch = cluster.connect(), Watch(named)
    assert watch.check(conn).state == Watch(named, trial=True).check(conn).state == "working"
    cluster.run(f"REVOKE {privilege} ON {closed} FROM worker")
    verdict = watch.check(conn)
    assert verdict.state == "blind" and privilege in verdict.cause
    cluster.run(verdict.fix)
    assert watch.check(conn).state == "working"


def test_graphile_workers_view_stands_for_its_table(cluster):
    view = (
        "DROP TABLE jobs; CREATE VIEW jobs AS SELECT j.id FROM _private_jobs j, _private_job_queues"
    )
    install(cluster, "_private_jobs", f"{GRAPHILE_QUEUES}; {view}")
    conn, watch = cluster.connect(), Watch("jobs")
    assert [watch.check(conn).state for _ in range(2)] == ["idle"] * 2
    cluster.run("ALTER TABLE _private_job_queues ENABLE ROW LEVEL SECURITY")
    verdict = watch.check(conn)
    assert (verdict.state, verdict.table) == ("blind", "public._private_jobs")
