"""A database with several cells."""

from contextlib import closing, contextmanager

import pytest
import sqlalchemy as sa

from durable import Durable
from tests.conftest import _database

SCHEMAS = ["north", "south"]
_templates = set()


@pytest.fixture
def url(postgres, template):
    """In place of the usual one. The default schema is there too, to catch what goes astray."""
    if postgres.url not in _templates:
        with closing(Durable(postgres.create_database("cells", template), schemas=SCHEMAS)) as app:
            app.migrate()
        _templates.add(postgres.url)
    with _database(postgres, "cells") as url:
        yield url


def tasks_in(cell):
    return sorted(each.task for each in cell.list_executions())


@contextmanager
def locked(engine, table):
    """As a migration would hold it."""
    with engine.begin() as conn:
        conn.execute(sa.text(f"LOCK TABLE {table}"))
        yield


def rename(engine, schema, to):
    with engine.begin() as conn:
        conn.execute(sa.text(f"ALTER SCHEMA {schema} RENAME TO {to}"))
