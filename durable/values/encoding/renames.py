"""The rules for a stored name that its class does not have: it is moved, doubted or left alone."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from copy import copy
from enum import Enum
from typing import Any, NamedTuple

from durable.values.encoding import hints, secrets
from durable.values.encoding.encode import UNKNOWN, Kept, UnknownField
from durable.values.encoding.layouts import Field, Layout, layout_for, with_roots
from durable.values.encoding.scalars import Unstorable
from durable.values.encoding.shapes import Shape
from durable.values.encoding.walking import mapped

Note = dict[str, Any]
Readings = Callable[[str, Field], Iterable[Any]]  # what a stored key might be, for that field

ADVICE = "For a class that is not yours, retry the execution, which accepts the default"
ACCEPTED = "accepted_defaults"  # in an execution's `origin`: the reasons that `retry` has overruled
_MOST_NAMED = 5


class Source(Enum):
    """What a doubted value was stored as. Only an instance surely had the old name as a field."""

    DECLARED = "declared"  # a `Was` has tied the two names, so nothing but a retry excuses it
    INSTANCE = "instance"
    TYPED_DICT = "typed dict"
    OTHER = "other"  # plain data, or an instance of another class that still exists


class Doubt(NamedTuple):
    source: Source
    layout: Layout
    old: str
    new: str

    def __str__(self) -> str:
        old, cls = json.dumps(self.old[:100]), self.layout.cls.__name__
        return f'holds {old} where {cls} now has "{self.new}"'


class Excuses(NamedTuple):
    """The doubts that do not stop the current run."""

    accepted: str = ""
    doubted: frozenset[Source] = frozenset(Source)
    ignores_unknown_keys: bool = False  # in the payloads that it gives, as its release did


NO_EXCUSES = Excuses()
# Release 0.2.0 did not note which keys of a TypedDict were unknown when it stored them.
_OUTSIDE_A_RUN = Excuses(doubted=NO_EXCUSES.doubted - {Source.TYPED_DICT})
_OLDER_RELEASE = _OUTSIDE_A_RUN._replace(ignores_unknown_keys=True)
EXCUSES = ContextVar("durable_excuses", default=_OUTSIDE_A_RUN)


def excuses(origin: dict[str, Any] | None, *, is_from_older_release: bool) -> Excuses:
    """Those of an execution."""
    usual = _OLDER_RELEASE if is_from_older_release else NO_EXCUSES
    return usual._replace(accepted=origin[ACCEPTED]) if origin and ACCEPTED in origin else usual


def accepting(origin: dict[str, Any] | None, blocked_reason: str) -> dict[str, Any] | None:
    """The `origin` with which an execution passes the doubts that this reason names, if any."""
    if ADVICE not in blocked_reason:
        return origin
    return (origin or {}) | {ACCEPTED: (origin or {}).get(ACCEPTED, "") + blocked_reason}


class Undeclared(Unstorable):
    """The value is sound, and its class has not said whether a field is renamed or new."""


class Renames:
    """Those of one stored value."""

    def __init__(self, kept: Kept | None = None) -> None:
        self._kept = kept
        self.revised = False
        self.doubts: list[Doubt] = []
        self.notes: dict[int, tuple[Any, Note]] = {}  # of dicts, by id

    def moves(
        self, layout: Layout, stored: Mapping[str, Any], note: Note, source: Source, read: Readings
    ) -> dict[str, Field | None]:
        """The stored keys that go to a field of another name. None discards one."""
        names, unknown = note.get("aliases", {}), note.get(UNKNOWN, ())
        found = {k: layout.fields.get(names.get(k, k)) or layout.by_key.get(k) for k in stored}
        keys = {field.name: key for key, field in found.items() if field}
        strays = [key for key in stored if not found[key] and key not in layout.known]
        moves: dict[str, Field | None] = {}

        def doubt(key: str, field: Field, source: Source) -> None:
            self.doubts.append(Doubt(source, layout, names.get(key, str(key)), field.name))

        for key in sorted(strays, key=unknown.__contains__):
            forward = layout.by_old_name.get(names.get(key, key)) or layout.by_old_name.get(key)
            # After a rollback, it is the stored value that says what its field was called.
            back = (layout.fields.get(old) for old in note.get("was", {}).get(key, ()))
            if not (field := forward or next(filter(None, back), None)):
                continue
            own = keys.setdefault(field.name, key)
            if own == key and (forward or stored[key] is None):
                moves[key] = field
            elif key in unknown or (own != key and own not in unknown):
                continue  # the field's own value is the newer one
            elif own != key and stored[own] in (None, stored[key]) and forward:
                moves |= {key: field, own: None}
            elif own == key or stored[key] not in (None, stored[own]):
                doubt(key, field, Source.DECLARED)
        left = [k for k in strays if k not in moves and k not in unknown and stored[k] is not None]
        for name, field in layout.fields.items():
            is_there = name in keys or any(path[0] in stored for path in field.inputs)
            if not (is_there or name in note.get("absent", ()) or None in field.shape.was):
                for key in [key for key in left if _would_fit(key, field, read)]:
                    doubt(key, field, source)
        self.revised |= bool(moves)
        return moves

    def applied(self, value: Any, shape: Shape) -> Any:
        """With the same rules applied to each dict in it that stands for a class."""
        if not shape.has_fields:
            return value
        layout = layout_for(value, with_roots(shape)) if isinstance(value, dict) else None
        before = len(self.doubts)
        if layout and not layout.known.issuperset(value):
            value = self._moved(value, layout, self.notes.get(id(value), (None, {}))[1])
        outer = len(self.doubts)
        value = mapped(value, shape, lambda item, its, _: self.applied(item, its))
        if layout and layout.has_model_serializer and layout.has_model_validators:
            del self.doubts[before:]  # its keys mean whatever its validator makes of them
        if layout and "alias_generator" in layout.config:  # it respells plain classes within it too
            self.doubts[outer:] = [it for it in self.doubts[outer:] if it.layout.validates_itself]
        if layout and layout.is_dict and self._kept is not None and value.keys() - layout.known:
            self._kept[id(value)] = value, {}  # a TypedDict holds its unknown keys itself
        return value

    def _moved(self, data: dict[Any, Any], layout: Layout, note: Note) -> dict[Any, Any]:
        source = Source.TYPED_DICT if layout.is_dict else Source.OTHER
        source = Source.INSTANCE if note.get("is") == "object" else source
        moves = self.moves(layout, data, note, source, lambda key, _: [_plain(data[key])])
        result = copy(data) if moves else data
        for key in moves:
            del result[key]
        for key, field in moves.items():
            if field:
                field.put(result, data[key])
        return result

    def refuse(self, doubted: Collection[Source] | None) -> None:
        """Raises Undeclared if it has a doubt about one of these, which no retry has accepted."""
        if not self.doubts:
            return
        accepted, usual, _ = EXCUSES.get()
        doubted = {Source.DECLARED, *(usual if doubted is None else doubted)}
        doubts = [it for it in self.doubts if it.source in doubted and str(it) not in accepted]
        if doubts:
            named = ", and ".join([*dict.fromkeys(map(str, doubts))][:_MOST_NAMED])
            was = f"Was({json.dumps(doubts[0].old[:100])})"
            raise Undeclared(
                f'{named}. If it was renamed, annotate "{doubts[0].new}" with {was}, as in '
                f"Annotated[..., {was}]. If the field is new, annotate it with Was(None). {ADVICE}"
            )


def _plain(item: Any) -> Any:
    return item.flat[0] if type(item) is UnknownField else item


def _would_fit(key: str, field: Field, read: Readings) -> bool:
    """As it would after a `Was`, which also converts a value whose type has changed."""
    adapter = hints.adapter_for(field.hint)
    try:
        for value in read(key, field):
            with suppress(Exception):  # a user's validator may raise anything
                value = Renames().applied(value, field.shape)
                if field.shape.fits(value):
                    return True
                if adapter:
                    adapter.validate_python(value, strict=False)
                if adapter or (field.shape.has_fields and isinstance(value, dict | list)):
                    return True
    except Exception as error:
        return isinstance(error, secrets.KeyNeeded)
    return False
