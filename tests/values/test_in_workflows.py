"""Values on their way through a worker."""

import functools
import sys
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field, make_dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from textwrap import dedent
from types import ModuleType
from typing import Annotated
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pydantic
import pytest
import sqlalchemy as sa
from pydantic import BaseModel, Field
from sqlalchemy.orm import Session

from durable import Durable, PermanentError, StepFailed, Worker

BERLIN = ZoneInfo("Europe/Berlin")


@dataclass
class Charge:
    id: UUID
    total: Decimal


CHARGE = Charge(UUID(int=1), Decimal("19.90"))


@pytest.fixture
def finish(drain, clock):
    """Run through one sleep, and give the result."""

    def finish(handle):
        drain()
        clock.advance("2d")
        drain()
        return handle.result(0)

    return finish


@pytest.fixture(params=["by task", "by name"])
def invoke(request, app, url):
    """By name, it comes from a service that has not declared the task."""
    with closing(Durable(url)) as other:
        if request.param == "by task":
            yield app.invoke
        else:
            yield lambda task, payload: other.invoke(task.name, payload)


def test_an_unannotated_step_may_return_a_dataclass(app, finish):
    calls = []

    @app.task
    def dun(ctx):
        for attempt in range(4):
            try:
                charge = ctx.step(f"charge-{attempt}", lambda: calls.append(1) or CHARGE)
            except StepFailed:
                continue
            ctx.sleep("settle", "1d")
            return "paid", charge
        return "unpaid", None

    assert (finish(app.invoke(dun)), calls) == (("paid", CHARGE), [1])


def test_a_class_that_the_handler_defines_is_its_own_on_every_run(app, finish):
    @app.task
    def workflow(ctx):
        @dataclass
        class Local:
            n: int

        local = ctx.step("make", lambda: Local(1))
        ctx.sleep("nap", "1d")
        return local == Local(1)

    assert finish(app.invoke(workflow)) is True


def test_classes_reach_a_waiting_parent_and_a_compensation(app, drain):
    seen = []
    child = app.task(lambda ctx: CHARGE, name="child")
    refund = app.task(lambda ctx, charge: seen.append(charge), name="refund")

    @app.task
    def parent(ctx):
        charges = ctx.wait_for_all("all", [ctx.invoke("child", child)])
        ctx.step("charge", lambda: charges[0], compensate=refund)
        raise PermanentError("out of stock")

    handle = app.invoke(parent)
    drain()

    assert seen == [CHARGE]
    assert "$durable" not in repr([step.result for step in app.get_execution(handle).steps])


def test_a_datetime_keeps_its_zone(app, finish, invoke):
    def same(moment) -> datetime:
        return moment

    @app.task
    def workflow(ctx, start: datetime):
        again = ctx.step("same", same, start)
        ctx.sleep("nap", "1d")
        return [(moment + timedelta(days=1)).astimezone(BERLIN).hour for moment in (start, again)]

    assert finish(invoke(workflow, datetime(2027, 3, 27, 9, tzinfo=BERLIN))) == [9, 9]


class Patch(BaseModel):
    name: str | None = None
    email: str | None = None
    phone: str | None = None


def test_a_model_keeps_its_set_fields(app, finish, invoke):
    @app.task
    def update(ctx, patch: Patch):
        ctx.sleep("nap", "1d")
        return patch.model_dump(exclude_unset=True)

    assert finish(invoke(update, Patch(email="a@b.c"))) == {"email": "a@b.c"}


def test_a_payload_is_validated_once_so_it_may_expire(app, finish, invoke):
    validations = []

    def only_once(note):
        validations.append(note)
        assert len(validations) == 1
        return note

    class Reminder(BaseModel):
        at: pydantic.FutureDatetime
        note: Annotated[str, pydantic.AfterValidator(only_once)]

    @app.task
    def remind(ctx, reminder: Reminder):
        ctx.sleep_until("due", reminder.at)
        return reminder.note

    at = datetime.now(BERLIN) + timedelta(days=1)
    handle = invoke(remind, {"at": at, "note": "hi"})
    Worker(app).drain()
    # pydantic reads the real clock, so the stored time is moved into its past.
    past = "replace(payload::text, :year, '\"2020-')::json"
    with app.database.engine.begin() as conn:
        update = sa.text(f"UPDATE durable.executions SET payload = {past} RETURNING payload->>'at'")
        assert conn.scalar(update, {"year": f'"{at.year}-'}).startswith("2020")

    assert finish(handle) == "hi"


def test_a_field_that_a_deploy_adds_is_the_same_on_every_replay(url, clock):
    seen = []

    def deploy(*added):
        cls = make_dataclass("Order", [("id", int), *added])
        app = Durable(url)

        @app.task
        def workflow(ctx, order: cls):
            result = ctx.step("copy", lambda: order, returns=cls)
            seen.append((getattr(order, "key", None), getattr(result, "key", None)))
            for n in range(3):
                ctx.sleep(f"nap-{n}", "1d")

        return closing(app)

    with deploy() as app:
        app.invoke("workflow", {"id": 7})
        Worker(app).drain()
    with deploy(("key", UUID, field(default_factory=uuid4))) as app:
        for _ in range(3):
            clock.advance("1d")
            Worker(app).drain()

    assert (len(seen), len(set(seen[1:]))) == (4, 1)
    assert {type(key) for key in seen[1]} == {UUID}


