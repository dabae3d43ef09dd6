"""An execution, and what it has stored: its steps and subscriptions."""

from datetime import UTC, datetime
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy import CheckConstraint as Check
from sqlalchemy import Index, and_, column
from sqlalchemy.dialects.postgresql import ARRAY, JSONB
from sqlalchemy.orm import Mapped, foreign, mapped_column, relationship

from durable.models.base import Base, Name, TextEnum, Value
from durable.models.states import (
    ENDED,
    UNSUCCESSFUL,
    BlockedBy,
    Cause,
    Role,
    Status,
    StepKind,
    StepStatus,
)


def is_set(name: str) -> sa.ColumnElement[bool]:
    return column(name).is_not(None)


def same(left: sa.ColumnElement[bool], right: sa.ColumnElement[bool]) -> sa.ColumnElement[bool]:
    return left.self_group(sa.sql.operators.eq) == right.self_group(sa.sql.operators.eq)


_status = column("status", sa.Text)
_ready = column("ready", sa.Boolean)
_rank = (-column("priority", sa.Integer)).self_group()  # ascending, so row comparisons work


def has_indexed_group(
    task: sa.ColumnElement[Any], queue: sa.ColumnElement[Any], group: sa.ColumnElement[Any]
) -> sa.ColumnElement[bool]:
    """An index entry holds about 2,700 bytes, which three names may pass. NULL with no group."""
    size = sa.func.octet_length
    return size(task) + size(queue) + size(group) <= sa.literal_column("2600")


GROUPED = 2  # a lane's kind is at least this if its executions have groups


def lane_kind(
    resuming: sa.ColumnElement[Any], turn_key: sa.ColumnElement[Any]
) -> sa.ColumnElement[int]:
    """Keeps a task's ready executions apart, so that no kind has to be found behind another."""

    def as_number(flag: sa.ColumnElement[Any]) -> sa.ColumnElement[int]:
        # Spelled as PostgreSQL shows it, or Alembic would take the index for another.
        return flag.op("::", precedence=100, return_type=sa.Integer)(sa.literal_column("integer"))

    two = sa.literal_column(str(GROUPED), sa.Integer)
    return (as_number(resuming) + two * as_number(turn_key.is_not(None))).self_group()


def claimed_since(
    claimed_at: sa.ColumnElement[Any], created_at: sa.ColumnElement[Any]
) -> sa.ColumnElement[Any]:
    """The claims of release 0.2.0 have no time."""
    return sa.func.coalesce(claimed_at, created_at)


def key_scope(entity_id: sa.ColumnElement[Any]) -> sa.ColumnElement[str]:
    """A dedupe key is held for one task and one entity id."""
    return sa.func.coalesce(entity_id, sa.literal_column("''"))


def is_dismissed(execution: Any) -> sa.ColumnElement[bool]:
    """For the columns of a compensation: an operator has said that its step was undone by hand.

    The mark is the count of runs, as release 0.2.0 let a dismissed one run again.
    """
    mark = execution.origin.op("->>", return_type=sa.Text)(sa.literal_column("'dismissed'"))
    is_marked = mark.is_not_distinct_from(sa.cast(execution.runs, sa.Text))
    unsuccessful: list[Any] = [sa.literal_column(f"'{it}'") for it in UNSUCCESSFUL]
    return sa.and_(is_marked, execution.status.in_(unsuccessful))


def was_dismissed(row: Any) -> bool:
    """`is_dismissed`, for a row that has been read."""
    return row.status in UNSUCCESSFUL and (row.origin or {}).get("dismissed") == row.runs


OVERLAPPING = "(overlapping steps)"
"""The `step_key` while steps of an async handler wait for permits together. It names no step."""


def step_of(row: Any) -> str | None:
    """The `step_key` to show, for a row that has been read."""
    return None if row.step_key == OVERLAPPING else row.step_key


UNTIL_RESUMED = datetime(9999, 1, 1, microsecond=1, tzinfo=UTC)
"""The `run_at` of a paused execution that is due. Release 0.2.0 cannot read one that has none."""


def due_time(row: Any) -> datetime | None:
    """The `run_at` to show, for a row that has been read."""
    return None if row.run_at == UNTIL_RESUMED else row.run_at


def is_paused(execution: Any) -> sa.ColumnElement[bool]:
    """For an execution's columns. Being told to stop lifts a pause, so that a last try can run."""
    is_open = execution.ended_at.is_(None) & execution.stop_status.is_(None)
    return sa.and_(execution.paused_at.is_not(None), is_open)


