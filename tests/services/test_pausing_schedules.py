"""Pausing, resuming and running schedules, and how they then stand."""

from contextlib import closing
from datetime import UTC, datetime

import pytest
from sqlalchemy.orm import Session

from durable import Durable, InvalidValue, ScheduleNotFound, Worker
from durable.services.queries.schedules import standings

START = datetime(2040, 3, 1, 12, 30, tzinfo=UTC)
HOURLY = {"cron": "0 * * * *", "catch_up": "all"}


def hours(app):
    return sorted(each.origin["scheduled_for"][11:13] for each in app.list_executions())


def health(engine):
    with engine.connect() as conn:
        return [each.health for each in standings(conn)]


def test_a_pause_survives_a_deploy_and_owes_no_ticks(app, engine, clock, drain):
    clock.move_to(START)
    report = app.task(lambda ctx: None, name="report", **HOURLY)
    app.schedule("digest", report, **HOURLY)
    drain()
    app.pause_schedule(report)
    app.pause_schedule("digest")

    clock.advance("2h")
    app.schedule("digest", report, cron="0 */1 * * *", catch_up="all")
    drain()  # a new worker declares the cron again
    clock.advance("2h")  # and for this long none runs
    assert (hours(app), health(engine)) == ([], ["paused", "paused"])

    for name in ("report", "digest"):
        app.resume_schedule(name)
    assert health(engine) == ["active", "active"]
    clock.advance("1h")
    app.resume_schedule("digest")  # it is not paused, so it keeps what it is owed
    drain()
    assert hours(app) == ["17", "17"]


def test_a_run_has_the_payload_keeps_the_ticks_and_does_not_overlap(app, engine, clock, drain):
    @app.task(concurrency=1)
    def export(ctx, what):
        ctx.sleep("work", "45m")
        return what

    clock.move_to(START)
    app.schedule("export", export, {"all": True}, **HOURLY)
    with Session(engine) as session:
        app.run_schedule("export", session=session)
        app.pause_schedule("export", session=session)
        session.rollback()
    first, second = app.run_schedule("export"), app.run_schedule("export")
    assert (first.created, second.created, second.id) == (True, False, first.id)
    drain()
    clock.advance("40m")
    assert health(engine) == ["held"]
    clock.advance("5m")
    drain()
    drain()

    assert (first.result(0), hours(app)) == ({"all": True}, ["12", "13"])


def test_a_cron_that_left_the_code_is_not_overdue(app, url, engine, clock, drain):
    report = app.task(lambda ctx: None, name="report", **HOURLY)
    drain()
    with closing(Durable(url)) as deployed:
        deployed.task(lambda ctx: None, name="report")
        Worker(deployed).drain()
    clock.advance("1d")
    assert health(engine) == ["removed"]

    app.schedule("report", report, **HOURLY)
    with pytest.raises(InvalidValue, match="names both"):
        app.run_schedule("report")
    for steer in (app.pause_schedule, app.resume_schedule, app.run_schedule):
        with pytest.raises(ScheduleNotFound, match='no schedule "nope"'):
            steer("nope")