def test_results_that_pydantic_could_not_read_back_come_back(app, finish):
    class Reply(BaseModel):
        order: int = Field(validation_alias="orderId")

    cases = [(Reply, Reply(orderId=7)), (Iterable[int], [1]), (Reply, Reply.model_construct())]
    cases.append((Reply, Reply.model_construct(orderId="unknown")))

    @app.task
    def workflow(ctx):
        steps = [ctx.step(str(n), lambda v: v, v, returns=t) for n, (t, v) in enumerate(cases)]
        ctx.sleep("nap", "1d")
        return steps

    assert repr(finish(app.invoke(workflow))) == repr([value for _, value in cases])


def test_sql_reads_a_payloads_fields_and_its_numbers_stay_exact(app, engine, drain, invoke):
    @app.task
    def pay(ctx, charge: Charge):
        return charge.total

    exact, handle = "1.123456789012345678", invoke(pay, CHARGE)
    with engine.begin() as conn:
        read = conn.execute(
            sa.text("SELECT payload->>'id', payload->>'total' FROM durable.executions")
        )
        assert read.all() == [(str(CHARGE.id), "19.90")]
        raw = f'{{"id": "{CHARGE.id}", "total": {exact}}}'
        write = (
            "UPDATE durable.executions SET payload = CAST(:raw AS json), payload_checked = false"
        )
        conn.execute(sa.text(write), {"raw": raw})
    drain()

    assert handle.result(0) == Decimal(exact)


def supplies_last(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, db="db", **kwargs)

    return wrapper


def supplies_second(fn):
    return functools.wraps(fn)(lambda ctx, *args: fn(ctx, "db", *args))


def supplies_first(fn):
    return functools.wraps(fn)(lambda context, given: fn("db", context, given))


def test_a_decorator_may_supply_arguments(app, drain):
    @supplies_last
    def last(ctx, charge: Charge, db):
        return charge, db

    @supplies_last
    def keyword(ctx, charge: Charge, *, db):
        return charge, db

    @supplies_second
    def second(ctx, db: Session, charge: Charge):
        return charge, db

    @supplies_last
    @functools.wraps(last.__wrapped__)
    def stacked(*args, **kwargs):
        return last.__wrapped__(*args, **kwargs)

    @supplies_first
    def first(db, ctx, charge: Charge):
        return charge, db

    @app.task
    @supplies_last
    def no_payload(ctx, db: Session):
        return db

    stacked.__name__ = "stacked"
    tasks = [app.task(handler) for handler in (last, keyword, second, stacked, first)]
    handles = [app.invoke(task, vars(CHARGE)) for task in tasks] + [app.invoke(no_payload)]
    drain()

    assert [handle.result(0) for handle in handles] == [(CHARGE, "db")] * 5 + ["db"]


@pytest.mark.parametrize("header", ["from __future__ import annotations", ""])
def test_a_hint_may_be_imported_only_for_type_checking(app, finish, invoke, monkeypatch, header):
    if not header and sys.version_info < (3, 14):
        pytest.skip("annotations are lazy from Python 3.14")
    source = """
        from dataclasses import dataclass
        from decimal import Decimal
        from typing import TYPE_CHECKING, NamedTuple
        from typing_extensions import TypedDict

        if TYPE_CHECKING:
            import stripe
            from durable import Context

        class Extras(TypedDict):
            tip: Decimal
            source: stripe.Source | None

        @dataclass
        class Order:
            total: Decimal
            extras: Extras
            card: stripe.Card[int] | None = None

        class Receipt(NamedTuple):
            total: Decimal
            charge: stripe.Charge

        def charge(order: Order, client: stripe.Client = None) -> Receipt:
            return Receipt(order.total + order.extras["tip"], {"id": "ch_1"})

        def pay(ctx: Context, order: Order) -> stripe.Outcome:
            receipt = ctx.step("charge", charge, order)
            ctx.sleep("nap", "1d")
            return receipt.total, receipt.charge
    """
    module = ModuleType("lazy_shop")
    monkeypatch.setitem(sys.modules, "lazy_shop", module)
    exec(header + dedent(source), vars(module))

    handle = invoke(app.task(module.pay), {"total": "5", "extras": {"tip": "1", "source": "s"}})

    assert finish(handle) == (Decimal(6), {"id": "ch_1"})


def test_a_tick_and_a_dead_letter_do_not_validate_a_payload_again(app, drain, clock):
    @dataclass
    class Price:
        amount: int

        def __post_init__(self):
            self.amount *= 100

    seen = []

    @app.task
    def give_up(ctx, price: Price):
        seen.append(price.amount)

    @app.task(dead_letter=give_up)
    def bill(ctx, price: Price):
        seen.append(price.amount)
        raise PermanentError

    app.schedule("nightly", bill, {"amount": 5}, cron="0 0 * * *")
    clock.advance("1d")
    drain()

    assert seen == [500, 500]
