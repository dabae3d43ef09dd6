"""What settling and claiming cost as queues, history and sleepers pile up."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from datetime import timedelta
from functools import partial
from uuid import uuid4

from benchmarks.support.sections import command, milliseconds, ratio, summary
from benchmarks.support.stage import Stage, stage
from benchmarks.support.workers import RunFailed
from durable.local import LocalPostgres
from durable.models import Status
from durable.runtime.worker.connections import worker_pool
from durable.services import leases
from durable.services.executions.fence import Verdict
from durable.services.executions.finish import Ending
from durable.services.runs.claim import Claim, Claimant, claim
from durable.services.runs.settle import settle
from durable.services.workers.poll import poll_work
from durable.tasks import EndPolicy
from durable.values.failures import Failure

BATCH, ROUNDS = 100, 40


class Hands:
    """A worker's statements on a worker's connections, without its threads."""

    def __init__(self, on: Stage, queues: list[str]) -> None:
        self.on, self.pool = on, worker_pool(on.app, timedelta(minutes=1))
        self.claimant = Claimant(uuid4(), "benchmark", queues)
        with self.pool.transaction() as conn:
            leases.acquire(conn, "benchmark", uuid4(), timedelta(days=1))

    def close(self) -> None:
        self.pool.close()

    def reconnect(self) -> None:
        self.pool.close()
        with self.pool.statement():
            pass

    def claim(self, expected: int = BATCH) -> list[Claim]:
        with self.pool.statement() as conn:
            claims = claim(conn, self.claimant, time.time_ns(), ["noop"], BATCH)
        if len(claims) != expected:
            raise RunFailed(f"claimed {len(claims)}, not {expected}")
        return claims

    def poll(self) -> None:
        self.claim(expected=0)
        with self.pool.statement() as conn:
            poll_work(conn, [], None)

    def settle(self, claims: list[Claim], status: Status) -> None:
        result, failure = ("1", None) if status == Status.COMPLETED else (None, Failure("no"))
        endings = [
            Ending(each.id, status, each.token, result, EndPolicy(), failure) for each in claims
        ]
        with self.pool.transaction() as conn:
            if set(settle(conn, endings).verdicts) != {Verdict.OK}:
                raise RunFailed("a settlement was refused")

    def give_parents(self, children: list[Claim]) -> None:
        self.on.conn.execute(
            """
            WITH children AS (
                UPDATE durable.executions
                SET parent_id = gen_random_uuid(), role = 'linked', has_dependents = true
                WHERE id = ANY(%s) RETURNING id, parent_id, queue
            ), parents AS (
                INSERT INTO durable.executions (id, task, queue, status, step_key, awaiting,
                    has_dependents, created_at, events_since)
                SELECT parent_id, 'parent', queue, 'waiting', 'child', 1, true, now(), now()
                FROM children
            )
            INSERT INTO durable.subscriptions (execution_id, key, wait_key, source_id)
            SELECT parent_id, 'child', 'child', id FROM children
            """,
            [[child.id for child in children]],
        )


def _hands(stack: ExitStack, postgres: LocalPostgres, queues: list[str]) -> Hands:
    return stack.enter_context(closing(Hands(stack.enter_context(stage(postgres)), queues)))


def settling(postgres: LocalPostgres) -> Iterator[str]:
    """Settling 100 executions, taking turns between 6 queues of 50,000 and 106 of 5,000."""
    with ExitStack() as stack:
        layouts = []
        for count, rows in ((6, 50_000), (106, 5000)):
            layouts.append(hands := _hands(stack, postgres, [f"q{n}" for n in range(count)]))
            for queue in hands.claimant.queues:
                hands.on.load("noop", rows, queue=queue)
            hands.on.conn.execute("VACUUM ANALYZE")
        hands.on.conn.execute("CHECKPOINT")
        for status in (Status.COMPLETED, Status.FAILED):
            for connection in ("warm", "new"):
                few: list[float] = []
                many: list[float] = []
                for _ in range(ROUNDS):
                    for hands, times in zip(layouts, (few, many), strict=True):
                        claims = hands.claim()
                        if status == Status.FAILED:
                            hands.give_parents(claims[::5])
                        if connection == "new":
                            hands.reconnect()
                        times.append(milliseconds(partial(hands.settle, claims, status)))
                yield (
                    f"all {status}, {connection} connection: {summary(few, 'ms')} and "
                    f"{summary(many, 'ms')}, {ratio(many, few)}"
                )


_PILE_UP = """
    INSERT INTO durable.executions
        (id, task, queue, status, created_at, events_since, run_at, ended_at)
    SELECT lpad(to_hex(n), 32, '0')::uuid, 'noop', 'default',
        CASE WHEN n % 2 = 0 THEN 'completed' ELSE 'waiting' END, now(), now(),
        now() + n % 2 * interval '1 day' + n * interval '1 ms', CASE WHEN n % 2 = 0 THEN now() END
    FROM generate_series(1, 2000000) AS n
"""


def claiming(postgres: LocalPostgres) -> Iterator[str]:
    """Taking turns between a bare table and one with 1,000,000 finished and 1,000,000 asleep."""
    with ExitStack() as stack:
        bare, full = (_hands(stack, postgres, ["default"]) for _ in range(2))
        for hands in (bare, full):
            hands.on.conn.execute("ALTER TABLE durable.executions SET (autovacuum_enabled = off)")
        full.on.conn.execute(_PILE_UP)
        full.on.conn.execute("CHECKPOINT")
        for when in ("before any ANALYZE", "after VACUUM ANALYZE"):
            times: dict[tuple[str, Hands], list[float]] = defaultdict(list)
            for hands in (bare, full):
                hands.on.load("noop", BATCH * ROUNDS)
            for what, work in (("claiming 100", Hands.claim), ("an empty poll", Hands.poll)):
                for _ in range(ROUNDS):
                    for hands in (bare, full):
                        times[what, hands].append(milliseconds(partial(work, hands)))
                without, among = times[what, bare], times[what, full]
                yield (
                    f"{what}, {when}: {summary(without, 'ms')} and {summary(among, 'ms')}, "
                    f"{ratio(among, without)}"
                )
            for hands in (bare, full):
                hands.on.conn.execute("VACUUM ANALYZE")


main = command(settling, claiming)
