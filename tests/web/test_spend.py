"""Runs, spend, budgets, limits and schedules, from what a real worker did."""

import html
import re
from decimal import Decimal

from andon.web import budgets, runs, spend
from tests.web.pages import form_of, text_of


def test_a_run_shows_what_it_did_and_cost_and_runs_again_from_a_step(
    board, start_worker, app, until
):
    client, tasks = board.client("operate"), start_worker().module
    job = tasks.research.using(scopes=["tenant:acme"]).enqueue()
    job.result(30)
    assert job.usage.usd == Decimal("0.2705")
    page = client.get(f"/runs/{job.id + 1}")
    said = text_of(page)
    assert f"The run of research #{job.id} is done" in said
    assert "$0.2705 spent 4 calls 7,000 tokens in 300 tokens out" in said
    assert re.search(r'class="depth-1".*?summarize.*?\$0\.006', page.text, re.S)
    order = "step write.*model gpt-4o.*4,000 tokens in.*tool search.*wait children.*step plan"
    assert re.search(order, said)

    for query in ("", "?over=hour", "?over=Month&scope=Tenant:acme"):
        said = text_of(client.get(f"/spend{query}"))
        assert "$0.2705 spent" in said
        assert "gpt-4o 3 7,300 $0.0205" in said
    assert "tenant:acme 3 7,300 $0.2705" in text_of(client.get("/spend"))

    link = re.search(r'href="([^"]*step=write)"', page.text)[1]
    confirm = client.get(html.unescape(link))
    assert "1 stored step will be forgotten" in text_of(confirm)
    action, _ = form_of(confirm, "/from")
    for _ in range(2):
        assert client.post(action).headers["location"].startswith(f"/runs/{job.id}")
        until(lambda: job.state == "done")
    assert [call.input_tokens for call in job.calls if call.kind == "model"] == [1000, 4000, 4000]


def test_a_budget_is_set_shows_when_it_runs_out_and_is_raised(board, start_worker, app, until):
    client, tasks = board.client("operate"), start_worker().module
    form = {"scope": " Tenant:* ", "meter": "usd", "per": "Day", "timezone": "Europe/Berlin"}
    refused = client.post("/budgets/set", data=form | {"cap": "1,50"})
    assert (refused.status_code, 'value="1,50"' in refused.text) == (400, True)
    page = client.post("/budgets/set", data=form | {"cap": "$0.007"}, follow_redirects=True)
    assert "Nothing has carried this scope" in page.text

    summarize = tasks.summarize.using(scopes=["tenant:acme"])
    summarize.enqueue().result(30)
    assert "tenant:acme $0.006 of $0.007 per day" in text_of(client.get("/"))
    summarize.enqueue().result(30)
    job = summarize.enqueue()
    until(lambda: job.state == "waiting")
    for path in ("/", "/budgets"):
        page = client.get(path)
        assert "spent $0.012 of $0.007 per day · 1 job waiting" in text_of(page)
    edit = client.get(html.unescape(re.search(r'href="([^"]*)">Raise…', page.text)[1]))
    fields = dict(re.findall(r'<input name="(\w+)" value="([^"]*)"', edit.text))
    page = client.post("/budgets/set", data=fields | {"meter": "usd", "cap": "5"})
    assert page.status_code == 303, text_of(page)
    job.result(30)
    [raised] = app.budgets("tenant:acme")
    assert (raised.cap, raised.timezone) == (5, "Europe/Berlin")
    assert "past their cap" not in client.get("/").text
    assert text_of(client.get("/budgets")).count("$0.018 of") == 1


