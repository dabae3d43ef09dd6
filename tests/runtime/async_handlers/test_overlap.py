"""Steps that overlap: their order on a replay, their attempts, and how the run is given up."""

import asyncio
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

import anyio
import pytest

from durable import (
    Call,
    ExecutionFailed,
    PermanentError,
    Retry,
    RetryAfter,
    StepFailed,
    Worker,
    testing,
)
from durable.runtime.replay import sequencer
from tests.runtime.async_handlers.support import Latches, decline, echo, passes, statuses
from tests.support.barriers import PATIENCE, eventually
from tests.support.cards import Cards


def test_steps_run_at_once_and_a_replay_hands_them_out_in_the_order_that_they_ended(app):
    latches, seen, called = Latches(), [], []

    async def ask(name):
        called.append(name)
        return await latches.wait(name, name)

    @app.task
    async def bills(ctx):
        latches.open("c")
        seen.append(order := [])
        for paid in asyncio.as_completed([ctx.step(name, ask, name) for name in "abc"]):
            order.append(await paid)
            latches.open({"c": "a", "a": "b"}.get(order[-1]))
        await ctx.sleep("nap", "1h")

    app.invoke(bills)
    testing.drain(app, skip_ahead=True)

    assert (seen, sorted(called)) == ([["c", "a", "b"]] * 2, ["a", "b", "c"])


@pytest.mark.parametrize("depth", [1, 20])
def test_the_order_holds_however_deep_the_code_that_awaits_each_step(app, depth):
    latches, seen = Latches(), []

    @app.task
    async def workflow(ctx):
        async def nested(levels):
            inner = nested(levels - 1) if levels > 1 else ctx.step("deep", echo, 1)
            async with asyncio.TaskGroup() as group:
                group.create_task(asyncio.wait_for(asyncio.gather(inner), None))

        async def deep():
            await nested(depth)
            order.append("deep")
            latches.open("shallow")

        async def shallow():
            await ctx.step("shallow", latches.wait, "shallow")
            order.append("shallow")

        seen.append(order := [])
        await asyncio.gather(shallow(), deep())
        await ctx.sleep("nap", "1h")

    app.invoke(workflow)
    testing.drain(app, skip_ahead=True)

    assert seen == [["deep", "shallow"]] * 2


def test_a_task_that_spins_until_an_outcome_comes_does_not_hold_it_back(app, drain):
    @app.task
    async def workflow(ctx):
        step = asyncio.create_task(ctx.step("step", echo, 1))
        while not step.done():
            await passes(1)
        return step.result()

    handle = app.invoke(workflow)
    drain()

    assert handle.result(0) == 1


def test_an_outcome_waits_for_a_call_that_came_before_it_even_if_that_was_never_stored(app):
    latches, seen, is_first = Latches(), [], [True]

    async def second(ctx):
        latches.open("first")
        if is_first and is_first.pop():
            await latches.wait("handed out")
            ctx._run.guard.stop(gone=True)  # as if its worker had died

    @app.task
    async def workflow(ctx):
        async def late():
            await passes(1000)
            order.append("second is called")
            await ctx.step("second", second, ctx)

        async def early():
            await ctx.step("first", latches.wait, "first")
            order.append("first has ended")
            latches.open("handed out")

        seen.append(order := [])
        await asyncio.gather(early(), late())
        await ctx.sleep("nap", "1h")

    app.invoke(workflow)
    testing.drain(app, skip_ahead=True)

    assert len(seen) >= 2
    assert seen == [["second is called", "first has ended"]] * len(seen)


def test_anyio_starts_a_keyed_call_as_a_task(app, drain):
    @app.task
    async def workflow(ctx):
        async with anyio.create_task_group() as group:
            group.start_soon(ctx.step, "a", echo, 1)
            group.start_soon(ctx.step, "b", echo, 2)

    handle = app.invoke(workflow)
    drain()

    assert statuses(app, handle) == {"a": "completed", "b": "completed"}


