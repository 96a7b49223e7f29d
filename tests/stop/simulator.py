"""A seeded world of executors, operators and faults around the real protocol code.

The gate, the lease holder, permits, the freeze policy, `commands.follow`, the observer and its
timer are Andon's own. The database is a model, and the network, the clocks and the work are made
up here. Each rule is judged on true time, which none of the actors can read.
"""

import argparse
import heapq
import itertools
import json
import math
import random
from collections import Counter, deque
from unittest import mock

import msgspec

from andon.db.ops import Pause
from andon.errors import AndonError, Stopped, Unreachable
from andon.process.freeze_policy import FreezePolicy
from andon.stop import commands
from andon.stop.gate import DEADLINE, Grant, LeasedGate
from andon.stop.lease import ExecutorReport, Identity, LeaseHolder, StopProgress, Work
from andon.stop.permit import Permit
from tests.stop.simulator_database import Database

SECONDS = 60
SCOPES = ("a", "b", "c", "d")
LEASES = (1.0, 2.0, 5.0, 10.0)
# Any two clocks then differ in rate by just under the 1% that Andon allows for.
RATES = (0.9951, 1.0, 1.0049)
PATIENCE = 4.0


class Violation(AssertionError):
    pass


class Actor:
    """A process: a clock, a link to the database, and one operation at a time."""

    def __init__(self, world):
        self.world, self.random = world, world.random
        self.rate, self.offset = self.random.choice(RATES), self.random.uniform(0, 1e5)
        self.alive, self.reliable = True, False
        self.paused_until = self.deaf_until = self.mute_until = self.slow_until = 0.0

    def clock(self):
        return self.offset + self.rate * self.world.now

    def after(self, delay, function, *arguments):
        self.world.after(delay, self._wake, function, arguments)

    def _wake(self, function, arguments):
        if self.world.now < self.paused_until:
            self.after(self.paused_until - self.world.now, function, *arguments)
        elif self.alive:
            self.world.running = self
            function(*arguments)

    def latency(self):
        slow = self.world.now < self.slow_until
        return self.random.uniform(0, 1.9) if slow else self.random.uniform(0.0001, 0.004)

    def drive(self, op, then, reply=None):
        """Step an operation. `then` is given its result, or None if it failed."""
        try:
            step = op.throw(reply) if isinstance(reply, Exception) else op.send(reply)
        except StopIteration as end:
            return then(end.value)
        except AndonError:
            return then(None)
        if isinstance(step, Pause):
            return self.after(step.seconds, self.drive, op, then)
        waiting = [True]

        def finish(reply):
            if waiting:
                waiting.clear()
                self.drive(op, then, reply)

        self.after(PATIENCE, finish, Unreachable("no answer"))
        return self._send(step, finish)

    def _send(self, query, finish):
        world, sent_at, incarnation = self.world, self.clock(), self.world.database.incarnation

        def answer(value):
            if not isinstance(value, Exception):
                if not isinstance(value, bool):
                    self.overhear(value := json.dumps(value), query, sent_at)
                value = [[value]]
            if world.now >= self.deaf_until:
                self.after(self.latency(), finish, value)

        if world.now >= self.mute_until:
            world.after(self.latency(), world.serve, incarnation, query, answer)
        if not self.reliable and self.random.random() < 0.02:
            world.counts["duplicated requests"] += 1
            world.after(self.random.uniform(0, 6), world.serve, incarnation, query, lambda _: None)

    def overhear(self, reply, query, sent_at):
        pass


class Machine:
    """Its state file, and what its executors have acknowledged, both of which outlast them."""

    def __init__(self):
        self.memory, self.acknowledged, self.highest = None, {}, -1

    def holds(self, installation, epoch, head):
        return bool(self.memory) and (self.memory.epoch, self.memory.head) == (epoch, head)

    def load(self, installation):
        return self.memory

    def save(self, installation, memory):
        if not self.memory or memory.epoch > self.memory.epoch:
            self.memory = memory


