from uuid import UUID

from sqlalchemy import update
from sqlalchemy.orm import Session

from durable import Context, PermanentError, Retry

from shop import payments
from shop.extensions import durable
from shop.models import Order, Product


class OutOfStock(PermanentError):
    pass


@durable.task(queue="orders")
def fulfil(ctx: Context, order_id: UUID) -> None:
    """If it fails, times out or is cancelled, the charge is refunded and the stock put back."""
    try:
        item = ctx.transaction("reserve", reserve, order_id, compensate=put_back)
    except OutOfStock:
        ctx.transaction("refuse", advance, order_id, "placed", "out of stock")
        return
    ctx.step(
        "charge",
        lambda: payments.charge(str(order_id), item["cents"], ctx.idempotency_key),
        compensate=refund,
    )
    ctx.wait_for_event("settled", "payment.settled", match={"order": order_id}, timeout="30m")
    ctx.transaction("confirm", advance, order_id, "placed", "paid")
    ctx.sleep("time to change one's mind", "1h")
    ctx.transaction("ship", advance, order_id, "paid", "shipped")


@durable.task(queue="orders", retry=Retry(attempts=20))
def refund(ctx: Context, charge: str) -> None:
    ctx.step("refund", payments.refund, charge)


@durable.task(queue="orders")
def put_back(ctx: Context, item: dict) -> None:
    ctx.transaction("put back", release, UUID(item["order"]))


def reserve(session: Session, order_id: UUID) -> dict:
    product = session.get_one(Order, order_id).product
    available = update(Product).where(Product.sku == product.sku, Product.stock > 0)
    if not session.execute(available.values(stock=Product.stock - 1)).rowcount:
        raise OutOfStock(product.sku)
    return {"order": str(order_id), "cents": product.cents}


def release(session: Session, order_id: UUID) -> None:
    order = session.get_one(Order, order_id)
    order.status = "cancelled"
    order.product.stock = Product.stock + 1


def advance(session: Session, order_id: UUID, before: str, after: str) -> None:
    """Does nothing to an order that its customer has just cancelled."""
    session.execute(update(Order).filter_by(id=order_id, status=before).values(status=after))
