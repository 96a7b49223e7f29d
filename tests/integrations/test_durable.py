"""What `durable=`, `rerun=` and `approve=` promise, in each framework."""

import asyncio
import dataclasses

import pytest

import andon
from tests.integrations.agents import FRAMEWORKS, answer_in
from tests.integrations.office import asks, takes_a_while

frameworks = pytest.mark.parametrize("framework", FRAMEWORKS)
streaming = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])


def output(app, job):
    text = ""
    for event in app.events(job):
        text = "" if event.reset else text + event.value
    return text


@frameworks
@streaming
@pytest.mark.usefixtures("tools_start_together")
def test_one_approval_allows_one_call_and_nothing_is_made_or_charged_twice(
    office, framework, streams
):
    run = office.agent(framework, streams, approve=[" Refund"])
    office.does = {"lookup": takes_a_while, "email": lambda _: "sent\0"}

    async def handler():
        answer = await run("email; refund lookup; refund")
        await andon.current_job().aapprove("publish")
        return answer.replace("\0", "!")

    job = office.start(handler)
    assert office.started == office.done == ["email", "lookup"]
    (asked,) = office.app.approvals(job)
    assert (asked.name, asked.details) == ("refund", office.vendor.bill[1].answer.calls[0][2])
    office.approve(job)
    assert office.done == ["email", "lookup", "refund"]
    office.app.approve(job, approved=False, reason="once is enough")
    office.go_on()
    office.approve(job)

    sent, refunded, found, denied = answer_in(job.result(0)).split(", ", 3)
    assert (sent, refunded, found) == ("sent!", "refund done", "lookup done")
    assert "denied" in denied and "once is enough" in denied
    assert (office.started, office.turns) == (["email", "lookup", "refund"], [0, 1, 3, 4])
    assert job.usage.usd == office.vendor.usd > 0
    assert [call.kind for call in job.calls].count("model") == len(job.calls) - 3 == 4
    if streams:
        assert output(office.app, job) == office.vendor.bill[-1].answer.text


@frameworks
def test_a_wait_and_a_step_in_a_tool_belong_to_that_call_even_if_ids_repeat(office, framework):
    async def refund(input):
        number = await andon.current_job().astep(
            "reserve", lambda: reserved.append(1) or len(reserved)
        )
        return await asks(input) or f"refund {number}"

    reserved, charge = [], office.vendor.charge

    def with_one_id(asked):
        made = charge(asked)
        made.answer.calls = [("call_0", name, {"input": ""}) for _, name, _ in made.answer.calls]
        return made

    if framework != "openai_agents":  # It refuses an id that comes twice.
        office.vendor.charge = with_one_id
    office.does["refund"] = refund
    run = office.agent(framework, durable=True)
    job = office.start(lambda: run("email; refund; refund"))
    for paid in (0, 1):
        assert office.done == ["email", *["refund"] * paid]
        office.approve(job)
    assert answer_in(job.result(0)) == "email done, refund 1, refund 2"
    assert office.turns == [0, 1, 2, 3]


@frameworks
def test_a_wait_or_approval_that_no_attempt_could_go_on_from_is_an_error(office, framework):
    office.does["refund"] = asks
    run = office.agent(framework)
    job = office.start(lambda: run("refund"))
    assert "UsageError" in job.errors[0].error and "durable=True" in job.errors[0].error
    office.does.clear()
    with pytest.raises(andon.UsageError, match="only a job"):
        asyncio.run(office.agent(framework, approve="refund")("refund"))
    assert not office.done
    assert answer_in(asyncio.run(office.agent(framework, durable=True)("email"))) == "email done"


