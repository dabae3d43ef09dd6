"""Add shared limits, maps, deadlines, idempotency keys, and turns between groups."""

import sqlalchemy as sa
from alembic.operations import Operations
from alembic.util import CommandError

revision = "0006"
down_revision = "0005"

NAME = sa.Text(collation="C")
MOMENT = sa.DateTime(timezone=True)
LANE = "(CAST(resuming AS integer) + 2 * CAST(turn_key IS NOT NULL AS integer))"

OLD_INDEXES = {
    "executions_ready": "(queue, task, resuming, (-priority), run_at, id) WHERE ready",
}
NEW_INDEXES = {
    "executions_ready": f"(queue, task, {LANE}, (-priority), run_at, id) WHERE ready",
    "executions_turns": (
        "(task, queue, resuming, (-priority), turn_key, run_at, id) "
        "WHERE ready AND turn_key IS NOT NULL"
    ),
    "executions_deadlines": (
        "(deadline) WHERE deadline IS NOT NULL AND ended_at IS NULL AND stop_status IS NULL"
    ),
}


def _new_columns() -> list[sa.Column]:
    return [
        sa.Column("turn_key", sa.BigInteger),
        sa.Column("deadline", MOMENT),
        sa.Column("redos", sa.Integer, nullable=False, server_default="0"),
    ]


def upgrade(op: Operations, schema: str) -> None:
    for column in _new_columns():
        op.add_column("executions", column, schema=schema)
    op.execute(f"""
        UPDATE "{schema}".executions SET turn_key = hashtextextended("group", 0)
        WHERE "group" IS NOT NULL AND status <> 'completed'
    """)
    _replace_indexes(op, schema, OLD_INDEXES, NEW_INDEXES)

    def owner() -> sa.ForeignKey:
        return sa.ForeignKey(f"{schema}.executions.id", ondelete="CASCADE")

    op.create_table(
        "map_items",
        sa.Column("execution_id", sa.Uuid, owner(), primary_key=True),
        sa.Column("wait_key", NAME, primary_key=True),
        sa.Column("rest", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("child_id", sa.Uuid, nullable=False),
        sa.Column("concurrency", sa.Integer, nullable=False),
        sa.Column("invocation", sa.Text, nullable=False),
        schema=schema,
    )
    op.create_table(
        "limits",
        sa.Column("id", sa.Uuid, primary_key=True),
        sa.Column("name", NAME, nullable=False),
        sa.Column("key", NAME),
        sa.Column("concurrency", sa.Integer),
        sa.Column("rate_count", sa.Integer),
        sa.Column("rate_period", sa.Interval),
        sa.Column("check_at", MOMENT, nullable=False),
        sa.Index("limits_due", "check_at"),
        schema=schema,
    )
    op.create_table(
        "permits",
        sa.Column("id", sa.BigInteger, sa.Identity(), primary_key=True),
        sa.Column("limit_id", sa.Uuid, nullable=False),
        sa.Column("execution_id", sa.Uuid, owner(), nullable=False),
        sa.Column("step_key", NAME, nullable=False),
        sa.Column("wait_key", NAME, nullable=False),
        sa.Column("offered_at", MOMENT),
        sa.Column("claim_token", sa.BigInteger),
        sa.Column("try_id", sa.Uuid),
        sa.Index("permits_of_execution", "execution_id", "step_key"),
        sa.Index(
            "permits_waiting", "limit_id", "id", postgresql_where=sa.text("offered_at IS NULL")
        ),
        sa.Index(
            "permits_offered",
            *("limit_id", "offered_at"),
            postgresql_where=sa.text("offered_at IS NOT NULL AND claim_token IS NULL"),
        ),
        sa.Index("permits_held", "limit_id", postgresql_where=sa.text("claim_token IS NOT NULL")),
        schema=schema,
    )
    op.create_table(
        "limit_starts",
        sa.Column("limit_id", sa.Uuid, primary_key=True),
        sa.Column("counts_until", MOMENT, primary_key=True),
        sa.Column("count", sa.Integer, nullable=False),
        sa.Index("limit_starts_expiry", "counts_until"),
        schema=schema,
    )
    for busy in ("map_items", "limits", "permits", "limit_starts"):
        op.execute(f"""
            ALTER TABLE "{schema}".{busy} SET (autovacuum_vacuum_scale_factor = 0.01,
                autovacuum_vacuum_threshold = 2000, autovacuum_vacuum_cost_delay = 0)
        """)
    _support_from(op, schema, revision)


def downgrade(op: Operations, schema: str) -> None:
    op.execute(f'LOCK TABLE "{schema}".executions')
    in_need = op.get_bind().scalar(
        sa.text(f"""
            SELECT count(*) FROM "{schema}".executions e WHERE ended_at IS NULL AND (
                deadline IS NOT NULL
                OR EXISTS (SELECT FROM "{schema}".permits WHERE execution_id = e.id)
                OR EXISTS (SELECT FROM "{schema}".steps WHERE execution_id = e.id
                    AND kind IN ('parallel', 'map', 'as_completed', 'now')))
        """)
    )
    if in_need:
        raise CommandError(
            f"{in_need} open executions have a deadline, a permit or a kind of step that revision "
            "0005 lacks. Let them end or cancel them first."
        )
    for table in ("limit_starts", "permits", "limits", "map_items"):
        op.drop_table(table, schema=schema)
    _replace_indexes(op, schema, NEW_INDEXES, OLD_INDEXES)
    for column in _new_columns():
        op.drop_column("executions", column.name, schema=schema)
    _support_from(op, schema, down_revision)


def _replace_indexes(op: Operations, schema: str, old: dict[str, str], new: dict[str, str]) -> None:
    for name in old:
        op.drop_index(name, schema=schema)
    for name, definition in new.items():
        op.execute(f'CREATE INDEX {name} ON "{schema}".executions {definition}')


def _support_from(op: Operations, schema: str, oldest: str) -> None:
    settings = sa.table("settings", sa.column("oldest_supported"), schema=schema)
    op.execute(sa.update(settings).values(oldest_supported=oldest))
