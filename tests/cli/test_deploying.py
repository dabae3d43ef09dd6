"""`durable check`, and finding and retrying what is blocked."""

import pytest

from durable import Worker

SOURCE = """
    from durable import Durable
    app = Durable()

    @app.task
    def order(ctx):
        print("the body prints")
        if ctx.patched("gift wrap"):
            ctx.step("wrap", int)
        ctx.step("{key}", int)
        ctx.sleep("nap", "1h")
"""


@pytest.fixture
def asleep(app, drain):
    app.task(lambda ctx: [ctx.step("charge", int), ctx.sleep("nap", "1h")], name="order")
    handles = app.invoke_many("order", [None] * 2)
    drain()
    return handles


def test_check_is_a_gate(cli, project, asleep):
    project("good", SOURCE.format(key="charge"))
    project("bad", SOURCE.format(key="pay"))

    assert cli("check", "good:app").stdout.splitlines() == [
        'ctx.patched("gift wrap") in "order" is still needed by 2 executions.',
        "Checked 2 open executions: no problems.",
    ]
    assert f'Divergence: 2 of "order", such as {asleep[0]}' in cli("check", "bad", code=1).stdout
    report = cli.json("check", "bad:app", "--task", "order", "--sample", 1, code=1)
    assert (report["checked"], report["problems"][0]["cause"]) == (1, "divergence")
    assert "name the app" in cli("check", code=2).output


def test_check_is_told_what_is_meant_and_counts_what_may_be_retried(cli, app, project, asleep):
    project("good", SOURCE.format(key="charge"))
    app.cancel(asleep[0])
    app.invoke("order", queue="bulk")
    app.invoke("retired")

    assert "2 problems" in cli("check", "good", code=1).stdout
    told = cli("check", "good", "--queue", "default,bulk", "--removed", "retired").stdout
    assert "needed by 2 executions, counting 1 that may be retried." in told


def test_what_is_blocked_is_listed_counted_and_retried_in_bulk(cli, app, clock, asleep):
    del app.tasks["order"]
    app.task(lambda ctx: ctx.step("pay", int), name="order")
    app.invoke("order", delay="1d")
    clock.advance("1h")
    Worker(app).drain()

    assert cli("list", "--blocked").stdout.count("blocked") == 2
    assert [(queue["blocked"], queue["delayed"]) for queue in cli.json("queues")] == [(2, 1)]
    assert len(cli.json("retry", "--blocked", "--yes")["retried"]) == 2
    Worker(app).drain()
    assert [handle.result(0) for handle in asleep] == [0, 0]
