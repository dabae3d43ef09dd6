"""Let an execution be paused or be a fork, and find the events that were sent to one. The new
columns are empty, so no row is written."""

import sqlalchemy as sa
from alembic.operations import Operations

revision = "0015"
down_revision = "0014"
locks = ("executions",)
indexes = {
    "executions_paused": "executions (id) WHERE paused_at IS NOT NULL AND ended_at IS NULL",
    "executions_forks": "executions (forked_from) WHERE forked_from IS NOT NULL",
    "events_recipient": "events (recipient_id, emitted_at) WHERE recipient_id IS NOT NULL",
}

NEW_COLUMNS = {"paused_at": sa.DateTime(timezone=True), "forked_from": sa.Uuid()}


def upgrade(op: Operations, schema: str) -> None:
    for name, kind in NEW_COLUMNS.items():
        op.add_column("executions", sa.Column(name, kind), schema=schema)


def downgrade(op: Operations, schema: str) -> None:
    # Or nothing would ever wake those that a pause has set aside.
    op.execute(
        f'UPDATE "{schema}".executions SET run_at = paused_at '
        "WHERE paused_at IS NOT NULL AND ended_at IS NULL AND run_at >= '9999-01-01 00:00+00'"
    )
    for name in indexes:
        op.drop_index(name, schema=schema, if_exists=True)
    for name in NEW_COLUMNS:
        op.drop_column("executions", name, schema=schema)
