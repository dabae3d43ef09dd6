"""Limits that steps share."""

import itertools
import threading
from contextlib import closing
from datetime import timedelta

import pytest
import sqlalchemy as sa

from durable import Call, ConfigurationError, Retry
from durable.models import LimitRecord, Permit
from durable.services.permits.grant import GiveBack
from durable.testing import drain as skip
from tests.support.barriers import eventually
from tests.support.by_hand import HandWorker

pytestmark = pytest.mark.both_drivers(slow=True)


def test_waiting_steps_hold_no_thread_and_keep_their_turn(app, gate, start_worker, engine):
    crm, order = app.limit("crm", concurrency=1), []

    def call(n):
        order.append(n)
        gate.pass_through()

    one = app.task(lambda ctx, n: ctx.step("call", call, n, limit=crm), name="one")
    other = app.task(
        lambda ctx, n: ctx.transaction("call", lambda _: call(n), limit=crm), name="other"
    )
    start_worker(concurrency=2)
    handles = [app.invoke(one, 0)]
    gate.await_arrival()
    for n in range(1, 6):
        handles.append(app.invoke([one, other][n % 2], n, priority=n))
        eventually(lambda: app.get_execution(handles[-1]).status == "waiting")
    assert app.explain(handles[3]) == (
        '"other" is waiting at step "call" for limit "crm", which is at its concurrency of 1, '
        "with 2 steps ahead of it."
    )
    stats = app.queue_stats()["default"]
    assert (stats.limited, stats.startable) == (5, 0)
    app.cancel(handles.pop(1))
    assert app.explain(handles[2]).endswith("with 1 step ahead of it.")
    gate.open()
    for handle in handles:
        handle.result("30s")
    assert order == [0, 2, 3, 4, 5]
    with engine.connect() as conn:
        assert [conn.scalars(sa.select(it.id)).all() for it in (Permit, LimitRecord)] == [[], []]


def test_a_rate_counts_every_try_of_each_key_and_outlives_its_executions(app, clock):
    api, starts = app.limit("api", rate=(2, "1h")), {"a": [], 7: []}

    @app.task(retry=Retry(delay=0), remove_on_complete=0)
    def job(ctx, tenant):
        def call():
            starts[tenant].append(clock.now())
            if ctx.attempt == 1:
                raise ConnectionError

        ctx.step("call", call, limit=api.per(tenant))

    *_, last = app.invoke_many(job, [7, "a", "a", "a"])
    skip(app, concurrency=1)
    assert [len(each) for each in starts.values()] == [2, 2]
    assert 'limit "api" of "a", which is at its rate of 2 starts in 1h until' in app.explain(last)
    skip(app, skip_ahead=True)
    assert app.list_executions() == []
    gaps = [later - earlier for earlier, later in zip(starts["a"], starts["a"][2:], strict=False)]
    assert len(gaps) == 4
    assert all(timedelta(minutes=59) < gap < timedelta(minutes=61) for gap in gaps)


def test_branches_and_workers_share_a_limit(app, start_worker):
    crm, running, peaks, lock = app.limit("crm", concurrency=3), [], [], threading.Lock()

    def call(n):
        with lock:
            running.append(n)
            peaks.append(len(running))
        threading.Event().wait(0.003)
        running.remove(n)
        return n

    job = app.task(
        lambda ctx: ctx.parallel("p", [Call(call, n, limit=crm) for n in range(5)]), name="job"
    )
    handles = app.invoke_many(job, [None] * 8)
    start_worker(), start_worker()
    assert [handle.result("30s") for handle in handles] == [list(range(5))] * 8
    assert (len(peaks), max(peaks) <= 3) == (40, True)


def test_a_lost_workers_permit_comes_back(app):
    crm, held = app.limit("crm", concurrency=1), []

    @app.task
    def job(ctx, is_holder):
        def call():
            if is_holder and not held:
                held.append(app.invoke(job, False))
                worker.run(held[0].id)
                assert app.get_execution(held[0]).status == "waiting"
                worker.lose(ctx)

        ctx.step("call", call, limit=crm)

    with closing(worker := HandWorker(app)):
        commit = worker._writer.commit
        worker._writer.commit = lambda it: (
            isinstance(it, GiveBack) or commit(it)
        )  # as a dead process would not
        worker.run((holder := app.invoke(job, True)).id)
    skip(app, skip_ahead=True)
    assert [app.get_execution(each).status for each in (holder, *held)] == ["completed"] * 2


