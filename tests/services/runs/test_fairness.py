"""At one priority, workers take turns between groups."""

import pytest

from durable.services.runs.claim import claim
from durable.services.runs.fairness import Cursors


@pytest.fixture
def claimed(puppeteer, engine):
    """The payloads of the next claims, of this size each."""
    cursors, claimant = Cursors(), puppeteer.claimant._replace(queues=["q", "r"])

    def claimed(size, times=1):
        with engine.begin() as conn:
            batches = [
                claim(conn, claimant, n, ["a", "b"], size, cursors=cursors) for n in range(times)
            ]
        return [each.payload.strip('"') for batch in batches for each in batch]

    return claimed


def test_groups_take_turns_and_each_keeps_its_order(app, claimed):
    for group, count in (("big", 30), ("mid", 4), ("small", 1)):
        app.invoke_many("a", [f"{group} {n}" for n in range(count)], queue="q", group=group)
    order = claimed(1, 3) + claimed(4)
    assert sorted(order[:3]) == ["big 0", "mid 0", "small 0"]
    assert sorted(order[3:]) == ["big 1", "big 2", "mid 1", "mid 2"]
    assert len(claimed(100)) == 28


def test_every_group_is_reached_whatever_its_task_queue_or_neighbours(app, claimed):
    app.invoke_many("a", ["none"] * 50, queue="q")
    for group in range(12):
        app.invoke_many("a", [f"a{group}"] * 20, queue="q", group=str(group))
    app.invoke_many("b", ["other task"] * 50, queue="q", group="z")
    app.invoke_many("a", ["other queue"] * 100, queue="r", group="y")
    app.invoke("a", "urgent", queue="q", group="0", priority=1)
    order = claimed(6, 25)
    assert order[0] == "urgent"
    assert set(order) == {
        "urgent",
        "none",
        "other task",
        "other queue",
        *(f"a{n}" for n in range(12)),
    }
    assert 70 <= order.count("other queue") <= 80


@pytest.mark.parametrize("limits", [{}, {"concurrency": 1}])
@pytest.mark.slow
def test_a_small_tenant_passes_the_children_of_a_big_one(app, drain, limits):
    order = []
    work = app.task(lambda ctx, tenant: order.append(tenant), name="work", **limits)
    fan = app.task(
        lambda ctx: ctx.invoke_many("all", work, ["big"] * 200) and None, name="fan", queue="fan"
    )
    app.invoke(fan, group="big")
    drain(queues=["fan"])
    app.invoke(work, "small", group="small")
    drain(concurrency=1)
    assert (len(order), order.index("small") < 2) == (201, True)
    assert {
        each.group for each in app.list_executions(task=work, after=app.list_executions()[0])
    } == {None}
