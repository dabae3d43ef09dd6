"""The page of schedules says why one is not being fired."""

import sqlalchemy as sa

from durable.models import Schedule


def test_a_blocked_schedule_shows_its_reason(app, engine, operator, drain, clock):
    app.schedule("nightly", app.task(lambda ctx: None, name="report"), cron="@daily")
    with engine.begin() as conn:
        conn.execute(sa.update(Schedule).values(timezone="Mars/<b>Olympus"))
    clock.advance("1d")
    drain()

    [row] = operator.get("/schedules").rows
    assert row["Status"].startswith("blocked")
    assert "Mars/<b>Olympus" in row["Status"]
