"""State under an id, changed by calls that run one at a time."""

import threading
from contextlib import closing, suppress
from dataclasses import dataclass, field
from uuid import UUID, uuid4

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from durable import (
    ConfigurationError,
    Durable,
    ExecutionFailed,
    InvalidValue,
    Invocation,
    NotRetryable,
    PermanentError,
    Retry,
    StepFailed,
    Worker,
)
from durable.models import Entity
from durable.testing import drain as skip
from tests.support.barriers import PATIENCE, eventually
from tests.support.by_hand import HandWorker

pytestmark = pytest.mark.both_drivers


@dataclass
class Log:
    entries: list[str] = field(default_factory=list)


@pytest.fixture
def logs(app):
    return app.entity("log", Log)


@pytest.fixture
def broken():
    """The entries whose calls fail, after their sleep."""
    return set()


@pytest.fixture
def add(logs, broken):
    def check(entry):
        if entry in broken:
            raise PermanentError(entry)

    @logs.task
    def add(ctx, entry: str) -> int:
        ctx.state.entries.append(entry)
        if entry.startswith("slow"):
            ctx.sleep("nap", "1h")
        ctx.step("check", check, entry)
        return len(ctx.state.entries)

    return add


@pytest.fixture
def entries(app, logs):
    return lambda entity_id="a": (state := app.get_state(logs, entity_id)) and state.entries


def test_calls_to_one_id_run_in_order_through_waits_and_hold_up_no_other(app, add, entries, drain):
    slow, *behind = [app.invoke(add, entry, entity_id="a") for entry in ("slow", "2", "3")]
    app.invoke_many(add, ["x", "y"], entity_id=7)
    drain()
    assert (entries(), entries("7"), entries(7)) == (None, ["x", "y"], ["x", "y"])
    assert app.explain(behind[1]).startswith(
        f'"log.add" has 2 calls ahead of it at log "a", led by "log.add" {slow}.\n'
        '"log.add" is sleeping'
    )
    assert app.queue_stats()["default"].delayed == 2

    skip(app, skip_ahead=True)
    assert [each.result(0) for each in (slow, *behind)] == [1, 2, 3]
    assert entries() == ["slow", "2", "3"]
    assert len(app.list_executions(entity="log", entity_id="a")) == 3


def test_a_call_that_fails_or_is_cancelled_changes_nothing(app, add, entries, broken, drain):
    broken.add("bad")
    calls = app.invoke_many(add, ["1", "bad", "slow", "waiting", "2"], entity_id="a")
    drain()
    assert app.cancel(calls[3])
    drain()
    assert entries() == ["1"]
    assert app.cancel(calls[2])
    drain()
    assert entries() == ["1", "2"]


def test_a_delayed_call_joins_the_line_when_it_falls_due(app, add, entries, drain, clock):
    timer = app.invoke(add, "timer", entity_id="a", delay="30m")
    app.invoke_many(add, ["slow", "before"], entity_id="a")
    app.invoke(add, "backdated", entity_id="a", run_at=clock.now().replace(year=2000))
    drain()
    assert 'joins the line of log "a" at' in app.explain(timer)
    clock.advance("40m")
    app.invoke(add, "after", entity_id="a")
    skip(app, skip_ahead=True)
    assert entries() == ["slow", "before", "backdated", "timer", "after"]


def test_a_turn_lasts_through_backoffs_and_compensations(app, logs, add, entries):
    order = []

    @app.task
    def refund(ctx, _):
        ctx.sleep("bank", "1h")
        ctx.step("refund", order.append, "refund")

    @logs.task
    def note_undone(ctx, what):
        ctx.state.entries.append(f"undid {what} at {ctx.entity_id}")

    @logs.task(retry=Retry(attempts=2))
    def buy(ctx):
        ctx.state.entries.append("bought")
        ctx.step("reserve", lambda: "seat", compensate=note_undone)
        ctx.step("charge", lambda: 1, compensate=refund)
        raise ConnectionError

    @logs.task
    def later(ctx):
        order.append(list(ctx.state.entries))

    app.invoke(buy, entity_id="a")
    app.invoke(later, entity_id="a")
    skip(app, skip_ahead=True)
    assert order == ["refund", ["undid seat at a"]]


