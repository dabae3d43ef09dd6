"""Flattening a value into plain JSON data, and a note of all that the data does not say.

A note is None for JSON's own types, the name of a type, or a dict whose "is" gives that name and
whose other keys describe the parts. `decode.py` is the reverse of this file.
"""

import json
import math
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime, time
from enum import Enum
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from pydantic import Secret, SecretBytes, SecretStr

from durable.values.encoding import hints, lookup
from durable.values.encoding.layouts import Field, Layout, layout_for, layout_of
from durable.values.encoding.limits import MAX_BYTES, MAX_DEPTH, survey, too_deep
from durable.values.encoding.scalars import SCALARS, Unstorable, zone_of
from durable.values.encoding.secrets import Masked
from durable.values.encoding.shapes import ANY, KEYS, Shape, has_fields
from durable.values.encoding.tagged import TAG, Foreign, checked_text, packed_secret

Flat = tuple[Any, Any]  # the data and its note

UNKNOWN = "$unknown"  # in a note: the keys that the class did not have when it was written
LOST_CLASS = TAG  # among unknown fields, where none has this key: the class it was stored as
SEQUENCES = {list, tuple, set, frozenset, deque}
MAPPINGS = {dict, OrderedDict, Counter, defaultdict}
FACTORIES = (list, dict, set, int, float, str, bool, tuple)  # of a defaultdict
_BY_ANNOTATION = "In a payload, the annotation must name that very class; or use plain data"


class UnknownField(NamedTuple):
    """A stored field that its class does not have. It stays stored, for code that has it."""

    name: str
    flat: Flat
    is_unset: bool = False
    is_unchecked: bool = False


class Kept(dict[int, tuple[Any, dict[str, UnknownField]]]):
    """The unknown fields of each object, by key. It holds the object, so its id stays taken."""

    def of(self, owner: Any) -> dict[str, UnknownField]:
        return self[id(owner)][1] if id(owner) in self else {}

    def add(self, owner: Any, fields: dict[str, UnknownField]) -> None:
        if fields:
            self[id(owner)] = owner, fields


def without_unknown_keys(text: str) -> str:
    """For a digest of JSON that quotes stored values, which must stay what it was on 0.2.0."""
    if UNKNOWN not in text:
        return text
    text = re.sub(r',\\"\$unknown\\":\[.*?\\"\]', "", text)
    return text.replace(r"{\"is\":\"object\"}", r"\"object\"")


def _note(kind: str, **details: Any) -> Any:
    return _note_of(kind, details)


def _note_of(kind: str, details: dict[str, Any]) -> Any:
    note = {"is": kind}
    for name, detail in details.items():
        if detail:
            note[name] = detail
    return note if len(note) > 1 else kind


