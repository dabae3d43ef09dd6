"""Calls such as `app.invoke` in a handler's body, which every replay would otherwise repeat.

They are noted as they are made, and stored as one step when a keyed call follows. So a handler
that makes no keyed call after them stores nothing.
"""

import hashlib
import json
from collections import defaultdict, deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar, cast
from weakref import WeakKeyDictionary

import sqlalchemy as sa

from durable.errors import UsageError
from durable.models import StepKind
from durable.runtime.run import CURRENT_RUN, Run

if TYPE_CHECKING:
    from durable.runtime.application import Middleware
    from durable.runtime.context import Context

T = TypeVar("T")
Within = sa.Transaction | Literal["ambient"] | None  # the transaction that a call has joined

_in_middleware = ContextVar("durable_in_middleware", default=False)


class _Call(NamedTuple):
    what: str
    digest: str
    result: Any


class _Calls:
    """One run's: those that earlier runs stored, and those that it has made since."""

    def __init__(self, run: Run) -> None:
        self.unstored: list[tuple[_Call, Within]] = []
        # By what and digest: the key that each call came before, and its result.
        self._stored: dict[str, dict[str, deque[tuple[str, Any]]]] = defaultdict(dict)
        records = (step for step in run.steps.values() if step.kind == StepKind.CALLS)
        for step in sorted(records, key=lambda step: step.position):
            record = json.loads(step.result)
            for what, digest, result in record["calls"]:
                self._stored[what].setdefault(digest, deque()).append((record["before"], result))

    def replay(self, run: Run, what: str, digest: str) -> _Call | None:
        alike = self._stored[what]
        same = alike.get(digest)
        while same:
            before, result = same.popleft()
            if before not in run.used:
                return _Call(what, digest, result)
        if any(before not in run.used for calls in alike.values() for before, _ in calls):
            raise UsageError(
                f"{what} is called outside any step, and with other arguments than before this "
                "replay: move it into a ctx.transaction, or use ctx.invoke, ctx.emit or ctx.cancel"
            )
        return None


_runs: WeakKeyDictionary[Run, _Calls] = WeakKeyDictionary()


def replayed_run() -> Run | None:
    """The current run, if a replay of it would come to this line again."""
    run = CURRENT_RUN.get(None)
    if run is None or run.current_step is not None or run.outcome or _in_middleware.get():
        return None
    return run


def once(run: Run, what: str, arguments: object, act: Callable[[], tuple[T, Within]]) -> T:
    """Call `act`, or return the result that it gave in an earlier run, which is plain JSON."""
    calls = _runs.get(run) or _runs.setdefault(run, _Calls(run))
    digest = hashlib.sha256(json.dumps(arguments, default=str).encode()).hexdigest()[:24]
    if replayed := calls.replay(run, what, digest):
        return cast(T, replayed.result)
    run.admit(what)
    result, within = act()
    calls.unstored.append((_Call(what, digest, result), within))
    return result


def store(run: Run, key: str) -> None:
    """At the start of a keyed call."""
    current = CURRENT_RUN.get(run)
    if not (calls := _runs.get(current)) or not calls.unstored:
        return
    if current is not run:
        raise UsageError(
            f"a batch task called {calls.unstored[0][0].what} before a sleep, and would call it "
            "again afterwards: give the call a dedupe_key, or make it after the last sleep"
        )

    def is_open(within: Within) -> bool:
        """If so it may yet be rolled back. An ambient one that is open has just been refused."""
        return bool(run.misuse) if within == "ambient" else bool(within and within.is_active)

    made = [call for call, within in calls.unstored if not is_open(within)]
    calls.unstored = [each for each in calls.unstored if is_open(each[1])]
    if made:
        unique = f"calls {run.claim.runs}.{len(run.used)}"
        run.save_note(unique, StepKind.CALLS, {"before": key, "calls": made})


def on_every_run(middleware: "Middleware") -> "Middleware":
    """A middleware's own calls are meant for each run, so they are not replayed."""

    def flagged(value: bool, fn: Callable[..., Any], *args: Any) -> Any:
        token = _in_middleware.set(value)
        try:
            return fn(*args)
        finally:
            _in_middleware.reset(token)

    def wrapped(ctx: "Context", call_next: Callable[[], Any]) -> Any:
        return flagged(True, middleware, ctx, lambda: flagged(False, call_next))

    return wrapped
