"""Exceptions, in a form that can be stored and raised again on a replay.

An exception's own code runs whenever it is printed or looked into, and may raise anything. Nothing
that describes or stores one here lets that out.
"""

import dataclasses
import json
import reprlib
import traceback
from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar, cast

from durable.errors import InvalidValue, PermanentError, StepFailed, blank_error
from durable.values.codec import MAX_BYTES, codec_for
from durable.values.encoding import lookup, secrets
from durable.values.encoding.layouts import assign, attributes, layout_of
from durable.values.encoding.limits import survey
from durable.values.encoding.renames import Renames, Source, Undeclared
from durable.values.names import storable_text
from durable.values.redaction import redacted

T = TypeVar("T")
Kinds = tuple[type[Exception], ...]  # those that a retry policy adds to PermanentError

_MOST_NAMED = 20  # members of a group, in its one line


class Failure(NamedTuple):
    error: str
    error_type: str | None = None
    traceback: str | None = None


def _or(default: T, attempt: Callable[[], T]) -> T:
    try:
        return attempt()
    except BaseException:
        return default


def _built_in(owner: type, name: str, instance: Any) -> Any:
    """An attribute as Python keeps it, whatever a subclass has put in its way."""
    return vars(owner)[name].__get__(instance)


def members_of(error: BaseException) -> list[BaseException]:
    """The errors in a group, at any depth; or the error itself."""
    found, pending, seen = [], [error], set()
    while pending:
        if id(error := pending.pop()) not in seen:
            seen.add(id(error))
            if issubclass(type(error), BaseExceptionGroup) and not _is_marked(error):
                pending += reversed(_built_in(BaseExceptionGroup, "exceptions", error))
            else:
                found.append(error)
    return found


def _is_marked(error: BaseException, unless: Kinds = ()) -> bool:
    return issubclass(type(error), (PermanentError, *unless))


def is_permanent(error: BaseException, unless: Kinds = ()) -> bool:
    """One permanent member is enough: trying the group again would only repeat that one."""
    return any(_is_marked(member, unless) for member in members_of(error))


def is_wholly(error: BaseException, kinds: Kinds) -> bool:
    """It is permanent or of one of these kinds, and if it is a group, so is every member."""
    return all(_is_marked(member, kinds) for member in members_of(error))


def describe(error: BaseException) -> Failure:
    kind = type(error)
    if issubclass(kind, StepFailed) and (stored := _or(None, lambda: _as_stored(error))):
        return stored
    line, members = _line(error), members_of(error)
    if members[0] is not error:
        line += f": {'; '.join(map(_line, members[:_MOST_NAMED]))}"
    path = _built_in(type, "__qualname__", kind)
    path = _or(path, lambda: f"{kind.__module__}.{path}".removeprefix("builtins."))
    frames = _built_in(BaseException, "__traceback__", error)
    whole = _or(None, lambda: "".join(traceback.format_exception(error))) or (
        f"Traceback (most recent call last):\n"
        f"{_or('', lambda: ''.join(traceback.format_tb(frames)))}{line}\n"
    )
    return Failure(_shown(line), storable_text(path), _shown(whole))


def _shown(text: str) -> str:
    return storable_text(_or(secrets.MASK, lambda: redacted(text)))


def _as_stored(error: Any) -> Failure:
    kind, trace = (part and storable_text(part) for part in (error.error_type, error.traceback))
    return Failure(storable_text(f"{error}"), kind, trace)


def _line(error: BaseException) -> str:
    name = _built_in(type, "__name__", type(error))

    def line() -> str:
        message = str(error)
        if not message and dataclasses.is_dataclass(error):  # keywords do not reach `args`
            message = repr(error).partition("(")[2].removesuffix(")")
        return f"{name}: {message}" if message else f"{name}"

    return _or(f"{name}: <its __str__ failed>", line)


def dump_failure(error: BaseException, unless: Kinds = ()) -> str:
    """The result of a failed step."""
    stored: dict[str, Any] = describe(error)._asdict()
    if not is_permanent(error, unless):
        return json.dumps(stored)
    members = members_of(error)
    if len(members) == 1:
        text = json.dumps(stored | _contents(members[0], unless))
    else:
        group = [describe(member)._asdict() | _contents(member, unless) for member in members]
        message = _shown(str.__str__(_built_in(BaseExceptionGroup, "message", error)))
        text = json.dumps(stored | {"message": message, "members": group})
    return text if len(text) <= MAX_BYTES else json.dumps(stored)


def _contents(error: BaseException, unless: Kinds) -> dict[str, Any]:
    """What rebuilds a permanent error. One that cannot be rebuilt comes back as StepFailed."""

    def contents() -> dict[str, Any]:
        held = attributes(error)
        if issubclass(type(error), OSError):  # whose message changes once these are set at all
            held = {
                name: p for name, p in held.items() if p is not None or name not in vars(OSError)
            }
        stored: dict[str, Any] = {
            "class": lookup.remember(type(error)),
            "args": [_dump_part(arg) for arg in _built_in(BaseException, "args", error)],
            "attributes": {name: _dump_part(p) for name, p in held.items() if type(name) is str},
        }
        _rebuilt(type(error), stored)
        if not _is_marked(error):
            stored["by_policy"] = True
        return stored

    return _or({}, contents) if _is_marked(error, unless) else {}


