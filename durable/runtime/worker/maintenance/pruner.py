"""Retention in the background. One worker at a time does it, under a lease."""

import logging
import threading
import time
from collections import Counter
from datetime import timedelta

from durable.db.lease import Lease
from durable.db.pool import Pool
from durable.errors import LeaseError
from durable.runtime.worker.background import Outage
from durable.services import retention
from durable.services.leases import RESERVED_PREFIX
from durable.services.prune import anything_expired, prune_batches

log = logging.getLogger("durable")

LEASE_NAME = f"{RESERVED_PREFIX}prune"
_LEASE = timedelta(seconds=30)
_EVERY = 10.0
# Much may have expired and still be needed, so a fruitless round is followed by a longer pause.
_REST, _LONGEST_REST = 20, 600.0  # times as long as the round took, and seconds


def prune(
    pool: Pool, event_retention: timedelta | None, abort: threading.Event | None = None
) -> Counter[str]:
    """Remove what has expired, and count it by table. Raises LeaseHeld if another is at it."""
    removed: Counter[str] = Counter()
    with pool.statement() as conn:
        event_retention = retention.declare_event_retention(conn, event_retention)
        if not anything_expired(conn, event_retention):
            return removed
    with Lease(pool, LEASE_NAME, _LEASE) as lease:
        for table, count in prune_batches(pool.transaction, event_retention):
            removed[table] += count
            lease.renew(abort)  # the next batch starts only when the iterator is resumed
    return +removed


def keep_pruning(pool: Pool, event_retention: timedelta | None, stopping: threading.Event) -> None:
    outage, pause = Outage("pruning"), _EVERY
    try:
        with pool.statement() as conn:  # at once, as another app's worker may be about to prune
            retention.declare_event_retention(conn, event_retention)
    except Exception as error:
        outage.pause_after(error)
    while not stopping.wait(pause):
        began, pause = time.monotonic(), _EVERY
        try:
            if not prune(pool, event_retention, stopping):
                pause = max(_EVERY, min(_REST * (time.monotonic() - began), _LONGEST_REST))
            outage.over()
        except LeaseError as error:
            log.debug("pruning is left for later: %r", error)
        except Exception as error:
            outage.pause_after(error)
