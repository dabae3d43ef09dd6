from contextvars import ContextVar

import pytest

from durable import ExecutionFailed, PermanentError, Retry


def test_middleware_wraps_every_run_with_the_first_declared_outermost(app, drain, clock):
    trail = []

    def layer(name):
        def middleware(ctx, call_next):
            trail.append(f"<{name}")
            try:
                return call_next()
            finally:
                trail.append(f"{name}>")

        return middleware

    app.middleware(layer("a"))
    app.middleware(layer("b"))

    @app.task
    def nap(ctx):
        trail.append("run")
        ctx.sleep("nap", "1h")
        return 7

    handle = app.invoke(nap)
    drain()
    clock.advance("1h")
    drain()

    assert trail == ["<a", "<b", "run", "b>", "a>"] * 2
    assert handle.result(timeout=0) == 7


def test_an_error_reporter_sees_failures_and_not_suspensions(app, drain):
    reported = []

    @app.middleware
    def report(ctx, call_next):
        try:
            return call_next()
        except Exception as error:
            reported.append((ctx.task, type(error).__name__))
            raise

    once = Retry(attempts=1)
    app.invoke(app.task(name="sleeps")(lambda ctx: ctx.sleep("nap", "1h")))
    app.invoke(app.task(name="raises", retry=once)(lambda ctx: 1 / 0))
    app.invoke(app.task(name="in a step", retry=once)(lambda ctx: ctx.step("s", lambda: 1 / 0)))
    drain()

    assert sorted(reported) == [("in a step", "StepFailed"), ("raises", "ZeroDivisionError")]


def test_middleware_can_refuse_a_run_but_cannot_swallow_a_suspension(app, drain):
    @app.middleware
    def guard(ctx, call_next):
        if not ctx.meta:
            raise PermanentError("no tenant")
        try:
            return call_next()
        except BaseException:
            return "swallowed"

    nap = app.task(name="nap")(lambda ctx: ctx.sleep("nap", "1h"))
    refused, asleep = app.invoke(nap), app.invoke(nap, meta={"tenant": "a"})
    drain()

    with pytest.raises(ExecutionFailed, match="no tenant"):
        refused.result(timeout=0)
    assert app.get_execution(asleep).status == "waiting"


def test_a_context_variable_does_not_leak_into_the_threads_next_run(app, drain):
    tenant = ContextVar("tenant", default=None)

    @app.middleware
    def enter_tenant(ctx, call_next):
        if "tenant" in ctx.meta:
            tenant.set(ctx.meta["tenant"])
        return call_next()

    whose = app.task(name="whose")(lambda ctx: ctx.step("look", tenant.get))
    handles = [app.invoke(whose, priority=1, meta={"tenant": "a"}), app.invoke(whose)]
    drain(concurrency=1)

    assert [handle.result(timeout=0) for handle in handles] == ["a", None]


def test_meta_follows_children_events_compensations_and_dead_letters(app, drain):
    seen = {}

    @app.middleware
    def note(ctx, call_next):
        seen[ctx.task] = ctx.meta
        return call_next()

    def do_nothing(ctx, payload=None):
        pass

    for name in ("grandchild", "many", "keyed", "undo", "mourn"):
        app.task(do_nothing, name=name)
    app.task(do_nothing, name="listener", on_event="placed")

    @app.task
    def child(ctx):
        ctx.invoke("deeper", "grandchild", meta={"depth": 2})

    @app.task(dead_letter="mourn")
    def root(ctx):
        ctx.invoke_and_wait("child", child)
        ctx.invoke_many("many", "many", [1, 2])
        ctx.invoke("keyed", "keyed", dedupe_key="k", meta={"request": "its own"})
        ctx.emit("tell", "placed", meta={"channel": "web"})
        ctx.step("charge", int, compensate="undo")
        raise PermanentError("no")

    meta = {"tenant": "acme", "request": "r1"}
    app.invoke(root, meta=meta)
    drain()

    assert seen == dict.fromkeys(("root", "child", "many", "undo", "mourn"), meta) | {
        "grandchild": meta | {"depth": 2},
        "keyed": meta | {"request": "its own"},
        "listener": meta | {"channel": "web"},
    }


def test_a_batch_is_wrapped_once_with_the_meta_that_its_members_share(app, drain):
    seen = []

    @app.middleware
    def note(ctx, call_next):
        seen.append(ctx.meta)
        return call_next()

    index = app.batch_task(name="index", size=2, wait="1h")(lambda ctx, items: None)
    for request in (1, 2):
        app.invoke(index, request, meta={"tenant": "acme", "request": request})
    drain()

    assert seen == [{"tenant": "acme"}]
