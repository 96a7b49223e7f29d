"""Whose code a frame, a thread or a callback is, told by the module that defines it."""

import functools
import sys
import threading
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

# Their threads only report on work. Each is started on first use, and then serves every job.
TELEMETRY = frozenset(
    {"ddtrace", "langfuse", "langsmith", "logfire", "opentelemetry", "sentry_sdk", "tqdm"}
)
# Their callbacks only wake tasks and look after connections.
PLUMBING = frozenset({"aiohttp", "andon", "anyio", "asyncio", "asyncpg", "pymongo"})
# What Andon's own code runs on top of.
BENEATH_ANDON = sys.stdlib_module_names | {"psycopg", "psycopg_binary"}


def module_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    # A method that is written in C names no module, but its object's class does.
    module = getattr(function, "__module__", None)
    return module or type(getattr(function, "__self__", None)).__module__.lstrip("_")


def package_of(module: str) -> str:
    return module.partition(".")[0]


def is_plumbing(callback: Any) -> bool:
    return package_of(module_of(callback)) in PLUMBING


def is_passive(protocol: Any) -> bool:
    """Whether an `asyncio` protocol does nothing but hand what arrives to the tasks that wait."""
    inner = getattr(protocol, "_app_protocol", protocol)  # Inside TLS.
    return package_of(type(inner).__module__) in PLUMBING


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def awaited_frames(coroutine: Any) -> list[FrameType]:
    """The frames of a suspended coroutine and of those that it awaits, innermost first."""
    frames = []
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append(frame)
        coroutine = coroutine.cr_await
    return frames[::-1]


def acting_module(frames: Iterable[FrameType], skipped: frozenset[str] = BENEATH_ANDON) -> str:
    """The innermost module that is in none of the `skipped` packages."""
    modules = (str(frame.f_globals.get("__name__")) for frame in frames)
    return next((module for module in modules if package_of(module) not in skipped), "")


def is_andons(module: str) -> bool:
    """Whether it does Andon's own work. The adapters and the runner do a job's work for it."""
    wraps_a_job = module.startswith(("andon.integrations.", "andon.worker.runner.threads"))
    return package_of(module) == "andon" and not wraps_a_job


def serves_every_job(thread: threading.Thread, starter: FrameType | None) -> bool:
    """Whether a thread is Andon's own, or a library's that does no job's work."""
    target = getattr(thread, "_target", None)
    if package_of(module_of(target) if target else type(thread).__module__) in TELEMETRY:
        return True
    # Telemetry libraries wrap `Thread.start`, and so stand between it and its real caller.
    return is_andons(acting_module(outwards(starter), TELEMETRY))
