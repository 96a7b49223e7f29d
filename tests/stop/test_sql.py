"""What PostgreSQL's locks, roles and settings could do to a stop."""

import json
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import andon
from andon.db.connection import Connection
from andon.db.ops import Query
from andon.db.versions import SCHEMA_VERSION
from andon.stop.scopes import scope
from tests.stop.helpers import SHORT_LEASE, held, refusal, use
from tests.support import sql, until

TABLES = ("head", "log", "stops", "executors", "outcomes", "incarnation")


def report(serial=1, lease=5):
    identity = {"id": "0" * 32, "name": "n", "kind": "guard", "host": "h", "pid": 1, "scopes": []}
    condition = {"state": "idle", "cause": "", "fix": "", "running": 0, "progress": []}
    return json.dumps(
        condition
        | {
            "identity": identity | {"lease": lease, "schema_version": SCHEMA_VERSION},
            "serial": serial,
        }
    )


def test_a_frozen_caller_holds_a_stop_back_for_a_second_and_loses_its_own(url, operator):
    frozen = psycopg.connect(url)
    frozen.execute("SELECT andon.stop('a')")
    assert operator.stop("b").epoch == 1
    with pytest.raises(psycopg.Error):
        frozen.commit()
    frozen.close()


def test_epochs_are_in_commit_order(url):
    with psycopg.connect(url) as first, ThreadPoolExecutor() as pool:
        first.execute("SELECT andon.stop('a')")
        first.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
        second = pool.submit(sql, url, "SELECT andon.stop('b')")
        until(lambda: sql(url, "SELECT FROM pg_locks WHERE NOT granted"))
        assert sql(url, "SELECT epoch FROM andon.head") == [(0,)]
        first.commit()
        assert second.result() == [(2,)]


def test_no_open_transaction_of_a_worker_holds_a_stop_back(role_url, url):
    with psycopg.connect(role_url("worker")) as frozen:
        frozen.execute("SELECT andon.record_renewal(%s), andon.fence('{a}', 0)", [report()])
        frozen.execute("SELECT andon.announce(), andon.read_grant(NULL, NULL, NULL)")
        assert sql(url, "SET lock_timeout = '1ms'; SELECT andon.stop('a')") == [(1,)]


def test_a_stop_notifies_only_after_it_has_committed(url):
    listener = Connection(url)
    listener.fetch(Query("SELECT andon.listen_for_stops()"))
    sql(url, "SELECT andon.stop('a')")
    sql(url, "SELECT pg_notify(andon._channel(installation), 'after') FROM andon.head")
    assert until(listener.notifications) == ["after"]
    listener.close()


def test_times_are_the_clocks_and_commits_are_durable_whatever_the_default(url):
    for statement in ("andon.stop('a')", f"andon.record_renewal('{report()}')"):
        with psycopg.connect(url, options="-c synchronous_commit=off") as conn:
            conn.execute(f"SELECT {statement}")
            assert conn.execute("SHOW synchronous_commit").fetchone() == ("local",)
            latest = "SELECT at FROM andon.log UNION SELECT renewed_at FROM andon.executors"
            assert conn.execute(f"SELECT max(at) > now() FROM ({latest}) AS t").fetchone()[0]
    unlogged = "SELECT FROM pg_class WHERE relname = ANY (%s) AND relpersistence <> 'p'"
    assert sql(url, unlogged, [list(TABLES)]) == []


def test_the_database_caps_the_lease_and_refuses_an_overtaken_renewal(url):
    with pytest.raises(psycopg.Error, match="at most 60"):
        sql(url, "CALL andon.renew(%s)", [report(lease=61)])
    sql(url, "CALL andon.renew(%s)", [report(13)])
    with pytest.raises(psycopg.Error, match="overtaken"):
        sql(url, "CALL andon.renew(%s)", [report(12)])


def test_renewals_leave_no_bloat(url):
    with psycopg.connect(url, autocommit=True) as conn:
        for serial in range(1, 300):
            conn.execute("CALL andon.renew(%s)", [report(serial)])
    # Each update stays on its page and out of the index, so reads can prune without a vacuum.
    assert sql(url, "SELECT pg_relation_size('andon.executors_pkey') <= 16384") == [(True,)]


