"""Jobs and their values, as text and as JSON."""

import json
import textwrap

import msgspec

from andon.cli import common
from andon.queue import words
from andon.queue.job import JobRecord, Step
from andon.queue.search import JobSummary


def print_exactly(value: object) -> None:
    """JSON that keeps what users' data can hold: lone surrogates, NaN and infinity."""
    print(json.dumps(msgspec.to_builtins(value), indent=2), flush=True)


def as_text(value: object, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent)


def jobs_table(summaries: list[JobSummary]) -> str:
    header = ("id", "task", "queue", "state", "attempts", "enqueued", "detail")
    rows = (
        (
            *(job.id, job.task, job.queue, job.state, job.attempts, words.moment(job.enqueued_at)),
            _clipped(job.waiting_for or job.error or job.preview),
        )
        for job in summaries
    )
    return common.table(header, rows)


def _clipped(text: str) -> str:
    return text if len(text) <= 60 else text[:59] + "…"


def describe(job: JobRecord, attempts: int) -> str:
    times = {
        "enqueued": job.enqueued_at,
        "due": job.run_at,
        "started": job.started_at,
        "finished": job.finished_at,
    }
    facts = {
        "task": job.task,
        "queue": job.queue,
        "scopes": ", ".join(job.scopes),
        "priority": job.priority,
        "attempts": attempts,
        "parent": job.parent,
        "unique key": job.unique_key,
        "waits for": job.waiting_for,
        "stop": job.stop,
        **{name: at and words.moment(at) for name, at in times.items()},
        "arguments": as_text(job.arguments),
        "progress": job.progress is not None and as_text(job.progress),
        "result": job.state == "done" and as_text(job.result),
        "error": job.error and textwrap.indent(job.error, " " * 14).lstrip(),
    }
    lines = [f"job {job.id}: {job.state}{', and being cancelled' * job.cancelling}"]
    lines += [f"  {name + ':':<11} {value}" for name, value in facts.items() if value]
    if job.steps:
        lines += ["", *_steps(job.steps)]
    if job.approvals:
        answers = {True: "approved", False: "denied", None: "none"}
        asked = ((a.name, answers[a.approved], a.who, a.reason, a.digest) for a in job.approvals)
        lines += ["", common.table(("approval", "answer", "by", "reason", "digest"), asked)]
    for number, each in enumerate(job.errors, 1):
        where = f" on {each.executor}" if each.executor else ""
        lines += ["", f"attempt {number}{where}, at {words.moment(each.at)}:"]
        lines += [textwrap.indent((each.traceback or each.error).rstrip(), "  ")]
    return "\n".join(lines)


def _steps(steps: list[Step]) -> list[str]:
    names = words.step_names([step.name for step in steps])
    rows = (
        (
            names[step.name],
            ("done" if step.finished else "waiting") + ", not reached" * step.skipped,
            words.moment(step.at),
            _clipped(as_text(step.result)) if step.finished else "",
        )
        for step in steps
    )
    lines = [common.table(("step", "state", "since", "result"), rows)]
    if any(step.skipped for step in steps):
        lines += ["A step that is not reached was stored earlier, and the latest attempt went by"]
        lines += ["without coming to it. The job's code has probably changed."]
    return lines
