"""An entity's state, the one value that is stored again after a handler has changed it.

So it is validated again, and it is given back the fields that its classes do not have.
"""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from copy import copy
from typing import Any, NamedTuple

from pydantic import ValidationError

from durable.values.codec import Codec, Stored, as_text, codec_for, refusal
from durable.values.encoding import hints, tagged
from durable.values.encoding.encode import Flat, Kept, UnknownField, Writer
from durable.values.encoding.layouts import Field, Layout, layout_for, layout_of
from durable.values.encoding.limits import survey
from durable.values.encoding.renames import NO_EXCUSES
from durable.values.encoding.scalars import SCALARS, Unstorable
from durable.values.encoding.shapes import Shape, has_fields, shape_of
from durable.values.encoding.validation import carry_over, mismatch
from durable.values.encoding.walking import items_of, mapped
from durable.values.lazy import cached_property

_WHAT = "ctx.state"
_ABSENT = object()


class _Found(NamedTuple):
    """An object or a collection, as the call found it. What replaces it inherits from it."""

    value: Any
    cls: type | None
    unknown: dict[str, Any]
    parts: dict[Any, "_Found"]  # by field, key or position


_NOTHING = _Found(None, None, {}, {})


class StateCodec(Codec):
    def __init__(self, state_type: Any) -> None:
        super().__init__(shape_of(state_type))
        self._type, self._codec = state_type, codec_for(state_type)

    def load(self, text: str, **_: Any) -> Stored:
        return self._codec.load(text, classes=True, doubted=NO_EXCUSES.doubted)

    def open(self, text: str | None) -> "OpenState":
        """For a call to change. With no text, it is that of a new id. Raises InvalidValue."""
        kept = Kept()
        if text is None:
            text, value = self._codec.store(self._type(), "at its start", classes=True)
        else:
            text, value = self._codec.load(text, classes=True, kept=kept)
        return OpenState(self._type, self._codec, Stored(text, value), kept)


class OpenState:
    """The state that a call found, with what must be known of it to save what the call leaves."""

    def __init__(self, state_type: Any, codec: Codec, found: Stored, kept: Kept) -> None:
        self._type, self._codec, self._shape = state_type, codec, shape_of(state_type)
        self.found, self.kept = found, kept
        self.objects: dict[int, _Found] = {}  # by id
        self.root = self._remember(found.value, self._shape) if kept else _NOTHING

    def store(self, value: Any) -> str:
        """Raises InvalidValue."""
        shape = self._shape
        try:
            is_json, fits = survey(value), shape.is_bare and shape.fits(value)
            if not (is_json and fits and not self.kept):
                if not fits:
                    value = self._validated(value)
                text = as_text(*_StateWriter(self).write(value, shape), shape.fits(value))
                if '"derived"' in text:  # only reading it shows whether its class can make those
                    self._codec.load(text, classes=True, doubted=())
                return text
        except Exception as error:
            raise refusal(_WHAT, error) from None
        return self._codec.store(value, _WHAT, classes=True).text

    def was(self, path: list[Any]) -> Any:
        """The JSON data that the call found there."""
        data = self._data
        for step in path:
            if type(data) is list and type(step) is int and step < len(data):
                data = data[step]
            elif type(data) is dict and (str(step) in data or step != "root"):
                data = data.get(str(step), _ABSENT)
        return data

    @cached_property
    def held(self) -> set[str]:
        """The JSON of each object that the call found, wherever it was."""
        return {json.dumps(each) for each in _objects_in(self._data)}

    @cached_property
    def had_misfits(self) -> bool:
        """If not, a misfit is new even if its JSON is not, as with "5" for `Decimal(5)`."""
        return '"unchecked"' in self.found.text

    @cached_property
    def _data(self) -> Any:
        return tagged.split_record(tagged.decode(self.found.text))[0]

    def _validated(self, value: Any) -> Any:
        hint = self._type
        if not (adapter := hints.adapter_for(hint)):
            if not _may_be(value, self._shape):
                raise mismatch(hint, ValueError(f"it is a {type(value).__qualname__}"))
            return value
        try:
            valid = adapter.validate_python(value)
        except Exception as error:  # a user's validator may raise anything
            raise mismatch(hint, error) from None
        carry_over(value, valid, self._shape, self.kept)
        return valid

    def _remember(self, value: Any, shape: Shape) -> _Found:
        kind, parts = type(value), [*items_of(value, shape)]
        unknown: dict[str, Any] = self.kept.of(value)
        if has_fields(kind):
            fields = (layout := layout_of(kind, shape)).fields
            held = layout.take_apart(value)[0].items()
            parts = [(part, fields[name].shape, fields[name].key) for name, part in held]
        elif id(value) in self.kept and (typed_dict := layout_for(value, shape)):
            kind, unknown = typed_dict.cls, typed_dict.take_apart(value)[1]
        elif not parts:
            return _NOTHING
        inner = {step: self._remember(part, its) for part, its, step in parts}
        found = self.objects[id(value)] = _Found(value, kind, unknown, inner)
        return found


