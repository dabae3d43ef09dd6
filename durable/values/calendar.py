"""Timetables, cron lines, time zones and daily windows."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from difflib import get_close_matches
from functools import lru_cache
from itertools import islice
from typing import Literal, NamedTuple, get_args
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from durable.errors import ConfigurationError
from durable.values.durations import spell

CatchUp = Literal["latest", "all", "none"]

GRACE = timedelta(minutes=1)  # a tick fired within this is on time, not missed
NEVER = datetime(9999, 7, 1, tzinfo=UTC)  # the next tick, once there is none
_NICKNAMES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}


class _Field(NamedTuple):
    unit: str
    values: range
    names: tuple[str, ...] = ()

    def number(self, text: str) -> int:
        if text.lower() in self.names:
            return self.values[self.names.index(text.lower())]
        is_sunday = (self.unit, text) == ("weekday", "7")  # it has two numbers
        if not (text.isdecimal() and (int(text) in self.values or is_sunday)):
            raise CronSimError(f"{text} is no {self.unit}")
        return int(text)

    def span(self, first: str, last: str) -> list[int]:
        """The values of a range, which may wrap round."""
        start, end = self.number(first), self.number(last)
        if start <= end:
            return list(range(start, end + 1))
        return [*range(start, self.values.stop), *range(self.values.start, end + 1)]

    def unwrapped(self, term: str) -> str:
        """cronsim takes only ranges that ascend, so one that wraps is spelled out."""
        if (found := _RANGE.fullmatch(term)) is None:
            return term
        first, last, step = found["first"], found["last"], int(found["step"] or 1)
        if not step or self.number(first) <= self.number(last):
            return term
        return ",".join(map(str, self.span(first, last)[::step]))

    def check_step(self, term: str) -> None:
        _, _, step = term.partition("/")
        found = _RANGE.fullmatch(term)
        size = len(self.span(found["first"], found["last"]) if found else self.values)
        if step.isdecimal() and int(step) > size:
            raise CronSimError(
                f"{term} steps past its {size} {self.unit}s, as cron starts the count afresh each "
                "time round; list the times instead"
            )


_RANGE = re.compile(r"(?P<first>\w+)-(?P<last>\w+)(/(?P<step>[0-9]+))?")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_FIELDS = (
    _Field("minute", range(60)),
    _Field("hour", range(24)),
    _Field("day", range(1, 32)),
    _Field("month", range(1, 13), _MONTHS),
    _Field("weekday", range(7), ("sun", "mon", "tue", "wed", "thu", "fri", "sat")),
)


def _check(line: str) -> None:
    """Refuse what cronsim would take, and fire at other times than its author meant."""
    if len(fields := line.split()) != len(_FIELDS):
        raise CronSimError(f"it needs 5 fields and has {len(fields)}; none is for seconds or years")
    for field, text in zip(_FIELDS, fields, strict=True):
        for term in text.split(","):
            field.check_step(term)


@lru_cache(maxsize=1024)
def _for_cronsim(line: str) -> str:
    # Release 0.1.0 stored lines that begin with seconds, and five fields cannot say the same.
    if len(fields := line.split()) != len(_FIELDS):
        return line
    terms = (map(f.unwrapped, text.split(",")) for f, text in zip(_FIELDS, fields, strict=True))
    return " ".join(map(",".join, terms))


@lru_cache(maxsize=256)
def zone(name: str) -> ZoneInfo:
    known = {key.lower(): key for key in available_timezones()}
    wanted = str(name).strip().lower().replace(" ", "_")
    if wanted in known:
        return ZoneInfo(known[wanted])
    near = [key for key in known if key.endswith(f"/{wanted}")] or get_close_matches(wanted, known)
    example = known[near[0]] if near else "Europe/Berlin"
    raise ConfigurationError(f'timezone={name!r} is unknown: use an IANA name like "{example}"')


def catch_up_policy(given: str) -> str:
    if (policy := str(given).strip().lower()) not in get_args(CatchUp):
        raise ConfigurationError(f'catch_up={given!r} must be "latest", "all" or "none"')
    return policy


def just_before(moment: datetime) -> datetime:
    return moment - timedelta.resolution


@dataclass(frozen=True, kw_only=True)
class Timetable(ABC):
    """The moments at which a schedule ticks, and which of them run when they were missed."""

    timezone: str
    catch_up: str
    start: datetime | None = None  # no tick comes before it
    jitter: timedelta = timedelta(0)
    takes_any_zone: bool = False  # it is a period that named none, so a stored one's will do

    @abstractmethod
    def _following(self, after: datetime) -> datetime: ...

    @property
    def rule(self) -> dict[str, str | None]:
        """As it is stored."""
        return {"cron": None, "every": None}

    @property
    def description(self) -> str:
        return f"{self}, with up to {spell(self.jitter)} of jitter" if self.jitter else str(self)

    def counting_from(self, stored_at: datetime | None) -> "Timetable":
        return self

    def number(self, tick: datetime) -> int:
        """Tells a tick from the others, even if the timetable is stored again a little later."""
        return int(tick.timestamp())

    def next_after(self, after: datetime) -> datetime:
        """NEVER if it has no further tick."""
        return _next_tick(self, after.astimezone(UTC))

    def due(self, after: datetime, now: datetime, limit: int) -> tuple[list[datetime], datetime]:
        """The ticks to fire now, and the moment up to which that settles the schedule."""
        if self.catch_up == "all":
            ticks = list(islice(self._ticks(after, now), limit))
            return ticks, ticks[-1] if len(ticks) == limit else now
        latest = self._latest(after, now)
        missed = latest is None or (self.catch_up == "none" and now - latest > GRACE)
        return ([] if missed or latest is None else [latest]), now

    def _latest(self, after: datetime, now: datetime) -> datetime | None:
        # Widen the look back rather than walk a long outage, or trust cronsim in reverse.
        span = timedelta(minutes=1)
        while span < now - after and self.next_after(now - span) > now:
            span *= 4
        return max(self._ticks(now - min(span, now - after), now), default=None)

    def _ticks(self, after: datetime, until: datetime) -> Iterator[datetime]:
        while (after := self.next_after(after)) <= until:
            yield after


@lru_cache(maxsize=1024)
def _next_tick(timetable: Timetable, after: datetime) -> datetime:
    first = timetable.start
    return timetable._following(max(after, just_before(first)) if first else after)


@dataclass(frozen=True)
class Cron(Timetable):
    line: str

    @classmethod
    def parse(cls, line: str, timezone: str, catch_up: str) -> "Cron":
        cleaned, policy = " ".join(str(line).split()), catch_up_policy(catch_up)
        cleaned = _NICKNAMES.get(cleaned.lower(), cleaned)
        cron = cls(cleaned, timezone=zone(timezone).key, catch_up=policy)
        try:
            _check(cron.line)
            cron.next_after(datetime(2000, 1, 1, tzinfo=UTC))
        except (CronSimError, StopIteration, ValueError) as error:
            raise ConfigurationError(
                f"cron={line!r} is not valid ({str(error) or 'it never fires'}): write minute, "
                'hour, day, month and weekday, like "0 9 * * mon-fri", or a name like "@daily"'
            ) from None
        return cron

    @property
    def rule(self) -> dict[str, str | None]:
        return {"cron": self.line, "every": None}

    def _following(self, after: datetime) -> datetime:
        ticks = CronSim(_for_cronsim(self.line), after.astimezone(ZoneInfo(self.timezone)))
        # Started inside a repeated hour, cronsim first gives a moment that has passed.
        return next(tick for local in ticks if (tick := local.astimezone(UTC)) > after)

    def __str__(self) -> str:
        return self.line


@dataclass(frozen=True)
class Window:
    """A daily span of local time, which may cross midnight."""

    opens: time
    closes: time
    timezone: str

    @classmethod
    def parse(cls, window: tuple[str | time, str | time], timezone: str) -> "Window":
        try:
            opens, closes = map(_time_of_day, window)
        except (TypeError, ValueError):
            raise ConfigurationError(
                f'window={window!r} must be two times on a 24-hour clock, like ("22:00", "06:00")'
            ) from None
        if opens == closes:
            raise ConfigurationError(f"window={window!r} is empty: to run all day, leave it out")
        return cls(opens, closes, zone(timezone).key)

    def is_open(self, now: datetime) -> bool:
        local = now.astimezone(ZoneInfo(self.timezone)).time()
        if self.opens < self.closes:
            return self.opens <= local < self.closes
        return local >= self.opens or local < self.closes

    def __str__(self) -> str:
        return f"{self.opens:%H:%M} to {self.closes:%H:%M} {self.timezone}"


def _time_of_day(value: str | time) -> time:
    text = str(value).strip()
    parsed = time.fromisoformat("00:00" if text == "24:00" else text.zfill(5))
    if parsed.tzinfo or ":" not in text:
        raise ValueError(text)
    return parsed
