"""Ids for rows that are served in order.

No sequence gives them. Logical replication copies rows and not a sequence's position, so after such
a move it would hand out ids that are taken, and put newcomers ahead of all who were waiting.
"""

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import Insert

from durable.sql.expressions import LEASE_NOW, ZERO, Column, Query, as_text, inline, insert_from
from durable.sql.tables import open_turns

_MICROSECONDS = sa.cast(sa.extract("epoch", LEASE_NOW) * inline(1_000_000), sa.BigInteger)


def _hash(text: Column, bits: int) -> Column:
    whole = sa.func.hashtextextended(text, ZERO, type_=sa.BigInteger)
    return whole.bitwise_and(inline(2**bits - 1))


def ticket_id(limit_id: Column, place: Column) -> Column:
    """Each limit counts microseconds from a point of its own. One statement at a time may ask for
    a limit, and it takes more than a microsecond for each `place` in its batch."""
    return _hash(as_text(limit_id), 62) + _MICROSECONDS + place


def insert_open_turns(lines: Query) -> Insert:
    """For each `entity` and `entity_id`. Any number of statements may do this at once, so only the
    leading bits of an id keep order, by the minute. They wrap round every 45 days."""
    entity, entity_id = lines.selected_columns
    minute = _MICROSECONDS.op("/")(inline(60_000_000)).bitwise_and(inline(2**16 - 1))
    rest = _hash(entity + inline(".") + entity_id + as_text(_MICROSECONDS), 47)
    with_ids = lines.add_columns(minute.bitwise_lshift(inline(47)) + rest)
    return insert_from(open_turns, ["entity", "entity_id", "id"], with_ids)
