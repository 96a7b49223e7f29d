"""What an executor makes of a notification, which is not the database's word."""

import json
import uuid

import pytest

from andon.db import ops
from andon.db.connection import Connection
from andon.db.functions import call
from andon.dev.embedded import Server
from andon.schema.migrate import migrate
from andon.stop.clock import clock
from andon.stop.gate import DEADLINE, LeasedGate
from andon.stop.lease import ExecutorReport, Identity, LeaseHolder
from andon.stop.state_file import StateFile
from tests.stop.simulator_database import entry_id
from tests.support import sql, until


class Executor:
    """It has no work, and talks to the database only when a test tells it to."""

    def __init__(self, url):
        self.connection, self.statements = Connection(url), []
        self.gate = LeasedGate(30, clock)
        identity = Identity.here("guard", "agent", frozenset(), 30)
        self.holder = LeaseHolder(identity, self.gate, self, StateFile(lambda: url))
        self.run(self.holder.listen())
        self.renew()

    def granted(self, news):
        pass

    def condition(self, stops):
        return ExecutorReport("idle")

    def run(self, op):
        return ops.run(
            op, lambda query: self.statements.append(query) or self.connection.fetch(query)
        )

    def renew(self):
        while self.run(self.holder.renew()):
            pass

    def hear(self, *payloads):
        self.statements.clear()
        return self.run(self.holder.hear(payloads or until(self.connection.notifications)))


@pytest.fixture
def executor(url):
    yield (executor := Executor(url))
    executor.connection.close()


def test_a_stop_is_enforced_and_answered_with_one_statement(url, executor, operator):
    deadline = executor.gate.page[DEADLINE]
    for scope in ("agent:aria", 'tenant:"zoë" \\ 日本'):
        epoch = operator.stop(scope, timeout=0).epoch
        assert executor.hear()
        assert executor.gate.view().stopped[scope] == epoch
        assert not executor.run(executor.holder.report())
        assert len(executor.statements) == 1
        assert operator.receipt(epoch, timeout=0).state == "quiet"
    assert executor.gate.page[DEADLINE] == deadline


def test_a_crash_loses_no_answer_that_a_receipt_rests_on(make_app):
    # The server writes nothing to its disk meanwhile, unless a commit asks for it.
    with Server(settings={"wal_writer_delay": "10s", "autovacuum": "off"}) as server:
        migrate(url := server.url())
        executor, operator = Executor(url), make_app(url)
        epoch = operator.stop("agent:aria", timeout=0).epoch
        assert executor.hear()
        assert not executor.run(executor.holder.report())
        assert operator.receipt(epoch, timeout=0).state == "quiet"
        server.stop(crash=True)
        server.start()
        executor.connection.close()
        receipt = operator.receipt(epoch, timeout=0)
        assert (receipt.state, [each.outcome for each in receipt.executors]) == (
            "quiet",
            ["stopped"],
        )


def test_an_executor_that_missed_an_entry_asks_the_database(url, executor, operator):
    sql(url, "SELECT andon.stop('unannounced')")
    epoch = operator.stop("announced", timeout=0).epoch
    assert executor.hear()
    assert executor.gate.view().stopped == {"unannounced": 1, "announced": 2}
    assert executor.run(executor.holder.report())
    assert operator.receipt(epoch, timeout=0).state == "recorded"


def test_a_payload_that_is_made_up_changes_nothing(url, executor, operator):
    operator.stop("a", timeout=0)
    [true] = until(executor.connection.notifications)
    altered = json.loads(true)
    altered["stop"]["scope"] = "b"
    executor.hear(json.dumps(altered))
    before = executor.gate.view()
    assert before.stopped == {"a": 1}
    stop = {"epoch": 2, "id": str(uuid.uuid4()), "scope": "a"}
    chained = entry_id(before.head, *stop.values())
    far_ahead = stop | {"epoch": 10**12}
    for payload in (
        "",
        "[]",
        json.dumps({"head": str(uuid.uuid4())}),
        json.dumps({"head": entry_id("a guess", *stop.values()), "stop": stop}),
        json.dumps({"head": chained, "stop": stop | {"lifted": True}}),
        json.dumps({"head": entry_id(before.head, *far_ahead.values()), "stop": far_ahead}),
    ):
        assert not executor.hear(payload)
        assert executor.gate.view() is before


def test_a_stop_that_is_not_in_the_log_answers_for_no_other(url, executor, operator):
    """So it is when the database loses a stop just after announcing it."""
    stop = {"epoch": 1, "id": str(uuid.uuid4()), "scope": "lost"}
    head = entry_id(executor.gate.view().head, *stop.values())
    sql(url, "SELECT andon.stop('other')")
    assert executor.hear(json.dumps({"head": head, "stop": stop}))
    assert executor.run(executor.holder.report())
    assert operator.receipt(1, timeout=0).state == "recorded"
    executor.renew()
    assert executor.gate.view().stopped.keys() == {"lost", "other"}


@pytest.mark.parametrize("kind", ["producer", "viewer"])
def test_other_roles_cannot_listen(role_url, kind):
    connection = Connection(role_url(kind))
    with pytest.raises(Exception, match="may not do that"):
        ops.run(call("listen_for_stops"), connection.fetch)
    connection.close()