class Executor(Actor):
    def __init__(self, world, machine):
        super().__init__(world)
        self.machine, self.id = machine, f"executor{next(world.serials)}"
        self.gate = LeasedGate(self.random.choice(world.leases), self.clock)
        identity = Identity(self.id, self.id, "guard", "", 0, [], self.gate.lease)
        self.holder = LeaseHolder(identity, self.gate, self, machine)
        self.floor, self.acknowledged = machine.highest, dict(machine.acknowledged)
        self.renewed_at, self.epoch = -math.inf, -1
        # What a worker would have done to its work, which itself checks nothing.
        self.freeze_policy, self.killed, self.renewing = FreezePolicy(self.gate.lease), set(), False
        self.busy = False
        self.work = {}  # Each running permit, and when it began.
        self.replies = deque(maxlen=30)
        world.executors[self.id] = self
        self.after(0, self.keep)
        self.after(0, self.tick)

    def keep(self):
        self.begin(self.holder.renew)
        self.after(min(1.0, self.gate.lease / 5), self.keep)

    def begin(self, operation, *arguments):
        if not self.busy:
            self.busy, self.renewing = True, operation == self.holder.renew
            then = self.holder.report if operation == self.holder.hear else self.holder.renew
            self.drive(operation(*arguments), lambda more_to_say: self.ended(more_to_say, then))

    def ended(self, more_to_say, then):
        self.busy = False
        if more_to_say:
            self.begin(then)

    def overhear(self, reply, query, sent_at):
        if "renew" in query.sql:
            self.replies.append((reply, sent_at))

    def replay(self):
        """An old reply arrives, for the first time or again."""
        if self.replies:
            reply, sent_at = self.random.choice(self.replies)
            self.begin(self.holder._receive, msgspec.json.decode(reply, type=Grant), sent_at)

    def granted(self, news):
        if (epoch := self.gate.view().epoch) < self.epoch:
            raise Violation(f"rule 4: {self.id} went from epoch {self.epoch} to {epoch}")
        self.epoch = epoch
        if self.clock() >= self.freeze_policy.freeze_at:
            self.killed = {permit for permit in self.work if permit.revoked}
        if news and self.world.loses_acknowledgements and self.random.random() < 0.5:
            self.world.misfortune(self)
        if self.renewing:
            self.freeze_policy.granted(self.gate.page[DEADLINE], bool(news))
        self.after(0, self.attempt)
        # The last instant of a grant is where a lease that is slightly too long shows.
        if (left := (self.gate.page[DEADLINE] - self.clock()) / self.rate) > 0:
            self.after(left - 1e-6, self.attempt)

    def unfrozen_work(self):
        return set(self.work) - self.killed if self.clock() < self.freeze_policy.deadline else ()

    def condition(self, stops):
        hit = {scope for permit in self.work if permit.revoked for scope in permit.scopes}
        work = [Work(0, "work")]
        return ExecutorReport(
            "working", [StopProgress(s.epoch, work) for s in stops if s.scope in hit]
        )

    def tick(self):
        self.attempt()
        self.after(self.random.uniform(0, 0.1), self.tick)

    def attempt(self):
        """New work tries to begin, and all running work tries its next action."""
        chance, scopes = self.random.random, self.random.choice(self.world.kinds_of_work)
        permit = Permit(self.gate, scopes, scopes, self.gate.view().epoch)
        if self.starts(permit, self.world.now) and len(self.work) < 6:
            self.work[permit] = self.world.now
        for permit, began in list(self.work.items()):
            self.starts(permit, began)
            if chance() < self.world.haste:  # Stopped or not, it ends only when it pleases.
                del self.work[permit]

    def starts(self, permit, began):
        world = self.world
        world.attempts += 1
        try:
            permit.check()
        except Stopped:
            return False
        world.starts += 1
        if world.now - self.renewed_at > self.gate.lease:
            raise Violation(f"rule 2: {self.id} acted on a grant older than its lease")
        if self.epoch < self.floor:
            raise Violation(f"rule 3: {self.id} restarted at {self.epoch}, below {self.floor}")
        for binding in (self.acknowledged, world.sealed):
            for id, scope in binding.items():
                if scope in permit.scopes and began < world.lifted_at.get(id, math.inf):
                    how = "sealed" if binding is world.sealed else "acknowledged"
                    raise Violation(f"rule 1: {self.id} acted after stop {id} was {how}")
        return True


