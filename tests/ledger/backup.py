"""Copying all that workflows store, and putting it back as a restore or a failover would."""

import sqlalchemy as sa

# Each before those that refer to it.
_TABLES = (
    *("executions", "steps", "subscriptions", "map_items", "entities", "open_turns"),
    *("permits", "limits", "starts", "schedules", "settings"),
)


class Backup:
    def __init__(self, pool):
        self._pool = pool
        self._run(
            "CREATE SCHEMA backup",
            *(f"CREATE TABLE backup.{t} (LIKE durable.{t})" for t in _TABLES),
        )

    def take(self):
        self._copy("durable", "backup")

    def restore(self):
        self._copy("backup", "durable")

    def _copy(self, source, target):
        insert = "INSERT INTO {2}.{0} OVERRIDING SYSTEM VALUE SELECT * FROM {1}.{0}"
        self._run(
            *(f"DELETE FROM {target}.{table}" for table in _TABLES),
            *(insert.format(table, source, target) for table in _TABLES),
        )

    def _run(self, *statements):
        with self._pool.transaction() as conn:
            for statement in statements:
                conn.execute(sa.text(statement))
