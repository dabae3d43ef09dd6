"""Validating a user's value once, storing it as it is, and rebuilding it without validators."""

import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from json.encoder import encode_basestring_ascii
from typing import Any, NamedTuple, TypeVar

from pydantic import TypeAdapter, ValidationError

from durable.errors import InvalidValue
from durable.values.encoding import hints, secrets, tagged, validation
from durable.values.encoding.decode import Reader
from durable.values.encoding.encode import Kept, Writer
from durable.values.encoding.keys import CURRENT_KEYS, Keys
from durable.values.encoding.limits import MAX_BYTES as MAX_BYTES
from durable.values.encoding.limits import check_length, survey
from durable.values.encoding.renames import EXCUSES, Renames, Source, Undeclared
from durable.values.encoding.shapes import ANY, Shape, shape_of
from durable.values.encoding.tagged import TAG, Foreign, Unstorable
from durable.values.encoding.unknown_keys import KeyCheck
from durable.values.messages import MessageWriter
from durable.values.redaction import redacted

_ATOMS = {int, str, bool, type(None)}
_readable = json.JSONEncoder(
    separators=(",", ":"), allow_nan=False, check_circular=False, ensure_ascii=False
)


class Stored(NamedTuple):
    text: str
    value: Any  # as rebuilt, so that a first run sees what a replay will


class RawJson(str):
    """A value that is JSON already, whose numbers keep every digit that they were typed with."""


class CodeUnready(InvalidValue):
    """The value is sound. This process lacks the key to a secret in it, or a `Was` for a field."""


class Codec:
    """For unannotated values. `insists` is as for a `Reader`."""

    def __init__(
        self, shape: Shape = ANY, *, insists: bool = False, is_checked: bool = True
    ) -> None:
        self._shape, self._insists = shape if is_checked else shape.or_anything, insists
        # What fits this needs no note, and has no renamed field.
        self._exact = shape.exact if shape.has_typed_dicts else self._shape

    def is_like(self, other: "Codec") -> bool:
        return self is other

    def store(self, value: Any, what: str, *, classes: bool = False) -> Stored:
        """Validate a value, and write it. With `classes`, it may record them by name."""
        try:
            if type(value) is RawJson:
                return self._accept(str(value), ())
            return self._store(value, classes)
        except Exception as error:
            raise refusal(what, error) from None

    def load(
        self,
        text: str,
        *,
        classes: bool = False,
        doubted: Collection[Source] | None = None,
        kept: Kept | None = None,
    ) -> Stored:
        """Rebuild what `store` wrote. Another text comes back if that is to replace this one.

        It refuses what may be a rename in the `doubted` kinds of object, and adds to `kept` the
        fields that the classes do not have.
        """
        try:
            if "durable" not in text and self._exact.fits(value := tagged.decode(text)):
                return Stored(text, value)
            return self._load(text, classes, doubted, kept)
        except Exception as error:
            raise refusal("", error, text) from None

    def accept(
        self, text: str, what: str, *, has_passed: bool = False, is_addressed: bool = False
    ) -> Stored:
        """Validate a message from a sender that did not know this type.

        One that `has_passed` in an earlier run need only have the right types, as time has gone by.
        An instance in one that `is_addressed` to its receiver is of some release of the same class.
        """
        doubted = {Source.INSTANCE} if is_addressed else set()
        if has_passed:
            doubted |= EXCUSES.get().doubted & {Source.TYPED_DICT}
        try:
            return self._accept(text, doubted)
        except Exception as error:
            with suppress(InvalidValue):
                if has_passed:
                    return self.load(text)
            raise refusal(what, error, text) from None

    def unknown_key(self, given: Any, valid: Any, what: str) -> InvalidValue | None:
        """The refusal of a key in `given` that was ignored when it was validated into `valid`."""
        return None

    def loading_with(self, keys: Keys) -> "Codec":
        """For a caller that may be outside any run."""
        return self if keys is CURRENT_KEYS.get() else _KeyedCodec(self, keys)

    def _store(self, value: Any, classes: bool) -> Stored:
        if type(value) in _ATOMS:
            return Stored(_atom(value), value)
        with suppress(Foreign):
            text = tagged.dumps(value)
            if self._exact.fits(value):
                return Stored(text, tagged.rebuilt(text))
        return self._written(value, self._writer(classes), classes)

    def _load(
        self, text: str, classes: bool, doubted: Collection[Source] | None, kept: Kept | None
    ) -> Stored:
        """The one way in which a stored value is fitted to the annotation."""
        data, record = _parts(text)
        reader = Reader(classes=classes, insists=self._insists, kept=kept)
        shape, value = self._shape, data
        is_trusted = record is not None and "unchecked" in record
        if record is not None:
            inner = shape.or_anything if is_trusted else shape
            value = reader.read(data, record["stored_as"], inner)
        value, fits = reader.fitted(value, self._exact, shape, is_trusted)
        reader.renames.refuse(doubted)
        if not fits:
            # It was stored under another annotation, or by a release that kept no record.
            value = self._refitted(text, value, reader)
        elif not reader.renames.revised:
            return Stored(text, value)
        return self._revised(text, value, reader.kept, classes)

    def _refitted(self, text: str, value: Any, reader: Reader) -> Any:
        return value

    def _accept(self, text: str, doubted: Collection[Source]) -> Stored:
        stored = self._load(check_length(text), False, doubted, None)
        survey(stored.value)
        return stored

    def _writer(self, classes: bool) -> Writer:
        return Writer(classes)

    def _written(self, value: Any, writer: Writer, classes: bool) -> Stored:
        data, note = writer.write(value, self._shape)
        fits = self._shape.fits(value)
        text, shape = as_text(data, note, fits), self._shape if fits else self._shape.or_anything
        # The data is a copy already, so the caller's value and this one share nothing.
        reader = Reader(classes=classes, known=writer.seen, kept=writer.kept)
        value = reader.read(data, note, shape)
        if shape.has_typed_dicts:
            value, _ = reader.fitted(value, self._exact, shape, is_trusted=True)
        return Stored(text, value)

    def _revised(self, text: str, value: Any, kept: Kept | None, classes: bool) -> Stored:
        stored = self._written(value, Writer(classes, kept), classes)
        return Stored(text, stored.value) if _same_json(stored.text, text) else stored