def test_a_dead_clients_statement_is_not_left_running(url):
    connection = Connection(url)
    assert connection.fetch(Query("SHOW client_connection_check_interval")) == [("1s",)]
    connection.close()


@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
def test_roles_with_a_stricter_isolation(url, make_app, level, caplog):
    sql(
        url,
        f"ALTER DATABASE {url.rpartition('/')[2]} SET default_transaction_isolation = '{level}'",
    )
    apps = [make_app(url) for _ in range(6)]
    permits = [use(app, "agent:aria") for app in apps]
    with ThreadPoolExecutor(4) as pool:
        receipts = list(pool.map(lambda app: app.stop("agent:aria"), apps[:4]))
    assert sorted(each.epoch for each in receipts) == [1, 2, 3, 4]
    assert {each.state for each in receipts} == {"quiet"}
    assert all(map(refusal, permits))
    assert "cannot renew" not in caplog.text


def test_a_worker_can_stop_but_cannot_lift_or_erase(role_url, make_app):
    worker = role_url("worker")
    app = make_app(worker)
    use(app, "agent:aria")
    assert app.stop("agent:aria").state == "quiet"
    with pytest.raises(andon.SetupError, match="andon grant"):
        app.resume("agent:aria", 1)
    for statement in (
        "UPDATE andon.stops SET lifted = 2",
        "DELETE FROM andon.stops",
        "TRUNCATE andon.log",
        "UPDATE andon.head SET stops_in_force = 0",
        "SELECT andon._append('resume', 'agent:aria', '', '', 1)",
    ):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            sql(worker, statement)
    assert sql(role_url("operator"), "SELECT andon.resume('agent:aria', 1)") == [(2,)]


def test_a_viewer_reads_receipts_and_a_producer_cannot_stop(role_url, make_app, url):
    sql(url, "SELECT andon.stop('a')")
    assert make_app(role_url("viewer")).receipt(1).state == "quiet"
    for kind in ("viewer", "producer"):
        with pytest.raises(andon.SetupError):
            make_app(role_url(kind)).stop("b")


def test_even_the_owner_cannot_rewrite_the_log(url):
    for statement in (
        "UPDATE andon.log SET who = ''",
        "DELETE FROM andon.log",
        "TRUNCATE andon.log",
    ):
        with pytest.raises(psycopg.Error, match="append-only"):
            sql(url, statement)


@pytest.mark.parametrize("table", TABLES)
def test_a_hidden_table_means_no_grant_and_no_false_receipt(url, app, operator, table):
    sql(url, f"ALTER TABLE andon.{table} ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")
    with pytest.raises(andon.LeaseExpired), app.guard(wait=0):
        pytest.fail("it began")
    assert table in until(lambda: app.host._renewer.failure).cause
    assert not app.host.gate.granted
    with pytest.raises(andon.Blind):
        operator.stop("all")


def test_a_running_guard_loses_its_grant_while_the_stops_are_hidden(url, make_app):
    alerts = []
    with held(make_app(url, SHORT_LEASE, on_alert=alerts.append)) as permit:
        sql(url, "ALTER TABLE andon.stops ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")
        fix = until(lambda: [alert.fix for alert in alerts if alert.fix])[0]
        assert type(refusal(permit)) is andon.LeaseExpired
        sql(url, fix)
        until(lambda: not refusal(permit))


def test_scopes_fold_alike_in_python_and_sql(url):
    letters = st.characters(codec="utf-8", exclude_characters="\0", max_codepoint=0x2100)

    @settings(max_examples=300, deadline=None, derandomize=True, database=None)
    @given(st.text(letters | st.sampled_from("Aa:* \t\xa0\u0301"), max_size=6))
    @example("\ufeff Agent:\u0130STANBUL\r\n")
    @example("\u039f\u0394\u039f\u03a3 \u03bf\u03c2")
    @example("E\u0301\u212a")
    @example("x" * 257)
    def alike(text):
        try:
            expected = scope(text)
        except andon.UsageError:
            with pytest.raises(psycopg.errors.InvalidParameterValue):
                conn.execute("SELECT andon._scope(%s)", [text])
        else:
            assert conn.execute("SELECT andon._scope(%s)", [text]).fetchone() == (expected,)
            assert scope(expected) == expected

    with psycopg.connect(url, autocommit=True) as conn:
        alike()
