"""Times and users' text, written for people to read."""

import base64
import json
import math
import re
from datetime import UTC, date, datetime, time, timedelta
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from durable.values.durations import spell

# What a terminal obeys, what breaks or reorders a line, and what UTF-8 cannot hold.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """One line, with each control character written as its escape."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text)


def inert_lines(text: str, indent: str = "") -> str:
    return "\n".join(indent + inert(line) for line in text.rstrip("\n").split("\n"))


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def roughly(length: timedelta) -> str:
    """A length in its two largest units."""
    seconds = abs(length.total_seconds())
    unit = 3600 if seconds >= 86_400 else 60 if seconds >= 3600 else 1
    return spell(timedelta(seconds=round(seconds / unit) * unit))


def relative(moment: datetime, now: datetime) -> str:
    return f"in {roughly(moment - now)}" if moment > now else f"{roughly(now - moment)} ago"


def clock_time(moment: datetime, timezone: str = "UTC") -> str:
    """In UTC if this machine lacks the zone."""
    try:
        return f"{moment.astimezone(ZoneInfo(timezone)):%Y-%m-%d %H:%M:%S %Z}"
    except (ZoneInfoNotFoundError, ValueError):
        return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def stamp(moment: datetime, now: datetime, timezone: str = "UTC") -> str:
    return f"{clock_time(moment, timezone)} ({relative(moment, now)})"


def plain(value: Any) -> Any:
    """A stored value as JSON data. What JSON lacks becomes text, and a timedelta seconds."""
    if isinstance(value, dict):
        return {str(plain(key)): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item) for item in value]
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    is_json = isinstance(value, int | None) or (isinstance(value, float) and math.isfinite(value))
    return value if is_json else str(value)


def as_plain_json(value: Any) -> str:
    return json.dumps(plain(value), ensure_ascii=False)
