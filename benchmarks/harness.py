"""What the queue benchmarks share: one durable server, a fresh database a run, real workers."""

import argparse
import contextlib
import itertools
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import psycopg

from andon.dev.embedded import Server

ROOT = Path(__file__).resolve().parent.parent

# fsync and synchronous_commit stay on.
SETTINGS = {"shared_buffers": "1GB", "max_wal_size": "8GB", "max_connections": "200"}

_numbers = itertools.count()


def sql(url, statement, *params):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, params or None)
        return cursor.fetchall() if cursor.description else None


@contextlib.contextmanager
def database(server):
    name = f"bench_{next(_numbers)}"
    sql(server.url(), f"CREATE DATABASE {name}")
    try:
        yield server.url(name)
    finally:
        sql(server.url(), f"DROP DATABASE {name} WITH (FORCE)")


@contextlib.contextmanager
def running(url, *arguments, env=None, program=sys.executable):
    """A process that is ended afterwards. Its log is shown only if it fails."""
    environment = os.environ | {"ANDON_DATABASE_URL": url, "PYTHONPATH": str(ROOT)} | (env or {})
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [program, *map(str, arguments)],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )
        try:
            yield process
        except BaseException:
            log.seek(0)
            sys.stderr.write(log.read()[-3000:].decode(errors="replace"))
            raise
        finally:
            process.terminate()
            try:
                process.communicate(timeout=3)
            except subprocess.TimeoutExpired:
                process.kill()
                process.communicate()


def wait_until(url, condition, processes=(), timeout=300):
    deadline = time.monotonic() + timeout
    with psycopg.connect(url, autocommit=True, prepare_threshold=None) as connection:
        connection.execute("SET enable_seqscan = off; SET jit = off")
        while not connection.execute(f"SELECT {condition}").fetchone()[0]:
            if time.monotonic() > deadline or any(each.poll() is not None for each in processes):
                raise RuntimeError(f"never true: {condition}")
            time.sleep(0.2)


def drain(system, url, workers=1, worker_url=None, **options):
    """Jobs a second, from the first claim to the last completion, by the database's own record."""
    sql(url, "VACUUM ANALYZE")
    sql(url, "CHECKPOINT")
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(system.worker(worker_url or url, **options)) for _ in range(workers)
        ]
        wait_until(url, system.DRAINED, processes)
    count, seconds = sql(url, system.FINISHED)[0]
    return count / float(seconds)


def memory(process):
    """Megabytes in a process and its descendants: resident, and with shared pages counted once."""
    root = psutil.Process(process.pid)
    sizes = [each.memory_full_info() for each in [root, *root.children(recursive=True)]]
    return sum(size.rss for size in sizes) / 1e6, sum(size.pss for size in sizes) / 1e6


class Run:
    def __init__(self, server, rounds):
        self.server = server
        self.rounds = rounds

    def compare(self, what, unit, ours, theirs, against, target=""):
        """Both take turns on fresh databases, and the medians are shown."""
        results = [], []
        for _ in range(self.rounds):
            for measure, values in zip((ours, theirs), results, strict=True):
                with database(self.server) as url:
                    values.append(measure(url))
        self.show(what, unit, results, against, target)

    def show(self, what, unit, results, against, target):
        mine, other = map(statistics.median, results)
        shown = [f"{value:,.0f}" if value >= 100 else f"{value:.2f}" for value in (mine, other)]
        cells = what, f"{shown[0]} {unit}", f"{against}: {shown[1]}", f"{mine / other:.2f}x", target
        print("| " + " | ".join(cells) + " |", flush=True)


def main(description, cases):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)}; default: all")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with Server(settings=SETTINGS) as server:
        version = sql(server.url(), "SHOW server_version")[0][0]
        print(f"PostgreSQL {version}, Python {platform.python_version()}, {os.cpu_count()} cores")
        for name in options.cases or cases:
            cases[name](Run(server, options.rounds))
