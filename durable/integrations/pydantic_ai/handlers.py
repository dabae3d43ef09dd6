"""Where has an agent been called: in a handler, inside a step, or outside them both?"""

from durable.errors import UsageError
from durable.runtime.replay.context import AsyncContext
from durable.runtime.replay.run import CURRENT_RUN, Run


def current_context() -> AsyncContext:
    """The context of the handler that runs this agent, as for a tool's `idempotency_key`."""
    if (run := CURRENT_RUN.get(None)) is None:
        raise UsageError("current_context() was called outside a handler: run the agent in a task")
    return AsyncContext(run)


def is_in_a_handler() -> bool:
    """A step stores only its own result, and a batch has no steps."""
    run = CURRENT_RUN.get(None)
    return run is not None and not run.open_steps.current and not run.is_batch


def async_run(agent: str) -> Run:
    """The run that is to store this agent's steps."""
    run = CURRENT_RUN.get()
    if not (run.sequencer and run.writer.loop.is_current):
        raise UsageError(
            f'agent "{agent}" can take steps only where an async handler awaits it: make task '
            f'"{run.task.name}" `async def`, and use `await agent.run(...)`. To store the whole '
            "of its run as one step, await it in an `async def` function that is given to ctx.step"
        )
    return run


def refuse_another_loop(agent: str) -> None:
    """A model's client keeps its connections, and each works only on the loop that opened it."""
    if (run := CURRENT_RUN.get(None)) and not run.writer.loop.is_current:
        raise UsageError(
            f'agent "{agent}" was run on an event loop of its own, as by run_sync, which breaks '
            "its model's connections for other executions: make the function that runs it "
            "`async def`, and use `await agent.run(...)`"
        )
