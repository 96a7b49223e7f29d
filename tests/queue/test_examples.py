"""The docs' examples. A block whose first line is a file's name is run as that file."""

import ast
import re
import runpy
from pathlib import Path

import pytest

from andon.testing.worker import InlineWorker

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", (DOCS / f"{page}.md").read_text())


@pytest.fixture
def files(tmp_path):
    def write(page):
        for block in blocks(page):
            if name := re.match(r"# (\w+\.py)\n", block):
                (tmp_path / name[1]).write_text(block)
        return tmp_path

    return write


def test_every_block_is_python():
    found = [(block, page.stem) for page in DOCS.glob("*.md") for block in blocks(page.stem)]
    assert [ast.parse(block, page) for block, page in found]


def test_the_queues_first_example(files, worker, spawn, url):
    folder = files("queue")
    worker(folder / "tasks.py", wait=False)
    submit = spawn("python", "submit.py", cwd=folder, env={"ANDON_DATABASE_URL": url})
    assert (submit.wait(60), submit.output) == (0, "ticket 7 is urgent\n")


def test_the_refund(files, url, capsys):
    example = runpy.run_path(files("steps") / "refunds.py")
    worker = InlineWorker(example["app"], url)
    job = example["refund"].enqueue(7)
    worker.run()
    example["app"].approve(job)
    worker.run(ahead="1d")
    assert (job.state, capsys.readouterr().out) == ("done", "paid 40 for order 7\n")
    worker.close()


def test_the_children(files, url):
    example = runpy.run_path(files("steps") / "pages.py")
    worker = InlineWorker(example["app"], url)
    job = example["count_all"].enqueue(["a b", "c"])
    assert (worker.run(), job.result(0)) == (4, 3)
    worker.close()


def test_the_story(files, url):
    example = runpy.run_path(files("events") / "story.py")
    worker = InlineWorker(example["app"], url)
    job = example["tell"].enqueue("time")
    worker.run()
    assert example["follow"](job.id) == "Once upon a time"
    example["app"].close()
    worker.close()


def test_a_users_tests_find_the_fixtures_and_leave_their_own_database_alone(files, spawn, url, sql):
    files("steps")
    options = ("-q", "-Werror", "-pno:hypothesispytest", "-pno:langsmith_plugin")
    run = spawn(
        "python", "-m", "pytest", *options, cwd=files("testing"), env={"ANDON_DATABASE_URL": url}
    )
    assert (run.wait(90), "1 passed" in run.output) == (0, True)
    assert sql(url, "SELECT FROM andon._all_jobs") == []
