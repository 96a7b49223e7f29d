"""A real `andon worker`, on an app module of the test's."""

import importlib.util
import json
import sys
from functools import cached_property

from tests.support.database import unique
from tests.support.processes import Process
from tests.support.waiting import until

STATES = ("idle", "working", "stopped")


class Worker(Process):
    """`andon worker PATH --json OPTIONS...`. The module's `andon.App()` needs no URL.

    `.module` is the same file imported into the test, so `.module.some_task.enqueue()` and
    `.app.stop(...)` work. They connect to `client_url`, which a cut of the worker's link spares.
    """

    def __init__(self, path, *options, url, client_url=None, env=None):
        self.path = path
        self._client_url = client_url or url
        env = {"ANDON_DATABASE_URL": url, **(env or {})}
        super().__init__("andon", "worker", path, "--json", *options, env=env)

    @cached_property
    def module(self):
        spec = importlib.util.spec_from_file_location(unique(self.path.stem), self.path)
        # Listed, so that its type hints can be resolved.
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        module.app.database.point_at(self._client_url)
        return module

    @property
    def app(self):
        return self.module.app

    def events(self, *names, **fields):
        """The log so far, as dicts: those with any of these event names and all of these fields."""
        lines = self.output.split("\n")[:-1]
        entries = [json.loads(line) for line in lines if line.startswith('{"time"')]
        return [
            entry
            for entry in entries
            if (not names or entry["event"] in names) and fields.items() <= entry.items()
        ]

    def wait_event(self, *names, count=1, timeout=20, **fields):
        """Wait for the `count`th such event, and return it."""
        __tracebackhide__ = True

        def found():
            ended = not self._reader.is_alive()
            events = self.events(*names, **fields)[count - 1 :]
            assert events or not ended, f"ended without logging {names}:\n{self.output}"
            return events

        return until(found, timeout, lambda: f"waiting for {names} {fields} in:\n{self.output}")[0]

    def wait_up(self):
        """Until it has its grant and has looked at the queue."""
        self.wait_event(*STATES, timeout=60)
        return self

    def close(self):
        super().close()
        if module := vars(self).pop("module", None):
            module.app.close()
            del sys.modules[module.__name__]
