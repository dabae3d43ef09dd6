"""Finding executions by what a person has in hand, such as an order number."""

import json
import re
from contextlib import suppress
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONPATH

from durable.errors import InvalidValue
from durable.sql.expressions import Column, inline
from durable.sql.tables import executions
from durable.values import names

_e = executions.c
_JSON_LITERAL = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]{1,99})?|true|false|null")
_FIELD = re.compile(r"([^=]{1,255})=(.*)", re.DOTALL)
_WORDS = re.compile(r"(\w[\w -]{0,254}?)[:\s]+(\S+)")
_PHRASE = re.compile(r'["“](\S[^"]*)["”]|(.+)\.\.\.', re.DOTALL)  # quoted, or as a list clips it
_SHORT_ID = re.compile(r"(?:…|\.\.\.)?([0-9a-f]{8})")
_LONGEST_ERROR = 2000
_MOST_MEMBERS = 10


def is_found_by(text: str, table: sa.FromClause = executions) -> sa.ColumnElement[bool]:
    """`text` is its id, its key, its entity's id, or a field or a value in its meta."""
    if not isinstance(text, str) or not text.strip():
        raise InvalidValue(f"cannot search for {text!r}: give an id, a key or a value, as text")
    text, e = _cleaned(text), table.c
    ways = [e.dedupe_key == text, e.entity_id == text, _has_value(e.meta, text)]
    with suppress(ValueError):
        ways.append(e.id == UUID(text))
    if field := _FIELD.fullmatch(text) or _WORDS.fullmatch(text):
        ways.append(has_field(field[1], field[2], table))
    return sa.or_(*ways)


def has_field(key: str, value: str, table: sa.FromClause = executions) -> sa.ColumnElement[bool]:
    """The key may be in any case, with spaces for underscores."""
    value, meta = _cleaned(value), table.c.meta
    words = (re.sub(r"([^\w\s])", r"\\\1", word) for word in re.split(r"[ _-]", _cleaned(key)))
    is_its_key = f'@.key like_regex {_quoted("^" + "[ _-]?".join(words) + "$")} flag "i"'
    tests = " && ".join(f"({test})" for test in _tests("@.value", value))
    path = _path(f"$.keyvalue() ? ({is_its_key} && {tests})")
    # The index finds the value, and only those rows have their keys read.
    return _has_value(meta, value) & sa.func.jsonb_path_exists(meta, path, type_=sa.Boolean)


def _has_value(meta: Column, text: str) -> sa.ColumnElement[bool]:
    return sa.and_(*(meta.bool_op("@?")(_path(f"$.* ? ({test})")) for test in _tests("@", text)))


def _tests(subject: str, text: str, depth: int = 0) -> list[str]:
    """What must all hold. Typed text does not say whether 1042 is a number, so it finds either."""
    bare = text.removeprefix("#").strip("\"'")
    spellings = {_quoted(text), _quoted(bare)}
    if _JSON_LITERAL.fullmatch(bare.lower()):
        spellings.add(bare.lower())
    with suppress(ValueError):
        spellings.add(_quoted(str(UUID(bare))))
    as_typed = " || ".join(f"{subject} == {each}" for each in sorted(spellings))
    parts = [
        test
        for accessor, member in (_members(text)[:_MOST_MEMBERS] if depth < 2 else ())
        for test in _tests(subject + accessor, member, depth + 1)
    ]
    return [f"{as_typed} || {test}" for test in parts[:_MOST_MEMBERS]] or [as_typed]


def _members(text: str) -> list[tuple[str, str]]:
    """Of a list or an object that is written as JSON: how to reach each, and its text."""
    try:
        value = json.loads(text) if text.startswith(("[", "{")) else []
    except (ValueError, RecursionError):
        return []
    if isinstance(value, dict):
        return [(f".{_quoted(_cleaned(key))}", _spelled(each)) for key, each in value.items()]
    return [("", _spelled(each)) for each in value]


def _spelled(value: object) -> str:
    return _cleaned(value if isinstance(value, str) else json.dumps(value))


def _path(text: str) -> Column:
    return sa.cast(sa.literal(text, sa.Text), JSONPATH)


def spelled_out(conn: sa.Connection, text: str) -> str:
    """The whole id, if `text` finds nothing else and is the end of one. That has no index."""
    short = _SHORT_ID.fullmatch(text.strip().lower()) if isinstance(text, str) else None
    if not short or conn.scalar(sa.select(sa.func.count()).where(is_found_by(text))):
        return text
    ends_so = sa.func.substr(sa.func.uuid_send(_e.id), inline(13)) == sa.func.decode(
        short[1], inline("hex")
    )
    return str(conn.scalar(sa.select(_e.id).where(ends_so).order_by(_e.id.desc()).limit(1)) or text)


def error_holds(text: str) -> sa.ColumnElement[bool]:
    """In any case and with any spacing, since a page shows a line break as a space."""
    if not isinstance(text, str) or not text.strip() or len(text) > _LONGEST_ERROR:
        raise InvalidValue(
            f"give a part of the error, as text of 1 to {_LONGEST_ERROR:,} characters"
        )
    phrase = _PHRASE.fullmatch(text := _cleaned(text))
    words = (phrase[1] or phrase[2] if phrase else text).split()
    return _e.error.bool_op("~*")(r"\s+".join(map(re.escape, words)))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _cleaned(text: str) -> str:
    return names.storable_text(str(text).strip())
