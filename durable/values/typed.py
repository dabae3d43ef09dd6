"""Times, figures and payloads as operators type them, on the command line or in the dashboard."""

import json
import math
import re
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

from durable.values.durations import duration, spell

_NAMED_DAY = re.compile(r"(today|yesterday)(?:,? (?:at )?(\d\d?)(:\d\d.*))?")


def length(text: str) -> timedelta:
    try:
        return duration(text, "duration")
    except ValueError:
        raise ValueError(
            f"{text!r} is not a duration: give it a unit, like 30s, 1h30m or 2d"
        ) from None


def figure(text: str) -> int:
    """A limit's concurrency, which may be zero."""
    digits = text.strip().replace(",", "").replace("_", "")
    if not digits.isdecimal() or int(digits) >= 2**31:
        raise ValueError(f"{text!r} is not a whole number from 0 to {2**31 - 1:,}")
    return int(digits)


def rate(text: str) -> tuple[int, timedelta]:
    """`100/1m`, or `100/m`."""
    count, _, period = (part.strip() for part in text.partition("/"))
    with suppress(ValueError):
        if all(read := (figure(count), length(f"1{period}" if period.isalpha() else period))):
            return read
    raise ValueError(f"{text!r} is not a rate: write a count and a period above zero, like 100/1m")


def rate_text(its: tuple[int, timedelta]) -> str:
    return f"{its[0]}/{spell(its[1])}"


def moment(text: str) -> datetime:
    """A date or time with no offset is in UTC, like every time that the commands print."""
    cleaned = " ".join(text.upper().removesuffix("UTC").replace("/", "-").split())
    try:
        parsed = datetime.fromisoformat(cleaned)
        return parsed.replace(tzinfo=parsed.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        raise ValueError(
            f"{text!r} is not a time: write the year first, like 2027-03-01 or '2027-03-01 14:30'"
        ) from None


def moment_or_age(text: str, now: datetime) -> datetime:
    """A time, an age such as `2h`, or `yesterday` and the like. A day begins at midnight in UTC."""
    words = " ".join(text.lower().split())
    if words == "now":
        return now
    try:
        if day := _NAMED_DAY.fullmatch(words):
            date = now.astimezone(UTC).date() - timedelta(days=day[1] == "yesterday")
            return moment(f"{date} {day[2] or 0:0>2}{day[3] or ':00'}")
        with suppress(ValueError):
            return now - length(words.removesuffix("ago"))
        return moment(words)
    except (ValueError, OverflowError):
        raise ValueError(
            f"{text.strip()!r} is not a time: write the year first, like 2027-03-01 or "
            "'2027-03-01 14:30', or an age like 2h, or 'yesterday 14:30'"
        ) from None


def payload(text: str) -> Any:
    from durable.values.codec import RawJson  # slow to import, and `--help` must be quick
    from durable.values.encoding.tagged import TAG

    try:
        value = json.loads(
            text, parse_constant=_finite, parse_float=_finite, object_pairs_hook=_once
        )
        # Only the task knows whether a number is a float or a Decimal, so it travels as typed.
        if value is not None and TAG not in json.dumps(value):
            return RawJson(text.strip())
        return json.loads(text, parse_float=_exact)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from None


def _once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"an object has the key {key!r} twice")
    return dict(pairs)


def _exact(text: str) -> float | Decimal:
    return float(text) if Decimal(repr(float(text))) == Decimal(text) else Decimal(text)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number
