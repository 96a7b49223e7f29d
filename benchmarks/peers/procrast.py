"""procrastinate, with `def` tasks."""

import os
import sys

import procrastinate

DRAINED = "NOT EXISTS (SELECT FROM procrastinate_jobs WHERE status IN ('todo', 'doing'))"
FINISHED = """SELECT count(*) FILTER (WHERE type = 'succeeded'),
                     extract(epoch FROM max(at) - min(at))
              FROM procrastinate_events WHERE type <> 'deferred'"""


def make(url):
    app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=url, max_size=12))

    @app.task(name="nothing")
    def nothing(n):
        pass

    return app, nothing


def fill(url, count):
    app, nothing = make(url)
    with app.open():
        app.schema_manager.apply_schema()
        nothing.batch_defer(*({"n": n} for n in range(count)))


def worker(url, concurrency):
    from benchmarks.harness import running

    return running(url, "-m", __spec__.name, concurrency)


if __name__ == "__main__":
    make(os.environ["ANDON_DATABASE_URL"])[0].run_worker(concurrency=int(sys.argv[1]))
