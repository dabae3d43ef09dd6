"""What an operator looks at and changes: executions, queues and limits."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Unpack
from uuid import UUID

import sqlalchemy as sa

from durable import services
from durable.models import Execution
from durable.runtime.caller import Caller
from durable.runtime.entities import EntityType
from durable.runtime.erasure import Erased, Erasure, subject_of
from durable.runtime.replay.handle import Handle, id_in
from durable.services.limit_settings import LimitRef, find_limit, names_of
from durable.services.queries.executions import Filters, read_task
from durable.services.queries.stats import QueueStats
from durable.services.queues import drop_in_batches
from durable.sql.transaction import SessionLike
from durable.values.durations import Duration
from durable.values.names import EntityId, ExecutionRef


class Operating(Caller):
    def set_limit(
        self,
        limit: LimitRef,
        *,
        group: str | None = None,
        concurrency: int | None = None,
        group_concurrency: int | None = None,
        rate: tuple[int, Duration] | None = None,
        session: SessionLike | None = None,
    ) -> None:
        """Change the figures of a task, of one `group` of it, of a shared limit or of one key.

        This replaces any earlier setting of it, and outlasts deploys. Figures that are left out
        stay as the code has them. `concurrency=0` pauses. An unknown name raises LimitNotFound.
        """

        def change(conn: sa.Connection) -> None:
            services.set_limit(
                conn,
                self._limit_of(conn, limit),
                group=group,
                concurrency=concurrency,
                group_concurrency=group_concurrency,
                rate=rate,
            )

        what = (*names_of(limit), group, concurrency, group_concurrency, repr(rate))
        self._write("app.set_limit", what, session, change)

    def reset_limit(
        self, limit: LimitRef, *, group: str | None = None, session: SessionLike | None = None
    ) -> bool:
        """Undo a `set_limit`, and go back to what the code says. False if there was no setting."""

        def reset(conn: sa.Connection) -> bool:
            return services.reset_limit(conn, self._limit_of(conn, limit), group=group)

        return self._write("app.reset_limit", (*names_of(limit), group), session, reset)

    def _limit_of(self, conn: sa.Connection, limit: LimitRef) -> LimitRef:
        """A name may be that of a task or limit of ours which no worker has declared yet."""
        ours: list[LimitRef] = [*self.tasks.values(), *self.limits.values()]
        return find_limit(conn, limit, ours) if isinstance(limit, str) else limit

    def retry(
        self,
        execution: ExecutionRef,
        *,
        from_step: str | None = None,
        force: bool = False,
        session: SessionLike | None = None,
    ) -> None:
        """Rerun a failed or cancelled execution, keeping its finished steps.

        `from_step` also forgets that step and all later ones. Raises NotRetryable if the retry
        would repeat an effect or lose one.

        An execution that is backing off or blocked is tried again at once. If it has diverged, its
        new steps may run, and a field that may have been renamed takes its default.

        A call to an entity is refused if the state has changed since its steps were stored. With
        `force`, it keeps them and starts from the present state. That overrides no other refusal.
        """
        retry = partial(services.retry, execution=execution, from_step=from_step, force=force)
        self._write("app.retry", id_in(self, execution), session, retry)

    def pause(self, execution: ExecutionRef, *, session: SessionLike | None = None) -> bool:
        """Hold an execution and its linked children before their next step, until `resume`.

        A step that is running finishes. Events and outcomes still reach them, and a cancel and a
        deadline still apply. Returns False if it is paused already, or is ending or has ended.
        """
        pause = partial(services.pause, execution=execution)
        return self._write("app.pause", id_in(self, execution), session, pause)

    def resume(self, execution: ExecutionRef, *, session: SessionLike | None = None) -> bool:
        """Undo a `pause`. A child that had been paused by itself stays so. False if not paused."""
        resume = partial(services.resume, execution=execution)
        return self._write("app.resume", id_in(self, execution), session, resume)

    def fork(
        self, execution: ExecutionRef, from_step: str, *, session: SessionLike | None = None
    ) -> Handle[Any]:
        """Start a copy of a completed execution, which runs `from_step` and all later steps again.

        It has the original's payload, `meta` and earlier steps, and idempotency keys of its own.
        Raises NotRetryable if it would repeat a step that has a compensation.
        """
        original = id_in(self, execution)

        def fork(conn: sa.Connection) -> tuple[str, str]:
            id_ = services.fork(conn, original, from_step)
            return str(id_), read_task(conn, id_)

        id_, task = self._write("app.fork", (original, from_step), session, fork)
        return Handle(UUID(id_), True, self, task)

    def dismiss(self, compensation: ExecutionRef, *, session: SessionLike | None = None) -> None:
        """Say that the step of a failed or cancelled compensation has been settled by hand.

        It then counts as having run, so neither it nor the execution that it undoes can be retried.
        Raises NotDismissable for anything else.
        """
        dismiss = partial(services.dismiss, compensation=compensation)
        self._write("app.dismiss", id_in(self, compensation), session, dismiss)

    def get_execution(
        self, execution: ExecutionRef, *, session: SessionLike | None = None
    ) -> Execution:
        """The execution as it is now, with its `steps`. Raises ExecutionNotFound."""
        with self._connection(session) as conn:
            return services.get_execution(conn, id_in(self, execution))

    def list_executions(
        self,
        *,
        limit: int = 100,
        after: ExecutionRef | None = None,
        session: SessionLike | None = None,
        **filters: Unpack[Filters],
    ) -> list[Execution]:
        """A page of executions, newest first. For the next page, pass the last one as `after`.

        - `status`, `task`, `queue`, `parent`, `dedupe_key`: with that value. `status` may be a
          list.
        - `meta`: with these fields. `fields` takes them as text, so "7" also finds 7.
        - `search`: by an id, a dedupe key, a value in `meta`, or `key=value`.
        - `since`, `until`: created in that range.
        - `ended_since`, `ended_until`: ended in that range.
        - `counted_as`: those that `queue_stats` counts under that name, such as "ready".
        - `owed`: compensations that have failed.
        - `blocked`, `paused`, `backing_off`: in that state, or with False, not in it.
        """
        for execution in filter(None, (after, filters.get("parent"))):
            id_in(self, execution)
        with self._connection(session) as conn:
            return services.list_executions(conn, limit=limit, after=after, **filters)

    def explain(self, execution: ExecutionRef, *, session: SessionLike | None = None) -> str:
        """Why it is where it is. A chain of waits is followed to its root, with a line for each."""
        with self._connection(session) as conn:
            return services.explain(conn, id_in(self, execution))

    def pause_queue(self, name: str, *, session: SessionLike | None = None) -> None:
        """Stop workers taking from a queue. What is running goes on until it ends or waits."""
        self._write("app.pause_queue", name, session, partial(services.pause_queue, name=name))

    def resume_queue(self, name: str, *, session: SessionLike | None = None) -> None:
        """Let workers take from a paused queue again."""
        self._write("app.resume_queue", name, session, partial(services.resume_queue, name=name))

    def drop_queue(
        self, name: str, *, force: bool = False, session: SessionLike | None = None
    ) -> int:
        """Remove a queue's executions, and return how many.

        Raises QueueNotEmpty if any is open, unless `force` is given, which cancels them.
        """
        drop = partial(drop_in_batches, lambda: self._writing(session), name, force)
        return self._once("app.drop_queue", name, session, drop)

    def erase(
        self,
        target: EntityType[Any] | ExecutionRef | None = None,
        entity_id: EntityId | None = None,
        /,
        *,
        meta: Mapping[str, Any] | None = None,
        force: bool = False,
        timeout: Duration = "1m",
    ) -> Erased:
        """Remove for good an execution, an entity's id, or all that has these fields of `meta`.

        Their descendants and events go too. Raises NotErasable if any is open, unless `force` is
        given, which cancels them and waits up to `timeout` for their compensations. It commits as
        it goes, so if it is cut short, call it again.
        """
        if isinstance(target, Handle):
            target = id_in(self, target)
        return Erasure(self, subject_of(target, entity_id, meta)).carry_out(force, timeout)

    def queue_stats(self, *, session: SessionLike | None = None) -> dict[str | None, QueueStats]:
        """The counts of each queue's open executions, by the queue's name."""
        with self._connection(session) as conn:
            return services.queue_stats(conn)
