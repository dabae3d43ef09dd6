"""Pause schedules, record their last runs and lost workers, and count lease tokens in rows."""

import sqlalchemy as sa
from alembic.operations import Operations
from alembic.util import CommandError
from sqlalchemy.dialects.postgresql import ARRAY

revision = "0007"
down_revision = "0006"

MOMENT = sa.DateTime(timezone=True)
LEASE_COUNTERS = 256


def upgrade(op: Operations, schema: str) -> None:
    paused = sa.Column("paused", sa.Boolean, nullable=False, server_default=sa.false())
    op.add_column("schedules", paused, schema=schema)
    op.add_column("schedules", sa.Column("last_run_id", sa.Uuid), schema=schema)
    op.execute(f"""
        UPDATE "{schema}".schedules s SET last_run_id = (
            SELECT (array_agg(id ORDER BY id DESC))[1] FROM "{schema}".executions
            WHERE dedupe_key = CASE WHEN s.declared THEN 'cron:' ELSE 'schedule:' END || s.name
                AND holds_key IS NULL AND origin ? 'scheduled_for')
    """)
    op.create_table(
        "lost_workers",
        sa.Column("id", sa.Uuid, primary_key=True),
        sa.Column("host", sa.Text, nullable=False),
        sa.Column("pid", sa.Integer, nullable=False),
        sa.Column("queues", ARRAY(sa.Text), nullable=False),
        sa.Column("tasks", ARRAY(sa.Text), nullable=False),
        sa.Column("concurrency", sa.Integer, nullable=False),
        sa.Column("started_at", MOMENT, nullable=False),
        sa.Column("seen_at", MOMENT),
        sa.Column("lost_at", MOMENT, nullable=False),
        schema=schema,
    )
    op.create_index(
        "executions_owed",
        "executions",
        ["id"],
        schema=schema,
        postgresql_where=sa.text("role = 'compensation' AND status = 'failed'"),
    )
    _count_tokens_in_rows(op, schema)
    _support_from(op, schema, revision)  # an older worker would fire a paused schedule


def downgrade(op: Operations, schema: str) -> None:
    paused = op.get_bind().scalar(
        sa.text(f'SELECT count(*) FROM "{schema}".schedules WHERE paused')
    )
    if paused:
        raise CommandError(
            f"{paused} schedules are paused, and revision 0006 would fire them. "
            "Resume or remove them first."
        )
    _count_tokens_in_a_sequence(op, schema)
    op.drop_index("executions_owed", schema=schema)
    op.drop_table("lost_workers", schema=schema)
    for column in ("last_run_id", "paused"):
        op.drop_column("schedules", column, schema=schema)
    _support_from(op, schema, down_revision)


def _count_tokens_in_rows(op: Operations, schema: str) -> None:
    counters = op.create_table(
        "lease_counters",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("last_token", sa.BigInteger, nullable=False),
        schema=schema,
    )
    # Renaming it locks it, so nobody takes a token after this one.
    op.execute(f'ALTER SEQUENCE "{schema}".lease_tokens RENAME TO old_lease_tokens')
    if last := op.get_bind().scalar(
        sa.text(f"""SELECT nextval('"{schema}".old_lease_tokens') - 1""")
    ):
        op.bulk_insert(counters, [{"id": n, "last_token": last} for n in range(LEASE_COUNTERS)])
    op.execute(f'DROP SEQUENCE "{schema}".old_lease_tokens')


def _count_tokens_in_a_sequence(op: Operations, schema: str) -> None:
    op.execute(f'LOCK TABLE "{schema}".lease_counters')
    last = op.get_bind().scalar(sa.text(f'SELECT max(last_token) FROM "{schema}".lease_counters'))
    op.execute(f'CREATE SEQUENCE "{schema}".lease_tokens START {(last or 0) + 1}')
    op.drop_table("lease_counters", schema=schema)


def _support_from(op: Operations, schema: str, oldest: str) -> None:
    settings = sa.table("settings", sa.column("oldest_supported"), schema=schema)
    op.execute(sa.update(settings).values(oldest_supported=oldest))
