"""Mark steps in doubt, keep a stopped execution's last error, and tell None from no payload."""

import runpy
from pathlib import Path

import sqlalchemy as sa
from alembic.operations import Operations
from alembic.util import CommandError
from sqlalchemy.dialects.postgresql import ARRAY

revision = "0003"
down_revision = "0002"

PARTS = [runpy.run_path(str(each)) for each in sorted(Path(__file__).parents[1].glob("parts/*.py"))]

# Each with its table, and its condition before and after.
CHECKS = {
    "flagged_only_while_running": (
        "executions",
        "stop_status IS NULL OR claim_token IS NOT NULL",
        "stop_status IS NULL OR claim_token IS NOT NULL OR last_try",
    ),
    "step_status_is_known": (
        "steps",
        "status IN ('waiting', 'completed', 'failed', 'cancelled', 'timed_out')",
        "status IN ('started', 'waiting', 'completed', 'failed', 'cancelled', 'timed_out')",
    ),
    "step_stamped_once_decided": (
        "steps",
        "(status <> 'waiting') = (ended_at IS NOT NULL)",
        "(status NOT IN ('started', 'waiting')) = (ended_at IS NOT NULL)",
    ),
}


def _new_columns() -> list[sa.Column]:
    return [
        sa.Column("discarded", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("reruns", sa.Integer, nullable=False, server_default="0"),
        sa.Column("last_try", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("cancelled_children", ARRAY(sa.Uuid)),
        sa.Column("last_error", sa.Text),
        sa.Column("backoff_key", sa.Text(collation="C")),
        sa.Column("blocked_by", sa.Text),
    ]


def upgrade(op: Operations, schema: str) -> None:
    for column in _new_columns():
        op.add_column("executions", column, schema=schema)
    op.alter_column("executions", "obstacle", new_column_name="blocked_reason", schema=schema)
    op.execute(f'ALTER INDEX "{schema}".executions_obstructed RENAME TO executions_blocked')
    # Steps could come in any order, so none of those stored so far has to be reached.
    binding = sa.Column("binding", sa.Boolean, nullable=False, server_default=sa.false())
    op.add_column("steps", binding, schema=schema)
    op.alter_column("steps", "binding", server_default=sa.true(), schema=schema)
    op.drop_constraint("only_success_is_compensated", "steps", schema=schema)
    for name, (table, _, condition) in CHECKS.items():
        op.drop_constraint(name, table, schema=schema)
        op.create_check_constraint(name, table, condition, schema=schema)
    # A JSON null meant that the payload was omitted. What has completed never runs again.
    is_null = "CAST(payload AS text) = 'null'"
    op.execute(
        f'UPDATE "{schema}".executions SET payload = NULL '
        f"WHERE status <> 'completed' AND {is_null}"
    )
    op.execute(f'UPDATE "{schema}".schedules SET payload = NULL WHERE {is_null}')
    for part in PARTS:
        part["upgrade"](op, schema)
    _support_from(op, schema, revision)


def downgrade(op: Operations, schema: str) -> None:
    for part in reversed(PARTS):
        part["downgrade"](op, schema)
    # First, as their locks keep workers from writing after the count below.
    for name, (table, _, _) in CHECKS.items():
        op.drop_constraint(name, table, schema=schema)
    is_unresolved = "compensate IS NOT NULL AND status <> 'completed'"
    in_need = op.get_bind().scalar(
        sa.text(f"""
            SELECT count(*) FROM "{schema}".executions e
            WHERE ended_at IS NULL AND (
                last_try OR strpos(CAST(payload AS text), '"$durable"') > 0 OR EXISTS (
                    SELECT FROM "{schema}".steps WHERE execution_id = e.id
                    AND ({is_unresolved} OR strpos(CAST(result AS text), '"$durable"') > 0)))
        """)
    )
    if in_need:
        raise CommandError(
            f"{in_need} open executions hold a step in doubt or a typed value, which revision 0002 "
            "may replay wrongly. Let them end or cancel them first."
        )
    op.drop_column("steps", "binding", schema=schema)
    op.execute(f"""DELETE FROM "{schema}".steps WHERE status = 'started'""")
    op.execute(f'UPDATE "{schema}".steps SET compensate = NULL WHERE {is_unresolved}')
    for name, (table, condition, _) in CHECKS.items():
        op.create_check_constraint(name, table, condition, schema=schema)
    only_success = "compensate IS NULL OR status = 'completed'"
    op.create_check_constraint("only_success_is_compensated", "steps", only_success, schema=schema)
    op.execute(f'ALTER INDEX "{schema}".executions_blocked RENAME TO executions_obstructed')
    op.alter_column("executions", "blocked_reason", new_column_name="obstacle", schema=schema)
    for column in _new_columns():
        op.drop_column("executions", column.name, schema=schema)
    _support_from(op, schema, down_revision)


def _support_from(op: Operations, schema: str, oldest: str) -> None:
    settings = sa.table("settings", sa.column("oldest_supported"), schema=schema)
    op.execute(sa.update(settings).values(oldest_supported=oldest))
