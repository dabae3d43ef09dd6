"""Names, keys, ids and other short values that go into plain columns."""

import json
import re
from collections.abc import Mapping
from typing import Any, Protocol
from uuid import UUID

from durable.errors import InvalidValue
from durable.values.encoding import limits, tagged

MAX_NAME = 255
MAX_ENTITY_ID_BYTES = 255  # it shares an index entry with a task's name and a key
MAX_TEXT = 20_000
MAX_META_BYTES = 64 * 1024
_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")


class HasId(Protocol):
    @property
    def id(self) -> UUID: ...


EntityId = str | int | UUID
ExecutionRef = HasId | UUID | str
"""A Handle, an Execution, a UUID or its text."""


def name(value: str, what: str) -> str:
    if not isinstance(value, str):
        raise InvalidValue(f"{what} must be a string, not {type(value).__name__}: use str(...)")
    if not 0 < len(value) <= MAX_NAME:
        advice = ". Hash a longer one" if value else ""
        raise InvalidValue(f"{what} has {len(value)} characters: it needs 1 to {MAX_NAME}{advice}")
    if not value.isprintable() and _UNSTORABLE.search(value):
        raise InvalidValue(f"{what} {value!r} holds a NUL or a lone surrogate: remove it")
    return value if type(value) is str else str.__str__(value)


def label(value: str, what: str) -> str:
    """The name of a queue or a task, which must match wherever it is typed."""
    if isinstance(value, str) and value.isspace():
        raise InvalidValue(f"{what} {value!r} is blank: give it a name, or leave it out")
    return name(value.strip() if isinstance(value, str) else value, what)


def entity_id(value: EntityId) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | UUID):
        raise InvalidValue(f"entity_id must be text, an int or a UUID, not {type(value).__name__}")
    text = name(value if isinstance(value, str) else str(value), "entity_id")
    if text.isspace() or len(text.encode()) > MAX_ENTITY_ID_BYTES:
        raise InvalidValue(
            f"entity_id {text[:20]!r} must be 1 to {MAX_ENTITY_ID_BYTES} bytes, and not blank"
        )
    return text


def optional_name(value: str | None, what: str) -> str | None:
    return None if value is None else name(value, what)


def whole_number(value: int, option: str, *, least: int = 1) -> int:
    most = 2**31 - 1
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise InvalidValue(f"{option}={value!r} must be a whole number from {least} to {most}")
    return value


def storable_text(text: str) -> str:
    """Free text, such as an error's, cut and escaped to suit a text column."""
    if len(text) > MAX_TEXT:
        text = f"{text[: MAX_TEXT // 2]}\n[...]\n{text[-MAX_TEXT // 2 :]}"
    return _UNSTORABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def execution_id(execution: ExecutionRef) -> UUID:
    found = getattr(execution, "id", execution)
    if isinstance(found, UUID):
        return found
    try:
        return UUID(str(found).strip())
    except ValueError:
        raise InvalidValue(
            f"{execution!r} is not an execution: pass a Handle, a UUID or its text"
        ) from None


def meta(value: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """A copy of `meta`, which is searched as jsonb and so must be plain JSON."""
    if value is None:
        return None
    fix = "meta must be a dict of plain JSON values with string keys; use str(...) on others"
    if not isinstance(value, Mapping):
        raise InvalidValue(f"{fix}. It is a {type(value).__name__}")
    try:
        limits.survey(value)
    except tagged.Unstorable as error:
        raise InvalidValue(f"meta {error.problem}") from None
    try:
        text = json.dumps(dict(value), allow_nan=False, ensure_ascii=False)
        size = len(text.encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidValue(f"{fix}: {error}") from None
    if size > MAX_META_BYTES:
        raise InvalidValue(f"meta takes {size} bytes, over the limit of 64 KiB: use the payload")
    if "\\u0000" in text.replace("\\\\", ""):
        raise InvalidValue("meta holds a NUL character, which jsonb cannot: remove it")
    copy: dict[str, Any] = json.loads(text)
    try:
        tagged.pack(copy)
    except tagged.Unstorable as error:
        raise InvalidValue(f"meta {error.problem}") from None
    if copy != value:
        raise InvalidValue(f"{fix}. It holds a tuple or a key that is not a string")
    return copy or None
