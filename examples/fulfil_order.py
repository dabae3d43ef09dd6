"""Reserve stock, charge a card, await the payment and ship; or undo it all.

DURABLE_DATABASE_URL=postgresql://localhost/shop python examples/fulfil_order.py
"""

from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from durable import Context, Durable, PermanentError, Retry, Worker

app = Durable()


class Base(DeclarativeBase):
    pass


class Reservation(Base):
    __tablename__ = "example_reservations"

    id: Mapped[int] = mapped_column(primary_key=True)
    item: Mapped[str]


@dataclass
class Order:
    id: int
    item: str


@dataclass
class Charge:
    id: str


class NotPaid(PermanentError):
    pass


def reserve_stock(session: Session, order: Order) -> int:
    session.add(reservation := Reservation(item=order.item))
    session.flush()
    return reservation.id


charges: dict[str, Charge] = {}  # a payment provider's books


def charge_card(order: Order, idempotency_key: str) -> Charge:
    """A crash may repeat a step, so the provider charges only once for each key."""
    if idempotency_key not in charges:
        charges[idempotency_key] = Charge(f"charge-{order.id}")
        print(f"charged order {order.id}")
    return charges[idempotency_key]


@app.task(queue="orders")
def release_stock(ctx: Context, reservation_id: int) -> None:
    def release(session: Session) -> None:
        session.execute(sa.delete(Reservation).filter_by(id=reservation_id))

    ctx.transaction("release", release)
    print("released the stock")


@app.task(queue="orders")
def refund(ctx: Context, charge: Charge) -> None:
    print(f"refunded {charge.id}")


@app.task(queue="warehouse")
def ship(ctx: Context, order: Order) -> str:
    return f"{order.item} shipped"


@app.task(queue="orders", retry=Retry(attempts=5))
def fulfil(ctx: Context, order: Order) -> str:
    ctx.transaction("reserve", reserve_stock, order, compensate=release_stock)
    charge = ctx.step("charge", lambda: charge_card(order, ctx.idempotency_key), compensate=refund)

    paid = ctx.subscribe("paid", "payment.settled", match={"charge": charge.id})
    disputed = ctx.subscribe("disputed", "payment.disputed", match={"charge": charge.id})
    winner = ctx.wait_for_any("payment", {"paid": paid, "disputed": disputed}, timeout="30m")
    if winner.key != "paid":
        raise NotPaid(order.id)
    return ctx.invoke_and_wait("ship", ship, order, timeout="2d")


def main() -> None:
    app.migrate()
    with app.database.engine.begin() as conn:
        conn.execute(sa.schema.CreateTable(Base.metadata.sorted_tables[0], if_not_exists=True))

    for order, webhook in [(Order(1, "lamp"), "settled"), (Order(2, "sofa"), "disputed")]:
        handle = app.invoke(fulfil, order, meta={"order": order.id})
        app.emit(f"payment.{webhook}", {"charge": f"charge-{order.id}"})
        Worker(app).drain()
        execution = app.get_execution(handle)
        print(f"order {order.id} {execution.status}: {execution.result or execution.error}")


if __name__ == "__main__":
    main()
