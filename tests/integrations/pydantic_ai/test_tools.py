"""Tools that pay, refuse, wait, and are cut short."""

import asyncio
from dataclasses import dataclass
from decimal import Decimal

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import TypeAdapter
from pydantic_ai import (
    ApprovalRequired,
    CallDeferred,
    DeferredToolRequests,
    ModelRetry,
    RunContext,
    ToolReturn,
    UnexpectedModelBehavior,
)
from pydantic_ai.capabilities import AbstractCapability, Instrumentation, durable_operation
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.models.instrumented import InstrumentationSettings

from durable import ConfigurationError, ExecutionFailed, PermanentError, Retry, testing
from durable.integrations.pydantic_ai import current_context, step_options
from tests.integrations.pydantic_ai.support import Script, agent_of, ask, keys
from tests.runtime.async_handlers.support import Latches, passes, statuses
from tests.support.barriers import eventually


@dataclass
class Payment:
    id: str
    amount: Decimal


@pytest.fixture
def undone(app):
    """The payments that the task "undo" was given."""
    undone = []

    @app.task(name="undo")
    def undo(payment: Payment) -> None:
        undone.append(payment)

    return undone


def paying(tool, **options):
    agent = agent_of(Script([("pay", {})]), output_type=[str, DeferredToolRequests])
    agent.tool_plain(name="pay", metadata=step_options(compensate="undo"), **options)(tool)
    return agent


def run_and_fail(app, agent):
    @app.task
    async def doomed(ctx):
        await agent.run("pay")
        raise PermanentError("out of stock")

    handle = app.invoke(doomed)
    testing.drain(app, skip_ahead=True)
    return handle


def notices(app):
    return [each.error for each in app.list_executions(task="undo", status="failed")]


@pytest.mark.slow
def test_each_call_has_its_own_idempotency_key_on_every_try(app):
    agent, tries = agent_of(Script([("pay", {"order": 1}), ("pay", {"order": 2})])), []
    bank = app.limit("bank", concurrency=1)

    @agent.tool_plain(metadata=step_options(retry=Retry(attempts=4), limit=bank))
    def pay(order: int) -> str:
        tries.append((order, current_context().idempotency_key))
        if current_context().attempt < 4:
            raise ConnectionError
        return "paid"

    handle = ask(app, agent)
    testing.drain(app, skip_ahead=True)

    assert handle.result(timeout=0) == "heard paid paid"
    assert (len(tries), len(set(tries)), len({key for _, key in tries})) == (8, 2, 2)


def test_a_compensation_is_given_what_the_tool_returned(app, undone):
    run_and_fail(app, paying(lambda: Payment("p1", Decimal("4.50"))))

    assert undone == [Payment("p1", Decimal("4.50"))]


@pytest.mark.parametrize("refusal", [ModelRetry("no"), ToolFailed("no"), ApprovalRequired()])
def test_a_call_that_the_tool_refused_is_not_undone(app, undone, refusal):
    def pay():
        raise refusal

    handle = run_and_fail(app, paying(pay))

    assert "out of stock" in app.get_execution(handle).error
    assert app.list_executions(task="undo") == []


def misread():
    TypeAdapter(Payment).validate_python({})


def defer():
    raise CallDeferred


def confuse():
    raise UnexpectedModelBehavior("from an agent that it ran after paying")


@pytest.mark.parametrize("pay", [misread, defer, confuse])
def test_a_call_that_may_have_paid_is_left_in_doubt(app, undone, pay):
    run_and_fail(app, paying(pay))

    [notice] = notices(app)
    assert 'step "support/1/pay" may have taken effect' in notice


def test_a_call_that_times_out_is_left_in_doubt(app, undone):
    agent = agent_of(Script([("pay", {})]))

    @agent.tool_plain(metadata=step_options(compensate="undo", timeout="1ms"))
    async def pay():
        await asyncio.Event().wait()

    run_and_fail(app, agent)

    [notice] = notices(app)
    assert "longer than its timeout" in notice


def test_a_timeout_that_would_hide_a_payment_is_refused(app, undone):
    with pytest.warns(UserWarning, match=r"step_options\(timeout=\)"):
        run_and_fail(app, paying(lambda: undone.append("paid"), timeout=5))

    assert undone == []


@pytest.mark.parametrize(
    ("result", "why"), [(ToolReturn("paid"), "a plain value"), (object(), "as JSON")]
)
def test_a_result_that_cannot_be_kept_is_not_paid_again(app, undone, result, why):
    paid = []
    handle = ask(app, paying(lambda: paid.append(1) or result))
    for _ in range(2):  # a worker that starts takes up whatever is blocked
        testing.drain(app)

    assert (paid, undone, len(notices(app))) == ([1], [], 1)
    with pytest.raises(ExecutionFailed, match=f"took effect, but .*{why}"):
        handle.result(timeout=0)


def test_a_wrong_option_is_refused_at_once():
    with pytest.raises(ConfigurationError, match="takes only retry, timeout, limit, compensate"):
        step_options(retries=3)


@pytest.mark.parametrize(
    "value", [None, {"pydantic_ai_outcome": 1}, {"kind": "tool-return"}, {"$durable": 1}, [1.5]]
)
def test_a_value_comes_back_as_it_was_whatever_it_looks_like(app, value):
    agent = agent_of(Script([("look", {})]))
    agent.tool_plain(name="look")(lambda: value)
    handle = ask(app, agent)
    testing.drain(app, replay=True)

    assert handle.result(timeout=0) == f"heard {value}"


