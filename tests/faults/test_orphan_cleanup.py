import os
import subprocess
import sys
import threading

import pytest
import sqlalchemy as sa

from durable import Lease, LeaseLost, LeaseTimeout
from durable.db import lease as lease_module
from durable.services import leases
from examples import orphan_cleanup
from examples.orphan_cleanup import Storage, reap
from tests.faults.shop import run_out
from tests.support.barriers import backend_pid, blocked_by, eventually

LEASE = "uploads/old"


class WatchedStorage(Storage):
    """Ten files in pages of three. `on_second_page` is called as that page is listed."""

    def __init__(self, root):
        super().__init__(root, page_size=3)
        self.calls = []
        self.on_second_page = lambda: None
        (root / "old").mkdir()
        for number in range(10):
            (root / "old" / str(number)).touch()

    @property
    def left(self):
        return len(list((self.root / "old").iterdir()))

    def first_page(self, prefix):
        self.calls.append("list")
        if self.calls.count("list") == 2:
            self.on_second_page()
        return super().first_page(prefix)

    def delete(self, page):
        self.calls.append("delete")
        super().delete(page)


@pytest.fixture
def storage(tmp_path):
    return WatchedStorage(tmp_path)


def always(prefix):
    return True


@pytest.mark.slow
def test_the_example_runs(url):
    environment = os.environ | {"DURABLE_DATABASE_URL": url}
    output = subprocess.check_output([sys.executable, orphan_cleanup.__file__], env=environment)
    assert output == b"abandoned: deleted 250 files\npublished: deleted 0 files\n"


def test_a_prefix_in_use_is_left_alone(app, storage):
    with app.lease(LEASE):
        assert reap(app, storage, "old", always) == 0
    assert storage.calls == []


def test_nothing_is_deleted_after_the_lease_is_lost_and_a_later_call_finishes(app, engine, storage):
    def lose_it():
        with engine.begin() as conn:
            run_out(conn, LEASE)

    storage.on_second_page = lose_it
    with pytest.raises(LeaseLost):
        reap(app, storage, "old", always)
    assert (storage.calls, storage.left) == (["list", "delete", "list"], 7)
    assert reap(app, storage, "old", always) == 7
    assert storage.left == 0


def test_the_guard_shares_the_heartbeats_renewal_and_its_failure(
    app, engine, storage, threads, monkeypatch
):
    guard_has_joined, renewals = threading.Event(), []

    class WatchedFuture(lease_module.Future):
        def result(self):
            if not self.done():
                renewals.append(self)
                guard_has_joined.set()
            return super().result()

    def block_the_heartbeat():
        leases.lock(rival, LEASE)
        eventually(lambda: blocked_by(engine, rival_pid))
        guard_has_joined.clear()
        threads.submit(time_it_out)

    def time_it_out():
        eventually(guard_has_joined.is_set)
        waiters.extend(blocked_by(engine, rival_pid))
        rival.execute(sa.select(sa.func.pg_cancel_backend(waiters[0])))
        eventually(renewals[-1].done)  # the next one may already wait, on the same backend
        rival.rollback()

    monkeypatch.setattr(Lease, "renew_every", 0.05)
    monkeypatch.setattr(lease_module, "Future", WatchedFuture)
    storage.on_second_page = block_the_heartbeat
    with engine.connect() as rival:
        rival_pid, waiters = backend_pid(rival), []
        reaping = threads.submit(reap, app, storage, "old", always)
        assert isinstance(reaping.exception(), LeaseTimeout)
    assert len(waiters) == 1
    assert (storage.calls, storage.left) == (["list", "delete", "list"], 7)
