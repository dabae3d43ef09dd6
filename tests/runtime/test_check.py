"""`app.check()` says what a deploy would do to the open executions, and does none of it."""

import threading
from contextlib import closing
from dataclasses import dataclass
from uuid import uuid4

import pytest
import sqlalchemy as sa

from durable import ConfigurationError, Durable, InvalidValue, Worker
from durable.runtime import dry_run
from durable.runtime.check import Check
from durable.testing import drain, replay_history, save_history

pytestmark = pytest.mark.both_drivers(slow=True)


@dataclass
class Charge:
    id: int


@dataclass
class ChargeWithFee:
    id: int
    fee: int


def refund(ctx, charge):
    pass


@pytest.fixture
def calls():
    return []


@pytest.fixture
def good(calls):
    def workflow(ctx, order: int):
        ctx.step("charge", lambda: calls.append("charge") or {"id": order}, compensate="refund")
        ctx.sleep("nap", "1h")
        calls.append("the body, after its last step")
        ctx.step("ship", calls.append, "ship")

    return workflow


@pytest.fixture
def asleep(release, good, calls):
    app = release(good, refund)
    handles = app.invoke_many("workflow", [1, 2, 3])
    Worker(app).drain()
    calls.clear()
    return handles


def test_unchanged_code_passes_as_a_role_that_cannot_write(url, engine, asleep, good, calls, clock):
    role = f"reader_{uuid4().hex}"
    with engine.begin() as conn:
        conn.exec_driver_sql(f"""
            CREATE ROLE {role} LOGIN; ALTER ROLE {role} SET default_transaction_read_only = on;
            GRANT USAGE ON SCHEMA durable TO {role};
            GRANT SELECT ON ALL TABLES IN SCHEMA durable TO {role}
        """)
    clock.advance("2h")
    with closing(Durable(sa.make_url(url).set(username=role))) as app:
        app.task(good, name="workflow")
        app.task(refund)
        assert (app.check(), calls) == ([], [])


def test_a_handler_that_has_stored_nothing_is_not_called(release, calls):
    app = release(lambda ctx: calls.append("mail"))
    app.invoke("workflow")

    assert (app.check(), calls) == ([], [])


def renamed(ctx, order):
    ctx.step("pay", int)


def retyped_payload(ctx, order: Charge):
    pass


def retyped_step(ctx, order):
    ctx.step("charge", dict, returns=ChargeWithFee)


def misusing(ctx, order):
    ctx.step("charge", dict)
    ctx.step("charge", dict)


@pytest.mark.parametrize(
    ("handler", "cause", "said"),
    [
        (renamed, "divergence", '"pay" where it had stored "charge"'),
        (retyped_payload, "unreadable", "the payload"),
        (retyped_step, "unreadable", 'step "charge"'),
        (misusing, "misuse", "used twice"),
        (lambda ctx, order: 1 / 0, "handler raised", "ZeroDivisionError"),
    ],
)
def test_problems_are_grouped_with_a_count_and_an_example(release, asleep, handler, cause, said):
    app = release(handler, refund)
    [problem] = app.check()

    assert (problem.task, problem.cause, problem.count) == ("workflow", cause, 3)
    assert (problem.example, said in problem.reason) == (asleep[0].id, True)
    assert app.list_executions(blocked=True) == []
    assert [each.count for each in app.check(sample=2)] == [2]


def test_what_is_no_longer_declared_would_be_stranded(release, asleep, good):
    app = release(good)
    app.invoke("removed")

    found = [(each.task, each.cause, each.count) for each in app.check()]
    assert found == [("removed", "undeclared task", 1), ("workflow", "undeclared compensation", 3)]
    assert [each.task for each in app.check(task="removed")] == ["removed"]
    with pytest.raises(ConfigurationError, match='nearest known name is "workflow"'):
        app.check(task="workflw")


def test_a_payload_that_was_never_checked_is_read_too(app, release, good):
    app.invoke("workflow", "seven")
    [problem] = release(good, refund).check()

    assert (problem.cause, "it would fail" in problem.reason) == ("unreadable", True)


def test_a_handler_that_hangs_is_reported(release, asleep, monkeypatch):
    monkeypatch.setattr(dry_run, "PATIENCE", 0.05)
    over = threading.Event()
    [problem] = release(lambda ctx, order: over.wait(), refund).check()
    over.set()

    assert (problem.cause, problem.count) == ("handler hung", 3)


@pytest.mark.plain_only("its middleware is plain")
def test_calls_on_the_app_change_nothing(release, asleep, good):
    def workflow(ctx, order):
        app.invoke("refund", 1, dedupe_key="once")
        app.emit("seen", dedupe_key="once")
        good(ctx, order)

    app = release(workflow, refund)
    assert (app.check(), app.list_executions(task="refund")) == ([], [])

    app = release(lambda ctx, order: app.cancel(ctx.execution_id), refund)
    assert '"app.cancel" where it had stored "charge"' in app.check()[0].reason
    app = release(good, refund)
    app.middleware(lambda ctx, call_next: app.cancel(ctx.execution_id))
    assert "while `check` runs" in app.check()[0].reason
    assert len(app.list_executions(status="waiting")) == 3


def test_it_says_which_guards_can_go(release, asleep, good, clock):
    def guarded(ctx, order):
        if ctx.patched("fraud check"):
            ctx.step("screen", int)
        good(ctx, order)
        if ctx.patched("survey"):
            ctx.step("ask", int)

    def guards(**options):
        check = Check(app, [], options.get("sample"))
        assert check.run() == []
        return {each.name: (each.needed_by, each.removable) for each in check.guards()}

    app = release(guarded, refund)
    assert guards() == {"fraud check": (3, False), "survey": (0, True)}
    assert guards(sample=1)["survey"] == (0, False)
    clock.advance("1h")
    app.invoke("workflow", 4)
    Worker(app).drain()
    assert guards() == {"fraud check": (0, True), "survey": (0, True)}


def test_a_saved_history_fails_the_code_that_would_break_it(app, asleep, good, calls, tmp_path):
    save_history(app, asleep[0], path := tmp_path / "histories" / "asleep.json")

    def offline(handler):
        app = Durable(lambda: pytest.fail("it connected"))
        app.task(handler, name="workflow")
        app.task(refund)
        return app

    replay_history(offline(good), path)
    assert calls == []
    with pytest.raises(AssertionError, match='new step "pay"'):
        replay_history(offline(renamed), path)
    path.write_text("{}")
    with pytest.raises(InvalidValue, match="not written by save_history"):
        replay_history(offline(good), path)


def test_a_drain_that_replays_exposes_a_random_key_at_once(app, calls):
    app.task(lambda ctx: [ctx.step(key, calls.append, key) for key in "ab"], name="steady")
    app.task(lambda ctx: ctx.step(str(uuid4()), int), name="random")
    steady = app.invoke("steady")
    drain(app, replay=True)
    assert (calls, app.get_execution(steady).runs) == (["a", "b"], 3)

    app.invoke("random")
    with pytest.raises(AssertionError, match="looks random"):
        drain(app, replay=True)
    with pytest.warns(UserWarning, match='"random" .* is blocked because'):
        drain(app)