def test_a_paused_queue_keeps_nobody_from_a_limit(app, clock, drain):
    api = app.limit("api", rate=(1, "1h"))
    job = app.task(lambda ctx: ctx.step("call", str, limit=api), name="job")
    handles = []
    for queue in ("default", "paused", "default"):
        handles.append(app.invoke(job, queue=queue))
        drain(queues=["default", "paused"])
    app.pause_queue("paused")
    clock.advance("1h")
    skip(app)
    assert [app.get_execution(each).status for each in handles] == [
        "completed",
        "pending",
        "completed",
    ]


def test_stats_tell_what_more_workers_could_start(app, drain):
    capped = app.task(lambda ctx: None, name="capped", concurrency=3)
    grouped = app.task(lambda ctx: None, name="grouped", group_concurrency=1)
    free = app.task(lambda ctx: None, name="free")
    drain()
    for task, group in ((capped, None), (grouped, "a"), (grouped, "b"), (free, None)):
        app.invoke_many(task, [None] * 5, group=group)
    stats = app.queue_stats()["default"]
    assert (stats.ready, stats.startable, stats.limited) == (20, 10, 10)
    app.pause_queue("default")
    assert app.queue_stats()["default"].startable == 0


def test_a_limit_must_limit_something_and_mean_one_thing(app):
    assert app.limit("crm", concurrency=1) == app.limit("crm", concurrency=1)
    for options, fix in [
        ({}, "limits nothing"),
        ({"concurrency": 2}, "already another"),
        ({"rate": 4}, "a count and a period"),
    ]:
        with pytest.raises(ConfigurationError, match=fix):
            app.limit("crm", **options)


@pytest.fixture
def line(app, clock):
    """Executions that wait for a rate of one an hour, and a worker that does only as it is told."""
    api = app.limit("api", rate=(1, "1h"))
    job = app.task(lambda ctx: ctx.step("call", str, limit=api), name="job")

    def line(*queues):
        handles = [app.invoke(job, queue=queue) for queue in ("default", *queues)]
        for handle in handles:
            worker.run(handle.id)
        clock.advance("1h")
        return worker, handles[1:]

    with closing(worker := HandWorker(app)):
        yield line


def test_the_line_is_not_forgotten_behind_many_that_step_aside(app, line):
    worker, [*_, last] = line(*["paused"] * 40, "default")
    app.pause_queue("paused")
    worker.do_chores()
    assert app.get_execution(last).status == "pending"


def test_a_callers_open_transaction_holds_up_no_limit(app, line, engine, threads):
    worker, [dropped, *cancelled, last] = line("dropped", *["default"] * 4)
    app.cancel(dropped)
    with engine.begin() as conn:
        app.drop_queue("dropped", session=conn)  # which removes its ticket
        for each in cancelled:
            app.cancel(each, session=conn)
        threads.submit(worker.do_chores).result(5)
        assert app.get_execution(last).status == "pending"


@pytest.mark.parametrize("is_a_branch", [False, True])
def test_a_last_try_waits_for_its_permit_however_long_and_on_no_thread(
    app, clock, drain, is_a_branch
):
    api, undone = app.limit("api", rate=(1, "1h")), []
    options = {"limit": api, "compensate": app.task(lambda _, n: undone.append(n), name="undo")}

    @app.task
    def job(ctx):
        def charge():
            if ctx.run_number == 1:
                worker.lose(ctx)
            return 7

        if is_a_branch:
            ctx.parallel("p", [Call(charge, **options), Call(str, limit=api)], concurrency=1)
        else:
            ctx.step("charge", charge, **options)

    with closing(worker := HandWorker(app)):
        worker.run((handle := app.invoke(job)).id)
        app.cancel(handle)
        worker.run(handle.id)
    assert app.get_execution(handle).status == "pending"
    clock.advance("1h")
    drain()
    assert (app.get_execution(handle).status, undone) == ("cancelled", [7])


def test_a_branch_takes_up_its_offer_while_others_run(app, engine, drain):
    crm, arrivals = app.limit("crm", concurrency=2), itertools.count()
    has_begun = [threading.Event() for _ in range(4)]

    def has_a_line():
        with engine.connect() as conn:
            return conn.scalar(sa.select(sa.func.count(Permit.id))) == 4

    def call():
        has_begun[n := next(arrivals)].set()
        if n == 1:
            return eventually(has_a_line)
        return has_begun[max(n + 1, 2) if n < 3 else n].wait(5)  # sooner than an offer lapses

    handle = app.invoke(
        app.task(lambda ctx: ctx.parallel("p", [Call(call, limit=crm)] * 4), name="job")
    )
    drain()
    assert handle.result(0) == [True] * 4
