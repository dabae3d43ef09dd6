"""Index the holders of each limit by when they took their places, so that a count can start past
dead entries. The new column is empty, so no row is written."""

import sqlalchemy as sa
from alembic.operations import Operations

revision = "0016"
down_revision = "0015"
locks = ("executions",)
indexes = {
    "executions_claimed": (
        "executions (task, coalesce(claimed_at, created_at)) WHERE worker_id IS NOT NULL"
    ),
    "permits_granted": "permits (limit_id, offered_at) WHERE claim_token IS NOT NULL",
}
replaces = {"executions_claimed": "executions_running", "permits_granted": "permits_held"}

REPLACED = {
    "executions_running": "executions (task) WHERE worker_id IS NOT NULL",
    "permits_held": "permits (limit_id) WHERE claim_token IS NOT NULL",
}


def upgrade(op: Operations, schema: str) -> None:
    op.add_column("executions", sa.Column("claimed_at", sa.DateTime(timezone=True)), schema=schema)


def downgrade(op: Operations, schema: str) -> None:
    for name in (*indexes, *REPLACED):
        op.drop_index(name, schema=schema, if_exists=True)
    for name, definition in REPLACED.items():
        op.execute(f'CREATE INDEX {name} ON "{schema}".{definition}')
    op.drop_column("executions", "claimed_at", schema=schema)
