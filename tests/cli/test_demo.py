import re

from tests.support import gone


def test_the_demo_shows_both_incidents_and_leaves_nothing_running(spawn, until):
    demo = spawn("andon", "demo", env={"COLUMNS": "200"})
    demo.wait_for("plain flag, cut off", timeout=100)
    started = demo.descendants()
    assert demo.wait(60) == 0
    text = " ".join(demo.output.split())

    assert re.search(r"says idle sent 0 waiting \d\d says blind sent 0 waiting \d\d", text)
    assert "ALTER TABLE andon.jobs NO FORCE ROW LEVEL SECURITY;" in text
    after_the_fix = text.partition("Both fixes")[2]
    assert re.search(r"says working sent \d\d waiting \d+ says working sent", after_the_fix)

    assert re.search(r"cut-off-worker expired .* presumed after", text)
    assert re.search(r"cut-off-worker stopped .* quiet after", text)
    assert re.search(r"since the first receipt: [1-9]\d* by the plain worker, 0 by Andon's", text)
    assert len(started) > 5
    until(lambda: all(gone(each.pid) for each in started))
