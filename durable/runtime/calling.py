"""Which transaction a call on an app belongs in, and that a replay does not repeat it."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol, TypeVar

import sqlalchemy as sa

from durable.db.bell import ANYTHING
from durable.errors import UsageError
from durable.runtime import unkeyed
from durable.runtime.application import Application
from durable.runtime.run import CURRENT_RUN
from durable.runtime.transactions import OPEN_STEP
from durable.services import inserting, invoking
from durable.services.invocations import Invoked, Request
from durable.services.joining import SessionLike, connection_of, joined

T = TypeVar("T")


def is_dry_run() -> bool:
    return (run := CURRENT_RUN.get(None)) is not None and run.is_dry


class AmbientTransaction(Protocol):
    """A framework's current transaction, which calls join without being given a `session=`."""

    def join(self) -> AbstractContextManager[sa.Connection] | None:
        """None when no transaction is open."""

    def after_commit(self, callback: Callable[[], None]) -> None: ...


class Caller(Application):
    ambient: AmbientTransaction | None = None

    def _submit(self, wanted: Sequence[Request], session: SessionLike | None) -> list[Invoked]:
        rows = [request.row for request in wanted]
        if is_dry_run():
            return [Invoked(row["id"], False) for row in rows]
        is_plain = all(request.is_plain for request in wanted)
        # A timer, a supersede or an unknown queue concerns more than one queue's claims.
        topics = {
            row.get("queue", ANYTHING)
            if is_plain and "delay" not in row and "run_at" not in row
            else ANYTHING
            for row in rows
        }
        atomic = not is_plain or len(inserting.chunks(rows)) > 1
        if atomic or session is not None or self.ambient or OPEN_STEP.get():
            with self._writing(session, topics, atomic=atomic) as conn:
                return invoking.submit(conn, wanted)
        invoked = invoking.create(self.database.pool, wanted)
        self.database.bell.ring(topics)
        return invoked

    def _write(
        self,
        what: str,
        target: object,
        session: SessionLike | None,
        act: Callable[[sa.Connection], T],
    ) -> T:
        def write() -> T:
            with self._writing(session) as conn:
                return act(conn)

        return self._once(what, target, session, write)

    def _once(
        self, what: str, arguments: object, session: SessionLike | None, act: Callable[[], T]
    ) -> T:
        if (run := unkeyed.replayed_run()) is None:
            return act()
        return unkeyed.once(run, what, arguments, lambda: (act(), self._joined_by(session)))

    def _joined_by(self, session: SessionLike | None) -> unkeyed.Within:
        if session is None:
            return "ambient" if self.ambient and self.ambient.join() else None
        conn = connection_of(session)
        raw: Any = conn.connection.dbapi_connection
        return None if raw.autocommit else conn.get_transaction()

    def _connection(self, session: SessionLike | None) -> AbstractContextManager[sa.Connection]:
        return self._writing(session, ())

    @contextmanager
    def _writing(
        self,
        session: SessionLike | None,
        topics: Collection[str] = (ANYTHING,),
        *,
        atomic: bool = True,
    ) -> Iterator[sa.Connection]:
        """The transaction that a call belongs in. Workers hear of `topics` after its commit."""
        database = self.database
        if topics and is_dry_run():
            raise UsageError("the app changes nothing while `check` runs: move this call to a step")
        if session is not None:
            with joined(session, database.schema) as conn:
                yield conn
            if topics:
                database.bell.ring_after(session, topics)
        elif (step := OPEN_STEP.get()) and step.is_on(database):
            with joined(step.transaction.connection(), database.schema) as conn:
                yield conn
            if topics:
                step.on_commit.append(lambda: database.bell.ring(topics))
        elif self.ambient and (theirs := self.ambient.join()):
            with theirs as lent, joined(lent, database.schema) as conn:
                yield conn
            if topics:
                self.ambient.after_commit(lambda: database.bell.ring(topics))
        else:
            with database.pool.transaction() if atomic else database.pool.statement() as conn:
                yield conn
            if topics:
                database.bell.ring(topics)