class Operator(Actor):
    """Follows one receipt."""

    def __init__(self, world, stop):
        super().__init__(world)
        self.stop, self.state = dict(stop), "recorded"
        self.reliable = self.random.random() < 0.6
        self.incarnation = world.database.incarnation
        if self.reliable:
            self.after(max(world.leases) + 1, self.check_sealed)
        else:
            world.misfortune(self)
        follow = commands.follow("", stop["epoch"], 15, None, self.saw)
        self.after(0, self.drive, follow, lambda _: None)

    def check_sealed(self):
        if self.state == "recorded" and self.incarnation == self.world.database.incarnation:
            raise Violation(f"rule 5: stop {self.stop['id']} was not sealed in time")

    def saw(self, receipt):
        world, stop = self.world, self.stop
        if receipt.state != self.state:
            world.counts[f"{receipt.state} receipts"] += 1
        self.state = receipt.state
        stored = world.database.tables.stops.get(stop["epoch"], {})
        if receipt.state in ("recorded", "lifted") or stored.get("id") != stop["id"]:
            return
        world.sealed[stop["id"]] = stop["scope"]
        if stop["id"] in world.lifted_at:
            return
        expired = {each.name for each in receipt.executors if each.outcome == "expired"}
        for executor in world.executors.values():
            # One whose row a failover lost is unknown to a receipt that is sealed without it.
            known = executor.alive and executor.id not in world.forgotten
            if receipt.state == "quiet":
                claim, work = "quiet", executor.work
            else:
                claim, work = "frozen", executor.unfrozen_work() if executor.id in expired else ()
            if known and any(stop["scope"] in permit.scopes for permit in work):
                raise Violation(f"{claim}: {executor.id} still has work of stop {stop['id']}")


