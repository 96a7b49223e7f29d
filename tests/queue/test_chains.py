"""A stop of any scope that a chain has inherited reaches it, even of one that it has dropped."""

import psycopg
import pytest

LINKS = 70
CHAIN = """
import asyncio, pathlib, time, andon

app = andon.App()

@app.task(scopes=["page:{n}"])
async def crawl(n: int, folder: str):
    if n < 70:
        await crawl.aenqueue(n + 1, folder)
    elif not pathlib.Path(folder, "began").exists():
        pathlib.Path(folder, "began").touch()
        try:
            await asyncio.sleep(60)
        finally:
            time.sleep(0.3)
            pathlib.Path(folder, "ended").touch()
"""


@pytest.fixture
def crawl(app):
    @app.task(scopes=["page:{n}"])
    def crawl(n: int):
        crawl.using(delay="1h" if n == LINKS else None, detached=n % 2 == 0).enqueue(n + 1)

    return crawl


def test_every_inherited_scope_holds_the_chain_back_until_it_is_resumed(app, url, inline, crawl):
    crawl.enqueue(0)
    inline.run()
    [last] = app.jobs(state="queued")
    dropped = {f"page:{n}" for n in range(LINKS)}.difference(last.scopes)
    assert len(dropped) > 10
    for scope in dropped:
        receipt = app.stop(scope)
        assert (receipt.known, app.why(last.id).reason) == (True, "stopped")
        app.resume(scope, receipt.epoch)
    assert app.status().stops == []
    app.stop("page:5000")
    assert app.why(last.id).reason == "not_due"

    with psycopg.connect(url) as conn:
        conn.execute("SELECT andon.fence(%s, andon.epoch())", [last.scopes])
        assert app.stop(min(dropped), timeout=0.2).state == "sealed"
    assert inline.run(ahead="2h") == 0


def test_a_running_link_is_ended_before_the_receipt_is_quiet(worker, tmp_path, until):
    running = worker(CHAIN)
    running.module.crawl.enqueue(0, str(tmp_path))
    until((tmp_path / "began").exists)
    [last] = running.app.jobs(state="running")
    assert "page:32" not in last.scopes
    receipt = running.app.stop("page:32")
    assert (receipt.state, (tmp_path / "ended").exists()) == ("quiet", True)
    running.app.resume("page:32", receipt.epoch, requeue=True)
    until(lambda: running.app.job(last.id).state == "done")


def test_a_scope_cannot_be_dropped_behind_a_stops_back(app, url, sql):
    drop = "SELECT andon.record_dropped_scopes(1, 0, %s)"
    app.stop("page:1")
    with psycopg.connect(url) as conn, pytest.raises(psycopg.Error, match="was stopped"):
        conn.execute(drop, [["page:1"]])
    with psycopg.connect(url) as conn:
        conn.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        conn.execute("SELECT 1")
        sql(url, "SELECT andon.record_dropped_scopes(1, 0, '{page:2}')")
        with pytest.raises(psycopg.errors.SerializationFailure):
            conn.execute("SELECT andon.stop('page:2')")


def test_dropped_scopes_are_kept_as_long_as_any_job_of_the_chain(app, url, sql, inline, crawl):
    def prune():
        sql(url, "UPDATE andon.history SET finished_at = finished_at - interval '1 year'")
        sql(url, "SELECT andon.prune(0)")
        return sql(url, "SELECT count(*) FROM andon.dropped_scopes")[0][0]

    crawl.enqueue(0)
    inline.run()
    assert prune() > 10
    [last] = app.jobs()
    app.cancel(last.id)
    assert prune() == 0
