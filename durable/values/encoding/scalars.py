"""The types that JSON lacks and that hold no other value, each with its two spellings.

The tagged spelling goes in a wrapper that names the type. The flat one is the text that pydantic
writes and SQL reads; its type goes in a record elsewhere.
"""

import base64
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic_core import SchemaValidator, core_schema, to_jsonable_python


class Unstorable(Exception):
    """`place` is the path to the offending part, such as `['items'][2]`."""

    def __init__(self, problem: str, place: str = "") -> None:
        self.problem = problem
        self.place = place


class Scalar(NamedTuple):
    pack: Callable[[Any], Any]
    unpack: Callable[[Any], Any]
    flatten: Callable[[Any], str]
    parse: Callable[[str], Any]


def zone_of(value: datetime | time) -> tuple[str | None, int]:
    """The name of its time zone, unless that is a fixed offset, and its fold there."""
    zone = value.tzinfo
    if isinstance(zone, ZoneInfo) and zone.key:
        return zone.key, value.fold
    if zone is None or zone.utcoffset(None) is not None:
        return None, value.fold
    # pytz and dateutil have zones of their own, which come back as the standard library's.
    key = getattr(zone, "zone", None) or getattr(zone, "_filename", "").rpartition("zoneinfo/")[2]
    with suppress(LookupError, ValueError, OSError):
        for fold in (0, 1):
            if in_zone(value, key, fold).utcoffset() == value.utcoffset():
                return key or None, fold
    if getattr(zone, "zone", None):  # pytz never changes an offset by itself
        return None, value.fold
    raise Unstorable(
        f"is in a time zone with no name ({type(zone).__qualname__}), which would not come back "
        'whole. Convert it with .astimezone(ZoneInfo("...")) or .astimezone(UTC)'
    )


def in_zone(value: datetime | time, zone: str | None, fold: int) -> datetime | time:
    return value.replace(tzinfo=value.tzinfo if zone is None else ZoneInfo(zone), fold=fold)


def _clock(kind: type[datetime] | type[time]) -> Scalar:
    return Scalar(
        lambda value: [value.isoformat(), *zone_of(value)],
        lambda packed: in_zone(kind.fromisoformat(packed[0]), *packed[1:]),
        lambda value: (
            f"{text[:-6]}Z" if (text := value.isoformat()).endswith("+00:00") else str(text)
        ),
        kind.fromisoformat,
    )


def _text(spell: Callable[[Any], str], parse: Callable[[str], Any]) -> Scalar:
    return Scalar(spell, parse, spell, parse)


SCALARS: dict[type, Scalar] = {
    datetime: _clock(datetime),
    time: _clock(time),
    date: _text(date.isoformat, date.fromisoformat),
    timedelta: Scalar(
        lambda value: [value.days, value.seconds, value.microseconds],
        lambda packed: timedelta(*packed),
        to_jsonable_python,
        SchemaValidator(core_schema.timedelta_schema()).validate_python,
    ),
    Decimal: _text(str, Decimal),
    UUID: _text(str, UUID),
    float: _text(repr, float),  # only NaN and the infinities
    bytes: _text(lambda value: base64.b64encode(value).decode(), base64.b64decode),
}
BY_NAME = {kind.__name__: scalar for kind, scalar in SCALARS.items()}
