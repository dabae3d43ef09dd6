"""The synchronous standby is away, so commits wait for it."""

import threading
from contextlib import closing

import psycopg
import sqlalchemy as sa

from durable import Durable
from tests.support.barriers import PATIENCE, backend_pid, eventually

# Who has locked the execution's row, and now waits for the standby.
COMMITTING = """
    SELECT pid FROM pg_stat_activity, durable.executions e
    WHERE wait_event = 'SyncRep' AND (pid = %s OR backend_xid = e.xmax)
"""


def test_a_transaction_that_is_cut_off_in_its_commit_does_not_return_before_the_standby_has_it(
    own_server, start_worker
):
    url, pids, returned = own_server.url, [], threading.Event()
    with psycopg.connect(url, autocommit=True) as admin, closing(Durable(url)) as app:

        def configure(setting):
            admin.execute(f"ALTER SYSTEM SET {setting}")
            admin.execute("SELECT pg_reload_conf()")

        def write(session):
            configure("synchronous_commit = on")
            eventually(lambda: session.scalar(sa.text("SHOW synchronous_commit")) == "on")
            pids.append(backend_pid(session))

        @app.task
        def pay(ctx):
            ctx.transaction("pay", write)
            returned.set()

        configure("synchronous_commit = local")
        configure("synchronous_standby_names = away")
        app.migrate()
        handle = app.invoke(pay)
        worker = start_worker(app, lease="1h")
        try:
            eventually(lambda: pids and admin.execute(COMMITTING, pids).fetchone())
            admin.execute("SELECT pg_terminate_backend(%s, 10000)", pids)
            eventually(lambda: returned.is_set() or admin.execute(COMMITTING, [0]).fetchone())
            assert not returned.is_set()
        finally:
            configure("synchronous_standby_names = ''")
        handle.result(f"{PATIENCE}s")
        worker.stop()

    assert len(pids) == 1