class World:
    def __init__(self, seed):
        # Worlds differ in temper, as some faults show only in a calm one and some in a storm.
        self.random = random.Random(seed)
        self.loses_acknowledgements = seed % 8 == 3
        self.now = self.wall_offset = 0.0
        self.attempts = self.starts = 0
        self.counts, self.serials, self.events = Counter(), itertools.count(), []
        self.leases = self.random.choices(LEASES, k=2)
        self.haste = self.random.choice([0.05, 0.015, 0.001])
        self.leniency = self.random.choice([0.15, 0.03])
        self.kinds_of_work = [frozenset({"all", *pair}) for pair in itertools.pairwise(SCOPES)]
        self.executors, self.sealed, self.lifted_at, self.forgotten = {}, {}, {}, set()
        self.database = Database(
            lambda: self.now + self.wall_offset, max(self.leases), self.acknowledged
        )
        self.dumps, self.running = [self.database.dump()], None
        # Never both: an executor whose row was lost is matched to the log by the wall clock.
        self.faults = [
            self.restart,
            *self.random.choice([[self.fail_over] * 3, [self.step_wall_clock]]),
        ]

    def after(self, delay, function, *arguments):
        heapq.heappush(self.events, (self.now + delay, next(self.serials), function, arguments))

    def every(self, mean, function):
        def repeat():
            function()
            self.every(mean, function)

        self.after(self.random.expovariate(1 / mean), repeat)

    def run(self):
        machines = [Machine() for _ in range(3)]
        for machine in (*machines, machines[0]):
            Executor(self, machine)
        self.every(5, self.stop)
        self.every(5, self.look_again)
        self.every(1, self.resume_some)
        self.every(self.random.choice([2, 10]), lambda: self.misfortune(self.anyone()))
        self.every(0.5, lambda: (executor := self.anyone()).after(0, executor.replay))
        self.every(12, self.restart_executor)
        self.every(3, lambda: self.dumps.append(self.database.dump()))
        self.every(self.random.choice([5, 15]), lambda: self.random.choice(self.faults)())
        with mock.patch.object(commands, "clock", lambda: self.running.clock()):
            while self.now < SECONDS:
                self.now, _, function, arguments = heapq.heappop(self.events)
                function(*arguments)
        return self.counts + Counter({"attempted starts": self.attempts, "starts": self.starts})

    def anyone(self):
        return self.random.choice([each for each in self.executors.values() if each.alive])

    def serve(self, incarnation, query, answer):
        database = self.database
        if incarnation != database.incarnation:
            return answer(Unreachable("the server restarted"))
        name = query.sql.partition("andon.")[2].partition("(")[0]
        try:
            if name != "renew":
                return answer(getattr(database, name)(*query.params))
            database.record_renewal(report := json.loads(query.params[0]))
        except AndonError as error:
            return answer(error)
        executor = self.executors[report["identity"]["id"]]
        executor.renewed_at = self.now
        # A renewal commits and then reads, and anything can happen between the two.
        read = query._replace(
            sql="andon.read_grant(", params=(executor.id, report["epoch"], report["head"])
        )
        return self.after(executor.latency() / 4, self.serve, incarnation, read, answer)

    def acknowledged(self, executor_id, stop):
        executor = self.executors[executor_id]
        executor.acknowledged[stop["id"]] = stop["scope"]
        executor.machine.acknowledged[stop["id"]] = stop["scope"]
        executor.machine.highest = max(executor.machine.highest, stop["epoch"])

    def announce(self):
        """Some executors miss it, some hear it late, and some hear it falsified."""
        true = self.database.announcement()
        for executor in self.executors.values():
            if executor.alive and self.random.random() < 0.7:
                heard, late = true, self.random.choice([0, 0, 0, self.random.uniform(0, 6)])
                if true["stop"] and self.random.random() < 0.1:
                    self.counts["falsified announcements"] += 1
                    heard = true | {"stop": true["stop"] | {"scope": "another"}}
                delay, hear = executor.latency() + late, executor.holder.hear
                executor.after(delay, executor.begin, hear, [json.dumps(heard)])

    def stop(self):
        self.counts["stops"] += 1
        stop = self.database.stop(self.random.choice([*SCOPES, *SCOPES, "all"]))
        self.announce()
        Operator(self, stop)

    def look_again(self):
        if stops := [stop for stop in self.database.tables.stops.values() if not stop["lifted"]]:
            Operator(self, stops[-1])

    def resume_some(self):
        for stop in self.database.tables.stops.values():
            if not stop["lifted"] and self.random.random() < self.leniency:
                self.database.resume(stop["epoch"])
                self.lifted_at.setdefault(stop["id"], self.now)
                self.announce()

    def misfortune(self, actor):
        kinds = [["paused"], ["deaf"], ["mute"], ["deaf", "mute"], ["slow"]]
        until = self.now + self.random.uniform(0, 2 * max(self.leases) + 2)
        for kind in self.random.choice(kinds):
            self.counts[f"{kind} spells"] += 1
            setattr(actor, f"{kind}_until", until)

    def restart_executor(self):
        self.counts["executor restarts"] += 1
        (executor := self.anyone()).alive = False
        if self.random.random() < 0.8:
            self.database.sign_off(executor.id)
        Executor(self, executor.machine)

    def restart(self):
        self.counts["database restarts"] += 1
        self.database.restart()

    def step_wall_clock(self):
        self.counts["clock steps"] += 1
        self.wall_offset += self.random.uniform(-3600, 3600)

    def fail_over(self):
        self.counts["failovers"] += 1
        del self.dumps[max(len(self.dumps) - self.random.randrange(4), 1) :]
        self.database.restart(self.dumps[-1])
        tables = self.database.tables
        # A stop that was lost binds only those who acknowledged it, until it is sealed again.
        kept = {stop["id"] for stop in tables.stops.values() if "sealed_at" in stop["stages"]}
        self.sealed = {id: scope for id, scope in self.sealed.items() if id in kept}
        for executor in self.executors.values():
            executor.replies.clear()
            if executor.id not in tables.executors:
                self.forgotten.add(executor.id)


def simulate(seed):
    """What happened in one world, in counts. Raises `Violation` if a rule was broken."""
    try:
        return World(seed).run()
    except Violation as violation:
        raise Violation(f"{violation} (seed {seed})") from None


def main():
    parser = argparse.ArgumentParser(prog="scripts/simulate", description=__doc__)
    parser.add_argument("--starts", type=int, default=10_000_000, help="how many to attempt")
    parser.add_argument("--seed", type=int, default=0, help="the first of consecutive seeds")
    options, counts = parser.parse_args(), Counter()
    for seed in itertools.count(options.seed):
        counts += simulate(seed)
        if counts["attempted starts"] >= options.starts:
            break
    for name, count in counts.most_common():
        print(f"{count:>12,}  {name}")
    print(f"No rule was broken, with seeds {options.seed} to {seed}.")


if __name__ == "__main__":
    main()
