"""Laying an execution's steps and waits out along one axis of time."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

from durable.services.queries.timeline import Entry

_THINNEST = 0.8


def laid_out(entries: Sequence[Entry]) -> Iterator[tuple[Entry, float, float]]:
    """Each with its bar's left edge and width, as percentages of the axis."""
    first = min(entry.start for entry in entries)
    axis = max(max(entry.end for entry in entries) - first, timedelta(milliseconds=1))
    for entry in entries:
        width = round(max(100 * (entry.length / axis), _THINNEST), 2)
        yield entry, round(min(100 * ((entry.start - first) / axis), 100 - width), 2), width
