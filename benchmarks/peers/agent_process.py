"""The agent in one process: on DBOS, or with nothing stored.

Its arguments are `dbos` or `bare`, and a number of runs. It prints a line after one run to warm up,
and then the answers of that many at once.
"""

import asyncio
import functools
import gc
import json
import os
import sys

from benchmarks.peers import agent

IS_FRAMEWORK = os.environ["AGENT"] == "framework"


def bare():
    async def emit(piece):
        pass

    if not IS_FRAMEWORK:
        ask = functools.partial(agent.stream_reply, agent.make_client(), emit)
        return lambda customer: agent.loop(customer, ask, agent.lookup)
    aria, handler = agent.make_agent(), agent.text_handler(emit)

    async def answer(customer):
        return (await aria.run(str(customer), event_stream_handler=handler)).output

    return answer


def dbos():
    """Workflows are started directly, as its queue would only add to their cost."""
    from dbos import DBOS

    config = {"name": "bench", "system_database_url": os.environ["ANDON_DATABASE_URL"]}
    # By default it starts a thread for each write that waits, which is slower.
    tuning = {"sys_db_pool_size": 24, "max_executor_threads": 20}
    DBOS(config=config | tuning | {"log_level": "ERROR"})
    emit, lookup = functools.partial(DBOS.write_stream_async, "out"), DBOS.step()(agent.lookup)

    if IS_FRAMEWORK:
        from pydantic_ai.durable_exec.dbos import DBOSDurability

        durability = DBOSDurability(event_stream_handler=agent.text_handler(emit))
        aria = agent.make_agent([durability], lookup)

        @DBOS.workflow()
        async def answer(customer):
            return (await aria.run(str(customer))).output
    else:
        client = agent.make_client()

        @DBOS.step()
        async def ask(messages):
            return await agent.stream_reply(client, emit, messages)

        @DBOS.workflow()
        async def answer(customer):
            return await agent.loop(customer, ask, lookup)

    DBOS.launch()
    return answer


async def main(answer, runs):
    # As a runner of Andon's does, so that the garbage collector costs each system the same.
    gc.freeze()
    gc.set_threshold(20_000)
    await answer(0)
    print("warm", flush=True)
    print(json.dumps(await asyncio.gather(*map(answer, range(1, runs + 1)))), flush=True)
    await asyncio.Event().wait()  # Its CPU time has yet to be read.


if __name__ == "__main__":
    asyncio.run(main({"bare": bare, "dbos": dbos}[sys.argv[1]](), int(sys.argv[2])))
