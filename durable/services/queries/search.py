"""Finding executions by what a person has in hand, such as an order number."""

import json
import re
from contextlib import suppress
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONPATH

from durable.errors import InvalidValue
from durable.sql.tables import executions
from durable.values import names

_e = executions.c
_JSON_LITERAL = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]{1,99})?|true|false")


def is_found_by(text: str) -> sa.ColumnElement[bool]:
    """`text` is its id, its key, its entity's id, or a `key=value` or a value in its meta."""
    if not isinstance(text, str) or not text.strip():
        raise InvalidValue(f"cannot search for {text!r}: give an id, a key or a value, as text")
    text = _cleaned(text)
    ways = [_e.dedupe_key == text, _e.entity_id == text, _has_value("*", text)]
    with suppress(ValueError):
        ways.append(_e.id == UUID(text))
    key, equals, value = text.partition("=")
    if equals:
        ways.append(has_field(key, value))
    return sa.or_(*ways)


def has_field(key: str, value: str) -> sa.ColumnElement[bool]:
    return _has_value(_quoted(_cleaned(key)), _cleaned(value))


def _has_value(accessor: str, text: str) -> sa.ColumnElement[bool]:
    """Typed text does not say whether 1042 is a number, so it finds either."""
    bare = text.removeprefix("#").strip("\"'")
    spellings = {_quoted(text), _quoted(bare)}
    if _JSON_LITERAL.fullmatch(bare.lower()):
        spellings.add(bare.lower())
    with suppress(ValueError):
        spellings.add(_quoted(str(UUID(bare))))
    path = f"$.{accessor} ? ({' || '.join(f'@ == {each}' for each in sorted(spellings))})"
    return _e.meta.bool_op("@?")(sa.cast(sa.literal(path, sa.Text), JSONPATH))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _cleaned(text: str) -> str:
    return names.storable_text(str(text).strip())
