"""List events under their terms, add bookmarks, and let retention follow what is declared."""

import sqlalchemy as sa
from alembic.operations import Operations

NAME = sa.Text(collation="C")
MOMENT = sa.DateTime(timezone=True)

# Each with what follows its name in CREATE INDEX.
OLD_INDEXES = {
    "INDEX events_undelivered": "events (triggered, id) WHERE NOT delivered",
    "INDEX events_by_age": "events (emitted_at, id)",
    "INDEX events_by_name": "events (name, emitted_at, id) WHERE recipient_id IS NULL",
    "INDEX events_by_recipient": "events (recipient_id) WHERE recipient_id IS NOT NULL",
    "INDEX events_by_tags": (
        "events USING gin (tags jsonb_path_ops) WITH (fastupdate = off) WHERE recipient_id IS NULL"
    ),
    "UNIQUE INDEX events_dedupe": "events (name, dedupe_key) WHERE dedupe_key IS NOT NULL",
    "INDEX receipts_unread": "receipts (event_id) WHERE key IS NULL",
}
NEW_INDEXES = {
    "INDEX events_undelivered": "events (tried_at NULLS FIRST, id) WHERE NOT delivered",
    "INDEX events_undelivered_by_name": "events (name, emitted_at, id) WHERE NOT delivered",
    "INDEX events_broadcast": "events (emitted_at, id) WHERE recipient_id IS NULL",
    "INDEX events_addressed": "events (emitted_at, id) WHERE recipient_id IS NOT NULL",
    "UNIQUE INDEX events_dedupe": (
        "events (name, dedupe_key) WHERE dedupe_key IS NOT NULL AND recipient_id IS NULL"
    ),
    "UNIQUE INDEX events_dedupe_addressed": (
        "events (recipient_id, name, dedupe_key) "
        "WHERE dedupe_key IS NOT NULL AND recipient_id IS NOT NULL"
    ),
    "INDEX subscriptions_armed": (
        "subscriptions (source_id, since, armed_at) WHERE armed_at IS NOT NULL"
    ),
}


def upgrade(op: Operations, schema: str) -> None:
    _drop_indexes(op, schema, OLD_INDEXES)
    _upgrade_events(op, schema)
    _create_indexes(op, schema, NEW_INDEXES)
    _list_events(op, schema)
    _create_bookmarks(op, schema)
    _create_retention_tables(op, schema)


def downgrade(op: Operations, schema: str) -> None:
    for table in (
        "retention_changes",
        "worker_retentions",
        "event_retentions",
        "bookmarks",
        "event_terms",
    ):
        op.drop_table(table, schema=schema)
    _drop_indexes(op, schema, NEW_INDEXES)
    triggered = sa.Column("triggered", sa.Boolean, nullable=False, server_default=sa.false())
    op.add_column("events", triggered, schema=schema)
    op.execute(
        f'UPDATE "{schema}".events SET triggered = true '
        "WHERE NOT delivered AND offered_at IS NOT NULL"
    )
    # Only the first event of a name keeps a key that several recipients shared.
    op.execute(f"""
        UPDATE "{schema}".events v SET dedupe_key = NULL WHERE EXISTS (
            SELECT FROM "{schema}".events first
            WHERE first.name = v.name AND first.dedupe_key = v.dedupe_key AND first.id < v.id)
    """)
    for column in ("size", "offered_at", "tried_at"):
        op.drop_column("events", column, schema=schema)
    op.drop_column("subscriptions", "armed_at", schema=schema)
    _create_indexes(op, schema, OLD_INDEXES)


def _create_indexes(op: Operations, schema: str, indexes: dict[str, str]) -> None:
    for index, definition in indexes.items():
        op.execute(f'CREATE {index} ON "{schema}".{definition}')


def _drop_indexes(op: Operations, schema: str, indexes: dict[str, str]) -> None:
    for index in indexes:
        op.drop_index(index.split()[-1], schema=schema)


