"""A support agent as a job: steps, an approval before a refund, and no email sent twice.

It needs the extra `pydantic-ai`, and no API key. With ANDON_DATABASE_URL set:

    andon worker examples/support_agent.py              # and, in another terminal:
    andon enqueue support '{"ticket": 7}'               # it writes once, then waits for you
    andon stop tool:refund
    andon approve 1                                     # approved, but still no refund
    andon resume tool:refund --epoch 1                  # it refunds, and writes a second time
"""

from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import andon
from andon.integrations.pydantic_ai import GuardCapability

app = andon.App()


class Plan(BaseModel):
    reply: str
    refund_cents: int


def scripted(messages, info):
    """Stands in for a model. Give the agent a name such as "openai:gpt-5" instead."""
    if len(messages) == 1:
        return ModelResponse(parts=[ToolCallPart("find_order", {"number": 1042})])
    plan = {"reply": "Sorry about the kettle. I have asked for a refund.", "refund_cents": 4900}
    return ModelResponse(parts=[ToolCallPart(info.output_tools[0].name, plan)])


agent = Agent(FunctionModel(scripted), output_type=Plan, capabilities=[GuardCapability(app)])


@agent.tool_plain
async def find_order(number: int) -> str:
    print(f"looked up order {number}", flush=True)
    return "One kettle, 49.00, reported broken on arrival."


async def make_plan(ticket: int) -> Plan:
    return (await agent.run(f"Deal with ticket {ticket}.")).output


# A process can die between an effect and the storing of its step. Only the receiver can tell such
# a repeat from a new request, so pass `key` on to a real service as its idempotency key.
async def send_email(ticket: int, text: str, key: str) -> None:
    async with app.guard("tool:email", action="email", ref=key):
        print(f"email on ticket {ticket}: {text}", flush=True)


async def refund(ticket: int, cents: int, key: str) -> None:
    async with app.guard("tool:refund", action="refund", ref=key):
        print(f"refunded {cents / 100:.2f} on ticket {ticket}", flush=True)


@app.task(name="support", scopes=["agent:support"])
async def support(ticket: int) -> str:
    # After each wait and each stop this runs again from the top, and skips the steps that are done.
    job = andon.current_job()
    plan = await job.astep("plan", make_plan, ticket)
    await job.astep("reply", send_email, ticket, plan.reply, f"reply-{job.id}")
    if not plan.refund_cents:
        return "answered"
    if not await job.aapprove("refund", {"ticket": ticket, "cents": plan.refund_cents}):
        return "refund denied"
    await job.astep("refund", refund, ticket, plan.refund_cents, f"refund-{job.id}")
    await job.astep("confirm", send_email, ticket, "Your refund is on its way.", f"done-{job.id}")
    return "refunded"
