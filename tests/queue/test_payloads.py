"""Large arguments are stored apart from their jobs, and nobody can tell."""

import pytest

import andon
from tests.support import until

LARGE = "é" * 3000
COUNT = "SELECT count(*) FROM andon.payloads"


@pytest.fixture
def echo(app):
    @app.task(retries=0)
    def echo(text: str) -> str:
        return text

    return echo


def test_large_and_small_keep_their_order_and_their_arguments(app, inline, echo, url, sql):
    texts = [LARGE + "a", "b", LARGE + "c", "x" * 1480, "x" * 1500]
    jobs = echo.enqueue_many({"text": text} for text in texts)
    assert [job.id for job in jobs] == [1, 2, 3, 4, 5]
    assert [job.arguments["text"] for job in jobs] == texts
    inline.run()
    assert [(job.result(0), job.arguments["text"]) for job in jobs] == [(t, t) for t in texts]
    assert sql(url, COUNT) == [(3,)]
    assert [found.id for found in app.jobs(search="éc")] == [3]
    assert app.jobs()[-1].preview.startswith('{"text":"ééé')


def test_a_claim_of_both_gives_each_job_its_own(echo, hand):
    texts = [str(n) * (2000 if n % 3 else 1) for n in range(10)]
    jobs = echo.enqueue_many({"text": text} for text in texts)
    claimed = {held.id: held.arguments["text"] for held in hand().claim()}
    assert claimed == {job.id: text for job, text in zip(jobs, texts, strict=True)}


def test_one_claim_stops_at_a_few_megabytes(echo, hand):
    echo.enqueue_many([{"text": "x" * 1_500_000}] * 5)
    worker = hand()
    assert (len(worker.claim_once(5)), worker.last.more) == (3, True)


def test_a_unique_key_keeps_the_first_arguments_alone(echo, url, sql):
    first, again = (echo.using(unique="k").enqueue(LARGE + end) for end in "ab")
    assert (again, again.arguments, sql(url, COUNT)) == (first, {"text": LARGE + "a"}, [(1,)])


def test_they_outlast_a_cancellation_and_go_with_the_history(app, inline, echo, hand, url, sql):
    [(id,)] = sql(
        url, "SELECT andon.enqueue('echo', jsonb_build_object('text', %s::text))", [LARGE]
    )
    assert app.cancel(id) == app.retry(id) == [id]
    inline.run()
    assert app.job(id).result(0) == LARGE
    sql(url, "UPDATE andon.history SET finished_at = now() - interval '1 year'")
    hand().call("prune", 0)
    assert sql(url, COUNT) == [(0,)]


def test_a_job_whose_arguments_could_not_be_read_goes_back_unstarted(worker, url, sql):
    started = worker("""
        import andon
        app = andon.App()
        @app.task(retries=0)
        async def measure(text: str) -> int:
            return len(text)
    """)
    sql(url, "ALTER FUNCTION andon.read_payloads RENAME TO broken")
    job = started.module.measure.enqueue(LARGE)
    until(lambda: sql(url, "SELECT FROM andon.given_back WHERE serial > 1"))
    with pytest.raises(andon.TimedOut):
        job.result(0)
    sql(url, "ALTER FUNCTION andon.broken RENAME TO read_payloads")
    assert (job.result(20), job.attempt) == (len(LARGE), 1)
