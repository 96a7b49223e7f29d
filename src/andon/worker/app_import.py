"""Importing the user's app in a worker's processes, and describing it to the supervisor."""

import contextlib
import hashlib
import sys
from collections.abc import Iterable
from typing import Any

import msgspec

from andon.db.login import current
from andon.errors import AndonError
from andon.queue.task import TaskSpec
from andon.worker.load import load_app
from andon.worker.messages import Load, Manifest


class CodeChanged(AndonError):
    """The tasks on disk are no longer those that the worker declared when it started."""


def import_app(order: Load) -> Any:
    app = load_app(order.reference)
    for task in app.tasks.values():
        task.signature.shape  # noqa: B018 (a hint that cannot be used is an error now)
    app.close()
    if order.url:
        app.database.take_option(order.url)
    if order.declared and order.declared != digest(task.spec for task in app.tasks.values()):
        raise CodeChanged(f"the tasks of {order.reference} have changed on disk")
    return app


def warm_up_integrations() -> None:
    """Call `warm_up` in each module of an integration that the app has imported.

    It loads what the first call would. Before a fork, that is done once for all runners, which
    share its memory.
    """
    for name, module in list(sys.modules.items()):
        if name.startswith("andon.integrations.") and hasattr(module, "warm_up"):
            with contextlib.suppress(Exception):  # The call that needs it will report it.
                module.warm_up()


def describe_app(app: Any) -> Manifest:
    return Manifest(
        url=current(app.database.url),
        url_rotates=callable(app.database.url),
        tasks=[task.spec for task in app.tasks.values()],
        queues=app.all_queues,
        scopes=app.scopes,
        name=app.name,
        lease=app.lease,
        has_alert_callback=app.on_alert is not None,
    )


def digest(tasks: Iterable[TaskSpec]) -> str:
    by_name = {task.name: task for task in tasks}
    return hashlib.sha256(msgspec.json.encode(by_name, order="deterministic")).hexdigest()
