"""The SDK's sessions in a guarded run."""

from typing import Any

from agents import OpenAIResponsesCompactionSession, is_openai_responses_compaction_aware_session

from andon.integrations.content import digest
from andon.integrations.http import guarded
from andon.integrations.openai_agents.whole_run import running
from andon.queue.current import CurrentJob


class _DurableSession:
    """Makes a step of each use of a session.

    Otherwise a replay would read its own messages as history, and then add them again.
    """

    def __init__(self, session: Any, job: CurrentJob) -> None:
        self.session_id = session.session_id
        self.session_settings = getattr(session, "session_settings", None)
        self._session = session
        self._job = job

    async def get_items(self, limit: int | None = None) -> Any:
        return await self._step("get_items", *([] if limit is None else [limit]))

    async def add_items(self, items: list[Any]) -> None:
        await self._step("add_items", items)

    async def pop_item(self) -> Any:
        return await self._step("pop_item")

    async def clear_session(self) -> None:
        await self._step("clear_session")

    async def _step(self, method: str, *arguments: object) -> Any:
        is_replayed, name = True, f"session {digest(self.session_id)}"

        async def use() -> Any:
            nonlocal is_replayed
            is_replayed = False
            return await getattr(self._session, method)(*arguments)

        # One that lives in memory has gone with the last attempt, so a replay must fill it again.
        is_lost = self._job.journal_of().agents
        if name not in is_lost:
            is_lost[name] = self._job.attempt > 1 and not await self._session.get_items(1)
        result = await self._job.astep(f"{name} {method}", use)
        if is_replayed and is_lost[name] and method in ("add_items", "pop_item", "clear_session"):
            await use()
        return result


class _DurableCompactingSession(_DurableSession):
    """The same, for a session that the SDK compacts."""

    async def run_compaction(self, args: object = None) -> None:
        await self._step("run_compaction", args)


def durable(session: Any, job: CurrentJob) -> Any:
    compacts = is_openai_responses_compaction_aware_session(session)
    return (_DurableCompactingSession if compacts else _DurableSession)(session, job)


def guard_compaction() -> None:
    """A compaction session asks its model through a client of its own, past every hook."""
    unguarded = vars(OpenAIResponsesCompactionSession)["client"].fget

    def client(session: OpenAIResponsesCompactionSession) -> Any:
        if not (whole := running.get()):
            return unguarded(session)
        adapter = whole.run.adapter
        return guarded(adapter.app, unguarded(session), wait=adapter.wait)

    OpenAIResponsesCompactionSession.client = property(client)  # type: ignore[method-assign,assignment]
