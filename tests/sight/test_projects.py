"""What real projects' schemas do: each verdict matches a real claim, and no fix opens too much."""

import sys
import tomllib

import psycopg
import pytest

from andon.sight.audit import Audit
from andon.sight.watch import Watch
from tests.sight.cluster import DUE, HERE, JOBS, claim_statement

FILE = tomllib.loads((HERE / "project_cases.toml").read_text())
CASES = {case["name"]: case for case in FILE["case"]}
LOG = """CREATE TABLE notes (status text); INSERT INTO notes VALUES ('pending');
CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'no'; END $$;
CREATE TRIGGER keep BEFORE UPDATE OR DELETE ON notes FOR EACH ROW EXECUTE FUNCTION refuse();
CREATE TABLE sends (status text, attempt int); ALTER TABLE sends ENABLE ROW LEVEL SECURITY;
CREATE POLICY add ON sends FOR INSERT WITH CHECK (true); GRANT ALL ON sends TO worker;
CREATE TABLE profiles (id int); INSERT INTO profiles VALUES (1);
ALTER TABLE profiles ENABLE ROW LEVEL SECURITY; GRANT ALL ON notes, profiles TO worker;"""


def gets_a_row(conn, *statements):
    """From the last of the statements. They are rolled back."""
    try:
        with conn.transaction(force_rollback=True):
            return [bool(conn.execute(each, prepare=False).fetchall()) for each in statements][-1]
    except psycopg.Error:
        return False


@pytest.mark.parametrize("name", CASES)
def test_case(cluster, name):
    case = CASES[name]
    setup = case["sql"]
    for part in ("lanes", "guard", "boss"):
        setup = setup.replace(f"${part}", FILE[part])
    cluster.run(JOBS + setup)
    if "trigger" in case:
        cluster.run(
            "CREATE OR REPLACE FUNCTION guard() RETURNS trigger LANGUAGE plpgsql "
            f"AS $${case['trigger']}$$"
        )
    if "rpc" in case:
        body = case["rpc"].replace("$claim", f"RETURN QUERY {claim_statement('jobs')};")
        cluster.run(f"CREATE FUNCTION rpc() RETURNS SETOF bigint LANGUAGE plpgsql AS $${body}$$")
        case = {"watch": {"via": "rpc"}, "work": "SELECT rpc()"} | case
    options = case.get("watch", {})
    options = options if "table" in options else {"table": "jobs", "due": DUE} | options
    conn, warm = cluster.connect(), Watch(**options)
    warm.check(conn)
    cluster.run(case.get("fault", ""))
    work = case.get("work", claim_statement("jobs"))
    for watch in (warm, Watch(**options)):
        verdict = watch.check(conn)
        assert verdict.state == case.get("expect", "working"), str(verdict)
    assert gets_a_row(conn, work) == case.get("works", verdict.healthy)
    assert case.get("names", "") in str(verdict)
    if all(line.startswith("--") for line in verdict.fix.splitlines()):
        assert verdict.state != "blind" or "rpc" in case
        return
    cluster.run(verdict.fix)
    assert gets_a_row(conn, work) and watch.check(conn).healthy, str(verdict)
    assert not gets_a_row(conn, work, case.get("forbidden", "SELECT WHERE false"))


def test_what_a_claim_function_needs_is_confirmed_in_one_round_trip(cluster, statements):
    cluster.run(FILE["lanes"] + FILE["guard"].replace("BEGIN", "BEGIN PERFORM FROM lanes;"))
    conn, watch = cluster.connect(), Watch("jobs", DUE)
    watch.check(conn)
    statements.clear()
    assert (watch.check(conn).state, len(statements)) == ("idle", 1)


def audit(cluster, table="*", role="worker", settings=None, **options):
    return Audit(Watch(table, **options).options, role, settings or {}).run(cluster.admin)


def states(findings):
    return {each.verdict.table: each.verdict.state for each in findings}


