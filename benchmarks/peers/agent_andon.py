"""The agent in a job of Andon's. This is the app that the worker loads."""

import functools
import os

import andon
from benchmarks.peers import agent

app = andon.App()


async def emit(piece):
    await andon.current_job().aemit(piece)


def framework():
    from andon.integrations.pydantic_ai import GuardCapability

    aria, handler = agent.make_agent([GuardCapability(app, durable=True)]), agent.text_handler(emit)

    async def answer(customer):
        return (await aria.run(str(customer), event_stream_handler=handler)).output

    return answer


def loop():
    from andon.integrations.openai import guard_tool, guarded

    client = guarded(app, agent.make_client())

    async def ask(messages) -> dict:
        return await agent.stream_reply(client, emit, messages)

    async def use_tool(order) -> str:
        async with guard_tool(app, "lookup"):
            return await agent.lookup(order)

    async def answer(customer):
        step = andon.current_job().astep
        steps = functools.partial(step, "ask", ask), functools.partial(step, "lookup", use_tool)
        return await agent.loop(customer, *steps)

    return answer


AGENTS = [{"framework": framework, "loop": loop}[kind]() for kind in os.environ["AGENT"].split()]


@app.task(name="support", scopes=["agent:aria", "tenant:{tenant}"])
async def support(customer: int, tenant: int) -> str:
    return await AGENTS[customer % len(AGENTS)](customer)