class _KeyedCodec(Codec):
    def __init__(self, codec: Codec, keys: Keys) -> None:
        super().__init__()
        self._codec, self._keys = codec, keys

    def load(self, text: str, **options: Any) -> Stored:
        with self._keys.in_use():
            return self._codec.load(text, **options)


class MessageCodec(Codec):
    """For a value whose type only its receiver declares: an instance travels as its fields."""

    def _writer(self, classes: bool) -> Writer:
        return MessageWriter(classes=False)


class TypedCodec(Codec):
    """For annotated values."""

    def __init__(self, annotation: Any, adapter: TypeAdapter[Any]) -> None:
        super().__init__(shape_of(annotation), insists=True)
        self._annotation = type(None) if annotation is None else annotation
        self._validator, self._keys = adapter.validator, KeyCheck(adapter.core_schema)

    def is_like(self, other: Codec) -> bool:
        """The cache may give two for one annotation: to threads that race, or once it is full."""
        ours, theirs = self._annotation, other._annotation if isinstance(other, TypedCodec) else Any
        return bool(ours == theirs) and repr(ours) == repr(theirs)

    def unknown_key(self, given: Any, valid: Any, what: str) -> InvalidValue | None:
        if EXCUSES.get().ignores_unknown_keys:
            return None
        if type(given) is RawJson:
            given = self._as_sent(str(given), Reader(builds=False))
        found = self._keys.unknown_key(given, valid)
        return refusal(what, found) if found else None

    def _as_sent(self, text: str, reader: Reader) -> Any:
        data, record = _parts(text)
        survey(data)
        sent = reader.read(data, record["stored_as"], self._shape) if record else data
        return reader.renames.applied(sent, self._shape)

    def _store(self, value: Any, classes: bool) -> Stored:
        shape = self._shape
        if type(value) is self._annotation and type(value) in _ATOMS:
            return Stored(_atom(value), value)
        is_json = survey(value)
        # Validation could only turn a result that has the right types into one with worse.
        is_exact = (classes or is_json) and shape.is_bare and self._exact.fits(value)
        if not (is_exact or ((classes or is_json) and shape.is_bare and shape.fits(value))):
            try:
                if not (classes or is_json):
                    value = validation.with_checked_dataclasses(value, shape)
                value = self._validator.validate_python(value)
            except Exception as error:  # a user's validator may raise anything
                raise validation.mismatch(self._annotation, error) from None
        elif is_json and is_exact:
            with suppress(ValueError):  # NaN, or a surrogate
                text = check_length(_readable.encode(value))
                if TAG not in text and (text.isascii() or text.encode()):
                    return Stored(text, tagged.decode(text))
        return self._written(value, Writer(classes), classes)

    def _written(self, value: Any, writer: Writer, classes: bool) -> Stored:
        stored = super()._written(value, writer, classes)
        if classes or not self._shape.is_bare or not stored.text.endswith('"wrapped":true}}'):
            return stored
        # A payload such as a UUID stays a bare JSON string if its annotation says all the rest.
        data, record = _parts(stored.text)
        if record and not re.search('"(object|.unknown|was)"', json.dumps(record)):
            with suppress(Exception):
                text = _encoded(data)
                again = data if self._shape.fits(data) else self._validator.validate_json(text)
                if Writer(classes=False).write(again, self._shape) == (data, record["stored_as"]):
                    return Stored(text, again)
        return stored

    def _refitted(self, text: str, value: Any, reader: Reader) -> Any:
        try:
            valid = self._validated(text, value)
        except Exception as error:
            if _parts(text)[1] is not None or not validation.has_only_expired(error):
                raise validation.mismatch(self._annotation, error) from None
            valid = validation.despite_expiry(value, self._shape)
        validation.carry_over(value, valid, self._shape, reader.kept)
        return valid

    def _accept(self, text: str, doubted: Collection[Source]) -> Stored:
        valid = source = self._as_sent(check_length(text), reader := Reader(builds=False))
        reader.renames.refuse(doubted)
        if "stored_as" in text or not (self._shape.is_bare and self._shape.fits(source)):
            try:
                valid = self._validated(text, source)
            except Exception as error:
                raise validation.mismatch(self._annotation, error) from None
            validation.carry_over(source, valid, self._shape, None)
        elif not reader.renames.revised and self._exact.fits(source):
            return Stored(text, source)
        return self._revised(text, valid, None, classes=False)

    def _validated(self, text: str, source: Any) -> Any:
        """Python's types say more than JSON's, but a strict model takes only its own, or JSON."""
        if TAG not in text:
            text = validation.as_meant(text, self._shape)
            try:
                return self._validator.validate_json(text)
            except ValidationError as error:
                if error.errors()[0]["type"] != "json_invalid":  # a lone surrogate, say
                    raise
            source = json.loads(text)
        try:
            return self._validator.validate_python(source)
        except Exception:
            with suppress(Exception):
                if secrets.held_in(text):  # which JSON could only carry in the clear
                    return self._validator.validate_python(source, strict=False)
                data, record = _parts(text)
                flat = data if record else Writer(classes=False).write(data, ANY)[0]
                if TAG not in (text := tagged.encode(Renames().applied(flat, self._shape))):
                    return self._validator.validate_json(text)
            raise


