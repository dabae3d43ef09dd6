"""Add entities, generations, progress and streams."""

import sqlalchemy as sa
from alembic.operations import Operations
from alembic.util import CommandError
from sqlalchemy.dialects.postgresql import ARRAY, JSON

revision = "0004"
down_revision = "0003"

NAME = sa.Text(collation="C")
MOMENT = sa.DateTime(timezone=True)

OLD_INDEXES = {
    "UNIQUE INDEX executions_dedupe": (
        "executions (dedupe_key, task, holds_key) WHERE dedupe_key IS NOT NULL"
    ),
}
NEW_INDEXES = {
    "UNIQUE INDEX executions_dedupe": (
        "executions (dedupe_key, task, coalesce(entity_id, ''), holds_key) "
        "WHERE dedupe_key IS NOT NULL"
    ),
    "INDEX executions_by_entity": "executions (entity_id, entity, id) WHERE entity_id IS NOT NULL",
    "INDEX executions_lines": (
        "executions (entity, entity_id, line_at NULLS FIRST, id) "
        "WHERE entity IS NOT NULL AND ended_at IS NULL"
    ),
    "INDEX executions_arrivals": (
        "executions (run_at) WHERE line_at IS NOT NULL AND run_at IS NOT NULL AND ended_at IS NULL"
    ),
}


def _new_columns() -> list[sa.Column]:
    return [
        sa.Column("entity", NAME),
        sa.Column("entity_id", NAME),
        sa.Column("line_at", MOMENT),
        sa.Column("state_seen", sa.Uuid),
        sa.Column("generation", sa.Integer, nullable=False, server_default="1"),
        sa.Column("continued_at", MOMENT),
        sa.Column("needs_children_since", MOMENT),
        sa.Column("progress", JSON),
        sa.Column("progress_mark", ARRAY(sa.Integer)),
        sa.Column("stream_length", sa.BigInteger),
        sa.Column("stream_mark", ARRAY(sa.Integer)),
    ]


def upgrade(op: Operations, schema: str) -> None:
    for column in _new_columns():
        op.add_column("executions", column, schema=schema)
    op.create_check_constraint(
        "ready_only_in_turn", "executions", "NOT ready OR line_at IS NULL", schema=schema
    )
    _replace_indexes(op, schema, OLD_INDEXES, NEW_INDEXES)

    def its_execution() -> sa.Column:
        owner = sa.ForeignKey(f"{schema}.executions.id", ondelete="CASCADE")
        return sa.Column("execution_id", sa.Uuid, owner, primary_key=True)

    op.create_table(
        "entities",
        sa.Column("name", NAME, primary_key=True),
        sa.Column("id", NAME, primary_key=True),
        sa.Column("state", JSON, nullable=False),
        sa.Column("version", sa.Uuid, nullable=False),
        sa.Column("updated_at", MOMENT, nullable=False),
        schema=schema,
    )
    op.create_table(
        "open_turns",
        sa.Column("id", sa.BigInteger, sa.Identity(), primary_key=True),
        sa.Column("entity", NAME, nullable=False),
        sa.Column("entity_id", NAME, nullable=False),
        schema=schema,
    )
    op.execute(f"""
        ALTER TABLE "{schema}".open_turns SET (autovacuum_vacuum_scale_factor = 0,
            autovacuum_vacuum_threshold = 2000, autovacuum_vacuum_cost_delay = 0)
    """)
    op.create_table(
        "stream_items",
        its_execution(),
        sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("generation", sa.Integer, nullable=False),
        sa.Column("step_key", NAME),
        sa.Column("value", JSON),
        sa.Column("replaces", sa.BigInteger),
        sa.Index(
            "stream_items_by_step",
            *("execution_id", "generation", "step_key"),
            postgresql_where=sa.text("step_key IS NOT NULL"),
        ),
        schema=schema,
    )
    op.create_table(
        "step_progress",
        its_execution(),
        sa.Column("step_key", NAME, primary_key=True),
        sa.Column("value", JSON, nullable=False),
        schema=schema,
    )
    _support_from(op, schema, revision)


def downgrade(op: Operations, schema: str) -> None:
    op.execute(f'LOCK TABLE "{schema}".executions, "{schema}".entities')
    kept = op.get_bind().scalar(
        sa.text(f"""
            SELECT (SELECT count(*) FROM "{schema}".entities) + count(*) FROM "{schema}".executions
            WHERE ended_at IS NULL AND (entity_id IS NOT NULL OR generation > 1)
        """)
    )
    if kept:
        raise CommandError(
            f"{kept} entities, open calls and continued executions would be lost in revision 0003. "
            "Let the executions end or cancel them, and delete the entities, first."
        )
    for table in ("step_progress", "stream_items", "open_turns", "entities"):
        op.drop_table(table, schema=schema)
    op.execute(f'UPDATE "{schema}".executions SET holds_key = NULL WHERE entity_id IS NOT NULL')
    op.execute(f"""DELETE FROM "{schema}".steps WHERE kind = 'state'""")
    _replace_indexes(op, schema, NEW_INDEXES, OLD_INDEXES)
    op.drop_constraint("ready_only_in_turn", "executions", schema=schema)
    for column in _new_columns():
        op.drop_column("executions", column.name, schema=schema)
    _support_from(op, schema, down_revision)


def _replace_indexes(op: Operations, schema: str, old: dict[str, str], new: dict[str, str]) -> None:
    for index in old:
        op.drop_index(index.split()[-1], schema=schema)
    for index, definition in new.items():
        op.execute(f'CREATE {index} ON "{schema}".{definition}')


def _support_from(op: Operations, schema: str, oldest: str) -> None:
    settings = sa.table("settings", sa.column("oldest_supported"), schema=schema)
    op.execute(sa.update(settings).values(oldest_supported=oldest))
