"""Model requests: their tokens, and their errors."""

from datetime import timedelta

import pytest
from pydantic_ai import ModelResponse, TextPart, UnexpectedModelBehavior
from pydantic_ai.capabilities import ModelFallback
from pydantic_ai.exceptions import ModelAPIError, ModelHTTPError, ModelRateLimitError
from pydantic_ai.models.function import FunctionModel

from durable import Retry, testing
from durable.integrations.pydantic_ai import Durability
from tests.integrations.pydantic_ai.support import Script, agent_of, ask, keys


def rate_limited(seconds):
    return ModelHTTPError.for_category(
        ModelRateLimitError, status_code=429, model_name="m", headers={"retry-after": f"{seconds}"}
    )


def test_text_is_published_as_it_comes_and_a_retry_takes_back_its_first_try(app):
    handle = ask(app, agent_of(Script("one two", errors=[ModelAPIError("m", "hung up")])))
    testing.drain(app, skip_ahead=True, replay=True)

    assert [(it.value, it.step) for it in app.stream(handle)] == [
        ("one ", "support/1/model"),
        ("two", "support/1/model"),
    ]


@pytest.mark.parametrize("stream", [True, False])
def test_a_model_that_cannot_stream_has_its_text_published_whole(app, stream):
    text = "é" * 70_000
    model = FunctionModel(lambda messages, info: ModelResponse([TextPart(text)]))
    handle = ask(app, agent_of(model, durability=Durability(stream=stream)))
    testing.drain(app)

    assert handle.result(timeout=0) == text
    assert "".join(it.value for it in app.stream(handle)) == (text if stream else "")


def test_a_listener_hears_each_event_once(app):
    heard = []

    async def listen(ctx, events):
        heard.extend([event.event_kind async for event in events])

    agent = agent_of(
        Script([("ping", {})], "pong"), durability=Durability(event_stream_handler=listen)
    )
    agent.tool_plain(name="ping")(lambda: "")
    handle = ask(app, agent)
    testing.drain(app, replay=True)

    assert [heard.count(it) for it in ("function_tool_result", "final_result")] == [1, 1]
    assert [it.value for it in app.stream(handle)] == ["pong"]


@pytest.mark.parametrize(("asked", "waited"), [(120, 120), (86_400, 3600)])
def test_a_retry_waits_as_long_as_the_provider_asks_up_to_max_delay(app, clock, asked, waited):
    handle = ask(app, agent_of(Script(errors=[rate_limited(asked)])))
    testing.drain(app)
    left = app.get_execution(handle).run_at - clock.now()
    testing.drain(app, skip_ahead=True)

    assert timedelta(seconds=waited - 30) < left <= timedelta(seconds=waited)
    assert handle.result(timeout=0) == "heard hello"


@pytest.mark.parametrize("error", [ModelHTTPError(401, "m"), UnexpectedModelBehavior("nonsense")])
def test_a_hopeless_error_fails_at_once_and_an_operator_can_retry(app, error):
    handle = ask(app, agent_of(model := Script(errors=[error])))
    testing.drain(app)
    failed = app.get_execution(handle)
    assert (failed.status, model.requests) == ("failed", 1)
    assert failed.error.startswith(type(error).__name__)

    app.retry(handle)
    testing.drain(app)
    assert handle.result(timeout=0) == "heard hello"


def test_a_models_last_error_keeps_its_class_and_fields_on_a_replay(app):
    model, caught = Script(errors=[rate_limited(1), rate_limited(2)]), []
    agent = agent_of(model, durability=Durability(retry=Retry(attempts=2)))

    @app.task
    async def answer(ctx):
        try:
            await agent.run("hello")
        except ModelRateLimitError as error:
            caught.append((isinstance(error, ModelHTTPError), error.status_code, error.retry_after))
        await ctx.sleep("nap", "1h")

    app.invoke(answer)
    testing.drain(app, skip_ahead=True)

    assert (caught, model.requests) == ([(True, 429, 2)] * 2, 2)


def test_a_fallback_answers_in_place_of_a_model_that_has_failed(app):
    first, second = Script("wrong", errors=[ModelHTTPError(400, "m")]), Script("right")
    durability = Durability(models={"second": second})
    handle = ask(app, agent_of(first, ModelFallback(second), durability=durability))
    testing.drain(app, replay=True)

    assert keys(app, handle) == ["support/1/model", "support/1/model#2"]
    assert [handle.result(timeout=0)] == [it.value for it in app.stream(handle)] == ["right"]


def test_a_run_whose_models_have_all_failed_can_be_retried(app):
    first, second = (Script(errors=[ModelHTTPError(400, "m")]) for _ in range(2))
    durability = Durability(models={"second": second})
    handle = ask(app, agent_of(first, ModelFallback(second), durability=durability))
    testing.drain(app, skip_ahead=True)
    assert app.get_execution(handle).status == "failed"

    app.retry(handle)
    testing.drain(app, skip_ahead=True)
    assert handle.result(timeout=0) == "heard hello"
