"""Rebuilding a value from the data and the note that `writing.py` made of it."""

import copy
from collections import defaultdict, deque, namedtuple
from collections.abc import Iterator
from enum import Enum
from functools import lru_cache
from itertools import repeat
from typing import Any

from pydantic import ValidationError

from durable.values.encoding import hints, lookup, tagged
from durable.values.encoding.encode import FACTORIES, MAPPINGS, SEQUENCES, Dropped, DroppedField
from durable.values.encoding.layouts import Layout, layout_of
from durable.values.encoding.scalars import BY_NAME, Unstorable, in_zone
from durable.values.encoding.shapes import ANY, KEYS, Shape, has_fields, is_recordable, union
from durable.values.encoding.validation import Fields, carry_over, mismatch

Note = dict[str, Any]

_SEQUENCES = {kind.__name__: kind for kind in SEQUENCES}
_MAPPINGS = {kind.__name__: kind for kind in MAPPINGS}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in FACTORIES}


class Reader:
    """With `classes`, a recorded name may stand for any class; without, only for one of its shape.

    With `insists`, a class that cannot be found is an error, rather than read as its fields.
    Without `builds`, every instance is left as `Fields`, for the caller to validate.
    """

    def __init__(
        self,
        *,
        classes: bool = False,
        insists: bool = False,
        builds: bool = True,
        known: dict[str, type] | None = None,
    ) -> None:
        self._classes, self._insists, self._builds = classes, insists, builds
        self._known: dict[str, type | None] = dict(known or {})
        self._keeps_types = False
        self.revised = False  # whether validation has filled anything in
        self.dropped: Dropped = {}
        self._kept: list[Any] = []  # so that the ids in `dropped` stay taken

    def read(self, data: Any, note: Any, shape: Shape) -> Any:
        if note is None:
            return data
        kind, note = (note, {}) if type(note) is str else (note["is"], note)
        if scalar := BY_NAME.get(kind):
            value = scalar.parse(data)
            return in_zone(value, note.get("zone"), note.get("fold", 0)) if note else value
        if kind == "object":
            return self._instance(data, note, shape)
        if kind in _SEQUENCES:
            parts = enumerate(zip(data, _notes(note), strict=False))
            items = [self.read(item, its, shape.part(n)) for n, (item, its) in parts]
            return deque(items, note.get("maxlen")) if kind == "deque" else _SEQUENCES[kind](items)
        if kind in _MAPPINGS:
            pairs = dict(self._pairs(data, note, shape))
            if kind == "defaultdict":
                return defaultdict(_FACTORIES[note["factory"]], pairs)
            return _MAPPINGS[kind](pairs)
        if kind == "enum":
            return self._member(data, note, shape)
        if kind == "parsed":
            return self._parsed(data, note, shape)
        if kind == "secret":
            return tagged.unpack(data)
        if kind == "utf8":
            return data.encode()
        if kind == "serialized":
            return data
        raise Unstorable(f"holds a {kind}, which only a newer release of durable can read")

    def _pairs(self, data: Any, note: Note, shape: Shape) -> Iterator[tuple[Any, Any]]:
        key_shape = shape.part(KEYS)
        if "pairs" in note:
            for (key, item), (key_note, its) in zip(data["value"], _notes(note), strict=False):
                key = self.read(key, key_note, key_shape)
                yield key, self.read(item, its, shape.part(key))
            return
        types, each = note.get("types", {}), note.get("each")
        for text, item in data.items():
            key = self.read(int(text) if "numbered" in note else text, note.get("keys"), key_shape)
            yield key, self.read(item, types.get(text, each), shape.part(key))

    def _parsed(self, data: Any, note: Note, shape: Shape) -> Any:
        for option in shape.options if self._builds else ():
            if (option.cls and option.cls.__name__) == note.get("by"):
                adapter = hints.adapter_for(option.annotation if "whole" in note else option.bare)
                if adapter:
                    return adapter.validate_json(tagged.encode(data))
        return data

    def _class(self, note: Note, shape: Shape, keys: Any = None) -> type | None:
        """The class of a member of an enum or, if it has `keys`, of an instance."""

        def is_wanted(cls: type) -> bool:
            return is_recordable(cls) and issubclass(cls, Enum) == (keys is None)

        name, only = note.get("of", ""), shape.only_class
        if only and (not name or name == lookup.name_of(only)) and is_wanted(only):
            return only
        named = [*{o.cls: None for o in shape.classes if o.cls and is_wanted(o.cls)}]
        if not name:
            return named[0] if len(named) == 1 else None
        for cls in named:
            if lookup.name_of(cls) == name:
                return cls
        if self._classes and "row" in note and not named:
            place = f"{name}{[*keys]}"
            if place not in self._known and shape.admits(tuple):
                self._known[place] = _row_class(name, tuple(keys), self._known.get(name))
            return self._known.get(place)
        if self._classes:
            if name not in self._known:
                self._known[name] = lookup.find(name, is_wanted, named or [object])
            if (found := self._known[name]) and shape.admits(found):
                return found
        short = lookup.short_name(name)
        moved = [cls for cls in named if lookup.short_name(lookup.name_of(cls)) == short] or named
        if moved or not (self._classes and shape.is_open):
            return moved[0] if len(moved) == 1 else None

        def is_the_same(cls: type) -> bool:
            if not (is_wanted(cls) and lookup.is_same_project(name, cls)):
                return False
            return keys is None or {field.key for field in layout_of(cls).fields.values()} == {
                *keys
            }

        found = self._known[name] = lookup.namesake(name, is_the_same)
        if found is None and self._insists:
            raise Unstorable(
                f"holds a {name}, a class that cannot be found here. Define it at the top of that "
                "module, or annotate the function with the class that replaces it"
            )
        return found

    def _member(self, data: Any, note: Note, shape: Shape) -> Any:
        value = self.read(data, note.get("value"), ANY)
        cls: Any = self._class(note, shape)
        if cls is None:
            return value
        try:
            return cls[value] if "by_name" in note else cls(value)
        except (KeyError, ValueError):
            if not self._builds or not shape.is_open:
                return value  # for validation to take, or to refuse by name
            raise Unstorable(f"holds {value!r}, which is no longer a {cls.__qualname__}") from None

    def _instance(self, data: Any, note: Note, shape: Shape) -> Any:
        stored = {"root": data} if "root" in note else data
        if "order" in note:
            stored = dict(zip(note["order"], data, strict=True))
        cls = self._class(note, shape, stored)
        layout = layout_of(cls, shape) if cls else None
        if layout is None or not self._builds or layout.is_root != ("root" in note):
            return self._unbuilt(stored, note, shape, layout)
        types, aliases = note.get("types", {}), note.get("aliases", {})
        unset, unchecked = note.get("unset", ()), note.get("unchecked", ())
        fields, extras, dropped, retyped = {}, {}, {}, {}
        for key, item in stored.items():
            field = layout.fields.get(aliases.get(key, key)) or layout.by_key.get(key)
            its = types.get(key)
            if field is None or field.name in fields:
                if layout.takes_extras:
                    extras[_extra_name(key, note)] = self.read(item, its, ANY)
                else:
                    name = aliases.get(key, key)
                    dropped[key] = DroppedField(name, (item, its), name in unset, key in unchecked)
            elif key in unchecked:
                fields[field.name] = self.read(item, its, field.shape.or_anything)
            else:
                value = fields[field.name] = self.read(item, its, field.shape)
                if its == "serialized" or not field.shape.fits(value):
                    retyped[field.name] = tagged.unpack(item)
        if retyped or len(fields) < len(layout.fields):
            absent = note.get("absent", ())
            added = [name for name in layout.fields if name not in fields and name not in absent]
            if retyped or added:
                fields, unset = self._validated(layout, fields, retyped, added), [*unset, *added]
        state = note.get("state", {})
        others = {name: self.read(item, its, ANY) for name, (item, its) in state.items()}
        if "derived" in note:
            scratch = layout.build(copy.deepcopy(fields), {}, extras, unset)
            others |= _derived(layout, scratch, note["derived"])
        instance = layout.build(fields, others, extras, unset)
        if dropped:
            self.dropped[id(instance)] = dropped
            self._kept.append(instance)
        return instance

    def _validated(
        self, layout: Layout, fields: dict[str, Any], retyped: dict[str, Any], added: list[str]
    ) -> dict[str, Any]:
        self.revised = True
        names = [*retyped, *added]
        try:
            try:
                valid = layout.validate(fields, names, strict=False)
            except ValidationError as error:
                # What was a UUID and is now a str, say, is right only as its text.
                refused = {problem["loc"][0] for problem in error.errors() if problem["loc"]}
                as_text = {name: retyped[name] for name in retyped.keys() & refused}
                valid = layout.validate(fields | as_text, names, strict=False)
        except Exception as error:  # a user's validator may raise anything
            raise mismatch(layout.cls, error) from None
        for name in retyped:
            carry_over(fields[name], valid[name], self.dropped)
        return valid

    def _unbuilt(self, stored: Any, note: Note, shape: Shape, layout: Layout | None) -> Any:
        """Its fields. They are as JSON has them, unless one would lose a type that way for good."""
        if "typed" in note and not self._keeps_types:
            self._keeps_types = True
            try:
                return self._unbuilt(stored, note, shape, layout)
            finally:
                self._keeps_types = False
        layouts = [layout_of(o.cls, shape) for o in shape.classes if o.cls and has_fields(o.cls)]
        layouts = [layout] if layout else layouts
        types, aliases = note.get("types", {}), note.get("aliases", {})
        fields = Fields()
        fields.unset = note.get("unset", ())
        for position, (key, item) in enumerate(stored.items()):
            found = [one.by_key.get(key) or one.fields.get(aliases.get(key)) for one in layouts]
            if wanted := [field for field in found if field]:
                inner = union([field.shape for field in wanted])
            else:
                inner = (
                    shape if "root" in note else shape.part(position if "order" in note else key)
                )
            is_typed = self._keeps_types or wanted or not inner.is_open
            value = self.read(item, types.get(key), inner) if is_typed else tagged.unpack(item)
            if "root" in note:
                return value
            is_named = layout and wanted and "order" not in note
            fields.put(wanted[0].inputs[0] if is_named else (_extra_name(key, note),), value)
        if "order" in note:
            return [*fields.values()]
        return fields if layouts else dict(fields)


