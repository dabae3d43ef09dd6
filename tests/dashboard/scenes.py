"""An incident, set up once for a test to look at from many sides."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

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
