"""Durations and moments, as people write them."""

import re
from datetime import UTC, datetime, timedelta
from typing import Literal

from durable.errors import InvalidDuration

Duration = timedelta | str | Literal[0]
"""A timedelta or a string such as "1h30m". The only number that needs no unit is 0."""

LONGEST = timedelta(days=365_000)  # now plus this is still a datetime
_EARLIEST, _LATEST = datetime(2, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)

_SECONDS_IN = {
    name: seconds
    for seconds, names in {
        0.001: "ms msec msecs millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86_400: "d day days",
        604_800: "w wk wks week weeks",
    }.items()
    for name in names.split()
}
_PART = r"([0-9]+(?:\.[0-9]+)?|\.[0-9]+)\s*+([a-z]++)(?:\s|,(?![0-9])|and\s)*+"
_EXAMPLES = 'write it like "30s", "1h30m" or "2 days", or pass a timedelta'


def duration(value: Duration, option: str) -> timedelta:
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, str):
        seconds = _seconds_in(value, option)
    elif isinstance(value, bool) or not isinstance(value, int | float):
        raise InvalidDuration(f"{option}={value!r} is not a duration: {_EXAMPLES}")
    elif not 0 <= value <= LONGEST.total_seconds() * 1000:
        raise InvalidDuration(f"{option}={value!r} must be finite and not negative: {_EXAMPLES}")
    elif value:
        raise InvalidDuration(
            f'{option}={value!r} needs a unit: write "{value}s" for seconds, '
            f'or "{value}ms" for milliseconds'
        )
    else:
        seconds = 0
    if not 0 <= seconds <= LONGEST.total_seconds():
        raise InvalidDuration(f"{option}={value!r} must be between zero and 1,000 years")
    return value if isinstance(value, timedelta) else timedelta(seconds=seconds)


def optional_duration(value: Duration | None, option: str) -> timedelta | None:
    return None if value is None else duration(value, option)


def positive_duration(value: Duration, option: str) -> timedelta:
    if not (length := duration(value, option)):
        raise InvalidDuration(f"{option}={value!r} must be longer than zero")
    return length


def parts(text: str) -> list[tuple[str, str]]:
    """The amounts and units of a duration in lower case. Empty if it has anything else."""
    return re.findall(_PART, text) if re.fullmatch(f"(?:{_PART})+", text) else []


def _seconds_in(text: str, option: str) -> float:
    cleaned = text.strip().lower()
    if cleaned == "0":
        return 0
    terms = parts(cleaned)
    if not terms or any(unit not in _SECONDS_IN for _, unit in terms):
        raise InvalidDuration(
            f"{option}={text!r} is not a duration: {_EXAMPLES}. The units are ms, s, m, h, d and w"
        )
    return float(sum(float(amount) * _SECONDS_IN[unit] for amount, unit in terms))


def spell(length: timedelta) -> str:
    """The shortest string that `duration` reads as this length, to the millisecond."""
    rest, text = round(length.total_seconds() * 1000), ""
    for unit in ("d", "h", "m", "s", "ms"):
        amount, rest = divmod(rest, round(_SECONDS_IN[unit] * 1000))
        text += f"{amount}{unit}" if amount else ""
    return text or "0s"


def moment(value: datetime, option: str) -> datetime:
    if not isinstance(value, datetime):
        raise InvalidDuration(f"{option}={value!r} must be a datetime, such as datetime.now(UTC)")
    if value.utcoffset() is None:
        raise InvalidDuration(f"{option}={value!r} has no time zone: add one, like tzinfo=UTC")
    # datetime.min and max mean "always" and "never", but would not read back in every time zone.
    return min(max(value, _EARLIEST), _LATEST).astimezone(UTC)
