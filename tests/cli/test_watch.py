import http.server
import json
import re
import threading

import httpx
import pytest


@pytest.fixture
def receiver():
    """A loopback server. `.alerts` are the texts posted to /hook, `.pings` counts /ping."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.path == "/hook":
                server.alerts.append(json.loads(body)["text"])
            else:
                server.pings += 1
            self.send_response(200)
            self.end_headers()

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.alerts, server.pings = [], 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def test_it_alerts_and_clears_through_every_kind_of_trouble(
    blank_url, make_role, sql, spawn, until, receiver
):
    worker = make_role("worker")
    sql(
        blank_url,
        f"""CREATE TABLE jobs (status text); GRANT ALL ON jobs TO {worker.name};
        ALTER TABLE jobs ENABLE ROW LEVEL SECURITY""",
    )
    watch = spawn(
        *("andon", "watch", "jobs", "--due", "status = 'pending'", "--db", worker.url(blank_url)),
        *("--interval", "20ms", "--unclaimed-after", "0.1", "--http", "0"),
        *("--webhook", f"{receiver.url}/hook", "--deadman", f"{receiver.url}/ping"),
    )
    port = watch.wait_for(re.compile(r"port=(\d+)"))[1]

    def health():
        return httpx.get(f"http://127.0.0.1:{port}/healthz", trust_env=False).status_code

    assert "CREATE POLICY" in until(lambda: receiver.alerts)[0]
    assert (health(), receiver.pings) == (503, 0) and "sight is proven" not in watch.output

    sql(blank_url, "ALTER TABLE jobs DISABLE ROW LEVEL SECURITY")
    watch.wait_for("sight is proven")
    until(lambda: receiver.pings and len(receiver.alerts) == 2 and health() == 200)

    sql(blank_url, "INSERT INTO jobs VALUES ('pending')")
    watch.wait_for("nobody has taken 1")
    sql(blank_url, "DELETE FROM jobs")
    watch.wait_for("alert_resolved", count=2)

    sql(
        blank_url,
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = %s",
        [worker.name],
    )
    watch.wait_for("kind=cut_off", count=2)
    sql(blank_url, "DROP TABLE jobs")
    watch.wait_for("no table or view jobs")
    watch.signal()
    assert watch.wait() == 0 and worker.password not in watch.output


def test_a_mistyped_table_ends_it_at_once(blank_url, andon_cli):
    result = andon_cli("watch", "jbos", url=blank_url)
    assert result.returncode == 2 and "no table or view jbos" in result.stderr
