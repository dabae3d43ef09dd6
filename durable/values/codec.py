"""Turning a user's value into stored JSON text, and proving that it comes back whole."""

import dataclasses
import functools
import inspect
import json
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum
from types import SimpleNamespace
from typing import Any, NamedTuple

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError

from durable.errors import InvalidValue
from durable.values import tagged
from durable.values.tagged import MAX_DEPTH, TAG, Unstorable

MAX_BYTES = 16 * 1024 * 1024
_ATOMS = (int, str, bool, type(None))


class Stored(NamedTuple):
    text: str
    value: Any  # as decoded, so that a first run sees what a replay will


class Codec:
    """For unannotated values."""

    def store(self, value: Any, what: str, *, classes: bool = False) -> Stored:
        """Validate a value, and write it. With `classes`, it may record them by name."""
        try:
            stored = self._store(value)
        except Unstorable as error:
            place = error.place if len(error.place) < 200 else f"{error.place[:200]}..."
            raise InvalidValue(f"{what}{place and ' at '}{place} {error.problem}") from None
        text = stored.text
        if len(text) > MAX_BYTES // 4 and (size := len(text.encode())) > MAX_BYTES:
            raise InvalidValue(
                f"{what} takes {size:,} bytes, over the limit of 16 MiB. "
                "Keep it elsewhere and pass a reference"
            )
        return stored

    def load(self, text: str, *, classes: bool = False) -> Stored:
        """Rebuild what `store` wrote. Another text comes back if that is to replace this one."""
        return Stored(text, self._load(text))

    def accept(self, text: str, what: str) -> Stored:
        """Validate a message from a sender that did not know this type."""
        try:
            return Stored(text, self._load(text))
        except InvalidValue as error:
            raise InvalidValue(f"{what} {error}") from None

    def _load(self, text: str) -> Any:
        """Raises InvalidValue if the text does not suit the type."""
        return tagged.loads(text)

    def _store(self, value: Any) -> Stored:
        if value is None:
            return Stored("null", None)
        if type(value) is int and value.bit_length() < 64:
            return Stored(str(value), value)
        text = tagged.dumps(value)
        return Stored(text, value if type(value) in _ATOMS else tagged.loads(text))


class MessageCodec(Codec):
    """For a value whose type only its receiver declares: a model travels as its fields."""

    def _store(self, value: Any) -> Stored:
        if type(value) in _ATOMS:
            return super()._store(value)
        text = tagged.dumps(value, _as_fields)
        return Stored(text, tagged.loads(text))


def _as_fields(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(codec := codec_for(type(value)), TypedCodec) and _fields(value) is not None:
        return tagged.loads(codec._store(value).text)
    return value


class TypedCodec(Codec):
    """For annotated values, through pydantic."""

    def __init__(self, adapter: TypeAdapter[Any], annotation: Any) -> None:
        self._validator = adapter.validator
        self._serializer = adapter.serializer
        self._annotation = annotation

    def _load(self, text: str) -> Any:
        try:
            if TAG not in text:
                try:
                    return self._validator.validate_json(text)
                except ValidationError as error:
                    if error.errors()[0]["type"] != "json_invalid":  # a lone surrogate, say
                        raise
            return self._validator.validate_python(tagged.loads(text))
        except Exception as error:  # a user's validator may raise anything
            raise InvalidValue(self._mismatch(error)) from None

    def _store(self, value: Any) -> Stored:
        if type(value) is self._annotation and type(value) in _ATOMS:
            return super()._store(value)
        try:
            valid = self._validator.validate_python(value)
        except Exception as error:
            raise Unstorable(self._mismatch(error)) from None
        if valid is None:
            return Stored("null", None)
        # pydantic's JSON loses NaN, and the types under `Any`; the tagged form keeps them.
        with suppress(Exception):
            return self._proved(valid, self._as_json(valid))
        try:
            fields = self._serializer.to_python(
                valid, by_alias=True, round_trip=True, warnings="error"
            )
            return self._proved(valid, tagged.dumps(fields, _enum_value))
        except Unstorable:
            raise
        except Exception as error:
            raise Unstorable(f"would not come back whole: {error}") from None

    def _as_json(self, valid: Any) -> str:
        dumped = self._serializer.to_json(valid, by_alias=True, round_trip=True, warnings="error")
        text = dumped.decode()
        if "NaN" in text or "Infinity" in text or text.count("[") + text.count("{") > MAX_DEPTH:
            tagged.pack(json.loads(text, parse_constant=int))  # `int` refuses NaN and Infinity
        return text

    def _proved(self, valid: Any, text: str) -> Stored:
        decoded = self._load(text)
        if decoded != valid and (place := _first_difference(valid, decoded)) is not None:
            raise Unstorable(
                "would not come back whole. Annotate its exact type, or use plain data", place
            )
        return Stored(text, decoded)

    def _mismatch(self, error: Exception) -> str:
        expected = inspect.formatannotation(self._annotation)
        if not isinstance(error, ValidationError):
            return f"is not a valid {expected}: {error!r}"
        problems = [
            f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": ")
            for problem in error.errors(include_input=False)[:5]
        ]
        return f"is not a valid {expected} ({'; '.join(problems)})"


