"""An entity's timers: set by a commit, fired in order, and dropped only with their timing."""

from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import count
from zoneinfo import ZoneInfo

import pytest
import sqlalchemy as sa
from cryptography.fernet import Fernet
from pydantic import SecretStr

from durable import Durable, NotRetryable, PermanentError, Worker, services, testing
from durable.models import Schedule
from durable.services.entities.lines import advance, lines_to_advance
from durable.services.executions.fence import Verdict
from durable.services.executions.timers import TimerChanges
from durable.services.executions.turns import NewState
from durable.services.queries.troubles import troubles
from durable.services.schedules import firing
from tests.ledger.backup import Backup
from tests.support.by_hand import HandWorker
from tests.support.interleaving import every_interleaving
from tests.support.invariants import broken_invariants

pytestmark = pytest.mark.both_drivers(slow=True)

START = datetime(2031, 1, 31, 12, tzinfo=UTC)


@dataclass
class Notes:
    heard: list[str] = field(default_factory=list)


class Desk:
    """An entity whose calls do what a test hands them, and whose ticks note their day."""

    def __init__(self, app):
        self.app, self.actions, self.on_tick = app, [], lambda ctx, word: None
        self.entity = app.entity("desk", Notes)

        @self.entity.task
        def do(ctx, number: int):
            self.actions[number](ctx)

        @self.entity.task
        def ring(ctx, word: str = "ring", times: int = 1):
            ctx.state.heard.append(f"{word * times} {ctx.scheduled_for:%m-%d}")
            self.on_tick(ctx, word)

        self._do, self.ring = do, ring

    def do(self, action, entity_id="a", **options):
        self.actions.append(action)
        return self.app.invoke(self._do, len(self.actions) - 1, entity_id=entity_id, **options)

    def set(self, name="t", entity_id="a", **options):
        return self.do(lambda ctx: ctx.schedule(name, self.ring, name, **options), entity_id)

    def heard(self, entity_id="a"):
        return self.app.get_state(self.entity, entity_id).heard

    def ticks(self, **filters):
        return self.app.list_executions(task="desk.ring", **filters)[::-1]


@pytest.fixture
def desk(app, clock):
    clock.move_to(START)
    return Desk(app)


@pytest.fixture
def live(app, clock, start_worker, desk):
    """Runs what is due, moves the clock in one leap, and runs what is due then."""
    worker = start_worker()

    def live(length=0):
        worker.drain()
        if length:
            clock.advance(length)
            worker.drain()

    return live


@pytest.fixture
def timers(engine):
    def timers():
        with engine.connect() as conn:
            return sorted(conn.scalars(sa.select(Schedule.timer).where(Schedule.timer != "")))

    return timers


def test_every_missed_tick_runs_in_order_and_a_failed_one_ends_nothing(desk, live, timers):
    def decline_in_april(ctx, word):
        if ctx.scheduled_for.month == 4:
            raise PermanentError("declined")

    desk.on_tick = decline_in_april
    desk.set("renewal", every="1 month")
    desk.set("trial", delay="40d")
    desk.set("party", run_at=START + timedelta(days=100))
    desk.set("spring", cron="0 0 1 4 *")
    live("121d")

    assert desk.heard() == [
        *("renewal 02-28", "trial 03-12", "renewal 03-31", "party 05-11", "renewal 05-31")
    ]
    assert (len(desk.ticks(status="failed")), timers()) == (2, ["renewal", "spring"])


@pytest.mark.parametrize("limit", ["BATCH", "_BATCH_TICKS", "_BATCH_BYTES"])
def test_a_backlog_keeps_its_order_across_batches(app, desk, drain, clock, monkeypatch, limit):
    monkeypatch.setattr(firing, limit, 1)
    desk.on_tick = lambda ctx, word: word == "end" and ctx.unschedule("day")
    desk.set("day", every="1d")
    desk.set("end", delay="84h")
    drain()
    clock.advance("6d")
    with app.database.pool.transaction() as conn:
        while due := firing.due_schedules(conn):
            assert firing.fire_schedules(conn, due[: firing.BATCH])
    drain()

    assert desk.heard() == ["day 02-01", "day 02-02", "day 02-03", "end 02-04"]
    assert len(desk.ticks(status="cancelled")) == 3


