"""factory-boy factories for the models, for tests that need rows in a given state.

    with saving_to(session):
        failed = ExecutionFactory.create(failed=True, task="fulfil")
        StepFactory.create(execution=failed, key="charge")

`create` flushes and leaves the commit to the caller. `build` needs no session.
"""

# mypy: disable-error-code="no-untyped-call"

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa
from factory.alchemy import SQLAlchemyModelFactory
from factory.declarations import (
    LazyAttribute,
    LazyFunction,
    SelfAttribute,
    Sequence,
    SubFactory,
    Trait,
)
from sqlalchemy.orm import Session, scoped_session

from durable import models
from durable.errors import UsageError
from durable.models import ENDED, Status, StepKind, StepStatus
from durable.services import clock
from durable.services.events import terms
from durable.services.executions.options import new_id
from durable.services.workers.rescue import worker_lease
from durable.sql.tables import events
from durable.sql.transaction import joined
from durable.tasks import DEFAULT_QUEUE
from durable.values import matching, names
from durable.values.codec import MESSAGE
from durable.values.encoding import tagged
from durable.values.timetables import timetable

AnySession = Session | scoped_session[Any]

_session: ContextVar[AnySession | None] = ContextVar("durable_factory_session", default=None)


@contextmanager
def saving_to(session: AnySession) -> Iterator[AnySession]:
    """Within the block, the factories add their rows to this session."""
    reset = _session.set(session)
    try:
        yield session
    finally:
        _session.reset(reset)


def _current_session() -> AnySession:
    if (session := _session.get()) is None:
        raise UsageError(
            "a factory has no session to save to: use the durable_session fixture, "
            "or `with durable.testing.factories.saving_to(session):`"
        )
    return session


def _now() -> datetime:
    """The database's time where there is one, since a test may have moved it."""
    session = _session.get()
    return datetime.now(UTC) if session is None else clock.now(session)


class _Factory(SQLAlchemyModelFactory):
    class Meta:
        abstract = True
        sqlalchemy_session_factory = _current_session
        sqlalchemy_session_persistence = "flush"


class QueueFactory(_Factory):
    """A queue's row."""

    class Meta:
        model = models.Queue

    name = Sequence(lambda n: f"queue-{n}")
    paused = False


class RegisteredTaskFactory(_Factory):
    """A task as a worker would have registered it."""

    class Meta:
        model = models.RegisteredTask

    name = Sequence(lambda n: f"task-{n}")
    queue = DEFAULT_QUEUE


class ExecutionFactory(_Factory):
    """Pending and due. The other columns follow `status`, which a trait of its name also sets."""

    class Meta:
        model = models.Execution

    class Params:
        running = Trait(status=Status.RUNNING)
        waiting = Trait(status=Status.WAITING)
        completed = Trait(status=Status.COMPLETED)
        failed = Trait(status=Status.FAILED)
        cancelled = Trait(status=Status.CANCELLED)
        has_run = LazyAttribute(lambda e: e.status not in (Status.PENDING, Status.CANCELLED))

    id = LazyFunction(new_id)
    task = "task"
    queue = DEFAULT_QUEUE
    status = Status.PENDING
    payload = None
    dedupe_key = None
    holds_key = LazyAttribute(lambda e: None if e.dedupe_key is None else True)
    parent_id = None
    role = LazyAttribute(lambda e: e.parent_id and models.Role.CHILD)
    after_id = None
    has_dependents = True  # A test may give it waiters or children, and its end must then see them.

    created_at = LazyFunction(_now)
    events_since = SelfAttribute("created_at")
    run_at = LazyAttribute(lambda e: None if e.status == Status.WAITING else e.created_at)
    started_at = LazyAttribute(lambda e: e.created_at if e.has_run else None)
    ended_at = LazyAttribute(lambda e: e.created_at if e.status in ENDED else None)

    ready = LazyAttribute(
        lambda e: e.status == Status.PENDING and e.after_id is None and e.run_at <= e.created_at
    )
    resuming = LazyAttribute(lambda e: e.status == Status.WAITING)
    runs = LazyAttribute(lambda e: int(e.has_run))
    attempts = LazyAttribute(lambda e: int(e.status == Status.FAILED))
    worker_id = LazyAttribute(lambda e: new_id() if e.status == Status.RUNNING else None)
    claim_token = LazyAttribute(lambda e: e.worker_id and 1)
    error = LazyAttribute(
        lambda e: {"failed": "it failed", "cancelled": "Cancelled by user"}.get(e.status)
    )
    error_type = LazyAttribute(lambda e: "RuntimeError" if e.status == Status.FAILED else None)


