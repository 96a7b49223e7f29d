"""A light mock of OpenAI's streamed chat completions, on loopback. It prints its address.

It plays the model of `agent.py`, and `/seen` tells how often it got each request.
"""

import asyncio
import collections
import socket

import msgspec
import uvloop
from aiohttp import web

MODEL = "gpt-4o"
# A run is ten requests and ten uses of a tool: the first reply asks for two, and the last for none.
TURNS = 10
PIECES = 5
FIRST_PIECE_SECONDS, NEXT_PIECE_SECONDS = 0.05, 0.01
USAGE = {"prompt_tokens": 500, "completion_tokens": 50, "total_tokens": 550}

seen = collections.Counter()


def chunk(delta=None, finish=None, **fields):
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
    head = {"id": "chat", "object": "chat.completion.chunk", "created": 1, "model": MODEL}
    return b"data: %b\n\n" % msgspec.json.encode(head | {"choices": choices} | fields)


def lookup_of(order, index):
    function = {"name": "lookup", "arguments": f'{{"order": {order}}}'}
    asked = {"index": index, "id": f"call_{order}", "type": "function", "function": function}
    return chunk({"tool_calls": [asked]})


async def complete(request):
    messages = msgspec.json.decode(await request.read())["messages"]
    customer = int(messages[0]["content"])
    prices = [int(each["content"].split()[0]) for each in messages if each["role"] == "tool"]
    turn = max(len(prices) - 1, 0)
    seen[customer, turn] += 1
    if turn == TURNS - 1:
        pieces, orders = ["You ", "have ", "spent ", "$", str(sum(prices))], []
    else:
        first = customer * TURNS + len(prices)
        pieces, orders = (
            ["Let ", "me ", "look ", "that ", "up."],
            range(first, first + 2 - bool(turn)),
        )
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await asyncio.sleep(FIRST_PIECE_SECONDS)
    await response.prepare(request)
    for piece in pieces:
        await response.write(chunk({"role": "assistant", "content": piece}))
        await asyncio.sleep(NEXT_PIECE_SECONDS)
    ending = [lookup_of(order, index) for index, order in enumerate(orders)]
    ending += [chunk({}, "tool_calls" if orders else "stop"), chunk(usage=USAGE)]
    await response.write_eof(b"".join(ending) + b"data: [DONE]\n\n")
    return response


async def tell_seen(_):
    return web.json_response({"requests": seen.total(), "distinct": len(seen)})


if __name__ == "__main__":
    app = web.Application()
    app.add_routes([web.post("/chat/completions", complete), web.get("/seen", tell_seen)])
    listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    options = {"backlog": 2048, "access_log": None, "print": None, "shutdown_timeout": 0.1}
    web.run_app(app, sock=listener, loop=uvloop.new_event_loop(), **options)
