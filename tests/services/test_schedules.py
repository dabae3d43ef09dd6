"""Cron: one execution a tick, in local time, whatever the workers do."""

from collections import Counter
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
import sqlalchemy as sa

from durable import ConfigurationError, Durable, PermanentError, Worker, services
from durable.models import Schedule
from durable.values.calendar import Cron

NEW_YORK = ZoneInfo("America/New_York")
NOON = datetime(2031, 1, 1, 12, 0, 5, tzinfo=UTC)


@pytest.fixture(autouse=True)
def _start_just_after_noon(request):
    if "url" in request.fixturenames:
        request.getfixturevalue("clock").move_to(NOON)


def ticks(app, **filters):
    ran = app.list_executions(status="completed", limit=10_000, **filters)
    return sorted(execution.result for execution in ran)


def tell_tick(ctx, payload=None):
    return ctx.scheduled_for


def minutes(*offsets):
    return [NOON.replace(second=0) + timedelta(minutes=offset) for offset in offsets]


def test_several_workers_make_one_execution_a_tick(app, start_worker, clock, threads):
    app.task(tell_tick, name="declared", cron="* * * * *")
    app.schedule("made", app.task(tell_tick, name="made"), cron="* * * * *")
    workers = [start_worker() for _ in range(4)]
    for offset in (1, 2, 3):
        clock.move_to(NOON + timedelta(minutes=offset))
        list(threads.map(Worker.drain, workers))

    assert ticks(app, task="declared") == ticks(app, task="made") == minutes(1, 2, 3)


@pytest.mark.parametrize(
    ("catch_up", "expected"),
    [("latest", minutes(1380)), (" ALL ", minutes(*range(60, 1440, 60))), ("none", [])],
)
def test_catch_up_says_which_missed_ticks_run(app, drain, clock, catch_up, expected):
    app.task(tell_tick, cron=" @Hourly ", catch_up=catch_up)
    drain()
    clock.advance("23h30m")
    drain()

    assert ticks(app) == expected


def test_a_day_without_workers_makes_one_run_of_an_every_minute_schedule(app, drain, clock):
    app.task(tell_tick, cron="* * * * *")
    drain()
    clock.move_to(NOON + timedelta(days=1))
    drain()

    assert ticks(app) == minutes(1440)


@pytest.mark.parametrize("day", [(3, 9), (11, 2)], ids=["spring", "autumn"])
def test_daily_runs_keep_local_time_across_a_clock_change(app, start_worker, clock, day):
    start = datetime(2031, *day, tzinfo=NEW_YORK).astimezone(UTC) - timedelta(days=1)
    clock.move_to(start)
    for at in ("16:04", "02:30", "01:30"):
        line = f"{at[3:]} {at[:2]} * * *"
        app.task(tell_tick, name=at, cron=line, timezone="america/new york")
    worker = start_worker()
    for hours in (2, 3, 17, 25, 25.7, 26.2, 26.7, 28, 41, 51, 52, 66):
        clock.move_to(start + timedelta(hours=hours))
        worker.drain()

    for at in ("16:04", "02:30", "01:30"):
        local = [tick.astimezone(NEW_YORK) for tick in ticks(app, task=at)]
        assert [tick.day - day[1] for tick in local] == [-1, 0, 1]
        skipped = "03:00" if (at, day) == ("02:30", (3, 9)) else at
        assert [f"{tick:%H:%M}" for tick in local] == [at, skipped, at]


@pytest.mark.parametrize("day", [(3, 9), (11, 2)], ids=["spring", "autumn"])
@pytest.mark.parametrize("line", ["* * * * *", "30 1 * * *"])
def test_looking_every_minute_across_a_clock_change_leaves_no_hole_or_double(day, line):
    cron = Cron.parse(line, "America/New_York", "latest")
    through = start = datetime(2031, *day, tzinfo=NEW_YORK).astimezone(UTC)
    fired = Counter()
    for minute in range(1, 301):
        due, through = cron.due(through, start + timedelta(minutes=minute, seconds=1), 500)
        fired.update(due)

    assert (len(fired), set(fired.values())) == (300 if line[0] == "*" else 1, {1})


def test_a_failed_cancelled_or_removed_run_does_not_end_or_repeat_the_schedule(app, drain, clock):
    ran = []

    @app.task(cron="* * * * *", remove_on_fail=0)
    def report(ctx):
        ran.append(ctx.scheduled_for)
        if len(ran) == 1:
            raise PermanentError
        ctx.cancel("self", ctx.execution_id)

    for offset in (0, 1, 1, 2, 2, 3):
        clock.move_to(NOON + timedelta(minutes=offset))
        drain()

    assert (ran, app.list_executions()) == (minutes(1, 2, 3), [])


