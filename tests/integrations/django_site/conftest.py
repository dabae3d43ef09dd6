import pytest

from durable import Retry
from durable.integrations.django import app


@pytest.fixture
def perform(durable_app, durable_drain, monkeypatch):
    """Runs a handler to its end, and gives the execution."""
    monkeypatch.setattr(app, "tasks", dict(app.tasks))

    def perform(handler, attempts=3):
        handle = app.invoke(app.task(handler, retry=Retry(attempts=attempts, delay=0)))
        durable_drain(skip_ahead="10s")
        return app.get_execution(handle)

    return perform