@pytest.mark.parametrize("due", [None, "status = 'pending'"])
def test_only_a_queue_needs_writes(cluster, due):
    cluster.run(JOBS + LOG)
    report = audit(cluster, due=due)
    assert report.healthy and states(report.findings) == {"public.jobs": "working"}
    assert states(report.others) == {
        "public.notes": "working",
        "public.profiles": "blind",
        "public.sends": "blind",
    }
    assert "POLICY" not in "".join(each.verdict.fix for each in report.others)


def test_with_no_queue_in_sight_a_hidden_table_is_a_finding(cluster):
    cluster.run(LOG + "DROP TABLE jobs")
    assert not audit(cluster).healthy


@pytest.mark.parametrize(
    ("table", "doubted"),
    [
        ("emails (status text DEFAULT 'pending')", True),
        ("renders (phase text CHECK (phase IN ('queued', 'running')))", True),
        ("hooks (locked_until timestamptz)", True),
        ("ready_queue_entries (job_id int)", True),
        ("pgboss.bam (status text DEFAULT 'pending')", False),
        ("pgqueuer_statistics (status text)", False),
        ("posts (status text DEFAULT 'draft')", False),
        ("invitations (status text CHECK (status IN ('pending', 'accepted')))", False),
    ],
)
def test_a_hidden_table_that_may_be_a_queue_is_a_doubt(cluster, table, doubted):
    name = table.split()[0]
    cluster.run("CREATE SCHEMA pgboss; GRANT USAGE ON SCHEMA pgboss TO worker")
    cluster.run(f"CREATE TABLE {table}; GRANT ALL ON {name} TO worker")
    assert audit(cluster).healthy
    cluster.run(f"ALTER TABLE {name} ENABLE ROW LEVEL SECURITY")
    report = audit(cluster)
    assert report.healthy != doubted
    assert "POLICY" not in "".join(each.verdict.fix for each in report.findings)


def test_a_role_that_can_only_read_its_queue(cluster):
    cluster.run("REVOKE UPDATE, DELETE ON jobs FROM worker")
    assert not audit(cluster).healthy
    assert audit(cluster, writes=[]).healthy


@pytest.mark.parametrize(
    ("stop", "healthy"),
    [
        ("IF TG_OP IN ('UPDATE', 'DELETE') THEN RAISE 'no'; END IF;", True),
        ("IF TG_OP <> 'INSERT' THEN RETURN NULL; END IF;", True),
        ("IF current_user <> 'app_owner' THEN RAISE 'no'; END IF;", False),
    ],
)
def test_no_fix_lifts_the_trigger_of_a_log_with_a_queues_columns(cluster, stop, healthy):
    cluster.run(
        "CREATE TABLE runs (status text, worker_id text); GRANT ALL ON runs TO worker;"
        "CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql "
        f"AS $$BEGIN {stop} RETURN NEW; END$$;"
        "CREATE TRIGGER keep BEFORE INSERT OR UPDATE OR DELETE ON runs "
        "FOR EACH ROW EXECUTE FUNCTION keep()"
    )
    report = audit(cluster)
    assert report.healthy == healthy
    assert "TRIGGER" not in "".join(each.verdict.fix for each in report.findings)


def test_no_fix_opens_a_log_for_a_function_that_the_worker_may_not_use(cluster):
    cluster.run(
        FILE["lanes"] + "CREATE TABLE audit_log (job int);"
        "CREATE FUNCTION retry_job() RETURNS void "
        "LANGUAGE sql AS $$ UPDATE jobs SET status = 'pending'; DELETE FROM audit_log $$"
    )
    [(verdict, _)] = audit(cluster, "jobs", due=DUE).findings
    cluster.run(verdict.fix)
    assert verdict.state == "unproven"
    assert not gets_a_row(cluster.connect(), "SELECT retry_job()")


