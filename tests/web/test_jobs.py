"""Job pages, lists and approvals, as a browser's requests reach them."""

import html
import re
import signal

from andon.web import render
from tests.web.pages import form_of

FAILED = """
INSERT INTO andon.history (id, enqueued_at, finished_at, state, priority, attempt, failures, queue,
                           task, arguments, error)
SELECT nextval('andon.jobs_id_seq'), now(), now(), 'failed', 0, 1, 1, 'default',
       CASE WHEN n <= 120 THEN 'mail' ELSE 'other' END, '{}', 'timeout'
FROM generate_series(1, 125) AS n"""


def test_a_form_sent_twice_acts_once_and_shows_the_job(board, start_worker, until):
    client, tasks = board.client("operate"), start_worker().module
    job = tasks.fail.enqueue(message="no luck")
    until(lambda: job.state == "failed")
    retry, _ = form_of(client.get(f"/jobs/{job.id}"), "retry")
    for _ in range(2):
        assert client.post(retry).headers["location"] == f"/jobs/{job.id}"
        until(lambda: job.state == "failed")
    assert job.attempt == 2

    job = tasks.refund.enqueue(amount=40)
    until(lambda: job.state == "waiting")
    answer, _ = form_of(client.get(f"/jobs/{job.id}"), "answer")
    for _ in range(2):
        page = client.post(answer, data={"answer": "approve"}, follow_redirects=True)
        assert re.search(r"Approved by operate</strong> at 20.* UTC", page.text)
        assert "did not count" not in page.text
    assert job.result(20) is True
    page = client.post(answer, data={"answer": "deny"}, follow_redirects=True)
    assert "Your answer did not count" in page.text
    assert '"amount": 40' in html.unescape(page.text)
    # Going on after the wait was no second attempt.
    assert "<dt>Attempts</dt><dd>1</dd>" in page.text
    assert "attempts" not in client.get("/jobs?task=refund").text


def test_all_that_match_are_counted_and_changed(board, app, sql, url):
    sql(url, FAILED)
    client = board.client("operate")
    assert ">120 jobs<" in client.get("/jobs?task=mail").text
    confirm = client.get("/jobs/all?action=retry&task=mail")
    assert "Retry 120 jobs?" in confirm.text
    assert app.jobs(state="queued") == []
    action, fields = form_of(confirm, "/jobs/all")
    sql(url, FAILED)
    for _ in range(2):
        assert "Retried 120 jobs" in client.post(action, data=fields, follow_redirects=True).text
    assert [job.id for job in app.jobs(state="queued", limit=None)] == list(range(120, 0, -1))

    action, fields = form_of(client.get("/jobs/all?action=cancel&task=mail"), "/jobs/all")
    assert "Cancelled 120 jobs" in client.post(action, data=fields, follow_redirects=True).text
    assert client.post("/jobs/all?action=retry").status_code == 400
    assert client.get("/jobs/all?action=retry&state=done").status_code == 400
    assert "Retry all" not in board.client("view").get("/jobs").text


def test_a_change_to_all_spares_jobs_that_match_only_since_they_were_counted(board, app, sql, url):
    sql(url, FAILED)
    sql(url, "UPDATE andon.history SET state = 'cancelled' WHERE id > 3")
    client = board.client("operate")
    confirm = client.get("/jobs/all?action=retry")
    assert "Retry 3 jobs?" in confirm.text
    sql(url, "UPDATE andon.history SET state = 'failed' WHERE id > 3")
    sql(url, "UPDATE andon.history SET state = 'cancelled' WHERE id = 3")
    action, fields = form_of(confirm, "/jobs/all")
    assert "Retried 2 jobs" in client.post(action, data=fields, follow_redirects=True).text
    assert [job.id for job in app.jobs(state="queued", limit=None)] == [2, 1]


def test_a_number_obeys_the_other_filters_and_a_bad_search_keeps_its_form(board, sql, url):
    sql(url, FAILED)
    client = board.client("view")
    assert 'href="/jobs/7"' in client.get("/jobs?search=7&state=failed").text
    for query in ("search=7&state=done", "search=%237&task=other"):
        assert "No job matches" in client.get(f"/jobs?{query}").text
    assert client.get("/jobs?search=%237").headers["location"] == "/jobs/7"
    bad = client.get("/jobs?search=needle&scope=tenant:*").text
    assert ("Check the search" in bad, 'value="needle"' in bad) == (True, True)
    assert "Nothing was changed" not in bad + client.get("/log?before=x").text


def test_an_ended_parent_cancels_its_children(board, app, sql, url):
    sql(url, FAILED)
    sql(url, "SELECT andon.enqueue('child'); UPDATE andon.jobs SET parent = 1")
    client = board.client("operate")
    assert "Cancel its 1 live descendant<" in client.get("/jobs/1").text
    assert "Cancel…" not in client.post("/jobs/1/cancel", follow_redirects=True).text
    assert app.job(126).state == "cancelled"


def test_every_pending_approval_can_be_reached(board, sql, url):
    sql(
        url,
        """INSERT INTO andon.approvals (job, name, digest, details, expires_at, asked_at)
           SELECT andon.enqueue('t'), 'refund', 'd', '1', 'infinity', now() + n * interval '1 ms'
           FROM generate_series(1, 120) AS n""",
    )
    client, path, reached = board.client("view"), "/approvals", []
    while path:
        page = client.get(html.unescape(path)).text
        assert "120 pending" in page
        reached += map(int, re.findall(r"t #(\d+)<", page))
        path = next(iter(re.findall(r'href="([^"]*)">Later ones', page)), None)
    assert reached == list(range(1, 121))


def test_a_dead_worker_s_job_shows_its_cancel_and_the_worker_can_be_dismissed(
    board, start_worker, until
):
    client, worker = board.client("operate"), start_worker("--name", "night", "--lease", 1)
    job = worker.module.browse.enqueue()
    until(lambda: job.state == "running")
    worker.signal(signal.SIGKILL)
    until(lambda: f"(pid {worker.pid} on " in client.get("/").text)
    page = client.post(f"/jobs/{job.id}/cancel", follow_redirects=True).text
    assert "is being cancelled" in page
    assert "It is cancelled, and ends" in page
    dismiss, _ = form_of(client.get("/"), "dismiss")
    assert "No executor is running" in client.post(dismiss, follow_redirects=True).text


def test_a_long_traceback_keeps_both_ends():
    clipped = render.clip("first\n" + "frame\n" * 20_000 + "last")
    assert (clipped[:5], clipped[-4:], len(clipped) < 21_000) == ("first", "last", True)
