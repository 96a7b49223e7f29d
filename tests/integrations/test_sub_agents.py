"""Agents that run inside a durable run's tool, and are not durable themselves."""

import asyncio
import re
import time
from datetime import datetime

import pytest

import andon
from tests.integrations.agents import FRAMEWORKS, answer_in

pytestmark = pytest.mark.parametrize("framework", FRAMEWORKS)
adapters = pytest.mark.parametrize("guard", [True, False], ids=["own adapter", "no adapter"])


def attempt():
    return andon.current_job().attempt


@adapters
def test_it_goes_on_from_its_own_call_even_if_its_prompt_has_the_time(office, framework, guard):
    async def cut_once(_):
        if attempt() == 1:
            epochs.append(office.app.stop("agent:aria", timeout=0).epoch)
            await asyncio.sleep(30)

    async def ask(_):
        return answer_in(await helper(f"at {time.time()}: email; lookup; refund"))

    epochs, office.does = [], {"ask": ask, "lookup": cut_once}
    run, helper = office.agent(framework, approve="refund"), office.agent(framework, guard=guard)
    job = office.start(lambda: run("ask"))
    office.app.resume("agent:aria", epochs[0], requeue=True)
    office.go_on()
    assert "refund" not in office.started
    office.approve(job)
    assert answer_in(job.result(0)) == "email done, lookup done, refund done"
    assert [name for name in office.started if name != "ask"] == [
        "email",
        "lookup",
        "lookup",
        "refund",
    ]
    assert (office.turns, job.usage.usd) == ([0, 0, 1, 2, 3, 1], office.vendor.usd)


@adapters
def test_those_that_overlap_keep_their_own_replies_in_any_order(office, framework, guard):
    async def ask(_):
        plans = ["email", "lookup; refund"][:: 1 if attempt() == 1 else -1]
        answers = await asyncio.gather(*map(helper, plans))
        return re.sub(r"\W+", " ", str(sorted(map(answer_in, answers)))).strip()

    office.does["ask"] = ask
    run, helper = office.agent(framework, approve="refund"), office.agent(framework, guard=guard)
    job = office.start(lambda: run("ask"))
    office.approve(job)
    assert answer_in(job.result(0)) == "email done lookup done refund done"
    assert [office.started.count(name) for name in ("email", "lookup", "refund")] == [1, 1, 1]


def test_those_that_overlap_are_never_matched_by_order(office, framework):
    async def ask(_):
        plans = ["email", "lookup"][:: 1 if attempt() == 1 else -1]
        answers = await asyncio.gather(*(helper(f"{attempt()}: {plan}") for plan in plans))
        await andon.current_job().asleep(0.01)
        assert [answer_in(each) for each in answers] == [f"{plan} done" for plan in plans]

    office.does["ask"] = ask
    run, helper = office.agent(framework, durable=True), office.agent(framework)
    job = office.start(lambda: run("ask"))
    office.go_on(ahead=1)
    assert answer_in(job.result(0)) == "ask done"


def test_two_that_nothing_tells_apart_may_not_use_tools_at_once(office, framework):
    async def ask(_):
        outcomes = await asyncio.gather(helper("email"), helper("email"), return_exceptions=True)
        raise outcomes[0]

    office.does["ask"] = ask
    run, helper = office.agent(framework, durable=True), office.agent(framework)
    job = office.start(lambda: run("ask"))
    assert "overlap" in job.errors[0].error and "email" not in office.started


def test_a_tool_that_refuses_its_answer_gets_a_new_one(office, framework):
    async def ask(_):
        answers.append(await helper("email"))
        if len(answers) == 1:
            raise ValueError("not good enough")

    answers, office.does["ask"] = [], ask
    run, helper = office.agent(framework, durable=True), office.agent(framework)
    job = office.start(lambda: run("ask"))
    office.go_on(ahead="1d")
    assert (job.state, office.started.count("email")) == ("done", 1)
    # The Agents SDK tells the model of the error, and so does not fail the job.
    assert len(set(answers)) == len(answers) == (1 if framework == "openai_agents" else 2)


def in_turn(office, framework, lists, **options):
    """A tool that asks about each item of a list, and then waits. `lists` has one an attempt."""

    async def ask(_):
        for prompt in lists[min(attempt(), len(lists)) - 1]:
            answers.append((prompt, await helper(prompt)))
        await andon.current_job().aapprove("publish")

    answers, office.does["ask"] = [], ask
    run, helper = office.agent(framework, durable=True), office.agent(framework, **options)
    job = office.start(lambda: run("ask"))
    office.approve(job)
    # The vendor never words two replies alike.
    assert len(set(answers)) == len({answer for _, answer in answers})
    return job, answers


@adapters
@pytest.mark.parametrize(
    "lists",
    [
        (["order 1:"], ["order 2:"]),
        (["2020-01-01:", "2020-01-02:"], ["2020-01-03:", "2020-01-02:"]),
        (["a: email", "b: lookup"], ["b: lookup", "a: email", "c: refund"]),
        (["b: email"], ["a:", "b: email"]),
    ],
    ids=["replaced", "dates", "reordered", "inserted"],
)
def test_those_in_turn_keep_their_own_replies_if_the_list_changes(office, framework, guard, lists):
    job, answers = in_turn(office, framework, lists, guard=guard)
    assert job.state == "done", job.errors
    assert len(set(answers)) == len({*lists[0], *lists[1]})
    assert all(office.started.count(name) <= 1 for name in ("email", "lookup", "refund"))


@pytest.mark.parametrize(
    "options", [{}, {"guard": False}, {"durable": True}], ids=["own adapter", "none", "durable"]
)
def test_one_that_may_be_an_earlier_one_in_other_words_fails_the_job(office, framework, options):
    job, _ = in_turn(office, framework, (["order 1: email"], ["order 2: email"]), **options)
    assert (job.state, job.failures, office.started.count("email")) == ("failed", 1, 1)
    assert "asked something else" in job.error
    office.app.retry(job, from_step=re.search(r'--from "(.*)"', job.error)[1])
    office.go_on()
    office.approve(job)
    assert (job.state, office.started.count("email")) == ("done", 2)


@pytest.mark.parametrize("how", ["in turn", "durable", "at once"])
def test_the_time_in_their_prompts_makes_none_do_anything_twice(office, framework, how):
    async def ask(_):
        plans = ["email", "lookup"]
        runs = (helper(f"It is {datetime.now()}: {plan}") for plan in plans)
        answers = await asyncio.gather(*runs) if how == "at once" else [await run for run in runs]
        await andon.current_job().aapprove("publish")
        return " ".join(map(answer_in, answers))

    office.does["ask"] = ask
    run, helper = (office.agent(framework, durable=each) for each in (True, how == "durable"))
    job = office.start(lambda: run("ask"))
    office.approve(job)
    assert answer_in(job.result(0)) == "email done lookup done"
    assert (sorted(office.started), len(office.turns)) == (["ask", "ask", "email", "lookup"], 6)
