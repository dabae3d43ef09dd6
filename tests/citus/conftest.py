from contextlib import ExitStack, closing

import pytest
import sqlalchemy as sa

from durable import Durable
from durable.db.urls import parse_url
from tests.citus.cluster import ask, node_of


@pytest.fixture
def url(cluster):
    with cluster.database("migrated") as url:
        yield url


@pytest.fixture
def own_url(cluster, url):
    """Of the node that holds the cell."""
    return cluster.on_node(url, node_of(url))


@pytest.fixture
def cleanup(url):
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def new_app(cleanup):
    return lambda url: cleanup.enter_context(closing(Durable(url)))


@pytest.fixture
def new_engine(cleanup):
    def make(url, **options):
        engine = sa.create_engine(parse_url(url), **options)
        cleanup.callback(engine.dispose)
        return engine

    return make


@pytest.fixture
def shop(cluster, url):
    """The host's own `shop.orders`, on the other worker. Call it for the committed ids."""
    ask(url, "CREATE SCHEMA shop")
    ask(url, "CREATE TABLE shop.orders (id int PRIMARY KEY, n int UNIQUE INITIALLY DEFERRED)")
    ask(url, "SELECT citus_schema_distribute('shop')")
    elsewhere = next(node for node in cluster.workers if node != node_of(url))
    if node_of(url, "shop", "orders") != elsewhere:
        ask(url, "SELECT citus_schema_move('shop', %s, %s, 'block_writes')", *elsewhere)
    assert node_of(url, "shop", "orders") != node_of(url)
    return lambda: [id_ for (id_,) in ask(url, "SELECT id FROM shop.orders ORDER BY id")]
