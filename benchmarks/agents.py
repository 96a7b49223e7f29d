"""500 agents at once, of 20 durable calls each, with budgets and live output, beside DBOS.

    python -m benchmarks.agents [framework] [loop] [--rounds 3] [--systems andon dbos bare]
    python -m benchmarks.agents soak [--minutes 20]

`framework` is a Pydantic AI agent, made durable by each system's own integration. `loop` is the
same agent written by hand on OpenAI's client, with each call in a step. `bare` stores nothing and
emits nothing, so no system can be faster than it. On two cores a round of `loop` takes a minute,
and one of `framework` about four, most of them DBOS's. `--agents` makes it shorter.

A run streams ten replies of five pieces each from a mock vendor in another process, emits each
piece, and uses a tool ten times. One process runs the agents in each system. Andon has budgets for
each tenant and each run, and its time includes the enqueue and the claim. DBOS has no budgets, and
starts its workflows directly. Memory is the peak over all of a system's processes, without
PostgreSQL's. With Pydantic AI, DBOS's integration also stores each event of a tool as a step.

`soak` keeps agents of both kinds running on one worker of Andon's, with a short retention, and says
whether anything grows. It takes a few minutes for the tables to reach their steady size.
"""

import argparse
import contextlib
import functools
import json
import os
import platform
import select
import statistics
import sys
import time
import urllib.request
from decimal import Decimal
from typing import NamedTuple

import psutil
import psycopg

import andon
from andon.dev.embedded import Server
from andon.schema.migrate import migrate
from benchmarks.harness import SETTINGS, database, memory, running, sql
from benchmarks.peers.agent_vendor import PIECES, TURNS

KINDS = ("framework", "loop")
TENANTS = 50
# Of ten requests, at the list price of the vendor's counts.
USD_OF_A_RUN = Decimal("0.0175")
SAMPLE_SECONDS = 0.2

SOAK_RETENTION = "30 seconds"
SOAK_SAMPLE_SECONDS = 5
# These are shown, and all of Andon's tables are judged.
SHOWN_TABLES = ("jobs", "history", "calls", "steps", "events", "accounts", "usage_changes", "usage")
# A series is flat if its mean over the last third is within a factor and a margin of that over the
# middle third. The first third is for reaching a steady state. Steady growth from zero gives 1.67.
# Tables hold the runs of the last while, so they may also grow as much as the rate of runs does.
MEMORY_FACTOR, TABLE_FACTOR = 1.1, 1.25
FLAT_MARGINS = {"MB": 0.5, "rows": 200}

connect = functools.partial(psycopg.connect, autocommit=True)


class Figures(NamedTuple):
    """What one round of one system has measured."""

    runs_a_second: float
    resident_mb: float
    shared_once_mb: float
    cpu_ms: float
    database_cpu_ms: float


def right_answer(customer):
    orders = range(customer * TURNS, (customer + 1) * TURNS)
    return f"You have spent ${sum(order % 97 for order in orders)}"


def check(what, found, expected):
    if found != expected:
        raise RuntimeError(f"{what}: expected {expected!s:.200}, and found {found!s:.200}")


@contextlib.contextmanager
def vendor(kinds):
    """The environment in which a process runs these kinds of agent against a new mock vendor."""
    with running("", "-m", "benchmarks.peers.agent_vendor") as process:
        yield {"OPENAI_BASE_URL": process.stdout.readline().strip(), "AGENT": kinds}


def check_requests(env, runs):
    with urllib.request.urlopen(env["OPENAI_BASE_URL"] + "/seen") as reply:
        check("requests", json.load(reply), {"requests": runs * TURNS, "distinct": runs * TURNS})


def cpu_seconds(pid):
    root, total = psutil.Process(pid), 0
    for each in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(each.cpu_times()[:4])
    return total


def measure(url, process, runs, wait):
    """`wait` returns true as soon as all runs have ended, and false after a short while."""
    [(checkpointer,)] = sql(url, "SELECT pid FROM pg_stat_activity WHERE backend_type ~ '^checkp'")
    postmaster = psutil.Process(checkpointer).ppid()
    before = cpu_seconds(process.pid), cpu_seconds(postmaster)
    began, sizes = time.perf_counter(), [memory(process)]
    while not wait():
        sizes.append(memory(process))
    seconds = time.perf_counter() - began
    used = cpu_seconds(process.pid) - before[0], cpu_seconds(postmaster) - before[1]
    peaks = map(max, zip(*sizes, strict=True))
    return Figures(runs / seconds, *peaks, *(1000 * each / runs for each in used))