def test_keys_throttles_and_debounces_apply_for_each_id(app, add, entries, drain):
    for entity_id in ("a", "b"):
        for options in ({"dedupe_key": "k"}, {"throttle": "1h"}, {"debounce": "1s"}):
            entry = next(iter(options))
            calls = [
                app.invoke(add, f"{entry} {n}", entity_id=entity_id, **options) for n in (1, 2)
            ]
            assert [each.created for each in calls] == [True, False]
    skip(app, skip_ahead=True)
    assert entries("a") == entries("b") == ["dedupe_key 1", "throttle 1", "debounce 2"]


def test_a_superseded_call_gives_way_and_its_successor_goes_last(app, add, entries, drain):
    app.invoke(add, "slow", entity_id="a", dedupe_key="k")
    app.invoke(add, "other", entity_id="a")
    drain()
    app.invoke(add, "new", entity_id="a", dedupe_key="k", supersede=True)
    drain()
    assert entries() == ["other", "new"]


def test_an_open_transaction_that_invokes_holds_up_nothing(app, add, entries, engine, drain):
    with Session(engine) as session:
        app.invoke(add, "late", entity_id="a", session=session)
        app.invoke(add, "first", entity_id="a")
        drain()
        assert entries() == ["first"]
        session.commit()
    drain()
    assert entries() == ["first", "late"]


def test_a_line_goes_on_once_its_first_call_is_no_longer_locked(
    app, add, entries, engine, start_worker
):
    first, _ = app.invoke_many(add, ["1", "2"], entity_id="a")
    with Session(engine) as session:
        app.cancel(first, session=session)
        start_worker()
        assert app.invoke(add, "free", entity_id="b").result("30s") == 1
        assert entries() is None
        session.commit()
    assert eventually(entries) == ["2"]


def test_a_retry_goes_to_the_back_and_needs_the_state_that_it_had(app, add, entries, broken):
    broken.update(["slow 1", "slow 2", "quick"])
    one, two, quick = app.invoke_many(add, ["slow 1", "slow 2", "quick"], entity_id="a")
    skip(app, skip_ahead=True)
    broken.clear()
    app.retry(one)
    app.retry(two)  # the state is as it was, but `one` will change it first
    skip(app, skip_ahead=True)
    assert entries() == ["slow 1"]
    with pytest.raises(ExecutionFailed, match="changed while this retry was in line"):
        two.result(0)
    with pytest.raises(NotRetryable, match=r"state of log \"a\" has changed.*from_step='nap'"):
        app.retry(two)

    app.invoke(add, "meanwhile", entity_id="a")
    app.retry(two, from_step="nap")
    app.retry(quick)  # its only step is the one that failed
    skip(app, skip_ahead=True)
    assert entries() == ["slow 1", "meanwhile", "slow 2", "quick"]


def test_state_is_as_the_call_found_it_on_every_replay_and_none_deletes_it(app, engine):
    @dataclass
    class Visit:
        token: UUID = field(default_factory=uuid4)

    visits, seen = app.entity("visit", Visit), []

    @visits.task
    def begin(ctx):
        seen.append(ctx.state.token)
        ctx.sleep("a", "1h")
        ctx.sleep("b", "1h")

    @visits.task
    def end(ctx):
        ctx.state = None

    app.invoke(begin, entity_id=(id_ := uuid4()))
    skip(app, skip_ahead=True)
    assert seen == [app.get_state(visits, str(id_)).token] * 3
    with Session(engine) as session:
        assert session.execute(sa.select(Entity.name, Entity.id)).one() == ("visit", str(id_))
    app.invoke(end, entity_id=id_)
    skip(app)
    assert app.get_state(visits, id_) is None