@frameworks
@streaming
@pytest.mark.usefixtures("tools_start_together")
def test_a_stopped_tool_parks_the_job_after_its_siblings_and_a_replay_passes_stops(
    office, framework, streams
):
    office.does["lookup"] = takes_a_while
    run = office.agent(framework, streams, durable=True, rerun=["ask"])
    epoch = office.app.stop("tool:refund", timeout=0).epoch
    job = office.start(lambda: run("email ask; lookup refund"))
    assert (job.state, sorted(office.done)) == ("waiting", ["ask", "email", "lookup"])
    office.app.stop("tool:email", timeout=0)
    office.app.resume("tool:refund", epoch)
    office.go_on()
    assert answer_in(job.result(0)) == "email done, ask done, lookup done, refund done"
    assert sorted(office.started) == ["ask", "ask", "email", "lookup", "refund"]
    assert office.turns == [0, 2, 4]


@frameworks
def test_a_retry_gets_a_new_answer_only_if_the_handler_refused_the_old_one(office, framework):
    run, answers = office.agent(framework, durable=True), []

    async def handler():
        answers.append(await run("email"))
        if len(answers) == 1:
            raise ValueError("not good enough")

    statuses = iter([200, 500])
    office.vendor.on_request = lambda: next(statuses, 200)
    job = office.start(handler)
    office.go_on(ahead="1d")
    assert (job.state, job.attempt) == ("done", 3)
    assert answers[0] != answers[1]
    assert (office.started, office.turns) == (["email"], [0, 1, 1])
    assert job.usage.usd == office.vendor.usd


@frameworks
def test_runs_are_known_by_step_and_order_and_may_not_overlap(office, framework):
    run = office.agent(framework, durable=True, approve="refund")

    async def in_steps():
        job, names = andon.current_job(), ["email", "lookup"]

        async def serve(name):
            await asyncio.sleep(0.05 * (names[job.attempt % 2] == name))
            return [answer_in(await run(plan)) for plan in (name, "refund")]

        return await asyncio.gather(*(job.astep(name, serve, name) for name in names))

    job = office.start(in_steps)
    for asked in office.app.approvals(job):
        office.app.approve(job, digest=asked.digest)
    office.go_on()
    assert job.result(0) == [["email done", "refund done"], ["lookup done", "refund done"]]
    assert len(office.turns) == 8

    async def overlapping():
        outcomes = await asyncio.gather(run("email"), run("lookup"), return_exceptions=True)
        raise outcomes[1]

    job = office.start(overlapping)
    assert job.state == "failed"
    assert "UsageError: two durable agent runs overlap" in job.errors[0].error


@frameworks
def test_a_sub_agent_goes_on_from_its_own_call(office, framework):
    run, helper = (office.agent(framework, approve="refund") for _ in "ab")

    async def ask(input):
        return answer_in(await helper("email; refund"))

    office.does = {"ask": ask, "lookup": takes_a_while}
    job = office.start(lambda: run("ask lookup"))
    office.approve(job)
    assert answer_in(job.result(0)) == "email done, refund done, lookup done"
    assert sorted(office.done) == ["ask", "email", "lookup", "refund"]
    assert sorted(office.turns) == [0, 0, 1, 2, 2]
    assert job.usage.usd == office.vendor.usd


@dataclasses.dataclass
class Order:
    number: int


@frameworks
def test_results_and_errors_that_the_model_saw_are_replayed_as_it_saw_them(office, framework):
    @dataclasses.dataclass
    class Local:
        number: int

    def fail(_):
        if framework == "pydantic_ai":
            from pydantic_ai import ModelRetry

            raise ModelRetry("no such address")
        raise LookupError("no such address")

    options = {}
    if framework == "langchain":
        from langchain.agents.middleware import ToolRetryMiddleware

        options["after"] = [ToolRetryMiddleware(max_retries=0)]
    office.does = {"email": fail, "lookup": lambda _: Order(7), "ask": lambda _: Local(8)}
    run = office.agent(framework, sync=True, approve="refund", **options)
    job = office.start(lambda: run("email; lookup; ask; refund"))
    office.approve(job)
    assert job.state == "done", job.errors
    assert office.started == ["email", "lookup", "ask", "refund"]
    before, after = (charge.asked for charge in office.vendor.bill[-2:])
    assert after.results[:3] == before.results
    assert [call.state for call in job.calls if call.name == "email"] == ["failed"]


