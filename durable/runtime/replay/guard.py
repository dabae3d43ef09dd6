"""Is the claim still this run's? What the database last said, and who must hear of a stop."""

import threading
import time
from collections.abc import Callable
from datetime import datetime

from durable.services.executions.fence import Verdict
from durable.services.steps.save import Saved

_MOST_QUEUED = 0.05  # seconds


class ClaimGuard:
    """Other threads tell it of a stop, so it takes no lock and each change is one assignment."""

    # Class-level defaults keep a run that takes no step cheap.
    stopped = False  # the execution has been cancelled or superseded
    gone = False  # the claim is no longer ours
    is_paused = False  # unlike a stop, it lets a step that is running finish undisturbed
    is_overdue = False  # the deadline has passed, which stops the run only if its code asks
    verified_at = 0.0  # when the database last answered for the claim, by our own clock
    verified_under: int | None = None  # the lease's token when that question was sent
    checked: tuple[datetime, int | None] | None = None  # the same, before the run had a thread
    active_at = 0.0  # when the run last made a keyed call, published or reported progress

    def __init__(self, now: datetime) -> None:
        self.now = now  # the database's time, as of its last answer
        self.on_stop: list[Callable[[], object]] = []
        self.events: dict[object, threading.Event] = {}  # each `ctx.cancel_event`, by its step

    @property
    def must_stop(self) -> bool:
        return self.stopped or self.gone

    def note_reply(self, saved: Saved) -> None:
        self.now, self.verified_at = saved.now or self.now, time.monotonic()
        if saved.is_paused:
            self.is_paused = True
        if saved.verdict is not Verdict.OK:
            self.hear(saved.verdict)

    def note_resumed(self) -> None:
        """A thread hears of a reply as it wakes. A task first waits for its place on the loop."""
        if (now := time.monotonic()) - self.verified_at < _MOST_QUEUED:
            self.verified_at = now

    def hear(self, verdict: Verdict) -> None:
        if verdict in (Verdict.STOPPED, Verdict.GONE):
            self.stop(gone=verdict is Verdict.GONE)
        elif verdict is Verdict.PAUSED:
            self.is_paused = True

    def stop(self, *, gone: bool) -> None:
        if gone:
            self.gone = True
        else:
            self.stopped = True
        for event in self.events.copy().values():
            event.set()
        for listener in self.on_stop.copy():
            listener()

    def event_for(self, step: object, new: threading.Event) -> threading.Event:
        """One that is set when the run must stop. `step` is None for the handler's own."""
        event = self.events.setdefault(step, new)
        if self.must_stop:
            event.set()
        return event
