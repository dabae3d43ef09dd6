"""Let executions follow their task to another queue, and refuse a call to a task that its entity
lacks. The new columns are empty, so no row is read or written.

From this revision on, the note of a stored value may also list the fields that its class did not
know. Older values need no change, and the callers of release 0.2.0 pass over the new keys."""

from pathlib import Path

import sqlalchemy as sa
from alembic.operations import Operations
from alembic.util import load_python_file
from sqlalchemy.dialects.postgresql import JSONB

revision = "0011"
down_revision = "0010"
locks = ("executions", "tasks", "workers")

NEW_COLUMNS = (
    ("executions", "queue_given", sa.Boolean),
    ("tasks", "former_queues", sa.ARRAY(sa.Text)),
    ("tasks", "dropped_at", sa.DateTime(timezone=True)),
    ("workers", "task_queues", JSONB),
    ("workers", "queues_given", sa.Boolean),
)
# In the order of bytes, "/" follows ".", so the range holds the names that start with the entity's.
REFUSE_AN_UNKNOWN_CALL = """
        IF entity_id IS NOT NULL AND NOT EXISTS (SELECT FROM tasks t WHERE t.name = task) THEN
            SELECT string_agg(t.name, ', ' ORDER BY t.name) INTO siblings FROM tasks t
            WHERE t.name > split_part(task, '.', 1) || '.'
                AND t.name < split_part(task, '.', 1) || '/';
            PERFORM require(siblings IS NULL, format(
                'entity "%s" has no task "%s": use one of %s, or start a worker that declares it',
                split_part(task, '.', 1), task, siblings));
        END IF;
        LOOP"""
# Each replaces a part of the body that `insert_execution` has had since revision 0009.
EDITS = {
    "found_id uuid;": """found_id uuid;
        siblings text;
        is_queue_given boolean := queue IS NOT NULL;""",
    "\n        LOOP": REFUSE_AN_UNKNOWN_CALL,
    "id, task, queue, payload,": "id, task, queue, queue_given, payload_lenient, payload,",
    "new_id(), task, queue,": "new_id(), task, queue, is_queue_given, NULL,",
}


def upgrade(op: Operations, schema: str) -> None:
    for table, name, kind in NEW_COLUMNS:
        op.add_column(table, sa.Column(name, kind), schema=schema)
    has_moved = sa.text("former_queues IS NOT NULL")
    op.create_index("tasks_moved", "tasks", ["name"], schema=schema, postgresql_where=has_moved)
    _define_insert(op, schema, EDITS)


def downgrade(op: Operations, schema: str) -> None:
    _define_insert(op, schema, {})
    for table, name, _ in NEW_COLUMNS:
        op.drop_column(table, name, schema=schema)


def _define_insert(op: Operations, schema: str, edits: dict[str, str]) -> None:
    first = load_python_file(Path(__file__).parent, "0005_sql_functions.py")
    body, _, parameters = first.FUNCTIONS["invoke"]
    body = body.replace("{schema}.", "").replace(
        "FUNCTION invoke(", f'OR REPLACE FUNCTION "{schema}".insert_execution('
    )
    for old, new in edits.items():
        body = body.replace(old, new)
    options = ", ".join(f"{name} {kind} DEFAULT NULL" for name, kind in parameters.items())
    with first._within_what_citus_can_copy(op, schema):
        op.execute(body.format(payload="text", owned="LANGUAGE plpgsql", options=options))
