"""What each well-known queue library does to its tables: one `Preset` for each layout."""

from typing import NamedTuple


class Companion(NamedTuple):
    """A companion is another table in the queue's schema that its workers cannot do without."""

    # `{jobs}` is the name of the jobs table.
    name: str
    commands: str
    # Commands that only some workers run, and that count if the role was granted them.
    optional: str = ""
    # It serves a feature that many never use, so it counts only once it has held rows.
    if_used: bool = False


class HoldBack(NamedTuple):
    """A condition under which the library makes a due job wait, such as a paused queue."""

    # The columns that it needs of the jobs table, and then the table it reads and columns of that.
    columns: str
    condition: str
    table: str = ""
    table_columns: str = ""


class Preset(NamedTuple):
    queue: str
    # A pattern for the table's full name.
    name: str
    # The columns that `due` and `claim` use.
    needs: str
    # The columns by which a renamed table is recognised.
    signature: str
    due: str
    claim: str
    writes: tuple[str, ...] = ("update",)
    # Commands on the jobs table beside those of claim and completion, as for a `Companion`.
    also: str = ""
    optional: str = ""
    companions: tuple[Companion, ...] = ()
    holds: tuple[HoldBack, ...] = ()
    # The schema in which its companions are known by their names alone, if not in any.
    home: str = ""


DELETES = ("update", "delete")
EVERYTHING = "select insert update delete"
# In the conditions of `holds`, `{job}` is the row and `{table}` the table that is read.
_OTHER = "EXISTS (SELECT FROM {table} andon_other WHERE %s)"
_SAME_LOCK = "{job}.lock IS NOT NULL AND " + _OTHER % "andon_other.lock = {job}.lock AND %s"
_AHEAD = (
    "andon_other.status = 'todo' AND "
    "({job}.priority, andon_other.id) < (andon_other.priority, {job}.id)"
)
_SAME_KEY = _OTHER % (
    "andon_other.name = {job}.name AND andon_other.policy = {job}.policy AND "
    "coalesce(andon_other.singleton_key, '') = coalesce({job}.singleton_key, '') AND %s"
)

