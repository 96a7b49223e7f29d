"""What a claim reads must not grow with the jobs that it cannot have, whatever the statistics."""

import psycopg
import pytest

AHEAD = 50_000
FILL = f"""SELECT length(andon.enqueue_lines('t', rtrim(repeat(E'{{}}\\n', {AHEAD}), E'\\n'),
           'default', %s, 0, %s, NULL, NULL, NULL, NULL))"""
CLAIM = "SELECT andon.finish_and_claim(%s, NULL, NULL, NULL, NULL, 10, %s, %s, %s, '{}', '')"


def pages_read(url, worker):
    """By a claim of ten jobs, on a connection that has its plans. The claim is undone."""
    worker.hear()
    arguments = [worker.id, worker.head, ["default"], ["t"]]
    with psycopg.connect(url, cursor_factory=psycopg.ClientCursor) as conn:
        # More than the five runs after which PostgreSQL may change to a generic plan.
        for _ in range(7):
            explain = "EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) " + CLAIM
            [[[found]]] = conn.execute(explain, arguments).fetchall()
            conn.rollback()
        conn.execute(CLAIM, arguments)
        mine = "SELECT count(*) FROM andon.jobs WHERE executor = %s"
        assert conn.execute(mine, [worker.id]).fetchall() == [(10,)]
        conn.rollback()
    return found["Plan"]["Shared Hit Blocks"] + found["Plan"]["Shared Read Blocks"]


@pytest.mark.parametrize("kind", ["future", "stopped", "stopped later", "blocked", "ready"])
def test_a_claim_does_not_read_the_jobs_ahead_of_it(app, url, sql, hand, kind):
    task = app.task(name="t")(lambda: None)
    worker = hand()
    sql(url, "ALTER TABLE andon.jobs SET (autovacuum_enabled = off)")
    if kind == "blocked":
        app.limit("tenant:*", concurrency=20)
        app.limit("tenant:a", concurrency=0)
    if kind == "stopped":
        app.stop("tenant:a", timeout=0)
    due = task.using(scopes=["tenant:b"])
    first = due.enqueue_many([{}] * 20)
    sql(url, "ANALYZE andon.jobs")
    alone = pages_read(url, worker)
    app.cancel(*first)

    sql(url, FILL, [["tenant:a"], 3600.0 if kind == "future" else None])
    due.enqueue_many([{}] * 20)
    if kind == "stopped later":
        app.stop("tenant:a", timeout=0)
        worker.sweep()
        sql(url, "VACUUM andon.jobs")
    # Each index is a level deeper by now. The jobs ahead fill more than 700 pages.
    assert pages_read(url, worker) < 2 * alone
    sql(url, "ANALYZE andon.jobs")
    assert pages_read(url, worker) < 2 * alone
