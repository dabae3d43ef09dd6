"""Schedules with `every=`, `start=` and `jitter=`, and the options of their runs."""

from contextlib import closing
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from cronsim import CronSim

from durable import Durable, Worker
from durable.values.periods import period
from durable.values.timetables import timetable
from tests.services.test_schedules import NEW_YORK, NOON, list_schedules, rewrite, tell_tick, ticks


@pytest.fixture(autouse=True)
def _start_just_after_noon(request):
    if "url" in request.fixturenames:
        request.getfixturevalue("clock").move_to(NOON)


@pytest.fixture(params=["declared", "made"])
def schedule(request, app):
    def make(**options):
        if request.param == "declared":
            return app.task(tell_tick, **options)
        return app.schedule("made", app.task(tell_tick), **options)

    return make


def test_months_are_counted_from_the_start_in_its_own_zone(app, schedule, drain, clock):
    berlin = ZoneInfo("Europe/Berlin")
    schedule(every="1 month", start=datetime(2031, 1, 31, tzinfo=berlin), catch_up="all")
    drain()
    clock.advance("400d")
    drain()

    local = [tick.astimezone(berlin) for tick in ticks(app)]
    assert [tick.day for tick in local] == [31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31, 31]
    assert {f"{tick:%H:%M}" for tick in local} == {"00:00"}


def test_late_workers_and_restarts_move_no_tick(app, engine, schedule, drain, clock):
    schedule(every="90m")
    drain()
    [stored] = list_schedules(engine)
    for late in ("100m", "85m", "5h"):
        clock.advance(late)
        drain()

    assert ticks(app) == [stored.defined_at + timedelta(minutes=90 * n) for n in (1, 2, 5)]


def test_a_period_may_be_one_second(app, schedule, drain, clock):
    schedule(every="1s", start=NOON + timedelta(hours=1), catch_up="all")
    drain()
    clock.advance("1h20s")
    drain()

    assert ticks(app)[:21] == [NOON + timedelta(hours=1, seconds=n) for n in range(21)]


def test_days_follow_the_calendar_and_hours_do_not(app, drain, clock):
    cases = [
        ("1d", (3, 8, 2), ["02:30", "03:30", "02:30"]),
        ("1d", (11, 1, 1), ["01:30", "01:30", "01:30"]),
        (timedelta(days=1), (3, 8, 9), ["09:30", "09:30", "09:30"]),
        ("24h", (3, 8, 9), ["09:30", "10:30", "10:30"]),
    ]
    for n, (every, first, _) in enumerate(cases):
        start = datetime(2031, *first, 30, tzinfo=NEW_YORK).astimezone(UTC)
        options = {"start": start, "timezone": "America/New_York", "catch_up": "all"}
        app.schedule(str(n), app.task(tell_tick, name=str(n)), every=every, **options)
    clock.move_to(datetime(2031, 11, 4, tzinfo=UTC))
    drain()

    for n, (*_, expected) in enumerate(cases):
        local = [tick.astimezone(NEW_YORK) for tick in ticks(app, task=str(n))]
        assert [f"{tick:%H:%M}" for tick in local[:3]] == expected


@pytest.mark.parametrize(("catch_up", "days"), [("latest", [0]), ("all", [2, 1, 0]), ("none", [])])
def test_the_ticks_since_a_past_start_count_as_missed(app, drain, catch_up, days):
    latest = NOON - timedelta(hours=1)
    options = {"every": "1d", "start": latest - timedelta(days=2), "catch_up": catch_up}
    task = app.task(tell_tick)
    for _ in range(2):
        app.schedule("s", task, **options)
        drain()
    app.schedule("s", task, **options | {"every": "6h"})  # which owes nothing for the past
    drain()

    assert ticks(app) == [latest - timedelta(days=n) for n in days]


def test_a_cron_line_waits_for_its_start(app, drain, clock):
    first = datetime(2031, 1, 5, tzinfo=UTC)
    app.task(tell_tick, cron="@daily", start=first, catch_up="all")
    drain()
    clock.advance("5d")
    drain()

    assert ticks(app) == [first, first + timedelta(days=1)]


def test_only_another_period_or_start_moves_the_ticks(app, engine, clock):
    def next_after_setting(**options):
        clock.advance("1d")
        app.schedule("s", "task", **options)
        return list_schedules(engine)[0].next_at.date().isoformat()

    assert next_after_setting(every="1 month") == "2031-02-02"
    assert next_after_setting(every="Monthly", jitter="1m", queue="other") == "2031-02-02"
    assert next_after_setting(every="2 weeks") == "2031-01-18"
    assert next_after_setting(every="14d", start=NOON + timedelta(days=8)) == "2031-01-09"
    assert next_after_setting(every=timedelta(weeks=2)) == "2031-01-09"


def test_the_workers_of_a_release_agree_though_another_stores_its_period_between_them(
    app, url, start_worker, clock
):
    app.task(tell_tick, every="1h", catch_up="all")
    first = start_worker()
    clock.advance("10m")
    with closing(Durable(url)) as other:
        other.task(tell_tick, every="1d")
        Worker(other).drain()
    clock.advance("10m")
    second = start_worker()
    for _ in range(4):
        clock.advance("35m")
        first.drain(), second.drain()

    assert [f"{tick:%H:%M}" for tick in ticks(app)] == ["13:00", "14:00"]


