from dataclasses import dataclass
from datetime import timedelta

import pytest
from sqlalchemy.orm import Session

from durable import ExecutionCancelled, ExecutionFailed, Status, UsageError
from durable.testing import factories
from durable.testing.factories import ExecutionFactory, StepFactory, saving_to


@pytest.fixture
def session(engine):
    with Session(engine, expire_on_commit=False) as session, saving_to(session):
        yield session


def test_every_status_satisfies_the_schema(app, session):
    by_value = [ExecutionFactory(status=status) for status in Status]
    by_trait = [ExecutionFactory(**{status.value: True}) for status in list(Status)[1:]]
    session.commit()

    assert [app.get_execution(e.id).status for e in by_value] == list(Status)
    assert [app.get_execution(e.id).status for e in by_trait] == list(Status)[1:]


def test_ended_executions_give_their_outcomes(app, session):
    done = ExecutionFactory(completed=True, result=(1, 2))
    failed = ExecutionFactory(failed=True, error="declined")
    cancelled = ExecutionFactory(cancelled=True)
    session.commit()

    assert app.wait_for_result(done.id) == (1, 2)
    with pytest.raises(ExecutionFailed, match="declined"):
        app.wait_for_result(failed.id)
    with pytest.raises(ExecutionCancelled):
        app.wait_for_result(cancelled.id)


def test_a_worker_resumes_a_made_execution_after_its_made_steps(app, session, drain):
    @app.task
    def checkout(ctx, cents):
        return ctx.step("charge", lambda: "new"), ctx.step("note", lambda: "new"), cents

    execution = ExecutionFactory(task="checkout", payload=500)
    StepFactory(execution=execution, key="charge", result="made")
    session.commit()
    drain()

    assert app.wait_for_result(execution.id) == ("made", "new", 500)
    assert [step.key for step in app.get_execution(execution.id).steps] == ["charge", "note"]


def test_a_made_event_reaches_a_matching_wait(app, session, drain):
    @app.task
    def await_payment(ctx):
        return ctx.wait_for_event("paid", "paid", match={"order": 7})

    handle = app.invoke(await_payment)
    factories.EventFactory(name="paid", payload={"order": 6})
    factories.EventFactory(name="paid", payload={"order": 7})
    session.commit()
    drain()

    assert handle.result(timeout=0) == {"order": 7}


def test_rows_follow_a_moved_clock(app, session, clock, drain):
    app.task(name="task")(lambda ctx: None)
    clock.advance("2d")
    later = ExecutionFactory(run_at=clock.now() + timedelta(hours=1))
    factories.ScheduleFactory(cron="@yearly")
    session.commit()

    drain()
    assert [e.status for e in app.list_executions()] == ["pending"]
    clock.advance("1h")
    drain()
    assert app.get_execution(later.id).status == "completed"


def test_the_other_models_can_be_stored(app, session):
    worker = factories.WorkerFactory()
    factories.LeaseFactory(name=worker.lease_name)
    factories.RegisteredTaskFactory(name="remote", queue=factories.QueueFactory(name="far").name)
    subscription = factories.SubscriptionFactory()
    session.commit()

    assert app.get_execution(app.invoke("remote")).queue == "far"
    assert subscription.target.status == "pending"


def test_building_needs_no_session_and_creating_says_that_it_does():
    assert StepFactory.build().execution.task == "task"
    with pytest.raises(UsageError, match="saving_to"):
        ExecutionFactory()


@dataclass
class Counter:
    count: int = 0


def test_a_call_finds_a_made_entity(app, session, drain):
    counters = app.entity("counter", Counter)

    @counters.task
    def add(ctx):
        ctx.state.count += 1

    factories.EntityFactory(name=counters, id=7, state=Counter(41))
    factories.EntityFactory(name="counter", id="other", state={"count": 5})
    session.commit()
    app.invoke(add, entity_id=7)
    drain()

    assert [app.get_state(counters, each) for each in (7, "other")] == [Counter(42), Counter(5)]
