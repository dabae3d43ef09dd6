"""Scenes, each set up once for a test to look at from many sides."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from random import Random
from types import SimpleNamespace
from uuid import uuid4

from sqlalchemy.orm import Session

from durable import PermanentError, Retry, Worker
from durable.testing import factories

LONG_QUEUE = "warehouse-" + "northern-district-" * 6


def add_worker(engine, *, expires_in=timedelta(minutes=5), **fields):
    """A registration with no process behind it. Its lease lasts five minutes from a renewal."""
    with Session(engine, expire_on_commit=False) as session, factories.saving_to(session):
        worker = factories.WorkerFactory(**fields)
        factories.LeaseFactory(name=worker.lease_name, expires_at=datetime.now(UTC) + expires_in)
        session.commit()
    return worker


def incident(app):
    """The bank is down, one order's parcel keeps failing, and then every worker has stopped."""
    bank = SimpleNamespace(is_up=False)

    def pay(order):
        if not bank.is_up:
            raise PermanentError(f"the bank refused payment {order}: it is down")
        return f"ch_{order}"

    @app.task(queue="bank")
    def refund(ctx, charge):
        ctx.sleep("clearing", "1d") if charge == "slow" else ctx.step("refund", pay, 1)

    @app.task(queue="bank")
    def charge(ctx, order):
        ctx.step("quote", int)
        return ctx.step("pay", pay, order)

    @app.task(queue="bank")
    def resell(ctx, how):
        ctx.step("charge", lambda: how, compensate=refund)
        raise PermanentError(f"out of stock ({how})")

    @app.task(queue=LONG_QUEUE, retry=Retry(delay="1h"))
    def pack(ctx, parcel):
        if parcel == 70:
            ctx.step("print label", lambda: 1 / 0)
        ctx.sleep("shelf", "1d")

    @app.task(queue="orders")
    def fulfil(ctx):
        ctx.step("charge", lambda: "ch_1042", compensate=refund)
        ctx.wait_for_all("parcels", ctx.invoke_many("pack", pack, range(80)))

    @app.task(queue="orders")
    def approve(ctx):
        ctx.invoke("notify", charge, 9, delay="30m")
        return ctx.wait_for_event("approval", "approved", match={"order": 7}, timeout="2d")

    @app.task(queue="bank")
    def gather(ctx):
        ctx.wait_for_all("both", ctx.invoke_many("start", resell, ["slow"]))

    app.schedule("nightly", charge, 4, cron="0 3 1 1 *", timezone="Asia/Tokyo")
    scene = SimpleNamespace(
        bank=bank,
        charges=app.invoke_many(charge, [101, 102]),
        undone=app.invoke(resell, "quick"),
        gather=app.invoke(gather),
        order=app.invoke(fulfil, meta={"order": 1042, "skus": ["a1", "b2"]}),
        approval=app.invoke(approve),
        nightly=app.run_schedule("nightly"),
    )
    Worker(app).drain()
    scene.slow_refund, scene.failed_refund = (
        app.list_executions(task=refund, status=status)[0] for status in ("waiting", "failed")
    )
    return scene


def order_on_its_way(app, clock):
    """It has been paid for, and has waited 38 minutes for a courier."""
    send_receipt = app.task(lambda: None, name="send_receipt", queue="mail")
    print_label = app.task(lambda: None, name="print_label", queue="warehouse")

    @app.task(queue="warehouse")
    def book_courier(ctx):
        ctx.wait_for_event("booked", "courier.booked", match={"order": 1042}, timeout="4h")

    @app.task(queue="warehouse")
    def ship(ctx):
        ctx.invoke_and_wait("label", print_label)
        ctx.invoke_and_wait("courier", book_courier)

    @app.task(queue="orders")
    def fulfil(ctx, order):
        ctx.step("reserve", int)
        ctx.step("charge", int)
        ctx.wait_for_event("payment", "payment.settled")
        ctx.invoke("receipt", send_receipt)
        ctx.sleep("cool-off", "15m")
        ctx.invoke_and_wait("shipping", ship, timeout="2d")

    order = {"order": 1042, "items": [{"sku": "LAMP-2", "quantity": 1}], "total": Decimal("89.90")}
    handle = app.invoke(fulfil, order, dedupe_key="order-1042", meta={"order": 1042})
    Worker(app).drain()
    clock.advance("9m")
    app.emit("payment.settled", to=handle)
    for wait in ("15m", "38m"):
        Worker(app).drain()
        clock.advance(wait)
    return handle


def busy_hour(engine, now):
    """Orders failed for a while, and the warehouse's worker died twelve minutes ago."""
    dice, make = Random(1), factories.ExecutionFactory
    live = add_worker(engine, host="worker-1", queues=["mail", "orders"])
    add_worker(engine, host="worker-2", queues=["warehouse"], expires_in=timedelta(minutes=-1))
    with Session(engine) as session, factories.saving_to(session):

        def add(count, queue, minutes_ago=0, **fields):
            at = now - timedelta(minutes=minutes_ago)
            session.add_all(make.build_batch(count, queue=queue, created_at=at, **fields))

        for ago in range(61):
            add(dice.randint(5, 10), "mail", ago, completed=True)
            add(dice.randint(16, 22), "orders", ago, completed=True)
            add(dice.randint(3, 8) * (22 < ago < 30), "orders", ago, failed=True)
            add(dice.randint(8, 12), "warehouse", ago, completed=ago > 12)
        add(3, "mail", running=True, worker_id=live.id)
        add(27, "mail", run_at=now + timedelta(hours=1))
        add(9, "orders", running=True, worker_id=live.id)
        add(341, "orders", waiting=True)
        undoes = {"parent_id": uuid4(), "role": "compensation", "origin": {"compensates": "charge"}}
        add(1, "orders", 25, failed=True, **undoes)
        session.commit()