def test_every_kind_of_call_that_does_not_wait_may_overlap(app, engine):
    child = app.task(lambda: "child", name="child")
    seen = []

    @app.task
    async def workflow(ctx):
        calls = {
            "step": ctx.step("step", echo, 1),
            "plain": ctx.step("plain", lambda: 2),
            "transaction": ctx.transaction("transaction", lambda session: 3),
            "parallel": ctx.parallel("parallel", [Call(echo, 4), lambda: 5]),
            "invoke": ctx.invoke("invoke", child),
            "keyed": ctx.invoke("keyed", child, dedupe_key="once"),
            "emit": ctx.emit("emit", "done"),
            "now": ctx.now("now"),
            "patched": ctx.patched("new way"),
            "on the app": app.ainvoke(child),
        }

        async def note(name):
            order.append((name, await calls[name]))

        order = []
        await asyncio.gather(*map(note, calls))
        seen.append(order)
        await ctx.sleep("nap", "1h")

    handle = app.invoke(workflow)
    testing.drain(app, skip_ahead=True)

    assert app.get_execution(handle).status == "completed"
    assert seen[0] == seen[1]
    assert dict(seen[0])["parallel"] == [4, 5]
    assert len(app.list_executions(task="child")) == 3


def test_each_keeps_its_own_attempts_and_the_run_leaves_when_none_is_running(app, drain, caplog):
    tries = []

    @app.task(retry=Retry(delays=["1m", "1m", "1m"]))
    async def workflow(ctx):
        async def flaky(name, needs):
            tries.append((name, ctx.attempt))
            if ctx.attempt < needs:
                raise ConnectionError
            return name

        return await asyncio.gather(
            *(ctx.step(name, flaky, name, needs) for needs, name in enumerate("abc", 1)),
            return_exceptions=True,
        )

    handle = app.invoke(workflow)
    drain()
    assert statuses(app, handle) == {"a": "completed", "b": "started", "c": "started"}
    assert app.get_execution(handle).status == "pending"
    testing.drain(app, skip_ahead=True)

    assert handle.result(0) == ["a", "b", "c"]
    logged = [record.getMessage() for record in caplog.records if record.exc_info]
    assert [sum(f"step {name!r}" in line for line in logged) for name in "abc"] == [0, 1, 2]
    assert sorted(tries) == [("a", 1), ("b", 1), ("b", 2), ("c", 1), ("c", 2), ("c", 3)]


def test_one_is_tried_again_while_another_runs(app, drain):
    latches = Latches()

    @app.task(retry=Retry(delay="1ms"))
    async def workflow(ctx):
        async def flaky():
            if ctx.attempt < 3:
                raise ConnectionError
            latches.open("done")

        await asyncio.gather(ctx.step("slow", latches.wait, "done"), ctx.step("flaky", flaky))

    handle = app.invoke(workflow)
    drain()

    assert (app.get_execution(handle).status, app.get_execution(handle).runs) == ("completed", 1)


@pytest.mark.parametrize("is_grouped", [False, True])
def test_a_step_that_has_begun_is_stored_and_undone_when_its_sibling_fails(app, drain, is_grouped):
    latches, refunded = Latches(), []
    refund = app.task(lambda charge: refunded.append(charge), name="refund")

    async def charge():
        latches.open("begun")
        return await latches.wait("failed", "charge 7")

    async def fail():
        await latches.wait("begun")
        await decline()

    @app.task
    async def workflow(ctx):
        calls = ctx.step("charge", charge, compensate=refund), ctx.step("reserve", fail)
        try:
            if is_grouped:
                async with asyncio.TaskGroup() as group:
                    [group.create_task(each) for each in calls]
            else:
                await asyncio.gather(*calls)
        finally:
            latches.open("failed")

    handle = app.invoke(workflow)
    drain()

    with pytest.raises(ExecutionFailed, match="declined") as raised:
        handle.result(0)
    assert isinstance(raised.value.cause, PermanentError)
    assert (refunded, app.get_execution(handle).step_key) == (["charge 7"], "reserve")


