"""The stored form of plain values: JSON, with a tag on what JSON cannot say."""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from durable.values.encoding import secrets
from durable.values.encoding.limits import check_length, survey
from durable.values.encoding.scalars import BY_NAME, SCALARS
from durable.values.encoding.scalars import Unstorable as Unstorable
from durable.values.encoding.secrets import TAG as TAG

_SPLIT_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")  # JSON would join these into one
_UNPACK: dict[str, Callable[[Any], Any]] = {
    **{name: scalar.unpack for name, scalar in BY_NAME.items()},
    **{kind.__name__: kind for kind in (tuple, set, frozenset, dict)},
}


class Foreign(Unstorable):
    """A part is of a type that has no stored form here."""

    def __init__(self, value: Any, fix: str = "Use plain data (for a database row, its id)"):
        super().__init__(f"is a {type(value).__qualname__}, which would not come back whole. {fix}")


def checked_text(text: str) -> str:
    if not text.isascii() and _SPLIT_PAIR.search(text):
        raise Unstorable("holds an unjoined surrogate pair. Store its bytes")
    return text


def pack(value: Any) -> Any:
    """Turn a value into plain JSON data."""
    survey(value)
    return _pack(value)


def _pack(value: Any) -> Any:
    kind = type(value)
    if kind is str:
        return checked_text(value)
    if kind is int or kind is bool or value is None or (kind is float and math.isfinite(value)):
        return value
    if kind in SCALARS:
        return {TAG: kind.__name__, "value": SCALARS[kind].pack(value)}
    if kind is secrets.Masked:
        return packed_secret(value)
    place = None
    try:
        if kind is dict and TAG not in value and {*map(type, value)} <= {str}:
            fields = {}
            for place, item in value.items():
                fields[checked_text(place)] = _pack(item)
            return fields
        parts = []
        if kind is dict:
            for place, item in value.items():
                parts.append([_pack(place), _pack(item)])
            return {TAG: "dict", "value": parts}
        if kind in (list, tuple, set, frozenset):
            for place, item in enumerate(value):  # noqa: B007
                parts.append(_pack(item))
            return parts if kind is list else {TAG: kind.__name__, "value": parts}
    except Unstorable as error:
        error.place = f"[{place!r}]{error.place}"
        raise
    raise Foreign(value)


def packed_secret(secret: secrets.Secret) -> dict[str, str]:
    masked = secrets.seal(secret)
    return {TAG: masked.kind, "value": masked.sealed}


def with_record(data: Any, record: dict[str, Any]) -> dict[str, Any]:
    """A record goes beside an object's fields. Any other value is wrapped, to make room for it."""
    if type(data) is dict and TAG not in data:
        return {**data, TAG: record}
    return {"value": data, TAG: {**record, "wrapped": True}}


def split_record(document: Any) -> tuple[Any, dict[str, Any] | None]:
    """The reverse of `with_record`. A user's own `$durable` is always stored inside a tag."""
    record = document.get(TAG) if type(document) is dict else None
    if type(record) is not dict or "stored_as" not in record:
        return document, None
    if "wrapped" in record:
        return document.get("value"), record
    fields = document.copy()
    del fields[TAG]
    return fields, record


def _unpack(packed: dict[str, Any]) -> Any:
    if TAG not in packed:
        return packed
    tag = packed[TAG]
    if type(tag) is str and tag in _UNPACK and packed.keys() == {TAG, "value"}:
        # JSON that came from SQL may only look like ours. A zone that is missing here is an error.
        with suppress(ValueError, TypeError, ArithmeticError, AttributeError, IndexError):
            return _UNPACK[tag](packed["value"])
    if type(tag) is str and tag in secrets.KINDS and secrets.is_sealed(packed.get("value")):
        return secrets.Masked(tag, packed["value"])
    return split_record(packed)[0]


def _unpack_and_unseal(packed: dict[str, Any]) -> Any:
    value = _unpack(packed)
    return secrets.unseal(value) if type(value) is secrets.Masked else value


def unpack(data: Any) -> Any:
    """What `rebuilt` would make of this JSON data."""
    if type(data) is list:
        return [unpack(item) for item in data]
    if type(data) is dict:
        return _unpack_and_unseal({key: unpack(item) for key, item in data.items()})
    return data


_encoder = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)
_decoder = json.JSONDecoder(object_hook=_unpack)
_unsealing_decoder = json.JSONDecoder(object_hook=_unpack_and_unseal)


def encode(data: Any, encoder: json.JSONEncoder = _encoder) -> str:
    try:
        return check_length(encoder.encode(data))
    except ValueError as error:  # an int of over 4,300 digits
        raise Unstorable(f"cannot be written as JSON: {error}") from None


def dumps(value: Any) -> str:
    if survey(value):
        try:
            text = _encoder.encode(value)
        except ValueError:  # NaN, say
            pass
        else:
            if TAG not in check_length(text) and "\\ud" not in text:
                return text
    return encode(_pack(value))


def loads(text: str) -> Any:
    """Plain data: an instance is read as its fields, a secret is masked, and nothing imported."""
    return _decoder.decode(text) if "durable" in text else decode(text)


def rebuilt(text: str) -> Any:
    """As `loads`, but with its secrets decrypted."""
    if "durable" not in text:
        return decode(text)
    return (_unsealing_decoder if secrets.PREFIX in text else _decoder).decode(text)


def decode(text: str) -> Any:
    try:
        return from_json(text)
    except (ValueError, TypeError):  # it is the faster parser, but takes no lone surrogate
        return json.loads(text)
