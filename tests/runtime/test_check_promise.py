"""`app.check()` reads all that a deploy can break, beyond the open executions' own histories."""

from contextlib import ExitStack, closing
from dataclasses import dataclass

import pytest
import sqlalchemy as sa

from durable import Durable, PermanentError
from durable.runtime.check import Check
from durable.services import scans
from durable.testing import drain

pytestmark = pytest.mark.both_drivers(slow=True)


@dataclass
class Quote:
    cents: int = 0


@dataclass
class TaxedQuote:
    cents: int
    tax: int


@pytest.fixture
def new_app(url):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(closing(Durable(url)))


def found(app, **options):
    return [(each.task, each.cause, each.count) for each in app.check(**options)]


def typed(app, name, payload=object, result=None, **options):
    def handler(ctx, given):
        if given == "wait":
            ctx.wait_for_event("go", "go")
        return {"cents": 1}

    handler.__annotations__ = {"given": payload} | ({"return": result} if result else {})
    return app.task(handler, name=name, **options)


def in_a_map(ctx):
    ctx.map("all", "quote", [1, "wait", 2])


def after_a_sleep(ctx):
    child = ctx.invoke("one", "quote", 1)
    ctx.sleep("nap", "1h")
    ctx.wait_for_result("its result", child)


@pytest.mark.parametrize("parent", [in_a_map, after_a_sleep])
def test_a_result_that_is_yet_to_be_read(new_app, parent, monkeypatch):
    monkeypatch.setattr(scans, "PAGE_BYTES", 1)

    def release(result):
        app = new_app()
        typed(app, "quote", result=result)
        app.task(parent, name="parent")
        return app

    old, new = release(Quote), release(TaxedQuote)
    handles = old.invoke_many("parent", [None] * 2)
    drain(old)

    assert (found(old), found(new)) == ([], [("parent", "unreadable result", 2)])
    assert new.check()[0].example in {each.id for each in handles}


def test_a_result_that_only_a_waiter_still_holds(new_app):
    def release(result):
        app = new_app()
        typed(app, "quote", result=result, remove_on_complete="0s")
        app.task(lambda ctx, ids: ctx.wait_for_all("both", ids), name="waiter")
        return app

    old = release(Quote)
    quotes = old.invoke_many("quote", [1, "wait"], delay="1s")
    old.invoke("waiter", [str(each.id) for each in quotes])
    drain(old, skip_ahead="2s")

    assert len(old.list_executions(task="quote")) == 1
    assert found(release(TaxedQuote)) == [("waiter", "unreadable result", 1)]


def test_a_maps_unstarted_children_schedules_and_compensations(new_app):
    def parent(ctx):
        ctx.step("charge", lambda: {"cents": 1}, compensate="price")
        ctx.map("all", "price", [{"cents": n} for n in range(4)], concurrency=1, delay="1h")

    def release(payload):
        app = new_app()
        app.task(parent)
        if payload:
            typed(app, "price", payload)
        return app

    old = release(Quote)
    old.invoke("parent")
    for name in ("nightly", "weekly"):
        old.schedule(name, "price", Quote(), cron="@yearly")
    drain(old)

    assert found(old) == []
    assert found(release(TaxedQuote)) == [
        ("parent", "broken compensation", 1),
        ("price", "unreadable", 1),
        ("price", "unreadable in a map", 3),
        ("price", "unreadable in a schedule", 2),
    ]
    assert str(release(TaxedQuote).check()[-1]).startswith('2 of "price": in schedule "nightly", ')
    assert found(release(None)) == [
        ("parent", "undeclared compensation", 1),
        ("price", "undeclared task", 1),
        ("price", "undeclared task in a map", 3),
        ("price", "undeclared task in a schedule", 2),
    ]
    assert found(release(None), removed="price") == []
    assert {task for task, *_ in found(release(None), task="parent")} == {"parent"}


def test_an_entity_that_is_no_longer_declared(new_app):
    def release(*entities):
        app = new_app()
        for name in entities:
            app.entity(name, Quote).task(lambda ctx: setattr(ctx.state, "cents", 5), name="fill")
        return app

    old = release("cart", "wallet")
    for name, id_ in (("cart", "a"), ("wallet", "a"), ("wallet", "b")):
        old.invoke(f"{name}.fill", entity_id=id_)
    drain(old)
    new = release("cart", "purse")

    assert found(new) == [("wallet", "undeclared entity", 2)]
    assert found(new, task="cart.fill") == []
    old.invoke("wallet.fill", entity_id="a")
    assert (len(found(new)), found(new, removed=["wallet"])) == (2, [])


def test_a_queue_that_nobody_would_serve(new_app, engine, start_worker):
    old, new = new_app(), new_app()
    typed(old, "send", queue="mail")
    typed(new, "send", queue="email")
    start_worker(old)
    for queue in (None, "mail", "bulk"):
        old.invoke("send", queue=queue, delay="1d")

    assert found(new) == [("send", "unserved queue", 2)]
    assert found(new, queues=["email", "mail", "bulk"]) == []
    assert found(new, queues=["mail", "bulk"]) == [("send", "unserved queue", 1)]
    start_worker(old, queues="bulk")
    [problem] = new.check()
    assert 'its queue "mail"' in problem.reason
    with engine.begin() as conn:  # as 0.2.0 stored them
        conn.execute(sa.text("UPDATE durable.executions SET queue_given = NULL"))
    assert (found(new), found(new, queues="email")) == ([], [("send", "unserved queue", 1)])


def test_a_schedules_own_queue_must_be_served(app):
    typed(app, "send")
    app.schedule("nightly", "send", 1, cron="@daily", queue="night")

    assert found(app) == [("send", "unserved queue in a schedule", 1)]
    assert found(app, queues="night") == []


def test_workers_that_were_given_their_queues_keep_them(new_app, start_worker):
    old, new = new_app(), new_app()
    for app, queue in ((old, "mail"), (new, "email")):
        typed(app, "send", queue=queue)
        typed(app, "render", queue="gpu")  # whose workers start only when there is work
    start_worker(old, queues="mail")
    for task, queue in (("send", None), ("send", "mail"), ("render", None)):
        old.invoke(task, queue=queue, delay="1d")

    [problem] = new.check()
    assert (problem.count, 'its queue "email"' in problem.reason) == (1, True)
    assert (found(old), found(new, queues=["mail", "email", "gpu"])) == ([], [])
    start_worker(old, queues="email")
    assert found(new) == []


def test_a_guard_is_needed_by_what_may_be_retried(new_app):
    def before(ctx, refund=None):
        ctx.step("charge", int, compensate=refund)
        raise PermanentError

    def after(ctx, refund=None):
        if ctx.patched("fraud check"):
            ctx.step("screen", int)
        ctx.step("charge", int, compensate=refund)

    def release(handler):
        app = new_app()
        app.task(handler, name="order")
        typed(app, "refund")
        return app

    def guard():
        check = Check(new, [], None)
        assert check.run() == []
        [it] = check.guards()
        return it.needed_by, it.retryable, it.removable

    old, new = release(before), release(after)
    failed, _refunded = old.invoke_many("order", [None, "refund"])
    drain(old)
    assert guard() == (1, 1, False)

    new.retry(failed)
    assert guard() == (1, 0, False)
    drain(new)
    assert guard() == (0, 0, True)
