from contextlib import ExitStack, closing

import psycopg
import pytest
import sqlalchemy as sa

from durable import Durable
from durable.db.urls import parse_url


@pytest.fixture
def cleanup(url):
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def sql(url):
    with psycopg.connect(url, autocommit=True) as conn:
        yield (
            lambda query, *values: (
                cursor.fetchone()[0]
                if (cursor := conn.execute(query, values or None)).description
                else None
            )
        )


@pytest.fixture
def new_engine(url, cleanup):
    def make(**options):
        engine = sa.create_engine(parse_url(url), **options)
        cleanup.callback(engine.dispose)
        return engine

    return make


@pytest.fixture
def new_app(cleanup):
    return lambda source: cleanup.enter_context(closing(Durable(source)))


@pytest.fixture
def set_default(url):
    """Change a setting for the connections that are opened from now on."""

    def change(setting):
        with psycopg.connect(url, autocommit=True) as conn:
            conn.execute("SET default_transaction_read_only = off")
            conn.execute(f"ALTER DATABASE {conn.info.dbname} SET {setting}")

    return change