def test_a_tick_takes_arguments_and_the_meta_of_the_call_that_set_it(desk, live):
    def set_three(ctx):
        ctx.schedule("bound", desk.ring.bind(times=2), delay="1d", meta={"kind": "x"}, group="g")
        ctx.schedule("named", "desk.ring", arguments={"word": "hi"}, delay="2d")
        ctx.schedule("bare", desk.ring, delay="3d", queue="elsewhere")

    desk.do(set_three, meta={"tenant": 7})
    live("3d")

    bound, named, bare = desk.ticks()
    assert desk.heard() == ["ringring 02-01", "hi 02-02"]
    assert (bound.meta, bound.group, named.meta) == ({"tenant": 7, "kind": "x"}, "g", {"tenant": 7})
    assert (bare.queue, bare.timer) == ("elsewhere", "bare")


def test_only_a_completion_changes_timers(app, desk, live, timers):
    def change(ctx):
        ctx.unschedule("kept")
        ctx.schedule("new", desk.ring, every="1d")

    def fail(ctx):
        change(ctx)
        raise PermanentError

    desk.set("kept", every="1y")
    desk.do(fail)
    desk.do(lambda ctx: (change(ctx), ctx.step("cancel", app.cancel, ctx.execution_id)))
    desk.do(lambda ctx: (change(ctx), ctx.sleep("nap", "1h")))
    live()
    assert timers() == ["kept"]
    live("1h")
    assert timers() == ["new"]


def test_setting_it_again_moves_a_delay_and_no_period(desk, live):
    for word in ("old", "new"):
        desk.do(lambda ctx, word=word: ctx.schedule("r", desk.ring, word, every="1 month"))
        desk.set("idle", delay="15d")
        live("10d")
    live("10d")

    assert desk.heard() == ["idle 02-25", "new 02-28"]


def test_a_period_keeps_the_zone_of_its_start_when_both_are_left_out(desk, live):
    midnight = datetime(2031, 3, 1, tzinfo=ZoneInfo("Europe/Berlin"))
    for entity_id in "abc":
        desk.set(entity_id=entity_id, every="1 month", start=midnight)
    live("10d")
    desk.set(entity_id="a", every="1 month")
    desk.set(entity_id="b", every="1 month", start=midnight.astimezone(UTC))
    desk.set(entity_id="c", every="1 month", timezone="UTC")
    live("55d")

    assert desk.heard("a") == desk.heard("b") == ["t 02-28", "t 03-31"]
    assert desk.heard("c") == ["t 03-10"]


def test_a_run_at_ticks_once_however_often_it_is_set(desk, live, timers):
    def set_it_again(ctx, word):
        if len(ctx.state.heard) < 3:
            setting(**TOMORROW)(ctx)

    desk.on_tick = set_it_again
    desk.set(**TOMORROW)
    live("2d")
    desk.set(**TOMORROW)
    desk.set(delay="5d")
    desk.set(**TOMORROW)
    live()
    assert (desk.heard(), timers()) == (["t 02-01"], [])

    desk.on_tick = lambda ctx, word: None
    desk.set("other", **TOMORROW)
    desk.set(run_at=START)
    live()
    assert sorted(desk.heard()) == ["other 02-01", "t 01-31", "t 02-01"]


def test_a_run_at_whose_tick_was_dropped_can_be_set_again(app, desk, live):
    desk.set(**TOMORROW)
    desk.do(lambda ctx: (ctx.sleep("hold", "2d"), ctx.unschedule("t")))
    live("36h")
    live("1d")
    desk.set(**TOMORROW)
    live()

    assert [tick.status for tick in desk.ticks()] == ["cancelled", "completed"]


def test_a_start_at_the_end_of_time_holds_up_no_line(app, desk, live):
    call = desk.set(cron="@yearly", start=datetime.max.replace(tzinfo=UTC))
    live()

    assert app.get_execution(call).status == "completed"


