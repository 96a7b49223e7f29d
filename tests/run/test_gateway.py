"""What the gateway of `andon run --meter` passes on, records and refuses."""

import json
import shutil
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import trustme

from andon.dev.embedded.process import free_port
from andon.run.gateway.exchange import MAX_BODY
from tests.run.conftest import KEY
from tests.support import sql, until

HERE = Path(__file__).parent
needs_node = pytest.mark.skipif(
    not (shutil.which("node") and (HERE / "node" / "node_modules").exists()),
    reason="needs Node, and: npm install --prefix tests/run/node --no-package-lock",
)


def recorded(url, count):
    """The outcome of each call, whether it is estimated and whether it cost anything, in order."""
    query = """SELECT outcome, estimated, cost > 0 FROM andon.calls
               WHERE kind = 'model' AND NOT in_flight ORDER BY started_at"""
    return until(lambda: len(rows := sql(url, query)) >= count and rows)


def assert_refused(reply, text, status=400):
    assert (reply.status_code, reply.headers["x-should-retry"]) == (status, "false")
    assert text in json.loads(reply.read())["error"]["message"]


def test_pythons_clients_are_charged_what_the_vendor_bills(run, vendor, app, admin_url):
    # In a sub-process of the program.
    process = run("--meter", "sh", "-c", f"{sys.executable} {HERE}/clients.py; exit 3")
    assert process.wait(60) == 3
    assert process.output.splitlines() == [
        c.answer.text for c in vendor.bill if c.answer.output_tokens
    ]
    usage = app.usage("agent:aria")
    assert (usage.calls, usage.usd) == (7, vendor.usd)
    assert recorded(admin_url, 7) == [("finished", False, True)] * 7
    assert KEY not in str(sql(admin_url, "SELECT calls::text FROM andon.calls"))
    assert app.status().executors == []


@needs_node
def test_nodes_clients_are_charged_what_the_vendor_bills(run, vendor, app):
    process = run("--meter", "node", HERE / "node" / "clients.mjs")
    assert process.wait(60) == 0
    for charge in vendor.bill[:12]:
        assert f"{charge.answer.text}\n" in process.output
    usage = app.usage("agent:aria")
    assert (usage.calls, usage.usd) == (14, vendor.usd)


@needs_node
def test_a_node_program_that_loops_ends_at_its_budget(run, vendor):
    vendor.tokens = lambda asked: (10, 0, 10_000)
    process = run("--budget", "$0.50", "node", HERE / "node" / "clients.mjs", "loop")
    assert process.wait(60) == 77
    assert len(vendor.requests) == 5


def test_requests_and_replies_pass_as_they_are(gateway, vendor, admin_url):
    client = gateway()
    body = b'{"model":"gpt-4o",  "messages":[], "x":"\\ud83d \xc3\xa9", "n":1.0}'
    headers = {"x-unknown": "kept", "x-andon-call": "0" * 32, "content-type": "a/b"}
    reply = client.post("/chat/completions", content=body, headers=headers)
    assert (reply.status_code, reply.headers["retry-after-ms"]) == (200, "1")
    seen = vendor.bill[0].asked.headers
    assert seen["Content-Length"] == str(len(body))
    assert (seen["authorization"], seen["x-unknown"]) == (f"Bearer {KEY}", "kept")
    assert "x-andon-call" not in seen

    assert client.get("/models").json() == {"object": "list", "data": []}

    # Each event comes while the vendor is still holding the next one back.
    vendor.stall = "stream"
    asked = {"model": "claude-haiku-4-5", "max_tokens": 9, "messages": [], "stream": True}
    with client.stream("POST", f"{client.anthropic}/v1/messages", json=asked) as reply:
        lines = reply.iter_lines()
        first = [next(lines) for _ in range(15)]
        assert "event: ping" in first
        vendor.released.set()
        assert "event: message_stop" in list(lines)

    for wanted in (False, True):
        reply = client.chat(stream=True, stream_options={"include_usage": wanted})
        assert (b'"usage"' in reply.read(), reply.text.endswith("[DONE]\n\n")) == (wanted, True)

    vendor.on_request = lambda: 429
    reply = client.chat()
    assert (reply.status_code, "x-should-retry" in reply.headers) == (429, False)
    assert reply.json()["error"]["message"] == "the mock vendor says 429"

    assert recorded(admin_url, 5) == [("finished", False, True)] * 4 + [("failed", False, False)]
    assert "andon" not in client.process.output