class _StateWriter(Writer):
    """It validates only the fields that the call has changed.

    The others passed once, and may not again: a time expires, and a deploy tightens a constraint.
    """

    kept: Kept

    def __init__(self, state: OpenState) -> None:
        super().__init__(classes=True, kept=state.kept)
        self._open = state
        self.path: list[Any] = []  # the names, keys and positions that lead to the current part
        self._found = state.root  # the current part, or else what it has replaced

    def _part(self, value: Any, shape: Shape, depth: int, place: Any) -> Flat:
        if type(value) in SCALARS or type(value) in (str, int):  # nothing lies further in
            return Writer._part(self, value, shape, depth, place)
        outer, step = self._found, place.key if type(place) is Field else place
        self._found = self._open.objects.get(id(value)) or outer.parts.get(step, _NOTHING)
        self.path.append(step)
        try:
            return super()._part(value, shape, depth, place)
        finally:
            self.path.pop()
            self._found = outer

    def _sequence(self, value: Any, shape: Shape, depth: int) -> Flat:
        """A position says nothing of which item is there, so only an equal copy replaces one."""
        if self._found.parts:
            staying, copies = {*map(id, value)}, {}
            gone: dict[str, deque[_Found]] = defaultdict(deque)
            for item in self._found.parts.values():
                if item.cls and id(item.value) not in staying:
                    gone[repr(item.value)].append(item)
            for n, new in enumerate(value) if gone else ():
                alike = None if id(new) in self._open.objects else gone.get(repr(new))
                if alike and alike[0].value == new:
                    copies[n] = alike.popleft()
            self._found = self._found._replace(parts=copies)
        return super()._sequence(value, shape, depth)

    def _inherited(self, value: Any, cls: type) -> dict[str, Any]:
        found = self._found
        return found.unknown if found.cls is cls and found.value is not value else {}

    def _unknown(self, instance: Any) -> dict[str, UnknownField]:
        return self._inherited(instance, type(instance)) | super()._unknown(instance)

    def _instance(self, instance: Any, shape: Shape, depth: int) -> Flat:
        data, note = super()._instance(instance, shape, depth)
        layout = layout_of(type(instance), shape)
        if "unchecked" not in note and (not layout.has_rules or data == self._open.was(self.path)):
            return data, note
        try:
            return self._checked(instance, shape, depth, (data, note))
        except Unstorable:
            if json.dumps(data) in self._open.held:  # it has only moved, as items of a list do
                return data, note
            raise

    def _checked(self, instance: Any, shape: Shape, depth: int, flat: Flat) -> Flat:
        (data, note), layout = flat, layout_of(type(instance), shape)
        fields, others = layout.take_apart(instance)
        changed = self._changed(layout, fields, data)
        if converted := self._converted(layout, fields, changed):
            extras = instance.__pydantic_extra__ if layout.is_model else None
            self._found = _Found(None, layout.cls, self._unknown(instance), self._found.parts)
            instance = layout.build(fields | converted, others, extras, note.get("unset", ()))
            data, note = super()._instance(instance, shape, depth)
        if changed and layout.has_model_validators and (adapter := hints.adapter_for(layout.cls)):
            _refuse_if_invalid(layout, lambda: adapter.validate_python(copy(instance)))
        return data, note

    def _mapping(self, value: Any, shape: Shape, depth: int) -> Flat:
        if not (shape.has_typed_dicts and (layout := layout_for(value, shape)) and layout.is_dict):
            return super()._mapping(value, shape, depth)
        if lost := self._inherited(value, layout.cls):
            value = value | {key: item for key, item in lost.items() if key not in value}
        data, note = super()._mapping(value, shape, depth)
        fields = layout.take_apart(value)[0]
        if converted := self._converted(layout, fields, self._changed(layout, fields, data)):
            return super()._mapping(value | converted, shape, depth)
        return data, note

    def _changed(self, layout: Layout, fields: dict[str, Any], data: Any) -> list[Field]:
        """Those that the call has changed, and that validation might refuse."""
        old = self._open.was(self.path)
        is_keyed = type(data) is dict and type(old) is dict and not layout.is_root
        changed = []
        for name, part in fields.items():
            field = layout.fields[name]
            is_same = (
                data.get(field.key) == old.get(field.key, _ABSENT) if is_keyed else data == old
            )
            if field.shape.fits(part):
                is_settled = is_same or not layout.has_rules
            else:
                is_settled = is_same and self._open.had_misfits
            if not is_settled:
                changed.append(field)
        return changed

    def _converted(
        self, layout: Layout, fields: dict[str, Any], changed: Collection[Field]
    ) -> dict[str, Any]:
        """What validation makes of those that have another type, such as an int for a Decimal."""
        checkable = [field for field in changed if _is_validated(field, fields[field.name], layout)]
        misfits = [field.name for field in checkable if not field.shape.fits(fields[field.name])]
        try:
            valid = layout.validate(fields, misfits) if misfits else fields
        except Exception as error:  # a user's validator may raise anything
            raise mismatch(layout.cls, error) from None
        # The others are only checked, as a validator that ran before might change them again.
        if others := [field.name for field in checkable if field.name not in misfits]:
            _refuse_if_invalid(layout, lambda: layout.validate(valid, others))
        for name in misfits:
            carry_over(fields[name], valid[name], layout.fields[name].shape, self.kept)
        return {
            name: _in_its_mappings(valid[name], fields[name], layout.fields[name].shape)
            for name in misfits
        }


