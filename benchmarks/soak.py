"""A steady load, with an old transaction open for the middle half: python -m benchmarks.soak

It prints a line every half minute. `--peer` runs pgqueuer under the same load instead.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import time

import psycopg
import uvloop

from andon.db.embedded import Server
from benchmarks import harness
from benchmarks.peers import ours, pgq

BATCH = 250
REPORT_SECONDS = 30


async def produce(url, rate, peer):
    async with pgq.client(url) if peer else contextlib.nullcontext() as queries:
        started, calls = time.monotonic(), [{"n": n} for n in range(BATCH)]
        for sent in range(0, 2**62, BATCH):
            await asyncio.sleep(started + sent / rate - time.monotonic())
            await (pgq.enqueue(queries, calls) if peer else ours.nothing.aenqueue_many(calls))


def seal_milliseconds():
    """From the call until the receipt that its caller holds is sealed."""
    started = time.perf_counter()
    receipt = ours.app.stop("soak:unused")
    elapsed = time.perf_counter() - started
    assert receipt.sealed_at
    ours.app.resume(receipt.scope, receipt.epoch)
    return 1000 * elapsed


def report(url, live, history, worker):
    """`enqueued` comes from the sequence, and the backlog from the oldest live id."""
    newest = f"pg_sequence_last_value(pg_get_serial_sequence('{live}', 'id'))"
    oldest = f"coalesce((SELECT min(id) FROM {live}), {newest})"
    sizes = ", ".join(f"pg_total_relation_size('{table}') / 1e6" for table in (live, history))
    enqueued, behind, *megabytes = harness.sql(
        url, f"SELECT {newest}, {newest} - {oldest}, {sizes}"
    )[0]
    return (
        f"enqueued {enqueued:>9,}  behind {behind:>9,}  live {megabytes[0]:>5.0f} MB  "
        f"history {megabytes[1]:>5.0f} MB  worker {harness.memory(worker)[0]:>4.0f} MB"
    )


def soak(url, minutes, rate, peer):
    system = pgq if peer else ours
    system.fill(url, 0)
    tables = ("pgqueuer", "pgqueuer_log") if peer else ("andon.jobs", "andon.history")
    if not peer:
        harness.sql(url, "SELECT andon.retention('1 minute')")
    producer = multiprocessing.get_context("fork").Process(
        target=lambda: uvloop.run(produce(url, rate, peer)), daemon=True
    )
    with system.worker(url, 1000) as worker, psycopg.connect(url) as old:
        producer.start()
        started, periods = time.monotonic(), int(minutes * 60 / REPORT_SECONDS)
        for period in range(periods):
            holding = periods / 4 <= period < periods * 3 / 4
            if holding:
                old.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
            else:
                old.rollback()
            seals = [0.0]
            while time.monotonic() < started + (period + 1) * REPORT_SECONDS - 2:
                time.sleep(2)
                seals.append(0 if peer else seal_milliseconds())
            print(
                f"{(time.monotonic() - started) / 60:4.1f} min {'held' if holding else '    '} ",
                report(url, *tables, worker),
                "" if peer else f" slowest seal {max(seals):4.0f} ms",
                flush=True,
            )
        producer.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rate", type=int, default=5000)
    parser.add_argument("--peer", action="store_true")
    options = parser.parse_args()
    with Server(settings=harness.SETTINGS) as server, harness.database(server) as url:
        soak(url, options.minutes, options.rate, options.peer)
