"""Interrupts durable 30-call runs at seeded points, and checks them against the vendor's own bill.

    python -m tests.integrations.interruptions --seeds 1 2 3

Each framework has a job that streams and one that does not, all in one real worker.
"""

import argparse
import os
import random
import signal
import tempfile
from collections import Counter
from pathlib import Path

from andon.dev.embedded import Server
from andon.schema.migrate import migrate
from tests.integrations.agents import FRAMEWORKS, answer_in, follow_plan
from tests.support import FaultProxy, Worker, until
from tests.support.vendor import Vendor

SOURCE = """
import asyncio, os
import agents, langchain.agents, langchain_openai, pydantic_ai.models.openai
import andon
from tests.integrations.agents import FRAMEWORKS

app = andon.App()


def tool(name):
    async def function(input: str) -> str:
        job = andon.current_job()
        with open(os.environ["EFFECTS"], "a") as log:
            log.write(f"{job.id}\\t{os.getpid()}\\t{name} {input}\\n")
        await asyncio.sleep(0.03)
        return f"{name} {input}"

    function.__name__, function.__doc__ = name, "A tool."
    return function


@app.task(name="agent", scopes=["agent:aria"], retries=30, backoff=0.05)
async def agent(framework: str, streams: bool, plan: str) -> str:
    job, tools = andon.current_job(), [tool(name) for name in ("lookup", "email", "refund")]
    say = job.emit if streams else None
    run = FRAMEWORKS[framework](app, os.environ["VENDOR"], tools, say, approve=["refund"])
    return await run(f"{job.id}: {plan}")
"""
FAULTS = ("kill", "deploy", "stop", "stop a tool", "drop the vendor", "drop the database")
# Its jobs come back only when its lease has run out, which is too slow for every run of the tests.
SLOW_FAULTS = ("kill the worker",)
MODEL_CALLS, TOOL_CALLS = 13, 17


def make_plan(chance):
    turns = [["lookup", "email"]] * 5 + [["email"]] * 7
    turns = [list(turn) for turn in chance.sample(turns, len(turns))]
    for turn in chance.sample(turns, 2):
        turn[0] = "refund"
    return "; ".join(map(" ".join, turns))