@frameworks
@streaming
def test_a_spent_budget_parks_the_run_and_a_replay_uses_none(office, framework, streams):
    run = office.agent(framework, streams, durable=True)
    office.app.budget("agent:aria", calls=2, per="day")
    job = office.start(lambda: run("email; lookup"))
    assert (job.state, office.turns) == ("waiting", [0, 1])
    office.app.budget("agent:aria", calls=3, per="day")
    office.go_on(ahead="1m")
    assert (job.state, office.turns, office.started) == ("done", [0, 1, 2], ["email", "lookup"])


@frameworks
def test_a_tool_that_gives_the_same_result_to_the_same_arguments_is_a_repeat(office, framework):
    office.vendor.script = lambda asked: [("lookup", {"input": "same"})]
    office.app.budget("tool:lookup", repeats=3, per="run")
    results = iter(["a", "b", "c"])
    office.does["lookup"] = lambda _: next(results, "same")
    with pytest.raises(andon.OverBudget):
        asyncio.run(office.agent(framework)("?"))
    assert 6 <= len(office.done) <= 7


def test_the_options_are_checked(office):
    from andon.integrations.adapter import Adapter

    assert Adapter(office.app, (), approve="tool:Refund").listed.approve == {"tool:refund"}
    for wrong in ({"approve": True}, {"rerun": [len]}, {"approve": "a, b"}, {"approve": ["*"]}):
        with pytest.raises(andon.UsageError, match="names of tools"):
            Adapter(office.app, (), **wrong)
    with pytest.raises(andon.UsageError, match="one approval allows one call"):
        Adapter(office.app, (), rerun=["a"], approve=["A"])


@frameworks
def test_whatever_text_a_model_writes_can_be_approved_and_replayed(office, framework):
    odd = 'a\0b\n"é" \U0001f600 > #2'
    office.vendor.script = lambda asked: odd if asked.results else [("refund", {"input": odd})]
    office.does["refund"] = lambda given: str(given == odd)
    run, answers = office.agent(framework, approve="refund"), []

    async def handler():
        answers.append(await run("?"))
        await andon.current_job().aapprove("publish")

    job = office.start(handler)
    office.approve(job)
    office.approve(job)
    assert answers == [odd, odd]
    assert [charge.asked.results for charge in office.vendor.bill] == [[], ["True"]]


@pytest.mark.parametrize("framework", ["langchain", "pydantic_ai"])
def test_a_tools_error_that_other_code_has_answered_is_not_tried_again(office, framework):
    def fail(_):
        raise LookupError("no such address")

    async def answer(call):
        try:
            return await call
        except LookupError as error:
            return str(error)

    if framework == "langchain":
        from langchain.agents.middleware import wrap_tool_call
        from langchain_core.messages import ToolMessage

        @wrap_tool_call
        async def outer(request, handler):
            result = await answer(handler(request))
            id = request.tool_call["id"]
            return ToolMessage(result, tool_call_id=id) if isinstance(result, str) else result

    else:
        from pydantic_ai.capabilities import AbstractCapability

        class Outer(AbstractCapability):
            async def wrap_tool_execute(self, ctx, *, call, tool_def, args, handler):
                return await answer(handler(args))

        outer = Outer()

    office.does["email"] = fail
    run = office.agent(framework, before=[outer], approve="refund")
    job = office.start(lambda: run("email; refund"))
    office.approve(job)
    assert answer_in(job.result(0)) == "no such address, refund done"
    assert office.started == ["email", "refund"]