def was_paused(row: Any) -> bool:
    """`is_paused`, for a row that has been read."""
    return bool(row.paused_at and not row.ended_at and not row.stop_status)


def is_backing_off(execution: Any) -> sa.ColumnElement[bool]:
    """For an execution's columns: its last try failed or snoozed, and the next has not begun."""
    is_pending = execution.status == sa.literal_column("'pending'")
    is_unhindered = execution.blocked_reason.is_(None) & execution.stop_status.is_(None)
    return sa.and_(is_pending, execution.error.is_not(None), is_unhindered)


_TAKEN_OVER = (Cause.SUPERSEDE, Cause.REPLACED)


def is_replaced(execution: Any) -> sa.ColumnElement[bool]:
    """For an execution's columns: another has taken over its work."""
    causes: list[Any] = [sa.literal_column(f"'{it}'") for it in _TAKEN_OVER]
    is_among: sa.ColumnElement[bool] = execution.stop_cause.in_(causes)
    return is_among.is_(True)


def was_replaced(row: Any) -> bool:
    """`is_replaced`, for a row that has been read and has failed."""
    return row.status == Status.FAILED and row.stop_cause in _TAKEN_OVER


def is_owed(execution: Any) -> sa.ColumnElement[bool]:
    """For an execution's columns: it is a compensation, and its step has not been undone."""
    is_compensation = execution.role == sa.literal_column("'compensation'")
    has_not_run = execution.status != sa.literal_column("'completed'")
    return sa.and_(is_compensation, has_not_run, ~is_dismissed(execution))


