"""Rebuilding a value from the data and the note that `encode.py` made of it."""

import copy
from collections import defaultdict, deque, namedtuple
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from itertools import repeat
from typing import Any

from pydantic import ValidationError

from durable.values.encoding import hints, lookup, tagged
from durable.values.encoding.encode import (
    FACTORIES,
    LOST_CLASS,
    MAPPINGS,
    SEQUENCES,
    UNKNOWN,
    Kept,
    UnknownField,
)
from durable.values.encoding.layouts import Field, Layout, layout_for, layout_of, layouts_of
from durable.values.encoding.renames import Note, Renames, Source
from durable.values.encoding.scalars import BY_NAME, Unstorable, in_zone
from durable.values.encoding.shapes import ANY, KEYS, Shape, is_recordable, union
from durable.values.encoding.validation import Fields, carry_over, mismatch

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
        kept: Kept | None = None,
    ) -> None:
        self._classes, self._insists, self._builds = classes, insists, builds
        self._known: dict[str, type | None] = {**known} if known else {}
        self._keeps_types = False
        self.kept = Kept() if kept is None else kept
        self.renames = Renames(self.kept)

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
            mapping = _MAPPINGS[kind](pairs)
            return self._noted(mapping, note) if UNKNOWN in note or "was" in note else mapping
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

    def fitted(self, value: Any, exact: Shape, shape: Shape, is_trusted: bool) -> tuple[Any, bool]:
        """With the keys of its dicts renamed, and whether it can then do without validation."""
        if exact.fits(value) or (is_trusted and not shape.has_typed_dicts):
            return value, True
        value = self.renames.applied(value, shape)
        return value, is_trusted or shape.fits(value)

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
            its = types.get(text, each)
            try:
                yield key, self.read(item, its, shape.part(key))
            except Unstorable:
                if not (layout := layout_for(data, shape)) or key in layout.known:
                    raise
                # Only the code that has this key of a TypedDict need have the class of its value.
                yield key, UnknownField(text, (item, its))

    def _noted(self, mapping: dict[Any, Any], note: Note) -> dict[Any, Any]:
        self.renames.notes[id(mapping)] = mapping, note
        return mapping

    def _parsed(self, data: Any, note: Note, shape: Shape) -> Any:
        for option in shape.options if self._builds else ():
            if (option.cls and option.cls.__name__) == note.get("by"):
                adapter = hints.adapter_for(option.annotation if "whole" in note else option.bare)
                if adapter:
                    return adapter.validate_json(tagged.encode(data))
        return data

    def _class(self, note: Note, shape: Shape, keys: Any = None) -> type | None:
        """The class of a member of an enum or, if it has `keys`, of an instance."""
        name, only = note.get("of", ""), shape.only_class
        if only and name in shape.names_of_only_class and issubclass(only, Enum) == (keys is None):
            return only

        def is_wanted(cls: type) -> bool:
            return is_recordable(cls) and issubclass(cls, Enum) == (keys is None)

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
            return keys is None or {it.key for it in layout_of(cls).fields.values()} == {*keys}

        found = self._known[name] = lookup.namesake(name, is_the_same)
        if found is None and self._insists:
            raise Unstorable(
                f"holds a {name}, a class that cannot be found here. Define it at the top of that "
                "module, or annotate the function with the class that replaces it"
            )
        return found

    def _class_of_instance(self, note: Note, shape: Shape, keys: Any) -> tuple[type | None, str]:
        """With the name of its real class, if another has to stand in, as after a rollback."""
        name = note.get("once") or note.get("of", "")
        cls = self._class(note, shape, keys)
        if cls and "once" in note:
            with suppress(Unstorable):  # it is still missing
                real = self._class(note | {"of": name}, shape, keys)
                cls = real if real and _is_named(real, name) else cls
        is_itself = not (cls and self._classes) or "row" in note or _is_named(cls, name)
        return cls, "" if is_itself else name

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
        cls, lost_class = self._class_of_instance(note, shape, stored)
        layout = layout_of(cls, shape) if cls else None
        if layout is None or not self._builds or layout.is_root != ("root" in note):
            return self._unbuilt(stored, note, shape, layout)
        types, aliases = note.get("types", {}), note.get("aliases", {})
        unset, unchecked = note.get("unset", ()), note.get("unchecked", ())
        moves = {}
        if not layout.known.issuperset(stored):
            moves = self._moves(layout, stored, note)
            renamed = {aliases.get(key, key): field.name for key, field in moves.items() if field}
            unset = [renamed.get(name, name) for name in unset]
        fields, extras, unknown, retyped = {}, {}, {}, {}
        for key, item in stored.items():
            name, its = aliases.get(key, key), types.get(key)
            field = layout.fields.get(name) or layout.by_key.get(key)
            if key in moves and not (field := moves[key]):
                continue
            if field is None or field.name in fields:
                if layout.takes_extras:
                    extras[_extra_name(key, note)] = self.read(item, its, ANY)
                if not layout.takes_extras or key in note.get("declared", ()):
                    unknown[key] = UnknownField(name, (item, its), name in unset, key in unchecked)
                continue
            inner, is_trusted = field.shape, key in unchecked
            value = (
                self.read(item, its, inner.or_anything if is_trusted else inner) if its else item
            )
            if its == "serialized" and not is_trusted:
                retyped[field.name] = item
            elif not inner.exact.fits(value):
                value, fits = self.fitted(value, inner.exact, inner, is_trusted)
                if not fits:
                    retyped[field.name] = Renames().applied(tagged.unpack(item), inner)
            fields[field.name] = value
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
        if lost_class:
            unknown[LOST_CLASS] = UnknownField(lost_class, (None, None))
        if unknown:
            self.kept.add(instance, unknown)
        return instance

    def _moves(self, layout: Layout, stored: Any, note: Note) -> dict[str, Field | None]:
        def readings(key: str, field: Field) -> Iterator[Any]:
            its = note.get("types", {}).get(key)
            yield Reader(classes=self._classes).read(stored[key], its, field.shape)
            yield tagged.unpack(stored[key])

        module, _, path = note.get("of", "").partition(":")
        is_ours = not (self._classes and path) or lookup.listed(module, path) in (None, layout.cls)
        source = Source.INSTANCE if is_ours else Source.OTHER
        return self.renames.moves(layout, stored, note, source, readings)

    def _validated(
        self, layout: Layout, fields: dict[str, Any], retyped: dict[str, Any], added: list[str]
    ) -> dict[str, Any]:
        self.renames.revised = True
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
            carry_over(fields[name], valid[name], layout.fields[name].shape, self.kept)
        return valid

    def _unbuilt(self, stored: Any, note: Note, shape: Shape, layout: Layout | None) -> Any:
        """Its fields. They are as JSON has them, unless one would lose a type that way for good."""
        if "typed" in note and not self._keeps_types:
            self._keeps_types = True
            try:
                return self._unbuilt(stored, note, shape, layout)
            finally:
                self._keeps_types = False
        layouts = [layout] if layout else [one for one in layouts_of(shape) if not one.is_dict]
        types, aliases = note.get("types", {}), note.get("aliases", {})
        fields = Fields()
        fields.unset = note.get("unset", ())
        for position, (key, item) in enumerate(stored.items()):
            name = aliases.get(key, key)
            found = [one.by_key.get(key) or one.fields.get(name) for one in layouts]
            renamed = [one.by_old_name.get(name) or one.by_old_name.get(key) for one in layouts]
            if wanted := [field for field in found + renamed if field]:
                inner = union([field.shape for field in wanted])
            else:
                inner = (
                    shape if "root" in note else shape.part(position if "order" in note else key)
                )
            is_typed = self._keeps_types or wanted or not inner.is_open
            value = self.read(item, types.get(key), inner) if is_typed else tagged.unpack(item)
            if "root" in note:
                return value
            if layout and found[0] and "order" not in note:
                found[0].put(fields, value)
            else:
                fields[_extra_name(key, note)] = value
        if "order" in note:
            return [*fields.values()]
        # A note with no details is stored as its bare kind, and has come here empty.
        return self._noted(fields if layouts else dict(fields), note or {"is": "object"})


@lru_cache(maxsize=1024)
def _is_named(cls: type | None, name: str) -> bool:
    """It may have moved to another module."""
    return cls is not None and lookup.short_name(lookup.name_of(cls)) == lookup.short_name(name)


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