@pytest.mark.parametrize("call", ["step", "transaction"])
def test_changing_the_state_inside_a_step_is_refused(app, logs, entries, drain, call):
    @logs.task
    def careless(ctx, way):
        def change(*_):
            if way == "assign":
                ctx.state = Log(["lost"])
            ctx.state.entries.append("lost")
            if way == "then fail":
                raise PermanentError

        try:
            getattr(ctx, call)("change", change)
        except Exception:
            return "hidden"

    calls = app.invoke_many(careless, ["assign", "append", "then fail"], entity_id="a")
    drain()
    for each in calls:
        assert 'step "change" changed ctx.state' in app.get_execution(each).error
    assert entries() is None


def test_waiting_for_a_later_call_to_ones_own_id_is_refused(app, logs, add, drain):
    @app.task
    def child(ctx, entity_id):
        return ctx.invoke_and_wait("back", add, "from the child", entity_id=entity_id)

    @logs.task
    def waits(ctx, way):
        own = ctx.entity_id
        if way == "directly":
            ctx.invoke_and_wait("own", add, "x", entity_id=own)
        elif way == "in a child":
            ctx.invoke_and_wait("child", child, own)
        elif way == "by its handle":
            ctx.wait_for_result("wait", ctx.invoke("own", add, "x", entity_id=own))
        elif way == "in a step":
            ctx.step("block", lambda: app.invoke(add, "x", entity_id=own).result())
        else:
            ctx.invoke("unawaited", child, own)
            return ctx.invoke_and_wait("another", add, "x", entity_id="another")

    ways = ("directly", "in a child", "by its handle", "in a step")
    refused = [app.invoke(waits, way, entity_id=way) for way in ways]
    allowed = app.invoke(waits, "harmlessly", entity_id="a")
    drain()
    for way, call in zip(ways, refused, strict=True):
        assert f'later call to log "{way}"' in app.explain(call)
    assert allowed.result(0) == 1
    assert app.get_state(logs, "a").entries == ["from the child"]


def test_explain_shows_a_circle_between_entities(app, logs, add, drain):
    @logs.task
    def ask(ctx, other):
        ctx.invoke_and_wait("ask", add, "x", entity_id=other)

    calls = [app.invoke(ask, other, entity_id=own) for own, other in ("ab", "ba")]
    drain()
    assert "so they are waiting on each other" in app.explain(calls[0])


def test_mistakes_in_declaring_and_invoking_name_the_fix(app, logs, add, drain):
    plain = app.task(lambda ctx, _: None, name="some.plain")
    for mistake, fix in [
        (lambda: app.invoke(add, "x"), "say which one with entity_id="),
        (lambda: app.invoke(plain, 1, entity_id="a"), "leave out entity_id="),
        (lambda: app.invoke(add, "x", entity_id="a", priority=1), "leave out priority="),
        (lambda: app.invoke(add, "x", entity_id=1.5), "text, an int or a UUID"),
        (lambda: app.invoke(add, "x", entity_id="€" * 100), "1 to 255 bytes"),
        (lambda: app.entity("log", Log), "already an entity"),
        (lambda: app.entity("a.b", Log), "holds a dot"),
        (lambda: app.entity("instance", Log()), "pass the class itself"),
        (lambda: logs.task(lambda ctx: 1, cron="* * * * *"), "cron= is not an option"),
        (lambda: app.schedule("s", add, "x", cron="* * * * *"), "plain task that invokes it"),
        (lambda: app.task(lambda ctx: 1, dead_letter=add), "plain task that invokes it"),
    ]:
        with pytest.raises((ConfigurationError, InvalidValue), match=fix):
            mistake()

    @logs.task
    def endless(ctx):
        ctx.continue_as_new()

    @app.task
    def outsider(ctx):
        ctx.step("x", str, compensate=add)

    with closing(Durable(app.database.engine)) as stranger:
        by_name = {
            "invoked with no entity_id": stranger.invoke("log.add", "x"),
            "no task of an entity": stranger.invoke("some.plain", 1, entity_id="a"),
            "keep the turn for ever": stranger.invoke("log.endless", entity_id="a"),
            "only a call to the same entity": stranger.invoke("outsider"),
        }
    drain()
    for cause, call in by_name.items():
        assert cause in app.get_execution(call).error


