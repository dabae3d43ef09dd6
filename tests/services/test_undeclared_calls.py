"""A call to a task that its entity lacks is refused, or else holds its line for a stated time."""

from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import pytest
import sqlalchemy as sa

from durable import (
    Durable,
    ExecutionFailed,
    InvalidValue,
    Invocation,
    PermanentError,
    Worker,
    services,
)
from durable.services.entities.undeclared import overdue_calls
from durable.sql.contention import INDEX_PLANS, apply_settings
from durable.testing import drain

REFUSAL = 'entity "account" has no task "account.lok": use one of account.lock, or start'


@dataclass
class Account:
    log: list[str] = field(default_factory=list)


def note(ctx, entry):
    if entry == "slow":
        ctx.sleep("nap", "1m")
    ctx.state.log.append(entry)


def fail_after_a_step(ctx, undo):
    ctx.step("charge", lambda: "charge", compensate=undo)
    raise PermanentError


@pytest.fixture
def release(url):
    with ExitStack() as stack:

        def make(*names):
            app = stack.enter_context(closing(Durable(url)))
            accounts = app.entity("account", Account)
            for name in names:
                accounts.task(note, name=name)
            return app

        yield make


def call(app, name, entry=None):
    return app.invoke(f"account.{name}", entry or name, entity_id="a")


def log(app):
    return (app.get_state("account", "a") or Account()).log


def test_an_app_that_has_the_entity_refuses_it(release):
    app = release("lock")
    with pytest.raises(InvalidValue, match=REFUSAL):
        call(app, "lok")

    caller = app.task(lambda ctx: ctx.invoke("it", "account.lok", entity_id="a").id, name="caller")
    handle = app.invoke(caller)
    drain(app)
    with pytest.raises(ExecutionFailed, match=REFUSAL):
        handle.result(0)
    assert app.list_executions(entity_id="a") == []


def test_any_caller_is_refused_once_a_worker_has_declared_the_entity(app, engine, release):
    drain(bank := release("lock"))
    with pytest.raises(InvalidValue, match=REFUSAL):
        call(app, "lok")
    with engine.begin() as conn:
        with pytest.raises(InvalidValue, match=REFUSAL):
            services.invoke(conn, "account.lok", entity_id="a")
        services.invoke(conn, "account.lock", "python", entity_id="a")
    sql = sa.text("""SELECT durable.invoke(:task, '"sql"', entity_id => 'a')""")
    with pytest.raises(sa.exc.DataError, match=REFUSAL), engine.begin() as conn:
        conn.execute(sql, {"task": "account.lok"})
    with engine.begin() as conn:
        conn.execute(sql, {"task": "account.lock"})
        conn.execute(sql, {"task": "acc.lok"})  # another entity, whose workers are yet to start
    call(release("freeze"), "lock", "an app with only some of the tasks")

    drain(bank)
    assert log(bank) == ["python", "sql", "an app with only some of the tasks"]


def test_a_name_that_got_through_holds_the_line_for_an_hour(app, release, clock):
    typos = [call(app, name) for name in ("lok", "lock", "lok", "lock")][::2]
    bank = release("lock")
    drain(bank)
    clock.advance("59m")
    drain(bank)
    assert log(bank) == []
    assert "it may hold its line until" in app.explain(typos[0])

    clock.advance("1m")
    drain(bank)

    assert log(bank) == ["lock", "lock"]
    for typo in typos:
        with pytest.raises(ExecutionFailed, match=r'no worker has task "account\.lok"'):
            typo.result(0)


def test_a_call_that_is_sent_early_keeps_its_order(release, clock):
    old, new = release("lock"), release("lock", "freeze")
    drain(old)
    call(new, "freeze")
    call(old, "lock")
    drain(old)
    clock.advance("23h")
    drain(old)

    drain(new)

    assert log(new) == ["freeze", "lock"]


def test_no_call_fails_while_the_entitys_workers_are_down(app, release, clock):
    call(app, "lock")
    app.task(lambda ctx: None, name="other")
    drain(app)
    clock.advance("30d")
    drain(app)

    drain(bank := release("lock"))

    assert log(bank) == ["lock"]


@pytest.mark.parametrize("has_shipped", [False, True])
def test_after_a_rollback_a_call_waits_a_day_and_can_be_retried(release, clock, has_shipped):
    old, new = release("lock"), release("lock", "freeze")
    drain(new if has_shipped else old)
    freeze, _ = call(new, "freeze"), call(old, "lock")
    if has_shipped:
        clock.advance("30d")  # the day counts from the rollback
    for _ in range(2):
        drain(old)
        assert log(old) == []
        clock.advance("13h")

    drain(old)
    assert log(old) == ["lock"]
    new.retry(freeze)
    drain(new)
    assert log(old) == ["lock", "freeze"]


def test_a_task_that_a_live_worker_has_is_waited_for(release, clock, start_worker):
    old, new = release("lock"), release("lock", "freeze")
    start_worker(new, queues=["other"])
    freeze = call(new, "freeze")
    for _ in range(2):
        drain(old)
        clock.advance("2d")
    drain(old)

    assert old.get_execution(freeze).status == "pending"


def test_a_call_that_has_begun_waits_for_its_code(release, clock):
    old, new = release("lock"), release("lock", "freeze")
    call(new, "freeze", "slow")
    drain(new)
    for _ in range(3):
        clock.advance("2d")
        drain(old)

    drain(new)

    assert log(new) == ["slow"]


@pytest.mark.parametrize("typo", ["till.unlok", "unlok"])
def test_a_misspelt_compensation_holds_the_line_for_a_day(release, clock, typo):
    bank = release("lock")
    bank.task(fail_after_a_step, name="order")
    bank.entity("till", Account).task(fail_after_a_step)
    bank.invoke("order", typo)
    bank.invoke("till.fail_after_a_step", typo, entity_id="a")
    behind = bank.invoke("till.fail_after_a_step", None, entity_id="a")
    for _ in range(2):
        drain(bank)
        assert bank.get_execution(behind).status == "pending"
        clock.advance("13h")

    drain(bank)

    assert bank.get_execution(behind).status == "failed"
    [owed] = bank.list_executions(owed=True, status="failed")
    assert (owed.task, owed.entity_id) == (typo, "a")
    assert [each.entity_id for each in bank.list_executions(status="pending")] == [None]


def test_a_compensation_that_some_release_has_waits_for_its_code(release, clock):
    old, new = release("lock"), release("lock")
    for app in (old, new):
        tills = app.entity("till", Account)
        tills.task(fail_after_a_step)
    tills.task(note)
    drain(new)
    old.invoke("till.fail_after_a_step", "till.note", entity_id="a")
    for _ in range(3):
        drain(old)
        clock.advance("2d")

    drain(new)

    assert new.get_state("till", "a").log == ["charge"]


def test_looking_for_them_passes_over_the_backlog_of_another_workers_task(release, engine):
    old, new = release("lock"), release("lock", "freeze")
    new.pause_queue("default")
    new.invoke_many("account.freeze", [Invocation("it", entity_id=n) for n in range(300)])
    drain(new)
    read = sa.text("""
        SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables
        WHERE relname = 'executions'
    """)

    with Worker(new), engine.begin() as conn:
        apply_settings(conn, INDEX_PLANS)
        before = conn.scalar(read)
        assert overdue_calls(conn, old.tasks, ()) == []
        assert conn.scalar(read) - before < 30