def test_limits_and_schedules_are_listed(board, start_worker, app):
    client, tasks = board.client("view"), start_worker().module
    app.limit("model:gpt-4o", concurrency=3)
    app.limit("tenant:*", rate="100/m")
    assert "model:gpt-4o calls 3 any tenant:* jobs any 100/m" in text_of(client.get("/limits"))
    for number in range(51):
        tasks.summarize.schedule(f"digest {number:02}", cron="0 9 29 2 *")
    page = client.get("/schedules")
    assert "digest 49 0 9 29 2 *" in text_of(page)
    more = text_of(client.get(html.unescape(re.search(r'href="([^"]*)">More', page.text)[1])))
    assert re.findall(r"digest \d+", more) == ["digest 50"]


def test_what_is_too_large_to_read_whole_says_so(board, app, sql, url):
    sql(
        url,
        f"""SELECT andon.enqueue('runaway'), andon.set_budget('all', usd => 2, per => 'run');
            INSERT INTO andon.calls (id, kind, name, scopes, executor, job, outcome, cost,
                                     started_at)
            SELECT gen_random_uuid(), 'model', 'm' || n, '{{all}}', 'w', 1, 'finished', 1,
                   now() + n * interval '1 ms'
            FROM generate_series(0, {runs.MOST_CALLS}) AS n;
            INSERT INTO andon.usage
            SELECT 'all', '1 hour', date_trunc('hour', now(), 'UTC'),
                   'model', 'm', 1, 0, 0, 0, 0, 0, 1, 0;
            INSERT INTO andon.scope_usage
            SELECT span, at, 'user:' || n, kind, 1, 0, 0, 0, 0, 0, 1, 0
            FROM andon.usage, generate_series(0, {spend.MOST_SUMS}) AS n;
            INSERT INTO andon.accounts
            SELECT andon._account_key('all', 'usd', 'run', n::text), 1, 'all', 'usd', 'run', n,
                   NULL, 2, 0, CASE n WHEN 1 THEN 1.9 ELSE 0.1 END, 0, 0, NULL, 'infinity'
            FROM generate_series(1, {2 * budgets.MOST_READ}) AS n;
            SELECT andon._warn(array_agg(accounts)) FROM andon.accounts""",
    )
    client = board.client("view")
    page = client.get("/runs/1")
    assert f"≥ ${runs.MOST_CALLS:,}.00 spent" in text_of(page)
    earlier = client.get(html.unescape(re.search(r'href="([^"]*)">Earlier', page.text)[1]))
    names = re.findall(r"model m(\d+)", text_of(page) + text_of(earlier))
    assert list(map(int, names)) == list(range(runs.MOST_CALLS, runs.MOST_CALLS - 400, -1))
    assert "too many scopes to sum" in client.get("/spend").text
    assert "only a sample. all in run #1 $1.90 of" in text_of(client.get("/budgets"))


def test_a_field_sends_back_what_it_was_given(board, app):
    # Persian words hold U+200C, which the rest of a page spells out.
    client, scope = board.client("operate"), 'tenant:a\u200cb"><i>'

    def field(page):
        return html.unescape(re.search(r'<input name="scope" value="([^"]*)"', page.text)[1])

    for path in ("/jobs", "/spend", "/limits", "/schedules", "/log", "/budgets"):
        assert field(client.get(path, params={"scope": scope})) == scope, path
    app.budget(scope, usd=1)
    page = client.get("/budgets")
    assert 'tenant:a\\u200cb"><i> · $1.00 per day' in text_of(page)
    edit = client.get(html.unescape(re.search(r'href="([^"]*)">Change…', page.text)[1]))
    client.post("/budgets/set", data={"scope": field(edit), "meter": "usd", "cap": "5"})
    assert [(each.scope, each.cap) for each in app.budgets()] == [(scope, 5)]


def test_runs_outside_jobs_can_be_told_apart(board, app):
    app.budget("agent:aria", usd=5, per="run")
    for _ in range(2):
        with app.guard("agent:aria") as permit:
            permit.spend(usd=1)
    runs = re.findall(r"agent:aria in (.*?) \$1\.00", text_of(board.client("view").get("/budgets")))
    assert len(set(runs)) == 2
