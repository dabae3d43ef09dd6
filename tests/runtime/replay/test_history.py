"""A run may start new work only once it has reached the last step that its execution stored."""

import logging
import random
from uuid import uuid4

import pytest

from durable import NotRetryable, PermanentError, Retry, StepFailed, WaitTimeout, Worker

pytestmark = pytest.mark.both_drivers


@pytest.fixture
def done():
    return []


@pytest.fixture
def months(release, clock):
    """Run a release for some months."""

    def run(handler, count=1):
        app = release(handler)
        for _ in range(count):
            Worker(app).drain()
            clock.advance("30d")
        return app

    return run


def billing(done, extra=lambda ctx, month: None, key="bill"):
    def workflow(ctx):
        for month in range(5):
            ctx.step(f"{key}-{month}", done.append, f"bill {month}")
            extra(ctx, month)
            ctx.sleep(f"month-{month}", "30d")

    return workflow


@pytest.mark.slow
def test_an_added_step_blocks_and_a_rollback_goes_on(app, months, done, caplog):
    handle = app.invoke("workflow")
    months(billing(done), 3)
    months(billing(done, lambda ctx, n: ctx.step(f"fee-{n}", done.append, "fee")), 2)

    [blocked] = app.list_executions(blocked=True)
    assert (blocked.id, blocked.attempts, len(done)) == (handle.id, 0, 3)
    for part in ('"fee-0"', '"month-0"', '"month-2"', "A deploy", "ctx.patched", "retry"):
        assert part in app.explain(handle)
    assert [each.levelno for each in caplog.records].count(logging.ERROR) == 1
    stats = app.queue_stats()["default"]
    assert (stats.blocked, stats.delayed, stats.ready, stats.pending) == (1, 0, 0, 1)
    assert app.list_executions(blocked=False) == []

    months(billing(done), 3)
    assert (handle.result(0), done) == (None, [f"bill {n}" for n in range(5)])


def test_a_retry_is_the_word_that_the_new_path_may_run(app, months, done):
    handle = app.invoke("workflow")
    months(billing(done), 2)
    renamed = billing(done, key="charge")
    months(renamed)
    with pytest.raises(NotRetryable, match="Leave out from_step"):
        app.retry(handle, from_step="bill-0")
    app.retry(handle)
    months(renamed)

    assert done == ["bill 0", "bill 1", "bill 0", "bill 1", "bill 2"]
    months(billing(done, key="invoice"))
    assert app.get_execution(handle).is_blocked


def test_a_retry_of_another_block_lets_no_new_step_run(app, months, done):
    handle = app.invoke("workflow")
    months(billing(done))
    months(lambda ctx: ctx.sleep("bill-0", "1s"))
    app.retry(handle)
    months(billing(done, key="charge"))

    assert (done, app.get_execution(handle).blocked_by) == (["bill 0"], "divergence")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (lambda run: [f"charge-{uuid4()}"], "looks random"),
        (lambda run: ["mail-a", "mail-b"][:: 1 if run == 1 else -1], "loop over a set"),
    ],
)
def test_a_key_that_varies_blocks_and_names_its_cause(app, months, done, keys, cause):
    runs = []

    def workflow(ctx):
        runs.append(1)
        for key in keys(len(runs)):
            ctx.step(key, done.append, key)
            ctx.sleep(f"after {key}", "1d")

    handle = app.invoke("workflow")
    months(workflow, 3)

    assert (len(done), cause in app.get_execution(handle).blocked_reason) == (1, True)


def test_dropping_an_earlier_step_and_returning_early_are_free(app, months, done):
    def shorter(ctx):
        ctx.sleep("month-1", "30d")
        return ctx.step("last", int)

    first = app.invoke("workflow")
    months(billing(done), 2)
    months(shorter)
    second = app.invoke("workflow")
    months(billing(done))
    months(lambda ctx: "early")

    assert (first.result(0), second.result(0)) == (0, "early")


def test_a_step_that_is_backing_off_counts_as_the_last(app, months, done):
    def flaky(ctx):
        ctx.step("charge", lambda: 1 / 0, retry=Retry(attempts=9))

    handle = app.invoke("workflow")
    months(flaky)
    months(lambda ctx: ctx.step("pay", done.append, "paid"), 2)
    assert (done, '"charge"' in app.get_execution(handle).blocked_reason) == ([], True)

    months(lambda ctx: [ctx.step(key, done.append, key) for key in ("charge", "ship")])
    assert done == ["charge", "ship"]