def test_jitter_spreads_the_runs_and_leaves_their_ticks(app, drain, clock):
    task, tick = app.task(tell_tick), NOON + timedelta(hours=1)
    for number in range(20):
        app.schedule(f"s{number}", task, every="1w", start=tick, jitter="1d")
    clock.advance("1h")
    drain()
    delays = [run.run_at - tick for run in app.list_executions()]
    clock.advance("1d")
    drain()

    assert timedelta(0) <= min(delays) < max(delays) - timedelta(hours=6) <= timedelta(hours=18)
    assert ticks(app) == [tick] * 20


def test_each_run_has_the_schedules_options(app, drain, clock):
    options = {"queue": "slow", "group": "acme", "meta": {"tenant": 7}, "priority": 3}
    app.schedule("s", app.task(tell_tick), every="1h", **options)
    app.run_schedule("s")
    clock.advance("1h")
    drain()

    runs = app.list_executions()
    assert [{name: getattr(run, name) for name in options} for run in runs] == [options] * 2


def test_a_pause_skips_ticks_and_moves_none(app, drain, clock):
    app.schedule("s", app.task(tell_tick), every="1h", start=NOON + timedelta(hours=1))
    app.pause_schedule("s")
    clock.advance("150m")
    app.resume_schedule("s")
    clock.advance("31m")
    drain()

    assert ticks(app) == [NOON + timedelta(hours=3)]


def test_a_period_outlasts_what_release_0_2_does_to_its_row(app, engine, drain, clock):
    task = app.task(tell_tick)
    for name in ("resumed", "replaced"):
        app.schedule(name, task, every="1d", start=NOON + timedelta(days=1))
    with engine.begin() as conn:
        line = conn.exec_driver_sql("SELECT cron FROM durable.schedules").scalar()
    rewrite(engine, "resumed", next_at=next(CronSim(line, NOON)))
    rewrite(engine, "replaced", cron="0 13 1 * *", next_at=NOON)
    for _ in range(2):
        clock.advance("12h")
        drain()

    assert ticks(app) == [NOON.replace(hour=13, second=0), NOON + timedelta(days=1)]


@pytest.mark.parametrize(
    ("spelt", "stored"),
    [
        (["1 month", "1mo", " Monthly ", "month", "every month", "1 MONTH"], "1 month"),
        (["2 Weeks", "14d", "fortnightly", timedelta(weeks=2)], "14 days"),
        (["1y", "12 months", "annually", "4 quarters"], "1 year"),
        (["1.5 years", "1 year and 6 months"], "1 year 6 months"),
        (["1m", "1 Min", "minute", timedelta(seconds=60)], "1m"),
        (["36h", "1.5d", timedelta(hours=36)], "36h"),
        (["1d12h"], "1 day 12h"),
    ],
)
def test_a_period_is_read_as_people_spell_it(spelt, stored):
    app = Durable("postgresql:///unused")
    for number, every in enumerate([*spelt, stored]):
        task = app.task(tell_tick, name=str(number), every=every)
        assert str(task.timetable) == f"every {stored}"


MISTAKES = [
    ({"every": "1M"}, "minutes or months"),
    ({"every": "bi-weekly"}, "two ways"),
    ({"every": "1.5 months"}, "count days"),
    ({"every": "9" * 400 + "y"}, "1,000 years"),
    ({"every": "500ms"}, "at least a second"),
    ({"every": 0}, "at least a second"),
    ({"every": 30}, 'write "30s"'),
    ({"every": "-1d"}, "is no period"),
    ({"every": ""}, "is no period"),
    ({"every": "monday"}, "use cron="),
    ({"every": "0 9 * * *"}, "give it as cron="),
    ({"every": "1h", "cron": "@daily"}, "give one"),
    ({"every": "1h", "start": datetime(2031, 1, 1)}, "has no time zone"),
    ({"every": "1h", "jitter": 5}, "needs a unit"),
    ({"every": "1h", "evry": "1h"}, "evry= is no"),
    ({"jitter": "1m"}, "every="),
]


def test_a_mistake_is_refused_with_its_fix(app):
    for options, fix in MISTAKES:
        with pytest.raises(ValueError, match=fix):
            app.task(tell_tick, **options)
        with pytest.raises(ValueError, match=fix):
            app.schedule("s", "task", **options)


@pytest.mark.parametrize("every", ["1mo", "1y", "1d", "1mo 1d", "1d 1h"])
@pytest.mark.parametrize("zone", ["America/New_York", "Australia/Lord_Howe", "Pacific/Apia"])
def test_no_tick_is_passed_over_wherever_the_search_begins(every, zone):
    start = datetime(2008, 1, 31, 2, 15, tzinfo=ZoneInfo(zone))  # Samoa skipped a day in 2011
    every_so_often = timetable({"every": every, "start": start})
    counted = {period(every).after(every_so_often.start, n, zone) for n in range(1500)}

    for tick, following in pairwise(sorted(counted)[-200:]):
        for after in (tick, following - timedelta(seconds=1)):
            assert every_so_often.next_after(after) == following
