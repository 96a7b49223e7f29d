"""The board with a million queued jobs, 5 million in history, 10 million calls and 50 executors.

python -m benchmarks.board [pages] [drain] [enqueue] [--keep DIRECTORY]

Filling the database for `pages` takes some minutes. With `--keep`, later runs take seconds.
`drain` has a database of its own, with queued jobs and the executors, and takes under a minute.
The 50 executors are rows, not processes. The drain's worker is real.
"""

import argparse
import contextlib
import json
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import psycopg

import andon
from andon.calls import metrics
from andon.dev.embedded import Server
from andon.queue import manage
from andon.schema.migrate import migrate
from andon.web import tokens
from andon.worker.supervisor.maintenance import DEPTH_SECONDS
from benchmarks.harness import SETTINGS, database, running, sql, wait_until

app = andon.App()


@app.task(queue="drain")
async def nothing():
    pass


# The limits come first, as setting one looks at every queued job.
FILL = """
SELECT andon.set_limit('tenant:x' || n, 5, NULL, NULL) FROM generate_series(1, 200) AS n;
INSERT INTO andon.history (id, enqueued_at, started_at, finished_at, state, priority, attempt,
                           failures, queue, task, arguments, scopes, error)
SELECT n, now(), now(), now(), CASE WHEN n % 97 = 0 THEN 'failed' ELSE 'done' END::andon.ending,
       0, 1, 0, 'queue' || n % 5, 'task' || n % 20, '{"ticket":' || n || '}',
       ARRAY['tenant:' || n % 200], CASE WHEN n % 97 = 0 THEN 'ValueError: no luck' END
FROM generate_series(1, 5000000) AS n;
INSERT INTO andon.jobs (id, enqueued_at, run_at, stage, priority, limits_version, queue, task,
                        arguments, scopes)
SELECT n, now(), now(), CASE WHEN n <= 5000500 THEN 'running' ELSE 'ready' END::andon.stage,
       0, 0, 'queue' || n % 5, 'task' || n % 20, '{"ticket":' || n || '}',
       ARRAY['tenant:' || n % 200]
FROM generate_series(5000001, 6000500) AS n;
ALTER TABLE andon.jobs ALTER id RESTART 6000501;
SELECT andon.stop('tenant:7', 'looping');
"""

# A week of calls by 200 tenants, to 4 models and a tool.
# Job 1's run has 2,000 jobs and a million calls.
CALLS = """
INSERT INTO andon.calls (id, kind, name, scopes, executor, job, started_at, ended_at, outcome,
                         input_tokens, output_tokens, cost)
SELECT lpad(to_hex(n), 32, '0')::uuid, kind, name,
       ARRAY['all', 'tenant:' || job % 200, 'task:task' || job % 20, kind || ':' || name], 'worker',
       job, at, at, 'finished', 1000, 100, 0.0035
FROM generate_series(1, 10000000) AS n, LATERAL (
    SELECT CASE WHEN n % 10 = 0 THEN 1 + n / 10 % 2000 ELSE 10000 + n / 20 END,
           CASE WHEN n % 7 < 4 THEN 'model' ELSE 'tool' END, 'name' || least(n % 7, 4),
           now() - (10000000 - n) * interval '60 ms'
) AS call (job, kind, name, at);
INSERT INTO andon.usage
SELECT scope, span, date_bin(span, at, 'epoch'), kind, name, sum(calls), 0, 0, 0,
       1000 * sum(calls), 100 * sum(calls), 0.0035 * sum(calls), 0
FROM (
    -- Minutes are summed only for the hours that the board shows by the minute.
    SELECT scopes, kind, name, count(*) AS calls, date_trunc(
        CASE WHEN started_at > now() - interval '6 hours' THEN 'minute' ELSE 'hour' END,
        started_at) AS at
    FROM andon.calls GROUP BY 1, 2, 3, 5
) AS sums, unnest(scopes) AS scope, unnest('{1 minute,1 hour,24 hours}'::interval[]) AS span
GROUP BY 1, 2, 3, 4, 5;
INSERT INTO andon.scope_usage
SELECT span, at, scope, kind, sum(calls), 0, 0, 0,
       sum(input_tokens), sum(output_tokens), sum(usd), 0
FROM andon.usage GROUP BY 1, 2, 3, 4;
UPDATE andon.history SET parent = 1 WHERE id BETWEEN 2 AND 2000;
INSERT INTO andon.lineage SELECT generate_series(2, 2000), 1;
INSERT INTO andon.steps (job, name, result)
SELECT 1 + n % 2000, 'step ' || n, 'null' FROM generate_series(1, 100000) AS n;

SELECT andon.set_budget('all', usd => 2, per => 'run'), andon.set_budget('all', usd => 5000),
       andon.set_budget('tenant:*', usd => 30);
INSERT INTO andon.accounts
SELECT andon._account_key(scope, 'usd', per, label), 1, scope, 'usd', per,
       CASE per WHEN 'run' THEN label END, ends_at, cap, 0, used, 0, 0, NULL,
       now() + interval '30 days'
FROM (
    SELECT 'all', 'run', n::text, NULL, 2, 0.07 FROM generate_series(10000, 510000) AS n
    UNION ALL
    SELECT 'tenant:' || n, 'day', label, ends_at, 30, n / 8.0
    FROM generate_series(0, 199) AS n, andon._window('day', 'UTC', now())
) AS account (scope, per, label, ends_at, cap, used);
SELECT andon.set_budget('tenant:*', usd => 30);
"""

