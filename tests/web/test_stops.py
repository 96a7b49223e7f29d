"""What the board says of stops that fail, and of what a resume sets free."""

import re

import psycopg

import andon
from andon.dev.embedded import Server
from andon.queue import backlog
from andon.queue.backlog import StopBacklog
from andon.schema.migrate import migrate
from andon.stop import commands
from andon.web import tokens
from tests.web.pages import form_of, text_of


def test_a_resume_says_what_will_run_what_did_and_what_still_holds(board, start_worker, app, until):
    client, tasks = board.client("operate"), start_worker("--scope", "zone:eu").module
    running = [tasks.browse.enqueue() for _ in range(4)]
    until(lambda: all(job.state == "running" for job in running))
    first, second = app.stop("agent:aria").epoch, app.stop("agent:aria").epoch
    tenant = app.stop("tenant:a").epoch
    tasks.browse.enqueue()
    tasks.browse.using(delay="1h").enqueue()
    tasks.browse.using(scopes=["tenant:a"]).enqueue()

    said = text_of(client.get(f"/stops/{second}/resume"))
    assert "0 waiting jobs will be free to run 3 jobs will stay held 0 interrupted jobs" in said
    form = {"scope": "agent:aria", "requeue": "yes"}
    said = text_of(client.post(f"/stops/{second}/resume", data=form, follow_redirects=True))
    assert "Lifted, but other stops still hold" in said
    assert "It stays stopped" in said
    assert "back in the queue" not in said

    assert app.database.run(backlog.of_stop(first)) == StopBacklog(1, 1, 1, 4, [tenant])
    zone = app.stop("zone:eu").epoch
    assert app.database.run(backlog.of_stop(first)).held == 3
    said = text_of(client.post(f"/stops/{first}/resume", data=form, follow_redirects=True))
    assert "4 interrupted jobs went back in the queue" in said
    assert "stop of zone:eu is still in force" in said
    assert "7 jobs cannot run while other stops are in force" in said

    preview = client.get(f"/stops/{zone}/resume")
    assert "5 waiting jobs will be free to run" in text_of(preview)
    assert "1 executor will take work" in text_of(preview)
    listed = re.search(r'href="([^"]*)">See the backlog', preview.text)[1]
    assert ">7 jobs<" in client.get(listed).text


def test_a_key_whose_stop_was_lifted_is_no_success(board, app):
    client, body = board.client("stop"), {"scope": "all", "key": 42, "timeout": None}
    assert [client.post("/api/stop", json=body).json()["epoch"] for _ in range(2)] == [1, 1]
    app.resume("all", 1)
    refused = client.post("/api/stop", json=body)
    assert refused.status_code == 409
    assert refused.json()["error"].startswith('nothing was stopped: key "42" belongs to stop 1')
    assert app.status().stops == []
    assert "takes a token that can view or operate" in client.get("/jobs").text


def test_a_stop_with_a_key_is_confirmed_though_its_receipt_cannot_be_read(board, url):
    client = board.client("stop")
    with psycopg.connect(url) as conn:
        conn.execute("LOCK andon.executors")
        answer = client.post("/stop", data={"scope": "all", "key": "k"})
        assert (answer.status_code, answer.headers.get("location")) == (303, "/stops/1")


def test_an_absent_standby_holds_up_no_sign_in_dismissal_or_stop(start_board, sql, until):
    with Server(settings={"fsync": "off"}) as primary:
        migrate(url := primary.url())
        with andon.App(url) as app:
            token, _ = app.database.run(tokens.create("ana", "operate"))
        sql(
            url,
            """INSERT INTO andon.executors (id, name, kind, host, pid, scopes, lease,
                                            schema_version, acknowledged, cleared, expired_at)
               VALUES (gen_random_uuid(), 'lost', 'worker', 'h', 1, '{}', 1, 2, 0, 0, now())""",
        )
        client = start_board(via=url).client()
        sql(url, "ALTER SYSTEM SET synchronous_standby_names = 'absent'")
        sql(url, "SELECT pg_reload_conf()")
        until(lambda: sql(url, "SHOW synchronous_standby_names") == [("absent",)])

        page = client.post("/sign-in", data={"token": token}, follow_redirects=True)
        dismiss, form = form_of(page, "dismiss")
        assert client.post(dismiss, data=form).status_code == 303
        assert client.post("/stop", data=form | {"scope": "all", "key": "k"}).status_code == 303
        body, bearer = {"scope": "a", "key": 1, "timeout": 0}, {"Authorization": f"Bearer {token}"}
        assert client.post("/api/stop", json=body, headers=bearer).json()["epoch"] == 2
        assert client.post("/sign-out", data=form).status_code == 303


def test_a_stop_that_fails_says_so_and_keeps_what_was_typed(
    start_board, link, url, app, server, sql
):
    board = start_board(via=link.url(url))
    client = board.client()
    client.post("/sign-in", data={"token": board.token(name="ana")})
    action, fields = form_of(client.get("/stop?scope=agent:aria"), "/stop")
    fields["reason"] = "looping & <spending>"

    app.database.run(tokens.revoke("ana"))
    refused = client.post(action, data=fields)
    assert refused.status_code == 401
    assert "Nothing was stopped" in refused.text
    assert "Scope agent:aria Reason looping & <spending>" in text_of(refused)
    sign_in, onward = form_of(refused, "sign-in")
    back = client.post(sign_in, data=onward | {"token": board.token()}, follow_redirects=True)
    assert 'value="looping &amp; &lt;spending&gt;"' in back.text

    fields |= form_of(back, "/stop")[1]
    allow = f"ALTER DATABASE {url.rpartition('/')[2]} ALLOW_CONNECTIONS"
    sql(server.url(), f"{allow} false")
    link.drop()
    failed = client.post(action, data=fields)
    assert (failed.status_code, "Nothing was stopped" in failed.text) == (503, True)
    sql(server.url(), f"{allow} true")
    again, fields = form_of(failed, "/stop")
    assert client.post(again, data=fields).headers["location"] == "/stops/1"
    assert [(stop.scope, stop.reason) for stop in app.status().stops] == [
        ("agent:aria", "looping & <spending>")
    ]


def test_a_receipt_lists_the_actions_under_way_however_early_they_began(app, sql, url):
    sql(
        url,
        """INSERT INTO andon.calls (id, name, action, scopes, executor, started_at, ended_at,
                                    in_flight)
           SELECT gen_random_uuid(), name, name, '{all}', 'w', now() - began::interval,
                  now() - ended::interval, name = 'running'
           FROM (VALUES ('long', '4h', '5s'), ('running', '3h', NULL), ('vanished', '2h', NULL),
                        ('over', '1h', '30min'), ('short', '80s', '25s'))
               AS a (name, began, ended)""",
    )
    listed = app.database.run(commands.actions(app.stop("all").epoch))
    assert [action.name for action in listed] == ["long", "running", "vanished", "short"]


def test_a_receipt_names_a_prepared_transaction(board, app, sql, url):
    with psycopg.connect(url, autocommit=True) as conn, app.guard("agent:aria") as permit:
        conn.execute("BEGIN")
        permit.fence(conn)
        conn.execute("PREPARE TRANSACTION 'on the board'")
    try:
        app.stop("agent:aria", timeout=0)
        said = text_of(board.client("view").get("/stops/1"))
    finally:
        sql(url, "ROLLBACK PREPARED 'on the board'")
    assert "still open in PostgreSQL: a prepared one." in said
