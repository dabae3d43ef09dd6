"""Store the figures of shared limits, and operators' settings. Count all starts in one table. Let a
step that waits for a limit keep its place in the queue, and serve its line's groups in rotation."""

import sqlalchemy as sa
from alembic.operations import Operations
from alembic.util import CommandError

revision = "0010"
down_revision = "0009"
locks = ("permits", "limits", "starts", "limit_starts")
# The first two see to it that the upgrade gives no rate a fresh allowance.
fills = {
    "starts": """
        UPDATE {schema}.starts s SET counts_until = b.until FROM (
            SELECT task, started_at, started_at + coalesce(rate_period, '0') AS until
            FROM batch LEFT JOIN {schema}.tasks ON name = task) b
        WHERE (s.task, s.started_at) = (b.task, b.started_at)
    """,
    # When these began was not stored, so take the latest that it can be: now, less a little to keep
    # the keys apart. Then `counts_until` ends them, or else a period that has been shortened.
    "limit_starts": """
        INSERT INTO {schema}.starts AS s (task, started_at, counts_until, count)
        SELECT CAST(limit_id AS text), statement_timestamp() - interval '1 microsecond'
            * row_number() OVER (PARTITION BY limit_id ORDER BY counts_until DESC),
            counts_until, count
        FROM batch ON CONFLICT (task, started_at) DO UPDATE
        SET count = s.count + excluded.count, counts_until = excluded.counts_until
    """,
    # The empty name is no live worker's, so the first worker to start declares its own figures.
    "limits": """
        INSERT INTO {schema}.shared_limits
        SELECT name, timestamptz 'epoch', '', concurrency, rate_count, rate_period
        FROM batch ON CONFLICT DO NOTHING
    """,
}
indexes = {
    "starts_expiry": "starts (counts_until)",
    "starts_claimed": "starts (claim_token) WHERE claim_token IS NOT NULL",
}

REFUSAL = "workers_need_a_newer_release_of_durable"
NAME = sa.Text(collation="C")
MOMENT = sa.DateTime(timezone=True)
NEW_COLUMNS = (
    ("permits", "due_at", MOMENT),
    ("limits", "last_served", sa.BigInteger),
    ("starts", "counts_until", MOMENT),
    ("starts", "claim_token", sa.BigInteger),
    ("starts", "claimed", sa.ARRAY(sa.Uuid)),
)


def _figures() -> list[sa.Column]:
    return [
        sa.Column("concurrency", sa.Integer),
        sa.Column("rate_count", sa.Integer),
        sa.Column("rate_period", sa.Interval),
    ]


def upgrade(op: Operations, schema: str) -> None:
    for table, name, kind in NEW_COLUMNS:
        op.add_column(table, sa.Column(name, kind), schema=schema)
    # Nobody would count what an old worker started from now on. It cannot fill this column, so it
    # blocks the execution instead, and a new worker takes that.
    refusal = sa.Column(REFUSAL, sa.Boolean, nullable=False, server_default=sa.true())
    op.add_column("limit_starts", refusal, schema=schema)
    op.alter_column("limit_starts", REFUSAL, server_default=None, schema=schema)
    op.create_table(
        "shared_limits",
        sa.Column("name", NAME, primary_key=True),
        sa.Column("worker_started_at", MOMENT, primary_key=True),
        sa.Column("lease_name", NAME, primary_key=True),
        *_figures(),
        schema=schema,
    )
    op.create_table(
        "limit_settings",
        sa.Column("of_task", sa.Boolean, primary_key=True),
        sa.Column("name", NAME, primary_key=True),
        sa.Column("key", NAME, primary_key=True),
        *_figures(),
        sa.Column("group_concurrency", sa.Integer),
        schema=schema,
    )
    op.execute(f"""
        ALTER TABLE "{schema}".starts SET (autovacuum_vacuum_scale_factor = 0.01,
            autovacuum_vacuum_threshold = 2000, autovacuum_vacuum_cost_delay = 0)
    """)


def downgrade(op: Operations, schema: str) -> None:
    if count := op.get_bind().scalar(sa.text(f'SELECT count(*) FROM "{schema}".limit_settings')):
        raise CommandError(
            f"{count} limits have a setting, which revision 0009 would ignore. See them with "
            "`durable limits`, and reset them first."
        )
    op.drop_column("limit_starts", REFUSAL, schema=schema)
    is_not_a_tasks = f'task NOT IN (SELECT name FROM "{schema}".tasks)'
    op.execute(f"""
        INSERT INTO "{schema}".limit_starts
        SELECT CAST(task AS uuid), counts_until, sum(count) FROM "{schema}".starts
        WHERE {is_not_a_tasks} AND task ~ '^[0-9a-f-]{{36}}$' GROUP BY task, counts_until
        ON CONFLICT DO NOTHING
    """)
    op.execute(f'DELETE FROM "{schema}".starts WHERE {is_not_a_tasks}')
    for table in ("limit_settings", "shared_limits"):
        op.drop_table(table, schema=schema)
    for table, name, _ in NEW_COLUMNS:
        op.drop_column(table, name, schema=schema)
