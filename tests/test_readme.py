"""The README's first example runs, links lead somewhere, and the reference leaves nothing out."""

import re
from importlib import import_module
from pathlib import Path

import pytest
import typer

import andon
from andon.cli import COMMANDS

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
REFERENCE = (ROOT / "docs" / "reference.md").read_text()


def test_the_first_example(spawn, tmp_path):
    readme = (ROOT / "README.md").read_text()
    (tmp_path / "tasks.py").write_text(re.search(r"(?ms)^```python\n(.*?)^```", readme)[1])
    command = re.search(r"`(andon dev [^`]+)`", readme)[1].split()
    dev = spawn(*command, "--port=0", "--data", tmp_path / "data", cwd=tmp_path)
    export = dev.wait_for(re.compile(r"export ANDON_DATABASE_URL=.*\n"), 60)[0]
    script = spawn(
        "python", "tasks.py", cwd=tmp_path, env={"ANDON_DATABASE_URL": export.split("'")[1]}
    )
    assert (script.wait(60), script.output) == (0, "ticket 7 is urgent\n")
    dev.signal()
    assert dev.wait(60) == 0


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    def resolves(path, anchor):
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose(page))
    assert [link for link in links if not resolves(*link)] == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name}" not in readme
    ] == []


def test_the_reference_has_every_python_name():
    twins = {f"a{name}" for name in dir(andon.App)}
    methods = {name for name in dir(andon.App) if callable(getattr(andon.App, name))} - twins
    listed = set(re.findall(r"`(\w+)[`(]", REFERENCE))
    assert {name for name in {*andon.__all__, *methods} - listed if name[0] != "_"} == set()


def test_the_reference_has_every_command_and_option():
    cli = typer.Typer(add_completion=False)
    for name, (module, _) in COMMANDS.items():
        command = getattr(import_module(f"andon.cli.{module}"), name)
        if isinstance(command, typer.Typer):
            cli.add_typer(command, name=name)
        else:
            cli.command(name)(command)

    def leaves(name, command):
        if not hasattr(command, "commands"):
            yield name, {each.opts[0] for each in command.params if each.opts[0][0] == "-"}
        for word, inner in getattr(command, "commands", {}).items():
            yield from leaves(f"{name} {word}", inner)

    rows = re.findall(r"(?m)^\| \[?`(andon(?: [a-z]+)+)[^`]*`\S* \|(.*?)\|", REFERENCE)
    listed = {name: set(re.findall(r"--[\w-]+", options)) for name, options in rows}
    listed["andon watch"] |= listed["andon audit"]
    filters = listed["andon jobs list"] - {"--limit", "--before"}
    listed["andon jobs retry"] |= filters
    listed["andon jobs cancel"] |= filters
    listed["andon jobs delete"] |= filters
    real = leaves("andon", typer.main.get_command(cli))
    assert listed == {name: options - {"--db", "--json"} for name, options in real}


def test_the_reference_has_every_environment_variable():
    source = "".join(file.read_text() for file in ROOT.glob("src/andon/**/*.py"))
    assert set(re.findall(r"ANDON_\w+", REFERENCE)) == set(re.findall(r'"(ANDON_\w+)"', source))


def test_the_references_sql_functions_have_those_parameters_and_roles(url, sql):
    rows = re.findall(r"(?m)^\| \[?`andon\.(\w+)\((.*?)\)`.*\| ([a-z, ]+) \|$", REFERENCE)
    assert rows
    for name, parameters, roles in rows:
        [(real, kinds)] = sql(
            url,
            """SELECT array_to_string(proargnames, ', '), array_to_string(kinds, ', ')
               FROM andon.routines JOIN pg_proc ON oid = signature::regprocedure
               WHERE proname = %s""",
            [name],
        )
        assert (real or "").startswith(parameters.removesuffix(", ...")), name
        assert kinds == roles.replace("all", "producer, worker, operator, viewer"), name
