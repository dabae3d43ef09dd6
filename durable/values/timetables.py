"""When a schedule ticks: by a cron line, every so often, or once."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import count
from typing import Any, TypedDict
from zoneinfo import ZoneInfo

from durable.errors import ConfigurationError
from durable.values.calendar import NEVER, CatchUp, Cron, Timetable, catch_up_policy, zone
from durable.values.durations import Duration, moment, optional_duration
from durable.values.periods import Period, period


class TimetableOptions(TypedDict, total=False):
    cron: str | None
    every: Duration | None
    start: datetime | None
    jitter: Duration | None
    catch_up: CatchUp


@dataclass(frozen=True)
class Every(Timetable):
    period: Period
    stored_at: datetime | None = None  # which it counts from, if it has no start

    @property
    def rule(self) -> dict[str, str | None]:
        return {"cron": None, "every": str(self.period)}

    def counting_from(self, stored_at: datetime | None) -> "Every":
        return replace(self, stored_at=stored_at)

    def number(self, tick: datetime) -> int:
        return round((tick - self._origin) / self.period.average)

    @property
    def _origin(self) -> datetime:
        origin = self.start or self.stored_at
        assert origin is not None
        return origin

    def _following(self, after: datetime) -> datetime:
        # The calendar strays from the average by less than a period, so no tick is passed over.
        first = max((after - self._origin) // self.period.average, 0)
        ticks = (self.period.after(self._origin, n, self.timezone) for n in count(first))
        try:
            return next(tick for tick in ticks if tick > after)
        except (OverflowError, ValueError):  # past the year 9999
            return NEVER

    def __str__(self) -> str:
        return f"every {self.period}"


@dataclass(frozen=True)
class Once(Timetable):
    """Its one tick is its `start`."""

    def number(self, tick: datetime) -> int:
        return 0

    def _following(self, after: datetime) -> datetime:
        return self.start if self.start and self.start > after else NEVER

    def __str__(self) -> str:
        return "once"


def timetable(options: Mapping[str, Any], catch_up: CatchUp = "latest") -> Timetable:
    """From `TimetableOptions` and a `timezone`. With neither `cron` nor `every`, it ticks once."""
    cron, every, start = options.get("cron"), options.get("every"), options.get("start")
    if cron is not None and every is not None:
        raise ConfigurationError("cron= and every= contradict each other: give one")
    # Counted in UTC, months from midnight in Berlin would end on the wrong days.
    its_own = getattr(start, "tzinfo", None)
    default = its_own.key if isinstance(its_own, ZoneInfo) and every is not None else None
    given = options.get("timezone")
    common: dict[str, Any] = {
        "timezone": zone((default or "UTC") if given is None else given).key,
        "catch_up": catch_up_policy(options.get("catch_up") or catch_up),
        "start": None if start is None else moment(start, "start"),
        "jitter": optional_duration(options.get("jitter"), "jitter") or timedelta(0),
    }
    if cron is not None:
        return replace(Cron.parse(cron, common["timezone"], common["catch_up"]), **common)
    if every is None:
        return Once(**common)
    return Every(period(every), takes_any_zone=not (given or default), **common)


def stored_timetable(row: Any) -> Timetable:
    """Of a row of `schedules`. It checks no cron line, as older releases took more of them."""
    common = {"timezone": row.timezone, "catch_up": row.catch_up}
    # Release 0.2.0 writes its cron line over a period, and leaves the period's columns behind.
    if not (row.cron and row.every):
        common |= {"start": row.start, "jitter": row.jitter or timedelta(0)}
    if row.cron:
        return Cron(row.cron, **common)
    return Every(period(row.every), row.counted_from, **common) if row.every else Once(**common)
