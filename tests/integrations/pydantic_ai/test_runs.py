"""Where an agent may run, and the keys of its steps."""

import asyncio

import pytest
from pydantic_ai import (
    AbstractToolset,
    Agent,
    FunctionToolset,
    ModelResponse,
    TextPart,
)
from pydantic_ai.capabilities import AbstractCapability, durable_operation
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.toolsets import DynamicToolset, WrapperToolset

from durable import ConfigurationError, ExecutionFailed, UsageError, testing
from durable.integrations.pydantic_ai import Durability, current_context
from tests.integrations.pydantic_ai.support import Script, agent_of, ask, keys
from tests.runtime.async_handlers.support import Latches


def double(number: int) -> int:
    return 2 * number


def test_each_request_and_call_is_a_step_that_a_replay_does_not_repeat(app):
    model = Script([("double", {"number": 1}), ("double", {"number": 2})])
    handle = ask(app, agent_of(model, tools=[double]))
    testing.drain(app, replay=True)

    assert (handle.result(timeout=0), model.requests) == ("heard 2 4", 2)
    assert keys(app, handle) == [
        "support/1/model",
        "support/1/double",
        "support/1/double[2]",
        "support/2/model",
    ]


def test_outside_a_handler_it_does_nothing():
    def reply(messages, info):
        return ModelResponse([TextPart("plain")])

    assert asyncio.run(agent_of(FunctionModel(reply)).run("hello")).output == "plain"
    with pytest.raises(UsageError, match="outside a handler"):
        current_context()


def test_runs_in_a_row_are_numbered_and_keep_their_ids_on_a_replay(app):
    agent, ids = agent_of(Script()), set()

    @app.task
    async def chat(ctx):
        first = await agent.run("one")
        second = await agent.run("two", message_history=first.all_messages())
        ids.add((first.run_id, second.run_id, second.conversation_id))
        await ctx.sleep("nap", "1h")
        return [first.output, second.output]

    handles = [app.invoke(chat), app.invoke(chat)]
    testing.drain(app, skip_ahead=True)

    assert handles[0].result(timeout=0) == ["heard one", "heard two"]
    assert keys(app, handles[0]) == ["support/1/model", "support#2/1/model", "nap"]
    assert len({each for three in ids for each in three}) == 6


def test_runs_side_by_side_keep_their_results_when_a_replay_starts_them_in_another_order(app):
    agent = agent_of(model := Script())

    @app.task
    async def both(ctx):
        order = ["a", "b"] if ctx.run_number == 1 else ["b", "a"]
        results = await asyncio.gather(*map(agent.run, order))
        await ctx.sleep("nap", "1h")
        return {prompt: result.output for prompt, result in zip(order, results, strict=True)}

    handle = app.invoke(both)
    testing.drain(app, skip_ahead=True)

    assert (handle.result(timeout=0), model.requests) == ({"a": "heard a", "b": "heard b"}, 2)


def test_runs_side_by_side_that_only_their_deps_tell_apart_need_ids(app):
    agent = agent_of(Script())

    @app.task
    async def both(ctx, deps: list[int], ids: list[str | None]):
        runs = [agent.run("go", deps=d, run_id=i) for d, i in zip(deps, ids, strict=True)]
        return len(await asyncio.gather(*runs))

    unclear, twice = both.invoke([1, 2], [None, None]), both.invoke([1, 2], ["x", "x"])
    alike, named = both.invoke([1, 1], [None, None]), both.invoke([1, 2], ["x", "y"])
    testing.drain(app)

    assert "same prompt" in app.get_execution(unclear).error
    assert "same run_id" in app.get_execution(twice).error
    assert alike.result(timeout=0) == named.result(timeout=0) == 2
    assert sorted(keys(app, named)) == ["support[x]/1/model", "support[y]/1/model"]


def test_an_agent_inside_a_tool_or_a_step_is_part_of_that_step(app):
    inner = agent_of(inner_model := Script())
    outer = agent_of(Script([("delegate", {})], "done"))

    @outer.tool_plain
    async def delegate() -> str:
        return (await inner.run("inner")).output

    async def whole() -> str:
        return (await inner.run("whole")).output

    @app.task
    async def nested(ctx):
        return [(await outer.run("go")).output, await ctx.step("whole", whole)]

    @app.task
    def plain(ctx):
        return ctx.step("a", whole)

    first, second = app.invoke(nested), app.invoke(plain)
    testing.drain(app, replay=True)

    assert first.result(timeout=0) == ["done", "heard whole"]
    assert second.result(timeout=0) == "heard whole"
    assert keys(app, first) == ["support/1/model", "support/1/delegate", "support/2/model", "whole"]
    assert (inner_model.requests, [it.value for it in app.stream(first)]) == (3, ["done"])


def test_an_agent_on_a_loop_of_its_own_is_refused_before_it_uses_its_client(app):
    agent = agent_of(model := Script())

    def ask_it():
        return agent.run_sync("hello").output

    @app.task
    def plain(ctx):
        ctx.step("ask", ask_it)

    @app.task
    async def awaiting(ctx):
        await ctx.step("ask", ask_it)

    handles = [app.invoke(plain), app.invoke(awaiting)]
    testing.drain(app)

    for handle in handles:
        with pytest.raises(ExecutionFailed, match="an event loop of its own"):
            handle.result(timeout=0)
    assert model.requests == 0


@pytest.mark.parametrize("run_id", [None, "given"])
def test_an_agent_that_no_async_handler_awaits_is_refused(app, run_id):
    agent = agent_of(model := Script())

    @app.task
    def plain(ctx):
        agent.run_sync("hello", run_id=run_id)

    @app.task
    async def threaded(ctx):
        await asyncio.to_thread(agent.run_sync, "hello", run_id=run_id)

    handles = [app.invoke(plain), app.invoke(threaded)]
    testing.drain(app)

    for handle in handles:
        with pytest.raises(ExecutionFailed, match=r"that is given to ctx\.step"):
            handle.result(timeout=0)
    assert model.requests == 0


