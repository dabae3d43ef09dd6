"""Who gave an execution its unchecked payload, which decides what an unknown key in it does."""

from typing import Literal
from uuid import UUID

import sqlalchemy as sa

from durable.sql.expressions import inline
from durable.sql.tables import executions

# "stored" is a payload that was accepted before, by its caller or by an earlier release.
Sender = Literal["caller", "parent", "stored"]

_e, _parent = executions.c, executions.alias("parent").c
_by_parent = sa.select(_parent.payload_lenient).where(_parent.id == _e.parent_id)
_is_lenient = sa.func.coalesce(
    _e.payload_lenient, _by_parent.correlate(executions).scalar_subquery()
)
SENDER = sa.case(
    (_e.payload_checked | _is_lenient, inline("stored")),
    (_e.parent_id.is_not(None), inline("parent")),
    else_=inline("caller"),
)


def sender_of(conn: sa.Connection, execution: UUID) -> Sender | None:
    sender: Sender | None = conn.scalar(sa.select(SENDER).where(_e.id == execution))
    return sender
