"""Has the last release make its tables, and gives them a history of the size that is asked for."""

import sys

import sqlalchemy as sa

from durable import Worker
from tests.chaos import bank
from tests.upgrade.rehearsal.app import app, archived, outlast, tick

_ID = "CAST('00' || lpad(to_hex(2 * n + {sleeps:d}), 30, '0') AS uuid)"
_COPY = """
    INSERT INTO durable.{table} ({key}, {columns})
    SELECT {id}, {columns} FROM durable.{table}, generate_series(1, :count) n WHERE {key} = :id
"""
# Half of the history counts against a task's rate, and half against the keys of a shared limit.
_STARTS = [
    """INSERT INTO durable.starts (task, started_at, count)
    SELECT 'archived', now() - n * interval '10 ms', 1 FROM generate_series(1, :count) n""",
    """INSERT INTO durable.limit_starts (limit_id, counts_until, count)
    SELECT CAST(md5(CAST(n % 1000 AS text)) AS uuid),
        now() + interval '29 days' + n * interval '10 ms', 1
    FROM generate_series(1, :count) n""",
]


def seed(size):
    app.migrate()
    bank.open_accounts(app.database.engine)
    originals = {sleeps: app.invoke(archived, sleeps).id for sleeps in (False, True)}
    Worker(app).drain()
    with app.database.engine.begin() as conn:
        conn.exec_driver_sql("CREATE TABLE effects (subject text, revision text)")
        for sleeps, count in ((False, size - size // 10), (True, size // 10)):
            for table, key in (("executions", "id"), ("steps", "execution_id")):
                names = (it["name"] for it in sa.inspect(conn).get_columns(table, "durable"))
                columns = ", ".join(f'"{name}"' for name in names if name != key)
                copy = _COPY.format(
                    table=table, key=key, columns=columns, id=_ID.format(sleeps=sleeps)
                )
                conn.execute(sa.text(copy), {"count": count, "id": originals[sleeps]})
        for starts in _STARTS:
            conn.execute(sa.text(starts), {"count": size // 2})
    with app.database.engine.execution_options(isolation_level="AUTOCOMMIT").connect() as conn:
        conn.exec_driver_sql("VACUUM ANALYZE")
        conn.exec_driver_sql("CHECKPOINT")
        app.schedule("ticks", tick, cron="0 0 1 1 *", catch_up="all")
        # Only release 0.1.0 could store a tick for each second, but every release fires them.
        conn.exec_driver_sql("UPDATE durable.schedules SET cron = '* * * * * *', next_at = now()")
    app.invoke(outlast)


if __name__ == "__main__":
    seed(int(sys.argv[1]))