class StepFactory(_Factory):
    """A completed step, stored after those that its execution has."""

    class Meta:
        model = models.Step

    execution = SubFactory(ExecutionFactory)
    key = Sequence(lambda n: f"step-{n}")
    position = LazyAttribute(lambda s: len(s.execution.steps))
    kind = StepKind.STEP
    status = StepStatus.COMPLETED
    result = None
    started_at = LazyFunction(_now)
    ended_at = LazyAttribute(lambda s: None if s.status == StepStatus.WAITING else s.started_at)

    @classmethod
    def _after_postgeneration(cls, instance: models.Step, *args: Any, **kwargs: Any) -> None:
        instance.execution.runs = max(instance.execution.runs, 1)  # a first run reads no steps
        super()._after_postgeneration(instance, *args, **kwargs)


class SubscriptionFactory(_Factory):
    """A waiting execution's interest in the outcome of `target`."""

    class Meta:
        model = models.Subscription

    class Params:
        target = SubFactory(ExecutionFactory)

    execution = SubFactory(ExecutionFactory, waiting=True)
    key = Sequence(lambda n: f"wait-{n}")
    wait_key = SelfAttribute("key")
    source_id = SelfAttribute("target.id")


class EventFactory(_Factory):
    """An event that no worker has delivered yet."""

    class Meta:
        model = models.Event

    id = LazyFunction(new_id)
    name = "event"
    payload = None
    tags = LazyAttribute(lambda e: matching.tags_of(e.name, tagged.dumps(e.payload)))
    size = LazyAttribute(lambda e: len(tagged.dumps(e.payload)))
    emitted_at = LazyFunction(_now)

    @classmethod
    def _create(cls, *args: Any, **kwargs: Any) -> models.Event:
        event: models.Event = super()._create(*args, **kwargs)
        with joined(_current_session()) as conn:
            conn.execute(terms.listing(sa.select(events).filter_by(id=event.id).subquery()))
        return event


class EntityFactory(_Factory):
    """An entity's state, as if a call had left it. Give `name`, `id` and `state`.

    The state may be an instance of the entity's class, or a dict of its fields.
    """

    class Meta:
        model = models.Entity

    name = "entity"
    id = Sequence(lambda n: f"entity-{n}")
    state = LazyFunction(dict)
    version = LazyFunction(new_id)
    updated_at = LazyFunction(_now)

    @classmethod
    def _adjust_kwargs(cls, **given: Any) -> dict[str, Any]:
        return given | {
            "name": getattr(given["name"], "name", given["name"]),
            "id": names.entity_id(given["id"]),
            "state": MESSAGE.store(given["state"], "the state").value,
        }


class WorkerFactory(_Factory):
    """It counts as dead until given a `LeaseFactory(name=worker.lease_name)`."""

    class Meta:
        model = models.WorkerRecord

    id = LazyFunction(new_id)
    lease_name = LazyAttribute(lambda w: worker_lease(w.id))
    host = "localhost"
    pid = Sequence(lambda n: 1000 + n)
    queues = LazyFunction(lambda: [DEFAULT_QUEUE])
    tasks = LazyFunction(lambda: ["task"])
    concurrency = 16
    started_at = LazyFunction(lambda: datetime.now(UTC))  # as its lease, by the real clock


class LeaseFactory(_Factory):
    """A lease's row."""

    class Meta:
        model = models.LeaseRecord

    name = Sequence(lambda n: f"lease-{n}")
    token = 0  # below every real one
    holder = LazyFunction(new_id)
    ttl = timedelta(minutes=5)
    # Leases do not follow a moved clock.
    expires_at = LazyAttribute(lambda lease: datetime.now(UTC) + lease.ttl)


class ScheduleFactory(_Factory):
    """A schedule's row."""

    class Meta:
        model = models.Schedule

    name = Sequence(lambda n: f"schedule-{n}")
    declared = False
    task = "task"
    cron = LazyAttribute(lambda s: None if s.every else "0 * * * *")
    every = start = jitter = None
    timezone = "UTC"
    catch_up = "latest"
    defined_at = LazyFunction(_now)
    fired_through = SelfAttribute("defined_at")
    seen_at = SelfAttribute("defined_at")
    counted_from = LazyAttribute(lambda s: s.every and s.defined_at)
    next_at = LazyAttribute(
        lambda s: (
            timetable({name: getattr(s, name) for name in ("cron", "every", "start", "timezone")})
            .counting_from(s.counted_from)
            .next_after(s.fired_through)
        )
    )
