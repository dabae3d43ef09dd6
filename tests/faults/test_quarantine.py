"""An execution that has lost several workers gets the next one to itself."""

from datetime import timedelta

import pytest
import sqlalchemy as sa

from durable import Status
from durable.models import Execution
from durable.runtime.worker.quarantine import SUSPECT_LOSSES
from tests.faults.shop import claimed
from tests.support.barriers import PATIENCE, eventually

SOON = timedelta(seconds=PATIENCE)


@pytest.fixture
def events(app, gate):
    """What the tasks `slow` and `quick` have done, in order."""
    events = []

    @app.task
    def slow(ctx):
        gate.pass_through()
        events.append("slow")

    @app.task
    def quick(ctx):
        events.append("quick")

    return events


@pytest.fixture
def suspect(app, engine):
    def invoke(task):
        with engine.begin() as conn:
            handle = app.invoke(task, session=conn)
            history = {"runs": SUSPECT_LOSSES, "losses": SUSPECT_LOSSES}
            conn.execute(sa.update(Execution).where(Execution.id == handle.id).values(history))
        return handle

    return invoke


def test_a_suspect_waits_for_the_work_under_way(app, engine, events, suspect, gate, start_worker):
    start_worker(lease="1h")
    app.invoke("slow")
    gate.await_arrival()
    handle = suspect("quick")
    eventually(lambda: handle.id in claimed(engine) or events)
    gate.open()
    handle.result(SOON)
    assert events == ["slow", "quick"]


def test_what_is_claimed_with_a_suspect_goes_back(app, engine, events, suspect, gate, start_worker):
    innocent, handle = app.invoke("quick"), suspect("slow")
    start_worker(lease="1h")
    gate.await_arrival()
    assert claimed(engine) == [handle.id]
    gate.open()
    innocent.result(SOON)
    assert events == ["slow", "quick"]


def test_a_long_step_holds_a_suspect_back_for_only_a_lease(
    app, events, suspect, gate, start_worker
):
    start_worker(lease="2s")
    app.invoke("slow")
    gate.await_arrival()
    suspect("quick").result(SOON)
    assert events == ["quick"]
    gate.open()


def test_a_long_suspect_holds_others_back_for_only_a_lease(
    app, events, suspect, gate, start_worker
):
    suspect("slow")
    start_worker(lease="2s")
    gate.await_arrival()
    app.invoke("quick").result(SOON)
    assert events == ["quick"]
    gate.open()


def test_a_waiting_suspect_is_handed_back_at_shutdown(
    app, engine, events, suspect, gate, start_worker
):
    worker = start_worker(lease="1h", shutdown_timeout=0)
    app.invoke("slow")
    gate.await_arrival()
    handle = suspect("quick")
    eventually(lambda: handle.id in claimed(engine))
    worker.stop()
    execution = app.get_execution(handle)
    assert (execution.status, execution.losses, events) == (Status.PENDING, SUSPECT_LOSSES, [])
