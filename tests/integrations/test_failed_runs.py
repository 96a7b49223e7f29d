"""A handler that catches a durable run's error takes the same path when it is replayed."""

import asyncio

import pytest

import andon
from andon.integrations.stored_errors import dump_error, load_error
from tests.integrations.agents import FRAMEWORKS, answer_in

frameworks = pytest.mark.parametrize("framework", FRAMEWORKS)


def fail_second_request(office):
    statuses = iter([200, 500])
    office.vendor.on_request = lambda: next(statuses, 200)


@frameworks
@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
def test_a_run_that_was_tried_again_gives_its_replies_to_no_other(office, framework, streams):
    async def with_retry(plan):
        try:
            return await run(plan)
        except Exception as error:
            caught.append(({kind.__name__ for kind in type(error).__mro__}, error.status_code))
            return await run(plan)

    async def handler():
        return [answer_in(await with_retry(plan)) for plan in ("email", "refund")]

    caught, run = [], office.agent(framework, streams, approve="refund")
    fail_second_request(office)
    office.approve(job := office.start(handler))
    assert job.result(0) == ["email done", "refund done"]
    assert (office.started, len(office.turns)) == (["email", "email", "refund"], 5)
    assert caught == [caught[0]] * 2


@frameworks
def test_a_run_that_timed_out_is_not_finished_by_a_replay(office, framework):
    async def handler():
        try:
            async with asyncio.timeout(None) as limit:
                office.does["lookup"] = lambda _: limit.reschedule(0) or asyncio.sleep(30)
                return await run("lookup")
        except TimeoutError:
            await andon.current_job().aapprove("give up")

    run = office.agent(framework, durable=True)
    office.approve(job := office.start(handler))
    assert (job.result(0), office.started, office.turns) == (None, ["lookup"], [0])


@frameworks
def test_an_error_that_fails_the_job_after_a_wait_is_tried_again(office, framework):
    async def handler():
        try:
            return answer_in(await run("email"))
        except Exception:
            await andon.current_job().aapprove("try again")
            raise

    run = office.agent(framework, durable=True)
    fail_second_request(office)
    office.approve(job := office.start(handler))
    office.go_on(ahead="1d")
    assert (job.result(0), job.attempt, office.started) == ("email done", 3, ["email"])


def test_an_error_comes_back_under_all_of_its_classes():
    class LocalError(KeyError):
        pass

    errors = [LocalError("a"), FileNotFoundError(2, "gone"), ValueError({1: object})]
    group = load_error(dump_error(ExceptionGroup("all failed", errors)))
    assert all(map(isinstance, group.exceptions, [KeyError, FileNotFoundError, ValueError]))
    assert [str(each) for each in group.exceptions] == [str(each) for each in errors]