def test_a_changed_class_is_filled_in_or_blocks_and_check_knows_first(app, add, url, drain):
    app.invoke(add, "1", entity_id="a")
    drain()

    def release(state_type):
        new = Durable(url)
        new.entity("log", state_type).task(lambda ctx: vars(ctx.state), name="read")
        return closing(new)

    @dataclass
    class Counted:
        entries: int = 0

    @dataclass
    class Owned:
        entries: list[str] = field(default_factory=list)
        owner: str = "nobody"

    with release(Counted) as new:
        [problem] = new.check()
        assert (problem.cause, problem.count) == ("unreadable state", 1)
        call = new.invoke("log.read", entity_id="a")
        Worker(new).drain()
        assert 'the state of log "a"' in new.get_execution(call).blocked_reason
    with release(Owned) as new:
        assert new.check() == []
        Worker(new).drain()
        assert new.get_execution(call).result == {"entries": ["1"], "owner": "nobody"}


@pytest.mark.parametrize("is_in_doubt", [False, True])
def test_a_retry_that_is_cancelled_in_line_is_undone_in_a_turn_of_its_own(
    app, logs, add, entries, drain, is_in_doubt
):
    @logs.task
    def undo(ctx, what: str):
        ctx.state.entries.append(f"undo {what}")

    @logs.task
    def buy(ctx):
        def charge():
            if is_in_doubt and ctx.run_number <= 2:
                worker.lose(ctx) if ctx.run_number == 1 else 1 / 0
            return "charge"

        ctx.step("reserve", str, "reserve", compensate=undo)
        ctx.step("charge", charge, compensate=undo)
        ctx.sleep("nap", "1h")

    call = app.invoke(buy, entity_id="a")
    with closing(worker := HandWorker(app)):
        worker.do_chores()
        worker.run(call.id)
        app.cancel(call)
        if is_in_doubt:
            worker.run(call.id)  # its last try
    app.invoke(add, "slow", entity_id="a")
    app.retry(call)
    drain()
    assert app.cancel(call)
    drain()
    assert entries() is None, "two had the turn"
    skip(app, skip_ahead=True)
    # A last try cannot replay on a changed state, so that step is left to an operator.
    assert entries() == ["slow", *["undo charge"] * (not is_in_doubt), "undo reserve"]
    assert len(app.list_executions(parent=call, status="failed")) == is_in_doubt


def test_a_step_that_was_left_behind_is_not_blamed_for_the_handlers_change(app, logs, entries):
    may_end, left_behind = threading.Event(), []

    def dawdle():
        left_behind.append(threading.current_thread())
        may_end.wait(PATIENCE)

    @logs.task
    def call(ctx):
        with suppress(StepFailed):
            ctx.step("slow", dawdle, timeout="50ms", retry=Retry(attempts=1))
        ctx.state.entries.append("gave up")
        may_end.set()
        eventually(lambda: left_behind and not left_behind[0].is_alive())

    app.invoke(call, entity_id="a")
    skip(app)
    assert entries() == ["gave up"]


def test_a_retry_keeps_a_map_of_calls_to_its_concurrency(app, logs, broken, drain, clock):
    @logs.task
    def tick(ctx):
        ctx.step("check", lambda: broken and 1 / 0, retry=Retry(attempts=1))
        ctx.sleep("nap", "1h")

    calls = [Invocation(None, entity_id=n) for n in range(3)]
    handle = app.invoke(app.task(lambda ctx: ctx.map("m", tick, calls, concurrency=1), name="map"))
    broken.add(True)
    drain()
    broken.clear()
    app.retry(handle)
    for _ in calls:
        drain()
        assert len(app.list_executions(task=tick, status="waiting")) == 1
        clock.advance("1h")
    drain()
    assert handle.result(0) == [None] * 3


def test_a_map_that_would_come_to_ones_own_id_is_refused_before_it_starts(app, logs, add, drain):
    @logs.task
    def tell_all(ctx):
        ctx.map("m", add, [Invocation("news", entity_id=id_) for id_ in "ba"], concurrency=1)

    handle = app.invoke(tell_all, entity_id="a")
    drain()
    assert 'waits for a later call to log "a"' in str(app.get_execution(handle).error)
    assert app.list_executions(task=add) == []
