import click
from flask import Blueprint, abort

from shop import payments
from shop.extensions import db, durable
from shop.models import Order, Product
from shop.tasks import fulfil

shop = Blueprint("shop", __name__)


@shop.post("/products/<sku>/checkout")
def checkout(sku):
    order = Order(product=db.get_or_404(Product, sku))
    db.session.add(order)
    db.session.flush()
    order.execution_id = durable.invoke(fulfil, order.id, session=db.session).id
    db.session.commit()  # the order and its workflow, or neither
    return show(order.id), 201


@shop.get("/orders/<uuid:order_id>")
def show(order_id):
    order = db.get_or_404(Order, order_id)
    return {"id": order.id, "status": order.status}


@shop.post("/orders/<uuid:order_id>/cancel")
def cancel(order_id):
    # Under this lock the order cannot ship between the check and the cancel.
    order = db.session.get(Order, order_id, with_for_update=True) or abort(404)
    if order.status not in ("placed", "paid"):
        abort(409, f"The order is {order.status}.")
    order.status = "cancelled"
    durable.cancel(order.execution_id, reason="Cancelled by the customer", session=db.session)
    db.session.commit()
    return show(order_id)


@shop.post("/webhooks/payments")
def payment_settled():
    notice = payments.read_webhook()
    # Providers deliver more than once, and sometimes before the workflow has begun to wait.
    durable.emit("payment.settled", notice, dedupe_key=notice["id"])
    return "", 204


@shop.cli.command("stock")
@click.argument("sku")
@click.argument("cents", type=int)
@click.argument("stock", type=int)
def set_stock(sku, cents, stock):
    """Add a product, or change its price and stock."""
    db.session.merge(Product(sku=sku, cents=cents, stock=stock))
    db.session.commit()
