"""Floors: where a scan of an index that serves as a queue may start.

While any session holds an old snapshot, the entries of finished work stay at the front of such an
index, and a scan has to look up each of them. With no floors, every scan starts at the front.
"""

from collections.abc import Mapping
from datetime import UTC, datetime
from types import MappingProxyType
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.sql.expressions import FIRST_ID, Column, Timestamp, inline


class Segment(NamedTuple):
    """The part of a lane that has one priority, and so is in order of `run_at` and `id`."""

    queue: str
    task: str
    kind: int
    rank: int


Place = tuple[datetime, UUID]
Floors = Mapping[Segment | str, Any]
"""A `Place` for each segment, and a value of its first column for each scan that has a name."""

LOWEST: Place = (datetime(1, 1, 2, tzinfo=UTC), FIRST_ID)  # it stands for all earlier times too
NO_FLOORS: Floors = MappingProxyType({})
_NONE = {Timestamp: "-infinity", sa.Uuid: str(FIRST_ID), sa.BigInteger: str(-(2**63))}


def from_floor(scan: str, column: Column, kind: Any = Timestamp) -> sa.ColumnElement[bool]:
    given = sa.bindparam(f"p_from_{scan}", None, type_=kind, required=False)
    return column >= sa.func.coalesce(given, sa.cast(inline(_NONE[kind]), kind))


def packed_floors(floors: Floors) -> dict[str, Any]:
    return {f"p_from_{scan}": floor for scan, floor in floors.items() if type(scan) is str}
