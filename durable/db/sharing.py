"""Letting the calls that a process makes at the same moment share a statement and its commit."""

import threading
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, TypeVar

from durable.db.compiled import Rows
from durable.db.pool import Pool, is_transient
from durable.sql.expressions import Members, Write

T = TypeVar("T")

_LARGEST = 64 * 1024  # characters of a payload. A larger one would hold the others up
_MOST = 200  # calls in a statement
_PATIENCE = 1.0  # seconds for a commit that is ahead, which may hang
_IDLE_EXIT = 0.2
_ALONE: Any = object()  # in place of a result: nothing is stored, and the caller must write it


class _Call(NamedTuple):
    write: Write[Any]
    member: Mapping[str, Any]
    future: Future[Any]


class SharedCommits:
    """A lone call commits on its own thread. Those that come meanwhile go together, on another
    thread, so that a caller who is interrupted takes nobody's commit down."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._changed = threading.Condition(threading.Lock())
        self._gathered: list[_Call] = []
        self._committers: set[int] = set()  # threads
        self._has_thread = False

    def execute(self, statement: Any, parameters: Mapping[str, Any], /) -> Rows:
        return self._pool.execute(statement, parameters)

    def together(self, write: Write[T], members: Members) -> T:
        """Call `write`, which makes one statement, perhaps with other callers' members too."""
        if len(members) != 1 or len(members[0]["payload"] or "") > _LARGEST:
            return write(self._pool, members)
        try:
            with self._changed:
                is_first = not (self._committers or self._gathered)
                call = None if is_first else self._join(write, members[0])
                if is_first:
                    self._committers.add(threading.get_ident())
            result: T = self._result_of(call) if call else _ALONE
            return write(self._pool, members) if result is _ALONE else result
        finally:
            self._make_way()

    def _make_way(self) -> None:
        if (thread := threading.get_ident()) in self._committers:
            with self._changed:
                self._committers.remove(thread)
                self._changed.notify()

    def _join(self, write: Write[Any], member: Mapping[str, Any]) -> _Call:
        if not self._has_thread:
            threading.Thread(target=self._serve, name="durable-calls", daemon=True).start()
            self._has_thread = True
        self._gathered.append(call := _Call(write, member, Future()))
        return call

    def _result_of(self, call: _Call) -> Any:
        try:
            wait([call.future], _PATIENCE)
        finally:
            is_withdrawn = call.future.cancel()
        return _ALONE if is_withdrawn else call.future.result()

    def _serve(self) -> None:
        while calls := self._next_calls():
            alike: dict[Write[Any], list[_Call]] = defaultdict(list)
            for call in calls:
                alike[call.write].append(call)
            for write, its in alike.items():
                self._commit(write, [it for it in its if it.future.set_running_or_notify_cancel()])

    def _next_calls(self) -> list[_Call]:
        self._make_way()
        with self._changed:
            self._changed.wait_for(lambda: self._gathered and not self._committers, _IDLE_EXIT)
            calls, self._gathered = self._gathered[:_MOST], self._gathered[_MOST:]
            self._has_thread = bool(calls)
            if calls:
                self._committers.add(threading.get_ident())
            return calls

    def _commit(self, write: Write[Any], calls: list[_Call]) -> None:
        try:
            result = write(self._pool, [call.member for call in calls]) if calls else None
        except BaseException as error:  # even a connect hook's exit, or they would wait for ever
            may_have_committed = is_transient(error) or not isinstance(error, Exception)
            if may_have_committed:
                for call in calls:
                    call.future.set_exception(error)
                return
            result = _ALONE  # nothing was stored, and only singly can they tell whose fault it is
        for call in calls:
            call.future.set_result(result)
