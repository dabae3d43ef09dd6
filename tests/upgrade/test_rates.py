"""An upgrade gives no rate a fresh allowance."""

from contextlib import closing

import pytest
import sqlalchemy as sa

from durable import Durable
from durable.db import migrations
from durable.testing import drain


@pytest.fixture
def url(empty_url):
    return empty_url


def test_starts_from_before_the_upgrade_count_until_their_period_ends(url, engine, clock):
    with closing(Durable(url)) as app:
        crm, ran = app.limit("crm", rate=(3, "1h")), []
        app.task(lambda ctx: ran.append("task"), name="mail", rate_limit=(3, "1h"))
        app.task(lambda ctx: ctx.step("call", ran.append, "step", limit=crm), name="sync")
        with engine.begin() as conn:
            migrations.upgrade(conn, "0007")
            for rows in (
                "tasks (name, queue, rate_count, rate_period) VALUES ('mail', 'default', 3, '1h')",
                "starts VALUES ('mail', now() - interval '30m', 2)",
                f"limit_starts VALUES ('{crm.id}', now() + interval '30m', 2)",
            ):
                conn.execute(sa.text(f"INSERT INTO durable.{rows}"))
        app.migrate()
        for task in ("mail", "sync"):
            app.invoke_many(task, [None] * 5)

        for pause, each in (("29m", 1), ("2m", 3)):
            clock.advance(pause)
            drain(app)
            assert sorted(ran) == ["step"] * each + ["task"] * each


def test_a_shortened_period_ends_the_starts_from_before_the_upgrade(url, engine, clock):
    with closing(Durable(url)) as app:
        crm, ran = app.limit("crm", rate=(2, "1d")), []
        app.task(lambda ctx: ctx.step("call", ran.append, 1, limit=crm), name="sync")
        with engine.begin() as conn:
            migrations.upgrade(conn, "0007")
            for hours in (22, 23):
                row = f"'{crm.id}', now() + interval '{hours}h', 1"
                conn.execute(sa.text(f"INSERT INTO durable.limit_starts VALUES ({row})"))
        app.migrate()
        app.invoke_many("sync", [None] * 5)
        app.set_limit(crm, rate=(2, "1h"))

        for pause, expected in (("59m", 0), ("2m", 2)):
            clock.advance(pause)
            drain(app)
            assert len(ran) == expected
