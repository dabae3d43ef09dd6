"""A tool call as a step: its options, and the form in which its outcome is stored."""

from typing import Any, Literal, TypedDict, Unpack, cast

from pydantic_ai import AbstractToolset, ToolsetTool
from pydantic_ai.durable_exec import DurableOperationId, ToolsetCallToolId

from durable.errors import ConfigurationError, InvalidValue, UsageError
from durable.integrations.pydantic_ai.failures import Outcome
from durable.limits import Limit
from durable.runtime.replay.attempt import Unstorable
from durable.runtime.replay.calls import StepOptions
from durable.tasks import Retry, TaskRef, retry_policy
from durable.values.durations import Duration, positive_duration

METADATA_KEY = "durable"
_WHOLE = "pydantic_ai_outcome"  # marks an outcome that is more than a value
_REFUSALS = ("model_retry", "tool_failed", "approval_required")


class RequestOptions(TypedDict, total=False):
    retry: Retry | None
    timeout: Duration | None
    limit: Limit | None


class ToolOptions(RequestOptions, total=False):
    compensate: TaskRef | None


class ToolStopped(Outcome):
    """A tool that has a compensation did not return, so there is no result to undo it with."""


def step_options(**options: Unpack[ToolOptions]) -> dict[str, Any]:
    """A tool's `metadata=`, to give its steps a `retry`, `timeout`, `limit` or `compensate`."""
    return {METADATA_KEY: checked(options, ToolOptions, "step_options()")}


def checked(options: Any, kind: type, owner: str) -> StepOptions:
    known = kind.__annotations__
    if not isinstance(options, dict) or options.keys() - known.keys():
        raise ConfigurationError(f"{owner} got {options!r}, and takes only {', '.join(known)}")
    if options.get("retry") is not None:
        retry_policy(options["retry"])
    if options.get("timeout") is not None:
        positive_duration(options["timeout"], "timeout")
    if not isinstance(options.get("limit"), Limit | None):
        raise ConfigurationError(f"the limit= of {owner} must come from app.limit()")
    return cast(StepOptions, options)


def options_of(
    operation: DurableOperationId, tool: object | None, name: str
) -> StepOptions | Literal[False]:
    if not isinstance(tool, ToolsetTool):
        return {}
    if (given := (tool.tool_def.metadata or {}).get(METADATA_KEY, {})) is False:
        raise UsageError(f'to run tool "{name}" outside a step, give it durable=False')
    options = checked(given, ToolOptions, f'the metadata of tool "{name}"')
    own_timeout = tool.tool_def.timeout or getattr(tool.toolset, "timeout", None)
    if options.get("compensate") and own_timeout:
        raise UsageError(
            f'tool "{name}" has a compensation and a timeout of Pydantic AI\'s, which would tell '
            "the model to try again a call that may have paid: use step_options(timeout=)"
        )
    return options if isinstance(operation, ToolsetCallToolId) else {}


def refuse_if_unstored(toolset: AbstractToolset[Any]) -> None:
    """Pydantic AI makes steps only of the toolsets that it knows, and runs others as they are."""
    bases = type(toolset).__mro__
    if next(it for it in bases if it.__module__.startswith("pydantic_ai.")) is AbstractToolset:
        raise UsageError(
            f"the tools of {type(toolset).__name__} would run again on every replay: give the "
            'agent DynamicToolset(lambda ctx: toolset, id="...") in its place'
        )


def to_stored(outcome: Any, *, is_compensated: bool) -> Any:
    """Just the tool's value if that is all, since a compensation is given its step's result."""
    kind, value = outcome["kind"], outcome.get("result")
    is_wrapped = isinstance(value, dict) and (value.get("kind") == "tool-return" or _WHOLE in value)
    has_more = any(part for name, part in outcome.items() if name not in ("kind", "result"))
    if kind == "tool_return" and not (is_wrapped or has_more):
        return value
    if not is_compensated:
        return {_WHOLE: outcome}
    if "result" not in outcome:
        why = ": ".join(filter(None, (kind.replace("_", " "), outcome.get("message"))))
        raise ToolStopped(why, outcome, had_no_effect=kind in _REFUSALS)
    why = (
        "a tool that has a compensation must only return a plain value: move any ToolReturn, file, "
        "emit or enqueue to a hook or another tool"
    )
    raise Unstorable(outcome, InvalidValue(why))


def from_stored(stored: Any) -> Any:
    if isinstance(stored, dict) and _WHOLE in stored:
        return stored[_WHOLE]
    return {"kind": "tool_return", "result": stored}
