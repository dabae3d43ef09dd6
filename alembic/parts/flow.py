"""Show why a schedule is blocked, find its open runs, and index only the groups that fit."""

import sqlalchemy as sa
from alembic.operations import Operations
from sqlalchemy.dialects.postgresql import ARRAY

Name = sa.Text(collation="C")
Timestamp = sa.DateTime(timezone=True)


def _index_groups(op: Operations, schema: str, condition: str) -> None:
    op.drop_index("executions_ready_by_group", schema=schema)
    op.create_index(
        "executions_ready_by_group",
        "executions",
        ["task", "queue", "group", sa.text("(-priority)"), "run_at", "id"],
        schema=schema,
        postgresql_where=sa.text(f"ready AND {condition}"),
    )


def upgrade(op: Operations, schema: str) -> None:
    _index_groups(
        op, schema, 'octet_length(task) + octet_length(queue) + octet_length("group") <= 2600'
    )
    op.create_index(
        "executions_open_ticks",
        "executions",
        ["dedupe_key"],
        schema=schema,
        postgresql_where=sa.text(
            "dedupe_key IS NOT NULL AND holds_key IS NULL AND ended_at IS NULL"
        ),
    )
    op.add_column("schedules", sa.Column("blocked_reason", sa.Text), schema=schema)
    op.create_table(
        "declarations",
        sa.Column("task", Name, primary_key=True),
        sa.Column("what", Name, primary_key=True),
        sa.Column("siblings", ARRAY(sa.Text), nullable=False),
        sa.Column("lease_name", Name, nullable=False),
        sa.Column("seen_at", Timestamp, nullable=False),
        sa.Column("dropped_at", Timestamp),
        schema=schema,
    )
    # So that one which the very next release leaves out is noticed too.
    op.execute(f"""
        INSERT INTO "{schema}".declarations (task, what, siblings, lease_name, seen_at)
        SELECT task, what, '{{}}', '', seen_at FROM (
            SELECT task, 'cron' AS what, seen_at FROM "{schema}".schedules WHERE declared
            UNION ALL SELECT task, CAST(fingerprint AS text), seen_at FROM "{schema}".triggers
        ) AS known
    """)


def downgrade(op: Operations, schema: str) -> None:
    op.drop_table("declarations", schema=schema)
    op.drop_column("schedules", "blocked_reason", schema=schema)
    op.drop_index("executions_open_ticks", schema=schema)
    _index_groups(op, schema, '"group" IS NOT NULL')
