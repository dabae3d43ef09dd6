"""`match=` as hashes, so that equality on a payload's top-level fields can be indexed.

Tags map a hash of each field's name to a hash of its value. An event matches when its tags
contain the match's tags. Hashes also spare jsonb the values that it cannot hold.
"""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from hashlib import blake2b
from json.encoder import encode_basestring_ascii
from typing import Any, NamedTuple
from uuid import UUID

from durable.errors import InvalidValue
from durable.values import names
from durable.values.codec import MESSAGE
from durable.values.encoding import secrets, tagged
from durable.values.encoding.tagged import TAG

Tags = dict[str, str]
_sorting = json.JSONEncoder(sort_keys=True)
MAX_FIELDS = 64  # a shape must fit in an index entry


class Pattern(NamedTuple):
    """The events that a subscription or a trigger wants."""

    event: str
    match: str | None  # JSON text, for people to read
    tags: Tags

    @property
    def shape(self) -> str:
        """Which fields are compared."""
        return ",".join(sorted(self.tags))

    @property
    def fingerprint(self) -> UUID:
        return fingerprint(self.event, self.shape, self.tags)


def pattern(event: str, match: Mapping[str, Any] | None) -> Pattern:
    event = names.name(event, "an event's name")
    if match is None:
        return Pattern(event, None, {})
    if not isinstance(match, Mapping) or not all(isinstance(field, str) for field in match):
        raise InvalidValue('match must map field names to values, like {"order": 7}')
    if len(match) > MAX_FIELDS:
        raise InvalidValue(f"match has {len(match)} fields, over {MAX_FIELDS}: match on an id")
    stored = MESSAGE.store(dict(match), "match")
    if secrets.held_in(stored.text):
        raise InvalidValue("match holds a secret, which cannot be compared: match on an id")
    return Pattern(event, stored.text if match else None, tags_of(event, stored.text))


def tags_of(event: str, payload: str) -> Tags:
    fields = tagged.decode(payload)
    if tagged.split_record(fields)[1]:
        with secrets.MASKING.in_use():  # a short secret could be guessed from its hash
            fields = tagged.pack(MESSAGE.load(payload).value)
    if not isinstance(fields, dict):
        return {}
    pairs: Iterable[Any] = fields.items()
    if TAG in fields:
        pairs = fields["value"] if fields[TAG] == "dict" else []
    return {
        _field_tag(event, _spelled(field)): _digest(_spelled(_canonical(value)), 16)
        for field, value in pairs
    }


def fingerprint(event: str, shape: str, tags: Tags) -> UUID:
    """Equal for an event and a pattern of this shape exactly when they match."""
    values = [f'["{field}", {_spelled(tags.get(field))}]' for field in shape.split(",") if field]
    return UUID(_digest(f"[{_spelled(event)}, [{', '.join(values)}]]", 16))


def _canonical(value: Any) -> Any:
    """One spelling for equal values. A UUID equals its text, which is how a model stores it."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    if not isinstance(value, dict):
        return value
    tag, inner = value.get(TAG), value.get("value")
    if tag in ("set", "frozenset", "dict"):
        return sorted(map(_canonical, inner or ()), key=_spelled)
    if tag in ("datetime", "time") and inner:
        return inner[0].replace("+00:00", "Z")
    if tag:
        return _canonical(inner)
    return {field: _canonical(item) for field, item in value.items()}


def _spelled(value: Any) -> str:
    if type(value) is str:
        return encode_basestring_ascii(value)
    return str(value) if type(value) is int else _sorting.encode(value)


@lru_cache(1024)
def _field_tag(event: str, spelled_field: str) -> str:
    return _digest(f"[{_spelled(event)}, {spelled_field}]", 8)


def _digest(text: str, size: int) -> str:
    return blake2b(text.encode(), digest_size=size).hexdigest()
