import uuid
from datetime import date

from sqlalchemy import JSON, ForeignKey, Identity
from sqlalchemy.orm import Mapped, mapped_column, relationship

from shop.extensions import db


class Product(db.Model):
    sku: Mapped[str] = mapped_column(primary_key=True)
    cents: Mapped[int]
    stock: Mapped[int]


class Order(db.Model):
    id: Mapped[uuid.UUID] = mapped_column(primary_key=True, default=uuid.uuid4)
    sku: Mapped[str] = mapped_column(ForeignKey(Product.sku))
    status: Mapped[str] = mapped_column(default="placed")
    execution_id: Mapped[uuid.UUID | None]

    product: Mapped[Product] = relationship()


class Invoice(db.Model):
    id: Mapped[int] = mapped_column(primary_key=True)
    customer: Mapped[str] = mapped_column(index=True)
    day: Mapped[date]
    description: Mapped[str]
    cents: Mapped[int]
    status: Mapped[str] = mapped_column(default="open")


class Listing(db.Model):
    """What another seller offers through the shop."""

    seller: Mapped[str] = mapped_column(primary_key=True)
    sku: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str]
    cents: Mapped[int]
    upload_number: Mapped[int]


class Upload(db.Model):
    id: Mapped[uuid.UUID] = mapped_column(primary_key=True, default=uuid.uuid4)
    number: Mapped[int] = mapped_column(Identity())  # a newer upload has a higher one
    seller: Mapped[str]
    rows: Mapped[int]  # the good ones
    problems: Mapped[list[str]] = mapped_column(JSON, deferred=True)  # one for each bad row
    imported: Mapped[int] = mapped_column(default=0)
    outdated: Mapped[int] = mapped_column(default=0)  # of those, how many a newer upload had set
    execution_id: Mapped[uuid.UUID | None]


class Chunk(db.Model):
    """Rows of an upload that have not been imported yet."""

    id: Mapped[int] = mapped_column(primary_key=True)
    upload_id: Mapped[uuid.UUID] = mapped_column(ForeignKey(Upload.id), index=True)
    rows: Mapped[list[dict]] = mapped_column(JSON)

    upload: Mapped[Upload] = relationship()


class Charge(db.Model):
    """The books of the payment provider that `payments` stands in for."""

    id: Mapped[str] = mapped_column(primary_key=True)
    reference: Mapped[str]
    cents: Mapped[int]
    refunded: Mapped[bool] = mapped_column(default=False)
