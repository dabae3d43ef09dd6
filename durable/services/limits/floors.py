"""Where a count of an allowance's holders may start, so that it passes few dead index entries.

Admitted work takes its place under the allowance's lock. So whoever holds one was either found by
the last count under that lock, or has taken it since.
"""

import time
from collections.abc import Iterable
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from pydantic_core import to_json
from sqlalchemy.dialects.postgresql import JSONB

from durable.sql.expressions import LEASE_NOW, NOW, Column, Timestamp, inline, interval, parameter

# Seconds. A claim that does not know of the limit takes no lock, and commits some time after its
# `claimed_at`. One that takes longer than the margin is counted when the floors are forgotten.
_MARGIN, _KEPT_FOR = 0.5, 30.0


def from_its_floor(allowance: Column, taken_at: Column) -> sa.ColumnElement[bool]:
    """`allowance` is the name under which `HolderFloors` knows it."""
    given = sa.select(sa.cast(parameter("floors"), JSONB)).correlate(None).scalar_subquery()
    its = given.op("->")(allowance)
    at, age = (its.op("->>")(inline(n)) for n in (0, 1))
    # By its age as well, in case the clock has been set back, as a test's is when it is reset.
    by_age = sa.func.least(NOW, LEASE_NOW) - interval(sa.cast(age, sa.Double))
    floor = sa.func.least(sa.cast(at, Timestamp), by_age)
    margin = interval(sa.literal_column(str(_MARGIN)))
    return taken_at >= sa.func.coalesce(floor - margin, sa.cast(inline("-infinity"), Timestamp))


class HolderFloors:
    """Call `packed` before each count and `note` after it, all under the allowances' locks."""

    def __init__(self) -> None:
        self._floors: dict[str, tuple[datetime, float]] = {}  # each with when it was counted
        self._forget_at = 0.0

    def packed(self, allowances: Iterable[str]) -> dict[str, Any]:
        if (now := time.monotonic()) >= self._forget_at:
            self._floors, self._forget_at = {}, now + _KEPT_FOR
        known = {name: it for name in allowances if (it := self._floors.get(name))}
        floors = {name: (at, now - counted) for name, (at, counted) in known.items()}
        return {"p_floors": to_json(floors).decode()}

    def note(self, allowance: str, oldest: datetime | None, now: datetime, began: float) -> None:
        """`oldest` is when the oldest holder took its place. The count `began` by our clock."""
        self._floors[allowance] = min(oldest or now, now), began
