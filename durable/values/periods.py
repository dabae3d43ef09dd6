"""What `every=` takes: a duration, or a count of months or years."""

import re
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

from dateutil.relativedelta import relativedelta

from durable.errors import InvalidDuration
from durable.values.durations import LONGEST, Duration, duration, parts, spell

_DAY = timedelta(days=1)
_AVERAGE_MONTH = timedelta(days=365.2425 / 12)
_MONTHS_IN = {
    **dict.fromkeys(("mo", "mos", "mon", "mons", "mth", "mths", "month", "months"), 1),
    **dict.fromkeys(("quarter", "quarters"), 3),
    **dict.fromkeys(("y", "yr", "yrs", "year", "years"), 12),
}
_WORDS = {
    "hourly": "1h",
    "daily": "1d",
    "weekly": "1w",
    "fortnight": "2w",
    "fortnightly": "2w",
    "monthly": "1mo",
    "quarterly": "3mo",
    "yearly": "1y",
    "annual": "1y",
    "annually": "1y",
}
_EXAMPLES = 'write it like "30s", "2 weeks" or "1 month", or pass a timedelta'


class Period(NamedTuple):
    """Its months and days follow a calendar, and the rest is elapsed time."""

    months: int = 0
    days: int = 0
    rest: timedelta = timedelta(0)

    @property
    def average(self) -> timedelta:
        return self.months * _AVERAGE_MONTH + self.days * _DAY + self.rest

    def after(self, start: datetime, times: int, timezone: str) -> datetime:
        """In one leap, as a month that was cut short must not shorten those that follow."""
        if times and (self.months or self.days):
            leap = _leap(self.months * times, self.days * times)
            start = (start.astimezone(ZoneInfo(timezone)) + leap).astimezone(UTC)
        return start + self.rest * times

    def __str__(self) -> str:
        """One spelling for each period, which `period` reads back."""
        hours, rest = divmod(self.rest, timedelta(hours=1))
        counts = (*divmod(self.months, 12), self.days)
        units = zip(counts, ("year", "month", "day"), strict=True)
        words = [f"{count} {unit}{'s' * (count > 1)}" for count, unit in units if count]
        elapsed = (f"{hours}h" if hours else "") + (spell(rest) if rest else "")
        return " ".join([*words, elapsed]).strip()


@lru_cache(maxsize=1024)
def _leap(months: int, days: int) -> relativedelta:
    return relativedelta(months=months, days=days)


def period(every: Duration) -> Period:
    found = _written(every) if isinstance(every, str) else _of_length(duration(every, "every"))
    if found.average < timedelta(seconds=1):
        raise InvalidDuration(f"every={every!r} must be at least a second")
    return found


def _of_length(length: timedelta) -> Period:
    """A timedelta cannot tell 24 hours from a day, and whole days are mostly meant as days."""
    return Period(rest=length) if length % _DAY else Period(days=length.days)


@lru_cache(maxsize=256)
def _written(every: str) -> Period:
    text = every.strip().lower().removeprefix("every ").strip()
    terms = parts(_WORDS.get(text) or (f"1 {text}" if text.isalpha() else text))
    if not terms or re.search(r"(?<![A-Za-z])M(?![A-Za-z])", every):
        raise _refusal(every, text)
    months, days, rest = 0.0, 0, timedelta(0)
    for amount, unit in terms:
        if unit in _MONTHS_IN:
            months += float(amount) * _MONTHS_IN[unit]
            continue
        try:
            one, length = duration(f"1{unit}", "every"), duration(f"{amount}{unit}", "every")
        except InvalidDuration:
            raise _refusal(every, text) from None
        if one < _DAY or length % _DAY:
            rest += length
        else:
            days += length.days
    if months > LONGEST / _AVERAGE_MONTH or not months.is_integer():
        raise InvalidDuration(
            f"every={every!r} must be a whole number of months, up to 1,000 years. "
            'For a part of a month, count days, like "45d"'
        )
    return Period(int(months), days, rest)


def _refusal(every: str, text: str) -> InvalidDuration:
    if re.fullmatch(r"(bi|semi)[- ]?[a-z]+", text):
        why = 'is read in two ways: give the length, like "2 weeks" or "6 months"'
    elif re.fullmatch(r"[0-9.\s]*m", text):
        why = 'could be minutes or months: write "min" or "month"'
    elif text.startswith("@") or "*" in text:
        why = "is a cron line: give it as cron="
    else:
        why = f"is no period of up to 1,000 years: {_EXAMPLES}. For days of the week, use cron="
    return InvalidDuration(f"every={every!r} {why}")
