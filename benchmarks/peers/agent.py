"""One agent, written twice: on Pydantic AI, and as a loop on OpenAI's client.

It adds up what a customer has spent. Each system brings its own way to make it durable.
"""

import json
import os

import openai

os.environ["PYDANTIC_AI_NO_BANNER"] = "1"

MODEL = "gpt-4o"
PARAMETERS = {"type": "object", "properties": {"order": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "lookup", "parameters": PARAMETERS}}]


def make_client():
    """On aiohttp, as OpenAI advises for many requests at once. A retry would hide a failure."""
    http = openai.DefaultAioHttpClient()
    return openai.AsyncOpenAI(api_key="none", max_retries=0, timeout=300, http_client=http)


async def lookup(order: int) -> str:
    """The price of an order, and what was in it."""
    return f"{order % 97} dollars. " + f"Order {order}: one kettle. " * 10


def make_agent(capabilities=(), tool=lookup):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=make_client()))
    return Agent(model, name="aria", tools=[tool], capabilities=list(capabilities))


def text_handler(emit):
    """Pydantic AI's `event_stream_handler`, which emits each piece of text."""
    from pydantic_ai.messages import PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta

    async def handle(_, events):
        async for event in events:
            match event:
                case PartStartEvent(part=TextPart(content=text)):
                    await emit(text)
                case PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
                    await emit(text)

    return handle


async def stream_reply(client, emit, messages) -> dict:
    stream = await client.chat.completions.create(
        model=MODEL,
        messages=messages,
        tools=TOOLS,
        stream=True,
        stream_options={"include_usage": True},
    )
    text, asked = "", []
    async for chunk in stream:
        for choice in chunk.choices:
            if piece := choice.delta.content:
                text += piece
                await emit(piece)
            asked += [call.model_dump(exclude={"index"}) for call in choice.delta.tool_calls or ()]
    return {"role": "assistant", "content": text, "tool_calls": asked}


async def loop(customer, ask, use_tool):
    messages = [{"role": "user", "content": str(customer)}]
    while (reply := await ask(messages))["tool_calls"]:
        messages.append(reply)
        for call in reply["tool_calls"]:
            result = await use_tool(**json.loads(call["function"]["arguments"]))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return reply["content"]
