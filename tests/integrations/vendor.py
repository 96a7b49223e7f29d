"""A loopback server that speaks OpenAI's chat completions and Anthropic's messages."""

import contextlib
import json
import select
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WORDS = ["an", "sw", "er"]


class Vendor(ThreadingHTTPServer):
    """It can `stall` before its "headers" or in its "stream", until `released` or hung up on."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.stall = None
        # It is called for each request, and may return a status to fail with.
        self.on_request = lambda: None
        self.stalled, self.released, self.hung_up = (threading.Event() for _ in range(3))
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        asked = json.loads(body) if body.startswith(b"{") else {}
        self.server.requests.append(asked)
        status = self.server.on_request() or 200
        self.stall_at("headers")
        anthropic, streams = "messages" in self.path, asked.get("stream") and status == 200
        self.send_response(status)
        self.send_header("content-type", "text/event-stream" if streams else "application/json")
        self.send_header("transfer-encoding", "chunked")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        if streams:
            events = message_events() if anthropic else completion_events()
            self.send("".join(events[:-3]))
            self.stall_at("stream")
            self.send("".join(events[-3:]))
        else:
            self.send(
                json.dumps(message("answer") if anthropic else completion("message", "answer"))
            )
        self.send("")

    def send(self, text):
        self.wfile.write(f"{len(text):x}\r\n{text}\r\n".encode())

    def stall_at(self, where):
        if self.server.stall == where:
            self.server.stalled.set()
            while not self.server.released.is_set():
                if select.select([self.connection], [], [], 0.01)[0]:
                    self.server.hung_up.set()
                    raise ConnectionError


def completion(field, text, finish="stop"):
    choice = {"index": 0, field: {"role": "assistant", "content": text}, "finish_reason": finish}
    kind = "chat.completion.chunk" if field == "delta" else "chat.completion"
    return {"id": "1", "object": kind, "created": 1, "model": "small", "choices": [choice]}


def completion_events():
    chunks = [*(completion("delta", word, None) for word in WORDS), completion("delta", "")]
    return [f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]")]


def message(text=None):
    return {
        "id": "1",
        "type": "message",
        "role": "assistant",
        "model": "small",
        "content": [{"type": "text", "text": text}] if text else [],
        "usage": {"input_tokens": 1, "output_tokens": 1},
    }


def message_events():
    events = [
        ("message_start", {"message": message()}),
        ("content_block_start", {"index": 0, "content_block": {"type": "text", "text": ""}}),
        *(
            ("content_block_delta", {"index": 0, "delta": {"type": "text_delta", "text": word}})
            for word in WORDS
        ),
        ("content_block_stop", {"index": 0}),
        ("message_stop", {}),
    ]
    return [
        f"event: {kind}\ndata: {json.dumps({'type': kind, **data})}\n\n" for kind, data in events
    ]
