"""Tables of revision 0007 that are large for a batch of ten rows."""

from contextlib import contextmanager

import sqlalchemy as sa

from tests.support.barriers import backend_pid


def store_starts(conn, schema="durable"):
    """One table ends in the middle of a batch, and one at a batch's end."""
    for rows in (
        "tasks (name, queue, rate_count, rate_period) VALUES ('mail: 5%', 'default', 100, '1h')",
        """starts SELECT CASE WHEN n > 3 THEN 'mail: 5%' ELSE 'Removed' END,
            now() - n * interval '1.000001s', 1 FROM generate_series(1, 25) n""",
        """limit_starts SELECT CAST(md5(CAST(n % 2 AS text)) AS uuid),
            now() + interval '10m' + n * interval '1s', 1 FROM generate_series(1, 30) n""",
        """limits SELECT CAST(md5(CAST(n AS text)) AS uuid), 'crm', CAST(n AS text), 3, NULL, NULL,
            now() FROM generate_series(1, 12) n""",
    ):
        conn.execute(sa.text(f'INSERT INTO "{schema}".{rows}'))


def assert_is_migrated(engine, schema="durable"):
    counted = f"""
        SELECT sum(count) FILTER (WHERE counts_until > now()), bool_and(counts_until IS NOT NULL)
        FROM "{schema}".starts
    """
    limits = f'SELECT name, concurrency FROM "{schema}".shared_limits'
    built = f"""
        SELECT count(*), bool_and(indisvalid) FROM pg_index
        WHERE indrelid = to_regclass('"{schema}".starts')
    """
    with engine.begin() as conn:
        found = [conn.exec_driver_sql(query).one() for query in (counted, limits, built)]
    assert found == [(22 + 30, True), ("crm", 3), (3, True)]


def without_an_index(app, engine):
    app.migrate()
    with engine.begin() as conn:
        conn.exec_driver_sql("DROP INDEX durable.starts_claimed")


@contextmanager
def holding_up_builds(engine):
    """A concurrent build waits for a transaction that has written. Gives its server process."""
    with engine.begin() as conn:
        conn.exec_driver_sql("DELETE FROM durable.starts WHERE count < 0")
        yield backend_pid(conn)
