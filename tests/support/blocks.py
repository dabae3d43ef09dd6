"""How much of our tables and indexes a statement reads."""

import sqlalchemy as sa

_BLOCKS = sa.text("""
    SELECT sum(pg_stat_get_xact_blocks_fetched(oid)) FROM pg_class
    WHERE relnamespace = 'durable'::regnamespace
""")


def blocks_read(pool, action):
    """It is rolled back, and done three times, as the first ones plan it."""
    for _ in range(3):
        with pool.transaction() as conn:
            before = conn.scalar(_BLOCKS)
            action(conn)
            read = conn.scalar(_BLOCKS) - before
            conn.rollback()
    return read
