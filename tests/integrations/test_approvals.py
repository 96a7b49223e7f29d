"""One approval allows one call, whatever becomes of that call."""

import asyncio

import pytest

import andon
from tests.integrations.agents import FRAMEWORKS, answer_in
from tests.integrations.office import asks

frameworks = pytest.mark.parametrize("framework", FRAMEWORKS)


def after_approval(asker, action):
    """The tool's code, and the adapter's options, for an approval that either of them asks for."""

    async def tool(input):
        return (asker == "tool" and await asks(input)) or await action()

    return tool, {"durable": True} if asker == "tool" else {"approve": "refund"}


@frameworks
@pytest.mark.parametrize("asker", ["adapter", "tool"])
def test_an_approved_tool_that_was_cut_short_asks_again(office, framework, asker):
    async def pay():
        paid.append(1)
        if len(paid) == 1:
            epochs.append(office.app.stop("agent:aria", timeout=0).epoch)
            await asyncio.sleep(30)

    paid, epochs = [], []
    office.does["refund"], options = after_approval(asker, pay)
    run = office.agent(framework, **options)
    job = office.start(lambda: run("refund"))
    office.approve(job)
    office.app.resume("agent:aria", epochs[0], requeue=True)
    office.go_on()
    assert len(paid) == 1
    office.approve(job)
    assert (job.state, len(paid), office.turns) == ("done", 2, [0, 1])


@pytest.mark.parametrize("framework", ["langchain", "pydantic_ai"])  # The third tells the model.
def test_an_approved_tool_that_failed_its_job_asks_again(office, framework):
    office.does["refund"] = lambda _: 1 / 0
    run = office.agent(framework, approve="refund")
    job = office.start(lambda: run("refund"))
    for tries in (1, 2):
        office.approve(job)
        office.go_on(ahead="1d")
        assert office.started == ["refund"] * tries
    office.approve(job, approved=False)
    assert "denied" in job.result(0) and office.started == ["refund"] * 2


@pytest.mark.parametrize("place", ["before", "after"])
@pytest.mark.parametrize("asker", ["adapter", "tool"])
def test_middleware_that_retries_tools_does_not_stretch_an_approval(office, place, asker):
    from langchain.agents.middleware import ToolRetryMiddleware

    async def pay():
        paid.append(1)
        raise LookupError("no such card")

    paid, approvals = [], 0
    office.does["refund"], options = after_approval(asker, pay)
    options[place] = [ToolRetryMiddleware(max_retries=1, initial_delay=0)]
    run = office.agent("langchain", **options)
    job = office.start(lambda: run("refund"))
    while job.state == "waiting" and approvals < 2:
        office.approve(job, approved=not approvals)
        approvals += 1
    assert (job.state, len(paid)) == ("done", 1)
    assert "no such card" in job.result(0) or approvals == 2


@frameworks
@pytest.mark.parametrize("asker", ["adapter", "tool"])
def test_an_approval_outlasts_a_stop_before_its_call_and_a_wait_inside_it(office, framework, asker):
    office.does["refund"], options = after_approval(asker, lambda: andon.current_job().asleep("1h"))
    run = office.agent(framework, **options)
    job = office.start(lambda: run("refund"))
    epoch = office.app.stop("tool:refund", timeout=0).epoch
    office.approve(job)
    office.app.resume("tool:refund", epoch)
    office.go_on(ahead="2h")
    assert (job.state, office.done) == ("done", ["refund"])


@frameworks
def test_a_tool_in_rerun_may_ask_only_inside_a_step(office, framework):
    async def pay(input):
        return await asks(input) or paid.append(1)

    async def handler():
        await run("refund")
        await andon.current_job().aapprove("publish")

    paid, run = [], office.agent(framework, durable=True, rerun="refund")
    office.does["refund"] = pay
    job = office.start(handler)
    assert "rerun cannot ask for an approval" in job.errors[0].error
    office.app.cancel(job)
    office.does["refund"] = lambda input: andon.current_job().astep("pay", pay, input)
    job = office.start(handler)
    office.approve(job)
    office.approve(job)
    assert (job.state, paid, office.done) == ("done", [1], ["refund"] * 2)


@frameworks
@pytest.mark.parametrize("first", ["resume", "approval"])
@pytest.mark.usefixtures("tools_start_together")
def test_a_job_that_waits_for_a_resume_and_an_approval_is_woken_by_either(office, framework, first):
    async def once_the_other_asks(input):
        while not office.app.approvals(andon.current_job().id) and not answered:
            await asyncio.sleep(0.005)
        async with office.app.guard("tool:crm"):
            pass

    answered, office.does["email"] = [], once_the_other_asks
    epoch = office.app.stop("tool:crm", timeout=0).epoch
    run = office.agent(framework, approve="refund")
    job = office.start(lambda: run("refund email"))
    wakers = [lambda: office.app.resume("tool:crm", epoch), lambda: office.app.approve(job)]
    for attempt, wake in enumerate(wakers if first == "resume" else wakers[::-1], 1):
        assert (job.state, job.attempt) == ("waiting", attempt)
        answered.append(wake())
        office.go_on()
    assert answer_in(job.result(0)) == "refund done, email done"
    assert sorted(office.done) == ["email", "refund"]