def test_a_handler_goes_on_after_a_task_group_has_failed_and_cut_off_steps_stay_off(app):
    limit, called = app.limit("paused", concurrency=1), []
    app.set_limit(limit, concurrency=0)

    @app.task
    async def workflow(ctx):
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(ctx.step("held", called.append, "held", limit=limit))
                group.create_task(ctx.step("fails", decline))
        except* PermanentError:
            pass
        for nth in range(20):
            await ctx.sleep(f"nap {nth}", 0)
        await ctx.sleep("nap", "1h")
        return await ctx.step("other way", echo, "paid")

    handle = app.invoke(workflow)
    testing.drain(app)
    app.reset_limit(limit)
    testing.drain(app, skip_ahead=True)

    assert (handle.result(0), called) == ("paid", [])


def test_a_retry_tries_every_failure_that_nothing_followed_and_keeps_the_order(app, drain):
    is_down, seen, latches = [True], [], Latches()

    async def call(name):
        await latches.wait(name)
        if is_down and name in "ad":
            raise PermanentError(name)
        return name

    @app.task
    async def workflow(ctx):
        async def note(name, following):
            try:
                order.append(await ctx.step(name, call, name))
            finally:
                latches.open(following)

        seen.append(order := [])
        latches.open("c")
        notes = map(note, "abcd", "dabz")
        for outcome in await asyncio.gather(*notes, return_exceptions=True):
            if outcome:
                raise outcome

    handle = app.invoke(workflow)
    drain()
    is_down.clear()
    app.retry(handle)
    drain()

    assert app.get_execution(handle).status == "completed"
    assert [order[:2] for order in seen] == [["c", "b"]] * 2


def test_a_retry_leaves_alone_a_failure_that_the_handler_has_made_up_for(app, drain):
    latches, cards = Latches(), []

    async def by_card():
        cards.append("tried")
        await decline()

    async def ship():
        await latches.wait("paid")
        if not latches.is_mended:
            await decline()

    @app.task
    async def workflow(ctx):
        async def pay():
            with suppress(PermanentError):
                return await ctx.step("card", by_card)
            await ctx.step("bank", echo, "paid")
            latches.open("paid")

        await asyncio.gather(ctx.step("ship", ship), pay())

    handle, latches.is_mended = app.invoke(workflow), False
    drain()
    latches.is_mended = True
    app.retry(handle)
    drain()

    assert (app.get_execution(handle).status, cards) == ("completed", ["tried"])


def test_a_cancel_gives_each_step_in_doubt_its_last_try_and_starts_no_other(app, drain):
    cards = Cards(app)

    @app.task(retry=Retry(delay="1h"))
    async def workflow(ctx):
        await asyncio.gather(
            ctx.step("harmless", cards.acharge, "harmless"),
            *(ctx.step(name, cards.acharge, name, compensate=cards.refund) for name in "ab"),
        )

    handle = app.invoke(workflow)
    drain()
    app.cancel(handle)
    drain()

    assert app.get_execution(handle).status == "cancelled"
    assert (sorted(cards.tries), sorted(cards.refunded)) == (
        ["a", "a", "b", "b", "harmless"],
        ["a", "b"],
    )


@pytest.mark.parametrize("kind", ["async", "plain", "limited", "branches"])
def test_steps_in_doubt_get_their_last_try_though_a_siblings_failure_cancels_them(app, kind):
    tries, refunded = [], []
    refund = app.task(lambda name: refunded.append(name), name="refund")
    options = {"compensate": refund}
    if kind == "limited":  # so that the last tries must wait
        options["limit"] = app.limit("cards", rate=(3, "70s"))

    def charge(name):
        tries.append(name)
        if tries.count(name) == 1:
            raise TimeoutError
        return name

    async def charge_async(name):
        return charge(name)

    async def decline_in_the_end():
        tries.append("check")
        raise PermanentError("no") if tries.count("check") > 1 else RetryAfter("1m")

    @app.task(retry=Retry(delay="1h"))
    async def workflow(ctx):
        async with asyncio.TaskGroup() as group:
            if kind == "branches":
                calls = [Call(charge_async, name, **options) for name in "abc"]
                group.create_task(ctx.parallel("charges", calls, concurrency=1))
            for name in "abc" if kind != "branches" else ():
                fn = charge if kind == "plain" else charge_async
                group.create_task(ctx.step(name, fn, name, **options))
            group.create_task(ctx.step("check", decline_in_the_end))

    handle = app.invoke(workflow)
    testing.drain(app, skip_ahead="30m", concurrency=1)

    assert app.get_execution(handle).status == "failed"
    assert (sorted(tries), sorted(refunded)) == ([*"aabbcc", "check", "check"], [*"abc"])


