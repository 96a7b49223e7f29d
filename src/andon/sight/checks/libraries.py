"""What the workers of a well-known queue need beside its jobs table."""

import dataclasses

from andon.db.ops import Op
from andon.sight import access_path, presets
from andon.sight.checks import access, other_tables
from andon.sight.checks.other_tables import TableNeed
from andon.sight.claim import Claim
from andon.sight.context import CheckContext, CheckHistory, OtherWrite
from andon.sight.known_queues import Companion, Preset
from andon.sight.result import PASSED, CheckResult, Dependencies, merged
from andon.sight.sql import catalog
from andon.sight.sql.catalog import NamedTable
from andon.sight.sql.transaction import sql


def _tables(context: CheckContext, preset: Preset) -> Op[dict[str, NamedTable]]:
    """The companions that this version of the library has, by their names in the preset."""
    relation = context.relation
    names = {each.name: each.name.format(jobs=relation.bare_name) for each in preset.companions}
    # A table of the user's may have the name that an older version of Graphile Worker gave one.
    if relation.bare_name.startswith("_private_"):
        names = {key: name for key, name in names.items() if f"_private_{key}" not in names}
    tables = yield from context.follower.tables(names.values())
    found = {
        key: table
        for key, name in names.items()
        for table in tables[name]
        if table.bare_schema == relation.bare_schema
    }
    # One query for all, of which the checks then take their parts.
    yield from context.privileges([each.oid for each in found.values()], relation.bare_role)
    return found


def check(context: CheckContext, claim: Claim) -> Op[CheckResult]:
    preset = presets.recognise(context.relation)
    if not (preset and context.writes):
        return PASSED
    results = []
    if presets.polls_partitions(preset, context.relation):
        results.append((yield from _partitions(context, preset, claim)))
    if "insert" in context.options.also:
        insert = OtherWrite(context.relation.oid, "insert", frozenset(), context.caller)
        context.other_writes.append(insert)
    tables = yield from _tables(context, preset)
    for each in preset.companions:
        if each.name in tables:
            results.append((yield from companion(context, preset, each, tables[each.name].oid)))
    return merged(*results)


def companion(context: CheckContext, preset: Preset, table: Companion, oid: int) -> Op[CheckResult]:
    commands, optional = (frozenset(each.split()) for each in (table.commands, table.optional))
    need = TableNeed(oid, commands, context.caller, optional)
    result = yield from other_tables.check(context, [need], preset.queue)
    if result.verdict and table.if_used:
        [(pages,)] = yield from context.transaction.fetch(sql("pages"), [oid])
        if not pages:
            return CheckResult(None, Dependencies(values={f"pg_relation_size({oid})": "0"}))
    return result


def _partitions(context: CheckContext, preset: Preset, claim: Claim) -> Op[CheckResult]:
    """A statement that names a partition is bound by its privileges and policies alone."""
    parent = context.relation
    oids = [oid for oid in parent.family if oid != parent.oid]
    found = yield from context.privileges(oids, parent.bare_role)
    commands = frozenset(["select", *context.commands])
    plain = [TableNeed(oid, commands, context.caller) for oid in oids if not found[oid].filtered]
    results = [(yield from other_tables.check(context, plain, preset.queue))]
    filtered = [oid for oid in oids if found[oid].filtered]
    for relation in (yield from catalog.relations(filtered)) if filtered else ():
        history = context.history.partitions.setdefault(relation.oid, CheckHistory())
        inner = dataclasses.replace(context, relation=relation, history=history)
        layers = [access_path.start(relation)]
        verdict, dependencies = yield from access.check(inner, layers, claim, sees=True)
        if verdict:
            cause = f"{preset.queue} polls each partition by its own name, and {verdict.cause}"
            verdict = dataclasses.replace(verdict, table=parent.name, cause=cause)
        results.append(CheckResult(verdict, dependencies))
    return merged(*results)


def held_back(context: CheckContext) -> Op[str]:
    """The condition under which the library makes a due job wait, as far as this role can tell."""
    relation = context.relation
    if not (preset := presets.recognise(relation)):
        return ""
    tables = yield from _tables(context, preset)
    conditions = []
    for hold in preset.holds:
        name = relation.name
        if not all(
            (column := relation.column.get(each)) and column.readable
            for each in hold.columns.split()
        ):
            continue
        if hold.table:
            table = tables.get(hold.table)
            if not table or not set(hold.table_columns.split()) <= set(table.bare_columns):
                continue
            found = (yield from context.privileges([table.oid], relation.bare_role))[table.oid]
            if "select" not in found.granted:
                continue
            name = found.name
        conditions.append(hold.condition.format(job=relation.alias, table=name))
    return " OR ".join(f"({each})" for each in conditions)
