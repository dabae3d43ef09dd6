"""Seeds of idempotency keys. A seed names a piece of work, and not the row that stands for it.

A failover or a restore can lose a row, which is then created again under another id. Its seed comes
from whatever started it, so its steps get the keys that they had, and a provider acts only once.
"""

import json
from hashlib import blake2b
from uuid import UUID

from durable.values.encoding.secrets import without_secrets


def derived(seed: UUID, *parts: str | int | None) -> UUID:
    """Stored seeds depend on this, so it must give the same for ever."""
    # A secret is encrypted differently each time.
    text = without_secrets(json.dumps(parts))
    return UUID(bytes=blake2b(text.encode(), digest_size=16, key=seed.bytes).digest())
