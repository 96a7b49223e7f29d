import json
import logging

import pytest

from andon.errors import UsageError
from andon.observe.log import configure, event, logger


@pytest.fixture(autouse=True)
def _restore_logging():
    root = logging.getLogger()
    before = root.handlers[:], root.level, logger.level
    yield
    root.handlers = before[0]
    root.setLevel(before[1])
    logger.setLevel(before[2])
    logging.getLogger("httpx").setLevel(logging.NOTSET)


def test_text_is_harmless_at_a_terminal_and_cannot_forge_a_line(capsys):
    configure()
    configure(level=" Info")
    event("hidden", "detail", logging.DEBUG)
    event("blind", "no \x1b[2J\nforged", name="a b", job=7, cause="policy\r", fix="ONE;\nTWO;")
    head, *rest = capsys.readouterr().err.splitlines()
    assert head.endswith(r"INFO    blind: no \x1b[2J")
    assert rest == [
        "    forged  name='a b' job=7",
        r"    cause: policy\r",
        "    fix:   ONE;",
        "           TWO;",
    ]


def test_json_is_one_object_a_line_for_every_logger(capsys):
    configure(json=True)
    event("failed", "100%s\n\ud800", logging.ERROR, event="x", job=7, exc_info=KeyError("k"))
    logging.getLogger("httpx").info("GET /?key=secret")
    logging.getLogger("mine").info("from a %s", "task")
    ours, theirs = map(json.loads, capsys.readouterr().err.splitlines())
    assert ours.pop("time").endswith("Z")
    assert ours == {
        "level": "error",
        "event": "failed",
        "message": "100%s\n\ud800",
        "job": 7,
        "traceback": "KeyError: 'k'",
    }
    assert (theirs["event"], theirs["message"]) == ("mine", "from a task")


def test_an_applications_own_handler_shows_the_fix(caplog):
    event("blind", "hidden", logging.ERROR, fix="GRANT")
    assert "fix:   GRANT" in caplog.text


def test_an_unknown_level_is_refused():
    with pytest.raises(UsageError, match="no log level"):
        configure(level="loud")


def test_a_record_names_the_caller_and_holds_the_exception(caplog):
    try:
        raise KeyError("lost")
    except KeyError as error:
        for exc_info in (True, error):
            event("broken", "it broke", logging.ERROR, exc_info=exc_info)
            record = caplog.records[-1]
            assert (record.pathname, record.exc_info[1]) == (__file__, error)