@pytest.mark.parametrize("names", ["ab", "ba"])
@pytest.mark.parametrize("join", ["gather", "task group"])
@pytest.mark.parametrize("when", ["at once", "in its own last try"])
def test_an_unstorable_result_leaves_a_step_beside_it_its_last_try(app, names, join, when):
    latches, tries, refunded, caught = Latches(), [], [], []
    doubted = "b" if when == "at once" else "ab"
    refund = app.task(lambda name: refunded.append(name), name="refund")

    async def charge(name):
        tries.append(name)
        latches.open(name)
        if name in doubted and tries.count(name) == 1:
            raise TimeoutError
        return await latches.wait("b", object()) if name == "a" else name

    async def pay(ctx, name):
        try:
            await ctx.step(name, charge, name, compensate=refund)
        except Exception:
            caught.append(name)

    @app.task(retry=Retry(delay="1h"))
    async def workflow(ctx):
        calls = [pay(ctx, name) for name in names]
        if join == "gather":
            return await asyncio.gather(*calls)
        async with asyncio.TaskGroup() as group:
            return [group.create_task(call) for call in calls]

    handle = app.invoke(workflow)
    testing.drain(app)
    app.cancel(handle)  # too late if it has failed
    testing.drain(app)

    assert (sorted(tries), refunded, caught) == (sorted("ab" + doubted), ["b"], [])
    [owed] = app.list_executions(owed=True)
    assert 'step "a" took effect' in owed.error


@pytest.mark.parametrize("kind", ["limited", "branches"])
@pytest.mark.parametrize("then", ["fails", "sleeps"])
def test_a_last_try_may_wait_for_what_the_handler_does_with_a_stored_outcome(app, kind, then):
    tries, refunded = [], []
    refund = app.task(lambda name: refunded.append(name), name="refund")
    options = {"compensate": refund, "timeout": f"{PATIENCE}s"}
    if kind == "limited":
        options["limit"] = app.limit("cards", concurrency=2)

    async def decline_in_the_end():
        tries.append("check")
        raise PermanentError("no") if tries.count("check") > 1 else RetryAfter("1m")

    @app.task(retry=Retry(delay="1h"))
    async def workflow(ctx):
        latches = Latches()

        async def charge(name):
            await latches.wait("logged in")
            tries.append(name)
            if tries.count(name) == 1:
                raise TimeoutError
            return name

        async def log_in():
            await ctx.step("log in", echo, 1)
            latches.open("logged in")

        try:
            async with asyncio.TaskGroup() as group:
                if kind == "branches":
                    calls = [Call(charge, name, **options) for name in "ab"]
                    group.create_task(ctx.parallel("charges", calls, concurrency=1))
                for name in "ab" if kind == "limited" else ():
                    group.create_task(ctx.step(name, charge, name, **options))
                group.create_task(log_in())
                group.create_task(ctx.step("check", decline_in_the_end))
        except* (PermanentError, StepFailed):
            if then == "sleeps":
                await ctx.sleep("nap", "1d")
            raise

    handle = app.invoke(workflow)
    testing.drain(app, skip_ahead="30m")
    if then == "sleeps":
        app.cancel(handle)
        testing.drain(app)

    assert app.get_execution(handle).status == ("failed" if then == "fails" else "cancelled")
    assert (sorted(tries), sorted(refunded)) == ([*"aabb", "check", "check"], [*"ab"])


