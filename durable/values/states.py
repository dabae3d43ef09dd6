"""An entity's state, the one value that is stored again after a handler has changed it.

So it is validated again, and it is given back the fields that its classes do not have.
"""

from collections.abc import Callable, Collection, Iterator
from copy import copy
from functools import cached_property
from typing import Any

from pydantic import ValidationError

from durable.values.codec import Codec, Stored, as_text, codec_for, refusal
from durable.values.encoding import hints, tagged
from durable.values.encoding.encode import Flat, Kept, UnknownField, Writer
from durable.values.encoding.layouts import Field, Layout, layout_for, layout_of
from durable.values.encoding.limits import survey
from durable.values.encoding.renames import NO_EXCUSES
from durable.values.encoding.scalars import SCALARS
from durable.values.encoding.shapes import Shape, has_fields, shape_of
from durable.values.encoding.validation import carry_over, mismatch
from durable.values.encoding.walking import items_of

Place = tuple[Any, ...]  # the class of an object, and the field names and dict keys that lead to it

_WHAT = "ctx.state"
_ABSENT = object()


class StateCodec(Codec):
    def __init__(self, state_type: Any) -> None:
        super().__init__(shape_of(state_type))
        self._type, self._codec = state_type, codec_for(state_type)

    def load(self, text: str, *, kept: Kept | None = None, **_: Any) -> Stored:
        return self._codec.load(text, classes=True, doubted=NO_EXCUSES.doubted, kept=kept)

    def open(self, text: str | None) -> "OpenState":
        """For a call to change. With no text, it is that of a new id. Raises InvalidValue."""
        kept = Kept()
        if text is None:
            text, value = self._codec.store(self._type(), "at its start", classes=True)
        else:
            text, value = self.load(text, kept=kept)
        return OpenState(self._type, self._codec, Stored(text, value), kept)


class OpenState:
    """The state that a call found, with what must be known of it to save what the call leaves."""

    def __init__(self, state_type: Any, codec: Codec, found: Stored, kept: Kept) -> None:
        self._type, self._codec, self._shape = state_type, codec, shape_of(state_type)
        self.found, self.kept = found, kept
        # A handler may put a new object in the place of one that has unknown fields.
        self.places = dict(self._places(found.value, self._shape, ())) if kept else {}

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

    def _places(self, value: Any, shape: Shape, path: Place) -> Iterator[tuple[Place, Any]]:
        kind, parts = type(value), []
        if isinstance(value, dict):
            parts = [*items_of(value, shape)]
            if id(value) in self.kept and (layout := layout_for(value, shape)):
                yield (layout.cls, *path), layout.take_apart(value)[1]
        elif has_fields(kind):
            fields = (layout := layout_of(kind, shape)).fields
            held = layout.take_apart(value)[0].items()
            parts = [(part, fields[name].shape, fields[name].key) for name, part in held]
            if unknown := self.kept.of(value):
                yield (kind, *path), unknown
        for part, its, step in parts:
            yield from self._places(part, its, (*path, step))


class _StateWriter(Writer):
    """It validates only the fields that the call has changed.

    The others passed once, and may not again: a time expires, and a deploy tightens a constraint.
    """

    kept: Kept

    def __init__(self, state: OpenState) -> None:
        super().__init__(classes=True, kept=state.kept)
        self._open = state
        self.path: list[Any] = []  # the names, keys and positions that lead to the current part

    def _part(self, value: Any, shape: Shape, depth: int, place: Any) -> Flat:
        if type(value) in SCALARS or type(value) in (str, int):  # nothing lies further in
            return Writer._part(self, value, shape, depth, place)
        self.path.append(place.key if type(place) is Field else place)
        try:
            return super()._part(value, shape, depth, place)
        finally:
            self.path.pop()

    def _unknown(self, instance: Any) -> dict[str, UnknownField]:
        return self.kept.of(instance) or self._open.places.get((type(instance), *self.path), {})

    def _instance(self, instance: Any, shape: Shape, depth: int) -> Flat:
        data, note = super()._instance(instance, shape, depth)
        layout = layout_of(type(instance), shape)
        if "unchecked" not in note and (not layout.has_rules or data == self._open.was(self.path)):
            return data, note
        fields, others = layout.take_apart(instance)
        changed = self._changed(layout, fields, data)
        if converted := self._converted(layout, fields, changed):
            extras = instance.__pydantic_extra__ if layout.is_model else None
            unknown = self._unknown(instance)
            instance = layout.build(fields | converted, others, extras, note.get("unset", ()))
            self.kept.add(instance, unknown)
            data, note = super()._instance(instance, shape, depth)
        if changed and layout.has_model_validators and (adapter := hints.adapter_for(layout.cls)):
            _refuse_if_invalid(layout, lambda: adapter.validate_python(copy(instance)))
        return data, note

    def _mapping(self, value: Any, shape: Shape, depth: int) -> Flat:
        if not (shape.has_typed_dicts and (layout := layout_for(value, shape)) and layout.is_dict):
            return super()._mapping(value, shape, depth)
        if id(value) not in self.kept:
            lost = self._open.places.get((layout.cls, *self.path), {})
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
        return {name: valid[name] for name in misfits}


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
