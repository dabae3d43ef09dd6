"""Where a worker's threads are, while all of them are stuck."""

import sqlalchemy as sa
from alembic.operations import Operations
from sqlalchemy.dialects.postgresql import ARRAY


def upgrade(op: Operations, schema: str) -> None:
    op.add_column("workers", sa.Column("stuck_at", ARRAY(sa.Text)), schema=schema)


def downgrade(op: Operations, schema: str) -> None:
    op.drop_column("workers", "stuck_at", schema=schema)
