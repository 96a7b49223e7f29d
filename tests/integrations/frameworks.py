"""The scene's agent in each framework. Each function returns one that runs it to its answer."""

import asyncio
import json
import uuid

from tests.integrations.scene import AGENT, SECRET

TOOLS = ("lookup", "email")


def functions(scene, sync, names=TOOLS):
    def make(name):
        def blocking(text: str) -> str:
            return scene.play(name)

        async def awaited(text: str) -> str:
            return await scene.aplay(name)

        function = blocking if sync else awaited
        function.__name__, function.__doc__ = name, "A tool."
        return function

    return [make(name) for name in names]


def langchain_model(scene, name="small", sync=False):
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage, AIMessageChunk
    from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

    def reply(messages, kind=AIMessage):
        wanted = scene.wanted(sum(message.type == "tool" for message in messages))
        calls = [{"name": n, "args": {"text": SECRET}, "id": uuid.uuid4().hex} for n in wanted]
        return kind(content="" if calls else "answer", tool_calls=calls)

    class Blocking(BaseChatModel):
        model: str
        _llm_type = property(lambda self: "scene")

        def bind_tools(self, tools, **options):
            return self

        def _generate(self, messages, *_, **options):
            scene.play("model")
            return ChatResult(generations=[ChatGeneration(message=reply(messages))])

        def _stream(self, messages, *_, **options):
            yield ChatGenerationChunk(message=AIMessageChunk(content=""))
            scene.play("model")
            yield ChatGenerationChunk(message=reply(messages, AIMessageChunk))
            scene.ended.append("stream")

    class Both(Blocking):
        async def _agenerate(self, messages, *_, **options):
            await scene.aplay("model")
            return ChatResult(generations=[ChatGeneration(message=reply(messages))])

        async def _astream(self, messages, *_, **options):
            yield ChatGenerationChunk(message=AIMessageChunk(content=""))
            await scene.aplay("model")
            yield ChatGenerationChunk(message=reply(messages, AIMessageChunk))

    return (Blocking if sync else Both)(model=name)


def langchain(scene, mode, before=(), after=(), tools=None, checkpointer=None, **options):
    from langchain.agents import create_agent

    from andon.integrations.langchain import GuardMiddleware

    sync = mode in ("sync", "sync stream", "threads")
    agent = create_agent(
        langchain_model(scene, sync=sync),
        tools or functions(scene, sync),
        middleware=[*before, GuardMiddleware(scene.app, AGENT, **options), *after],
        checkpointer=checkpointer,
    )
    question = {"messages": ["Help."]}

    async def astream(*arguments):
        return [each async for each in agent.astream(*arguments, stream_mode="messages")][-2:]

    def run(*arguments):
        arguments = arguments or (question,)
        if "stream" in mode:
            chunks = (
                list(agent.stream(*arguments, stream_mode="messages"))[-2:]
                if sync
                else asyncio.run(astream(*arguments))
            )
            return "".join(chunk.content for chunk, _ in chunks)
        state = (
            agent.invoke(*arguments) if mode == "sync" else asyncio.run(agent.ainvoke(*arguments))
        )
        return state["messages"][-1].content

    async def arun():
        return (await agent.ainvoke(question))["messages"][-1].content

    run.agent, run.arun = agent, arun
    return run


def openai_model(scene, name="small", wanted=None):
    from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

    async def respond(call):
        await scene.aplay("model")
        results = sum(item.get("type") == "function_call_output" for item in call.input)
        arguments = {"text": SECRET, "input": SECRET}
        calls = [
            function_call(name, arguments, call_id=uuid.uuid4().hex)
            for name in (wanted or scene.wanted)(results)
        ]
        return calls or [assistant_message("answer")]

    model = ScriptedModel([ModelStep.respond(respond)] * 20)
    model.model = name
    return model


def openai_agents(scene, mode, agent=None, **options):
    from agents import Agent, function_tool

    from andon.integrations.openai_agents import GuardedRunner

    tools = [function_tool(each) for each in functions(scene, mode in ("sync", "threads"))]
    agent = agent or Agent(name="Aria", model=openai_model(scene), tools=tools)
    runner = GuardedRunner(scene.app, AGENT, **options)

    async def stream():
        result = runner.run_streamed(agent, "Help.")
        async for _ in result.stream_events():
            pass
        return result

    async def arun():
        return (await (stream() if mode == "stream" else runner.run(agent, "Help."))).final_output

    def run():
        if mode != "sync":
            return asyncio.run(arun())
        try:
            return runner.run_sync(agent, "Help.").final_output
        finally:
            close_default_loop()

    run.arun = arun
    return run


def close_default_loop():
    asyncio.get_event_loop().close()
    asyncio.set_event_loop(None)


def pydantic_model(scene, name="small"):
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import DeltaToolCall, FunctionModel

    def wanted(messages):
        parts = [part for message in messages for part in message.parts]
        return scene.wanted(sum(part.part_kind == "tool-return" for part in parts))

    async def respond(messages, info):
        await scene.aplay("model")
        calls = [ToolCallPart(name, {"text": SECRET}) for name in wanted(messages)]
        return ModelResponse(parts=calls or [TextPart("answer")])

    async def stream(messages, info):
        names = wanted(messages)
        yield {n: DeltaToolCall(name) for n, name in enumerate(names)} or "ans"
        await scene.aplay("model")
        arguments = json.dumps({"text": SECRET})
        yield {n: DeltaToolCall(json_args=arguments) for n in range(len(names))} or "wer"

    return FunctionModel(respond, stream_function=stream, model_name=name)


def pydantic_ai(scene, mode, model=None, tools=None, before=(), after=(), **options):
    from pydantic_ai import Agent

    from andon.integrations.pydantic_ai import GuardCapability

    agent = Agent(
        model or pydantic_model(scene),
        tools=tools or functions(scene, mode in ("sync", "threads")),
        capabilities=[*before, GuardCapability(scene.app, AGENT, **options), *after],
    )

    async def stream():
        async with agent.run_stream("Help.") as result:
            return "".join(
                [text async for text in result.stream_text(delta=True, debounce_by=None)]
            )

    def run():
        if mode == "stream":
            return asyncio.run(stream())
        if mode != "sync":
            return asyncio.run(agent.run("Help.")).output
        try:
            return agent.run_sync("Help.").output
        finally:
            close_default_loop()

    async def arun():
        return (await agent.run("Help.")).output

    run.agent, run.arun = agent, arun
    return run


# With "threads" the run is async, and its tools are not.
WAYS = [
    *((langchain, mode) for mode in ("sync", "sync stream", "async", "stream", "threads")),
    *((openai_agents, mode) for mode in ("sync", "async", "stream", "threads")),
    *((pydantic_ai, mode) for mode in ("sync", "async", "stream")),
]
