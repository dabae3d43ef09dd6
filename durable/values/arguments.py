"""Arguments are stored as one object, by name, whose record says that it is not a payload.

Without that mark they are a TypedDict of the handler's parameters, and are fitted as one.
"""

import json
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, NotRequired

from pydantic_core import core_schema
from typing_extensions import TypedDict

from durable.errors import InvalidValue
from durable.values.codec import Codec, RawJson, codec_for
from durable.values.encoding import hints, tagged
from durable.values.encoding.shapes import shape_of
from durable.values.signatures import Handler, Signature

_MARK = ',"arguments":true}}'
_BARE_RECORD = f'"{tagged.TAG}":{{"stored_as":null{_MARK}'  # SQL's `invoke` writes it too
NO_ARGUMENTS = "{" + _BARE_RECORD
MARKED = r'"\$durable":\{"stored_as":.*,"arguments":true\}\}$'


class Arguments:
    """What stands in for a payload, when a task is given values by name."""

    __slots__ = ("names", "values")

    def __init__(self, values: Mapping[str, Any] | RawJson) -> None:
        named = json.loads(values) if type(values) is RawJson else values
        if not isinstance(named, Mapping) or not all(
            type(name) is str and name.isidentifier() for name in named
        ):
            raise InvalidValue('arguments= takes values by their names, like {"order_id": 7}')
        self.names = named.keys()
        self.values = values if type(values) is RawJson else dict(named)


def marked(text: str) -> str:
    """The stored form of arguments, from that of their dict."""
    if tagged.TAG in text and tagged.split_record(tagged.decode(text))[1]:
        return text[:-2] + _MARK  # a record is written last
    fields = text.rstrip()[:-1].rstrip()
    return NO_ARGUMENTS if fields.lstrip() == "{" else f"{fields},{_BARE_RECORD}"


def unmarked(text: str) -> tuple[str, Collection[str]] | None:
    """The reverse of `marked`, with their names. None if this is a payload."""
    if '"arguments"' not in text or tagged.TAG not in text:
        return None
    try:
        data, record = tagged.split_record(tagged.decode(text))
    except (ValueError, RecursionError):  # SQL can store JSON that Python cannot read
        return None
    if not (record and record.pop("arguments", None) and type(data) is dict):
        return None
    if text.endswith(_BARE_RECORD):  # cut off, so that each number keeps its digits
        return text.removesuffix(_BARE_RECORD).removesuffix(",") + "}", data.keys()
    return json.dumps(tagged.with_record(data, record)), data.keys()


def only(text: str, names: Collection[str]) -> str:
    """Their dict without the other names, which would look like renames."""
    whole = tagged.decode(text)
    kept = {name: item for name, item in whole.items() if name in names or name == tagged.TAG}
    return text if len(kept) == len(whole) else json.dumps(kept)


class _Unchecked:
    """For a type that pydantic cannot describe, so that the others are still validated."""

    def __get_pydantic_core_schema__(self, *_: Any) -> core_schema.AnySchema:
        return core_schema.any_schema()


def codec_of_arguments(handler: Handler, signature: Signature) -> Codec:
    fields = {}
    for name in signature.parameters:
        hint = hints.of_function(handler, name)
        hint = hint if hints.adapter_for(hint) else Annotated[hint, _Unchecked()]
        fields[name] = hint if name in signature.required else NotRequired[hint]
    named = TypedDict("set of arguments", fields)  # type: ignore[misc]
    named.__module__ = "builtins"  # so that a refusal reads "is not a valid set of arguments"
    return codec_for(named)


def old_names(handler: Handler, signature: Signature) -> dict[str, str]:
    """The parameter that each `Was` leads to."""
    was = {name: shape_of(hints.of_function(handler, name)).was for name in signature.parameters}
    return {old: name for name in was for old in was[name] if old}


def objection(signature: Signature, names: Collection[str]) -> str | None:
    """Why a call with these names is wrong, to follow the task's name."""
    for name in names:
        if name not in signature.parameters:
            near = get_close_matches(name[:100], signature.parameters.keys() - set(names), 1)
            fix = f"Did you mean {near[0]!r}?" if near else f"It takes {_listed(signature)}"
            if not near:
                fix += ". An option goes to app.invoke(task.bind(...), ...)"
            return f"takes no argument {name!r:.100}. {fix}"
    return lacking([name for name in signature.required if name not in names])


def lacking(names: Collection[str]) -> str | None:
    if not names:
        return None
    return f"needs the argument{'s' * (len(names) > 1)} {', '.join(map(repr, names))}"


def _listed(signature: Signature) -> str:
    return ", ".join(map(repr, signature.parameters)) or "none"
