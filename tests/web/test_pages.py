import signal

import psycopg
import pytest

from andon.stop import status

HIDE = "ALTER TABLE andon.{0} ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY"
GREEN = 'class="banner good"'
SLOW = """
CREATE OR REPLACE FUNCTION andon._census() RETURNS SETOF andon._counted LANGUAGE plpgsql STABLE
AS $$ BEGIN PERFORM pg_sleep(60); END $$"""


@pytest.mark.parametrize(
    ("fault", "holds", "said"),
    [
        ("LOCK andon.jobs, andon.history, andon.calls", True, "queues cannot be read"),
        (HIDE.format("jobs"), False, "NO FORCE ROW LEVEL SECURITY"),
        (SLOW, False, "no answer"),
    ],
    ids=["locked", "hidden", "slow"],
)
def test_stopping_needs_no_jobs(board, app, url, fault, holds, said):
    client = board.client("operate")
    with app.guard("agent:aria"):
        pass
    with psycopg.connect(url, autocommit=not holds) as conn:
        conn.execute(fault)
        overview = client.get("/").text
        assert said in overview
        assert GREEN not in overview
        assert 'class="executors"' in overview
        assert "Stop all</button>" in client.get("/stop?scope=all").text
        receipt = client.post("/stop", data={"scope": "all"}, follow_redirects=True)
        assert "Stop 1" in receipt.text
        answer = client.post("/api/stop", json={"scope": "agent:aria"}).json()
        assert (answer["epoch"], answer["state"]) == (2, "quiet")
        assert client.post("/stops/1/resume", data={"scope": "all"}).status_code == 303
    assert [stop.epoch for stop in app.database.run(status.read()).stops] == [2]


def test_a_typo_never_looks_stopped(board, app, sql, url):
    sql(url, "SELECT andon.enqueue('browse', scopes => '{agent:aria}')")
    client = board.client("stop")
    assert "Nothing is known to carry" in client.get("/stop?scope=agent:arya").text
    assert "Nothing is known to carry" not in client.get("/stop?scope=agent:aria").text
    page = client.post("/stop", data={"scope": "agent:arya"}, follow_redirects=True).text
    assert "may have hit nothing" in page
    assert ">agent:aria</a>" in page
    assert GREEN not in page
    assert "may have hit nothing" in client.get("/stop").text
    with psycopg.connect(url) as conn:
        conn.execute("LOCK andon.jobs")
        answer = client.post("/api/stop", json={"scope": "agent:arja", "timeout": 0}).json()
    assert (answer["epoch"], answer["known"]) == (2, False)
    sql(url, SLOW)
    answer = client.post("/api/stop", json={"scope": "agent:arja", "timeout": 0}).json()
    assert (answer["epoch"], answer["known"]) == (3, False)


@pytest.mark.parametrize("role", ["operator", "viewer"])
def test_short_requests_add_up_to_a_lease(start_board, role_url, spawn, app, url, sql, until, role):
    client = start_board(via=role_url(role)).client("view")
    program = f"""
import andon, time
with andon.App({url!r}, name="agent", lease=1).guard("agent:aria"):
    print("inside")
    time.sleep(60)"""
    agent = spawn("python", "-c", program)
    agent.wait_for("inside")
    agent.signal(signal.SIGKILL)
    agent.wait()
    sql(url, "SELECT andon.stop('all')")
    first = client.get("/stops/1").text
    assert "not yet confirmed" in first
    assert "has not answered" in first
    until(lambda: "Presumed: not every" in client.get("/stops/1").text)
    assert {client.get("/api/stops/1").json()["state"] for _ in range(3)} == {"presumed"}
    app.resume("all", 1)
    until(lambda: "no longer in force" in client.get("/stops/1").text)


def test_a_board_that_knows_nothing_is_not_green(start_board, link, url, sql):
    board = start_board(via=link.url(url))
    client, stranger = board.client("view"), board.client()
    assert "No executor is running" in client.get("/").text
    sql(url, HIDE.format("executors"))
    page = client.get("/").text
    assert "executors are hidden" in page
    assert GREEN not in page
    sql(url, HIDE.format("tokens"))
    blind = client.get("/")
    assert blind.status_code == 503
    assert "andon.tokens NO FORCE" in blind.text
    unknown = stranger.get("/", headers={"Authorization": "Bearer guess"})
    assert unknown.status_code == 503
    assert "andon.tokens" not in unknown.text
    link.close()
    assert client.get("/").status_code == 503


def test_an_answer_holds_only_for_the_details_shown(board, start_worker, until):
    client = board.client("operate")
    job = start_worker().module.refund.enqueue(amount=40)
    [asked] = until(lambda: job.approvals)
    path = f"/jobs/{job.id}/answer"
    assert client.post(path, data={"answer": "approve"}).status_code == 400
    assert client.post(path, data={"answer": "approve", "digest": "0" * 16}).status_code == 404
    assert client.post(path, data={"answer": "deny", "digest": asked.digest}).status_code == 303
    assert job.result(20) is False
