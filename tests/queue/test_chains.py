"""A stop of any scope that a chain has inherited reaches it, even of one that it has dropped."""

import json
import uuid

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


@pytest.mark.parametrize("remembered", [["page:1"], ["chain-of-job:1", "page:1"]])
def test_a_recovered_stop_has_its_parts(app, url, sql, remembered):
    """The chain may have dropped the scope while the stop was lost."""
    sql(url, "SELECT andon.record_dropped_scopes(1, 0, '{page:1}')")
    lost = [
        {"epoch": epoch, "id": str(uuid.uuid4()), "scope": scope}
        for epoch, scope in enumerate(remembered, 5)
    ]
    memory = json.dumps({"epoch": 9, "head": str(uuid.uuid4()), "stops": lost})
    sql(url, f"SELECT andon.recover('{memory}', 'test')")
    stops = {stop.scope: stop.epoch for stop in app.status().stops}
    assert stops.keys() == {"page:1", "chain-of-job:1"}
    assert sql(url, "SELECT min(epoch) FROM andon.stops") == [(10,)]
    app.resume("page:1", stops["page:1"])
    assert app.status().stops == []


def test_a_worker_that_vanished_with_a_link_running_stays_expired(app, url, sql):
    def renew(serial, **report):
        report |= {"identity": identity, "serial": serial, "state": "working", "running": 1}
        sql(url, f"SELECT andon.record_renewal('{json.dumps(report | {'cause': '', 'fix': ''})}')")

    identity = {"id": str(uuid.uuid4()), "name": "w", "kind": "worker", "host": "h", "pid": 1}
    identity |= {"scopes": [], "lease": 5, "schema_version": 2}
    renew(1)
    sql(url, "SELECT andon.record_dropped_scopes(1, 0, '{page:1}'), andon.stop('page:1')")
    [(head,)] = sql(url, "SELECT id::text FROM andon.head")
    renew(2, epoch=2, head=head, progress=[{"epoch": 1, "work": [{"pid": 1, "what": "a link"}]}])
    sql(url, "UPDATE andon.executors SET expired_at = now()")
    assert [each.outcome for each in app.receipt(2, timeout=0).executors] == ["expired"]
    # Just over 5 minutes ago, but under 5 minutes before the stop.
    sql(url, "UPDATE andon.executors SET renewed_at = now() - interval '5 minutes'")
    sql(url, "SELECT andon.tidy()")
    assert [each.outcome for each in app.receipt(2, timeout=0).executors] == ["expired"]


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
