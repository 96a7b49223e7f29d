"""The errors of a run that another attempt could not go on from correctly."""

from andon.errors import GiveUp, UsageError

NO_WAITS = (
    "a tool cannot wait or ask for approval in this run: the job would start again from the top, "
    "and repeat the agent's earlier calls. Give this agent an adapter with durable=True."
)
NO_APPROVALS = (
    "a tool in rerun cannot ask for an approval: it runs on every attempt, but one approval allows "
    "one call. Put the approval and what it allows in one job.step, or take the tool out of rerun."
)
OVERLAP = (
    "two durable agent runs overlap in the same step or tool call, so another attempt could give "
    "one the replies of the other. Put each in a step with its own name: "
    'await job.astep(f"answer {customer}", ...).'
)
CHANGED = (
    'an agent was asked something else than on an earlier attempt, which stored "{key}". It could '
    "get the replies of another run, or repeat its own tools. Work out prompts, and any list that "
    "they come from, in a step. To forget that run and all after it, retry the job with "
    '--from "{key}".'
)


class OverlapUsageError(UsageError, GiveUp):
    """It is not retried, as the two runs might then begin in the other order, and apart."""


class ChangedRunUsageError(UsageError, GiveUp):
    """It is not retried, as the next attempt would ask the same."""

    def __init__(self, key: str) -> None:
        super().__init__(CHANGED.format(key=key))


def is_replay_error(error: Exception) -> bool:
    """Such an error is for the programmer, and ends the run rather than go to the model."""
    return isinstance(error, OverlapUsageError | ChangedRunUsageError) or (
        isinstance(error, UsageError) and str(error) in (NO_WAITS, NO_APPROVALS)
    )