class Execution(Base):
    """One invocation of a task."""

    __tablename__ = "executions"

    id: Mapped[UUID] = mapped_column(primary_key=True)
    task: Mapped[str] = mapped_column(Name)
    # None until a worker registers the task that was invoked by name.
    queue: Mapped[str | None] = mapped_column(Name)
    # False if it follows its task to another queue. Release 0.2.0 leaves it None.
    queue_given: Mapped[bool | None]
    status: Mapped[Status] = mapped_column(TextEnum(Status), server_default="pending")
    priority: Mapped[int] = mapped_column(server_default="0")
    group: Mapped[str | None] = mapped_column(Name)
    # A hash of its group, or else its parent's. Workers serve these in rotation.
    turn_key: Mapped[int | None] = mapped_column(sa.BigInteger)
    payload: Mapped[Any] = mapped_column(Value, nullable=True)
    # The invoker checked the payload, so a worker that cannot read it has the wrong code.
    payload_checked: Mapped[bool] = mapped_column(server_default=sa.false())
    # True if it comes from a release that ignored unknown keys, so they must not fail it now.
    payload_lenient: Mapped[bool | None] = mapped_column(
        default=sa.cast(sa.null(), sa.Boolean), server_default=sa.true()
    )
    meta: Mapped[dict[str, Any] | None] = mapped_column(JSONB(none_as_null=True))
    # Where it came from: "scheduled_for", "dead_letter", "dead_letters", "compensates",
    # "lacks", "dismissed", "event", "trace", "under_a_turn", "map", "passed_key",
    # "accepted_defaults", "timer".
    origin: Mapped[dict[str, Any] | None] = mapped_column(JSONB(none_as_null=True))
    dedupe_key: Mapped[str | None] = mapped_column(Name)
    # True or None, never False: the unique index lets any number of Nones share a key.
    holds_key: Mapped[bool | None]
    # What its steps' idempotency keys are derived from. With none, that is its id.
    key_seed: Mapped[UUID | None]

    created_at: Mapped[datetime]
    events_since: Mapped[datetime]  # the start of the transaction that invoked it
    run_at: Mapped[datetime | None]  # when it became or becomes due
    started_at: Mapped[datetime | None]
    claimed_at: Mapped[datetime | None]  # for its latest run
    ended_at: Mapped[datetime | None]
    deadline: Mapped[datetime | None]  # it fails if it has not ended by then
    remove_at: Mapped[datetime | None]
    # An operator has asked for its removal, so `remove_at` no longer follows its task.
    discarded: Mapped[bool] = mapped_column(server_default=sa.false())

    ready: Mapped[bool] = mapped_column(server_default=sa.false())  # claimable now
    resuming: Mapped[bool] = mapped_column(server_default=sa.false())  # next run is not a start
    worker_id: Mapped[UUID | None]
    claim_token: Mapped[int | None] = mapped_column(sa.BigInteger)
    runs: Mapped[int] = mapped_column(server_default="0")
    attempts: Mapped[int] = mapped_column(server_default="0")  # failures in a row
    losses: Mapped[int] = mapped_column(server_default="0")  # workers lost in a row
    reruns: Mapped[int] = mapped_column(server_default="0")  # transactions lost in a row
    retries: Mapped[int] = mapped_column(server_default="0")  # by an operator
    redos: Mapped[int] = mapped_column(server_default="0")  # retries that named a `from_step`
    step_key: Mapped[str | None] = mapped_column(Name)  # where it waits, backs off or failed
    backoff_key: Mapped[str | None] = mapped_column(Name)  # the step that `attempts` were spent on
    awaiting: Mapped[int | None]  # outcomes that the wait at step_key still needs
    blocked_reason: Mapped[str | None]  # why the deployed code cannot go on with it
    blocked_by: Mapped[BlockedBy | None] = mapped_column(TextEnum(BlockedBy))
    # Shared by those that one pause holds. An ending leaves it, so ask `is_paused`.
    paused_at: Mapped[datetime | None]
    forked_from: Mapped[UUID | None]  # the execution whose first steps it was given

    # No foreign key: checking one would lock a row that the writer does not hold.
    parent_id: Mapped[UUID | None]
    role: Mapped[Role | None] = mapped_column(TextEnum(Role))
    after_id: Mapped[UUID | None]  # it may not start before that execution has ended
    # It has had waiters, subscriptions, children or successors, so its end concerns others.
    has_dependents: Mapped[bool] = mapped_column(server_default=sa.false())
    # Set on a running execution: how it will end, whatever its handler does.
    stop_status: Mapped[Status | None] = mapped_column(TextEnum(Status))
    stop_cause: Mapped[Cause | None] = mapped_column(TextEnum(Cause))
    # It is stopping, and runs only to learn the outcome of a step in doubt.
    last_try: Mapped[bool] = mapped_column(server_default=sa.false())
    # The linked children that its ending cancelled. Retention may remove their rows.
    cancelled_children: Mapped[list[UUID] | None] = mapped_column(ARRAY(sa.Uuid))

    # Set on a call to an entity, and on that call's compensations.
    entity: Mapped[str | None] = mapped_column(Name)
    entity_id: Mapped[str | None] = mapped_column(Name)
    # Its place in the entity's line, until it gets the turn. Once it is due, `run_at` is None.
    line_at: Mapped[datetime | None]
    # The version of the state that its steps were stored under, once it has ended unsuccessfully.
    state_seen: Mapped[UUID | None]

    generation: Mapped[int] = mapped_column(server_default="1")  # `continue_as_new` adds one
    continued_at: Mapped[datetime | None]
    # When the previous generation began. Children that had ended by then may be removed.
    needs_children_since: Mapped[datetime | None]

    progress: Mapped[Any] = mapped_column(Value, nullable=True)
    stream_length: Mapped[int | None] = mapped_column(sa.BigInteger)  # its last item's number
    # How far the handler's body has got with each: a step's position, and the calls since.
    progress_mark: Mapped[list[int] | None] = mapped_column(ARRAY(sa.Integer))
    stream_mark: Mapped[list[int] | None] = mapped_column(ARRAY(sa.Integer))

    result: Mapped[Any] = mapped_column(Value, nullable=True)
    error: Mapped[str | None]
    # When `error` is the reason that it was stopped: the failure that the next two describe.
    last_error: Mapped[str | None]
    error_type: Mapped[str | None]
    traceback: Mapped[str | None]
    # The PermanentError that it failed with, for its waiters. Release 0.2.0 never clears it.
    permanent_error: Mapped[Any] = mapped_column(Value, nullable=True, deferred=True)

    steps: Mapped[list["Step"]] = relationship(
        back_populates="execution", order_by="Step.position", passive_deletes="all"
    )
    subscriptions: Mapped[list["Subscription"]] = relationship(
        back_populates="execution", passive_deletes="all"
    )

    __table_args__ = (
        Check(_status.in_([*map(str, Status)]), "status_is_known"),
        Check(same(_status == "running", is_set("claim_token")), "claimed_while_running"),
        Check(same(is_set("worker_id"), is_set("claim_token")), "claim_has_an_owner"),
        Check(same(_status.in_([*map(str, ENDED)]), is_set("ended_at")), "stamped_once_ended"),
        Check(
            ~_ready | and_(_status == "pending", is_set("run_at"), ~is_set("after_id")),
            "ready_only_if_due",
        ),
        Check(
            ~is_set("stop_status") | is_set("claim_token") | column("last_try", sa.Boolean),
            "flagged_only_while_running",
        ),
        Check(~is_set("result") | (_status == "completed"), "result_only_if_completed"),
        Check(~_ready | ~is_set("line_at"), "ready_only_in_turn"),
        Index(
            "executions_ready",
            *(
                "queue",
                "task",
                lane_kind(column("resuming"), column("turn_key")),
                _rank,
                "run_at",
                "id",
            ),
            postgresql_where=_ready,
        ),
        Index(
            "executions_turns",
            *("task", "queue", "resuming", _rank, "turn_key", "run_at", "id"),
            postgresql_where=_ready & is_set("turn_key"),
        ),
        Index(
            "executions_deadlines",
            "deadline",
            postgresql_where=is_set("deadline") & ~is_set("ended_at") & ~is_set("stop_status"),
        ),
        Index(
            "executions_ready_by_group",
            *("task", "queue", "group", _rank, "run_at", "id"),
            postgresql_where=_ready & has_indexed_group(*map(column, ("task", "queue", "group"))),
        ),
        Index(
            "executions_timers",
            *("run_at", "queue", "status"),  # the last two let sleepers be counted from it alone
            postgresql_where=and_(
                ~_ready, _status.in_(["pending", "waiting"]), ~is_set("after_id")
            ),
        ),
        Index(
            "executions_claimed",
            "task",
            claimed_since(column("claimed_at"), column("created_at")),
            postgresql_where=is_set("worker_id"),
        ),
        Index("executions_children", "parent_id", postgresql_where=is_set("parent_id")),
        Index("executions_successors", "after_id", postgresql_where=is_set("after_id")),
        Index("executions_blocked", "task", postgresql_where=is_set("blocked_reason")),
        Index(
            "executions_paused", "id", postgresql_where=is_set("paused_at") & ~is_set("ended_at")
        ),
        Index("executions_forks", "forked_from", postgresql_where=is_set("forked_from")),
        Index("executions_removable", "remove_at", "id", postgresql_where=is_set("remove_at")),
        Index("executions_ended", "ended_at", postgresql_where=is_set("ended_at")),
        Index(
            "executions_unsuccessful", "id", postgresql_where=_status.in_(["failed", "cancelled"])
        ),
        Index(
            "executions_owed",
            "id",
            postgresql_where=(column("role") == "compensation") & (_status == "failed"),
        ),
        Index(
            "executions_dedupe",
            *("dedupe_key", "task", key_scope(column("entity_id")), "holds_key"),
            unique=True,
            postgresql_where=is_set("dedupe_key"),
        ),
        Index(
            "executions_open_ticks",
            "dedupe_key",
            postgresql_where=is_set("dedupe_key") & ~is_set("holds_key") & ~is_set("ended_at"),
        ),
        Index(
            "executions_by_entity",
            "entity_id",
            "entity",
            "id",
            postgresql_where=is_set("entity_id"),
        ),
        Index(
            "executions_lines",
            *("entity", "entity_id", column("line_at").nulls_first(), "id"),
            postgresql_where=is_set("entity") & ~is_set("ended_at"),
        ),
        Index(
            "executions_arrivals",
            "run_at",
            postgresql_where=is_set("line_at") & is_set("run_at") & ~is_set("ended_at"),
        ),
        # Not jsonb_path_ops, which cannot find a value under an unknown key.
        Index("executions_meta", "meta", postgresql_using="gin", postgresql_where=is_set("meta")),
    )

    @property
    def is_blocked(self) -> bool:
        """It waits for code that suits it. `blocked_reason` says what is wrong."""
        return self.status == Status.PENDING and self.blocked_reason is not None

    @property
    def is_paused(self) -> bool:
        """It starts no step until it is resumed. Its `status` says what else it waits for."""
        return was_paused(self)

    @property
    def timer(self) -> str | None:
        """The name of its entity's timer, if it is a tick of one."""
        return (self.origin or {}).get("timer")

    @property
    def is_dismissed(self) -> bool:
        """It is a compensation whose step an operator has undone by hand."""
        return was_dismissed(self)

    def __repr__(self) -> str:
        return f"<Execution {self.id} {self.task!r} {self.status}>"


