"""Cells on the Citus cluster that DURABLE_TEST_CITUS_URL names. No fault is done to its nodes."""

import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psycopg

from tests.chaos.servers import Losses
from tests.citus import cluster

_DATABASE = "bank"


class Citus(ExitStack):
    """The accounts stay on the coordinator, so each transactional step commits on two nodes."""

    def __init__(self):
        super().__init__()
        self.losses, self.moves = Losses(), []
        self._move = None

    def __enter__(self):
        self._cluster = cluster.Cluster()
        with ExitStack() as stack:
            stack.callback(self._drop_database)
            self.urls = [self._cluster.create_database(_DATABASE)]
            # A commit that was cut short between its phases would keep the database from going.
            stack.callback(cluster.ask, self.urls[0], "SELECT recover_prepared_transactions()")
            self._background = stack.enter_context(ThreadPoolExecutor(1))
            self.push(stack.pop_all())
        return self

    def prepare(self, app, cells):
        schemas = [f"cell_{n}" for n in range(cells)]
        for schema in schemas:
            cluster.add_cell(self.urls[0], schema)
        return [app.using(schema) for schema in schemas]

    def move_a_cell(self):
        """The caller goes on meanwhile."""

        def move(url, schema):
            began = time.time()
            assert cluster.move_cell(url, schema) == cluster.node_of(url, schema)
            self.moves.append((began, time.time()))

        self._move = self._background.submit(move, self.urls[0], "cell_0")

    def await_calm(self):
        if self._move:
            self._move.result()

    def count_deadlocks(self):
        return self._cluster.deadlocks_counted(_DATABASE)

    def read_log(self):
        return "The cluster keeps its own logs.\n"

    def _drop_database(self):
        """Citus may start a session of its own there meanwhile. That must not cost the report."""
        for _ in range(3):
            with suppress(psycopg.errors.ObjectInUse):
                return self._cluster.drop_database(_DATABASE)
        warnings.warn("the run's database is still in use on the cluster: drop it", stacklevel=1)
