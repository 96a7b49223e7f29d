"""What every agent framework's adapter promises, in each way that an agent can be run."""

import functools
import os

import pytest

import andon
from andon.stop.guard import TurnedAway
from tests.integrations.frameworks import WAYS
from tests.integrations.scene import AGENT, HANG, SECRET, stopped
from tests.support import until

WHOLE = ["model 1", "lookup", "model 2", "email", "model 3"]


def ways(*modes):
    chosen = [(make, mode) for make, mode in WAYS if not modes or mode in modes]
    return pytest.mark.parametrize(
        "make",
        [functools.partial(make, mode=mode) for make, mode in chosen],
        ids=[f"{make.__name__}-{mode}" for make, mode in chosen],
    )


@ways()
def test_a_run_records_its_tools_and_others_stops_leave_it_alone(scene, make):
    scene.at["model 1"] = lambda: scene.stop("tool:refund")
    scene.at["lookup"] = lambda: scene.stop_and_resume("tool:email")
    assert make(scene)() == "answer"
    assert scene.started == WHOLE
    assert scene.outcomes() == [("lookup", "finished"), ("email", "finished")]
    assert SECRET not in str(scene.actions())
    assert andon.current_permit() is None


@ways("async")
def test_arguments_are_recorded_when_asked(scene, make):
    make(scene, record_arguments=True)()
    assert [SECRET in ref for *_, ref in scene.actions()] == [True, True]


@ways()
def test_a_stop_ends_the_run_for_good_and_the_next_run_works(scene, make):
    run = make(scene)
    for scope, during in [
        (AGENT, "model 1"),
        (AGENT, "lookup"),
        ("all", "model 3"),
        ("tool:lookup", "lookup"),
        ("model:small", "model 2"),
    ]:
        scene.started, scene.ended = [], []
        scene.at = {during: functools.partial(scene.stop_and_resume, scope)}
        with pytest.raises(andon.Stopped) as raised:
            run()
        until(lambda: during in scene.ended)  # noqa: B023
        assert raised.value.scope == scope
        assert scene.started == WHOLE[: WHOLE.index(during) + 1]
    scene.at = {}
    assert run() == "answer"


@ways()
def test_what_is_already_stopped_turns_the_run_away(scene, make):
    run = make(scene)
    for scope, started in [(AGENT, []), ("model:small", []), ("tool:email", WHOLE[:3])]:
        scene.started.clear()
        epoch = scene.stop(scope)
        with pytest.raises(TurnedAway) as raised:
            run()
        assert (raised.value.scope, scene.started) == (scope, started)
        scene.app.resume(scope, epoch)
    assert scene.outcomes() == [("lookup", "finished")]


@ways("async", "stream")
@pytest.mark.parametrize(
    ("scope", "during"), [(AGENT, "model 3"), ("model:small", "model 1"), ("tool:email", "email")]
)
def test_a_stalled_call_is_cancelled(scene, make, scope, during):
    scene.at[during] = HANG
    run = scene.background(make(scene))
    scene.until_started(during)
    scene.until_quiet(scene.stop(scope))
    assert stopped(run).scope == scope
    assert scene.started[-1] == during not in scene.ended


@ways("sync", "threads")
@pytest.mark.parametrize("scope", [AGENT, "tool:email"])
def test_the_receipt_waits_for_a_tool_on_a_thread(scene, make, scope):
    scene.turns = [["lookup", "email"]]
    scene.at["email"] = HANG
    run = scene.background(make(scene))
    until(lambda: "email" in scene.started and ("lookup", "finished") in scene.outcomes())
    epoch = scene.stop(scope)
    scene.assert_sealed(epoch)
    scene.released.set()
    scene.until_quiet(epoch)
    stopped(run)
    assert "model 2" not in scene.started


@ways("threads")
def test_a_tool_that_waits_for_a_free_thread_never_starts(scene, make):
    threads = min(32, getattr(os, "process_cpu_count", os.cpu_count)() + 4)
    scene.turns = [["email"] * (threads + 2)]
    scene.at["email"] = HANG
    run = scene.background(make(scene))
    until(lambda: scene.started.count("email") == threads and len(scene.actions()) == threads + 2)
    epoch = scene.stop()
    scene.assert_sealed(epoch)
    scene.released.set()
    stopped(run)
    scene.until_quiet(epoch)
    assert scene.started.count("email") == threads


@ways("sync", "async")
def test_one_stopped_tool_among_parallel_ones_ends_the_run(scene, make):
    scene.turns = [["lookup", "email", "lookup"]]
    epoch = scene.stop("tool:email")
    with pytest.raises(TurnedAway):
        make(scene)()
    assert not {"email", "model 2"} & set(scene.started)
    scene.app.resume("tool:email", epoch)
    scene.until_quiet(scene.stop())


@ways("sync", "async")
def test_a_guard_inside_a_tool_ends_the_run_too(scene, make):
    scene.stop("zone:eu")
    scene.at["lookup"] = scene.app.guard("zone:eu")(lambda: scene.started.append("inner"))
    with pytest.raises(TurnedAway):
        make(scene)()
    assert scene.started == WHOLE[:2]


@ways("async")
def test_a_tool_has_the_scopes_of_its_run_and_of_the_guard_around_that(scene, make):
    seen = []
    scene.at["lookup"] = lambda: seen.append(andon.current_permit().scopes)
    with scene.app.guard("tenant:acme"):
        make(scene)()
    assert seen == [{"all", "tenant:acme", AGENT, "tool:lookup"}]


@ways("sync stream", "stream")
def test_a_lost_database_pauses_the_run(linked_scene, link, make):
    scene = linked_scene

    def lose_it():
        link.cut()
        until(lambda: not scene.app.host.gate.granted)
        scene.ended.append("lost")

    scene.at["model 1"] = lose_it
    run = scene.background(make(scene))
    until(lambda: "model 1" in scene.ended)
    with pytest.raises(TimeoutError):
        run.exception(0.1)
    assert scene.started == ["model 1"]
    link.heal()
    assert run.result(20) == "answer"
    assert scene.started == WHOLE
