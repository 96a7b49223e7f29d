"""A stand-in for OpenAI's Responses API, so that the tutorial needs no key.

    python fake_openai.py [PORT]

Asked about a parcel, its model tracks it. Asked anything else, it sends an email and then refunds.
"""

import contextlib
import json
import sys
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def next_turn(conversation):
    """The next tool call that has no result yet, or the final answer."""
    request = next(item for item in conversation if item.get("role") == "user")
    if "parcel" in str(request["content"]).lower():
        plan = [("track_parcel", {"parcel": 9})]
    else:
        plan = [("send_email", {"text": "We are sorry."}), ("refund", {"dollars": 49})]
    done = sum(item.get("type") == "function_call_output" for item in conversation)
    item = {"id": uuid.uuid4().hex, "status": "completed"}
    if done < len(plan):
        name, arguments = plan[done]
        call = {"call_id": item["id"], "name": name, "arguments": json.dumps(arguments)}
        return {**item, "type": "function_call", **call}
    text = {"type": "output_text", "text": "That is done.", "annotations": []}
    return {**item, "type": "message", "role": "assistant", "content": [text]}


class Handler(BaseHTTPRequestHandler):
    """Answers each request with one turn, and prints a line for it."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = {
            "id": uuid.uuid4().hex,
            "object": "response",
            "created_at": int(time.time()),
            "model": request["model"],
            "status": "completed",
            "output": [next_turn(request["input"])],
            "usage": {"input_tokens": 200, "output_tokens": 20, "total_tokens": 220},
        }
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_request(self, code="-", size="-"):
        print("model call", flush=True)


if __name__ == "__main__":
    port = int(sys.argv[1]) if len(sys.argv) > 1 else 8766
    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        print(f"A fake OpenAI is at http://127.0.0.1:{server.server_port}/v1", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            server.serve_forever()
