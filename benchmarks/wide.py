"""The queue away from its best case: python -m benchmarks.wide [CASE...]"""

import os
import statistics
import time
import uuid
from functools import partial

from andon.db import ops
from andon.db.connection import Connection
from andon.db.functions import as_json, call
from andon.dev.fault_proxy import FaultProxy
from andon.queue.claim import Claimer, Done
from benchmarks import harness
from benchmarks.jobs import filled_and_drained
from benchmarks.peers import ours, pgq

COUNT = 50_000
CONCURRENCY = 100

plain = partial(filled_and_drained, ours, COUNT, concurrency=CONCURRENCY)


def against_plain(run, what, measure):
    run.compare(what, "jobs/s", measure, plain, "plain drain")


def sizes(run):
    def through(system, count, text, url):
        system.install(url)
        started = time.perf_counter()
        system.add(url, count, text=text)
        enqueueing = time.perf_counter() - started
        return count / (enqueueing + count / harness.drain(system, url, concurrency=CONCURRENCY))

    for name, size, count in ("100 B", 100, 40_000), ("10 kB", 10_000, 8000), ("1 MB", 10**6, 150):
        text = os.urandom(size // 2).hex()
        measures = (partial(through, system, count, text) for system in (ours, pgq))
        run.compare(f"enqueue and drain, arguments of {name}", "jobs/s", *measures, "pgqueuer")


def spread(url, kinds, using):
    """Jobs of each kind in turn, five at a time."""
    ours.install(url)
    harness.sql(url, "ALTER DATABASE " + url.rpartition("/")[2] + " SET synchronous_commit = off")
    ours.app.close()
    for n in range(COUNT // 5):
        ours.nothing.using(**using(n % kinds)).enqueue_many([{"n": n}] * 5)
    harness.sql(url, "ALTER DATABASE " + url.rpartition("/")[2] + " RESET synchronous_commit")
    ours.app.close()


def queues(run):
    def measure(url):
        spread(url, 200, lambda n: {"queue": f"q{n}"})
        extra = [f"--queue=q{n}" for n in range(200)]
        return harness.drain(ours, url, concurrency=CONCURRENCY, extra=extra)

    against_plain(run, "200 queues", measure)


def tenants(run):
    def measure(limit, url):
        spread(url, 10_000, lambda n: {"scopes": [f"tenant:{n}"]})
        ours.app.limit("tenant:*", concurrency=limit)
        return harness.drain(ours, url, concurrency=CONCURRENCY)

    against_plain(run, "10,000 tenants", partial(measure, None))
    against_plain(run, "10,000 tenants, each limited to 2 at once", partial(measure, 2))


def stops(run):
    def measure(url):
        ours.fill(url, COUNT, ours.nothing.using(scopes=["tenant:free"]))
        harness.sql(url, "SELECT andon.stop('tenant:' || n) FROM generate_series(1, 1000) n")
        return harness.drain(ours, url, concurrency=CONCURRENCY)

    against_plain(run, "1,000 stops in force", measure)


def other_limit(run):
    def measure(url):
        ours.fill(url, COUNT)
        ours.app.limit("tenant:*", concurrency=2)
        return harness.drain(ours, url, concurrency=CONCURRENCY)

    against_plain(run, "a limit on other jobs", measure)


def retries(run):
    task = {"task": ours.fails_once}
    measure = partial(filled_and_drained, ours, COUNT, fill=task, concurrency=CONCURRENCY)
    against_plain(run, "every job fails once, is logged, and is retried", measure)


def workers(run):
    for count in (2, 8):
        measures = (
            partial(filled_and_drained, system, jobs, workers=count, concurrency=CONCURRENCY)
            for system, jobs in ((ours, 200_000), (pgq, 60_000))
        )
        run.compare(f"{count} workers", "jobs/s", *measures, "pgqueuer")


def pooler(run):
    from tests.support import PgBouncer

    def measure(url):
        ours.fill(url, COUNT)
        with PgBouncer(run.server) as bouncer:
            return harness.drain(ours, url, worker_url=bouncer.url(url), concurrency=CONCURRENCY)

    against_plain(run, "through PgBouncer", measure)


def delay(run):
    def measure(system, url):
        system.fill(url, 20_000)
        with FaultProxy(run.server.port) as link:
            link.delay(0.001)
            return harness.drain(system, url, worker_url=link.url(url), concurrency=CONCURRENCY)

    measures = partial(measure, ours), partial(measure, pgq)
    run.compare("2 ms of network delay", "jobs/s", *measures, "pgqueuer")


def claim_milliseconds(prepare, url, ahead=1_000_000):
    """The median claim of 10 due jobs, with the completion of the 10 before."""
    ours.install(url)
    if prepare:
        task = prepare()
        for _ in range(10):
            task.enqueue_many([{"n": 0}] * (ahead // 10))
    ours.nothing.enqueue_many([{"n": 0}] * 3000)
    harness.sql(url, "CHECKPOINT")
    connection, executor = Connection(url), str(uuid.uuid4())
    tasks = as_json({"nothing": {"queue": "default", "retries": 0, "scopes": []}})
    ops.run(call("register_worker", executor, ["default"], tasks, ["all"], 10), connection.fetch)
    head = harness.sql(url, "SELECT id::text FROM andon.head")[0][0]
    claimer, done, times = Claimer(executor, ["default"]), [], []
    claimer.serve(["nothing"])
    for _ in range(250):
        claimer.rewind()
        started = time.perf_counter()
        claimed = ops.run(claimer.exchange(done, [], 10, head), connection.fetch)
        times.append(time.perf_counter() - started)
        free = [id for group in claimed.groups if not group.limited for id in group.ids]
        done = [Done(free, [1] * len(free), "\n" * (len(free) - 1))]
    connection.close()
    return 1000 * statistics.median(times)


def ahead(run):
    def stopped():
        ours.app.stop("tenant:a", timeout=0)
        return ours.nothing.using(scopes=["tenant:a"], priority=1)

    def blocked():
        ours.app.limit("tenant:a", concurrency=2)
        return ours.nothing.using(scopes=["tenant:a"], priority=1)

    kinds = {
        "future": lambda: ours.nothing.using(delay="1d", priority=1),
        "stopped": stopped,
        "blocked": blocked,
    }
    for name, prepare in kinds.items():
        measures = partial(claim_milliseconds, prepare), partial(claim_milliseconds, None)
        what = f"a claim with a million {name} jobs ahead"
        run.compare(what, "ms", *measures, "with none", "at most 2x")


def late_stop(run):
    """The worst case: a million jobs that were ready when their stop came must first be moved."""
    with harness.database(run.server) as url:
        ours.fill(url, 1_000_000, ours.nothing.using(scopes=["tenant:a"]))
        ours.app.stop("tenant:a", timeout=0)
        with ours.worker(url, 10) as process:
            ours.nothing.enqueue(n=0).result(timeout=60)
            started, waits = time.perf_counter(), []
            while harness.sql(url, "SELECT 1 FROM andon.jobs WHERE stage = 'ready' LIMIT 1"):
                ours.latency.enqueue(sent_at=time.monotonic())
                waits.append(float(process.stdout.readline()))
                ours.nothing.enqueue(n=0).result(timeout=60)
                time.sleep(0.5)
        seconds = time.perf_counter() - started
        print(f"moved aside in {seconds:.0f} s; other jobs waited at most {max(waits):.2f} s")


CASES = {
    each.__name__: each
    for each in (
        *(sizes, queues, tenants, stops, other_limit, retries),
        *(workers, pooler, delay, ahead, late_stop),
    )
}

if __name__ == "__main__":
    harness.main(__doc__, CASES)
