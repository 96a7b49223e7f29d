"""The tables of well-known queues, told by their columns, since most can be renamed."""

import dataclasses
from typing import NamedTuple

from andon.sight.case import Brief
from andon.sight.catalog import Relation


class Preset(NamedTuple):
    queue: str
    columns: str
    due: str
    claim: str
    writes: tuple[str, ...] = ("update",)


DELETES = ("update", "delete")
PRESETS = (
    Preset(
        "procrastinate",
        "queue_name task_name queueing_lock status scheduled_at",
        "status = 'todo' AND (scheduled_at IS NULL OR scheduled_at <= now())",
        "status = 'doing'",
    ),
    Preset(
        "pgqueuer",
        "queue_manager_id entrypoint status execute_after",
        "status = 'queued' AND execute_after <= now()",
        "status = 'picked'",
        DELETES,
    ),
    Preset(
        "Oban",
        "state queue worker attempted_by discarded_at scheduled_at",
        "state IN ('available', 'scheduled', 'retryable') "
        "AND scheduled_at <= (now() AT TIME ZONE 'UTC')",
        "state = 'executing'",
    ),
    Preset(
        "Graphile Worker",
        "run_at attempts max_attempts locked_at locked_by revision flags",
        "locked_at IS NULL AND run_at <= now() AND attempts < max_attempts",
        "locked_at = now(), attempts = attempts + 1",
        DELETES,
    ),
    Preset(
        "pg-boss",
        "state singleton_key retry_limit start_after",
        "state IN ('created', 'retry') AND start_after <= now()",
        "state = 'active'",
    ),
    Preset(
        "pg-boss",
        "state singletonkey retrylimit startafter",
        "state IN ('created', 'retry') AND startafter <= now()",
        "state = 'active'",
    ),
    Preset(
        "pgmq",
        "msg_id read_ct enqueued_at vt message",
        "vt <= now()",
        "vt = now() + interval '30 seconds', read_ct = read_ct + 1",
        DELETES,
    ),
)
ARCHIVES = {"archived_at", "archived_on", "archivedon"}


def recognise(relation: Relation) -> Preset | None:
    columns = set(relation.column)
    if columns & ARCHIVES or not relation.is_table:
        return None
    return next((each for each in PRESETS if set(each.columns.split()) <= columns), None)


def apply(brief: Brief, relation: Relation) -> Brief:
    """Fill in what the user left out."""
    if not (preset := recognise(relation)):
        return brief
    return dataclasses.replace(
        brief,
        due=brief.due or preset.due,
        claim=brief.claim or preset.claim,
        writes=preset.writes if brief.writes is None else brief.writes,
    )
