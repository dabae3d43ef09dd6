"""Running each of Pydantic AI's operations as a step."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import anyio
from pydantic_ai import ModelResponse, RunContext
from pydantic_ai import durable_exec as pai

from durable.integrations.pydantic_ai import keys, tokens, tools
from durable.integrations.pydantic_ai.failures import AgentRetry, ModelFailed, NotJson
from durable.integrations.pydantic_ai.handlers import async_run, current_context
from durable.runtime.replay.attempt import Unstorable
from durable.runtime.replay.calls import StepOptions
from durable.runtime.replay.context import AsyncContext
from durable.runtime.replay.run import Run

TOOL_CALL: ContextVar[tuple[str | None, int, str] | None] = ContextVar("durable_call", default=None)
"""The agent's run, the round and the id of the tool call that this task last had in hand."""


class _Parameters(pai.CacheIdentity[Any]):
    """Hands `execute` an operation's own parameters, from which its key is made."""

    def project(self, params: Any) -> tuple[object, ...]:
        return (params,)


class Backend(pai.JournalCallableOperationBackend[StepOptions]):
    def __init__(self, agent: str, requests: StepOptions, *, publishes: bool) -> None:
        config = pai.RoleBasedOperationConfig[StepOptions](
            model=requests, event={}, capability={}, tool={}, resolve_tool=tools.options_of
        )
        super().__init__(agent_name=agent, config=config)
        self._agent, self._publishes = agent, publishes

    def bind(
        self, operation: pai.DurableOperation[Any, Any, Any]
    ) -> pai.BoundDurableOperation[Any, Any, Any]:
        return super().bind(replace(operation, cache_identity=_Parameters()))

    def execution_attempt(self) -> int:
        return current_context().attempt

    async def execute(
        self,
        *,
        operation_id: pai.DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[object, ...],
        config: StepOptions,
    ) -> object:
        params: Any = cache_key[0]
        ctx: RunContext[Any] = getattr(params, "ctx", None) or params.run_context
        run, call = async_run(self._agent), _tool_call(ctx, params)
        agent_run = keys.agent_runs(run).find(self._agent, ctx)
        work = _work(operation_id, name.removeprefix(f"{self._agent}__"), params)
        key = agent_run.key(str(ctx.run_step), call, work)
        step = _Step(run, agent_run, key, body, config)
        if isinstance(operation_id, pai.ToolsetCallToolId):
            making = step.call_tool()
        elif isinstance(operation_id, pai.ModelRequestId) and self._publishes:
            making = step.speak(ctx.run_id, is_streamed=operation_id.streaming)
        else:
            making = step.make(body)
        return await (step.to_its_end(making) if call else making)


def _tool_call(ctx: RunContext[Any], params: Any) -> str | None:
    """The one that an operation belongs to. Those of one reply run side by side."""
    call_id = ctx.tool_call_id or getattr(getattr(params, "event", None), "tool_call_id", None)
    if not call_id and isinstance(params, pai.CapabilityOperationParams | pai.WorkspaceCallParams):
        held = TOOL_CALL.get()
        call_id = held[2] if held and held[:2] == (ctx.run_id, ctx.run_step) else None
    return call_id and keys.tool_call(ctx, call_id, getattr(params, "tool_args", None))


def _work(operation: pai.DurableOperationId, name: str, params: Any) -> str | None:
    match operation:
        case pai.ModelRequestId():
            return "model"
        case pai.ToolsetCallToolId():
            return None if params.ctx.tool_call_id else f"{params.name}"
        case pai.ToolsetValidateToolArgumentsId():
            return "validate"
        case pai.ToolsetGetToolsId(toolset_id=toolset):
            return f"tools of {toolset}"
        case pai.CapabilityOperationId(capability_id=capability, operation=method):
            return f"{capability}.{method}"
        case pai.EventStreamHandlerId():
            return f"on {params.event.event_kind}"
    return name


class _Step:
    def __init__(
        self,
        run: Run,
        agent_run: keys.AgentRun,
        key: str,
        body: Callable[[], Awaitable[Any]],
        options: StepOptions,
    ) -> None:
        self._run, self._key, self._body, self._options = run, key, body, options
        self._agent_run = agent_run
        self._ctx = AsyncContext(run)
        self._retry = AgentRetry.around(options.get("retry") or run.task.retry)
        self._has_run = False

    async def call_tool(self) -> object:
        async def call() -> Any:
            is_compensated = self._options.get("compensate") is not None
            try:
                outcome = await self._body()
            except NotJson as error:  # to block would be to call the tool again at each deploy
                raise Unstorable(error.value, error) from None
            return tools.to_stored(outcome, is_compensated=is_compensated)

        try:
            return tools.from_stored(await self.make(call))
        except tools.ToolStopped as stopped:
            return stopped.stored

    async def speak(self, run_id: str | None, *, is_streamed: bool) -> object:
        async def request() -> Any:
            tokens.SPEAKER.set(run_id)
            try:
                reply = await self._body()
            except Exception as error:
                if self._run.outbox and self._is_last(error):  # a fallback's text replaces its own
                    self._run.outbox.begin_try(self._key)
                raise
            if not is_streamed:
                tokens.publish(pai.JSON_CODEC.load(ModelResponse, reply).text or "")
            return reply

        return await self.make(request)

    async def make(self, function: Callable[[], Awaitable[Any]]) -> Any:
        options: StepOptions = {**self._options, "retry": self._retry, "returns": Any}
        try:
            return await self._ctx.step(self._key, self._try, function, **options)
        except ModelFailed as failed:
            # As the step's own failure, it ends the handler at once, and `retry` reopens the step.
            stored = self._run.journal.failure_of(failed)
            attempts = stored.attempts if stored else 0
            raise self._run.journal.note_failure(self._key, failed.error(), attempts) from failed
        finally:
            self._agent_run.is_replaying = not self._has_run

    async def _try(self, function: Callable[[], Awaitable[Any]]) -> Any:
        self._has_run, self._agent_run.is_replaying = True, False
        try:
            return await function()
        except Exception as error:
            if not self._is_last(error):
                raise
            raise self._retry.last_word(error)  # noqa: B904  it has its cause

    def _is_last(self, error: Exception) -> bool:
        return self._retry.delay_after(error, self._ctx.attempt) is None

    async def to_its_end(self, making: Awaitable[Any]) -> Any:
        """An agent that gives up on one tool call cancels the others, which may be paying."""
        assert self._run.sequencer is not None
        task, failures = asyncio.ensure_future(making), self._run.sequencer.lost.failures
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            self._agent_run.cut_short = self._key, failures
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            with anyio.CancelScope(shield=True):
                await asyncio.wait([task])
            raise
