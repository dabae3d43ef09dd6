"""The geometry of the throughput charts, in percentages of an SVG's size."""

from collections.abc import Iterator, Sequence
from datetime import UTC, timedelta
from itertools import count
from typing import NamedTuple

from durable.models import Status
from durable.services.queries.charts import Throughput

_STACK = (Status.COMPLETED, Status.CANCELLED, Status.FAILED)
_THINNEST = 1.5  # one failure among thousands must still show


class Block(NamedTuple):
    status: Status
    top: float
    height: float


class Bar(NamedTuple):
    left: float
    blocks: list[Block]
    title: str


class Chart(NamedTuple):
    bars: list[Bar]
    slot: float  # a bar's width, with the gap after it
    ceiling: int
    times: list[str]  # evenly spread from the left edge to the right


def stacked(throughput: Throughput) -> Chart:
    buckets, start, width = throughput.by_status, throughput.start.astimezone(UTC), throughput.width
    clock = "%H:%M" if width >= timedelta(minutes=1) else "%H:%M:%S"
    ceiling, slot = _round_up(max(bucket.total() for bucket in buckets)), 100 / len(buckets)
    bars = []
    for index, bucket in enumerate(buckets):
        blocks, top = [], 100.0
        for status in filter(bucket.get, _STACK):
            height = max(100 * bucket[status] / ceiling, _THINNEST)
            blocks.append(Block(status, round(top := max(top - height, 0), 2), round(height, 2)))
        counts = ", ".join(f"{bucket[block.status]:,} {block.status}" for block in blocks)
        title = f"{start + width * index:{clock}} UTC: {counts or 'none ended'}"
        bars.append(Bar(round(index * slot, 2), blocks, title))
    times = [f"{start + throughput.span * quarter / 4:{clock}}" for quarter in range(4)]
    return Chart(bars, slot, ceiling, [*times, "now"])


def _round_up(highest: int) -> int:
    """To a round number whose half is one too."""
    steps: Iterator[int] = (
        step * 10**power for power in count() for step in (2, 4, 6, 8, 10, 12, 16)
    )
    return next(step for step in steps if step >= highest)


def sparkline(counts: Sequence[int]) -> str:
    """The points of a line in a box of 100 by 100."""
    highest, last = max([*counts, 1]), max(len(counts) - 1, 1)
    return " ".join(
        f"{100 * index / last:.1f},{100 - 100 * each / highest:.1f}"
        for index, each in enumerate(counts)
    )
