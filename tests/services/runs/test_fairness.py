"""At one priority, workers take turns between groups."""

import random
from collections import Counter

import pytest
import sqlalchemy as sa

from durable import Invocation
from durable.models import Execution
from durable.runtime.worker.workload import Workload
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
@pytest.mark.parametrize("groups", ["ab", "ba"])  # either may be first in the rotation
def test_a_small_tenant_passes_the_children_of_a_big_one(app, drain, monkeypatch, limits, groups):
    monkeypatch.setattr(Workload, "starts_soon", lambda self: 0)  # so nothing is claimed ahead
    order = []
    work = app.task(lambda ctx, tenant: order.append(tenant), name="work", **limits)
    fan = app.task(
        lambda ctx: ctx.invoke_many("all", work, ["big"] * 200) and None, name="fan", queue="fan"
    )
    app.invoke(fan, group=groups[0])
    drain(queues=["fan"])
    app.invoke(work, "small", group=groups[1])
    drain(concurrency=1)
    assert (len(order), order.index("small") < 2) == (201, True)
    assert {
        each.group for each in app.list_executions(task=work, after=app.list_executions()[0])
    } == {None}


@pytest.mark.parametrize("seed", [1, 2])
def test_no_group_is_served_twice_before_every_other_has_been(app, engine, claimed, seed):
    groups, rounds, sizes = [str(n) for n in range(120)], 4, random.Random(seed)
    calls = [Invocation(group, group=group) for _ in range(rounds) for group in groups]
    app.invoke_many("a", calls, queue="q")
    with engine.begin() as conn:
        for group, key in (("0", -(2**63)), ("1", 2**63 - 1), ("2", 2**63 - 2)):
            conn.execute(sa.update(Execution).filter_by(group=group).values(turn_key=key))

    served = Counter()
    while batch := claimed(sizes.randint(1, 50)):
        served.update(batch)
        assert max(served.values()) - min(served[group] for group in groups) <= 1

    assert served == dict.fromkeys(groups, rounds)
