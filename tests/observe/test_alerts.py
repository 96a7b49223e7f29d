import asyncio
import json
import logging
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from andon.errors import UsageError
from andon.observe import alerts as module
from andon.observe.alerts import Alert, Alerts
from andon.observe.senders import Webhook
from tests.support import until

SECRET = "T0-s3cret"


class Receiver(ThreadingHTTPServer):
    """Answers with each of `statuses`, then with 200, and only while `open` is set."""

    def __init__(self):
        self.statuses, self.accepted, self.requests = [], [], 0
        self.retry_after, self.times = "", []
        self.open = threading.Event()
        self.open.set()
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/{SECRET}"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests += 1
        self.server.times.append(time.monotonic())
        self.server.open.wait()
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        if status == 200:
            self.server.accepted.append(json.loads(body) if body else self.command)
        if status:
            self.send_response_only(status)
            self.send_header("Retry-After", self.server.retry_after)
            self.end_headers()

    do_GET = do_POST


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        threading.Thread(target=receiver.serve_forever, args=[0.01]).start()
        yield receiver
        receiver.open.set()
        receiver.shutdown()


def test_only_changes_are_sent_and_an_all_clear_needs_an_alert(caplog):
    caplog.set_level(logging.INFO, "andon")
    seen = []
    alerts = Alerts("worker-1", seen.append, board="https://me:pw@board.test/andon/?token=abc")
    alerts.clear("blind", "jobs")
    for count in range(990, 1010):
        alerts.fire("blind", f"for {count} s", f"{count:,} rows hidden", "GRANT", "jobs", "/queues")
    alerts.fire("blind", "still", "another policy", subject="jobs")
    alerts.clear("blind", "other table")
    alerts.clear("blind", "jobs")
    alerts.clear("blind", "jobs")
    alerts.close(20)
    link = "https://board.test/andon/queues"
    first = Alert("blind", "jobs", "for 990 s", "990 rows hidden", "GRANT", False, "worker-1", link)
    assert seen[0] == first
    assert [(each.cause, each.resolved) for each in seen[1:]] == [
        ("another policy", False),
        ("", True),
    ]
    assert [record.event for record in caplog.records] == ["alert", "alert", "alert_resolved"]


def test_reminders_come_unasked_with_the_latest_text():
    seen = []
    alerts = Alerts("w", seen.append, remind=0.02)
    alerts.fire("cut_off", "for 1 s")
    alerts.fire("cut_off", "for 2 s")
    until(lambda: len(seen) >= 4)
    alerts.clear("cut_off")
    alerts.close(20)
    assert seen[-2].message == "for 2 s"
    assert seen[-1].resolved


