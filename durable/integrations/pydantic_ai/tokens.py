"""Publishing a model's text as it is written."""

from collections.abc import AsyncIterable, AsyncIterator
from contextvars import ContextVar
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.agent import EventStreamHandler
from pydantic_ai.messages import (
    AgentStreamEvent,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
)
from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel

from durable.integrations.pydantic_ai.handlers import current_context
from durable.runtime.replay.output import MAX_ITEM_BYTES

SPEAKER: ContextVar[str | None] = ContextVar("durable_speaker", default=None)
"""Inside the step of a model request whose text is published, the id of the agent's run."""

_LONGEST = MAX_ITEM_BYTES // 16  # characters, of which JSON may spell one in twelve bytes


def can_stream(model: object) -> bool:
    if isinstance(model, WrapperModel):
        return can_stream(model.wrapped)
    if isinstance(model, FallbackModel):
        return all(map(can_stream, model.models))
    if isinstance(model, FunctionModel):
        return model.stream_function is not None
    return isinstance(model, Model) and type(model).request_stream is not Model.request_stream


def publish(text: str) -> None:
    for start in range(0, len(text), _LONGEST):
        current_context().publish(text[start : start + _LONGEST])


def publishing(handler: EventStreamHandler[Any] | None) -> EventStreamHandler[Any]:
    """An event stream handler that publishes text, and passes every event on to the user's."""

    async def handle(ctx: RunContext[Any], stream: AsyncIterable[AgentStreamEvent]) -> None:
        events = _published(stream, is_wanted=SPEAKER.get() == ctx.run_id)
        if handler:
            await handler(ctx, events)
        async for _ in events:
            pass

    return handle


async def _published(
    stream: AsyncIterable[AgentStreamEvent], *, is_wanted: bool
) -> AsyncIterator[AgentStreamEvent]:
    async for event in stream:
        match event:
            case (
                PartStartEvent(part=TextPart(content=text))
                | PartDeltaEvent(delta=TextPartDelta(content_delta=text))
            ) if is_wanted:
                publish(text)
        yield event
