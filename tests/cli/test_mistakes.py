"""A newcomer's mistakes each get a short message with the next step, and never show a password."""

import errno
import sys
from importlib.metadata import version
from urllib.parse import urlsplit

import pytest

from andon.cli import COMMANDS, main
from tests.support import Role, Standby

TASKS = "import andon\napp = andon.App()\n@app.task\nasync def triage(): ...\n"

# These end by themselves, so they run in this process, which is much quicker.
BRIEF = [
    "approve",
    "budget",
    "dismiss worker",
    "drill",
    "enqueue triage",
    "grant somebody --as viewer",
    "jobs list",
    "limit",
    "log",
    "price",
    "receipt 1",
    "resume all --epoch 1",
    "schedules",
    "scopes",
    "signal 1 paid",
    "status",
    "stop all",
    "token list",
    "usage",
    "web --port 0",
    "why 1",
]
LASTING = ["run -- touch started", "worker tasks:app"]
WITHOUT_SCHEMA = ["audit jobs", "migrate"]


@pytest.fixture
def attempt(spawn, monkeypatch, capsys, tmp_path):
    """Gives a command's exit code, and all that it printed."""
    (tmp_path / "tasks.py").write_text(TASKS)

    def attempt(command, url):
        monkeypatch.setenv("ANDON_DATABASE_URL", url)
        if command.startswith(("run", "watch", "worker")):
            process = spawn("andon", *command.split(), cwd=tmp_path)
            return process.wait(60), process.output
        monkeypatch.setattr(sys, "argv", ["andon", *command.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return attempt


@pytest.fixture
def refused(attempt, tmp_path):
    def refused(commands, url, code, advice):
        for command in commands:
            ended_with, output = attempt(command, url)
            assert (ended_with, advice in output) == (code, True), f"{command}: {output}"
            assert len(output) < 500 and "Traceback" not in output, f"{command}: {output}"
            assert (urlsplit(url).password or "hunter2") not in output
        assert not (tmp_path / "started").exists()

    return refused


def test_every_command_that_needs_a_database_is_tried():
    tried = {command.split()[0] for command in [*BRIEF, *LASTING, *WITHOUT_SCHEMA, "watch"]}
    assert COMMANDS.keys() - tried == {"demo", "dev", "witness"}


def test_no_url(refused):
    refused([*BRIEF, *WITHOUT_SCHEMA, "worker tasks:app"], "", 2, "set ANDON_DATABASE_URL")


def test_a_password_that_is_not_encoded(refused):
    url = "postgresql://me:hunter2@hunter2@127.0.0.1/shop"
    refused([*BRIEF, *WITHOUT_SCHEMA], url, 2, "percent-encoded")


def test_a_wrong_password(refused, url, owner):
    commands = [*BRIEF, *LASTING, *WITHOUT_SCHEMA, "watch jobs", "witness jobs"]
    refused(commands, Role(owner.name, "hunter2").url(url), 1, "Check the user and password")


def test_a_standby(refused, server, url, monkeypatch):
    monkeypatch.setattr("andon.stop.commands.FAILOVER_SECONDS", 0.5)
    with Standby(server) as standby:
        there = url.replace(f":{server.port}/", f":{standby.port}/")
        refused(
            [*BRIEF, "migrate", "run -- touch started"],
            there,
            1,
            "Point the database URL at the primary",
        )


def test_no_schema(refused, blank_url):
    refused([*BRIEF, "worker tasks:app"], blank_url, 1, "Run `andon migrate`")


def test_no_privileges(refused, url, blank_url, make_role):
    role = make_role("newcomer")
    refused(BRIEF, role.url(url), 1, f"andon grant {role.name} --as")
    refused(["migrate"], role.url(blank_url), 1, "GRANT CREATE ON DATABASE")


def test_the_wrong_kind_of_role(refused, attempt, url, make_role):
    role = make_role("web")
    assert attempt(f"grant {role.name} --as producer", url)[0] == 0
    refused([*LASTING, "stop all", "status", "jobs list"], role.url(url), 1, "andon grant")


def test_no_such_app(refused, url):
    refused(["worker task:app"], url, 2, 'there is no module "task"')
    refused(["worker tasks:ap"], url, 2, "Try tasks:app")


def test_names_that_are_joined_by_commas(refused, url):
    commands = [
        "run --scope {} touch started",
        "worker tasks:app --scope {}",
        "enqueue t --scope {}",
    ]
    joined = [command.format("zone:a,agent:b") for command in commands]
    refused(joined, url, 2, "--scope zone:a --scope agent:b")
    refused(["worker tasks:app --queue default,mail"], url, 2, "--queue default --queue mail")


def test_a_task_that_fails_at_import(refused, url, tmp_path):
    (tmp_path / "broken.py").write_text(f"import andon\nandon.App({url!r}).tsak\n")
    refused(["worker broken:app"], url, 1, "broken.py, line 2")


def test_sqlalchemys_url_is_no_mistake(attempt, url):
    assert attempt("status", url.replace("postgresql:", "postgresql+asyncpg:"))[0] == 0


def test_a_missing_extra(refused, url, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    refused(["web"], url, 1, "andon[web]")


def test_an_adapter_without_its_framework(spawn):
    code = "import sys; sys.modules['agents'] = None; import andon.integrations.openai_agents"
    process = spawn("python", "-c", code)
    assert (process.wait(), "pip install 'andon[openai-agents]'" in process.output) == (1, True)


def test_a_full_disk(refused, monkeypatch):
    def fsync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", fsync)
    refused(["demo"], "", 1, "Free some space")


def test_a_stop_that_the_database_cannot_store_says_so(refused, url, sql):
    sql(
        url,
        """CREATE FUNCTION andon.no_room() RETURNS trigger LANGUAGE plpgsql
           AS 'BEGIN RAISE disk_full; END';
           CREATE TRIGGER no_room BEFORE INSERT ON andon.stops EXECUTE FUNCTION andon.no_room()""",
    )
    refused(["stop all"], url, 1, "NOT confirmed as recorded")
    refused(["stop all"], url, 1, "free some space")


def test_asking_for_the_version(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["andon", "--version"])
    main()
    assert capsys.readouterr().out == f"andon {version('andon')}\n"
