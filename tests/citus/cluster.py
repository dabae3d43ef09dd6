"""Throwaway databases on the Citus cluster that DURABLE_TEST_CITUS_URL names.

The URL is a superuser's, on the coordinator, and the same login must work on every node.
"""

import os
import uuid
from contextlib import closing, contextmanager

import psycopg
from psycopg import sql

from durable import Durable
from durable.db.urls import parse_url
from tests.support.server import deadlocks_counted

VARIABLE = "DURABLE_TEST_CITUS_URL"
URL = os.environ.get(VARIABLE, "").strip()


def ask(url, query, *values):
    """The rows of one statement, which commits by itself."""
    with psycopg.connect(url, autocommit=True) as conn:
        cursor = conn.execute(query, values or None)
        return cursor.fetchall() if cursor.description else None


class Cluster:
    """Makes databases as `LocalPostgres` does, but on every node."""

    def __init__(self, url=URL):
        self._url = parse_url(url).set(drivername="postgresql")
        self.url = self._url.render_as_string(hide_password=False)
        nodes = "SELECT nodename, nodeport FROM pg_dist_node WHERE noderole = 'primary'"
        [self.coordinator] = ask(self.url, f"{nodes} AND groupid = 0")
        self.workers = ask(self.url, f"{nodes} AND groupid > 0 ORDER BY groupid")
        assert len(self.workers) >= 2, f"{VARIABLE} must name a coordinator with two workers"
        self.nodes = [self.coordinator, *self.workers]
        self._prefix = f"durable_{uuid.uuid4().hex[:8]}_"  # others may be using the cluster

    def url_for(self, name, node=None):
        return self.on_node(self._url.set(database=self._prefix + name), node or self.coordinator)

    @staticmethod
    def on_node(url, node):
        there = parse_url(url).set(drivername="postgresql", host=node[0], port=node[1])
        return there.render_as_string(hide_password=False)

    @contextmanager
    def database(self, template=None):
        name = uuid.uuid4().hex[:8]
        try:
            yield self.create_database(name, template)
            assert self.deadlocks_counted(name) == 0, "a node counted a deadlock"
        finally:
            self.drop_database(name)

    def create_database(self, name, template=None):
        """A copy of `template` keeps its nodes, and where each schema is."""
        source = self._prefix + template if template else "template0"
        create = sql.SQL("CREATE DATABASE {} TEMPLATE {}")
        create = create.format(*map(sql.Identifier, (self._prefix + name, source)))
        for node in self.nodes:
            self._administer(node, create)
        if not template:
            for node in self.nodes:
                ask(self.url_for(name, node), "CREATE EXTENSION citus")
            ask(self.url_for(name), "SELECT citus_set_coordinator_host(%s, %s)", *self.coordinator)
            for node in self.workers:
                ask(self.url_for(name), "SELECT citus_add_node(%s, %s)", *node)
        # Some tests watch our tables with triggers.
        allow = sql.SQL("ALTER DATABASE {} SET citus.enable_unsafe_triggers = on")
        self._administer(self.coordinator, allow.format(sql.Identifier(self._prefix + name)))
        return self.url_for(name)

    def create_template(self, name, schemas=("durable",)):
        """A database to copy, with these cells. Nothing may connect to it afterwards."""
        url = self.create_database(name)
        for schema in schemas:
            add_cell(url, schema)
        close = sql.SQL("ALTER DATABASE {} ALLOW_CONNECTIONS false")
        for node in self.nodes:
            self._administer(node, close.format(sql.Identifier(self._prefix + name)))
        self.deadlocks_counted(name)  # which ends Citus's own sessions there

    def drop_database(self, name):
        drop = sql.SQL("DROP DATABASE IF EXISTS {} WITH (FORCE)")
        for node in self.nodes:
            self._administer(node, drop.format(sql.Identifier(self._prefix + name)))

    def deadlocks_counted(self, name):
        servers = (self.on_node(self.url, node) for node in self.nodes)
        return sum(deadlocks_counted(server, self._prefix + name) for server in servers)

    def _administer(self, node, statement):
        with psycopg.connect(self.on_node(self.url, node), autocommit=True) as conn:
            conn.execute("SET citus.enable_ddl_propagation = off")
            conn.execute(statement)


def add_cell(url, schema):
    """As the manual says to."""
    with closing(Durable(url, schema=schema)) as app:
        app.migrate()
    ask(url, "SELECT citus_schema_distribute(%s)", f'"{schema}"')


def node_of(url, schema="durable", table="executions"):
    """The host and port of the node that holds a cell."""
    where = "SELECT nodename, nodeport FROM citus_shards WHERE table_name = %s::regclass"
    return ask(url, where, f'"{schema}".{table}')[0]


def move_cell(url, schema="durable", mode="auto"):
    """To another worker, which is returned."""
    others = (
        "SELECT nodename, nodeport FROM pg_dist_node "
        "WHERE groupid > 0 AND noderole = 'primary' AND (nodename, nodeport) <> (%s, %s)"
    )
    target = ask(url, others, *node_of(url, schema))[0]
    ask(url, "SELECT citus_schema_move(%s, %s, %s, %s)", f'"{schema}"', *target, mode)
    return target


def with_database(url, name):
    return parse_url(url).set(drivername="postgresql", database=name).render_as_string(False)
