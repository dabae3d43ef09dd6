"""At one priority, workers take turns between groups."""

import random
from collections import Counter

import pytest
import sqlalchemy as sa

from durable import Invocation
from durable.models import Execution
from durable.runtime.worker.workload import Workload
from durable.services.runs.admission import Limiter
from durable.services.runs.claim import claim
from durable.services.runs.fairness import Cursors
from durable.services.workers.register import register_tasks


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
@pytest.mark.slow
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


@pytest.mark.parametrize("groups", ["xy", "yx"])
def test_a_groups_older_work_of_another_task_holds_up_no_rotation(app, claimed, groups):
    big, small = groups
    app.invoke_many("b", ["big"] * 100, queue="q", group=big)
    app.invoke_many("a", ["big"] * 100, queue="q", group=big)
    app.invoke("a", "small", queue="q", group=small)

    assert "small" in claimed(1, 40)


@pytest.fixture
def admitted(app, puppeteer, engine):
    """As `claimed`, for tasks whose limits are far off. Each claim is of `size` executions."""
    for name in "ab":
        app.task(lambda ctx, _: None, name=name, queue="q", concurrency=1000)
    with engine.begin() as conn:
        register_tasks(conn, [], app.tasks)
    limiter = Limiter(["q"], {name: task.limits for name, task in app.tasks.items()})

    def admitted(times, size=1):
        for token in range(times):
            with engine.begin() as conn:
                admission = limiter.admit(conn, size)
                claims = claim(conn, puppeteer.claimant, token, [], size, list(admission.singles))
                limiter.record_starts(conn, admission, claims)
            yield from (each.payload.strip('"') for each in claims)

    return admitted


@pytest.mark.parametrize("groups", ["xy", "yx"])
@pytest.mark.parametrize("backlogs", ["b", "ba"])
def test_groups_are_served_in_rotation_across_limited_tasks(app, admitted, groups, backlogs):
    big, small = groups
    for task in backlogs:
        app.invoke_many(task, ["big"] * 100, group=big)
    app.invoke("a", "small", group=small)

    assert "small" in admitted(40)


@pytest.mark.parametrize("groups", ["xyz", "xzy", "yxz", "yzx", "zxy", "zyx"])
def test_a_group_with_no_room_does_not_stop_the_rotation(app, admitted, groups):
    big, small, paused = groups
    app.set_limit(app.tasks["a"], group=paused, concurrency=0)
    for payload, group in (("big", big), ("small", small), ("paused", paused)):
        app.invoke_many("a", [payload] * 20, group=group)

    served = Counter(admitted(12))
    assert (served.total(), served["paused"]) == (12, 0)
    assert min(served["big"], served["small"]) >= 4


@pytest.mark.parametrize("groups", ["xy", "yx"])
@pytest.mark.parametrize("meanwhile", ["served in another task", "without room"])
def test_a_group_keeps_its_turn_while_its_tasks_rate_is_spent(
    app, admitted, clock, groups, meanwhile
):
    big, small = groups
    app.set_limit(app.tasks["a"], rate=(1, "1h"))
    app.invoke_many("a", ["big"] * 10, group=big)
    assert list(admitted(1)) == ["big"]
    app.invoke("a", "small", group=small)

    if meanwhile == "served in another task":
        app.invoke("b", "other", group=small)
        assert list(admitted(1)) == ["other"]
    else:
        app.set_limit(app.tasks["a"], group=small, concurrency=0)
        assert list(admitted(1)) == []
        app.reset_limit(app.tasks["a"], group=small)
    clock.advance("2h")

    assert list(admitted(1)) == ["small"]


@pytest.mark.parametrize("groups", ["xy", "yx"])
def test_a_group_keeps_its_turn_while_urgent_work_takes_its_tasks_room(
    app, admitted, clock, groups
):
    big, small = groups
    app.set_limit(app.tasks["a"], rate=(1, "1h"))
    app.invoke_many("a", ["big"] * 10, group=big)
    assert list(admitted(1)) == ["big"]
    app.invoke("a", "small", group=small)

    app.invoke("a", "urgent", priority=1)
    app.invoke("b", "other", group=small)
    clock.advance("2h")
    assert list(admitted(1, size=2)) == ["urgent", "other"]
    clock.advance("2h")

    assert list(admitted(1)) == ["small"]


def test_one_groups_work_is_admitted_oldest_first_across_tasks(app, admitted):
    for n, task in enumerate("abbabaab"):
        app.invoke(task, str(n), group="x")

    assert "".join(admitted(8)) == "01234567"


@pytest.mark.parametrize("big_group", [None, "x"])
@pytest.mark.parametrize("big_limits", [{}, {"concurrency": 1000}])
def test_a_small_tenants_limited_task_passes_any_backlog(
    app, drain, monkeypatch, big_group, big_limits
):
    monkeypatch.setattr(Workload, "starts_soon", lambda self: 0)
    order = []
    big = app.task(lambda ctx: order.append("big"), name="big", **big_limits)
    small = app.task(lambda ctx: order.append("small"), name="small", concurrency=1000)
    app.invoke_many(big, [None] * 50, group=big_group)
    app.invoke(small, group="y")
    drain(concurrency=1)

    assert order.index("small") < 40


def test_a_groups_batch_is_not_passed_for_ever_by_later_work(app, drain, monkeypatch):
    monkeypatch.setattr(Workload, "starts_soon", lambda self: 0)
    order = []

    @app.batch_task(size=2, wait="1h")
    def gather(ctx, members):
        order.append("batch")

    app.invoke_many(gather, [1, 2], group="y")
    later = app.task(lambda ctx: order.append("later"), name="later", concurrency=1000)
    app.invoke_many(later, [None] * 50, group="x")
    drain(concurrency=1)

    assert order.index("batch") < 40


@pytest.mark.parametrize("groups", ["xy", "yx"])
def test_a_groups_older_unlimited_work_holds_up_no_limited_task(app, drain, monkeypatch, groups):
    monkeypatch.setattr(Workload, "starts_soon", lambda self: 0)
    order = []
    free = app.task(lambda ctx, who: order.append(who), name="free")
    capped = app.task(lambda ctx, who: order.append(who), name="capped", concurrency=1000)
    app.invoke_many(free, ["big"] * 80, group=groups[0])
    app.invoke(capped, "big", group=groups[0])
    app.invoke(capped, "small", group=groups[1])
    drain(concurrency=1)

    assert order.index("small") < 70
