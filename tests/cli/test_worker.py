"""`andon worker` reads plain arguments without Typer's parser, and reads them as Typer does."""

import functools
import inspect
import shlex
import sys

import pytest
import typer

from andon.cli.worker import plain_options, worker

EVERY_OPTION = (
    "tasks:app --queue a --queue b --concurrency 5 --processes 2 --scope zone:eu --name w "
    "--lease 3 --drain 1m --rescue-after 9 --max-jobs 7 --max-memory 1GB --preload --http 9 "
    "--log-level debug --json --db postgresql://host/name?sslmode=require"
)
DEFAULTS = {name: each.default for name, each in inspect.signature(worker).parameters.items()}


def read_by_typer(arguments):
    cli = typer.Typer()
    cli.command()(functools.wraps(worker)(lambda **options: options))
    return typer.main.get_command(cli).main(arguments, standalone_mode=False)


@pytest.mark.parametrize(
    "line",
    [
        EVERY_OPTION,
        "tasks.py",
        "--json --concurrency=007 tasks:app --db=host=here",
        "tasks:app --name one --name two",
        "tasks:app --name --json",
    ],
)
def test_plain_arguments_mean_what_they_mean_to_typer(line):
    arguments = shlex.split(line)
    assert DEFAULTS | plain_options(arguments) == read_by_typer(arguments)


def test_every_option_can_be_given_plainly():
    assert plain_options(EVERY_OPTION.split()).keys() == DEFAULTS.keys()


@pytest.mark.parametrize(
    "line",
    [
        "",
        "--json",
        "tasks:app --help",
        "tasks:app -h",
        "tasks:app another",
        "-- tasks:app",
        "--app tasks:app",
        "tasks:app --conc 5",
        "tasks:app --concurrency",
        "tasks:app --concurrency many",
        "tasks:app --concurrency -1",
        "tasks:app --json=no",
        "tasks:app --name=",
    ],
)
def test_anything_else_is_left_to_typer(line):
    assert plain_options(shlex.split(line)) is None


def test_the_supervisor_runs_without_pydantic(spawn, url, tmp_path):
    (tmp_path / "tasks.py").write_text("import andon\napp = andon.App()\n@app.task\ndef a(): ...")
    program = (
        "import atexit, sys; from andon.cli import main; "
        "atexit.register(lambda: print('has pydantic:', 'pydantic_core' in sys.modules)); main()"
    )
    started = spawn(sys.executable, "-c", program, "worker", "tasks:app", "--db", url, cwd=tmp_path)
    started.wait_for("idle")
    started.signal()
    assert started.wait() == 0
    assert "has pydantic: False" in started.output
