"""Stands in for a payment provider: each call commits by itself, and is safe to repeat."""

import hmac

from django.conf import settings

from shop.models import Charge


def charge(reference: str, cents: int, idempotency_key: str) -> str:
    """Charges once for each key, and gives the charge's id."""
    details = {"reference": reference, "cents": cents}
    return Charge.objects.get_or_create(id=idempotency_key, defaults=details)[0].id


def refund(charge: str) -> None:
    Charge.objects.filter(id=charge).update(refunded=True)


def signature(body: bytes) -> str:
    return hmac.new(settings.WEBHOOK_SECRET.encode(), body, "sha256").hexdigest()