def in_one_process(system, url, env, runs):
    with running(url, "-m", "benchmarks.peers.agent_process", system, runs, env=env) as process:
        check("the first line", process.stdout.readline(), "warm\n")
        figures = measure(
            url, process, runs, lambda: select.select([process.stdout], [], [], SAMPLE_SECONDS)[0]
        )
        answers = json.loads(process.stdout.readline())
    check("answers", answers, [right_answer(customer) for customer in range(1, runs + 1)])
    if system == "dbos":
        [(pieces,)] = sql(url, "SELECT count(*) FROM dbos.streams")
        check("pieces of output", pieces, (runs + 1) * TURNS * PIECES)
    return figures


@contextlib.contextmanager
def worker(url, env, concurrency):
    """The task and its worker, which has done one run to warm up. Budgets count from then on."""
    migrate(url)
    command = "-m", "andon", "worker", "benchmarks.peers.agent_andon:app"
    with (
        andon.App(url) as app,
        running(url, *command, "--concurrency", concurrency, env=env) as process,
    ):
        support = app.task(name="support", scopes=["agent:aria", "tenant:{tenant}"])(signature)
        check("the first answer", enqueue(support, [0])[0].result(60), right_answer(0))
        app.budget("tenant:*", usd=10_000, per="day")
        app.budget("agent:aria", usd=2, per="run")
        yield support, process


async def signature(customer: int, tenant: int) -> str:
    """The task as its producer knows it, without the agent's libraries."""


def enqueue(support, customers):
    return support.enqueue_many({"customer": n, "tenant": n % TENANTS} for n in customers)


def check_spending(url, runs):
    accounts = "SELECT sum(used), sum(held) FROM andon.accounts WHERE per = 'day'"
    check("dollars spent and held", sql(url, accounts), [(runs * USD_OF_A_RUN, 0)])


def live_jobs(connection, process):
    check("the worker's exit code", process.poll(), None)
    return connection.execute("SELECT count(*) FROM andon.jobs").fetchone()[0]


def on_andon(url, env, runs):
    jobs = []

    def wait():
        if not jobs:
            jobs.extend(enqueue(support, range(1, runs + 1)))
        time.sleep(SAMPLE_SECONDS)
        return not live_jobs(connection, process)

    with worker(url, env, runs) as (support, process), connect(url) as connection:
        figures = measure(url, process, runs, wait)
        for customer, job in enumerate(jobs, 1):
            check("an answer", job.result(), right_answer(customer))
    emitted = "SELECT DISTINCT max(last) FROM andon.events GROUP BY job"
    check("pieces of output", sql(url, emitted), [(TURNS * PIECES,)])
    stored = "SELECT DISTINCT count(*) FROM andon.steps GROUP BY job"
    check("stored calls", sql(url, stored), [(2 * TURNS,)])
    check_spending(url, runs)
    return figures


def one_round(server, system, kind, runs):
    with database(server) as url, vendor(kind) as env:
        if system == "andon":
            figures = on_andon(url, env, runs)
        else:
            figures = in_one_process(system, url, env, runs)
        check_requests(env, runs + 1)
    print(f"{kind} on {system}: {runs / figures.runs_a_second:.1f} s", file=sys.stderr)
    return figures


def compare(server, kind, options):
    rounds = [
        [one_round(server, system, kind, options.agents) for system in options.systems]
        for _ in range(options.rounds)
    ]
    medians = {}
    for system, results in zip(options.systems, zip(*rounds, strict=True), strict=True):
        medians[system] = Figures(*map(statistics.median, zip(*results, strict=True)))
        cells = "{:.1f} | {:.0f} MB | {:.0f} MB | {:.1f} ms | {:.1f} ms".format(*medians[system])
        print(f"| {kind} | {system} | {cells} |", flush=True)
    if {"andon", "dbos"} <= medians.keys():
        ratios = [a / b for a, b in zip(medians["andon"], medians["dbos"], strict=True)]
        print(f"| {kind} | andon / dbos | " + " | ".join(f"{each:.2f}x" for each in ratios) + " |")


def sizes(connection, process):
    """The worker's memory, and each table's live rows and its size with its indexes."""
    found = dict(zip([("resident", "MB"), ("shared once", "MB")], memory(process), strict=True))
    listing = """SELECT relname, pg_total_relation_size(oid) / 1e6::float FROM pg_class
                 WHERE relnamespace = 'andon'::regnamespace AND relkind = 'r' """
    for table, megabytes in connection.execute(listing).fetchall():
        (rows,) = connection.execute(f"SELECT count(*) FROM andon.{table}").fetchone()
        found |= {(table, "MB"): megabytes, (table, "rows"): rows}
    return found