@pytest.mark.filterwarnings("ignore:.* is blocked")
@pytest.mark.parametrize("kind", ["plain", "limited", "branches"])
@pytest.mark.parametrize("then", ["invokes", "sleeps", "continues"])
def test_what_a_sibling_does_about_its_failure_cuts_no_last_try_short(app, kind, then):
    children, cards = [], Cards(app)
    child = app.task(lambda: children.append(1), name="child")
    options = {"compensate": cards.refund}
    if kind == "limited":
        options["limit"] = app.limit("cards", concurrency=1)

    async def decline_in_the_end():
        cards.tries.append("check")
        raise PermanentError("no") if cards.tries.count("check") > 1 else RetryAfter("1m")

    async def check(ctx):
        try:
            await ctx.step("check", decline_in_the_end)
        except (PermanentError, StepFailed):
            if then == "invokes":
                await app.ainvoke(child)
            else:  # a misuse, so it is a blocked execution that is cancelled
                await (ctx.sleep("nap", "1d") if then == "sleeps" else ctx.continue_as_new())

    @app.task(retry=Retry(delay="1h"))
    async def workflow(ctx):
        if kind == "branches":
            calls = [Call(cards.charge, name, **options) for name in "ab"]
            charges = [ctx.parallel("charges", calls, concurrency=1)]
        else:
            charges = [ctx.step(name, cards.charge, name, **options) for name in "ab"]
        await asyncio.gather(*charges, check(ctx))

    handle = app.invoke(workflow)
    testing.drain(app, skip_ahead="90s")
    invoked = len(children)
    app.cancel(handle)
    testing.drain(app, skip_ahead="1m", concurrency=1)

    assert (sorted(cards.tries), sorted(cards.refunded)) == ([*"aabb", "check", "check"], [*"ab"])
    assert (app.get_execution(handle).status, len(children)) == ("cancelled", invoked)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("sibling", ["unstorable", "unstorable branch", "backing off"])
def test_a_last_try_waits_for_a_task_that_is_slow_to_come_to_its_step(app, sibling, strict):
    latches, tries, refunded = Latches(), [], []
    refund = app.task(lambda name: refunded.append(name), name="refund")

    async def charge():
        tries.append("b")
        latches.open("tried")
        if len(tries) == 1:
            raise TimeoutError
        return "b"

    async def other():
        await latches.wait("tried")
        if sibling == "backing off":
            raise TimeoutError
        return object()

    async def pay(ctx):
        await asyncio.sleep(0.1)
        await ctx.step("b", charge, compensate=refund)

    @app.task(retry=Retry(delay="1h"), strict_replay=strict)
    async def workflow(ctx):
        is_a_branch = sibling == "unstorable branch"
        first = ctx.parallel("a", [other]) if is_a_branch else ctx.step("a", other)
        await asyncio.gather(first, pay(ctx))

    handle = app.invoke(workflow)
    testing.drain(app)
    app.cancel(handle)  # too late if it has failed
    testing.drain(app)

    assert (tries, refunded) == ([*"bb"], ["b"])


def test_a_last_try_makes_way_for_a_step_in_doubt_behind_a_semaphore(app, monkeypatch):
    monkeypatch.setattr(sequencer, "PATIENCE", 0.05)
    cards = Cards(app)

    @app.task(retry=Retry(delay="1h"))
    async def workflow(ctx):
        room = asyncio.Semaphore(2)

        async def pay(name):
            async with room:
                await ctx.step(name, cards.acharge, name, compensate=cards.refund)

        await asyncio.gather(*map(pay, "abc" if ctx.run_number == 1 else "acb"))

    handle = app.invoke(workflow)
    testing.drain(app)
    app.cancel(handle)
    testing.drain(app)

    assert (sorted(cards.tries), sorted(cards.refunded)) == ([*"aabb"], [*"ab"])


def test_a_last_try_may_wait_for_what_the_handler_does_with_another(app, monkeypatch):
    monkeypatch.setattr(sequencer, "PATIENCE", 0.05)
    latches, cards = Latches(), Cards(app)

    async def charge(name):
        cards.charge(name)
        return name if name == "a" else await asyncio.wait_for(latches.wait("a", name), PATIENCE)

    @app.task(retry=Retry(delay="1h"))
    async def workflow(ctx):
        async def pay(name):
            await ctx.step(name, charge, name, compensate=cards.refund)
            latches.open(name)

        await asyncio.gather(*map(pay, "ab"))

    handle = app.invoke(workflow)
    testing.drain(app)
    app.cancel(handle)
    testing.drain(app)

    assert sorted(cards.refunded) == [*"ab"]


