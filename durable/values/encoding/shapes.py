"""What an annotation says of a value's types, apart from its validators and constraints."""

import dataclasses
import typing
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from functools import lru_cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import pydantic

from durable.values.encoding import hints, lookup
from durable.values.encoding.scalars import SCALARS
from durable.values.lazy import cached_property
from durable.values.was import Was

_BUILT_IN = {*SCALARS, str, int, dict, list, tuple, set, frozenset}
_REITERABLE = (list, tuple, set, frozenset, deque, dict, str, bytes)
_QUALIFIERS = ("Required", "NotRequired", "ReadOnly", "Final")
# Under these, pydantic's JSON is not the value, though it may well be of the same type.
_RECODERS: Any = (
    *(pydantic.PlainSerializer, pydantic.WrapSerializer, pydantic.GetPydanticSchema),
    *(pydantic.Json, pydantic.EncodedStr, pydantic.EncodedBytes),
)


def _has_fields(kind: type) -> bool:
    return (
        dataclasses.is_dataclass(kind)
        or pydantic.BaseModel in kind.__mro__
        or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
    )


has_fields: Callable[[type], bool] = lru_cache(maxsize=1024)(_has_fields)


def is_recordable(kind: type) -> bool:
    """The four kinds of class that may be recorded by name."""
    return has_fields(kind) or issubclass(kind, Enum)


class Option:
    """One arm of a union. `cls` is None if it takes anything."""

    is_exact = False  # see `Shape.exact`

    def __init__(self, bare: Any, metadata: tuple[Any, ...]) -> None:
        self.bare = bare
        self.was = [extra.name for extra in metadata if isinstance(extra, Was)]
        self.metadata = tuple(extra for extra in metadata if not isinstance(extra, Was))
        origin = get_origin(bare) or bare
        is_class = isinstance(origin, type) and origin not in (Any, object, hints.Unknown)
        self.cls: type | None = origin if is_class else None
        self.arguments = get_args(bare)
        self.literals: tuple[Any, ...] | None = None
        self.is_recoded = any(isinstance(extra, _RECODERS) for extra in metadata)
        self.is_typed_dict = is_class and hasattr(origin, "__required_keys__")
        self.is_recordable = is_class and is_recordable(origin)
        self.has_fields = self.is_typed_dict or (is_class and has_fields(origin))

    @property
    def annotation(self) -> Any:
        return Annotated[self.bare, *self.metadata] if self.metadata else self.bare

    @cached_property
    def parts(self) -> dict[Any, "Shape"]:
        """The shapes inside it: by key or position, under `...` for all, under None for keys."""
        cls, arguments = self.cls, self.arguments
        if cls is None or self.is_recordable or not issubclass(cls, Iterable):
            return {}
        if self.is_typed_dict:
            parts: dict[Any, Any] = hints.of_class(cls, arguments)
        elif issubclass(cls, Mapping):
            parts = dict(zip((None, ...), (*arguments, int) if cls is Counter else arguments))  # noqa: B905
        elif cls is tuple and ... not in arguments:
            parts = dict(enumerate(arguments))
        else:
            parts = {...: arguments[0]} if arguments else {}
        shapes = {place: shape_of(part) for place, part in parts.items()}
        return {place: it.exact for place, it in shapes.items()} if self.is_exact else shapes

    @cached_property
    def places(self) -> dict[Any, "Shape"]:
        """Its parts, also under the names that a TypedDict's keys once had."""
        return {old: part for part in self.parts.values() for old in part.was if old} | self.parts

    def admits(self, kind: type) -> bool:
        return self.cls is None or self.cls in kind.__mro__ or _is_abstractly(kind, self.cls)

    def fits(self, value: Any) -> bool:
        kind, cls, parts = type(value), self.cls, self.parts
        if self.is_recoded:
            return False
        if self.literals is not None:
            return kind is cls and value in self.literals
        if self.is_typed_dict:
            if kind is not dict or not value.keys() >= self._required_keys:
                return False
            if self.is_exact and not value.keys() <= self._exact_keys:
                return False
            for key, item in value.items():  # noqa: SIM110 (a generator would double the cost)
                if not parts.get(key, ANY).fits(item):
                    return False
            return True
        if kind is not cls and not (
            self.admits(kind) and (cls not in _BUILT_IN or kind is bool or is_recordable(kind))
        ):
            return False
        if not parts:
            return True
        if 0 in parts:
            return len(value) == len(parts) and all(map(Shape.fits, parts.values(), value))
        if None in parts:
            return parts[None].all_fit(value) and parts.get(..., ANY).all_fit(value.values())
        return isinstance(value, _REITERABLE) and parts[...].all_fit(value)

    @cached_property
    def _exact_keys(self) -> set[str]:
        """None will do if one has been renamed, as a rollback needs a note of that."""
        return set() if len(self.places) > len(self.parts) else {*self.parts}

    @cached_property
    def _required_keys(self) -> set[str]:
        # Python cannot see `NotRequired` in an annotation that is a string.
        cls: Any = self.cls
        optional = {
            key
            for key, hint in hints.of_class(cls).items()
            if getattr(get_origin(hint), "_name", None) == "NotRequired"
        }
        return set(cls.__required_keys__) - optional