FLEET = """
DELETE FROM andon.executors; DELETE FROM andon.workers; DELETE FROM andon.throughput;
INSERT INTO andon.executors (id, name, kind, host, pid, scopes, lease, acknowledged, cleared,
                             state, running, renewed_at)
SELECT gen_random_uuid(), 'worker-' || n, 'worker', 'host', n, ARRAY['zone:' || n % 3], 5, 1, 1,
       'working', 10, now() + interval '1 hour'
FROM generate_series(1, 50) AS n;
INSERT INTO andon.workers (executor, queues, tasks, scopes, concurrency)
SELECT id, ARRAY(SELECT 'queue' || generate_series(0, 4)),
       (SELECT jsonb_object_agg('task' || n, '{}'::jsonb) FROM generate_series(0, 19) AS n),
       scopes, 10
FROM andon.executors;
INSERT INTO andon.outcomes (stop, executor, name, host, pid, acknowledged_at, stopped_at)
SELECT 1, id, name, host, pid, now(), now() FROM andon.executors
WHERE NOT EXISTS (SELECT FROM andon.outcomes);
INSERT INTO andon.throughput (at, queue, done, failed)
SELECT date_bin('10 s', now(), 'epoch') - n * interval '10 s', 'queue' || queue, 100, 1
FROM generate_series(1, 8640) AS n, generate_series(0, 4) AS queue;
ANALYZE andon.throughput;
"""

PAGES = [
    "/",
    "/stop",
    "/stop?scope=tenant:3",
    "/stops/1",
    "/stops/1/resume",
    "/log",
    "/approvals",
    "/jobs",
    "/jobs?state=failed",
    "/jobs?state=running",
    "/jobs?state=waiting",
    "/jobs?state=done&queue=none",
    "/jobs?search=matches+nothing",
    "/jobs?search=matches+nothing&before=4000000",
    "/jobs?task=none",
    "/jobs?scope=task:none",
    "/jobs?parent=5",
    "/jobs/97",
    "/jobs/6000000",
    "/jobs/1",
    "/jobs?search=M%C3%9CLLER+ticket",
    "/jobs?stop=1",
    "/jobs/all?action=retry",
    "/runs/1",
    "/runs/1?only=7",
    "/runs/300000",
    *(f"/spend?over={period}" for period in ("hour", "day", "week", "month")),
    "/spend?scope=tenant:3",
    "/budgets",
    "/limits",
    "/schedules",
]

# The board's own pace. Prometheus usually scrapes far less often.
REFRESH_SECONDS = 2
DRAIN_SECONDS = 10
DRAIN_JOBS = 2_000_000
SCRAPES = 200


def report(what, call, rounds=7):
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        call()
        times.append((time.perf_counter() - began) * 1000)
    print(f"| {what} | {statistics.median(times):.0f} ms | slowest {max(times):.0f} ms |")


@contextlib.contextmanager
def open_board(url):
    """`andon web`, and a client that is signed in to it."""
    app.database.point_at(url)
    secret, _ = app.database.run(tokens.create("benchmark", "operate", "1h", shared=True))
    with running(url, "-m", "andon", "web", "--port", 0, env={"PGAPPNAME": "board"}) as web:
        address = f"http://127.0.0.1:{web.stdout.readline().split()[-1].rstrip('.')}"
        headers = {"Authorization": f"Bearer {secret}"}
        with httpx.Client(base_url=address, headers=headers, trust_env=False) as client:
            yield web, client
    app.close()


def pages(server):
    url = server.url()
    if migrate(url) == 0:
        sql(url, FILL)
        sql(url, CALLS)
        sql(url, "VACUUM ANALYZE")
    sql(url, FLEET)
    with open_board(url) as (_, client):
        app.status()
        report("`app.status()`", app.status)
        client.get("/log")
        for path in PAGES:
            report(f"`{path}`", lambda path=path: client.get(path).raise_for_status())