def test_overlapping_steps_wait_for_a_limit_together(app):
    limit = app.limit("crm", rate=(1, "1m"))

    @app.task
    async def workflow(ctx):
        return await asyncio.gather(*(ctx.step(f"s{n}", echo, n, limit=limit) for n in range(4)))

    handle = app.invoke(workflow)
    testing.drain(app)
    assert list(statuses(app, handle).values()) == ["completed"]
    assert 'for limit "crm"' in app.explain(handle)
    testing.drain(app, skip_ahead=True)

    assert handle.result(0) == [0, 1, 2, 3]
    assert app.get_execution(handle).runs <= 5


def test_a_step_that_waits_alone_and_then_with_others_is_still_woken(release, clock):
    def workflow_of(*names):
        async def workflow(ctx):
            calls = [ctx.step(name, echo, name, limit=limit) for name in names]
            return await asyncio.gather(*calls)

        return workflow

    old = release(workflow_of("a"))
    limit = old.limit("crm", concurrency=1)
    old.set_limit(limit, concurrency=0)
    handle = old.invoke("workflow")
    testing.drain(old)
    new = release(workflow_of("a", "b"))
    new.limit("crm", concurrency=1)
    new.reset_limit(limit)
    testing.drain(new, skip_ahead="1m")

    assert handle.result(0) == ["a", "b"]


def test_a_suspension_is_not_taken_for_a_value(app, drain):
    seen = []

    @app.task
    async def workflow(ctx):
        try:
            seen.extend(await asyncio.gather(ctx.sleep("nap", "1h"), return_exceptions=True))
        except BaseException as error:
            seen.append(type(error))
        with suppress(BaseException):
            await ctx.step("after", seen.append, "a step ran")
        return "returned"

    handle = app.invoke(workflow)
    drain()

    assert (app.get_execution(handle).status, seen) == ("waiting", [asyncio.CancelledError])


def test_a_deploy_may_drop_a_lone_step_but_not_one_that_overlapped(release, monkeypatch):
    monkeypatch.setattr(sequencer, "PATIENCE", 0.05)

    def workflow_of(lone, together):
        async def workflow(ctx):
            for name in lone:
                await ctx.step(name, echo, name)
            await asyncio.gather(*(ctx.step(name, echo, name) for name in together))
            await ctx.sleep("nap", "1h")
            return await ctx.step("last", echo, "done")

        return workflow

    old = release(workflow_of("xy", "abc"))
    first = old.invoke("workflow")
    testing.drain(old)
    testing.drain(release(workflow_of("y", "abc")), skip_ahead=True)
    assert first.result(0) == "done"

    second = old.invoke("workflow")
    testing.drain(old)
    new = release(workflow_of("xy", "ac"))
    [problem] = new.check()
    assert 'no longer comes to step "b"' in problem.reason
    with pytest.warns(UserWarning, match='no longer comes to step "b"'):
        testing.drain(new, skip_ahead="1h")
    new.retry(second)
    testing.drain(new)
    assert second.result(0) == "done"


def test_a_replay_waits_as_long_for_a_call_as_the_handler_once_took(app, monkeypatch):
    monkeypatch.setattr(sequencer, "PATIENCE", 0)
    monkeypatch.setattr("durable.runtime.replay.order._LONG_LULL", 0)
    latches = Latches()

    @app.task
    async def workflow(ctx):
        async def late():
            await asyncio.sleep(0.5 if ctx.run_number == 1 else 0.01)
            await ctx.step("late", opens)

        async def opens():
            latches.open("slow")

        await asyncio.gather(ctx.step("slow", latches.wait, "slow"), late())
        await ctx.sleep("nap", "1h")

    handle = app.invoke(workflow)
    testing.drain(app, skip_ahead=True)

    assert app.get_execution(handle).status == "completed"


