"""What a handler shows after a failure is not mistaken for a replay of what it showed before."""

import pytest
import sqlalchemy as sa

from durable import PermanentError, Retry

pytestmark = pytest.mark.both_drivers(slow=True)


@pytest.mark.parametrize("notifies", [False, True])
@pytest.mark.parametrize("where", ["child", "step", "body", "body, twice"])
def test_a_retry_that_goes_another_way_shows_that(app, drain, where, notifies):
    down = [True]

    def work(*_):
        if down:
            raise PermanentError("the supplier is down")

    child = app.task(lambda ctx: work(), name="child")

    @app.task
    def parent(ctx):
        ctx.publish("begun")
        ctx.step("first", int)
        ctx.publish("working")
        try:
            if where == "child":
                ctx.invoke_and_wait("work", child)
            elif where == "step":
                ctx.step("work", work)
            else:
                work()
        except Exception:
            ctx.set_progress("failed")
            ctx.publish("failed")
            ctx.publish("sorry")
            if notifies:
                ctx.step("notify", int)
            raise
        ctx.set_progress("done")
        ctx.publish("done")

    handle = app.invoke(parent)
    drain()
    if where == "body, twice":
        app.retry(handle)
        drain()
    down.clear()
    app.retry(handle)
    drain()

    shown = [item.value for item in app.stream(handle)]
    assert shown == ["begun", "working", "failed", "sorry", "done"]
    assert app.get_execution(handle).progress == "done"


def test_so_does_another_attempt(app, drain):
    @app.task(retry=Retry(delay=0))
    def fetch(ctx):
        ctx.publish("fetching")
        if ctx.attempt < 3:
            ctx.publish("failed")
            raise ConnectionError
        ctx.publish("done")

    handle = app.invoke(fetch)
    drain()
    assert [item.value for item in app.stream(handle)] == ["fetching", "failed", "done"]


def test_a_value_that_varies_is_still_not_published_by_a_replay(app, drain, clock):
    @app.task
    def job(ctx):
        ctx.publish(ctx.run_number)
        ctx.step("flaky", lambda: 1 / (ctx.attempt - 1))
        ctx.publish(ctx.run_number)
        ctx.sleep("nap", "1h")

    handle = app.invoke(job)
    for _ in range(2):
        drain()
        clock.advance("1h")
    app.cancel(handle)
    app.retry(handle)
    drain()
    assert [item.value for item in app.stream(handle)] == [1, 2]


@pytest.mark.parametrize("is_branch", [False, True])
@pytest.mark.parametrize("way", ["resumes", "greets and resumes", "starts again"])
def test_a_step_that_resumes_keeps_the_items_behind_its_progress(app, drain, way, is_branch):
    broken = {2, 4}

    @app.task(retry=Retry(delay=0))
    def export(ctx):
        def pages():
            if way == "greets and resumes":
                ctx.publish("hello")
            for page in range(0 if way == "starts again" else ctx.progress or 0, 6):
                ctx.publish(page)
                if page in broken:
                    broken.remove(page)
                    raise ConnectionError
                ctx.set_progress(page + 1)

        ctx.parallel("all", [pages]) if is_branch else ctx.step("pages", pages)

    handle = app.invoke(export)
    drain()
    assert [item.value for item in app.stream(handle) if item.value != "hello"] == [*range(6)]


def test_progress_from_a_hook_after_a_transactions_commit_is_stored(app, drain):
    @app.task
    def job(ctx):
        def work(session):
            sa.event.listen(session, "after_commit", lambda _: ctx.set_progress("done"))

        ctx.transaction("work", work)

    handle = app.invoke(job)
    drain()

    assert app.get_execution(handle).progress == "done"
