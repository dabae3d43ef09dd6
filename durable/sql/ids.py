"""Ids for rows that are served in order.

No sequence gives them. Logical replication copies rows and not a sequence's position, so after such
a move it would hand out ids that are taken, and put newcomers ahead of all who were waiting.
"""

from datetime import datetime
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import Insert

from durable.sql.expressions import LEASE_NOW, ZERO, Column, Query, as_text, inline, insert_from
from durable.sql.tables import open_turns

LAST_ID = 2**63 - 1
GROUP_SPAN = 2**42  # tickets whose ids are this close, as they are for 50 days, are of one group
_MICROSECONDS = sa.cast(sa.extract("epoch", LEASE_NOW) * inline(1_000_000), sa.BigInteger)

_SECOND = _MICROSECONDS.op("/")(inline(1_000_000)).bitwise_and(inline(2**20 - 1))
FIRST_TURN_ID_NOW = _SECOND.bitwise_lshift(inline(43))


def first_id_at(moment: datetime) -> UUID:
    """Ids of executions and events begin with the millisecond in which they were made."""
    return UUID(int=int(moment.timestamp() * 1000) << 80)


def made_at(id_: UUID) -> float:
    """As `time.time()` gave it where the id was made."""
    return (id_.int >> 80) / 1000


def _hash(text: Column, bits: int) -> Column:
    whole = sa.func.hashtextextended(text, ZERO, type_=sa.BigInteger)
    return whole.bitwise_and(inline(2**bits - 1))


def ticket_id(limit_id: Column, group_key: Column, place: Column) -> Column:
    """Each group in a limit's line counts microseconds from a point of its own, so an index of
    ids holds each group's tickets together, oldest first. One statement at a time may ask for a
    limit, and it takes more than a microsecond for each `place` in its batch."""
    its_line = as_text(limit_id) + sa.func.coalesce(as_text(group_key), inline(""))
    return _hash(its_line, 62) + _MICROSECONDS + place


def insert_open_turns(lines: Query) -> Insert:
    """For each `entity` and `entity_id`. Any number of statements may do this at once, so only the
    leading bits of an id keep order, by the second. They wrap round every 12 days."""
    entity, entity_id = lines.selected_columns
    rest = _hash(entity + inline(".") + entity_id + as_text(_MICROSECONDS), 43)
    with_ids = lines.add_columns(FIRST_TURN_ID_NOW + rest)
    return insert_from(open_turns, ["entity", "entity_id", "id"], with_ids)
