"""The servers that a run works on, and the faults that are done to them."""

import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psycopg
import sqlalchemy as sa

from durable.local import LocalPostgres
from tests.support.barriers import eventually

_SETTINGS = {
    "fsync": "off",
    "deadlock_timeout": "100ms",
    "max_connections": "400",
    "cluster_name": "bank",  # what a standby calls itself
    "wal_keep_size": "256MB",
    "wal_retrieve_retry_interval": "50ms",
}
_TERMINATE = """
    SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
    WHERE datname = 'bank' AND backend_type = 'client backend' AND random() < 0.5
"""


def listing(urls):
    """One URL for all these servers, with nothing to say which of them is wanted."""
    first, *others = urls = [sa.make_url(url) for url in urls]
    hosts = {
        "host": ",".join(url.host or url.query["host"] for url in urls),
        "port": ",".join(str(url.port or url.query["port"]) for url in urls),
    }
    url = first._replace(host=None, port=None).update_query_dict(hosts) if others else first
    return url.render_as_string(hide_password=False)


def ask(url, query, *values):
    with psycopg.connect(url, autocommit=True) as conn:
        cursor = conn.execute(query, values or None)
        return cursor.fetchone()[0] if cursor.description else None


class Losses(list):
    """The spans of time whose commits a failover may have lost, each as its start and its end."""

    def touch(self, since, until):
        """Whether a commit that was made between these two moments may be among them."""
        return any(since <= end and start <= until for start, end in self)


class Pair(ExitStack):
    """A primary and a streaming standby. At first the standby is the first of `urls`."""

    def __init__(self, *, synchronous=True):
        super().__init__()
        self.losses, self.moves = Losses(), []
        self._is_synchronous = synchronous
        self._failover = None

    def __enter__(self):
        settings = _SETTINGS | {"synchronous_standby_names": "bank" * self._is_synchronous}
        with ExitStack() as stack:
            self.standby, self.primary = self._both = [
                LocalPostgres(
                    stack.enter_context(tempfile.TemporaryDirectory(prefix="durable-chaos-")),
                    settings=settings,
                )
                for _ in range(2)
            ]
            for server in self._both:
                stack.callback(server.stop, "immediate")
            self._background = stack.enter_context(ThreadPoolExecutor(1))
            self.standby.start_as_standby(self.primary.start())
            self.primary.create_database("bank")
            self.urls = [server.url_for("bank") for server in self._both]
            self.push(stack.pop_all())
        return self

    def prepare(self, app, cells):
        """Each cell, migrated."""
        apps = [app] if cells == 1 else [app.using(f"cell_{n}") for n in range(cells)]
        for each in apps:
            each.migrate()
        return apps

    def count_deadlocks(self):
        """From the log, because a crash resets pg_stat_database."""
        return self.read_log().count("deadlock detected")

    def read_log(self):
        return "".join(server.log_file.read_text() for server in self._both)

    def await_calm(self):
        if self._failover:
            self._failover.result()

    def terminate_backends(self):
        self.await_calm()
        ask(self.primary.url, _TERMINATE)

    def crash(self, seconds):
        self.await_calm()
        self.primary.stop("immediate")
        time.sleep(seconds)
        self.primary.start()

    def fail_over(self, seconds):
        """Cut replication now. After `seconds` the primary is lost, while the caller goes on."""
        self.await_calm()
        began = self.cut_replication()

        def finish():
            time.sleep(seconds)
            self.primary.stop("immediate")
            if not self._is_synchronous:
                self.losses.append((began, time.time()))
            self.promote()
            self.standby.start_as_standby(self.primary)

        self._failover = self._background.submit(finish)

    def cut_replication(self):
        """Returns a moment such that the standby has every commit that came before it."""
        moment, standby = time.time(), self.standby.url
        sent = ask(self.primary.url, "SELECT pg_current_wal_flush_lsn()")
        eventually(lambda: ask(standby, "SELECT pg_last_wal_receive_lsn() >= %s::pg_lsn", sent))
        ask(standby, "ALTER SYSTEM SET primary_conninfo = ''")
        ask(standby, "SELECT pg_reload_conf()")
        eventually(lambda: not ask(standby, "SELECT count(*) FROM pg_stat_wal_receiver"))
        return moment

    def promote(self):
        """The primary is lost with its data, and its address is left for a new standby."""
        self.primary.stop("immediate")
        assert ask(self.standby.url, "SELECT pg_promote()")
        self.primary, self.standby = self.standby, self.primary
        shutil.rmtree(self.standby.folder / "data")
