"""Seeds of idempotency keys. A seed names a piece of work, and not the row that stands for it.

A failover or a restore can lose a row, which is then created again under another id. Its seed comes
from whatever started it, so its steps get the keys that they had, and a provider acts only once.
"""

import json
import re
from hashlib import blake2b
from uuid import UUID

from durable.values.encoding.secrets import without_secrets

_PUNCTUATION = re.compile(r"[\[\]{},]")


def derived(seed: UUID, *parts: str | int | None, payload: str | None = None) -> UUID:
    """Copies of a database must agree on it whatever releases they run, so it may never change."""
    # A secret is encrypted differently each time, and each process orders a set in its own way.
    pieces = sorted(_PUNCTUATION.split(without_secrets(payload or "")))
    text = json.dumps([parts, pieces])
    return UUID(bytes=blake2b(text.encode(), digest_size=16, key=seed.bytes).digest())
