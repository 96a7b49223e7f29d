"""The fixes and advice of the checks, the witness and Andon's own workers.

Names of roles are bare; all other names come quoted.
Every result can be run as it is. What no SQL can do is said in comments.
"""

import re
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from andon.sight.sql.syntax import literal, quoted, tokens

if TYPE_CHECKING:
    from andon.sight.sql.catalog import Function, Policy, Trigger

# Supabase's roles for every visitor and for every signed-in user.
SHARED_ROLES = ("anon", "authenticated")
SERVICE_ROLE = "service_role"
RESET_ROLE = "SET ROLE NONE;"
TERMINATE = (
    "SELECT pg_terminate_backend(pid, 5000) FROM pg_locks WHERE pid = %s AND virtualxid = %s;"
)
END_IT = "Have that transaction end. If it is forgotten, this rolls it back:"
GIVE_A_CANARY = "Or give a canary: a query that returns a row only if the claim can work."
USE_OWN_KEY = "Connect with the service key, or as a role of the worker's own."


def advice(words: str) -> str:
    return "\n".join(f"-- {line}" for line in words.splitlines())


def lines(*parts: str) -> str:
    return "\n".join(part for part in parts if part)


def without_repeats(fix: str, printed: set[str]) -> str:
    """Leave out what is in `printed`, and add the rest to it. A policy can be made only once."""
    kept, statement = [], ""
    for line in fix.split("\n"):
        statement += line
        words = tokens(statement)
        if words and words[-1] != ";":
            statement += "\n"
            continue
        key = statement.partition(" FOR ")[0] if words[:2] == ("CREATE", "POLICY") else statement
        if key not in printed:
            printed.add(key)
            kept.append(statement)
        statement = ""
    return lines(*kept, statement)


def for_role(role: str, *statements: str) -> str:
    """Statements that give a role more, unless every client shares that role."""
    return wrong_key(role) if role in SHARED_ROLES else lines(*statements)


def gives_access(fix: str) -> bool:
    return bool({"GRANT", "POLICY"} & {*tokens(fix)}) or lifts_a_guard(fix)


def lifts_a_guard(fix: str) -> bool:
    return bool({"TRIGGER", "RULE"} & {*tokens(fix)})


def grant_call(role: str, function: "Function", is_current: bool) -> str:
    kind = "PROCEDURE" if function.procedure else "FUNCTION"
    usage = grant(role, f"SCHEMA {function.schema}", ["usage"])
    return lines(
        "" if is_current and function.schema_usable else usage,
        ""
        if is_current and function.granted
        else grant(role, f"{kind} {function.name}", ["execute"]),
    )


def privileges(commands: Iterable[str], separator: str = ", ") -> str:
    """Each may have a column after it, in parentheses."""
    parts = (each.partition(" ") for each in commands)
    return separator.join(command.upper() + space + column for command, space, column in parts)


def grant(role: str, relation: str, commands: Iterable[str]) -> str:
    return f"GRANT {privileges(commands)} ON {relation} TO {quoted(role)};"


def allow(
    role: str, relation: str, commands: Iterable[str], rows: str, taken: Collection[str]
) -> str:
    """Permissive policies for this role alone. `taken` are the names of the existing ones."""
    statements = []
    for command in commands:
        stem = "andon_" + re.sub(r"[^a-z0-9]+", "_", role.lower())[:40] + "_" + command
        names = (stem + (f"_{number}" if number else "") for number in range(len(taken) + 1))
        name = next(name for name in names if name not in taken)
        rule = f"{'WITH CHECK' if command == 'insert' else 'USING'} ({rows})"
        if command == "lock":
            # FOR UPDATE needs an UPDATE policy, and this one lets no row be changed.
            command, rule = "update", f"{rule} WITH CHECK (false)"
        statements.append(
            f"CREATE POLICY {name} ON {relation} FOR {command.upper()} TO {quoted(role)} {rule};"
        )
    return lines(*statements)


def exempt(role: str, relation: str, policy: "Policy", rows: str) -> str:
    """Let one role past a restrictive policy, which no permissive policy can do."""
    who = f"CURRENT_USER = {literal(role)}" + ("" if rows == "true" else f" AND ({rows})")
    clauses = (("USING", policy.using), ("WITH CHECK", policy.check))
    changed = " ".join(f"{clause} ({who} OR {old})" for clause, old in clauses if old)
    return f"ALTER POLICY {policy.name} ON {relation} {changed};"


def set_in_poll(settings: Iterable[str], *, auditing: bool) -> str:
    hint = "\nIf the worker does, tell the audit with --set." if auditing else ""
    return f"Or set {', '.join(settings)} inside the transaction of each poll.{hint}"


def bypass(role: str) -> str:
    return advice(f"Or, for every table and if you may: ALTER ROLE {quoted(role)} BYPASSRLS;")


def wrong_key(role: str) -> str:
    return advice(
        f'Every client shares the role "{role}", so any fix for it would open the table to all.\n'
        + USE_OWN_KEY
    )


def skip_trigger(role: str, trigger: "Trigger") -> str:
    """The same trigger, which no longer fires for one role."""
    if role in SHARED_ROLES:
        return wrong_key(role)
    head, _, call = trigger.definition.partition(" EXECUTE FUNCTION ")
    head, _, when = head.removeprefix("CREATE ").partition(" WHEN ")
    condition = f"CURRENT_USER <> {literal(role)}" + (f" AND {when}" if when else "")
    return lines(
        advice(f"Correct function {trigger.function}, or have the trigger pass over this role:"),
        f"CREATE OR REPLACE {head} WHEN ({condition}) EXECUTE FUNCTION {call};",
    )


def end_transaction(pid: int, transaction: str) -> str:
    """It names the transaction too, so that it harms nobody if it is run too late."""
    return lines(advice(END_IT), TERMINATE % (pid, literal(transaction)))


def end_prepared(name: str) -> str:
    return lines(advice(END_IT), f"ROLLBACK PREPARED {literal(name)};")


def find_lock_holders(relation: str) -> str:
    """A query for the transactions that have locks on a table, each with the way to end it."""
    ending = TERMINATE % ("%s", "%L")
    return lines(
        advice("Have the transaction that holds the lock end. It is likely the oldest of these:"),
        f"SELECT DISTINCT xact_start, state, query, format({literal(ending)}, pid, "
        "virtualtransaction) AS to_end_it FROM pg_locks JOIN pg_stat_activity USING (pid) "
        f"WHERE relation = {literal(relation)}::regclass AND granted ORDER BY xact_start;",
    )