def describe(sample):
    tables = (
        f"{name} {sample[name, 'MB']:.1f} MB/{sample[name, 'rows']:,}" for name in SHOWN_TABLES
    )
    resident, shared_once = sample["resident", "MB"], sample["shared once", "MB"]
    return f"worker {resident:.0f} MB ({shared_once:.0f} shared once), " + ", ".join(tables)


def soak(url, env, options):
    samples, progress, jobs, enqueued, ended = [], [], {}, 0, 0

    def keep_running(backlog):
        """Check the runs that have ended before their retention does, and fill up the queue."""
        nonlocal enqueued, ended
        time.sleep(1)
        check("the worker's exit code", process.poll(), None)
        live = {id for (id,) in connection.execute("SELECT id FROM andon.jobs")}
        for customer in [customer for customer, job in jobs.items() if job.id not in live]:
            check("an answer", jobs.pop(customer).result(), right_answer(customer))
            ended += 1
        customers = range(enqueued + 1, enqueued + 1 + max(backlog - len(jobs), 0))
        jobs.update(zip(customers, enqueue(support, customers), strict=True))
        enqueued += len(customers)

    with worker(url, env, options.agents) as (support, process), connect(url) as connection:
        sql(url, "SELECT andon.retention(%s)", SOAK_RETENTION)
        print("Tables are shown as size/rows.")
        began = shown_at = time.monotonic()
        seconds, ended_before = round(options.minutes * 60), 0
        for second in range(SOAK_SAMPLE_SECONDS, seconds + 1, SOAK_SAMPLE_SECONDS):
            while time.monotonic() < began + second:
                keep_running(options.agents * 5 // 4)
            samples.append(sizes(connection, process))
            progress.append(ended)
            if second % 60 == 0 or second == seconds:
                rate = (ended - ended_before) / (time.monotonic() - shown_at)
                shown_at, ended_before = time.monotonic(), ended
                print(
                    f"{second / 60:4.1f} min: {rate:.1f} runs/s,", describe(samples[-1]), flush=True
                )
        say_whether_flat(samples, progress)
        while jobs:
            keep_running(0)
    check_spending(url, ended)
    check_requests(env, ended + 1)
    print(f"All {ended:,} runs had the right answer and cost, and made each request once.")


def say_whether_flat(samples, progress):
    """`progress` has how many runs had ended at each sample."""
    third, growing = len(samples) // 3, []
    start, turn, end = progress[-2 * third - 1], progress[-third - 1], progress[-1]
    faster = (end - turn) / max(turn - start, 1)
    print(f"The last third did {faster:.2f}x the runs of the middle one.")
    middle, last = (
        {series: statistics.mean(each[series] for each in part) for series in samples[0]}
        for part in (samples[-2 * third : -third], samples[-third:])
    )
    for title, means in (("middle", middle), ("last", last)):
        shown = {key: round(mean) if key[1] == "rows" else mean for key, mean in means.items()}
        print(f"Mean of the {title} third:", describe(shown))
    for (name, unit), before in middle.items():
        factor = TABLE_FACTOR * max(faster, 1) if (name, "rows") in middle else MEMORY_FACTOR
        if (after := last[name, unit]) > before * factor + FLAT_MARGINS[unit]:
            growing.append(f"{name} from {before:,.1f} to {after:,.1f} {unit}")
    print(f"NOT FLAT: {'; '.join(growing)}" if growing else "Flat.", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help="framework, loop or soak; default: the first two")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--agents", type=int, default=500)
    systems = ["andon", "dbos", "bare"]
    parser.add_argument("--systems", nargs="+", choices=systems, default=systems)
    parser.add_argument("--minutes", type=float, default=20)
    options = parser.parse_args()
    with Server(settings=SETTINGS) as server:
        version = sql(server.url(), "SHOW server_version")[0][0]
        print(f"PostgreSQL {version}, Python {platform.python_version()}, {os.cpu_count()} cores")
        if options.cases == ["soak"]:
            with database(server) as url, vendor(" ".join(KINDS)) as env:
                soak(url, env, options)
            return
        print("| Agent | System | Runs/s | Resident | Shared once | CPU a run | PostgreSQL's |")
        for kind in options.cases or KINDS:
            compare(server, kind, options)


if __name__ == "__main__":
    main()
