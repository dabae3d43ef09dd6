"""`ExecutionFailed.cause`: the PermanentError of an execution, as those who wait for it see it."""

import pickle
from dataclasses import dataclass
from decimal import Decimal

import pytest
from cryptography.fernet import Fernet
from pydantic import SecretStr

from durable import ExecutionFailed, InvalidValue, PermanentError, Retry

pytestmark = pytest.mark.both_drivers(slow=True)


class PaymentError(PermanentError):
    pass


@dataclass
class Declined(PaymentError):
    code: str
    short_by: Decimal


@dataclass
class Card:
    last_digits: str


DECLINED = Declined("funds", Decimal("1.50"))


def decline():
    raise Declined(code="funds", short_by=Decimal("1.50"))


def cause_of(handle):
    with pytest.raises(ExecutionFailed) as caught:
        handle.result(0)
    return caught.value.cause


def caught(call):
    try:
        return call()
    except ExecutionFailed as error:
        return error


@pytest.fixture
def rewrite(engine):
    """As if another service had stored the error."""

    def rewrite(old, new):
        with engine.begin() as conn:
            conn.exec_driver_sql(
                "UPDATE durable.executions SET permanent_error = "
                "CAST(replace(CAST(permanent_error AS text), %s, %s) AS json)",
                (old, new),
            )

    return rewrite


def test_every_wait_gives_the_cause_on_every_replay(app, drain, clock):
    child = app.task(lambda ctx, n=0: ctx.step("charge", decline), name="child")
    brief = app.task(decline, name="brief", remove_on_fail=0)
    ended, seen = child.invoke(), []
    drain()

    @app.task
    def parent(ctx):
        one, two = ctx.invoke_many("start", child, [1, 2])
        errors = [
            caught(lambda: ctx.invoke_and_wait("wait", brief)),
            caught(lambda: ctx.wait_for_result("ended", ended)),
            caught(lambda: ctx.wait_for_any("any", {"one": one}).result()),
            caught(lambda: ctx.wait_for_all("all", [one, two])),
            caught(lambda: ctx.map("map", child, [3, 4], concurrency=1)),
            *ctx.map("each", child, [5], return_exceptions=True),
            *(it for _, it in ctx.as_completed("as", [two], return_exceptions=True)),
        ]
        seen.append([(error.error, error.cause) for error in errors])
        ctx.sleep("nap", "1h")
        raise errors[0].cause

    handle = parent.invoke()
    drain()
    clock.advance("1h")
    drain()

    assert seen == [[(app.get_execution(ended).error, DECLINED)] * 7] * 2
    assert cause_of(ended) == cause_of(handle) == DECLINED
    assert "Declined" in app.explain(handle)


def test_any_other_failure_has_no_cause(app, drain):
    child = app.task(decline)
    once = Retry(attempts=1, unless=(KeyError,))
    handlers = [lambda: 1 / 0, lambda: {}["key"], lambda ctx: ctx.invoke_and_wait("child", child)]
    tasks = [app.task(it, name=f"task {n}", retry=once) for n, it in enumerate(handlers)]
    handles = [task.invoke() for task in tasks]
    drain()

    assert [cause_of(handle) for handle in handles] == [None] * 3


@pytest.mark.parametrize("is_cleared", [True, False])
def test_a_cause_does_not_outlast_a_retry(app, drain, engine, is_cleared):
    """Release 0.2.0 retries and supersedes without knowing of the column."""
    handle = app.invoke(app.task(decline), dedupe_key="order")
    drain()
    with engine.begin() as conn:
        query = "SELECT CAST(permanent_error AS text) FROM durable.executions"
        stale = conn.exec_driver_sql(query).scalar()
    app.retry(handle)
    app.invoke("decline", dedupe_key="order", supersede=True)
    with engine.begin() as conn:
        assert conn.exec_driver_sql(query).scalars().all() == [None, None]
        if not is_cleared:
            left = "UPDATE durable.executions SET permanent_error = CAST(%s AS json)"
            conn.exec_driver_sql(left, (stale,))

    assert cause_of(handle) is None


def test_a_waiter_that_lacks_the_class_gets_the_nearest_that_it_has(app, drain, rewrite):
    handle = app.task(decline).invoke()
    drain()

    rewrite(f"{__name__}:Declined", "payments:Refused")
    assert (type(cause := cause_of(handle)), cause.code) == (PaymentError, "funds")
    rewrite(f"{__name__}:PaymentError", "payments:Error")
    assert (type(cause := cause_of(handle)), cause.code) == (PermanentError, "funds")


def test_a_class_that_a_deploy_has_renamed_blocks_its_waiter(app, drain, engine, clock):
    child, refund = app.task(decline), app.task(lambda charge: None, name="refund")

    @app.task
    def parent(ctx):
        error = caught(lambda: ctx.invoke_and_wait("card", child))
        if not isinstance(error.cause, Declined):
            raise error
        ctx.step("invoice", lambda: 7, compensate=refund)
        ctx.sleep("nap", "1h")

    handle = parent.invoke()
    drain()
    with engine.begin() as conn:
        conn.exec_driver_sql(
            "UPDATE durable.steps SET result = "
            "CAST(replace(CAST(result AS text), ':Declined', ':Refused') AS json)"
        )
    clock.advance("1h")

    [problem] = app.check()
    drain()

    assert ":Refused" in problem.reason
    assert ":Refused" in app.get_execution(handle).blocked_reason
    assert app.list_executions(task="refund") == []


def test_a_failure_can_be_sent_to_another_process_with_its_cause(app, drain):
    handle = app.task(decline).invoke()
    drain()

    error = caught(lambda: handle.result(0))

    assert pickle.loads(pickle.dumps(error)).cause == DECLINED


def test_a_field_that_cannot_be_read_troubles_only_a_waiter_that_asks(app, drain, rewrite):
    @app.task
    def child():
        raise PaymentError(Card("4242"))

    failed = child.invoke()
    drain()
    rewrite(f"{__name__}:Card", "payments:Plastic")

    @app.task
    def parent(ctx, asks: bool):
        error = caught(lambda: ctx.wait_for_result("wait", failed))
        return repr(error.cause) if asks else "caught"

    catches, asks = parent.invoke(False), parent.invoke(True)
    drain()

    assert catches.result(0) == "caught"
    assert "payments:Plastic" in app.get_execution(asks).blocked_reason
    with pytest.raises(InvalidValue, match="payments:Plastic"):
        cause_of(failed)


def test_a_secret_in_a_cause_is_stored_encrypted(app, drain, engine):
    app.use_keys([Fernet.generate_key().decode()])

    @app.task
    def log_in(password: SecretStr):
        raise PaymentError(f"{password.get_secret_value()} is wrong")

    handle = log_in.invoke("correct horse")
    drain()
    with engine.begin() as conn:
        row = conn.exec_driver_sql("SELECT CAST(e AS text) FROM durable.executions e").scalar()

    assert "correct horse" not in row
    assert cause_of(handle).args == ("correct horse is wrong",)