def test_a_schedule_is_made_replaced_and_removed_at_run_time(app, drain, clock):
    echo = app.task(lambda ctx, payload: payload, name="echo")
    app.schedule("report", echo, "old", cron="@hourly")
    clock.advance("1h")
    app.schedule("report", echo, "new", cron="@hourly")  # the tick that is owed is not lost
    drain()
    assert (app.unschedule("report"), app.unschedule("report")) == (True, False)
    clock.advance("1h")
    drain()

    assert ticks(app) == ["new"]


def test_other_releases_and_services_lose_none_of_our_schedules_or_triggers(app, url, drain, clock):
    app.task(tell_tick, name="shared", cron="* * * * *")
    app.task(lambda ctx, payload: payload, name="audit", on_event="paid")
    drain()
    ours = app.invoke("audit", "invoked")
    app.emit("paid", "emitted")
    clock.move_to(NOON + timedelta(minutes=1))
    with closing(Durable(url)) as old_release, closing(Durable(url)) as other_service:
        old_release.task(tell_tick, name="shared")
        other_service.task(tell_tick, name="theirs", cron="@daily")
        Worker(old_release).drain()
        Worker(other_service).drain()
    assert app.get_execution(ours).runs == 0
    drain()

    assert (ticks(app, task="shared"), ticks(app, task="audit")) == (
        minutes(1),
        ["emitted", "invoked"],
    )
    assert app.list_executions(status="failed") == []


def nap(ctx, payload=None):
    ctx.sleep("nap", "150s")
    return ctx.scheduled_for


@pytest.mark.parametrize("declared", [True, False], ids=["cron", "schedule"])
@pytest.mark.parametrize(
    ("catch_up", "expected"), [("latest", minutes(1, 4)), ("all", minutes(1, 2))]
)
def test_runs_of_a_task_that_allows_one_do_not_overlap_while_one_sleeps(
    app, start_worker, clock, declared, catch_up, expected
):
    every_minute = {"cron": "* * * * *", "catch_up": catch_up}
    app.task(nap, concurrency=1, **every_minute if declared else {})
    if not declared:
        app.schedule("naps", "nap", **every_minute)
    worker = start_worker()
    for offset in (1, 2, 3, 4, 7):
        clock.move_to(NOON + timedelta(minutes=offset))
        worker.drain()
        assert len([e for e in app.list_executions() if not e.ended_at]) == 1

    assert ticks(app) == expected


def test_one_schedules_run_does_not_hold_back_another_of_the_same_task(app, drain, clock):
    task = app.task(nap, concurrency=1)
    for tenant in ("acme", "initech"):
        app.schedule(tenant, task, tenant, cron="* * * * *")
    clock.advance("1m")
    drain()

    assert {e.payload for e in app.list_executions(status="waiting")} == {"acme", "initech"}


def test_ticks_do_not_pile_up_before_their_task_is_deployed(app, drain, clock):
    app.task(tell_tick)
    app.schedule("early", "nap", cron="* * * * *")
    for _ in range(3):
        clock.advance("1m")
        drain()

    assert len(app.list_executions()) == 1


@pytest.fixture
def release(url):
    """Makes an app with some ordinary tasks, and `job` if it is given options."""
    with ExitStack() as stack:

        def make(options, others=("mail", "charge")):
            app = stack.enter_context(closing(Durable(url)))
            for name in others:
                app.task(tell_tick, name=name)
            if options is not None:
                app.task(tell_tick, name="job", **options)
            return app

        yield make


HOURLY = {"cron": "@hourly", "catch_up": "all"}


@pytest.mark.parametrize(
    ("meanwhile", "others", "fired"),
    [({}, ["mail"], 0), (None, ["mail", "charge"], 0), (None, ["theirs", "mail"], 5)],
    ids=["option removed", "task removed", "only another service runs"],
)
@pytest.mark.parametrize("options", [HOURLY, {"on_event": "paid"}], ids=["cron", "trigger"])
def test_nothing_is_owed_for_the_time_out_of_the_code_and_all_is_for_downtime(
    app, release, clock, options, meanwhile, others, fired
):
    Worker(release(options)).drain()
    with Worker(release(meanwhile, others)) as worker:
        for _ in range(5):
            app.emit("paid")
            clock.advance("1h")
        worker.drain()
    Worker(release(options)).drain()

    assert len(app.list_executions(task="job")) == fired


def test_a_rolling_deploy_drops_a_cron_only_when_its_last_worker_has_gone(
    app, engine, release, start_worker, clock
):
    old, new = start_worker(release(HOURLY)), start_worker(release({}))
    clock.advance("1h")
    new.drain(), old.drain()
    assert [each.blocked_reason for each in list_schedules(engine)] == [None]
    old.stop()
    clock.advance("5h")
    new.drain()
    assert "taken out of the code" in list_schedules(engine)[0].blocked_reason

    back = start_worker(release(HOURLY))
    clock.advance("1h")
    back.drain()
    assert ticks(app) == minutes(60, 420)


