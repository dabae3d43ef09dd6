"""Refusing a value that is too large or too deep, before any time is spent on it."""

import dataclasses
from collections import deque
from collections.abc import Iterable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from itertools import chain
from typing import Any
from uuid import UUID

from pydantic import BaseModel

from durable.values.encoding.scalars import Unstorable

MAX_BYTES = 16 * 1024 * 1024
MAX_DEPTH = 100
_NOT_JSON = 0  # a key of `sizes` that is no id
_COLLECTIONS = (list, tuple, set, frozenset, deque, range, Mapping)
_SHORTEST = {UUID: 38, datetime: 21, date: 12, time: 10, timedelta: 5}


def too_deep() -> Unstorable:
    return Unstorable(f"is nested over {MAX_DEPTH} levels deep, or holds itself. Flatten it")


def too_large() -> Unstorable:
    return Unstorable("is over the limit of 16 MiB. Keep it elsewhere and pass a reference")


def check_length(text: str) -> str:
    if len(text) > MAX_BYTES // 4 and (size := len(text.encode(errors="replace"))) > MAX_BYTES:
        raise Unstorable(
            f"takes {size:,} bytes as JSON, over the limit of 16 MiB. In JSON, bytes and secrets "
            "grow by a third as base64, and an escaped character takes up to twelve bytes. "
            "Keep it elsewhere and pass a reference"
        )
    return text


def survey(value: Any) -> bool:
    """Raises Unstorable if the value cannot be within the limits. True if it has only JSON's types.

    A part that is held many times is measured once, so that the cost follows the memory that the
    value takes, and not the length of its text.
    """
    if (is_json := _survey_small(value)) is not None:
        return is_json
    sizes: dict[int, Any] = {}
    _least_size((value,), -1, sizes)
    return _NOT_JSON not in sizes


def _survey_small(value: Any) -> bool | None:
    """The usual case, which has too few parts to be too deep. None if this is another."""
    parts, is_json = [value], True
    for part in parts:
        kind: Any = type(part)
        if kind is str:
            if len(part) > MAX_BYTES // MAX_DEPTH:
                return None
        elif kind is dict or kind is list:
            if len(parts) + len(part) > MAX_DEPTH:
                return None
            if kind is dict:
                for key in part:
                    if type(key) is not str:
                        return None
                part = part.values()
            parts += part
        elif not (kind is int or part is None or kind is bool or kind is float):
            is_json = False
            if kind not in _SHORTEST and kind is not Decimal:
                if len(parts) > MAX_DEPTH or (held := _held_by(part)) is None:
                    return None
                parts += held
    return is_json


def _least_size(parts: Iterable[Any], depth: int, sizes: dict[int, Any]) -> int:
    size = 1
    for part in parts:
        kind = type(part)
        if kind is str:
            size += len(part) + 3
        elif kind is int:
            size += 2 if -10 < part < 10 else 2 + (part.bit_length() - 1) * 3 // 10
        elif part is None or kind is bool or kind is float:
            size += 4
        else:
            key = id(part) << 7 | depth + 1
            if (known := sizes.get(key)) is None:
                # The part is kept, so that its id cannot pass to another.
                known = sizes[key] = _size_of(part, depth + 1, sizes) + 1, part
            size += known[0]
        if size > MAX_BYTES + 2:
            raise too_large()
    return size


def _size_of(value: Any, depth: int, sizes: dict[int, Any]) -> int:
    kind: Any = type(value)
    if kind is not list and kind is not dict:
        sizes[_NOT_JSON] = None
        if kind in _SHORTEST:
            return _SHORTEST[kind]
        if kind is Decimal:
            return len(str(value)) + 2
        if isinstance(value, (str, bytes, bytearray)):
            return len(value)
        if (held := _held_by(value)) is not None:
            value, kind = held, list
        elif not issubclass(kind, _COLLECTIONS):
            return 1
    if depth >= MAX_DEPTH:
        raise too_deep()
    if value.__len__() > MAX_BYTES // 2:
        raise too_large()
    if kind is dict:
        for key in value:
            if type(key) is not str:
                sizes[_NOT_JSON] = None
                break
    elif kind is list or not isinstance(value, Mapping):
        return _least_size(value, depth, sizes)
    return _least_size(chain(value, value.values()), depth, sizes)


def _held_by(instance: Any) -> list[Any] | None:
    kind: Any = type(instance)
    if (names := _field_names(kind)) is None:
        return None
    if BaseModel in kind.__mro__:
        return [*map(vars(instance).get, names), *(instance.__pydantic_extra__ or {}).values()]
    return [getattr(instance, name, None) for name in names]


@lru_cache(maxsize=1024)
def _field_names(kind: type) -> list[str] | None:
    if issubclass(kind, BaseModel):
        return list(kind.model_fields)
    return [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else None
