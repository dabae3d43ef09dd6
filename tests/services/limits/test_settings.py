"""Changing a limit while the app runs."""

from collections import Counter
from contextlib import closing

import pytest

from durable import Durable, InvalidValue, Invocation, LimitNotFound, services
from durable.runtime.worker.maintenance import figures
from durable.testing import drain as skip
from durable.testing import reset
from tests.support.barriers import eventually


def count(app, status, **filters):
    return len(app.list_executions(status=status, limit=1000, **filters))


def test_a_task_with_no_limit_is_paused_at_once_and_for_every_release(app, url, start_worker):
    job = app.task(lambda ctx: "done", name="job")
    free = app.task(lambda ctx: "done", name="free")
    worker = start_worker()
    app.set_limit(job, concurrency=0)
    held = app.invoke(job)
    assert app.invoke(free).result("10s") == "done"
    worker.drain()
    assert "its task is paused by a setting" in app.explain(held)
    stats = app.queue_stats()["default"]
    assert (stats.limited, stats.startable) == (1, 0)
    with closing(Durable(url)) as deployed:
        deployed.task(lambda ctx: "done", name="job", concurrency=5)
        skip(deployed, skip_ahead=True)
    assert app.get_execution(held).runs == 0

    assert [app.reset_limit(job), app.reset_limit(job)] == [True, False]
    assert held.result("10s") == "done"


def test_figures_that_are_left_out_stay_as_the_code_has_them(app, start_worker, gate):
    job = app.task(lambda ctx: gate.pass_through(), name="job", concurrency=1, rate_limit=(3, "1h"))
    app.set_limit(job, rate=(1, "1d"))
    app.set_limit("job", concurrency=8)
    app.invoke_many(job, [None] * 5)
    worker = start_worker(concurrency=8)
    gate.await_arrival(3)
    gate.open()
    worker.drain()
    assert count(app, "completed") == 3


def test_a_group_has_figures_of_its_own(app, start_worker, gate):
    job = app.task(lambda ctx: gate.pass_through(), name="job", group_concurrency=1)
    app.set_limit(job, group="paid", concurrency=3)
    app.set_limit(job, group="metered", concurrency=9, rate=(2, "1h"))
    app.set_limit(job, group="banned", concurrency=0)
    handles = {
        group: app.invoke_many(job, [None] * 30, group=group)
        for group in ("banned", "paid", "metered", "plain")
    }
    start_worker(concurrency=12)

    def running():
        return Counter(each.group for each in app.list_executions(status="running"))

    gate.await_arrival(6)
    assert running() == {"paid": 3, "metered": 2, "plain": 1}
    assert 'group "banned" is paused' in app.explain(handles["banned"][0])
    assert 'group "metered" is at its rate limit of 2' in app.explain(handles["metered"][-1])
    app.set_limit(job, group_concurrency=2)
    eventually(lambda: running() == {"paid": 3, "metered": 2, "plain": 2})
    gate.open()


def test_work_is_found_behind_many_paused_groups(app):
    job = app.task(lambda ctx: None, name="job")
    for n in range(20):
        app.set_limit(job, group=f"paused {n}", concurrency=0)
    app.invoke_many(job, [Invocation(None, group=f"paused {n % 20}") for n in range(100)])
    app.invoke_many(job, [Invocation(None, group=group) for group in ("unpaused", None)])
    skip(app, concurrency=1)
    assert count(app, "completed") == 2


def test_a_batch_task_counts_its_members(app):
    sizes = []
    send = app.batch_task(size=4, wait=0, name="send")(lambda ctx, items: sizes.append(len(items)))
    app.set_limit(send, concurrency=3, rate=(5, "1h"))
    app.invoke_many(send, range(8))
    skip(app)
    assert (sizes[0], sum(sizes)) == (3, 5)  # room comes back member by member


def test_a_key_follows_its_limit_unless_it_has_a_setting(app, start_worker):
    crm, ran = app.limit("crm", rate=(1, "1h")), Counter()
    job = app.task(lambda ctx, key: ctx.step("s", ran.update, key, limit=crm.per(key)), name="job")
    *_, last = app.invoke_many(job, ["a", "b"] * 6)
    worker = start_worker()
    worker.drain()
    for change, expected in [
        (lambda: app.set_limit(crm.per("a"), rate=(4, "1h")), {"a": 4, "b": 1}),
        (lambda: app.set_limit(crm, rate=(2, "1h")), {"a": 4, "b": 2}),
        (lambda: app.set_limit("crm", rate=(9, "1h"), concurrency=0), {"a": 4, "b": 2}),
    ]:
        change()
        worker.drain()
        assert ran == expected
    assert 'limit "crm" of "b", which is paused by a setting' in app.explain(last)
    app.set_limit(crm, rate=(9, "1h"))
    eventually(lambda: ran == {"a": 4, "b": 6})
    app.reset_limit(crm.per("a"))
    eventually(lambda: ran == {"a": 6, "b": 6})


def test_a_drain_applies_a_change_however_long_until_the_workers_next_look(
    app, start_worker, monkeypatch
):
    monkeypatch.setattr(figures, "_LEAST_PAUSE", 3600)
    crm = app.limit("crm", rate=(1, "1h"))
    app.invoke_many(app.task(lambda ctx: ctx.step("s", int, limit=crm), name="job"), [None] * 3)
    worker = start_worker()
    worker.drain()
    app.set_limit(crm, rate=(3, "1h"))
    worker.drain()

    assert count(app, "completed") == 3


