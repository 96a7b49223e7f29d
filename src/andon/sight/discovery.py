"""Which tables are queues, for an audit that was given no table's name."""

import re
from collections.abc import Collection

from andon.db.ops import Op, Query
from andon.sight import presets
from andon.sight.claim import RUNNING, WAITING
from andon.sight.known_queues import PRESETS
from andon.sight.sql import plpgsql
from andon.sight.sql.catalog import Relation, Trigger
from andon.sight.sql.syntax import joined, strings, text, tokens
from andon.sight.sql.transaction import sql

QUEUE_NAME = re.compile(r"(^|_)(jobs|queue|outbox)(_?\d+)?$")
# A table with such a name may as well define queues, or hold their statistics.
LIKELY_NAME = re.compile(r"(^|_)(job|queues)$|^(queued?|outbox|q)_")
# Just as often, these are a person's to-do list or mail.
WEAK_NAME = re.compile(r"(^|_)(tasks?|inbox|messages?|deliver(y|ies)|work_items?)$")
LOG_NAME = re.compile(
    r"(^|_)(logs?|history|audits?|trail|archived?|ledger|journal|migrations?|attempts)$"
    r"|(^|_)(stats|statistics)$"
)
STATUS = re.compile(r"(^|_)(status|state)$|^(processed|published|sent|done|finished)(_at)?$")
# Columns that only a claim has a use for.
CLAIM_MARK = re.compile(
    r"^(locked|claimed|leased?|reserved|picked)_(at|by|until|expires\w*)$|^(vt|read_ct)$"
    r"|^(run|execute|available|visible|process|retry)_(at|after)$|^start_after$"
    r"|^next_(attempt|retry|run)"
)
# A log of what workers did has these too.
WORKER_MARK = re.compile(
    r"^(worker|heartbeat)(_|$)|^(max_|num_)?(attempts?|retries)$|^(attempt|retry)_count$"
)

# Every queue in these is a known one.
KNOWN_SCHEMAS = {"andon", "pgmq", *(each.home for each in PRESETS)}
# The words of a trigger's condition that asks only which command fired it.
ABOUT_THE_COMMAND = {*"(),=", "<>", "!=", "tg_op", "in", "and", "or", "is", "not", "true"}


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name.strip('"')).lower()


def looks_like_a_queue(name: str, columns: Collection[str]) -> bool:
    name, columns = snake_case(name), [snake_case(each) for each in columns]
    if LOG_NAME.search(name):
        return False
    marks = sum(bool(CLAIM_MARK.search(each) or WORKER_MARK.search(each)) for each in columns)
    status = any(map(STATUS.search, columns))
    if WEAK_NAME.search(name):
        return bool(marks or (status and {"payload", "args"} & set(columns)))
    if LIKELY_NAME.search(name):
        return bool(status or marks)
    return bool(QUEUE_NAME.search(name) or (status and marks) or marks > 2)


def may_hold_jobs(relation: Relation) -> Op[bool]:
    """Nothing makes it a queue for sure, but something about it would suit one."""
    name, columns = snake_case(relation.bare_name), [snake_case(each) for each in relation.column]
    if not {"update", "delete"} & set(relation.granted) or relation.bare_schema in KNOWN_SCHEMAS:
        return False
    if (yield from is_a_log(relation)):
        return False
    if "queue" in name or any(CLAIM_MARK.search(c) or WORKER_MARK.search(c) for c in columns):
        return True
    for column, default, checks in (yield Query(sql("column_words"), [relation.oid])):
        listed = relation.column[column].labels if column in relation.column else None
        values = {each.lower() for each in listed or strings(tokens(checks))}
        first = {each.lower() for each in strings(tokens(default))}
        if values:
            # An invitation is pending too, but never running.
            if values & {*WAITING} and values & ({*RUNNING} - {"active"} | {"failed", "sent"}):
                return True
        elif first & {*WAITING} or (STATUS.search(snake_case(column)) and not first):
            return True
    return False


def has_a_logs_name(name: str) -> bool:
    return bool(LOG_NAME.search(snake_case(name.removesuffix('"'))))


def keeps_finished_jobs(relation: Relation) -> bool:
    """Unless it is a known queue, whose `due` leaves them out."""
    status = any(STATUS.search(snake_case(each)) for each in relation.column)
    return status and not presets.recognise(relation)


def is_a_log(relation: Relation) -> Op[bool]:
    """It has a log's name, or is made so that rows can be added and never changed."""
    if has_a_logs_name(relation.bare_name):
        return True
    if has_a_queues_name(relation):
        return False
    allowed = {each.command for each in relation.policies if each.applies and each.permissive}
    claimed = any(CLAIM_MARK.search(snake_case(each)) for each in relation.column)
    if relation.filtered and allowed - {"select"} == {"insert"} and not claimed:
        return True
    refused = {each.command for each in relation.rules if each.definition.endswith(" NOTHING;")}
    swallowed = set()
    for trigger in relation.triggers:
        for command in trigger.commands:
            if (yield from _always_stops(trigger, command, relation, by_error=True)):
                refused.add(command)
            elif (yield from _always_stops(trigger, command, relation, by_error=False)):
                swallowed.add(command)
    # A trigger that swallows only updates is more likely a queue's fault.
    return "update" in refused or (not claimed and {"update", "delete"} <= refused | swallowed)


def has_a_queues_name(relation: Relation) -> bool:
    return bool(QUEUE_NAME.search(snake_case(relation.bare_name)))


def _always_stops(
    trigger: Trigger, command: str, relation: Relation, *, by_error: bool
) -> Op[bool]:
    if trigger.language != "plpgsql" or " WHEN " in trigger.definition or trigger.columns:
        return False
    actions = plpgsql.actions(trigger.source, relation.column, ())
    cancels = [each for each in actions if each.kind == "return" and each.value == ("null",)]
    stops = [each for each in actions if each.kind == "raise"] if by_error else cancels
    if not stops or not (by_error or trigger.timing == "before"):
        return False
    when = joined("OR", [each.when for each in stops])
    if any(word[0] != "'" and word.lower() not in ABOUT_THE_COMMAND for word in when):
        return False
    words = tuple(f"'{command.upper()}'" if word == "tg_op" else word for word in when)
    [(always,)] = yield Query(f"SELECT {text(words)}")
    return bool(always)
