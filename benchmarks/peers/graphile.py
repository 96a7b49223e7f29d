"""Graphile Worker on Node.js, with a local queue of 5,000 and batched completions."""

import os
import subprocess
from pathlib import Path

from benchmarks import harness

FOLDER = Path(__file__).with_name("graphile_worker")

DRAINED = "EXISTS (SELECT FROM timing)"
FINISHED = "SELECT jobs, seconds FROM timing"

ADD_JOBS = """SELECT count(*) FROM graphile_worker.add_jobs(ARRAY(
    SELECT json_populate_record(NULL::graphile_worker.job_spec,
        json_build_object('identifier', 'nothing', 'payload', json_build_object('n', n)))
    FROM generate_series(1, %s) AS n))"""

# Its worker logs each job unless this is set.
QUIET = {"NO_LOG_SUCCESS": "1"}


def fill(url, count):
    if not (FOLDER / "node_modules").exists():
        install = ["npm", "install", "--no-package-lock", "--ignore-scripts", "--loglevel=error"]
        subprocess.run(install, cwd=FOLDER, check=True)
    environment = os.environ | {"ANDON_DATABASE_URL": url}
    subprocess.run(["node", FOLDER / "worker.js"], env=environment, check=True)
    harness.sql(url, "CREATE TABLE timing (jobs integer, seconds float8)")
    harness.sql(url, ADD_JOBS, count)


def worker(url):
    [(count,)] = harness.sql(url, "SELECT count(*) FROM graphile_worker.jobs")
    return harness.running(url, FOLDER / "worker.js", count, program="node", env=QUIET)