def _atom(value: Any) -> str:
    if type(value) is str:
        return check_length(encode_basestring_ascii(tagged.checked_text(value)))
    if type(value) is int and value.bit_length() < 64:
        return str(value)
    return "null" if value is None else tagged.encode(value)


def _parts(text: str) -> tuple[Any, dict[str, Any] | None]:
    """The flat data and its record; or, if there is no record, the value."""
    if "stored_as" in text:
        data, record = tagged.split_record(tagged.decode(text))
        if record is not None:
            return data, record
    return tagged.rebuilt(text), None


def as_text(data: Any, note: Any, fits: bool) -> str:
    """The stored form of what a `Writer` made. A value that does not fit is marked as trusted."""
    record = {"stored_as": note} | ({} if fits else {"unchecked": True})
    return _encoded(data if note is None and fits else tagged.with_record(data, record))


def _encoded(data: Any) -> str:
    text = tagged.encode(data, _readable)
    try:
        text.encode()
    except UnicodeError:  # a lone surrogate can only be written as its escape
        return tagged.encode(data)
    return text


def _same_json(one: str, other: str) -> bool:
    return one == other or secrets.same_text(*(json.dumps(json.loads(it)) for it in (one, other)))


def refusal(what: str, error: Exception, stored: str = "") -> InvalidValue:
    """A validator's message may quote a secret that was in the `stored` text."""
    if isinstance(error, RecursionError):
        error = Unstorable("is nested too deep. Flatten it")
    if not isinstance(error, Unstorable):  # a class's own code may raise anything
        with suppress(Exception):
            return InvalidValue(
                redacted(f"{what} would not come back whole: {error!r}", stored).lstrip()
            )
        error = Unstorable(f"would not come back whole: {type(error).__name__}")
    place = error.place if len(error.place) < 200 else f"{error.place[:200]}..."
    kind = CodeUnready if isinstance(error, secrets.KeyNeeded | Undeclared) else InvalidValue
    return kind(redacted(f"{what}{place and ' at '}{place} {error.problem}", stored).lstrip())


PLAIN = Codec()
"""For a value whose producer is not known here. An instance of an unknown class reads as a dict."""
MESSAGE = MessageCodec()
_UNANNOTATED = Codec(insists=True)


def _codec(annotation: Any) -> Codec:
    if annotation in (object, hints.Unknown) or isinstance(annotation, TypeVar):
        return _UNANNOTATED
    if adapter := hints.adapter_for(annotation):
        return TypedCodec(annotation, adapter)
    # pydantic cannot check it, but it may still say which classes to expect.
    return Codec(shape_of(annotation), insists=True, is_checked=False)


_cached_codec = hints.cached_by_annotation(_codec)


def codec_for(annotation: Any) -> Codec:
    return _UNANNOTATED if annotation is Any else _cached_codec(annotation)


def codec_of(fn: Callable[..., Any], parameter: str = "return") -> Codec:
    """The codec for one of a function's annotations."""
    return codec_for(hints.of_function(fn, parameter))
