"""What the app makes as it is imported is never shared between runners by mistake."""

import shutil
import signal
import sys

import psutil
import pytest

from tests.support import until

HEAD = """
import os, time
from pathlib import Path
import andon

app = andon.App()
HERE = Path(__file__).parent
IMPORTED_BY = os.getpid()
"""

# Each job waits for the others, so all of them have runners of their own and act at once.
TASK = """
@app.task(retries=0, timeout=30)
def act(n: int) -> list:
    (HERE / f"ready-{n}").touch()
    while len(list(HERE.glob("ready-*"))) < 3:
        time.sleep(0.005)
    return [work(n), IMPORTED_BY == os.getpid()]
"""

ENGINE = """
import sqlalchemy
url = os.environ.get("ANDON_DATABASE_URL", "").replace("postgresql:", "postgresql+psycopg2:")
if url:
    engine = sqlalchemy.create_engine(url)
    sqlalchemy.MetaData().reflect(engine)

def work(n):
    with engine.connect() as db:
        return db.scalar(sqlalchemy.text("SELECT :n FROM pg_sleep(0.05)"), {"n": n})
"""
OPEN_FILE = """
if "ANDON_DATABASE_URL" in os.environ:
    source = open(__file__, "rb", buffering=0)

def work(n):
    return source.read(10) == b"\\nimport os" and n
"""
THREAD = """
import concurrent.futures
if "ANDON_DATABASE_URL" in os.environ:
    pool = concurrent.futures.ThreadPoolExecutor(1)
    pool.submit(int).result()

def work(n):
    return pool.submit(int, n).result()
"""
NUMPY = """
import numpy

def work(n):
    return int(numpy.int64(n))
"""


def run_three(running):
    jobs = running.module.act.enqueue_many([{"n": n} for n in (1, 2, 3)])
    return [job.result(60) for job in jobs]


@pytest.mark.parametrize(
    ("source", "cause"),
    [(ENGINE, "a socket"), (OPEN_FILE, "tasks.py open"), (THREAD, "a thread"), (NUMPY, "numpy")],
    ids=["engine", "file", "thread", "numpy"],
)
def test_each_runner_imports_an_app_that_is_unsafe_to_fork(worker, source, cause):
    running = worker(HEAD + source + TASK)
    assert run_three(running) == [[1, True], [2, True], [3, True]]
    assert cause in running.wait_event("separate_imports")["cause"]


def test_a_clean_import_is_forked_and_repeats_no_draw_and_no_write(worker, tmp_path):
    source = """
import copy, random
unseeded, seeded = random.Random(), random.Random(7)
copied = copy.deepcopy(seeded)
if "ANDON_DATABASE_URL" in os.environ:
    report = open(HERE / "report", "w")
    report.write("heading\\n")

def work(n):
    print(n, file=report, flush=True)
    return [unseeded.random(), seeded.random(), copied.random()]
"""
    running = worker(HEAD + source + TASK)
    draws, own_imports = zip(*run_three(running), strict=True)
    assert not any(own_imports) and not running.events("separate_imports")
    assert [len(set(each)) for each in zip(*draws, strict=True)] == [3, 1, 1]
    assert sorted((tmp_path / "report").read_text().split()) == ["1", "2", "3", "heading"]


@pytest.mark.parametrize(
    ("imported", "loaded"), [("json", False), ("andon.integrations.openai", True)]
)
def test_runners_share_the_list_of_prices_only_if_the_app_has_an_integration(
    worker, imported, loaded
):
    source = f"import sys, {imported}\ndef work(n): return 'genai_prices.data' in sys.modules\n"
    assert run_three(worker(HEAD + source + TASK)) == [[loaded, False]] * 3


def test_runners_share_the_schema_for_messages_of_pydantic_ai(worker):
    source = """
import andon.integrations.pydantic_ai
from pydantic_ai.messages import ModelMessagesTypeAdapter

def work(n):
    return type(ModelMessagesTypeAdapter.serializer).__name__
"""
    assert run_three(worker(HEAD + source + TASK)) == [["SchemaSerializer", False]] * 3


def test_preload_forks_whatever_the_import_leaves(worker):
    running = worker(HEAD + NUMPY + TASK, "--preload")
    assert run_three(running) == [[1, False], [2, False], [3, False]]


def test_a_runner_that_finds_other_tasks_makes_its_worker_drain_and_exit(worker, tmp_path, url):
    running = worker(HEAD + THREAD + TASK)
    act, source = running.module.act, running.path.read_text()
    first = act.enqueue(1)
    until((tmp_path / "ready-1").exists)
    running.path.write_text(source.replace("retries=0", "retries=0, scopes=['tenant:a']"))
    second = act.enqueue(2)
    running.wait_event("code_changed")
    for n in (2, 3):
        (tmp_path / f"ready-{n}").touch()
    assert running.wait() == 1
    assert (first.result(5), second.state, second.attempt) == ([1, True], "queued", 0)


@pytest.mark.skipif(not shutil.which("unshare"), reason="it needs unshare")
def test_as_the_first_process_of_a_container_it_ends_during_its_import(spawn, url, tmp_path):
    (tmp_path / "slow.py").write_text("import time\nprint('importing')\ntime.sleep(600)")
    container = ("unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc")
    started = spawn(
        *container, sys.executable, "-m", "andon", "worker", "slow:app", "--db", url, cwd=tmp_path
    )
    started.wait_for("importing")
    [first] = psutil.Process(started.pid).children()
    first.send_signal(signal.SIGTERM)
    assert started.wait() == 0
