"""Stops and resumes, among every kind of fault."""

import contextlib
import itertools
import sys
import time
from collections import Counter
from random import Random

import psycopg

import andon
from andon.db.ops import Query
from tests.chaos import acts, agents, stop_checker
from tests.chaos.stop_checker import NEVER, Stop
from tests.chaos.world import ZONES, World
from tests.support import sql, until

AGENTS = [f"agent:{name}" for name in ("ada", "bo", "cy", "di")]
# No two operators share a scope, so none lifts a stop that another is relying on.
OPERATORS = (["all", "zone:0", "zone:1", "zone:2", AGENTS[0]], ["tool:email", *AGENTS[1:3]])
TO_BE_LOST = AGENTS[3]
COUNT = "SELECT count(*) FROM andon.executors"
OUTAGE = (andon.AndonError, psycopg.Error)

# A killed executor makes every receipt `presumed` for five minutes. Those pass at once.
FORGET = """UPDATE andon.executors SET renewed_at = renewed_at - interval '5 minutes'
            WHERE expired_at IS NOT NULL AND name = ANY (%s)"""


class StopRun:
    def __init__(self, world, seconds):
        self.world, self.seconds = world, seconds
        self.app = agents.app
        self.stops, self.enqueued = [], {}
        self._tokens = itertools.count()
        self._upheavals = itertools.cycle(["failover", "crash", "restore"])

    def populate(self, count):
        self.workers = max(count // 8, 3)
        for number in range(count):
            zone, agent = number % ZONES, AGENTS[number % len(AGENTS)]
            own = ["--scope", f"zone:{zone}", "--lease", self.world.lease]
            if number < self.workers:
                kind, rest = "worker", ["tests.chaos.agents:app", "--rescue-after", 2]
            elif number % 2:
                kind, rest = "guard", [agent]
            else:
                program = [sys.executable, "-S", "-m", "tests.chaos.program", agent, own[1]]
                kind, rest = "run", ["--wait", "--scope", agent, "--", *program]
            self.world.add(f"{kind}{number}", zone, _command(kind, own, rest))
            # All at once, they would starve the database that they are waiting for.
            self.wait_for_executors(number - 1)
        self.wait_for_executors(count)

    def wait_for_executors(self, count):
        until(lambda: self.app.database.pool.fetch(Query(COUNT))[0][0] >= count, 120)

    def stop_everything(self):
        """Before the faults, so that even the shortest run has a quiet receipt to check."""
        tasks = [agents.think, agents.toil] * self.workers
        jobs = [task.enqueue(next(self._tokens), 20, True) for task in tasks]
        until(lambda: jobs[-1].attempt, 60)
        time.sleep(5 * agents.PACE)
        with self.stopped("all"):
            time.sleep(3 * agents.PACE)
        self.lift(["all"])

    def produce(self, random):
        task = random.choice([agents.think, agents.think, agents.think, agents.toil])
        token, asked_at = next(self._tokens), time.time()
        with contextlib.suppress(*OUTAGE):
            task = task.using(scopes=[random.choice(AGENTS)])
            task.enqueue(token, random.randrange(1, 25), random.random() < 0.2)
            self.enqueued[token] = (asked_at, time.time())
        self.world.calm.wait(2.5 / self.workers)

    def operate(self, random, scopes):
        scope, lease = random.choice(scopes), self.world.lease
        with contextlib.suppress(*OUTAGE):
            killed = [name for each in self.world.executors for name in list(each.killed)]
            sql(self.world.url, FORGET, [killed])
            if random.random() < 0.2:
                self.stop_and_resume_unheard(scope)
            else:
                with self.stopped(scope):
                    self.world.calm.wait(random.uniform(0.1, 0.5) * lease)
            self.lift(scopes, requeue=random.random() < 0.7)
        self.world.calm.wait(random.uniform(0.5, 2) * lease)

    def stop_and_resume_unheard(self, scope):
        stop = Stop(scope, now := time.time(), resume_asked_at=now)
        [(resumed,)] = sql(self.world.url, "SELECT andon.resume(%s, andon.stop(%s))", [scope] * 2)
        stop.epoch, stop.recorded_at = resumed - 1, time.time()
        self.stops.append(stop)

    @contextlib.contextmanager
    def stopped(self, scope):
        stop = Stop(scope, time.time())

        def on_change(receipt):
            now = time.time()
            if not stop.epoch:
                stop.epoch, stop.recorded_at = receipt.epoch, now
                self.stops.append(stop)
            stop.states.setdefault(str(receipt.state), now)
            for each in receipt.executors:
                if each.acknowledged_at:
                    stop.acknowledged.setdefault(each.name, now)
                if each.stopped_at:
                    stop.stopped.setdefault(each.name, now)

        try:
            self.app.stop(scope, timeout=3 * self.world.lease, on_change=on_change)
            yield stop
        finally:
            stop.resume_asked_at = time.time()

    def in_force(self, scopes):
        return [stop for stop in self.app.status().stops if stop.scope in scopes]

    def lift(self, scopes, requeue=True):
        """A restore can bring back a stop that was lifted, and a recovery gives it a new epoch."""
        for stop in self.in_force(scopes):
            self.app.resume(stop.scope, stop.epoch, requeue=requeue)

    def upset_the_database(self, random):
        world = self.world
        if not world.calm.wait(random.uniform(0.5, 1) * min(self.seconds / 10, 60)):
            self.upset(next(self._upheavals), random)

    def upset(self, upheaval, random):
        world = self.world
        if upheaval == "crash":
            world.restart_the_database(random.uniform(0, 1.5) * world.lease)
            return
        with contextlib.ExitStack() as held:
            with getattr(world, upheaval)():
                stop = held.enter_context(self.stopped(TO_BE_LOST))
            if stop.acknowledged:
                until(lambda: _tried(self.in_force, [TO_BE_LOST]), 90, "a lost stop stays lost")
                world.faults["lost stops recovered"] += 1
            world.calm.wait(world.lease / 2)
        self.lift([TO_BE_LOST])

    def finish(self):
        """With no more faults, every job must get done and every executor act again."""

        def drained():
            self.world.revive()
            self.lift([TO_BE_LOST, *OPERATORS[0], *OPERATORS[1]])
            self.app.retry(*[job.id for job in self.app.jobs(state="stopped", limit=None)])
            time.sleep(0.3)
            left[:] = sql(self.world.url, "SELECT * FROM andon._all_jobs WHERE state <> 'done'")
            states = {each.name: each.state for each in self.app.status().executors}
            names = [each.name for each in self.world.executors]
            unwell[:] = [name for name in names if states.get(name) not in ("working", "idle")]
            return not (left or unwell)

        left, unwell = [], []
        try:
            until(lambda: _tried(drained), 90)
        except AssertionError:
            self.world.problems.append(f"never recovered: {unwell}; never done: {left[:5]}")

    def lost_jobs(self, finished):
        done = sql(self.world.url, "SELECT arguments::json -> 'token' FROM andon.history")
        done = {token for (token,) in done} & finished
        return [
            f"job with token {token} was lost"
            for token, times in self.enqueued.items()
            if token not in done and stop_checker.lost_at(self.world.rewinds, *times) == NEVER
        ]


def _tried(function, *arguments):
    with contextlib.suppress(*OUTAGE):
        return function(*arguments)


def _command(kind, own, rest):
    if kind == "guard":
        return lambda _: ["python", "-m", "tests.chaos.agents", *rest]
    return lambda name: ["andon", kind, "--name", name, *own, *rest]


def run(folder, seed, seconds, executors, lease):
    """Returns the violations, and counts of what was done. Every fault happens at least once."""
    with World(folder, lease) as world, agents.app as app:
        app.database.point_at(world.url)
        sql(world.url, "CREATE TABLE payments (at timestamptz DEFAULT now())")
        chaos = StopRun(world, seconds)
        chaos.populate(executors)
        chaos.stop_everything()
        world.keep(chaos.produce, Random(f"{seed} jobs"))
        world.keep(world.disturb_a_zone, Random(f"{seed} zones"))
        world.keep(world.disturb_an_executor, Random(f"{seed} executors"))
        world.keep(chaos.upset_the_database, Random(f"{seed} database"))
        for scopes in OPERATORS:
            world.keep(chaos.operate, Random(f"{seed} {scopes}"), scopes)
        time.sleep(seconds)
        until(lambda: world.faults["restore"] or world.problems, 300)
        world.settle()
        chaos.finish()
        logged = list(acts.read(folder))
        violations, counts = stop_checker.check(logged, chaos.stops, world.rewinds, lease)
        violations += chaos.lost_jobs({act["token"] for act in logged if act["kind"] == "finish"})
    (folder / "stops.log").write_text("".join(f"{stop}\n" for stop in chaos.stops))
    counts += Counter(f"receipts {state}" for stop in chaos.stops for state in stop.states)
    counts += Counter({"stops": len(chaos.stops), "jobs": len(chaos.enqueued)}) + world.faults
    return world.problems + violations, counts
