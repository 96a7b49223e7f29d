"""Storing jobs. Every way to enqueue from Python or the command line ends here."""

import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any

import msgspec

from andon.db import ops
from andon.db.database import Database
from andon.db.functions import batched, explained
from andon.db.ops import Frequent, Op, Query, T
from andon.errors import UsageError
from andon.observe import traces
from andon.queue import chains, children, job_scopes
from andon.queue.options import EnqueueOptions
from andon.stop import scopes as scope_names
from andon.stop.permit import current

MAX_BATCH_BYTES = 512 * 1024 * 1024

# The usual enqueues have statements of their own, and do not pay for what they do not use.
USUAL = "$1::text, $2::text, $3::text, $4::text[], $5::integer"
ENQUEUE_PLAIN = "SELECT andon.enqueue_now($1::text, $2::text, $3::text, NULL, 0)"
ENQUEUE_NOW = f"SELECT andon.enqueue_now({USUAL})"
ENQUEUE_NOW_LINKED = f"SELECT andon.enqueue_now({USUAL}, $6::bigint, $7::text)"
ENQUEUE = (
    f"SELECT andon.enqueue_lines({USUAL}, $6::float8, $7::timestamptz, $8::text, $9::bigint, "
    "$10::text, $11::float8, $12::float8, $13::timestamptz, $14::text)"
)

# Up to this many characters of arguments, an enqueue's time is mostly its commit.
SMALL_ENQUEUE = 10_000

# The small enqueues that this process's threads and tasks are waiting for.
_under_way: set[int] = set()
os.register_at_fork(after_in_child=_under_way.clear)


def run(op: Op[T], database: Database, conn: object) -> T:
    """On the user's connection, if there is one."""
    if conn is None:
        return database.run(op)
    from andon.db.adapters import adapt

    return ops.run(op, adapt(conn).fetch)


async def arun(op: Op[T], database: Database, conn: object) -> T:
    await children.prepare()
    if conn is None:
        return await database.arun(op)
    from andon.db.adapters import aadapt

    return await ops.arun(op, (await aadapt(conn)).fetch)


def scopes_given_here(options: EnqueueOptions) -> frozenset[str]:
    """With those of the enclosing job, guard or `andon run`, whose stop must reach them."""
    scopes = options.scopes | scope_names.inherited()
    if not (permit := current.get()):
        return scopes
    # Or its children would carry on its work after a resume.
    if refusal := permit.refusal:
        raise refusal
    return scopes | permit.given


def enqueue(
    task: str,
    lines: str,
    options: EnqueueOptions,
    calls: Sequence[Mapping[str, object]] | None = None,
) -> Op[list[int]]:
    """Store jobs whose arguments are already checked, one line of JSON each."""
    if options.unique and "\n" in lines:
        raise UsageError("a unique key names one job, so it cannot be given to several.")
    if len(lines) > MAX_BATCH_BYTES:
        raise UsageError("one call can enqueue at most 512 MiB of arguments. Use several.")
    scopes = scopes_given_here(options)
    if (permit := current.get()) and permit.job:
        op = _store_from_job(permit.job, task, lines, options, scopes, calls)
    else:
        op = _store(task, lines, options, scopes)
    return _traced(op, task, options.queue) if traces.active() else op


def _store(task: str, lines: str, options: EnqueueOptions, scopes: frozenset[str]) -> Op[list[int]]:
    """A lone enqueue goes at once. Small ones that come meanwhile share a commit."""
    query = _statement(task, options, None, scopes, job_scopes.within_limit, lines)
    can_share = (
        options.conn is None
        and (options.unique, options.timeout, options.expires) == (None, None, None)
        and len(lines) <= SMALL_ENQUEUE
        and not (options.templates and "\n" in lines)
    )
    try:
        if can_share:
            _under_way.add(id(query))
        if can_share and len(_under_way) > 1:
            usual = (*query.params, None, 0)[:5]
            item = (*usual, options.delay, options.run_at, traces.traceparent())
            ids = yield from batched(str, "enqueue_together", item)
        else:
            [[ids]] = yield from explained(query)
    finally:
        _under_way.discard(id(query))
    return msgspec.json.decode(f"[{ids}]")  # type: ignore[no-any-return]


def _store_from_job(
    job: Any,
    task: str,
    lines: str,
    options: EnqueueOptions,
    scopes: frozenset[str],
    calls: Sequence[Mapping[str, object]] | None,
) -> Op[list[int]]:
    arrange = yield from chains.arrangement(job, task, lines, options)
    parent = None if options.detached else job.id
    statement = partial(_statement, task, options, parent, scopes, arrange)
    how = {"detached": options.detached, "borrowed": options.conn is not None}
    return (yield from children.enqueue(job, task, scopes, lines, calls, statement, **how))


def _traced(op: Op[T], task: str, queue: str) -> Op[T]:
    with traces.span(f"enqueue {task}", kind="producer", task=task, queue=queue):
        return (yield from op)


def _statement(
    task: str,
    options: EnqueueOptions,
    parent: int | None,
    scopes: frozenset[str],
    arrange: job_scopes.Arrange,
    lines: str,
) -> Query:
    common = each = None
    if options.templates:
        filled = [options.templates.fill(line) for line in lines.split("\n")]
        arranged = {own: arrange(scopes, own) for own in set(filled)}
        if len(arranged) == 1:
            [common] = arranged.values()
        else:
            each = "\n".join(["\t".join(arranged[own]) for own in filled])
    elif scopes:
        common = arrange(scopes, frozenset())
    usual = (task, lines, options.queue, common or None, options.priority)
    links, expires = (parent, traces.traceparent()), options.expires
    when = (options.delay, options.run_at, options.unique)
    if when == (None, None, None) and (options.timeout, expires, each) == (None, None, None):
        if links != (None, None):
            return Frequent(ENQUEUE_NOW_LINKED, usual + links)
        if common or options.priority:
            return Frequent(ENQUEUE_NOW, usual)
        return Frequent(ENQUEUE_PLAIN, usual[:3])
    expiry = (None, expires) if isinstance(expires, datetime) else (expires, None)
    return Frequent(ENQUEUE, (*usual, *when, *links, options.timeout, *expiry, each))
