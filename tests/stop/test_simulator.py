"""A short run of the simulator, and proof that it notices when a rule's code is taken out."""

import inspect
import sys
import textwrap
from collections import Counter

import pytest

from andon.process.freeze_policy import FreezePolicy
from andon.stop import receipt
from andon.stop.expiry import ExpiryTimer
from andon.stop.gate import LeasedGate, View
from andon.stop.lease import LeaseHolder
from andon.stop.permit import Permit
from andon.stop.receipt import Observer
from tests.stop.simulator import Violation, simulate

# The rule that must be found broken; and the function, its code, and what is left in its place.
MUTATIONS = {
    "a stop in force": ("rule 1", View, "refusal", " or scope in self.stopped", ""),
    "revoked for good": ("rule 1", View, "refusal", "last[0] > since or ", ""),
    "a stop lifted unheard": (
        "rule 1",
        LeasedGate,
        "apply",
        "not in known]",
        "not in known and not stop.lifted]",
    ),
    "a check sees the epoch": ("rule 1", Permit, "check", " and page[1] == self._passed", ""),
    "a check reads the clock": ("rule [12]", Permit, "check", "gate.clock() < page[0] and ", ""),
    "the lease counts from the request": (
        "rule [12]",
        LeasedGate,
        "apply",
        "= sent_at +",
        "= self.clock() +",
    ),
    "the lease allows for drift": ("rule 2", LeasedGate, "apply", " * (1 - DRIFT)", ""),
    "a read extends nothing": (
        "rule [12]",
        LeaseHolder,
        "hear",
        "grant, None)) and",
        "grant, self.gate.clock())) and",
    ),
    "an announcement is checked": (
        "rule 1|quiet",
        LeaseHolder,
        "hear",
        " and heard.follows(view.head)",
        "",
    ),
    "a quick answer waits for the work": (
        "quiet",
        LeaseHolder,
        "report",
        "if self._served.condition(stops).progress",
        "if False",
    ),
    "the state file is written": (
        "rule [13]",
        LeaseHolder,
        "_receive",
        "if unsaved and (",
        "if False and (",
    ),
    "the state file is obeyed": (
        "rule [13]",
        LeaseHolder,
        "_receive",
        "if stored and stored.head",
        "if False and stored.head",
    ),
    "an old reply is ignored": (
        "rule 4",
        LeasedGate,
        "apply",
        " or grant.epoch < view.epoch:\n        return []\n    if grant.epoch > view.epoch",
        ":\n        return []\n    if grant.epoch != view.epoch",
    ),
    # An executor that is called expired too early can still pass a check, and is not yet frozen.
    "a silent executor is waited for": (
        "rule 1|frozen",
        Observer,
        "_outcome",
        ">= executor.lease * (1 + DRIFT)",
        ">= executor.lease / 2",
    ),
    "a still lease is waited out": (
        "rule 1|frozen",
        ExpiryTimer,
        "overdue",
        "lease.lease * (1 + DRIFT)",
        "lease.lease / 2",
    ),
    "a failover starts the timing again": (
        "frozen",
        Observer,
        "look",
        "if facts.incarnation != self._incarnation",
        "if False",
    ),
    "a failover is waited out": ("rule 1", receipt, "_state", "restarted or ", ""),
    "a deaf executor expires": (
        "rule 5",
        Observer,
        "_outcome",
        "if asked_at -",
        "if False and asked_at -",
    ),
    "running work is not quiet": (
        "quiet",
        receipt,
        "_state",
        " or Outcome.ACKNOWLEDGED in outcomes",
        "",
    ),
    "an expired executor is not quiet": (
        "quiet",
        receipt,
        "_state",
        "Outcome.EXPIRED in outcomes",
        "False",
    ),
    "a grant that brings a stop extends nothing": (
        "frozen",
        FreezePolicy,
        "granted",
        "self._offered if brought_a_stop else ",
        "",
    ),
    "a recovered stop is answered again": (
        "quiet",
        LeasedGate,
        "apply",
        "(stop.id, stop.epoch) not in known",
        "stop.id not in dict(known)",
    ),
}

# Where the search starts, which only saves time.
TELLING_SEEDS = {
    "the lease allows for drift": 5,
    "a read extends nothing": 12,
    "an announcement is checked": 2,
    "a quick answer waits for the work": 6,
    "the state file is written": 19,
    "the state file is obeyed": 19,
    "an old reply is ignored": 1,
    "a silent executor is waited for": 2,
    "a still lease is waited out": 1,
    "a failover starts the timing again": 116,
    "a failover is waited out": 19,
    "a deaf executor expires": 3,
    "running work is not quiet": 2,
    "an expired executor is not quiet": 9,
    "a grant that brings a stop extends nothing": 187,
    "a recovered stop is answered again": 114,
}


def test_no_rule_is_broken_and_every_fault_occurs():
    counts = sum(map(simulate, range(6)), Counter())
    assert 0.1 < counts["starts"] / counts["attempted starts"] < 0.9
    for kind in ("sealed", "quiet", "presumed", "lifted"):
        assert counts[f"{kind} receipts"]
    for kind in ("failovers", "clock steps", "executor restarts", "paused spells", "deaf spells"):
        assert counts[kind]


def test_a_seed_repeats_exactly():
    assert simulate(1) == simulate(1)


@pytest.mark.parametrize("name", MUTATIONS)
def test_it_finds_the_removal_of(name, monkeypatch):
    rule, owner, attribute, code, replacement = MUTATIONS[name]
    function = getattr(owner, attribute)
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(code) == 1
    mutant = {}
    exec(source.replace(code, replacement), vars(sys.modules[function.__module__]), mutant)
    monkeypatch.setattr(owner, attribute, mutant[attribute])
    first = TELLING_SEEDS.get(name, 0)
    with pytest.raises(Violation, match=rule):
        for seed in range(first, first + 400):
            simulate(seed)
