"""Seeds of idempotency keys. A seed names a piece of work, and not the row that stands for it.

A failover or a restore can lose a row, which is then created again under another id. Its seed comes
from whatever started it, so its steps get the keys that they had, and a provider acts only once.
"""

import json
from hashlib import blake2b
from uuid import UUID

from durable.values.encoding.secrets import without_secrets

Source = tuple[UUID, *tuple[str | int, ...]]
"""The first arguments of `derived`: an execution's seed, and what names one of its steps."""


def derived(seed: UUID, *parts: str | int | None, payload: str | None = None) -> UUID:
    """Copies of a database must agree on it whatever releases they run, so it may never change."""
    text = without_secrets(payload or "")  # a secret is encrypted differently each time
    try:
        text = _in_any_order(json.loads(text))
    except (ValueError, RecursionError):  # SQL can store JSON that Python cannot read
        text = ascii(text)
    digest = blake2b(f"{parts!a}{text}".encode(), digest_size=16, key=seed.bytes)
    return UUID(bytes=digest.digest())


def _in_any_order(value: object) -> str:
    """A set is stored as a list, in an order that differs from process to process."""
    if isinstance(value, list):
        return f"[{','.join(sorted(map(_in_any_order, value)))}]"
    if isinstance(value, dict):
        fields = [f"{key!a}:{_in_any_order(item)}" for key, item in value.items()]
        return f"{{{','.join(sorted(fields))}}}"
    return ascii(value)
