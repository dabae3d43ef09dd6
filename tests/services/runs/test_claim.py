"""A claim, when rows change between its snapshot and its locks."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import pytest
import sqlalchemy as sa

from durable.models import Execution
from durable.runtime.worker.connections import worker_pool
from durable.services.runs.claim import claim
from tests.support.barriers import backend_pid, blocked_by, eventually
from tests.support.claims import Puppeteer

# A claim casts its admitted ids after it has taken its snapshot, and before it locks a row.
STOP_IN_CAST = """
    CREATE FUNCTION stop_in_claim(varchar) RETURNS uuid[] VOLATILE STRICT LANGUAGE sql AS $$
        SELECT pg_advisory_xact_lock_shared(1);
        SELECT $1::text::uuid[]
    $$;
    CREATE CAST (varchar AS uuid[]) WITH FUNCTION stop_in_claim(varchar)
"""


@pytest.mark.parametrize("changed", [[0], [1, 3], [0, 1, 2, 3, 4], [4, 5, 6]])
def test_a_claim_takes_its_limit_when_rows_gain_a_waiter_under_it(app, engine, changed):
    ids = [handle.id for handle in app.invoke_many("job", range(10), queue="jobs")]
    claimant = Puppeteer(engine).claimant._replace(queues=["jobs"])
    with engine.begin() as conn:
        conn.exec_driver_sql(STOP_IN_CAST)

    with closing(worker_pool(app, timedelta(minutes=1))) as pool, ThreadPoolExecutor(1) as thread:
        with engine.begin() as rival:
            rival.execute(sa.select(sa.func.pg_advisory_xact_lock(1)))
            claiming = thread.submit(claim, pool, claimant, 1, ["job"], 5)
            eventually(lambda: blocked_by(engine, backend_pid(rival)))
            awaited = Execution.id.in_([ids[n] for n in changed])
            rival.execute(sa.update(Execution).where(awaited).values(has_dependents=True))

        assert [each.id for each in claiming.result()] == ids[:5]
