"""Stands in for a payment provider: each call commits by itself, and is safe to repeat."""

import hmac

from flask import abort, current_app, request
from sqlalchemy import update
from sqlalchemy.dialects.postgresql import insert

from durable import PermanentError

from shop.extensions import db
from shop.models import Charge


class Declined(PermanentError):
    pass


def charge(reference: str, cents: int, idempotency_key: str, card: str | None = "visa") -> str:
    """Charges once for each key, and gives the charge's id."""
    with db.engine.begin() as provider:
        if provider.scalar(db.select(Charge.id).filter_by(id=idempotency_key)):
            return idempotency_key
        if card in (None, "expired"):
            raise Declined(f"the card is {card or 'missing'}")
        new = insert(Charge).values(id=idempotency_key, reference=reference, cents=cents)
        provider.execute(new.on_conflict_do_nothing())
    return idempotency_key


def refund(charge: str) -> None:
    with db.engine.begin() as provider:
        provider.execute(update(Charge).filter_by(id=charge).values(refunded=True))


def signature(body: bytes) -> str:
    return hmac.new(current_app.config["WEBHOOK_SECRET"].encode(), body, "sha256").hexdigest()


def read_webhook() -> dict:
    claimed = request.headers.get("Signature", "")
    if not hmac.compare_digest(claimed.encode(), signature(request.get_data()).encode()):
        abort(403)
    return request.json