class Trial:
    def __init__(self, folder, url, link, vendor):
        self.effects, self.path = folder / "effects", folder / "agent_jobs.py"
        self.path.write_text(SOURCE)
        self.effects.touch()
        self.url, self.link, self.vendor = url, link, vendor
        self.workers, self.jobs, self.approvals = [], [], Counter()
        self.app = self.start_worker().app

    def start_worker(self):
        root = Path(__file__).parents[2]
        env = {"PYTHONPATH": root, "VENDOR": self.vendor.url, "EFFECTS": self.effects}
        env |= {"no_proxy": "127.0.0.1"}
        options = ("--processes", 1, "--preload")
        url = self.link.url(self.url)
        self.workers.append(Worker(self.path, *options, url=url, client_url=self.url, env=env))
        return self.workers[-1]

    def close(self):
        for worker in self.workers:
            worker.close()

    def run(self, seed, faults):
        chance = random.Random(seed)
        self.vendor.bill.clear()
        task = self.workers[0].module.agent
        ways = [(name, streams) for name in FRAMEWORKS for streams in (False, True)]
        plans = {task.enqueue(*way, plan := make_plan(chance)): (way, plan) for way in ways}
        self.jobs = list(plans)
        points = sorted(chance.sample(range(4, len(ways) * (MODEL_CALLS - 2)), len(faults)))
        for point, fault in zip(points, chance.sample(faults, len(faults)), strict=True):
            self.wait(lambda point=point: len(self.vendor.bill) >= point)
            self.interrupt(fault, chance)
        self.wait(lambda: all(job.state == "done" for job in self.jobs))
        cuts = sum(fault not in ("deploy", "drop the database") for fault in faults)
        return sum((self.check(job, *plans[job], cuts) for job in self.jobs), Counter())

    def wait(self, condition):
        def step():
            for asked in self.app.approvals():
                self.app.approve(asked.job, digest=asked.digest)
                self.approvals[asked.job] += 1
            self.jobs = [self.app.job(job) for job in self.jobs]
            assert all(job.state != "failed" for job in self.jobs), explain()
            if stopped := [job for job in self.jobs if job.state == "stopped"]:
                self.app.retry(*stopped)
            return condition()

        def explain():
            states = [(job.state, job.errors[-1:]) for job in self.jobs]
            return f"{states}\n{self.workers[-1].output[-3000:]}"

        until(step, 100, explain)

    def interrupt(self, fault, chance):
        worker = self.workers[-1]
        if fault == "kill":

            def runners():
                pids = {int(line.split("\t")[1]) for line in self.effects.read_text().splitlines()}
                return pids & {process.pid for process in worker.descendants()}

            self.wait(lambda: runners() or all(job.state == "done" for job in self.jobs))
            for pid in runners():
                os.kill(pid, signal.SIGKILL)
        elif fault == "kill the worker":
            worker.wait_up().signal(signal.SIGKILL)
            self.start_worker()
        elif fault == "deploy":
            worker.wait_up().signal()
            self.start_worker()
            assert worker.wait(60) == 0
        elif fault.startswith("stop"):
            scope = "agent:aria" if fault == "stop" else "tool:email"
            self.app.resume(scope, self.app.stop(scope, timeout=10).epoch)
        elif fault == "drop the vendor":
            places = iter([chance.choice(["headers", "stream"])] * 2)
            self.vendor.drop = lambda asked: next(places, None)
        else:
            self.link.drop()

    def check(self, job, way, plan, cuts):
        bill = [each for each in self.vendor.bill if each.asked.prompts[0].startswith(f"{job.id}:")]
        turns = [len(charge.asked.results) for charge in bill]
        assert turns == sorted(turns), f"{way} went back: {turns}"
        # The reply that the run went on from is the last that was made for its turn.
        used = list({len(charge.asked.results): charge for charge in bill}.values())
        asked = [f"{name} {given['input']}" for c in used for _, name, given in c.answer.calls]
        assert (len(used), len(asked)) == (MODEL_CALLS, TOOL_CALLS)
        assert job.result(0) == used[-1].answer.text
        assert answer_in(job.result(0)) == ", ".join(asked), way
        lines = [line.split("\t") for line in self.effects.read_text().splitlines()]
        made = [what for id, _, what in lines if id == str(job.id)]
        turn_of = {
            f"{name} {given['input']}": turn
            for turn, charge in enumerate(used)
            for _, name, given in charge.answer.calls
        }
        assert set(made) == set(asked), way
        assert [turn_of[what] for what in made] == sorted(turn_of[what] for what in made), way
        # A refund that was cut short asks again.
        refunds = sum(what.startswith("refund") for what in made)
        assert refunds <= self.approvals[job.id] <= plan.count("refund") + cuts, way

        finished = [call for call in job.calls if call.state == "finished"]
        in_flight = Counter(call.kind for call in job.calls if call.state != "finished")
        assert len(finished) == MODEL_CALLS + TOOL_CALLS, (way, job.calls)
        assert len(bill) - MODEL_CALLS <= min(in_flight["model"], cuts + 1), way
        assert len(made) - TOOL_CALLS <= min(in_flight["tool"], 2 * cuts), way
        assert sum(call.usd or 0 for call in finished) == sum(charge.usd for charge in used), way
        if way[1]:
            text = ""
            for event in self.app.events(job):
                text = "" if event.reset else text + event.value
            assert text == job.result(0), way
        repeats = {"requests": len(bill) - MODEL_CALLS, "tools": len(made) - TOOL_CALLS}
        return Counter(runs=1, attempts=job.attempt) + Counter(
            {f"{kind} in flight that were made again": count for kind, count in repeats.items()}
        )


def trials(folder, url, link, seeds, faults=FAULTS):
    with Vendor(follow_plan) as vendor:
        trial = Trial(folder, url, link, vendor)
        try:
            for seed in seeds:
                yield seed, trial.run(seed, faults)
        finally:
            trial.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(1, 11))
    seeds = parser.parse_args().seeds
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Server() as server, FaultProxy(server.port) as link, tempfile.TemporaryDirectory() as at:
        migrate(server.url())
        for seed, counts in trials(Path(at), server.url(), link, seeds, FAULTS + SLOW_FAULTS):
            print(f"seed {seed}: {dict(counts)}", flush=True)


if __name__ == "__main__":
    main()
