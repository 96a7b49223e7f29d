"""Upgrading what release 0.1 stored. Each later migration adds its own checks here."""

import json
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest

import andon
from andon.db.versions import SCHEMA_VERSION
from andon.queue.scheduler import Scheduler
from andon.schema.migrate import ROLES, grant, migrate
from andon.schema.script import statement
from tests.support import andon_cli, sql, until
from tests.support.database import database

SHOP = Path(__file__).with_name("shop.py")
DOCUMENTED = """
    SELECT oid, oid::regprocedure::text, pg_get_function_arguments(oid), pg_get_function_result(oid)
    FROM pg_proc WHERE pronamespace = 'andon'::regnamespace AND proname IN (
        'enqueue', 'enqueue_many', 'read_result', 'read_job', 'signal', 'cancel', 'retry', 'stop',
        'resume', 'announce', 'epoch', 'fence', 'version') ORDER BY 1"""
WAITING = """SELECT FROM pg_stat_activity
             WHERE wait_event_type = 'Lock' AND datname = current_database()"""


def dump(server, url):
    command = [server.bin / "pg_dump", "--schema-only", "--schema=andon", url]
    text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    # The order of an object's grants is the order in which they were made.
    lines = [line for line in text.splitlines() if not line.startswith("\\")]
    grants = sorted(line for line in lines if line.startswith("GRANT"))
    return [line for line in lines if not line.startswith("GRANT")] + grants


@pytest.fixture
def old(released):
    def old(*arguments, url):
        ended = andon_cli(*arguments, url=url, env=released)
        assert ended.returncode == 0, ended.stderr
        return ended.stdout

    return old


@pytest.mark.parametrize("tool", ["migrate", "sql"])
def test_an_upgraded_schema_equals_a_fresh_one(tool, old, server, blank_url, make_role):
    roles = {kind: make_role(kind) for kind in ROLES}
    defaults = f"ALTER DEFAULT PRIVILEGES GRANT ALL ON ROUTINES TO {roles['producer'].quoted}"
    sql(blank_url, defaults)
    old("migrate", url=blank_url)
    for kind, role in roles.items():
        sql(blank_url, "SELECT andon._grant(%s, %s)", [role.name, kind])
    sql(blank_url, "CREATE VIEW public.mine AS SELECT andon.epoch(), andon.read_result(1)")
    documented = sql(blank_url, DOCUMENTED)
    if tool == "sql":
        # As after pg_dump --no-comments.
        sql(blank_url, "DELETE FROM pg_description WHERE description LIKE 'for: %'")
        sql(blank_url, statement())
    else:
        assert migrate(blank_url) == 1
    assert sql(blank_url, DOCUMENTED) == documented
    with database(server) as fresh:
        migrate(fresh)
        for kind, role in roles.items():
            grant(fresh, role.name, kind)
        assert dump(server, blank_url) == dump(server, fresh)


