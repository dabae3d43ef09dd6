"""One server, with PostgreSQL's default settings, as a chaos run's checks expect to find it."""

import tempfile
from contextlib import ExitStack

from durable.local import LocalPostgres
from tests.chaos.servers import Losses


class Server(ExitStack):
    losses = Losses()

    def __enter__(self):
        folder = self.enter_context(tempfile.TemporaryDirectory(prefix="durable-rehearsal-"))
        self._server = self.enter_context(
            LocalPostgres(folder, settings={"max_connections": "300"})
        )
        self.urls = [self._server.create_database("bank")]
        return self

    def read_log(self):
        return self._server.log_file.read_text()

    def count_deadlocks(self):
        return self.read_log().count("deadlock detected")
