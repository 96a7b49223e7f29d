"""Jobs on four workers, among kills, database restarts and dropped connections."""

import contextlib
import itertools
import time
from collections import Counter, defaultdict
from random import Random

import psycopg

import andon
from tests.chaos import acts, jobs
from tests.chaos.world import ZONES, World
from tests.support import sql, until

WORKERS = 4
LIMIT = 3
TENANTS = 10
# Of each hundred.
MIX = {jobs.ordinary: 84, jobs.once: 8, jobs.stepped: 3, jobs.limited: 4, jobs.plain: 1}
BATCH = 500
OUTAGE = (andon.AndonError, psycopg.Error)
HISTORY = (
    "SELECT id, attempt, task, state, result, date_part('epoch', finished_at) FROM andon.history"
)


class QueueRun:
    def __init__(self, world):
        self.world = world
        self.enqueued = set()
        # What the database had called finished, just before each time that it went down.
        self.witnessed = {}

    def produce(self, random, count, seconds):
        started = time.monotonic()
        while len(self.enqueued) < count:
            for task, share in MIX.items():
                if task is jobs.limited:
                    task = task.using(scopes=[f"tenant:{random.randrange(TENANTS)}"])
                size = min(BATCH * share // 100, count - len(self.enqueued))
                with contextlib.suppress(*OUTAGE):
                    self.enqueued.update(job.id for job in task.enqueue_many([{}] * size))
            time.sleep(max(started + seconds * len(self.enqueued) / count - time.monotonic(), 0.05))

    def kill_a_worker(self, random):
        self.world.revive()
        if not self.world.calm.wait(random.uniform(1, 4)):
            worker = random.choice(self.world.executors)
            self.world.log("kill -9", worker.name)
            worker.kill()

    def drop_connections(self, random):
        if not self.world.calm.wait(random.uniform(0.5, 3)):
            link = random.choice(self.world.zones)
            self.world.log("drop")
            # So that there are replies on their way to be lost.
            link.delay(0.05)
            time.sleep(0.2)
            link.drop()
            link.delay(0)

    def restart_the_database(self, random, every):
        if not self.world.calm.wait(random.uniform(0.5, 1) * every):
            latest = sql(self.world.url, f"{HISTORY} ORDER BY id DESC LIMIT 3000")
            self.witnessed = {row[0]: row for row in latest} | self.witnessed
            self.world.restart_the_database(random.random(), crash=random.random() < 0.6)

    def is_drained(self):
        self.world.revive()
        time.sleep(0.2)
        return not sql(self.world.url, "SELECT FROM andon.jobs LIMIT 1")


def check(logged, enqueued, history, witnessed):
    """The violations, and counts. `history` and `witnessed` map ids to rows of HISTORY."""
    starts, finishes, stored, changes = defaultdict(list), set(), set(), defaultdict(list)
    found = []
    for act in sorted(logged, key=lambda act: act["at"]):
        job = act["job"]
        if act["kind"] == "start":
            starts[job].append((act["attempt"], act["at"]))
        elif act["kind"] == "stored":
            stored.add((job, act["name"]))
        elif act["kind"] == "step" and (job, act["name"]) in stored:
            found.append(f"a finished step was repeated: {act}")
        elif act["kind"] == "finish":
            finishes.add((job, act["attempt"]))
            if "tenant" in act:
                changes[act["tenant"]] += [(act["since"], 1), (act["at"], -1)]
    found += [f"a job was lost: {job}" for job in enqueued - history.keys()]
    for job, row in history.items():
        _, attempt, task, state, result, finished_at = row
        if task == "once" and len(starts[job]) > 1:
            found.append(f"a job with retries=0 was started twice: {row}, {starts[job]}")
        if len(dict(starts[job])) < len(starts[job]):
            found.append(f"one attempt was started twice: {row}, {starts[job]}")
        if state != "done":
            found += [] if task == "once" else [f"a job was given up: {row}"]
        elif (job, attempt) not in finishes or result != str(attempt):
            found.append(f"a job is done by an attempt that did not finish: {row}")
        elif witnessed.get(job, row) != row or starts[job][-1][1] > finished_at:
            found.append(f"a job was completed twice: {row}, {starts[job]}")
    peaks = {
        tenant: max(itertools.accumulate(change for _, change in sorted(each)))
        for tenant, each in changes.items()
    }
    found += [f"a limit was exceeded: {each}" for each in peaks.items() if each[1] > LIMIT]
    counts = Counter(f"jobs {row[3]}" for row in history.values())
    counts["jobs started more than once"] = sum(len(each) > 1 for each in starts.values())
    counts["steps"] = len(stored)
    counts[f"most at once under a limit of {LIMIT}"] = max(peaks.values(), default=0)
    return found, counts


def run(folder, seed, seconds, count):
    """Returns the violations, and counts of what was done."""
    with World(folder, lease=2) as world, jobs.app as app:
        app.database.point_at(world.url)
        app.limit("tenant:*", concurrency=LIMIT)
        options = ["--lease", world.lease, "--rescue-after", 1, "--concurrency", 200]
        for number in range(WORKERS):
            world.add(
                f"worker{number}",
                number % ZONES,
                lambda name: ["andon", "worker", "tests.chaos.jobs:app", "--name", name, *options],
            )
        until(lambda: len(app.status().executors) == WORKERS, 120)
        chaos = QueueRun(world)
        world.keep(chaos.kill_a_worker, Random(f"{seed} kills"))
        world.keep(chaos.drop_connections, Random(f"{seed} drops"))
        world.keep(chaos.restart_the_database, Random(f"{seed} restarts"), min(seconds / 2, 20))
        chaos.produce(Random(f"{seed} jobs"), count, seconds)
        world.settle()
        with contextlib.suppress(AssertionError):  # Those that are left count as lost.
            until(chaos.is_drained, 60 + count / 1000)
        history = {row[0]: row for row in sql(world.url, HISTORY)}
    violations, counts = check(acts.read(folder), chaos.enqueued, history, chaos.witnessed)
    return world.problems + violations, counts + Counter(jobs=len(chaos.enqueued)) + world.faults
