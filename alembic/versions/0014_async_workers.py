"""Let a worker say which of its tasks are async, and how many of those it runs at once."""

import sqlalchemy as sa
from alembic.operations import Operations
from sqlalchemy.dialects.postgresql import ARRAY

revision = "0014"
down_revision = "0013"
locks = ("workers",)

NEW_COLUMNS = {"async_tasks": ARRAY(sa.Text), "async_concurrency": sa.Integer()}


def upgrade(op: Operations, schema: str) -> None:
    for name, kind in NEW_COLUMNS.items():
        op.add_column("workers", sa.Column(name, kind), schema=schema)


def downgrade(op: Operations, schema: str) -> None:
    for name in NEW_COLUMNS:
        op.drop_column("workers", name, schema=schema)
