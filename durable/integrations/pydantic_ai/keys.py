"""The keys of an agent's steps, such as "support/1/model" and "support/1/refund".

A key names the agent's run, the round, and the work. None is numbered by when it starts among work
that runs side by side, as a replay may start that in another order.
"""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid5
from weakref import WeakKeyDictionary

from pydantic_ai import ModelResponse, RunContext
from pydantic_core import to_json

from durable.errors import UsageError
from durable.runtime.replay.run import Run
from durable.values.names import MAX_NAME, storable_text


class _Numbering(Counter[str]):
    def next(self, name: str) -> str:
        self[name] += 1
        return name if self[name] == 1 else f"{name}#{self[name]}"


@dataclass
class AgentRun:
    name: str
    stem: str  # its name without a number
    is_alone: bool = False  # it is in the handler's own task
    is_replaying: bool = False  # its last step was stored before, and so has been traced
    cut_short: tuple[str, int] | None = None  # a cancelled step, and the failures before it
    _keys: _Numbering = field(default_factory=_Numbering)

    def key(self, *parts: str | None) -> str:
        key = storable_text(self._keys.next("/".join(filter(None, (self.name, *parts)))))
        return key if len(key) <= MAX_NAME else f"{key[: MAX_NAME - 20]} {digest(key)}"


class AgentRuns:
    """Those of one run of a handler. It must not keep that run alive."""

    def __init__(self) -> None:
        self._ids, self._names = _Numbering(), _Numbering()
        self._is_alone: dict[str | None, bool] = {}  # by the ids that we gave out
        self._known: dict[tuple[str, str | None], AgentRun] = {}
        self._open: list[tuple[AgentRun, list[Any]]] = []

    def new_id(self, run: Run, agent: str) -> str:
        assert run.sequencer is not None
        is_alone = asyncio.current_task() is run.sequencer.task
        name = self._ids.next(f"{run.claim.generation} {agent} {is_alone}")
        self._is_alone[run_id := str(uuid5(run.claim.seed, f"agent run {name}"))] = is_alone
        return run_id

    def find(self, agent: str, ctx: RunContext[Any]) -> AgentRun:
        if (agent, ctx.run_id) not in self._known:
            is_alone = self._is_alone.get(ctx.run_id)
            mark = ctx.run_id if is_alone is None else None if is_alone else digest(ctx.prompt)
            stem = f"{agent}[{mark}]" if mark else agent
            self._known[agent, ctx.run_id] = AgentRun(self._names.next(stem), stem, bool(is_alone))
        return self._known[agent, ctx.run_id]

    @contextmanager
    def running(self, agent: str, ctx: RunContext[Any]) -> Iterator[AgentRun]:
        """Runs that differ only in their number may swap, which is harmless if they are alike."""
        new, inputs = self.find(agent, ctx), [ctx.deps, list(ctx.messages)]
        for other, its_inputs in self._open:
            if (
                other.stem == new.stem
                and not new.is_alone
                and (other is new or its_inputs != inputs)
            ):
                raise UsageError(
                    f'agent "{agent}" runs twice at once with the same '
                    f"{'run_id' if other is new else 'prompt'}, so a replay could mix up the two: "
                    'give each its own, as in agent.run(..., run_id=f"order-{order.id}")'
                )
        self._open.append((new, inputs))
        try:
            yield new
        finally:
            self._open = [each for each in self._open if each[0] is not new]


_agent_runs: WeakKeyDictionary[Run, AgentRuns] = WeakKeyDictionary()


def agent_runs(run: Run) -> AgentRuns:
    return _agent_runs.setdefault(run, AgentRuns())


def tool_call(ctx: RunContext[Any], call_id: str, arguments: object = None) -> str:
    """The tool's name, and which of the calls to it in the model's last reply this is."""
    replies = (each for each in reversed(ctx.messages) if isinstance(each, ModelResponse))
    calls = reply.tool_calls if (reply := next(replies, None)) else []
    same = [call for call in calls if call.tool_call_id == call_id]
    if len(same) != 1:  # a tool has made the call itself, or the model has used one id twice
        return f"{ctx.tool_name or 'call'}[{digest([call_id, arguments]) if same else call_id}]"
    name = same[0].tool_name
    place = [call.tool_call_id for call in calls if call.tool_name == name].index(call_id)
    return f"{name}[{place + 1}]" if place else name


def digest(value: object) -> str:
    text = to_json(value, bytes_mode="base64", fallback=lambda other: type(other).__name__)
    return hashlib.sha256(text).hexdigest()[:10]
