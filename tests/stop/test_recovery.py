"""Databases that go back in time, and standbys."""

import json
import threading
import time
import uuid

import psycopg
import pytest

import andon
from andon.dev.embedded import Server
from andon.schema.migrate import migrate
from tests.stop.helpers import held, outcomes, reaches, refusal, use
from tests.support import FaultProxy, Standby, sql, until

STOPS = "SELECT epoch, scope FROM andon.stops WHERE lifted IS NULL ORDER BY 1"


@pytest.fixture
def restore(server, admin_url):
    """Puts a new database back as it was before anything happened in it."""
    name = admin_url.rpartition("/")[2]
    sql(server.url(), f"CREATE DATABASE {name}_copy TEMPLATE {name}")

    def restore():
        sql(server.url(), f"DROP DATABASE {name} WITH (FORCE)")
        sql(server.url(), f"ALTER DATABASE {name}_copy RENAME TO {name}")

    yield restore
    sql(server.url(), f"DROP DATABASE IF EXISTS {name}_copy")


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state"


def test_running_executors_record_a_lost_stop_again_once(restore, make_app, url, operator):
    alerts = []
    apps = [make_app(url, 5, name=name, on_alert=alerts.append) for name in ("one", "two")]
    use(apps[1])
    with held(apps[0], "agent:aria"):
        operator.resume("old", operator.stop("old").epoch)
        reaches(operator, operator.stop("agent:aria", timeout=0).epoch, "sealed")
        restore()
        assert until(lambda: sql(url, STOPS)) == [(4, "agent:aria")]
        until(lambda: [each.epoch for each in operator.status().executors] == [5, 5])
        assert outcomes(operator.receipt(4)) == {"one": "acknowledged", "two": "stopped"}
    reaches(operator, 4, "quiet")
    until(lambda: "lost_stop" in [alert.kind for alert in alerts])
    assert sql(url, STOPS) == [(4, "agent:aria")]


def test_an_executor_that_a_copy_never_knew_is_waited_out(restore, make_app, url, link, operator):
    permit = use(make_app(link.url(url), 5), "agent:aria")
    link.cut()
    restore()
    assert operator.stop("agent:aria").final
    with pytest.raises(andon.LeaseExpired):
        permit.check()
    link.heal()


def test_a_restarted_executor_remembers_even_if_the_epoch_was_reused(restore, app, make_app, url):
    use(app)
    assert app.stop("agent:aria").state == "quiet"
    app.close()
    restore()
    sql(url, "SELECT andon.stop('other')")
    with pytest.raises(andon.Stopped):
        use(restarted := make_app(url), "agent:aria")
    assert sql(url, STOPS) == [(1, "other"), (2, "agent:aria")]
    restarted.resume("agent:aria", 2)
    use(make_app(url), "agent:aria")


def test_a_lower_state_file_that_was_left_behind_hides_no_higher_one(app, make_app, url, state):
    """Of two executors on a machine, the slower can write its file after the other has tidied."""
    use(app)
    app.stop("first")
    app.close()
    [lower] = state.glob("andon/*/1.json")
    lost = {"epoch": 2, "id": str(uuid.uuid4()), "scope": "agent:aria"}
    memory = {"epoch": 2, "head": str(uuid.uuid4()), "stops": [lost]}
    lower.with_name("2.json").write_text(json.dumps(memory))
    with pytest.raises(andon.Stopped):
        use(make_app(url), "agent:aria")


def test_an_unwritable_state_folder_costs_only_the_memory_across_restarts(
    restore, app, url, state, caplog
):
    state.write_text("a file where the folder should be")
    use(app)
    assert app.stop("agent:aria").state == "quiet"
    assert caplog.text.count("cannot keep the state file") == 1
    restore()
    assert until(lambda: sql(url, STOPS)) == [(2, "agent:aria")]


def test_an_observer_does_not_take_another_stop_for_its_own(restore, app, operator, url):
    def go_back(receipt):
        restore()
        sql(url, "SELECT andon.stop('other')")

    with held(app, "agent:aria"):
        reaches(operator, operator.stop("agent:aria", timeout=0).epoch, "sealed")
        app.close()
        with pytest.raises(andon.NotFound, match="Stop it again"):
            operator.receipt(1, timeout=20, on_change=go_back)


def test_replication_is_reported_and_a_failover_is_waited_out(make_app):
    with Server(settings={"fsync": "off"}) as primary, FaultProxy(primary.port) as link:
        url = link.url(primary.url())
        migrate(url)
        with Standby(primary) as standby:
            operator, app = make_app(url), make_app(url, 5)
            assert operator.stop("first").replication == "none"
            sql(url, "ALTER SYSTEM SET synchronous_standby_names = 'standby'")
            sql(url, "SELECT pg_reload_conf()")
            until(lambda: sql(url, "SELECT FROM pg_stat_replication WHERE sync_state = 'sync'"))
            assert make_app(url).stop("second").replication == "confirmed"
            standby.catch_up()
            with (
                psycopg.connect(standby.url()) as conn,
                pytest.raises(psycopg.Error, match="standby"),
            ):
                conn.execute("SELECT andon.fence('{a}', 0)")

            standby.stop()
            permit = use(app, "agent:aria")
            alone = operator.stop("agent:aria")
            assert (alone.state, alone.replication) == ("quiet", "unconfirmed")
            assert refusal(permit)
            _a_cancelled_wait_confirms_nothing(operator, primary.url(), alone.epoch)

            primary.stop(crash=True)
            standby.start().promote()
            link.target = standby.port
            assert until(lambda: sql(url, STOPS)[2:]) == [(4, "agent:aria")]
            started = time.monotonic()
            assert operator.receipt(4, timeout=0).restarted
            assert operator.receipt(4, timeout=20).state == "quiet"
            assert time.monotonic() - started > 2
            app.close()


def _a_cancelled_wait_confirms_nothing(operator, url, epoch):
    def cancel():
        while not done.wait(0.01):
            sql(
                url,
                "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'",
            )

    done, canceller = threading.Event(), threading.Thread(target=cancel)
    canceller.start()
    try:
        assert operator.receipt(epoch).replication == "unconfirmed"
    finally:
        done.set()
        canceller.join()
