"""What a run has published or reported, until it is stored."""

import math
import threading
from collections import Counter
from collections.abc import Sequence

from durable.services.executions.fence import Fence
from durable.services.runs.claim import Claim
from durable.services.steps.output import Entry, Output, Progress, ShownItems


class Outbox:
    """Handlers add to it, and the writer takes from it. Items are numbered here, in order."""

    def __init__(self, claim: Claim) -> None:
        self.weight = 0  # characters that are not stored yet
        self.streamed: int | None = None  # the number of the last entry that this run has stored
        self.step_progress: dict[str, str | None] = {}  # as far as this run knows it
        self.held_back: dict[str, Progress] = {}  # to commit with a transactional step
        self.resumable: dict[str, Sequence[str]] = {}  # the items behind each step's progress
        self.follows_a_failure = bool(claim.attempts or claim.retries or claim.has_snoozed)
        self.shown: ShownItems | None = None  # the body's items in earlier runs, if it does
        # What the handler has shown since its last keyed call, and was taken for a replay.
        # After a failure it may be going another way, which only its next call tells.
        self._skipped_items: list[str] = []  # from the first that is not `shown`
        self._skipped_progress: Progress | None = None
        self._claim = claim
        self._last_stored: str | None = None
        self._as_of = -math.inf
        self._length = claim.shown.stream_length or 0
        self._marks = {"stream": claim.shown.stream_mark, "progress": claim.shown.progress_mark}
        self._calls: Counter[tuple[str, int]] = Counter()
        self._furthest: dict[str, int] = {}
        self._entries: list[Entry] = []
        self._progress: dict[str | None, Progress] = {}
        self._may_have_published = bool(self._length)  # in an earlier run, under any key
        self._published: Counter[str] = Counter()  # by each step's latest try
        self._restarting: set[str] = set()
        self._is_scheduled = False
        self._lock = threading.Lock()

    @property
    def is_empty(self) -> bool:
        return not (self._entries or self._progress)

    def offer_item(self, position: int, text: str) -> bool:
        """As `add_item`, from the handler's body, where an earlier run may have made the call."""
        with self._lock:
            if self._mark("stream", position):
                self._add_skipped()
                self._append(None, text)
                return self._schedule()
            if self.shown and (self._skipped_items or not self.shown.has(text)):
                self._skipped_items.append(text)
            return False

    def offer_progress(self, position: int, text: str) -> bool:
        """False if an earlier run has made this call."""
        with self._lock:
            if mark := self._mark("progress", position):
                self._set(Progress(text, None, mark))
            elif self.follows_a_failure:
                self._skipped_progress = Progress(text, None)
            return mark is not None

    def decide_skipped(self, *, is_replay: bool) -> None:
        with self._lock:
            if is_replay:
                self._skipped_items, self._skipped_progress = [], None
            else:
                self._add_skipped()

    def depend_on(self, last_stored: str | None, as_of: float) -> None:
        """Nothing more is stored if a failover has lost that step."""
        with self._lock:
            if as_of >= self._as_of:  # or its thread was overtaken, and knows an older step
                self._last_stored, self._as_of = last_stored, as_of

    def begin_try(self, key: str) -> None:
        self.held_back.pop(key, None)
        if self._published.pop(key, 0) or self._may_have_published:
            self._restarting.add(key)

    def is_restarting(self, key: str) -> bool:
        """An earlier try's items may be stored, and its next item or its end removes them."""
        return key in self._restarting

    def end_try(self, key: str) -> None:
        self.resumable.pop(key, None)
        with self._lock:
            self._restart(key)

    def add_item(self, step_key: str, text: str) -> bool:
        """True if the writer must be told, as it is not about to look anyway."""
        with self._lock:
            self._publish(step_key, text)
            return self._schedule()

    def add_progress(self, step_key: str, text: str, items: Sequence[str] = ()) -> None:
        """`items` are the step's, and commit with it."""
        with self._lock:
            for item in items:
                self._publish(step_key, item)
            self._set(Progress(text, step_key, published=self._published[step_key]))

    def take(self) -> Output:
        with self._lock:
            self._is_scheduled = False
            entries, progress = list(self._entries), list(self._progress.values())
            claim = self._claim
            fence = Fence(claim.id, claim.token, after=self._last_stored, streamed=self.streamed)
            return Output(fence, claim.generation, entries, self._marks["stream"], progress)

    def discard(self, output: Output) -> None:
        """It has been stored, or never will be."""
        with self._lock:
            last = output.entries[-1].number if output.entries else 0
            self.streamed = last or self.streamed
            self._entries = [entry for entry in self._entries if entry.number > last]
            self.weight = sum(len(entry.value or "") for entry in self._entries)
            for each in output.progress:
                if self._progress.get(each.step_key) is each:
                    del self._progress[each.step_key]

    def _mark(self, kind: str, position: int) -> list[int] | None:
        """Count a call in the handler's body. None if an earlier run has made it."""
        # A step that was retried has a later position than the steps that were kept after it.
        position = self._furthest[kind] = max(position, self._furthest.get(kind, position))
        self._calls[kind, position] += 1
        mark, reached = [position, self._calls[kind, position]], self._marks[kind]
        if reached is not None and mark <= reached:
            return None
        self._marks[kind] = mark
        return mark

    def _schedule(self) -> bool:
        was_scheduled, self._is_scheduled = self._is_scheduled, True
        return not was_scheduled

    def _add_skipped(self) -> None:
        for text in self._skipped_items:
            self._append(None, text)
        self._skipped_items = []
        if self._skipped_progress:
            self._set(self._skipped_progress)

    def _set(self, progress: Progress) -> None:
        self._skipped_progress = None
        self._progress.pop(progress.step_key, None)  # so that the latest comes last
        self._progress[progress.step_key] = progress

    def _publish(self, step_key: str, text: str) -> None:
        self._published[step_key] += 1
        self._restart(step_key)
        self._append(step_key, text)

    def _restart(self, key: str) -> None:
        # Not sooner, so that the first item after it is the new try's own.
        if key in self._restarting:
            self._restarting.remove(key)
            self._append(key, None)

    def _append(self, step_key: str | None, text: str | None) -> None:
        self._length += 1
        self.weight += len(text or "")
        self._entries.append(Entry(self._length, step_key, text))
