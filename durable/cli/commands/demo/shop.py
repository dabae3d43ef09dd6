"""The demo's app. Each step signs a journal, so that the database shows who ran it how often."""

import os
from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy.orm import Session

from durable.app import Durable
from durable.runtime.replay.context import Context

STEPS = ("reserve", "charge", "pack", "ship")
WAREHOUSE_DOOR = 1  # an advisory lock, which the demo holds until it has killed a worker

app = Durable()
journal = sa.Table(
    "journal",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("order", sa.Integer),
    sa.Column("step", sa.Text),
    sa.Column("pid", sa.Integer),
    sa.Column("supervisor", sa.Integer),
)


@dataclass
class Order:
    number: int
    cents: int


@app.task(queue="orders")
def fulfil(ctx: Context, order: Order) -> str:
    ctx.transaction("reserve", reserve, order)
    ctx.step("charge", charge, order)
    parcel = ctx.step("pack", pack, order)
    return ctx.step("ship", ship, order, parcel)


def reserve(session: Session, order: Order) -> None:
    session.execute(_entry(order, "reserve"))


def charge(order: Order) -> int:
    _sign(order, "charge")
    return order.cents


def pack(order: Order) -> str:
    _sign(order, "pack")
    with app.database.engine.begin() as conn:
        conn.execute(sa.select(sa.func.pg_advisory_xact_lock_shared(WAREHOUSE_DOOR)))
    return f"parcel {order.number}"


def ship(order: Order, parcel: str) -> str:
    _sign(order, "ship")
    return f"shipped {parcel}"


def _entry(order: Order, step: str) -> sa.Insert:
    return sa.insert(journal).values(
        order=order.number, step=step, pid=os.getpid(), supervisor=os.getppid()
    )


def _sign(order: Order, step: str) -> None:
    with app.database.engine.begin() as conn:
        conn.execute(_entry(order, step))
