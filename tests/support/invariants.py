"""What must hold of the stored rows whenever no transaction is under way."""

import sqlalchemy as sa

_MUST_BE_EMPTY = {
    "an open linked child of a failed or cancelled parent": """
        SELECT c.id FROM durable.executions c JOIN durable.executions p ON p.id = c.parent_id
        WHERE c.role = 'linked' AND c.ended_at IS NULL AND c.stop_status IS NULL
            AND coalesce(p.stop_status, p.status) IN ('failed', 'cancelled')
    """,
    "a waiter that was not told of an ending": """
        SELECT s.execution_id FROM durable.subscriptions s
        WHERE s.event IS NULL AND s.status IS NULL AND NOT EXISTS (
            SELECT FROM durable.executions t WHERE t.id = s.source_id AND t.ended_at IS NULL)
    """,
    "a waiter asleep with the outcomes that it needs": """
        SELECT e.id FROM durable.executions e
        JOIN durable.steps w ON (w.execution_id, w.key) = (e.id, e.step_key)
        JOIN durable.subscriptions s ON (s.execution_id, s.wait_key) = (e.id, e.step_key)
        WHERE e.status = 'waiting' GROUP BY e.id, w.kind
        HAVING count(s.status) >= CASE w.kind WHEN 'wait_for_all' THEN count(*) ELSE 1 END
    """,
    "a subscription left by an ended execution": """
        SELECT e.id FROM durable.subscriptions s JOIN durable.executions e ON e.id = s.execution_id
        WHERE e.ended_at IS NOT NULL AND (s.key <> '' OR e.status = 'completed')
    """,
    "an execution that waits its turn behind an ended one": """
        SELECT e.id FROM durable.executions e WHERE e.ended_at IS NULL AND e.after_id IS NOT NULL
            AND NOT EXISTS (
                SELECT FROM durable.executions t WHERE t.id = e.after_id AND t.ended_at IS NULL)
    """,
    "a call that shares its entity's turn": """
        SELECT min(id::text) FROM durable.executions
        WHERE entity IS NOT NULL AND ended_at IS NULL AND line_at IS NULL AND after_id IS NULL
        GROUP BY entity, entity_id HAVING count(*) > 1
    """,
    "a line that nobody will look at": """
        SELECT min(id::text) FROM durable.executions e
        WHERE entity IS NOT NULL AND ended_at IS NULL AND after_id IS NULL AND NOT EXISTS (
            SELECT FROM durable.open_turns t
            WHERE (t.entity, t.entity_id) = (e.entity, e.entity_id))
        GROUP BY entity, entity_id HAVING bool_and(line_at IS NOT NULL AND run_at IS NULL)
    """,
    "a step that waits for a limit which nobody will check": """
        SELECT e.id FROM durable.permits p JOIN durable.executions e ON e.id = p.execution_id
        WHERE p.offered_at IS NULL AND e.status = 'waiting' AND e.step_key = p.wait_key
            AND NOT EXISTS (SELECT FROM durable.limits l WHERE l.id = p.limit_id)
    """,
}


def broken_invariants(conn):
    """The offending executions, by what is wrong with them."""
    found = {what: conn.scalars(sa.text(query)).all() for what, query in _MUST_BE_EMPTY.items()}
    return {what: ids for what, ids in found.items() if ids}