def restart(ctx):
    ctx.unschedule("t")
    ctx.schedule("t", "desk.ring", "t", every="1d")


def test_removing_a_timer_and_setting_it_in_one_call_starts_it_anew(desk, live):
    desk.set(every="1d")
    live("18h")
    desk.do(restart)
    live("25h")

    assert desk.heard() == ["t 02-02"]


def setting(**options):
    return lambda ctx: ctx.schedule("t", "desk.ring", "t", **options)


DAILY, TOMORROW = {"every": "1d"}, {"run_at": START + timedelta(days=1)}
# How it is set, what a call then does, the fate of the ticks behind that, and the days that run.
CHANGES = [
    (DAILY, lambda ctx: ctx.unschedule("t"), "cancelled", []),
    (DAILY, lambda ctx: ctx.unschedule("other"), "completed", [1, 2, 3]),
    (DAILY, setting(every="daily", queue="default"), "completed", [1, 2, 3]),
    (DAILY, setting(every="20h"), "cancelled", [3]),
    (DAILY, setting(every="1w", start=START + timedelta(days=2)), "cancelled", [2]),
    (DAILY, restart, "cancelled", [3]),
    (TOMORROW, lambda ctx: ctx.unschedule("t"), "cancelled", []),
    (TOMORROW, setting(**TOMORROW), "completed", [1]),
    ({"delay": "1d"}, setting(delay="1d"), "cancelled", [3]),
]


def test_a_tick_in_line_is_dropped_just_when_its_timer_goes_or_moves(app, desk, live):
    for n, (first, change, *_) in enumerate(CHANGES):
        desk.set(entity_id=n, **first)
        desk.do(lambda ctx, change=change: (ctx.wait_for_event("go", "go"), change(ctx)), n)
    live("2d1h")
    in_line = desk.ticks()
    app.emit("go")
    live("1d")

    for n, (*_, fate, days) in enumerate(CHANGES):
        its = [each for each in in_line if each.entity_id == str(n)]
        assert desk.heard(n) == [f"t 02-0{day}" for day in days], n
        assert {app.get_execution(each).status for each in its} == {fate}, n


def test_a_dropped_tick_is_never_retried_and_a_failed_one_keeps_its_retry(app, desk, live):
    def decline(ctx, word):
        raise PermanentError

    desk.on_tick = decline
    desk.set(every="1d")
    live("1d")
    desk.on_tick = lambda ctx, word: None
    desk.do(lambda ctx: (ctx.wait_for_event("go", "go"), ctx.unschedule("t")))
    live("1d")
    failed, dropped = desk.ticks()
    assert 'timer "t" of desk "a", which is next due at' in app.explain(dropped)
    app.retry(failed)
    app.emit("go")
    live()

    assert desk.heard() == ["t 02-01"]
    assert 'its timer "t" was removed' in app.explain(dropped)
    with pytest.raises(NotRetryable, match="dropped with its timer"):
        app.retry(dropped)


@pytest.mark.parametrize(("timing", "removes_all"), [(DAILY, False), ({"delay": "1d"}, True)])
@pytest.mark.slow
def test_no_tick_outlives_its_timer_whenever_it_is_fired(
    app, engine, desk, clock, puppeteer, timers, timing, removes_all
):
    ids, hand = count(), HandWorker(app)

    def fire():
        with engine.begin() as conn:
            firing.fire_schedules(conn, firing.due_schedules(conn))

    def set_up():
        entity_id = str(next(ids))
        setter, remover = desk.set(entity_id=entity_id, **timing), desk.do(print, entity_id)
        hand.do_chores()
        hand.run(setter.id)
        with engine.begin() as conn:
            advance(conn, lines_to_advance(conn))
            holder = puppeteer.claim(conn, remover.id)
        clock.advance("1d")
        changes = TimerChanges("desk", entity_id, remover.id, {}, {"t"}, removes_all)
        state = NewState(None) if removes_all else None
        ending = holder.completion()._replace(timers=changes, state=state)

        def check():
            statuses = {each.status for each in desk.ticks(entity_id=entity_id)}
            assert (remover.result(0), timers(), statuses - {"cancelled"}) == ("done", [], set())

        return [fire], [lambda: puppeteer.settle(ending)], check

    with closing(hand):
        every_interleaving(engine, set_up)
    assert 0 < len(desk.ticks()) < next(ids)
    with engine.connect() as conn:
        assert broken_invariants(conn) == {}


