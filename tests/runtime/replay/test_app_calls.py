"""A call on the app in a handler's body takes effect once, however often the handler replays."""

import itertools
from contextlib import suppress
from contextvars import Context

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from durable import Call, Retry, StepFailed
from durable.models import Event
from durable.testing import drain
from tests.support.app_calls import naps, payloads
from tests.support.barriers import eventually
from tests.support.cards import Cards

pytestmark = pytest.mark.both_drivers(slow=True)


def test_each_call_is_made_once_and_gives_the_same_answer_on_every_replay(app, engine):
    victim, answers = app.invoke("victim"), []

    @app.task
    def workflow(ctx):
        started = [app.invoke("mail", 1), app.invoke("mail", 1), *app.invoke_many("mail", [2, 3])]
        answers.append((started, app.emit("news"), app.cancel(victim)))
        app.pause_queue("reports")
        ctx.step("resume", app.resume_queue, "reports")
        for month in range(2):
            app.invoke("mail", 4)
            ctx.sleep(f"month {month}", "1h")
        app.invoke("mail", 1)

    handle = app.invoke(workflow)
    drain(app, skip_ahead=True)

    handle.result(0)
    assert payloads(app) == [1, 1, 1, 2, 3, 4, 4]
    assert answers == [answers[0]] * 3
    assert not app.queue_stats()["reports"].paused
    with engine.connect() as conn:
        assert conn.scalars(sa.select(Event.id)).all() == [answers[0][1]]


def test_a_call_that_differs_on_a_replay_is_refused_before_it_is_made(app):
    numbers = itertools.count()

    @app.task
    def workflow(ctx):
        app.invoke("mail", next(numbers))
        naps(ctx)

    handle = app.invoke(workflow)
    drain(app, skip_ahead="3h")

    assert "with other arguments than before" in app.get_execution(handle).blocked_reason
    assert payloads(app) == [0]


@pytest.mark.filterwarnings("ignore:.* is blocked")
def test_the_advice_for_a_call_that_differs_ends_the_block_and_repeats_nothing(app):
    is_mended = []

    @app.task
    def workflow(ctx):
        if not is_mended:
            app.invoke("mail", ctx.run_number)
        elif ctx.patched("mail in a step"):
            ctx.invoke("mail", "mail", 0)
        naps(ctx)

    blocked = app.invoke(workflow)
    drain(app, skip_ahead="3h")
    assert "behind ctx.patched()" in app.get_execution(blocked).blocked_reason
    is_mended.append(True)
    new = app.invoke(workflow)
    drain(app, skip_ahead="1d")

    assert (blocked.result(0), new.result(0), payloads(app)) == (None, None, [0, 1])


def test_a_call_that_a_replay_leaves_out_does_not_stand_in_for_a_later_one(app):
    @app.task
    def workflow(ctx):
        if not payloads(app):
            app.invoke("mail", 1)
        naps(ctx)
        app.invoke("mail", 1)

    app.invoke(workflow)
    drain(app, skip_ahead=True)

    assert payloads(app) == [1, 1]


@pytest.mark.plain_only("its middleware is plain")
def test_nothing_is_stored_for_a_dedupe_key_a_middleware_or_a_handler_with_no_keyed_call(app):
    runs = itertools.count()

    @app.middleware
    def audit(ctx, call_next):
        app.invoke("audit", next(runs))
        return call_next()

    @app.task
    def keyed(ctx):
        app.invoke("mail", 0, dedupe_key="welcome")
        naps(ctx)

    @app.task(retry=Retry(attempts=2, delay=0))
    def simple(ctx):
        app.invoke("mail", ctx.attempt)
        assert ctx.attempt == 2

    handles = app.invoke(keyed), app.invoke(simple)
    drain(app, skip_ahead=True)

    assert [len(app.get_execution(handle).steps) for handle in handles] == [2, 0]
    assert (payloads(app), payloads(app, "audit")) == ([0, 1, 2], [0, 1, 2, 3, 4])


def test_a_batch_that_calls_and_then_sleeps_is_refused(app):
    @app.batch_task(size=1)
    def bulk(ctx, items):
        app.invoke("mail", 1)
        naps(ctx)

    handle = app.invoke(bulk, 1)
    drain(app, skip_ahead=True)

    assert "give the call a dedupe_key" in app.get_execution(handle).error
    assert payloads(app) == [1]


@pytest.mark.filterwarnings("ignore:.* is blocked")
@pytest.mark.parametrize("fault", ["a key used twice", "a result that cannot be stored"])
def test_a_call_is_not_repeated_by_each_try_of_a_blocked_execution(app, engine, fault):
    is_mended = []

    @app.task
    def workflow(ctx):
        ctx.step("charge", int)
        app.invoke("mail", 1)
        with Session(engine) as session, session.begin():
            app.invoke("mail", 1, session=session)
        if is_mended:
            app.invoke("mail", 2)
            return naps(ctx)
        return ctx.step("charge", int) if fault == "a key used twice" else object()

    handle = app.invoke(workflow)
    for _ in range(3):
        drain(app)
    blocked = app.get_execution(handle)
    assert (bool(blocked.blocked_reason), blocked.runs) == (True, 3)
    is_mended.append(True)
    drain(app, skip_ahead=True)

    assert (handle.result(0), payloads(app)) == (None, [1, 1, 2])