def test_a_timeout_of_a_whole_run_is_refused(app):
    @app.task
    async def hasty(ctx):
        await agent_of(Script()).run("hello", timeout=5)

    handle = app.invoke(hasty)
    testing.drain(app)

    assert "Durability(timeout=)" in app.get_execution(handle).error


def test_a_wrong_option_is_refused_at_once():
    with pytest.raises(ConfigurationError, match="takes only retry, timeout, limit"):
        Durability(compensate="undo")
    with pytest.raises(ConfigurationError, match="must be a Retry"):
        Durability(retry=3)


class Homemade(AbstractToolset):
    id = "homemade"
    inner = FunctionToolset([double])

    async def get_tools(self, ctx):
        return await self.inner.get_tools(ctx)

    async def call_tool(self, name, tool_args, ctx, tool):
        return await self.inner.call_tool(name, tool_args, ctx, tool)


def test_a_toolset_whose_calls_would_be_no_steps_is_refused_with_a_fix_that_works(app):
    model = Script([("double", {"number": 4})])
    refused = ask(app, agent_of(model, toolsets=[Homemade()]), name="refused")
    dynamic = WrapperToolset(DynamicToolset(lambda ctx: Homemade(), id="own"))
    mended = ask(app, agent_of(model, toolsets=[dynamic]), name="mended")
    testing.drain(app, replay=True)

    assert "DynamicToolset" in app.get_execution(refused).error
    assert mended.result(timeout=0) == "heard 8"
    assert "support/1/double" in keys(app, mended)


@pytest.mark.slow
def test_operations_of_calls_side_by_side_keep_their_results_in_any_order(app):
    latches, seen = Latches(), []

    class Audit(AbstractCapability):
        id = "audit"

        @durable_operation("note")
        async def note(self, number: int) -> int:
            return number

        async def before_tool_execute(self, ctx, *, call, tool_def, args):
            run, number = current_context().run_number, args["number"]
            if number == run:
                await latches.wait(run)
            latches.open(run)
            seen.append((number, await self.note(number)))
            return args

    model = Script([("double", {"number": 1}), ("double", {"number": 2})])
    handle = ask(app, agent_of(model, Audit(), tools=[double]))
    testing.drain(app, crash_after="support/2/model")
    testing.drain(app)

    assert handle.result(timeout=0) == "heard 2 4"
    assert sorted(seen) == [(1, 1), (1, 1), (2, 2), (2, 2)]


def test_check_replays_an_agent_without_asking_its_model_and_finds_a_new_name(app):
    agents = [agent_of(model := Script([("double", {"number": 1})]), tools=[double])]

    @app.task
    async def answer(ctx):
        await agents[-1].run("hello")
        await ctx.sleep("nap", "1h")

    app.invoke(answer)
    testing.drain(app)
    assert list(app.check()) == []

    agents.append(Agent(model, name="renamed", tools=[double], capabilities=[Durability()]))
    [problem] = app.check()
    assert "renamed/1/model" in problem.reason
    assert model.requests == 2


@pytest.mark.parametrize("is_alone", [True, False])
def test_a_pause_between_polls_of_a_job_is_stored(app, is_alone):
    replies = [ModelResponse([], state="suspended"), ModelResponse([TextPart("ready")])]

    class Slow(FunctionModel):
        def continuation_delay(self, response):
            return 3600 if is_alone else 0.001

    agent = agent_of(Slow(lambda messages, info: replies.pop(0)))

    @app.task
    async def poll(ctx):
        run = agent.run("hello")
        return (await (run if is_alone else asyncio.create_task(run))).output

    handle = app.invoke(poll)
    testing.drain(app, skip_ahead=True, replay=True)

    assert handle.result(timeout=0) == "ready"
    assert [key.rpartition("/")[2] for key in keys(app, handle)] == ["model", "pause", "model#2"]


def test_an_agent_that_fails_beside_another_ends_the_handler_with_its_own_error(app):
    latches = Latches()
    broken = agent_of(Script(errors=[ModelHTTPError(400, "m")]))
    busy = agent_of(Script([("work", {})]))

    @busy.tool_plain
    async def work():
        latches.open("working")
        await latches.wait("failed")

    async def fail():
        await latches.wait("working")
        try:
            await broken.run("two")
        finally:
            latches.open("failed")

    @app.task
    async def both(ctx):
        async with asyncio.TaskGroup() as group:
            group.create_task(busy.run("one"))
            group.create_task(fail())

    handle = app.invoke(both)
    testing.drain(app)

    assert app.get_execution(handle).error.startswith("ModelHTTPError")


@pytest.mark.parametrize("way", ["run_stream", "run_stream_events", "iter"])
def test_the_other_ways_to_run_an_agent_take_the_same_steps(app, way):
    agent = agent_of(model := Script([("double", {"number": 1})]), tools=[double])

    @app.task
    async def answer(ctx):
        async with getattr(agent, way)("hello") as run:
            if way == "run_stream":
                return await run.get_output()
            last = [each async for each in run][-1]
            return (run if way == "iter" else last).result.output

    handle = app.invoke(answer)
    testing.drain(app, replay=True)

    assert (handle.result(timeout=0), model.requests) == ("heard 2", 2)
    assert [key.partition("/")[2] for key in keys(app, handle)] == [
        "1/model",
        "1/double",
        "2/model",
    ]
    assert "".join(item.value for item in app.stream(handle)) == "heard 2"