def _enum_value(value: Any) -> Any:
    return value.value if isinstance(value, Enum) else value


def _fields(value: Any) -> dict[str, Any] | None:
    if isinstance(value, BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _first_difference(before: Any, after: Any) -> str | None:
    """Where two values differ. Unlike `==`, it takes NaN for NaN and compares only fields."""
    if type(before) is not type(after):
        return None if before == after else ""
    if (fields := _fields(before)) is not None:
        others = _fields(after) or {}
        parts = [(f".{name}", part, others.get(name)) for name, part in fields.items()]
    elif isinstance(before, Mapping) and before.keys() == after.keys():
        parts = [(f"[{key!r}]", part, after[key]) for key, part in before.items()]
    elif isinstance(before, list | tuple) and len(before) == len(after):
        parts = [(f"[{index}]", part, after[index]) for index, part in enumerate(before)]
    else:
        return None if before == after or (before != before and after != after) else ""
    for step, old, new in parts:
        if (place := _first_difference(old, new)) is not None:
            return step + place
    return None


PLAIN = Codec()
MESSAGE = MessageCodec()


def codec_for(annotation: Any) -> Codec:
    if annotation is Any or annotation is object or isinstance(annotation, typing.TypeVar):
        return PLAIN
    # Unions that differ only in order are equal, but do not decode alike.
    spelling = None if isinstance(annotation, type) else repr(annotation)
    try:
        return _typed_codec(annotation, spelling)
    except TypeError:  # not hashable
        return _typed_codec.__wrapped__(annotation, spelling)


@functools.lru_cache(maxsize=1024)
def _typed_codec(annotation: Any, spelling: str | None) -> Codec:
    if annotation is None:
        annotation = type(None)
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(annotation)
    except PydanticUserError:
        # A class that pydantic cannot describe: PLAIN stores what it can and refuses the rest.
        return PLAIN
    return TypedCodec(adapter, annotation)


def codec_of(fn: Callable[..., Any], parameter: str = "return") -> Codec:
    """The codec for one of a function's annotations."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    if isinstance(fn, type):
        return codec_for(fn)
    if not hasattr(fn, "__annotations__") or dataclasses.is_dataclass(fn):
        fn = type(fn).__call__
    annotation = getattr(fn, "__annotations__", {}).get(parameter, Any)
    if annotation is Any or annotation is None or isinstance(annotation, type):
        return codec_for(annotation)
    # Resolve this annotation alone: the others may name imports made only for type checking.
    alone = SimpleNamespace(__annotations__={parameter: annotation})
    scope = getattr(inspect.unwrap(fn), "__globals__", {})
    try:
        return codec_for(typing.get_type_hints(alone, scope, include_extras=True)[parameter])
    except (NameError, AttributeError, TypeError):  # it is meant only for a type checker
        return PLAIN