def backends(url, application):
    found = sql(url, "SELECT pid FROM pg_stat_activity WHERE application_name = %s", application)
    return [psutil.Process(pid) for (pid,) in found]


def family(process):
    root = psutil.Process(process.pid)
    return [root, *root.children(recursive=True)]


def cpu_seconds(processes):
    return sum(sum(each.cpu_times()[:2]) for each in processes)


def drain(server):
    """The CPU time that an open front page and scraped metrics take, as a share of a drain's.

    The drain's is that of the worker and its backends alone, which makes the shares no smaller.
    A worker's work for its metrics cannot be told from the rest while it drains. So their queries
    are repeated on another connection meanwhile, and the scrapes are timed once it is idle.
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        http = f"127.0.0.1:{free.getsockname()[1]}"
    command = ("-m", "andon", "worker", "benchmarks.board:app", "--concurrency", 1000)
    with database(server) as url, contextlib.ExitStack() as stack:
        migrate(url)
        sql(url, "SELECT andon.stop('tenant:7', 'looping');" + FLEET)
        web, client = stack.enter_context(open_board(url))
        batch = "SELECT FROM andon.enqueue_many(%s, array_fill('{}'::jsonb, '{100000}'), 'drain')"
        for _ in range(DRAIN_JOBS // 100_000):
            sql(url, batch, nothing.name)
        sql(url, "VACUUM ANALYZE")
        gauges = andon.App(psycopg.conninfo.make_conninfo(url, application_name="gauges"))
        stack.callback(gauges.close)
        loads = {
            "board": lambda: client.get("/").raise_for_status(),
            "gauges": lambda: [
                gauges.database.run(op) for op in (manage.queues(), metrics.measure())
            ],
        }
        for load in loads.values():
            load()
        worker = stack.enter_context(
            running(url, *command, "--http", http, env={"PGAPPNAME": "drain"})
        )
        wait_until(url, "EXISTS (SELECT FROM andon.history WHERE id > 50000)", [worker])
        groups = {
            "drain": family(worker) + backends(url, "drain"),
            "board": family(web) + backends(url, "board"),
            "gauges": backends(url, "gauges"),
        }
        reached = "SELECT max(id) FROM andon.history"
        [(first,)], began = sql(url, reached), time.perf_counter()
        before = {name: cpu_seconds(group) for name, group in groups.items()}
        for second in range(DRAIN_SECONDS):
            for name, pace in (("board", REFRESH_SECONDS), ("gauges", DEPTH_SECONDS)):
                if second % pace == 0:
                    loads[name]()
            time.sleep(max(began + second + 1 - time.perf_counter(), 0))
        used = {name: cpu_seconds(group) - before[name] for name, group in groups.items()}
        [(last,)] = sql(url, reached)
        for name, group in groups.items():
            assert set() < set(backends(url, name)) <= set(group), f"uncounted backends: {name}"
        assert last < DRAIN_JOBS, "the jobs ran out, so raise DRAIN_JOBS"
        sql(url, "SELECT andon.stop('queue:drain', 'measured')")
        time.sleep(1)
        idle = cpu_seconds(family(worker))
        for _ in range(SCRAPES):
            client.get(f"http://{http}/metrics").raise_for_status()
        scrape = (cpu_seconds(family(worker)) - idle) / SCRAPES
    rate = (last - first) / DRAIN_SECONDS
    print(f"| a drain of {rate:,.0f} jobs/s, for {DRAIN_SECONDS} s | {used['drain']:.2f} s | |")
    for what, seconds in (
        ("an open front page", used["board"]),
        ("scraped metrics", used["gauges"] + scrape * DRAIN_SECONDS / REFRESH_SECONDS),
    ):
        print(f"| {what} | {seconds:.2f} s | {seconds / used['drain']:.1%} |")


def enqueue(server):
    lines = "".join(json.dumps({"ticket": n}) + "\n" for n in range(100_000)).encode()
    with database(server) as url:
        migrate(url)
        command = [sys.executable, "-m", "andon", "enqueue", "task", "--file", "-", "--db", url]
        report(
            "`andon enqueue`, 100,000 lines",
            lambda: subprocess.run(command, input=lines, capture_output=True, check=True),
            rounds=3,
        )


def main():
    cases = {"pages": pages, "drain": drain, "enqueue": enqueue}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)}; default: all")
    parser.add_argument("--keep", type=Path, help="build the database here once, and reuse it")
    options = parser.parse_args()
    with Server(options.keep, settings=SETTINGS) as server:
        for name in options.cases or cases:
            cases[name](server)


if __name__ == "__main__":
    main()
