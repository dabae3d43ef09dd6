"""A worker that did not stop cleanly stays listed, unless it comes back."""

from uuid import uuid4

from durable.services import list_workers
from durable.services.runs.claim import Claimant
from durable.services.workers import rescue, supervise
from durable.services.workers.register import register_worker


def test_each_way_to_be_lost_is_recorded_and_a_clean_stop_is_not(engine):
    crashed, killed, stopped = (Claimant(uuid4(), "none", []) for _ in range(3))
    with engine.begin() as conn:
        for each in (crashed, killed, stopped):
            register_worker(conn, each, {}, 1)
        supervise.recover_now(conn, crashed.worker_id)
        supervise.settle_killed(conn, killed.worker_id, [], None)
        rescue.forget_worker(conn, stopped.worker_id)
        supervise.recover_now(conn, stopped.worker_id)  # as its supervisor may, after any exit
        lost = {each.id for each in list_workers(conn) if each.lost_at}
        assert lost == {crashed.worker_id, killed.worker_id}

        register_worker(conn, crashed, {}, 1)
        rescue.forget_worker(conn, crashed.worker_id)
        assert [each.id for each in list_workers(conn)] == [killed.worker_id]