def test_a_task_may_become_async_and_plain_again_while_it_is_open(release):
    called = []

    def note(name):
        called.append(name)
        return name

    def plain(ctx):
        found = [ctx.step("a", note, "a"), *ctx.parallel("both", [Call(note, it) for it in "bc"])]
        ctx.sleep("first", "1h")
        found.append(ctx.step("d", note, "d"))
        ctx.sleep("second", "1h")
        return found

    async def awaiting(ctx):
        found = [await ctx.step("a", note, "a")]
        found += await ctx.parallel("both", [Call(note, it) for it in "bc"])
        await ctx.sleep("first", "1h")
        found.append(await ctx.step("d", note, "d"))
        await ctx.sleep("second", "1h")

    handle = release(plain).invoke("workflow")
    testing.drain(release(plain))
    for handler in (awaiting, plain):
        assert release(handler).check() == []
        testing.drain(release(handler), skip_ahead="1h")

    assert (handle.result(0), sorted(called)) == (list("abcd"), list("abcd"))


def test_what_the_handler_publishes_between_overlapping_steps_is_shown_once(app):
    latches = Latches()

    @app.task
    async def workflow(ctx):
        async def chain(name, other):
            for nth in range(2):
                await ctx.step(f"{name}{nth}", latches.wait, f"{name}{nth}")
                ctx.publish(f"{name}{nth}")
                latches.open(f"{other}{nth + (name == 'a')}")

        latches.open("b0")
        await asyncio.gather(chain("a", "b"), chain("b", "a"))

    handle = app.invoke(workflow)
    testing.drain(app, replay=False)
    assert [item.value for item in app.stream(handle)] == ["b0", "a0", "b1", "a1"]

    again = app.invoke(workflow)
    testing.drain(app, replay=True)
    assert sorted(item.value for item in app.stream(again)) == ["a0", "a1", "b0", "b1"]


@dataclass
class Basket:
    items: list[int] = field(default_factory=list)


def test_an_entitys_handler_may_change_its_state_while_other_steps_run(app, drain):
    basket, latches = app.entity("basket", Basket), Latches()

    @basket.task
    async def fill(ctx):
        async def add(nth):
            ctx.state.items.append(-nth)
            ctx.state.items.append(await ctx.step(f"price {nth}", latches.wait, nth, nth))
            latches.open(nth - 1)

        latches.open(3)
        await asyncio.gather(*map(add, (1, 2, 3)))

    @basket.task
    async def spoil(ctx):
        async def change():
            latches.open("begun")
            await latches.wait("handed out")  # just when the handler may change it too
            ctx.state.items.clear()

        async def other():
            await ctx.step("other", latches.wait, "begun")
            latches.open("handed out")
            await passes(5)

        await asyncio.gather(other(), ctx.step("change", change))

    app.invoke(fill, entity_id="a")
    spoilt = app.invoke(spoil, entity_id="a")
    drain()

    assert app.get_state(basket, "a").items == [-1, -2, -3, 3, 2, 1]
    execution = app.get_execution(spoilt)
    assert "changed ctx.state" in (execution.error or execution.blocked_reason)


def test_plain_functions_share_the_workers_slots_and_a_lambda_keeps_none(app, start_worker, gate):
    running, most, lock, latches = [], [0], threading.Lock(), Latches()

    def plain():
        with lock:
            running.append(1)
            most[0] = max(most[0], len(running))
        gate.pass_through()
        running.pop()

    async def all_at_once(nth):
        latches.open(nth)
        for other in range(10):
            await latches.wait(other)

    @app.task
    async def workflow(ctx):
        await asyncio.gather(*(ctx.step(f"l{n}", lambda n=n: all_at_once(n)) for n in range(10)))
        await asyncio.gather(*(ctx.step(f"p{n}", plain) for n in range(10)))

    start_worker(concurrency=2)
    handle = app.invoke(workflow)
    gate.await_arrival(2)
    gate.open()
    handle.result(f"{PATIENCE}s")

    assert most == [2]


