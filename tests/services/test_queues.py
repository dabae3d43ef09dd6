"""Listing, measuring and dropping."""

from datetime import timedelta

import pytest

from durable import InvalidValue, Invocation, QueueNotEmpty


@pytest.fixture
def sleeper(app):
    return app.task(lambda ctx: ctx.sleep("nap", "1d"), name="sleeper")


def test_each_filter_narrows_the_list(app, drain, clock, sleeper):
    @app.task(queue="parents")
    def parent(ctx):
        ctx.invoke("child", sleeper, meta={"part": 1})

    first = app.invoke(parent, meta={"order": 7}, dedupe_key="k")
    between = clock.now()
    drain()
    [child] = app.list_executions(parent=first)

    for filters, expected in [
        ({}, [child, first]),
        ({"status": " Waiting "}, [child]),
        ({"status": ["completed", "canceled"]}, [first]),
        ({"task": parent}, [first]),
        ({"queue": "default"}, [child]),
        ({"dedupe_key": "k"}, [first]),
        ({"meta": {"order": 7}}, [child, first]),
        ({"meta": {"order": 7, "part": 1}}, [child]),
        ({"since": between}, [child]),
        ({"until": between}, [first]),
    ]:
        assert [e.id for e in app.list_executions(**filters)] == [e.id for e in expected]
    with pytest.raises(InvalidValue, match="pending, running"):
        app.list_executions(status="stuck")


def test_pages_neither_skip_nor_repeat_while_more_arrive(app):
    handles = app.invoke_many("anything", range(25))
    seen, page = [], app.list_executions(limit=10)
    while page:
        seen += [execution.id for execution in page]
        app.invoke("anything")
        page = app.list_executions(limit=10, after=page[-1])

    assert seen == [handle.id for handle in reversed(handles)]


def test_queue_stats_count_each_kind_of_open_execution(app, drain, clock, puppeteer, sleeper):
    app.invoke_many(sleeper, [None, None, Invocation(None, delay="1d")])
    drain()
    app.invoke_many(sleeper, [None] * 3)
    app.invoke("unregistered")
    puppeteer.running()
    app.pause_queue("empty")
    clock.advance("1h")

    stats = app.queue_stats()
    assert {
        name: (s.paused, s.ready, s.delayed, s.running, s.waiting) for name, s in stats.items()
    } == {
        None: (False, 1, 0, 0, 0),
        "default": (False, 3, 1, 0, 2),
        "empty": (True, 0, 0, 0, 0),
        "stage": (False, 1, 0, 0, 0),  # its claim is no live worker's, so it is due a takeover
    }
    assert stats["default"].oldest_wait // timedelta(hours=1) == 1
    assert stats["empty"].oldest_wait is None


def test_a_queue_with_open_executions_is_dropped_only_by_force(app, drain, sleeper):
    @app.task(queue="doomed")
    def parent(ctx):
        ctx.invoke_and_wait("child", sleeper)

    app.invoke(parent)
    drain()
    app.invoke_many(parent, [None] * 1100)

    with pytest.raises(QueueNotEmpty, match="1101 open executions"):
        app.drop_queue("doomed")
    assert app.drop_queue("doomed", force=True) == 1101
    [child] = app.list_executions()
    assert (child.status, child.error) == ("cancelled", 'Cancelled: queue "doomed" was dropped')
    assert (app.drop_queue("default"), app.queue_stats()) == (1, {})


def test_a_running_execution_of_a_dropped_queue_stops_and_then_goes(app, start_worker, gate):
    app.invoke(app.task(lambda ctx: gate.pass_through(), name="running"))
    worker = start_worker()
    gate.await_arrival()
    app.drop_queue("default", force=True)
    gate.open()
    worker.drain()

    assert app.list_executions() == []
