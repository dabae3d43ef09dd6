"""Reading every table that the catalogue lists, so that a new one cannot be overlooked."""

import sqlalchemy as sa


def every_row(engine):
    """Each as its table's name and its text."""
    with engine.connect() as conn:
        tables = conn.scalars(
            sa.text("SELECT tablename FROM pg_tables WHERE schemaname = 'durable'")
        )
        each = [f"SELECT '{name}', t::text FROM durable.{name} t" for name in tables]
        return set(map(tuple, conn.exec_driver_sql(" UNION ALL ".join(each))))


def tables_with(engine, *texts):
    return {table for table, row in every_row(engine) if any(str(text) in row for text in texts)}