def _is_abstractly(kind: type, cls: type) -> bool:
    try:
        return issubclass(kind, cls)
    except TypeError:  # a TypedDict, or a protocol that cannot be checked
        return bool(getattr(cls, "_is_protocol", False))


def unqualified(hint: Any) -> Any:
    """Without `NotRequired` and its like, which pydantic takes only inside a class."""
    is_qualified = getattr(get_origin(hint), "_name", None) in _QUALIFIERS
    return unqualified(get_args(hint)[0]) if is_qualified else hint


def _options(hint: Any, metadata: tuple[Any, ...] = ()) -> Iterator[Option]:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        yield from _options(arguments[0], (*arguments[1:], *metadata))
    elif origin is typing.Union or origin is UnionType:
        for arm in arguments:
            yield from _options(arm, metadata)
    elif origin is Literal:
        for kind in dict.fromkeys(map(type, arguments)):
            option = Option(kind, metadata)
            option.literals = arguments
            yield option
    elif (inner := unqualified(hint)) is not hint:
        yield from _options(inner, metadata)
    elif isinstance(hint, typing.NewType):
        yield from _options(hint.__supertype__, metadata)
    elif isinstance(hint, TypeVar) and hint.__bound__:
        yield from _options(hint.__bound__, metadata)
    elif type(alias := origin or hint).__name__ == "TypeAliasType":
        bound = dict(zip(alias.__type_params__, arguments, strict=False))
        yield from _options(hints.substituted(hints.of_alias(alias), bound), metadata)
    else:
        yield Option(NoneType if hint is None else hint, metadata)


class Shape:
    def __init__(self, options: Iterable[Option]) -> None:
        self.options = tuple(options)
        self.classes = [option for option in self.options if option.is_recordable]
        self.only_class = self.classes[0].cls if len(self.classes) == 1 else None
        self.names_of_only_class = ("", self.only_class and lookup.name_of(self.only_class))
        self.is_open = any(option.cls is None for option in self.options)
        self.was = [*dict.fromkeys(name for option in self.options for name in option.was)]
        plain = [o for o in self.options if not o.is_recoded and o.literals is None]
        self._takes_anything = any(option.cls is None for option in plain)
        self._exact = {o.cls for o in plain if o.is_recordable or not o.arguments}
        # Nothing says whether a dict with no record stands for a dict or for an instance.
        self._doubts_dicts = any(option.has_fields for option in self.classes)
        if self._doubts_dicts:
            self._exact.discard(dict)
        self._parts: dict[Any, Shape] = {}

    def fits(self, value: Any) -> bool:
        """Whether it has these types. An instance answers for its own fields."""
        if self._takes_anything or type(value) in self._exact:
            return True
        if self._doubts_dicts and type(value) is dict:
            return False
        for option in self.options:  # noqa: SIM110 (a generator would double the cost)
            if option.fits(value):
                return True
        return False

    def all_fit(self, values: Iterable[Any]) -> bool:
        if self._takes_anything or self._exact.issuperset(map(type, values)):
            return True
        return all(map(self.fits, values))

    def admits(self, kind: type) -> bool:
        return any(option.admits(kind) for option in self.options)

    def part(self, place: Any) -> "Shape":
        """The shape of the item at a key or position; with `KEYS`, that of a mapping's keys."""
        if place is KEYS:
            place, default = None, None
        else:
            place, default = place if place in self._places else ..., ...
        if (shape := self._parts.get(place)) is None:
            inner = [
                option.places.get(place) or option.parts.get(default, ANY)
                for option in self.options
                if option.cls is None or option.parts or option.cls in (dict, list, tuple, set)
            ]
            shape = self._parts[place] = union(inner)
        return shape

    @cached_property
    def _places(self) -> set[Any]:
        return {place for option in self.options for place in option.places} - {None}

    @cached_property
    def or_anything(self) -> "Shape":
        return union([self, ANY])

    @cached_property
    def exact(self) -> "Shape":
        """A TypedDict fits this one only if it has no unknown key, and has had none renamed."""
        if not self.has_typed_dicts:
            return self
        options = [Option(option.bare, option.metadata) for option in self.options]
        for exact, option in zip(options, self.options, strict=True):
            exact.is_exact, exact.literals, exact.was = True, option.literals, option.was
        return Shape(options)

    @cached_property
    def is_bare(self) -> bool:
        """Whether types are all that it asks for, outside the classes that it names."""
        return not any(
            option.metadata or (option.is_typed_dict and hasattr(option.cls, "__pydantic_config__"))
            for option in self._within
        )

    @cached_property
    def has_typed_dicts(self) -> bool:
        return any(option.is_typed_dict for option in self._within)

    @cached_property
    def has_fields(self) -> bool:
        return any(option.has_fields for option in self._within)

    @cached_property
    def _within(self) -> list[Option]:
        """Its options and those of its parts, short of the fields of the classes that it names."""
        found = [*self.options]
        for option in found:
            found += {it for part in option.parts.values() for it in part.options}.difference(found)
        return found


def union(shapes: list[Shape]) -> Shape:
    if len(shapes) < 2:
        return shapes[0] if shapes else ANY
    return Shape(dict.fromkeys(option for shape in shapes for option in shape.options))


KEYS = object()
shape_of = hints.cached_by_annotation(lambda hint: Shape(_options(hint)))
ANY: Shape = shape_of(Any)
