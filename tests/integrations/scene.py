"""One script for every framework: a model that asks for tools and then answers."""

import asyncio
import threading
from concurrent.futures import Future

import andon
from tests.support import sql, until

AGENT = "agent:aria"
SECRET = "a private argument"


class Scene:
    """It notes each call that starts. `at[name]` says what happens during that call.

    The calls are "model 1", "model 2" and so on, and the tools' names.
    """

    def __init__(self, app, url):
        self.app = app
        self.url = url
        self.started = []
        self.ended = []
        self.at = {}
        # What the model asks for, turn by turn, before it answers.
        self.turns = [["lookup"], ["email"]]
        self.released = threading.Event()
        self.threads = []

    def _start(self, name):
        if name == "model":
            name = f"model {sum(each.startswith('model ') for each in self.started) + 1}"
        self.started.append(name)
        return name, self.at.get(name)

    def play(self, name):
        name, event = self._start(name)
        if event is HANG:
            assert self.released.wait(30)
        elif event:
            event()
        self.ended.append(name)
        return "done"

    async def aplay(self, name):
        name, event = self._start(name)
        if event is HANG:
            while not self.released.is_set():
                await asyncio.sleep(0.005)
        elif event:
            event()
        self.ended.append(name)
        return "done"

    def wanted(self, results):
        """The tools that the model asks for, once it has seen so many results."""
        for turn in self.turns:
            if results <= 0:
                return turn
            results -= len(turn)
        return []

    def stop(self, scope=AGENT):
        """It returns once this process has heard of the stop."""
        return self.app.stop(scope, timeout=0).epoch

    def stop_and_resume(self, scope=AGENT):
        self.app.resume(scope, self.stop(scope))

    def state(self, epoch, timeout=0.0):
        return self.app.receipt(epoch, timeout=timeout).state

    def until_quiet(self, epoch):
        assert self.state(epoch, 20) == "quiet"

    def assert_sealed(self, epoch):
        until(lambda: self.state(epoch) != "recorded")
        assert self.state(epoch, 0.1) == "sealed"

    def actions(self):
        listed = "SELECT action, outcome, ref FROM andon.calls WHERE action IS NOT NULL"
        return sql(self.url, f"{listed} ORDER BY started_at")

    def outcomes(self):
        return [(name, outcome) for name, outcome, _ in self.actions()]

    def background(self, function):
        future = Future()

        def run():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

        self.threads.append(threading.Thread(target=run, daemon=True))
        self.threads[-1].start()
        return future

    def until_started(self, name):
        until(lambda: name in self.started, message=lambda: f"{name} in {self.started}")

    def close(self):
        self.released.set()
        for thread in self.threads:
            thread.join(10)
        self.app.close()


# The call lasts until it is cancelled, or `released` is set.
HANG = object()


def stopped(future):
    error = future.exception(20)
    assert isinstance(error, andon.Stopped), error or future.result()
    return error
