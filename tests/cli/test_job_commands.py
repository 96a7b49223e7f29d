import io
import json
import os
import pty
import subprocess
import sys
from types import SimpleNamespace

import pytest

import andon
from andon.cli import main
from andon.schema.migrate import grant
from tests.support.processes import environment

TASKS = """
import andon

app = andon.App()

@app.task(queue="mail", scopes=["agent:aria"])
async def echo(text: str, times: int = 1):
    return text * times

@app.task(retries=0)
async def fail():
    raise ValueError("no \\x1b[2J luck")

@app.task
async def ask(amount: int):
    job = andon.current_job()
    go = await job.await_for("go")
    return [go, bool(await job.aapprove("refund", {"amount": amount}))]
"""


@pytest.fixture
def app(url):
    with andon.App(url) as app:
        yield app


@pytest.fixture
def run(url, make_role, monkeypatch, capsys):
    """The command in this process, which is many times quicker, as an operator."""
    role = make_role("operator")
    grant(url, role.name, "operator")

    def run(*arguments, stdin=b"", code=0):
        monkeypatch.setattr(sys, "argv", ["andon", *map(str, arguments), "--db", role.url(url)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as exit:
            main()
        out, err = capsys.readouterr()
        assert (exit.value.code or 0) == code, out + err
        return json.loads(out) if "--json" in arguments else SimpleNamespace(out=out, err=err)

    return run


def test_a_file_as_people_save_it_arrives_exactly(run, app):
    values = ["a\0b", "\ud800", "é 🎉 \u2028 \x85", 10**30, 0.1]
    lines = [json.dumps({"v": v}, ensure_ascii=v == "\ud800").encode() for v in values]
    data = b"\xef\xbb\xbf" + b"\r\n \r\n".join(lines) + b"\r\n\n"
    ids = run("enqueue", "t", "--file", "-", "--json", stdin=data)["ids"]
    assert [run("jobs", "show", id, "--json")["arguments"]["v"] for id in ids] == values
    pretty = run("enqueue", "t", '{\r\n  "v": "a\\nb"\n}\n', "--json")["id"]
    assert app.job(pretty).arguments == {"v": "a\nb"}
    assert run("enqueue", "t", "--file", "-").out == "enqueued 0 jobs\n"


def test_one_bad_line_is_named_and_nothing_is_enqueued(run, app):
    for line, words in [
        (b'{"v": }', "not JSON"),
        (b"{} {}", "not JSON"),
        (b"[{}]", "JSON object"),
        (b'{"v": "\xe9"}', "not UTF-8"),
        (b'{"v":' + b"[" * 200 + b"]" * 200 + b"}", "nested deeper"),
        (b'{"v":' + b"[" * 100_000, "nested deeper"),
        (b'{"v": "' + b"x" * 2**24 + b'"}', "16 MiB"),
    ]:
        error = run("enqueue", "t", "--file", "-", stdin=b"{}\r\n\r\n%s\n{}" % line, code=2).err
        assert "line 3 of stdin" in error
        assert words in error
    assert "time zone" in run("enqueue", "t", "--run-at", "2040-01-31 09:00", code=2).err
    assert "one job" in run("enqueue", "t", "-f", "-", "--unique", "k", stdin=b"{}\n{}", code=2).err
    assert app.jobs() == []


def test_the_options_of_using(run, app):
    options = ["--queue", "Slow", "--priority", "-3", "--scope", "Tenant:Acme", "--unique", "k"]
    id = run("enqueue", "t", *options, "--run-at", "2040-01-31 09:00 utc", "--json")["id"]
    job = app.job(id)
    assert (job.queue, job.priority, job.scopes) == ("slow", -3, ["tenant:acme"])
    assert job.run_at.timestamp() == 2211613200
    assert run("enqueue", "t", *options, "--json")["id"] == id


def test_a_job_s_life_from_the_command_line(run, app, worker, andon_cli, url, until):
    path = worker(TASKS).path
    job = app.job(run("enqueue", "echo", '{"text": "a\\u0000", "times": 2}', "--json")["id"])
    assert (job.queue, job.scopes, job.result(20)) == ("mail", ["agent:aria"], "a\0a\0")
    assert 'Did you mean "echo"' in run("enqueue", "eccho").err
    lines = '{"text": "a"}\n{"text": "a", "times": "two"}'
    refused = andon_cli("enqueue", "echo", "-f", "-", "--app", path, "--db", url, input=lines)
    assert refused.returncode == 2
    assert "line 2 of stdin does not fit the task: Expected `int`" in refused.stderr
    assert len(app.jobs(task="echo")) == 1

    failed = run("enqueue", "fail", "--json")["id"]
    until(lambda: app.job(failed).state == "failed")
    for shown in (run("jobs", "show", failed), run("jobs", "list"), run("why", failed)):
        assert "no \\x1b[2J luck" in shown.out
    assert "Traceback" in run("jobs", "show", failed).out

    id = run("enqueue", "ask", '{"amount": 40}', "--json")["id"]
    until(lambda: app.why(id).reason == "signal")
    assert f"andon signal {id} go" in run("why", id).out
    assert "not JSON" in run("signal", id, "go", "yes", code=2).err
    run("signal", id, "Go", '{"n": 1}')
    [asked] = until(lambda: run("approve", "--json")["approvals"])
    assert (asked["job"], asked["details"]) == (id, {"amount": 40})
    run("approve", id, "--digest", "0" * 16, code=1)
    run("approve", id, "refund", "--deny", "--digest", asked["digest"], "--reason", "too much")
    assert app.job(id).result(20) == [{"n": 1}, False]
    assert "too much" in run("jobs", "show", id).out


def test_an_answer_at_a_terminal_is_bound_to_what_it_showed(app, sql, url):
    sql(url, "SELECT andon.enqueue('ask')")
    ask = """INSERT INTO andon.approvals (job, name, digest, details, expires_at)
             VALUES (1, 'refund', %s, %s, 'infinity')"""
    sql(url, ask, ["aa", '{"amount": 40}'])
    keyboard, terminal = pty.openpty()
    command = [sys.executable, "-m", "andon", "approve", "1", "--db", url]
    with subprocess.Popen(
        command, stdin=terminal, stdout=subprocess.PIPE, env=environment()
    ) as cli:
        try:
            assert any(b'"amount": 40' in line for line in cli.stdout)
            sql(url, "DELETE FROM andon.approvals")
            sql(url, ask, ["bb", '{"amount": 4000}'])
        finally:
            os.write(keyboard, b"y\n")
        assert cli.wait(20) == 1
    os.close(keyboard)
    os.close(terminal)
    assert app.job(1).approvals[0].approved is None


def test_changing_many_jobs(run, app, sql, url):
    run("enqueue", "a", "-f", "-", "--scope", "tenant:x", stdin=b"{}\n{}\n{}")
    run("enqueue", "b", "-f", "-", stdin=b"{}\n{}")
    sql(url, "UPDATE andon.jobs SET parent = 1 WHERE id = 4")
    for vague in ([], ["--task", ""], ["--state", ""], ["--search", " "], ["1", "--all"]):
        run("jobs", "cancel", *vague, code=2)
    assert run("jobs", "cancel", "--scope", "tenant:x", "--dry-run", "--json")["ids"] == [
        1,
        2,
        3,
        4,
    ]
    assert len(app.jobs(state="queued")) == 5
    assert "cancelled 4 jobs" in run("jobs", "cancel", "--scope", "tenant:x").out
    listed = run("jobs", "list", "--state", "Canceled", "--limit", 3, "--json")
    assert ([job["id"] for job in listed["jobs"]], listed["before"]) == ([4, 3, 2], 2)

    sql(url, "UPDATE andon.history SET state = 'stopped' WHERE id = 1")
    sql(url, "UPDATE andon.history SET state = 'failed' WHERE id = 2")
    assert run("jobs", "retry", "--all", "--dry-run", "--json")["ids"] == [2]
    assert app.job(2).state == "failed"
    assert run("jobs", "retry", "--task", "a", "--json")["ids"] == [2]
    assert run("jobs", "retry", "--state", "stopped", "--json")["ids"] == [1]
    said = run("jobs", "retry", 3, 5, 99, code=1).out
    assert "retried 1 job" in said
    assert "job 5 is unchanged: it is queued" in said
    assert "job 99 is unchanged: there is no such job" in said


def test_setting_one_number_of_a_limit_keeps_the_other(run):
    def limit(*arguments):
        found = run("limit", *arguments, "--json")["limits"]
        assert all(each.pop("counts") == "jobs" for each in found)
        return [tuple(each.values()) for each in found]

    assert limit("Tenant:*", "--rate", "5/1.5s") == [("tenant:*", None, 5, 1.5)]
    assert limit("tenant:*", "--concurrency", 0) == [("tenant:*", 0, 5, 1.5)]
    assert limit(" TENANT:* ", "--rate", "100 per minute") == [("tenant:*", 0, 100, 60)]
    assert "100/m" in run("limit").out
    assert limit("tenant:*", "--clear", "--concurrency", 2) == [("tenant:*", 2, None, None)]
    run("limit", "--clear", code=2)
    run("limit", "tenant:typo", "--clear", code=1)
    assert limit("tenant:*", "--clear") == limit() == []


def test_retention_needs_a_unit(run):
    assert "unit" in run("jobs", "retention", "30", code=2).err
    assert run("jobs", "retention", "--json") == {"seconds": 7 * 86400}
    assert "30 d" in run("jobs", "retention", "30 Days").out


def test_tokens(run):
    secret = run("token", "create", "pager", "--can", "Stop", "--json")["token"]
    assert "already" in run("token", "create", "Pager", code=2).err
    run("token", "create", "other", "--can", "everything", code=2)
    assert [(t["name"], t["can"]) for t in run("token", "list", "--json")["tokens"]] == [
        ("pager", "stop")
    ]
    assert secret not in run("token", "revoke", secret, code=2).err
    run("token", "revoke", "pager")
    run("token", "revoke", "pager", code=1)


def test_steps_are_shown_by_short_names_which_a_retry_takes(run, sql, url):
    tool = "(agent 1) > tool 2 refund call_7 eb0667a95a4d"
    twins = [f"(agent 1) > tool 3 mail call_{n} eb0667a95a4d" for n in (8, 9)]
    shown = {
        "order 123456789012": "order 123456789012",
        f"{tool} > (approval refund) #2 0123456789abcdef": (
            "agent 1 > tool 2 refund > approval refund #2"
        ),
        tool: "agent 1 > tool 2 refund",
    } | {twin: twin for twin in twins}
    sql(url, "SELECT andon.cancel(andon.enqueue('t'))")
    store = "INSERT INTO andon.steps (job, name, position, result) VALUES (1, %s, %s, '1')"
    for position, key in enumerate(shown):
        sql(url, store, [key, position])
    rows = run("jobs", "show", 1).out.partition("\nSTEP")[2].splitlines()[1:]
    assert [row.partition("  ")[0] for row in rows] == list(shown.values())
    for key, name in shown.items():
        assert key in run("jobs", "retry", 1, "--from", name, "--dry-run", "--json")["forgotten"]


def test_an_age_without_a_unit_deletes_nothing(run, app):
    app.cancel(app.enqueue("t"))
    assert "as in 0d" in run("jobs", "delete", "--older-than", "0", code=2).err
    assert run("jobs", "delete", "--older-than", "0s", "--json")["ids"] == [1]
