"""A queue's statistics are nearly always wrong. No everyday call may then read a whole index.

ANALYZE finds a busy queue all but empty, whatever its size on disk, and a plan that was made for
an empty one is still in use when a backlog arrives.
"""

import psycopg
import pytest

MANY = 30_000
# Other people's jobs, in every index.
FILL = """
INSERT INTO andon.jobs (id, enqueued_at, run_at, stage, lane, priority, limits_version, queue, task,
                        arguments, parent, unique_key)
SELECT %(first)s + n, now(), 'infinity', stage::andon.stage, CASE stage WHEN 'parked' THEN 'x' END,
       0, 0, 'other', 'other', '{}', 1000 + n, concat(%(first)s, ' ', n)
FROM generate_series(1, %(count)s) n, LATERAL (SELECT (ARRAY['ready', 'parked', 'waiting'])[n %% 3 + 1]) s (stage)
"""  # noqa: E501
TAKES = "'{default}', '{t}', '{}', ''"
READ = """SELECT sum(pg_stat_get_xact_tuples_returned(oid))::bigint FROM pg_class
          WHERE relnamespace = 'andon'::regnamespace"""


def exchange(done="NULL", outcomes="NULL", want=0):
    return f"finish_and_claim(%(me)s, {done}, '{{1}}', NULL, {outcomes}, {want}, %(head)s, {TAKES})"


def outcome(id, kind):
    fields = f'"id": {id}, "attempt": 1, "kind": "{kind}", "delay": 0, "waiting_for": "children"'
    return exchange(outcomes=f"'[{{{fields}}}]'")


STEP = '{"job": 1, "attempt": 1, "name": "a", "kind": "step", "position": 1, "result": "1"}'
ENQUEUE = (
    '{"job": 1, "attempt": 1, "positions": [2], "digests": ["d"], "kept": [], "step": "", '
    '"awaited": true, "borrowed": false}'
)

# Jobs 1 to 6 are due. 2 is a child of 1, and 6 is under a rate limit. 7 is in a stopped scope.
LIFE = [
    exchange(want=10),
    f"save_steps('[{STEP}]')",
    f"record_enqueues('2', '{ENQUEUE}')",
    "rolled_back_enqueues(1, 1, '[2]')",
    "inheritance(2, 'other')",
    "record_dropped_scopes(1, andon.epoch(), '{a}')",
    "mark_skipped(1, 1, '[]')",
    "forget_replies(1, 1)",
    """append_events('[{"job": 1, "attempt": 1, "count": 1, "total": 1, "lines": "1"}]')""",
    "read_events('[[1, 0], [2, 0]]')",
    "read_step_results(1)",
    "save_progress(1, 1, '1')",
    "fence('{}', andon.epoch(), 1, 1), 1",
    "wait(1, 1, '(children)', 3, 'children', '', NULL, NULL)",
    "wait(3, 1, '(approval a) 0123456789abcdef', 1, 'approval', 'a', NULL, '1')",
    "count_approvals(10)",
    "pending_approvals()",
    "approve(3)",
    "read_journal(1)",
    outcome(1, "waiting"),
    exchange(done="'{2}'"),
    outcome(3, "retry"),
    outcome(4, "failed"),
    "signal(5, 'go')",
    "read_result(5)",
    "read_job(5)",
    "enqueue('t', unique_key => 'k')",
    "would_retry('{4}')",
    "retry(4)",
    "cancel(3, 5)",
    "canary(%(me)s)",
    "sweep('{default}')",
    "stuck_job('{default}', '{t}', %(me)s)",
    "check_in(%(me)s, '{}')",
    "prune(0)",
]


def rows_read(conn, worker):
    """By each call of LIFE. All of it is undone."""
    found, before = {}, conn.execute(READ).fetchone()[0]
    for call in LIFE:
        conn.execute(f"SELECT andon.{call}", {"me": worker.id, "head": worker.head})
        after = conn.execute(READ).fetchone()[0]
        found[call], before = after - before, after
    conn.rollback()
    return found


@pytest.mark.parametrize("seen", [0, 20])
@pytest.mark.parametrize("kind", ["bloated", "grown"])
def test_no_call_reads_other_jobs(app, url, sql, hand, kind, seen):
    task = app.task(name="t")(lambda: None)
    worker = hand()
    sql(url, "ALTER TABLE andon.jobs SET (autovacuum_enabled = off)")
    app.limit("tenant:a", rate="100/s")
    app.stop("x", timeout=0)
    worker.hear()
    with psycopg.connect(url) as producer, psycopg.connect(url) as conn:
        sql(url, FILL, {"first": 100, "count": seen})
        if kind == "bloated":
            producer.execute(FILL, {"first": 1000, "count": MANY})
        sql(url, "VACUUM ANALYZE andon.jobs")
        task.enqueue_many([{}] * 4)
        task.using(unique="k").enqueue()
        task.using(scopes=["tenant:a"]).enqueue()
        sql(url, "UPDATE andon.jobs SET parent = 1 WHERE id = 2")
        task.using(scopes=["x"]).enqueue()
        sql(url, "UPDATE andon.jobs SET stage = 'ready', lane = NULL WHERE id = 7")
        # More than the five runs after which PostgreSQL may change to a generic plan.
        for _ in range(7):
            rows_read(conn, worker)
        if kind == "grown":
            producer.execute(FILL, {"first": 1000, "count": MANY})
        producer.commit()
        greedy = [call for call, rows in rows_read(conn, worker).items() if rows > 500]
    assert not greedy, "\n".join(greedy)