def test_all_that_was_stored_opens_and_its_jobs_finish(
    old, released, blank_url, make_role, spawn, tmp_path, monkeypatch
):
    url, roles = blank_url, {kind: make_role(kind) for kind in ("worker", "operator")}
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("SHOP", str(tmp_path))
    old("migrate", url=url)
    for kind, role in roles.items():
        sql(url, "SELECT andon._grant(%s, %s)", [role.name, kind])
    token = re.search(r"andon_\S+", old("token", "create", "pager", "--can", "stop", url=url))[0]
    work = ("andon", "worker", SHOP, "--name", "shop-1", "--rescue-after", "0")
    as_worker = {"ANDON_DATABASE_URL": roles["worker"].url(url)}
    old_worker = spawn(*work, env=released | as_worker)
    filler = spawn("python", SHOP, env=released | {"ANDON_DATABASE_URL": url})
    assert filler.wait(90) == 0
    ids = {name: int(id) for name, id in map(str.split, filler.output.splitlines())}

    with pytest.raises(andon.SetupError, match=rf"too old.*shop-1 \(pid {old_worker.pid} on"):
        migrate(url)
    assert sql(url, "SELECT andon.version()") == [(1,)]
    old_worker.signal(signal.SIGKILL)
    until(lambda: andon_cli("migrate", url=url).returncode == 0)
    assert sql(url, "SELECT andon.version()") == [(SCHEMA_VERSION,)]
    assert andon_cli("migrate", url=url, env=released).returncode == 1

    with andon.App(roles["operator"].url(url)) as app:
        states = {name: app.job(id).state for name, id in ids.items() if name != "sleeps"}
        assert states == {
            name: name for name in ("done", "failed", "cancelled", "stopped", "running")
        } | {
            "delayed": "queued",
            "held": "queued",
            "parked": "queued",
            "parent": "waiting",
            "asks": "waiting",
        }
        assert "not yet" in app.job(ids["failed"]).errors[0].traceback
        assert app.job(ids["stopped"]).progress == {"done": 1}
        [stop] = app.status().stops
        receipt = app.receipt(stop.epoch)
        assert (receipt.state, receipt.who, receipt.reason) == ("quiet", "bob", "looping")
        assert "shop-1" in [executor.name for executor in receipt.executors]
        assert app.stop("tenant:stopped", key="page-1").epoch == stop.epoch
        around = json.loads(andon_cli("receipt", stop.epoch, "--actions", "--json", url=url).stdout)
        assert [(each["name"], each["ref"], each["outcome"]) for each in around["actions"]] == [
            ("refund", "order 7", "finished")
        ]
        assert "shop:*" in andon_cli("limit", url=url).stdout
        known = "SELECT andon.check_token(encode(sha256(%s), 'hex')) ->> 'name'"
        assert sql(url, known, [token.encode()]) == [("pager",)]

        (tmp_path / "upgraded").touch()
        spawn(*work, env=as_worker)
        assert app.job(ids["running"]).result(60) is True
        assert [app.job(ids[name]).state for name in ("held", "parked")] == ["queued"] * 2
        app.resume("tenant:stopped", stop.epoch, requeue=True)
        app.limit("tenant:held")
        app.retry(ids["failed"], ids["cancelled"], ids["delayed"])
        app.approve(ids["asks"], "large", who="cy")
        for child in app.jobs(parent=ids["parent"]):
            app.signal(child.id, "go")
        assert {name: app.job(id).result(30) for name, id in ids.items()} == {
            "done": "é" * 5000,
            "failed": "mended",
            "cancelled": "cancelled",
            "delayed": "delayed",
            "held": "held",
            "stopped": True,
            "running": True,
            "parent": 5,
            "asks": ["ann", "cy", "early"],
            "parked": "x" * 5000,
            "sleeps": "woke",
        }
        assert len(app.jobs(parent=ids["parent"])) == 3
        assert app.jobs(task="shop.yearly") == app.jobs(task="yearly") == []
        assert [(each.name, each.cron) for each in app.schedules()] == [("yearly", "0 0 1 1 *")]
    effects = sorted((tmp_path / "effects").read_text().split())
    assert effects == ["mail", "mail", "running", "stopped"]


