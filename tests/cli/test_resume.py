import json

from tests.stop.terminal import Terminal

IN_FORCE = "SELECT epoch FROM andon.stops WHERE lifted IS NULL ORDER BY 1"


def test_it_lifts_only_the_stop_that_it_names(andon_cli, url, sql):
    sql(url, "SELECT andon.stop('agent:aria'); SELECT andon.stop('agent:aria')")
    done = andon_cli("resume", "Agent:Aria", "--epoch", 1, url=url)
    assert (done.returncode, sql(url, IN_FORCE)) == (0, [(2,)])
    assert "STILL STOPPED" in done.stdout
    late = andon_cli("resume", "agent:aria", "--epoch", 1, "--requeue", "--json", url=url)
    assert (json.loads(late.stdout)["epoch"], sql(url, IN_FORCE)) == (3, [(2,)])
    assert andon_cli("resume", "agent:bob", "--epoch", 2, url=url).returncode == 1


def test_without_a_terminal_the_epoch_is_needed(andon_cli, url, sql):
    sql(url, "SELECT andon.stop('agent:aria')")
    done = andon_cli("resume", "agent:aria", url=url, input="y\n")
    assert (done.returncode, sql(url, IN_FORCE)) == (2, [(1,)])
    assert "andon resume agent:aria --epoch 1" in done.stderr


def test_a_terminal_is_asked_and_a_stop_made_meanwhile_stays(url, sql):
    sql(url, "SELECT andon.stop('agent:aria', 'looping')")
    with Terminal("andon resume agent:aria; echo code=$?", url) as terminal:
        terminal.expect("looping", "Backlog", "Lift stop 1?")
        terminal.type("\n")
        terminal.expect("code=1")
        assert sql(url, IN_FORCE) == [(1,)]
        terminal.start()
        terminal.expect("Lift stop 1?")
        sql(url, "SELECT andon.stop('agent:aria')")
        terminal.type("y\n")
        terminal.expect("code=0")
    assert sql(url, IN_FORCE) == [(2,)]
