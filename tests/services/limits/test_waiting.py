"""Work that a limit or an entity's line has held back goes on as soon as there is room for it."""

import threading
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime

import pytest

from durable import Call, Durable, Invocation
from durable.services.limits.figures import declare_limits
from durable.testing import drain as skip
from tests.support.barriers import eventually
from tests.support.by_hand import HandWorker


def statuses(app, handles):
    return [app.get_execution(each).status for each in handles]


@pytest.fixture
def backlog(app):
    """Call it to queue two minutes of other work, for a worker of four threads."""
    other = app.task(lambda ctx: threading.Event().wait(0.05), name="other")
    return lambda: app.invoke_many(other, [None] * 10_000)


@pytest.mark.parametrize("figures", [{"concurrency": 2}, {"rate": (4, "200ms")}], ids=str)
@pytest.mark.parametrize("is_a_branch", [False, True])
def test_a_step_that_waited_keeps_its_place_in_a_busy_queue(
    app, start_worker, backlog, figures, is_a_branch
):
    crm = app.limit("crm", **figures)

    @app.task
    def job(ctx):
        if is_a_branch:
            ctx.parallel("p", [Call(threading.Event().wait, 0.01, limit=crm)] * 2)
        else:
            ctx.step("call", threading.Event().wait, 0.01, limit=crm)

    handles = app.invoke_many(job, [None] * 12)
    backlog()
    start_worker(concurrency=4)
    assert [each.result("20s") for each in handles] == [None] * 12


def test_calls_to_an_entity_keep_their_places_in_a_busy_queue(app, start_worker, backlog):
    @dataclass
    class Count:
        calls: int = 0

    @app.entity("counter", state=Count).task
    def add(ctx):
        ctx.state.calls += 1
        return ctx.state.calls

    handles = [app.invoke(add, entity_id="a") for _ in range(10)]
    backlog()
    start_worker(concurrency=4)
    assert [each.result("20s") for each in handles] == list(range(1, 11))


@pytest.mark.slow
def test_a_limit_is_used_while_a_burst_is_still_being_suspended(app, start_worker):
    crm = app.limit("crm", concurrency=2)
    job = app.task(
        lambda ctx: ctx.step("call", threading.Event().wait, 0.01, limit=crm), name="job"
    )
    *_, last = app.invoke_many(job, [None] * 20_000)
    start_worker(concurrency=8)
    eventually(lambda: len(app.list_executions(status="completed", limit=30)) == 30)
    assert app.get_execution(last).runs == 0


def test_a_step_whose_offer_has_lapsed_takes_room_that_is_still_unused(app, clock):
    api = app.limit("api", rate=(1, "1h"))
    job = app.task(lambda ctx: ctx.step("call", str, limit=api), name="job")
    handles = app.invoke_many(job, [None] * 3)
    with closing(worker := HandWorker(app)):
        for handle in handles:
            worker.run(handle.id)
        for pause in ("1h", "11s"):  # every worker is busy meanwhile
            clock.advance(pause)
            worker.do_chores()
        for handle in handles[1:]:
            worker.run(handle.id)
    assert statuses(app, handles) == ["completed", "completed", "waiting"]


def test_a_last_try_that_is_offered_a_permit_passes_the_work_that_came_later(app, clock, drain):
    api, order = app.limit("api", rate=(1, "1h")), []
    undo = app.task(lambda ctx, result: None, name="undo")
    other = app.task(lambda ctx: order.append("other"), name="other")

    @app.task
    def job(ctx):
        def charge():
            return worker.lose(ctx) if ctx.run_number == 1 else order.append("last try")

        ctx.step("charge", charge, limit=api, compensate=undo)

    with closing(worker := HandWorker(app)):
        worker.run((handle := app.invoke(job)).id)
        app.cancel(handle)
        app.invoke_many(other, [None] * 5)
        worker.run(handle.id)
        clock.advance("1h")
        worker.do_chores()
    drain(concurrency=1)
    assert order == ["last try", *["other"] * 5]


@pytest.mark.slow
def test_a_shared_limit_serves_groups_in_rotation(app):
    api, asked, order = app.limit("api", rate=(2, "1m")), {}, []

    @app.task
    def job(ctx, name):
        asked.setdefault(name)
        ctx.step("call", order.append, name, limit=api)

    app.invoke_many(job, [f"big {n:02}" for n in range(30)], group="big")
    skip(app, concurrency=1)
    *_, last = app.invoke_many(
        job, [Invocation(f"{group} {n}", group=group) for group in (None, "small") for n in (0, 1)]
    )
    skip(app, concurrency=1)
    promised = app.explain(last)
    skip(app, skip_ahead=True, concurrency=1)

    groups = [name.split()[0] for name in order]
    assert sorted(groups[2:8]) == ["None", "None", "big", "big", "small", "small"]
    assert any(f"with {ahead} steps ahead of it" in promised for ahead in (3, 4, 5))
    for group in set(groups):
        of_group = [name for name in order if name.startswith(group)]
        in_line = [name for name in asked if name.startswith(group)]
        # The two that get their permits together run in the order of the queue.
        assert all(abs(in_line.index(name) - place) <= 1 for place, name in enumerate(of_group))
    assert len(order) == 34