def test_a_state_file_of_0_1_brings_back_a_lost_stop(
    old, released, server, spawn, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with database(server) as url:
        old("migrate", url=url)
        name = url.rpartition("/")[2]
        sql(server.url(), f"CREATE DATABASE {name}_backup TEMPLATE {name}")
        sql(url, "SELECT andon.stop('agent:aria')")
        old("run", "--", "true", url=url)
        sql(server.url(), f"DROP DATABASE {name} WITH (FORCE)")
        sql(server.url(), f"ALTER DATABASE {name}_backup RENAME TO {name}")
        migrate(url)
        assert andon_cli("run", "--scope", "agent:aria", "--", "true", url=url).returncode == 77


def test_a_tick_that_fell_in_the_upgrade_gets_its_job(old, blank_url):
    old("migrate", url=blank_url)
    stored = """
        INSERT INTO andon.tasks VALUES ('send', 'default', '{}'), ('send all', 'default', '{}');
        INSERT INTO andon.schedules VALUES ('send all 0 0 1 jan * UTC', now() - interval '9 years'),
            ('send all 0 0 1 1 * UTC', now() - interval '2 years'), ('send 0 0 1 1 * UTC', now())"""
    sql(blank_url, stored)
    migrate(blank_url)
    with andon.App(blank_url) as app:
        specs = [
            app.task(name=name, cron="@yearly")(lambda: 1).spec for name in ("send", "send all")
        ]
        app.database.run(Scheduler("0" * 32, specs).tick())
        assert [job.task for job in app.jobs()] == ["send all"]


def test_a_stop_is_recorded_before_the_upgrade(old, blank_url):
    old("migrate", url=blank_url)
    stopped = andon_cli("stop", "all", url=blank_url)
    assert (stopped.returncode, "Stop 1 is recorded" in stopped.stderr) == (3, True)
    assert "andon migrate" in stopped.stderr
    assert sql(blank_url, "SELECT scope FROM andon.stops") == [("all",)]


def test_a_stop_that_has_waited_for_the_upgrade_is_recorded(old, blank_url):
    old("migrate", url=blank_url)
    with ThreadPoolExecutor() as threads, andon.App(blank_url) as app:
        with psycopg.connect(blank_url) as upgrading:
            upgrading.execute(statement())
            stopping = threads.submit(app.stop, "all")
            until(lambda: sql(blank_url, WAITING))
        assert stopping.result().epoch == 1
    assert sql(blank_url, "SELECT scope, stops_in_force FROM andon.stops, andon.head") == [
        ("all", 1)
    ]


def test_the_upgrade_gives_way_to_a_producers_transaction(old, blank_url):
    old("migrate", url=blank_url)
    with ThreadPoolExecutor() as threads:
        with psycopg.connect(blank_url) as producer:
            producer.execute("SELECT andon.enqueue('t')")
            upgrading = threads.submit(migrate, blank_url)
            until(lambda: sql(blank_url, WAITING))
            producer.execute("SELECT andon.read_job(1), andon.fence('{a}', 0), andon.cancel(1)")
        assert upgrading.result() == 1


def test_calls_in_sql_that_have_waited_for_the_upgrade_succeed(old, blank_url):
    old("migrate", url=blank_url)
    sql(blank_url, "SELECT andon.enqueue('t'), andon.enqueue('t'), andon.enqueue('t')")
    sql(blank_url, "SELECT andon.cancel(3), andon.stop('a')")
    calls = [
        "enqueue('t', unique_key => 'k', scopes => '{b}')",
        "enqueue_many('t', ARRAY['{}'::jsonb])",
        "signal(1, 'go')",
        "cancel(2)",
        "retry(3)",
        "read_job(1)",
        "read_result(1)",
        "stop('c')",
        "resume('a', 1)",
        "fence('{b}', 0)",
        "epoch()",
    ]
    with ThreadPoolExecutor(len(calls)) as threads:
        with psycopg.connect(blank_url) as upgrading:
            upgrading.execute(statement())
            made = {
                call: threads.submit(sql, blank_url, f"BEGIN; SELECT andon.{call}; COMMIT")
                for call in calls
            }
            until(lambda: len(sql(blank_url, WAITING)) == len(calls))
        assert {call: each.exception() for call, each in made.items()} == dict.fromkeys(calls)
    states = sql(blank_url, "SELECT andon.read_job(id) ->> 'state' FROM generate_series(1, 5) id")
    assert states == [("queued",), ("cancelled",), ("queued",), ("queued",), ("queued",)]
    in_force = "SELECT scope, stops_in_force FROM andon.stops, andon.head WHERE lifted IS NULL"
    assert sql(blank_url, in_force) == [("c", 1)]


def test_an_executor_that_slept_through_the_upgrade_gets_no_grant(url):
    identity = {"id": "0" * 32, "name": "n", "kind": "guard", "lease": 5, "scopes": []}
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="too old"):
        sql(url, "CALL andon.renew(%s, NULL)", [json.dumps({"identity": identity, "serial": 1})])


@pytest.mark.parametrize("who", ["superuser", "member"])
def test_what_another_role_adds_belongs_to_the_schemas_owner(who, old, server, owner, make_role):
    with database(server, f"OWNER {owner.name}") as admin_url:
        old("migrate", url=owner.url(admin_url))
        member = make_role("member", f"IN ROLE {owner.quoted}")
        upgrader = admin_url if who == "superuser" else member.url(admin_url)
        # The rest of a migration tool's transaction runs as the role that it began with.
        assert sql(upgrader, f"{statement()} SELECT current_user = session_user") == [(True,)]
        owners = set(re.findall(r"OWNER TO (.*);", "\n".join(dump(server, admin_url))))
        assert owners == {owner.name}
        assert sql(owner.url(admin_url), "SELECT andon.enqueue('t'), andon.stop('a')") == [(1, 1)]
