"""Recognises a well-known queue's table by its name or, as most can be renamed, its columns."""

import dataclasses
import re

from andon.sight.context import WatchOptions
from andon.sight.known_queues import PRESETS, Companion, Preset
from andon.sight.sql.catalog import Relation

ARCHIVES = {"archived_at", "archived_on", "archivedon"}


def recognise(relation: Relation) -> Preset | None:
    columns = set(relation.column)
    if columns & ARCHIVES or not relation.is_table:
        return None
    for preset in PRESETS:
        by_columns = preset.signature and set(preset.signature.split()) <= columns
        matches = by_columns or re.search(preset.name, relation.name)
        if matches and set(preset.needs.split()) <= columns:
            return preset
    return None


def as_companion(relation: Relation) -> tuple[Preset, Companion] | None:
    for preset in () if recognise(relation) else PRESETS:
        for companion in preset.companions if preset.home in ("", relation.bare_schema) else ():
            if companion.name.format(jobs=preset.queue) == relation.bare_name and relation.is_table:
                return preset, companion
    return None


def table_behind(view: Relation) -> int | None:
    """Graphile Worker's view `jobs` is for people to read. Its workers use the table."""
    reads = (view.reads or {}).items() if view.bare_name == "jobs" else ()
    return next((oid for name, oid in reads if name.endswith("_private_jobs")), None)


def polls_partitions(preset: Preset, relation: Relation) -> bool:
    """pg-boss names the partition in its statements, except in version 10, which had expire_in."""
    return preset.queue == "pg-boss" and relation.kind == "p" and "expire_in" not in relation.column


def apply(options: WatchOptions, relation: Relation) -> WatchOptions:
    """Fill in what the user left out."""
    if not (preset := recognise(relation)):
        return options
    writes = preset.writes if options.writes is None else options.writes
    also = [*preset.also.split(), *(c for c in preset.optional.split() if c in relation.granted)]
    return dataclasses.replace(
        options,
        due=options.due or preset.due,
        claim=options.claim or preset.claim or None,
        writes=writes,
        also=tuple(each for each in also if writes and each not in writes),
    )