PROCRASTINATE = Preset(
    queue="procrastinate",
    name=r"\.procrastinate_jobs$",
    needs="status scheduled_at",
    signature="queue_name task_name queueing_lock",
    due="status = 'todo' AND (scheduled_at IS NULL OR scheduled_at <= now())",
    claim="status = 'doing'",
    optional="insert delete",
    companions=(
        Companion("procrastinate_events", "insert"),
        Companion("procrastinate_workers", EVERYTHING),
        Companion("procrastinate_periodic_defers", "", EVERYTHING, if_used=True),
    ),
    holds=(
        HoldBack("lock", _SAME_LOCK % "andon_other.status = 'doing'"),
        HoldBack("lock priority id", _SAME_LOCK % _AHEAD),
    ),
)
PGQUEUER = Preset(
    queue="pgqueuer",
    name=r"pgqueuer$",
    needs="status execute_after",
    signature="queue_manager_id entrypoint",
    due="status = 'queued' AND execute_after <= now()",
    claim="status = 'picked'",
    writes=DELETES,
    optional="insert",
    companions=(
        Companion("{jobs}_log", "insert"),
        Companion("{jobs}_schedules", "", EVERYTHING, if_used=True),
    ),
)
OBAN = Preset(
    queue="Oban",
    name=r"\.oban_jobs$",
    needs="state scheduled_at attempt max_attempts",
    signature="queue worker attempted_by discarded_at",
    due="state IN ('available', 'scheduled', 'retryable') AND attempt < max_attempts "
    "AND scheduled_at <= (now() AT TIME ZONE 'UTC')",
    claim="state = 'executing'",
)
RIVER = Preset(
    queue="River",
    name=r"\.river_job$",
    needs="state scheduled_at",
    signature="kind finalized_at attempted_by",
    due="state = 'available' AND scheduled_at <= now()",
    claim="state = 'running'",
    optional="insert delete",
    companions=(
        Companion("river_queue", "select insert update"),
        # Only the leader makes scheduled and failed jobs available.
        Companion("river_leader", EVERYTHING),
    ),
    holds=(
        HoldBack(
            "queue",
            _OTHER % "andon_other.name = {job}.queue AND andon_other.paused_at IS NOT NULL",
            "river_queue",
            "name paused_at",
        ),
    ),
)
# Its indexes are partial, on this generated column.
GRAPHILE = Preset(
    queue="Graphile Worker",
    name=r"^graphile_worker\.\w*jobs$",
    needs="run_at attempts locked_at is_available",
    signature="locked_by revision flags",
    due="is_available AND run_at <= now()",
    claim="locked_at = now(), attempts = attempts + 1",
    writes=DELETES,
    optional="insert",
    companions=(
        *(Companion(f"{prefix}tasks", "select insert") for prefix in ("_private_", "")),
        *(
            Companion(f"{prefix}job_queues", "select update", "insert")
            for prefix in ("_private_", "")
        ),
        Companion("migrations", "select"),
        Companion("_private_known_crontabs", "", "select insert update", if_used=True),
    ),
    holds=tuple(
        HoldBack(
            ours,
            _OTHER % f"andon_other.{theirs} = {{job}}.{ours} AND andon_other.locked_at IS NOT NULL",
            table,
            f"{theirs} locked_at",
        )
        for ours, table, theirs in (
            ("job_queue_id", "_private_job_queues", "id"),
            ("job_queue_id", "job_queues", "id"),
            ("queue_name", "job_queues", "queue_name"),
        )
    ),
    home="graphile_worker",
)
PG_BOSS = Preset(
    queue="pg-boss",
    name=r"^pgboss\.job$",
    needs="state start_after",
    signature="singleton_key retry_limit",
    due="state IN ('created', 'retry') AND start_after <= now()",
    claim="state = 'active'",
    # It fails a job by deleting its row and inserting it again.
    also="delete insert",
    companions=(
        Companion("queue", "select", "insert update"),
        Companion("version", "select", "update"),
        Companion("job_dependency", "select", "insert delete", if_used=True),
        Companion("schedule", "", "select update", if_used=True),
    ),
    holds=(
        HoldBack(
            "name",
            _OTHER % "andon_other.name = {job}.name AND andon_other.paused_on IS NOT NULL",
            "queue",
            "name paused_on",
        ),
        HoldBack(
            "name policy singleton_key",
            "{job}.policy IN ('singleton', 'stately') AND "
            + _SAME_KEY % "andon_other.state = 'active'",
        ),
        HoldBack(
            "id name policy singleton_key",
            "{job}.policy = 'key_strict_fifo' AND "
            + _SAME_KEY
            % "andon_other.id <> {job}.id AND andon_other.state IN ('active', 'retry', 'failed')",
        ),
        # Its limit for a group is the worker's own, so any running job may be what fills it.
        HoldBack(
            "name group_id",
            "{job}.group_id IS NOT NULL AND "
            + _OTHER
            % "andon_other.name = {job}.name AND andon_other.group_id = {job}.group_id "
            "AND andon_other.state = 'active'",
        ),
        HoldBack("blocked", "{job}.blocked"),
    ),
    home="pgboss",
)
QUE = Preset(
    queue="Que",
    name=r"\.que_jobs$",
    needs="run_at error_count finished_at expired_at",
    signature="job_class last_error_backtrace",
    due="finished_at IS NULL AND expired_at IS NULL AND run_at <= now()",
    # It claims with an advisory lock. This is what it sets when a job fails.
    claim="error_count = error_count + 1, run_at = now() + interval '4 seconds'",
    writes=DELETES,
    companions=(Companion("que_lockers", "select insert delete"),),
    holds=(
        HoldBack(
            "id",
            "{job}.id IN (SELECT (classid::bigint << 32) + objid::bigint FROM pg_locks "
            "WHERE locktype = 'advisory' AND objsubid = 1 AND database = "
            "(SELECT oid FROM pg_database WHERE datname = current_database()))",
        ),
    ),
)
# It moves a job from one table of executions to the next, and locks a row before it deletes it.
SOLID_QUEUE = Preset(
    queue="Solid Queue",
    name=r"\.solid_queue_jobs$",
    needs="scheduled_at finished_at",
    signature="class_name active_job_id concurrency_key",
    due="finished_at IS NULL "
    "AND (scheduled_at IS NULL OR scheduled_at <= (now() AT TIME ZONE 'UTC'))",
    claim="finished_at = now()",
    companions=(
        Companion("solid_queue_ready_executions", "select lock delete", "insert"),
        Companion("solid_queue_claimed_executions", "select insert delete"),
        Companion("solid_queue_failed_executions", "select insert"),
        Companion("solid_queue_scheduled_executions", "", EVERYTHING),
        Companion("solid_queue_blocked_executions", "", EVERYTHING, if_used=True),
        Companion("solid_queue_semaphores", "", EVERYTHING, if_used=True),
        Companion("solid_queue_processes", EVERYTHING),
        Companion("solid_queue_pauses", "select"),
    ),
    holds=(
        HoldBack(
            "queue_name",
            _OTHER % "andon_other.queue_name = {job}.queue_name",
            "solid_queue_pauses",
            "queue_name",
        ),
        *(
            HoldBack(
                "id", _OTHER % "andon_other.job_id = {job}.id", f"solid_queue_{each}_executions"
            )
            for each in ("claimed", "failed", "blocked")
        ),
    ),
)
PRESETS = (
    QUE,
    SOLID_QUEUE,
    Preset(
        queue=SOLID_QUEUE.queue,
        name=r"\.solid_queue_ready_executions$",
        needs="job_id queue_name",
        signature="",
        due="true",
        claim="",
        writes=("delete",),
        also="update",
        companions=(Companion("solid_queue_jobs", "select update"), *SOLID_QUEUE.companions[1:]),
        holds=SOLID_QUEUE.holds[:1],
    ),
    PROCRASTINATE,
    PGQUEUER,
    OBAN,
    RIVER,
    GRAPHILE,
    GRAPHILE._replace(
        needs="run_at attempts max_attempts locked_at",
        due="locked_at IS NULL AND run_at <= now() AND attempts < max_attempts",
    ),
    # With this, its partial index serves the search.
    PG_BOSS._replace(needs="state start_after blocked", due=f"{PG_BOSS.due} AND NOT blocked"),
    PG_BOSS,
    Preset(
        queue="pg-boss",
        name=r"^pgboss\.job$",
        needs="state startafter",
        signature="singletonkey retrylimit",
        due="state IN ('created', 'retry') AND startafter <= now()",
        claim="state = 'active'",
    ),
    Preset(
        queue="pgmq",
        name=r"^pgmq\.q_",
        needs="read_ct vt",
        signature="msg_id enqueued_at message",
        # It goes by clock_timestamp(), which no old transaction freezes and no index serves.
        due="vt <= statement_timestamp()",
        claim="vt = statement_timestamp() + interval '30 seconds', read_ct = read_ct + 1",
        writes=DELETES,
    ),
)
