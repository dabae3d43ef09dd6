"""Which transaction a call on an app belongs in, and that a replay does not repeat it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Protocol, TypeVar, cast
from uuid import UUID

import sqlalchemy as sa

from durable.db.commits import Write, follow
from durable.db.notifier import ANYTHING
from durable.errors import UsageError
from durable.models import StepKind
from durable.runtime.application import Application
from durable.runtime.replay.app_calls import AppCall, AppCalls, digest_of
from durable.runtime.replay.handle import Handle
from durable.runtime.replay.keyed import admit, fetch
from durable.runtime.replay.middleware import IN_MIDDLEWARE
from durable.runtime.replay.origins import origin, tied_to
from durable.runtime.replay.run import CURRENT_RUN, Run
from durable.runtime.replay.transactions import OPEN_TRANSACTION, next_seed
from durable.runtime.replay.writes import catch_up
from durable.services.events.emit import publish, publish_at_once
from durable.services.executions.invoke import submit, submit_at_once
from durable.services.executions.options import Invoked, InvokeOptions, Request, requests
from durable.sql.expressions import Sharing
from durable.sql.fitness import explaining_refusals
from durable.sql.transaction import SessionLike, connection_of, joined
from durable.tasks import TaskRef
from durable.values.encoding.keys import CURRENT_KEYS

R = TypeVar("R")
T = TypeVar("T")


def is_dry_run() -> bool:
    return (run := CURRENT_RUN.get(None)) is not None and run.is_dry


def _catch_up() -> None:
    """A handler's call on an app comes after its calls on `ctx`, and sees what they wrote."""
    if (run := CURRENT_RUN.get(None)) and run.behind:
        run.drive(catch_up(run))


def replayed_run() -> Run | None:
    """The current run, if a replay of it would come to this line again."""
    run = CURRENT_RUN.get(None)
    if run is None or run.open_steps.current or run.outcome or IN_MIDDLEWARE.get():
        return None
    return run


def _earlier_calls(run: Run) -> AppCalls:
    keys = [key for key, step in run.journal.steps.items() if step.kind == StepKind.CALLS]
    return AppCalls([run.drive(fetch(run, key)) for key in keys], run.journal)


class AmbientTransaction(Protocol):
    """A framework's current transaction, which calls join without being given a `session=`."""

    def join(self) -> AbstractContextManager[sa.Connection] | None:
        """None when no transaction is open."""

    def hides_writes(self) -> bool:
        """Whether other connections may be unable to see what this thread has written."""

    def after_commit(self, callback: Callable[[], None]) -> None: ...

    async def on_its_thread(self, call: Callable[[], T]) -> T:
        """Make a blocking call for async code, where that code's transaction can be joined."""


