"""A drain ends even if some due work cannot be taken."""

import pytest
import sqlalchemy as sa

from durable.models import Execution
from durable.runtime.worker import drain as draining
from tests.support.barriers import PATIENCE


@pytest.mark.parametrize("delay", [None, "1h"])
def test_what_an_open_transaction_has_locked_is_left(
    app, engine, drain, clock, threads, monkeypatch, delay
):
    monkeypatch.setattr(draining, "_PATIENCE", 0.2)
    task = app.task(lambda ctx: None, name="job")
    held, free = app.invoke(task, delay=delay), app.invoke(task, delay=delay)
    clock.advance("2h")

    with engine.connect() as holder:
        holder.execute(sa.select(Execution.id).where(Execution.id == held.id).with_for_update())
        threads.submit(drain).result(PATIENCE)

    assert [app.get_execution(it).status for it in (held, free)] == ["pending", "completed"]
    drain()
    assert app.get_execution(held).status == "completed"
