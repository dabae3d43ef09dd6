"""What a run has published or reported, until it is stored."""

import math
import threading
from collections import Counter
from collections.abc import Sequence
from itertools import dropwhile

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
        # What the handler has shown since its last keyed call, and was taken for a replay.
        # After a failure it may be going another way, which only its next call tells.
        self.skipped_items: list[str] = []
        self.skipped_progress: Progress | None = None
        self.new_items: list[str] = []  # the body's, which must follow any of those that are shown
        self._follows_a_failure = bool(claim.attempts or claim.retries or claim.has_snoozed)
        self._fence, self._generation = Fence(claim.id, claim.token), claim.generation
        self._fence_as_of = -math.inf
        self._length = claim.shown.stream_length or 0
        self._marks = {"stream": claim.shown.stream_mark, "progress": claim.shown.progress_mark}
        self._stream_mark = claim.shown.stream_mark  # of the body's last item among the entries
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
        """From the handler's body. False if an earlier run has made this call."""
        with self._lock:
            if mark := self._mark("stream", position):
                self.new_items.append(text)
            elif self._follows_a_failure:
                self.skipped_items.append(text)
            return mark is not None

    def offer_progress(self, position: int, text: str) -> Progress | None:
        """The same, but it gives what there is to add."""
        with self._lock:
            if mark := self._mark("progress", position):
                return Progress(text, None, mark)
            if self._follows_a_failure:
                self.skipped_progress = Progress(text, None)
            return None

    def forget_skipped(self) -> None:
        self.skipped_items, self.skipped_progress = [], None

    def depend_on(self, last_stored: str | None, as_of: float) -> None:
        """Nothing more is stored if a failover has lost that step."""
        with self._lock:
            if as_of >= self._fence_as_of:  # or its thread was overtaken, and knows an older step
                self._fence, self._fence_as_of = self._fence._replace(after=last_stored), as_of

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

    def add_offered(self, shown: ShownItems | None) -> bool:
        """The same for the body's items: the skipped from the first not `shown`, then the new."""
        with self._lock:
            if shown is None and self.skipped_items:  # a thread has just skipped its first
                return False
            unshown = dropwhile(shown.has, self.skipped_items) if shown else ()
            texts = [*unshown, *self.new_items]
            self.skipped_items, self.new_items = [], []
            for text in texts:
                self._append(None, text)
            self._stream_mark = self._marks["stream"]  # not sooner, or a replay might skip one
            return bool(texts) and self._schedule()

    def add_progress(self, progress: Progress, items: Sequence[str] = ()) -> None:
        """`items` are its step's, and commit with it."""
        with self._lock:
            for text in items:
                self._publish(progress.step_key, text)
            if progress.step_key is not None:
                progress = progress._replace(published=self._published[progress.step_key])
            self.skipped_progress = None
            self._progress.pop(progress.step_key, None)  # so that the latest comes last
            self._progress[progress.step_key] = progress

    def take(self) -> Output:
        with self._lock:
            self._is_scheduled = False
            entries, progress = list(self._entries), list(self._progress.values())
            fence = self._fence._replace(streamed=self.streamed)
            return Output(fence, self._generation, entries, self._stream_mark, progress)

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

    def _publish(self, step_key: str | None, text: str) -> None:
        if step_key is not None:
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
