"""Give executions and schedules a seed for idempotency keys, which outlives a restore. Mark the
payloads that were stored while unknown keys were ignored. Count the items that a step has published
by its progress."""

from uuid import uuid4

import sqlalchemy as sa
from alembic.operations import Operations
from alembic.util import CommandError

revision = "0008"
down_revision = "0007"
locks = ("executions", "step_progress", "schedules")


def upgrade(op: Operations, schema: str) -> None:
    # Executions that exist get no seed, and so keep the keys that their ids gave them.
    op.add_column("executions", sa.Column("key_seed", sa.Uuid), schema=schema)
    retries = sa.Column("retries", sa.Integer, nullable=False, server_default="0")
    op.add_column("executions", retries, schema=schema)
    op.add_column("step_progress", sa.Column("published", sa.Integer), schema=schema)
    # One value for those that exist, since a default that varies would rewrite the table.
    seed = sa.Column("key_seed", sa.Uuid, nullable=False, server_default=str(uuid4()))
    op.add_column("schedules", seed, schema=schema)
    random = sa.text("gen_random_uuid()")
    op.alter_column("schedules", "key_seed", server_default=random, schema=schema)
    for table in ("executions", "schedules"):
        # The default is for the rows that exist, and for those that 0.2.0's callers go on adding.
        lenient = sa.Column("payload_lenient", sa.Boolean, server_default=sa.true())
        op.add_column(table, lenient, schema=schema)


def downgrade(op: Operations, schema: str) -> None:
    seeded = op.get_bind().scalar(
        sa.text(f"""
            SELECT count(*) FROM "{schema}".executions
            WHERE key_seed IS NOT NULL AND runs > 0 AND ended_at IS NULL
        """)
    )
    if seeded:
        raise CommandError(
            f"{seeded} executions have begun, and revision 0007 would give their steps other "
            "idempotency keys. Let them end, or cancel them, first."
        )
    for table in ("executions", "schedules"):
        op.drop_column(table, "payload_lenient", schema=schema)
    op.drop_column("step_progress", "published", schema=schema)
    op.drop_column("schedules", "key_seed", schema=schema)
    for column in ("retries", "key_seed"):
        op.drop_column("executions", column, schema=schema)
