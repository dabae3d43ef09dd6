"""Mark steps in doubt, bind replay to history, index events by term, and follow declarations."""

import sqlalchemy as sa
from alembic.operations import Operations
from alembic.util import CommandError
from sqlalchemy.dialects.postgresql import ARRAY

revision = "0003"
down_revision = "0002"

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


def upgrade(op: Operations, schema: str) -> None:
    _upgrade_executions(op, schema)
    _upgrade_events(op, schema)
    _upgrade_flow(op, schema)
    op.add_column("workers", sa.Column("stuck_at", ARRAY(sa.Text)), schema=schema)
    _support_from(op, schema, revision)


def downgrade(op: Operations, schema: str) -> None:
    op.drop_column("workers", "stuck_at", schema=schema)
    _downgrade_flow(op, schema)
    _downgrade_events(op, schema)
    _downgrade_executions(op, schema)
    _support_from(op, schema, down_revision)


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


def _upgrade_executions(op: Operations, schema: str) -> None:
    for column in _new_columns():
        op.add_column("executions", column, schema=schema)
    op.alter_column("executions", "obstacle", new_column_name="blocked_reason", schema=schema)
    op.alter_column("executions", "entangled", new_column_name="has_dependents", schema=schema)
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


def _downgrade_executions(op: Operations, schema: str) -> None:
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
    is_note = "kind IN ('patched', 'calls')"
    op.execute(f"""DELETE FROM "{schema}".steps WHERE status = 'started' OR {is_note}""")
    op.execute(f'UPDATE "{schema}".steps SET compensate = NULL WHERE {is_unresolved}')
    for name, (table, condition, _) in CHECKS.items():
        op.create_check_constraint(name, table, condition, schema=schema)
    only_success = "compensate IS NULL OR status = 'completed'"
    op.create_check_constraint("only_success_is_compensated", "steps", only_success, schema=schema)
    op.execute(f'ALTER INDEX "{schema}".executions_blocked RENAME TO executions_obstructed')
    op.alter_column("executions", "blocked_reason", new_column_name="obstacle", schema=schema)
    op.alter_column("executions", "has_dependents", new_column_name="entangled", schema=schema)
    for column in _new_columns():
        op.drop_column("executions", column.name, schema=schema)


def _support_from(op: Operations, schema: str, oldest: str) -> None:
    settings = sa.table("settings", sa.column("oldest_supported"), schema=schema)
    op.execute(sa.update(settings).values(oldest_supported=oldest))


def _upgrade_events(op: Operations, schema: str) -> None:
    _drop_indexes(op, schema, OLD_INDEXES)
    _alter_events(op, schema)
    _create_indexes(op, schema, NEW_INDEXES)
    _list_events(op, schema)
    _create_bookmarks(op, schema)
    _create_retention_tables(op, schema)


def _downgrade_events(op: Operations, schema: str) -> None:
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


def _alter_events(op: Operations, schema: str) -> None:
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
            offered_at = (SELECT now() WHERE triggered)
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
    # Citus takes an INSERT that calls a stable function only if it reads through such a CTE.
    op.execute(f"""
        WITH terms AS MATERIALIZED (
            SELECT DISTINCT substr(sha256(convert_to({text}, 'UTF8')), 1, 8), emitted_at, id
            FROM "{schema}".events, jsonb_each_text(tags || jsonb_build_object('', name)) tag)
        INSERT INTO "{schema}".event_terms SELECT * FROM terms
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
        sa.Column("seconds", sa.Double, primary_key=True, autoincrement=False),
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
        WITH any_event AS MATERIALIZED (SELECT id FROM "{schema}".events LIMIT 1)
        INSERT INTO "{schema}".event_retentions SELECT 'Infinity', now() FROM any_event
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


def _index_groups(op: Operations, schema: str, condition: str) -> None:
    op.drop_index("executions_ready_by_group", schema=schema)
    op.create_index(
        "executions_ready_by_group",
        "executions",
        ["task", "queue", "group", sa.text("(-priority)"), "run_at", "id"],
        schema=schema,
        postgresql_where=sa.text(f"ready AND {condition}"),
    )


def _upgrade_flow(op: Operations, schema: str) -> None:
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
        sa.Column("task", NAME, primary_key=True),
        sa.Column("what", NAME, primary_key=True),
        sa.Column("siblings", ARRAY(sa.Text), nullable=False),
        sa.Column("lease_name", NAME, nullable=False),
        sa.Column("seen_at", MOMENT, nullable=False),
        sa.Column("dropped_at", MOMENT),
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


def _downgrade_flow(op: Operations, schema: str) -> None:
    op.drop_table("declarations", schema=schema)
    op.drop_column("schedules", "blocked_reason", schema=schema)
    op.drop_index("executions_open_ticks", schema=schema)
    _index_groups(op, schema, '"group" IS NOT NULL')
