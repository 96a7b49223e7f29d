"""The tutorial, typed in as it is written, against its stand-in for OpenAI."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from andon.cli import main
from tests.support import andon_cli, until

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "tutorial.md").read_text()


def commands():
    """Each command, with a pattern for the output that the page shows."""
    for block in re.findall(r"(?ms)^```console\n(.*?)^```", PAGE):
        for command, shown in re.findall(r"(?ms)^\$ andon ([^\n]*)\n(.*?)(?=^\$ |\Z)", block):
            yield command, ".*".join(map(re.escape, shown.split("...")))


@pytest.fixture
def type_in(url, monkeypatch, capsys):
    """Run a command in this process, which is many times quicker, and check what it prints."""

    def run(command, shown):
        monkeypatch.setattr(sys, "argv", ["andon", *shlex.split(command), "--db", url])
        outputs = []

        def prints_it():
            with pytest.raises(SystemExit) as ended:
                main()
            outputs.append(capsys.readouterr())
            return not ended.value.code and re.search(shown, outputs[-1].out)

        if command.startswith(("why", "jobs show")):  # A reader asks until the job gets there.
            until(prints_it, 60, lambda: str(outputs[-1]))
        else:
            assert prints_it(), outputs[-1]

    return run


def test_each_command_prints_what_the_tutorial_shows(type_in, url, worker, spawn, tmp_path):
    app = tmp_path / "support.py"
    app.write_text(re.search(r"(?ms)^```python\n(.*?)^```", PAGE)[1])
    model = spawn("python", ROOT / "examples" / "fake_openai.py", 0)
    address = model.wait_for(re.compile(r"http://\S+/v1"))[0]
    env = {"OPENAI_BASE_URL": address, "OPENAI_API_KEY": "none", "PYDANTIC_AI_NO_BANNER": 1}
    first = running = worker(app, env=env)
    for command, shown in commands():
        if command == "approve 1":
            first.signal()
            assert first.wait(60) == 0
            running = worker(app, env=env)
        if command.startswith("stop"):
            running.wait_for("tracking parcel 9", 60)
            stop = andon_cli(*shlex.split(command), url=url)
            assert re.search(shown, stop.stdout), stop
        else:
            type_in(command, shown)

    acts = re.findall(r"(?m)^(email|refunded|tracking)", first.output + running.output)
    assert acts == ["email", "refunded", "email", "tracking"]
    assert model.output.count("model call") == 3 + 1 + 1