def execution_key() -> Mapped[UUID]:
    """The first primary key column of a row that is removed with its execution."""
    return mapped_column(sa.ForeignKey(Execution.id, ondelete="CASCADE"), primary_key=True)


class Step(Base):
    """What one keyed `ctx` call decided. Only a `started` or `waiting` step is still undecided."""

    __tablename__ = "steps"

    execution_id: Mapped[UUID] = execution_key()
    key: Mapped[str] = mapped_column(Name, primary_key=True)
    position: Mapped[int]
    kind: Mapped[StepKind] = mapped_column(TextEnum(StepKind))
    result: Mapped[Any] = mapped_column(Value, nullable=True)
    # The task that undoes it. On a step that did not complete, the effect may stand all the same.
    compensate: Mapped[str | None]
    started_at: Mapped[datetime]
    ended_at: Mapped[datetime | None]
    deadline: Mapped[datetime | None]  # a sleep's end, or a wait's timeout
    status: Mapped[StepStatus] = mapped_column(TextEnum(StepStatus))
    # Of a wait: the "execution" and "task" that it concerns, and the winning "branch".
    detail: Mapped[dict[str, Any] | None] = mapped_column(JSONB(none_as_null=True))
    # A run may start new work only once it has reached the last step that is binding.
    binding: Mapped[bool] = mapped_column(server_default=sa.true())

    execution: Mapped[Execution] = relationship(back_populates="steps")

    __table_args__ = (
        Check(_status.in_([*map(str, StepStatus)]), "step_status_is_known"),
        Check(
            same(_status.not_in(["started", "waiting"]), is_set("ended_at")),
            "step_stamped_once_decided",
        ),
    )

    def __repr__(self) -> str:
        return f"<Step {self.key!r} {self.kind} {self.status}>"


