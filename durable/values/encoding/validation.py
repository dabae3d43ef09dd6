"""What pydantic needs help with, on the one occasion that a value is validated."""

import dataclasses
import inspect
import json
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Any

from pydantic import FutureDate, FutureDatetime, ValidationError

from durable.values.encoding import tagged
from durable.values.encoding.encode import Kept, UnknownField, Writer
from durable.values.encoding.layouts import layout_for, layout_of, layouts_of, with_roots
from durable.values.encoding.renames import Renames
from durable.values.encoding.scalars import SCALARS, Unstorable
from durable.values.encoding.shapes import ANY, Shape, has_fields
from durable.values.encoding.walking import items_of, mapped

_SIMPLE = {str, int, bool, *SCALARS}
_CLOCKS = {FutureDatetime: datetime, datetime: datetime, FutureDate: date, date: date}


class Fields(dict[Any, Any]):
    """A stored instance that has yet to be validated."""

    unset: Collection[str] = ()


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
    if not dataclasses.is_dataclass(kind) or (layout := layout_of(kind, shape)).validates_itself:
        return mapped(value, shape, lambda item, its, _: with_checked_dataclasses(item, its))
    fields, others = layout.take_apart(value)
    doubtful = []
    for name, part in fields.items():
        if type(part) is not layout.fields[name].hint or type(part) not in _SIMPLE:
            fields[name] = with_checked_dataclasses(part, layout.fields[name].shape)
            doubtful.append(name)
    return layout.build(layout.validate(fields, doubtful), others) if doubtful else value


def carry_over(source: Any, valid: Any, shape: Shape, kept: Kept | None) -> None:
    """Restore what validation forgets: the unset fields, and those that it had no use for."""
    if source is valid or not isinstance(source, dict | list | tuple | deque):
        return
    kind = type(valid)
    layout = layout_for(valid, shape) if kind is dict else None
    layout = layout_of(kind, shape) if has_fields(kind) else layout
    if layout and layout.is_root:
        carry_over(source, valid.root, layout.fields["root"].shape, kept)
    elif layout and isinstance(source, dict):
        if isinstance(source, Fields) and layout.is_model:
            valid.__pydantic_fields_set__.difference_update(source.unset)
        fields, unknown = layout.take_apart(valid)[0], {}
        for key, item in source.items():
            if field := layout.by_key.get(key):
                carry_over(item, fields.get(field.name), field.shape, kept)
            elif kept is None or layout.takes_extras or key in layout.known or key == tagged.TAG:
                continue
            elif layout.is_dict:
                valid[key] = item
            else:
                with suppress(Unstorable):
                    unknown[str(key)] = UnknownField(str(key), Writer(True).write(item, ANY))
        if kept is not None:
            kept.add(valid, unknown)
    elif isinstance(valid, dict | list | tuple | deque) and len(source) == len(valid):
        made = [*valid.values()] if isinstance(valid, dict) else valid
        for (item, its, _), after in zip(items_of(source, shape), made, strict=False):
            carry_over(item, after, its, kept)


class _Number(float):
    text: str


def as_meant(text: str, shape: Shape) -> str:
    """JSON with its fields renamed, and with a string for each number that is meant for a Decimal.

    pydantic would read such a number through a float.
    """
    inexact = []

    def number(spelled: str) -> float:
        value = _Number(spelled)
        value.text = spelled
        if repr(value) != spelled:
            inexact.append(value)
        return value

    def exact(data: Any, shape: Shape, _: Any = None) -> Any:
        if type(data) is not _Number:
            return mapped(data, shape, exact)
        kinds = {option.cls for option in with_roots(shape).options}
        return data.text if Decimal in kinds and not kinds & {float, str} else data

    data = json.loads(text, parse_float=number)
    meant = Renames().applied(exact(data, shape) if inexact else data, shape)
    return text if meant is data else json.dumps(meant)


def has_only_expired(error: Exception) -> bool:
    return isinstance(error, ValidationError) and any(
        problem["type"] in ("datetime_future", "date_future") for problem in error.errors()
    )


def despite_expiry(data: Any, shape: Shape) -> Any:
    """Build a value that was valid when it was stored, though a time in it has since passed."""
    if type(data) is str:
        kinds = [_CLOCKS[option.cls] for option in shape.options if option.cls in _CLOCKS]
        return kinds[0].fromisoformat(data) if kinds else data
    parts = mapped(data, shape, lambda item, its, _: despite_expiry(item, its))
    layouts = [layout for layout in layouts_of(shape) if type(data) is dict and not layout.is_dict]
    for layout in layouts:
        fields = {f.name: part for key, part in parts.items() if (f := layout.by_key.get(key))}
        extras = {key: part for key, part in parts.items() if key not in layout.by_key}
        timed = {
            it.name for key, it in layout.by_key.items() if parts.get(key) is not data.get(key)
        }
        fitting = {name for name, part in fields.items() if layout.fields[name].shape.fits(part)}
        doubtful = layout.fields.keys() - timed - fitting
        try:
            valid = layout.validate(fields, doubtful, strict=False)
        except ValidationError:
            continue
        return layout.build(valid, {}, extras if layout.takes_extras else None)
    if layouts:
        raise Unstorable("holds a time that has passed, and does not suit its class otherwise")
    return parts