class Writer:
    """With `classes`, an instance may be of any class; without, its shape must name the class."""

    def __init__(self, classes: bool, kept: Kept | None = None) -> None:
        self._classes, self.kept = classes, kept
        self.seen: dict[str, type] = {}
        self._unsaid = 0  # parts whose type neither JSON nor their annotation would give
        self._secrets = 0

    def write(self, value: Any, shape: Shape, depth: int = 0) -> Flat:
        kind = type(value)
        if kind is str:
            return checked_text(value), None
        if kind is int or kind is bool or value is None or (kind is float and math.isfinite(value)):
            return value, None
        if kind in SCALARS:
            return _scalar(value)
        if depth >= MAX_DEPTH:
            raise too_deep()
        if kind in SEQUENCES:
            return self._sequence(value, shape, depth + 1)
        if kind in MAPPINGS and getattr(value, "default_factory", list) in FACTORIES:
            return self._mapping(value, shape, depth + 1)
        if issubclass(kind, Enum):
            return self._member(value, shape, depth + 1)
        if kind is UnknownField:
            return value.flat  # type: ignore[no-any-return]
        if has_fields(kind):
            return self._instance(value, shape, depth + 1)
        if isinstance(value, Secret | SecretStr | SecretBytes | Masked):
            return self._secret(value)
        if kind.__name__ == "ValidatorIterator":  # what pydantic makes of an `Iterable`
            return self.write(_drained(value), shape, depth)
        return _parsed(value, shape)

    def _part(self, value: Any, shape: Shape, depth: int, place: Any) -> Flat:
        try:
            flat = self.write(value, shape, depth)
        except Unstorable as error:
            step = f".{place.name}" if type(place) is Field else f"[{place!r}]"
            error.place = step + error.place
            raise
        if flat[1] is not None and (shape.is_open or flat[1] in ("float", "bytes")):
            self._unsaid += 1
        return flat

    def _secret(self, secret: Any) -> Flat:
        if type(secret) not in (SecretStr, SecretBytes, Masked):
            # Not Foreign, which would have a class's own serializer write it in the clear.
            raise Unstorable(
                f"is a {type(secret).__qualname__}, which cannot be stored encrypted. "
                "Use SecretStr or SecretBytes"
            )
        self._secrets += 1
        return packed_secret(secret), "secret"

    def _sequence(self, value: Any, shape: Shape, depth: int) -> Flat:
        parts = [self._part(item, shape.part(n), depth, n) for n, item in enumerate(value)]
        most = getattr(value, "maxlen", None)
        note = _note(type(value).__name__, **_table(note for _, note in parts), maxlen=most)
        return [data for data, _ in parts], None if note == "list" else note

    def _mapping(self, value: Any, shape: Shape, depth: int) -> Flat:
        key_shape, kind = shape.part(KEYS), type(value).__name__
        keys = [self._part(key, key_shape, depth, key) for key in value]
        items = [self._part(item, shape.part(key), depth, key) for key, item in value.items()]
        factory = getattr(getattr(value, "default_factory", None), "__name__", None)
        key_type, key_note = (type(keys[0][0]), keys[0][1]) if keys else (str, None)
        if key_type in (str, int) and all(
            type(key) is key_type and note == key_note and key != TAG for key, note in keys
        ):
            data = {str(key): item for (key, _), (item, _) in zip(keys, items, strict=True)}
            notes = {key: note for key, (_, note) in zip(data, items, strict=True) if note}
            table = _table(note for _, note in items) if notes else {}
            parts: dict[str, Any] = {"types": notes} if "kinds" in table else table
            if shape.has_typed_dicts and (layout := layout_for(value, shape)) and layout.is_dict:
                parts[UNKNOWN] = [key for key in data if key not in layout.known]
                parts["was"] = layout.old_names
            note = _note(kind, **parts, keys=key_note, numbered=key_type is int, factory=factory)
            return data, None if note == "dict" else note
        pairs = [[key, item] for (key, _), (item, _) in zip(keys, items, strict=True)]
        notes = _table([key, item] for (_, key), (_, item) in zip(keys, items, strict=True))
        return {TAG: "dict", "value": pairs}, _note(kind, **notes, pairs=True, factory=factory)

    def _name(self, value: Any, shape: Shape) -> str | None:
        kind: Any = type(value)
        if not self._classes:
            if shape.only_class is kind:
                return None
            if all(option.cls is not kind for option in shape.classes):
                raise Foreign(value, _BY_ANNOTATION)
        name = lookup.remember(kind)
        if self.seen.setdefault(name, kind) is not kind and not _is_mere_row(kind):
            raise Foreign(value, "Another class in the value has the same name: rename one")
        return name

    def _member(self, member: Enum, shape: Shape, depth: int) -> Flat:
        name = self._name(member, shape)
        with suppress(Foreign):
            data, note = Writer(classes=False).write(member.value, ANY, depth)
            return data, _note("enum", of=name, value=note)
        return member.name, _note("enum", of=name, by_name=True)

    def _instance(self, instance: Any, shape: Shape, depth: int) -> Flat:
        name, layout = self._name(instance, shape), layout_of(type(instance), shape)
        fields, others = layout.take_apart(instance)
        data: Any = {}
        types, unchecked, aliases, unsaid = {}, [], {}, self._unsaid
        for field_name, part in fields.items():
            key = (field := layout.fields[field_name]).key
            try:
                data[key], types[key] = self._part(part, field.shape, depth, field)
                if not field.shape.fits(part):
                    unchecked.append(key)
            except Foreign:
                if not (flat := _serialized(instance, layout, field)):
                    raise
                data[key], types[key] = flat
            if key != field_name:
                aliases[key] = field_name
        unset, extras = [], {}
        if layout.is_model:
            unset = [name for name in fields if name not in instance.__pydantic_fields_set__]
            for extra, part in (instance.__pydantic_extra__ or {}).items():
                key = extra
                while key == TAG or key in data or key in layout.by_key:
                    extras[extra] = key = f"{key}_"
                data[key], types[key] = self._part(part, ANY, depth, extra)
                unset += [] if extra in instance.__pydantic_fields_set__ else [extra]
        unknown = self._unknown(instance) if self.kept else {}
        for key, old in unknown.items():
            if key not in data and key != LOST_CLASS:
                data[key], types[key] = old.flat
                aliases |= {key: old.name} if key != old.name else {}
                unset += [old.name] if old.is_unset else []
                unchecked += [key] if old.is_unchecked else []
        is_typed = self._unsaid > unsaid
        state, derived = self._state(others, depth) if others else (None, None)
        details = {
            "of": name,
            "once": LOST_CLASS in unknown and unknown[LOST_CLASS].name,
            "types": {key: note for key, note in types.items() if note},
            "aliases": aliases,
            "unset": unset,
            "unchecked": unchecked,
            UNKNOWN: len(data) > len(fields) and [*data][len(fields) :],
            # Of an open model's keys, these are some release's fields. The rest are mere extras.
            "declared": layout.takes_extras
            and self.kept is not None
            and [key for key in data if key in layout.by_key or key in unknown],
            "was": layout.old_names,
            "absent": len(fields) < len(layout.fields) and [*layout.fields.keys() - fields.keys()],
            "extras": extras and [*extras.items()],
            "state": state,
            "derived": derived,
            "order": layout.is_tuple and [*data],
            "root": layout.is_root,
            "typed": is_typed,
            "row": name and layout.is_tuple and _is_mere_row(layout.cls),
        }
        data = [*data.values()] if layout.is_tuple else data["root"] if layout.is_root else data
        return data, _note_of("object", details)

    def _unknown(self, instance: Any) -> dict[str, UnknownField]:
        """An open model holds its own, so a handler may have deleted one."""
        unknown = self.kept.of(instance) if self.kept else {}
        if (extras := getattr(instance, "__pydantic_extra__", None)) is None:
            return unknown
        return {key: old for key, old in unknown.items() if key in extras or key == LOST_CLASS}

    def _state(self, others: dict[str, Any], depth: int) -> tuple[Any, Any]:
        """Attributes that are not fields. One such as a lock must be made anew by the class."""
        state, derived = {}, {}
        for name, part in others.items():
            try:
                survey(part)
                state[name] = self.write(part, ANY, depth)
            except Unstorable:
                derived[name] = type(part).__qualname__
        return state, derived


