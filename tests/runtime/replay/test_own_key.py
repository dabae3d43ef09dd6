"""An execution that invokes its next turn with the dedupe key which it holds itself."""

from dataclasses import dataclass

import pytest

from durable import PermanentError


@dataclass
class Plan:
    period: int = 0


@pytest.fixture
def months(drain, clock):
    def months(count):
        for _ in range(count):
            drain()
            clock.advance("30d")

    return months


def billing(app, charged, through_the_app, is_entity, **options):
    def renew(ctx, period):
        if is_entity:
            period, ctx.state.period = ctx.state.period, ctx.state.period + 1
        ctx.step("charge", charged.append, period)
        if through_the_app:
            app.invoke(task, period + 1, **call, **options)
        else:
            ctx.invoke("next", task, period + 1, **call, **options)
        ctx.step("receipt", int)

    task = (app.entity("plan", Plan) if is_entity else app).task(renew)
    call = {"dedupe_key": "renew"} | ({"entity_id": "a"} if is_entity else {})
    return app.invoke(task, 0, **call)


@pytest.mark.parametrize("is_entity", [False, True])
@pytest.mark.parametrize("through_the_app", [False, True])
def test_with_supersede_it_passes_the_key_on(app, months, through_the_app, is_entity):
    billing(app, charged := [], through_the_app, is_entity, delay="30d", supersede=True)
    months(4)

    assert charged == [0, 1, 2, 3]
    assert [each.status for each in app.list_executions()] == ["pending", *["completed"] * 4]


@pytest.mark.parametrize("is_entity", [False, True])
@pytest.mark.parametrize("through_the_app", [False, True])
def test_without_it_is_blocked_and_told_how(app, months, through_the_app, is_entity):
    handle = billing(app, charged := [], through_the_app, is_entity, delay="30d")
    months(2)

    assert charged == [0]
    assert "add supersede=True" in app.get_execution(handle).blocked_reason


@pytest.mark.parametrize("in_a_transaction", [False, True])
def test_a_turn_that_fails_after_passing_its_key_on_can_be_retried(app, months, in_a_transaction):
    charged, options = [], {"dedupe_key": "renew", "supersede": True, "delay": "30d"}

    @app.task
    def renew(ctx, period):
        if in_a_transaction:
            ctx.transaction("next", lambda _: app.invoke(renew, period + 1, **options).id)
        else:
            ctx.invoke("next", renew, period + 1, **options)
        if (period, ctx.run_number) == (0, 1):
            raise PermanentError
        ctx.step("charge", charged.append, period)

    handle = app.invoke(renew, 0, dedupe_key="renew")
    months(2)
    app.retry(handle)
    months(1)
    assert sorted(charged) == [0, 1, 2]


@pytest.mark.parametrize("supersede", [False, True])
def test_a_linked_child_acts_for_its_parent(app, months, supersede):
    charged = []

    @app.task
    def bill(ctx, period):
        ctx.step("charge", charged.append, period)
        ctx.invoke("next", renew, period + 1, dedupe_key="k", delay="30d", supersede=supersede)

    @app.task
    def renew(ctx, period):
        ctx.invoke_and_wait("bill", bill, period)

    handle = app.invoke(renew, 0, dedupe_key="k")
    months(3)
    assert charged == ([0, 1, 2] if supersede else [0])
    assert ("completed" if supersede else "add supersede=True") in app.explain(handle)


def test_each_member_of_a_batch_passes_its_own_key_on(app, drain):
    @app.batch_task(size=3)
    def renew(ctx, customers):
        for each in customers:
            app.invoke(renew, each, dedupe_key=each, delay="30d", supersede=True)

    handles = [app.invoke(renew, each, dedupe_key=each) for each in "abc"]
    drain()
    assert [app.get_execution(each).status for each in handles] == ["completed"] * 3


def test_it_may_wait_for_its_next_turn(app, drain):
    @app.task
    def page(ctx, number):
        if number == 2:
            return "the last"
        following = ctx.invoke("next", page, number + 1, dedupe_key="k", supersede=True)
        return ctx.wait_for_result("rest", following)

    handle = app.invoke(page, 0, dedupe_key="k")
    drain()
    assert handle.result(0) == "the last"


def test_a_crawler_that_finds_its_own_page_is_given_itself(app, drain):
    @app.task
    def crawl(ctx, page):
        return ctx.invoke("link", crawl, page, dedupe_key=page).created

    handle = app.invoke(crawl, "/", dedupe_key="/")
    drain()
    assert handle.result(0) is False
