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


def test_a_turn_that_fails_after_passing_its_key_on_can_be_retried(app, drain):
    @app.task
    def renew(ctx):
        ctx.invoke("next", renew, dedupe_key="renew", supersede=True, delay="30d")
        if ctx.run_number == 1:
            raise PermanentError

    handle = app.invoke(renew, dedupe_key="renew")
    drain()
    app.retry(handle)
    drain()
    assert [each.status for each in app.list_executions()] == ["pending", "completed"]


def test_a_crawler_that_finds_its_own_page_is_given_itself(app, drain):
    @app.task
    def crawl(ctx, page):
        return ctx.invoke("link", crawl, page, dedupe_key=page).created

    handle = app.invoke(crawl, "/", dedupe_key="/")
    drain()
    assert handle.result(0) is False
