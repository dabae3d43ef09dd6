"""The capability that a user gives an agent."""

import asyncio
import copy
from collections.abc import AsyncIterable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any, Self, Unpack

from pydantic import ValidationError
from pydantic_ai import AbstractToolset, AgentRunResult, RunContext, ToolCallPart, ToolDefinition
from pydantic_ai import durable_exec as pai
from pydantic_ai.agent import EventStreamHandler
from pydantic_ai.capabilities import ValidatedToolArgs, WrapRunHandler
from pydantic_ai.messages import AgentStreamEvent
from pydantic_ai.models import Model
from pydantic_ai.tools import AgentDepsT

from durable.errors import UsageError
from durable.integrations.pydantic_ai import tokens, tools
from durable.integrations.pydantic_ai.backend import TOOL_CALL, Backend
from durable.integrations.pydantic_ai.failures import NotJson
from durable.integrations.pydantic_ai.handlers import (
    async_run,
    current_context,
    is_in_a_handler,
    refuse_another_loop,
)
from durable.integrations.pydantic_ai.keys import AgentRun, agent_runs

_AGENT_RUN: ContextVar[AgentRun] = ContextVar("durable_agent_run")


class _Json:
    """What does not fit is a fault of the code, so it spends no attempt."""

    def dump(self, tp: Any, value: Any) -> Any:
        try:
            return pai.JSON_CODEC.dump(tp, value)
        except (TypeError, ValueError) as error:
            why = NotJson(f"an agent's step can store only what pydantic writes as JSON: {error}")
            why.value = value
            raise why from error

    def load(self, tp: Any, payload: Any) -> Any:
        try:
            return pai.JSON_CODEC.load(tp, payload)
        except ValidationError as error:
            raise UsageError(f"an agent cannot read what its step stored: {error}") from error


class Durability(pai.BaseDurabilityCapability[AgentDepsT]):
    """In an async handler, it makes a step of each of an agent's model requests and tool calls.

    Outside a handler, and inside a step, it makes none.

    - `retry`, `timeout`, `limit`: as for `ctx.step`, for each model request.
    - `stream`: whether the model's text is published, for `app.stream`.
    - `name`: what its steps' keys begin with, in place of the agent's name.
    - `models`: by name, the other model instances that a run may use.
    - `event_stream_handler`: is given the run's events inside steps, so a replay repeats none.
    """

    engine_spec = pai.DurabilityEngineSpec(
        engine_name="durable",
        durable_unit_noun="step",
        durable_container_noun="handler",
        codec=_Json(),
        # A replay then connects to no server, and a connection that fails is a step's failure.
        toolset_lifecycles={
            "function": "enter-always",
            "mcp": "enter-in-durable-unit",
            "dynamic": "enter-never",
        },
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
    )

    def __init__(
        self,
        *,
        stream: bool = True,
        name: str | None = None,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
        **options: Unpack[tools.RequestOptions],
    ) -> None:
        handler = tokens.publishing(event_stream_handler)
        super().__init__(models=models, event_stream_handler=handler, name=name)
        self._requests = tools.checked(options, tools.RequestOptions, "Durability()")
        self._publishes = self._streams = stream
        self._has_a_listener = event_stream_handler is not None

    @property
    def in_durable_context(self) -> bool:
        return is_in_a_handler()

    def get_durable_operation_backend(self) -> Backend:
        return Backend(self.name, self._requests, publishes=self._publishes)

    def get_default_run_id(self) -> str | None:
        if not self.in_durable_context:
            return None
        run = async_run(self.name)
        return agent_runs(run).new_id(run, self.name)

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return pai.conversation_id_from_run_id(run_id) if self.in_durable_context else None

    async def get_run_start_time(self, run_id: str) -> datetime | None:
        """Pydantic AI asks only for a run that has a timeout."""
        if self.in_durable_context:
            raise UsageError(
                f'agent "{self.name}" was run with timeout=, which a replay cannot repeat: use '
                "Durability(timeout=) for each request, or invoke the task with a deadline="
            )
        return None

    async def for_run(self, ctx: RunContext[AgentDepsT]) -> Self:
        if not self.in_durable_context:
            refuse_another_loop(self.name)
            return self
        if not self._streams or tokens.can_stream(ctx.model):
            return self
        unstreamed = copy.copy(self)
        unstreamed._streams = False
        return unstreamed

    async def wrap_run(
        self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        if not self.in_durable_context:
            return await handler()
        run = async_run(self.name)
        with agent_runs(run).running(self.name, ctx) as agent_run:
            token = _AGENT_RUN.set(agent_run)
            try:
                with pai.replay_scope(is_replaying=lambda: agent_run.is_replaying):
                    return await super().wrap_run(ctx, handler=handler)
            except asyncio.CancelledError:
                # It came from outside the agent, and the engine was kept from seeing it.
                if agent_run.cut_short and run.sequencer:
                    key, failures = agent_run.cut_short
                    run.sequencer.note_cancelled(f'step "{key}"', failures)
                raise
            finally:
                _AGENT_RUN.reset(token)

    def get_wrapper_toolset(
        self, toolset: AbstractToolset[AgentDepsT]
    ) -> AbstractToolset[AgentDepsT] | None:
        if self.in_durable_context:
            toolset.apply(tools.refuse_if_unstored)
        return super().get_wrapper_toolset(toolset)

    async def prepare_tools(
        self, ctx: RunContext[AgentDepsT], tool_defs: list[ToolDefinition]
    ) -> list[ToolDefinition]:
        """A tool that is not a step may wait, and a wait may overlap with nothing."""
        if not self.in_durable_context:
            return tool_defs
        return [replace(it, sequential=True) if it.durable is False else it for it in tool_defs]

    async def before_tool_execute(
        self,
        ctx: RunContext[AgentDepsT],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: ValidatedToolArgs,
    ) -> ValidatedToolArgs:
        TOOL_CALL.set((ctx.run_id, ctx.run_step, call.tool_call_id))
        return args

    async def durable_sleep(self, seconds: float) -> None:
        """Between polls of a model's job. Only a run that overlaps with nothing may suspend."""
        ctx = current_context()
        agent_run = _AGENT_RUN.get()
        key = agent_run.key("pause")
        if agent_run.is_alone:
            await ctx.sleep(key, timedelta(seconds=max(seconds, 0)))
        else:
            await ctx.step(key, asyncio.sleep, seconds)

    @property
    def has_wrap_run_event_stream(self) -> bool:
        return self._has_a_listener or (self._streams and self.in_durable_context)

    def wrap_run_event_stream(
        self, ctx: RunContext[AgentDepsT], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        """Each event that is handed to a listener is a step, so without one none is."""
        return super().wrap_run_event_stream(ctx, stream=stream) if self._has_a_listener else stream