def test_it_uses_the_proxy_and_the_login_that_the_program_would_have(gateway, vendor):
    """The mock is the proxy here. The upstream, a closed port, is never connected to."""
    upstream = f"127.0.0.1:{free_port()}"
    proxied = {"http_proxy": vendor.url, "no_proxy": None, "NO_PROXY": None}
    client = gateway(env=proxied | {"OPENAI_BASE_URL": f"http://me:pw@{upstream}/v1"})
    assert client.chat().status_code == 200
    asked = vendor.bill[0].asked
    assert asked.path == f"http://{upstream}/v1/chat/completions"
    assert httpx.Headers(asked.headers)["authorization"] == "Basic bWU6cHc="


@pytest.fixture
def authority(vendor, tmp_path):
    """The vendor speaks HTTPS. This is the file of the authority that signed its certificate."""
    issuer, accept = trustme.CA(), vendor.get_request
    issuer.issue_cert("127.0.0.1").configure_cert(tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))

    def get_request():
        connection, address = accept()
        return tls.wrap_socket(connection, server_side=True), address

    vendor.get_request, vendor.url = get_request, vendor.url.replace("http:", "https:")
    issuer.cert_pem.write_to_path(path := tmp_path / "authority.pem")
    return path


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"])
def test_it_meters_an_https_vendor_that_the_program_would_have_trusted(
    gateway, vendor, authority, variable, app, admin_url
):
    wrong_name = vendor.url.replace("127.0.0.1", "localhost")
    client = gateway(env={variable: authority, "ANTHROPIC_BASE_URL": wrong_name})
    assert client.chat().json()["choices"][0]["message"]["content"] == vendor.bill[0].answer.text
    assert client.chat(stream=True).read().endswith(b"[DONE]\n\n")
    assert recorded(admin_url, 2) == [("finished", False, True)] * 2
    assert app.usage("agent:aria").usd == vendor.usd

    reply = client.post(f"{client.anthropic}/v1/messages", json={"model": "claude-haiku-4-5"})
    assert (reply.status_code, len(vendor.requests)) == (502, 2)
    assert "CERTIFICATE_VERIFY_FAILED" in reply.text
    vendor.drop = lambda asked: "headers"
    assert client.chat().status_code == 502
    vendor.drop = lambda asked: "stream"
    with pytest.raises(httpx.RemoteProtocolError):
        client.chat(stream=True).read()
    assert recorded(admin_url, 5)[2:] == [("failed", False, False)] + [("failed", True, True)] * 2
    assert "Traceback" not in client.process.output


def test_an_https_vendor_that_nobody_vouches_for_gets_no_key(gateway, vendor, authority):
    reply = gateway().chat()
    assert (reply.status_code, vendor.requests) == (502, [])
    assert "CERTIFICATE_VERIFY_FAILED" in reply.text


def test_what_cannot_be_metered_never_reaches_the_vendor(gateway, vendor):
    client = gateway()
    upgrade = {"connection": "Upgrade", "upgrade": "websocket"}
    assert_refused(client.get("/realtime", headers=upgrade), "cannot meter a WebSocket")
    assert_refused(client.post("/batches", json={}), "cannot meter POST /batches")
    assert_refused(client.post("/files/%2e%2e/images/generations", json={}), "a path with")
    asked = {"model": "gpt-4o", "background": True}
    assert_refused(client.post("/responses", json=asked), "in the background")
    assert_refused(client.post("/responses", content=b"{"), "names no model")
    zipped = {"content-encoding": "zstd"}
    assert_refused(client.post("/responses", content=b"(", headers=zipped), "compressed")
    reply = client.post(f"{client.anthropic}/v1/messages/batches", json={})
    assert (reply.json()["type"], set(reply.json()["error"])) == ("error", {"type", "message"})

    pieces = [b" " * (1 << 20)] * (MAX_BODY >> 20) + [b" "]
    for body in (b"".join(pieces), iter(pieces)):
        assert_refused(client.post("/responses", content=body), "64 MiB", 413)

    for path in ("/v1/chat/completions", f"/{'0' * 32}/chat/completions", "/"):
        stranger = client.post(client.base_url.copy_with(path=path), json={"model": "gpt-4o"})
        assert_refused(stranger, "nothing here", 404)
    assert vendor.requests == []
    client.process.wait_for("andon: the gateway cannot meter POST /batches")
    assert KEY not in client.process.output