def test_the_webhook_is_retried_in_order_and_its_url_is_never_logged(receiver, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("ANDON_ALERT_WEBHOOK", f" {receiver.url}\r\n")
    receiver.statuses = [503, None, 429]
    alerts = Alerts("w")
    alerts.fire("blind", "<!channel> & \x1b[2J \ud800", fix="SELECT * FROM a_b WHERE n > 1")
    alerts.clear("blind")
    alerts.close(30)
    fired, cleared = receiver.accepted
    assert fired["text"].splitlines() == [
        r"blind: &lt;!channel&gt; &amp; \x1b[2J \ud800",
        "fix: SELECT * FROM a_b WHERE n &gt; 1",
        "from: w",
    ]
    assert fired["mrkdwn"] is False
    assert cleared["andon"]["resolved"]
    assert "HTTP 503" in caplog.text
    assert SECRET not in caplog.text
    assert "127.0.0.1" not in caplog.text


def test_retry_after_holds_back_every_alert_even_at_exit(receiver):
    receiver.statuses, receiver.retry_after = [429], "1"
    alerts = Alerts("w", webhook=receiver.url)
    alerts.fire("blind", "hidden")
    alerts.fire("stalled", "locked")
    until(lambda: receiver.requests)
    alerts.close(30)
    assert len(receiver.accepted) == 2
    assert receiver.times[1] - receiver.times[0] >= 1


@pytest.mark.parametrize(
    ("header", "pause"),
    [(" 7 ", 7), ("1e99", 3600), ("-1", 0), ("nan", 0), ("soon", 0), (None, 600)],
)
def test_retry_after_is_seconds_or_a_date(receiver, header, pause):
    receiver.statuses = [503]
    receiver.retry_after = header or formatdate(time.time() + pause, usegmt=True)
    asked = Webhook(receiver.url)(Alert("blind", "", "hidden"))
    assert asked == pytest.approx(pause, rel=0.1)


def test_a_refusal_is_logged_and_not_retried(receiver, caplog):
    receiver.statuses = [404]
    alerts = Alerts("w", webhook=receiver.url)
    alerts.fire("stalled", "locked")
    alerts.close(20)
    assert receiver.requests == 1
    assert "HTTP 404. Check its URL" in caplog.text


def test_a_hung_webhook_blocks_nothing_and_then_gets_the_latest_state(receiver):
    receiver.open.clear()
    seen = []
    alerts = Alerts("w", seen.append, receiver.url)
    for _ in range(200):
        alerts.fire("blind", "flapping")
        alerts.clear("blind")
    alerts.fire("blind", "for good")
    until(lambda: seen and seen[-1].message == "for good")
    receiver.open.set()
    alerts.close(30)
    assert len(receiver.accepted) <= 9
    assert receiver.accepted[-1]["andon"]["message"] == "for good"


def test_close_gives_up_on_a_hung_webhook(receiver, caplog):
    receiver.open.clear()
    alerts = Alerts("w", webhook=receiver.url)
    alerts.fire("blind", "hidden")
    until(lambda: receiver.requests)
    alerts.close(0.05)
    assert "1 alerts were not delivered" in caplog.text


def test_a_failing_async_callback_is_contained(caplog):
    seen = []

    async def callback(alert):
        await asyncio.sleep(0)
        seen.append(alert.kind)
        raise SystemExit(SECRET)

    alerts = Alerts("w", callback)
    alerts.fire("no_worker", "nobody")
    alerts.fire("lost_stop", "recorded again")
    alerts.close(20)
    assert seen == ["no_worker", "lost_stop"]
    assert f"raised SystemExit  to=callback at={__file__}" in caplog.text
    assert SECRET not in caplog.text


def test_the_dead_man_is_pinged_sparingly_and_never_while_blind(receiver):
    alerts = Alerts("w", deadman=receiver.url)
    alerts.fire("blind", "hidden")
    alerts.alive()
    alerts.close(20)
    assert receiver.accepted == []
    for _ in range(3):
        alerts.alive()
        alerts.close(20)
    assert receiver.accepted == ["GET"]


def test_active_alerts_are_bounded(monkeypatch, caplog):
    monkeypatch.setattr(module, "MAX_ACTIVE", 3)
    alerts = Alerts("w")
    for table in range(10):
        alerts.fire("blind", "hidden", subject=str(table))
    alerts.close()
    assert [record.event for record in caplog.records] == ["alert"] * 3 + ["alert_overflow"]


def test_a_forked_child_sends_its_own_and_exit_flushes(receiver, spawn):
    receiver.open.clear()
    code = f"""
import os, sys
from andon.observe.alerts import Alerts
Alerts("quiet").fire("blind", "only logged")
assert "httpx" not in sys.modules
alerts = Alerts("w", webhook={receiver.url!r})
alerts.fire("blind", "parent")
while "httpx" not in sys.modules:  # The fork comes in the middle of that import.
    os.sched_yield()
if os.fork() == 0:
    alerts.fire("blind", "child")
    sys.exit()
os.wait()
"""
    process = spawn("python", "-c", code)
    until(lambda: receiver.requests == 2, message=lambda: process.output)
    receiver.open.set()
    assert process.wait() == 0
    until(lambda: len(receiver.accepted) == 2)
    assert sorted(each["andon"]["message"] for each in receiver.accepted) == ["child", "parent"]


@pytest.mark.parametrize(
    "url", ["{}", "ftp://host/{}", "https://host:{}", "https://[{}", "http://a/ {}"]
)
def test_a_malformed_url_is_refused_without_being_shown(url):
    with pytest.raises(UsageError, match="ANDON_DEADMAN_URL") as caught:
        Alerts("w", deadman=url.format(SECRET))
    assert SECRET not in str(caught.value)
    assert caught.value.__context__ is None
