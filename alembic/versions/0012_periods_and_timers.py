"""Let a schedule tick every so often or once, carry the options of its runs, and belong to an
entity. The new columns are empty, so no row is read or written."""

import sqlalchemy as sa
from alembic.operations import Operations
from alembic.util import CommandError
from sqlalchemy.dialects.postgresql import JSONB

revision = "0012"
down_revision = "0011"
locks = ("schedules", "entities")
indexes = {
    "schedules_listed": "schedules (name, declared) WHERE entity IS NULL",
    "schedules_timers": "schedules (entity, entity_id) WHERE entity IS NOT NULL",
    "schedules_blocked": "schedules (next_at) WHERE blocked_reason IS NOT NULL",
}

NAME = sa.Text(collation="C")
MOMENT = sa.DateTime(timezone=True)
NEW_COLUMNS = {
    "every": sa.Text,
    "start": MOMENT,
    "counted_from": MOMENT,
    "jitter": sa.Interval,
    "given_queue": NAME,
    "group": NAME,
    "priority": sa.Integer,
    "meta": JSONB,
    "entity": NAME,
    "entity_id": NAME,
    "timer": NAME,
}
NO_CRON = "* * * * * * "


def upgrade(op: Operations, schema: str) -> None:
    for name, kind in NEW_COLUMNS.items():
        op.add_column("schedules", sa.Column(name, kind), schema=schema)
    op.create_foreign_key(
        *("schedules_entity_fkey", "schedules", "entities"),
        *(["entity", "entity_id"], ["name", "id"]),
        source_schema=schema,
        referent_schema=schema,
        ondelete="CASCADE",
        postgresql_not_valid=True,  # no row that exists has an entity
    )


def downgrade(op: Operations, schema: str) -> None:
    new = f'SELECT count(*) FROM "{schema}".schedules WHERE cron = :none OR entity IS NOT NULL'
    if count := op.get_bind().scalar(sa.text(new), {"none": NO_CRON}):
        raise CommandError(
            f"{count} schedules have a period or are an entity's timers, which revision 0011 "
            "would fire wrongly. Remove them first."
        )
    for name in indexes:
        op.drop_index(name, schema=schema, if_exists=True)
    op.drop_constraint("schedules_entity_fkey", "schedules", schema=schema)
    for name in NEW_COLUMNS:
        op.drop_column("schedules", name, schema=schema)
