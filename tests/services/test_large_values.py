"""A page of large values costs the server what it returns, however many more are waiting."""

import json
import random
from datetime import UTC, datetime, timedelta
from uuid import UUID

import pytest
import sqlalchemy as sa

from durable.models import Status
from durable.services.queries.streams import Place, read_news
from durable.services.steps import pages
from durable.sql.tables import executions, stream_items, subscriptions

_TOAST_BLOCKS = sa.text("""
    SELECT sum(pg_stat_get_xact_blocks_fetched(reltoastrelid))::int FROM pg_class
    WHERE relnamespace = 'durable'::regnamespace AND reltoastrelid <> 0
""")


def noise(size):
    """It does not compress, so unpacking it shows as blocks read."""
    return random.Random(0).randbytes(size // 2).hex()


def with_blocks(engine, read):
    with engine.begin() as conn:
        before = conn.scalar(_TOAST_BLOCKS)
        return read(conn), conn.scalar(_TOAST_BLOCKS) - before


@pytest.fixture
def stream_of(app, engine):
    def store(values):
        id_ = app.invoke("anything").id
        rows = [{"number": n, "value": value} for n, value in enumerate(values, 1)]
        with engine.begin() as conn:
            conn.execute(sa.insert(stream_items).values(execution_id=id_, generation=1), rows)
            its = sa.update(executions).where(executions.c.id == id_)
            conn.execute(its.values(stream_length=len(rows)))
        return id_

    return store


def test_a_poll_unpacks_no_more_of_a_long_stream_than_of_a_short_one(engine, stream_of):
    def poll(length):
        place = Place(stream_of([noise(60_000)] * length), 0)
        news, blocks = with_blocks(engine, lambda conn: read_news(conn, [place]))
        assert [entry.number for entry in news[0].entries] == [1, 2, 3]
        return blocks

    assert 0 < poll(100) < 1.5 * poll(4)


def test_each_reader_gets_a_page_that_is_bounded_in_unpacked_bytes_and_in_rows(engine, stream_of):
    large = "x" * 60_000  # which is stored in under a kilobyte
    mixed, small = stream_of([1, large, 2, large, large, 3, large]), stream_of(range(300))
    places = [Place(mixed, 0), Place(mixed, 5), Place(small, 50), Place(small, 300)]

    with engine.begin() as conn:
        news = read_news(conn, places)

    numbers = {n: [entry.number for entry in page.entries] for n, page in news.items()}
    assert numbers == {0: [1, 2, 3, 4, 5], 1: [6, 7], 2: list(range(51, 251))}
    assert [json.loads(entry.value) for entry in news[1].entries] == [3, large]


def test_a_page_of_outcomes_unpacks_no_more_when_many_have_arrived(app, engine):
    def first_page(arrived):
        id_, now = app.invoke("anything").id, datetime.now(UTC)
        ours = {"execution_id": id_, "key": "each", "status": Status.COMPLETED}
        rows = [
            {"source_id": UUID(int=n), "ended_at": now - timedelta(seconds=n)}
            for n in range(arrived)
        ]
        with engine.begin() as conn:
            conn.execute(sa.insert(subscriptions).values(**ours, outcome=noise(1_500_000)), rows)
        asked = {"p_id": id_, "p_key": "each"}
        page, blocks = with_blocks(engine, lambda conn: conn.execute(pages._ARRIVED, asked).all())
        assert [arrived - row.source_id.int for row in page] == [1, 2, 3]
        return blocks

    assert 0 < first_page(12) < 1.5 * first_page(4)