def test_the_steps_after_one_that_a_retry_forgot_need_not_be_reached(app, months, done):
    def workflow(ctx):
        try:
            ctx.step("charge", lambda: done[0], retry=Retry(attempts=1))
        except StepFailed as error:
            ctx.step("apologise", done.append, "sorry")
            raise PermanentError from error
        return ctx.step("ship", str, "shipped")

    handle = app.invoke("workflow")
    months(workflow)
    app.retry(handle)
    months(workflow)

    assert handle.result(0) == "shipped"


def with_fee(done, **options):
    def fee(ctx, month):
        if ctx.patched("late fee", **{k: v.format(month) for k, v in options.items()}):
            ctx.step(f"fee-{month}", done.append, f"fee {month}")

    return billing(done, fee)


def test_a_guarded_step_runs_only_from_now_on_whoever_takes_each_turn(app, months, done):
    handle = app.invoke("workflow")
    months(billing(done), 2)
    months(with_fee(done))
    months(billing(done))
    months(with_fee(done), 2)

    assert handle.result(0) is None
    assert [each for each in done if "fee" in each] == ["fee 2", "fee 4"]


def test_a_guard_finds_a_step_that_shipped_without_one(app, months, done):
    handle = app.invoke("workflow")
    months(billing(done, lambda ctx, n: ctx.step(f"fee-{n}", done.append, f"fee {n}")), 2)
    months(with_fee(done, or_stored="fee-{}"))

    answers = [s.result for s in app.get_execution(handle).steps if s.kind == "patched"]
    assert answers == [True] * 3
    assert [each for each in done if "fee" in each] == ["fee 0", "fee 1", "fee 2"]


def test_an_answer_that_no_step_followed_gives_way_to_what_old_code_then_did(app, months, done):
    def new(ctx):
        if ctx.patched("verify"):
            if not done:
                raise ConnectionError
            ctx.step("verify", done.append, "verify")
        return old(ctx)

    def old(ctx):
        ctx.step("welcome", done.append, "welcome")
        ctx.sleep("nap", "1d")
        return ctx.step("tip", str, "tip")

    handle = app.invoke("workflow")
    for handler in (new, old, new):
        months(handler)

    assert (handle.result(0), done) == ("tip", ["welcome"])


def test_a_branch_is_added_to_a_race_behind_a_guard(app, months):
    def race(ctx, can_refuse=False):
        branches = {"yes": ctx.subscribe("yes", "approved")}
        if can_refuse and ctx.patched("refusal"):
            branches["no"] = ctx.subscribe("no", "refused")
        winner = ctx.wait_for_any("race", branches).key
        return ctx.step("note", str, winner)

    earlier = app.invoke("workflow")
    months(lambda ctx: race(ctx))
    later = app.invoke("workflow")
    app.emit("refused")
    app.emit("approved")
    months(lambda ctx: race(ctx, True))

    assert (earlier.result(0), later.result(0)) == ("yes", "no")


def test_a_result_that_times_out_says_what_is_blocked(app, release, clock, done):
    def parent(ctx):
        ctx.invoke_and_wait("child", "workflow")

    handle = app.invoke("parent")
    Worker(release(billing(done), parent)).drain()
    clock.advance("30d")
    Worker(release(billing(done, key="charge"))).drain()

    with pytest.raises(WaitTimeout, match=r'"workflow" is blocked because .*"charge-0"'):
        handle.result(0)


def test_a_call_on_the_app_in_the_body_is_new_work_and_never_the_last_step(release, clock, done):
    def audit(ctx, month):
        app.invoke("audit", month)

    app = release(billing(done))
    handle = app.invoke("workflow")
    Worker(app).drain()
    clock.advance("30d")
    Worker(app := release(billing(done, audit))).drain()
    assert (app.get_execution(handle).is_blocked, app.list_executions(task="audit")) == (True, [])

    app.retry(handle)
    for _ in range(2):
        Worker(app).drain()
        clock.advance("30d")
    assert [each.payload for each in app.list_executions(task="audit")] == [2, 1, 0]


def test_a_large_result_is_still_read_after_a_guards_answer_is_dropped(app, drain):
    large, release = random.Random(1).randbytes(100_000).hex(), [1]

    @app.task
    def job(ctx):
        ctx.step("first", int)
        if release == [2]:
            ctx.step("new", int)
        text = ctx.step("large", lambda: large)
        if ctx.patched("later") and release == [1]:
            raise PermanentError
        return text == large

    handle = app.invoke(job)
    drain()
    release[:] = [2]
    app.retry(handle)
    drain()
    app.retry(handle)  # it has diverged, and this lets the new step run
    drain()
    assert handle.result(0) is True
