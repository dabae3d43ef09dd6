from uuid import UUID

from django.db.models import F

from durable import Context, PermanentError, Retry
from durable.integrations.django import app

from shop import payments
from shop.models import Order, Product


class OutOfStock(PermanentError):
    pass


@app.task(queue="orders")
def fulfil(ctx: Context, order_id: UUID) -> None:
    """If it fails, times out or is cancelled, the charge is refunded and the stock put back."""

    def advance(key: str, before: str, after: str) -> None:
        # It does nothing to an order that its customer has just cancelled.
        unchanged = Order.objects.filter(id=order_id, status=before)
        ctx.transaction(key, lambda _: unchanged.update(status=after))

    try:
        ctx.transaction("reserve", reserve, order_id, compensate=put_back)
    except OutOfStock:
        return advance("refuse", "placed", "out of stock")
    ctx.step("charge", charge_for, ctx, order_id, compensate=refund)
    ctx.wait_for_event("settled", "payment.settled", match={"order": order_id}, timeout="30m")
    advance("confirm", "placed", "paid")
    ctx.sleep("time to change one's mind", "1h")
    advance("ship", "paid", "shipped")


@app.task(queue="orders", retry=Retry(attempts=20))
def refund(ctx: Context, charge: str) -> None:
    ctx.step("refund", payments.refund, charge)


@app.task(queue="orders")
def put_back(ctx: Context, order_id: UUID) -> None:
    ctx.transaction("put back", release, order_id)


# A transaction's function is given a SQLAlchemy session first. Django's ORM has no need of it.
def reserve(_, order_id: UUID) -> UUID:
    sku = Order.objects.get(id=order_id).product_id
    if not Product.objects.filter(sku=sku, stock__gt=0).update(stock=F("stock") - 1):
        raise OutOfStock(sku)
    return order_id


def release(_, order_id: UUID) -> None:
    Order.objects.filter(id=order_id).update(status="cancelled")
    Product.objects.filter(order=order_id).update(stock=F("stock") + 1)


def charge_for(ctx: Context, order_id: UUID) -> str:
    cents = Product.objects.get(order=order_id).cents
    return payments.charge(str(order_id), cents, ctx.idempotency_key)