@lru_cache(maxsize=1024)
def _is_mere_row(cls: Any) -> bool:
    """A named tuple made on the fly, as database drivers do: its field names are all there is."""
    if not issubclass(cls, tuple) or "<locals>" in cls.__qualname__ or lookup.is_listed(cls):
        return False
    return {name for name in dir(cls) if name[0] != "_"} <= {*getattr(cls, "_fields", ()), *dir(())}


def _scalar(value: Any) -> Flat:
    kind = type(value)
    if kind is bytes:
        with suppress(UnicodeError):
            if b"\0" not in value:  # or `->>` would refuse the whole document
                return value.decode(), "utf8"
    text = SCALARS[kind].flatten(value)
    if kind is datetime or kind is time:
        zone, fold = zone_of(value)
        return text, _note(kind.__name__, zone=zone, fold=fold)
    return text, kind.__name__


def _table(notes: Iterable[Any]) -> dict[str, Any]:
    """The notes of many items, with each different one written once."""
    notes = list(notes)
    if not notes or notes.count(notes[0]) == len(notes):
        return {"each": notes[0]} if notes else {}
    numbers: dict[str, tuple[int, Any]] = {}
    picks = [numbers.setdefault(repr(note), (len(numbers), note))[0] for note in notes]
    return {"kinds": [note for _, note in numbers.values()], "picks": picks}


def _drained(iterator: Iterator[Any]) -> list[Any]:
    items: list[Any] = []
    while more := list(islice(iterator, 3 * len(items) + 1024)):
        items += more[: MAX_BYTES // 2 + 1 - len(items)]
        survey(items)
    return items


def _parsed(value: Any, shape: Shape) -> Flat:
    """A type that only pydantic knows, such as a path or a URL, is stored as pydantic spells it."""
    for option in shape.options:
        for is_whole in (False, True) if option.metadata else (False,):
            adapter = hints.adapter_for(option.annotation if is_whole else option.bare)
            with suppress(Exception):
                assert adapter
                text = adapter.dump_json(value, by_alias=True, round_trip=True, warnings="error")
                if (option.cls or is_whole) and _same(adapter.validate_json(text), value):
                    by = option.cls and option.cls.__name__
                    return _as_plain(text, _note("parsed", by=by, whole=is_whole))
    raise Foreign(value)


def _serialized(instance: Any, layout: Layout, field: Field) -> Flat | None:
    """By the class's own `@field_serializer`. Only the field's validators can read that back."""
    with suppress(Exception):
        text = instance.__pydantic_serializer__.to_json(
            instance, include={field.name}, by_alias=False, round_trip=True, warnings="error"
        )
        data = json.loads(text) if layout.is_root else json.loads(text)[field.name]
        fields = layout.take_apart(instance)[0]
        again = layout.validate(fields | {field.name: data}, [field.name], strict=False)
        if _same(again[field.name], fields[field.name]):
            return _as_plain(json.dumps(data), "serialized")
    return None


def _as_plain(text: str | bytes, note: Any) -> Flat:
    data, needs = Writer(classes=False).write(json.loads(text), ANY)
    if needs:
        raise ValueError("it holds NaN, or a key that looks like ours")
    return data, note


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    return bool(one == other) or (_compares_by_identity(one) and vars(one) == vars(other))


def _compares_by_identity(value: Any) -> bool:
    return not any("__eq__" in vars(base) for base in type(value).__mro__[:-1])