class Caller(Application):
    ambient: AmbientTransaction | None = None

    def _cell_of_the_run(self) -> str | None:
        run = CURRENT_RUN.get(None)
        return run.app.cell if run and run.app.tasks is self.tasks else None

    def require_commits(self) -> None:
        if self.ambient and self.ambient.hides_writes():
            raise UsageError(
                "workers and their clock cannot join an open transaction: use them outside "
                "atomic(), in a WorkflowTestCase or under @pytest.mark.django_db(transaction=True)"
            )

    def invoke_as(
        self,
        task: TaskRef | None,
        payloads: Iterable[Any],
        session: SessionLike | None,
        options: InvokeOptions,
        same_call: object = None,
    ) -> list[Handle[Any]]:
        """`invoke_many`, for integrations. A replay knows it by `same_call`, or by its payloads."""
        task = task and self.resolve(task)
        token = CURRENT_KEYS.set(self.keys)  # `in_use`, spelled out for the hottest call
        try:
            wanted = requests(task, payloads, options, origin(self))
        finally:
            CURRENT_KEYS.reset(token)
        if run := CURRENT_RUN.get(None):
            wanted = tied_to(run, wanted, next_seed())
        if replayed_run() and not all(each.row.get("dedupe_key") for each in wanted):
            started = self._once(
                f'app.invoke("{wanted[0].row["task"]}")',
                same_call or [each.row["payload"] for each in wanted],
                session,
                lambda: [(str(each.id), each.created) for each in self._submit(wanted, session)],
            )
            return [Handle(UUID(id_), created, self, task) for id_, created in started]
        return [Handle(each.id, each.created, self, task) for each in self._submit(wanted, session)]

    def _submit(self, wanted: Sequence[Request], session: SessionLike | None) -> list[Invoked]:
        rows = [request.row for request in wanted]
        if is_dry_run():
            return [Invoked(row["id"], False) for row in rows]
        if task := self.unvetted(wanted):
            with self._connection(session) as conn:
                self.vet(conn, task)
        # A timer, a supersede or an unknown queue concerns more than one queue's claims.
        topics = {
            ANYTHING if request.supersede or request.is_for_later else row.get("queue", ANYTHING)
            for request, row in zip(wanted, rows, strict=True)
        }
        return self._insert(wanted, session, submit_at_once, submit, topics)

    def _publish(self, event: dict[str, Any], session: SessionLike | None) -> UUID:
        own_id: UUID = event["id"]
        return own_id if is_dry_run() else self._insert(event, session, publish_at_once, publish)

    def _insert(
        self,
        rows: R,
        session: SessionLike | None,
        at_once: Callable[[Sharing, R], T | None],
        in_a_transaction: Callable[[sa.Connection, R], T],
        topics: Collection[str] = (ANYTHING,),
    ) -> T:
        """A call that joins no transaction mostly needs none, which spares two round trips."""
        _catch_up()
        database, is_joined = self.database, session is not None or OPEN_TRANSACTION.get()
        if not (is_joined or (self.ambient and self.ambient.join())):
            with explaining_refusals(database.schema):
                if stored := at_once(database.commits, rows):
                    database.notifier.notify(topics)
                    return stored
        with self._writing(session, topics) as conn:
            return in_a_transaction(conn, rows)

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
        """Call `act`, or return the result that it gave in an earlier run, which is plain JSON."""
        if (run := replayed_run()) is None:
            return act()
        if run.writer.loop.is_current:
            raise UsageError(
                f"{what} would block the event loop: in an async handler, await ctx.invoke, "
                "ctx.emit or ctx.cancel, or the app's ainvoke, aemit or acancel, or use a step"
            )
        if self.cell and self.cell != run.app.schema:
            what = f'{what} in cell "{self.cell}"'
        calls = run.app_calls or _earlier_calls(run)
        calls = run.app_calls = run.app_calls or calls  # another thread may have been quicker
        digest = digest_of(arguments)
        if replayed := calls.replay(what, digest, partial(self._follow, session), dry=run.is_dry):
            return cast(T, replayed.result)
        if what not in calls.left_open:
            run.drive(admit(run, what))
        result = act()
        calls.unstored.append((AppCall(what, digest, result), self._follow(session)))
        return result

    def _follow(self, session: SessionLike | None) -> Write:
        if session is not None:
            return follow(connection_of(session))
        if self.ambient and (theirs := self.ambient.join()):
            with theirs as lent:
                return follow(lent)
        return Write()

    def _connection(self, session: SessionLike | None) -> AbstractContextManager[sa.Connection]:
        return self._writing(session, ())

    @contextmanager
    def _writing(
        self, session: SessionLike | None, topics: Collection[str] = (ANYTHING,)
    ) -> Iterator[sa.Connection]:
        """The transaction that a call belongs in. Workers hear of `topics` after its commit."""
        _catch_up()
        database = self.database
        if topics and is_dry_run():
            raise UsageError("the app changes nothing while `check` runs: move this call to a step")
        if session is not None:
            with joined(session, database.schema) as conn:
                yield conn
            if topics:
                database.notifier.notify_after(session, topics)
        elif (step := OPEN_TRANSACTION.get()) and step.is_on(database):
            with joined(step.transaction.connection(), database.schema) as conn:
                yield conn
            if topics:
                step.on_commit.append(lambda: database.notifier.notify(topics))
        elif self.ambient and (theirs := self.ambient.join()):
            with theirs as lent, joined(lent, database.schema) as conn:
                yield conn
            if topics:
                self.ambient.after_commit(lambda: database.notifier.notify(topics))
        else:
            with explaining_refusals(database.schema), database.pool.transaction() as conn:
                yield conn
            if topics:
                database.notifier.notify(topics)
