"""Calls such as `app.invoke` in a handler's body, which every replay would otherwise repeat.

They are noted as they are made, and stored as one step when a keyed call follows, or when the run
is given up. So a handler that ends with no keyed call after them stores nothing. A call that joins
a transaction counts only once that has committed.
"""

import hashlib
import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from durable.db.commits import Fate, Write
from durable.errors import UsageError
from durable.runtime.replay.journal import Journal
from durable.services.steps.save import StoredStep
from durable.values.encoding.encode import without_unknown_keys
from durable.values.encoding.secrets import without_secrets


class AppCall(NamedTuple):
    what: str
    digest: str
    result: Any  # plain JSON


class Record(NamedTuple):
    position: int  # among the steps
    content: dict[str, Any]


class _Stored(NamedTuple):
    # The key that came next or, if none did, how many steps had been reached.
    before: str | int  # once a replay is past it, a like call is a new one
    raced: bool  # unless that key may be another task's, which a replay can reach sooner
    is_binding: bool  # a replay that makes another call in its place is refused
    result: Any


class _Passed(NamedTuple):
    """The last keyed call, and how many calls it left unstored."""

    key: str
    position: int  # of the step before it
    raced: bool
    calls: int


def digest_of(arguments: object) -> str:
    text = without_secrets(without_unknown_keys(json.dumps(arguments, default=str)))
    return hashlib.sha256(text.encode()).hexdigest()[:24]


class AppCalls:
    """One run's: those that earlier runs stored, and those that it has made since."""

    is_raced = False  # the handler was given up with other tasks under way
    _passed = _Passed("", -1, False, 0)

    def __init__(self, records: Iterable[StoredStep], journal: Journal) -> None:
        self.unstored: list[tuple[AppCall, Write]] = []
        self._journal = journal
        self._stored: dict[str, dict[str, deque[_Stored]]] = defaultdict(dict)  # by what, digest
        self._replayed: dict[tuple[str, str], list[tuple[_Stored, Write]]] = defaultdict(list)
        # Made before in a transaction that did not commit, so they are no new work.
        self.left_open: set[str] = set()
        self._unmade: dict[tuple[str, str], AppCall] = {}  # by what and digest
        notes = [(step.position, {"number": 0} | json.loads(step.result)) for step in records]
        # Not the run's number, which a fork counts from one again.
        self._number: int = max((record["number"] for _, record in notes), default=0)
        for _, record in sorted(notes, key=lambda note: (note[0], note[1]["number"])):
            self.left_open.update(record["open"])
            self._unmade |= {(it[0], it[1]): AppCall(*it) for it in record.get("unmade", ())}
            # With no key after it, a call may be another task's, or on a path not taken again.
            # One that was committed late may have been for rows that are gone by now.
            is_binding = isinstance(record["before"], str) and not record.get("late")
            for what, digest, result in record["calls"]:
                call = _Stored(record["before"], record.get("raced", False), is_binding, result)
                self._stored[what].setdefault(digest, deque()).append(call)

    def replay(
        self, what: str, digest: str, follow: Callable[[], Write], *, dry: bool
    ) -> AppCall | None:
        alike, replayed = self._stored[what], self._replayed[what, digest]
        same = alike.setdefault(digest, deque())
        # The handler is trying a transaction again, and this is the call that it had in it.
        while replayed and replayed[-1][1].fate is Fate.ROLLED_BACK:
            same.appendleft(replayed.pop()[0]._replace(raced=False))
        while same:
            call = same.popleft()  # at once, or another thread might take it too
            if call.raced or self._is_ahead(call):
                try:
                    replayed.append((call, follow()))
                except BaseException:  # the handler may try again
                    same.appendleft(call._replace(raced=False))
                    raise
                return AppCall(what, digest, call.result)
        if unmade := self._unmade.get((what, digest)):
            return unmade if dry else None  # a dry run cannot make it again
        others = (each for calls in alike.values() for each in calls)
        if any(each.is_binding and self._is_ahead(each) for each in others):
            raise UsageError(
                f"{what} is called outside any step, and with other arguments than before this "
                "replay: move it into a ctx.transaction, or use ctx.invoke, ctx.emit or "
                "ctx.cancel. That adds a step, so put it behind ctx.patched()"
            )
        return None

    def _is_ahead(self, call: _Stored) -> bool:
        if isinstance(call.before, int):
            return self._journal.steps_reached <= call.before
        return call.before not in self._journal.reached

    def take_record(self, key: str, *, raced: bool, is_going_on: bool) -> Record | None:
        """What there is to store. Unless the run `is_going_on`, what is open will be undone."""
        record = self._take(key, raced, is_going_on)
        self._passed = _Passed(key, self._journal.position, raced, len(self.unstored))
        return record

    def take_last_record(self, *, is_blocked: bool) -> Record | None:
        """What there is to store as the run ends."""
        if self.is_raced or is_blocked:
            return self._take(self._journal.steps_reached, self.is_raced, False)
        # What no keyed call has followed is work to do again. The rest may have committed since.
        del self.unstored[self._passed.calls :]
        record = self._take(self._passed.key, self._passed.raced, False)
        return record and Record(self._passed.position, record.content | {"late": True})

    def _take(self, before: str | int, raced: bool, is_going_on: bool) -> Record | None:
        calls, self.unstored, made = self.unstored, [], []
        for call, write in calls:
            if write.fate is Fate.COMMITTED:
                made.append(call)
            else:
                self.unstored.append((call, write))
        newly_open = {call.what for call, _ in self.unstored} - self.left_open
        if not (made or (newly_open and is_going_on)):
            return None
        unmade = {call[:2]: call for call, _ in self.unstored if call[:2] not in self._unmade}
        self.left_open |= newly_open
        self._unmade |= unmade
        self._number += 1
        record = {"before": before, "calls": made, "open": sorted(newly_open)}
        optional = {"raced": raced, "unmade": [*unmade.values()]}
        given = {name: value for name, value in optional.items() if value}
        return Record(self._journal.position, {"number": self._number, **record, **given})