@pytest.mark.parametrize(
    ("table", "fault"),
    [
        ("jobs", FILE["guard"].replace("RETURN NEW", "RETURN NULL")),
        ("jobs", "CREATE RULE skip AS ON UPDATE TO jobs DO INSTEAD NOTHING"),
        (
            "shown",
            "CREATE VIEW shown AS TABLE jobs; ALTER VIEW shown OWNER TO helper;"
            "GRANT ALL ON shown TO authenticated; ALTER TABLE jobs ENABLE ROW LEVEL SECURITY",
        ),
    ],
    ids=["trigger", "rule", "view"],
)
def test_no_fix_opens_anything_to_a_shared_role(cluster, table, fault):
    cluster.run(JOBS + fault)
    [(verdict, _)] = audit(cluster, table, "authenticated", due=DUE).findings
    assert verdict.state == "blind"
    assert all(line.startswith("--") for line in verdict.fix.splitlines())


def test_without_the_parser_what_needs_it_is_unproven(cluster, monkeypatch):
    monkeypatch.setitem(sys.modules, "pgparse", None)
    assert audit(cluster, "jobs", due=DUE).healthy
    cluster.run(JOBS + FILE["guard"].replace("BEGIN", "BEGIN /* never parsed before */"))
    [(verdict, _)] = audit(cluster, "jobs", due=DUE).findings
    assert verdict.state == "unproven" and "pip install pgparse" in verdict.cause


def test_a_table_that_only_fits_the_condition_is_a_doubt_and_gets_no_sql(cluster):
    cluster.run(
        "CREATE TABLE orders (status text); ALTER TABLE orders ENABLE ROW LEVEL SECURITY;"
        "GRANT ALL ON orders TO worker"
    )
    _, (orders, _) = audit(cluster, due="status = 'pending'").findings
    assert orders.state == "unproven" and "POLICY" not in orders.fix
    cluster.run("DROP TABLE jobs")
    [(orders, _)] = audit(cluster, due="status = 'pending'").findings
    assert orders.state == "blind" and "POLICY" in orders.fix


def test_rows_that_are_no_jobs_never_stall_a_watch_of_every_table(cluster):
    cluster.run(
        FILE["boss"] + JOBS + LOG + "DELETE FROM pgboss.job; UPDATE jobs SET status = 'done';"
        "CREATE TABLE pgboss.version AS SELECT 1; GRANT ALL ON pgboss.version TO worker"
    )
    checks = Audit(Watch("*", unclaimed_after=0.001).options, "worker", {})
    assert all(checks.run(cluster.admin, queues_only=True).healthy for _ in range(3))


def test_the_fixes_of_a_queue_and_its_companions_run_one_after_another(cluster):
    cluster.run(
        FILE["boss"] + "CREATE TABLE pgboss.queue (name text); GRANT ALL ON pgboss.queue TO worker;"
        "ALTER TABLE pgboss.queue ENABLE ROW LEVEL SECURITY"
    )
    report = audit(cluster)
    assert states(report.findings)["pgboss.job"] == "blind"
    for finding in report.findings:
        cluster.run(finding.verdict.fix)
    assert audit(cluster).healthy
    assert gets_a_row(cluster.connect(), "INSERT INTO pgboss.queue VALUES ('a') RETURNING name")


def test_a_role_that_has_only_a_view(cluster):
    cluster.run(
        JOBS + "CREATE SCHEMA store; ALTER TABLE jobs SET SCHEMA store;"
        "UPDATE store.jobs SET status = 'done' WHERE id = 1;"
        "CREATE VIEW open_jobs AS SELECT * FROM store.jobs WHERE status <> 'done';"
        "GRANT SELECT, UPDATE ON open_jobs TO worker"
    )
    assert states(audit(cluster).findings) == {"public.open_jobs": "working"}


def test_an_audit_of_the_service_role_asks_for_its_claims(cluster):
    trigger = CASES["trigger_wants_the_service_key"]["trigger"].replace("RAISE 'no'", "RETURN NULL")
    cluster.run(JOBS + FILE["guard"].replace("BEGIN RETURN NEW; END", trigger))
    [(verdict, _)] = audit(cluster, "jobs", "service_role", due=DUE).findings
    assert verdict.state == "unproven" and "--set 'request.jwt.claims=" in verdict.fix
    claims = {"request.jwt.claims": '{"role": "service_role"}'}
    assert audit(cluster, "jobs", "service_role", claims, due=DUE).healthy
