"""Stands in for a payment provider."""

from agent.models import Payout


def pay_back(cents: int, idempotency_key: str) -> None:
    """Pays once for each key."""
    Payout.objects.get_or_create(id=idempotency_key, defaults={"cents": cents})
