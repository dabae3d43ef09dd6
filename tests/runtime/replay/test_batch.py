"""Batch tasks: one call for many executions, which settle one by one."""

import pytest

from durable import PermanentError, Worker

pytestmark = pytest.mark.both_drivers(slow=True)


def test_a_batch_starts_when_it_is_full_or_has_waited(app, start_worker, clock, threads):
    sizes = []

    @app.batch_task(size=10, wait="1h")
    def double(ctx, numbers: list[int]) -> list[int]:
        sizes.append(len(numbers))
        return [2 * n for n in numbers]

    handles = app.invoke_many(double, map(str, range(34)))
    workers = [start_worker() for _ in range(3)]
    list(threads.map(Worker.drain, workers))
    assert sizes == [10, 10, 10]
    clock.advance("1h")

    assert [handle.result("30s") for handle in handles] == list(range(0, 68, 2))
    assert sizes == [10, 10, 10, 4]


def test_members_complete_retry_fail_and_cancel_one_by_one(app, drain, clock):
    batches = []

    @app.batch_task(size=4, wait=0)
    def send(ctx, names):
        batches.append(names)
        if len(batches) > 1:
            return ["second try"]
        app.cancel(ctx.execution_ids[3])
        return ["sent", ConnectionError(), PermanentError("bounced"), "sent"]

    handles = app.invoke_many(send, ["fine", "flaky", "bad", "unwanted"])
    drain()
    clock.advance("1h")
    drain()

    assert batches == [["fine", "flaky", "bad", "unwanted"], ["flaky"]]
    assert [(e.status, e.result) for e in map(app.get_execution, handles)] == [
        ("completed", "sent"),
        ("completed", "second try"),
        ("failed", None),
        ("cancelled", None),
    ]


def test_a_batch_sleeps_without_taking_newcomers_past_the_sleep(app, drain, clock):
    sent = []

    @app.batch_task(size=10, wait=0)
    def send(ctx, names):
        ctx.sleep("nap", "2 days")
        sent.extend(names)

    app.invoke_many(send, ["a", "b"])
    drain()
    clock.advance("2d")
    app.invoke(send, "newcomer")
    drain()
    assert sent == ["a", "b"]
    clock.advance("2d")
    drain()

    assert sent == ["a", "b", "newcomer"]


def test_an_error_or_a_wrong_answer_reaches_every_member(app, drain):
    handlers = {
        "raises": lambda ctx, payloads: 1 / 0,
        "miscounts": lambda ctx, payloads: [1],
        "steps": lambda ctx, payloads: ctx.step("a", int),
    }
    for name, handler in handlers.items():
        app.invoke_many(app.batch_task(name=name, size=2)(handler), [1, 2])
    drain()

    for name, status, message in [
        ("raises", "pending", "ZeroDivisionError"),
        ("miscounts", "failed", "each of its 2 payloads"),
        ("steps", "failed", "only sleep"),
    ]:
        members = app.list_executions(task=name)
        assert [(e.status, message in e.error) for e in members] == [(status, True)] * 2
