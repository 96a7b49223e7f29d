import json

import psycopg
import pytest

DUE = "status = 'pending'"


@pytest.fixture
def worker(blank_url, make_role, sql):
    role = make_role("worker")
    sql(
        blank_url,
        f"""CREATE TABLE jobs (id serial PRIMARY KEY, status text DEFAULT 'pending', tenant text);
        INSERT INTO jobs (tenant) VALUES ('a'), ('b');
        ALTER TABLE jobs ENABLE ROW LEVEL SECURITY;
        CREATE POLICY own_rows ON jobs USING (tenant = current_setting('app.tenant', true));
        CREATE TABLE prices (id int); CREATE TABLE secrets (id int);
        GRANT SELECT, UPDATE ON jobs TO {role.name}; GRANT SELECT ON prices TO {role.name};""",
    )
    return role


def states(result):
    return {each["table"]: each["state"] for each in json.loads(result.stdout)["tables"]}


def test_a_blind_role_fails_the_audit_until_its_fix_is_applied(blank_url, worker, andon_cli, sql):
    result = andon_cli("audit", "jobs", "--due", DUE, "--json", url=worker.url(blank_url))
    [table] = json.loads(result.stdout)["tables"]
    assert (result.returncode, table["state"], table["role"]) == (1, "blind", worker.name)
    assert "own_rows" in table["cause"] and table["bypasses_rls"] is False
    assert [each["name"] for each in table["policies"]["update"]] == ["own_rows"]
    sql(blank_url, table["fix"])
    result = andon_cli("audit", "jobs", "--due", DUE, url=worker.url(blank_url))
    assert result.returncode == 0 and "working" in result.stdout and "own_rows" in result.stdout


def test_every_table_that_the_role_uses(blank_url, worker, andon_cli):
    result = andon_cli(
        "audit", "--role", worker.name.upper(), "--due", DUE, "--json", url=blank_url
    )
    assert states(result) == {"public.jobs": "blind", "public.prices": "idle"}
    assert json.loads(result.stdout)["skipped"] == ["public.secrets"]
    result = andon_cli("audit", url=blank_url)
    assert result.returncode == 0 and "bypassed (superuser)" in result.stdout


def test_settings_come_from_the_option_and_from_the_role(blank_url, worker, andon_cli, sql):
    scoped = ("audit", "jobs", "--role", worker.name, "--only", "tenant = 'a'")
    sql(blank_url, f"ALTER ROLE {worker.name} SET app.tenant = 'a'")
    assert andon_cli(*scoped, url=blank_url).returncode == 0
    assert andon_cli(*scoped, "--set", "app.tenant = b", url=blank_url).returncode == 1


def test_one_locked_table_does_not_hold_up_the_rest(blank_url, worker, andon_cli):
    with psycopg.connect(blank_url) as peer:
        peer.execute("LOCK jobs")
        result = andon_cli("audit", "--json", url=worker.url(blank_url))
    assert states(result) == {"public.jobs": "stalled", "public.prices": "idle"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["jbos"], "no table or view jbos"),
        (["--due", "colour = 1"], '"colour" does not exist'),
        (["jobs", "--role", "postgres"], "GRANT"),
        (["jobs", "--role", "nobody"], "no role"),
        (["jobs", "--set", "app.tenant"], "NAME=VALUE"),
    ],
)
def test_bad_usage_is_no_verdict(blank_url, worker, andon_cli, arguments, words):
    result = andon_cli("audit", *arguments, "--json", url=worker.url(blank_url))
    assert (result.returncode, result.stdout) == (2, "") and words in result.stderr
