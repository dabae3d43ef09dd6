"""Branches that a loop has made must not all get its variable's last value."""

# ruff: noqa: B023

from functools import partial

import pytest

from durable import Call


def charge(who, cents=900):
    return who


def made_elsewhere():
    return [Call(lambda cents: charge(who, cents), 900) for who in "abc"]


def with_one_function(ctx):
    def pay():
        return charge(who)

    calls = []
    for who in "abc":  # noqa: B007
        calls.append(Call(pay))
    return ctx.parallel("all", calls)


def with_a_default_for_another(ctx):
    calls = {}
    for cents, who in enumerate("abc"):
        calls[cents] = lambda cents=cents: charge(who, cents)
    return ctx.parallel("all", calls)


def inside_a_loop_of_its_own(ctx):
    paid = []
    for who in "abc":
        paid += ctx.parallel(who, [lambda n=n: charge(who, n) for n in range(2)])[:1]
    return paid


def from_a_factory(ctx):
    def paying(who):
        return lambda cents=900: charge(who, cents)

    return ctx.parallel("all", [paying(who) for who in "abc"])


def with_a_count(ctx):
    count = 0

    def pay(who):
        nonlocal count
        count += 1
        return charge(who)

    calls = [Call(pay, who) for who in "abc"]
    ctx.step("first", pay, "z")
    return ctx.parallel("all", calls)


def branches(make):
    return lambda ctx: ctx.parallel("all", make(ctx))


MISTAKES = [
    branches(lambda ctx: [Call(lambda cents: charge(who, cents), 900) for who in "abc"]),
    branches(lambda ctx: (Call(lambda cents: charge(who, cents), 900) for who in "abc")),
    branches(lambda ctx: [Call(lambda: charge(who)) for who in "abc" if who == "a"]),
    branches(lambda ctx: [Call(lambda get: charge(get()), lambda: who) for who in "abc"]),
    branches(lambda ctx: made_elsewhere()),
    lambda ctx: ctx.parallel("all", [partial(lambda n: charge(who, n), 900) for who in "abc"]),
    lambda ctx: ctx.parallel("all", [lambda n=n: charge(who, n) for n, who in enumerate("abc")]),
    lambda ctx: ctx.parallel("all", list(map(Call, [lambda: charge(who) for who in "abc"]))),
    with_one_function,
    with_a_default_for_another,
]
SOUND = [
    lambda ctx: ctx.parallel("all", [Call(charge, who) for who in "abc"]),
    lambda ctx: ctx.parallel("all", [Call(lambda it: ctx.task and it, who) for who in "abc"]),
    lambda ctx: ctx.parallel("all", [lambda who=who: ctx.task and who for who in "abc"]),
    lambda ctx: ctx.parallel("all", [partial(charge, who) for who in "abc"]),
    inside_a_loop_of_its_own,
    from_a_factory,
    with_a_count,
]


@pytest.fixture
def run_each(app, drain):
    def run_each(handlers):
        task = app.task(lambda ctx, nth: handlers[nth](ctx), name="job")
        handles = app.invoke_many(task, range(len(handlers)))
        drain()
        return [app.get_execution(each) for each in handles]

    return run_each


def test_those_that_share_its_variable_are_refused_before_any_runs(run_each):
    for nth, execution in enumerate(run_each(MISTAKES)):
        assert 'share its variable "who"' in (execution.error or ""), nth
        assert execution.steps == []


def test_those_that_have_their_own_value_run(run_each):
    assert [each.result for each in run_each(SOUND)] == [["a", "b", "c"]] * len(SOUND)
