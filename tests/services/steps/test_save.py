"""A step updates its execution's row only where that would change it."""

import pytest
import sqlalchemy as sa

from durable.sql.expressions import ADDRESS
from durable.sql.tables import executions

UP_TO_DATE = {"has_dependents": True, "attempts": 0, "reruns": 0, "backoff_key": None}


@pytest.mark.parametrize(
    "stale", [{"has_dependents": False}, {"attempts": 2}, {"reruns": 1}, {"backoff_key": "k"}, {}]
)
def test_a_step_that_adds_a_child_rewrites_only_a_stale_row(engine, puppeteer, stale):
    parent = puppeteer.running()
    row = sa.select(ADDRESS, *executions.c[tuple(UP_TO_DATE)]).where(executions.c.id == parent.id)
    with engine.begin() as conn:
        conn.execute(sa.update(executions).filter_by(id=parent.id).values(UP_TO_DATE | stale))
        before = conn.scalar(row)
        parent.spawn(conn)
        after, *values = conn.execute(row).one()

    assert values == list(UP_TO_DATE.values())
    assert (after != before) == bool(stale)
