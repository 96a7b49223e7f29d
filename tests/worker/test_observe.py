"""A worker's alerts, health, metrics, log and traces."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from andon.dev.embedded.process import free_port
from tests.support import sql, until
from tests.worker.helpers import SHORT_LEASE


@pytest.fixture
def webhook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.alerts.append(json.loads(body)["andon"])
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.alerts = []
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


def test_alerts_and_all_clears_reach_the_callback_and_the_webhook(worker, url, link, webhook):
    [(orphan,)] = sql(url, "SELECT andon.enqueue('unknown', '{}')")
    running = worker(
        """
        import andon
        app = andon.App(on_alert=lambda alert: print("told", alert.kind, alert.resolved))

        @app.task
        async def nothing(): ...
        """,
        *("--lease", SHORT_LEASE, "--name", "aria"),
        via=link.url(url),
        env={"ANDON_ALERT_WEBHOOK": f"http://127.0.0.1:{webhook.server_port}/secret"},
    )

    def told(kind, resolved):
        running.wait_for(f"told {kind} {resolved}")
        wanted = {"kind": kind, "resolved": resolved, "source": "aria"}
        return until(lambda: [each for each in webhook.alerts if wanted.items() <= each.items()])[0]

    link.cut()
    told("cut_off", False)
    link.drop()
    link.heal()
    told("cut_off", True)
    assert told("no_worker", False)["subject"] == "default/unknown"
    running.app.cancel(orphan)
    told("no_worker", True)
    assert "secret" not in running.output


def test_health_and_metrics_follow_the_worker(start, pulses, url, link):
    address = f"127.0.0.1:{free_port()}"
    worker = start("--http", address, via=link.url(url), lease=SHORT_LEASE)
    worker.module.shared.enqueue("done", "none").result(20)
    worker.module.shared.enqueue("running")
    pulses.wait("running")
    worker.wait_event("working")
    assert worker.events("working", running=0) == []

    with httpx.Client(base_url=f"http://{address}", trust_env=False) as client:
        until(lambda: client.get("/healthz").json() == {"ok": True, "state": "working", "epoch": 0})
        metrics = client.get("/metrics").text.splitlines()
        done = [line for line in metrics if 'outcome="done"' in line]
        [finished] = [line for line in done if not line.endswith(" 0.0")]
        assert finished.replace("done", "failed").replace(" 1.0", " 0.0") in metrics
        assert 'task="shared"' in finished
        assert finished.endswith(" 1.0")
        link.cut()
        until(lambda: client.get("/healthz").json()["state"] == "cut_off")
        assert [client.get(path).status_code for path in ("/healthz", "/livez")] == [503, 200]


def test_every_line_is_json_and_a_trace_runs_from_enqueue_to_guard(worker, spawn, url, tmp_path):
    running = worker(
        """
        import json, logging, os, andon
        from opentelemetry import trace
        from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

        class Recorder(SpanProcessor):
            def on_end(self, span):
                entry = [span.name, span.context.span_id, span.parent and span.parent.span_id]
                with open(os.path.join(os.path.dirname(__file__), "spans"), "a") as file:
                    file.write(json.dumps(entry) + "\\n")

        trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(Recorder())
        app = andon.App()

        def send():
            with app.guard("tool:email"):
                logging.getLogger("mine").warning("two\\nlines")

        @app.task(name="triage", retries=0)
        async def triage():
            await andon.current_job().astep("send", send)
            raise ValueError("postgresql://me:hunter" + "2@host/db")
        """
    )
    # Not in this process, as a tracer provider can never be unset.
    enqueue = "import tasks; tasks.triage.enqueue()"
    assert spawn("python", "-c", enqueue, env={"ANDON_DATABASE_URL": url}, cwd=tmp_path).wait() == 0

    failed = running.wait_event("job_failed", task="triage", level="error")

    assert "ValueError: postgresql://me:***@host/db" in failed["traceback"]
    assert running.events("mine")[0]["message"] == "two\nlines"
    assert len(running.events()) == len(running.output.splitlines())
    spans = [json.loads(line) for line in (tmp_path / "spans").read_text().splitlines()]
    names = {id: name for name, id, _ in spans}
    assert {name: names.get(parent) for name, _, parent in spans} == {
        "enqueue triage": None,
        "job triage": "enqueue triage",
        "step send": "job triage",
        "guard": "step send",
    }
