"""`continue_as_new`: starting an execution afresh under the same id."""

from collections.abc import Mapping
from uuid import UUID

import sqlalchemy as sa

from durable.services.executions.finish import compensate
from durable.services.executions.followups import steps_in_doubt
from durable.services.executions.insert import chunks
from durable.sql.expressions import (
    NOW,
    ZERO,
    as_json,
    batch,
    inline,
    looked_up,
    materialized,
    packed,
)
from durable.sql.tables import executions, map_items, receipts, step_progress, steps, subscriptions

SPENT = ""  # in place of a step's key, on the receipt of an event that an earlier generation took
_e = executions.c


def _start_over() -> sa.Update:
    new = materialized(sa.select(batch(id=sa.Uuid, payload=sa.Text)), "continued").c

    def emptied(table: sa.Table) -> sa.Delete:
        return sa.delete(table).where(looked_up(table.c.execution_id, new.id))

    event_id = sa.cast(steps.c.detail[inline("event")].astext, sa.Uuid).label("event_id")
    dropped = emptied(steps).returning(steps.c.execution_id, event_id).cte("dropped").c
    spent = sa.update(receipts).where(
        looked_up(receipts.c.execution_id, dropped.execution_id),
        looked_up(receipts.c.event_id, dropped.event_id),
    )
    cleared = ("backoff_key", "progress_mark", "stream_mark", "error", "error_type", "traceback")
    return (
        sa.update(executions)
        .where(looked_up(_e.id, new.id))
        .values(payload=as_json(new.payload), payload_checked=sa.true(), losses=ZERO, reruns=ZERO)
        .values(generation=_e.generation + inline(1), **dict.fromkeys(cleared, sa.null()))
        .values(continued_at=NOW, needs_children_since=_e.continued_at)
        .add_cte(spent.values(key=inline(SPENT)).cte("spent"))
        .add_cte(emptied(subscriptions).cte("closed"), emptied(step_progress).cte("forgotten"))
        .add_cte(emptied(map_items).cte("unstarted"))
    )


_START_OVER = _start_over()


def start_over(conn: sa.Connection, payloads: Mapping[UUID, str | None]) -> None:
    """The caller has released these in this transaction. Receipts stay, so no event is reread."""
    compensate(conn, steps_in_doubt(conn, payloads))  # before their only record is dropped
    for chunk in chunks([{"id": id_, "payload": payload} for id_, payload in payloads.items()]):
        conn.execute(_START_OVER, packed(chunk))