def test_a_call_that_is_cut_is_charged_an_estimate(gateway, vendor, admin_url):
    client = gateway(env={"ANTHROPIC_BASE_URL": f"http://me:{KEY}@127.0.0.1:{free_port()}"})
    vendor.stall = "stream"
    reply = client.chat(stream=True)
    next(reply.iter_bytes())
    reply.close()
    assert vendor.hung_up.wait(20)

    vendor.stall, vendor.drop = None, lambda asked: "stream"
    with pytest.raises(httpx.RemoteProtocolError):
        client.chat(stream=True).read()
    vendor.drop = lambda asked: "headers"
    assert client.chat().status_code == 502

    unsent = client.post(f"{client.anthropic}/v1/messages", json={"model": "claude-haiku-4-5"})
    assert (unsent.status_code, unsent.headers["x-should-retry"]) == (502, "true")
    assert KEY not in unsent.text + client.process.output

    vendor.on_request = lambda: 307
    assert_refused(client.chat(), "redirect")
    assert recorded(admin_url, 5)[:4] == [
        ("interrupted", True, True),
        ("failed", True, True),
        ("failed", True, True),
        ("failed", False, False),
    ]


def test_a_stop_of_a_model_cuts_its_streams_and_no_others(gateway, vendor, app, admin_url):
    client = gateway()
    vendor.stall = "stream"
    cut, spared = (client.chat(model=name, stream=True) for name in ("gpt-4o", "gpt-4o-mini"))
    receipt = app.stop("model:gpt-4o")
    assert receipt.state == "quiet"
    assert recorded(admin_url, 1) == [("interrupted", True, True)]
    assert vendor.hung_up.wait(20)
    lines = []
    with pytest.raises(httpx.RemoteProtocolError):
        for line in cut.iter_lines():
            lines.append(line)
    assert "was stopped" in json.loads(lines[-2].removeprefix("data:"))["error"]["message"]
    assert_refused(client.chat(), '"model:gpt-4o" was stopped')

    vendor.released.set()
    assert spared.read().endswith(b"[DONE]\n\n")
    app.resume("model:gpt-4o", receipt.epoch)
    until(lambda: client.chat().status_code == 200)
    assert (len(vendor.requests), client.process.returncode) == (3, None)


def test_a_request_waits_for_a_limit(gateway, vendor, app):
    app.limit("model:gpt-4o", concurrency=1)
    client = gateway()
    vendor.stall = "stream"
    first = client.chat(stream=True)
    with ThreadPoolExecutor() as threads:
        second = threads.submit(client.chat)
        client.process.wait_for("a request is waiting")
        assert len(vendor.requests) == 1
        vendor.released.set()
        assert (first.read()[-8:], second.result().status_code) == (b"[DONE]\n\n", 200)


def test_without_the_database_nothing_is_sent_or_passed_on(gateway, vendor, link, url):
    client = gateway("--lease", 2, via=link.url(url))
    vendor.stall = "stream"
    stream = client.chat(stream=True)
    link.cut()
    with ThreadPoolExecutor() as threads:
        rest = threads.submit(stream.read)
        reply = client.chat()
        assert (reply.status_code, reply.headers["x-should-retry"]) == (503, "true")
        vendor.released.set()
        until(lambda: vendor.bill[0].sent)
        with pytest.raises(TimeoutError):
            rest.result(0.3)
        link.heal()
        assert rest.result().endswith(b"[DONE]\n\n")
    assert len(vendor.requests) == 1