def dump_cause(error: BaseException, failure: Failure, task: str) -> str | None:
    """The PermanentError that an execution fails with, if it does, for whoever waits for it."""
    members = members_of(error)
    if len(members) > 1 or not (stored := _contents(members[0], ())):
        return None
    kinds = _built_in(type, "__mro__", type(members[0]))[1:]
    bases = [lookup.name_of(kind) for kind in kinds if issubclass(kind, PermanentError)]
    text = json.dumps(stored | {"bases": bases, "error": failure.error, "task": task})
    return text if len(text) <= MAX_BYTES else None


def load_cause(stored: dict[str, Any], own_tasks: Container[str]) -> PermanentError | InvalidValue:
    """Of its own class or, as the waiter may be another service, the nearest that is known here.

    If it cannot be read, it returns the reason. A class that one of `own_tasks` raised is missing
    only through a deploy, and its base would send a replay down another branch.
    """
    own = stored["class"]
    found = (_class_named(name, PermanentError) for name in (own, *stored["bases"]))
    is_expected = stored.get("task") in own_tasks and "<locals>" not in own
    try:
        if is_expected and _class_named(own, PermanentError) is None:
            return InvalidValue(f"is a {own}, a class that this worker has not imported")
        return cast(PermanentError, _restored(next(filter(None, found), PermanentError), stored))
    except Exception as error:  # a class's own code may raise anything
        return InvalidValue(str(error) if isinstance(error, InvalidValue) else _line(error))


def load_failure(key: str, text: str) -> Exception:
    """Raises InvalidValue if the deployed code lacks a class that the failure needs.

    A group of one comes back as that one, which both `except` and `except*` catch.
    """
    stored = json.loads(text)
    if "members" in stored:
        return ExceptionGroup(stored["message"], [_loaded(key, one) for one in stored["members"]])
    return _loaded(key, stored)


def _loaded(key: str, stored: dict[str, Any]) -> Exception:
    if "class" not in stored:
        return StepFailed(key, stored["error"], stored["error_type"], stored["traceback"])
    name, base = stored["class"], Exception if stored.get("by_policy") else PermanentError
    if (kind := _class_named(name, base)) is None:
        raise InvalidValue(f"holds a {name}, a class that this worker has not imported")
    return _restored(kind, stored)


def _class_named(name: str, base: type) -> type | None:
    def is_wanted(cls: type) -> bool:
        return issubclass(cls, base)

    return lookup.find(name, is_wanted, [base]) or lookup.namesake(name, is_wanted, base)


def _restored(kind: type, stored: dict[str, Any]) -> Exception:
    error = _rebuilt(kind, stored)
    if dataclasses.is_dataclass(kind):
        _fill_in(error, [_load_part(part) for part in stored["args"]])
    return error


def _rebuilt(kind: type, stored: dict[str, Any]) -> Exception:
    # Not through __init__, whose parameters need not be the exception's args.
    error: Exception = blank_error(kind)
    vars(BaseException)["args"].__set__(error, tuple(map(_load_part, stored["args"])))
    assign(error, {name: _load_part(part) for name, part in stored["attributes"].items()})
    return error


def _fill_in(error: Exception, args: list[Any]) -> None:
    """Fields that a deploy has added or renamed, and slots, which 0.1.0 kept only in `args`."""
    layout, held = layout_of(type(error)), attributes(error)
    given = {} if held.keys() & layout.fields else dict(zip(layout.fields, args, strict=False))
    held |= given
    renames = Renames()
    moves = renames.moves(layout, held, {}, Source.INSTANCE, lambda name, _: [held[name]])
    given |= {field.name: held[old] for old, field in moves.items() if field}
    try:
        renames.refuse([Source.INSTANCE])
    except Undeclared as doubt:
        raise InvalidValue(doubt.problem) from None
    missing = {name: field for name, field in layout.fields.items() if name not in held}
    assign(error, {name: field.default() for name, field in missing.items() if field.default})
    assign(error, given)


def _dump_part(part: Any) -> dict[str, str]:
    """One that quotes a secret is encrypted whole, so that the handler still gets it as it was."""
    stored = _stored_part(part)
    if redacted(text := stored["json"]) != text and (sealed := secrets.encrypt(text.encode())):
        stored["json"] = sealed
    return stored


def _stored_part(part: Any) -> dict[str, str]:
    with suppress(InvalidValue):
        return {"json": codec_for(Any).store(part, "", classes=True).text}
    with suppress(Exception):  # a type that only pydantic knows, such as a path
        text = codec_for(type(part)).store(part, "", classes=True).text
        _load_part(typed := {"json": text, "of": lookup.name_of(type(part))})
        return typed
    is_bounded = _or(None, lambda: survey(part)) is not None
    shown = _or(object.__repr__(part), lambda: f"{part!r}" if is_bounded else reprlib.repr(part))
    return {"json": json.dumps(storable_text(shown))}


def _load_part(part: dict[str, str]) -> Any:
    kind: Any = Any
    if "of" in part and not isinstance(kind := lookup.listed(*part["of"].split(":", 1)), type):
        raise InvalidValue(f"holds a {part['of']}, which this worker has not imported")
    if secrets.is_sealed(text := part["json"]):
        try:
            text = secrets.decrypt(text).decode()
        except secrets.KeyNeeded as error:
            raise InvalidValue(error.problem) from None
    return codec_for(kind).load(text, classes=True).value