def test_a_worker_that_stops_lets_running_steps_finish_and_starts_no_more(app, start_worker, gate):
    @app.task
    async def workflow(ctx):
        await asyncio.gather(*(ctx.step(f"s{n}", gate.pass_through) for n in range(3)))

    worker, handle = start_worker(concurrency=1), app.invoke(workflow)
    gate.await_arrival()
    stopping = threading.Thread(target=worker.stop)
    [cell] = worker._lifecycle.workers
    stopping.start()
    eventually(cell._writer.stopping.is_set)
    gate.open()
    stopping.join()

    assert statuses(app, handle) == {"s0": "completed"}
    assert app.get_execution(handle).status == "pending"


def test_a_failure_that_spent_its_attempts_is_the_same_on_a_replay(app):
    seen = []

    async def down():
        raise ConnectionError("down")

    @app.task(retry=Retry(attempts=1))
    async def workflow(ctx):
        outcomes = await asyncio.gather(
            ctx.step("a", down), ctx.step("b", echo, 1), return_exceptions=True
        )
        seen.append([type(each) for each in outcomes])
        await ctx.sleep("nap", "1h")

    app.invoke(workflow)
    testing.drain(app, skip_ahead=True)

    assert seen == [[StepFailed, int]] * 2


def test_asyncio_may_describe_the_task_of_a_call(app, drain):
    @app.task
    async def workflow(ctx):
        task = asyncio.create_task(ctx.step("step", echo, 1))
        return [repr(task), await task, repr(task)]

    handle = app.invoke(workflow)
    drain()

    before, result, after = handle.result(0)
    assert ("pending" in before, result, "finished" in after) == (True, 1, True)


def test_a_step_that_is_retried_waits_for_no_call_that_came_before_its_old_outcome(release):
    def workflow_of(is_mended):
        async def workflow(ctx):
            async def audited():
                await ctx.step("look", echo, 1)
                if not is_mended:
                    await ctx.step("audit", echo, 1)  # while the failure waits to be handed out

            pay = ctx.step("pay", echo, 1) if is_mended else ctx.step("pay", decline)
            calls = ctx.step("first", echo, 1), audited(), pay  # the last two share a commit
            *_, paid = await asyncio.gather(*calls, return_exceptions=True)
            if isinstance(paid, Exception):
                raise paid
            await ctx.sleep("nap", "1h")

        return workflow

    old, new = release(workflow_of(False)), release(workflow_of(True))
    handle = old.invoke("workflow")
    testing.drain(old)
    new.retry(handle)
    with Worker(new, shutdown_timeout=0):
        eventually(lambda: new.get_execution(handle).status == "waiting")
    testing.drain(new, skip_ahead=True)

    assert new.get_execution(handle).status == "completed"


def test_no_step_starts_after_the_window_has_closed_though_another_is_running(app, clock, drain):
    latches, called = Latches(), []

    @app.task(window=("22:00", "6:00"), timezone="UTC")
    async def nightly(ctx):
        async def slow():
            await latches.wait("closed")
            await passes(500)

        async def chain():
            await ctx.step("all night", clock.advance, "8h")
            latches.open("closed")
            await ctx.step("late", note)

        async def note():
            called.append("late")

        await asyncio.gather(ctx.step("slow", slow), chain())

    clock.move_to(datetime(2031, 7, 1, 23, tzinfo=UTC))
    handle = app.invoke(nightly)
    drain()

    assert (statuses(app, handle), called) == ({"slow": "completed", "all night": "completed"}, [])


def test_a_check_does_not_wait_in_vain_for_every_execution(release, monkeypatch):
    def workflow_of(names):
        async def workflow(ctx):
            await asyncio.gather(*(ctx.step(name, echo, name) for name in names))
            await ctx.sleep("nap", "1h")

        return workflow

    old = release(workflow_of("ab"))
    old.invoke_many("workflow", [None] * 5)
    testing.drain(old)
    diverge, found = sequencer.Sequencer._diverge, []

    def grow_patient(*args):
        found.append(diverge(*args))
        monkeypatch.setattr(sequencer, "PATIENCE", 3600 * (len(found) >= 2))

    monkeypatch.setattr(sequencer, "PATIENCE", 0)
    monkeypatch.setattr(sequencer.Sequencer, "_diverge", grow_patient)
    problems = release(workflow_of("a")).check()

    assert all('no longer comes to step "b"' in each.reason for each in problems)
    assert len(found) == 5
