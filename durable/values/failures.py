"""Exceptions, in a form that can be stored and raised again on a replay."""

import json
import sys
import traceback
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

from durable.errors import InvalidValue, PermanentError, StepFailed
from durable.values.codec import PLAIN, codec_for
from durable.values.names import storable_text


class Failure(NamedTuple):
    error: str
    error_type: str | None = None
    traceback: str | None = None


def describe(error: BaseException) -> Failure:
    if isinstance(error, StepFailed):
        return Failure(storable_text(str(error)), error.error_type, error.traceback)
    kind = type(error)
    message = "<its __str__ failed>"
    with suppress(Exception):
        message = str(error)
    return Failure(
        storable_text(f"{kind.__name__}: {message}" if message else kind.__name__),
        storable_text(f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")),
        storable_text("".join(traceback.format_exception(error))),
    )


def is_permanent(error: BaseException) -> bool:
    return isinstance(error, PermanentError)


def dump_failure(error: BaseException) -> str:
    """The result of a failed step."""
    stored: dict[str, Any] = describe(error)._asdict()
    if isinstance(error, PermanentError):
        stored["class"] = _class_name(type(error))
        stored["args"] = [_dump_part(arg) for arg in error.args]
        stored["attributes"] = {name: _dump_part(part) for name, part in vars(error).items()}
    return json.dumps(stored)


def load_failure(key: str, text: str) -> Exception:
    """Raises InvalidValue if the deployed code lacks a class that the failure needs."""
    stored = json.loads(text)
    if "class" not in stored:
        return StepFailed(key, stored["error"], stored["error_type"], stored["traceback"])
    kind = _permanent_class(stored["class"])
    # Not through __init__, whose parameters need not be the exception's args.
    error = kind.__new__(kind)
    error.args = tuple(_load_part(part) for part in stored["args"])
    vars(error).update({name: _load_part(part) for name, part in stored["attributes"].items()})
    return error


def _class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _permanent_class(name: str) -> type[PermanentError]:
    known = dict(PermanentError._subclasses)
    known[_class_name(PermanentError)] = PermanentError
    if name in known:
        return known[name]
    # The class may have moved, or its module may have run as __main__.
    suffix = name[name.index(":") :]
    namesakes = [kind for other, kind in known.items() if other.endswith(suffix)]
    if len(namesakes) != 1:
        raise InvalidValue(f"holds a {name}, a class that this worker has not imported")
    return namesakes[0]


def _dump_part(part: Any) -> dict[str, str]:
    with suppress(InvalidValue):
        return {"json": PLAIN.store(part, "").text}
    with suppress(InvalidValue):  # an enum, a model or a dataclass
        typed = {"json": codec_for(type(part)).store(part, "").text, "of": _class_name(type(part))}
        _load_part(typed)
        return typed
    shown = object.__repr__(part)
    with suppress(Exception):
        shown = repr(part)
    return {"json": json.dumps(storable_text(shown))}


def _load_part(part: dict[str, str]) -> Any:
    if "of" not in part:
        return PLAIN.load(part["json"]).value
    module, _, path = part["of"].partition(":")
    try:
        kind = reduce(getattr, path.split("."), sys.modules[module])
    except (KeyError, AttributeError):
        raise InvalidValue(f"holds a {part['of']}, which this worker has not imported") from None
    return codec_for(kind).load(part["json"]).value