def test_the_rotation_goes_on_from_where_it_was_when_there_is_room_for_one(app):
    api, order = app.limit("api", rate=(1, "1m")), []
    job = app.task(lambda ctx, name: ctx.step("call", order.append, name, limit=api), name="job")
    app.invoke(job, "first")
    skip(app)
    app.invoke_many(job, [Invocation(group, group=group) for group in "abcd" * 3])
    skip(app, skip_ahead=True)
    assert sorted(order[1:5]) == list("abcd")
    assert order[1:] == order[1:5] * 3


def test_a_claim_that_is_handed_back_spends_no_rate(app, start_worker):
    limited = app.task(lambda ctx: None, name="limited", rate_limit=(6, "1h"))
    slow = app.task(lambda ctx: threading.Event().wait(0.2), name="slow")
    quick = app.task(lambda ctx: None, name="quick")
    handles = []
    for _ in range(6):
        app.invoke_many(quick, [None] * 30)  # so that the worker claims ahead
        app.invoke_many(slow, [None] * 2)
        handles.append(app.invoke(limited))
    extra = app.invoke(limited)
    start_worker(concurrency=2).drain()
    assert statuses(app, [*handles, extra]) == ["completed"] * 6 + ["pending"]


def release(url, ran, **figures):
    app = Durable(url)
    api = app.limit("api", **figures) if figures else None
    app.task(lambda ctx: ctx.step("call", ran.append, 1, limit=api and api.per("a")), name="job")
    return closing(app)


@pytest.mark.parametrize(
    ("figures", "expected"),
    [
        ({"rate": (100, "1h")}, 6),
        ({"rate": (3, "1h")}, 3),
        ({"rate": (1, "1h")}, 1),
        ({"rate": (1, "10m")}, 2),
        ({"concurrency": 1}, 6),
        ({}, 6),
    ],
    ids=str,
)
def test_a_deploy_reaches_the_steps_that_are_waiting(url, clock, figures, expected):
    with release(url, ran := [], rate=(1, "1h")) as old, release(url, ran, **figures) as new:
        old.invoke_many("job", [None] * 6)
        skip(old)
        clock.advance("11m")
        skip(new)
        assert len(ran) == expected


def test_the_newest_workers_figures_stand_while_older_workers_run(url, start_worker):
    with release(url, ran := [], rate=(1, "1h")) as old, release(url, ran, rate=(3, "1h")) as new:
        workers = [start_worker(old)]
        old.invoke_many("job", [None] * 6)
        workers[0].drain()
        workers.append(start_worker(new))
        for worker in reversed(workers):
            worker.drain()
        assert len(ran) == 3
        assert len(old.list_executions(status="waiting")) == 3
        for worker in workers:
            worker.stop()


def test_another_apps_worker_does_not_take_a_limit_for_removed(url, app):
    with release(url, [], rate=(1, "1h")) as other:
        other.invoke_many("job", [None] * 3)
        skip(other)
    app.task(lambda ctx: None, name="unrelated")
    skip(app)
    assert len(app.list_executions(status="waiting")) == 2


def test_nobody_waits_for_a_worker_that_froze_while_declaring_a_limit(app, engine, threads):
    crm = app.limit("crm", concurrency=2)
    job = app.task(lambda ctx: ctx.step("s", int, limit=crm), name="job")
    with engine.connect() as frozen:
        declare_limits(frozen, [crm], "gone", datetime.now(UTC))
        handle = app.invoke(job)
        threads.submit(skip, app).result(10)
        assert handle.result(0) == 0


def test_a_lowered_limit_outlasts_the_worker_that_declared_it(url, start_worker):
    with release(url, ran := [], rate=(5, "1h")) as old, release(url, ran, rate=(2, "1h")) as new:
        workers = []
        for each, queue in ((old, "default"), (new, "other"), (new, "other")):
            workers.append(start_worker(each, queues=[queue]))
            workers[-1].drain()
        workers.pop().stop()
        old.invoke_many("job", [None] * 6)
        workers[0].drain()
        assert len(ran) == 2

        workers.pop().stop()  # a rollback
        workers[0].drain()
        assert len(ran) == 5
        workers[0].stop()


def test_a_step_may_name_another_apps_limit(app, url):
    with closing(Durable(url)) as other:
        api = other.limit("api", rate=(2, "1h"))
    job = app.task(lambda ctx: ctx.step("s", int, limit=api.per("a")), name="job")
    handles = app.invoke_many(job, [None] * 4)
    skip(app)
    runs = [app.get_execution(each).runs for each in handles]
    skip(app)

    assert sorted(statuses(app, handles)) == ["completed"] * 2 + ["waiting"] * 2
    assert max(runs) <= 3