def _upgrade_events(op: Operations, schema: str) -> None:
    for column in (
        sa.Column("size", sa.Integer, nullable=False, server_default="0"),
        sa.Column("offered_at", MOMENT),
        sa.Column("tried_at", MOMENT),
    ):
        op.add_column("events", column, schema=schema)
    op.add_column("subscriptions", sa.Column("armed_at", MOMENT), schema=schema)
    op.execute(f"""
        UPDATE "{schema}".events SET
            size = coalesce(length(CAST(payload AS text)), 0),
            offered_at = CASE WHEN triggered THEN now() END
        WHERE NOT delivered OR id IN (SELECT event_id FROM "{schema}".firings)
    """)
    op.drop_column("events", "triggered", schema=schema)
    op.execute(
        f'UPDATE "{schema}".subscriptions SET armed_at = now() '
        "WHERE event IS NOT NULL AND wait_key IS NOT NULL"
    )


def _list_events(op: Operations, schema: str) -> None:
    op.create_table(
        "event_terms",
        sa.Column("term", sa.LargeBinary, nullable=False),
        sa.Column("emitted_at", MOMENT, nullable=False),
        sa.Column("event_id", sa.Uuid, nullable=False),
        schema=schema,
    )
    text = "concat_ws(' ', coalesce(CAST(recipient_id AS text), ''), tag.key, tag.value)"
    op.execute(f"""
        INSERT INTO "{schema}".event_terms
        SELECT DISTINCT substr(sha256(convert_to({text}, 'UTF8')), 1, 8), emitted_at, id
        FROM "{schema}".events, jsonb_each_text(tags || jsonb_build_object('', name)) tag
    """)
    op.create_primary_key(None, "event_terms", ["term", "emitted_at", "event_id"], schema=schema)


def _create_bookmarks(op: Operations, schema: str) -> None:
    reader = sa.ForeignKey(f"{schema}.executions.id", ondelete="CASCADE")
    op.create_table(
        "bookmarks",
        sa.Column("execution_id", sa.Uuid, reader, primary_key=True),
        sa.Column("source_id", sa.Uuid, primary_key=True),
        sa.Column("since", MOMENT, primary_key=True),
        sa.Column("event", NAME, nullable=False),
        sa.Column("shape", NAME, nullable=False),
        sa.Column("read_at", MOMENT, nullable=False),
        sa.Column("read_id", sa.Uuid, nullable=False),
        sa.Column("ahead_at", MOMENT, nullable=False),
        sa.Column("ahead_id", sa.Uuid, nullable=False),
        sa.Column("moved_at", MOMENT, nullable=False),
        sa.Index("bookmarks_source", "source_id", "ahead_at"),
        sa.Index("bookmarks_shapes", "event", "shape"),
        schema=schema,
    )


def _create_retention_tables(op: Operations, schema: str) -> None:
    op.create_table(
        "event_retentions",
        sa.Column("seconds", sa.Double, primary_key=True),
        sa.Column("seen_at", MOMENT, nullable=False),
        schema=schema,
    )
    worker = sa.ForeignKey(f"{schema}.workers.id", ondelete="CASCADE")
    op.create_table(
        "worker_retentions",
        sa.Column("worker_id", sa.Uuid, worker, primary_key=True),
        sa.Column("task", NAME, primary_key=True),
        sa.Column("remove_on_complete", sa.Interval),
        sa.Column("remove_on_fail", sa.Interval),
        schema=schema,
    )
    op.create_table(
        "retention_changes",
        sa.Column("task", NAME, primary_key=True),
        sa.Column("after_id", sa.Uuid, nullable=False),
        schema=schema,
    )
    # Until every app on the schema has been deployed, and has said how long it keeps events.
    op.execute(f"""
        INSERT INTO "{schema}".event_retentions SELECT 'Infinity', now()
        WHERE EXISTS (SELECT FROM "{schema}".events)
    """)
    # Only dropping a queue gave an open execution a time to be removed.
    op.execute(
        f'UPDATE "{schema}".executions SET discarded = true '
        "WHERE remove_at IS NOT NULL AND ended_at IS NULL"
    )
    op.execute(f"""
        INSERT INTO "{schema}".retention_changes
        SELECT name, '00000000-0000-0000-0000-000000000000' FROM "{schema}".tasks
    """)
