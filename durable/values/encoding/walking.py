"""Going through the items of a collection, each with the shape that its annotation gives it."""

from collections import deque
from collections.abc import Callable, Iterator
from copy import copy
from typing import Any

from durable.values.encoding.layouts import layout_for, layouts_of, with_roots
from durable.values.encoding.shapes import ANY, Shape, union


def items_of(value: Any, shape: Shape) -> Iterator[tuple[Any, Shape, Any]]:
    """Each with its shape, and its key or position. Plain data may stand for a class."""
    shape = with_roots(shape)
    if isinstance(value, dict):
        layout = layout_for(value, shape)
        for key, item in value.items():
            field = layout and (layout.by_key.get(key) or layout.by_old_name.get(key))
            yield item, field.shape if field else ANY if layout else shape.part(key), key
    elif type(value) in (list, tuple, deque):
        rows = [[*layout.fields.values()] for layout in layouts_of(shape) if layout.is_tuple]
        for n, item in enumerate(value):
            named = [row[n].shape for row in rows if n < len(row)] if rows else None
            yield item, union(named) if named else shape.part(n), n


def mapped(value: Any, shape: Shape, change: Callable[[Any, Shape, Any], Any]) -> Any:
    """With `change` applied to each of its items. It is a copy only if one of them has changed."""
    result = value
    for item, its, place in items_of(value, shape):
        if (changed := change(item, its, place)) is not item:
            if result is value:
                result = list(value) if type(value) is tuple else copy(value)
            result[place] = changed
    return tuple(result) if type(value) is tuple and result is not value else result