def test_downtime_after_a_deploy_that_added_a_cron_is_caught_up(app, release, start_worker, clock):
    old, new = start_worker(release({})), start_worker(release(HOURLY))
    clock.advance("2m")
    old.drain()
    old.stop(), new.stop()
    clock.advance("3h")
    Worker(release(HOURLY)).drain()

    assert ticks(app) == minutes(60, 120, 180)


def list_schedules(engine):
    with engine.begin() as conn:
        return services.list_schedules(conn)


def rewrite(engine, name, **values):
    with engine.begin() as conn:
        conn.execute(sa.update(Schedule).where(Schedule.name == name).values(values))


def test_a_stored_line_that_begins_with_seconds_keeps_its_ticks(app, engine, drain, clock):
    app.schedule("often", app.task(tell_tick), cron="* * * * *", catch_up="all")
    rewrite(engine, "often", cron="*/30 * * * * *")  # which only release 0.1.0 accepted
    clock.advance("2m")
    drain()
    assert ticks(app) == minutes(0.5, 1, 1.5, 2)


@pytest.mark.parametrize(
    ("fault", "shown"),
    [({"timezone": "Mars/Olympus"}, "Mars/Olympus"), ({"cron": "61 * * * *"}, "Bad minute")],
)
def test_a_schedule_that_cannot_be_read_is_skipped_and_shown(
    app, engine, start_worker, clock, fault, shown
):
    task = app.task(tell_tick)
    for name in "abc":
        app.schedule(name, task, cron="* * * * *")
    rewrite(engine, "b", **fault)
    worker = start_worker()
    clock.advance("1m")
    worker.drain()
    a, b, c = (each.blocked_reason for each in list_schedules(engine))
    assert (ticks(app), a, shown in b, c) == (minutes(1, 1), None, True, None)

    rewrite(engine, "b", timezone="UTC", cron="* * * * *")
    clock.advance("30s")
    worker.drain()
    assert (ticks(app), list_schedules(engine)[1].blocked_reason) == (minutes(1, 1, 1), None)


def test_a_cron_whose_tick_is_refused_stops_no_other(app, engine, drain, clock):
    for name in "ab":
        app.task(tell_tick, name=name, cron="* * * * *")
    drain()
    with engine.begin() as conn:
        conn.exec_driver_sql("ALTER TABLE durable.executions ADD CHECK (task <> 'a')")
    clock.advance("1m")
    drain()

    assert ticks(app, task="b") == minutes(1)
    assert "CheckViolation" in list_schedules(engine)[0].blocked_reason


@pytest.mark.parametrize(("line", "minute"), [("*/90 * * * *", 60), ("0 9 * * * *", 9)])
def test_a_stored_line_that_is_now_refused_fires_as_it_did(app, engine, drain, clock, line, minute):
    app.schedule("old", app.task(tell_tick), cron="* * * * *")
    rewrite(engine, "old", cron=line)
    clock.advance("1h")
    drain()

    assert ticks(app) == minutes(minute)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("*/90 * * * *", "steps past its 60 minutes"),
        ("0 */36 * * *", "steps past its 24 hours"),
        ("0 9-17/12 * * *", "steps past its 9 hours"),
        ("0 0 */45 * *", "steps past its 31 days"),
        ("0 9 * * * *", "needs 5 fields and has 6"),
        ("0 25-1 * * *", "25 is no hour"),
        ("0 23-1/0 * * *", "Bad hour"),
    ],
)
def test_a_line_that_would_not_fire_as_it_reads_is_refused(line, cause):
    with pytest.raises(ConfigurationError, match=cause):
        Cron.parse(line, "UTC", "all")


@pytest.mark.parametrize(
    ("line", "spelled_out"),
    [
        ("0 23-1 * * *", "0 23,0,1 * * *"),
        ("50-10/10 22-2/2,12 * * *", "50,0,10 22,0,2,12 * * *"),
        ("0 0 30-2 nov-FEB *", "0 0 30,31,1,2 11,12,1,2 *"),
        ("0 0 * * fri-mon", "0 0 * * 5,6,0,1"),
        ("0 0 * * mon-sun", "0 0 * * *"),
        ("0 0 * * 7-2", "0 0 * * 0,1,2"),
        ("0 0 * * 5-7", "0 0 * * 5,6,0"),
        ("*/60 */24 * * *", "0 0 * * *"),
    ],
)
def test_a_range_may_wrap(line, spelled_out):
    wrapped, plain = (
        Cron.parse(each, "Europe/Berlin", "all").due(NOON, NOON + timedelta(days=400), 50)
        for each in (line, spelled_out)
    )
    assert wrapped == plain