@pytest.mark.parametrize("framework", ["langchain", "pydantic_ai"])
def test_a_tool_that_fails_the_job_lets_its_siblings_finish_first(office, framework):
    async def fail_once(_):
        if andon.current_job().attempt == 1:
            while "email" not in office.started:
                await asyncio.sleep(0.005)
            raise LookupError("no such order")

    office.does = {"email": takes_a_while, "lookup": fail_once}
    run = office.agent(framework, durable=True)
    job = office.start(lambda: run("email lookup"))
    office.go_on(ahead="1d")
    assert (job.state, job.attempt) == ("done", 2)
    assert sorted(office.started) == ["email", "lookup", "lookup"]


def test_a_reply_that_a_stop_kept_from_being_stored_is_not_recorded_as_finished(office):
    from langchain.agents.middleware import AgentMiddleware

    class StoppedMeanwhile(AgentMiddleware):
        async def awrap_model_call(self, request, handler):
            reply = await handler(request)
            if andon.current_job().attempt == 1:
                await office.app.astop("model:gpt-4o", timeout=0)
                await asyncio.Event().wait()
            return reply

    run = office.agent("langchain", durable=True, after=[StoppedMeanwhile()])
    job = office.start(lambda: run(""))
    office.app.resume("model:gpt-4o", 1, requeue=True)
    office.go_on()
    assert (job.state, [call.state for call in job.calls]) == ("done", ["interrupted", "finished"])
    assert [call.usd for call in job.calls] == [charge.usd for charge in office.vendor.bill]


@frameworks
@pytest.mark.parametrize(
    ("before", "after"), [("ab", "b"), ("ab", "ac"), ("a", "bc")], ids=["less", "other", "more"]
)
def test_runs_in_turn_fail_the_job_if_their_list_has_changed(office, framework, before, after):
    run = office.agent(framework, durable=True)

    async def handler():
        for ticket in before if andon.current_job().attempt == 1 else after:
            await run(f"{ticket}: email")
        await andon.current_job().aapprove("publish")

    job = office.start(handler)
    office.approve(job)
    assert (job.state, job.failures, len(office.started)) == ("failed", 1, len(before))
    assert "asked something else" in job.error


@frameworks
def test_the_only_run_of_a_job_or_a_step_goes_on_whatever_its_prompt(office, framework):
    run = office.agent(framework, approve="refund")

    async def handler():
        job = andon.current_job()
        await run(f"try {job.attempt}: email")
        return await job.astep("pay", run, f"try {job.attempt}: lookup; refund")

    job = office.start(handler)
    office.approve(job)
    assert (job.state, office.started) == ("done", ["email", "lookup", "refund"])


def test_an_agent_that_is_a_tool_goes_on_after_a_deploy_changes_its_instructions(office):
    def team(agent):
        helper = agent.clone(instructions=lambda _, __: f"Release {andon.current_job().attempt}")
        return agent.clone(tools=[helper.as_tool("delegate", "A helper.")])

    follow = office.vendor.script
    office.vendor.script = lambda asked: (
        [("delegate", {"input": "email; refund"})]
        if "delegate" in asked.tools and not asked.results
        else follow(asked)
    )
    run = office.agent("openai_agents", approve="refund", team=team)
    job = office.start(lambda: run("delegate"))
    office.approve(job)
    assert (job.state, office.started) == ("done", ["email", "refund"])


@frameworks
def test_a_run_does_not_get_the_error_that_another_began_with(office, framework):
    run, failed = office.agent(framework, durable=True), []

    async def handler():
        for ticket in "ac" if andon.current_job().attempt == 1 else "bc":
            try:
                await run(f"{ticket}:")
            except andon.UsageError:
                raise
            except Exception:
                failed.append(ticket)
        await andon.current_job().aapprove("publish")

    statuses = iter([500])
    office.vendor.on_request = lambda: next(statuses, 200)
    job = office.start(handler)
    office.approve(job)
    assert (job.state, failed) == ("failed", ["a"])
    assert "asked something else" in job.error