def _row_class(name: str, fields: tuple[str, ...], known: type | None) -> type:
    """Rows of different queries may share a name, so the fields must agree too."""

    def is_wanted(cls: type) -> bool:
        return issubclass(cls, tuple) and getattr(cls, "_fields", None) == fields

    if known and is_wanted(known):
        return known
    return lookup.find(name, is_wanted, [tuple]) or _new_row_class(name, fields)


@lru_cache(maxsize=1024)
def _new_row_class(name: str, fields: tuple[str, ...]) -> type:
    return namedtuple(lookup.short_name(name), fields, rename=True, module=name.partition(":")[0])


def _extra_name(stored_key: str, note: Note) -> str:
    """An extra field is stored under another key if its own is taken."""
    return next((name for name, key in note.get("extras", ()) if key == stored_key), stored_key)


def _notes(note: Note) -> Iterator[Any]:
    if "kinds" in note:
        return (note["kinds"][pick] for pick in note["picks"])
    return repeat(note.get("each"))


def _derived(layout: Layout, scratch: Any, wanted: dict[str, str]) -> dict[str, Any]:
    """Attributes that could not be stored. The class makes them on a copy, which it may change."""
    if layout.is_model:
        scratch.model_post_init(None)
    elif hasattr(scratch, "__post_init__"):
        scratch.__post_init__()
    made = layout.take_apart(scratch)[1]
    for name, kind in wanted.items():
        if name not in made or type(made[name]).__qualname__ != kind:
            problem = f"is a {kind}, which would not come back whole. Use plain data"
            raise Unstorable(problem, f".{name}")
    return {name: made[name] for name in wanted}
