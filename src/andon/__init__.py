"""Andon: a job queue, a stop button and budgets for autonomous workers and AI agents."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from andon.errors import (
    AndonError,
    Blind,
    DatabaseError,
    GiveUp,
    JobFailed,
    LeaseExpired,
    LoginRefused,
    NoConnectionLeft,
    NotFound,
    NotPrimary,
    OverBudget,
    OverLimit,
    Retry,
    SetupError,
    Stopped,
    TimedOut,
    Unreachable,
    UsageError,
)

if TYPE_CHECKING:
    from andon.app import App
    from andon.observe.alerts import Alert, Alerts
    from andon.queue.current import CurrentJob, current_job
    from andon.queue.events import Event
    from andon.queue.job import Approval, Job, JobState
    from andon.queue.task import Task
    from andon.sight.lookout import Lookout
    from andon.sight.verdict import State, Verdict
    from andon.sight.watch import Watch
    from andon.status import Status
    from andon.stop.permit import Permit, current_permit
    from andon.stop.receipt import Outcome, Receipt, ReceiptState

# Imported on first use, so that each way in pays only for itself.
_MODULES = {
    "Alert": "observe.alerts",
    "Alerts": "observe.alerts",
    "App": "app",
    "Approval": "queue.job",
    "CurrentJob": "queue.current",
    "Event": "queue.events",
    "Job": "queue.job",
    "JobState": "queue.job",
    "Lookout": "sight.lookout",
    "Outcome": "stop.receipt",
    "Permit": "stop.permit",
    "Receipt": "stop.receipt",
    "ReceiptState": "stop.receipt",
    "State": "sight.verdict",
    "Status": "status",
    "Task": "queue.task",
    "Verdict": "sight.verdict",
    "Watch": "sight.watch",
    "current_job": "queue.current",
    "current_permit": "stop.permit",
}

__all__ = [
    "Alert",
    "Alerts",
    "AndonError",
    "App",
    "Approval",
    "Blind",
    "CurrentJob",
    "DatabaseError",
    "Event",
    "GiveUp",
    "Job",
    "JobFailed",
    "JobState",
    "LeaseExpired",
    "LoginRefused",
    "Lookout",
    "NoConnectionLeft",
    "NotFound",
    "NotPrimary",
    "Outcome",
    "OverBudget",
    "OverLimit",
    "Permit",
    "Receipt",
    "ReceiptState",
    "Retry",
    "SetupError",
    "State",
    "Status",
    "Stopped",
    "Task",
    "TimedOut",
    "Unreachable",
    "UsageError",
    "Verdict",
    "Watch",
    "current_job",
    "current_permit",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'andon' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"andon.{_MODULES[name]}"), name)
        return value
