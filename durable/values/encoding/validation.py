"""What pydantic needs help with, on the one occasion that a value is validated."""

import dataclasses
import inspect
import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Any

from pydantic import FutureDate, FutureDatetime, ValidationError

from durable.values.encoding import tagged
from durable.values.encoding.encode import Dropped, DroppedField, Writer
from durable.values.encoding.layouts import Layout, layout_of
from durable.values.encoding.scalars import SCALARS, Unstorable
from durable.values.encoding.shapes import ANY, Shape, has_fields, union

_SIMPLE = {str, int, bool, *SCALARS}
_CLOCKS = {FutureDatetime: datetime, datetime: datetime, FutureDate: date, date: date}


class Fields(dict[Any, Any]):
    """A stored instance that has yet to be validated."""

    unset: Collection[str] = ()

    def put(self, path: tuple[Any, ...], value: Any) -> None:
        inner: dict[Any, Any] = self
        for step in path[:-1]:
            inner = inner.setdefault(step, {})
        inner[path[-1]] = value


def mismatch(annotation: Any, error: Exception) -> Unstorable:
    expected = inspect.formatannotation(annotation)
    if not isinstance(error, ValidationError):
        return Unstorable(f"is not a valid {expected}: {error!r}")
    problems = [
        f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": ")
        for problem in error.errors(include_input=False, include_url=False)[:5]
    ]
    return Unstorable(f"is not a valid {expected} ({'; '.join(problems)})")


def with_checked_dataclasses(value: Any, shape: Shape) -> Any:
    """pydantic takes an instance on trust, but nothing has validated a plain dataclass."""
    kind = type(value)
    if shape.is_open:
        return value
    if kind is list or kind is tuple:
        return kind(with_checked_dataclasses(item, shape.part(n)) for n, item in enumerate(value))
    if kind is dict:
        return {
            key: with_checked_dataclasses(item, _shape_at(shape, key))
            for key, item in value.items()
        }
    if not dataclasses.is_dataclass(kind) or (layout := layout_of(kind, shape)).validates_itself:
        return value
    fields, others = layout.take_apart(value)
    doubtful = []
    for name, part in fields.items():
        if type(part) is not layout.fields[name].hint or type(part) not in _SIMPLE:
            fields[name] = with_checked_dataclasses(part, layout.fields[name].shape)
            doubtful.append(name)
    return layout.build(layout.validate(fields, doubtful), others) if doubtful else value


def carry_over(source: Any, valid: Any, dropped: Dropped | None) -> None:
    """Restore what validation forgets: the unset fields, and those that it had no use for."""
    if source is valid:
        return
    pairs: Any = ()
    if isinstance(source, list | tuple) and isinstance(valid, list | tuple):
        pairs = zip(source, valid, strict=False)
    elif isinstance(source, dict) and isinstance(valid, dict) and len(source) == len(valid):
        pairs = zip(source.values(), valid.values(), strict=True)
        if source.keys() == valid.keys():
            pairs = ((item, valid[key]) for key, item in source.items())
    elif has_fields(type(valid)):
        pairs = _carried_fields(source, valid, dropped)
    for before, after in pairs:
        if isinstance(before, dict | list | tuple):
            carry_over(before, after, dropped)


def _carried_fields(source: Any, valid: Any, dropped: Dropped | None) -> Iterator[tuple[Any, Any]]:
    layout = layout_of(type(valid))
    if layout.is_root:
        yield source, valid.root
    elif isinstance(source, dict):
        if isinstance(source, Fields) and layout.is_model:
            valid.__pydantic_fields_set__.difference_update(source.unset)
        inputs = {tagged.TAG, *(path[0] for one in layout.fields.values() for path in one.inputs)}
        for key, item in source.items():
            if field := layout.by_key.get(key):
                yield item, getattr(valid, field.name, None)
            elif dropped is not None and not layout.takes_extras and key not in inputs:
                with suppress(Unstorable):
                    flat = Writer(classes=True).write(item, ANY)
                    dropped.setdefault(id(valid), {})[str(key)] = DroppedField(str(key), flat)


def _layouts(shape: Shape) -> list[Layout]:
    return [layout_of(o.cls, shape) for o in shape.classes if o.cls and has_fields(o.cls)]


def _shape_at(shape: Shape, place: Any) -> Shape:
    """The shape of an item of JSON data, which may stand for a field of a class."""
    inner = []
    for layout in _layouts(shape):
        if layout.is_root:
            inner.append(_shape_at(layout.fields["root"].shape, place))
        elif field := layout.by_key.get(place) or dict(enumerate(layout.fields.values())).get(
            place
        ):
            inner.append(field.shape)
    return union(inner) if inner else shape.part(place)


class _Number(float):
    text: str


def with_exact_decimals(text: str, shape: Shape) -> str:
    """pydantic reads a JSON number through a float, so one meant for a Decimal is made a string."""
    inexact = []

    def number(spelled: str) -> float:
        value = _Number(spelled)
        value.text = spelled
        if repr(value) != spelled:
            inexact.append(value)
        return value

    def exact(data: Any, shape: Shape) -> Any:
        if type(data) is list:
            return [exact(item, _shape_at(shape, n)) for n, item in enumerate(data)]
        if type(data) is dict:
            return {key: exact(item, _shape_at(shape, key)) for key, item in data.items()}
        if type(data) is not _Number:
            return data
        roots = [layout.fields["root"].shape for layout in _layouts(shape) if layout.is_root]
        kinds = {option.cls for option in union([shape, *roots]).options}
        return data.text if Decimal in kinds and not kinds & {float, str} else data

    data = json.loads(text, parse_float=number) if "." in text or "e" in text.lower() else None
    return json.dumps(exact(data, shape)) if inexact else text


def has_only_expired(error: Exception) -> bool:
    return isinstance(error, ValidationError) and any(
        problem["type"] in ("datetime_future", "date_future") for problem in error.errors()
    )


def despite_expiry(data: Any, shape: Shape) -> Any:
    """Build a value that was valid when it was stored, though a time in it has since passed."""
    if type(data) is str:
        kinds = [_CLOCKS[option.cls] for option in shape.options if option.cls in _CLOCKS]
        return kinds[0].fromisoformat(data) if kinds else data
    if type(data) is list:
        return [despite_expiry(item, shape.part(n)) for n, item in enumerate(data)]
    if type(data) is not dict:
        return data
    parts = {key: despite_expiry(item, _shape_at(shape, key)) for key, item in data.items()}
    for layout in _layouts(shape):
        fields = {f.name: part for key, part in parts.items() if (f := layout.by_key.get(key))}
        extras = {key: part for key, part in parts.items() if key not in layout.by_key}
        doubtful = [
            name
            for name, field in layout.fields.items()
            if name not in fields
            or not (_holds_time(fields[name]) or field.shape.fits(fields[name]))
        ]
        try:
            valid = layout.validate(fields, doubtful, strict=False)
        except ValidationError:
            continue
        return layout.build(valid, {}, extras if layout.takes_extras else None)
    if _layouts(shape):
        raise Unstorable("holds a time that has passed, and does not suit its class otherwise")
    return parts


def _holds_time(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_holds_time, value.values() if isinstance(value, dict) else value))
    return isinstance(value, date)