SNOOZED = "Snooze"  # the `error_type` of an execution whose last run asked to be tried later
KEPT = ""
"""The key of a subscription that keeps the outcome of a child which retention has removed, for a
parent that may be retried. It has `tags` if the child may have had effects that need undoing."""


class Subscription(Base):
    """An execution's interest in another's outcome, or in events."""

    __tablename__ = "subscriptions"

    execution_id: Mapped[UUID] = execution_key()
    key: Mapped[str] = mapped_column(Name, primary_key=True)
    # The awaited execution's id, or the fingerprint of the awaited events.
    source_id: Mapped[UUID] = mapped_column(primary_key=True)
    wait_key: Mapped[str | None] = mapped_column(Name)  # the wait that is watching it

    event: Mapped[str | None] = mapped_column(Name)
    match: Mapped[Any] = mapped_column(Value, nullable=True)
    tags: Mapped[dict[str, str] | None] = mapped_column(JSONB(none_as_null=True))
    shape: Mapped[str | None] = mapped_column(Name)
    since: Mapped[datetime | None]
    # Set while a matching event is to wake its execution. Delivering one clears it.
    armed_at: Mapped[datetime | None]

    # The awaited execution's outcome, copied here so that retention may remove the original.
    task: Mapped[str | None]
    status: Mapped[Status | None] = mapped_column(TextEnum(Status))
    outcome: Mapped[Any] = mapped_column(Value, nullable=True)
    ended_at: Mapped[datetime | None]

    execution: Mapped[Execution] = relationship(back_populates="subscriptions")
    target: Mapped[Execution | None] = relationship(
        primaryjoin=lambda: foreign(Subscription.source_id) == Execution.id, viewonly=True
    )

    __table_args__ = (
        Check(same(is_set("event"), is_set("since")), "only_events_look_back"),
        Check(same(is_set("status"), is_set("ended_at")), "outcome_is_stamped"),
        Check(~is_set("event") | ~is_set("status"), "only_results_are_copied"),
        Index("subscriptions_source", "source_id"),
        Index("subscriptions_shapes", "event", "shape", postgresql_where=is_set("event")),
        Index(
            "subscriptions_armed",
            *("source_id", "since", "armed_at"),
            postgresql_where=is_set("armed_at"),
        ),
    )


class MapItem(Base):
    """A child that `ctx.map` has yet to start."""

    __tablename__ = "map_items"

    execution_id: Mapped[UUID] = execution_key()
    wait_key: Mapped[str] = mapped_column(Name, primary_key=True)
    # How many are left when this one is next, itself included.
    rest: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    child_id: Mapped[UUID]
    concurrency: Mapped[int]
    invocation: Mapped[str]  # the JSON that `insert_executions` takes
