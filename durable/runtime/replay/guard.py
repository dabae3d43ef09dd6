"""Is the claim still this run's? What the database last said, and who must hear of a stop."""

import threading
import time
from collections.abc import Callable
from datetime import datetime

from durable.services.executions.fence import Verdict
from durable.services.steps.save import Saved


class ClaimGuard:
    """Other threads tell it of a stop, so it takes no lock and each change is one assignment."""

    # Class-level defaults keep a run that takes no step cheap.
    stopped = False  # the execution has been cancelled or superseded
    gone = False  # the claim is no longer ours
    is_overdue = False  # the deadline has passed, which stops the run only if its code asks
    on_stop: Callable[[], object] | None = None
    verified_at = 0.0  # when the database last answered for the claim, by our own clock
    verified_under: int | None = None  # the lease's token when that question was sent
    checked: tuple[datetime, int | None] | None = None  # the same, before the run had a thread
    active_at = 0.0  # when the run last made a keyed call, published or reported progress

    def __init__(self, now: datetime) -> None:
        self.now = now  # the database's time, as of its last answer
        self.events: dict[object, threading.Event] = {}  # each `ctx.cancel_event`, by its step

    @property
    def must_stop(self) -> bool:
        return self.stopped or self.gone

    def note_reply(self, saved: Saved) -> None:
        self.now, self.verified_at = saved.now or self.now, time.monotonic()
        if saved.verdict is not Verdict.OK:
            self.hear(saved.verdict)

    def hear(self, verdict: Verdict) -> None:
        if verdict in (Verdict.STOPPED, Verdict.GONE):
            self.stop(gone=verdict is Verdict.GONE)

    def stop(self, *, gone: bool) -> None:
        if gone:
            self.gone = True
        else:
            self.stopped = True
        for event in self.events.copy().values():
            event.set()
        if self.on_stop:
            self.on_stop()

    def event_for(self, step: object) -> threading.Event:
        """One that is set when the run must stop. `step` is None for the handler's own."""
        event = self.events.setdefault(step, threading.Event())
        if self.must_stop:
            event.set()
        return event