def test_model_retry_goes_to_the_model_and_is_not_a_failure_of_the_step(app):
    agent, calls = agent_of(Script([("find", {})])), []

    @agent.tool_plain
    def find():
        calls.append(1)
        raise ModelRetry("say which")

    handle = ask(app, agent)
    testing.drain(app, replay=True)

    assert (handle.result(timeout=0), calls) == ("heard say which", [1])


def test_model_retry_from_a_capabilitys_operation_goes_to_the_model_too(app):
    calls = []

    class Guard(AbstractCapability):
        id = "guard"

        @durable_operation("look")
        async def look(self) -> None:
            calls.append(1)
            raise ModelRetry("not allowed")

        async def before_tool_execute(self, ctx, *, call, tool_def, args):
            await self.look()

    agent = agent_of(Script([("pay", {})]), Guard())
    agent.tool_plain(name="pay")(lambda: "paid")
    handle = ask(app, agent)
    testing.drain(app, replay=True)

    assert (handle.result(timeout=0), calls) == ("heard not allowed", [1])


def test_a_replay_adds_no_span_for_a_request_or_a_call(app):
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    tracing = Instrumentation(settings=InstrumentationSettings(tracer_provider=provider))
    agent = agent_of(Script([("pay", {})]), tracing)
    undo = app.task(name="undo")(lambda payment: None)
    options = step_options(compensate=undo, retry=Retry(unless=(KeyError,)))
    agent.tool_plain(name="pay", metadata=options)(lambda: "paid")

    @app.task
    async def answer(ctx):
        await agent.run("pay")
        await ctx.sleep("nap", "1h")

    handle = app.invoke(answer)
    testing.drain(app, skip_ahead=True)

    names = [span.name.split()[0] for span in spans.get_finished_spans()]
    assert handle.result(timeout=0) is None
    assert (names.count("chat"), names.count("execute_tool")) == (2, 1)


def test_an_approval_is_waited_for_between_two_runs(app):
    agent, paid = agent_of(Script([("pay", {})]), output_type=[str, DeferredToolRequests]), []

    @agent.tool_plain(requires_approval=True)
    def pay() -> str:
        paid.append(1)
        return "paid"

    @app.task
    async def answer(ctx):
        first = await agent.run("pay")
        await ctx.wait_for_event("approval", "approved")
        results = first.output.build_results(approve_all=True)
        history = first.all_messages()
        return (await agent.run(message_history=history, deferred_tool_results=results)).output

    handle = app.invoke(answer)
    testing.drain(app, replay=True)
    assert paid == []
    app.emit("approved")
    testing.drain(app, replay=True)

    assert (handle.result(timeout=0), paid) == ("heard paid", [1])


def test_tools_that_are_no_steps_wait_one_at_a_time(app):
    agent = agent_of(Script([("nap", {}), ("nap", {})]))

    @agent.tool(durable=False)
    async def nap(run: RunContext) -> str:
        await current_context().sleep(f"nap {run.tool_call_id}", "1h")
        return "rested"

    handle = ask(app, agent)
    testing.drain(app, skip_ahead=True, replay=True)

    assert handle.result(timeout=0) == "heard rested rested"


@pytest.mark.parametrize("error", [ModelRetry("never"), PermanentError("never")])
def test_a_call_is_finished_and_undone_when_the_agent_gives_up_on_another(app, undone, error):
    agent, latches = agent_of(Script([("pay", {}), ("fail", {})])), Latches()

    @agent.tool_plain(metadata=step_options(compensate="undo"))
    async def pay():
        latches.open("paying")
        execution = current_context().execution_id
        while "support/1/fail" not in await asyncio.to_thread(statuses, app, execution):
            await passes()
        await passes(500)
        return Payment("p1", Decimal(1))

    @agent.tool(retries=0)
    async def fail(run: RunContext):
        await latches.wait("paying")
        raise error

    handle = ask(app, agent)
    testing.drain(app, skip_ahead=True)

    assert app.get_execution(handle).status == "failed"
    assert undone == [Payment("p1", Decimal(1))]


def test_a_run_that_asyncio_cancels_in_a_call_is_a_misuse(app):
    agent, latches = agent_of(Script([("pay", {})])), Latches()

    @agent.tool_plain
    async def pay():
        latches.open("paying")
        await latches.wait("cancelled")

    @app.task
    async def hasty(ctx):
        run = asyncio.create_task(agent.run("pay"))
        await latches.wait("paying")
        run.cancel()
        latches.open("cancelled")
        await asyncio.wait([run])

    app.invoke(hasty)
    with pytest.warns(UserWarning, match="cancelled by asyncio"):
        testing.drain(app)


def test_a_cancel_lets_the_call_end_and_undoes_it(app, undone, gate, start_worker):
    def pay():
        gate.pass_through()
        return Payment("p1", Decimal(1))

    handle = ask(app, agent := paying(pay))
    start_worker()
    gate.await_arrival()
    app.cancel(handle)
    gate.open()
    eventually(lambda: undone)

    assert app.get_execution(handle).status == "cancelled"
    assert (keys(app, handle), agent.model.requests) == (["support/1/model", "support/1/pay"], 1)
