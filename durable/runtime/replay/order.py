"""In which order did the calls of an async handler come out?

Steps that overlap end in an order of their own, and the handler may have acted on it. So a step's
`detail` says where its outcome came, unless its position does:

- "order" is the highest position that had been given out by then, and a count to break ties.
- "after" has, for this outcome and earlier ones, the calls that had been made before each.
- "lull" is how many seconds the handler took to make such a call, if that was long.

A start mark, or a part of a `ctx.parallel`, is no outcome. It has "after" if its call overlapped
another, so that a replay knows to wait for that call.
"""

import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from durable.models import StepKind, StepStatus
from durable.services.steps.save import StepWrite, StoredStep

Place = tuple[int, int]

MAY_OVERLAP = frozenset(
    map(
        StepKind,
        ("step", "parallel", "invoke", "invoke_many", "emit", "cancel", "now", "subscribe"),
    )
)
_LONG_LULL = 1.0


@dataclass(slots=True)
class _Open:
    overlaps: bool = False
    rows: int = 1  # that are yet to be stored. The last of a `ctx.parallel` stands for them all
    precedes: str | None = None  # the first outcome to be handed out after it, if it is unreported


class Order:
    """A transaction stores its step on a thread, so this has a lock."""

    lull = 0.0  # the longest that is stored
    _last: Place = (-1, 0)
    _stored_left = 0
    _has_marks = False
    _unreported_lull = 0.0

    def __init__(self, steps: Mapping[str, StoredStep]) -> None:
        self.line: OrderedDict[str, Place] = OrderedDict()  # stored, and not yet handed out
        self._after: dict[str, list[str]] = {}  # by outcome: the calls that came before it
        self._firm: set[str] = set()  # outcomes that a replay may not pass over
        self._reported: set[str] = set()  # calls whose moment is stored, so no "after" lists them
        self.open_calls: dict[str, _Open] = {}
        self._recent: list[str] = []  # unreported calls since the last outcome was handed out
        self._late: dict[str, list[str]] = {}  # and those before it, by the outcome that followed
        self._lock = threading.Lock()
        if steps:
            self._load(steps)

    def _load(self, steps: Mapping[str, StoredStep]) -> None:
        places: dict[str, Place] = {}
        reports: list[tuple[StoredStep, str, list[str]]] = []
        loose = set()  # calls that a retry has unbound
        for key, step in steps.items():
            if step.kind not in MAY_OVERLAP:
                continue
            detail = step.detail or {}
            call = detail.get("branch_of", key)
            self._has_marks |= step.status == StepStatus.STARTED
            if not step.binding:
                loose.add(call)
            if "order" in detail or "after" in detail:
                self._firm.add(call)
                self.lull = max(self.lull, detail.get("lull", 0))
                for outcome, calls in detail.get("after", {}).items():
                    reports.append((step, outcome, calls))
            if step.status != StepStatus.STARTED:
                places[call] = max(places.get(call, self._last), place_of(step))
                if "order" in detail or (call == key and step.kind != StepKind.PARALLEL):
                    self._reported.add(call)
        after: dict[str, list[str]] = defaultdict(list)
        for step, outcome, calls in reports:
            # A retry may have taken that outcome back, and its new one follows other calls.
            if outcome in places and (step.binding or outcome in loose):
                after[outcome] += calls
                if step.status != StepStatus.STARTED:  # a mark is overwritten, with its report
                    self._reported.update(calls)
        self.line.update(sorted(places.items(), key=lambda item: item[1]))
        self._after, self._firm = after, self._firm.union(after) - loose
        self._last, self._stored_left = max(places.values(), default=self._last), len(places)

    @property
    def is_replaying(self) -> bool:
        """Outcomes of earlier runs are still to be handed out, so no new work may start."""
        return self._stored_left > 0

    @property
    def is_idle(self) -> bool:
        """A call that is made now, and is joined by no other, has its place by its position."""
        return not (self._has_marks or self.line or self._late or self._recent or self.open_calls)

    def first(self) -> str | None:
        with self._lock:
            return next(iter(self.line), None)

    def missing(self, key: str, reached: set[str]) -> str | None:
        """A call that must be made again before this outcome is handed out."""
        calls = self._after.get(key)
        while calls and calls[-1] in reached:
            calls.pop()
        return key if key not in reached else calls[-1] if calls else None

    def expects(self, reached: set[str]) -> bool:
        return any(self.missing(key, reached) for key in self._firm.intersection(self.line))

    def lacks_a_call(self, reached: set[str]) -> bool:
        """One that overlapped another, whether or not it has an outcome."""
        return not self._firm <= reached

    def is_firm(self, key: str) -> bool:
        return key in self._firm

    def pass_over(self, key: str) -> None:
        """Stop waiting for its call, or for those that came before it."""
        calls = self._after.pop(key, None)
        if not (calls and key in self.open_calls):
            self.leave_line(key)

    def leave_line(self, key: str) -> Place | None:
        with self._lock:
            self._after.pop(key, None)  # a `ctx.parallel` may come back, with a new outcome
            if (place := self.line.pop(key, None)) and self._stored_left:
                self._stored_left -= 1
            return place

    def overlaps(self, key: str) -> bool:
        return key in self.open_calls and self.open_calls[key].overlaps

    def open(self, key: str, since: float) -> None:
        """The handler has made this call. It was last handed an outcome at the time `since`."""
        with self._lock:
            if len(self.open_calls) == 1:
                next(iter(self.open_calls.values())).overlaps = True
            if key not in self._reported:
                self._recent.append(key)
                if self.open_calls and (lull := time.monotonic() - since) > _LONG_LULL:
                    self._unreported_lull = max(self._unreported_lull, round(lull, 1))
            self.open_calls[key] = _Open(bool(self.open_calls))

    def expect(self, key: str, rows: int) -> None:
        self.open_calls[key].rows = rows

    def close(self, key: str) -> Place | None:
        """It has been handed out, or never will be."""
        place = self.leave_line(key)
        with self._lock:
            self.open_calls.pop(key, None)
            if place and self._recent:
                if others := [each for each in self._recent if each != key]:
                    self._late[key] = others
                for each in self.open_calls.keys() & others:
                    self.open_calls[each].precedes = key
                self._recent = []
        return place

    def stamp(self, writes: Sequence[StepWrite], position: int) -> list[StepWrite]:
        """Give each outcome its place. They commit together, before any other is stamped."""
        stamped, last, rows = [], self._last, dict[str, int]()
        with self._lock:
            for write in writes:
                step, detail = write.step, write.step.get("detail") or {}
                key = detail.get("branch_of", step["key"])
                added: dict[str, Any] = {}
                if call := self.open_calls.get(key):
                    is_mark = step.get("status") == StepStatus.STARTED
                    rows[key] = rows.get(key, call.rows) - (not is_mark)
                    if is_mark or rows[key]:
                        added = self._report_unfinished(key, call) if call.overlaps else {}
                    elif call.overlaps or self._late or (step["position"], 0) <= last:
                        report = self._report(key) if last is self._last else {}
                        last = (position, last[1] + 1)
                        added = {"order": list(last)} | report
                if added:
                    write = write._replace(step={**step, "detail": detail | added})
                stamped.append(write)
        return stamped

    def _report_unfinished(self, key: str, call: _Open) -> dict[str, Any]:
        """Only its own call, or each of a thousand marks would list all the others."""
        following = call.precedes or (key not in self._reported and next(iter(self.line), None))
        lull = {"lull": self._unreported_lull} if self._unreported_lull else {}
        return {"after": {following: [key]} if following else {}} | lull

    def _report(self, key: str) -> dict[str, Any]:
        after, following = dict(self._late), next(iter(self.line), key)
        if others := [each for each in self._recent if each != following]:
            after[following] = others
        return {k: v for k, v in (("after", after), ("lull", self._unreported_lull)) if v}

    def note(self, key: str, step: StoredStep) -> None:
        """This outcome has committed."""
        detail = step.detail or {}
        with self._lock:
            if not (call := self.open_calls.get(key := detail.get("branch_of", key))):
                return
            call.rows -= 1
            if not call.rows:
                self.line[key] = self._last = place_of(step)
            if after := detail.get("after"):
                told = {each for calls in after.values() for each in calls}
                self._reported |= told
                for each in self.open_calls.keys() & told:
                    self.open_calls[each].precedes = None
                self._recent = [each for each in self._recent if each not in told]
                late = {k: [it for it in v if it not in told] for k, v in self._late.items()}
                self._late = {k: calls for k, calls in late.items() if calls}


def place_of(step: StoredStep) -> Place:
    position, count = (step.detail or {}).get("order") or (step.position, 0)
    return position, count