def test_a_completion_waits_for_a_tick_that_someone_holds(app, engine, desk, clock, puppeteer):
    setter, remover = desk.set(every="1d"), desk.do(print)
    with closing(HandWorker(app)) as hand:
        hand.do_chores()
        hand.run(setter.id)
        clock.advance("1d")
        hand.do_chores()
    holder = puppeteer.do(None, lambda conn: puppeteer.claim(conn, remover.id))
    ending = holder.completion()._replace(timers=TimerChanges("desk", "a", remover.id, {}, {"t"}))
    with engine.begin() as other:
        other.exec_driver_sql("SELECT FROM durable.executions WHERE task = 'desk.ring' FOR UPDATE")
        assert puppeteer.settle(ending) == [Verdict.BUSY]

    assert puppeteer.settle(ending) == [Verdict.OK]
    assert [each.status for each in desk.ticks()] == ["cancelled"]


def test_deleting_the_state_removes_its_timers_and_no_others(app, desk, live, timers):
    def leave(ctx):
        ctx.sleep("nap", "36h")
        ctx.schedule("last", desk.ring, delay="1d")
        ctx.state = None

    desk.set("daily", every="1d"), desk.set("once", delay="1d")
    desk.set("theirs", "b", every="1d")
    desk.do(leave)
    live("1d")
    assert app.get_state(desk.entity, "a") == Notes()  # though no call has changed it
    live("1d")

    assert (app.get_state(desk.entity, "a"), timers()) == (None, ["theirs"])
    assert [each.status for each in desk.ticks(entity_id="a")][:2] == ["cancelled"] * 2


def test_erasing_an_entity_removes_its_timers_and_erasing_its_meta_names_them(
    app, desk, live, timers
):
    desk.do(setting(every="1s"))
    desk.do(setting(every="1y"), "b", meta={"user": 7})
    live("3s")
    assert app.erase(desk.entity, "a", force=True).timers == 1
    live("1m")
    assert (desk.ticks(), app.get_state(desk.entity, "a")) == ([], None)

    desk.do(lambda ctx: ctx.state.heard.append("later"), "b")
    live()
    erased = [app.erase(meta={"user": 7}) for _ in range(2)][1]
    assert (erased.states, erased.schedules, timers()) == ([("desk", "b")], [], ["t"])


def test_an_old_start_bills_no_backlog_unless_asked_to(desk, live):
    desk.set(entity_id="late", every="1w", start=START - timedelta(days=3))
    desk.set(entity_id="old", every="1w", start=START - timedelta(days=10))
    desk.set(entity_id="asked", every="1w", start=START - timedelta(days=10), catch_up="all")
    live("5d")

    assert desk.heard("late") == ["t 01-28", "t 02-04"]
    assert desk.heard("old") == ["t 02-04"]
    assert desk.heard("asked") == ["t 01-21", "t 01-28", "t 02-04"]


def test_a_timer_that_a_restore_has_lost_gives_its_ticks_the_same_keys(app, desk, live):
    keys, backup = [], Backup(app.database.pool)
    desk.on_tick = lambda ctx, word: ctx.step("charge", lambda: keys.append(ctx.idempotency_key))
    desk.do(lambda ctx: (ctx.sleep("nap", "1h"), setting(every="1d")(ctx)))
    live()
    backup.take()
    live("1h"), live("2d")
    backup.restore()
    live("5h")
    live("2d")

    assert (len(set(keys)), keys[:2]) == (2, keys[2:])


def swallow(ctx):
    with suppress(Exception):
        ctx.schedule("t", "desk.ring", 5, every="1d")


def set_after_deleting(ctx):
    ctx.state = None
    setting(every="1d")(ctx)