def _objects_in(data: Any) -> Iterator[dict[str, Any]]:
    if type(data) is dict:
        yield data
    for part in data.values() if type(data) is dict else data if type(data) is list else ():
        yield from _objects_in(part)


def _in_its_mappings(valid: Any, given: Any, shape: Shape) -> Any:
    """Validation makes a plain dict of a defaultdict, whose defaults the next call relies on."""
    if not (type(valid) in (dict, list) and isinstance(given, type(valid))):
        return valid
    before = given if isinstance(given, dict) else dict(enumerate(given))
    valid = mapped(valid, shape, lambda item, its, at: _in_its_mappings(item, before.get(at), its))
    if type(given) is dict or type(valid) is list:
        return valid
    same_kind = copy(given)
    same_kind.clear()
    for key, item in valid.items():
        same_kind[key] = item
    return same_kind


def _refuse_if_invalid(layout: Layout, validate: Callable[[], object]) -> None:
    """Any other error comes from a validator that expects raw input, and was given its output."""
    try:
        validate()
    except Exception as error:
        if isinstance(error, ValidationError):
            raise mismatch(layout.cls, error) from None


def _is_validated(field: Field, value: Any, layout: Layout) -> bool:
    if field.default and type(default := field.default()) is type(value) and default == value:
        return False  # as in pydantic
    if any(option.is_recoded for option in field.shape.options):  # it takes only its encoded form
        return False
    is_described = layout.validates_itself or hints.adapter_for(field.hint) is not None
    return is_described or not _may_be(value, field.shape)


def _may_be(value: Any, shape: Shape) -> bool:
    """For a type that pydantic cannot describe. A TypedDict is checked as it is written."""
    if shape.fits(value) or (type(value) is dict and any(o.is_typed_dict for o in shape.options)):
        return True
    parts = [*items_of(value, shape)] if shape.admits(type(value)) else []
    return bool(parts) and all(_may_be(item, its) for item, its, _ in parts)