def test_a_setting_belongs_to_its_transaction_and_holds_up_no_worker(app, engine):
    crm = app.limit("crm", rate=(1, "1h"))
    job = app.task(lambda ctx: ctx.step("s", int, limit=crm), name="job")
    app.invoke_many(job, [None] * 3)
    with engine.connect() as conn:
        services.set_limit(conn, crm, rate=(9, "1h"))
        services.set_limit(conn, job, concurrency=0)
        skip(app)
        assert (count(app, "completed"), count(app, "waiting")) == (1, 2)
        assert services.reset_limit(conn, "job")
        conn.commit()
    skip(app)
    assert count(app, "completed") == 3


def test_a_handler_sets_a_limit_once_however_often_it_replays(app):
    crm = app.limit("crm", concurrency=1)

    @app.task
    def throttle(ctx):
        app.set_limit(crm.per("a"), rate=(1, "1s"))
        ctx.sleep("nap", "1h")

    handle = app.invoke(throttle)
    skip(app)
    assert app.reset_limit(crm.per("a"))
    skip(app, skip_ahead=True)
    assert (app.get_execution(handle).status, app.reset_limit(crm.per("a"))) == ("completed", False)


def test_the_harness_skips_to_the_end_of_a_rate_and_not_of_a_pause(app):
    crm = app.limit("crm", concurrency=1)
    metered = app.task(lambda ctx: None, name="metered", rate_limit=(2, "1h"))
    paused = app.task(lambda ctx: ctx.step("s", int, limit=crm), name="paused")
    app.set_limit(crm, concurrency=0)
    app.invoke_many(metered, [None] * 5)
    app.invoke(paused)
    skip(app, skip_ahead=True)
    assert (count(app, "completed"), count(app, "waiting")) == (5, 1)

    reset(app)
    handles = [app.invoke(each) for each in (paused, metered, metered)]
    skip(app)
    assert [each.result(0) for each in handles] == [0, None, None]


def test_a_setting_that_would_do_nothing_is_refused(app):
    crm, job = app.limit("crm", concurrency=1), app.task(lambda ctx: None, name="job")
    app.limit("both", concurrency=1), app.task(lambda ctx: None, name="both")
    with pytest.raises(LimitNotFound, match='nearest known name is "job"'):
        app.set_limit("jobs", concurrency=1)
    for limit, options, fix in [
        (job, {}, "needs a concurrency or a rate"),
        (job, {"concurrency": -1}, "whole number from 0"),
        (job, {"group": "a", "group_concurrency": 1}, "only a whole task"),
        (crm, {"group_concurrency": 1}, "only a whole task"),
        (crm, {"group": "a", "concurrency": 1}, r"\.per\(key\)"),
        ("both", {"concurrency": 1}, "both a task and a shared limit"),
        (job.handler, {"concurrency": 1}, "is not a task"),
    ]:
        with pytest.raises(InvalidValue, match=fix):
            app.set_limit(limit, **options)


@pytest.mark.parametrize(
    "pause",
    [{"concurrency": 0}, {"group_concurrency": 0}, {"group": "acme", "concurrency": 0}],
    ids=str,
)
def test_paused_work_keeps_nobody_from_a_shared_limit(app, pause):
    crm = app.limit("crm", concurrency=2)
    paused = app.task(lambda ctx: ctx.step("s", int, limit=crm), name="paused")
    other = app.task(lambda ctx: ctx.step("s", int, limit=crm), name="other")
    app.set_limit(crm, concurrency=0)
    for task in (paused, other):
        app.invoke_many(task, [None] * 5, group="acme")
        skip(app)
    app.set_limit(paused, **pause)
    app.reset_limit(crm)
    skip(app)
    assert [count(app, "completed", task=name) for name in ("paused", "other")] == [0, 5]

    app.reset_limit(paused, group=pause.get("group"))
    skip(app)
    assert count(app, "completed") == 10


def test_a_paused_group_does_not_hurry_the_batches_of_others(app, clock, drain):
    sizes = []
    send = app.batch_task(size=4, wait="1h", name="send")(lambda ctx, its: sizes.append(len(its)))
    app.set_limit(send, group="paused", concurrency=0)
    app.invoke_many(send, range(4), group="paused")
    clock.advance("2h")
    for members, expected in ((3, []), (1, [4]), (2, [4])):
        app.invoke_many(send, range(members), group="other")
        drain()
        assert sizes == expected
    clock.advance("1h")
    drain()
    assert sizes == [4, 2]


@pytest.mark.parametrize(
    "setting", [{"group": "metered", "rate": (1, "1d")}, {"rate": (7, "1d")}], ids=str
)
def test_an_execution_resumes_behind_others_that_a_rate_holds(app, clock, drain, setting):
    job = app.task(lambda ctx: ctx.sleep("nap", "1h"), name="job")
    app.set_limit(job, **setting)
    app.invoke_many(job, [Invocation(None, group=f"paused {n}") for n in range(6)])
    drain()
    sleeper, *_ = app.invoke_many(job, [None] * 10, group="metered")
    drain(concurrency=1)
    for n in range(6):
        app.set_limit(job, group=f"paused {n}", concurrency=0)
    clock.advance("2h")
    drain(concurrency=1)
    assert app.get_execution(sleeper).status == "completed"
    assert count(app, "completed") == 1