MISTAKES = {
    "inside step": lambda ctx: ctx.step("s", setting(every="1d"), ctx),
    "move the call out": lambda ctx: ctx.step("s", ctx.unschedule, "t"),
    "just one of every=": setting(),
    "use start=": setting(every="1d", delay="1h"),
    "leave out start=": setting(delay="1h", start=START),
    "priority= is no option": setting(every="1d", priority=1),
    "run_at=datetime": setting(run_at=datetime(2031, 1, 1)),
    "use one of desk.do, desk.ring": lambda ctx: ctx.schedule("t", "ring", every="1d"),
    "valid string": swallow,
    "give ctx.state a value": set_after_deleting,
}


def test_a_mistake_fails_the_call_and_names_the_fix(app, desk, live, timers):
    calls = {fix: desk.do(mistake) for fix, mistake in MISTAKES.items()}
    live()

    errors = {fix: app.get_execution(call).error for fix, call in calls.items()}
    assert {fix: error for fix, error in errors.items() if fix not in str(error)} == {}
    assert timers() == []


def test_timers_are_no_schedules_and_one_that_cannot_be_fired_is_shown(engine, desk, live):
    desk.set(every="1d"), desk.set(entity_id="b", every="1d")
    live()
    with engine.begin() as conn:
        assert services.list_schedules(conn) == []
        its = sa.update(Schedule).where(Schedule.entity_id == "a")
        conn.execute(its.values(timezone="Mars/Olympus"))
    live("1d")

    assert desk.heard("b") == ["t 02-01"]
    with engine.begin() as conn:
        [trouble] = troubles(conn, [])
    assert 'A timer cannot be fired, "t" of desk "a"' in trouble.text


def test_a_timer_follows_a_deploy_and_check_says_when_it_cannot(app, url, desk, drain, clock):
    desk.set(every="1d")
    drain()

    def release(handler, **options):
        other = Durable(url)
        other.entity("desk", Notes).task(handler, **{"name": "ring"} | options)
        return closing(other)

    def ring(ctx, word: int):
        pass

    with release(ring) as retyped, release(ring, name="chime") as renamed:
        [unreadable], [undeclared] = retyped.check(), renamed.check()
    assert 'in timer "t" of desk "a"' in unreadable.reason
    assert undeclared.cause == "undeclared task in a timer"
    with release(lambda ctx, word: word, queue="moved") as moved:
        assert moved.check() == []
        clock.advance("1d")
        Worker(moved, ["moved"]).drain()
    assert [(each.queue, each.result) for each in desk.ticks()] == [("moved", "t")]


def test_a_secret_in_a_timer_is_encrypted_and_rotated(url, engine, clock):
    old, new = (Fernet.generate_key().decode() for _ in range(2))

    def release(*keys):
        app = Durable(url, secret_keys=keys)
        vault = app.entity("vault", Notes)

        @vault.task
        def use(ctx, token: SecretStr):
            ctx.schedule("again", use, token, every="1d")
            return len(token.get_secret_value())

        return closing(app)

    with release(old) as app:
        app.invoke("vault.use", SecretStr("hunter2"), entity_id=1)
        Worker(app).drain()
    with engine.connect() as conn:
        assert "hunter2" not in conn.scalar(sa.text("SELECT payload::text FROM durable.schedules"))
    with release(new, old) as app:
        app.rotate_secrets()
    clock.advance("1d")
    with release(new) as app:
        Worker(app).drain()
        assert [each.result for each in app.list_executions()] == [7, 7]


def test_the_harness_skips_to_each_tick(app, desk):
    desk.on_tick = lambda ctx, word: ctx.state.heard.append(f"at {ctx.now('now'):%m-%d}")
    desk.set("week", every="1w"), desk.set("once", delay="10d")
    testing.drain(app, skip_ahead=True)
    assert desk.heard() == ["week 02-07", "at 02-07", "once 02-10", "at 02-10"]
    testing.drain(app, skip_ahead="10d")
    assert desk.heard()[4:] == ["week 02-14", "at 02-14"]
