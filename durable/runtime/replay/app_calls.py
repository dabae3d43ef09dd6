"""Calls such as `app.invoke` in a handler's body, which every replay would otherwise repeat.

They are noted as they are made, and stored as one step when a keyed call follows, or when the run
is given up. So a handler that ends with no keyed call after them stores nothing.
"""

import hashlib
import json
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from durable.errors import UsageError
from durable.services.steps.save import StoredStep
from durable.values.encoding.encode import without_unknown_keys
from durable.values.encoding.secrets import without_secrets

Within = sa.Transaction | Literal["ambient"] | None  # the transaction that a call has joined


class AppCall(NamedTuple):
    what: str
    digest: str
    result: Any  # plain JSON


class _Stored(NamedTuple):
    # The key that came next or, if none did, how many had been reached.
    before: str | int  # once a replay is past it, a like call is a new one
    raced: bool  # unless that key may be another task's, which a replay can reach sooner
    result: Any


def digest_of(arguments: object) -> str:
    text = without_secrets(without_unknown_keys(json.dumps(arguments, default=str)))
    return hashlib.sha256(text.encode()).hexdigest()[:24]


class AppCalls:
    """One run's: those that earlier runs stored, and those that it has made since."""

    is_raced = False  # the handler was given up with other tasks under way

    def __init__(self, records: Iterable[StoredStep], reached: set[str]) -> None:
        self.unstored: list[tuple[AppCall, Within]] = []
        self._reached = reached  # the run's own set of keys, which grows
        self._stored: dict[str, dict[str, deque[_Stored]]] = defaultdict(dict)  # by what, digest
        # Made before in a transaction that a suspension rolled back, so they are no new work.
        self.left_open: set[str] = set()
        for step in sorted(records, key=lambda step: step.position):
            record = json.loads(step.result)
            self.left_open.update(record["open"])
            for what, digest, result in record["calls"]:
                call = _Stored(record["before"], record.get("raced", False), result)
                self._stored[what].setdefault(digest, deque()).append(call)

    def replay(self, what: str, digest: str) -> AppCall | None:
        alike = self._stored[what]
        same = alike.get(digest)
        while same:
            call = same.popleft()
            if call.raced or self._is_ahead(call):
                return AppCall(what, digest, call.result)
        # With no key after it, a call may be another task's, or on a path that is not taken again.
        others = (each for calls in alike.values() for each in calls)
        if any(isinstance(each.before, str) and self._is_ahead(each) for each in others):
            raise UsageError(
                f"{what} is called outside any step, and with other arguments than before this "
                "replay: move it into a ctx.transaction, or use ctx.invoke, ctx.emit or ctx.cancel"
            )
        return None

    def _is_ahead(self, call: _Stored) -> bool:
        if isinstance(call.before, int):
            return len(self._reached) <= call.before
        return call.before not in self._reached

    def last_record(self) -> dict[str, Any] | None:
        """The calls that joined no transaction. One that has ended may have been rolled back."""
        made = [call for call, within in self.unstored if within is None]
        record = {"before": len(self._reached), "calls": made, "open": [], "raced": self.is_raced}
        return record if made else None

    def take_record(self, before: str, *, is_refused: bool, raced: bool) -> dict[str, Any] | None:
        """What there is to store. An ambient transaction is open only if that `is_refused`."""

        def is_open(within: Within) -> bool:
            return is_refused if within == "ambient" else bool(within and within.is_active)

        made = [call for call, within in self.unstored if not is_open(within)]
        self.unstored = [each for each in self.unstored if is_open(each[1])]
        newly_open = {call.what for call, _ in self.unstored} - self.left_open
        self.left_open |= newly_open
        record: dict[str, Any] = {"before": before, "calls": made, "open": sorted(newly_open)}
        if raced:
            record["raced"] = True
        return record if made or (newly_open and not is_refused) else None