@pytest.mark.filterwarnings("ignore:.* is blocked")
@pytest.mark.parametrize("guarded_from", [2, 3])
def test_a_blocked_runs_call_keeps_its_place_when_a_deploy_adds_a_guard(app, guarded_from):
    @app.task
    def workflow(ctx):
        if ctx.run_number >= guarded_from and ctx.patched("audit"):
            ctx.step("audit", int)
        ctx.step("charge", int)
        app.invoke("mail", 1)
        ctx.step("charge" if ctx.run_number == 1 else "ship", int)
        naps(ctx)

    handle = app.invoke(workflow)
    drain(app)
    assert "is used twice" in app.get_execution(handle).blocked_reason
    drain(app, skip_ahead="1d")

    assert (handle.result(0), payloads(app)) == (None, [1])


@pytest.mark.filterwarnings("ignore:.* is blocked")
def test_a_blocked_runs_call_does_not_stand_in_for_one_after_a_later_step(app):
    @app.task
    def workflow(ctx):
        if ctx.run_number == 1:
            ctx.patched("dropped by the deploy")
        ctx.step("charge", int)
        if ctx.run_number == 1:
            app.invoke("mail", 1)
            return object()
        ctx.step("ship", int)
        app.invoke("mail", 1)

    handle = app.invoke(workflow)
    drain(app)
    drain(app)

    assert (handle.result(0), payloads(app)) == (None, [1, 1])


@pytest.mark.parametrize("call", ["invoke", "emit"])
@pytest.mark.parametrize("last_try", ["succeeds", "fails"])
@pytest.mark.parametrize("is_a_branch", [False, True])
def test_no_call_follows_a_last_try(app, engine, is_a_branch, last_try, call):
    tries, refunded = [], []
    refund = app.task(lambda _: refunded.append(1), name="refund")

    def charge():
        tries.append(1)
        if len(tries) == 1 or last_try == "fails":
            raise TimeoutError

    @app.task(retry=Retry(delay="1h"))
    def workflow(ctx):
        app.invoke("mail", 1, dedupe_key="ordered")
        with suppress(StepFailed):
            if is_a_branch:
                ctx.parallel("charges", [Call(charge, compensate=refund)])
            else:
                ctx.step("charge", charge, compensate=refund)
        getattr(app, call)("mail", 2, dedupe_key="shipped")

    handle = app.invoke(workflow)
    drain(app)
    app.cancel(handle)
    drain(app)

    assert (len(tries), len(refunded), payloads(app)) == (2, last_try == "succeeds", [1])
    with engine.connect() as conn:
        assert conn.scalars(sa.select(Event.id)).all() == []


@pytest.mark.filterwarnings("ignore:.* is blocked")
def test_a_call_that_reported_a_mistake_does_not_block_the_mended_code(app):
    is_mended = []

    @app.task
    def workflow(ctx):
        ctx.step("charge", int)
        try:
            app.invoke("mail", 2 if is_mended else object())
        except Exception:
            app.invoke("mail", 1)
            raise

    handle = app.invoke(workflow)
    drain(app)
    is_mended.append(True)
    drain(app)

    assert (handle.result(0), payloads(app)) == (None, [1, 2])


def test_a_task_with_no_steps_loses_no_call_to_a_pause(app):
    unsent = [1, 2, 3, 4]

    @app.task
    def sweep(ctx):
        while unsent:
            app.invoke("mail", 0)
            if unsent.pop() == 3:
                Context().run(app.pause, handle)
                eventually(ctx.checkpoint)

    handle = app.invoke(sweep)
    drain(app)
    assert unsent == [1, 2]
    app.resume(handle)
    drain(app)

    assert payloads(app) == [0] * 4


def test_a_last_try_leads_on_to_the_next_step_in_doubt_and_no_further(app):
    keys, cards = ["second"], Cards(app)

    @app.task(retry=Retry(delay="1h"), strict_replay=False)
    def workflow(ctx):
        for key in keys:
            ctx.step(key, cards.charge, key, compensate=cards.refund)
        app.invoke("mail", 1, dedupe_key="shipped")

    handle = app.invoke(workflow)
    drain(app)
    keys.insert(0, "first")  # as by a deploy
    app.retry(handle)
    drain(app)
    app.cancel(handle)
    drain(app)

    assert (sorted(cards.refunded), payloads(app)) == (["first", "second"], [])
